"""`prsflow run`: Snakemake, in this process, with safe options and one line of progress per job."""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import snakemake.cli
from snakemake.logging import logger
from snakemake.utils import update_config

import prsflow
from prsflow.config.loading import compare_provenance, is_provenance, read_config
from prsflow.config.ownership import get_config_copy_path
from prsflow.core.diagnostics import print_messages
from prsflow.core.errors import DISK_FULL
from prsflow.core.files import write_text
from prsflow.core.parallel import count_available_cores
from prsflow.core.progress import format_duration
from prsflow.io.tables.text import decode_text
from prsflow.workflow.plan import select_study
from prsflow.workflow.preloading import redirect_scripts
from prsflow.workflow.resources import RULE_ORDER
from prsflow.workflow.runner import MIN_THREADS_VARIABLE

_BOOKKEEPING = re.compile(
    "Assuming unrestricted|Building DAG|Using shell|Provided |Rules claiming|Select jobs|Complete log|"
    "Conda environments: ignored|Activating conda|Storing output|Nothing to be done|Shutting down|"
    "Exiting because|Will exit after|Removing output files|Job |Elapsed time|host: |Using profile|"
    "No SLURM account given|No account was given|Unable to guess SLURM account|Group jobs: inactive"
)
_DISK_FULL_ERROR = re.compile(r"\[Errno \d+\] (No space left|Disk quota|File too large)")
_HIDDEN_EVENTS = {"workflow_started", "job_started", "job_finished", "progress", "resources_info", "shellcmd"}


def _get_rule_index(rule: str) -> int:
    """`--groups` can put any rule in a group, including one that `RULE_ORDER` lacks."""
    return (*RULE_ORDER, rule).index(rule)


def _read_log(job: dict) -> str:
    path = Path(job["log"][0])
    return path.read_text(encoding="utf-8") if path.is_file() else ""


class ProgressFilter(logging.Filter):
    """A filter for Snakemake's logger. Records that it does not recognise pass unchanged."""

    def __init__(self, *, is_remote: bool) -> None:
        super().__init__()
        self._is_remote = is_remote
        self._start_time = time.monotonic()
        self._positions: dict[int, int] = {}
        self._job_count = 0
        self._printed_errors: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        fields, text = vars(record), record.getMessage()
        match str(fields.get("event", "")):
            case "run_info":
                self._job_count = sum(
                    count for rule, count in fields["stats"].items() if rule not in ("all", "total")
                )
            case "job_info":
                self._print_job_start(fields)
            case "group_info":
                self._print_group_start(fields)
            case "job_error" if not fields.get("indent"):
                self._print_job_error(fields)
            case "job_error":
                pass  # Snakemake reports every step of a failed group, including those that succeeded.
            case "group_error":
                self._print_group_error(fields)
            case "error" if _DISK_FULL_ERROR.search(text):
                self._print_first_error(DISK_FULL)
            case "error":
                return not (self._printed_errors or "CalledProcessError" in text)
            case event:
                return event not in _HIDDEN_EVENTS and not _BOOKKEEPING.match(text)
        return False

    def _print_first_error(self, cause: str) -> None:
        if not self._printed_errors:
            self._printed_errors.add(cause)
            print(f"Error: {cause}", file=sys.stderr)

    def _print_start(self, job_ids: Sequence[int], message: str) -> None:
        position = max(self._positions.setdefault(job_id, len(self._positions) + 1) for job_id in job_ids)
        elapsed = format_duration(time.monotonic() - self._start_time)
        print(f"{elapsed:>6}  [{position:2}/{self._job_count}] {message}", file=sys.stderr)

    def _print_job_start(self, job: dict) -> None:
        if job["rule_msg"] and not job.get("indent"):  # The steps of a group are indented.
            self._print_start([job["jobid"]], job["rule_msg"])

    def _print_group_start(self, group: dict) -> None:
        jobs = sorted(group["jobs"], key=lambda job: _get_rule_index(job.rule.name))
        steps = f"{len(jobs)} steps in one job, from {jobs[0].rule.name} to {jobs[-1].rule.name}"
        self._print_start([job.jobid for job in jobs], steps if len(jobs) > 1 else jobs[0].message)

    def _print_group_error(self, group: dict) -> None:
        """Report the steps that logged an error, or else the first that has not logged its cost."""
        jobs = sorted(group["job_error_info"], key=lambda job: _get_rule_index(job["rule_name"]))
        failed_jobs = [job for job in jobs if _read_log(job).startswith("Error")]
        for job in failed_jobs or [min(jobs, key=lambda job: bool(_read_log(job)))]:
            self._print_job_error(job)

    def _print_job_error(self, job: dict) -> None:
        """A local job has already printed its error. One on a cluster could only write it to its log."""
        cause = _read_log(job)
        if cause in self._printed_errors:
            return
        self._printed_errors.add(cause)
        if not cause.startswith("Error"):
            cause = (
                f"The step {job['rule_name']} stopped without finishing: it may have run out of memory, "
                f"time or disk. {job['rule_msg'] or ''} Logs: {', '.join(job['log'])}\n"
            )
        elif not self._is_remote:
            return
        sys.stderr.write(cause)


_MAX_SHARED_THREADS = 4
_DEFAULT_PROFILE = "profiles/default"
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# prsflow's own lock replaces Snakemake's, which would outlive a killed run.
# The default scheduler starts a solver process for every choice among jobs.
_FIXED_OPTIONS = ("--nolock", "--rerun-incomplete", "--scheduler", "greedy")
_OTHER_ACTIONS = (
    "dryrun lint report dag rulegraph filegraph summary detailed_summary unlock list_rules list_target_rules "
    "touch delete_all_output conda_create_envs_only until omit_from"
)


def get_workflow_root() -> Path:
    """Return the directory with workflow/: inside the package for a wheel, and otherwise the checkout."""
    package = Path(prsflow.__file__).parent
    return package / "bundled" if (package / "bundled").is_dir() else package.parent.parent


def run_workflow(arguments: Sequence[str], *, slurm: bool) -> bool:
    root = get_workflow_root()
    fixed_options = ["--snakefile", str(root / "workflow/Snakefile"), *_FIXED_OPTIONS]
    # Snakemake would also take any directory named `default` for a profile, and fail if it is none.
    fixed_options += ["--workflow-profile", _DEFAULT_PROFILE if Path(_DEFAULT_PROFILE).is_dir() else "none"]
    if slurm:
        fixed_options += ["--profile", str(root / "workflow/profiles/slurm")]
        if _lacks_slurm_accounting():
            fixed_options += ["--slurm-status-command", "squeue"]
    config_paths, arguments = _extract_config(arguments)
    parser, options = snakemake.cli.parse_args([*fixed_options, *arguments])
    if not config_paths and not options.configfile:  # The config may follow options.
        config_paths, options.targets = _extract_config(options.targets)
    options.configfile = [*config_paths, *(options.configfile or [])]
    settings = _merge_settings(options)
    study = select_study(settings, options.configfile, root / "config/config.yaml")
    is_remote = options.executor not in (None, "local", "dryrun", "touch")
    if options.cores is None and not is_remote:
        options.cores = count_available_cores()
    if (
        not (is_remote or options.resources or options.max_threads)
        and options.cores == count_available_cores()
    ):
        # The operating system divides the cores among the jobs, so one that runs alone leaves none idle.
        os.environ[MIN_THREADS_VARIABLE] = str(min(options.cores, _MAX_SHARED_THREADS))
    if not is_remote:  # The rate limiter's timer would delay the exit by a second.
        options.max_jobs_per_timespan = None
    if is_remote and options.max_threads and options.cores:  # Only `cores` limits the CPUs of a group.
        options.cores = min(options.cores, options.max_threads)
    runs_jobs = not any(getattr(options, action) for action in _OTHER_ACTIONS.split())
    if runs_jobs and not options.verbose and options.quiet is None:
        logging.raiseExceptions = False  # On a full disk, Snakemake's own log file fails too.
        logger.addFilter(ProgressFilter(is_remote=is_remote))
    output_directory = Path(options.directory or "", study.output)
    options.configfile = [_prepare_config(Path(path), output_directory) for path in options.configfile]
    is_isolated = (
        options.software_deployment_method
        or options.use_conda
        or options.use_apptainer
        or options.use_envmodules
    )
    if not (is_remote or is_isolated):
        redirect_scripts()
    if not snakemake.cli.args_to_api(options, parser):
        return False
    if runs_jobs and not options.targets:
        _print_summary(output_directory, settings)
    return True


def _lacks_slurm_accounting() -> bool:
    """The Slurm plugin polls sacct wherever it is installed, and waits for ever if it has no database."""
    command = ["sacct", "--noheader", "--allocations", "--jobs", "1"]
    return bool(shutil.which("sacct") and subprocess.run(command, capture_output=True).returncode)


def _extract_config(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The first argument is the config, unless it is an option or one of the demo's results."""
    first = Path(arguments[0] if arguments and not arguments[0].startswith("-") else "")
    is_record = first.name == "provenance.json" and first.exists()
    is_config = first.suffix.lower() in _CONFIG_SUFFIXES or first.is_file()
    if is_config and (is_record or not first.is_relative_to("results/demo")):
        return [first], list(arguments[1:])
    return [], list(arguments)


def _prepare_config(config_path: Path, output_directory: Path) -> Path:
    """Return the path for Snakemake to read, which may be that of a copy.

    Snakemake reads only UTF-8, and the run is about to rewrite a study's own provenance.json.
    """
    data = config_path.read_bytes()
    text = decode_text(data)
    if config_path.resolve() == (output_directory / "provenance.json").resolve():
        copy_path = output_directory / f".provenance-{hashlib.sha256(data).hexdigest()[:8]}.json"
    elif text.encode() != data:
        copy_path = get_config_copy_path(output_directory, config_path)
    else:
        return config_path
    write_text(copy_path, text)
    return copy_path


def _merge_settings(options: Namespace) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in options.configfile:
        update_config(settings, read_config(Path(path)))
    update_config(settings, snakemake.cli.parse_config(options.config))
    return settings


def _print_summary(output_directory: Path, settings: dict[str, Any]) -> None:
    if is_provenance(settings):
        provenance = json.loads((output_directory / "provenance.json").read_bytes())
        print_messages(*(f"Warning: {change}" for change in compare_provenance(settings, provenance)))
    print((output_directory / "work/summary.txt").read_text(encoding="utf-8"))
    print(f"Report: {output_directory / 'report.html'}")

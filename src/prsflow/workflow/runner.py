"""Run one step inside a Snakemake job. A rule's script calls this and nothing else."""

import gc
import os
import resource
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from prsflow.core.errors import format_error
from prsflow.core.parallel import configure_process
from prsflow.core.progress import report_progress

MIN_THREADS_VARIABLE = "PRSFLOW_MIN_THREADS"


def run_job(snakemake: Any, step_name: str) -> None:
    """Run the module `prsflow.steps.<step_name>`. The job's log gets its cost, or its error message."""
    status = _run_step(snakemake, step_name)
    gc.freeze()  # Skips the collection at exit, which takes 0.1 s.
    sys.exit(status)


def _run_step(snakemake: Any, step_name: str) -> int:
    _remove_launcher_packages()
    configure_process()
    start_time, log_path = time.perf_counter(), Path(snakemake.log[0])
    threads = max(snakemake.threads, int(os.environ.get(MIN_THREADS_VARIABLE, 1)))
    try:
        from prsflow.steps.base import Job

        step = import_module(f"prsflow.steps.{step_name}")
        parameters = step.Parameters.model_validate(snakemake.params.settings["parameters"])
        with report_progress(log_path.stem):
            step.run(parameters, Job(snakemake.input, snakemake.output, snakemake.wildcards, threads))
        unit = 2**20 if sys.platform == "darwin" else 2**10
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // unit
        log_path.write_text(
            f"{snakemake.rule} took {time.perf_counter() - start_time:.2f} s on {threads} threads, "
            f"and {peak_megabytes} MB of the {snakemake.resources.get('mem_mb')} MB declared, "
            f"with {sys.executable}\n"
        )
    except Exception as error:
        message = format_error(error) or f"Error in {snakemake.rule}:\n{traceback.format_exc()}"
        sys.stderr.write(message)
        with suppress(OSError):  # The disk may be full.
            log_path.write_text(message, encoding="utf-8")
        return 1
    return 0


def _remove_launcher_packages() -> None:
    """Snakemake appends the launcher's `sys.path`, which would hide a conda environment's missing packages.

    prsflow itself is already imported from there, which keeps it at the workflow's version.
    """
    if os.environ.get("PRSFLOW_LAUNCHER", sys.prefix) != sys.prefix:
        sys.path[:] = [entry for entry in sys.path if Path(entry).is_relative_to(sys.prefix)]

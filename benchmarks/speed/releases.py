"""Whole commands beside those of an earlier commit, on the same inputs."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.speed.genome import SimulatedGenome
from benchmarks.speed.gwas import EXACT_TOLERANCE
from benchmarks.speed.harness import SCRIPT_DIRECTORY, SMALL, Harness, Shape
from benchmarks.speed.inputs import DISCOVERY_FRACTION, Cohort, read_tsv
from benchmarks.speed.stages import COVARIATES, TRAITS
from benchmarks.speed.study import include_job_memory
from benchmarks.speed.tables import Agreement, Comparison, check_tolerance, print_header, print_row
from prsflow.domain.traits import DISCOVERY, TARGET, TUNING
from prsflow.io.tables.writing import write_table
from prsflow.simulate.chromosomes import compute_mean_spacing

BASELINE_COMMIT = "9a3ef92"
ROOT = SCRIPT_DIRECTORY.parent.parent
# A change to a sampler or to the GWAS model leaves fitted scores similar, but not equal.
MAX_DECORRELATION = 0.1
# The baseline has no mixed model, and rejects this key.
_FIXED_MODEL = {"gwas": {"model": "fixed"}}


@dataclass(frozen=True)
class Command:
    """A `prsflow run` of `config`, as far as the file `target` in its output directory if one is given.

    `compare` takes both output directories. `current_settings` are added for the current commit only.
    """

    label: str
    config: dict[str, Any]
    target_ratio: float
    compare: Callable[[Path, Path], Agreement]
    target: str = ""
    current_settings: dict[str, Any] = field(default_factory=dict)
    is_single_core: bool = False


def install_baseline(directory: Path) -> None:
    """Extract `BASELINE_COMMIT` into `directory` with its locked dependencies, unless it is installed."""
    if not (directory / ".venv/bin/prsflow").exists():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", BASELINE_COMMIT])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory)
        uv = shutil.which("uv") or ROOT / ".tools/bin/uv"
        subprocess.run([uv, "sync", "--quiet", "--frozen", "--no-dev"], cwd=directory, check=True)


def _read_git_file(path: str) -> bytes:
    return subprocess.check_output(["git", "-C", ROOT, "show", f"{BASELINE_COMMIT}:{path}"])


def _correlate_scores(baseline: pd.DataFrame, current: pd.DataFrame) -> Agreement:
    """A score that `current` lacks counts as a disagreement."""
    correlations = baseline.corrwith(current).reindex(baseline.columns)
    return check_tolerance("1 - lowest correlation of scores", 1 - correlations, MAX_DECORRELATION)


def _compare_studies(*directories: Path) -> Agreement:
    """C+T is not compared: it follows the GWAS, and only the current default may choose a mixed model."""
    tables = [read_tsv(directory / "individuals/scores.tsv.gz", index_col="IID") for directory in directories]
    return _correlate_scores(*(table.select_dtypes("float").filter(regex=r"(?<!\.ct)$") for table in tables))


def _compare_weights(genotypes: str, target: str, *directories: Path) -> Agreement:
    """Compare scores rather than weights, which variants in LD can share in many ways."""
    tables = []
    for directory in directories:
        path = directory.parent / "scores.tsv"
        command = ["score", directory / target, "--genotypes", genotypes, "--output", path]
        subprocess.run([Path(sys.executable).with_name("prsflow"), *command], check=True, capture_output=True)
        tables.append(read_tsv(path, index_col="IID").iloc[:, 0].to_frame("score"))
    return _correlate_scores(*tables)


def _compare_gwas(target: str, *directories: Path) -> Agreement:
    baseline, current = (read_tsv(directory / target, index_col="rsid") for directory in directories)
    differences = (current["beta"] - baseline["beta"]) / baseline["standard_error"]
    return check_tolerance("largest gap in beta, in SEs", differences, EXACT_TOLERANCE)


def _prepare_demo(_harness: Harness) -> Command:
    config = yaml.safe_load(_read_git_file("config/config.yaml"))
    return Command(f"The demo of {BASELINE_COMMIT}", config, 2, _compare_studies)


def _prepare_mice(_harness: Harness) -> Command | None:
    if "PRSFLOW_TEST_DATA" not in os.environ:
        return None
    directory = Path(os.environ["PRSFLOW_TEST_DATA"], "mice").resolve()
    config = {
        "genotypes": str(directory / "mice.bed"),
        "samples": str(directory / "phenotypes.tsv"),
        "covariates": ["sex"],
        "traits": {"CD8": {"type": "quantitative"}},
        "split": {"column": "set", "max_kinship": None},
    }
    return Command("A study of the mice", config, 2, _compare_studies)


def _write_external_gwas(harness: Harness, shape: Shape) -> tuple[Path, dict[str, Any]]:
    """Write a cohort and a GWAS of one ancestry. Return the phenotypes, and a config that fits `bayes`."""
    directory = harness.work_directory / f"external{shape.sample_count}x{shape.variant_count}"
    phenotype_path = directory / "phenotypes.tsv"
    if not phenotype_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        spacing = compute_mean_spacing(shape.variant_count)
        genome = SimulatedGenome(harness.seed, shape.variant_count, spacing, ancestry_count=1)
        write_table(genome.draw_gwas(0, shape.variant_count // 2), directory / "gwas.tsv.gz", digits=6)
        write_table(genome.write_samples(directory / "cohort.bed", shape.sample_count), phenotype_path)
    score = {"method": "bayes", "sumstats": str(directory / "gwas.tsv.gz"), "overlap": "none"}
    return phenotype_path, {"genotypes": str(directory / "cohort.bed"), "scores": {"bayes": score}}


def _prepare_external_study(harness: Harness) -> Command:
    phenotype_path, config = _write_external_gwas(harness, SMALL)
    config |= {"samples": str(phenotype_path), "covariates": ["age", "sex"]}
    config |= {"traits": {"height": TRAITS["height"]}}
    return Command(f"A study from one external GWAS, {SMALL}", config, 2, _compare_studies)


def _prepare_bayes_from_statistics(harness: Harness) -> Command:
    shape, target = harness.size.ld_panel, "weights/bayes.txt.gz"
    _, config = _write_external_gwas(harness, shape)
    compare = partial(_compare_weights, config["genotypes"], target)
    return Command(f"`bayes` from statistics, LD from {shape}, to the weights", config, 3, compare, target)


def _build_split_config(cohort: Cohort, trait: str) -> tuple[Shape, dict[str, Any]]:
    """Return the discovery set's shape and a config with a given split and 12 covariates, as peers take."""
    path, discovery_count = (
        cohort.directory / "split.tsv",
        int(DISCOVERY_FRACTION * cohort.shape.sample_count),
    )
    if not path.exists():
        table = cohort.read_phenotypes()
        table["set"] = np.select(
            [table.index < discovery_count, table.index % 2 == 0], [DISCOVERY, TUNING], TARGET
        )
        write_table(table, path, digits=6)
    return cohort.shape._replace(sample_count=discovery_count), {
        "genotypes": str(cohort.bed_path),
        "samples": str(path),
        "covariates": list(COVARIATES),
        "pcs": 0,
        "traits": {trait: TRAITS[trait]},
        "split": {"column": "set", "max_kinship": None},
        "scores": {"bayes": {"method": "bayes"}},
    }


def _prepare_gwas(model: str, trait: str, harness: Harness) -> Command:
    shape, config = _build_split_config(Cohort.from_shape(harness, harness.size.main), trait)
    target = f"gwas/{trait}.tsv.gz"
    label = f"{model} GWAS, {shape}, to the GWAS file"
    return Command(label, config, 2, partial(_compare_gwas, target), target, _FIXED_MODEL)


def _prepare_bayes_from_genotypes(harness: Harness) -> Command:
    shape, config = _build_split_config(Cohort.from_shape(harness, harness.size.structure), "height")
    config["pcs"] = 2  # The covariates leave enough ancestry to make the fit discard its LD.
    target = "weights/height.bayes.txt.gz"
    compare = partial(_compare_weights, config["genotypes"], target)
    label = f"`bayes` from genotypes, {shape}, one core, to the weights"
    return Command(label, config, 1, compare, target, _FIXED_MODEL, is_single_core=True)


ROWS: dict[str, Callable[[Harness], Command | None]] = {
    "demo": _prepare_demo,
    "mice": _prepare_mice,
    "external": _prepare_external_study,
    "linear": partial(_prepare_gwas, "Linear", "height"),
    "logistic": partial(_prepare_gwas, "Logistic", "t2d"),
    "bayes-statistics": _prepare_bayes_from_statistics,
    "bayes-genotypes": _prepare_bayes_from_genotypes,
}


def _compare_commits(
    harness: Harness, row: str, command: Command, baseline: Path, generate_only: bool
) -> Comparison | None:
    """Each commit runs in releases/`row`/COMMIT/out, where its config and its results remain."""
    commits = {
        BASELINE_COMMIT: (baseline / ".venv/bin/prsflow", {}),
        "current": (Path(sys.executable).with_name("prsflow"), command.current_settings),
    }
    timings, directories = [], []
    for commit, (program, settings) in commits.items():
        runner = replace(harness, work_directory=harness.work_directory / "releases" / row / commit)
        config = {"output": "results/study"} | command.config | settings
        arguments = [program, "run", runner.write_config("study", config)]
        arguments += [f"{config['output']}/{command.target}"] if command.target else []
        if command.is_single_core:
            arguments = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), *arguments, "--cores", 1]
        if not generate_only:
            stale_paths = [runner.output_directory / name for name in ("results", ".snakemake")]
            timings.append(runner.time_command(*arguments, stale_paths=stale_paths))
            directories.append(runner.output_directory / config["output"])
    if generate_only:
        return None
    current_timing, agreement = include_job_memory(timings[1], directories[1]), command.compare(*directories)
    return Comparison(
        command.label, BASELINE_COMMIT, timings[0], current_timing, command.target_ratio, agreement
    )


def print_table(harness: Harness, rows: Sequence[str], baseline: Path, generate_only: bool) -> bool:
    """Print the comparisons of `rows`, and return True if all agree. `baseline` is the commit's checkout."""
    install_baseline(baseline)
    if not generate_only:
        print_header(*Comparison.COLUMNS)
    all_agree = True
    for row in rows:
        if not (command := ROWS[row](harness)):
            print(f"releases/{row} is skipped: PRSFLOW_TEST_DATA is not set.", file=sys.stderr)
        elif comparison := _compare_commits(harness, row, command, baseline, generate_only):
            print_row(*comparison.format_cells())
            all_agree &= comparison.agreement.is_within_tolerance
    return all_agree

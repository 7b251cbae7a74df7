"""Run prsflow as its users do, and read what it wrote."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import yaml

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def run_command(directory, *arguments, program=BIN / "prsflow", succeeds=True, **options):
    """Return everything that the command printed."""
    completed = subprocess.run(
        [program, *map(str, arguments)],
        cwd=directory,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )
    assert (completed.returncode == 0) == succeeds, completed.stdout
    assert "Traceback" not in completed.stdout, completed.stdout
    return completed.stdout


def write_config(directory, config, name="study.yaml"):
    Path(directory, name).write_text(yaml.safe_dump({"output": "out", **config}, sort_keys=False))
    return name


def run_study(directory, config, *arguments, **options):
    return run_command(directory, "run", write_config(directory, config), *arguments, **options)


def parse_steps(output_text):
    """Return the steps that a run printed, without their shards and traits."""
    return {re.split(r", shard| for | of ", step)[0] for step in re.findall(r"/\d+\] (.*)", output_text)}


def read_table(output, name):
    return pd.read_csv(Path(output, name), sep="\t", dtype={"IID": str})


def read_metric(output, name, model, **filters):
    rows = read_table(output, "tables/metrics.tsv")
    for column, value in {"group": "all", "metric": name, "model": model, **filters}.items():
        rows = rows[rows[column] == value]
    assert len(rows) == 1, rows
    return rows.iloc[0]


def read_results(output, directories=("tables", "weights", "gwas", "individuals")):
    """The bytes of every file that must be reproducible."""
    files = {
        str(path.relative_to(output)): path.read_bytes()
        for name in directories
        for path in Path(output, name).rglob("*.*")
    }
    assert files
    return files


def list_differences(first, second):
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def make_small_study(cohort, **changes):
    return {
        "genotypes": str(cohort / "cohort.bed"),
        "samples": str(cohort / "phenotypes.tsv"),
        "covariates": ["age", "sex"],
        "pcs": 2,
        "traits": {"height": {"type": "quantitative"}},
        "bootstrap": {"replicates": 50},
        **changes,
    }

"""`prsflow meta`: pool the results of finished studies."""

from collections.abc import Sequence
from pathlib import Path

from prsflow.core.diagnostics import print_messages
from prsflow.core.errors import InputError
from prsflow.io import output_directory
from prsflow.io.tables.writing import write_table
from prsflow.report.formatting import format_list
from prsflow.report.meta_analysis import pool_metrics, read_cohorts
from prsflow.report.meta_page import select_main_metrics, write_meta_report

_TABLE = "tables/meta_analysis.tsv"


def run_meta_analysis(directories: Sequence[Path], output: Path) -> None:
    """Write the table, the report and the figures. `output` may hold only an earlier meta-analysis."""
    _validate_output(directories, output)
    metrics = read_cohorts(directories)
    pooled = pool_metrics(metrics)
    selection = select_main_metrics(pooled)
    stems = [metric.stem for values in selection.values() for metric in values if metric.stem]
    paths = [output / _TABLE, output / "report.html"]
    paths += [output / "figures" / f"{stem}.{suffix}" for stem in stems for suffix in ("svg", "png")]
    output_directory.lock_output_directory(output, paths)
    write_table(pooled, output / _TABLE)
    write_meta_report(output, metrics, selection)
    output_directory.remove_stale_results(output, paths)

    pairs = dict.fromkeys(zip(metrics["trait"], metrics["score"], strict=True))
    if unpooled := [f"{trait}.{score}" for trait, score in pairs if (trait, score) not in selection]:
        print_messages(
            f"Note: not pooled, since fewer than two studies estimate them: {format_list(unpooled)}."
        )
    for (trait, score), (effect, *_) in selection.items():
        cohorts = f"{effect.row.cohorts} cohorts, I² {effect.row.i2:.0%}"
        print(f"{trait}, {score}: {effect.label} {effect.estimate} in {cohorts}.")
    print(f"Report: {output / 'report.html'}")


def _validate_output(directories: Sequence[Path], output: Path) -> None:
    for directory in directories:
        if output.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"The output {output} is within the study {directory}. Name another directory.")
    output_directory.validate_output_directory(output)
    if output_directory.has_results(output) and not (output / _TABLE).exists():
        raise InputError(f"The output directory {output} holds a study. Name a new or empty directory.")

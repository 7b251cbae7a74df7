"""Write the figures, the report and provenance.json, and delete the results of earlier settings."""

import json
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

from prsflow.config.loading import build_provenance, compute_checksums
from prsflow.config.output_paths import OutputPaths
from prsflow.config.study import Study
from prsflow.core.diagnostics import format_diagnostics
from prsflow.core.files import write_text
from prsflow.io.output_directory import register_results, remove_stale_results
from prsflow.steps.base import Job, StepParameters, StudyContext

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables


class Parameters(StepParameters):
    study: Study
    config: dict[str, Any]
    snakemake_version: str

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(study=context.study, config=context.config, snakemake_version=version("snakemake"))

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(self.study.input_paths))


def write_report_files(
    study: Study, results: ResultTables, provenance: Mapping[str, Any], threads: int
) -> str:
    """Return the summary for the terminal."""
    from prsflow.report.disclosure import suppress_small_cells
    from prsflow.report.methods_text import render_methods_text
    from prsflow.report.page import write_report
    from prsflow.report.plots.rendering import draw_figures
    from prsflow.report.verdict import format_headlines

    outputs, versions = OutputPaths(study), provenance["versions"]
    warnings, results = (
        format_diagnostics(results.diagnostics, "warning"),
        suppress_small_cells(results, study),
    )
    # The figures are drawn in work/ and then moved, because the manifest needs their names first.
    staging_directory, figures_directory = outputs / "work/figures", outputs / "figures"
    shutil.rmtree(staging_directory, ignore_errors=True)
    draw_figures(results, study, staging_directory, threads)
    figure_paths = [figures_directory / path.name for path in staging_directory.iterdir()]
    register_results(outputs.directory, figure_paths)
    shutil.rmtree(figures_directory, ignore_errors=True)
    staging_directory.rename(figures_directory)

    write_text(outputs / "provenance.json", json.dumps(provenance, indent=2) + "\n")
    write_text(outputs / "methods.txt", render_methods_text(results, study, versions) + "\n")
    write_report(outputs / "report.html", results, study, figures_directory, versions)
    remove_stale_results(outputs.directory, [*outputs.results, *figure_paths])
    return "\n".join([*warnings, "", *format_headlines(results, study), ""])


def run(parameters: Parameters, job: Job) -> None:
    checksums = (job.load("checksums") or {}) | compute_checksums(parameters.paths, job.threads)
    provenance = build_provenance(parameters.config, checksums, snakemake=parameters.snakemake_version)
    write_text(
        job.output.summary, write_report_files(parameters.study, job.load_results(), provenance, job.threads)
    )

"""The results of an evaluation or of a whole study, for notebooks."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from prsflow.config.loading import build_provenance
from prsflow.config.study import Study
from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.core.errors import InputError
from prsflow.domain.results import ResultTables
from prsflow.report.figure_index import list_figures
from prsflow.report.page import render_summary_html, write_report
from prsflow.report.results import POOLED_TABLES
from prsflow.report.verdict import format_headlines

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate` or `run_study`. It prints as its verdict, and shows as HTML in a notebook.

    Its tables are exact. The HTML, the figures and the report hide counts below `min_cell_count`.

    Attributes:
        metrics: Every metric with its interval, as in tables/metrics.tsv.
        quantiles: The outcome in each quantile of each score.
        comparisons: The paired differences between scores.
        tables: Every table by name, with those behind the figures and the `notes`.
        figures: The names of the report's figures, for `plot`.
        verdict: The warnings, and one paragraph per trait.
    """

    _results: ResultTables
    _study: Study

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return self._results.to_dict() | {"notes": self._results.render_notes()}

    @property
    def metrics(self) -> pd.DataFrame:
        return self._results["metrics"]

    @property
    def quantiles(self) -> pd.DataFrame:
        return self._results["quantiles"]

    @property
    def comparisons(self) -> pd.DataFrame:
        return self._results["comparisons"]

    @property
    def figures(self) -> list[str]:
        return list_figures(self._results, self._study)

    @cached_property
    def verdict(self) -> str:
        warnings = format_diagnostics(self._results.diagnostics, "warning")
        return "\n".join([*warnings, *format_headlines(self._results, self._study)])

    def plot(self, name: str) -> Figure:
        """Draw a figure as the report shows it or, if the report omits it for its small counts, exactly.

        Args:
            name: One of `figures`, such as "t2d.roc"; or "roc" alone, if only one trait has that figure.

        Returns:
            A matplotlib figure, which is independent of pyplot.

        Example:
            >>> result = prsflow.evaluate(samples, "t2d", "binary", "prs", replicates=100)
            >>> result.plot("roc").savefig("roc.pdf")
        """
        from prsflow.report.plots.rendering import create_figure

        if any(name in (figure, figure.rpartition(".")[2]) for figure in self.figures):
            return create_figure(self._results, self._study, name)
        tables = self._results.to_dict()
        tables |= {
            f"pooled_{table}": tables[table]
            for table in POOLED_TABLES
            if table in tables and table != "quantiles"
        }
        figure = create_figure(
            ResultTables(**tables), self._study.model_copy(update={"min_cell_count": 0}), name
        )
        print_messages(f"Warning: '{name}' reveals counts below `min_cell_count`, so the report omits it.")
        return figure

    def write_report(self, path: str | Path, *, overwrite: bool = False) -> Path:
        """Write the report as one self-contained HTML page.

        Args:
            path: The file to write.
            overwrite: Replace the file if it exists.

        Returns:
            The path of the page.

        Example:
            >>> result = prsflow.evaluate(samples, "height", "quantitative", "prs", replicates=100)
            >>> result.write_report("height.html").name
            'height.html'
        """
        from prsflow.report.plots.rendering import draw_figures

        path = Path(path)
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Name another file, or pass overwrite=True.")
        with tempfile.TemporaryDirectory() as directory:
            draw_figures(self._results, self._study, Path(directory), 1)
            write_report(path, self._results, self._study, directory, build_provenance({}, {})["versions"])
        return path

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return render_summary_html(self._results, self._study)

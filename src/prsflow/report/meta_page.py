"""The report of a meta-analysis: the main pooled metrics, with forest plots."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from prsflow import __version__
from prsflow.core.files import to_file_name, write_text
from prsflow.report.formatting import Estimate, format_metric
from prsflow.report.meta_analysis import EFFECT_METRICS, KEYS
from prsflow.report.page import encode_svg, render_template
from prsflow.report.plots import canvas
from prsflow.report.plots.accuracy import create_forest_plot

# Each entry is a model and its alternative metrics, of which the page shows the first that was pooled.
_PLOTTED_METRICS = (
    ("full", EFFECT_METRICS),
    ("incremental", ("liability_r2", "r2", "c_index", "auc")),
    ("frozen", ("observed_expected",)),
)
_LISTED_METRICS = (
    ("full", ("auc", "c_index")),
    ("frozen", ("calibration_slope",)),
    ("frozen", ("auc", "uno_c_index", "c_index")),
    ("baseline_incremental", ("auc", "uno_c_index")),
    ("within_family", EFFECT_METRICS),
)
_MODEL_SUFFIXES = {
    "frozen": ", not refitted",
    "baseline_incremental": ", gain over the baseline risk",
    "within_family": ", within families",
}


@dataclass(frozen=True)
class PooledMetric:
    """A row of the meta-analysis table, with the stem of its forest plot, or '' if it has none."""

    row: Any
    stem: str

    @property
    def estimate(self) -> Estimate:
        return _to_estimate(self.row)

    @property
    def label(self) -> str:
        return format_metric(self.row.metric, self.row.model) + _MODEL_SUFFIXES.get(self.row.model, "")


def _to_estimate(row: Any) -> Estimate:
    return Estimate(row.estimate, row.ci_low, row.ci_high, row.metric, row.model)


def select_main_metrics(pooled: pd.DataFrame) -> dict[tuple[str, str], list[PooledMetric]]:
    """Return the metrics that the page shows, by trait and score. Optimism-corrected ones take precedence."""
    rows = {(row.trait, row.score, row.metric, row.model): row for row in pooled.itertuples()}
    selection: dict[tuple[str, str], list[PooledMetric]] = {}
    for trait, score in pooled[["trait", "score"]].drop_duplicates().itertuples(index=False):
        for entry in (*_PLOTTED_METRICS, *_LISTED_METRICS):
            model, metrics = entry
            keys = [(trait, score, name + suffix, model) for name in metrics for suffix in ("_corrected", "")]
            if row := next((rows[key] for key in keys if key in rows), None):
                stem = f"{to_file_name(trait)}.{to_file_name(score)}.{row.metric}"
                metric = PooledMetric(row, stem if entry in _PLOTTED_METRICS else "")
                selection.setdefault((trait, score), []).append(metric)
    return selection


def write_meta_report(
    directory: Path, metrics: pd.DataFrame, selection: dict[tuple[str, str], list[PooledMetric]]
) -> None:
    """Write report.html and figures/. `metrics` holds the cohorts' own estimates."""
    (directory / "figures").mkdir(exist_ok=True)
    cohorts_by_key, images = metrics.groupby(KEYS, sort=False), {}
    with canvas.apply_style():
        for metric in (metric for values in selection.values() for metric in values if metric.stem):
            cohorts = cohorts_by_key.get_group(tuple(getattr(metric.row, key) for key in KEYS))
            rows = [
                ("Pooled", metric.estimate),
                *((row.cohort, _to_estimate(row)) for row in cohorts.itertuples()),
            ]
            is_ratio = "ratio" in metric.row.metric.split("_") or metric.row.metric == "observed_expected"
            figure, axes = create_forest_plot(rows, metric.label, float(is_ratio))
            axes.plot(metric.estimate.value, 0, "D", color=canvas.VERMILION, markersize=8)
            canvas.save_figure(figure, directory / "figures" / metric.stem)
            images[metric.stem] = encode_svg(directory / "figures" / f"{metric.stem}.svg")
    sizes = metrics[metrics["metric"].isin(EFFECT_METRICS) & (metrics["model"] == "full")]
    page = render_template(
        "meta_report.html",
        selection=selection,
        images=images,
        sizes=list(sizes.drop_duplicates(["cohort", "trait"]).itertuples()),
        version=__version__,
    )
    write_text(directory / "report.html", page)

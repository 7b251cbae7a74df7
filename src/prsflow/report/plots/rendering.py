"""Draw every figure of a study, as PNG and SVG."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.domain.results import ResultTables
from prsflow.report.figure_index import index_figures
from prsflow.report.plots import accuracy, canvas, genetics, risk
from prsflow.report.results import StudyResults, TraitResults

PLOTS: dict[str, Callable[[Any], Figure]] = {
    "scores": accuracy.plot_scores,
    "differences": accuracy.plot_differences,
    "groups": accuracy.plot_groups,
    "pitfalls": accuracy.plot_pitfalls,
    "quantiles": accuracy.plot_quantiles,
    "roc": accuracy.plot_roc,
    "distributions": accuracy.plot_distributions,
    "bootstrap_histogram": accuracy.plot_bootstrap_histogram,
    "ancestry_accuracy": accuracy.plot_ancestry_accuracy,
    "pc_correlations": accuracy.plot_pc_correlations,
    "survival_curves": risk.plot_survival_curves,
    "risk": risk.plot_risk,
    "calibration": risk.plot_calibration,
    "decision": risk.plot_decision,
    "baseline_calibration": risk.plot_baseline_calibration,
    "baseline_decision": partial(risk.plot_decision, table_name="baseline_decision"),
    "frozen_calibration": risk.plot_frozen_calibration,
    "frozen_decision": partial(risk.plot_decision, table_name="frozen_decision"),
    "baseline_distributions": risk.plot_baseline_distributions,
    "threshold_search": genetics.plot_threshold_search,
    "manhattan": genetics.plot_manhattan,
    "qq": genetics.plot_qq,
    "pc_density": genetics.plot_pc_density,
    "pc_variance": genetics.plot_pc_variance,
    "kinship_histogram": genetics.plot_kinship_histogram,
}


def create_figure(tables: ResultTables, study: Study, name: str) -> Figure:
    """Return a figure of `list_figures`. `name` may omit the trait if only one trait has that figure."""
    figures = index_figures(StudyResults.from_exact_tables(tables, study))
    stems = [name] if name in figures else [stem for stem, (kind, _) in figures.items() if kind == name]
    if len(stems) != 1:
        problem = "is ambiguous" if stems else "is not available for these results"
        raise InputError(f"Figure '{name}' {problem}. Choose one of: {', '.join(stems or figures)}.")
    kind, results = figures[stems[0]]
    with canvas.apply_style():
        figure = _plot_figure(kind, results)
        figure.draw_without_rendering()  # Ticks are created lazily, and must be created under the style.
    return figure


def draw_figures(tables: ResultTables, study: Study, directory: str | Path, process_count: int) -> None:
    """Write `<trait>.<figure>` and the cohort's `<figure>`, each as .png and .svg."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    figures = index_figures(StudyResults.from_exact_tables(tables, study))
    tasks = [(kind, results, Path(directory, stem)) for stem, (kind, results) in figures.items()]
    worker_count = max(1, min(process_count, len(tasks)))
    batches = [tasks[worker::worker_count] for worker in range(worker_count)]
    if worker_count == 1:
        _draw_batch(tasks)
        return
    # Forked workers start with matplotlib imported, which takes as long as several figures.
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as pool:
        list(pool.map(_draw_batch, batches))


def _plot_figure(kind: str, results: StudyResults) -> Figure:
    if isinstance(results, TraitResults) and kind in results.interaction_figures:
        return accuracy.plot_interaction(results, results.interaction_figures[kind])
    if isinstance(results, TraitResults) and kind in results.group_calibration_figures:
        return risk.plot_group_calibration(results, results.group_calibration_figures[kind])
    return PLOTS[kind](results)


def _draw_batch(tasks: list[tuple[str, StudyResults, Path]]) -> None:
    with canvas.apply_style():
        for figure, results, stem in tasks:
            canvas.save_figure(_plot_figure(figure, results), stem)

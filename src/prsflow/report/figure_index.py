"""Which figures a study has. The Python API lists them without importing matplotlib."""

import numpy as np
import pandas as pd

from prsflow.config.study import Study
from prsflow.core.files import to_file_name
from prsflow.domain.results import ResultTables
from prsflow.report.results import POOLED_TABLES, StudyResults, TraitResults

# Figures are named for their tables. These show the headline score.
SCORE_FIGURES = (
    "quantiles",
    "roc",
    "survival_curves",
    "distributions",
    "bootstrap_histogram",
    "ancestry_accuracy",
    "pc_correlations",
    "risk",
    "calibration",
    "decision",
    "baseline_calibration",
    "baseline_decision",
    "baseline_distributions",
    "frozen_calibration",
    "frozen_decision",
)
TRAIT_FIGURES = ("pitfalls", "threshold_search", "manhattan", "qq")
COHORT_FIGURES = ("pc_density", "pc_variance", "kinship_histogram")
MAX_POOLED_AUC_ERROR = 0.03


def list_figures(tables: ResultTables, study: Study) -> list[str]:
    """Return the names of a study's figures: `<trait>.<figure>`, then the cohort's `<figure>`."""
    return list(index_figures(StudyResults.from_exact_tables(tables, study)))


def index_figures(results: StudyResults) -> dict[str, tuple[str, StudyResults]]:
    """Return the kind of figure and the results to draw it from, by file stem."""
    return {
        stem: (figure, subject)
        for subject in [*results.traits, results]
        for figure, stem in get_figure_stems(subject).items()
    }


def get_figure_stems(results: StudyResults) -> dict[str, str]:
    """Return the file stem of each figure of a trait or of the cohort.

    Drawing and the page both use this list, so a stale file is never embedded.
    """
    if not isinstance(results, TraitResults):
        return {figure: figure for figure in COHORT_FIGURES if results.has_rows(figure)}
    is_drawn_by_figure = {
        "scores": len(results.scores) > 1,
        "differences": bool(results.differences),
        "groups": bool(results.groups),
        **{figure: _should_draw(results, figure) for figure in SCORE_FIGURES},
        **dict.fromkeys([*results.interaction_figures, *results.group_calibration_figures], True),
        **{figure: results.has_rows(figure) for figure in TRAIT_FIGURES},
    }
    return {
        figure: f"{to_file_name(results.name)}.{figure}"
        for figure, is_drawn in is_drawn_by_figure.items()
        if is_drawn
    }


def list_withheld_figures(trait: TraitResults) -> list[str]:
    """Return the figures that have a table, but too few points after small cells are pooled."""
    return [
        figure
        for figure in POOLED_TABLES
        if trait.has_rows(figure, score=trait.get_plotted_score(figure)) and not _should_draw(trait, figure)
    ]


def _should_draw(trait: TraitResults, figure: str) -> bool:
    table = trait.get_plot_data(figure)
    if table.empty:
        return False
    match figure:
        case "calibration":  # A single bin lies on the diagonal for any model.
            return table["observed"].count() > 1
        case "baseline_calibration" | "frozen_calibration":
            return table["observed"].count() > 0
        case "baseline_decision":
            return trait.get_plot_data(figure, strategy="baseline_plus_score")["net_benefit"].count() > 1
        case "frozen_decision":
            return trait.get_plot_data(figure, strategy="frozen")["net_benefit"].count() > 1
        case "survival_curves":
            return table["score_group"].nunique() > 1
        case "decision":
            return trait.get_plot_data(figure, strategy="full")["net_benefit"].count() > 1
        case "roc":  # With few cases, pooling flattens a good curve towards the diagonal.
            auc_errors = _compute_roc_areas(table) - _compute_roc_areas(
                trait.get_table(figure, score=trait.score)
            )
            return bool(auc_errors.abs().max() <= MAX_POOLED_AUC_ERROR)
    return True


def _compute_roc_areas(curves: pd.DataFrame) -> pd.Series:
    return curves.groupby("model").apply(
        lambda curve: np.trapezoid(curve["true_positive_rate"], curve["false_positive_rate"])
    )

"""Tests between scores (difference and added value), and between the levels of a grouping column."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr

from prsflow.core.arrays import Floats
from prsflow.core.parallel import map_ordered
from prsflow.domain.result_schemas import SCHEMAS
from prsflow.evaluation.assessment import Assessment
from prsflow.evaluation.inference import (
    NO_INTERVAL,
    NORMAL_QUANTILE,
    TAIL_PROBABILITY,
    Effect,
    Interval,
    compute_bootstrap_p_value,
    compute_expansion_factor,
    compute_percentile_interval,
    compute_signed_interval,
    estimate_effects,
)
from prsflow.evaluation.metric_table import AucEstimates, Row
from prsflow.evaluation.metrics import METRICS, Metric, list_metrics
from prsflow.evaluation.target import Subset, compute_standard_deviation
from prsflow.stats.significance import adjust_holm

MAX_SCORES_FOR_ALL_PAIRS = 20  # Each pair costs a regression on all samples.
DIFFERENCE_TOLERANCE = 1e-12


def build_comparison_table(
    assessments: Sequence[Assessment], model_aucs: dict[str, AucEstimates]
) -> pd.DataFrame:
    """Compare every pair of scores in a subset, as a minus b. P-values are adjusted within each test."""
    tests = [
        list(compare_by_bootstrap(assessments, metric, model))
        for metric in list_metrics(assessments[0].subset.target)
        for model in metric.compared_models
    ]
    if model_aucs:
        tests += [
            list(compare_by_delong(assessments, model, model_aucs[model])) for model in ("score", "full")
        ]
    return _to_table("comparisons", [row for rows in tests for row in _add_adjusted_p_values(rows)])


def compare_by_bootstrap(assessments: Sequence[Assessment], metric: Metric, model: str) -> Iterator[Row]:
    """Yield the paired bootstrap test of each pair of scores.

    Any score improves a fitted model in every replicate, so noise would outperform a constant. The p-value of
    a difference between fitted models is therefore at least that of the better score's effect.
    """
    estimates = [assessment.compute_estimate(metric, model) for assessment in assessments]
    replicates = [assessment.compute_replicates(metric, model) for assessment in assessments]
    for (a, first), (b, second) in combinations(enumerate(assessments), 2):
        subset = first.subset
        difference = float(_subtract_metrics(estimates[a], estimates[b]))
        differences = (
            _subtract_metrics(replicates[a], replicates[b]) if subset.allows_intervals else np.empty(0)
        )
        expansion_factor = compute_expansion_factor(subset, first.name, second.name)
        low, high = compute_percentile_interval(differences, expansion_factor)
        p_value = compute_bootstrap_p_value(differences, expansion_factor)
        if model != "score":
            p_value = np.maximum(p_value, (first if difference > 0 else second).bootstrap_p_value)
            if p_value > 2 * TAIL_PROBABILITY:
                low, high = min(low, 0), max(high, 0)
        yield _build_row(first, second, metric.name, model, difference, (low, high), p_value, "bootstrap")


def compare_by_delong(assessments: Sequence[Assessment], model: str, aucs: AucEstimates) -> Iterator[Row]:
    """Yield DeLong's test of the difference in AUC for each pair of scores."""
    for (a, first), (b, second) in combinations(enumerate(assessments), 2):
        difference = aucs.auc[a] - aucs.auc[b]
        variance = max(aucs.covariance[a, a] + aucs.covariance[b, b] - 2 * aucs.covariance[a, b], 0)
        standard_error = np.sqrt(variance * first.subset.get_variance_factor(first.name, second.name))
        p_value = np.nan if difference else 1.0
        if standard_error:
            p_value = 2 * ndtr(-abs(difference) / standard_error)
        margin = NORMAL_QUANTILE * standard_error
        limits = difference - margin, difference + margin
        yield _build_row(first, second, "auc", model, difference, limits, p_value, "delong")


def build_added_value_table(subset: Subset, threads: int) -> pd.DataFrame:
    """Return each score's effect per SD, adjusted for the covariates and another score.

    Above `MAX_SCORES_FOR_ALL_PAIRS` scores, only the pairs that include the first score are fitted.
    """
    score_names = list(subset.target.scores)
    pairs = list(combinations(score_names, 2))
    if len(score_names) > MAX_SCORES_FOR_ALL_PAIRS:
        pairs = pairs[: len(score_names) - 1]

    def fit_pair(pair: tuple[str, str]) -> list[Row]:
        columns = np.column_stack([subset.standardize_score(name) for name in pair])
        effects = estimate_effects(subset, columns, *pair)
        if np.isnan(effects[1].coefficient):  # Of two collinear scores, neither effect is identifiable.
            effects[0] = estimate_effects(subset, columns[:, ::-1], *pair)[1]
        return [
            {"score": name, "added_to": other, **_mask_unbounded(effect), "p_value": 10**-effect.neg_log10_p}
            for name, other, effect in zip(pair, pair[::-1], effects, strict=True)
        ]

    rows = [row for pair_rows in map_ordered(fit_pair, pairs, threads) for row in pair_rows]
    return _to_table("added_value", _add_adjusted_p_values(rows))


def build_group_test_table(
    overall: Subset, levels: Sequence[Subset], assessments_by_group: dict[str, list[Assessment]]
) -> pd.DataFrame:
    """Compare each score across the `levels` of a grouping column, with the largest as the reference.

    `assessments_by_group` holds an assessment per score for each estimable subset.
    """
    reference = max(levels, key=lambda level: (level.is_estimable, len(level.trait)))
    rows: list[Row] = []
    for score_index, name in enumerate(overall.target.scores):
        assessments = {
            level.level: assessments_by_group[level.group][score_index]
            for level in levels
            if level.is_estimable
        }
        p_value = np.nan
        if assessments:
            p_value = compute_heterogeneity_p_value(overall.standardize_score(name), [*assessments.values()])
        for level in levels:
            ratio, (low, high) = np.nan, NO_INTERVAL
            if level.is_estimable:
                ratio, (low, high) = compute_relative_accuracy(
                    assessments[level.level], assessments[reference.level]
                )
            labels = {
                "score": name,
                "column": level.column,
                "level": level.level,
                "reference": reference.level,
            }
            estimates = {"relative_accuracy": ratio, "ci_low": low, "ci_high": high}
            rows.append({**labels, "n": level.counts["n"], **estimates, "p_heterogeneity": p_value})
    return _to_table("group_tests", rows)


def compute_heterogeneity_p_value(score: Floats, levels: Sequence[Assessment]) -> float:
    """Return Cochran's Q test of a common score effect in `levels`, each with separate covariate effects.

    Effects are rescaled to the SD of `score` in all samples, because its SD within a level depends on that
    level's allele frequencies.
    """
    levels = [level for level in levels if level.effect.standard_error > 0]
    if len(levels) < 2:
        return np.nan
    standard_deviations = np.array(
        [compute_standard_deviation(score[level.subset.selection], level.subset.weights) for level in levels]
    )
    effects = np.array([level.effect.coefficient for level in levels]) / standard_deviations
    # Derived from the t intervals, so that a level with few families has less weight.
    standard_errors = np.array([np.ptp(level.effect.limits) for level in levels]) / (2 * NORMAL_QUANTILE)
    precisions = (standard_deviations / standard_errors) ** 2
    pooled_effect = np.average(effects, weights=precisions)
    return float(chdtrc(len(levels) - 1, precisions @ (effects - pooled_effect) ** 2))


def compute_relative_accuracy(level: Assessment, reference: Assessment) -> tuple[float, Interval]:
    """Return the ratio of the accuracy in `level` to that in `reference`, and its interval.

    The ratio is unbounded if its denominator may be zero, so it is NaN unless the score's effect in
    `reference` is significant.
    """
    low, high = reference.effect.limits
    if not (low > 0 or high < 0):
        return np.nan, NO_INTERVAL
    if level is reference:
        return 1.0, (1.0, 1.0)
    estimate, replicates = _compute_accuracy(level)
    reference_estimate, reference_replicates = _compute_accuracy(reference)
    ratio = estimate / reference_estimate
    if not level.subset.allows_intervals:
        return ratio, NO_INTERVAL
    expansion_factor = max(
        compute_expansion_factor(assessment.subset, assessment.name) for assessment in (level, reference)
    )
    with np.errstate(all="ignore"):
        ratios = replicates / reference_replicates
        return ratio, compute_signed_interval(ratios, level.effect_replicates, expansion_factor)


def _compute_accuracy(assessment: Assessment) -> tuple[float, Floats]:
    """Return the headline R², or the squared coefficient if the headline is an effect, and its replicates."""
    name, model = assessment.subset.target.headline_metric
    if name == assessment.subset.trait.outcome.family.effect_metric:
        return assessment.effect.coefficient**2, assessment.effect_replicates**2
    return assessment.compute_estimate(METRICS[name], model), assessment.compute_replicates(
        METRICS[name], model
    )


def _mask_unbounded(effect: Effect) -> dict[str, float]:
    """Return `effect.reported`, or NaN if its interval is unbounded, as for nearly collinear scores."""
    reported = effect.reported
    is_unbounded = np.isfinite(effect.standard_error) and np.isnan(reported["ci_low"])
    return dict.fromkeys(reported, np.nan) if is_unbounded else reported


def _subtract_metrics(first: Floats | float, second: Floats | float) -> Floats:
    """Return `first - second`, or 0 where that is rounding error, as between two multiples of a score."""
    difference = np.subtract(first, second)
    return np.where(np.abs(difference) < DIFFERENCE_TOLERANCE, 0, difference)


def _add_adjusted_p_values(rows: list[Row]) -> list[Row]:
    adjusted = adjust_holm(np.array([row["p_value"] for row in rows], float))
    return [{**row, "p_adjusted": p_value} for row, p_value in zip(rows, adjusted, strict=True)]


def _build_row(
    first: Assessment,
    second: Assessment,
    metric: str,
    model: str,
    difference: float,
    limits: Interval,
    p_value: float,
    test: str,
) -> Row:
    labels = {"group": first.subset.group, "score_a": first.name, "score_b": second.name}
    estimates = {"difference": difference, "ci_low": limits[0], "ci_high": limits[1], "p_value": p_value}
    return {**labels, "metric": metric, "model": model, **estimates, "test": test}


def _to_table(name: str, rows: list[Row]) -> pd.DataFrame:
    """Return `rows` with the declared columns of the table `name`, except the label `trait`."""
    return pd.DataFrame(rows, columns=[column for column in SCHEMAS[name].columns if column != "trait"])

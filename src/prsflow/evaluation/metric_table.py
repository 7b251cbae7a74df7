"""The tables `metrics` and `coefficients`, with DeLong, DeLong and Clarke-Pearson's (1988) AUC intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.evaluation.assessment import Assessment
from prsflow.evaluation.inference import NO_INTERVAL, NORMAL_QUANTILE, Interval, extract_effects
from prsflow.evaluation.metrics import METRICS, Metric, list_metrics
from prsflow.evaluation.target import Subset
from prsflow.stats.regression import fit_model
from prsflow.stats.significance import compute_normal_neg_log10_p


class AucEstimates(NamedTuple):
    auc: Floats
    covariance: Floats


def supports_delong(subset: Subset) -> bool:
    return (
        subset.trait.outcome.family.has_controls
        and subset.strata is None
        and not subset.needs_robust_variance
    )


def estimate_aucs(is_case: Mask, predictors: Sequence[Floats]) -> AucEstimates:
    """Return each predictor's AUC (the mean placement value of the cases), and the AUCs' covariance."""
    case_placements = np.empty((len(predictors), np.count_nonzero(is_case)))
    control_placements = np.empty((len(predictors), np.count_nonzero(~is_case)))
    for index, predictor in enumerate(predictors):
        unique_values, ranks = np.unique(predictor, return_inverse=True)
        case_placements[index] = _compute_mid_cdf(ranks[~is_case], len(unique_values))[ranks[is_case]]
        control_placements[index] = _compute_mid_cdf(ranks[is_case], len(unique_values))[ranks[~is_case]]
    covariance = (
        np.cov(case_placements) / case_placements.shape[1]
        + np.cov(control_placements) / control_placements.shape[1]
    )
    return AucEstimates(case_placements.mean(axis=1), np.atleast_2d(covariance))


def estimate_model_aucs(subset: Subset) -> dict[str, AucEstimates]:
    """Return the AUCs by model: one for "covariates", and one per score for "score" and "full"."""
    trait, score_names = subset.trait, subset.target.scores
    is_case = trait.outcome.value == 1

    def fit_predictor(design: Floats) -> Floats:
        coefficients = np.nan_to_num(fit_model(trait.outcome, design, reported=slice(0)).coefficients)
        # Summed column by column, so that identical samples get identical predictions.
        terms = (column * coefficient for column, coefficient in zip(design.T, coefficients, strict=True))
        return sum(terms, np.zeros(len(design)))

    full_designs = (
        np.column_stack([trait.covariates, subset.standardize_score(name)]) for name in score_names
    )
    return {
        "covariates": estimate_aucs(is_case, [fit_predictor(trait.covariates)]),
        "score": estimate_aucs(is_case, [subset.standardize_score(name) for name in score_names]),
        "full": estimate_aucs(is_case, [fit_predictor(design) for design in full_designs]),
    }


def _compute_mid_cdf(ranks: Integers, rank_count: int) -> Floats:
    """Return, for each rank, the fraction of `ranks` below it, with ties counted as one half."""
    counts = np.bincount(ranks, minlength=rank_count)
    return (np.cumsum(counts) - counts / 2) / len(ranks)


Row = dict[str, Any]

COEFFICIENT_COLUMNS = ["term", "coefficient", "standard_error", "estimate", "ci_low", "ci_high", "p_value"]


def build_metric_rows(assessment: Assessment, model_aucs: dict[str, AucEstimates]) -> list[Row]:
    """Return the rows of a score in a subset: its effect, the bootstrapped metrics, and DeLong's AUCs."""
    subset, rows = assessment.subset, list(_iter_effect_rows(assessment))
    bootstrap_method = "family_bootstrap" if subset.has_relatives else "bootstrap"
    if subset.strata is not None and subset.strata.is_small.any():
        bootstrap_method = "stratum_bootstrap"
    for label, metric, model, corrected in _iter_bootstrap_metrics(subset):
        estimate = assessment.compute_estimate(metric, model, corrected=corrected)
        limits = assessment.compute_interval(metric, model, corrected=corrected)
        # Lee's formula can exceed 1, which a fraction of variance cannot.
        if metric.name == "liability_r2" and limits[1] > 1:
            limits = limits[0], 1.0
        method = "none" if assessment.is_degenerate(model) or np.isnan(limits[0]) else bootstrap_method
        standard_error = assessment.compute_standard_error(metric, model, corrected=corrected)
        rows.append(
            _build_row(subset, assessment.name, label, model, estimate, limits, method, standard_error)
        )
    return rows + [_build_delong_row(assessment, model, aucs) for model, aucs in model_aucs.items()]


def build_placeholder_rows(subset: Subset, score_name: str) -> list[Row]:
    """Return the rows of a subset that is not estimable: no estimates, and `ci_method` "too_few"."""
    labels = [(label, model) for label, _, model, _ in _iter_bootstrap_metrics(subset)]
    return [
        _build_row(subset, score_name, label, model, np.nan, NO_INTERVAL, "too_few")
        for label, model in [*_list_effect_labels(subset), *labels]
    ]


def build_coefficient_table(assessment: Assessment) -> pd.DataFrame:
    """Return the full model's coefficients: per unit of each covariate, and per SD of the score.

    A coefficient is NaN if it diverges, or if its covariate is an indicator of fewer than `min_cell_count`
    samples, whose outcomes it would disclose.
    """
    subset, fit, trait = assessment.subset, assessment.full_fit, assessment.subset.trait
    rows: list[Row] = []
    if trait.strata is None and not trait.outcome.family.has_time:
        rows.append(
            {"term": "intercept", "coefficient": np.nan if fit.diverged_mask.any() else fit.intercept}
        )
    effects = [*extract_effects(subset, fit)[:-1], assessment.effect]
    is_hidden = [_has_small_cell(column, subset) for column in trait.covariates.T]
    terms, omitted_mask = (
        [*trait.covariate_names, "score_per_sd"],
        fit.diverged_mask | np.array([*is_hidden, False]),
    )
    for term, effect, is_omitted in zip(terms, effects, omitted_mask, strict=True):
        values = {
            "coefficient": effect.coefficient,
            "standard_error": effect.standard_error,
            **effect.reported,
        }
        rows.append(
            {"term": term} if is_omitted else {"term": term, **values, "p_value": 10**-effect.neg_log10_p}
        )
    return pd.DataFrame(rows, columns=COEFFICIENT_COLUMNS)


def _has_small_cell(covariate: np.ndarray, subset: Subset) -> bool:
    """Return True if `covariate` has two values, and one of them is rare."""
    counts = [np.count_nonzero(covariate == extreme) for extreme in (covariate.min(), covariate.max())]
    return bool(sum(counts) == len(covariate) and min(counts) < subset.target.min_cell_count)


def _iter_bootstrap_metrics(subset: Subset) -> Iterator[tuple[str, Metric, str, bool]]:
    """Yield each row's label, metric and model, and whether it is corrected for optimism."""
    for metric in list_metrics(subset.target):
        for model in metric.models:
            yield metric.name, metric, model, False
        for model in metric.models if metric.has_correction else ():
            yield f"{metric.name}_corrected", metric, model, True


def _list_effect_labels(subset: Subset) -> list[tuple[str, str]]:
    labels = [(subset.trait.outcome.family.effect_metric, "full"), ("effect_neg_log10_p", "full")]
    return (
        [*labels, ("lrt_neg_log10_p", "partial")]
        if METRICS["lrt_chisq"] in list_metrics(subset.target)
        else labels
    )


def _iter_effect_rows(assessment: Assessment) -> Iterator[Row]:
    subset, name, effect = assessment.subset, assessment.name, assessment.effect
    effect_label, wald_label, *lrt_labels = _list_effect_labels(subset)
    method = "wald" if effect.is_ratio else "t"
    if subset.needs_robust_variance and not effect.is_penalized:
        method = "cluster_robust" if subset.has_relatives else "robust"
    estimate, low, high = effect.reported.values()
    effect_method = "none" if np.isnan(low) else method
    yield _build_row(subset, name, *effect_label, estimate, (low, high), effect_method, effect.standard_error)
    wald_method = method if np.isfinite(effect.standard_error) else "none"
    yield _build_row(subset, name, *wald_label, effect.neg_log10_p, NO_INTERVAL, wald_method)
    for label in lrt_labels:
        chisq = assessment.compute_estimate(METRICS["lrt_chisq"], "partial")
        if subset.has_relatives and not assessment.is_collinear:  # The correction of Rao and Scott (1984).
            statistic = np.sqrt(chisq / effect.design_effect) if effect.design_effect else np.nan
            neg_log10_p = replace(effect, coefficient=statistic, standard_error=1.0).neg_log10_p
        else:
            neg_log10_p = float(compute_normal_neg_log10_p(np.sqrt(chisq / subset.get_variance_factor(name))))
        yield _build_row(subset, name, *label, neg_log10_p, NO_INTERVAL, "none")


def _build_delong_row(assessment: Assessment, model: str, aucs: AucEstimates) -> Row:
    subset, name = assessment.subset, assessment.name
    if model == "covariates":
        index, variance_factor = 0, 1.0
    else:
        index, variance_factor = list(subset.target.scores).index(name), subset.get_variance_factor(name)
    standard_error = np.sqrt(variance_factor * aucs.covariance[index, index])
    auc, margin = aucs.auc[index], NORMAL_QUANTILE * standard_error
    limits = max(auc - margin, 0), min(auc + margin, 1)
    method = "none" if assessment.is_degenerate(model) else "delong"
    return _build_row(subset, name, "auc_delong", model, auc, limits, method, standard_error)


def _build_row(
    subset: Subset,
    score_name: str,
    metric: str,
    model: str,
    estimate: float,
    limits: Interval,
    method: str,
    standard_error: float = np.nan,
) -> Row:
    if method not in ("none", "too_few") and model != "covariates" and subset.is_cross_fitted(score_name):
        method += "+folds"
    labels = {"score": score_name, "group": subset.group, "metric": metric, "model": model}
    estimates = {"estimate": estimate, "ci_low": limits[0], "ci_high": limits[1], "ci_method": method}
    return (
        labels
        | estimates
        | subset.counts
        | {"standard_error": np.nan if method == "none" else standard_error}
    )

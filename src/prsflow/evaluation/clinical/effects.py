"""How a score's effect differs along a covariate, and within and between sibships."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats
from prsflow.core.diagnostics import create_info, create_warning
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.evaluation.inference import Effect, estimate_effects, extract_effects, fit_trait_model
from prsflow.evaluation.target import MIN_LEVEL_CASES, MIN_LEVEL_SAMPLES, Subset
from prsflow.stats.regression import Fit

MIN_SIBSHIPS = 50
_CURVE_POINT_COUNT = 19


def estimate_interactions(subset: Subset, score_name: str) -> ResultTables:
    """Fit covariates + score + score x covariate, separately for each of the target's `interactions`."""
    score = subset.standardize_score(score_name)
    if not score.any():
        return ResultTables()
    return concat_tables(
        _estimate_interaction(subset, score_name, score, name) for name in subset.target.interactions
    )


def _estimate_interaction(subset: Subset, score_name: str, score: Floats, covariate: str) -> ResultTables:
    values = subset.target.covariate_values[covariate]
    if values.dtype.kind == "f":
        center, labels = values.mean(), [covariate]
        modifiers, grid = (values - center)[:, None], _build_grid(values)
        points, point_modifiers = pd.DataFrame({"level": "", "value": grid}), (grid - center)[:, None]
        keep_mask = np.ones(len(grid), bool)
    else:
        levels, counts = np.unique(values, return_counts=True)
        other_levels = np.delete(levels, counts.argmax())
        labels = [f"{covariate}={level}" for level in other_levels]
        modifiers, point_modifiers = (1.0 * (array[:, None] == other_levels) for array in (values, levels))
        points = pd.DataFrame({"level": levels, "value": np.nan})
        keep_mask = counts >= max(MIN_LEVEL_SAMPLES, subset.target.min_cell_count)
    reported = slice(subset.trait.covariates.shape[1], None)
    design = np.column_stack([subset.trait.covariates, score, score[:, None] * modifiers])
    fit = fit_trait_model(subset.trait, design, reported)
    main_effect, *effects = extract_effects(subset, fit, score_name)[reported]
    if not any(np.isfinite(effect.coefficient) for effect in effects):
        template = "The interaction with '{covariate}' is not estimable: it does not vary in the target."
        return ResultTables(create_warning("interaction_not_estimable", template, covariate=covariate))
    rows = [
        {"covariate": label, **effect.reported, "p_value": 10**-effect.neg_log10_p}
        for label, effect in zip(labels, effects, strict=True)
    ]
    contrasts = np.column_stack([np.ones(len(points)), point_modifiers])
    curve = pd.DataFrame(effect.reported for effect in _iter_contrasts(fit, reported, contrasts, main_effect))
    curve = points.join(curve)[keep_mask].dropna(subset="estimate")
    return concat_tables(
        [
            ResultTables(interactions=pd.DataFrame(rows)),
            ResultTables(interaction_curves=curve).with_labels(covariate=covariate),
        ]
    )


def _build_grid(values: Floats) -> Floats:
    """Return both values of a dichotomous covariate, else even steps from its 5th to its 95th percentile."""
    if len(distinct_values := np.unique(values)) <= 2:
        return distinct_values
    low, high = np.quantile(values, [0.05, 0.95])
    return np.unique(np.linspace(low, high, _CURVE_POINT_COUNT))


def _iter_contrasts(fit: Fit, reported: slice, contrasts: Floats, first_effect: Effect) -> Iterator[Effect]:
    """Yield combinations of the `reported` coefficients, with the variance factor of `first_effect`."""
    coefficients, covariance = fit.coefficients[reported], fit.covariance[reported, reported]
    scale = first_effect.standard_error / np.sqrt(covariance[0, 0])
    for contrast in contrasts:
        indices = np.flatnonzero(contrast)  # An aliased coefficient affects only the contrasts that use it.
        variance = contrast[indices] @ covariance[np.ix_(indices, indices)] @ contrast[indices]
        coefficient = contrast[indices] @ coefficients[indices]
        yield replace(first_effect, coefficient=coefficient, standard_error=scale * np.sqrt(variance))


def estimate_family_effects(subset: Subset, score_name: str) -> ResultTables:
    """Regress the trait on the sibship's mean score and on the deviation from it (Mundlak 1978).

    Only samples with a sibling in the target are used, and both effects are per SD of the whole target. The
    result is empty unless `MIN_SIBSHIPS` sibships vary in the score, with enough that vary in case status.
    """
    if not subset.has_relatives or subset.target.is_matched:
        return ResultTables()
    score, outcome = subset.standardize_score(score_name), subset.trait.outcome
    labels = subset.trait.families if subset.target.sibships is None else subset.target.sibships
    _, sibships, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = (np.bincount(sibships, score) / sizes)[sibships]
    informative_mask = np.bincount(sibships, np.abs(score - means)) > 1e-9
    case_counts = np.bincount(sibships, outcome.value)
    discordant_count = np.count_nonzero(informative_mask & (case_counts > 0) & (case_counts < sizes))
    if informative_mask.sum() < MIN_SIBSHIPS or (
        outcome.family.has_events and discordant_count < 2 * MIN_LEVEL_CASES
    ):
        return ResultTables()
    indices = np.flatnonzero(sizes[sibships] > 1)
    siblings = Subset(subset.target, indices, subset.trait.take(indices))
    within, between = estimate_effects(siblings, np.column_stack([score - means, means])[indices], score_name)
    _, difference = estimate_effects(siblings, np.column_stack([score, means])[indices], score_name)
    if not np.isfinite([within.standard_error, between.standard_error]).all():
        return ResultTables()
    metric = outcome.family.effect_metric
    rows = [
        {"metric": metric, "model": "within_family", **within.reported},
        {"metric": metric, "model": "between_family", **between.reported},
        {
            "metric": "family_difference_neg_log10_p",
            "model": "within_family",
            "estimate": difference.neg_log10_p,
        },
    ]
    table = pd.DataFrame({"group": "all"} | row for row in rows).assign(
        ci_method="cluster_robust" + "+folds" * subset.is_cross_fitted(score_name),
        **siblings.counts,
        standard_error=[within.standard_error, between.standard_error, np.nan],
    )
    template = (
        "The within-family effect compares siblings: by kinship where it was estimated, else those with the "
        "same FID. Among full siblings it is free of population stratification and parental effects."
    )
    return ResultTables(create_info("family_effects", template), metrics=table)

"""One score in one subset: its fitted models, their correction for optimism, and their replicates.

A model's likelihood-ratio statistic Q exceeds that of the true coefficients, on average, by its coefficient
count k (van Houwelingen and le Cessie 1990). The shrinkage factor s = (Q - k) / Q multiplies the model's
improvement in log likelihood and in Brier score, and sqrt(s) multiplies the probit of its AUC or C-index,
which grows as sqrt(Q). The metrics of the shrunken model estimate those of the true model in the population.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from prsflow.core.arrays import Floats, Mask
from prsflow.evaluation.inference import (
    MIN_REPLICATES,
    NO_INTERVAL,
    TAIL_PROBABILITY,
    Effect,
    Interval,
    compute_bootstrap_p_value,
    compute_expansion_factor,
    compute_percentile_interval,
    compute_signed_interval,
    extract_effects,
    fit_trait_model,
)
from prsflow.evaluation.metrics import Metric
from prsflow.evaluation.nested_models import (
    COVARIATES,
    NestedFits,
    NestedModels,
    Summaries,
    select_score_fits,
)
from prsflow.evaluation.target import Subset
from prsflow.stats.regression import Fit

FIELD_PREFIXES = ("", "linear_")

Optimism = tuple[Floats, Floats, Floats]
"""The excess in Q of the covariates, score and full models."""


def estimate_covariate_optimism(subset: Subset) -> float:
    """Return the covariates' expected null Q: their count, or Takeuchi's (1976) trace if robust."""
    trait = subset.trait
    if not (subset.needs_robust_variance and subset.allows_intervals and trait.covariates.shape[1]):
        return trait.covariates.shape[1]
    covariates = trait.covariates / trait.covariates.std(axis=0)
    fit = fit_trait_model(trait, covariates, reported=slice(0))
    covariances = np.nan_to_num(fit.model_covariance), np.nan_to_num(fit.covariance)  # NaN if aliased.
    return float(np.trace(np.linalg.lstsq(*covariances)[0]))


def compute_variance_inflation(subset: Subset) -> float:
    """Return (n - 1) / (n - strata), by which fixed effects make the residual variance look too small."""
    if subset.strata is None:
        return 1.0
    weights = subset.strata.weights
    absorbed = (subset.strata.sum_values(weights**2) / subset.strata.sum_values(weights)).sum()
    return float((len(weights) - (weights**2).mean()) / (len(weights) - absorbed))


def correct_fixed_effects(fits: NestedFits, variance_inflation: float) -> NestedFits:
    """Multiply the residual variance of the linear models that have strata by `variance_inflation`.

    The factor is reduced where it would make the covariates model worse than the intercept-only model.
    """
    if variance_inflation == 1:
        return fits
    statistic = _compute_statistic(fits.covariates, fits.intercept, "linear_")
    decrease = np.minimum(fits.intercept["sample_count"] * np.log(variance_inflation), statistic) / 2
    covariates, full = fits.covariates.copy(), fits.full.copy()
    for fit in (covariates, full):
        fit["linear_log_likelihood"] -= decrease
        fit["linear_fixed_log_likelihood"] -= decrease
    return fits._replace(covariates=covariates, full=full)


def correct_estimate(
    fits: NestedFits, covariate_optimism: float, score_optimism: float, variance_inflation: float
) -> NestedFits:
    """Shrink the point estimates by the Q that the covariates and the score have in expectation by chance."""
    fits = correct_fixed_effects(fits, variance_inflation)

    def compute_optimism(prefix: str) -> Optimism:
        scale = variance_inflation if prefix else 1
        base = np.minimum(
            scale * covariate_optimism, _compute_statistic(fits.covariates, fits.intercept, prefix)
        )
        increment = np.minimum(scale * score_optimism, _compute_statistic(fits.full, fits.covariates, prefix))
        return base, np.asarray(score_optimism), base + increment

    return _shrink_fits(fits, compute_optimism)


@np.errstate(all="ignore")
def correct_replicates(estimate: NestedFits, replicates: NestedFits, variance_inflation: float) -> NestedFits:
    """Return replicates whose percentiles are confidence limits for the true model's metrics.

    Subtracting the bootstrap bias fails for weak covariates, whose Q is far from normal. With noncentrality
    L, Q = (sqrt(L) + z)² + G, where z is the noise parallel to the true coefficients and G is the chi-squared
    of the orthogonal directions. Each replicate gives one draw of both: z from the likelihood of the original
    coefficients, and G from the increase by refitting. Solving for L with that draw, as in inverting a
    noncentral chi-squared, gives the replicate's value. The score's single coefficient needs no correction,
    because its intervals are computed on the signed scale.
    """
    estimate, replicates = (
        correct_fixed_effects(fits, variance_inflation) for fits in (estimate, replicates)
    )

    def compute_optimism(prefix: str) -> Optimism:
        observed = _compute_statistic(estimate.covariates, estimate.intercept, prefix)
        refitted = _compute_statistic(replicates.covariates, replicates.intercept, prefix)
        field = f"{prefix}fixed_log_likelihood"
        fixed = 2 * (replicates.covariates[field] - replicates.intercept[field])
        parallel = np.where(observed > 1e-8, (fixed - observed) / (2 * np.sqrt(observed)), 0)
        orthogonal = np.maximum(refitted - fixed - parallel**2, 0)
        noncentrality = np.maximum(np.sqrt(np.maximum(observed - orthogonal, 0)) + parallel, 0) ** 2
        optimism = np.maximum(refitted - noncentrality, 0)
        return optimism, np.zeros(1), optimism

    return _shrink_fits(replicates, compute_optimism)


def _compute_statistic(fit: Summaries, null: Summaries, prefix: str) -> Floats:
    return np.maximum(2 * (fit[f"{prefix}log_likelihood"] - null[f"{prefix}log_likelihood"]), 0)


@np.errstate(all="ignore")
def _shrink_fits(fits: NestedFits, compute_optimism: Callable[[str], Optimism]) -> NestedFits:
    null, copies = fits.intercept, [fit.copy() for fit in fits[1:]]
    for prefix in FIELD_PREFIXES:
        for fit, optimism in zip(copies, compute_optimism(prefix), strict=True):
            statistic = _compute_statistic(fit, null, prefix)
            shrinkage = np.where(statistic > 0, np.maximum(1 - optimism / statistic, 0), 1)
            fit[f"{prefix}log_likelihood"] = null[f"{prefix}log_likelihood"] + shrinkage * statistic / 2
            if not prefix:
                fit["brier"] = null["brier"] + shrinkage * (fit["brier"] - null["brier"])
                probit = ndtri(np.clip(fit["concordance"], 1e-15, 1 - 1e-15))
                fit["concordance"] = ndtr(np.sqrt(shrinkage) * probit)
    corrected = NestedFits(null, *copies)
    corrected.score["concordance"] = fits.score["concordance"]  # Ranking by the score fits no parameter.
    return corrected


@dataclass(frozen=True)
class Assessment:
    """The fits of the score `name`. `is_collinear` is True if the strata and covariates determine it."""

    subset: Subset
    name: str
    estimate: NestedFits
    replicates: NestedFits
    is_constant: bool
    is_collinear: bool
    covariate_optimism: float

    @cached_property
    def full_fit(self) -> Fit:
        """The full model. Its last coefficient is that of the standardised score."""
        trait = self.subset.trait
        score = self.subset.standardize_score(self.name) * (not self.is_collinear)
        fit = fit_trait_model(trait, np.column_stack([trait.covariates, score]), reported=slice(-1, None))
        return replace(fit, linear_predictor=np.empty(0))  # One per score and sample would fill the memory.

    @cached_property
    def effect(self) -> Effect:
        """The effect per SD of the score in the full model."""
        return extract_effects(self.subset, self.full_fit, self.name)[-1]

    @cached_property
    def failed_mask(self) -> Mask:
        return ~np.isfinite(np.sum([fit["log_likelihood"] for fit in self.replicates], axis=0))

    @property
    def effect_replicates(self) -> Floats:
        """The score's coefficient in each replicate's full model; NaN in failed replicates."""
        return np.where(self.failed_mask, np.nan, self.replicates.full["effect"])

    @cached_property
    def bootstrap_p_value(self) -> float:
        """The p-value of the score's coefficient in the full model."""
        expansion_factor = compute_expansion_factor(self.subset, self.name)
        return compute_bootstrap_p_value(self.effect_replicates, expansion_factor)

    def is_degenerate(self, model: str) -> bool:
        """Return True if the metrics of `model` are constants, because the score cannot enter it."""
        if model == "score":
            return self.is_constant
        return self.is_collinear and model not in ("covariates", "full")

    def compute_estimate(self, metric: Metric, model: str, *, corrected: bool = False) -> float:
        if not self._is_defined(metric, model):
            return np.nan
        fits = self._corrected_estimate if corrected else self.estimate
        return float(metric.compute(fits, model, self.subset.target.prevalence)[0])

    def compute_replicates(self, metric: Metric, model: str, *, corrected: bool = False) -> Floats:
        """Return the metric in each replicate; NaN in failed replicates."""
        fits = self._corrected_replicates if corrected else self.replicates
        valid_mask = ~self.failed_mask & self._is_defined(metric, model)
        return np.where(valid_mask, metric.compute(fits, model, self.subset.target.prevalence), np.nan)

    def compute_interval(self, metric: Metric, model: str, *, corrected: bool = False) -> Interval:
        """Return the 95% bootstrap interval, clipped to the metric's bounds."""
        if not self.subset.allows_intervals:
            return NO_INTERVAL
        replicates = self.compute_replicates(metric, model, corrected=corrected)
        expansion_factor = self._get_expansion_factor(model)
        if metric.sign_field and model not in ("covariates", "full"):
            fits = self.replicates.score if model == "score" else self.replicates.full
            limits = compute_signed_interval(replicates, fits[metric.sign_field], expansion_factor)
        else:
            limits = compute_percentile_interval(replicates, expansion_factor)
        if corrected:
            estimate = self.compute_estimate(metric, model, corrected=True)
            covered_values = [*limits, estimate, *self._list_null_values(metric, model)]
            limits = np.min(covered_values), np.max(covered_values)
        minimum, maximum = metric.bounds
        if model == "incremental" and not metric.sign_field:
            minimum = -maximum
        return float(np.clip(limits[0], minimum, maximum)), float(np.clip(limits[1], minimum, maximum))

    def compute_standard_error(self, metric: Metric, model: str, *, corrected: bool = False) -> float:
        """Return the SD of the replicates, expanded as the interval is."""
        replicates = self.compute_replicates(metric, model, corrected=corrected)
        replicates = replicates[np.isfinite(replicates)]
        if not self.subset.allows_intervals or len(replicates) < MIN_REPLICATES:
            return np.nan
        return float(replicates.std(ddof=1) * self._get_expansion_factor(model))

    def _is_defined(self, metric: Metric, model: str) -> bool:
        """Return False where Lee's formula gives the model a liability-scale R² above 1."""
        if not metric.needs_prevalence:
            return True
        fitted_model = "full" if model in ("incremental", "partial") else model
        return bool(metric.compute(self.estimate, fitted_model, self.subset.target.prevalence)[0] <= 1)

    def _get_expansion_factor(self, model: str) -> float:
        return compute_expansion_factor(self.subset, *(() if model == "covariates" else (self.name,)))

    def _list_null_values(self, metric: Metric, model: str) -> tuple[float, ...]:
        """Return the values that a corrected interval must cover if the score's effect is not significant.

        Refitting improves a model with any score, so the percentiles alone would never reach these values.
        """
        if not self.bootstrap_p_value > 2 * TAIL_PROBABILITY:
            return ()
        if model == "full":
            return self.compute_interval(metric, "covariates", corrected=True)
        return (0.0,) if model == "incremental" and not metric.sign_field else ()

    @cached_property
    def _corrected_estimate(self) -> NestedFits:
        score_optimism = self.subset.get_variance_factor(self.name)
        if self.subset.needs_robust_variance and np.isfinite(self.effect.design_effect):
            score_optimism = self.effect.design_effect
        return correct_estimate(
            self.estimate, self.covariate_optimism, score_optimism, compute_variance_inflation(self.subset)
        )

    @cached_property
    def _corrected_replicates(self) -> NestedFits:
        return correct_replicates(self.estimate, self.replicates, compute_variance_inflation(self.subset))


def assess_scores(models: NestedModels, replicates: Summaries) -> list[Assessment]:
    """Return an assessment of each score of `models`, given the summaries of all replicates."""
    estimate = models.fit(models.unit_weights)
    covariate_optimism = estimate_covariate_optimism(models.subset)
    return [
        Assessment(
            subset=models.subset,
            name=name,
            estimate=select_score_fits(estimate, index),
            replicates=select_score_fits(replicates, index),
            is_constant=not models.subset.standardize_score(name).any(),
            is_collinear=not models.is_identifiable[index][COVARIATES],
            covariate_optimism=covariate_optimism,
        )
        for index, name in enumerate(models.score_names)
    ]

"""Confidence intervals and p-values, from a regression or from bootstrap replicates.

All account for related samples, strata, sampling weights and cross-fitting.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from prsflow.core.arrays import Floats
from prsflow.domain.traits import TraitData
from prsflow.evaluation.target import Subset
from prsflow.stats.regression import Fit, fit_model
from prsflow.stats.significance import compute_normal_neg_log10_p, compute_student_neg_log10_p

Interval = tuple[float, float]

TAIL_PROBABILITY = 0.025
NORMAL_QUANTILE = float(-ndtri(TAIL_PROBABILITY))
MIN_REPLICATES = 10
MAX_RATIO = 1e6
NO_INTERVAL = (np.nan, np.nan)


@dataclass(frozen=True)
class Effect:
    """A regression coefficient: a mean difference, or a log odds ratio or log hazard ratio.

    `design_effect` is its variance divided by the variance for independent samples and a fixed score.
    """

    coefficient: float
    standard_error: float
    degrees_of_freedom: float
    design_effect: float
    is_ratio: bool
    is_penalized: bool

    @property
    def limits(self) -> Interval:
        """The 95% confidence limits of `coefficient`."""
        margin = stdtrit(self.degrees_of_freedom, 1 - TAIL_PROBABILITY) * self.standard_error
        return self.coefficient - margin, self.coefficient + margin

    @property
    def reported(self) -> dict[str, float]:
        """The columns `estimate`, `ci_low` and `ci_high`, exponentiated if `is_ratio`."""
        values = np.array([self.coefficient, *self.limits])
        if self.is_ratio:
            values = to_ratio(values)
        if np.isnan(values).any():
            values[1:] = np.nan
        return dict(zip(("estimate", "ci_low", "ci_high"), values.tolist(), strict=True))

    @property
    def neg_log10_p(self) -> float:
        with np.errstate(all="ignore"):
            statistic = np.array([self.coefficient]) / self.standard_error
            if np.isfinite(self.degrees_of_freedom):
                return float(compute_student_neg_log10_p(statistic, round(self.degrees_of_freedom))[0])
        return float(compute_normal_neg_log10_p(statistic)[0])


def to_ratio(log_ratios: Floats) -> Floats:
    """Exponentiate. A ratio beyond `MAX_RATIO` or its reciprocal is not estimable, and becomes NaN."""
    return np.exp(np.where(np.abs(log_ratios) < np.log(MAX_RATIO), log_ratios, np.nan))


def fit_trait_model(trait: TraitData, design: Floats, reported: slice = slice(None)) -> Fit:
    """Regress the trait on `design`, with its strata, sampling weights and families."""
    return fit_model(
        trait.outcome,
        design,
        weights=trait.relative_weights,
        frequency_weights=trait.sample_weights is None,
        families=trait.families,
        strata=trait.strata,
        reported=reported,
    )


def estimate_effects(
    subset: Subset, columns: Floats, *score_names: str, adjusted: bool = True
) -> list[Effect]:
    """Return the effect of each of `columns` in a joint model, which has the covariates if `adjusted`.

    `score_names` are the scores from which `columns` are derived.
    """
    trait = subset.trait
    design = np.column_stack([trait.covariates, columns]) if adjusted else columns
    reported = slice(design.shape[1] - columns.shape[1], None)
    return extract_effects(subset, fit_trait_model(trait, design, reported), *score_names)[reported]


def extract_effects(subset: Subset, fit: Fit, *score_names: str) -> list[Effect]:
    """Return every coefficient of `fit`, with the variance of a statistic that depends on `score_names`."""
    variance_factor = subset.get_variance_factor(*score_names) if subset.allows_intervals else np.nan
    variances = fit.covariance.diagonal() * variance_factor
    with np.errstate(all="ignore"):
        standard_errors, design_effects = np.sqrt(variances), variances / fit.model_covariance.diagonal()
    estimates = np.column_stack([fit.coefficients, standard_errors, fit.degrees_of_freedom, design_effects])
    is_ratio = subset.trait.outcome.family.has_events
    return [
        Effect(coefficient, standard_error, degrees_of_freedom, design_effect, is_ratio, fit.is_penalized)
        for coefficient, standard_error, degrees_of_freedom, design_effect in estimates.tolist()
    ]


def compute_expansion_factor(subset: Subset, *score_names: str) -> float:
    """Return the factor by which a bootstrap interval for these scores must be widened.

    Resampling few clusters underestimates the variance, and ignores the uncertainty of that estimate. The
    expanded percentile interval (Hesterberg 2015) corrects both. Resampling within strata underestimates the
    variance by a degree of freedom per stratum.
    """
    factor = np.sqrt(subset.get_variance_factor(*score_names))
    if subset.needs_robust_variance or subset.strata is not None:
        cluster_count = max(subset.effective_cluster_count, 2)
        student_quantile = stdtrit(cluster_count - 1, 1 - TAIL_PROBABILITY)
        factor *= student_quantile / NORMAL_QUANTILE * np.sqrt(cluster_count / (cluster_count - 1))
    if subset.strata is not None:
        sizes = subset.strata.sizes
        sample_count = sizes[sizes > 1].sum()
        factor *= np.sqrt(
            sample_count / (sample_count - np.count_nonzero((sizes > 1) & ~subset.strata.is_small))
        )
    return float(factor)


def compute_percentile_interval(replicates: Floats, expansion_factor: float = 1.0) -> Interval:
    """Return the 2.5th and 97.5th percentiles, with their distances from the median expanded.

    Quantile p of R replicates is order statistic p (R + 1), as in R's `boot.ci`. numpy's default definition
    covers only 94% at R = 200.
    """
    ordered = np.sort(replicates[np.isfinite(replicates)])
    if len(ordered) < MIN_REPLICATES:
        return NO_INTERVAL
    ranks = np.array([TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY]) * (len(ordered) + 1) - 1
    low, median, high = np.interp(ranks, np.arange(len(ordered)), ordered)
    return low + (expansion_factor - 1) * (low - median), high + (expansion_factor - 1) * (high - median)


def compute_signed_interval(replicates: Floats, signs: Floats, expansion_factor: float = 1.0) -> Interval:
    """Return an interval for a non-negative metric, such as incremental R², that can include zero.

    Percentiles are taken of the square root signed by the score's coefficient, which is close to normal.
    """
    low, high = compute_percentile_interval(np.copysign(np.sqrt(replicates), signs), expansion_factor)
    min_square, max_square = sorted([low**2, high**2])
    return 0.0 if low <= 0 <= high else min_square, max_square


def compute_bootstrap_p_value(replicates: Floats, expansion_factor: float = 1.0) -> float:
    """Return twice the fraction of `replicates` beyond zero: p < 0.05 if the interval excludes zero.

    If none is beyond zero, the normal approximation is used, because the smallest empirical p-value is too
    large to stay significant after a multiple-testing adjustment.
    """
    replicates = replicates[np.isfinite(replicates)]
    if len(replicates) < MIN_REPLICATES:
        return np.nan
    if expansion_factor != 1:
        replicates = replicates + (expansion_factor - 1) * (replicates - np.median(replicates))
    tail_count = min(np.count_nonzero(replicates <= 0), np.count_nonzero(replicates >= 0))
    empirical_p = min(1.0, 2 * (tail_count + 1) / (len(replicates) + 1))
    if tail_count or not replicates.std():
        return empirical_p
    return min(empirical_p, float(2 * ndtr(-abs(replicates.mean()) / replicates.std(ddof=1))))

"""Confidence intervals from influence values, the first-order effect of each sample on an estimate.

Summing them within families before squaring makes any interval cluster-robust, in O(samples) time.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.evaluation.inference import NORMAL_QUANTILE, compute_expansion_factor
from prsflow.evaluation.target import Subset
from prsflow.stats.likelihoods import create_likelihood
from prsflow.stats.optimization import MAX_DRIFT, maximize_likelihood
from prsflow.stats.outcomes import Outcome

_CONCORDANCE_METRICS = ("auc", "uno_c_index", "time_auc")


@dataclass(frozen=True)
class Estimate:
    """A point estimate with one influence value per sample."""

    value: float
    influence: Floats

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influence - other.influence)

    def expand_influence(self, sample_mask: Mask) -> Estimate:
        """Extend an estimate from the samples in `sample_mask` with zero influence for all others."""
        influence = np.zeros(len(sample_mask))
        influence[sample_mask] = self.influence
        return Estimate(self.value, influence)


Estimates = dict[tuple[str, str], Estimate]  # By metric and model.


@dataclass(frozen=True)
class SandwichEstimator:
    """Variances and 95% intervals from influence values.

    `scale_factor` multiplies standard errors, to allow for few families and for cross-fitting. `case_mask` is
    set if samples are weighted to a prevalence: the case count is then fixed, and adds no variance.
    """

    families: Integers | None
    case_mask: Mask | None
    scale_factor: float
    ci_method: str
    sample_weights: Floats | float = 1.0

    @classmethod
    def from_subset(cls, subset: Subset, *score_names: str) -> SandwichEstimator:
        trait = subset.trait
        families = trait.families if subset.has_relatives else None
        case_mask = trait.outcome.value == 1 if subset.target.prevalence else None
        if not subset.allows_intervals:
            return cls(families, case_mask, np.nan, "none")
        ci_method = "cluster_robust" if subset.has_relatives else "wald"
        suffix = "+folds" if subset.get_variance_factor(*score_names) > 1 else ""
        scale_factor = compute_expansion_factor(subset, *score_names)
        return cls(families, case_mask, scale_factor, ci_method + suffix, trait.relative_weights)

    def compute_covariance(self, influence: Floats) -> Floats:
        """Return the covariance of estimates whose influence values have shape [estimates, samples]."""
        if self.case_mask is not None:
            strata = np.array([self.case_mask, ~self.case_mask], float)
            weights = strata * self.sample_weights
            influence = influence - (influence @ strata.T / weights.sum(axis=1)) @ weights
        if self.families is not None:
            influence = np.array([np.bincount(self.families, row) for row in influence])
        return self.scale_factor**2 * (influence @ influence.T)

    def compute_standard_error(self, estimate: Estimate) -> float:
        return float(np.sqrt(self.compute_covariance(estimate.influence[None])[0, 0]))

    def compute_wald_interval(self, estimate: Estimate) -> tuple[float, float]:
        margin = NORMAL_QUANTILE * self.compute_standard_error(estimate)
        return estimate.value - margin, estimate.value + margin

    def compute_wilson_interval(self, estimate: Estimate, sample_count: float) -> tuple[float, float]:
        """Return Wilson's interval at the effective sample size, or at `sample_count` for 0 or 1."""
        proportion = min(max(estimate.value, 0), 1)
        bernoulli_variance = proportion * (1 - proportion)
        if bernoulli_variance > 1e-12:
            inverse_size = self.compute_standard_error(estimate) ** 2 / bernoulli_variance
        else:
            inverse_size = self.scale_factor**2 / sample_count
        shrinkage = NORMAL_QUANTILE**2 * inverse_size
        center = proportion + shrinkage / 2
        margin = np.sqrt(shrinkage * bernoulli_variance + shrinkage**2 / 4)
        return max((center - margin) / (1 + shrinkage), 0), min((center + margin) / (1 + shrinkage), 1)


def build_metric_table(
    subset: Subset, estimates: Mapping[tuple[str, str], Estimate], score_sandwich: SandwichEstimator
) -> pd.DataFrame:
    """Return rows of the metrics table, by metric. An estimate of `observed_expected` is on the log scale."""
    rows, fixed_sandwich = [], SandwichEstimator.from_subset(subset)
    for (metric, model), estimate in sorted(estimates.items(), key=lambda item: item[0][0]):
        uses_score = model not in ("covariates", "baseline", "baseline_recalibrated")
        sandwich = score_sandwich if uses_score else fixed_sandwich
        values = np.array([estimate.value, *sandwich.compute_wald_interval(estimate)])
        if metric == "observed_expected":
            values = np.exp(values)
        elif metric == "idi" and (margin := values[2] - values[0]) > 0:
            # The IDI is quadratic in the score's coefficient, so its interval is symmetric for its root.
            values[1:] += margin**2 / (4 * max(values[0], margin / 2))
        elif metric.startswith(_CONCORDANCE_METRICS) and not model.endswith("incremental"):
            values[1:] = values[1:].clip(0, 1)
        ci_method = sandwich.ci_method if np.isfinite(values[1:]).all() else "none"
        standard_error = sandwich.compute_standard_error(estimate)
        rows.append(("all", metric, model, *values, ci_method, *subset.counts.values(), standard_error))
    columns = ["group", "metric", "model", "estimate", "ci_low", "ci_high", "ci_method"]
    return pd.DataFrame(rows, columns=[*columns, *subset.counts, "standard_error"])


def fit_with_influence(outcome: Outcome, design: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients of a [coefficients, samples] design, and their influence values.

    Both are NaN under separation.
    """
    likelihood = create_likelihood(outcome, frequency_weights=bool((weights == 1).all()))
    maximum = maximize_likelihood(likelihood, design, weights)
    if not np.abs(maximum.drift @ design).max() < MAX_DRIFT:
        return np.full(len(design), np.nan), np.full(design.shape, np.nan)
    contributions = likelihood.compute_score_residuals(maximum.coefficients @ design, weights, design)
    return maximum.coefficients, maximum.inverse_information @ contributions

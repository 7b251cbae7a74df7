"""The input of a trait's evaluation, and its subsets: all samples, and each level of each grouping column."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.domain.traits import TraitData
from prsflow.stats.linalg import find_independent_columns
from prsflow.stats.regression import has_relatives
from prsflow.stats.strata import Strata

MIN_LEVEL_SAMPLES = 30
MIN_LEVEL_CASES = 10
MIN_TARGET_SAMPLES = 10
MIN_TARGET_CASES = 2
MIN_EXCESS_SAMPLES = 5  # Samples minus covariates.
MIN_FAMILIES = 5
MIN_WEIGHTED_STRATUM_SIZE = 30  # The mean size, if weights vary within strata. The bias is about 1 / size.

# Any two folds train each other's weights, so under the null each pair's product enters the pooled statistic
# twice: its variance is twice the naive variance, for any fold count.
CROSS_FIT_VARIANCE_FACTOR = 2.0


@dataclass(frozen=True)
class Target:
    """A trait's complete-case target samples. Every array has one entry per sample of `trait`.

    `scores` are raw, and the first is the headline score. `groups` holds each grouping column's levels as
    strings, empty where missing. If there are PCs, `normalised` holds the ancestry-adjusted scores, and
    `distance` each sample's genetic distance from the discovery set. `folds` is set if the scores were
    cross-fitted; `fixed_scores` then names those that were not fitted in this cohort, and so are identical in
    every fold.

    `covariate_values` holds each covariate by its configured name, before any is expanded to dummies.
    `sibships` labels the sets of full siblings. The remaining fields are the settings of the same names; the
    outcome of `trait` already has `transform` applied.
    """

    trait: TraitData
    scores: dict[str, Floats]
    prevalence: float | None = None
    horizon: float | None = None
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    normalised: dict[str, Floats] = field(default_factory=dict)
    pcs: Floats | None = None
    distance: Floats | None = None
    folds: Integers | None = None
    fixed_scores: frozenset[str] = frozenset()
    covariate_values: dict[str, np.ndarray] = field(default_factory=dict)
    sibships: Integers | None = None
    baseline_risk: Floats | None = None
    risk_thresholds: tuple[float, ...] = ()
    interactions: tuple[str, ...] = ()
    transform: str | None = None
    min_cell_count: int = MIN_CELL_COUNT
    quantile_reference: str = "lowest"
    group_prevalence: dict[str, dict[str, float]] = field(default_factory=dict)
    """The population prevalence by grouping column and level."""
    frozen_predictions: dict[str, tuple[Floats, float | None]] = field(default_factory=dict)
    """By score, a stored model's predictions, which may be NaN, and their horizon."""

    @cached_property
    def strata(self) -> Strata | None:
        return None if self.trait.strata is None else Strata(self.trait.strata, self.trait.relative_weights)

    @property
    def is_matched(self) -> bool:
        """True if most samples are in small strata, as in a matched study."""
        return self.strata is not None and 2 * int(self.strata.small_mask.sum()) > len(self.trait)

    @cached_property
    def clusters(self) -> Integers:
        """Labels of the units that the bootstrap draws: families, joined through small strata."""
        return self.trait.families if self.strata is None else self.strata.merge_clusters(self.trait.families)

    @property
    def headline_metric(self) -> tuple[str, str]:
        """The `metric` and the `model` of the headline row of the metrics table."""
        return self.trait.outcome.family.get_headline_metric(self.prevalence is not None, self.is_matched)


@dataclass(frozen=True)
class Subset:
    """The samples of `target` that `selection` indexes, evaluated on their own.

    `column` and `level` are empty for the subset of all samples.
    """

    target: Target
    selection: Integers | slice
    trait: TraitData
    column: str = ""
    level: str = ""

    @property
    def group(self) -> str:
        return f"{self.column}={self.level}" if self.column else "all"

    @cached_property
    def strata(self) -> Strata | None:
        if self.target.strata is None or self.trait.strata is None:
            return None
        small_mask = self.target.strata.small_mask[self.selection]
        return Strata(self.trait.strata, self.trait.relative_weights, small_mask)

    @property
    def weights(self) -> Floats | None:
        """The sampling weights scaled to mean 1, or None if the samples are not weighted."""
        return None if self.trait.sample_weights is None else self.trait.relative_weights

    @cached_property
    def is_estimable(self) -> bool:
        """True if there are enough samples and cases. Uninformative strata do not count."""
        outcome, parameter_count = self.trait.outcome, self.trait.covariates.shape[1]
        min_samples, min_cases = (
            (MIN_LEVEL_SAMPLES, MIN_LEVEL_CASES) if self.column else (MIN_TARGET_SAMPLES, MIN_TARGET_CASES)
        )
        if len(self.trait) < min_samples or _has_weighted_matched_sets(self.trait):
            return False
        if self.strata is not None:
            informative_mask = self.strata.find_informative_samples(outcome)
            parameter_count += len(np.unique(self.strata.indices[informative_mask])) - 1
            if not outcome.family.has_events:
                outcome = replace(outcome, value=self.strata.center_values(outcome.value))
            outcome = outcome.take(informative_mask)
        sample_count = len(outcome.value)
        if sample_count < max(min_samples, parameter_count + MIN_EXCESS_SAMPLES):
            return False
        if outcome.case_count is None:
            return bool(np.ptp(outcome.value) > 0)
        control_count = sample_count - outcome.case_count if outcome.family.has_controls else sample_count
        return min(outcome.case_count, control_count) >= min_cases

    @cached_property
    def has_relatives(self) -> bool:
        return has_relatives(self.trait.families)

    @property
    def needs_robust_variance(self) -> bool:
        return self.has_relatives or self.trait.sample_weights is not None

    @property
    def clusters(self) -> Integers:
        return self.target.clusters[self.selection]

    @cached_property
    def cluster_weights(self) -> Floats:
        """The total relative weight of each cluster, which is its size if the samples are not weighted."""
        return np.bincount(np.unique(self.clusters, return_inverse=True)[1], self.trait.relative_weights)

    @property
    def effective_cluster_count(self) -> float:
        """Kish's effective count: (sum of cluster weights)² / (sum of squared cluster weights)."""
        return float(len(self.trait) ** 2 / (self.cluster_weights**2).sum())

    @property
    def allows_intervals(self) -> bool:
        return len(self.cluster_weights) >= MIN_FAMILIES

    @property
    def counts(self) -> dict[str, float]:
        """The columns `n` and `n_cases`: exact and unweighted. Small counts are hidden on export."""
        case_count = self.trait.outcome.case_count
        return {"n": len(self.trait), "n_cases": np.nan if case_count is None else case_count}

    def is_cross_fitted(self, score_name: str) -> bool:
        return self.target.folds is not None and score_name not in self.target.fixed_scores

    def get_variance_factor(self, *score_names: str) -> float:
        """Return the multiplier for the variance of a statistic that depends on these scores."""
        return CROSS_FIT_VARIANCE_FACTOR if any(map(self.is_cross_fitted, score_names)) else 1.0

    def standardize_score(self, score_name: str) -> Floats:
        """Return the score with mean 0 and SD 1 in this subset, under the sampling weights.

        The scale of the weights differs between folds, so a cross-fitted score is first standardised within
        each fold.
        """
        values = np.array(self.target.scores[score_name][self.selection], np.float64)
        weights = self.weights
        if self.target.folds is not None and self.is_cross_fitted(score_name):
            folds = self.target.folds[self.selection]
            for fold in np.flatnonzero(np.bincount(folds)):
                mask = folds == fold
                values[mask] = standardize_values(values[mask], None if weights is None else weights[mask])
        return standardize_values(values, weights)


def compute_standard_deviation(values: Floats, weights: Floats | None = None) -> float:
    """Return the SD with denominator n - 1. With `weights`, it is that of R's `survey::svyvar`."""
    if weights is None:
        return float(values.std(ddof=1))
    squares = (values - np.average(values, weights=weights)) ** 2
    return float(np.sqrt(np.average(squares, weights=weights) * len(values) / (len(values) - 1)))


def standardize_values(values: Floats, weights: Floats | None = None) -> Floats:
    """Return `values` with mean 0 and SD 1 (denominator n - 1), or zeros if they are constant."""
    minimum, maximum = values.min(), values.max()
    if maximum - minimum <= 1e-12 * max(abs(minimum), abs(maximum)):
        return np.zeros(len(values))
    centered = (values - np.average(values, weights=weights)) / (maximum - minimum)
    if weights is None:
        return centered / np.sqrt((centered**2).sum() / (len(values) - 1))
    return centered / compute_standard_deviation(centered, weights)


def create_subsets(target: Target) -> list[Subset]:
    """Return the subset of all samples, then the levels of each grouping column in sorted order."""
    validate_design(target.trait)
    subsets = [Subset(target, slice(None), _select_samples(target.trait, np.arange(len(target.trait))))]
    for column, values in target.groups.items():
        for level in sorted(set(values.tolist()) - {""}):
            indices = np.flatnonzero(values == level)
            subsets.append(Subset(target, indices, _select_samples(target.trait, indices), column, level))
    return subsets


def validate_design(trait: TraitData) -> None:
    """Raise `InputError` if no model here is consistent under the trait's strata and sampling weights."""
    if _has_weighted_matched_sets(trait):
        raise InputError(
            f"Trait '{trait.name}' has `sample_weights` that differ within its `strata`, and the strata have "
            f"fewer than {MIN_WEIGHTED_STRATUM_SIZE} target samples on average. A weighted "
            f"{trait.outcome.family.regression_name} model is biased in such strata. Give all samples of a "
            "matched set the set's weight, or remove `sample_weights` or `strata`."
        )


def _has_weighted_matched_sets(trait: TraitData) -> bool:
    if trait.strata is None or trait.sample_weights is None or not trait.outcome.family.has_events:
        return False
    strata = Strata(trait.strata, trait.sample_weights)
    return not strata.has_constant_weights and len(trait) < MIN_WEIGHTED_STRATUM_SIZE * len(strata)


def _select_samples(trait: TraitData, indices: Integers) -> TraitData:
    """Take `indices`, and drop the covariates that the strata absorb, such as the matching variables."""
    trait = trait.take(indices)
    if trait.strata is None or not len(trait):
        return trait
    columns = find_independent_columns(Strata(trait.strata).center_values(trait.covariates.T).T)
    names = tuple(trait.covariate_names[column] for column in columns)
    return replace(trait, covariates=trait.covariates[:, columns], covariate_names=names)

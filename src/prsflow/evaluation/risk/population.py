"""Risk in the population that a target represents, corrected for case oversampling and for censoring."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, create_warning
from prsflow.core.errors import InputError
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.evaluation.risk.uncertainty import Estimate, SandwichEstimator
from prsflow.evaluation.target import MIN_LEVEL_CASES, MIN_LEVEL_SAMPLES, Subset, Target
from prsflow.stats.outcome_families import BINARY
from prsflow.stats.outcomes import TIME_TOLERANCE, Outcome, build_risk_sets

CENSORED, EVENT, COMPETING = 0, 1, 2
MIN_GROUP_SIZE = 10  # The fewest samples from which a risk is estimated.


@dataclass(frozen=True)
class CumulativeIncidence:
    """The estimator of Aalen and Johansen (1978), which is 1 - Kaplan-Meier without competing events.

    Steps are the distinct times of events of either type, numbered from 1; `times[0]` is minus infinity. A
    sample is at risk at the steps in (`entry_step`, `exit_step`], and its `exit_type` is CENSORED, EVENT or
    COMPETING. `weights` are sampling weights. The cached properties hold one value per step.
    """

    times: Floats
    entry_step: Integers
    exit_step: Integers
    exit_type: Integers
    entry_time: Floats
    exit_time: Floats
    weights: Floats

    @classmethod
    def from_outcome(cls, outcome: Outcome, weights: Floats | None = None) -> CumulativeIncidence:
        assert outcome.time is not None
        competing_mask = False if outcome.competing is None else outcome.competing == 1
        exit_type = np.where(outcome.value == 1, EVENT, COMPETING * competing_mask)
        risk_sets = build_risk_sets(replace(outcome, value=np.sign(exit_type).astype(float)))
        times = np.full(risk_sets.time_count + 1, -np.inf)
        np.maximum.at(times, risk_sets.exit[exit_type > 0], outcome.time[exit_type > 0])
        entry_time = np.full(len(exit_type), -np.inf) if outcome.entry is None else outcome.entry
        entry_step, exit_step = risk_sets.entry.astype(np.int64), risk_sets.exit.astype(np.int64)
        exit_type = exit_type * (exit_step > entry_step)
        weights = np.ones(len(exit_type)) if weights is None else weights
        return cls(times, entry_step, exit_step, exit_type, entry_time, outcome.time, weights)

    def take(self, sample_mask: Mask) -> CumulativeIncidence:
        """Return the estimator for a subset of the samples, on the same steps."""
        sample_indices = np.flatnonzero(sample_mask)
        names = "entry_step", "exit_step", "exit_type", "entry_time", "exit_time", "weights"
        return replace(self, **{name: getattr(self, name)[sample_indices] for name in names})

    def find_step(self, time: float) -> int:
        """Return the last step at or before `time`."""
        return int(np.searchsorted(self.times, time + TIME_TOLERANCE * abs(time), side="right")) - 1

    def is_at_risk(self, time: float) -> Mask:
        """Return which samples are at risk at `time`, which need not be a step."""
        return (self.entry_time < time) & (self.exit_time >= time - TIME_TOLERANCE * abs(time))

    def _sum_over_risk_sets(self, values: Floats | None = None) -> Floats:
        size = len(self.times)
        change = np.bincount(self.exit_step, values, size) - np.bincount(self.entry_step, values, size)
        return np.cumsum(change[::-1])[::-1].astype(float)

    @cached_property
    def at_risk_weights(self) -> Floats:
        return self._sum_over_risk_sets(self.weights)

    @cached_property
    def inverse_at_risk(self) -> Floats:
        """1 / `at_risk_weights`, or 0 until delayed entry brings the risk set to `MIN_GROUP_SIZE` samples.

        One event among the first two samples to enter would otherwise halve the survival curve.
        """
        counts = self._sum_over_risk_sets()
        has_started = np.maximum.accumulate(counts >= min(MIN_GROUP_SIZE, float(counts.max())))
        return has_started * (counts > 0) / np.where(counts > 0, self.at_risk_weights, 1)

    @cached_property
    def exit_weights(self) -> Floats:
        """Sums of `weights`, of shape [exit types, steps]."""
        size = len(self.times)
        return np.bincount(self.exit_type * size + self.exit_step, self.weights, 3 * size).reshape(3, size)

    def count_events(self, time: float) -> int:
        """Return the unweighted count of events by `time`."""
        return int(np.count_nonzero((self.exit_type == EVENT) & (self.exit_step <= self.find_step(time))))

    @cached_property
    def hazard(self) -> Floats:
        """The all-cause hazard."""
        return np.minimum((self.exit_weights[EVENT] + self.exit_weights[COMPETING]) * self.inverse_at_risk, 1)

    @cached_property
    def probability_mass(self) -> Floats:
        """The probability that a unit of weight represents: survival before the step / weight at risk."""
        return np.append(1, np.cumprod(1 - self.hazard)[:-1]) * self.inverse_at_risk

    @cached_property
    def risk(self) -> Floats:
        return np.cumsum(self.probability_mass * self.exit_weights[EVENT])

    def estimate_risk(self, time: float) -> Estimate:
        """Return the risk by `time`. For Kaplan-Meier its influence values give Greenwood's variance."""
        last_step = self.find_step(time)
        step_mask = np.arange(len(self.times)) <= last_step
        step_survival = 1 - self.hazard
        later_risk = (self.risk[last_step] - self.risk) / np.where(
            step_survival > 1e-12, step_survival, np.inf
        )
        all_cause_effect = -later_risk * self.inverse_at_risk * step_mask
        event_effect = self.probability_mass * step_mask
        compensator = np.cumsum(
            all_cause_effect * self.hazard + event_effect * self.exit_weights[EVENT] * self.inverse_at_risk
        )
        exit_influence = np.array(
            [-compensator, all_cause_effect + event_effect - compensator, all_cause_effect - compensator]
        )
        influence = exit_influence[self.exit_type, self.exit_step] + compensator[self.entry_step]
        return Estimate(self.risk[last_step], self.weights * influence)

    def compute_weighted_status(self, time: float) -> tuple[Floats, Floats]:
        """Return 1 for an event by `time`, and inverse probability of censoring weights with mean 1.

        The weights are those of R's `rttright`, and 0 for samples whose status at `time` is unobserved.
        """
        last_step = self.find_step(time)
        exited_mask = (self.exit_type > 0) & (self.exit_step <= last_step)
        event_free_mask = self.is_at_risk(time) & ~exited_mask
        event_free_weight = np.prod(1 - self.hazard[: last_step + 1]) / (self.weights @ event_free_mask or 1)
        weights = exited_mask * self.probability_mass[self.exit_step] + event_free_mask * event_free_weight
        return (exited_mask & (self.exit_type == EVENT)).astype(float), self.weights * weights * len(weights)

    def compute_baseline_hazard(self, exit_type: int, hazard_ratios: Floats) -> Floats:
        """Return Breslow's cumulative hazard of `exit_type`, for a hazard ratio of 1."""
        counts = self.exit_weights[exit_type] * (self.inverse_at_risk > 0)
        return np.cumsum(
            counts / np.where(counts > 0, self._sum_over_risk_sets(self.weights * hazard_ratios), 1)
        )


@dataclass(frozen=True)
class Population:
    """The target, weighted to represent its population. `status` is the outcome, or an event by `horizon`.

    `weights` are the sampling weights, rescaled to `prevalence`; `status_weights` also correct for censoring.
    Both have mean 1. `min_cell_count` is the smallest count that the data of a figure may disclose.
    """

    weights: Floats
    status: Outcome
    status_weights: Floats
    prevalence: float | None = None
    incidence: CumulativeIncidence | None = None
    horizon: float = np.nan
    min_cell_count: int = MIN_CELL_COUNT

    @classmethod
    def from_subset(cls, subset: Subset) -> Population:
        target, outcome, weights = subset.target, subset.trait.outcome, subset.trait.relative_weights
        if outcome.family.has_time:
            incidence = CumulativeIncidence.from_outcome(outcome, weights)
            horizon = target.horizon or compute_default_horizon(outcome)
            status, status_weights = incidence.compute_weighted_status(horizon)
            return cls(
                weights,
                Outcome(BINARY, status),
                status_weights,
                None,
                incidence,
                horizon,
                target.min_cell_count,
            )
        if prevalence := target.prevalence:
            case_fraction = np.average(outcome.value, weights=weights)
            weights = weights * np.where(
                outcome.value == 1, prevalence / case_fraction, (1 - prevalence) / (1 - case_fraction)
            )
        return cls(weights, outcome, weights, prevalence, min_cell_count=target.min_cell_count)

    def check_horizon(self) -> Diagnostic | None:
        """Return a warning if too few samples are at risk at the horizon, or too few events precede it."""
        if self.incidence is None:
            return None
        case_mask = self.status.value == 1
        prefix = "Risks and calibration cannot be evaluated at time {horizon:g}: fewer than {minimum} "
        if np.count_nonzero(self.incidence.is_at_risk(self.horizon) & ~case_mask) < MIN_GROUP_SIZE:
            template = prefix + "target samples are at risk at that time. Set an earlier `horizon`."
            return create_warning("horizon_too_late", template, horizon=self.horizon, minimum=MIN_GROUP_SIZE)
        if np.count_nonzero(self.status_weights[case_mask]) < MIN_LEVEL_CASES:
            template = prefix + "events precede it. Set a later `horizon`."
            return create_warning(
                "horizon_too_early", template, horizon=self.horizon, minimum=MIN_LEVEL_CASES
            )
        return None

    @property
    def has_events(self) -> bool:
        """True if means and predictions are risks."""
        return self.status.family.has_events

    @property
    def labels(self) -> dict[str, str | float]:
        return {"basis": "population" if self.prevalence else "sample", "horizon": self.horizon}

    @property
    def overall_mean(self) -> float:
        return self.compute_mean(np.ones(len(self.weights), bool))

    def compute_fraction(self, sample_mask: Mask) -> float:
        """Return the fraction of the population that `sample_mask` represents."""
        return float(self.weights @ sample_mask / len(sample_mask))

    def compute_mean(self, sample_mask: Mask) -> float:
        """Return the risk, or the mean of the trait, within `sample_mask`; 0 if it selects no sample."""
        if self.incidence is not None:
            return self.incidence.take(sample_mask).risk[self.incidence.find_step(self.horizon)]
        weights = self.weights * sample_mask
        return float(weights @ self.status.value / (weights.sum() or 1))

    def estimate_mean(self, sample_mask: Mask) -> Estimate:
        if self.incidence is not None:
            return self.incidence.take(sample_mask).estimate_risk(self.horizon).expand_influence(sample_mask)
        return estimate_weighted_mean(self.status.value, self.weights * sample_mask)

    def summarize_mean(self, sample_mask: Mask, sandwich: SandwichEstimator) -> tuple[float, float, float]:
        """Return the mean and its interval; NaN if no selected sample is at risk at the horizon."""
        if self.incidence is not None and not (self.incidence.is_at_risk(self.horizon) & sample_mask).any():
            return np.nan, np.nan, np.nan
        estimate = self.estimate_mean(sample_mask)
        if self.has_events:
            return estimate.value, *sandwich.compute_wilson_interval(estimate, int(sample_mask.sum()))
        return estimate.value, *sandwich.compute_wald_interval(estimate)


def estimate_weighted_mean(values: Floats, weights: Floats) -> Estimate:
    mean = float(weights @ values / weights.sum())
    return Estimate(mean, weights * (values - mean) / weights.sum())


def create_overall_subset(target: Target, sample_mask: Mask | None = None) -> Subset:
    """Return all samples, or those of `sample_mask`, weighted to `group_prevalence`."""
    target = _weight_by_group_prevalence(target)
    indices = np.arange(len(target.trait)) if sample_mask is None else np.flatnonzero(sample_mask)
    return Subset(target, slice(None) if sample_mask is None else indices, target.trait.take(indices))


def _weight_by_group_prevalence(target: Target) -> Target:
    """Express `group_prevalence` as sampling weights, and add the groups' indicators to the covariates.

    Each group keeps its total weight. A level that is not listed has the trait's `prevalence`.
    """
    if not target.group_prevalence:
        return target
    trait, ((column, prevalences),) = target.trait, target.group_prevalence.items()
    location = f"`group_prevalence` of the trait '{trait.name}'"
    if column not in target.groups:
        raise InputError(f"{location} names '{column}', which is not a grouping column. Add it to `groups`.")
    weights, is_case, indicators = trait.relative_weights.copy(), trait.outcome.value == 1, {}
    for level in sorted(set(target.groups[column].tolist())):
        mask, prevalence = target.groups[column] == level, prevalences.get(level, target.prevalence)
        if prevalence is None:
            raise InputError(
                f"{location} has no value for the level '{level}' of '{column}'. Add it, or set `prevalence` "
                "for all levels that are not listed."
            )
        case_fraction = np.average(is_case[mask], weights=weights[mask])
        if 0 < case_fraction < 1:
            weights[mask] *= np.where(
                is_case[mask], prevalence / case_fraction, (1 - prevalence) / (1 - case_fraction)
            )
        indicators[f"{column}={level}"] = mask
    trait = replace(
        trait,
        sample_weights=weights,
        covariates=np.column_stack([trait.covariates, *indicators.values()]),
        covariate_names=(*trait.covariate_names, *indicators),
    )
    return replace(target, trait=trait, prevalence=float(np.average(is_case, weights=weights)))


def is_large_enough(subset: Subset) -> bool:
    """Return True if `subset` has the samples, cases and controls that curves and risks require."""
    outcome, sample_count = subset.trait.outcome, len(subset.trait)
    case_count = sample_count if outcome.case_count is None else outcome.case_count
    control_count = sample_count - case_count if outcome.family.has_controls else sample_count
    return (
        subset.is_estimable
        and sample_count >= MIN_LEVEL_SAMPLES
        and min(case_count, control_count) >= MIN_LEVEL_CASES
    )


def compute_default_horizon(outcome: Outcome) -> float:
    """Round the upper quartile of the exit times down: to 10 for 12.7, 15 for 17, and 70 for 74."""
    assert outcome.time is not None
    quartile = float(np.quantile(outcome.time, 0.75))
    start = 0 if outcome.entry is None else float(np.median(outcome.entry))
    if quartile <= max(start, 0):
        return quartile
    unit = 10 ** np.floor(np.log10(quartile - start))
    step = unit / 2 if quartile - start < 2 * unit else unit
    return float(np.round(np.floor(quartile / step + 1e-9) * step, 12))

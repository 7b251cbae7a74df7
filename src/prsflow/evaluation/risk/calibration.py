"""Cross-validated predictions within the target, their calibration, and decision curve analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import logit

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.random import create_random_stream
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TraitData
from prsflow.evaluation.quantiles import WeightedDistribution, pool_groups, select_separated_points
from prsflow.evaluation.risk.population import (
    COMPETING,
    EVENT,
    MIN_GROUP_SIZE,
    Population,
    estimate_weighted_mean,
)
from prsflow.evaluation.risk.uncertainty import Estimate, SandwichEstimator, fit_with_influence
from prsflow.relatedness.families import assign_families
from prsflow.stats.likelihoods import to_probability
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import fit_model

_PERIOD_COUNT = 20
_MIN_COMPETING_PER_COVARIATE = 5
_MAX_LOG_RATIO = 30
_MIN_SAMPLES_PER_BIN = 30


@dataclass(frozen=True)
class Predictions:
    """`mean` is the expected trait value, the risk, or the risk by the horizon.

    For survival, `expected_events` is each sample's cumulative hazard over its follow-up up to the horizon.
    """

    linear_predictor: Floats
    mean: Floats
    expected_events: Floats


def assign_folds(trait: TraitData, seed: int) -> Integers:
    """Return each sample's fold, grouped by family and stratified by case status or by decile of the trait.

    Ten folds keep a small target's models close to the model of all its samples. Two suffice in a large one.
    """
    value = trait.outcome.value
    if trait.outcome.family.has_events:
        information_count, strata = int(min(value.sum(), len(value) - value.sum())), value.astype(int)
    else:
        information_count = len(value)
        strata = np.searchsorted(np.quantile(value, np.arange(1, 10) / 10), value)
    count_per_column = information_count / (trait.covariates.shape[1] + 1)
    fold_count = 2 if count_per_column >= 500 and len(value) >= 20_000 else 5 if len(value) >= 2000 else 10
    rng = create_random_stream(seed, "calibration", trait.name)
    return assign_families(trait.families, strata, [1] * fold_count, rng)


class CrossValidator:
    """Predicts each sample from a model that was fitted without its fold.

    Competing events have a separate Cox model on the covariates, which all scores share.
    """

    def __init__(self, trait: TraitData, population: Population, folds: Integers) -> None:
        self._trait, self._population = trait, population
        self._test_masks = [folds == fold for fold in np.unique(folds)]
        self._competing_ratios = [self._predict_competing_ratios(~mask) for mask in self._test_masks]

    def predict(self, design: Floats) -> Predictions:
        columns = np.zeros((3, len(design)))
        for test_mask, competing_ratios in zip(self._test_masks, self._competing_ratios, strict=True):
            predictor = self._fit_linear_predictor(self._trait.outcome, design, ~test_mask)
            if self._population.incidence is not None:
                risk, expected_events = self._predict_survival(predictor, competing_ratios, test_mask)
                columns[:, test_mask] = predictor[test_mask], risk, expected_events
            else:
                predictor = predictor[test_mask] + self._compute_prevalence_offset(~test_mask)
                mean = to_probability(predictor) if self._population.has_events else predictor
                columns[:2, test_mask] = predictor, mean
        return Predictions(*columns)

    def _compute_prevalence_offset(self, training_mask: Mask) -> float:
        """Oversampling cases changes only the intercept of a logistic model (Prentice and Pyke 1979)."""
        if not (prevalence := self._population.prevalence):
            return 0
        values, weights = self._trait.outcome.value, self._trait.relative_weights
        return logit(prevalence) - logit(np.average(values[training_mask], weights=weights[training_mask]))

    def _predict_competing_ratios(self, training_mask: Mask) -> Floats:
        """Return every sample's hazard ratio for the competing event; 1 if there are too few to fit."""
        incidence, covariates = self._population.incidence, self._trait.covariates
        sample_count = len(training_mask)
        competing = np.zeros(sample_count) if incidence is None else 1.0 * (incidence.exit_type == COMPETING)
        if competing[training_mask].sum() <= _MIN_COMPETING_PER_COVARIATE * covariates.shape[1]:
            return np.broadcast_to(1.0, sample_count)
        outcome = replace(self._trait.outcome, value=competing)
        return np.exp(self._fit_linear_predictor(outcome, covariates, training_mask))

    def _predict_survival(
        self, predictor: Floats, competing_ratios: Floats, test_mask: Mask
    ) -> tuple[Floats, Floats]:
        """Return the risk by the horizon and the expected events of the samples in `test_mask`."""
        incidence, event_ratios = self._population.incidence, np.exp(predictor)
        assert incidence is not None
        training, last_step = incidence.take(~test_mask), incidence.find_step(self._population.horizon)
        steps = slice(last_step + 1)
        event_hazard = training.compute_baseline_hazard(EVENT, event_ratios[~test_mask])[steps]
        competing_hazard = training.compute_baseline_hazard(COMPETING, competing_ratios[~test_mask])[steps]
        entry_step = np.minimum(incidence.entry_step[test_mask], last_step)
        exit_step = np.minimum(incidence.exit_step[test_mask], last_step)
        risk = predict_cumulative_incidence(
            event_hazard, competing_hazard, event_ratios[test_mask], competing_ratios[test_mask]
        )
        return risk, event_ratios[test_mask] * (event_hazard[exit_step] - event_hazard[entry_step])

    def _fit_linear_predictor(self, outcome: Outcome, design: Floats, training_mask: Mask) -> Floats:
        """Return every sample's linear predictor from a fit on the samples in `training_mask`."""
        fit = fit_model(
            outcome.take(training_mask),
            design[training_mask],
            weights=self._trait.relative_weights[training_mask],
            frequency_weights=self._trait.sample_weights is None,
        )
        predictor = fit.intercept + design @ np.nan_to_num(fit.coefficients)
        return np.clip(predictor, -_MAX_LOG_RATIO, _MAX_LOG_RATIO) if outcome.family.has_events else predictor


def predict_cumulative_incidence(
    event_hazard: Floats, competing_hazard: Floats, event_ratios: Floats, competing_ratios: Floats
) -> Floats:
    """Return each sample's risk, from two cumulative baseline hazards and its hazard ratios for them.

    The hazards are treated as proportional within each of a few periods, to avoid O(samples x event times).
    """
    from prsflow.evaluation.risk.kernels import accumulate_incidence  # Lazy, because it imports numba.

    period_count = _PERIOD_COUNT if competing_hazard[-1] > 0 else 1
    boundaries = np.linspace(0, event_hazard[-1] + competing_hazard[-1], period_count + 1)
    steps = np.searchsorted(event_hazard + competing_hazard, boundaries)
    increments = np.diff(event_hazard[steps]), np.diff(competing_hazard[steps])
    return accumulate_incidence(*increments, np.array(event_ratios, float), np.array(competing_ratios, float))


def compute_calibration_curves(
    population: Population, predicted: Floats, sandwich: SandwichEstimator, table_name: str = "calibration"
) -> ResultTables:
    """Compare observed with predicted means in up to ten bins of equal weight, and in pooled bins."""

    def compute_curve(bin_indices: Integers) -> pd.DataFrame:
        rows = []
        for bin_number, index in enumerate(np.flatnonzero(np.bincount(bin_indices) >= MIN_GROUP_SIZE), 1):
            sample_mask = bin_indices == index
            mean = np.average(predicted[sample_mask], weights=population.weights[sample_mask])
            rows.append(
                (bin_number, sample_mask.sum(), mean, *population.summarize_mean(sample_mask, sandwich))
            )
        columns = ["bin", "n", "predicted", "observed", "ci_low", "ci_high"]
        return pd.DataFrame(rows, columns=columns).assign(**population.labels)

    bin_count = int(np.clip(len(predicted) // _MIN_SAMPLES_PER_BIN, 2, 10))
    bins = WeightedDistribution(predicted, population.weights).assign_bins(
        np.arange(1, bin_count) / bin_count
    )
    is_case = population.status.value if population.has_events else None
    pooled_bins = pool_groups(bins, is_case, population.min_cell_count)
    curve = compute_curve(bins)
    pooled_curve = curve if np.array_equal(pooled_bins, bins) else compute_curve(pooled_bins)
    return ResultTables(**{table_name: curve, f"pooled_{table_name}": pooled_curve})


def estimate_calibration_slope(population: Population, outcome: Outcome, predictor: Floats) -> Estimate:
    """Return the coefficient of the linear predictor, ideally 1. Survival counts events up to the horizon."""
    scale = predictor.std()
    if not scale > 0:
        return Estimate(np.nan, np.zeros(len(predictor)))
    design = (predictor[None] - predictor.mean()) / scale
    if outcome.family.has_time:
        outcome = replace(outcome, value=population.status.value)
    else:
        design = np.vstack([np.ones(len(predictor)), design])
    coefficients, influence = fit_with_influence(outcome, design, population.weights)
    return Estimate(coefficients[-1] / scale, influence[-1] / scale)


def estimate_calibration_intercept(population: Population, predictions: Predictions) -> Estimate:
    """Return the offset of the linear predictor that equates observed and predicted totals, ideally 0.

    For survival it is the log of observed over expected events (Crowson, Atkinson and Therneau 2016).
    """
    observed, weights = population.status.value, population.weights
    if population.incidence is not None:
        observed, expected = weights * observed, weights * predictions.expected_events
        ratio = observed.sum() / expected.sum()
        return Estimate(np.log(ratio), (observed - ratio * expected) / observed.sum())
    if not population.has_events:
        return estimate_weighted_mean(observed - predictions.mean, weights)
    offset = 0.0
    for _ in range(100):
        risk = to_probability(predictions.linear_predictor + offset)
        influence = weights * (observed - risk) / (weights @ (risk * (1 - risk)))
        offset += np.clip(influence.sum(), -1, 1)
        if abs(influence.sum()) < 1e-9:
            break
    return Estimate(offset, influence)


class DecisionCurves:
    """Decision curve analysis (Vickers and Elkin 2006). `reference_risks` are the strategies without a score.

    There are at most 40 round thresholds, up to about five times the overall risk, and `extra_thresholds`.
    """

    def __init__(
        self,
        population: Population,
        reference_risks: dict[str, Floats],
        extra_thresholds: Sequence[float] = (),
    ) -> None:
        self._population = population
        max_threshold = min(5 * population.overall_mean, 0.8)
        steps = 10 ** np.floor(np.log10(max_threshold / 40)) * np.array([1, 2, 5, 10])
        step = steps[np.argmax(steps * 40.001 >= max_threshold)]
        grid = np.round(step * np.arange(1, int(max_threshold / step + 1e-9) + 1), 12)
        self._thresholds = np.union1d(grid, extra_thresholds)
        self._reference_benefits = {
            name: self._compute_net_benefits(risk) for name, risk in reference_risks.items()
        }

    def build_tables(self, strategy: str, risk: Floats, table_name: str = "decision") -> ResultTables:
        """Return the curves of treating all, treating none, the references, and `strategy`."""
        thresholds, tables = self._thresholds, {}
        treat_all_benefits = (self._population.overall_mean - thresholds) / (1 - thresholds)
        benefits = self._reference_benefits | {strategy: self._compute_net_benefits(risk)}
        for index, name in enumerate((table_name, f"pooled_{table_name}")):
            curves = {"all": treat_all_benefits, "none": 0 * thresholds}
            curves |= {label: pair[index] for label, pair in benefits.items()}
            table = pd.DataFrame({"threshold": thresholds, **curves})
            table = table.melt("threshold", var_name="strategy", value_name="net_benefit")
            tables[name] = table.assign(basis=self._population.labels["basis"])
        return ResultTables(**tables)

    def _compute_net_benefits(self, risk: Floats) -> tuple[Floats, Floats]:
        """Return (true positives - false positives x t / (1 - t)) / n for treating risks >= t, twice.

        It is NaN where a small count would be treated. The second array also omits thresholds with a small
        count of cases or controls between them, because a net benefit discloses both counts.
        """
        population = self._population
        benefits = np.full(len(self._thresholds), np.nan)
        for index, threshold in enumerate(self._thresholds):
            treated_mask = risk >= threshold
            if not 0 < np.count_nonzero(treated_mask) < MIN_GROUP_SIZE:
                excess_risk = population.compute_mean(treated_mask) - threshold
                benefits[index] = population.compute_fraction(treated_mask) * excess_risk / (1 - threshold)
        benefits += 0.0  # Replaces -0.0 with 0.0.
        indicators = np.array([population.status.value, 1 - population.status.value])
        untreated_counts = np.array([indicators @ (risk < threshold) for threshold in self._thresholds])
        keep_mask = select_separated_points(
            untreated_counts, indicators.sum(axis=1), population.min_cell_count
        )
        return benefits, np.where(keep_mask, benefits, np.nan)

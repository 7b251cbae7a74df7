"""Discrimination: the ROC curve, the time-dependent AUC, and Uno's C-index."""

from dataclasses import replace

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.evaluation.quantiles import select_separated_points
from prsflow.evaluation.risk.population import EVENT, CumulativeIncidence, Population
from prsflow.evaluation.risk.uncertainty import Estimate
from prsflow.stats.outcomes import Outcome

_FALSE_POSITIVE_RATES = np.arange(101) / 100


class DenseRanks:
    """The samples ranked by a predictor. Values that differ only by rounding error are tied."""

    def __init__(self, predictor: Floats) -> None:
        self.order = np.argsort(predictor, kind="stable")
        sorted_values = predictor[self.order]
        increase_mask = np.diff(sorted_values) > 1e-12 * np.abs(sorted_values).mean()
        self.tie_ends = np.append(np.flatnonzero(increase_mask) + 1, len(sorted_values))
        self.rank: Integers = np.empty(len(sorted_values), np.int64)
        self.rank[self.order] = np.append(0, np.cumsum(increase_mask))

    def compute_fractions(self, weights: Floats) -> Floats:
        """Return the fraction of the total weight at each rank."""
        return np.bincount(self.rank, weights) / weights.sum()


def compute_roc_curve(population: Population, predictor: Floats) -> pd.DataFrame:
    """Return the curve on a fixed grid of false positive rates. Tied predictions give a straight line."""
    ranks, is_case = DenseRanks(predictor), population.status.value
    case_weights, control_weights = population.weights * is_case, population.weights * (1 - is_case)
    false_positive_rates, true_positive_rates = (
        np.append(0, np.cumsum(ranks.compute_fractions(weights)[::-1]))
        for weights in (control_weights, case_weights)
    )
    rates = np.minimum(np.interp(_FALSE_POSITIVE_RATES + 1e-12, false_positive_rates, true_positive_rates), 1)
    return pd.DataFrame(
        {"false_positive_rate": _FALSE_POSITIVE_RATES, "true_positive_rate": np.append(0, rates[1:])}
    )


def pool_roc_curve(population: Population, curve: pd.DataFrame) -> pd.DataFrame:
    """Drop points whose differences would disclose a small count: a step may be a single case."""
    is_case = population.status.value
    totals = np.array([len(is_case) - is_case.sum(), is_case.sum()])
    return curve[select_separated_points(curve.to_numpy() * totals, totals, population.min_cell_count)]


def estimate_time_auc(population: Population, ranks: DenseRanks) -> Estimate:
    """Return the cumulative/dynamic AUC, weighted for censoring. A competing event counts as a control."""
    case_weights = population.status_weights * population.status.value
    control_weights = population.status_weights - case_weights
    case_fractions = ranks.compute_fractions(case_weights)
    control_fractions = ranks.compute_fractions(control_weights)
    controls_below = np.cumsum(control_fractions) - control_fractions / 2
    cases_above = 1 - np.cumsum(case_fractions) + case_fractions / 2
    auc = float(case_fractions @ controls_below)
    case_influence = case_weights / case_weights.sum() * (controls_below[ranks.rank] - auc)
    control_influence = control_weights / control_weights.sum() * (cases_above[ranks.rank] - auc)
    return Estimate(auc, case_influence + control_influence)


class UnoConcordance:
    """Harrell's pairs up to the horizon, each weighted by 1 / G², where G is the probability of observation.

    Uno et al. (2011), as R's `concordance(timewt = "n/G2", ymax = horizon)`. Competing events censor.
    G is the count at risk divided by survival, which also holds under delayed entry.
    """

    def __init__(self, outcome: Outcome, horizon: float, weights: Floats | None = None) -> None:
        incidence = CumulativeIncidence.from_outcome(replace(outcome, competing=None), weights)
        step_mask = np.arange(len(incidence.times)) <= incidence.find_step(horizon)
        self._step_weights = (len(outcome.value) * incidence.probability_mass) ** 2 * step_mask
        self._weights = incidence.weights
        event_totals, has_event = incidence.exit_weights[EVENT], incidence.exit_type == EVENT
        first_step = incidence.entry_step
        last_step = np.maximum(incidence.exit_step - has_event, first_step)
        event_step = incidence.exit_step * has_event
        self._spans = np.column_stack([first_step, last_step, event_step])
        cumulative_weights = np.cumsum(self._step_weights * event_totals)
        # Per sample: the weight of the pairs in which it is the survivor, and of all its pairs.
        self._survivor_weights = self._weights * (
            cumulative_weights[last_step] - cumulative_weights[first_step]
        )
        event_weights = (self._step_weights * (incidence.at_risk_weights - event_totals))[event_step]
        self._pair_weights = self._survivor_weights + self._weights * event_weights

    def estimate_c_index(self, ranks: DenseRanks) -> Estimate:
        # Imported here so that only survival traits load numba.
        from prsflow.evaluation.risk.kernels import sum_lower_ranked_pairs

        lower_sums = sum_lower_ranked_pairs(
            ranks.tie_ends, self._spans[ranks.order], self._step_weights, self._weights[ranks.order]
        )
        concordant_weights = self._survivor_weights.copy()
        concordant_weights[ranks.order] += lower_sums[:, 0] - lower_sums[:, 1]
        total_weight = self._survivor_weights.sum() or np.nan
        c_index = lower_sums[:, 0].sum() / total_weight
        return Estimate(c_index, (concordant_weights - c_index * self._pair_weights) / total_weight)

"""Cox's partial likelihood, with Efron's (1977) approximation for ties, delayed entry and strata."""

from typing import NamedTuple

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.stats.exponential import exponentiate
from prsflow.stats.kernels import accumulate_segments, compute_efron_sums
from prsflow.stats.likelihoods import Likelihood
from prsflow.stats.outcomes import Outcome, build_risk_sets
from prsflow.stats.strata import Strata

MAX_PREDICTOR = 50


class EfronSums(NamedTuple):
    """The output arrays of `compute_efron_sums`."""

    hazards: Floats
    squares: Floats
    residuals: Floats
    log_denominators: Floats


class Cox(Likelihood):
    """With `frequency_weights`, a sample of weight 2 counts as two samples whose events are tied."""

    has_intercept = False

    def __init__(self, outcome: Outcome, frequency_weights: bool, strata: Strata | None = None) -> None:
        super().__init__(outcome)
        self.strata, self.risk_sets = (
            strata,
            build_risk_sets(outcome, None if strata is None else strata.indices),
        )
        # Unsigned, so that the kernel need not check for negative indices.
        self.event_indices = np.flatnonzero(self.value).astype(np.uint32)
        self.exit = self.risk_sets.exit.astype(np.uint32)
        self.entry = self.risk_sets.entry.astype(np.uint32) if self.risk_sets.entry.any() else self.exit[:0]
        self.frequency_weights = frequency_weights

    def compute_log_likelihood(self, predictor: Floats, weights: Floats) -> Floats:
        predictor, events = _shift_predictor(predictor), self.event_indices
        log_numerators = np.vecdot(weights.take(events, axis=1), predictor.take(events, axis=1))
        sums = self._compute_sums(exponentiate(predictor), weights, with_residuals=False)
        return log_numerators - sums.log_denominators

    def compute_residuals(self, predictor: Floats, weights: Floats) -> Floats:
        return self._compute_sums(exponentiate(_shift_predictor(predictor)), weights).residuals

    def compute_variances(self, predictor: Floats, weights: Floats) -> Floats:
        """Return each sample's expected event count."""
        return np.maximum(weights * self.value - self.compute_residuals(predictor[None], weights[None])[0], 0)

    def compute_information(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        risks = exponentiate(_shift_predictor(predictor))
        square, cross, tied_square = self._compute_sums(
            risks[None], weights[None], with_squares=True
        ).squares.T
        at_risk, tied = self._sum_over_risk_sets(design * (weights * risks))
        mean_products = (at_risk * square - tied * cross) @ at_risk.T
        mean_products += (tied * tied_square - at_risk * cross) @ tied.T
        return super().compute_information(predictor, weights, design) - mean_products

    def compute_score_residuals(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the weighted score residuals (Therneau and Grambsch 2000, section 4.5)."""
        entry, exit, events = self.risk_sets.entry, self.risk_sets.exit, self.event_indices
        risks = exponentiate(_shift_predictor(predictor))
        sums = self._compute_sums(risks[None], weights[None], with_squares=True)
        (hazard, tied_hazard), (square, cross, tied_square) = sums.hazards.T, sums.squares.T
        risks *= weights
        at_risk, tied = self._sum_over_risk_sets(design * risks)
        cumulative = accumulate_segments(
            np.ascontiguousarray(at_risk * square - tied * cross), self.risk_sets.is_origin
        )
        residuals = design * sums.residuals + risks * (cumulative[:, exit] - cumulative[:, entry])
        event_times = exit[events]
        event_weights = np.bincount(event_times, weights[events], len(hazard))
        means = (at_risk * hazard - tied * tied_hazard) / np.where(event_weights > 0, event_weights, 1)
        residuals[:, events] -= weights[events] * means[:, event_times]
        residuals[:, events] -= risks[events] * (at_risk * cross - tied * tied_square)[:, event_times]
        return residuals

    def compute_firth_adjustment(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the adjustment of the equivalent Poisson model, which adds leverage / 2 to each count."""
        variances = self.compute_variances(predictor, weights)
        centered: Floats
        if self.strata is None:
            centered = design - (design @ variances)[:, None] / variances.sum()
        else:
            centered = self.strata.center_values(design, variances)
        return centered @ self.compute_leverage(predictor, weights, centered) / 2

    def _compute_sums(
        self, risks: Floats, weights: Floats, *, with_residuals: bool = True, with_squares: bool = False
    ) -> EfronSums:
        sums = EfronSums(
            hazards=np.zeros((self.risk_sets.time_count + 1, 2)),
            squares=np.zeros((self.risk_sets.time_count + 1, 3 if with_squares else 0)),
            residuals=np.empty(weights.shape if with_residuals else (0, 0)),
            log_denominators=np.empty(len(weights)),
        )
        risks, weights = np.ascontiguousarray(risks), np.ascontiguousarray(weights)
        risk_sets = self.event_indices, self.entry, self.exit, self.risk_sets.is_origin
        compute_efron_sums(risks, weights, *risk_sets, self.frequency_weights, *sums)
        return sums

    def _sum_over_risk_sets(self, values: Floats) -> tuple[Floats, Floats]:
        """Sum each row of `values` over the risk set, and over the tied events, of each event time."""
        exit, events = self.risk_sets.exit, self.event_indices
        increments = self._sum_by_time(values, exit)
        if len(self.entry):
            increments -= self._sum_by_time(values, self.entry)
        at_risk = accumulate_segments(increments[:, ::-1].copy(), self.risk_sets.is_origin[::-1].copy())[
            :, ::-1
        ]
        return at_risk, self._sum_by_time(values[:, events], exit[events])

    def _sum_by_time(self, values: Floats, time_indices: Integers) -> Floats:
        bin_count, time_indices = self.risk_sets.time_count + 1, time_indices.astype(np.intp)
        return np.array([np.bincount(time_indices, row, bin_count) for row in values], float).reshape(
            -1, bin_count
        )


def _shift_predictor(predictor: Floats) -> Floats:
    """Subtract a constant so that exp cannot overflow. The partial likelihood is invariant to it."""
    excess = np.maximum(predictor.max(axis=-1, keepdims=True) - MAX_PREDICTOR, 0)
    return predictor - excess if excess.any() else predictor

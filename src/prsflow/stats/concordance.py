"""Harrell's C-index. The AUC is the special case of a single event time."""

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.stats.kernels import FANOUT_BITS, compute_auc, compute_c_index
from prsflow.stats.outcomes import Outcome, build_risk_sets
from prsflow.stats.strata import Strata

MIN_INDEX_BITS = 20


class Concordance:
    """The probability that a sample with an event has a higher prediction than a sample that survives it.

    As in R's `survival::concordance`: a sample censored at an event's time survives that event, tied events
    are not compared, no sample is compared before its entry, and tied predictions count as one half.

    Only pairs within one of `strata` are compared. A pair's weight is the product of its samples' weights. A
    small stratum is sampled as a unit, so there the product is divided by the stratum's mean weight.
    """

    def __init__(self, outcome: Outcome, strata: Strata | None = None) -> None:
        self.outcome, self.strata = outcome, strata
        self.index_bits = max(MIN_INDEX_BITS, len(outcome.value).bit_length())
        risk_sets, event = (
            build_risk_sets(outcome, None if strata is None else strata.indices),
            outcome.value.astype(np.int32),
        )
        last_survived = np.maximum(risk_sets.exit - event, risk_sets.entry)
        self.spans = np.column_stack([risk_sets.entry, last_survived, risk_sets.exit * event]).astype(
            np.int32
        )
        level_count = max(1, -(-risk_sets.time_count.bit_length() // FANOUT_BITS))
        self.tree_shape = level_count, (risk_sets.time_count | 2**FANOUT_BITS - 1) + 1

    def __call__(self, predictor: Floats, weights: Floats) -> Floats:
        """Return one value per row of `weights`. A `predictor` with one row is broadcast.

        Sorting floats with the sample index in their low bits is several times faster than `argsort`. It also
        ties predictions that agree to nine digits, so rounding error cannot order identical samples.
        """
        float_keys = np.add(predictor, 0.0, dtype=np.float64, order="C")  # Adding zero turns -0.0 into 0.0.
        keys = float_keys.view(np.int64)
        keys &= -1 << self.index_bits
        keys |= np.arange(keys.shape[1])
        float_keys.sort(axis=1)
        if self.strata is not None and self.strata.is_small.any():
            means = self.strata.sum_values(weights) / self.strata.sizes
            weights = (
                weights
                / np.sqrt(np.where(self.strata.is_small & (means > 0), means, 1))[:, self.strata.indices]
            )
        weights, result = np.ascontiguousarray(weights), np.empty(len(weights))
        if self.outcome.family.has_time or self.strata is not None:
            compute_c_index(keys, self.index_bits, weights, self.spans, np.empty(self.tree_shape), result)
        else:
            compute_auc(keys, self.index_bits, weights, np.array(self.outcome.value, np.float64), result)
        return result

"""Kernels for Efron's partial likelihood and for concordance.

The concordance kernels count pairs without enumerating them. A key is a prediction whose low `index_bits`
hold the sample index, and each row of `keys` ascends. Keys with equal high bits are tied. Both kernels write
each replicate's weighted fraction of concordant pairs to `result`.
"""

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.jit import compile_kernel, compile_reduction

FANOUT_BITS = 3


@compile_kernel
def compute_efron_sums(
    risks: Floats,
    weights: Floats,
    event_indices: Integers,
    entry: Integers,
    exit: Integers,
    is_origin: Mask,
    frequency_weights: bool,
    hazards: Floats,
    squares: Floats,
    residuals: Floats,
    log_denominators: Floats,
) -> None:
    """Write each replicate's `log_denominators` and, unless that array is empty, its martingale `residuals`.

    Of d tied events, event j = 0..d-1 has the denominator D = (risk of the risk set) - f (risk of the tied
    events), with f = j / d. For the last replicate, `hazards` receives each time's sums of 1/D and f/D, and
    `squares`, unless it is empty, those of 1/D², f/D² and f²/D². `entry` is empty without delayed entry.
    """
    time_count = len(hazards) - 1
    increments, cumulative_hazard = np.empty(time_count + 1), np.zeros(time_count + 1)
    tied = np.empty((time_count + 1, 3))  # The risk, weight and count of each time's events.
    for replicate in range(len(weights)):
        risk, weight = risks[replicate % len(risks)], weights[replicate]
        increments[:] = 0.0
        tied[:] = 0.0
        for sample in range(len(exit)):
            increments[exit[sample]] += weight[sample] * risk[sample]
        for sample in range(len(entry)):
            increments[entry[sample]] -= weight[sample] * risk[sample]
        for event in event_indices:
            tied[exit[event], 0] += weight[event] * risk[event]
            tied[exit[event], 1] += weight[event]
            tied[exit[event], 2] += weight[event] if frequency_weights else 1.0 * (weight[event] > 0)
        at_risk, log_sum, product = 0.0, 0.0, 1.0
        for time in range(time_count, 0, -1):
            at_risk = 0.0 if is_origin[time] else at_risk + increments[time]
            tied_risk, tied_count = tied[time, 0], tied[time, 2]
            mean_weight = 1.0 if frequency_weights else tied[time, 1] / tied_count
            hazard, tied_hazard, step = 0.0, 0.0, 1 / tied_count
            for j in range(int(tied_count)):
                denominator = max(at_risk, tied_risk) - j * step * tied_risk
                term = mean_weight / denominator
                hazard += term
                tied_hazard += term * j * step
                product *= denominator
                # log is slow, so it is deferred until the product could overflow or underflow.
                if not (frequency_weights and 1e-100 < product < 1e100):
                    log_sum += mean_weight * np.log(product)
                    product = 1.0
                for power in range(squares.shape[1]):
                    squares[time, power] += term / denominator * (j * step) ** power
            hazards[time, 0], hazards[time, 1] = hazard, tied_hazard
        log_denominators[replicate] = log_sum + np.log(product)
        if len(residuals) == 0:
            continue
        for time in range(1, time_count + 1):
            cumulative_hazard[time] = (
                0.0 if is_origin[time] else cumulative_hazard[time - 1] + hazards[time, 0]
            )
        residual = residuals[replicate]
        for sample in range(len(exit)):
            entry_hazard = cumulative_hazard[entry[sample]] if len(entry) else 0.0
            residual[sample] = (
                weight[sample] * risk[sample] * (entry_hazard - cumulative_hazard[exit[sample]])
            )
        for event in event_indices:
            residual[event] += weight[event] * (1 + risk[event] * hazards[exit[event], 1])


@compile_kernel
def accumulate_segments(values: Floats, is_origin: Mask) -> Floats:
    """Return the cumulative sums of each row, which are reset to zero in the columns of `is_origin`.

    Differences of a single cumulative sum would lose a stratum of low risk to the rounding error of others.
    """
    sums = np.empty_like(values)
    for row in range(len(values)):
        total = 0.0
        for column in range(len(is_origin)):
            total = 0.0 if is_origin[column] else total + values[row, column]
            sums[row, column] = total
    return sums


@compile_kernel
def compute_auc(keys: Integers, index_bits: int, weights: Floats, is_case: Floats, result: Floats) -> None:
    """Count each case as concordant with the controls ranked below it, and with half of the tied controls."""
    index_mask = (1 << index_bits) - 1
    for replicate in range(len(weights)):
        weight, row = weights[replicate], keys[replicate % len(keys)]
        concordant = cases = controls = tied_cases = tied_controls = 0.0
        for rank in range(len(row)):
            sample = np.uint64(row[rank] & index_mask)
            tied_cases += weight[sample] * is_case[sample]
            tied_controls += weight[sample] * (1 - is_case[sample])
            if rank + 1 == len(row) or row[rank + 1] >> index_bits != row[rank] >> index_bits:
                concordant += tied_cases * (controls + tied_controls / 2)
                cases += tied_cases
                controls += tied_controls
                tied_cases = tied_controls = 0.0
        result[replicate] = concordant / (cases * controls)


@compile_reduction
def compute_c_index(
    keys: Integers, index_bits: int, weights: Floats, spans: Integers, tree: Floats, result: Floats
) -> None:
    """Count concordant pairs of an event and a sample that survives it, with a tree of partial sums.

    A row of `spans` is (first, last, time): the sample survives the event times in (first, last], and has an
    event at `time`, which is 0 if it is censored.

    Samples are inserted into `tree` in order of prediction. Level 0 holds the weights by last survived time,
    and each further level the sums of 8 cells of the previous level. Querying before and after a run of tied
    predictions is inserted counts those pairs as one half.
    """
    index_mask, fanout = (1 << index_bits) - 1, 1 << FANOUT_BITS
    has_entry = spans[:, 0].any()

    def add_weight(time: int, weight: float) -> None:
        for level in range(len(tree)):
            tree[level, np.uint64(time >> FANOUT_BITS * level)] += weight

    def sum_survivors(time: int) -> float:
        total = 0.0
        for level in range(len(tree)):
            cell = time >> FANOUT_BITS * level
            block, first = np.uint64(cell & -fanout), (cell & fanout - 1) + (level > 0)
            for sibling in range(fanout):  # A fixed trip count avoids branch mispredictions.
                total += tree[level, block + np.uint64(sibling)] * np.float64(sibling >= first)
        return total

    def insert_sample(sample: np.uint64, weight: float) -> None:
        add_weight(spans[sample, 1], weight)
        if has_entry:
            add_weight(spans[sample, 0], -weight)

    def count_pairs(sample: np.uint64, weight: float) -> float:
        return weight * sum_survivors(spans[sample, 2]) if spans[sample, 2] else 0.0

    active_keys, event_indices = np.empty(keys.shape[1] + 1, np.int64), np.flatnonzero(spans[:, 2])
    for replicate in range(len(weights)):
        weight, active_count = weights[replicate], 0
        for key in keys[replicate % len(keys)]:
            active_keys[active_count] = key
            active_count += weight[np.uint64(key & index_mask)] > 0
        tree[:] = 0.0
        concordant, start = 0.0, 0
        while start < active_count:
            end = start + 1
            while end < active_count and active_keys[end] >> index_bits == active_keys[start] >> index_bits:
                end += 1
            if end == start + 1:
                sample = np.uint64(active_keys[start] & index_mask)
                insert_sample(sample, weight[sample])
                concordant += count_pairs(sample, weight[sample])
            else:
                for phase in range(3):
                    for rank in range(start, end):
                        sample = np.uint64(active_keys[rank] & index_mask)
                        if phase == 1:
                            insert_sample(sample, weight[sample])
                        else:
                            concordant += count_pairs(sample, weight[sample]) / 2
            start = end
        for time in range(tree.shape[1] - 1, 0, -1):
            tree[0, time - 1] += tree[0, time]
        comparable = 0.0
        for event in event_indices:
            comparable += weight[event] * tree[0, spans[event, 2]]
        result[replicate] = concordant / comparable

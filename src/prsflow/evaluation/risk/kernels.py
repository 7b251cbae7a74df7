"""Kernels for each sample's concordant pairs, in O(n log n), and for its risk under competing hazards."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel, compile_polynomial
from prsflow.stats.exponential import compute_exp


@compile_kernel
def sum_lower_ranked_pairs(
    tie_ends: Integers, spans: Integers, step_weights: Floats, weights: Floats
) -> Floats:
    """Return, per sample, the weight of its pairs whose other member ranks lower. Ties count half.

    Samples are sorted by prediction, and `tie_ends` is the end offset of each run of equal predictions. A row
    of `spans` is (first, last, step): the sample survives the events at the steps in (first, last], and has
    an event at `step`, or 0 for none. A pair weighs its event's `step_weights` times its members' `weights`.
    Column 0 of the result sums the pairs in which the sample has the event, and column 1 those in which it
    survives the event.
    """
    trees = np.zeros((2, len(step_weights)))  # Fenwick trees over steps: changes in the risk set; events.
    sums = np.zeros((len(spans), 2))

    def add_at_step(tree: int, step: int, amount: float) -> None:
        while 0 < step < len(step_weights):
            trees[tree, step] += amount
            step += step & -step

    def sum_prefix(tree: int, step: int) -> float:
        total = 0.0
        while step > 0:
            total += trees[tree, step]
            step &= step - 1
        return total

    start = 0
    for end in tie_ends:
        is_tie = end - start > 1
        for sweep in range(3 if is_tie else 2):  # Tied samples are queried before and after their insertion.
            for sample in range(start, end):
                first, last, step = spans[sample, 0], spans[sample, 1], spans[sample, 2]
                if sweep == 1:
                    add_at_step(0, first + 1, weights[sample])
                    add_at_step(0, last + 1, -weights[sample])
                    add_at_step(1, step, step_weights[step] * weights[sample])
                else:
                    sums[sample, 0] += step_weights[step] * sum_prefix(0, step) / (1 + is_tie)
                    sums[sample, 1] += (sum_prefix(1, last) - sum_prefix(1, first)) / (1 + is_tie)
        start = end
    return sums * weights.reshape(-1, 1)


@compile_polynomial
def accumulate_incidence(
    event_increments: Floats, competing_increments: Floats, event_ratios: Floats, competing_ratios: Floats
) -> Floats:
    """Return each sample's risk of the event, given each period's increase in both baseline hazards."""
    risks, survival = np.zeros(len(event_ratios)), np.ones(len(event_ratios))
    for period in range(len(event_increments)):
        event_increment, competing_increment = event_increments[period], competing_increments[period]
        for sample in range(len(risks)):
            hazard = event_increment * event_ratios[sample]
            total = hazard + competing_increment * competing_ratios[sample]
            # (1 - exp(-total)) / total, whose subtraction would lose the digits of a small total.
            exit_rate = (1 - compute_exp(-total)) / total
            exit_rate = 1 - total / 2 + total**2 / 6 if total < 1e-4 else exit_rate
            risks[sample] += survival[sample] * exit_rate * hazard
            survival[sample] *= 1 - exit_rate * total
    return risks

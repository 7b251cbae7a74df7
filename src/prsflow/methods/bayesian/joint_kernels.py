"""Gibbs sweeps that draw a variant's effects in several GWAS at once. `JointPrior` defines the tables."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_reduction

MAX_MEMBERS = 8  # `band_values` is padded to this length, so that one compilation serves every fit.


@compile_reduction
def _normalize_exponentials(values: Floats) -> None:
    """Apply the softmax in place, with exp(x) as (1 + x / 1024) ** 1024, which vectorises."""
    maximum = values[0]
    for index in range(len(values)):
        maximum = max(maximum, values[index])
    total = np.float32(0)
    for index in range(len(values)):
        value = np.float32(1) + max(values[index] - maximum, np.float32(-30)) * np.float32(1 / 1024)
        for _ in range(10):
            value *= value
        values[index] = value
        total += value
    for index in range(len(values)):
        values[index] *= np.float32(1) / total


@compile_reduction
def run_joint_sweeps(
    band_values: tuple[Integers, ...],
    band_rows: Integers,
    ld_scales: Floats,
    slots: Integers,
    marginal: Floats,
    precision: Floats,
    groups: Integers,
    log_odds: Floats,
    projections: Floats,
    loadings: Floats,
    variances: Floats,
    log_weights: Floats,
    effects: Floats,
    neighbor_effects: Floats,
    mean_sums: Floats,
    conditional_z: Floats,
    sweep_count: int,
    rng: np.random.Generator,
) -> None:
    """Redraw the effects of one chromosome's variants, maintaining every member's `neighbor_effects`.

    `slots[variant, member]` indexes `band_rows`, `marginal`, `precision`, `effects`, `neighbor_effects` and
    `mean_sums`, and is -1 without a statistic. `band_rows` is [slots, (offset, length, first slot)].
    """
    _, direction_count, member_count = projections.shape
    component_count = log_weights.shape[1]
    posterior = np.empty(component_count, np.float32)
    projected, drawn, means = np.empty((3, direction_count), np.float32)
    for _ in range(sweep_count):
        for variant in range(len(slots)):
            group = groups[variant]
            for member in range(member_count):
                slot = slots[variant, member]
                if slot >= 0:
                    conditional_z[variant, member] = (marginal[slot] - neighbor_effects[slot]) * precision[
                        slot
                    ]
            for component in range(component_count):
                posterior[component] = log_weights[group, component]
            posterior[0] -= log_odds[variant]
            for direction in range(direction_count):
                value = np.float32(0)
                for member in range(member_count):
                    value += projections[group, direction, member] * conditional_z[variant, member]
                projected[direction] = value
                half_square = np.float32(0.5) * value * value
                for component in range(component_count):
                    posterior[component] += half_square * variances[group, direction, component]
            _normalize_exponentials(posterior)
            selected, remainder = 0, rng.random() - posterior[0]
            while remainder > 0 and selected < component_count - 1:
                selected += 1
                remainder -= posterior[selected]
            if remainder > 0:  # By rounding, the probabilities sum to less than 1.
                selected = 0
            for direction in range(direction_count):
                mean_variance = np.float32(0)
                for component in range(component_count):
                    mean_variance += posterior[component] * variances[group, direction, component]
                means[direction] = mean_variance * projected[direction]
                variance = variances[group, direction, selected]
                drawn[direction] = variance * projected[direction]
                if variance > 0:
                    drawn[direction] += np.sqrt(variance) * rng.standard_normal()
            for member in range(member_count):
                slot = slots[variant, member]
                if slot < 0:
                    continue
                effect = mean = np.float32(0)
                for direction in range(direction_count):
                    effect += loadings[group, direction, member] * drawn[direction]
                    mean += loadings[group, direction, member] * means[direction]
                mean_sums[slot] += mean / precision[slot]
                effect /= precision[slot]
                if effect != effects[slot]:
                    change = np.float32((effect - effects[slot]) * ld_scales[member])
                    effects[slot] = effect
                    values = band_values[member]
                    # Unsigned indices avoid the check for negative ones, which would prevent vectorisation.
                    offset, column = np.uint64(band_rows[slot, 0]), np.uint64(band_rows[slot, 2])
                    for index in range(np.uint64(band_rows[slot, 1])):
                        neighbor_effects[column + index] += change * np.float32(values[offset + index])

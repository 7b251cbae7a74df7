"""Gibbs sweeps over variants. The prior is passed as a lookup table, so a sweep computes no exponentials.

Every sweep adds the effects' conditional means to `mean_sums`, and counts their z-scores in `histogram`.
"""

from statistics import NormalDist

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_inline, compile_polynomial, compile_reduction
from prsflow.ld.kernels import CORRELATION_SCALE
from prsflow.stats.exponential import fill_exponentials, sum_products

# A z-score is in bin BIN_SCALE * sqrt(|z|): fine where the posterior changes quickly, and open-ended at 114.
BIN_COUNT = 512
BIN_SCALE = 48
# The lookup table is [group, bin, (the components' cumulative posterior, their shrinkage, its mean)].
COMPONENT_COUNT = 11
# A normal variate is drawn from these. Their variance is 0.9987, and only posterior means are reported.
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 1024) for index in range(1024)], np.float32)


@compile_polynomial
def compute_likelihoods(shrinkage: Floats, groups: Integers, squared_z: Floats) -> Floats:
    """Return [components, z-scores] densities, up to a factor per z. `shrinkage` is [groups, components]."""
    likelihoods, roots = np.empty((COMPONENT_COUNT, len(groups))), np.sqrt(1 - shrinkage)
    for component in range(COMPONENT_COUNT):
        row, differences = likelihoods[component], (shrinkage[:, component] - shrinkage[:, -1]) / 2
        for index in range(len(row)):
            row[index] = squared_z[index] * differences[groups[index]]
        fill_exponentials(row.copy(), row)
        for index in range(len(row)):
            row[index] *= roots[groups[index], component]
    return likelihoods


@compile_reduction
def tabulate_posteriors(likelihoods: Floats, shrinkage: Floats, proportions: Floats) -> Floats:
    """Return the lookup table, given the `likelihoods` of every bin of every group."""
    table = np.empty((len(shrinkage), BIN_COUNT, 2 * COMPONENT_COUNT + 1), np.float32)
    for index in range(likelihoods.shape[1]):
        group, bin_index = divmod(index, BIN_COUNT)
        total = mean = cumulative = 0.0
        for component in range(COMPONENT_COUNT):
            total += likelihoods[component, index] * proportions[component]
        for component in range(COMPONENT_COUNT):
            probability = likelihoods[component, index] * proportions[component] / total
            cumulative += probability
            mean += probability * shrinkage[group, component]
            table[group, bin_index, component] = cumulative
            table[group, bin_index, COMPONENT_COUNT + component] = shrinkage[group, component]
        table[group, bin_index, 2 * COMPONENT_COUNT] = mean
    return table


@compile_reduction
def update_proportions(
    likelihoods: Floats, counts: Floats, proportions: Floats, step_count: int, pseudo_count: float
) -> Floats:
    """Take EM steps for a mixture whose z-scores have `likelihoods` and occur `counts` times."""
    for _ in range(step_count):
        densities, sizes = np.zeros(len(counts)), np.empty(len(proportions))
        for component, proportion in enumerate(proportions):
            for index in range(len(counts)):
                densities[index] += proportion * likelihoods[component, index]
        weights = counts / densities
        for component, proportion in enumerate(proportions):
            sizes[component] = pseudo_count + proportion * sum_products(likelihoods[component], weights)
        proportions = sizes / sizes.sum()
    return proportions


@compile_inline
def _hash_to_uniform(counter: int) -> float:
    """Return a variate in (0, 1) by SplitMix64's mixing function (Steele, Lea and Flood 2014).

    A numpy generator's call through a function pointer would cost as much as the rest of a draw.
    """
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (np.int64(bits >> np.uint64(33)) + 0.5) * 2.0**-31


@compile_inline
def _draw_effect(
    z: float, group: int, table: Floats, histogram: Integers, counter: int
) -> tuple[float, float]:
    """Return a draw from the posterior of an effect measured as `z` with unit noise, and its mean.

    The random numbers are functions of `counter` and `counter + 1`.
    """
    scaled = np.float32(BIN_SCALE) * np.sqrt(np.float32(abs(z)))
    bin_index, row = np.uint64(np.int64(scaled) if scaled < BIN_COUNT else BIN_COUNT - 1), np.uint64(group)
    histogram[row, bin_index] += 1
    uniform, mean = _hash_to_uniform(counter), table[row, bin_index, 2 * COMPONENT_COUNT] * z
    if uniform <= table[row, bin_index, 0]:
        return 0.0, mean
    component = 1
    for index in range(1, COMPONENT_COUNT - 1):
        component += uniform > table[row, bin_index, index]
    shrinkage = table[row, bin_index, COMPONENT_COUNT + component]
    normal = NORMAL_QUANTILES[np.uint64(_hash_to_uniform(counter + 1) * len(NORMAL_QUANTILES))]
    return shrinkage * z + np.sqrt(shrinkage) * normal, mean


@compile_reduction
def run_band_sweeps(
    band_values: Integers,
    row_offsets: Integers,
    first_columns: Integers,
    ld_scale: float,
    marginal: Floats,
    precision: Floats,
    groups: Integers,
    table: Floats,
    effects: Floats,
    neighbor_effects: Floats,
    mean_sums: Floats,
    histogram: Integers,
    sweep_count: int,
    counter: int,
) -> None:
    """Redraw each effect given summary statistics, maintaining neighbor_effects = ld_scale * band @ effects.

    `precision` is 1 / the standard error of `marginal`, and 0 for a variant without a statistic.
    """
    for _ in range(sweep_count):
        for variant in range(len(first_columns)):
            if precision[variant] == 0:
                continue
            z = (marginal[variant] - neighbor_effects[variant]) * precision[variant]
            counter += 2
            effect, mean = _draw_effect(z, groups[variant], table, histogram, counter)
            standard_error = 1 / precision[variant]
            mean_sums[variant] += mean * standard_error
            effect *= standard_error
            if effect != effects[variant]:
                change = np.float32((effect - effects[variant]) * ld_scale / CORRELATION_SCALE)
                effects[variant] = effect
                # Unsigned indices avoid the check for negative ones, which would prevent vectorisation.
                offset, column = np.uint64(row_offsets[variant]), np.uint64(first_columns[variant])
                for index in range(np.uint64(row_offsets[variant + 1]) - offset):
                    neighbor_effects[column + index] += change * np.float32(band_values[offset + index])


@compile_reduction
def run_genotype_sweeps(
    genotypes: Integers,
    scale: Floats,
    precision: float,
    groups: Integers,
    table: Floats,
    effects: Floats,
    residual: Floats,
    mean_sums: Floats,
    histogram: Integers,
    sweep_count: int,
    counter: int,
) -> None:
    """Redraw each effect given individual-level data. A row of `genotypes` times its `scale` has SD 1."""
    sample_count = len(residual)
    for _ in range(sweep_count):
        for variant in range(len(genotypes)):
            product = np.float32(0)
            for sample in range(sample_count):
                product += np.float32(genotypes[variant, sample]) * residual[sample]
            z = (product * scale[variant] / sample_count + effects[variant]) * precision
            counter += 2
            effect, mean = _draw_effect(z, groups[variant], table, histogram, counter)
            mean_sums[variant] += mean / precision
            effect /= precision
            if effect != effects[variant]:
                change = np.float32((effect - effects[variant]) * scale[variant])
                effects[variant] = effect
                for sample in range(sample_count):
                    residual[sample] -= change * np.float32(genotypes[variant, sample])

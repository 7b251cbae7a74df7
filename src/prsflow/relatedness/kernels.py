"""Popcount loops over sample pairs. A sample's planes are bit masks of one, two and zero allele copies."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel
from prsflow.domain.genotypes.intrinsics import count_set_bits

STAGE_WORDS = 16  # A compile-time constant, so that the loop over a stage is unrolled and vectorized.
_TILE_SAMPLES = 64  # 24 kB of the first stage, which fits in the L1 cache.


@compile_kernel
def _compute_squared_distance(planes: Integers, stage: int, first: int, second: int) -> int:
    """Sum the squared genotype differences over the variants at which both samples are called."""
    total = 0
    for word in range(STAGE_WORDS):
        two_a, zero_a = planes[stage, first, 1, word], planes[stage, first, 2, word]
        two_b, zero_b = planes[stage, second, 1, word], planes[stage, second, 2, word]
        one_a, one_b = planes[stage, first, 0, word], planes[stage, second, 0, word]
        total += 4 * count_set_bits(two_a & zero_b | zero_a & two_b)
        total += count_set_bits(one_a & (two_b | zero_b) | one_b & (two_a | zero_a))
    return total


@compile_kernel
def screen_pairs(planes: Integers, max_distances: Floats, start: int, stop: int, pairs: Integers) -> int:
    """Count the pairs i < j, with j in [start, stop), that pass every stage, and write them to `pairs`.

    A pair is rejected once its cumulative distance reaches `max_distances[stage]` of either sample. Pairs
    beyond `len(pairs)` are counted but not written.
    """
    pair_count = 0
    for tile_start in range(0, stop, _TILE_SAMPLES):
        for second_index in range(max(start, tile_start + 1), stop):
            for first_index in range(tile_start, min(tile_start + _TILE_SAMPLES, second_index)):
                first, second = np.uint64(first_index), np.uint64(second_index)
                distance = 0
                for stage in range(len(planes)):
                    distance += _compute_squared_distance(planes, stage, first, second)
                    if distance >= min(max_distances[stage, first], max_distances[stage, second]):
                        break
                else:
                    if pair_count < len(pairs):
                        pairs[pair_count, 0], pairs[pair_count, 1] = first_index, second_index
                    pair_count += 1
    return pair_count


@compile_kernel
def add_pair_counts(planes: Integers, pairs: Integers, counts: Integers) -> None:
    """Add to counts[pair] the squared distance, each sample's heterozygotes, and the opposite homozygotes.

    All are over the variants at which both samples are called.
    """
    for pair in range(len(pairs)):
        first, second = planes[pairs[pair, 0]], planes[pairs[pair, 1]]
        opposite = both = only_first = only_second = 0
        for word in range(planes.shape[2]):
            opposite += count_set_bits(first[1, word] & second[2, word] | first[2, word] & second[1, word])
            both += count_set_bits(first[0, word] & second[0, word])
            only_first += count_set_bits(first[0, word] & (second[1, word] | second[2, word]))
            only_second += count_set_bits(second[0, word] & (first[1, word] | first[2, word]))
        counts[pair, 0] += 4 * opposite + only_first + only_second
        counts[pair, 1] += both + only_first
        counts[pair, 2] += both + only_second
        counts[pair, 3] += opposite

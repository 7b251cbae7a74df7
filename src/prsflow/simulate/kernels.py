"""Simulate 64 haplotypes per word. Bits 2i and 2i + 1 of a row are the two haplotypes of sample i.

Labels are bit-sliced, one row per binary digit, so that comparing and redrawing them are word operations.
"""

import numpy as np

from prsflow.core.arrays import Integers
from prsflow.core.jit import compile_kernel
from prsflow.domain.genotypes.intrinsics import LOW_BITS

LABEL_BITS = 12
LABEL_COUNT = 2**LABEL_BITS
_ZERO, _ONE = np.uint64(0), np.uint64(1)


@compile_kernel
def _generate_word(key: np.uint64, counter: int) -> np.uint64:
    """SplitMix64 (Steele, Lea and Flood 2014). It is counter-based, so loops vectorize."""
    word = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return word ^ word >> np.uint64(31)


@compile_kernel
def _draw_mask(mask: Integers, bit_count: int, key: np.uint64) -> None:
    """Clear `mask`, and set `bit_count` bits that are drawn with replacement."""
    for word in range(len(mask)):
        mask[word] = 0
    for counter in range(bit_count):
        random_word = _generate_word(key, ~counter)
        word = (random_word >> np.uint64(32)) * np.uint64(len(mask)) >> np.uint64(32)
        mask[word] |= _ONE << (random_word & np.uint64(63))


@compile_kernel
def _resample_labels(labels: Integers, mask: Integers, key: np.uint64) -> None:
    for bit in range(LABEL_BITS):
        digits = labels[bit]
        for word in range(len(mask)):
            digits[word] ^= mask[word] & _generate_word(key, bit * len(mask) + word)


@compile_kernel
def _mark_arc(labels: Integers, start: int, length: int, mask: Integers, alleles: Integers) -> None:
    """Within `mask`, set the allele where the label is on the arc: below exactly one end, unless it wraps."""
    stop = start + length
    wraps = _ZERO - np.uint64(stop >= LABEL_COUNT)
    for word in range(len(alleles)):
        below_start = below_stop = _ZERO
        for bit in range(LABEL_BITS):
            clear = ~labels[bit, word]
            below_start = clear & below_start | (clear | below_start) & _ZERO - np.uint64(start >> bit & 1)
            below_stop = clear & below_stop | (clear | below_stop) & _ZERO - np.uint64(stop >> bit & 1)
        alleles[word] ^= (alleles[word] ^ below_start ^ below_stop ^ wraps) & mask[word]


@compile_kernel
def draw_calls(
    labels: Integers,
    population_masks: Integers,
    copies: Integers,
    arcs: Integers,
    event_counts: Integers,
    keys: Integers,
    calls: Integers,
) -> None:
    """Fill `calls` with PLINK 1 codes, and update `labels` in place.

    `population_masks` has a bit mask of haplotypes per population. `copies` has (destination, source)
    haplotypes. `event_counts` and `keys` are [variants, (recombinations, missing calls)] counts and seeds.
    """
    mask = np.empty(calls.shape[1], np.uint64)
    for variant in range(len(calls)):
        row = calls[variant]
        _draw_mask(mask, event_counts[variant, 0], keys[variant, 0])
        _resample_labels(labels, mask, keys[variant, 0])
        for population in range(len(population_masks)):
            start, length = arcs[variant, population, 0], arcs[variant, population, 1]
            _mark_arc(labels, start, length, population_masks[population], row)
        for index in range(len(copies)):
            destination, source = copies[index, 0], copies[index, 1]
            shift = np.uint64(destination & 63)
            difference = row[source >> 6] >> np.uint64(source & 63) ^ row[destination >> 6] >> shift
            row[destination >> 6] ^= (difference & _ONE) << shift
        _draw_mask(mask, event_counts[variant, 1], keys[variant, 1])
        for word in range(len(row)):
            first, second, missing = row[word], row[word] >> _ONE, mask[word]
            low, high = ~(first | second) | missing, ~(first & second | missing)
            row[word] = low & LOW_BITS | (high & LOW_BITS) << _ONE

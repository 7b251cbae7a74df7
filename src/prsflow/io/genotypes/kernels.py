"""Kernels that convert PGEN, BGEN and VCF records to calls and dosages."""

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.jit import compile_kernel, compile_reduction
from prsflow.domain.genotypes.kernels import MISSING, UNIT, pack_codes

BGEN_MISSING = 0x80


@compile_kernel
def quantize_dosage(dosage: np.float32) -> int | np.int32:
    """Return `dosage` in 1/UNIT, or MISSING if it is negative or NaN."""
    return np.int32(dosage * np.float32(UNIT) + np.float32(0.5)) if dosage >= 0 else MISSING


@compile_kernel
def quantize_dosages(dosages: Floats, values: Integers) -> None:
    """Fill `values` with [variants, samples] float32 dosages, negative if missing, in 1/UNIT."""
    for variant in range(len(dosages)):
        source, target = dosages[variant], values[variant]
        for sample in range(len(source)):
            target[sample] = quantize_dosage(source[sample])


@compile_kernel
def pack_counts(counts: Integers, packed: Integers) -> None:
    """Pack [variants, samples] int8 counts, negative if missing, as PLINK 1 codes. Padding is undefined."""
    sample_count = counts.shape[1]
    codes = np.zeros(4 * packed.shape[1], np.uint8)
    for variant in range(len(counts)):
        source = counts[variant]
        for sample in range(sample_count):
            count = source[sample]
            codes[sample] = 1 if count < 0 else 3 if count == 0 else 2 if count == 1 else 0
        pack_codes(codes, packed[variant])


@compile_kernel
def pack_integer_dosages(values: Integers, packed: Integers) -> tuple[Mask, Integers]:
    """Fill the rows of `packed` whose [variants, samples] dosages are all integers or missing.

    Return the mask of those rows, and each variant's number of dosages that are neither 0 nor 2.
    """
    is_packed, non_homozygous_counts = np.empty(len(values), np.bool_), np.empty(len(values), np.int64)
    counts = np.empty((1, values.shape[1]), np.int8)
    for variant in range(len(values)):
        source, target = values[variant], counts[0]
        # 32-bit accumulators double the width of the vectorised loop.
        fractional_count = non_homozygous_count = np.int32(0)
        for sample in range(len(source)):
            value = source[sample]
            fractional_count = np.int32(fractional_count + ((value & (UNIT - 1) != 0) & (value != MISSING)))
            non_homozygous_count = np.int32(non_homozygous_count + (value & (2 * UNIT - 1) != 0))
            target[sample] = -1 if value == MISSING else value // UNIT
        is_packed[variant], non_homozygous_counts[variant] = not fractional_count, non_homozygous_count
        if not fractional_count:
            pack_counts(counts, packed[variant : variant + 1])
    return is_packed, non_homozygous_counts


@compile_reduction
def decode_diploid_dosages(
    stored: Integers, scale: float, is_phased: bool, ploidies: Integers, values: Integers
) -> tuple[float, float, float]:
    """Fill `values` from a biallelic BGEN variant with two probabilities per sample, each `stored * scale`.

    They are those of 0 and 1 copies of the second allele or, if `is_phased`, of the first allele on each
    haplotype. Return the number of called alleles, and the sums of the allele count's mean and variance.
    """
    called_count = mean_sum = variance_sum = 0.0
    # Unsigned indices, and products instead of branches, let the loop be vectorised.
    for sample in range(np.uint64(len(values))):
        first, second = stored[sample + sample] * scale, stored[sample + sample + np.uint64(1)] * scale
        if is_phased:
            mean = 2.0 - first - second
            variance = first * (1.0 - first) + second * (1.0 - second)
        else:
            mean = 2.0 - 2.0 * first - second
            mean *= mean > 0
            variance = 2.0 * mean - second - mean * mean
        is_called = ploidies[sample] < BGEN_MISSING
        values[sample] = np.int32(mean * UNIT + 0.5) | MISSING * (not is_called)
        called_count += 2.0 * is_called
        mean_sum += mean * is_called
        variance_sum += variance * is_called
    return called_count, mean_sum, variance_sum

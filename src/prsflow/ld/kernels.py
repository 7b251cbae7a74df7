"""Popcount correlations between variants, and products with the stored band matrix."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_reduction
from prsflow.domain.genotypes.intrinsics import count_set_bits

# A correlation is stored as an int8. Its rounding error, 0.002, is a fifth of the sampling error.
CORRELATION_SCALE = 127


@compile_reduction
def correlate_tile(
    planes: Integers,
    scale: Floats,
    loadings: Floats,
    noise: float,
    row_start: int,
    column_start: int,
    tile: Integers,
) -> float:
    """Fill `tile` with CORRELATION_SCALE * r from `row_start` and `column_start`, and return the mean r2.

    With genotypes coded -1, 0, 1, `planes[i]` holds the homozygote mask and the sign, so that the dot product
    takes two popcounts. r = dot * scale[i] * scale[j] - loadings[i] . loadings[j]. The stored value is shrunk
    by r2 / (r2 + noise), because sampling noise would give the band large negative eigenvalues.
    """
    height, width = min(len(tile), len(scale) - row_start), min(len(tile), len(scale) - column_start)
    r2_sum = 0.0
    for row in range(height):
        first, first_loadings = planes[row_start + row], loadings[row_start + row]
        for column in range(width):
            second, second_loadings = planes[column_start + column], loadings[column_start + column]
            homozygous_count = opposite_count = np.int64(0)
            for word in range(planes.shape[2]):
                homozygous = first[0, word] & second[0, word]
                homozygous_count += np.int64(count_set_bits(homozygous))
                opposite_count += np.int64(count_set_bits(homozygous & (first[1, word] ^ second[1, word])))
            r = (
                (homozygous_count - 2 * opposite_count)
                * scale[row_start + row]
                * scale[column_start + column]
            )
            for axis in range(loadings.shape[1]):
                r -= first_loadings[axis] * second_loadings[axis]
            r2_sum += r * r
            r *= r * r / (r * r + noise)
            tile[row, column] = np.int8(np.rint(CORRELATION_SCALE * min(max(r, -1.0), 1.0)))
    return r2_sum / (height * width)


@compile_reduction
def multiply_band(
    values: Integers, offsets: Integers, first_columns: Integers, vector: Floats, product: Floats
) -> None:
    """Set product[i] to the sum of r[i, j] * vector[j] over the variants j != i in the band."""
    for variant in range(len(first_columns)):
        row = values[offsets[variant] : offsets[variant + 1]]
        window = vector[first_columns[variant] :]
        total = np.float32(0)
        for index in range(len(row)):
            total += np.float32(row[index]) * window[index]
        product[variant] = total / CORRELATION_SCALE


@compile_reduction
def sum_squares(values: Integers, offsets: Integers, sums: Floats) -> None:
    """Set sums[i] to the sum of r2 over row i of the band."""
    for variant in range(len(sums)):
        total = np.float32(0)
        for value in values[offsets[variant] : offsets[variant + 1]]:
            total += np.float32(value) * np.float32(value)
        sums[variant] = total / CORRELATION_SCALE**2

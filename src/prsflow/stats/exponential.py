"""exp and log in arithmetic that the compiler vectorises, and the logistic model's kernels that use them.

Without AVX-512, numpy calls the C library once per double, which takes several times as long. Both functions
are accurate to a few units in the last place.
"""

import math

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.core.jit import compile_inline, compile_polynomial, compile_reduction

MAX_EXPONENT = 700.0
_ROUNDING_OFFSET = 1.5 * 2.0**52  # A sum with it has the nearest integer in its low bits.
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_COEFFICIENTS = tuple(2 / power for power in range(19, 0, -2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@compile_inline
def compute_exp(x: float) -> float:
    """Return 2^k exp(r), for x = k log(2) + r clipped to +-MAX_EXPONENT. NaN is preserved."""
    x = -MAX_EXPONENT if x < -MAX_EXPONENT else x
    x = MAX_EXPONENT if x > MAX_EXPONENT else x
    shifted = np.float64(x * (1 / math.log(2)) + _ROUNDING_OFFSET)
    k = shifted - _ROUNDING_OFFSET
    r, series = x - k * _LOG2_HIGH - k * _LOG2_LOW, 0.0
    for coefficient in _EXP_COEFFICIENTS:
        series = series * r + coefficient
    return series * np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)


@compile_inline
def compute_log(x: float) -> float:
    """Return k log(2) + 2 atanh((m - 1) / (m + 1)), for a normal positive x = 2^k m. NaN is preserved."""
    bits = np.float64(x).view(np.int64)
    biased_k = np.int64(np.uint64(bits - _SQRT_HALF_BITS + (1023 << 52)) >> np.uint64(52))
    mantissa = np.int64(bits - ((biased_k - 1023) << 52)).view(np.float64)
    k = np.int64(biased_k | (1075 << 52)).view(np.float64) - (2.0**52 + 1023)
    ratio, series = (mantissa - 1) / (mantissa + 1), 0.0
    for coefficient in _ATANH_COEFFICIENTS:
        series = series * (ratio * ratio) + coefficient
    return k * math.log(2) + series * ratio + (x - x)


@compile_polynomial
def fill_exponentials(values: Floats, result: Floats) -> None:
    for index in range(len(values)):
        result[index] = compute_exp(values[index])


def exponentiate(values: Floats) -> Floats:
    result = np.empty(values.shape)
    fill_exponentials(np.ascontiguousarray(values, np.float64).ravel(), result.ravel())
    return result


@compile_polynomial
def convert_to_residuals(predictor: Floats, outcome: Floats, weights: Floats, start: int) -> None:
    """Replace the log odds of the samples from `start` by weight * (outcome - probability)."""
    for replicate in range(len(predictor)):
        row, weight, value = predictor[replicate], weights[replicate, start:], outcome[start:]
        for sample in range(len(row)):
            row[sample] = weight[sample] * (value[sample] - 1 / (1 + compute_exp(-row[sample])))


@compile_reduction
def sum_products(first: Floats, second: Floats) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_polynomial
def sum_logistic_losses(predictor: Floats, outcome: Floats, weights: Floats) -> Floats:
    """Return [2, replicates]: the log likelihood and the sum of squared errors. One row is broadcast."""
    sums, losses = np.empty((2, len(weights))), np.empty((2, len(outcome)))
    log_losses, squared_errors = losses[0], losses[1]
    for replicate in range(len(weights)):
        if replicate < len(predictor):
            row = predictor[replicate]
            for sample in range(len(outcome)):
                odds = compute_exp(row[sample] * (1 - 2 * outcome[sample]))  # Against the observed outcome.
                log_losses[sample] = -compute_log(1 + odds)
                squared_errors[sample] = (odds / (1 + odds)) ** 2
        for index in range(2):
            sums[index, replicate] = sum_products(weights[replicate], losses[index])
    return sums

"""The likelihood of a logistic or Cox model whose linear predictor is shifted from the null model's.

Each `compute_*_terms` kernel returns K(shift): the change in the log denominators of the likelihood, less its
linear part, up to a constant. It fills `change` with the gradient of K, which is the change in each sample's
expected count, and `curvature` with the Hessian of K times `direction`.
"""

from typing import NamedTuple

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_reduction

_TILE_SIZE = 2048  # Samples whose values stay in the L1 cache while every covariate is processed.
_FACTORS_PER_LOG = 256  # An overflow of their product is handled as a fit that did not converge.
_MAX_SHIFT = 12  # Beyond it, a shrinking risk underflows in float32, and the result is NaN.
_TAYLOR_COEFFICIENTS = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1))


class CoxData(NamedTuple):
    """Relative risks, the event times (`entry`, `exit`] at which each sample is at risk, and the events."""

    risks: Floats
    entry: Integers
    exit: Integers
    event_indices: Integers
    tie_counts: Integers


@compile_reduction
def _compute_expm1(value: np.float32) -> np.float32:
    """exp(x) - 1 up to _MAX_SHIFT: a series at x / 32, then five doublings. Unlike libm's, it vectorises."""
    reduced = value * np.float32(1 / 32)
    result = np.float32(0)
    for coefficient in _TAYLOR_COEFFICIENTS:
        result = (result + coefficient) * reduced
    for _ in range(5):
        result *= result + np.float32(2)
    return result


@compile_reduction
def _is_out_of_range(shift: Floats) -> bool:
    count = 0
    for sample in range(len(shift)):
        count += abs(shift[sample]) > _MAX_SHIFT
    return count > 0


@compile_reduction
def compute_logistic_terms(
    expected: Floats, shift: Floats, direction: Floats, change: Floats, curvature: Floats
) -> float:
    unity, total = np.float32(1), 0.0
    for start in range(0, len(shift), _FACTORS_PER_LOG):
        product, linear = 1.0, np.float32(0)
        for sample in range(np.uint64(start), np.uint64(min(start + _FACTORS_PER_LOG, len(shift)))):
            risk, growth = expected[sample], _compute_expm1(shift[sample])
            inverse = unity / (unity + risk * growth)
            variance = risk * (unity - risk) * inverse
            change[sample] = variance * growth
            curvature[sample] = variance * inverse * (unity + growth) * direction[sample]
            product *= 1.0 + np.float64(risk * growth)
            linear += risk * shift[sample]
        total += np.log(product) - linear
    return total


@compile_reduction
def _accumulate_efron_hazards(tie_counts: Integers, totals: Floats, tied: Floats) -> float:
    """Turn sums by time of (risk, risk * direction) into sums of (1, mean direction) / denominator, in place.

    `totals` becomes cumulative over time. `tied`, the sums over each time's events, becomes Efron's tie
    correction for those events. Returns the sum of the log denominators.
    """
    at_risk = moment = log_sum = 0.0
    product = 1.0
    for time in range(len(tie_counts) - 1, 0, -1):
        at_risk, moment = at_risk + totals[time, 0], moment + totals[time, 1]
        hazard = mean = hazard_correction = mean_correction = 0.0
        for tie in range(tie_counts[time]):
            fraction = tie / tie_counts[time]
            denominator = at_risk - fraction * tied[time, 0]
            inverse = 1 / denominator
            term = (moment - fraction * tied[time, 1]) * inverse * inverse
            hazard, hazard_correction = hazard + inverse, hazard_correction + fraction * inverse
            mean, mean_correction = mean + term, mean_correction + fraction * term
            product *= denominator
            if not 1e-150 < product < 1e150:
                log_sum, product = log_sum + np.log(product), 1.0
        totals[time, 0], totals[time, 1] = hazard, mean
        tied[time, 0], tied[time, 1] = hazard_correction, mean_correction
    totals[0, 0] = totals[0, 1] = 0.0
    for time in range(1, len(tie_counts)):
        totals[time, 0] += totals[time - 1, 0]
        totals[time, 1] += totals[time - 1, 1]
    return log_sum + np.log(product)


@compile_reduction
def compute_cox_terms(
    data: CoxData, expected: Floats, shift: Floats, direction: Floats, change: Floats, curvature: Floats
) -> float:
    entry, exit = data.entry, data.exit
    risks, linear = np.empty(len(shift)), 0.0
    for sample in range(len(shift)):
        risks[sample] = data.risks[sample] * (1.0 + np.float64(_compute_expm1(shift[sample])))
        linear += np.float64(expected[sample] * shift[sample])
    totals, tied = np.zeros((len(data.tie_counts), 2)), np.zeros((len(data.tie_counts), 2))
    for sample in range(len(shift)):
        risk, moment = risks[sample], risks[sample] * direction[sample]
        last, first = exit[sample], entry[sample]
        totals[last, 0] += risk
        totals[last, 1] += moment
        if first:
            totals[first, 0] -= risk
            totals[first, 1] -= moment
    for sample in data.event_indices:
        tied[exit[sample], 0] += risks[sample]
        tied[exit[sample], 1] += risks[sample] * direction[sample]
    log_sum = _accumulate_efron_hazards(data.tie_counts, totals, tied)
    for sample in range(len(shift)):
        risk, last, first = risks[sample], exit[sample], entry[sample]
        count = risk * (totals[last, 0] - totals[first, 0])
        change[sample] = count - expected[sample]
        curvature[sample] = count * direction[sample] - risk * (totals[last, 1] - totals[first, 1])
    for sample in data.event_indices:
        correction = risks[sample] * tied[exit[sample], 0]
        change[sample] -= correction
        curvature[sample] -= correction * direction[sample] - risks[sample] * tied[exit[sample], 1]
    return log_sum - linear


@compile_reduction
def _add_rows(basis: Floats, coefficients: Floats, values: Floats) -> None:
    """values += coefficients @ basis."""
    for start in range(0, len(values), _TILE_SIZE):
        tile = values[start : start + _TILE_SIZE]
        for row in range(len(basis)):
            source, coefficient = basis[row, start:], np.float32(coefficients[row])
            if coefficient != 0:
                for sample in range(len(tile)):
                    tile[sample] += coefficient * source[sample]


@compile_reduction
def _add_products(
    basis: Floats, direction: Floats, change: Floats, curvature: Floats, gradient: Floats, hessian: Floats
) -> None:
    """Add the products of `change` and `curvature` with `direction`, then with each row of `basis`."""
    for start in range(0, len(direction), _TILE_SIZE):
        changes, curvatures = change[start : start + _TILE_SIZE], curvature[start:]
        for row in range(len(gradient)):
            source = basis[row - 1, start:] if row else direction[start:]
            gradient_sum = hessian_sum = np.float32(0)
            for sample in range(len(changes)):
                gradient_sum += source[sample] * changes[sample]
                hessian_sum += source[sample] * curvatures[sample]
            gradient[row] += gradient_sum
            hessian[row] += hessian_sum


@compile_reduction
def evaluate_likelihood(
    counts: Floats,
    sample_indices: Integers,
    basis: Floats,
    expected: Floats,
    cox_data: CoxData | None,
    active_indices: Integers,
    adjustments: Floats,
    coefficients: Floats,
    values: Floats,
    gradients: Floats,
    hessians: Floats,
) -> None:
    """Compute K, its gradient and the first row of its Hessian for each variant in `active_indices`.

    A variant's direction is its allele counts plus `adjustments @ basis`. Its `coefficients` are that of the
    direction and then those of the basis. The three outputs have a row per active variant, and must be zero.
    """
    scratch = np.empty((4, len(sample_indices)), np.float32)
    direction, shift, change, curvature = scratch[0], scratch[1], scratch[2], scratch[3]
    for index in range(len(active_indices)):
        variant = active_indices[index]
        source, effect = counts[variant], np.float32(coefficients[variant, 0])
        for sample in range(len(sample_indices)):
            direction[sample] = source[sample_indices[sample]]
        _add_rows(basis, adjustments[variant], direction)
        for sample in range(len(sample_indices)):
            shift[sample] = effect * direction[sample]
        _add_rows(basis, coefficients[variant, 1:], shift)
        if _is_out_of_range(shift):
            values[index] = np.nan
        elif cox_data is None:
            values[index] = compute_logistic_terms(expected, shift, direction, change, curvature)
        else:
            values[index] = compute_cox_terms(cox_data, expected, shift, direction, change, curvature)
        _add_products(basis, direction, change, curvature, gradients[index], hessians[index])

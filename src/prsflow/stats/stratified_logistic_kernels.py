"""Kernels for the logistic likelihood with an intercept per stratum.

Let a stratum have d cases, and let S be a sum of independent Bernoulli variables with p = logistic(predictor
+ a). For any intercept a, the conditional likelihood is P(observed outcomes) / P(S = d). The denominator is
the inverse Fourier transform of S's characteristic function, the product of 1 - p + p exp(i theta).

A sum over M equally spaced angles gives P(S = d modulo M). With a chosen so that E(S) is close to d, the
aliased terms are below exp(-30) once M exceeds about 8 SD(S) (Bernstein's inequality), and so are the terms
of angles beyond about 8 / SD(S). At most 25 angles remain for any stratum, so the cost is linear in its size;
the usual recursion (Gail, Lubin and Rubinstein 1981) costs its size times d.
"""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel, compile_reduction

LOG_PRECISION = 30.0
MAX_NODES = 32


@compile_kernel
def _solve_intercept(
    predictor: Floats, counts: Floats, case_count: float, is_exact: bool, probabilities: Floats
) -> tuple[float, float, float]:
    """Solve E(S) = `case_count` by safeguarded Newton steps; return a, Var(S) and E(S) - `case_count`."""
    total, predictor_sum, minimum, maximum = 0.0, 0.0, np.inf, -np.inf
    for index in range(len(counts)):
        total += counts[index]
        predictor_sum += counts[index] * predictor[index]
        minimum, maximum = min(minimum, predictor[index]), max(maximum, predictor[index])
    log_odds = np.log(case_count / (total - case_count))
    low, high, intercept = log_odds - maximum, log_odds - minimum, log_odds - predictor_sum / total
    variance = error = 0.0
    for _ in range(200):
        variance, error = 0.0, -case_count
        for index in range(len(counts)):
            probability = probabilities[index] = 1 / (1 + np.exp(-predictor[index] - intercept))
            error += counts[index] * probability
            variance += counts[index] * probability * (1 - probability)
        if not abs(error) > (1e-13 * total if is_exact else 0.05 + 0.25 * np.sqrt(variance)):
            break
        low, high = (low, intercept) if error > 0 else (intercept, high)
        intercept -= error / variance
        if not low < intercept < high:
            intercept = (low + high) / 2
    return intercept, variance, error


@compile_reduction
def _condition_on_total(
    probabilities: Floats,
    counts: Floats,
    case_count: float,
    period: int,
    node_count: int,
    nodes: Floats,
    expected: Floats,
) -> float:
    """Return P(S = `case_count`), and write each sample's conditional probability to `expected`.

    The rows of `nodes` receive the cosine and sine of each angle, and the real and imaginary part of its
    normalised quadrature weight. Negative angles give complex conjugates, so positive angles count twice.
    """
    cosines, sines, real, imaginary = nodes[0], nodes[1], nodes[2], nodes[3]
    rotation = np.exp(2j * np.pi / period)
    phase_step = np.exp(-2j * np.pi * (case_count % period) / period)
    point, phase = 1 + 0j, 2 + 0j
    for node in range(node_count):
        cosines[node], sines[node], real[node], imaginary[node] = (
            point.real,
            point.imag,
            phase.real,
            phase.imag,
        )
        point, phase = point * rotation, phase * phase_step
    real[0] = 1.0
    for index in range(len(counts)):
        p = probabilities[index]
        for _ in range(int(counts[index])):
            for node in range(node_count):
                x, y = 1 - p + p * cosines[node], p * sines[node]
                real[node], imaginary[node] = (
                    real[node] * x - imaginary[node] * y,
                    real[node] * y + imaginary[node] * x,
                )
    total = real[:node_count].sum()
    for node in range(node_count):
        real[node] /= total
        imaginary[node] /= total
    for index in range(len(counts)):
        p, ratio = probabilities[index], 0.0
        for node in range(node_count):
            numerator = (1 - p) * (real[node] * cosines[node] - imaginary[node] * sines[node]) + p * real[
                node
            ]
            ratio += numerator / (1 - 2 * p * (1 - p) * (1 - cosines[node]))
        expected[index] = p * ratio
    return total / period


@compile_kernel
def _plan_quadrature(max_deviation: float, variance: float, error: float) -> tuple[int, int]:
    """Return M, and the count of non-negative angles. M is odd, so that no factor is zero at angle pi."""
    third = LOG_PRECISION / 3
    tail_start = third + np.sqrt(third**2 + 2 * LOG_PRECISION * variance) + abs(error)
    period = int(tail_start if tail_start < max_deviation else max_deviation) + 1 | 1
    node_count = period // 2 + 1
    if variance > LOG_PRECISION / 2:
        node_count = min(node_count, int(np.arccos(1 - LOG_PRECISION / variance) * period / (2 * np.pi)) + 1)
    return period, min(node_count, MAX_NODES)


@compile_kernel
def compute_stratum_likelihoods(
    predictors: Floats,
    counts: Floats,
    multipliers: Floats,
    is_case: Floats,
    order: Integers,
    offsets: Integers,
    is_conditional: bool,
    log_likelihoods: Floats,
    expected: Floats,
    independent_probabilities: Floats,
    angles: Floats,
    node_weights: np.ndarray,
) -> None:
    """Write each replicate's `expected` outcomes and, unless that array is empty, add its `log_likelihoods`.

    The intercepts are conditioned out if `is_conditional`, which needs integer `counts`, and are maximised
    otherwise. `multipliers` weight the strata. Unless they are empty, the last three arrays receive the
    quadrature of the last replicate: p per sample, and per stratum 2 pi / M and the complex weights.
    """
    # The predictor, count, p and expected outcome of the samples of a stratum that have a positive count.
    buffers, samples = np.empty((4, len(order))), np.empty(len(order), np.int64)
    nodes = np.empty((4, MAX_NODES))
    for replicate in range(len(counts)):
        for sample in range(len(is_case)):  # Array assignments are slow to compile.
            expected[replicate, sample] = is_case[sample]
        predictor_row = predictors[replicate % len(predictors)]
        for stratum in range(len(offsets) - 1):
            multiplier = multipliers[replicate, stratum]
            if multiplier == 0:
                continue
            size, case_count, control_count, case_predictor, maximum = 0, 0.0, 0.0, 0.0, -np.inf
            for rank in range(offsets[stratum], offsets[stratum + 1]):
                sample = order[rank]
                count = counts[replicate, sample]
                if count > 0:
                    samples[size], buffers[0, size], buffers[1, size] = sample, predictor_row[sample], count
                    case_count += count * is_case[sample]
                    control_count += count * (1 - is_case[sample])
                    case_predictor += count * is_case[sample] * predictor_row[sample]
                    maximum = max(maximum, predictor_row[sample])
                    size += 1
            if case_count == 0 or control_count == 0:
                continue

            if is_conditional and case_count == 1 and len(angles) == 0:  # A 1:m set is a softmax.
                total = 0.0
                for index in range(size):
                    buffers[2, index] = np.exp(buffers[0, index] - maximum)
                    total += buffers[1, index] * buffers[2, index]
                for index in range(size):
                    expected[replicate, samples[index]] = buffers[2, index] / total
                if len(log_likelihoods):
                    log_likelihoods[replicate] += multiplier * (case_predictor - maximum - np.log(total))
                continue

            predictor, frequencies, probabilities = buffers[0, :size], buffers[1, :size], buffers[2, :size]
            intercept, variance, error = _solve_intercept(
                predictor, frequencies, case_count, not is_conditional, probabilities
            )
            means, total_probability = probabilities, 1.0
            if is_conditional:
                period, node_count = _plan_quadrature(max(case_count, control_count), variance, error)
                means = buffers[3, :size]
                total_probability = _condition_on_total(
                    probabilities, frequencies, case_count, period, node_count, nodes, means
                )
                if len(angles):
                    for index in range(size):
                        independent_probabilities[samples[index]] = probabilities[index]
                    angles[stratum] = 2 * np.pi / period
                    for node in range(node_count):
                        node_weights[node, stratum] = complex(nodes[2, node], nodes[3, node])
            for index in range(size):
                expected[replicate, samples[index]] = means[index]
            if len(log_likelihoods):
                log_likelihood = -np.log(total_probability)
                for index in range(size):
                    log_odds = (predictor[index] + intercept) * (2 * is_case[samples[index]] - 1)
                    larger = max(probabilities[index], 1 - probabilities[index])
                    log_likelihood += frequencies[index] * (np.log(larger) + min(log_odds, 0.0))
                log_likelihoods[replicate] += multiplier * log_likelihood

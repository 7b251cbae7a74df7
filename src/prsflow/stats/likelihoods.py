"""The likelihood interface that the optimisers use, and its normal and binomial implementations.

A design is [coefficients, samples] here. Batched methods take a linear predictor and weights that are
[replicates, samples]; a predictor with one row is broadcast over the replicates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.stats.linalg import invert_information
from prsflow.stats.outcomes import Outcome
from prsflow.stats.strata import Strata

CHUNK_ELEMENTS = 2**15  # Small enough that temporary arrays stay in the CPU cache.


class Likelihood(ABC):
    has_intercept = True

    def __init__(self, outcome: Outcome) -> None:
        self.value = np.ascontiguousarray(outcome.value, dtype=np.float64)

    @abstractmethod
    def compute_log_likelihood(self, predictor: Floats, weights: Floats) -> Floats:
        """Return one value per replicate."""

    @abstractmethod
    def compute_residuals(self, predictor: Floats, weights: Floats) -> Floats:
        """Return weight * (observed - expected) per replicate. The gradient is `residuals @ design.T`."""

    @abstractmethod
    def compute_variances(self, predictor: Floats, weights: Floats) -> Floats:
        """Return weight * variance of each outcome, up to the dispersion, for a single fit."""

    def compute_gradient(self, coefficients: Floats, design: Floats, weights: Floats) -> Floats:
        """Return the gradient of the log likelihood: [replicates, coefficients]."""
        return self.compute_residuals(coefficients @ design, weights) @ design.T

    def compute_information(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the negative Hessian of the log likelihood, for a single fit."""
        return (design * self.compute_variances(predictor, weights)) @ design.T

    def compute_score_residuals(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return each sample's contribution to the gradient, for a single fit."""
        return design * self.compute_residuals(predictor[None], weights[None])

    def compute_leverage(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the diagonal of the weighted hat matrix, for a single fit."""
        variances = self.compute_variances(predictor, weights)
        inverse_gram = invert_information((design * variances) @ design.T)
        return variances * np.einsum("ij,ij->j", inverse_gram @ design, design)

    def compute_firth_adjustment(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the gradient of Firth's (1993) penalty. It is zero for a normal outcome."""
        return np.zeros(len(design))


class Linear(Likelihood):
    def compute_log_likelihood(self, predictor: Floats, weights: Floats) -> Floats:
        residual_squares = np.vecdot(weights, (self.value - predictor) ** 2)
        return compute_normal_log_likelihood(residual_squares, weights.sum(axis=1))

    def compute_residuals(self, predictor: Floats, weights: Floats) -> Floats:
        return weights * (self.value - predictor)

    def compute_variances(self, predictor: Floats, weights: Floats) -> Floats:
        return weights


class Logistic(Likelihood):
    def compute_log_likelihood(self, predictor: Floats, weights: Floats) -> Floats:
        return self.compute_losses(predictor, weights)[0]

    def compute_losses(self, predictor: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the log likelihood and the sum of squared errors, from one evaluation of exp."""
        from prsflow.stats.exponential import sum_logistic_losses  # Lazy, because it imports numba.

        sums = sum_logistic_losses(_to_contiguous(predictor), self.value, _to_contiguous(weights))
        return sums[0], sums[1]

    def compute_residuals(self, predictor: Floats, weights: Floats) -> Floats:
        return (self.value - to_probability(predictor)) * weights

    def compute_gradient(self, coefficients: Floats, design: Floats, weights: Floats) -> Floats:
        if len(coefficients) == 1:
            return weights @ (design * (self.value - to_probability(coefficients @ design))).T
        from prsflow.stats.exponential import convert_to_residuals

        gradient, weights = np.zeros(coefficients.shape), _to_contiguous(weights)
        for chunk in split_samples(weights):
            errors = coefficients @ design[:, chunk]
            convert_to_residuals(errors, self.value, weights, chunk.start)
            gradient += errors @ design[:, chunk].T
        return gradient

    def compute_variances(self, predictor: Floats, weights: Floats) -> Floats:
        minor_probability = to_probability(-np.abs(predictor))
        return weights * minor_probability * (1 - minor_probability)

    def compute_firth_adjustment(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        return design @ (
            self.compute_leverage(predictor, weights, design) * (0.5 - to_probability(predictor))
        )


def _to_contiguous(values: Floats) -> Floats:
    return np.ascontiguousarray(values, np.float64)


def create_likelihood(
    outcome: Outcome, *, frequency_weights: bool = True, strata: Strata | None = None
) -> Likelihood:
    """Return the likelihood of the outcome's family. Only Cox's depends on `frequency_weights`.

    A linear model ignores `strata`: the caller centres its variables within them. The imports are lazy,
    because those modules import numba.
    """

    def create_logistic(outcome: Outcome) -> Likelihood:
        if strata is None:
            return Logistic(outcome)
        from prsflow.stats.stratified_logistic import ConditionalLogistic, ProfileLogistic

        return (ConditionalLogistic if strata.has_constant_weights else ProfileLogistic)(outcome, strata)

    def create_cox(outcome: Outcome) -> Likelihood:
        from prsflow.stats.cox import Cox

        return Cox(outcome, frequency_weights, strata)

    constructor: Callable[[Outcome], Likelihood]
    constructor = outcome.family.select(quantitative=Linear, binary=create_logistic, survival=create_cox)
    return constructor(outcome)


def compute_normal_log_likelihood(residual_squares: Floats, sample_count: Floats) -> Floats:
    """Return a linear model's log likelihood at the maximum likelihood estimate of its residual variance."""
    return -sample_count / 2 * (np.log(2 * np.pi * residual_squares / sample_count) + 1)


def split_samples(weights: Floats) -> list[slice]:
    """Return slices of the sample axis that cover about `CHUNK_ELEMENTS` of `weights` each."""
    chunk_size = max(64, CHUNK_ELEMENTS // len(weights))
    return [slice(start, start + chunk_size) for start in range(0, weights.shape[1], chunk_size)]


def to_probability(log_odds: Floats) -> Floats:
    """Apply the logistic function. numpy's vectorised exp is several times faster than scipy's expit."""
    result = np.negative(log_odds)
    with np.errstate(over="ignore"):
        np.exp(result, out=result)
    result += 1
    return np.divide(1, result, out=result)

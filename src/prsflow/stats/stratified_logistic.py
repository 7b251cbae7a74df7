"""Logistic likelihoods from which an intercept per stratum is eliminated."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.stats.likelihoods import Likelihood
from prsflow.stats.linalg import compute_whitening_matrix, regularize_information
from prsflow.stats.outcomes import Outcome
from prsflow.stats.strata import Strata
from prsflow.stats.stratified_logistic_kernels import MAX_NODES, compute_stratum_likelihoods


class _KernelOutput(NamedTuple):
    log_likelihoods: Floats
    expected: Floats
    independent_probabilities: Floats
    angles: Floats
    node_weights: np.ndarray


class ProfileLogistic(Likelihood):
    """The intercepts are maximised out, which equals a fit with dummies and accepts any weights.

    Coefficients are biased away from zero by about 1 / (mean stratum size).
    """

    has_intercept = False
    is_conditional = False

    def __init__(self, outcome: Outcome, strata: Strata) -> None:
        super().__init__(outcome)
        self.strata = strata

    def compute_log_likelihood(self, predictor: Floats, weights: Floats) -> Floats:
        return self._run_kernel(predictor, weights, with_likelihood=True).log_likelihoods

    def compute_residuals(self, predictor: Floats, weights: Floats) -> Floats:
        return weights * (self.value - self._run_kernel(predictor, weights).expected)

    def compute_variances(self, predictor: Floats, weights: Floats) -> Floats:
        expected = self._run_kernel(predictor[None], weights[None]).expected[0]
        return weights * np.maximum(expected * (1 - expected), 0)

    def compute_information(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        return super().compute_information(
            predictor, weights, self._center_design(predictor, weights, design)
        )

    def compute_score_residuals(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        centered = self._center_design(predictor, weights, design)
        return super().compute_score_residuals(predictor, weights, centered)

    def compute_firth_adjustment(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        centered = self._center_design(predictor, weights, design)
        expected = self._run_kernel(predictor[None], weights[None]).expected[0]
        return centered @ (self.compute_leverage(predictor, weights, centered) * (0.5 - expected))

    def _center_design(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        return self.strata.center_values(design, self.compute_variances(predictor, weights))

    def _factor_weights(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return a count per sample and a multiplier per stratum, whose product is `weights`."""
        return weights, np.ones((len(weights), len(self.strata)))

    def _run_kernel(
        self, predictor: Floats, weights: Floats, *, with_likelihood: bool = False, with_nodes: bool = False
    ) -> _KernelOutput:
        stratum_count = len(self.strata) if with_nodes else 0
        output = _KernelOutput(
            log_likelihoods=np.zeros(len(weights) if with_likelihood else 0),
            expected=np.empty(weights.shape),
            independent_probabilities=np.zeros(len(self.value) if with_nodes else 0),
            angles=np.zeros(stratum_count),
            node_weights=np.zeros((MAX_NODES, stratum_count), complex),
        )
        inputs = map(np.ascontiguousarray, (predictor, *self._factor_weights(weights)))
        compute_stratum_likelihoods(
            *inputs, self.value, self.strata.order, self.strata.offsets, self.is_conditional, *output
        )
        return output


class ConditionalLogistic(ProfileLogistic):
    """The exact likelihood given each stratum's case count, as R's `clogit(method = "exact")`.

    Sampling weights must be constant within a stratum, and multiply its log likelihood. A bootstrap count
    repeats a small stratum, and repeats a sample within any other stratum.

    The conditional distribution is a mixture, with complex weights, of independent Bernoulli variables with
    complex probabilities q (see the kernels). Its moments are the mixture of their moments.
    """

    is_conditional = True

    def compute_information(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return the conditional covariance of the sufficient statistic, `design @ outcomes`."""
        design = self.strata.center_values(design)
        information, variances = np.zeros((len(design), len(design))), np.zeros(len(weights))
        for node_weights, counts, q, deviations in self._iter_nodes(predictor, weights, design):
            variances += (node_weights[self.strata.indices] * counts * q * (1 - q)).real
            information += ((deviations * node_weights) @ deviations.T).real
        return information + (design * variances) @ design.T

    def compute_firth_adjustment(self, predictor: Floats, weights: Floats, design: Floats) -> Floats:
        """Return E(u u' I⁻¹ u) / 2, for the centred sufficient statistic u and the information I."""
        design, indices = self.strata.center_values(design), self.strata.indices
        information = regularize_information(self.compute_information(predictor, weights, design))
        whitening = compute_whitening_matrix(information)
        whitened = whitening @ design
        squared_norms, third_moment = (whitened**2).sum(axis=0), np.zeros(len(design))
        for node_weights, counts, q, deviations in self._iter_nodes(predictor, weights, design):
            variances, shifts = counts * q * (1 - q), whitening @ deviations
            projections = (whitened * shifts[:, indices]).sum(axis=0)
            by_sample = variances * ((1 - 2 * q) * squared_norms + 2 * projections)
            by_stratum = self.strata.sum_values(variances * squared_norms) + (shifts**2).sum(axis=0)
            third_moment += design @ (node_weights[indices] * by_sample).real
            third_moment += (deviations @ (node_weights * by_stratum)).real
        return third_moment / 2

    def _factor_weights(self, weights: Floats) -> tuple[Floats, Floats]:
        strata = self.strata
        counts = np.where(strata.small_mask, 1.0, np.rint(weights / strata.weights))
        first = strata.first_indices
        return counts, np.where(strata.is_small, weights[:, first], strata.weights[first])

    def _iter_nodes(
        self, predictor: Floats, weights: Floats, design: Floats
    ) -> Iterator[tuple[np.ndarray, Floats, np.ndarray, np.ndarray]]:
        """Yield each mixture component's weights, the counts, q, and its mean minus the mixture's mean."""
        (counts,), (multipliers,) = self._factor_weights(weights[None])
        output = self._run_kernel(predictor[None], weights[None], with_nodes=True)
        p = output.independent_probabilities
        for node in np.flatnonzero(output.node_weights.any(axis=1)):
            rotated = p * np.exp(1j * node * output.angles)[self.strata.indices]
            q = rotated / (1 - p + rotated)
            deviations = self.strata.sum_values(design * (counts * (q - output.expected[0])))
            yield multipliers * output.node_weights[node], counts, q, deviations

"""The covariates-only logistic or Cox model, from which every variant's fit starts."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError
from prsflow.core.random import create_random_stream
from prsflow.domain.traits import TraitData
from prsflow.gwas.kernels import CoxData, compute_cox_terms
from prsflow.stats.likelihoods import create_likelihood, to_probability
from prsflow.stats.linalg import orthonormalize_covariates
from prsflow.stats.outcomes import build_risk_sets
from prsflow.stats.regression import fit_model

DRIFT_PROBE_COUNT = 4
MAX_SCORE_STATISTIC = 0.01  # Of the covariates: it is zero at convergence.


def round_to_grid(values: Floats) -> Floats:
    """Round each column so that a `QuantizedMatrix` represents it exactly.

    Otherwise rounding errors would not cancel when a nearly fixed variant is centred.
    """
    units = np.ldexp(1.0, np.frexp(np.abs(values).max(axis=0))[1] - 22)
    return np.rint(values / units) * units


class NullModel(ABC):
    """A fitted null model, in the form that the scan and the kernels use.

    `weights` are the outcomes' variances. `basis` is float32 [covariates + 1, samples], orthonormal under
    those weights, with the intercept first.
    """

    expected: Floats
    """Each sample's expected count of events, in float32."""
    inverse_information: Floats
    """Of the coefficients of `basis`."""
    asymmetry: float
    """The mean over samples of the log likelihood's third derivative over its second."""
    asymmetry_sd: float
    skew_ratio = 1.0
    """The score's skewness over that which the likelihood implies: 1 in an exponential family."""
    kernel_offset = 0.0
    """The kernels' value at a shift of zero."""
    cox_data: CoxData | None = None

    def __init__(self, trait: TraitData) -> None:
        self.trait = trait
        # Unsigned indices avoid the kernels' check for negative ones.
        self.sample_indices = trait.sample_indices.astype(np.uint32)
        self.fit = fit_model(trait.outcome, trait.covariates, reported=slice(0))
        self.likelihood, ones = create_likelihood(trait.outcome), np.ones(len(trait))
        predictor = self.fit.linear_predictor
        self.residuals = self.likelihood.compute_residuals(predictor[None], ones[None])[0]
        self.weights = round_to_grid(self.likelihood.compute_variances(predictor, ones) + 1e-300)
        intercept = ones / np.sqrt(self.weights.sum())
        basis = np.vstack([intercept, orthonormalize_covariates(trait.covariates, self.weights).T])
        self.basis = np.ascontiguousarray(basis, np.float32)
        # Without convergence, the covariates' effects would be attributed to variants.
        if ((basis @ self.residuals) ** 2).sum() > MAX_SCORE_STATISTIC:
            raise InputError(_format_convergence_error(trait))
        self._initialize_family_terms(predictor)

    @abstractmethod
    def _initialize_family_terms(self, predictor: Floats) -> None: ...

    def estimate_drift(self) -> tuple[Floats, float]:
        """Return rows d and a fraction c: g'Wg overestimates the information by about |g'd|² + c g'Wg."""
        return np.zeros((0, len(self.weights))), 0.0


class LogisticNullModel(NullModel):
    @override
    def _initialize_family_terms(self, predictor: Floats) -> None:
        self.expected = to_probability(predictor).astype(np.float32)
        self.inverse_information = np.eye(len(self.basis))
        asymmetries = 1 - 2 * to_probability(predictor)
        self.asymmetry = float(np.average(asymmetries, weights=self.weights))
        variance = np.average((asymmetries - self.asymmetry) ** 2, weights=self.weights)
        self.asymmetry_sd = float(np.sqrt(variance))


class CoxNullModel(NullModel):
    """Its weights are the expected numbers of events, as in the equivalent Poisson model.

    The score's skewness falls from that of a Poisson count, where events are rare, to -2 times it, where
    every sample has an event. `skew_ratio` measures this on the martingale residuals.
    """

    cox_data: CoxData
    asymmetry = 1.0
    asymmetry_sd = 0.0

    @override
    def _initialize_family_terms(self, predictor: Floats) -> None:
        sets, event_indices = build_risk_sets(self.trait.outcome), np.flatnonzero(self.trait.outcome.value)
        entry, exit = sets.entry.astype(np.uint32), sets.exit.astype(np.uint32)
        tie_counts = np.bincount(exit[event_indices], minlength=sets.time_count + 1)
        self.cox_data = CoxData(np.exp(predictor), entry, exit, event_indices.astype(np.uint32), tie_counts)
        self.expected = (self.trait.outcome.value - self.residuals).astype(np.float32)
        self.kernel_offset, _ = self._evaluate_at_null(self.basis[0])
        ones = np.ones(len(predictor))
        information = self.likelihood.compute_information(predictor, ones, self.basis.astype(float))
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        # The intercept, and any other function of time alone, has no information.
        keep_mask = eigenvalues > 1e-6
        self.inverse_information = (
            eigenvectors[:, keep_mask] / eigenvalues[keep_mask] @ eigenvectors[:, keep_mask].T
        )
        self.skew_ratio = float(np.clip((self.residuals**3).sum() / self.weights.sum(), -2, 1))

    def _evaluate_at_null(self, direction: Floats) -> tuple[float, Floats]:
        """Return the kernel's value, and its Hessian times `direction`."""
        shift, change, curvature = np.zeros((3, len(direction)), np.float32)
        value = compute_cox_terms(
            self.cox_data, self.expected, shift, direction.astype(np.float32), change, curvature
        )
        return value, curvature

    def _compute_excess_information(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the centred values v, and (W - H) v, for the weights W and the true information H."""
        centered = values - np.average(values, weights=self.weights)
        return centered, self.weights * centered - self._evaluate_at_null(centered)[1]

    @override
    def estimate_drift(self) -> tuple[Floats, float]:
        """The excess is the variation over time of a variant's mean in the risk set.

        The row measures a linear trend; the fraction is the excess due to chance, from random variants.
        """
        time, trend = self._compute_excess_information(self.cox_data.exit / len(self.cox_data.tie_counts))
        trend = trend / np.sqrt(np.maximum(time @ trend, 1e-6 * self.weights.sum()))
        trend -= self.weights * ((self.basis @ trend) @ self.basis)
        probes = create_random_stream(0, "drift").standard_normal((DRIFT_PROBE_COUNT, len(time)))
        mean_excess = np.mean([np.vecdot(*self._compute_excess_information(probe)) for probe in probes])
        return trend[None], float(mean_excess / self.weights.sum())


def _format_convergence_error(trait: TraitData) -> str:
    distances = np.abs(trait.covariates - np.median(trait.covariates, axis=0))
    column = (distances.max(axis=0) / distances.mean(axis=0)).argmax()
    value = trait.covariates[distances[:, column].argmax(), column]
    return (
        f"The GWAS null model of trait '{trait.name}' did not converge. The most extreme covariate value is "
        f"{value:g}, in '{trait.covariate_names[column]}'. If it is a missing-value code, leave it blank in "
        "the sample table. Otherwise transform that covariate or, if cases are few, use fewer covariates."
    )


def fit_null_model(trait: TraitData) -> NullModel:
    family = trait.outcome.family
    model_class = family.select(quantitative=None, binary=LogisticNullModel, survival=CoxNullModel)
    if model_class is None:
        raise ValueError(f"Trait '{trait.name}' is {family.name}, and is tested by least squares.")
    return model_class(trait)

"""A single linear, logistic or Cox regression, with model-based or cluster-robust covariance."""

from dataclasses import dataclass, replace

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.stats.likelihoods import Likelihood, Linear, create_likelihood
from prsflow.stats.linalg import (
    compute_whitening_matrix,
    find_independent_columns,
    orthonormalize_covariates,
    residualize,
)
from prsflow.stats.optimization import (
    MAX_DRIFT,
    maximize_likelihood,
    maximize_penalized_likelihood,
)
from prsflow.stats.outcomes import Outcome
from prsflow.stats.strata import Strata


@dataclass(frozen=True)
class Fit:
    """A fitted model. A column that is constant or collinear has a NaN coefficient and NaN covariances.

    `linear_predictor` is `intercept + design @ coefficients`; for Cox, the intercept only centres it. With
    strata, `design` is first centred within them, so neither gives an absolute prediction.
    `diverged_mask` marks the coefficients that have no finite estimate.
    `degrees_of_freedom` gives each coefficient's t distribution, and is infinite for a Wald test.
    `model_covariance` is the model-based covariance, whether or not `covariance` is robust.
    """

    coefficients: Floats
    intercept: float
    covariance: Floats
    log_likelihood: float
    linear_predictor: Floats
    is_penalized: bool
    degrees_of_freedom: Floats
    model_covariance: Floats
    diverged_mask: Mask

    @property
    def standard_errors(self) -> Floats:
        return np.sqrt(self.covariance.diagonal())


@np.errstate(all="ignore")
def fit_model(
    outcome: Outcome,
    design: Floats,
    *,
    weights: Floats | None = None,
    frequency_weights: bool | None = None,
    families: Integers | None = None,
    strata: Integers | None = None,
    reported: slice = slice(None),
) -> Fit:
    """Regress `outcome` on `design`, which is [samples, columns] without an intercept.

    `weights` are frequencies if `frequency_weights`, which by default is True for integers without `strata`.
    Sampling weights, or repeated values in `families`, make the covariance robust. The labels in `strata`
    give fixed effects, conditional logistic regression or a stratified Cox model.

    If a `reported` coefficient diverges under separation, the fit is Firth's. Other coefficients may
    diverge: the reported ones then have the limiting values that R prints.
    """
    if frequency_weights is None:
        frequency_weights = weights is None or (strata is None and bool((weights == np.round(weights)).all()))
    weights = np.ones(len(design)) if weights is None else np.asarray(weights, np.float64)
    partition = None if strata is None else Strata(strata, weights)
    if partition is not None:
        design = partition.center_values(design.T).T * partition.find_informative_samples(outcome)[:, None]
        if not outcome.family.has_events:
            outcome = replace(outcome, value=partition.center_values(outcome.value))
    likelihood = create_likelihood(outcome, frequency_weights=frequency_weights, strata=partition)
    column_indices = find_independent_columns(design if weights.all() else design[weights > 0])
    whitened, back_transform, means = _whiten_design(design, column_indices, likelihood.has_intercept)
    maximum = maximize_likelihood(likelihood, whitened, weights)
    diverged_mask = ~(np.abs(back_transform @ maximum.drift) * np.ptp(design, axis=0) <= MAX_DRIFT)
    is_penalized = bool(diverged_mask[reported].any())
    if is_penalized:
        maximum = maximize_penalized_likelihood(likelihood, whitened, weights)

    predictor = maximum.coefficients @ whitened
    parameter_count = len(column_indices) + (1 if partition is None else len(partition))
    covariance: Floats
    covariance = model_covariance = back_transform @ maximum.inverse_information @ back_transform.T
    degrees_of_freedom: Floats = np.full(len(covariance), np.inf)
    if isinstance(likelihood, Linear):
        residual_count = weights.sum() - parameter_count
        residual_squares = weights @ (likelihood.value - predictor) ** 2
        covariance = model_covariance = covariance * (
            residual_squares / residual_count if residual_count > 0 else np.nan
        )
        degrees_of_freedom[:] = residual_count
    if has_relatives(families) or not frequency_weights:
        clusters: Integers = np.unique(
            np.arange(len(design)) if families is None else families, return_inverse=True
        )[1]
        if is_penalized:
            design_effect = _estimate_design_effect(likelihood, weights, clusters)
            covariance = model_covariance * design_effect
        else:
            clusters = clusters if partition is None else partition.merge_clusters(clusters)
            influence_transform = back_transform @ maximum.inverse_information
            covariance, degrees_of_freedom = _compute_robust_covariance(
                likelihood, predictor, weights, whitened, influence_transform, clusters, partition is not None
            )
            if not has_relatives(families):  # As R's survey package; it uses the normal distribution for Cox.
                fixed_count = len(column_indices) + (
                    1 if partition is None else max((~partition.is_small).sum(), 1)
                )
                degrees_of_freedom[:] = (
                    np.inf if outcome.family.has_time else np.maximum(clusters.max() + 1 - fixed_count, 1)
                )

    coefficients = back_transform @ maximum.coefficients
    centered_intercept = maximum.coefficients[0] if likelihood.has_intercept else 0.0
    nan_if_aliased = np.where(back_transform.any(axis=1), 0, np.nan)
    return Fit(
        coefficients=coefficients + nan_if_aliased,
        intercept=float(centered_intercept - coefficients[column_indices] @ means),
        covariance=covariance + nan_if_aliased + nan_if_aliased[:, None],
        log_likelihood=float(likelihood.compute_log_likelihood(predictor[None], weights[None])[0]),
        linear_predictor=predictor,
        is_penalized=is_penalized,
        degrees_of_freedom=degrees_of_freedom,
        model_covariance=model_covariance + nan_if_aliased + nan_if_aliased[:, None],
        diverged_mask=diverged_mask & (not is_penalized),
    )


def compute_null_residuals(outcome: Outcome, covariates: Floats) -> tuple[Floats, Floats]:
    """Return observed minus expected under the covariates-only model, and the variance of each outcome.

    The variance is 1 for a linear model, p (1 - p) for a logistic model, and the expected event count for
    Cox, which has martingale residuals. Both come from the maximum likelihood fit or its limit.
    """
    likelihood, weights = create_likelihood(outcome), np.ones(len(covariates))
    whitened, _, _ = _whiten_design(
        covariates, find_independent_columns(covariates), likelihood.has_intercept
    )
    predictor = maximize_likelihood(likelihood, whitened, weights).coefficients @ whitened
    residuals = likelihood.compute_residuals(predictor[None], weights[None])[0]
    return residuals, likelihood.compute_variances(predictor, weights)


def residualize_outcome(
    outcome: Outcome, covariates: Floats, strata: Integers | None
) -> tuple[Floats, Floats]:
    """Return the outcome adjusted for `covariates` and `strata`, and an orthonormal basis of the covariates.

    The residuals are those of least squares, or martingale residuals for a survival trait.
    """
    values, has_martingale = outcome.value, outcome.family.has_time and outcome.case_count
    if has_martingale:
        values, _ = compute_null_residuals(outcome, covariates)
        values = values - values.mean()
    if strata is not None:
        partition = Strata(strata)
        values, covariates = partition.center_values(values), partition.center_values(covariates.T).T
    basis = orthonormalize_covariates(covariates)
    return values if has_martingale else residualize(values, basis), basis


def has_relatives(families: Integers | None) -> bool:
    """Return True if a cluster label occurs more than once in `families`."""
    return families is not None and bool((np.diff(np.sort(families)) == 0).any())


def whiten_columns(columns: Floats) -> tuple[Floats, Floats]:
    """Return uncorrelated rows of unit variance that span the centred `columns`, and the whitening matrix."""
    centered = columns - columns.mean(axis=0)
    transform = compute_whitening_matrix(centered.T @ centered / len(columns))
    return transform @ centered.T, transform


def _whiten_design(
    design: Floats, column_indices: Integers, has_intercept: bool
) -> tuple[Floats, Floats, Floats]:
    """Return a whitened design, the map from its coefficients to those of `design`, and the column means."""
    columns = np.asarray(design[:, column_indices], np.float64)
    whitened, transform = whiten_columns(columns)
    offset = int(has_intercept)
    back_transform = np.zeros((design.shape[1], offset + len(column_indices)))
    back_transform[column_indices, offset:] = transform.T
    return np.vstack([np.ones((offset, len(design))), whitened]), back_transform, columns.mean(axis=0)


def _estimate_design_effect(likelihood: Likelihood, weights: Floats, clusters: Integers) -> float:
    """Return Kish's design effect of the outcome's mean, which is at least 1.

    It scales the covariance of a penalised fit. There the residuals of the separated samples are near zero,
    so a sandwich would be far too small; those of the intercept-only model are not.
    """
    intercept = np.ones((int(likelihood.has_intercept), len(weights)))
    predictor = maximize_likelihood(likelihood, intercept, weights).coefficients @ intercept
    residuals = likelihood.compute_residuals(predictor[None], weights[None])[0]
    independent_squares = np.divide(residuals**2, weights, out=np.zeros(len(weights)), where=weights > 0)
    return float(np.fmax((np.bincount(clusters, residuals) ** 2).sum() / independent_squares.sum(), 1))


def _compute_robust_covariance(
    likelihood: Likelihood,
    predictor: Floats,
    weights: Floats,
    design: Floats,
    influence_transform: Floats,
    clusters: Integers,
    is_stratified: bool,
) -> tuple[Floats, Floats]:
    """Return Liang and Zeger's (1986) sandwich times G / (G - 1) for G clusters, and its degrees of freedom.

    Those are the effective cluster count (Carter, Schnepel and Steigerwald 2017) minus 1. That count is
    (sum of h)² / (sum of h²), where h is a cluster's contribution to a coefficient's variance under perfect
    within-cluster correlation. It is small if a few clusters are large, however many small clusters exist.
    A stratified design sums to zero within a stratum, so there h is the contribution under independence.
    """
    cluster_count = clusters.max() + 1

    def sum_by_cluster(values: Floats) -> Floats:
        sums = [np.bincount(clusters, row, cluster_count) for row in values]
        return np.array(sums, float).reshape(-1, cluster_count)

    score_residuals = likelihood.compute_score_residuals(predictor, weights, design)
    influence = sum_by_cluster(influence_transform @ score_residuals)
    standard_deviations = np.sqrt(likelihood.compute_variances(predictor, weights))
    loadings = influence_transform @ design * standard_deviations
    contributions = sum_by_cluster(loadings**2) if is_stratified else sum_by_cluster(loadings) ** 2
    effective_counts = contributions.sum(axis=1) ** 2 / (contributions**2).sum(axis=1)
    correction = cluster_count / (cluster_count - 1) if cluster_count > 1 else np.nan
    return influence @ influence.T * correction, np.maximum(np.round(effective_counts) - 1, 1)

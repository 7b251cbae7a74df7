"""Linear algebra on covariate matrices, which are [samples, covariates] without an intercept."""

import numpy as np

from prsflow.core.arrays import Floats, Integers


def find_independent_columns(matrix: Floats) -> Integers:
    """Return the columns that are not a linear combination of an intercept and the preceding columns."""
    if len(matrix) < 2:
        return np.arange(0)
    centered = matrix - matrix[0]  # Exact for a constant column, unlike subtracting the mean.
    centered = centered - centered.mean(axis=0)
    residual_gram = centered.T @ centered
    variances = residual_gram.diagonal().copy()
    independent = []
    for column in range(matrix.shape[1]):
        pivot = residual_gram[column, column]
        if pivot > 1e-9 * variances[column]:
            independent.append(column)
            residual_gram -= np.outer(residual_gram[column], residual_gram[column]) / pivot
    return np.array(independent, dtype=np.int64)


def orthonormalize_covariates(covariates: Floats, weights: Floats | None = None) -> Floats:
    """Return columns Z that span the covariates, with weighted mean zero and Z' diag(weights) Z = I.

    Directions that are collinear, or that vary only among samples of zero weight, are dropped.
    """
    weights = np.ones(len(covariates)) if weights is None else weights
    centered = covariates - covariates[weights.argmax()]  # Exact for a constant column, unlike the mean.
    centered = centered - weights @ centered / weights.sum()
    gram = centered.T @ (centered * weights[:, None])
    norms = np.where(gram.diagonal() > 0, np.sqrt(gram.diagonal()), 1)
    eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
    keep_mask = eigenvalues > 1e-12
    return centered @ (eigenvectors[:, keep_mask] / np.sqrt(eigenvalues[keep_mask]) / norms[:, None])


def residualize(values: Floats, basis: Floats) -> Floats:
    """Regress an intercept and an unweighted orthonormal `basis` out of `values`; zeros if they fit fully."""
    residuals = values - values[0]
    residuals = residuals - residuals.mean()
    total_squares = residuals @ residuals
    for _ in range(2):  # The second pass removes the rounding error of an ill-conditioned basis.
        residuals = residuals - basis @ (residuals @ basis)
    return residuals * (residuals @ residuals > 1e-18 * total_squares)


def regularize_information(information: Floats) -> Floats:
    """Add a ridge to a matrix or a stack, which gives a singular direction a large, finite variance."""
    trace = np.trace(information, axis1=-2, axis2=-1)[..., None, None]
    return information + (1e-14 * np.abs(trace) + 1e-14) * np.eye(information.shape[-1])


def invert_information(information: Floats) -> Floats:
    return np.linalg.inv(regularize_information(information))


def compute_whitening_matrix(gram: Floats) -> Floats:
    """Return the lower-triangular W with W gram W' = I. Leading axes are batch axes."""
    return np.linalg.inv(np.linalg.cholesky(gram))

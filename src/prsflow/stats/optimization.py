"""Fit a model under one or many sets of weights: by least squares, or by Newton's method.

A design is [coefficients, samples], with rows of about unit scale. An intercept is its first row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prsflow.core.arrays import Floats, Mask
from prsflow.stats.likelihoods import Likelihood, Linear, split_samples
from prsflow.stats.linalg import compute_whitening_matrix, invert_information

CHUNK_PRODUCTS = 2**16  # Small enough to stay in the CPU cache.
RIDGE = 1e-11  # Keeps the Gram matrix positive definite in a replicate that lacks a covariate level.
VARIANCE_TOLERANCE = 1e-9  # A smaller fraction of variance may be rounding error.


class ExtendedFit(NamedTuple):
    """The residual sum of squares of a model with an added regressor, and that regressor's coefficient."""

    residual_squares: Floats
    coefficient: Floats


def compute_weighted_grams(variables: Floats, weights: Floats) -> Floats:
    """Return `variables @ diag(w) @ variables.T` for each row w of `weights`."""
    rows, columns = np.triu_indices(len(variables))
    chunk_size = max(64, CHUNK_PRODUCTS // len(rows))
    triangles = np.zeros((len(weights), len(rows)))
    for start in range(0, variables.shape[1], chunk_size):
        chunk = variables[:, start : start + chunk_size]
        products = chunk[rows]
        products *= chunk[columns]
        triangles += weights[:, start : start + chunk_size] @ products.T
    grams = np.empty((len(weights), len(variables), len(variables)))
    grams[:, rows, columns] = grams[:, columns, rows] = triangles
    return grams


def compute_cross_products(regressor: Floats, variables: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted inner products of `regressor` with each row of `variables`, and with itself."""
    cross_products = np.zeros((len(weights), len(variables)))
    for chunk in split_samples(weights):
        cross_products += weights[:, chunk] @ (variables[:, chunk] * regressor[chunk]).T
    return cross_products, weights @ regressor**2


class LeastSquares:
    """The regression of the last variable of `grams` on the first `regressor_count`, in every replicate.

    The first variable is the intercept, and the other regressors have unit variance.
    """

    def __init__(self, grams: Floats, regressor_count: int) -> None:
        self.regressor_count = regressor_count
        self.total_squares = grams[:, -1, -1]
        ridge = RIDGE * grams[:, :1, :1] * np.eye(regressor_count)
        # If a level is absent, the inverse Gram matrix is too inaccurate; its triangular factor is not.
        self.whitening = compute_whitening_matrix(grams[:, :regressor_count, :regressor_count] + ridge)
        self.projection = np.matvec(self.whitening, grams[:, :regressor_count, -1])
        self.coefficients = np.vecmat(self.projection, self.whitening)
        explained_squares = np.vecdot(self.projection, self.projection)
        self.residual_squares = self._clamp_squares(self.total_squares - explained_squares)

    def add_regressor(self, cross_products: Floats, squares: Floats) -> ExtendedFit:
        """Return the fit with another regressor, given its `compute_cross_products` (Frisch-Waugh-Lovell).

        The result is NaN where the regressor is collinear with the model's.
        """
        projection = np.matvec(self.whitening, cross_products[:, : self.regressor_count])
        partial_squares = squares - np.vecdot(projection, projection)
        partial_product = cross_products[:, -1] - np.vecdot(projection, self.projection)
        is_independent = partial_squares > VARIANCE_TOLERANCE * squares
        coefficient = partial_product / np.where(is_independent, partial_squares, np.nan)
        return ExtendedFit(
            self._clamp_squares(self.residual_squares - coefficient * partial_product), coefficient
        )

    def _clamp_squares(self, residual_squares: Floats) -> Floats:
        """Apply a lower bound, since rounding error can make a perfect fit's sum of squares negative."""
        return np.maximum(residual_squares, VARIANCE_TOLERANCE * self.total_squares)


MAX_NEWTON_STEPS = 100
MAX_BFGS_STEPS = 40
MAX_HALVINGS = 30
MAX_DRIFT = 0.01  # The largest change of any sample's linear predictor in the last step of a converged fit.

# Bounds on the last step's squared length, in standard errors. That step is still applied.
NEWTON_TOLERANCE = 1e-8
BFGS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Maximum:
    """`drift` is the last step. It stays large under separation, where the supremum is not attained."""

    coefficients: Floats
    inverse_information: Floats
    drift: Floats


@np.errstate(all="ignore")
def maximize_likelihood(
    likelihood: Likelihood, design: Floats, weights: Floats, start: Floats | None = None
) -> Maximum:
    """Run Newton's method with step halving, from `start` or from the intercept-only fit."""
    coefficients = _fit_intercept(likelihood, design, weights) if start is None else start
    predictor = coefficients @ design
    objective = likelihood.compute_log_likelihood(predictor[None], weights[None])[0]
    was_small_step = False
    for _ in range(MAX_NEWTON_STEPS):
        inverse = invert_information(likelihood.compute_information(predictor, weights, design))
        gradient = design @ likelihood.compute_residuals(predictor[None], weights[None])[0]
        step = inverse @ gradient
        if isinstance(likelihood, Linear):
            return Maximum(coefficients + step, inverse, np.zeros_like(step))
        # A small step can still change an outlier's predictor. Without separation, the next step will not.
        is_small_step = abs(step @ gradient) < NEWTON_TOLERANCE
        if is_small_step and (was_small_step or np.abs(step @ design).max() < MAX_DRIFT):
            return Maximum(coefficients + step, inverse, step)
        was_small_step = is_small_step
        for halving_count in range(MAX_HALVINGS):
            candidate = coefficients + step / 2**halving_count
            predictor = candidate @ design
            new_objective = likelihood.compute_log_likelihood(predictor[None], weights[None])[0]
            if np.isfinite(new_objective) and new_objective >= objective - 1e-12 * abs(objective):
                break
        else:
            break
        coefficients, objective = candidate, new_objective
    return Maximum(coefficients, inverse, step)


def maximize_penalized_likelihood(likelihood: Likelihood, design: Floats, weights: Floats) -> Maximum:
    """Solve Firth's (1993) adjusted score equations, whose root is finite even under separation."""
    coefficients = _fit_intercept(likelihood, design, weights)
    for _ in range(5 * MAX_NEWTON_STEPS):
        predictor = coefficients @ design
        inverse = invert_information(likelihood.compute_information(predictor, weights, design))
        gradient = design @ likelihood.compute_residuals(predictor[None], weights[None])[0]
        gradient += likelihood.compute_firth_adjustment(predictor, weights, design)
        step = inverse @ gradient
        if abs(step @ gradient) < NEWTON_TOLERANCE**1.5:
            break
        # The information omits the penalty's curvature, so an undamped step can overshoot twofold.
        coefficients = coefficients + step * min(0.7, 2 / np.abs(step @ design).max())
    return Maximum(coefficients, inverse, np.zeros_like(step))


@np.errstate(all="ignore")
def refit_replicates(likelihood: Likelihood, design: Floats, start: Maximum, weights: Floats) -> Floats:
    """Return the maximum likelihood coefficients for each row of `weights`. `start` has unit weights.

    BFGS is initialised with the curvature of `start`, so a step costs two matrix products for the batch, and
    no replicate needs a Hessian. Replicates that do not converge fall back to Newton's method.
    """
    coefficients, converged_mask = _run_bfgs(likelihood, design, start, weights)
    for replicate in np.flatnonzero(~converged_mask):
        coefficients[replicate] = maximize_likelihood(likelihood, design, weights[replicate]).coefficients
    return coefficients


def _fit_intercept(likelihood: Likelihood, design: Floats, weights: Floats) -> Floats:
    coefficients = np.zeros(len(design))
    if likelihood.has_intercept:
        value_sum, weight_sum = weights @ likelihood.value, weights.sum()
        if isinstance(likelihood, Linear):
            coefficients[0] = value_sum / weight_sum
        else:
            coefficients[0] = np.log((value_sum + 1e-9) / (weight_sum - value_sum + 1e-9))
    return coefficients


def _run_bfgs(likelihood: Likelihood, design: Floats, start: Maximum, weights: Floats) -> tuple[Floats, Mask]:
    coefficients = np.tile(start.coefficients, (len(weights), 1))
    inverse = np.tile(start.inverse_information, (len(weights), 1, 1))
    gradient = likelihood.compute_gradient(start.coefficients[None], design, weights)
    converged_mask = np.zeros(len(weights), bool)
    active_indices = np.arange(len(weights))
    for _ in range(MAX_BFGS_STEPS):
        step = np.matvec(inverse, gradient)
        coefficients[active_indices] += step
        squared_length = np.abs(np.vecdot(step, gradient))
        converged_mask[active_indices] = squared_length < BFGS_TOLERANCE
        keep_mask = squared_length >= BFGS_TOLERANCE
        if not keep_mask.any():
            break
        if not keep_mask.all():
            active_indices, weights, inverse = (
                active_indices[keep_mask],
                weights[keep_mask],
                inverse[keep_mask],
            )
            step, gradient = step[keep_mask], gradient[keep_mask]
        previous_gradient = gradient
        gradient = likelihood.compute_gradient(coefficients[active_indices], design, weights)
        _update_inverse(inverse, step, previous_gradient - gradient)
    return coefficients, converged_mask


def _update_inverse(inverse: Floats, step: Floats, gradient_decrease: Floats) -> None:
    """Apply the rank-two BFGS update to each inverse information matrix, in place."""
    curvature = np.vecdot(step, gradient_decrease)[:, None]
    image = np.matvec(inverse, gradient_decrease)
    direction = (
        (1 + np.vecdot(gradient_decrease, image)[:, None] / curvature) * step / 2 - image
    ) / curvature
    inverse += np.stack([step, direction], axis=2) @ np.stack([direction, step], axis=1)

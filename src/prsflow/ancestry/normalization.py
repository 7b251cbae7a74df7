"""Ancestry normalization of polygenic scores, and genetic distance, from principal components (PCs)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.stats.linalg import compute_whitening_matrix, find_independent_columns

_MIN_SAMPLES_PER_PC = 10
_MAX_ITERATIONS = 50


@dataclass(frozen=True)
class PCBasis:
    """The affine map from PCs to a design matrix that is orthonormal over the fitted samples.

    `columns` are the PCs in use, and `means` their means. With this design, a regression is one product.
    """

    columns: Integers
    means: Floats
    whitening: Floats

    @classmethod
    def fit(cls, pcs: Floats, mask: Mask) -> PCBasis:
        columns = find_independent_columns(pcs[mask])[: np.count_nonzero(mask) // _MIN_SAMPLES_PER_PC]
        means = pcs[mask][:, columns].mean(axis=0)
        design = _center_pcs(pcs, columns, means)[mask]
        return cls(columns, means, compute_whitening_matrix(design.T @ design))

    def build_design(self, pcs: Floats) -> Floats:
        """Return [samples, 1 + len(columns)], with a row of NaN where any PC is missing."""
        return _center_pcs(pcs, self.columns, self.means) @ self.whitening.T


def _center_pcs(pcs: Floats, columns: Integers, means: Floats) -> Floats:
    intercept = np.where(np.isfinite(pcs).all(axis=1), 1.0, np.nan)
    return np.column_stack([intercept, pcs[:, columns] - means])


@dataclass(frozen=True)
class ScoreNormalizer:
    """A fitted map from a score to (score - mean) / SD, with a mean and log variance linear in the PCs.

    With x a row of `basis.build_design`, the mean is `offset + x . mean_coefficients`, and the variance is
    `residual_variance * exp(x . variance_coefficients)`. The exponent is clipped to `log_variance_range`, its
    range in the fitted samples. `residual_variance` is 0 if the PCs explain the score entirely.
    """

    basis: PCBasis
    offset: float
    mean_coefficients: Floats
    residual_variance: float
    variance_coefficients: Floats
    log_variance_range: tuple[float, float]

    @classmethod
    def fit(cls, score: Floats, pcs: Floats, mask: Mask) -> ScoreNormalizer:
        """Fit on the samples of `mask` that have a finite score and PCs.

        `mask` must exclude samples on whose outcomes the weights were fitted.
        """
        mask = mask & np.isfinite(pcs).all(axis=1) & np.isfinite(score)
        if not mask.any():
            raise ValueError("`mask` selects no sample with a finite score and finite PCs.")
        basis = PCBasis.fit(pcs, mask)
        return cls._fit_design(score, basis, basis.build_design(pcs), mask)

    def apply(self, score: Floats, pcs: Floats) -> Floats:
        """Normalize the `score` of any samples, whose `pcs` must come from the same `PCAModel` as the fit's.

        The result is NaN where the score or a PC is, and 0 if `residual_variance` is 0.
        """
        return self._apply_design(score, self.basis.build_design(pcs))

    @classmethod
    def _fit_design(cls, score: Floats, basis: PCBasis, design: Floats, mask: Mask) -> ScoreNormalizer:
        fitted_design = design[mask]
        offset = float(score[mask][0])  # Exact for a constant score, unlike the mean.
        shifted = score - offset
        mean_coefficients = shifted[mask] @ fitted_design
        squares = (shifted - design @ mean_coefficients)[mask] ** 2
        variance = float(squares.mean())
        if variance <= 1e-16 * np.mean(shifted[mask] ** 2):
            return cls(basis, offset, mean_coefficients, 0.0, np.zeros(design.shape[1]), (0.0, 0.0))
        variance_coefficients = _fit_log_variance(fitted_design, squares / variance)
        log_variance = (design @ variance_coefficients)[mask]
        log_variance_range = (float(log_variance.min()), float(log_variance.max()))
        return cls(basis, offset, mean_coefficients, variance, variance_coefficients, log_variance_range)

    def _apply_design(self, score: Floats, design: Floats) -> Floats:
        residuals = score - self.offset - design @ self.mean_coefficients
        if not self.residual_variance:
            return residuals * 0
        log_variance = np.clip(design @ self.variance_coefficients, *self.log_variance_range)
        return residuals / np.sqrt(self.residual_variance * np.exp(log_variance))


def _fit_log_variance(design: Floats, squares: Floats) -> Floats:
    """Fit a gamma regression with a log link by Fisher scoring, on an orthonormal `design`.

    A normal prior with SD 1 over each PC's range stops a few outliers from determining their own variance.
    """
    penalty = np.ptp(design, axis=0) ** 2 / 2
    coefficients = np.zeros(design.shape[1])
    log_variance = np.zeros(len(squares))
    for _ in range(_MAX_ITERATIONS):
        gradient = (squares * np.exp(-log_variance) - 1) @ design - penalty * coefficients
        step = gradient / (1 + penalty)
        change = design @ step
        max_change = np.abs(change).max()
        coefficients += step / max(max_change, 1)
        log_variance += change / max(max_change, 1)
        if max_change < 1e-4:
            break
    return coefficients


def fit_normalizers(scores: Floats, pcs: Floats, fit_mask: Mask) -> list[ScoreNormalizer | None]:
    """Fit a `ScoreNormalizer` to each column of `scores`; None for a column that is all missing.

    Consecutive columns with the same missing values reuse the design matrix, which dominates the cost.
    """
    fit_mask = fit_mask & np.isfinite(pcs).all(axis=1)
    normalizers: list[ScoreNormalizer | None] = []
    basis_mask = np.zeros_like(fit_mask)
    for score in scores.T:
        mask = fit_mask & np.isfinite(score)
        if mask.any() and not np.array_equal(mask, basis_mask):
            basis, basis_mask = PCBasis.fit(pcs, mask), mask
            design = basis.build_design(pcs)
        normalizers.append(ScoreNormalizer._fit_design(score, basis, design, mask) if mask.any() else None)
    return normalizers


def apply_normalizers(
    normalizers: Sequence[ScoreNormalizer | None], scores: Sequence[Floats], pcs: Floats
) -> list[Floats]:
    """Apply each normalizer to its score, reusing the design matrix of a shared basis. None gives NaN."""
    normalized, basis = [], None
    for normalizer, score in zip(normalizers, scores, strict=True):
        if normalizer and normalizer.basis is not basis:
            basis, design = normalizer.basis, normalizer.basis.build_design(pcs)
        normalized.append(
            normalizer._apply_design(score, design) if normalizer else np.full(len(score), np.nan)
        )
    return normalized


def compute_genetic_distance(pcs: Floats, reference_mask: Mask, origin: Floats | None = None) -> Floats:
    """Return the Euclidean distance from the centroid of `reference_mask`, scaled to an RMS of 1 there.

    Given `origin`, the distance is from that point, on the same scale. PCs are not standardized, so that
    those which describe ancestry outweigh those which describe noise.
    """
    reference_mask = reference_mask & np.isfinite(pcs).all(axis=1)
    if not reference_mask.any():
        return np.full(len(pcs), np.nan)
    squares = np.sum((pcs - pcs[reference_mask].mean(axis=0)) ** 2, axis=1)
    mean_square = squares[reference_mask].mean() or 1
    return np.sqrt((squares if origin is None else np.sum((pcs - origin) ** 2, axis=1)) / mean_square)

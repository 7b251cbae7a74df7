"""Assign genetic ancestry from principal components (PCs), and detect samples unlike those of a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtri, softmax

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.stats.linalg import compute_whitening_matrix

UNASSIGNED = "unassigned"
_MIN_SHRINKAGE, _MIN_WEAK_SHRINKAGE = 0.8, 0.6
_OUTLIER_P_VALUE = 1e-6
_PRIOR_SAMPLES = 5
_DISPERSION_MARGIN = 0.06  # Between the differences within continents and those between them.


@dataclass(frozen=True)
class AncestryClassifier:
    """Quadratic discriminant analysis with equal priors and a reject option.

    `means` is [populations, components] and `covariances` is [populations, components, components], for the
    leading PCs. A sample can be of a population only within a squared Mahalanobis distance of `max_distance`.
    """

    populations: tuple[str, ...]
    means: Floats
    covariances: Floats
    max_distance: float

    @classmethod
    def fit(cls, pcs: Floats, labels: np.ndarray, shrinkage: Floats) -> AncestryClassifier:
        """Fit on the samples whose label is not ''.

        Only PCs whose `shrinkage` is near 1 are used, and weaker ones as far as the number of populations
        requires. The others are mostly noise, whose distribution differs in projected samples.
        """
        populations = tuple(sorted(set(labels) - {""}))
        required_count = min(len(populations) - 1, np.count_nonzero(shrinkage >= _MIN_WEAK_SHRINKAGE))
        pcs = pcs[:, : max(np.count_nonzero(shrinkage >= _MIN_SHRINKAGE), required_count, 1)]
        groups = [pcs[labels == population] for population in populations]
        scatters = np.array([len(group) * np.atleast_2d(np.cov(group.T, bias=True)) for group in groups])
        sizes = np.array([len(group) for group in groups])[:, None, None]
        # A small population borrows from the median one, not the mean, which admixed populations dominate.
        prior = np.diag(np.median(np.diagonal(scatters / sizes, axis1=1, axis2=2), axis=0) + 1e-12)
        covariances = (scatters + _PRIOR_SAMPLES * prior) / (sizes - 1 + _PRIOR_SAMPLES)
        means = np.array([group.mean(axis=0) for group in groups])
        return cls(populations, means, covariances, float(chdtri(pcs.shape[1], _OUTLIER_P_VALUE)))

    def predict(self, pcs: Floats) -> tuple[np.ndarray, Floats]:
        """Return each sample's label and its posterior probability.

        A sample that is too far from every population is UNASSIGNED, and one with missing PCs is ''. Their
        probability is NaN.
        """
        distances = np.column_stack(
            [
                _compute_squared_mahalanobis(pcs[:, : len(mean)], mean, covariance)
                for mean, covariance in zip(self.means, self.covariances, strict=True)
            ]
        )
        log_densities = -(np.nan_to_num(distances) + np.linalg.slogdet(self.covariances)[1]) / 2
        is_plausible = distances <= self.max_distance
        best = np.where(is_plausible, log_densities, -np.inf).argmax(axis=1)
        probabilities = softmax(log_densities, axis=1)[np.arange(len(pcs)), best]
        assigned_mask = is_plausible.any(axis=1)
        labels = np.where(assigned_mask, np.array(self.populations, object)[best], UNASSIGNED)
        labels[np.isnan(distances[:, 0])] = ""
        return labels, np.where(assigned_mask, probabilities, np.nan)

    def to_dict(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> AncestryClassifier:
        return cls(
            tuple(map(str, values["populations"])),
            np.array(values["means"], float),
            np.array(values["covariances"], float),
            float(values["max_distance"]),
        )


@dataclass(frozen=True)
class AncestryRange:
    """The region of PCs and dispersions that a cohort occupies, described by its moments alone.

    The PCs detect a sample beyond the cohort's own axes of variation. The dispersion detects a population
    that the cohort lacks, which is nearly orthogonal to those axes. `max_dispersion` bounds it after
    subtracting its linear trend in the PCs, `dispersion_slopes`.
    """

    mean: Floats
    covariance: Floats
    max_distance: float
    dispersion_slopes: Floats
    max_dispersion: float

    @classmethod
    def fit(cls, pcs: Floats, dispersions: Floats) -> AncestryRange:
        """Fit on samples without missing values. The bounds admit any minority of at least 1% of them."""
        mean = pcs.mean(axis=0)
        covariance = np.atleast_2d(np.cov(pcs.T, bias=True)) + 1e-12 * np.eye(len(mean))
        distances = _compute_squared_mahalanobis(pcs, mean, covariance)
        max_distance = 2 * max(chdtri(len(mean), _OUTLIER_P_VALUE), _average_upper_tail(distances))
        slopes = np.linalg.solve(covariance, (pcs - mean).T @ dispersions / len(pcs))
        max_dispersion = _average_upper_tail(dispersions - (pcs - mean) @ slopes) + _DISPERSION_MARGIN
        return cls(mean, covariance, float(max_distance), slopes, max_dispersion)

    def contains(self, pcs: Floats, dispersions: Floats) -> Mask:
        distances = _compute_squared_mahalanobis(pcs, self.mean, self.covariance)
        residuals = dispersions - (pcs - self.mean) @ self.dispersion_slopes
        return (distances <= self.max_distance) & (residuals <= self.max_dispersion)

    def to_dict(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> AncestryRange:
        mean, covariance, slopes = (
            np.array(values[name], float) for name in ("mean", "covariance", "dispersion_slopes")
        )
        return cls(mean, covariance, float(values["max_distance"]), slopes, float(values["max_dispersion"]))


def compute_dispersions(
    genotypes: Genotypes, variant_indices: Integers, frequencies: Floats, threads: int
) -> Floats:
    """Return each sample's mean of (g - 2p)^2 / 2p(1 - p) over its calls: 1 if it is typical of p."""

    def sum_block(block: Block, chunk: slice) -> Floats:
        frequency = frequencies[chunk, None].clip(0.01, 0.99)
        by_code = np.zeros((len(block), 4, 2))
        by_code[:, :3, 0] = (np.arange(3) - 2 * frequency) ** 2 / (2 * frequency * (1 - frequency))
        by_code[:, :3, 1] = 1
        return block.to_calls().compute_scores(by_code, precise=True)

    sums = sum(
        genotypes.map_blocks(sum_block, variant_indices, threads), np.zeros((genotypes.sample_count, 2))
    )
    return sums[:, 0] / np.where(sums[:, 1] > 0.5, sums[:, 1], np.nan)


def _average_upper_tail(values: Floats) -> float:
    """Return the mean of the top 1%, or of the top 10 values, so that it reveals no single sample."""
    return float(np.sort(values)[-max(len(values) // 100, 10) :].mean())


def _compute_squared_mahalanobis(points: Floats, mean: Floats, covariance: Floats) -> Floats:
    return np.sum(((points - mean) @ compute_whitening_matrix(covariance).T) ** 2, axis=1)

"""Strata (matched sets or centres) on which a model conditions."""

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.stats.outcomes import Outcome

MIN_SMALL_SIZE, MAX_SMALL_SIZE = 5, 20


class Strata:
    """A partition of samples by `labels`, with their sampling `weights`. Samples are on the last axis.

    A small stratum, such as a matched set, is sampled as a unit; the samples of any other are sampled
    individually. By default it has at most 20 samples, and at most a tenth of all. `small_mask` overrides
    that with a value per sample, for a subset of a larger partition.
    """

    def __init__(
        self, labels: Integers, weights: Floats | None = None, small_mask: Mask | None = None
    ) -> None:
        _, self.first_indices, self.indices, self.sizes = np.unique(
            labels, return_index=True, return_inverse=True, return_counts=True
        )
        self.weights = np.ones(len(labels)) if weights is None else weights
        self.order = np.argsort(self.indices, kind="stable")
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        max_size = np.clip(len(labels) // 10, MIN_SMALL_SIZE, MAX_SMALL_SIZE)
        self.is_small = self.sizes <= max_size if small_mask is None else small_mask[self.first_indices]

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def small_mask(self) -> Mask:
        return self.is_small[self.indices]

    @property
    def has_constant_weights(self) -> bool:
        """True if no two samples of a stratum differ in weight."""
        return np.allclose(self.weights, self.weights[self.first_indices][self.indices], rtol=1e-9, atol=0)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[..., self.order], self.offsets[:-1], axis=-1)

    def center_values(self, values: Floats, weights: Floats | None = None) -> Floats:
        """Subtract each stratum's mean under `weights`, which default to the sampling weights."""
        weights = self.weights if weights is None else weights
        values = (
            values - values[..., self.first_indices[self.indices]]
        )  # Exactly zero if constant in a stratum.
        totals = self.sum_values(weights)
        return (
            values - (self.sum_values(values * weights) / np.where(totals > 0, totals, 1))[..., self.indices]
        )

    def find_informative_samples(self, outcome: Outcome) -> Mask:
        """Return a mask of the samples whose stratum contributes to the conditional likelihood."""
        is_informative = self.sizes > 1
        if outcome.family.has_events:
            case_counts = self.sum_values(outcome.value)
            is_informative &= case_counts > 0
            if outcome.family.has_controls:
                is_informative &= case_counts < self.sizes
        return is_informative[self.indices]

    def merge_clusters(self, families: Integers) -> Integers:
        """Return labels of the independent sampling units: `families`, joined through small strata."""
        from scipy.sparse import coo_array  # Lazy, because only a stratified model needs these.
        from scipy.sparse.csgraph import connected_components

        unique_families, family_indices = np.unique(families, return_inverse=True)
        small_mask, node_count = self.small_mask, len(unique_families) + len(self)
        edges = family_indices[small_mask], len(unique_families) + self.indices[small_mask]
        graph = coo_array((np.ones(len(edges[0])), edges), shape=(node_count, node_count))
        return connected_components(graph, directed=False)[1][family_indices].astype(np.int64)

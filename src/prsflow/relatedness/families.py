"""Group samples into families, and assign families to sets without dividing any."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask

DUPLICATE, FIRST_DEGREE, SECOND_DEGREE, THIRD_DEGREE = 0.354, 0.177, 0.0884, 0.0442  # KING's lower bounds.
MAX_SMALL_FAMILY = 10
_MIN_MEDIAN_POPULATION = 15
_LARGE_FAMILY_FRACTION = 0.02


@dataclass(frozen=True)
class FamilyGraph:
    """`declared_families` is a family label per sample, and `edges` is [pairs, 2] genetic relatives."""

    declared_families: Integers
    edges: Integers

    @classmethod
    def from_kinship(
        cls, declared_families: Integers, pairs: pd.DataFrame | None = None, cutoff: float = np.inf
    ) -> FamilyGraph:
        """Connect the `pairs` whose kinship exceeds `cutoff`."""
        if pairs is None:
            return cls(declared_families, np.empty((0, 2), np.int64))
        edges = pairs.loc[pairs["kinship"] > cutoff, ["first", "second"]].to_numpy(np.int64)
        return cls(declared_families, edges)

    def add_relatives(self, sample_mask: Mask) -> Mask:
        """Return `sample_mask` extended by its declared families and its direct genetic relatives."""
        extended_mask = np.isin(self.declared_families, self.declared_families[sample_mask])
        extended_mask[self.edges[sample_mask[self.edges].any(axis=1)]] = True
        return extended_mask

    def label_families(self, sample_mask: Mask) -> Integers:
        """Label the connected components within `sample_mask`. Every other sample is a singleton."""
        labels = np.arange(len(sample_mask))
        sample_indices = np.flatnonzero(sample_mask)
        _, first_members, family_indices = np.unique(
            self.declared_families[sample_indices], return_index=True, return_inverse=True
        )
        labels[sample_indices] = sample_indices[first_members][family_indices]
        edges = self.edges[sample_mask[self.edges].all(axis=1)]
        if len(edges):
            from scipy.sparse import coo_array, csgraph

            graph = coo_array((np.ones(len(edges)), tuple(labels[edges].T)), shape=(len(sample_mask),) * 2)
            labels = csgraph.connected_components(graph, directed=False)[1][labels]
        return pd.factorize(labels)[0]


def sort_by_id(sample_ids: pd.Series, sample_indices: Integers) -> Integers:
    """Return `sample_indices` in the order of their IDs, which does not depend on the order of any file."""
    return sample_indices[sample_ids.take(sample_indices).array.argsort()]


def draw_samples(
    sample_ids: pd.Series, sample_indices: Integers, max_count: int, rng: np.random.Generator
) -> Integers:
    """Return a random subset of `sample_indices`, sorted by ID, that depends on `rng` and the IDs only."""
    return sort_by_id(sample_ids, rng.permutation(sort_by_id(sample_ids, sample_indices))[:max_count])


def flag_population_labels(
    declared_families: Integers, sample_mask: Mask, pairs: pd.DataFrame | None, *, allows_large_families: bool
) -> Mask:
    """Flag the samples whose declared family is a population or a site, judged within `sample_mask`.

    Only groups of more than MAX_SMALL_FAMILY are flagged. `pairs`, if given, must hold all first-degree
    relatives: a group is then a family if they connect most of it. Otherwise the groups are populations if
    even the median one is large, unless `allows_large_families`, as in bred animals and plants.
    """
    sizes = np.bincount(declared_families[sample_mask], minlength=declared_families.max() + 1)
    is_population = sizes > MAX_SMALL_FAMILY
    if not is_population.any():
        return np.zeros(len(sample_mask), bool)
    if pairs is None:
        is_population &= not allows_large_families and np.median(sizes[sizes > 1]) >= _MIN_MEDIAN_POPULATION
        return is_population[declared_families]
    edges = pairs[["first", "second"]].to_numpy(np.int64)
    edges = edges[declared_families[edges[:, 0]] == declared_families[edges[:, 1]]]
    all_mask = np.ones(len(sample_mask), bool)
    components = FamilyGraph(np.arange(len(sample_mask)), edges).label_families(all_mask)[sample_mask]
    max_component_sizes = np.zeros_like(sizes)
    np.maximum.at(max_component_sizes, declared_families[sample_mask], np.bincount(components)[components])
    return (is_population & (max_component_sizes < sizes / 2))[declared_families]


def label_sibships(declared_families: Integers, sample_mask: Mask, pairs: pd.DataFrame | None) -> Integers:
    """Label full siblings by the column `is_sibling` of `pairs` or, without it, small declared families."""
    sample_indices = np.arange(len(sample_mask))
    if pairs is not None and "is_sibling" in pairs:
        return FamilyGraph.from_kinship(sample_indices, pairs[pairs["is_sibling"]], 0).label_families(
            sample_mask
        )
    small_mask = np.bincount(declared_families)[declared_families] <= MAX_SMALL_FAMILY
    return FamilyGraph.from_kinship(declared_families).label_families(sample_mask & small_mask)


def select_unrelated_samples(candidate_mask: Mask, pairs: pd.DataFrame | None, sample_ids: pd.Series) -> Mask:
    """Return a large subset that contains no related pair, greedily by number of relatives and then by ID."""
    if pairs is None:
        return candidate_mask
    edges = pairs[["first", "second"]].to_numpy()
    sources, targets = np.concatenate([edges, edges[:, ::-1]]).T
    degrees = np.bincount(sources, minlength=len(candidate_mask))
    neighbors, stops = targets[np.argsort(sources, kind="stable")], np.cumsum(degrees)
    unrelated_mask = candidate_mask.copy()
    related_indices = sort_by_id(sample_ids, np.flatnonzero(degrees))
    for sample in related_indices[np.argsort(degrees[related_indices], kind="stable")]:
        if unrelated_mask[sample]:
            unrelated_mask[neighbors[stops[sample] - degrees[sample] : stops[sample]]] = False
    return unrelated_mask


def assign_families(
    families: Integers, strata: Integers, proportions: Sequence[float], rng: np.random.Generator
) -> Integers:
    """Return a set index per sample, such that set sizes follow `proportions` and no family is divided.

    Families that are large enough to unbalance the sets are assigned first. The others follow by stratum and
    by size, in random order, so that the sets are stratified by both. The stratum of a family is the rarest
    among its members.
    """
    family_indices = pd.factorize(families)[0]
    sizes = np.bincount(family_indices)
    _, stratum_indices, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    stratum_ranks = np.argsort(np.argsort(stratum_sizes, kind="stable"))
    family_strata = np.full(len(sizes), len(stratum_sizes))
    np.minimum.at(family_strata, family_indices, stratum_ranks[stratum_indices])
    large_mask = sizes > max(_LARGE_FAMILY_FRACTION * len(families), 1)
    order = np.lexsort((rng.random(len(sizes)), -sizes, np.where(large_mask, -1, family_strata)))
    large_families, small_families = np.split(order, [np.count_nonzero(large_mask)])
    capacities = np.array(proportions) * len(families) / sum(proportions)
    set_indices = np.empty(len(sizes), np.int64)
    set_sizes = np.zeros(len(capacities))
    for family in large_families:
        set_indices[family] = _select_set(sizes[family], set_sizes, capacities)
        set_sizes[set_indices[family]] += sizes[family]
    set_indices[small_families] = _allocate_families(sizes[small_families], capacities - set_sizes)
    return set_indices[family_indices]


def _select_set(family_size: int, set_sizes: Floats, capacities: Floats) -> int:
    """Return the set with the lowest resulting load, preferring sets that the family would not dominate."""
    large_mask = (capacities >= 4 * family_size) | (capacities == capacities.max())
    available_mask = large_mask & (set_sizes + family_size / 2 <= capacities)
    inverse_loads = capacities / (set_sizes + family_size)
    return int(np.argmax(inverse_loads * (available_mask if available_mask.any() else 1)))


def _allocate_families(family_sizes: Integers, capacities: Floats) -> list[int]:
    """Assign each family in turn to the set with the lowest load (the Sainte-Laguë method)."""
    capacity_list = capacities.tolist()
    queue = sorted((0.5 / capacity, index) for index, capacity in enumerate(capacity_list) if capacity > 0)
    set_indices = []
    for size in family_sizes.tolist():
        load, index = queue[0]
        heapq.heapreplace(queue, (load + size / capacity_list[index], index))
        set_indices.append(index)
    return set_indices

"""LD clumping: keep the most significant variant of each group of variants in LD."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.parallel import map_ordered
from prsflow.domain.weights import Weights
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.clumping_kernels import clump_variants, compute_haplotype_r2

WINDOWS_KB = (250, 500, 1_000, 2_000, 4_000, 8_000, 16_000)
DECAYED_R2 = 0.03


@dataclass(frozen=True)
class Clumps:
    """The lead variants, in the order of the statistics."""

    variant_indices: Integers
    beta: Floats
    neg_log10_p: Floats
    frequency: Floats

    def to_weights(self, p: float) -> Weights:
        """Return the marginal effects of the lead variants whose p-value is at most `p`."""
        effects = np.where(_is_significant(self.neg_log10_p, p), self.beta, 0.0)
        return Weights.from_effects(self.variant_indices, effects, self.frequency)


def _is_significant(neg_log10_p: Floats, p: float) -> Mask:
    # The tolerance admits a p-value equal to the threshold, however it was rounded.
    return neg_log10_p >= -np.log10(p) - 1e-12


def find_clumps(
    statistics: pd.DataFrame, ld: LDMatrix, *, p: float, r2: float, window_kb: float, threads: int
) -> Clumps:
    """As `plink --clump`. Variants are ranked by -log10 p, which cannot underflow, then by position."""
    significant_mask = _is_significant(statistics["neg_log10_p"].to_numpy(), p)
    table = statistics[significant_mask & np.isfinite(statistics["beta"])]
    variant_indices, beta, neg_log10_p = (
        table[column].to_numpy() for column in ("variant_index", "beta", "neg_log10_p")
    )
    index, window = pd.Index(variant_indices), round(1000 * window_kb)

    def find_leads(chromosome_index: int) -> tuple[Integers, Floats]:
        chromosome = ld.read_chromosome(chromosome_index)
        offsets = index.get_indexer(chromosome.variant_indices)
        free_mask = (offsets >= 0) & np.isfinite(chromosome.frequency)
        lead_mask = np.zeros(len(offsets), bool)
        ranked = np.flatnonzero(free_mask)[np.argsort(-neg_log10_p[offsets[free_mask]], kind="stable")]
        clump_variants(
            chromosome.planes, chromosome.position, ranked, window, float(r2), free_mask, lead_mask
        )
        return offsets[lead_mask], chromosome.frequency[lead_mask]

    assert index.is_unique  # Also builds the index's hash table before the threads use it.
    leads = [(np.arange(0), np.zeros(0)), *map_ordered(find_leads, range(len(ld)), threads)]
    offsets, frequency = (np.concatenate(arrays) for arrays in zip(*leads, strict=True))
    order = np.argsort(offsets)
    offsets = offsets[order]
    return Clumps(variant_indices[offsets], beta[offsets], neg_log10_p[offsets], frequency[order])


def estimate_window_kb(ld: LDMatrix) -> float:
    """Return the shortest window at whose edge the mean r2, net of sampling noise, is below DECAYED_R2."""
    for window_kb in WINDOWS_KB:
        r2_values = [r2 for index in range(len(ld)) for r2 in _sample_r2(ld, index, 1000 * window_kb)]
        if not r2_values or np.mean(r2_values) < DECAYED_R2 + 1 / ld.sample_count:
            break
    return window_kb


def _sample_r2(ld: LDMatrix, chromosome_index: int, distance: int) -> list[float]:
    """Return the r2 of evenly spaced pairs of variants that are `distance` base pairs apart."""
    chromosome = ld.read_chromosome(chromosome_index)
    position, planes = chromosome.position, chromosome.planes
    starts = np.arange(0, len(position), 1 + len(position) * len(ld) // 1000)
    ends = np.searchsorted(position, position[starts] + distance)
    return [
        compute_haplotype_r2(planes[start], planes[end])
        for start, end in zip(starts, ends, strict=True)
        if end < len(position)
    ]

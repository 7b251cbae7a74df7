"""KING-robust kinship (Manichaikul et al. 2010), as `plink2 --make-king-table` computes it.

Over the variants at which both samples are called,
kinship = 1/2 - sum of squared genotype differences / (4 x the lower heterozygote count).

Inbred lines have no heterozygotes. The distance estimator replaces their count by its expectation in an
outbred sample, the sum of the variants' variances, so that a duplicate has 1/2 and a random pair 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prsflow.core import limits
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.errors import InputError
from prsflow.core.parallel import map_ordered
from prsflow.domain.genotypes.blocks import Block, concat_blocks
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.relatedness.kernels import STAGE_WORDS, add_pair_counts, screen_pairs

STAGE_VARIANTS = 64 * STAGE_WORDS
MIN_SHARED_CALLS = 50
_SAMPLES_PER_TASK = 512
_MARGIN_SDS = 3.5  # SDs of the error in unrelated pairs, which is about 4 SDs of that in relatives.


def compute_kinship(pair_counts: Integers) -> Floats:
    """Return kinship from the rows of `compute_pair_counts`; NaN if a sample has no heterozygote."""
    heterozygote_count = pair_counts[:, 1:3].min(axis=1)
    return 0.5 - pair_counts[:, 0] / np.where(heterozygote_count > 0, 4.0 * heterozygote_count, np.nan)


def compute_pair_counts(
    genotypes: Genotypes, variant_indices: Integers, pairs: Integers, threads: int
) -> Integers:
    """Return the [pairs, 4] counts of `add_pair_counts` for [pairs, 2] sample indices."""
    sample_indices, local_pairs = np.unique(pairs, return_inverse=True)
    local_pairs = np.ascontiguousarray(local_pairs.reshape(-1, 2))

    def count_block(block: Block, _: slice) -> Integers:
        counts = np.zeros((len(pairs), 4), np.int32)
        add_pair_counts(_build_sample_planes(block, sample_indices), local_pairs, counts)
        return counts

    chunks = genotypes.map_blocks(
        count_block, variant_indices if len(pairs) else variant_indices[:0], threads
    )
    return sum(chunks, np.zeros((len(pairs), 4), np.int32))


def _build_sample_planes(block: Block, sample_indices: Integers) -> Integers:
    return np.stack(block.to_calls().transpose().take(sample_indices).to_bit_planes(), axis=1)


@dataclass(frozen=True)
class KinshipScreen:
    """A prefilter for related pairs on a few thousand variants, in stages that each span the genome.

    `planes` is [stage, sample, 3, word], and `heterozygote_counts` is each sample's total over all stages.
    """

    planes: Integers
    heterozygote_counts: Integers

    @classmethod
    def from_genotypes(
        cls, genotypes: Genotypes, variant_indices: Integers, sample_indices: Integers, threads: int
    ) -> KinshipScreen:
        stage_count = -(-len(variant_indices) // STAGE_VARIANTS)
        planes = np.zeros((stage_count, len(sample_indices), 3, STAGE_WORDS), np.uint64)
        for stage in range(stage_count):
            stage_indices = variant_indices[stage::stage_count]
            blocks = genotypes.map_blocks(lambda block, _: block.to_calls(), stage_indices, threads)
            stage_planes = _build_sample_planes(concat_blocks(list(blocks)), sample_indices)
            planes[stage, :, :, : stage_planes.shape[2]] = stage_planes
        return cls(planes, np.bitwise_count(planes[:, :, 0]).sum(axis=(0, 2), dtype=np.int64))

    def find_candidates(
        self, cutoff: float, calibration_pairs: Integers, calibration_kinship: Floats, threads: int
    ) -> Integers:
        """Return the pairs that may exceed `cutoff`. The calibration pairs estimate the screen's error.

        Each stage divides by the heterozygotes of all stages, which have a lower variance. Missing calls only
        reduce the distance, so they cause no false negative.
        """
        fractions = np.arange(1, len(self.planes) + 1)[:, None] / len(self.planes)
        counts = self._accumulate_counts(calibration_pairs)
        heterozygote_count = np.maximum(self.heterozygote_counts[calibration_pairs].min(axis=1), 1)
        errors = 0.5 - counts[:, :, 0] / (4 * fractions * heterozygote_count) - calibration_kinship
        stage_cutoffs = (
            cutoff - _MARGIN_SDS * np.array([estimate_robust_sd(error) for error in errors])[:, None]
        )
        max_distances = (0.5 - stage_cutoffs) * 4 * fractions * self.heterozygote_counts + 1
        final_cutoff = cutoff - _MARGIN_SDS * estimate_robust_sd(
            compute_kinship(counts[-1]) - calibration_kinship
        )

        def is_candidate(pairs: Integers) -> Mask:
            return compute_kinship(self._accumulate_counts(pairs)[-1]) > final_cutoff - 1e-12

        return self._search_pairs(max_distances, is_candidate, cutoff, threads)

    @cached_property
    def _call_planes(self) -> Integers:
        """Planes in which every call is a heterozygote, so that `add_pair_counts` counts the shared calls."""
        planes = np.zeros_like(self.planes)
        planes[:, :, 0] = np.bitwise_or.reduce(self.planes, axis=2)
        return planes

    def compute_distance_kinship(self, pairs: Integers, mean_variance: float) -> Floats:
        """Return the distance estimator on the screen's variants, whose mean variance is `mean_variance`."""
        counts = self._accumulate_counts(pairs)[-1]
        call_counts = np.zeros_like(counts, np.int32)
        for planes in self._call_planes:
            add_pair_counts(planes, pairs, call_counts)
        shared_count = np.where(call_counts[:, 1] >= MIN_SHARED_CALLS, call_counts[:, 1], np.nan)
        return 0.5 - counts[:, 0] / (4 * mean_variance * shared_count)

    def find_similar_pairs(self, cutoff: float, mean_variance: float, threads: int) -> Integers:
        """Return every pair whose `compute_distance_kinship` exceeds `cutoff`."""
        call_counts = np.bitwise_count(self._call_planes).sum(axis=(0, 2, 3), dtype=np.int64)
        max_distances = np.tile((0.5 - cutoff) * 4 * mean_variance * call_counts + 1, (len(self.planes), 1))
        return self._search_pairs(
            max_distances,
            lambda pairs: self.compute_distance_kinship(pairs, mean_variance) > cutoff,
            cutoff,
            threads,
        )

    def _search_pairs(
        self, max_distances: Floats, is_candidate: Callable[[Integers], Mask], cutoff: float, threads: int
    ) -> Integers:
        def search_range(start: int) -> Integers:
            pairs = self._screen_range(max_distances, start)
            return pairs[is_candidate(pairs)]

        candidates, candidate_count = [], 0
        starts = range(0, len(self.heterozygote_counts), _SAMPLES_PER_TASK)
        for pairs in map_ordered(search_range, starts, threads):
            candidates.append(pairs)
            candidate_count += len(pairs)
            if candidate_count > limits.MAX_RELATED_PAIRS:
                raise InputError(
                    f"More than {limits.MAX_RELATED_PAIRS:,} pairs have a kinship near or above {cutoff:g}. "
                    "Raise `split.max_kinship`, or set it to null to use declared families (FID) only."
                )
        return np.concatenate(candidates)

    def _accumulate_counts(self, pairs: Integers) -> Integers:
        counts = np.zeros((len(self.planes), len(pairs), 4), np.int32)
        for planes, stage_counts in zip(self.planes, counts, strict=True):
            add_pair_counts(planes, pairs, stage_counts)
        return counts.cumsum(axis=0)

    def _screen_range(self, max_distances: Floats, start: int) -> Integers:
        stop = min(start + _SAMPLES_PER_TASK, len(self.heterozygote_counts))
        pair_count = 2**16
        while True:
            buffer = np.empty((pair_count, 2), np.int64)
            pair_count = screen_pairs(self.planes, max_distances, start, stop, buffer)
            if pair_count <= len(buffer):
                return buffer[:pair_count]


def estimate_robust_sd(values: Floats) -> float:
    """Return the SD of a normal distribution with the same central 95% range; infinite if none is finite."""
    values = values[np.isfinite(values)]
    return float(np.ptp(np.quantile(values, [0.025, 0.975]))) / 3.92 if len(values) else np.inf

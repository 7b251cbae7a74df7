"""Count the calls behind matched scores, per variant and per sample, from the genotypes."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.ploidy import FEMALE, MALE, compute_scores_by_sex, is_y
from prsflow.domain.weights import Weights

if TYPE_CHECKING:
    from prsflow.domain.genotypes.blocks import Block

Terms = Sequence[tuple[Integers, Floats]]
"""Each score's ascending, distinct variant indices, and its [variants, k] values."""


class CallCounter:
    """Accumulates the calls of the samples in `sample_mask`, from blocks in any order and any thread.

    `called_count`, `frequency` and `is_uncalled` have an entry for each of the ascending `variant_indices`.
    Frequencies are of the counted allele. As in PLINK 2, a male's X counts as one allele, and a female's Y
    as none: if all samples are female, a variant on Y has the frequency NaN, and is not `is_uncalled`.
    """

    def __init__(self, genotypes: Genotypes, terms: Terms, sample_mask: Mask) -> None:
        self._genotypes, self._terms, self._sample_mask = genotypes, terms, sample_mask
        self._is_used = np.zeros(genotypes.variant_count, bool)
        for indices, _ in terms:
            self._is_used[indices] = True
        self.variant_indices = np.flatnonzero(self._is_used)
        variant_count = len(self.variant_indices)
        self.called_count, self.frequency = np.zeros(variant_count, np.int64), np.zeros(variant_count)
        self.is_uncalled, self._is_incomplete, self._is_x = np.zeros((3, variant_count), bool)
        self._sex = genotypes.samples["sex"].to_numpy()
        self._male_mask = sample_mask & (self._sex == MALE)
        chromosomes = genotypes.variants["chromosome"].iloc[self.variant_indices]
        self._is_y = is_y(chromosomes)
        if self._male_mask.any():
            self._is_x = genotypes.genome.is_x(chromosomes)
        self._missing_counts, self._lock = np.zeros(genotypes.sample_count, np.int64), threading.Lock()

    def get_offsets(self, variant_indices: Integers) -> Integers:
        return np.searchsorted(self.variant_indices, variant_indices)

    def read_genotypes(self, threads: int) -> None:
        """Count all variants, in a pass that does nothing else."""
        indices = self.variant_indices
        for _ in self._genotypes.map_blocks(
            lambda block, chunk: self.count_block(block, indices[chunk]), indices, threads
        ):
            pass

    def count_block(self, block: Block, variant_indices: Integers) -> tuple[Integers, Integers]:
        """Count the block of `variant_indices`. Return the rows that the scores use, and their offsets."""
        rows = np.flatnonzero(self._is_used[variant_indices])
        offsets = self.get_offsets(variant_indices[rows])
        if not len(rows):
            return rows, offsets
        block = block if len(rows) == len(block) else block.take(rows)
        moments = block.compute_moments(self._sample_mask)
        called_count, total = moments.called_count, moments.total
        x_mask, y_mask = self._is_x[offsets], self._is_y[offsets]
        non_female_mask = self._sample_mask & (self._sex != FEMALE)
        if y_mask.any():
            y_moments = block.take(y_mask).compute_moments(non_female_mask)
            called_count[y_mask], total[y_mask] = y_moments.called_count, y_moments.total
        allele_count = 2.0 * called_count
        if x_mask.any():
            x_moments = block.take(x_mask).compute_moments(self._male_mask)
            total[x_mask] -= x_moments.total / 2
            allele_count[x_mask] -= x_moments.called_count
        has_copies = ~y_mask | non_female_mask.any()
        is_incomplete = (called_count > 0) & (called_count < np.count_nonzero(self._sample_mask))
        self.called_count[offsets], self._is_incomplete[offsets] = called_count, is_incomplete
        self.is_uncalled[offsets] = (called_count == 0) & has_copies
        self.frequency[offsets] = np.where(has_copies, total / np.maximum(allele_count, 1), np.nan)
        if is_incomplete.any():
            missing_counts = block.to_calls().count_missing_per_sample()
            with self._lock:
                self._missing_counts += missing_counts
        return rows, offsets

    def fill_frequencies(self, weights: Weights) -> Weights:
        """Return `weights` with the cohort's frequency in place of NaN."""
        frequency = self.frequency[self.get_offsets(weights.variant_indices)]
        return replace(weights, frequency=np.where(np.isnan(weights.frequency), frequency, weights.frequency))

    def sum_missing_values(self, tolerance: float, threads: int) -> Floats:
        """Return [scores, samples, k]: the sums of each score's values over a sample's missing calls.

        They leave out the variants at which no sample has a call. They may be 0 for a score if no sample
        lacks more than `tolerance` of the sum of its first value.
        """
        genotypes, value_count = self._genotypes, self._terms[0][1].shape[1]
        # A count bounds a sample's sum, and is far cheaper: usually no score needs to be read again.
        max_missing_count = self._missing_counts[self._sample_mask].max(initial=0)
        score_indices, is_selected = [], np.zeros(len(self.variant_indices), bool)
        for score_index, (indices, values) in enumerate(self._terms):
            offsets = self.get_offsets(indices)
            called_values = values[~self.is_uncalled[offsets], 0]
            if max_missing_count * called_values.max(initial=0) > tolerance * called_values.sum():
                score_indices.append(score_index)
                is_selected[offsets] = True
        is_selected &= self._is_incomplete
        variant_indices, y_mask = self.variant_indices[is_selected], self._is_y[is_selected]
        terms = [self._terms[score_index] for score_index in score_indices]

        def sum_block(block: Block, chunk: slice) -> Floats:
            by_code = _gather_missing_values(terms, variant_indices[chunk])
            return compute_scores_by_sex(block, by_code, y_mask[chunk], self._sex)

        sums = np.zeros((genotypes.sample_count, len(self._terms), value_count))
        for block_sums in genotypes.map_blocks(sum_block, variant_indices, threads):
            sums[:, score_indices] += block_sums.reshape(len(sums), -1, value_count)
        return np.moveaxis(sums, 1, 0)


def _gather_missing_values(terms: Terms, variant_indices: Integers) -> Floats:
    """Return weights by genotype code that are the scores' values for a missing call, and 0 otherwise."""
    by_code = np.zeros((len(variant_indices), 4, len(terms), terms[0][1].shape[1]))
    for score_index, (indices, values) in enumerate(terms):
        offsets = np.searchsorted(indices, variant_indices)
        is_member = np.searchsorted(indices, variant_indices, "right") > offsets
        by_code[is_member, 3, score_index] = values[offsets[is_member]]
    return by_code.reshape(len(variant_indices), 4, -1)

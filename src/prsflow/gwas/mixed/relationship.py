"""The genomic relationship matrix as an operator, its LOCO groups, and a measure of relatedness."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.gwas.scan import CovariateProjection, create_sample_mask, impute_sums

MAX_GROUPS = 32
SEGMENT_COUNT = 8  # Into which a chromosome that holds most of the variants is divided.
VARIANTS_PER_SAMPLE, MIN_VARIANT_LIMIT, MAX_VARIANT_LIMIT = 10, 50_000, 300_000
MIN_MAF = 0.01
RELATEDNESS_VARIANTS = 512
MAX_CHI_SQUARE = 16.0  # Without a map, a few pairs of variants are in LD. This bounds their influence.
# LD at this distance in base pairs decays within a few generations, unless the samples have common founders.
LONG_RANGE = 10_000_000
MIN_LONG_RANGE_EXCESS = 3.0
_TILE_SAMPLES = 8_192
_DOSAGES = np.array([0.0, 1.0, 2.0])


def assign_groups(genotypes: Genotypes, variant_indices: Integers) -> Integers:
    """Return the LOCO group of every variant of `genotypes`, balanced over `variant_indices`.

    A group is a chromosome. One that holds most of the variants, as without a map, is divided into segments
    in file order, so that the rest can still estimate the relationships. Many small contigs are merged.
    """
    codes = genotypes.genome.encode_chromosomes(genotypes.variants["chromosome"]) * SEGMENT_COUNT
    largest = np.bincount(codes[variant_indices]).argmax()
    members = variant_indices[codes[variant_indices] == largest]
    if 2 * len(members) > len(variant_indices):
        boundaries = members[np.arange(1, SEGMENT_COUNT) * len(members) // SEGMENT_COUNT]
        indices = np.flatnonzero(codes == largest)
        codes[indices] += np.searchsorted(boundaries, indices, side="right")
    used_codes, sizes = np.unique(codes[variant_indices], return_counts=True)
    groups = np.arange(len(sizes))
    if len(sizes) > MAX_GROUPS:
        groups = np.unique((np.cumsum(sizes) - sizes) * MAX_GROUPS // sizes.sum(), return_inverse=True)[1]
    return groups[np.minimum(np.searchsorted(used_codes, codes), len(groups) - 1)].astype(np.int8)


def select_model_variants(genotypes: Genotypes, variant_indices: Integers, limit: int) -> Integers:
    """Return at most `limit` evenly spaced variants, without the sex chromosomes and the mitochondrion."""
    chromosomes = genotypes.variants["chromosome"].iloc[variant_indices]
    indices = variant_indices[~chromosomes.isin(["X", "Y", "XY", "MT"]).to_numpy()]
    return indices if len(indices) <= limit else indices[np.arange(limit) * len(indices) // limit]


@dataclass(frozen=True)
class Relatedness:
    """The excess of n r² over 1 between unlinked variants, given the covariates, and its null standard error.

    It estimates a sample's sum of squared relationships to all others: 0.25 in sibling pairs. Regression
    that ignores them inflates null chi-squares by about this times the heritability. `has_long_haplotypes`
    marks a cross, whose chromosomes are independent although its lines are siblings.
    """

    excess: float
    standard_error: float
    has_long_haplotypes: bool

    def is_above(self, threshold: float) -> bool:
        return self.has_long_haplotypes or self.excess > max(threshold, 4 * self.standard_error)


def measure_relatedness(genotypes: Genotypes, variant_indices: Integers, trait: TraitData) -> Relatedness:
    indices = select_model_variants(genotypes, variant_indices, RELATEDNESS_VARIANTS)
    projection = CovariateProjection.from_trait(trait)
    basis, degrees_of_freedom = projection.basis, projection.degrees_of_freedom
    if len(indices) < 2 or degrees_of_freedom < 2:
        return Relatedness(0.0, np.inf, False)
    calls = genotypes.read(indices).select_samples(trait.sample_indices).to_calls()
    moments, by_sample = calls.compute_moments(), calls.transpose()
    gram, projections = np.zeros((len(indices), len(indices))), np.zeros((basis.shape[1], len(indices)))
    strata = projection.strata
    stratum_sums = np.zeros((0 if strata is None else len(strata), len(indices)))
    for start in range(0, len(trait), _TILE_SAMPLES):
        tile = slice(start, start + _TILE_SAMPLES)
        centered = by_sample.take(tile).to_dense() - moments.mean.astype(np.float32)
        centered[np.isnan(centered)] = 0
        gram += centered.T @ centered
        projections += basis[tile].T.astype(np.float32) @ centered
        if strata is not None:
            np.add.at(
                stratum_sums,
                strata.indices[tile],
                centered / np.sqrt(strata.sizes[strata.indices[tile], None]),
            )
    projections = np.vstack([projections, stratum_sums])
    valid_mask = (np.square(projections).sum(axis=0) < 0.99 * gram.diagonal()) & _is_common(moments.frequency)
    gram = (gram - projections.T @ projections)[np.ix_(valid_mask, valid_mask)]
    r2 = np.square(gram) / np.outer(gram.diagonal(), gram.diagonal())
    excess = np.minimum(degrees_of_freedom * r2, MAX_CHI_SQUARE) - 1
    groups, variants = (
        assign_groups(genotypes, indices)[indices[valid_mask]],
        genotypes.variants.iloc[indices[valid_mask]],
    )
    codes, positions = pd.factorize(variants["chromosome"])[0], variants["position"].to_numpy()
    unlinked = excess[groups[:, None] < groups]
    distant = excess[(codes[:, None] == codes) & (positions[:, None] + LONG_RANGE < positions)]
    if not len(unlinked):
        return Relatedness(0.0, np.inf, False)
    has_long_haplotypes = len(distant) >= 20 and distant.mean() > MIN_LONG_RANGE_EXCESS
    return Relatedness(float(unlinked.mean()), float(np.sqrt(2 / len(unlinked))), bool(has_long_haplotypes))


def _is_common(frequency: Floats) -> np.ndarray:
    return np.minimum(frequency, 1 - frequency) >= MIN_MAF


@dataclass(frozen=True)
class RelationshipOperator:
    """K = Z Z', for the [samples, variants] matrix Z of standardised genotypes over sqrt(variant count).

    The covariates are projected out of Z, which is streamed and never stored. Vectors over samples must be
    residuals of `projection`. `groups` has the LOCO group of every variant of `genotypes`.
    """

    genotypes: Genotypes
    sample_indices: Integers
    projection: CovariateProjection
    variant_indices: Integers
    mean: Floats
    scale: Floats
    groups: Integers
    group_count: int
    threads: int

    @classmethod
    def from_trait(
        cls, genotypes: Genotypes, variant_indices: Integers, trait: TraitData, threads: int
    ) -> Self:
        limit = min(max(VARIANTS_PER_SAMPLE * len(trait), MIN_VARIANT_LIMIT), MAX_VARIANT_LIMIT)
        indices = select_model_variants(genotypes, variant_indices, limit)
        sample_mask = create_sample_mask(trait.sample_indices, genotypes.sample_count)
        moments = genotypes.compute_moments(indices, sample_mask, threads)
        variance = moments.variance * moments.called_count / len(trait)
        keep_mask = _is_common(moments.frequency) & (variance > 1e-4)
        scale = 1 / np.sqrt(variance[keep_mask] * keep_mask.sum())
        groups = assign_groups(genotypes, variant_indices)
        projection = CovariateProjection.from_trait(trait)
        return cls(
            genotypes, trait.sample_indices, projection, indices[keep_mask], moments.mean[keep_mask], scale,
            groups, int(groups.max()) + 1, threads,
        )  # fmt: skip

    @property
    def variant_groups(self) -> Integers:
        """The group of each of `variant_indices`."""
        return self.groups[self.variant_indices]

    @property
    def has_unmapped_groups(self) -> bool:
        """Whether most variants lack a position, so that the groups may not separate variants in LD."""
        return bool(np.median(self.genotypes.variants["position"].to_numpy()[self.variant_indices]) == 0)

    def select_group(self, group: int) -> Self:
        """Return the term of K that the variants of `group` contribute."""
        mask = self.variant_groups == group
        return replace(
            self, variant_indices=self.variant_indices[mask], mean=self.mean[mask], scale=self.scale[mask]
        )

    def adjust_block(self, block: Block) -> Floats:
        """Return float32 [variants, samples] allele counts, mean-imputed and without the covariates."""
        block = block.select_samples(self.sample_indices)
        counts = block.to_dense(block.compute_moments().mean)
        return self.projection.apply(counts.T).T.astype(np.float32)

    def to_dense(self) -> Floats:
        """Return K in float32."""
        matrix = np.zeros((len(self.sample_indices),) * 2, np.float32)
        for values in self.genotypes.map_blocks(
            lambda block, chunk: self.adjust_block(block) * self.scale[chunk, None].astype(np.float32),
            self.variant_indices,
            self.threads,
        ):
            matrix += values.T @ values
        return matrix

    def correlate(self, values: Floats) -> Floats:
        """Return Z' values."""
        matrix = self._pad(values)
        products = self.genotypes.map_blocks(
            lambda block, chunk: self._correlate_block(block, chunk, matrix),
            self.variant_indices,
            self.threads,
        )
        return np.concatenate([values[:0], *products])

    def multiply(self, values: Floats, excluded_groups: Integers | None = None) -> Floats:
        """Return K values. Column j omits the variants of `excluded_groups[j]`."""
        matrix, variant_groups = self._pad(values), self.variant_groups

        def multiply_block(block: Block, chunk: slice) -> Floats:
            effects = self._correlate_block(block, chunk, matrix)
            if excluded_groups is not None:
                effects *= variant_groups[chunk, None] != excluded_groups
            return self._score_block(block, self.mean[chunk], effects * self.scale[chunk, None])

        total = np.zeros(matrix.values.shape)
        for scores in self.genotypes.map_blocks(multiply_block, self.variant_indices, self.threads):
            total += scores
        return self.projection.apply(total[self.sample_indices])

    def predict_by_group(self, effects: Floats) -> Floats:
        """Return [samples, groups]: each group's score from `effects` per allele."""
        scores = np.zeros((self.genotypes.sample_count, self.group_count))
        for group in range(self.group_count):
            offsets = np.flatnonzero(self.variant_groups == group)

            def score_block(block: Block, chunk: slice, offsets: Integers = offsets) -> Floats:
                return self._score_block(block, self.mean[offsets[chunk]], effects[offsets[chunk], None])

            for values in self.genotypes.map_blocks(score_block, self.variant_indices[offsets], self.threads):
                scores[:, group] += values[:, 0]
        return self.projection.apply(scores[self.sample_indices])

    def _pad(self, values: Floats) -> QuantizedMatrix:
        padded = np.zeros((self.genotypes.sample_count, values.shape[1]))
        padded[self.sample_indices] = values
        return QuantizedMatrix(padded)

    def _correlate_block(self, block: Block, chunk: slice, matrix: QuantizedMatrix) -> Floats:
        return impute_sums(*block.compute_sums(matrix), self.mean[chunk]) * self.scale[chunk, None]

    @staticmethod
    def _score_block(block: Block, mean: Floats, effects: Floats) -> Floats:
        centered = np.column_stack([_DOSAGES - mean[:, None], np.zeros(len(mean))])
        return block.compute_scores(centered[:, :, None] * effects[:, None, :])

"""The R² that each of three incorrect analyses would have claimed on the user's own data.

This package deliberately reads target outcomes. None of its results is used to fit a score.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.linalg import lapack, solve_triangular

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import create_info
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Block, Moments, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.intrinsics import LANES
from prsflow.domain.result_schemas import SCHEMAS
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TraitData
from prsflow.gwas.scan import compute_sum_of_squares, create_sample_mask, create_sample_selector, impute_sums
from prsflow.stats.linalg import orthonormalize_covariates
from prsflow.stats.regression import residualize_outcome


@dataclass(frozen=True)
class TraitResiduals:
    """`values` have mean 0 and sum of squares 1, and belong to the cohort's samples in `sample_mask`."""

    name: str
    sample_mask: Mask
    values: Floats
    seed: int

    def __len__(self) -> int:
        return len(self.values)

    def generate_permutations(self, permutation_indices: range) -> Floats:
        """Return [cohort samples, permutations], zero outside `sample_mask`. Index 0 is the identity."""
        permutations = np.zeros((len(permutation_indices), len(self.sample_mask)))
        for row, index in zip(permutations, permutation_indices, strict=True):
            stream = create_random_stream(self.seed, "pitfalls", self.name, index)
            row[self.sample_mask] = stream.permutation(self.values) if index else self.values
        return permutations.T


def compute_trait_residuals(trait: TraitData, cohort_size: int, seed: int) -> TraitResiduals | None:
    """Return least-squares residuals, or martingale residuals for a survival trait; None if all are zero."""
    values, _ = residualize_outcome(trait.outcome, trait.covariates, trait.strata)
    norm = np.linalg.norm(values)
    sample_mask = create_sample_mask(trait.sample_indices, cohort_size)
    return TraitResiduals(trait.name, sample_mask, values / norm, seed) if norm > 0 else None


PERMUTATION_BUDGET = 2**20  # Samples times permutations, within the two bounds below.
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 2 * LANES, 16 * LANES
MIN_SPLIT_SAMPLES = 10
CHUNK_SAMPLES = 4096  # The samples that are summed in float32.
MIN_VARIANCE = 1e-7  # A smaller variance is the rounding error of a constant dosage.
MIN_PIVOT = 1e-5  # A variant with a smaller residual variance is collinear with the others.


@dataclass(frozen=True)
class JointRegression:
    """The linearly independent variants, their centred norms, and their correlations' Cholesky factor."""

    independent_indices: Integers
    norms: Floats
    cholesky_factor: Floats

    @classmethod
    def from_gram(cls, gram: Floats) -> JointRegression:
        """Factorise the Gram matrix of an intercept and the variants."""
        centered = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / gram[0, 0]
        polymorphic_indices = np.flatnonzero(centered.diagonal() > MIN_VARIANCE * gram[0, 0])
        norms = np.sqrt(centered.diagonal()[polymorphic_indices])
        correlations = centered[np.ix_(polymorphic_indices, polymorphic_indices)] / np.outer(norms, norms)
        factor, pivots, rank, _ = lapack.dpstrf(correlations, tol=MIN_PIVOT, lower=True)
        order = pivots[:rank] - 1
        return cls(polymorphic_indices[order], norms[order], factor[:rank, :rank])

    def compute_r2(self, sums: Floats) -> Floats:
        """Return the R² of each column of Y, given `sums` = G'Y. Each has mean 0 and sum of squares 1."""
        correlations = sums[self.independent_indices] / self.norms[:, None]
        return (solve_triangular(self.cholesky_factor, correlations, lower=True) ** 2).sum(axis=0)


class FixedVariants:
    """Genotypes held in memory, with their Gram matrix over the union of the samples of `traits`."""

    def __init__(
        self, genotypes: Genotypes, variant_indices: Integers, traits: Sequence[TraitResiduals], threads: int
    ) -> None:
        self.blocks = list(genotypes.map_blocks(lambda block, _: block, variant_indices, threads))
        self.union_mask = np.any([trait.sample_mask for trait in traits], axis=0)
        self.means = _compute_moments(self.blocks, self.union_mask).mean
        self.gram = self._compute_gram(np.flatnonzero(self.union_mask), threads)

    def compute_r2(self, trait: TraitResiduals, is_target: Mask) -> Floats:
        """Return the in-sample, overlap and held-out R² as [3, permutations]. Column 0 is not permuted."""
        analysis = _TraitAnalysis(self, trait, is_target)
        permutation_count = int(np.clip(PERMUTATION_BUDGET // len(trait), MIN_PERMUTATIONS, MAX_PERMUTATIONS))
        results = [analysis.compute_r2(trait.generate_permutations(range(1)), precise=True)]
        for start in range(1, permutation_count, LANES):
            permutations = trait.generate_permutations(range(start, start + LANES))
            results.append(analysis.compute_r2(permutations, precise=False))
        return np.hstack(results)

    def build_joint_regression(self, sample_mask: Mask) -> JointRegression:
        excluded_indices = np.flatnonzero(self.union_mask & ~sample_mask)
        if len(excluded_indices) < sample_mask.sum():
            return JointRegression.from_gram(self.gram - self._compute_gram(excluded_indices, threads=1))
        return JointRegression.from_gram(self._compute_gram(np.flatnonzero(sample_mask), threads=1))

    def _compute_gram(self, sample_indices: Integers, threads: int) -> Floats:
        """Return A'A over `sample_indices`, where A is an intercept and the mean-imputed allele counts.

        Each variant's rounded mean is subtracted, which keeps most float32 sums exact.
        """
        block_means = np.split(self.means, np.cumsum([len(block) for block in self.blocks])[:-1])
        selectors = [create_sample_selector(block) for block in self.blocks if len(sample_indices)]

        def multiply_chunk(chunk: Integers) -> Floats:
            counts = [
                select(chunk).to_dense(means) for select, means in zip(selectors, block_means, strict=True)
            ]
            design = np.vstack([np.ones(len(chunk), np.float32), *counts])
            design[1:] -= np.rint(self.means).astype(np.float32)[:, None]
            return design @ design.T

        starts = range(0, len(sample_indices), CHUNK_SAMPLES)
        chunks = [sample_indices[start : start + CHUNK_SAMPLES] for start in starts]
        return sum(map_ordered(multiply_chunk, chunks, threads), np.zeros((len(self.means) + 1,) * 2))


class _TraitAnalysis:
    """The values that all permutations of a trait have in common."""

    def __init__(self, variants: FixedVariants, trait: TraitResiduals, is_target: Mask) -> None:
        self.variants, self.regression = variants, variants.build_joint_regression(trait.sample_mask)
        self.target_mask, training_mask = trait.sample_mask & is_target, trait.sample_mask & ~is_target
        self.moments = _compute_moments(variants.blocks, trait.sample_mask)
        self.training_moments = _compute_moments(variants.blocks, training_mask)
        self.is_split = min(self.target_mask.sum(), training_mask.sum()) >= MIN_SPLIT_SAMPLES
        self.target_blocks = [
            block.select_samples(self.target_mask) for block in variants.blocks if self.is_split
        ]

    def compute_r2(self, outcomes: Floats, precise: bool) -> Floats:
        sums = _compute_sums(self.variants.blocks, QuantizedMatrix(outcomes, precise=precise))
        r2 = np.full((3, outcomes.shape[1]), np.nan)
        r2[0] = self.regression.compute_r2(impute_sums(sums[0], sums[1], self.variants.means))
        if self.is_split:
            target_outcomes = outcomes[self.target_mask]
            target_sums = _compute_sums(self.target_blocks, QuantizedMatrix(target_outcomes, precise=precise))
            training_totals = -target_outcomes.sum(axis=0)  # The total over all samples is zero.
            overlap = self._score_target(sums, np.zeros_like(training_totals), self.moments, precise)
            held_out = self._score_target(sums - target_sums, training_totals, self.training_moments, precise)
            r2[1:] = [
                _compute_squared_correlations(scores, target_outcomes) for scores in (overlap, held_out)
            ]
        return r2

    def _score_target(self, sums: Floats, outcome_totals: Floats, moments: Moments, precise: bool) -> Floats:
        """Score the target with the marginal slopes in the samples that the arguments summarise."""
        means = moments.mean
        centered_sums = impute_sums(sums[0], sums[1], means) - np.outer(means, outcome_totals)
        slopes = np.nan_to_num(centered_sums / compute_sum_of_squares(moments)[:, None])
        counts_by_code = np.column_stack([np.tile([0, 1, 2], (len(means), 1)), means])
        block_ends = np.cumsum([len(block) for block in self.target_blocks])
        block_weights = np.split(counts_by_code[:, :, None] * slopes[:, None], block_ends[:-1])
        pairs = zip(self.target_blocks, block_weights, strict=True)
        return np.sum([block.compute_scores(weights, precise) for block, weights in pairs], axis=0)


def _compute_moments(blocks: Sequence[Block], sample_mask: Mask) -> Moments:
    block_moments = [block.compute_moments(sample_mask) for block in blocks]
    return Moments(
        *np.hstack(
            [[moments.called_count, moments.total, moments.sum_of_squares] for moments in block_moments]
        )
    )


def _compute_sums(blocks: Sequence[Block], outcomes: QuantizedMatrix) -> Floats:
    """Return [2, variants, columns]: the sums over called genotypes, and over missing genotypes."""
    return np.concatenate([block.compute_sums(outcomes) for block in blocks], axis=1)


def _compute_squared_correlations(first: Floats, second: Floats) -> Floats:
    """Return the r² of each pair of corresponding columns; NaN if either is constant."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    with np.errstate(invalid="ignore"):
        return (first * second).sum(axis=0) ** 2 / ((first**2).sum(axis=0) * (second**2).sum(axis=0))


TOP_VARIANT_COUNT = 10
PRODUCT_BUDGET = 2**33  # Genotype calls times permutations that take about 50 ms.
MAX_SELECTION_PERMUTATIONS = 32
TRAITS_PER_PASS = 32  # Bounds the memory of the permutation matrix at 500,000 samples.


def compute_top_variant_r2(
    genotypes: Genotypes, variant_indices: Integers, traits: Sequence[TraitResiduals], threads: int
) -> list[tuple[Floats, int]]:
    """Return, per trait, the R² of each permutation on its top variants, and the count of those variants.

    Each permutation needs a GWAS, so there are few. The R² is a sum of extreme values, and varies by only
    about 10% between permutations.
    """
    batches = [traits[start : start + TRAITS_PER_PASS] for start in range(0, len(traits), TRAITS_PER_PASS)]
    return [result for batch in batches for result in _run_pass(genotypes, variant_indices, batch, threads)]


def _run_pass(
    genotypes: Genotypes, variant_indices: Integers, traits: Sequence[TraitResiduals], threads: int
) -> list[tuple[Floats, int]]:
    column_budget = max(LANES, PRODUCT_BUDGET // (len(variant_indices) * genotypes.sample_count))
    permutation_count = int(np.clip(column_budget // len(traits), 2, MAX_SELECTION_PERMUTATIONS))
    permutations = np.hstack([trait.generate_permutations(range(permutation_count)) for trait in traits])
    top_indices = _find_top_variants(
        genotypes, variant_indices, traits, QuantizedMatrix(permutations), threads
    )

    def compute_r2(column: int) -> float:
        sample_mask = traits[column // permutation_count].sample_mask
        block = genotypes.read(top_indices[column])
        design = block.to_dense(block.compute_moments(sample_mask).mean).T[sample_mask].astype(float)
        return float(((permutations[sample_mask, column] @ orthonormalize_covariates(design)) ** 2).sum())

    r2 = list(map_ordered(compute_r2, range(permutations.shape[1]), threads))
    return [(trait_r2, top_indices.shape[1]) for trait_r2 in np.reshape(r2, (len(traits), permutation_count))]


def _find_top_variants(
    genotypes: Genotypes,
    variant_indices: Integers,
    traits: Sequence[TraitResiduals],
    permutations: QuantizedMatrix,
    threads: int,
) -> Integers:
    """Return the ascending indices of the variants with the largest r² with each column of `permutations`."""
    permutation_count = permutations.values.shape[1] // len(traits)

    def scan_block(block: Block, chunk: slice) -> tuple[Floats, Integers]:
        called_sums, missing_sums = block.compute_sums(permutations)
        r2 = np.empty_like(called_sums)
        for trait_index, trait in enumerate(traits):
            columns = slice(trait_index * permutation_count, (trait_index + 1) * permutation_count)
            moments = block.compute_moments(trait.sample_mask)
            sums = impute_sums(called_sums[:, columns], missing_sums[:, columns], moments.mean)
            r2[:, columns] = sums**2 / compute_sum_of_squares(moments)[:, None]
        return _select_top(np.nan_to_num(r2.T, nan=-1), np.broadcast_to(variant_indices[chunk], r2.T.shape))

    block_r2, block_indices = zip(*genotypes.map_blocks(scan_block, variant_indices, threads), strict=True)
    return _select_top(np.hstack(block_r2), np.hstack(block_indices))[1]


def _select_top(r2: Floats, variant_indices: Integers) -> tuple[Floats, Integers]:
    count = min(TOP_VARIANT_COUNT, r2.shape[1])
    offsets = np.sort(np.argpartition(-r2, count - 1, axis=1)[:, :count], axis=1)
    return np.take_along_axis(r2, offsets, axis=1), np.take_along_axis(variant_indices, offsets, axis=1)


MAX_VARIANTS = 1000
SAMPLES_PER_VARIANT = 10
MIN_SAMPLES = 20


def audit_pitfalls(
    genotypes: Genotypes,
    variant_indices: Integers,
    traits: Sequence[TraitData],
    is_target: Mask,
    seed: int,
    threads: int,
) -> ResultTables:
    """Return the `pitfalls` table: the analyses in_sample, winners_curse, overlap and held_out per trait.

    `traits` include the target samples. `expected_under_null` is the mean R² over permutations of the trait.
    """
    eligible_traits = [trait for trait in traits if len(trait) >= MIN_SAMPLES and len(variant_indices)]
    compute_residuals = partial(compute_trait_residuals, cohort_size=genotypes.sample_count, seed=seed)
    residuals = [
        trait for trait in map_ordered(compute_residuals, eligible_traits, threads) if trait is not None
    ]
    with limit_blas_threads():
        rows = (
            list(_iter_rows(genotypes, variant_indices, residuals, is_target, threads)) if residuals else []
        )
    audited_names = {trait.name for trait in residuals}
    diagnostics = [
        create_info(
            "pitfall_audit_skipped",
            "The pitfall audit was skipped. It requires {min_samples} samples, a variant that passes quality "
            "control, and a trait that is not constant given the covariates.",
            trait=trait.name,
            min_samples=MIN_SAMPLES,
        )
        for trait in traits
        if trait.name not in audited_names
    ]
    template = "The pitfall audit ignores `sample_weights`: its R2 values describe the unweighted sample."
    diagnostics += [
        create_info("pitfall_audit_unweighted", template, trait=trait.name)
        for trait in traits
        if trait.name in audited_names and trait.sample_weights is not None
    ]
    return ResultTables(*diagnostics, pitfalls=pd.DataFrame(rows, columns=list(SCHEMAS["pitfalls"].columns)))


def _iter_rows(
    genotypes: Genotypes,
    variant_indices: Integers,
    traits: Sequence[TraitResiduals],
    is_target: Mask,
    threads: int,
) -> Iterator[tuple[str, str, float, float, int, int]]:
    variant_counts = [
        min(len(variant_indices), len(trait) // SAMPLES_PER_VARIANT, MAX_VARIANTS) for trait in traits
    ]
    fixed_r2: dict[str, Floats] = {}
    for variant_count in sorted(set(variant_counts)):
        batch = [trait for trait, count in zip(traits, variant_counts, strict=True) if count == variant_count]
        offsets = np.rint(np.linspace(0, len(variant_indices) - 1, variant_count)).astype(np.int64)
        variants = FixedVariants(genotypes, variant_indices[offsets], batch, threads)
        batch_r2 = map_ordered(partial(variants.compute_r2, is_target=is_target), batch, threads)
        fixed_r2 |= zip([trait.name for trait in batch], batch_r2, strict=True)
        del variants  # Release its genotypes before more are read.
    top_results = compute_top_variant_r2(genotypes, variant_indices, traits, threads)
    for trait, fixed_count, (top_r2, top_count) in zip(traits, variant_counts, top_results, strict=True):
        in_sample_r2, overlap_r2, held_out_r2 = fixed_r2[trait.name]
        target_count = int(is_target[trait.sample_mask].sum())
        for analysis, r2, sample_count, variant_count in (
            ("in_sample", in_sample_r2, len(trait), fixed_count),
            ("winners_curse", top_r2, len(trait), top_count),
            ("overlap", overlap_r2, target_count, fixed_count),
            ("held_out", held_out_r2, target_count, fixed_count),
        ):
            yield trait.name, analysis, r2[0], float(r2[1:].mean()), sample_count, variant_count

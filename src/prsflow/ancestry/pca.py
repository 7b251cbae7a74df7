"""Principal components of LD-pruned variants, by randomised block Krylov iteration (Musco and Musco 2015).

A genotype is standardized as (g - 2p) / sqrt(2p(1 - p)), and a missing call is 0. Products use double
precision: in single precision, PCs and every later result would differ by 1e-6 between library builds.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Block, Calls, QuantizedMatrix, concat_blocks
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.intrinsics import LANES
from prsflow.qc import GenotypeCounts, thin_evenly
from prsflow.relatedness.families import draw_samples

MAX_PC_VARIANTS = 50_000
_MAX_R2 = 0.2
_MAX_SAMPLES = 768
_WINDOW_VARIANTS = 128


def read_calls(
    genotypes: Genotypes, variant_indices: Integers, sample_indices: Integers, threads: int
) -> Calls:
    """Read a subset of variants and samples into memory. Dosages are rounded."""
    blocks = genotypes.map_blocks(
        lambda block, _: block.to_calls().select_samples(sample_indices), variant_indices, threads
    )
    return concat_blocks(list(blocks)).to_calls()


def prune_variants(
    genotypes: Genotypes, counts: GenotypeCounts, sample_indices: Integers, *, seed: int, threads: int
) -> Integers:
    """Greedily keep each variant of `counts` with r2 <= 0.2 to at least the last 128 retained variants."""
    variant_indices = thin_evenly(_select_candidates(genotypes, counts), MAX_PC_VARIANTS)
    if not len(variant_indices):
        return variant_indices
    rng = create_random_stream(seed, "pruning")
    subset = np.sort(draw_samples(genotypes.samples["IID"], sample_indices, _MAX_SAMPLES, rng))
    calls = read_calls(genotypes, variant_indices, subset, threads)
    max_r = np.sqrt(max(_MAX_R2, 16 / len(subset)))  # With few samples, sampling noise exceeds _MAX_R2.
    previous_vectors = np.empty((0, len(subset)), np.float32)
    keep_masks = []
    with limit_blas_threads():
        for start in range(0, len(variant_indices), _WINDOW_VARIANTS):
            vectors = _to_unit_vectors(calls.take(slice(start, start + _WINDOW_VARIANTS)))
            keep_masks.append(_prune_window(vectors, previous_vectors, max_r))
            previous_vectors = np.concatenate([previous_vectors, vectors[keep_masks[-1]]])[-_WINDOW_VARIANTS:]
    return variant_indices[np.concatenate(keep_masks)]


def _select_candidates(genotypes: Genotypes, counts: GenotypeCounts) -> Integers:
    """Exclude long-range LD regions, then MAF < 0.05. A filter that would retain under 10% is skipped."""
    variants = genotypes.variants.take(counts.variant_indices)
    long_range_mask = genotypes.genome.is_in_long_range_ld(variants["chromosome"], variants["position"])
    keep_mask = np.ones(len(variants), bool)
    for mask in (~long_range_mask, counts.minor_allele_frequency >= 0.05):
        if np.count_nonzero(keep_mask & mask) >= 0.1 * np.count_nonzero(keep_mask):
            keep_mask &= mask
    return counts.variant_indices[keep_mask]


def _to_unit_vectors(calls: Calls) -> Floats:
    moments = calls.compute_moments()
    vectors = calls.to_dense(moments.mean)
    vectors -= moments.mean[:, None].astype(np.float32)
    vectors /= np.sqrt(np.maximum(moments.variance * moments.called_count, 1e-6))[:, None].astype(np.float32)
    return vectors


def _prune_window(vectors: Floats, previous_vectors: Floats, max_r: float) -> Mask:
    keep_mask = np.abs(vectors @ previous_vectors.T).max(axis=1, initial=0) <= max_r
    candidate_indices = np.flatnonzero(keep_mask)
    candidates = vectors[candidate_indices]
    is_correlated = np.triu(np.abs(candidates @ candidates.T) > max_r, 1)
    for candidate in np.flatnonzero(is_correlated.any(axis=1)):
        if keep_mask[candidate_indices[candidate]]:
            keep_mask[candidate_indices[is_correlated[candidate]]] = False
    return keep_mask


MAX_FITTED_SAMPLES = 25_000
_ITERATION_COUNT = 9
_CHUNK_VARIANTS = 2048


@dataclass(frozen=True)
class PCAModel:
    """A fitted PCA, which holds nothing about any one sample and can project new samples.

    `variant_indices` refer to the genotypes of the fit, and `frequencies` are of their counted alleles.
    `loadings` is [variants, components], with orthonormal columns. `shrinkage` is each component's
    out-of-sample shrinkage factor. `scale` makes a PC's variance about its fraction of the total variance.
    """

    variant_indices: Integers
    frequencies: Floats
    loadings: Floats
    shrinkage: Floats
    scale: float

    def project(
        self, genotypes: Genotypes, *, threads: int, variant_indices: Integers | None = None
    ) -> Floats:
        """Return [samples, components] PCs of new samples, on the scale of the fitted samples.

        Args:
            genotypes: Genotypes that count the same allele of each variant as those of the fit.
            threads: The number of threads, on which the result does not depend.
            variant_indices: The ascending index in `genotypes` of each of the model's variants, if its
                variant table differs from that of the fit.
        """
        variant_indices = self.variant_indices if variant_indices is None else variant_indices
        if len(variant_indices) != len(self.loadings):
            raise ValueError(
                f"`variant_indices` has length {len(variant_indices):,}; expected {len(self.loadings):,}."
            )
        return self._multiply_loadings(genotypes, variant_indices, threads) / self.shrinkage * self.scale

    def _multiply_loadings(self, genotypes: Genotypes, variant_indices: Integers, threads: int) -> Floats:
        """Return X' loadings divided by each sample's call rate, or missing calls would bias it to 0."""

        def multiply_block(block: Block, chunk: slice) -> Floats:
            by_code = _expand_loadings(self.loadings[chunk], self.frequencies[chunk])
            is_called = np.broadcast_to(np.array([[1.0], [1.0], [1.0], [0.0]]), (len(block), 4, 1))
            return block.to_calls().compute_scores(np.concatenate([by_code, is_called], axis=2), precise=True)

        sums = sum(genotypes.map_blocks(multiply_block, variant_indices, threads), np.zeros((1, 1)))
        return sums[:, :-1] * len(variant_indices) / np.maximum(sums[:, -1:], 1)

    def _correct_shrinkage(
        self, values: Floats, fitted_indices: Integers, pairs: pd.DataFrame | None
    ) -> Floats:
        """Rescale the samples that were not fitted.

        A fraction 1 - shrinkage of a fitted sample's PC is overfitting. A relative inherits twice the kinship
        of that, which is subtracted before rescaling, so that a duplicate has the PCs of the original.
        """
        fitted_mask = np.isin(np.arange(len(values)), fitted_indices)
        inherited = np.zeros_like(values)
        if pairs is not None:
            first, second, kinship = (pairs[name].to_numpy() for name in ("first", "second", "kinship"))
            for samples, relatives in ((first, second), (second, first)):
                mask = fitted_mask[relatives] & ~fitted_mask[samples]
                np.add.at(inherited, samples[mask], 2 * kinship[mask, None] * values[relatives[mask]])
        corrected = (values - (1 - self.shrinkage) * inherited) / self.shrinkage
        return np.where(fitted_mask[:, None], values, corrected)


@dataclass(frozen=True)
class PrincipalComponents:
    """`values` is [samples, components], with NaN for the samples that were not requested.

    `uncorrected_values` omits the correction for shrinkage, which depends on who was fitted.
    """

    values: Floats
    variance_fractions: Floats
    fitted_indices: Integers
    model: PCAModel
    uncorrected_values: Floats


def compute_principal_components(
    genotypes: Genotypes,
    variant_indices: Integers,
    sample_indices: Integers,
    *,
    component_count: int,
    unrelated_indices: Integers | None = None,
    pairs: pd.DataFrame | None = None,
    seed: int,
    threads: int,
) -> PrincipalComponents:
    """Fit up to `component_count` PCs on a subset of `unrelated_indices`, and project `sample_indices`.

    Each PC's largest loading is positive. `pairs` holds the related pairs, as in `Kinship`.
    """
    rng = create_random_stream(seed, "pca")
    candidate_indices = sample_indices if unrelated_indices is None else unrelated_indices
    fitted_indices = np.sort(
        draw_samples(genotypes.samples["IID"], candidate_indices, MAX_FITTED_SAMPLES, rng)
    )
    matrix = _StandardizedMatrix(read_calls(genotypes, variant_indices, fitted_indices, threads), threads)
    with limit_blas_threads():
        loadings, eigenvalues, shrinkage = _fit_components(matrix, component_count, rng)
    total_squares = max(matrix.sum_of_squares, 1)
    scale = float(np.sqrt(len(fitted_indices) / total_squares))
    model = PCAModel(variant_indices, matrix.frequencies, loadings, shrinkage, scale)
    products = np.full((genotypes.sample_count, len(eigenvalues)), np.nan)
    products[sample_indices] = model._multiply_loadings(genotypes, variant_indices, threads)[sample_indices]
    values = model._correct_shrinkage(products, fitted_indices, pairs) * scale
    return PrincipalComponents(values, eigenvalues / total_squares, fitted_indices, model, products * scale)


def _compute_inverse_sd(frequencies: Floats) -> Floats:
    """Return 1 / sqrt(2p(1 - p)), or 0 for a monomorphic variant."""
    standard_deviation = np.sqrt(2 * frequencies * (1 - frequencies))
    return np.divide(1, standard_deviation, out=np.zeros(len(frequencies)), where=standard_deviation > 0)


def _expand_loadings(loadings: Floats, frequencies: Floats) -> Floats:
    """Return [variants, 4, components]: the contribution of 0, 1 and 2 copies, and of a missing call."""
    centered = np.array([0, 1, 2, 0]) - np.outer(2 * frequencies, [1, 1, 1, 0])
    standardized = centered * _compute_inverse_sd(frequencies)[:, None]
    return standardized[:, :, None] * loadings[:, None, :]


class _StandardizedMatrix:
    """The standardized [variants, samples] matrix X, which is multiplied without unpacking the calls."""

    def __init__(self, calls: Calls, threads: int) -> None:
        self.calls, self.threads = calls, threads
        moments = calls.compute_moments()
        self.means, self.frequencies = moments.mean, moments.frequency
        self.inverse_sd = _compute_inverse_sd(self.frequencies)
        self.sum_of_squares = float(np.sum(moments.variance * moments.called_count * self.inverse_sd**2))
        starts = range(0, len(calls), _CHUNK_VARIANTS)
        self.chunks = [slice(start, start + _CHUNK_VARIANTS) for start in starts]

    def multiply_transposed(self, loadings: Floats) -> Floats:
        """Return X' loadings."""

        def multiply_chunk(chunk: slice) -> Floats:
            by_code = _expand_loadings(loadings[chunk], self.frequencies[chunk])
            return self.calls.take(chunk).compute_scores(by_code, precise=True)

        products = map_ordered(multiply_chunk, self.chunks, self.threads)
        return sum(products, np.zeros((self.calls.sample_count, loadings.shape[1])))

    def multiply(self, scores: Floats) -> Floats:
        """Return X scores."""
        quantized, totals = QuantizedMatrix(scores, precise=True), scores.sum(axis=0)

        def multiply_chunk(chunk: slice) -> Floats:
            called_sums, missing_sums = self.calls.take(chunk).compute_sums(quantized)
            centered_sums = called_sums - self.means[chunk, None] * (totals - missing_sums)
            return centered_sums * self.inverse_sd[chunk, None]

        return np.concatenate(list(map_ordered(multiply_chunk, self.chunks, self.threads)))


def _fit_components(
    matrix: _StandardizedMatrix, component_count: int, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Return the leading eigenvectors and eigenvalues of XX', and the shrinkage factor of each."""
    variant_count, block_size = len(matrix.calls), LANES * -(-(component_count + 6) // LANES)
    basis, score_blocks = np.empty((variant_count, 0)), []
    directions: Floats = rng.standard_normal((variant_count, block_size))
    for iteration in range(_ITERATION_COUNT):
        block = _orthonormalize_block(directions, basis, 1e-4 * matrix.calls.sample_count if iteration else 0)
        if not block.shape[1]:
            break
        basis = np.hstack([basis, block])
        score_blocks.append(matrix.multiply_transposed(block))
        if iteration < _ITERATION_COUNT - 1:
            directions = matrix.multiply(score_blocks[-1])
        if iteration == 0:
            probes, images = block, directions
    scores = np.hstack(score_blocks)
    eigenvalues, rotation = np.linalg.eigh(scores.T @ scores)
    leading = np.flatnonzero(eigenvalues > 1e-8 * max(eigenvalues[-1], 1))[::-1][:component_count]
    loadings, eigenvalues = basis @ rotation[:, leading], eigenvalues[leading]
    loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(len(leading))])
    residual_probes = probes - loadings @ (loadings.T @ probes)
    residual_images = images - loadings @ (loadings.T @ images)
    moment_ratio = np.sum(residual_images**2) / max(np.sum(residual_images * residual_probes), 1e-9)
    return loadings, eigenvalues, _estimate_shrinkage(eigenvalues, matrix, moment_ratio)


def _orthonormalize_block(directions: Floats, basis: Floats, tolerance: float) -> Floats:
    """Return an orthonormal basis of the component of `directions` that is orthogonal to `basis`.

    With few samples or variants the Krylov space is exhausted: singular values up to `tolerance` are dropped.
    """
    for threshold in (tolerance, 0.5):  # The second pass removes the rounding error of the first.
        residuals = directions - basis @ (basis.T @ directions)
        vectors, singular_values, _ = np.linalg.svd(residuals, full_matrices=False)
        directions = vectors[:, singular_values > threshold]
    return directions


def _estimate_shrinkage(eigenvalues: Floats, matrix: _StandardizedMatrix, moment_ratio: float) -> Floats:
    """Return the scale of a new sample's PC relative to a fitted sample's (Lee, Zou and Wright 2010).

    With g independent variants per sample, a population eigenvalue l, in units of the noise, is observed as
    l + g l / (l - 1), and projections shrink by (l - 1) / (l - 1 + g). Residual LD lowers g, so it is
    estimated from the remaining eigenvalues, for which `moment_ratio` = E[l^2] / E[l] = E[l] (1 + 1/g).
    """
    dimension = matrix.calls.sample_count - 1
    residual_dimension = dimension - len(eigenvalues)
    residual_squares = matrix.sum_of_squares - eigenvalues.sum()
    if residual_dimension < 1 or residual_squares < 1e-6 * matrix.sum_of_squares:
        return np.ones(len(eigenvalues))
    # The largest noise eigenvalues are among the PCs. They are added back, or they would appear to be signal.
    residual_mean = residual_squares / residual_dimension
    bulk_edge = (np.sqrt(residual_mean) + np.sqrt(np.maximum(moment_ratio - residual_mean, 0))) ** 2
    noise = np.minimum(eigenvalues, bulk_edge)
    mean = (residual_squares + noise.sum()) / dimension
    mean_square = (residual_squares * moment_ratio + noise @ noise) / dimension
    aspect_ratio = 1 / max(mean_square / mean**2 - 1, dimension / len(matrix.calls))
    observed = np.maximum(eigenvalues / mean * aspect_ratio, (1 + np.sqrt(aspect_ratio)) ** 2)
    half_sum = (observed + 1 - aspect_ratio) / 2
    excess = half_sum + np.sqrt(np.maximum(half_sum**2 - observed, 0)) - 1
    return excess / (excess + aspect_ratio)

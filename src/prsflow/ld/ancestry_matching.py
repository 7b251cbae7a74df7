"""Select the samples whose ancestry matches a GWAS, from its allele frequencies alone."""

from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import limit_blas_threads
from prsflow.domain.genotypes.dataset import Genotypes

MAX_MARKERS = 4_000
MIN_MARKERS = 200
MAX_PCA_SAMPLES = 2_000
MAX_AXES = 6
MIN_FREQUENCY = 0.05
# Distances are on the scale of Hudson's Fst, which is about 0.1 between continents.
MIN_DISPLACEMENT = 5e-4
ANCESTRY_RADIUS = 0.01
MAX_SELECTED_FRACTION = 0.95


@dataclass(frozen=True)
class AncestryMatch:
    """The samples nearest to a GWAS, and the Fst between their allele frequencies and its own."""

    sample_indices: Integers
    fst: float


def select_markers(variant_indices: Integers, frequency: Floats) -> Integers:
    """Return the offsets of evenly spaced variants that have a frequency."""
    offsets = np.flatnonzero(~np.isnan(frequency))
    offsets = offsets[np.argsort(variant_indices[offsets])]
    return offsets[:: max(-(-len(offsets) // MAX_MARKERS), 1)]


def match_ancestry(
    genotypes: Genotypes, sample_indices: Integers, variant_indices: Integers, frequency: Floats, threads: int
) -> AncestryMatch:
    """Return those of `sample_indices` that match the GWAS's `frequency` at the ascending `variant_indices`.

    The samples and the GWAS are placed on the samples' leading PCs. All are returned if they are of one
    ancestry, or if the GWAS is itself a similar mixture.
    """
    pool = genotypes.select_samples(sample_indices)
    mean, scale = _compute_standardization(pool, variant_indices, threads)
    marker_count = max(int(np.count_nonzero(scale)), 1)
    with limit_blas_threads():
        loadings = _fit_axes(pool, variant_indices, mean, scale, threads)
        # The division makes a squared distance an Fst.
        position = ((2 * frequency - mean) * scale) @ loadings / np.sqrt(4 * marker_count)
        is_selected = np.ones(len(sample_indices), bool)
        if position @ position > MIN_DISPLACEMENT:
            coordinates = _project_samples(pool, variant_indices, mean, scale[:, None] * loadings, threads)
            offsets = coordinates / np.sqrt(4 * marker_count) - position
            distances = np.linalg.norm(offsets, axis=1)
            is_near = distances <= np.quantile(distances, 0.01) + np.sqrt(ANCESTRY_RADIUS)
            displacement = np.linalg.norm(offsets[is_near].mean(axis=0))
            gain = position @ position - displacement**2
            if is_near.mean() < MAX_SELECTED_FRACTION and gain > MIN_DISPLACEMENT:
                is_selected = is_near
    moments = pool.compute_moments(variant_indices, is_selected, threads)
    return AncestryMatch(
        sample_indices[is_selected], _estimate_fst(moments.frequency, moments.called_count, frequency)
    )


def locate_in_pcs(
    genotypes: Genotypes,
    sample_indices: Integers,
    pcs: Floats,
    variant_indices: Integers,
    frequency: Floats,
    threads: int,
) -> Floats:
    """Return the PC coordinates at which the samples' expected allele frequencies best fit `frequency`."""
    pool, center = genotypes.select_samples(sample_indices), pcs[sample_indices].mean(axis=0)
    mean, scale = _compute_standardization(pool, variant_indices, threads)
    with limit_blas_threads():
        inverse = np.linalg.pinv(pcs[sample_indices] - center).T
        blocks = pool.map_blocks(
            lambda block, chunk: (block.to_dense(mean[chunk]) - mean[chunk, None]) @ inverse,
            variant_indices,
            threads,
        )
        slopes = np.concatenate(list(blocks)) * scale[:, None]
        return center + np.linalg.lstsq(slopes, (2 * frequency - mean) * scale)[0]


def _compute_standardization(
    genotypes: Genotypes, variant_indices: Integers, threads: int
) -> tuple[Floats, Floats]:
    """Return each variant's mean count, and 1 / sqrt(2pq), or 0 if it is rare."""
    frequency = genotypes.compute_moments(variant_indices, None, threads).frequency
    is_common = np.minimum(frequency, 1 - frequency) >= MIN_FREQUENCY
    return 2 * frequency, is_common / np.sqrt(np.where(is_common, 2 * frequency * (1 - frequency), 1))


def _fit_axes(
    genotypes: Genotypes, variant_indices: Integers, mean: Floats, scale: Floats, threads: int
) -> Floats:
    """Return the [variants, axes] loadings of the PCs with over twice the largest eigenvalue of noise."""
    subset = genotypes.select_samples(
        np.arange(genotypes.sample_count)[:: -(-genotypes.sample_count // MAX_PCA_SAMPLES)]
    )
    blocks = subset.map_blocks(lambda block, chunk: block.to_dense(mean[chunk]), variant_indices, threads)
    matrix = (np.concatenate(list(blocks)) - mean[:, None]) * scale[:, None]
    basis = matrix[:, : 4 * MAX_AXES]
    for _ in range(4):  # Subspace iteration.
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    rotation, singular_values, _ = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    noise_edge = (np.sqrt(np.count_nonzero(scale)) + np.sqrt(subset.sample_count)) ** 2  # Marchenko-Pastur.
    return (basis @ rotation)[:, singular_values**2 > 2 * noise_edge][:, :MAX_AXES]


def _project_samples(
    genotypes: Genotypes, variant_indices: Integers, mean: Floats, loadings: Floats, threads: int
) -> Floats:
    deviations = np.column_stack([np.arange(3) - mean[:, None], np.zeros(len(mean))])
    by_code = deviations[:, :, None] * loadings[:, None, :]
    blocks = genotypes.map_blocks(
        lambda block, chunk: block.compute_scores(by_code[chunk]), variant_indices, threads
    )
    return sum(blocks, np.zeros((genotypes.sample_count, loadings.shape[1])))


def _estimate_fst(sample_frequency: Floats, called_count: Integers, gwas_frequency: Floats) -> float:
    """Hudson's estimator (Bhatia et al. 2013), without a correction for the far larger GWAS."""
    is_called = called_count > 0
    first, second = sample_frequency[is_called], gwas_frequency[is_called]
    between = (first - second) ** 2 - first * (1 - first) / (2 * called_count[is_called] - 1)
    return max(float(between.sum() / max((first * (1 - second) + second * (1 - first)).sum(), 1e-12)), 0.0)

import pickle

import numpy as np
import pytest

from prsflow.ld.band import CHANCE_R2
from prsflow.ld.kernels import CORRELATION_SCALE
from tests.methods.cohorts import compute_ld, create_mapped_genotypes, simulate_ld_counts
from tests.support import create_genotypes


def to_dense(band):
    """Return the full matrix, with NaN outside the band."""
    matrix = np.full((len(band), len(band)), np.nan)
    for variant, first in enumerate(band.first_columns):
        row = band.values[band.offsets[variant] : band.offsets[variant + 1]]
        matrix[variant, first : first + len(row)] = row / CORRELATION_SCALE
    return matrix


def compute_expected_band(counts, pcs=None):
    imputed = np.where(np.isnan(counts), np.nanmean(counts, axis=1, keepdims=True), counts).T
    if pcs is not None:
        design = np.column_stack([np.ones(len(pcs)), pcs])
        imputed = imputed - design @ np.linalg.lstsq(design, imputed)[0]
    r = np.corrcoef(imputed.T) - np.eye(len(counts))
    return r**3 / (r**2 + CHANCE_R2 / counts.shape[1])


@pytest.mark.parametrize(("missing_rate", "tolerance"), [(0, 0.004), (0.03, 0.03)])
def test_band_holds_the_shrunk_correlations(tmp_path, missing_rate, tolerance):
    counts = simulate_ld_counts(333, 1001, 1, missing_rate=missing_rate)
    band = compute_ld(tmp_path, create_genotypes(counts)).read_chromosome(0).band
    assert np.nanmax(np.abs(to_dense(band) - compute_expected_band(counts))) < tolerance


def test_products_equal_those_of_the_symmetric_matrix(tmp_path):
    band = (
        compute_ld(tmp_path, create_genotypes(simulate_ld_counts(500, 400, 2, persistence=0.98)))
        .read_chromosome(0)
        .band
    )
    matrix, vector = np.nan_to_num(to_dense(band)), np.random.default_rng(1).normal(size=500)
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_allclose(band.multiply(vector), matrix @ vector, atol=1e-4)
    np.testing.assert_allclose(band.compute_ld_scores(), 1 + (matrix**2).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(band.sum_windows(vector), np.isfinite(to_dense(band)) @ vector, atol=1e-9)


def test_bandwidth_follows_the_decay_of_ld(tmp_path):
    widths = []
    for persistence in (0.8, 0.99):
        band = (
            compute_ld(
                tmp_path,
                create_mapped_genotypes(simulate_ld_counts(3000, 500, 3, persistence=persistence), 3),
            )
            .read_chromosome(0)
            .band
        )
        widths.append(len(band.values) / len(band))
    assert widths[0] < 330 and widths[1] > 450


def test_ancestry_is_partialled_out(tmp_path):
    counts = simulate_ld_counts(200, 800, 4)
    counts[::2, :400] = 2 - counts[::2, :400]
    pcs = np.column_stack([np.arange(800) < 400, np.random.default_rng(1).normal(size=800)])
    band = compute_ld(tmp_path, create_genotypes(counts), pcs=pcs).read_chromosome(0).band
    assert np.nanmax(np.abs(to_dense(band) - compute_expected_band(counts, pcs))) < 0.004
    assert np.nanmax(np.abs(to_dense(band) - compute_expected_band(counts))) > 0.2


def test_ld_uses_only_the_selected_samples_and_omits_constant_variants(tmp_path):
    counts = simulate_ld_counts(100, 600, 5)
    counts[7, :300], counts[9, :300] = 0, np.nan
    chromosome = compute_ld(tmp_path, create_genotypes(counts), np.arange(300)).read_chromosome(0)
    np.testing.assert_array_equal(chromosome.band_indices, np.delete(np.arange(100), [7, 9]))
    assert (
        np.nanmax(
            np.abs(to_dense(chromosome.band) - compute_expected_band(counts[chromosome.band_indices, :300]))
        )
        < 0.004
    )


def test_variants_are_sorted_by_position(tmp_path):
    counts, permutation = simulate_ld_counts(1500, 200, 6), np.random.default_rng(1).permutation(1500)
    sorted_values = compute_ld(tmp_path, create_genotypes(counts)).read_chromosome(0).band.values.copy()
    shuffled = compute_ld(
        tmp_path, create_genotypes(counts[permutation], position=1 + permutation)
    ).read_chromosome(0)
    np.testing.assert_array_equal(permutation[shuffled.variant_indices], np.arange(1500))
    np.testing.assert_array_equal(shuffled.band.values, sorted_values)


def test_the_result_is_independent_of_shards_and_threads(tmp_path):
    genotypes = create_mapped_genotypes(simulate_ld_counts(900, 300, 7), 3)
    results = []
    for shard_count, threads in ((1, 1), (2, 2), (5, 1)):
        ld = pickle.loads(
            pickle.dumps(compute_ld(tmp_path, genotypes, shard_count=shard_count, threads=threads))
        )
        np.testing.assert_array_equal(ld.variant_indices, np.arange(900))
        results.append([ld.read_chromosome(index).band.values.tobytes() for index in range(len(ld))])
    assert results[0] == results[1] == results[2]


def test_dense_variants_are_thinned_by_imputation_quality(tmp_path, monkeypatch):
    monkeypatch.setattr("prsflow.ld.matrix.MAX_BANDED_VARIANTS", 40)
    genotypes = create_genotypes(simulate_ld_counts(100, 200, 8))
    genotypes.variants["info"] = np.where(np.arange(100) % 3 == 1, 0.99, 0.85)
    chromosome = compute_ld(tmp_path, genotypes).read_chromosome(0)
    assert chromosome.band_indices.tolist() == [*range(1, 100, 3), 99]
    assert len(chromosome.planes) == 100

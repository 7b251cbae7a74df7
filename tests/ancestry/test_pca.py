import numpy as np
import pandas as pd
import pytest

from prsflow.ancestry import pca
from prsflow.ancestry.pca import compute_principal_components
from prsflow.io.genotypes.opening import open_genotypes
from tests.cohort.cohorts import (
    create_genome_wide,
    draw_counts,
    draw_frequencies,
    get_diagnostic_fields,
    run_structure,
)
from tests.support import create_genotypes


def compute_reference_pca(counts, component_count):
    mean = np.nanmean(counts, axis=1, keepdims=True, dtype=float)
    standardized = np.nan_to_num((counts - mean) / np.sqrt(mean * (1 - mean / 2)))
    loadings, values, scores = np.linalg.svd(standardized, full_matrices=False)
    signs = np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(len(values))])
    return (scores.T * signs)[:, :component_count], values[:component_count] ** 2 / np.sum(values**2)


def run_pca(counts, component_count, threads=1, **options):
    variant_indices, sample_indices = np.arange(len(counts)), np.arange(counts.shape[1])
    return compute_principal_components(
        create_genotypes(counts),
        variant_indices,
        sample_indices,
        component_count=component_count,
        seed=1,
        threads=threads,
        **options,
    )


def correlate_columns(first, second):
    return np.array([np.corrcoef(x, y)[0, 1] for x, y in zip(first.T, second.T, strict=True)])


@pytest.mark.parametrize(
    ("variant_count", "sizes"), [(2500, [200, 120, 60, 21]), (37, [300, 200]), (900, [12, 9])]
)
def test_pcs_are_the_signed_singular_vectors(variant_count, sizes):
    rng = np.random.default_rng(1)
    counts = draw_counts(rng, draw_frequencies(rng, variant_count, sizes, fst=0.05))
    counts[:, :2] = [0, 1]
    counts[:, 2:][rng.random((variant_count, sum(sizes) - 2)) < 0.01] = np.nan
    components, (scores, fractions) = run_pca(counts, 3), compute_reference_pca(counts, 3)
    assert correlate_columns(components.values, scores).min() > 0.999
    assert components.variance_fractions == pytest.approx(fractions, rel=1e-5)
    np.testing.assert_array_equal(components.values, run_pca(counts, 3, threads=3).values)


@pytest.mark.parametrize("copy_count", [1, 2])
def test_projected_samples_have_the_scale_of_fitted_samples(copy_count, monkeypatch):
    """Naive projection shrinks PC1 by a quarter and the rest by two thirds. Copies simulate LD."""
    monkeypatch.setattr(pca, "MAX_FITTED_SAMPLES", 400)
    rng = np.random.default_rng(2)
    counts = np.repeat(
        draw_counts(rng, draw_frequencies(rng, 2000, [500, 500], fst=0.006)), copy_count, axis=0
    )
    components = run_pca(counts, 5)
    fitted_mask = np.isin(np.arange(1000), components.fitted_indices)
    ratios = components.values[~fitted_mask].std(axis=0) / components.values[fitted_mask].std(axis=0)
    assert fitted_mask.sum() == 400
    assert ratios[0] == pytest.approx(1, abs=0.05)
    assert ratios[1:] == pytest.approx(1, abs=0.2)


def test_a_projected_duplicate_equals_the_original_despite_missing_calls():
    rng = np.random.default_rng(3)
    counts = draw_counts(rng, draw_frequencies(rng, 3000, [100, 100]))
    counts = np.column_stack([counts, counts[:, 0], np.where(np.arange(3000) % 10, counts[:, 1], np.nan)])
    pairs = pd.DataFrame({"first": [0, 1], "second": [200, 201], "kinship": 0.5})
    values = run_pca(counts, 4, unrelated_indices=np.arange(200), pairs=pairs).values
    assert values[200] == pytest.approx(values[0], rel=1e-4)
    assert values[201, 0] == pytest.approx(values[1, 0], rel=0.03)


def test_pruning_prevents_a_single_locus_pc():
    rng = np.random.default_rng(4)
    counts = draw_counts(rng, draw_frequencies(rng, 1000, [200, 200], fst=0.02))
    counts[300:700] = rng.binomial(2, 0.5, 400)
    structure = run_structure(create_genome_wide(counts), pc_count=2)
    assert np.isin(structure.pca_model.variant_indices, np.arange(300, 700)).sum() == 1
    assert abs(np.corrcoef(structure.pcs[:, 0], np.arange(400) < 200)[0, 1]) > 0.9
    assert structure.tables["pc_density"]["count"].min() >= 10


@pytest.mark.parametrize(("variant_count", "sample_count", "expected_count"), [(4, 200, 4), (500, 6, 5)])
def test_insufficient_rank_gives_fewer_pcs_and_a_warning(variant_count, sample_count, expected_count):
    counts = np.random.default_rng(5).binomial(2, 0.5, (variant_count, sample_count))
    structure = run_structure(create_genotypes(counts), pc_count=10)
    assert structure.pcs.shape == (sample_count, expected_count)
    fields = get_diagnostic_fields(structure)["pca_fewer_components"]
    assert (fields["pc_count"], fields["requested_count"]) == (expected_count, 10)


def test_excluded_samples_do_not_affect_the_result():
    rng = np.random.default_rng(6)
    counts = draw_counts(rng, draw_frequencies(rng, 3000, [250, 250]))
    included_mask = np.arange(500) % 5 > 0
    counts[:, ~included_mask] = counts[:, 1:2]
    counts[::2, ~included_mask] = np.nan
    counts[:, 2] = counts[:, 3]
    masked = run_structure(create_genome_wide(counts), included_mask, pc_count=4, max_kinship=0.0884)
    removed = run_structure(create_genome_wide(counts[:, included_mask]), pc_count=4, max_kinship=0.0884)
    np.testing.assert_allclose(masked.pcs[included_mask], removed.pcs, atol=1e-7)
    assert np.isnan(masked.pcs[~included_mask]).all()
    pd.testing.assert_frame_equal(masked.tables["flow"], removed.tables["flow"])
    assert masked.tables.diagnostics == removed.tables.diagnostics


def test_pcs_of_real_ancestries_match_the_exact_svd(public_data):
    genotypes = open_genotypes([public_data / "ancestries" / "ref.chr22.pgen"])
    structure = run_structure(genotypes, pc_count=10, max_kinship=0.0884)
    scores, _ = compute_reference_pca(genotypes.read(structure.pca_model.variant_indices).to_dense(), 4)
    assert correlate_columns(structure.pcs[:, :4], scores).min() > 0.999
    assert structure.pairs is None and len(structure.variant_indices) > 980


def test_a_fitted_model_projects_the_samples_of_another_dataset():
    rng = np.random.default_rng(7)
    counts = draw_counts(rng, draw_frequencies(rng, 2000, [300, 300]))
    counts[rng.random(counts.shape) < 0.01] = np.nan
    structure = run_structure(create_genome_wide(counts[:, ::2]), pc_count=3)
    model, new_counts = structure.pca_model, counts[:, 1::2]
    projected = model.project(create_genome_wide(new_counts), threads=1)
    for population in (slice(0, 150), slice(150, 300)):
        assert projected[population, 0].mean() == pytest.approx(structure.pcs[population, 0].mean(), rel=0.03)
    single_sample = create_genotypes(new_counts[model.variant_indices, :1])
    variant_indices = np.arange(single_sample.variant_count)
    single_pcs = model.project(single_sample, threads=1, variant_indices=variant_indices)
    np.testing.assert_allclose(single_pcs, projected[:1], atol=1e-9)
    with pytest.raises(ValueError, match="variant_indices"):
        model.project(single_sample, threads=1, variant_indices=variant_indices[1:])


def test_projection_reproduces_the_pcs_of_samples_that_were_not_fitted():
    rng = np.random.default_rng(8)
    counts = draw_counts(rng, draw_frequencies(rng, 1000, [100, 100]))
    components = run_pca(counts, 3, unrelated_indices=np.arange(0, 200, 2))
    projected = components.model.project(create_genotypes(counts[:, 1::2]), threads=1)
    np.testing.assert_allclose(projected, components.values[1::2], atol=1e-9)


def compute_adjusted_r2(score, trait, pcs):
    design = np.column_stack([np.ones(len(score)), *([] if pcs is None else pcs.T)])
    null, full = (
        np.linalg.lstsq(columns, trait)[1][0] for columns in (design, np.column_stack([design, score]))
    )
    return (null - full) / (len(trait) * trait.var())


def test_default_pcs_do_not_absorb_a_score_whose_variants_are_the_only_ones():
    rng = np.random.default_rng(9)
    counts = draw_counts(rng, draw_frequencies(rng, 30, [2000]))
    score = rng.normal(size=30) @ counts
    trait = 0.42**0.5 * score / score.std() + 0.58**0.5 * rng.normal(size=2000)
    default, explicit = (run_structure(create_genome_wide(counts), pc_count=count) for count in (None, 10))
    assert get_diagnostic_fields(default)["ancestry_not_adjusted"]["cause"] == "too_few_variants"
    assert compute_adjusted_r2(score, trait, default.pcs) == pytest.approx(0.42, abs=0.03)
    assert compute_adjusted_r2(score, trait, explicit.pcs) < 0.36


def test_default_pcs_require_more_than_one_chromosome():
    rng = np.random.default_rng(10)
    counts = draw_counts(rng, draw_frequencies(rng, 1000, [150, 150]))
    local = run_structure(create_genotypes(counts), pc_count=None)
    assert local.pcs is None
    assert get_diagnostic_fields(local)["ancestry_not_adjusted"]["cause"] == "single_chromosome"
    assert run_structure(create_genome_wide(counts), pc_count=None).pcs.shape == (300, 10)

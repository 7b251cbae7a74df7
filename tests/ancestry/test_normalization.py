import numpy as np
import pandas as pd
import pytest

from prsflow.ancestry.normalization import (
    ScoreNormalizer,
    apply_normalizers,
    compute_genetic_distance,
    fit_normalizers,
)
from prsflow.io.genotypes.opening import open_genotypes
from tests.cohort.cohorts import (
    create_genome_wide,
    draw_counts,
    draw_frequencies,
    run_structure,
)


def normalize_scores(scores, pcs, fit_mask):
    return np.column_stack(apply_normalizers(fit_normalizers(scores, pcs, fit_mask), list(scores.T), pcs))


def compute_max_mean_difference(score, groups):
    return np.ptp(pd.Series(score).groupby(groups).mean()) / score.std()


def test_normalization_removes_mean_differences_in_an_admixed_cohort():
    rng = np.random.default_rng(1)
    groups = np.repeat([0, 1, 2, 3], [1200, 600, 600, 600])
    ancestry = np.vstack([np.eye(3)[groups[:2400]], rng.dirichlet([2, 2, 1], 600)]).astype(np.float32)
    counts = draw_counts(rng, draw_frequencies(rng, 2000, [1, 1, 1], fst=0.15) @ ancestry.T)
    score = rng.standard_normal(2000) @ counts
    pcs = run_structure(create_genome_wide(counts), pc_count=10).pcs
    normalized = normalize_scores(score[:, None], pcs, np.ones(3000, bool))[:, 0]
    assert (
        compute_max_mean_difference(score, groups) > 0.5
        and compute_max_mean_difference(normalized, groups) < 0.1
    )


def test_variance_is_normalized_and_the_fit_uses_only_the_mask():
    rng = np.random.default_rng(2)
    minority_mask = np.arange(8000) < 1600
    pcs = np.column_stack([minority_mask + 0.02 * rng.standard_normal(8000), rng.standard_normal(8000)])
    score = np.where(minority_mask, 3 + 2 * rng.standard_normal(8000), rng.standard_normal(8000))
    fit_mask = np.arange(8000) % 2 == 0
    normalized = normalize_scores(np.column_stack([score, score + 9 * ~fit_mask]), pcs, fit_mask)
    for group in (minority_mask, ~minority_mask):
        assert (normalized[group, 0].mean(), normalized[group, 0].std()) == pytest.approx((0, 1), abs=0.06)
    np.testing.assert_array_equal(normalized[fit_mask, 0], normalized[fit_mask, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample_count", [3, 200])
def test_missing_values_propagate_and_a_constant_score_becomes_zero(sample_count):
    pcs, score = np.random.default_rng(3).standard_normal((sample_count, 10)), np.arange(sample_count) ** 2.0
    pcs[0] = score[-1] = np.nan
    scores = np.column_stack([np.full(sample_count, 0.1), score, np.full(sample_count, np.nan)])
    constant, partial, missing = normalize_scores(scores, pcs, np.ones(sample_count, bool)).T
    assert np.isnan(constant[0]) and not constant[1:].any()
    assert np.flatnonzero(np.isnan(partial)).tolist() == [0, sample_count - 1] and np.isnan(missing).all()


def test_distance_is_from_the_reference_centroid_in_rms_units():
    pcs = np.array([[0, 1], [4, 1], [2, 7], [np.nan, np.nan]])
    np.testing.assert_allclose(
        compute_genetic_distance(pcs, np.array([True, True, False, True])), [1, 1, 3, np.nan]
    )


def test_normalization_reduces_mean_differences_of_a_real_height_score(public_data):
    directory = public_data / "ancestries"
    genotypes = open_genotypes([directory / "ref.chr22.pgen"])
    weights = pd.read_csv(directory / "PGS002804.txt.gz", sep=" ", index_col="rsID").reindex(
        genotypes.variants["id"]
    )
    signs = np.where(weights["effect_allele"].to_numpy() == genotypes.variants["effect_allele"], 1, -1)
    block = genotypes.read(np.arange(len(signs)))
    score = (signs * weights["effect_weight"].fillna(0).to_numpy()) @ block.to_dense(
        block.compute_moments().mean
    )
    groups = pd.read_csv(directory / "ref.pop.txt", sep=" ", index_col=0)["POP"][
        genotypes.samples["IID"]
    ].to_numpy()
    normalized = normalize_scores(
        score[:, None], run_structure(genotypes, pc_count=10).pcs, np.ones(len(score), bool)
    )
    assert compute_max_mean_difference(score, groups) == pytest.approx(0.95, abs=0.02)
    assert compute_max_mean_difference(normalized[:, 0], groups) < 0.4


def draw_stratified_score(rng, sample_count, minority_fraction):
    minority_mask = rng.random(sample_count) < minority_fraction
    pcs = rng.normal(0, [0.02, 1], (sample_count, 2)) + np.outer(minority_mask, [1, 0])
    return rng.normal(3 * minority_mask, 1 + minority_mask), pcs, minority_mask


def test_a_fitted_normalizer_applies_to_other_samples():
    rng = np.random.default_rng(4)
    score, pcs, _ = draw_stratified_score(rng, 8000, 0.2)
    normalizer = ScoreNormalizer.fit(score, pcs, np.ones(8000, bool))
    new_score, new_pcs, minority_mask = draw_stratified_score(rng, 8000, 0.7)
    normalized = normalizer.apply(new_score, new_pcs)
    for mask in (minority_mask, ~minority_mask):
        assert (normalized[mask].mean(), normalized[mask].std()) == pytest.approx((0, 1), abs=0.08)
    assert normalizer.apply(new_score[:1], new_pcs[:1]) == pytest.approx(normalized[:1], rel=1e-12)


def test_normalize_scores_equals_fit_then_apply():
    score, pcs, _ = draw_stratified_score(np.random.default_rng(5), 500, 0.3)
    scores, mask = np.column_stack([score, score**2, -score]), np.arange(500) % 2 == 0
    scores[0, 2] = pcs[2] = np.nan
    expected = [ScoreNormalizer.fit(column, pcs, mask).apply(column, pcs) for column in scores.T]
    np.testing.assert_array_equal(normalize_scores(scores, pcs, mask).T, expected)


def test_fitting_a_normalizer_requires_a_complete_sample():
    with pytest.raises(ValueError, match="`mask`"):
        ScoreNormalizer.fit(np.full(3, np.nan), np.ones((3, 2)), np.ones(3, bool))

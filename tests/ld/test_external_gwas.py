import numpy as np
import pandas as pd
import pytest

from prsflow.ld.ancestry_matching import locate_in_pcs, match_ancestry
from prsflow.ld.outliers import estimate_error_probabilities
from tests.methods.cohorts import compute_ld, simulate_ld_counts
from tests.support import create_genotypes

VARIANT_INDICES = np.arange(1500)
ORIGINS = np.repeat([0, 1, 2], [300, 150, 50])


@pytest.fixture(scope="module")
def populations():
    """Four populations' frequencies at an Fst of 0.1, and a cohort of the first three."""
    random = np.random.default_rng(0)
    ancestral = random.uniform(0.1, 0.9, len(VARIANT_INDICES))
    frequencies = random.beta(9 * ancestral, 9 * (1 - ancestral), (4, len(ancestral)))
    return frequencies, create_genotypes(random.binomial(2, frequencies[ORIGINS].T).astype(float))


@pytest.mark.parametrize("origin", range(3))
def test_frequencies_select_the_samples_of_their_population(populations, origin):
    frequencies, genotypes = populations
    match = match_ancestry(genotypes, np.arange(500), VARIANT_INDICES, frequencies[origin], 1)
    assert match.sample_indices.tolist() == np.flatnonzero(origin == ORIGINS).tolist()
    assert match.fst < 0.003
    pcs = 5 * np.eye(3)[ORIGINS, :2]
    position = locate_in_pcs(genotypes, np.arange(500), pcs, VARIANT_INDICES, frequencies[origin], 1)
    np.testing.assert_allclose(position, 5 * np.eye(3)[origin, :2], atol=0.3)


def test_all_samples_are_selected_for_one_ancestry_or_a_mixed_gwas(populations):
    frequencies, genotypes = populations
    distant = match_ancestry(genotypes, np.arange(300), VARIANT_INDICES, frequencies[3], 1)
    assert (len(distant.sample_indices), distant.fst) == (300, pytest.approx(0.1, abs=0.015))
    mixed = match_ancestry(genotypes, np.arange(500), VARIANT_INDICES, frequencies[ORIGINS].mean(axis=0), 1)
    assert len(mixed.sample_indices) == 500


def test_errors_are_flagged_and_large_causal_effects_are_not(tmp_path):
    counts = simulate_ld_counts(400, 5000, 1, missing_rate=0)
    genotypes = (counts - counts.mean(axis=1, keepdims=True)) / counts.std(axis=1, keepdims=True)
    trait = 0.3 * genotypes[[40, 200]].sum(axis=0) + np.random.default_rng(0).normal(size=5000)
    z = genotypes @ trait / trait.std() / np.sqrt(5000)
    ld = compute_ld(tmp_path, create_genotypes(counts[:, :1000]))
    statistics = pd.DataFrame({"variant_index": np.arange(400), "z": z})
    assert z[40] > 15 and estimate_error_probabilities(statistics, ld, 1).max() < 0.1
    flipped_index = 201 + np.abs(z[201:205]).argmax()
    statistics.loc[[flipped_index, 320], "z"] = -z[flipped_index], 9
    assert np.flatnonzero(estimate_error_probabilities(statistics, ld, 1) == 1).tolist() == [
        flipped_index,
        320,
    ]

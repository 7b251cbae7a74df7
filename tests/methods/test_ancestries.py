from types import SimpleNamespace

import numpy as np
import pytest

from prsflow.domain.traits import EXCLUDED, TARGET
from prsflow.domain.weights import Weights
from prsflow.methods.ancestries import (
    LD_SHRINKAGE,
    find_distinct_ancestries,
    merge_ancestry_weights,
    select_cohort_ancestries,
)
from tests.methods.cohorts import compute_ld, create_mapped_genotypes, simulate_ld_counts


@pytest.mark.parametrize(
    ("included", "expected"), [(slice(0, 200), [0]), (slice(200, 400), [2]), (slice(170, 400), [0, 2])]
)
def test_members_are_selected_for_the_ancestries_of_the_included_samples(tmp_path, included, expected):
    rng = np.random.default_rng(1)
    frequency = np.repeat(rng.uniform(0.2, 0.8, (500, 1)) + rng.uniform(-0.2, 0.2, (500, 2)), 200, axis=1)
    genotypes = create_mapped_genotypes(rng.binomial(2, frequency).astype(float), 1)
    ld_by_index = {}
    for index, sample_indices in enumerate([np.arange(100), np.arange(100, 200), np.arange(200, 400)]):
        (directory := tmp_path / str(index)).mkdir()
        ld_by_index[index] = compute_ld(directory, genotypes, sample_indices, with_correlations=False)
    sets = np.full(400, EXCLUDED, object)
    sets[included] = TARGET
    context = SimpleNamespace(genotypes=genotypes, trait=SimpleNamespace(sets=sets), threads=1)
    assert select_cohort_ancestries(find_distinct_ancestries(ld_by_index), context) == expected


def test_merged_weights_solve_the_dense_normal_equations(tmp_path):
    rng, fits, matrix, target = np.random.default_rng(1), [], 0, 0
    for index, (persistence, explained_variance) in enumerate([(0.9, 0.2), (0.5, 0.1)]):
        counts = simulate_ld_counts(60, 5_000, index, persistence=persistence)
        counts[index] = 0  # Each ancestry lacks a variant.
        (directory := tmp_path / str(index)).mkdir()
        effects = rng.normal(size=60) * (np.arange(60) != index)
        weights = Weights.from_effects(np.arange(60), effects, np.full(60, 0.5))
        fits.append((weights, compute_ld(directory, create_mapped_genotypes(counts, 1)), explained_variance))
        covariance = (1 - LD_SHRINKAGE) * np.cov(counts) + LD_SHRINKAGE * np.diag(counts.var(axis=1))
        matrix += explained_variance * covariance
        target += explained_variance * covariance @ effects / np.sqrt(effects @ covariance @ effects)
    expected = np.linalg.solve(matrix, target)
    merged = merge_ancestry_weights(fits).get_effects(np.arange(60))
    np.testing.assert_allclose(merged, expected, atol=0.05 * np.abs(expected).max())

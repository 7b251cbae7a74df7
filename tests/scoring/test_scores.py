import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.domain.weights import Weights
from prsflow.scoring.scores import compute_scores, multiply_genotypes
from tests.support import create_genotypes

RANDOM = np.random.default_rng(0)
COUNTS = np.where(RANDOM.random((2500, 101)) < 0.05, np.nan, RANDOM.integers(0, 3, (2500, 101)))
EFFECTS = RANDOM.normal(size=(2500, 3)) * (RANDOM.random((2500, 3)) < [1, 0.3, 0.01])
FREQUENCY = RANDOM.random(2500)
VARIANT_INDICES = np.arange(2500)


def create_weights(frequency):
    return [Weights.from_effects(VARIANT_INDICES, effects, frequency) for effects in EFFECTS.T]


def test_a_missing_call_is_imputed_from_the_frequency_in_the_weights():
    expected = np.where(np.isnan(COUNTS), 2 * FREQUENCY[:, None], COUNTS).T @ EFFECTS
    assert_allclose(
        compute_scores(create_genotypes(COUNTS), create_weights(FREQUENCY), 1), expected, atol=1e-10
    )
    assert_allclose(
        multiply_genotypes(create_genotypes(COUNTS), VARIANT_INDICES, EFFECTS, FREQUENCY, 1),
        expected,
        atol=1e-4,
    )


def test_without_frequencies_a_missing_call_is_imputed_by_the_cohort_mean():
    expected = np.where(np.isnan(COUNTS), np.nanmean(COUNTS, axis=1, keepdims=True), COUNTS).T @ EFFECTS
    scores = compute_scores(create_genotypes(COUNTS), create_weights(np.full(2500, np.nan)), 1)
    assert_allclose(scores, expected, atol=1e-10)


def test_a_score_depends_on_no_other_sample_score_or_thread():
    weights = create_weights(FREQUENCY)
    all_scores = compute_scores(create_genotypes(COUNTS), weights, 1)
    assert_array_equal(compute_scores(create_genotypes(COUNTS[:, :24]), weights, 3), all_scores[:24])
    assert_allclose(compute_scores(create_genotypes(COUNTS), weights[2:], 1), all_scores[:, 2:], atol=1e-11)

"""Tuning on samples of several ancestries, and on a held-out fraction of summary statistics."""

import numpy as np
import pandas as pd
import pytest

from prsflow.domain.traits import TraitData
from prsflow.domain.weights import Weights
from prsflow.methods.settings import ScoreSettings, can_tune_from_statistics
from prsflow.methods.tuning import HELD_OUT_FRACTION, SampleTuning, SummaryTuning
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from tests.methods.cohorts import compute_ld, create_mapped_genotypes, simulate_ld_counts

VARIANT_COUNT, GWAS_SIZE = 400, 5_000
INDICES, NO_FREQUENCY = np.arange(VARIANT_COUNT), np.full(VARIANT_COUNT, np.nan)


@pytest.fixture(scope="module")
def panel(tmp_path_factory):
    counts = simulate_ld_counts(VARIANT_COUNT, 1_500, 1)
    return counts, compute_ld(tmp_path_factory.mktemp("ld"), create_mapped_genotypes(counts, 2))


def draw_statistics(counts, effects, rng, n_effective=GWAS_SIZE):
    correlations = np.corrcoef(counts)
    noise = np.linalg.cholesky(correlations + 1e-9 * np.eye(VARIANT_COUNT)) @ rng.normal(size=VARIANT_COUNT)
    z, standard_error = (
        np.sqrt(GWAS_SIZE) * correlations @ effects + noise,
        1 / counts.std(axis=1) / np.sqrt(GWAS_SIZE),
    )
    columns = {
        "z": z,
        "beta": z * standard_error,
        "standard_error": standard_error,
        "n_effective": n_effective,
    }
    return pd.DataFrame(columns).assign(variant_index=INDICES, frequency=counts.mean(axis=1) / 2)


@pytest.mark.parametrize("n_effective", [GWAS_SIZE, np.nan])
def test_held_out_statistics_estimate_the_accuracy_in_new_samples(panel, n_effective):
    (counts, ld), rng = panel, np.random.default_rng(1)
    effects = rng.normal(0, 0.008, VARIANT_COUNT)
    genetic_values = effects / counts.std(axis=1) @ counts
    errors = []
    for _ in range(20):
        statistics = draw_statistics(counts, effects, rng, n_effective)
        tuning = SummaryTuning.from_statistics(statistics, ld, rng)
        betas = [
            table["beta"].to_numpy() for table in (tuning.get_training_statistics(statistics), statistics)
        ]
        scores = tuning.evaluate([Weights.from_effects(INDICES, beta, NO_FREQUENCY) for beta in betas])
        expected = [np.corrcoef(beta @ counts, genetic_values)[0, 1] * genetic_values.std() for beta in betas]
        errors.append(np.subtract([score.correlation for score in scores], expected))
    honest_bias, leaking_bias = np.mean(errors, axis=0)
    assert abs(honest_bias) < 0.025 and leaking_bias > 0.05
    assert tuning.sample_count == pytest.approx(HELD_OUT_FRACTION * GWAS_SIZE, rel=0.05)
    assert np.std(errors, axis=0)[0] == pytest.approx(1 / np.sqrt(tuning.sample_count), rel=0.4)


@pytest.mark.parametrize(("distance", "expected_fraction"), [(0.0, 0.1), (0.7, 0.4 / (0.4 + 6 / 7))])
def test_a_minority_ancestry_is_weighted_up(panel, distance, expected_fraction):
    counts, indices = panel[0][:, :1_000], np.arange(1_000)
    is_minority = indices % 20 < 2
    values = (counts[0] - counts[0].mean()) / counts[0].std()
    values[is_minority] /= values[is_minority].std()
    outcome = Outcome(
        QUANTITATIVE, np.where(is_minority, values, np.random.default_rng(1).permutation(values))
    )
    data = TraitData("trait", indices, outcome, np.zeros((1_000, 0)), (), indices)
    tuning = SampleTuning(create_mapped_genotypes(counts, 2), data, distance * is_minority[:, None], 1)
    scores = tuning.evaluate([Weights.from_effects(INDICES[:1], np.ones(1), NO_FREQUENCY[:1])])
    (balanced,), sample_count = tuning.balance_ancestries(scores)
    assert balanced.correlation == pytest.approx(expected_fraction, abs=0.06)
    assert (sample_count == pytest.approx(1_000)) == (distance == 0)


@pytest.mark.parametrize(
    ("other_score", "expected"),
    [
        ({"method": "clump_threshold", "sumstats": "a", "overlap": "none"}, True),
        ({"method": "bayes", "sumstats": "b"}, True),
        ({"method": "bayes", "sumstats": "b", "overlap": "none"}, False),
        ({"weights": "w", "overlap": "none"}, False),
        ({"method": "bayes"}, False),
    ],
)
def test_statistics_tune_only_an_ensemble_of_one_gwas(other_score, expected):
    scores = {
        "e": {"method": "ensemble"},
        "j": {"method": "bayes", "sumstats": ["a", "b"], "overlap": "none"},
    }
    settings = {name: ScoreSettings(**score) for name, score in (scores | {"other": other_score}).items()}
    assert can_tune_from_statistics(settings) == expected

import numpy as np
import pytest

from prsflow.stats.concordance import Concordance
from prsflow.stats.outcome_families import BINARY, SURVIVAL
from prsflow.stats.outcomes import Outcome


def compute_brute_force_concordance(outcome, predictor, weights):
    """Rows are the samples with the event, and columns the samples compared with them."""
    event = outcome.value == 1
    comparable = event[:, None] & ~event
    if outcome.family.has_time:
        time = outcome.time[:, None]
        survives = (outcome.time > time) | ((outcome.time == time) & ~event)
        comparable = event[:, None] & survives & (True if outcome.entry is None else outcome.entry < time)
    pairs = comparable * np.outer(weights, weights)
    return (pairs * (np.sign(predictor[:, None] - predictor) + 1) / 2).sum() / pairs.sum()


@pytest.mark.parametrize("time_count", [2, 8, 9, 64, 5000])
@pytest.mark.parametrize("scenario", ["binary", "survival", "delayed"])
def test_concordance_equals_the_brute_force_count(scenario, time_count):
    stream = np.random.default_rng(time_count)
    event, time = 1.0 * (stream.random(300) < 0.7), 1.0 + stream.integers(time_count, size=300)
    entry = np.floor(time * stream.random(300)) if scenario == "delayed" else None
    outcome = Outcome(BINARY, event) if scenario == "binary" else Outcome(SURVIVAL, event, time, entry)
    predictors = np.array([stream.normal(size=300).round(digits) for digits in (0, 2, 8)])
    weights = stream.poisson(1, predictors.shape).astype(float)
    expected = [
        compute_brute_force_concordance(outcome, *replicate)
        for replicate in zip(predictors, weights, strict=True)
    ]
    assert Concordance(outcome)(predictors, weights) == pytest.approx(expected, rel=1e-12)


def test_times_that_differ_by_rounding_alone_are_tied():
    outcome = Outcome(SURVIVAL, np.array([1.0, 1, 0]), np.array([0.3, 0.1 + 0.2, 1]))
    assert Concordance(outcome)(np.array([[1.0, 2, 0]]), np.ones((1, 3))) == 1

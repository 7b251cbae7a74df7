import numpy as np
import pytest
from scipy.special import expit, log_expit

from prsflow.stats.exponential import compute_log, convert_to_residuals, exponentiate, sum_logistic_losses


def test_exp_and_log_equal_numpy_to_rounding():
    values = np.r_[np.random.default_rng(1).uniform(-700, 700, 2_000), np.linspace(-1, 1, 2_001)]
    np.testing.assert_allclose(exponentiate(values), np.exp(values), rtol=1e-15)
    arguments = np.exp(values)
    np.testing.assert_allclose([compute_log(value) for value in arguments], np.log(arguments), rtol=1e-15)


def test_nan_is_preserved_and_extremes_stay_finite():
    low, high, missing = exponentiate(np.array([-np.inf, np.inf, np.nan]))
    assert 0 < low < 1e-300 and 1e300 < high < np.inf
    assert np.isnan(missing) and np.isnan(compute_log(np.nan))


@pytest.mark.parametrize("row_count", [1, 3])
def test_logistic_kernels_equal_scipy(row_count):
    rng = np.random.default_rng(2)
    predictor, weights = rng.normal(0, 20, (row_count, 50)), rng.random((3, 50))
    outcome = rng.integers(2, size=50).astype(float)
    log_likelihoods, errors = log_expit(predictor * (2 * outcome - 1)), outcome - expit(predictor)
    expected = [(weights * log_likelihoods).sum(axis=1), (weights * errors**2).sum(axis=1)]
    np.testing.assert_allclose(sum_logistic_losses(predictor, outcome, weights), expected, rtol=1e-12)
    residuals = predictor[:, 10:30].copy()
    convert_to_residuals(residuals, outcome, weights, 10)
    np.testing.assert_allclose(residuals, (weights[:row_count] * errors)[:, 10:30], atol=1e-15)

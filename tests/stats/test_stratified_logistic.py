import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import nchypergeom_fisher

from prsflow.stats.likelihoods import create_likelihood
from prsflow.stats.outcome_families import BINARY, SURVIVAL
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import fit_model
from prsflow.stats.strata import Strata

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_recursive_log_likelihood(predictor, is_case):
    """The recursion of Gail, Lubin and Rubinstein (1981) for one stratum, on the log scale."""
    log_sums = np.r_[0, np.full(int(is_case.sum()), -np.inf)]
    for value in predictor:
        log_sums[1:] = np.logaddexp(log_sums[1:], log_sums[:-1] + value)
    return predictor @ is_case - log_sums[-1]


@pytest.mark.parametrize("scale", [0, 1, 8, 200])
@pytest.mark.parametrize(("size", "case_count"), [(2, 1), (7, 6), (30, 11), (64, 32), (900, 3), (900, 400)])
def test_the_conditional_likelihood_is_exact_for_any_stratum(size, case_count, scale):
    stream = np.random.default_rng(size)
    is_case, predictor = 1.0 * (np.arange(size) < case_count), scale * stream.normal(size=size) + 50
    counts = np.ones(size, int) if size < 10 else stream.poisson(1, size) + (np.arange(size) == 0)
    likelihood = create_likelihood(Outcome(BINARY, is_case), strata=Strata(np.zeros(size, int)))
    expected = compute_recursive_log_likelihood(predictor.repeat(counts), is_case.repeat(counts))
    actual = likelihood.compute_log_likelihood(predictor[None], 1.0 * counts[None])[0]
    assert actual == pytest.approx(expected, rel=1e-10, abs=1e-9)


def test_a_large_stratum_has_the_moments_of_the_noncentral_hypergeometric_distribution():
    exposed, is_case = np.repeat([[0.0, 0, 1, 1], [0, 1, 0, 1]], [9000, 3000, 5000, 3000], axis=1)
    fit = fit_model(Outcome(BINARY, is_case), exposed[:, None], strata=np.zeros(20_000, int))
    distribution = nchypergeom_fisher(20_000, 8000, 6000, np.exp(fit.coefficients[0]))
    assert distribution.mean() == pytest.approx(3000, rel=1e-7)
    assert 1 / fit.covariance[0, 0] == pytest.approx(distribution.var(), rel=1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_firth_adjustment_is_the_gradient_of_half_the_log_determinant(is_weighted):
    stream = np.random.default_rng(0)
    labels, design = np.repeat(np.arange(5), [2, 3, 8, 17, 90]), stream.normal(size=(3, 120))
    weights = stream.uniform(0.5, 2, 120) if is_weighted else 1.0 + labels % 2
    outcome = Outcome(BINARY, 1.0 * (np.arange(120) % 3 == 0))
    likelihood, coefficients = (
        create_likelihood(outcome, strata=Strata(labels, weights)),
        np.array([1, -0.5, 0.2]),
    )

    def compute_penalty(step):
        information = likelihood.compute_information((coefficients + step) @ design, weights, design)
        return np.linalg.slogdet(information)[1] / 2

    expected = [(compute_penalty(step) - compute_penalty(-step)) / 2e-4 for step in 1e-4 * np.eye(3)]
    assert_allclose(
        likelihood.compute_firth_adjustment(coefficients @ design, weights, design), expected, atol=1e-6
    )


@pytest.mark.parametrize("family", [BINARY, SURVIVAL])
def test_separated_pairs_add_a_half_to_each_discordant_count(family):
    is_case = np.tile([1.0, 0], 12)
    outcome = Outcome(family, is_case, np.ones(24) if family.has_time else None)
    fit = fit_model(outcome, is_case[:, None], strata=np.arange(24) // 2)
    assert fit.is_penalized and np.exp(fit.coefficients[0]) == pytest.approx(12.5 / 0.5, rel=1e-4)

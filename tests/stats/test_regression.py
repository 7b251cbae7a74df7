import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.discrete.discrete_model import Logit
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.regression.linear_model import OLS

from prsflow.stats.outcome_families import BINARY, SURVIVAL
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import compute_null_residuals, fit_model
from tests.evaluation.targets import FAMILY_NAMES, simulate_data

pytestmark = pytest.mark.filterwarnings("error")


def simulate_design(family_name):
    outcome, covariates, score = simulate_data(family_name)
    return outcome, np.column_stack([covariates, score])


def fit_statsmodels(outcome, design, **options):
    if outcome.family.has_time:
        # statsmodels includes a sample in the risk set at its entry time.
        return PHReg(outcome.time, design, outcome.value, entry=outcome.entry + 0.5, ties="efron").fit()
    design = np.column_stack([design, np.ones(len(design))])
    if outcome.family.has_controls:
        return Logit(outcome.value, design).fit(disp=False, **options)
    return OLS(outcome.value, design).fit(**options)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_fits_match_statsmodels(family_name):
    outcome, design = simulate_design(family_name)
    fit, expected = fit_model(outcome, design), fit_statsmodels(outcome, design)
    assert_allclose(fit.coefficients, expected.params[:3], rtol=1e-6)
    assert_allclose(fit.standard_errors, expected.bse[:3], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(expected.llf)
    assert_allclose(fit.linear_predictor, fit.intercept + design @ fit.coefficients, atol=1e-10)


@pytest.mark.parametrize("family_name", ["quantitative", "binary"])
def test_cluster_robust_errors_match_statsmodels(family_name):
    (outcome, design), families = simulate_design(family_name), np.arange(400) % 50 * 3
    expected = fit_statsmodels(
        outcome, design, cov_type="cluster", cov_kwds={"groups": families, "use_correction": False}
    )
    actual = fit_model(outcome, design, families=families).standard_errors
    assert_allclose(actual, expected.bse[:3] * np.sqrt(50 / 49), rtol=1e-4)


def test_robust_cox_errors_match_r(reference):
    table = pd.read_csv(
        reference / "survival.tsv.gz", sep="\t", nrows=2000, usecols=["years", "event", "age", "prs"]
    )
    years, event, prs, age = table.to_numpy(float).T
    outcome = Outcome(SURVIVAL, event, years, np.where(years > age % 4, age % 4, 0))
    design = np.column_stack([age, prs])
    # coxph(Surv(entry, years, event) ~ age + prs) with `cluster`, then with `weights`. R has no G / (G - 1).
    clustered = fit_model(outcome, design, families=np.arange(2000) // 4)
    assert_allclose(
        clustered.standard_errors * np.sqrt(499 / 500), [0.00436794721042, 0.0511203847711], rtol=1e-5
    )
    weighted = fit_model(outcome, design, weights=0.5 + age % 3 / 2)
    assert_allclose(weighted.coefficients, [0.0293447750196, 0.453819907958], rtol=1e-6)
    assert_allclose(
        weighted.standard_errors * np.sqrt(1999 / 2000), [0.00485258480545, 0.0545453330979], rtol=1e-5
    )
    assert weighted.log_likelihood == pytest.approx(-2764.5751278)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_integer_weights_equal_repeated_rows(family_name):
    outcome, design = simulate_design(family_name)
    counts = np.random.default_rng(1).poisson(1, 400)
    sample_indices = np.repeat(np.arange(400), counts)
    weighted, repeated = (
        fit_model(outcome, design, weights=counts),
        fit_model(outcome.take(sample_indices), design[sample_indices]),
    )
    assert_allclose(weighted.coefficients, repeated.coefficients, rtol=1e-6)
    assert_allclose(weighted.covariance, repeated.covariance, rtol=1e-6)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_constant_and_collinear_columns_get_no_coefficient(family_name):
    outcome, design = simulate_design(family_name)
    fit = fit_model(outcome, np.column_stack([design, np.full(400, 0.1), design[:, 0] - design[:, 1]]))
    assert_allclose(fit.coefficients, [*fit_model(outcome, design).coefficients, np.nan, np.nan])
    assert np.isnan(fit.standard_errors[3:]).all()


def test_separation_in_a_two_by_two_table_adds_a_half_to_each_cell():
    exposed, case = np.repeat([[0.0, 0, 1], [0, 1, 0]], [30, 10, 20], axis=1)
    fit = fit_model(Outcome(BINARY, case), exposed[:, None])
    assert fit.is_penalized
    assert np.exp(fit.coefficients[0]) == pytest.approx((0.5 / 20.5) / (10.5 / 30.5), rel=1e-5)


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_a_separated_covariate_that_is_not_reported_leaves_the_others_at_their_limit(family_name):
    outcome, design = simulate_design(family_name)
    level = (outcome.value == 0) & (np.arange(400) < 30)
    extended = np.column_stack([design, level])
    fit = fit_model(outcome, extended, reported=slice(3))
    assert not fit.is_penalized and fit_model(outcome, extended).is_penalized
    assert_allclose(
        fit.coefficients[:3], fit_model(outcome.take(~level), design[~level]).coefficients, rtol=1e-6
    )


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_an_extreme_outlier_does_not_prevent_convergence(family_name):
    outcome, design = simulate_design(family_name)
    outlier_index = np.argmin(outcome.value)
    design[outlier_index, 2] = -99999
    keep_mask = np.arange(400) != outlier_index
    fit = fit_model(outcome, design)
    assert not fit.is_penalized
    assert_allclose(
        fit.coefficients, fit_model(outcome.take(keep_mask), design[keep_mask]).coefficients, rtol=1e-5
    )


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
@pytest.mark.parametrize("columns", [0, 3])
def test_null_residuals_are_orthogonal_to_the_covariates(family_name, columns):
    outcome, design = simulate_design(family_name)
    residuals, variances = compute_null_residuals(outcome, design[:, :columns])
    assert_allclose(residuals @ np.column_stack([np.ones(400), design[:, :columns]]), 0, atol=1e-5)
    fitted = outcome.value - residuals
    expected = {"quantitative": np.ones(400), "binary": fitted * (1 - fitted), "survival": fitted}
    assert_allclose(variances, expected[family_name], atol=1e-12)

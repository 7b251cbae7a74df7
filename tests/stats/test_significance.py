import numpy as np
import pytest
from scipy import integrate, stats

from prsflow.stats.outcome_families import BINARY, get_family
from prsflow.stats.outcomes import Outcome
from prsflow.stats.significance import (
    adjust_holm,
    compute_absolute_z,
    compute_normal_neg_log10_p,
    compute_student_neg_log10_p,
)
from tests.gwas.cohorts import create_trait, run_trait_gwas

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("t", "degrees_of_freedom"), [(2, 10), (36, 40_000), (38, 40_000), (400, 500_000), (5e3, 200)]
)
def test_student_p_values_are_the_integral_of_the_density_even_where_they_underflow(t, degrees_of_freedom):
    density = stats.t(degrees_of_freedom)
    scale = (degrees_of_freedom + t**2) / (degrees_of_freedom * t)
    ratio, _ = integrate.quad(lambda x: np.exp(density.logpdf(t + scale * x) - density.logpdf(t)), 0, np.inf)
    expected = -(density.logpdf(t) + np.log(2 * scale * ratio)) / np.log(10)
    assert compute_student_neg_log10_p(np.array([-t]), degrees_of_freedom)[0] == pytest.approx(
        expected, abs=1e-6
    )


def test_z_round_trips_through_a_p_value():
    z = np.array([0, 0.01, 2, 50, 1000])
    np.testing.assert_allclose(compute_absolute_z(compute_normal_neg_log10_p(z)), z, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("family_name", ["quantitative", "binary"])
def test_a_variant_that_is_the_trait_has_a_finite_effect_and_a_p_value_below_the_float_range(family_name):
    counts = 1.0 * (np.arange(3000) % 2)[None]
    result = run_trait_gwas(counts, create_trait(Outcome(get_family(family_name), counts[0]))).iloc[0]
    assert 0.99 < result["beta"] < 20
    assert 800 < result["neg_log10_p"] < np.inf


@pytest.mark.parametrize(
    ("family_name", "case_fraction", "carrier_count"),
    [("binary", 0.02, 50), ("survival", 0.02, 50), ("survival", 1.0, 6)],
)
def test_rare_variants_give_uniform_p_values_under_the_null(family_name, case_fraction, carrier_count):
    rng = np.random.default_rng(carrier_count)
    sample_count, variant_count = 1500, 4000
    covariates = rng.normal(size=(sample_count, 2))
    onset = rng.exponential(np.exp(-0.5 * covariates[:, 0]))
    end = np.quantile(onset, case_fraction)
    outcome = Outcome(
        get_family(family_name),
        1.0 * (onset <= end),
        np.minimum(onset, end) if family_name == "survival" else None,
    )
    frequencies = np.geomspace(carrier_count / 4, carrier_count * 4, variant_count)[:, None] / sample_count
    counts = rng.random((variant_count, sample_count), np.float32) < frequencies
    p_values = 10 ** -run_trait_gwas(counts, create_trait(outcome, covariates))["neg_log10_p"].dropna()
    assert 0.035 < (p_values < 0.05).mean() < 0.065
    assert 0.005 < (p_values < 0.01).mean() < 0.015
    assert (p_values < 0.001).mean() < 0.0025
    assert p_values.min() > 1e-6


def run_carrier_gwas(cases, carrier_count):
    """Test a variant per count of carrier cases, in 10,000 samples of which the first 200 are cases."""
    indices = np.arange(10_000)
    counts = np.array(
        [(indices < case_count) | (indices >= 10_000 - carrier_count + case_count) for case_count in cases]
    )
    return run_trait_gwas(counts, create_trait(Outcome(BINARY, 1.0 * (indices < 200))))


def test_an_excess_of_cases_among_few_carriers_has_about_the_exact_mid_p():
    cases = np.array([2, 3, 5, 8, 12])
    exact, p_values = stats.hypergeom(10_000, 200, 20), 10 ** -run_carrier_gwas(cases, 20)["neg_log10_p"]
    assert (p_values / (exact.sf(cases) + exact.pmf(cases) / 2)).between(0.4, 1).all()


@pytest.mark.parametrize(("cases", "carrier_count"), [(0, 1), (0, 30), (0, 600), (1, 1), (3, 3)])
def test_separation_gives_the_exact_probability_and_a_modest_effect(cases, carrier_count):
    result = run_carrier_gwas([cases], carrier_count).iloc[0]
    exact = stats.hypergeom(10_000, 200, carrier_count).pmf(cases)
    assert result["neg_log10_p"] == pytest.approx(-np.log10(exact), abs=0.03)
    assert np.sign(result["beta"]) == np.sign(result["z"]) == (1 if cases else -1)
    assert abs(result["beta"]) < 6
    assert result["standard_error"] < 2.5


def test_holm_adjusts_stepwise_and_ignores_nan():
    np.testing.assert_allclose(adjust_holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06])

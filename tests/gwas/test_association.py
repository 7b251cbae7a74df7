from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from prsflow.core.errors import InputError
from prsflow.gwas import association, likelihood
from prsflow.gwas.association import run_gwas
from prsflow.gwas.linear import group_traits
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.stats import optimization
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import fit_model
from tests.gwas.cohorts import (
    FAMILY_NAMES,
    create_trait,
    impute_mean,
    run_trait_gwas,
    simulate_outcome,
    simulate_study,
)
from tests.support import create_genotypes

STORED = Path(__file__).parent / "stored"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def stored_results():
    samples = pd.read_csv(STORED / "samples.tsv.gz", sep="\t").drop(columns="IID").astype(float)
    outcomes = [
        Outcome(QUANTITATIVE, samples["height"].to_numpy()),
        Outcome(BINARY, samples["disease"].to_numpy()),
        Outcome(SURVIVAL, *samples[["event", "years", "entry"]].to_numpy().T),
    ]
    traits = [create_trait(outcome, samples[["age", "sex", "pc"]].to_numpy()) for outcome in outcomes]
    genotypes = open_genotypes([STORED / "cohort.bed"])
    return dict(zip(FAMILY_NAMES, run_gwas(genotypes, np.arange(80), traits, threads=2), strict=True))


def fit_full_models(counts, trait):
    """Return each variant's effect, standard standard_error and signed root of the likelihood ratio."""
    null = fit_model(trait.outcome, trait.covariates, reported=slice(0)).log_likelihood
    designs = (
        np.column_stack([trait.covariates, row]) for row in impute_mean(counts[:, trait.sample_indices])
    )
    fits = [fit_model(trait.outcome, design, reported=slice(-1, None)) for design in designs]
    beta, standard_error, log_likelihood = np.array(
        [(fit.coefficients[-1], fit.standard_errors[-1], fit.log_likelihood) for fit in fits]
    ).T
    return beta, standard_error, np.sign(beta) * np.sqrt(2 * np.maximum(log_likelihood - null, 0))


def assert_near_full_fits(result, counts, trait):
    beta, standard_error, _ = fit_full_models(counts, trait)
    assert (np.abs(result["beta"] - beta) < 0.1 * standard_error).all()
    np.testing.assert_allclose(result["standard_error"], standard_error, rtol=0.05)


def test_linear_results_equal_plink2_to_the_printed_digits(stored_results):
    plink = pd.read_csv(STORED / "height.glm.linear", sep="\t")
    for column, plink_column in {"beta": "BETA", "standard_error": "SE", "neg_log10_p": "LOG10_P"}.items():
        last_digit = 10 ** (np.floor(np.log10(plink[plink_column].abs())) - 5)
        assert (
            np.abs(stored_results["quantitative"][column] - plink[plink_column]) < 0.51 * last_digit
        ).all()


def test_logistic_effects_are_within_a_tenth_of_a_standard_error_of_plink2(stored_results):
    plink, result = pd.read_csv(STORED / "disease.glm.logistic", sep="\t"), stored_results["binary"]
    assert result["z"].abs().max() > 10
    assert (np.abs(result["beta"] - plink["BETA"]) < 0.1 * plink["SE"]).all()
    np.testing.assert_allclose(result["standard_error"], plink["SE"], rtol=0.03)


def test_cox_effects_with_ties_and_delayed_entry_are_within_a_tenth_of_a_standard_error_of_coxph(
    stored_results,
):
    coxph, result = pd.read_csv(STORED / "coxph.tsv", sep="\t"), stored_results["survival"]
    assert result["z"].abs().max() > 10
    assert (np.abs(result["beta"] - coxph["beta"]) < 0.1 * coxph["standard_error"]).all()
    np.testing.assert_allclose(result["standard_error"], coxph["standard_error"], rtol=0.03)


def test_the_smallest_p_values_of_the_null_reference_equal_those_from_r(reference):
    trait = create_trait(Outcome(QUANTITATIVE, pd.read_csv(reference / "null.tsv", sep="\t")["y"].to_numpy()))
    (result,) = run_gwas(open_genotypes([reference / "null.bed"]), np.arange(100), [trait], threads=1)
    smallest = np.sort(10 ** -result["neg_log10_p"])[:3]
    np.testing.assert_allclose(smallest, [0.0007738269, 0.0144049898, 0.0185012440], rtol=1e-6)


@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_missing_call_is_imputed_by_the_mean_of_the_analyzed_samples(family_name, dosages):
    counts, trait = simulate_study(family_name, seed=1, dosages=dosages)
    trait = trait.take(np.nan_to_num(counts[5]) + np.arange(len(trait)) % 3 < 3)
    result = run_trait_gwas(counts, trait)
    assert_near_full_fits(result, counts, trait)
    np.testing.assert_allclose(result["frequency"], np.nanmean(counts[:, trait.sample_indices], axis=1) / 2)
    np.testing.assert_allclose(result["z"], fit_full_models(counts, trait)[2], atol=0.15)
    np.testing.assert_allclose(2 * stats.norm.sf(result["z"].abs()), 10 ** -result["neg_log10_p"], rtol=1e-8)


@pytest.mark.parametrize("sample_count", [120, 5000])
@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_effects_are_near_the_full_fit_in_small_and_large_studies(family_name, sample_count):
    counts, trait = simulate_study(family_name, seed=sample_count, sample_count=sample_count)
    counts = counts[np.abs(np.nanmean(counts, axis=1) - 1) < 0.75]
    assert_near_full_fits(run_trait_gwas(counts, trait), counts, trait)


def test_cox_effects_are_accurate_when_a_variant_is_correlated_with_entry_time():
    rng = np.random.default_rng(2)
    late = rng.random(4000) < 0.5
    counts = rng.binomial(2, np.where(late, 0.7, 0.3), (30, 4000)).astype(float)
    onset = rng.exponential(size=4000)
    trait = create_trait(Outcome(SURVIVAL, 1.0 * (onset < 1), late + np.minimum(onset, 1), 1.0 * late))
    assert_near_full_fits(run_trait_gwas(counts, trait), counts, trait)


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_a_variant_that_does_not_converge_gets_the_full_fit(family_name, monkeypatch):
    counts, trait = simulate_study(family_name, seed=3, variant_count=8)
    expected = run_trait_gwas(counts, trait)
    monkeypatch.setattr(likelihood, "MAX_ITERATIONS", 0)
    result = run_trait_gwas(counts, trait)
    assert result["beta"][0] == pytest.approx(fit_full_models(counts[:1], trait)[0][0], rel=1e-6)
    np.testing.assert_allclose(result["z"], expected["z"], atol=0.02)


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_a_covariate_level_without_cases_changes_nothing(family_name):
    counts, trait = simulate_study(family_name, seed=4)
    level = (trait.outcome.value == 0) & (np.arange(len(trait)) % 10 == 0)
    trait = create_trait(trait.outcome, np.column_stack([trait.covariates, level]))
    assert_near_full_fits(run_trait_gwas(counts, trait), counts, trait)


@pytest.mark.parametrize("dosages", [False, True])
def test_linear_traits_with_common_covariate_sums_get_exact_fits(dosages):
    counts, complete = simulate_study("quantitative", seed=5, variant_count=12, dosages=dosages)
    rng = np.random.default_rng(5)
    batch = np.arange(len(complete)) < 20
    complete = create_trait(complete.outcome, np.column_stack([complete.covariates, batch]))
    other = replace(complete, outcome=simulate_outcome("quantitative", 1e6 + complete.covariates[:, 1], rng))
    few_absent = [trait.take(rng.random(len(trait)) < 0.9) for trait in (complete, other)]
    other_covariates = replace(complete, covariates=complete.covariates**2)
    traits = [
        *few_absent,
        complete.take(~batch),
        other,
        other_covariates,
        complete,
        other.take(np.arange(300)),
    ]
    groups = group_traits(dict(enumerate(traits)), len(complete))
    assert [group.trait_indices for group in groups] == [[0, 1, 3, 5], [2], [4], [6]]
    for trait, result in zip(
        traits, run_gwas(create_genotypes(counts), np.arange(12), traits, 1), strict=True
    ):
        beta, standard_error, _ = fit_full_models(counts, trait)
        np.testing.assert_allclose(result[["beta", "standard_error"]].T, [beta, standard_error], rtol=1e-6)


@pytest.mark.parametrize("dosages", [False, True])
def test_shards_threads_and_passes_give_identical_results(dosages, monkeypatch):
    counts, _ = simulate_study("binary", seed=6, sample_count=301, variant_count=1100, dosages=dosages)
    traits = [
        simulate_study(family_name, seed=6, sample_count=301, variant_count=1100)[1]
        for family_name in FAMILY_NAMES
    ]
    traits.append(traits[0].take(np.arange(280)))
    genotypes, indices = create_genotypes(counts), np.arange(1100)
    unsharded = run_gwas(genotypes, indices, traits, threads=1)
    shards = [
        run_gwas(genotypes, shard_indices, traits, threads=3)
        for shard_indices in np.split(indices, [1024, 1024])
    ]
    for trait_index, expected in enumerate(unsharded):
        joined = pd.concat([shard[trait_index] for shard in shards], ignore_index=True)
        pd.testing.assert_frame_equal(joined, expected, check_exact=True)
    monkeypatch.setattr(association, "MAX_MATRIX_VALUES", 1)
    for result, expected in zip(run_gwas(genotypes, indices[:9], traits, threads=1), unsharded, strict=True):
        pd.testing.assert_frame_equal(result, expected[:9], rtol=1e-5)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_counting_the_other_allele_only_changes_the_sign(family_name):
    rng = np.random.default_rng(7)
    counts = 1.0 * (rng.random((12, 30_000)) < np.geomspace(1e-4, 0.5, 12)[:, None])
    trait = create_trait(simulate_outcome(family_name, np.zeros(30_000), rng))
    result, flipped = run_trait_gwas(counts, trait), run_trait_gwas(2 - counts, trait)
    np.testing.assert_allclose(result[["beta", "z"]], -flipped[["beta", "z"]], atol=5e-3)


@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_monomorphic_and_collinear_variants_are_not_tested(family_name, dosages):
    counts, trait = simulate_study(family_name, seed=8, variant_count=8, dosages=dosages)
    counts[0], counts[1], counts[2] = 0, np.where(np.isnan(counts[1]), np.nan, 1.7 if dosages else 2), np.nan
    counts[3] = 2 * trait.covariates[:, 0]
    counts[4] = np.arange(len(trait)) < 10
    result = run_trait_gwas(counts, trait.take(np.arange(10, len(trait))))
    estimates = result[["beta", "standard_error", "z", "neg_log10_p"]].to_numpy()
    assert np.isnan(estimates[:5]).all()
    assert np.isfinite(estimates[5:]).all()


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_trait_without_variance_has_no_results(family_name):
    counts, trait = simulate_study(family_name, seed=9, variant_count=8)
    constant = replace(trait, outcome=replace(trait.outcome, value=np.zeros(len(trait))))
    for empty in (constant, trait.take(np.arange(1)), trait.take(np.arange(0))):
        assert run_trait_gwas(counts, empty)["beta"].isna().all()


@pytest.mark.parametrize("family_name", ["quantitative", "binary"])
def test_a_trait_that_is_also_a_covariate_has_no_results(family_name):
    counts, trait = simulate_study(family_name, seed=9, variant_count=8)
    trait = create_trait(trait.outcome, np.column_stack([trait.covariates, trait.outcome.value]))
    assert run_trait_gwas(counts, trait)["beta"].isna().all()


def test_the_effective_size_is_that_of_a_balanced_study():
    value = 1.0 * (np.arange(100) < 20)
    outcomes = Outcome(QUANTITATIVE, value), Outcome(BINARY, value), Outcome(SURVIVAL, value, 1 + value)
    sizes = [association.compute_effective_size(create_trait(outcome)) for outcome in outcomes]
    assert sizes == pytest.approx([100, 4 / (1 / 20 + 1 / 80), 80])


def test_covariates_that_nearly_separate_a_tiny_study_give_no_false_hits():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        covariates, counts = rng.standard_t(2, (30, 5)), rng.binomial(2, 0.3, (12, 30))
        trait = create_trait(Outcome(BINARY, 1.0 * (np.arange(30) > 2)), covariates)
        assert not (run_trait_gwas(counts, trait)[["neg_log10_p", "standard_error"]] > [5, 10]).any(axis=None)


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_a_null_model_that_does_not_converge_raises_and_names_the_extreme_value(family_name, monkeypatch):
    counts, trait = simulate_study(family_name, seed=10, variant_count=8)
    trait.covariates[0, 2] = -99_999
    monkeypatch.setattr(optimization, "MAX_NEWTON_STEPS", 1)
    with pytest.raises(InputError, match="-99999, in 'x2'"):
        run_trait_gwas(counts, trait)

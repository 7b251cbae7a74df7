import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar

from prsflow.domain.genome import create_genome
from prsflow.gwas.association import run_gwas, scan_models
from prsflow.gwas.mixed import random_effects, solvers
from prsflow.gwas.mixed.relationship import MAX_GROUPS, assign_groups, measure_relatedness
from prsflow.methods import association
from prsflow.methods.association import fit_association_model
from prsflow.methods.bayesian import regression
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import fit_model
from tests.gwas.cohorts import (
    FAMILY_NAMES,
    create_trait,
    simulate_liability_outcome,
    simulate_outcome,
    simulate_sibships,
    simulate_study,
)
from tests.support import create_genotypes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
INDICES = np.arange(1600)
NULL_MASK = INDICES // 400 % 2 == 1


@pytest.fixture(scope="module")
def siblings():
    return simulate_sibships(50, 10, len(INDICES), seed=1, chromosome_count=4)


def read_counts(genotypes):
    return genotypes.read(np.arange(genotypes.variant_count)).to_dense().astype(float)


def simulate_liability(genotypes, seed):
    """The heritability is 0.7, from the odd chromosomes alone."""
    rng = np.random.default_rng(seed)
    genetic = rng.normal(size=len(INDICES)) * ~NULL_MASK @ read_counts(genotypes)
    return np.sqrt(0.7) * genetic / genetic.std() + np.sqrt(0.3) * rng.normal(size=len(genetic))


def run_model(genotypes, trait, model="auto", threads=1):
    indices = np.arange(genotypes.variant_count)
    fitted = fit_association_model(genotypes, indices, trait, model=model, seed=1, threads=threads)
    return scan_models(genotypes, indices, [fitted], threads)[0]


def fit_exact_loco(counts, groups, values, covariates):
    """Return beta and its standard error by generalised least squares, at the exact REML variance ratio."""
    design = np.column_stack([np.ones(len(values)), covariates])
    contrasts = np.linalg.svd(design)[0][:, design.shape[1] :]
    adjusted, values = counts @ contrasts, values @ contrasts
    standardized = adjusted / counts.std(axis=1, keepdims=True) / np.sqrt(len(counts))
    eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized)

    def compute_deviance(ratio):
        variances = 1 + ratio * eigenvalues
        return np.log(((values @ eigenvectors) ** 2 / variances).sum()) + np.log(variances).mean()

    ratio = minimize_scalar(compute_deviance, bounds=(0, 50)).x
    beta, standard_error = np.empty((2, len(counts)))
    for group in np.unique(groups):
        mask = groups == group
        inverse = np.linalg.inv(np.eye(len(values)) + ratio * standardized[~mask].T @ standardized[~mask])
        information = np.vecdot(adjusted[mask] @ inverse, adjusted[mask])
        beta[mask] = adjusted[mask] @ inverse @ values / information
        squares = values @ inverse @ values - beta[mask] ** 2 * information
        standard_error[mask] = np.sqrt(squares / (len(values) - 1) / information)
    return beta, standard_error


@pytest.mark.parametrize(("max_operations", "tolerance"), [(1e12, 0.02), (0, 0.06)])
def test_estimates_equal_generalized_least_squares(siblings, monkeypatch, max_operations, tolerance):
    monkeypatch.setattr(solvers, "MAX_DENSE_OPERATIONS", max_operations)
    covariates = np.random.default_rng(0).normal(size=(500, 2))
    outcome = Outcome(QUANTITATIVE, simulate_liability(siblings, 1) + covariates[:, 0])
    trait = create_trait(outcome, covariates).take(np.arange(500) % 9 > 0)
    result = run_model(siblings, trait)
    counts = read_counts(siblings)[:, trait.sample_indices]
    beta, standard_error = fit_exact_loco(counts, INDICES // 400, trait.outcome.value, trait.covariates)
    assert set(result["model"]) == {"mixed"}
    np.testing.assert_allclose(result["standard_error"], standard_error, rtol=tolerance)
    assert np.std((result["beta"] - beta) / standard_error) < 2 * tolerance


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_null_variants_are_calibrated_in_sibships(siblings, family_name):
    outcomes = [
        simulate_liability_outcome(family_name, simulate_liability(siblings, seed), 0.4) for seed in (1, 2)
    ]
    rates = {}
    for model in ("fixed", "auto"):
        tables = [run_model(siblings, create_trait(outcome), model)[NULL_MASK] for outcome in outcomes]
        rates[model] = (pd.concat(tables)["neg_log10_p"] > -np.log10(0.05)).mean()
    assert 0.03 < rates["auto"] < 0.07 < 0.1 < rates["fixed"]


def test_null_variants_are_calibrated_without_a_map(siblings):
    order = np.random.default_rng(0).permutation(len(INDICES))
    unmapped = create_genotypes(
        read_counts(siblings)[order], ["0"] * 1600, [0] * 1600, genome=create_genome([])
    )
    traits = [create_trait(Outcome(QUANTITATIVE, simulate_liability(siblings, seed))) for seed in (1, 2)]
    result = pd.concat([run_model(unmapped, trait)[NULL_MASK[order]] for trait in traits])
    assert 0.03 < (result["neg_log10_p"] > -np.log10(0.05)).mean() < 0.07


@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_without_polygenic_variance_the_tests_are_those_of_the_fixed_model(family_name, dosages, monkeypatch):
    monkeypatch.setattr(random_effects, "RATIO_GRID", np.zeros(1))
    counts, trait = simulate_study(family_name, seed=1, sample_count=400, dosages=dosages)
    counts[7], counts[8] = 0, 2 * trait.covariates[:, 0]
    mixed, fixed = (run_model(create_genotypes(counts), trait, model) for model in ("mixed", "fixed"))
    assert set(mixed["model"]) == {"mixed"}
    columns = ["beta", "standard_error", "z", "frequency"]
    np.testing.assert_allclose(mixed[columns], fixed[columns], atol=2e-3)


def test_the_saddlepoint_tail_holds_for_rare_variants_and_few_cases(siblings):
    rare = np.random.default_rng(1).random((3000, 500)) < 0.03
    genotypes = create_genotypes(
        np.vstack([read_counts(siblings), rare]), np.resize(["1", "2", "3", "4"], 4600)
    )
    outcome = simulate_liability_outcome("binary", simulate_liability(siblings, 3), 0.03)
    result = run_model(genotypes, create_trait(outcome), "mixed")[1600:]
    assert np.isfinite(result["z"]).all()
    assert (result["neg_log10_p"] > 3).sum() <= 8  # 3 are expected; the normal tail gives about 30.


def test_auto_gives_the_fixed_results_for_unrelated_samples(siblings):
    unrelated = simulate_sibships(500, 1, len(INDICES), seed=1, chromosome_count=4)
    trait = create_trait(Outcome(QUANTITATIVE, simulate_liability(unrelated, 1)))
    pd.testing.assert_frame_equal(
        run_model(unrelated, trait), run_gwas(unrelated, INDICES, [trait], 1)[0], check_exact=True
    )
    # Each sample has nine siblings, with a relationship of one half.
    assert measure_relatedness(siblings, INDICES, trait).excess == pytest.approx(9 / 4, rel=0.2)


def test_structure_counts_only_beyond_the_covariates():
    counts, trait = simulate_study("quantitative", seed=1, sample_count=500, variant_count=300)
    genotypes = create_genotypes(counts)
    assert run_model(genotypes, trait)["model"][0] == "fixed"
    assert run_model(genotypes, create_trait(trait.outcome))["model"][0] == "mixed"


def test_the_lines_of_a_cross_count_as_related():
    """Each line has one crossover per chromosome, between the haplotypes of two parents."""
    rng = np.random.default_rng(1)
    crossovers, first_parents = rng.integers(50, size=(4, 1, 300)), rng.random((4, 1, 300)) < 0.5
    counts = 2.0 * ((np.arange(50)[:, None] < crossovers) ^ first_parents).reshape(200, 300)
    genotypes = create_genotypes(
        counts, np.repeat(["1", "2", "3", "4"], 50), np.tile(np.arange(1, 51) * 10**6, 4)
    )
    assert (
        run_model(genotypes, create_trait(Outcome(QUANTITATIVE, rng.normal(size=300))))["model"][0] == "mixed"
    )


def test_shards_and_threads_give_identical_results(siblings):
    trait = create_trait(simulate_liability_outcome("binary", simulate_liability(siblings, 1), 0.3))
    model = pickle.loads(pickle.dumps(fit_association_model(siblings, INDICES, trait, seed=1, threads=3)))
    shards = [scan_models(siblings, shard, [model], 2)[0] for shard in np.split(INDICES, [1024, 1024])]
    pd.testing.assert_frame_equal(
        pd.concat(shards, ignore_index=True), run_model(siblings, trait), check_exact=True
    )


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_trait_without_variance_has_no_results(family_name):
    counts, trait = simulate_study(family_name, seed=9, variant_count=8)
    constant = replace(trait, outcome=replace(trait.outcome, value=np.zeros(len(trait))))
    for empty in (constant, trait.take(np.arange(1)), trait.take(np.arange(0))):
        assert run_model(create_genotypes(counts), empty, "mixed")["beta"].isna().all()


@pytest.mark.studies
@pytest.mark.parametrize("sibling_count", [1, 2])
def test_the_bayesian_offset_adds_power_without_shrinking_effects(sibling_count, monkeypatch):
    genotypes, rng = (
        simulate_sibships(1500 // sibling_count, sibling_count, 1600, seed=2),
        np.random.default_rng(12),
    )
    counts, causal_mask = read_counts(genotypes), INDICES % 16 == 0
    effects = causal_mask * rng.choice([-1, 1], len(INDICES)) * np.sqrt(0.7 / 100) / counts.std(axis=1)
    trait = create_trait(Outcome(QUANTITATIVE, effects @ counts + np.sqrt(0.3) * rng.normal(size=1500)))
    infinitesimal = run_model(genotypes, trait, "mixed")
    monkeypatch.setattr(association, "MIN_OFFSET_SAMPLES", 0)
    monkeypatch.setattr(regression, "MAX_EXACT_GENOTYPES", 0)
    result = run_model(genotypes, trait, "mixed")
    assert (result["z"][causal_mask] ** 2).mean() > 1.25 * (infinitesimal["z"][causal_mask] ** 2).mean()
    assert (result["z"][~causal_mask] ** 2).mean() == pytest.approx(1, abs=0.1)
    assert np.mean(result["beta"][causal_mask] / effects[causal_mask]) == pytest.approx(1, abs=0.05)


def test_many_contigs_are_merged_and_a_single_chromosome_is_divided():
    counts, names = np.zeros((1600, 2)), [f"scaffold{index // 4}" for index in INDICES]
    contigs = assign_groups(
        create_genotypes(counts, names, genome=create_genome(dict.fromkeys(names))), INDICES
    )
    assert len(set(contigs)) == MAX_GROUPS and (np.ptp(contigs.reshape(-1, 4), axis=1) == 0).all()
    np.testing.assert_array_equal(assign_groups(create_genotypes(counts), INDICES), INDICES // 200)


@pytest.mark.parametrize("model", ["fixed", "mixed"])
@pytest.mark.parametrize("stratum_size", [2, 50])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_strata_are_conditioned_on(family_name, stratum_size, model):
    """The strata shift both the allele frequencies and the risk, and one covariate is constant in each."""
    rng, strata = np.random.default_rng(1), np.arange(1000) // stratum_size
    shifts = rng.uniform(-1, 1, strata.max() + 1)[strata]
    counts = 1.0 * rng.binomial(2, 0.5 + 0.3 * shifts, (24, 1000))
    counts[-1] = shifts > 0
    covariates = np.column_stack([rng.normal(size=1000), rng.normal(size=1000)[strata]])
    outcome = simulate_outcome(family_name, 0.8 * shifts + 0.3 * counts[0] + 0.3 * covariates[:, 0], rng)
    trait = replace(create_trait(outcome, covariates), strata=strata)
    result = run_model(create_genotypes(counts), trait, model)
    assert set(result["model"]) == {model} and np.isnan(result["beta"][23])
    fits = [fit_model(outcome, np.column_stack([covariates[:, 0], row]), strata=strata) for row in counts[:8]]
    beta, standard_error = np.array([(fit.coefficients[1], fit.standard_errors[1]) for fit in fits]).T
    if family_name == "survival" and stratum_size == 2:
        # Martingale residuals also compare the members of a pair with other pairs' times, so SEs are smaller.
        assert (np.abs(result["beta"][:8] - beta) < 1.5 * standard_error).all()
        assert (result["z"][1:23] ** 2).mean() < 1.6
    else:
        tolerance = 1e-5 if (family_name, model) == ("quantitative", "fixed") else 0.6
        assert (np.abs(result["beta"][:8] - beta) < tolerance * standard_error).all()
        np.testing.assert_allclose(result["standard_error"][:8], standard_error, rtol=0.06)


@pytest.mark.parametrize("family_name", ["quantitative", "binary"])
def test_a_trait_that_is_constant_within_strata_has_no_results(family_name):
    counts, trait = simulate_study(family_name, seed=9, variant_count=8)
    strata = np.unique(trait.outcome.value, return_inverse=True)[1]
    assert run_model(create_genotypes(counts), replace(trait, strata=strata), "mixed")["beta"].isna().all()

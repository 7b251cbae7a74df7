from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from prsflow.io.genotypes.opening import open_genotypes
from prsflow.pitfalls import audit_pitfalls
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import compute_null_residuals
from tests.gwas.cohorts import FAMILY_NAMES, create_trait, impute_mean, simulate_study
from tests.support import create_genotypes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def run_audit(counts, traits, is_target, seed=1, threads=1):
    return audit_pitfalls(create_genotypes(counts), np.arange(len(counts)), traits, is_target, seed, threads)


def compute_residuals(values, columns):
    design = np.column_stack([np.ones(len(values)), columns])
    return values - design @ np.linalg.lstsq(design, values, rcond=1e-9)[0]


def compute_expected_r2(counts, values, is_target):
    """A direct implementation of the four analyses."""
    imputed = impute_mean(counts)
    fixed_indices = np.rint(np.linspace(0, len(counts) - 1, min(len(counts), len(values) // 10))).astype(int)
    top_indices = np.argsort([-abs(np.corrcoef(row, values)[0, 1]) for row in imputed])[:10]
    joint = [
        1 - compute_residuals(values, imputed[indices].T).var() / values.var()
        for indices in (fixed_indices, top_indices)
    ]

    def compute_target_r2(training_mask):
        means = np.nanmean(counts[fixed_indices][:, training_mask], axis=1, keepdims=True)
        calls = np.where(np.isnan(counts[fixed_indices]), means, counts[fixed_indices])
        score = [np.polyfit(row[training_mask], values[training_mask], 1)[0] for row in calls] @ calls
        return np.corrcoef(score[is_target], values[is_target])[0, 1] ** 2

    return [*joint, compute_target_r2(np.ones_like(is_target)), compute_target_r2(~is_target)]


@pytest.fixture(scope="module")
def null_audit(reference):
    samples = pd.read_csv(reference / "null.tsv", sep="\t")
    trait = create_trait(Outcome(QUANTITATIVE, samples["y"].to_numpy()))
    genotypes, is_target = open_genotypes([reference / "null.bed"]), (samples["set"] == "target").to_numpy()
    return audit_pitfalls(genotypes, np.arange(100), [trait], is_target, seed=1, threads=2)["pitfalls"]


def test_the_null_reference_matches_r(null_audit):
    assert list(null_audit["analysis"]) == ["in_sample", "winners_curse", "overlap", "held_out"]
    np.testing.assert_allclose(null_audit["r2"], [0.08951179, 0.04027331, 0.1573479, 0.001510061], rtol=1e-6)
    assert null_audit[["n", "variants"]].to_numpy().tolist() == [
        [1000, 100],
        [1000, 10],
        [100, 100],
        [100, 100],
    ]


def test_permutations_give_what_theory_expects(null_audit):
    """The largest ten of 100 chi-squares average 4.3. With overlap, r² is m / (n + m), plus noise."""
    theory = [100 / 999, 43 / 1000, 100 / 1100 + 0.01, 1 / 99]
    assert (np.abs(null_audit["expected_under_null"] / theory - 1) < [0.03, 0.08, 0.12, 0.25]).all()


@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_each_outcome_family_matches_the_direct_implementation(family_name, dosages):
    counts, trait = simulate_study(family_name, seed=2, sample_count=500, variant_count=1100, dosages=dosages)
    counts[:60] = counts[0]
    trait, is_target = trait.take(np.arange(500) % 9 > 0), np.arange(500) % 4 == 0
    values = compute_residuals(trait.outcome.value, trait.covariates)
    if family_name == "survival":
        values, _ = compute_null_residuals(trait.outcome, trait.covariates)
    expected = compute_expected_r2(counts[:, trait.sample_indices], values, is_target[trait.sample_indices])
    np.testing.assert_allclose(run_audit(counts, [trait], is_target)["pitfalls"]["r2"], expected, rtol=1e-5)


def test_traits_with_different_samples_get_the_same_r2_together_as_apart():
    counts, is_target = (
        np.nan_to_num(simulate_study("binary", seed=3, variant_count=20)[0]),
        np.arange(900) % 5 == 0,
    )
    selections = np.arange(800), np.arange(600, 900), np.arange(50, 150)
    traits = [
        simulate_study(family_name, seed=3, variant_count=20)[1].take(selection)
        for family_name, selection in zip(FAMILY_NAMES, selections, strict=True)
    ]
    separate = pd.concat(
        [run_audit(counts, [trait], is_target)["pitfalls"] for trait in traits], ignore_index=True
    )
    combined = run_audit(counts, traits, is_target)["pitfalls"]
    pd.testing.assert_frame_equal(
        *(table.drop(columns="expected_under_null") for table in (combined, separate))
    )
    pd.testing.assert_frame_equal(
        combined, run_audit(counts, traits, is_target, threads=3)["pitfalls"], check_exact=True
    )
    reseeded = run_audit(counts, traits, is_target, seed=2)["pitfalls"]
    assert (reseeded["expected_under_null"] != combined["expected_under_null"]).all()


def test_strata_are_adjusted_for_as_dummies_are():
    counts, trait = simulate_study("quantitative", seed=4, variant_count=20)
    strata, is_target = np.arange(900) % 7, np.arange(900) < 200
    dummies = np.column_stack([trait.covariates, np.eye(7)[strata, 1:]])
    actual, expected = (
        run_audit(counts, [variant], is_target)["pitfalls"]["r2"]
        for variant in (replace(trait, strata=strata), replace(trait, covariates=dummies))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_the_audit_of_a_weighted_trait_is_labelled_unweighted():
    counts, trait = simulate_study("quantitative", seed=4, variant_count=8)
    tables = run_audit(counts, [replace(trait, sample_weights=np.linspace(1, 2, 900))], np.arange(900) < 200)
    assert [diagnostic.code for diagnostic in tables.diagnostics] == ["pitfall_audit_unweighted"]


def test_without_a_split_only_the_in_sample_analyses_have_values():
    counts, trait = simulate_study("quantitative", seed=4, variant_count=8)
    table = run_audit(counts, [trait], np.ones(900, bool))["pitfalls"]
    assert list(table["r2"].notna()) == [True, True, False, False]
    assert list(table["variants"]) == [8] * 4


def test_monomorphic_variants_explain_nothing():
    _, trait = simulate_study("quantitative", seed=4, variant_count=8)
    table = run_audit(np.ones((3, 900)), [trait], np.arange(900) < 200)["pitfalls"]
    np.testing.assert_array_equal(table["r2"], [0, 0, np.nan, np.nan])


def test_tiny_and_constant_traits_are_skipped_with_a_diagnostic():
    counts, trait = simulate_study("binary", seed=5, variant_count=8)
    constant = create_trait(Outcome(QUANTITATIVE, np.full(900, 0.1)), name="constant")
    tables = run_audit(counts, [trait.take(np.arange(12)), constant], np.arange(900) < 200)
    assert tables["pitfalls"].empty
    assert [(diagnostic.code, diagnostic.trait) for diagnostic in tables.diagnostics] == [
        ("pitfall_audit_skipped", "binary"),
        ("pitfall_audit_skipped", "constant"),
    ]

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import nnls

from prsflow.core.errors import InputError
from prsflow.domain.genome import create_genome
from prsflow.domain.traits import DISCOVERY, TARGET, TUNING, TrainingTrait, TraitData
from prsflow.domain.weights import Weights
from prsflow.gwas.association import run_gwas
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.methods.fitting import fit_weights
from prsflow.methods.settings import ScoreSettings, create_default_scores, get_requirements
from prsflow.methods.stacking import combine_weights, fit_coefficients
from prsflow.methods.tuning import SampleTuning, TuningScore
from prsflow.scoring.scores import compute_scores
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from tests.methods.cohorts import (
    compute_ld,
    compute_r2,
    create_mapped_genotypes,
    simulate_ld_counts,
    simulate_trait,
)

SETS = np.repeat([DISCOVERY, TUNING, TARGET], [500, 400, 900])
VARIANT_INDICES = np.arange(600)
ENSEMBLE, BAYES = ScoreSettings(method="ensemble"), ScoreSettings(method="bayes")
TRUE_WEIGHTS = Weights.from_effects(
    VARIANT_INDICES[::6], np.random.default_rng(1).normal(size=100) / 10, np.full(100, np.nan)
)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    genotypes = create_mapped_genotypes(simulate_ld_counts(600, len(SETS), 1, missing_rate=0.01), 2)
    return genotypes, compute_ld(tmp_path_factory.mktemp("ld"), genotypes, np.flatnonzero(SETS != TARGET))


@pytest.fixture(scope="module")
def genetic(cohort):
    values = compute_scores(cohort[0], [TRUE_WEIGHTS], 1)[:, 0]
    return 0.7 * (values - values.mean()) / values.std()


def fit_scores(cohort, trait, scores, sets=SETS, **overrides):
    genotypes, ld = cohort
    training = TrainingTrait(trait.take(sets[trait.sample_indices] != TARGET), sets)
    statistics = run_gwas(genotypes, ld.variant_indices, [training.discovery, training.data], 1)
    inputs = {
        "external_statistics": {},
        "external_weights": {},
        "discovery": statistics[0],
        "training": statistics[1],
    }
    return fit_weights(
        genotypes=genotypes, ld=ld, scores=scores, trait=training, seed=1, threads=1, **inputs | overrides
    )


def compute_accuracies(cohort, result, genetic):
    scores = compute_scores(cohort[0], list(result.weights.values()), 1)[SETS == TARGET]
    return {
        name: compute_r2(score, genetic[SETS == TARGET])
        for name, score in zip(result.weights, scores.T, strict=True)
    }


def test_the_default_ensemble_matches_bayes_and_beats_clumping(cohort, genetic):
    result = pickle.loads(
        pickle.dumps(fit_scores(cohort, simulate_trait(genetic, 1), create_default_scores()))
    )
    accuracies = compute_accuracies(cohort, result, genetic)
    assert accuracies["ensemble"] > 0.99 * accuracies["bayes"] > accuracies["ct"] > 0.4
    search = result.tables["threshold_search"]
    assert search.loc[search["chosen"], "tuning_r2"].item() == search["tuning_r2"].max()
    assert len(result.tables["ensemble"]) == len(search) + 1


def test_the_selected_threshold_is_refitted_on_discovery_and_tuning(cohort, genetic):
    trait = simulate_trait(genetic, 1)
    result = fit_scores(cohort, trait, {"ct": ScoreSettings(method="clump_threshold")})
    selected = result.tables["threshold_search"].query("chosen").iloc[0]
    fixed = {"ct": ScoreSettings(method="clump_threshold", p=selected["p"], r2=selected["r2"])}
    weights = fit_scores(cohort, trait, fixed, discovery=None).weights["ct"]
    training_gwas = run_gwas(cohort[0], VARIANT_INDICES, [trait.take(SETS != TARGET)], 1)[0]
    np.testing.assert_array_equal(result.weights["ct"].by_dosage, weights.by_dosage)
    np.testing.assert_allclose(
        weights.by_dosage[:, 1], training_gwas["beta"][weights.variant_indices], rtol=1e-5
    )


def test_an_external_score_joins_the_ensemble_only_when_its_overlap_is_declared(cohort, genetic):
    accuracies = {}
    for overlap in ("none", "unknown"):
        scores = {
            "all": ENSEMBLE,
            "bayes": BAYES,
            "external": ScoreSettings(weights="external.txt", overlap=overlap),
        }
        result = fit_scores(
            cohort, simulate_trait(genetic, 1), scores, external_weights={"external": TRUE_WEIGHTS}
        )
        accuracies[overlap] = compute_accuracies(cohort, result, genetic)
        assert ("external" in set(result.tables["ensemble"]["candidate"])) == (overlap == "none")
    assert (
        accuracies["none"]["all"]
        > 0.95
        > accuracies["unknown"]["all"]
        == pytest.approx(accuracies["unknown"]["bayes"])
    )


def test_an_ensemble_alone_uses_the_built_in_candidates(cohort, genetic):
    scores = {"bayes": ENSEMBLE, "mine": ScoreSettings(column="prs", overlap="none")}
    assert get_requirements(scores).gwas and get_requirements(scores).correlations
    assert not get_requirements({"all": ENSEMBLE, "ct": ScoreSettings(method="clump_threshold")}).correlations
    assert (
        compute_accuracies(cohort, fit_scores(cohort, simulate_trait(genetic, 1), scores), genetic)["bayes"]
        > 0.55
    )


def test_a_null_trait_gives_finite_scores_that_predict_nothing(cohort):
    trait = simulate_trait(np.zeros(len(SETS)), 2)
    result = fit_scores(cohort, trait, create_default_scores())
    assert max(compute_accuracies(cohort, result, trait.outcome.value).values()) < 0.01


def test_external_statistics_need_no_trait_but_an_ensemble_of_scoring_files_does(cohort, genetic):
    statistics = run_gwas(cohort[0], VARIANT_INDICES, [simulate_trait(genetic, 1)], 1)[0]
    inputs = {"genotypes": cohort[0], "ld": cohort[1], "trait": None, "discovery": None, "training": None}
    inputs |= {"external_statistics": {"a": statistics}, "external_weights": {}, "seed": 1, "threads": 1}
    fixed = ScoreSettings(method="clump_threshold", sumstats="a.txt", p=1e-3, r2=0.1)
    assert len(fit_weights(scores={"a": fixed}, **inputs).weights["a"]) > 5
    tuned = fit_weights(scores={"a": fixed.model_copy(update={"p": None})}, **inputs)
    assert [diagnostic.code for diagnostic in tuned.tables.diagnostics] == ["tuned_from_statistics"]
    scores = {"a": ENSEMBLE, "b": ScoreSettings(weights="b.txt", overlap="none")}
    with pytest.raises(InputError, match="has no tuning set"):
        fit_weights(scores=scores, **inputs | {"external_weights": {"b": TRUE_WEIGHTS}})


def test_a_tuning_set_without_cases_is_rejected(cohort, genetic):
    trait = simulate_trait(genetic, 1, "binary")
    trait = replace(trait, outcome=Outcome(BINARY, trait.outcome.value * (SETS != TUNING)))
    with pytest.raises(InputError, match=r"same outcome\. Raise `split\.tuning`"):
        fit_scores(cohort, trait, {"ct": ScoreSettings(method="clump_threshold")})


def test_tuning_r2_is_the_partial_r2(cohort, genetic):
    tuning = simulate_trait(genetic, 1).take(SETS == TUNING)
    score, empty = SampleTuning(cohort[0], tuning, None, 1).evaluate(
        [TRUE_WEIGHTS, Weights.from_effects(VARIANT_INDICES, 0.0 * VARIANT_INDICES, 0.0 * VARIANT_INDICES)]
    )
    design = sm.add_constant(np.column_stack([tuning.covariates, genetic[tuning.sample_indices]]))
    full, null = (sm.OLS(tuning.outcome.value, columns).fit().ssr for columns in (design, design[:, :2]))
    assert score.r2 == pytest.approx(1 - full / null, rel=1e-3)
    assert (empty.sd, empty.r2) == (0, 0)


def create_tuning_scores(scores, trait):
    scores, trait = ((values - values.mean(axis=0)) / values.std(axis=0) for values in (scores, trait))
    return [TuningScore(score, 1.0, score @ trait / len(trait)) for score in scores.T], scores, trait


def test_unpenalised_coefficients_are_non_negative_least_squares():
    random = np.random.default_rng(1)
    scores = random.normal(size=(500, 5)) + random.normal(size=(500, 1))
    tuning_scores, scores, trait = create_tuning_scores(
        scores, scores @ [1, 0.5, -0.5, 0, 0.2] + random.normal(size=500)
    )
    np.testing.assert_allclose(
        fit_coefficients(tuning_scores, np.zeros(5), 0, 0.0, 500), nnls(scores, trait)[0], atol=1e-5
    )


def test_a_tiny_tuning_set_leaves_the_ensemble_near_its_anchor():
    random, relative_accuracies = np.random.default_rng(2), []
    for _ in range(100):
        best = random.normal(size=(60, 1))
        scores = np.hstack([best, 0.7 * best + 0.71 * random.normal(size=(60, 10))])
        tuning_scores, _, _ = create_tuning_scores(scores, 0.3 * best[:, 0] + random.normal(size=60))
        anchor, *others = fit_coefficients(tuning_scores, np.full(11, 2.0), 0, 0.08, 60)
        signal = (anchor + 0.7 * np.sum(others)) ** 2
        relative_accuracies.append(signal / (signal + 0.5 * np.sum(np.square(others))))
    assert np.mean(relative_accuracies) > 0.98


def test_combined_weights_score_the_weighted_sum(cohort):
    recessive = Weights(VARIANT_INDICES[:12:2], np.tile([1.0, 1.0, 3.0], (6, 1)), np.full(6, np.nan))
    scores = compute_scores(
        cohort[0], [TRUE_WEIGHTS, recessive, combine_weights([(2.0, TRUE_WEIGHTS), (0.5, recessive)])], 1
    )
    assert np.ptp(scores @ [2, 0.5, -1]) < 1e-9


def test_mice_cd8_is_predicted_at_least_as_well_as_by_gblup(public_data, tmp_path):
    genotypes = open_genotypes([public_data / "mice/mice.bed"])
    table = pd.read_csv(public_data / "mice/phenotypes.tsv", sep="\t", index_col="IID").reindex(
        genotypes.samples["IID"]
    )
    sets, mice = table["set"].fillna(TARGET).to_numpy(), np.arange(len(table))
    sets = np.where((sets == DISCOVERY) & (pd.factorize(genotypes.samples["FID"])[0] % 8 == 0), TUNING, sets)
    trait = TraitData(
        "CD8", mice, Outcome(QUANTITATIVE, table["CD8"].to_numpy()), np.empty((len(mice), 0)), (), mice
    )
    trait = trait.take(table["CD8"].notna().to_numpy() & table["set"].notna().to_numpy())
    ld = compute_ld(tmp_path, genotypes, np.flatnonzero(sets != TARGET))
    weights = fit_scores((genotypes, ld), trait, {"ensemble": ENSEMBLE}, sets).weights["ensemble"]
    target = trait.take(sets[trait.sample_indices] == TARGET)
    assert (
        compute_r2(compute_scores(genotypes, [weights], 1)[target.sample_indices, 0], target.outcome.value)
        > 0.3
    )


def test_a_threshold_that_no_variant_passes_gives_a_warning(cohort, genetic):
    result = fit_scores(
        cohort, simulate_trait(genetic, 1), {"ct": ScoreSettings(method="clump_threshold", p=1e-200, r2=0.1)}
    )
    assert not len(result.weights["ct"])
    warnings = [diagnostic for diagnostic in result.tables.diagnostics if diagnostic.level == "warning"]
    assert [(warning.code, warning.score) for warning in warnings] == [("no_weights", "ct")]


def test_the_expected_accuracy_is_near_the_observed(cohort, genetic):
    trait, scores = simulate_trait(genetic, 1), {"bayes": BAYES}
    result = fit_scores(cohort, trait, scores)
    (observed,) = SampleTuning(cohort[0], trait.take(SETS == TARGET), None, 1).evaluate(
        [result.weights["bayes"]]
    )
    assert result.tables["bayes_fits"]["expected_r2"].item() == pytest.approx(observed.r2, abs=0.06)
    binary = fit_scores(cohort, simulate_trait(genetic, 1, "binary"), scores)
    assert np.isnan(binary.tables["bayes_fits"]["expected_r2"].item())


def test_markers_without_a_map_give_the_weights_of_evenly_spaced_ones(cohort, genetic, tmp_path_factory):
    mapped = cohort[0].variants.assign(chromosome="1", position=10_000 * (1 + VARIANT_INDICES))
    weights = []
    for variants in (mapped, mapped.assign(chromosome="0", position=0)):
        genotypes = replace(cohort[0], variants=variants, genome=create_genome(["1"]))
        ld = compute_ld(tmp_path_factory.mktemp("ld"), genotypes)
        weights.append(
            fit_scores((genotypes, ld), simulate_trait(genetic, 1), create_default_scores()).weights
        )
    for name, expected in weights[0].items():
        np.testing.assert_array_equal(weights[1][name].by_dosage, expected.by_dosage)


def test_tuning_and_bayes_adjust_for_strata(cohort, genetic):
    """The strata follow the genetic value, and shift the trait by far more than it does."""
    trait, strata = (
        simulate_trait(genetic, 1),
        np.digitize(genetic + np.resize([-1, 0, 1], len(genetic)), [-1, 0, 1]),
    )
    trait = replace(trait, outcome=Outcome(QUANTITATIVE, trait.outcome.value - 50 * strata), strata=strata)
    indicators = np.column_stack([trait.covariates, strata[:, None] == np.arange(1, 4)])
    reference = replace(trait, covariates=indicators, covariate_names=tuple("abcd"), strata=None)
    (score,), (expected,) = (
        SampleTuning(cohort[0], data, None, 1).evaluate([TRUE_WEIGHTS]) for data in (trait, reference)
    )
    assert score.r2 == pytest.approx(expected.r2)
    accuracies = [
        compute_accuracies(cohort, fit_scores(cohort, data, {"bayes": BAYES}), genetic)
        for data in (trait, reference)
    ]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.02)

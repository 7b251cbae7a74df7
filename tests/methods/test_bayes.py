from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from prsflow.gwas.association import run_gwas
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.methods.bayesian import regression, samplers
from prsflow.methods.bayesian.regression import fit_bayes
from prsflow.methods.bayesian.samplers import VARIANCES, BandSampler, MixturePrior, sample_exactly
from prsflow.methods.individual_data import GenotypeOperator
from prsflow.scoring.scores import compute_scores
from tests.methods.cohorts import (
    compute_ld,
    compute_r2,
    create_mapped_genotypes,
    simulate_genetic_values,
    simulate_ld_counts,
    simulate_trait,
)
from tests.support import create_genotypes

VARIANT_COUNT, TRAINING, HELD_OUT = 2400, np.arange(2000), slice(2000, None)


@pytest.fixture(scope="module")
def counts():
    return simulate_ld_counts(VARIANT_COUNT, 3500, 1, missing_rate=0.01)


@pytest.fixture(scope="module")
def cohort(counts, tmp_path_factory):
    genotypes = create_mapped_genotypes(counts, 4)
    return genotypes, compute_ld(tmp_path_factory.mktemp("ld"), genotypes, TRAINING)


@pytest.fixture
def banded_sampler(monkeypatch):
    """Use the banded sampler, as for a large cohort."""
    monkeypatch.setattr(regression, "MAX_EXACT_GENOTYPES", 0)
    monkeypatch.setattr(regression, "MAX_EXACT_GENOTYPES_IF_RELATED", 0)
    monkeypatch.setattr(samplers, "MAX_CHAINS", 2)


def fit_and_score(
    genotypes, ld, trait, *, use_genotypes=True, threads=1, transform=lambda statistics: statistics
):
    """Return the fit to the training samples, and its score in the held-out samples."""
    trait = trait.take(TRAINING)
    statistics = transform(run_gwas(genotypes, np.arange(VARIANT_COUNT), [trait], 1)[0])
    random = np.random.default_rng(1)
    fit = fit_bayes(
        statistics,
        ld,
        individual_data=(genotypes, trait) if use_genotypes else None,
        random=random,
        threads=threads,
    )
    return fit, compute_scores(genotypes, [fit.weights], 1)[HELD_OUT, 0]


def compute_exact_mean(gram, products, variances, proportions):
    """Sum over every assignment of effects to components. The noise has variance 1."""
    weights, means = [], []
    for components in np.ndindex(*[len(proportions)] * len(gram)):
        prior = np.diag(variances[list(components)])
        mean = np.linalg.solve(np.eye(len(gram)) + prior @ gram, prior @ products)
        evidence = np.exp(products @ mean / 2) / np.sqrt(np.linalg.det(np.eye(len(gram)) + prior @ gram))
        weights.append(evidence * proportions[list(components)].prod())
        means.append(mean)
    return np.average(means, axis=0, weights=weights)


def test_both_samplers_reach_the_exact_posterior_mean(tmp_path, monkeypatch):
    monkeypatch.setattr(MixturePrior, "update", lambda *_: None)
    monkeypatch.setattr(samplers, "SWEEPS_PER_ROUND", 200)
    counts, n = simulate_ld_counts(3, 2000, 2), np.full(3, 2000.0)
    genotypes, trait = create_genotypes(counts), simulate_trait(0.1 * (counts[1] - counts[1].mean()), 3)
    operator = GenotypeOperator(genotypes, trait, np.arange(3), 1)
    prior = MixturePrior(np.full(3, 0.3), n, 0.01)
    prior.proportions = np.full(len(VARIANCES), 1 / len(VARIANCES))
    expected = compute_exact_mean(
        2000 * np.corrcoef(counts), 2000 * operator.marginal, VARIANCES / 2000, prior.proportions
    )
    bands, random = [compute_ld(tmp_path, genotypes).read_chromosome(0).band], np.random.default_rng(1)
    band_sampler = BandSampler(bands, operator.marginal, n, prior, ld_scale=1.0, random=random, threads=1)
    assert np.abs(expected).max() > 0.02
    np.testing.assert_allclose(band_sampler.run_chain(burn_in=1, round_count=60).mean, expected, atol=0.003)
    np.testing.assert_allclose(sample_exactly(operator, prior, random).mean, expected, atol=0.003)


@pytest.mark.parametrize("causal_count", [24, 480])
def test_heritability_and_polygenicity_are_estimated(counts, cohort, banded_sampler, causal_count):
    genetic = simulate_genetic_values(counts, causal_count, 0.5, 1)
    fit, score = fit_and_score(*cohort, simulate_trait(genetic, 2))
    assert (fit.data_level, fit.ld_shrinkage) == ("individual", 0)
    assert fit.heritability == pytest.approx(0.5, abs=0.07)
    assert 0.3 < fit.polygenicity / (causal_count / VARIANT_COUNT) < 3
    assert np.polyfit(score, 9 * genetic[HELD_OUT], 1)[0] == pytest.approx(1, abs=0.15)


def test_refinement_beats_summary_statistics_and_nears_the_exact_fit(counts, cohort, request):
    genetic = simulate_genetic_values(counts, 240, 0.7, 3)
    trait = simulate_trait(genetic, 4)
    exact = compute_r2(fit_and_score(*cohort, trait)[1], genetic[HELD_OUT])
    request.getfixturevalue("banded_sampler")
    refined, summary = (
        compute_r2(fit_and_score(*cohort, trait, use_genotypes=use_genotypes)[1], genetic[HELD_OUT])
        for use_genotypes in (True, False)
    )
    assert refined > 1.1 * summary
    assert refined > 0.96 * exact


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_binary_and_survival_traits_are_predicted(counts, cohort, banded_sampler, family_name):
    genetic = simulate_genetic_values(counts, 24, 0.5, 5)
    assert (
        np.corrcoef(fit_and_score(*cohort, simulate_trait(genetic, 6, family_name))[1], genetic[HELD_OUT])[
            0, 1
        ]
        > 0.88
    )


@pytest.mark.parametrize("use_genotypes", [True, False])
def test_a_null_trait_has_no_heritability(cohort, banded_sampler, use_genotypes):
    fit, score = fit_and_score(*cohort, simulate_trait(np.zeros(3500), 7), use_genotypes=use_genotypes)
    assert fit.heritability < 0.04 and score.var() < 0.005 * 81


def test_the_thread_count_does_not_change_the_result(counts, cohort, banded_sampler):
    trait = simulate_trait(simulate_genetic_values(counts, 24, 0.5, 1), 2)
    assert fit_and_score(*cohort, trait)[1].tobytes() == fit_and_score(*cohort, trait, threads=3)[1].tobytes()


def test_statistics_that_contradict_the_ld_are_regularised(counts, cohort, banded_sampler):
    def flip_signs(statistics):
        signs = np.where(np.arange(VARIANT_COUNT) % 10 == 0, -1, 1)
        return statistics.assign(z=3 * signs * statistics["z"], n_effective=9 * statistics["n"]).assign(
            standard_error=statistics["standard_error"] / 3
        )

    genetic = simulate_genetic_values(counts, 24, 0.5, 1)
    fit, score = fit_and_score(*cohort, simulate_trait(genetic, 2), use_genotypes=False, transform=flip_signs)
    assert fit.ld_shrinkage > 0.05
    assert compute_r2(score, genetic[HELD_OUT]) > 0.25 and score.var() < 81


def test_variants_without_a_statistic_get_no_weight(counts, cohort, banded_sampler):
    trait = simulate_trait(simulate_genetic_values(counts, 24, 0.5, 1), 2)
    fit, _ = fit_and_score(
        *cohort,
        trait,
        transform=lambda table: table[::2].assign(beta=table["beta"].where(table["variant_index"] > 0)),
    )
    np.testing.assert_array_equal(fit.weights.variant_indices, np.arange(2, VARIANT_COUNT, 2))
    assert not len(fit_and_score(*cohort, trait, transform=lambda table: table[:0])[0].weights)


def test_the_fit_is_robust_to_unadjusted_population_stratification(counts, banded_sampler, tmp_path):
    second_population, mixed = np.arange(3500) % 2 == 1, counts.copy()
    mixed[:, second_population] = np.where(
        np.nanmean(counts, axis=1)[:, None] > 0.7,
        2 - counts[:, second_population],
        counts[:, second_population],
    )
    genotypes, genetic = create_mapped_genotypes(mixed, 4), simulate_genetic_values(mixed, 24, 0.5, 1)
    trait = simulate_trait(genetic, 2)
    trait = replace(trait, outcome=replace(trait.outcome, value=trait.outcome.value + 5 * second_population))
    fit, score = fit_and_score(genotypes, compute_ld(tmp_path, genotypes, TRAINING), trait)
    assert fit.data_level == "individual"
    assert compute_r2(score[::2], genetic[HELD_OUT][::2]) > 0.85


def test_biobank_height_with_ld_from_378_samples_is_stable(public_data, tmp_path, monkeypatch):
    monkeypatch.setattr(samplers, "MAX_CHAINS", 1)
    genotypes = open_genotypes([public_data / "chr22/1000G_eur_chr22.bed"])
    height = pd.read_csv(public_data / "chr22/ukb_height_chr22.fastGWA.gz", sep="\t", index_col="SNP")
    table = genotypes.variants.reset_index(names="variant_index").join(height, on="id", how="inner")
    beta = table["BETA"].where(table["A1"] == table["effect_allele"], -table["BETA"])
    statistics = table.assign(
        beta=beta, standard_error=table["SE"], z=beta / table["SE"], n_effective=table["N"]
    )
    ld = compute_ld(tmp_path, genotypes)
    fits = [fit_bayes(statistics, ld, random=np.random.default_rng(seed), threads=1) for seed in (1, 2)]
    assert compute_r2(*compute_scores(genotypes, [fit.weights for fit in fits], 1).T) > 0.99
    # Chromosome 22 is 1.3% of the genome, and common variants explain about half of height.
    assert all(0.003 < fit.heritability < 0.012 for fit in fits)

"""Whole runs against R's results, and on real genotypes."""

import numpy as np
import pandas as pd
import pytest

from tests.evaluation.targets import DECILE_ODDS_RATIOS
from tests.studies import read_metric, read_table, run_study


def run_columns(directory, samples, trait, covariates, score="prs", **more):
    config = {"samples": str(samples), "traits": {"trait": trait}, "covariates": covariates, **more}
    config |= {"scores": {"mine": {"column": score}}, "bootstrap": {"replicates": 20}}
    run_study(directory, config, "out/tables/metrics.tsv")
    return directory / "out"


def assert_metrics_equal(output, path):
    for expected in pd.read_csv(path, sep="\t").itertuples():
        actual = read_metric(output, expected.metric, expected.model)
        for column in ("estimate", "ci_low", "ci_high"):
            if not np.isnan(value := getattr(expected, column)):
                assert actual[column] == pytest.approx(value, rel=1e-6), expected


def test_a_quantitative_trait_matches_r(tmp_path, reference):
    trait = {"type": "quantitative", "column": "pheno"}
    output = run_columns(tmp_path, reference / "quantitative.tsv.gz", trait, ["age", "sex"])
    assert_metrics_equal(output, reference / "quantitative.expected.tsv")
    assert set(read_table(output, "individuals/samples.tsv")["set"]) == {"target"}


def test_a_binary_trait_and_its_deciles_match_r(tmp_path, reference):
    trait = {"type": "binary", "column": "pheno", "prevalence": 0.1}
    output = run_columns(tmp_path, reference / "binary.tsv.gz", trait, ["age", "sex"])
    assert_metrics_equal(output, reference / "binary.expected.tsv")
    deciles = read_table(output, "tables/quantiles.tsv").query("~adjusted")
    assert list(deciles["n_cases"]) == [280, 362, 438, 440, 507, 518, 570, 584, 643, 731]
    assert list(deciles["estimate"]) == pytest.approx(DECILE_ODDS_RATIOS, rel=1e-6)


def test_a_survival_trait_matches_r(tmp_path, reference):
    trait = {"type": "survival", "column": "event", "time": "years"}
    output = run_columns(tmp_path, reference / "survival.tsv.gz", trait, ["age", "sex", "site"])
    assert_metrics_equal(output, reference / "survival.expected.tsv")


def test_the_rotterdam_cohort_matches_r(tmp_path, public_data):
    trait = {"type": "survival", "column": "death", "time": "dtime"}
    samples = public_data / "survival/rotterdam.tsv"
    output = run_columns(tmp_path, samples, trait, ["age", "meno", "size"], "nodes", id_column="pid")
    assert_metrics_equal(output, public_data / "survival/rotterdam.expected.tsv")


def test_pure_noise_shows_the_pitfalls_and_predicts_nothing(tmp_path, reference):
    config = {"genotypes": str(reference / "null.bed"), "samples": str(reference / "null.tsv"), "pcs": 0}
    config |= {"traits": {"y": {"type": "quantitative"}}, "split": {"column": "set", "max_kinship": None}}
    run_study(tmp_path, config)
    actual = read_table(tmp_path / "out", "tables/pitfalls.tsv").set_index("analysis")["r2"].to_dict()
    expected = {
        "in_sample": 0.08951179,
        "winners_curse": 0.04027331,
        "overlap": 0.1573479,
        "held_out": 0.001510061,
    }
    assert actual == pytest.approx(expected, rel=1e-6)
    assert not read_metric(tmp_path / "out", "r2", "incremental", score="ensemble")["ci_low"] > 0


@pytest.mark.studies
def test_real_mice_are_predicted_as_well_as_by_gblup(tmp_path, public_data):
    mice = public_data / "mice"
    config = {
        "genotypes": str(mice / "mice.bed"),
        "samples": str(mice / "phenotypes.tsv"),
        "covariates": ["sex"],
    }
    config |= {"traits": {"CD8": {"type": "quantitative"}, "CD8_high": {"type": "binary"}}, "pcs": 0}
    config |= {"split": {"column": "set", "max_kinship": None}, "bootstrap": {"replicates": 100}}
    run_study(tmp_path, config, "out/tables/metrics.tsv")
    headline = read_metric(tmp_path / "out", "r2", "incremental", trait="CD8", score="ensemble")
    assert headline["estimate"] >= 0.28
    assert headline["ci_method"] == "family_bootstrap"
    assert read_metric(tmp_path / "out", "r2", "incremental", trait="CD8", score="ct")["estimate"] >= 0.15
    assert read_metric(tmp_path / "out", "auc", "score", trait="CD8_high", score="ensemble")["ci_low"] > 0.6


@pytest.mark.studies
def test_external_statistics_become_scores_without_a_trait(tmp_path, public_data):
    sumstats = str(public_data / "chr22/ukb_height_chr22.fastGWA.gz")
    scores = {
        "clumped": {"method": "clump_threshold", "sumstats": sumstats, "p": 1e-4, "r2": 0.1},
        "bayes": {"method": "bayes", "sumstats": sumstats},
    }
    run_study(tmp_path, {"genotypes": str(public_data / "chr22/1000G_eur_chr22.bed"), "scores": scores})
    scored = read_table(tmp_path / "out", "individuals/scores.tsv.gz")
    assert scored.shape == (378, 3)
    assert scored["clumped"].corr(scored["bayes"]) > 0.5
    assert (tmp_path / "out/weights/clumped.txt.gz").exists()


@pytest.mark.studies
def test_a_trait_of_population_alone_gains_nothing_from_a_score(tmp_path, small_cohort):
    samples = read_table(small_cohort, "phenotypes.tsv").query("ancestry != 'admixed'")
    samples["height"] = 2 * (samples["ancestry"] == "A") + np.random.default_rng(0).normal(size=len(samples))
    samples.to_csv(tmp_path / "samples.tsv", sep="\t", index=False)
    config = {"genotypes": str(small_cohort / "cohort.bed"), "samples": "samples.tsv"}
    run_study(tmp_path, config | {"traits": {"height": {"type": "quantitative"}}}, "out/tables/metrics.tsv")
    assert read_metric(tmp_path / "out", "r2", "covariates", score="ensemble")["estimate"] > 0.3
    assert not read_metric(tmp_path / "out", "r2", "incremental", score="ensemble")["ci_low"] > 0

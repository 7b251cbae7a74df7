"""Target outcomes affect no weight."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

from prsflow.domain.traits import TARGET, TrainingTrait, TraitData
from prsflow.methods.registry import METHODS
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from tests.studies import list_differences, make_small_study, read_metric, read_results, read_table, run_study

TRAITS = {
    "height": {"type": "quantitative"},
    "t2d": {"type": "binary"},
    "cad": {"type": "survival", "column": "cad_event", "time": "cad_years"},
}
EVERY_METHOD = {method: {"method": method} for method in METHODS}


def add_noise(samples, sample_mask):
    random, noisy = np.random.default_rng(1), samples.copy()
    noisy.loc[sample_mask, "height"] = random.normal(170, 10, sample_mask.sum())
    noisy.loc[sample_mask, "cad_years"] = random.uniform(0.1, 15, sample_mask.sum())
    noisy.loc[sample_mask, ["t2d", "cad_event"]] = random.integers(0, 2, (sample_mask.sum(), 2))
    return noisy


def run_on(directory, samples, config, *targets):
    samples.to_csv(directory / "samples.tsv", sep="\t", index=False)
    run_study(directory, config | {"samples": "samples.tsv", "scores": EVERY_METHOD}, *targets)


@pytest.mark.parametrize("model", ["mixed", pytest.param("fixed", marks=pytest.mark.studies)])
def test_noise_in_the_target_changes_no_gwas_and_no_weight(tmp_path, small_cohort, model):
    samples = read_table(small_cohort, "phenotypes.tsv")
    samples["set"] = np.resize(["discovery"] * 3 + ["tuning", "target"], len(samples))
    config = make_small_study(small_cohort, traits=TRAITS, split={"column": "set"}, gwas={"model": model})
    targets = ["out/weights/height.bayes.txt.gz", *(f"out/gwas/{trait}.tsv.gz" for trait in TRAITS)]
    run_on(tmp_path, samples, config, *targets)
    before, written = (
        read_results(tmp_path / "out", ["gwas", "weights"]),
        (tmp_path / targets[0]).stat().st_mtime,
    )
    assert f"Model: {model}" in " ".join(before["gwas/cad.tsv.gz-meta.yaml"].decode().split())
    assert len(before) == len(TRAITS) * (len(METHODS) + 2)

    run_on(tmp_path, add_noise(samples, samples["set"] == "target"), config, *targets)
    assert (tmp_path / targets[0]).stat().st_mtime > written
    assert list_differences(before, read_results(tmp_path / "out", ["gwas", "weights"])) == []


def test_noise_in_a_fold_changes_every_score_but_that_folds(tmp_path, small_cohort):
    samples, config = (
        read_table(small_cohort, "phenotypes.tsv"),
        make_small_study(small_cohort, split={"folds": 3}),
    )
    run_on(tmp_path, samples, config)
    before = read_table(tmp_path / "out", "individuals/scores.tsv.gz")
    in_fold = read_table(tmp_path / "out", "individuals/samples.tsv")["fold"] == 2
    assert read_table(tmp_path / "out", "tables/metrics.tsv")["n"].max() == len(samples)
    evaluated = before.merge(samples).assign(score=before["height.bayes"])
    covariates = read_table(tmp_path / "out", "individuals/samples.tsv")[["PC1", "PC2"]].join(evaluated)
    fits = [
        smf.ols(f"height ~ age + sex + PC1 + PC2{term}", covariates).fit().rsquared
        for term in ("", " + score")
    ]
    reported = read_metric(tmp_path / "out", "r2", "incremental", score="bayes")["estimate"]
    assert fits[1] - fits[0] == pytest.approx(reported, rel=1e-5)
    assert "not itself evaluated" in (tmp_path / "out/gwas/height.tsv.gz-meta.yaml").read_text()

    run_on(tmp_path, add_noise(samples, in_fold), config, "out/individuals/scores.tsv.gz")
    changed = (read_table(tmp_path / "out", "individuals/scores.tsv.gz") != before).drop(columns="IID")
    assert not changed[in_fold].any(axis=None)
    assert changed[~in_fold].any().all()


def test_training_data_cannot_hold_a_target_sample():
    data = TraitData("y", np.arange(2), Outcome(QUANTITATIVE, np.ones(2)), np.ones((2, 0)), (), np.arange(2))
    with pytest.raises(ValueError, match="held-out"):
        TrainingTrait(data, np.array(["discovery", TARGET]))

"""From a study to its model.zip, `prsflow predict`, and the model's validation in another cohort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import prsflow
from tests.studies import make_small_study, read_metric, read_table, run_command, run_study

pytestmark = pytest.mark.studies


@pytest.fixture(scope="module")
def study(small_cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    scores = {"published": {"weights": str(small_cohort / "published.txt.gz"), "overlap": "none"}}
    config = make_small_study(small_cohort, traits={"t2d": {"type": "binary"}}, scores=scores)
    run_study(directory, config)
    return directory, config


def test_predict_reproduces_the_scores_of_the_target_set(study):
    directory, config = study
    options = ["--genotypes", config["genotypes"], "--samples", config["samples"], "--output", "new.tsv"]
    run_command(directory, "predict", "out/model.zip", *options)
    table = read_table(directory, "new.tsv")
    is_target = read_table(directory, "out/individuals/samples.tsv")["set"] == "target"
    for name, column in (("scores", "raw"), ("normalised_scores", "z")):
        expected = read_table(directory, f"out/individuals/{name}.tsv.gz").iloc[:, 1]
        assert_allclose(table[column][is_target], expected[is_target], atol=1e-6, rtol=0)
    assert set(table["covariates"].dropna()) == {"given"}
    assert table["prediction"].mean() == pytest.approx(
        read_table("", config["samples"])["t2d"].mean(), abs=0.01
    )


def test_twice_the_risk_in_another_cohort_shows_as_miscalibration(study, tmp_path):
    directory, config = study
    model_path, samples = directory / "out/model.zip", read_table("", config["samples"])
    risks = prsflow.load_model(model_path).predict(config["genotypes"], samples)["prediction"]
    samples["t2d"] = (np.random.default_rng(0).random(len(samples)) < 2 * risks).astype(int)
    samples.to_csv(tmp_path / "other.tsv", sep="\t", index=False)
    run_study(tmp_path, config | {"samples": "other.tsv", "scores": {"theirs": {"model": str(model_path)}}})
    ratio = read_metric(tmp_path / "out", "observed_expected", "frozen").estimate
    assert ratio == pytest.approx(samples["t2d"][risks.notna()].mean() / risks.mean(), rel=0.01)
    assert ratio == pytest.approx(2, rel=0.15)

"""Agreement with R 4.2, pROC 1.18.0 and survival 3.5.3."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.evaluation.targets import DECILE_ODDS_RATIOS, create_table_target, get_metrics, run_evaluation

ESTIMATE_COLUMNS = ["estimate", "ci_low", "ci_high"]


def assert_matches(tables, score, expected_path):
    expected = pd.read_csv(expected_path, sep="\t", index_col=["metric", "model"])
    actual = get_metrics(tables, score).loc[expected.index, ESTIMATE_COLUMNS]
    assert_allclose(actual.where(expected.notna()), expected, rtol=1e-6)


@pytest.fixture(scope="module")
def binary(reference):
    return pd.read_csv(reference / "binary.tsv.gz", sep="\t")


@pytest.fixture(scope="module")
def survival(reference):
    return pd.read_csv(reference / "survival.tsv.gz", sep="\t")


def test_quantitative_metrics_match_r(reference):
    table = pd.read_csv(reference / "quantitative.tsv.gz", sep="\t")
    target = create_table_target(table, "quantitative", "pheno", ["age", "sex"], ["prs"])
    assert_matches(run_evaluation(target), "prs", reference / "quantitative.expected.tsv")


def test_binary_metrics_and_deciles_match_r(binary, reference):
    tables = run_evaluation(
        create_table_target(binary, "binary", "pheno", ["age", "sex"], ["prs"], prevalence=0.1)
    )
    assert_matches(tables, "prs", reference / "binary.expected.tsv")
    deciles = tables["quantiles"].query("not adjusted")
    assert deciles["n_cases"].tolist() == [280, 362, 438, 440, 507, 518, 570, 584, 643, 731]
    assert_allclose(deciles["estimate"], DECILE_ODDS_RATIOS, rtol=1e-6)


def test_survival_metrics_match_r(survival, reference):
    target = create_table_target(survival, "survival", "event", ["age", "sex", "site"], ["prs"], time="years")
    assert_matches(run_evaluation(target), "prs", reference / "survival.expected.tsv")


def test_a_real_cohort_matches_r(public_data):
    table = pd.read_csv(public_data / "survival/rotterdam.tsv", sep="\t")
    target = create_table_target(table, "survival", "death", ["age", "meno", "size"], ["nodes"], time="dtime")
    assert_matches(run_evaluation(target), "nodes", public_data / "survival/rotterdam.expected.tsv")


def test_delong_matches_proc(binary):
    table = binary[:2000].assign(other=lambda rows: np.round(rows["prs"] + rows["age"] % 7 / 3))
    tables = run_evaluation(create_table_target(table, "binary", "pheno", ["age", "sex"], ["prs", "other"]))
    # roc.test(method = "delong") and ci.auc, of the scores and of glm(pheno ~ age + sex + score, binomial).
    expected_tests = [
        [0.00145786256607, 0.00981776895377, 0.0412859652536],
        [0.00803145595026, 0.0049522084685, 0.0330541866267],
    ]
    expected_aucs = [
        [0.617562400202, 0.593882898134, 0.641241902269],
        [0.641611539985, 0.617584335933, 0.665638744038],
    ]
    comparisons = tables["comparisons"].query("test == 'delong'").set_index("model")
    assert_allclose(
        comparisons.loc[["score", "full"], ["p_value", "ci_low", "ci_high"]], expected_tests, rtol=1e-6
    )
    assert_allclose(
        get_metrics(tables, "other").xs("auc_delong").loc[["score", "full"], ESTIMATE_COLUMNS],
        expected_aucs,
        rtol=1e-6,
    )


def test_delayed_entry_matches_r(survival):
    table = survival[:2000].assign(
        entry=lambda rows: (rows["age"] % 4).where(rows["years"] > rows["age"] % 4, 0),
        rounded=lambda rows: rows["prs"].round(),
    )
    target = create_table_target(
        table, "survival", "event", ["age", "sex"], ["prs", "rounded"], "years", "entry"
    )
    tables = run_evaluation(target, quantile_count=4)
    # coxph(Surv(entry, years, event) ~ age + sex + scale(prs)), with confint, AIC and concordance.
    metrics = get_metrics(tables, "prs")
    ratio = metrics.loc[[("hazard_ratio_per_sd", "full")], ESTIMATE_COLUMNS]
    assert_allclose(ratio, [[1.54167084157, 1.40315632643, 1.69385900841]], rtol=1e-6)
    assert metrics["estimate"]["aic", "full"] == pytest.approx(5761.62888611, rel=1e-6)
    assert metrics["estimate"]["c_index", "full"] == pytest.approx(0.672269886334, rel=1e-6)
    assert get_metrics(tables, "rounded")["estimate"]["c_index", "score"] == pytest.approx(
        0.622152892605, rel=1e-6
    )
    quartiles = tables["quantiles"].query("adjusted and score == 'prs'")
    assert_allclose(quartiles["estimate"], [1, 1.4401117247, 1.99085716866, 3.25231116744], rtol=1e-6)

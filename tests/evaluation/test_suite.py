import numpy as np
import pytest
from numpy.testing import assert_allclose

from prsflow.evaluation.quantiles import assign_quantiles
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, get_family
from prsflow.stats.outcomes import Outcome
from tests.evaluation.targets import (
    FAMILY_NAMES,
    create_target,
    find_diagnostics,
    get_metrics,
    get_warning_codes,
    run_evaluation,
    simulate_data,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
@pytest.mark.parametrize("family_size", [1, 3])
def test_a_group_has_the_estimates_of_its_samples_evaluated_separately(family_name, family_size):
    outcome, covariates, score = simulate_data(family_name)
    families, is_male = np.arange(400) // family_size, covariates[:, 1] == 1
    groups = {"sex": np.where(is_male, "male", "female")}
    grouped = run_evaluation(create_target(outcome, covariates, {"a": score}, families, groups=groups))
    separate = run_evaluation(
        create_target(
            outcome.take(is_male), covariates[is_male, :1], {"a": score[is_male]}, families[is_male]
        )
    )
    columns = ["estimate", "n", "n_cases"]
    assert_allclose(
        get_metrics(grouped, "a", "sex=male")[columns], get_metrics(separate, "a")[columns], rtol=1e-9
    )


def test_small_levels_are_marked_and_counted_exactly():
    outcome, covariates, score = simulate_data("binary")
    levels = np.repeat(["large", "small", "tiny", ""], [370, 15, 5, 10])
    tables = run_evaluation(create_target(outcome, covariates, {"a": score}, groups={"site": levels}))
    small, tiny = get_metrics(tables, "a", "site=small"), get_metrics(tables, "a", "site=tiny")
    assert set(small["ci_method"]) == {"too_few"} and small["estimate"].isna().all()
    assert set(small["n"]) == {15} and set(tiny["n"]) == {5}
    assert_allclose(tables["group_tests"]["relative_accuracy"], [1, np.nan, np.nan])


def test_a_group_in_which_the_score_is_weaker_is_detected():
    stream = np.random.default_rng(0)
    score, levels = stream.normal(size=3000), np.repeat(["strong", "weak"], [2000, 1000])
    trait = np.where(levels == "weak", 0.25, 0.5) * score + stream.normal(size=3000)
    tables = run_evaluation(
        create_target(Outcome(QUANTITATIVE, trait), np.empty((3000, 0)), {"a": score}, groups={"g": levels})
    )
    weak = tables["group_tests"].set_index("level").loc["weak"]
    assert weak["ci_low"] < (0.0625 / 1.0625) / (0.25 / 1.25) < weak["ci_high"] < 1
    assert weak["reference"] == "strong" and weak["p_heterogeneity"] < 1e-5


def test_a_larger_score_variance_in_one_group_is_no_difference_in_effect():
    stream = np.random.default_rng(0)
    score, levels = stream.normal(size=2000) * np.tile([1, 3], 1000), np.tile(["a", "b"], 1000)
    outcome = Outcome(QUANTITATIVE, score + stream.normal(size=2000))
    tables = run_evaluation(create_target(outcome, np.empty((2000, 0)), {"a": score}, groups={"g": levels}))
    assert (tables["group_tests"]["p_heterogeneity"] > 0.05).all()


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
@pytest.mark.parametrize("defect", ["constant", "covariate"])
def test_a_collinear_score_gives_zero_and_a_warning(family_name, defect):
    outcome, covariates, score = simulate_data(family_name)
    noise = np.random.default_rng(5).normal(size=400)
    values = np.full(400, 0.1) if defect == "constant" else 3 * covariates[:, 0]
    tables = run_evaluation(
        create_target(outcome, covariates, {"collinear": values, "noise": noise, "good": score})
    )
    metrics = get_metrics(tables, "collinear")
    for metric in (
        get_family(family_name).discrimination_metric,
        f"{get_family(family_name).discrimination_metric}_corrected",
    ):
        assert metrics.T[metric, "incremental"][["estimate", "ci_high", "ci_method"]].tolist() == [
            0,
            0,
            "none",
        ]
    assert np.isnan(metrics["estimate"]["effect_neg_log10_p", "full"])
    assert (
        "constant_score" if defect == "constant" else "score_collinear_with_covariates"
    ) in get_warning_codes(tables)
    against_noise = tables["comparisons"].query(
        "score_a == 'collinear' and score_b == 'noise' and model == 'incremental'"
    )
    assert (against_noise["p_value"] > 0.05).all()


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_reversed_score_is_warned_of_and_otherwise_equal(family_name):
    outcome, covariates, score = simulate_data(family_name)
    tables = run_evaluation(create_target(outcome, covariates, {"right": score, "reversed": 7 - 2 * score}))
    assert [warning.score for warning in find_diagnostics(tables, "reversed_score")] == ["reversed"]
    assert (tables["comparisons"].query("model == 'incremental'")["p_value"] == 1).all()
    assert tables["added_value"]["estimate"].isna().all()
    if family_name != "quantitative":
        right, wrong = (
            get_metrics(tables, name)["estimate"][get_family(family_name).discrimination_metric, "score"]
            for name in ("right", "reversed")
        )
        assert wrong == pytest.approx(1 - right) and wrong < 0.5


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_noisy_copy_of_a_score_is_worse_and_has_no_added_value(family_name):
    outcome, covariates, score = simulate_data(family_name, sample_count=1000)
    noisy = score + 2 * np.random.default_rng(5).normal(size=1000)
    tables = run_evaluation(create_target(outcome, covariates, {"good": score, "noisy": noisy}))
    assert (tables["comparisons"]["ci_low"] > 0).all() and (tables["comparisons"]["p_adjusted"] < 0.01).all()
    assert (tables["added_value"]["p_adjusted"] < 0.05).tolist() == [True, False]
    assert get_family(family_name).get_headline_metric(False) in get_metrics(tables, "good").index
    assert tables["bootstrap_histogram"].groupby("score")["count"].sum().tolist() == [40, 40]


def test_duplicate_samples_within_a_family_do_not_narrow_intervals():
    outcome, covariates, score = simulate_data("binary")
    sample_indices = np.repeat(np.arange(400), 4)
    single = get_metrics(run_evaluation(create_target(outcome, covariates, {"a": score})), "a")
    copied = get_metrics(
        run_evaluation(
            create_target(
                outcome.take(sample_indices),
                covariates[sample_indices],
                {"a": score[sample_indices]},
                sample_indices,
            )
        ),
        "a",
    )
    lrt = [metrics["estimate"]["lrt_neg_log10_p", "partial"] for metrics in (copied, single)]
    assert lrt[0] == pytest.approx(lrt[1], rel=0.25)
    assert "auc_delong" not in copied.index.get_level_values("metric")
    for row, method in [
        (("odds_ratio_per_sd", "full"), "cluster_robust"),
        (("auc", "full"), "family_bootstrap"),
    ]:
        assert copied["ci_method"][row] == method
        widths = [(metrics["ci_high"] - metrics["ci_low"])[row] for metrics in (copied, single)]
        assert widths[0] == pytest.approx(widths[1], rel=0.1)


def test_too_few_families_give_estimates_without_intervals():
    outcome, covariates, score = simulate_data("quantitative")
    tables = run_evaluation(
        create_target(outcome, covariates, {"a": score, "b": score**3}, np.arange(400) % 2)
    )
    assert tables["metrics"]["ci_low"].isna().all() and tables["comparisons"]["p_value"].isna().all()
    assert get_metrics(tables, "a")["estimate"]["r2", "incremental"] > 0.1
    assert "too_few_families" in get_warning_codes(tables)


def test_the_optimism_of_null_covariates_is_corrected():
    outcome, _, score = simulate_data("binary", sample_count=600)
    covariates = np.random.default_rng(1).normal(size=(600, 30))
    metrics = get_metrics(
        run_evaluation(create_target(outcome, covariates, {"a": score}), replicate_count=200), "a"
    )
    assert metrics["ci_low"]["auc", "covariates"] > 0.58
    assert metrics["ci_low"]["auc_corrected", "covariates"] == pytest.approx(0.5)
    true_increment = metrics["estimate"]["auc", "score"] - 0.5
    assert (
        metrics["ci_high"]["auc", "incremental"]
        < true_increment
        < metrics["ci_high"]["auc_corrected", "incremental"]
    )


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_a_score_made_from_the_trait_gives_finite_estimates_and_a_warning(family_name):
    outcome, covariates, _ = simulate_data(family_name, sample_count=200)
    tables = run_evaluation(create_target(outcome, covariates, {"leak": outcome.value}), replicate_count=20)
    assert "complete_separation" in get_warning_codes(tables)
    for name in ("metrics", "quantiles"):
        assert tables[name][["estimate", "ci_low", "ci_high"]].abs().max().max() < 1e6


@pytest.mark.parametrize("value", [np.zeros(400), 1.0 * (np.arange(400) < 1), np.arange(6.0) % 2])
def test_a_target_that_cannot_be_estimated_is_marked(value):
    scores = {"a": np.arange(len(value))}
    tables = run_evaluation(create_target(Outcome(BINARY, value), np.empty((len(value), 0)), scores))
    assert set(tables["metrics"]["ci_method"]) == {"too_few"}
    assert "target_not_estimable" in get_warning_codes(tables)


def test_quantiles_are_closed_on_the_right_and_have_the_minimum_size():
    assert np.bincount(assign_quantiles(np.arange(41.0), 4)).tolist() == [11, 10, 10, 10]
    assert np.bincount(assign_quantiles(np.arange(35.0), 10)).tolist() == [12, 11, 12]
    assert np.bincount(assign_quantiles(np.repeat([0.0, 1, 2], [70, 27, 3]), 10)).tolist() == [70, 30]


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_nearly_equal_scores_get_no_added_ratio_without_limits(family_name):
    outcome, covariates, score = simulate_data(family_name)
    near_copy = score + 0.006 * np.random.default_rng(5).normal(size=400)
    added = run_evaluation(create_target(outcome, covariates, {"a": score, "b": near_copy}))["added_value"]
    assert added["estimate"].isna().all() and (added["p_value"] > 0.05).all()


def test_a_liability_r2_above_one_is_not_reported():
    score = np.random.default_rng(3).normal(size=400)
    outcome = Outcome(BINARY, 1.0 * (score > 1))
    score = score + 3 * outcome.value
    tables = run_evaluation(create_target(outcome, np.empty((400, 0)), {"a": score}, prevalence=0.16))
    rows = get_metrics(tables, "a").loc["liability_r2", ["estimate", "ci_low", "ci_high"]]
    assert rows.dropna(how="all").index.tolist() == ["covariates"]
    assert "liability_r2_out_of_range" in get_warning_codes(tables)


def test_the_upper_limit_of_liability_r2_is_at_most_one():
    stream = np.random.default_rng(3)
    score = stream.normal(size=80)
    outcome = Outcome(BINARY, (score + stream.normal(size=80) > 2).astype(float))
    target = create_target(outcome, np.empty((80, 0)), {"a": score}, prevalence=0.1)
    row = get_metrics(run_evaluation(target), "a").loc["liability_r2", "full"]
    assert row["ci_low"] < row["estimate"] < row["ci_high"] == 1

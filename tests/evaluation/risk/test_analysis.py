import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit, ndtri
from scipy.stats import mannwhitneyu

from prsflow.evaluation.risk.calibration import CrossValidator, assign_folds
from prsflow.evaluation.risk.population import Population
from prsflow.evaluation.target import create_subsets
from prsflow.stats.outcome_families import BINARY, FAMILIES, QUANTITATIVE, SURVIVAL
from prsflow.stats.outcomes import Outcome
from tests.evaluation.risk.support import build_target, evaluate_arrays, get_metric

for_each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def simulate_study(family, sample_count, seed=1, covariate_count=2, effect=0.6):
    rng = np.random.default_rng(seed)
    score = rng.standard_normal(sample_count)
    covariates = rng.standard_normal((sample_count, covariate_count))
    predictor = effect * score + 0.5 * covariates[:, :1].sum(axis=1)
    if family is QUANTITATIVE:
        return Outcome(family, predictor + rng.standard_normal(sample_count)), score, covariates
    if family is BINARY:
        return Outcome(family, 1.0 * (rng.random(sample_count) < expit(predictor - 0.5))), score, covariates
    disease, death = rng.exponential(12 * np.exp(-predictor)), rng.exponential(25, sample_count)
    time = np.minimum.reduce([disease, death, rng.uniform(5, 15, sample_count)])
    return Outcome(family, 1.0 * (time == disease), time, None, 1.0 * (time == death)), score, covariates


@for_each_family
def test_a_correctly_specified_model_is_calibrated(family):
    tables = evaluate_arrays(*simulate_study(family, 8000))
    assert get_metric(tables, "calibration_slope")["estimate"] == pytest.approx(1, abs=0.03)
    assert get_metric(tables, "calibration_intercept")["estimate"] == pytest.approx(0, abs=0.02)
    bins = tables["calibration"]
    assert bins["predicted"].between(bins["ci_low"], bins["ci_high"]).sum() >= 8


@for_each_family
def test_an_overfitted_model_has_a_slope_below_one(family):
    assert (
        get_metric(
            evaluate_arrays(*simulate_study(family, 200, covariate_count=40, effect=0.2)), "calibration_slope"
        )["ci_high"]
        < 1
    )


@for_each_family
def test_a_prediction_never_depends_on_the_outcomes_of_its_fold(family):
    outcome, score, covariates = simulate_study(family, 600)
    trait = build_target(outcome, score, covariates, np.arange(600) // 3).trait
    folds = assign_folds(trait, seed=1)
    assert (np.ptp(folds.reshape(-1, 3), axis=1) == 0).all()
    means = []
    for modified_outcome in (
        outcome,
        outcome.take(np.where(folds == 0, np.argmax(outcome.value), np.arange(600))),
    ):
        subset = create_subsets(build_target(modified_outcome, score, covariates, horizon=8))[0]
        validator = CrossValidator(subset.trait, Population.from_subset(subset), folds)
        means.append(validator.predict(score[:, None]).mean)
    assert means[0][folds == 0] == pytest.approx(means[1][folds == 0], rel=1e-3)
    assert means[0][folds != 0] != pytest.approx(means[1][folds != 0], rel=1e-2)


def test_oversampled_cases_give_the_risks_of_the_population():
    rng = np.random.default_rng(2)
    score = rng.standard_normal(400_000)
    is_case = rng.random(len(score)) < expit(0.7 * score - 3.5)
    sample_indices = np.append(np.flatnonzero(is_case)[:8000], np.flatnonzero(~is_case)[:8000])
    tables = evaluate_arrays(
        Outcome(BINARY, 1.0 * is_case[sample_indices]), score[sample_indices], prevalence=is_case.mean()
    )
    truth = expit(0.7 * ndtri(np.arange(1, 100) / 100) - 3.5)
    assert tables["risk"]["risk"].to_numpy() == pytest.approx(truth, rel=0.1, abs=0.001)
    top, row = score > ndtri(0.9), tables["top_percent"].set_index("top_percent").loc[10]
    expected = top[is_case].mean(), (~top)[~is_case].mean(), is_case[top].mean(), 1 - is_case[~top].mean()
    assert tuple(row[["sensitivity", "specificity", "ppv", "npv"]]) == pytest.approx(expected, rel=0.05)
    treated = expit(0.7 * score - 3.5) >= 0.05
    benefit = np.mean(treated * np.where(is_case, 1, -0.05 / 0.95))
    actual = tables["decision"].query("strategy == 'full' and threshold == 0.05")["net_benefit"].item()
    assert actual == pytest.approx(benefit, rel=0.12)
    assert {tables[name]["basis"][0] for name in ("risk", "top_percent", "calibration", "decision")} == {
        "population"
    }


def test_the_top_percent_ratio_is_that_of_the_two_by_two_table():
    outcome, score, covariates = simulate_study(BINARY, 500)
    table = evaluate_arrays(outcome, score, covariates)["top_percent"].set_index("top_percent")
    top = score > np.quantile(score, 0.8)
    expected = sm.stats.Table2x2(pd.crosstab(top, outcome.value).to_numpy())
    row = table.loc[20]
    assert (row["n"], row["basis"]) == (100, "sample")
    assert tuple(row[["ratio", "ci_low", "ci_high"]]) == pytest.approx(
        (expected.oddsratio, *expected.oddsratio_confint())
    )
    assert table.loc[1].drop(["trait", "score", "basis"]).isna().all()


def test_the_risk_curve_has_the_cluster_robust_interval():
    outcome, score, _ = simulate_study(BINARY, 100)
    outcome, score, families = outcome.take(np.arange(300) // 3), np.repeat(score, 3), np.arange(300) // 3
    row = evaluate_arrays(outcome, score, families=families)["risk"].set_index("percentile").loc[90]
    model = sm.GLM(outcome.value, sm.add_constant(score), sm.families.Binomial())
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": families}, use_t=True)
    expected = fit.t_test([1, np.sort(score)[269]]).conf_int()[0]
    assert logit([row["ci_low"], row["ci_high"]]) == pytest.approx(expected, abs=2e-3)


def test_the_area_under_the_roc_curve_is_the_auc_even_for_a_reversed_tied_score():
    outcome, score, covariates = simulate_study(BINARY, 3000)
    score = -np.round(score)
    curve = evaluate_arrays(outcome, score, covariates)["roc"].query("model == 'score'")
    cases, controls = score[outcome.value == 1], score[outcome.value == 0]
    auc = mannwhitneyu(cases, controls).statistic / (len(cases) * len(controls))
    assert np.trapezoid(curve["true_positive_rate"], curve["false_positive_rate"]) == pytest.approx(
        auc, abs=1e-3
    )


@pytest.mark.parametrize("min_cell_count", [1, 10, 40])
def test_histograms_count_all_samples_and_have_no_small_cell(min_cell_count):
    outcome, score, _ = simulate_study(BINARY, 400)
    for status, bins in evaluate_arrays(outcome, score, min_cell_count=min_cell_count)[
        "distributions"
    ].groupby("status"):
        sample_count = {"all": 400, "cases": outcome.case_count, "controls": 400 - outcome.case_count}[status]
        counts = bins["density"] * (bins["high"] - bins["low"]) * sample_count
        assert counts.sum() == pytest.approx(sample_count) and counts.min() > min_cell_count - 0.001


def test_accuracy_falls_with_distance_and_percentiles_use_the_normalised_score():
    rng = np.random.default_rng(3)
    pc, genetic, age, noise = rng.random(4000), *rng.standard_normal((3, 4000))
    value, score, covariates = (1 - pc) * genetic + age + noise, genetic + 5 * pc, np.column_stack([age, pc])
    options = {"normalised": {"prs": genetic}, "pcs": pc[:, None], "distance": pc}
    tables = evaluate_arrays(Outcome(QUANTITATIVE, value), score, covariates, **options)
    first, last = tables["ancestry_accuracy"].iloc[0], tables["ancestry_accuracy"].iloc[-1]
    first_bin_mask = pc <= np.quantile(pc, 0.1)
    residuals = [
        sm.OLS(column[first_bin_mask], sm.add_constant(covariates[first_bin_mask])).fit().resid
        for column in (score, value)
    ]
    assert first["estimate"] == pytest.approx(np.corrcoef(residuals)[0, 1])
    assert last["ci_high"] < 0.25 < first["ci_low"]
    expected = np.corrcoef([pc, score, genetic])[0, 1:]
    assert tables["pc_correlations"][["raw", "normalised"]].to_numpy()[0] == pytest.approx(expected)
    assert tables["risk"].set_index("percentile")["risk"][90] == pytest.approx(0.5 * ndtri(0.9), abs=0.1)


def test_intervals_are_wider_for_a_cross_fitted_score():
    data = simulate_study(BINARY, 1000)
    plain, cross_fitted = (
        get_metric(evaluate_arrays(*data, folds=folds), "calibration_slope")
        for folds in (None, np.ones(1000, int))
    )
    assert cross_fitted["ci_high"] - cross_fitted["ci_low"] == pytest.approx(
        2**0.5 * (plain["ci_high"] - plain["ci_low"])
    )
    assert cross_fitted["ci_method"] == "wald+folds"


def test_threads_and_other_scores_do_not_change_results():
    outcome, score, covariates = simulate_study(SURVIVAL, 500)
    single_score = evaluate_arrays(outcome, score, covariates)
    two_scores = evaluate_arrays(outcome, {"other": score**2, "prs": score}, covariates, threads=3)
    for name in single_score.to_dict():
        actual = two_scores[name].query("score == 'prs'").reset_index(drop=True)
        pd.testing.assert_frame_equal(single_score[name], actual, check_exact=True)


@pytest.mark.filterwarnings("error")
@for_each_family
@pytest.mark.parametrize(("sample_count", "family_size"), [(1, 1), (12, 1), (35, 1), (60, 30), (450, 2)])
def test_degenerate_scores_and_small_targets_give_diagnostics_and_no_infinite_values(
    family, sample_count, family_size
):
    outcome, score, covariates = simulate_study(family, sample_count, covariate_count=6)
    covariates[:, 1] = np.arange(sample_count) == 0
    scores = {
        "constant": np.full(sample_count, 0.1),
        "perfect": outcome.value + 1e-3 * score,
        "two values": 1.0 * (score > 1),
        "a covariate": covariates[:, 0],
        "outlier": np.append(1e6, score[1:]),
    }
    options = {
        "pcs": covariates[:, :2],
        "distance": score**2,
        "groups": {"site": np.where(np.arange(sample_count) % 2, "A", "B").astype(object)},
        "prevalence": 0.01 if family is BINARY else None,
    }
    tables = evaluate_arrays(outcome, scores, covariates, np.arange(sample_count) // family_size, **options)
    codes = {diagnostic.code for diagnostic in tables.diagnostics}
    assert "risk_constant_score" in codes if tables.to_dict() else codes == {"risk_target_too_small"}
    for name, table in tables.to_dict().items():
        assert not (table.select_dtypes("number").abs() > 1e9).any(axis=None), name


@for_each_family
def test_a_sample_weight_gives_the_estimates_of_repeated_samples(family):
    outcome, score, covariates = simulate_study(family, 3000)
    counts = 1 + 2 * (outcome.value > 0.5) + (score > 0)
    indices = np.repeat(np.arange(3000), counts)
    options = {"horizon": 8, "prevalence": 0.1 if family is BINARY else None}
    weighted = evaluate_arrays(
        outcome, score, covariates, sample_weights=counts / 7, pcs=covariates, **options
    )
    repeated = evaluate_arrays(
        outcome.take(indices),
        score[indices],
        covariates[indices],
        indices,
        pcs=covariates[indices],
        **options,
    )
    # The tolerance is wide where the folds, or the knots that the case count allows, differ.
    for name, column, tolerance in [
        ("pc_correlations", "raw", 1e-9),
        ("top_percent", "ppv", 1e-9),
        ("roc", "true_positive_rate", 1e-6),
        ("risk", "risk", 0.06),
        ("calibration", "predicted", 0.02),
    ]:
        expected = repeated[name][column].to_numpy(float)
        assert weighted[name][column].to_numpy(float) == pytest.approx(expected, abs=tolerance), name
    assert get_metric(weighted, "calibration_intercept")["estimate"] == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    ("stratum_size", "expected"), [(2, {"distributions"}), (200, {"distributions", "risk", "top_percent"})]
)
def test_strata_give_only_the_tables_that_the_design_can_estimate(stratum_size, expected):
    outcome, score, _ = simulate_study(BINARY, 600)
    tables = evaluate_arrays(outcome, score, strata=np.arange(600) // stratum_size)
    assert set(tables.to_dict()) == expected
    assert [diagnostic.code for diagnostic in tables.diagnostics] == ["risk_skipped_for_strata"]


def test_a_min_cell_count_of_zero_pools_nothing():
    tables = evaluate_arrays(*simulate_study(BINARY, 400), min_cell_count=0)
    for name in ("roc", "calibration", "decision"):
        pd.testing.assert_frame_equal(tables[f"pooled_{name}"], tables[name])

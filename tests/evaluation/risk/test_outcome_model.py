import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

from prsflow.core.errors import InputError
from prsflow.evaluation.clinical.analysis import evaluate_clinical
from prsflow.evaluation.risk.analysis import evaluate_risk
from prsflow.evaluation.risk.outcome_model import OutcomeModel
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL
from prsflow.stats.outcomes import Outcome
from tests.evaluation.risk.support import build_target, get_metric


def simulate_cohort(family, sample_count=6000, seed=1, log_ratio=0.0):
    """Return a table of two ancestries with different risks, and the outcome."""
    rng = np.random.default_rng(seed)
    z, noise, age = rng.standard_normal((3, sample_count))
    is_b, sex = rng.integers(2, size=(2, sample_count))
    table = pd.DataFrame({"z": z, "age": 55 + 8 * age, "sex": np.where(sex, "F", "M")})
    table = table.assign(pc=is_b + 0.05 * noise, ancestry=np.where(is_b, "B", "A"))
    table["predictor"] = predictor = 0.5 * z + 0.6 * age + 0.4 * sex - is_b + log_ratio
    if family is QUANTITATIVE:
        return table, Outcome(family, predictor + rng.standard_normal(sample_count))
    if family is BINARY:
        return table, Outcome(family, 1.0 * (rng.random(sample_count) < expit(predictor - 1.5)))
    onset, death = rng.exponential(40 * np.exp(-predictor)), rng.exponential(25, sample_count)
    time = np.minimum.reduce([onset, death, rng.uniform(6, 16, sample_count)])
    return table, Outcome(family, 1.0 * (time == onset), time, None, 1.0 * (time == death))


def create_target(table, outcome, **options):
    age, pcs = table["age"].to_numpy(), table[["pc"]].to_numpy()
    options = {"horizon": 8} | options if outcome.family.has_time else options
    return build_target(
        outcome,
        table["z"].to_numpy(),
        np.column_stack([age, table["sex"] == "F", pcs]),
        pcs=pcs,
        covariate_values={"age": age, "sex": table["sex"].to_numpy(object)},
        groups={"ancestry": table["ancestry"].to_numpy(object)},
        **options,
    )


def fit_stored_model(table, outcome, **options):
    model = OutcomeModel.fit(create_target(table, outcome, **options), table["z"].to_numpy())
    return OutcomeModel.from_json(json.loads(json.dumps(model.to_json())))


def predict_table(model, table, columns=("age", "sex"), **options):
    return model.predict(
        table["z"].to_numpy(), table[["pc"]].to_numpy(), table[list(columns)].astype(str), **options
    )


def compute_true_risk(family, predictor, time=8):
    hazard = np.exp(predictor) / 40
    return (
        expit(predictor - 1.5)
        if family is BINARY
        else hazard / (hazard + 0.04) * -np.expm1(-time * (hazard + 0.04))
    )


def test_a_binary_prediction_and_its_interval_match_statsmodels():
    table, outcome = simulate_cohort(BINARY)
    design = np.column_stack(
        [np.ones(6000), table[["z", "pc", "age"]], table["z"] * table["pc"], table["sex"] == "F"]
    )
    expected = sm.GLM(outcome.value, design, sm.families.Binomial()).fit().get_prediction().summary_frame()
    actual = predict_table(fit_stored_model(table, outcome), table)
    assert actual["prediction"].to_numpy() == pytest.approx(expected["mean"], rel=1e-6)
    assert actual["prediction_low"].to_numpy() == pytest.approx(expected["mean_ci_lower"], rel=0.003)


@pytest.mark.parametrize("family", [BINARY, SURVIVAL], ids=lambda family: family.name)
@pytest.mark.parametrize(
    ("columns", "label"), [(("age", "sex"), "given"), (("sex",), "partly averaged"), ((), "averaged")]
)
def test_mean_predicted_risk_is_right_in_each_ancestry(family, columns, label):
    model = fit_stored_model(*simulate_cohort(family, 20_000))
    table, _ = simulate_cohort(family, 20_000, seed=2)
    predictions = predict_table(model, table, columns)
    truth = compute_true_risk(family, table["predictor"])
    groups = [table["ancestry"], table["z"] > 0.84]
    assert predictions["prediction"].groupby(groups).mean().tolist() == pytest.approx(
        truth.groupby(groups).mean().tolist(), rel=0.1
    )
    assert set(predictions["covariates"]) == {label}
    pd.testing.assert_frame_equal(predict_table(model, table[:1], columns), predictions[:1], rtol=1e-10)


def test_survival_risk_follows_time():
    table, outcome = simulate_cohort(SURVIVAL)
    model = fit_stored_model(table, outcome)
    for time in (2, 12):
        truth = compute_true_risk(SURVIVAL, table["predictor"], time).mean()
        assert predict_table(model, table, time=time)["prediction"].mean() == pytest.approx(truth, rel=0.1)
    with pytest.raises(InputError, match="`time` is 50"):
        predict_table(model, table, time=50)


@pytest.mark.parametrize("columns", [("age", "sex"), ()])
def test_a_quantitative_interval_covers_95_percent_of_new_values(columns):
    table, outcome = simulate_cohort(QUANTITATIVE, seed=2)
    predictions = predict_table(fit_stored_model(*simulate_cohort(QUANTITATIVE)), table, columns)
    is_covered = (predictions["prediction_low"] < outcome.value) & (
        outcome.value < predictions["prediction_high"]
    )
    assert is_covered.mean() == pytest.approx(0.95, abs=0.01)


def test_terms_are_computed_from_the_columns_of_a_new_table():
    table, _ = simulate_cohort(QUANTITATIVE, 200)
    age, z = table["age"].to_numpy(), table["z"].to_numpy()
    values = {"age^2": age**2, "age*sex=M": age * (table["sex"] == "M").to_numpy()}
    outcome = Outcome(QUANTITATIVE, z + sum(values.values()))
    model = OutcomeModel.fit(build_target(outcome, z, covariate_values=values), z)
    assert predict_table(model, table)["prediction"].to_numpy() == pytest.approx(outcome.value)


def test_miscoded_covariates_give_no_prediction():
    table, outcome = simulate_cohort(BINARY, 1000)
    model = fit_stored_model(table, outcome)
    in_months = predict_table(model, table.assign(age=12 * table["age"]))
    assert in_months["prediction"].isna().all() and set(in_months["covariates"]) == {"out of range: age"}
    with pytest.raises(InputError, match="'sex' has the value '2'"):
        predict_table(model, table.assign(sex=2))
    with pytest.raises(ValueError, match="design columns"):
        OutcomeModel.from_json(model.to_json() | {"coefficients": [0.0]})


def test_group_prevalence_restores_the_risk_of_each_oversampled_ancestry():
    table, outcome = simulate_cohort(BINARY, 60_000)
    table["case"] = outcome.value
    prevalence = {"ancestry": table.groupby("ancestry")["case"].mean().to_dict()}
    sample = table.groupby(["ancestry", "case"]).head(1500)
    outcome = Outcome(BINARY, sample["case"].to_numpy())
    predictions = predict_table(
        fit_stored_model(sample, outcome, group_prevalence=prevalence), table, ("age", "sex", "ancestry")
    )
    means = predictions["prediction"].groupby(table["ancestry"]).mean().to_dict()
    assert means == pytest.approx(prevalence["ancestry"], rel=0.06)
    tables = evaluate_risk(create_target(sample, outcome, group_prevalence=prevalence), seed=1, threads=1)
    for level, members in table.groupby("ancestry"):
        bins = tables["group_calibration"].query(f"group == 'ancestry={level}'")
        assert bins[["predicted", "observed"]].mean().tolist() == pytest.approx(
            [members["case"].mean()] * 2, rel=0.06
        )
    with pytest.raises(InputError, match="no value for the level 'B'"):
        fit_stored_model(sample, outcome, group_prevalence={"ancestry": {"A": 0.2}})


@pytest.mark.parametrize("family", [BINARY, SURVIVAL], ids=lambda family: family.name)
def test_risk_by_percentile_is_given_within_ancestry_sex_and_age(family):
    table, outcome = simulate_cohort(family, 20_000)
    risks = evaluate_risk(create_target(table, outcome), seed=1, threads=1)["group_risk"]
    assert risks["time"].nunique() >= 3 if family.has_time else risks["time"].isna().all()
    risks = risks[risks["time"].fillna(8) == 8].query("percentile == 90").set_index("group")["risk"]
    truth = compute_true_risk(family, table["predictor"] + 0.5 * (1.2816 - table["z"]))
    masks = {"ancestry=A": table["ancestry"] == "A", "ancestry=B": table["ancestry"] == "B"}
    masks |= {"sex=F": table["sex"] == "F", "age=>=58": table["age"] >= 58}
    assert risks[list(masks)].tolist() == pytest.approx(
        [truth[mask].mean() for mask in masks.values()], rel=0.1
    )


def evaluate_stored_model(family, log_ratio):
    model = fit_stored_model(*simulate_cohort(family, 20_000, log_ratio=-1.5))
    table, outcome = simulate_cohort(family, 20_000, seed=2, log_ratio=log_ratio - 1.5)
    predictions = predict_table(model, table)["prediction"].mask(table.index < 50).to_numpy()
    options = {"horizon": 3} if family.has_time else {}  # The model's horizon takes precedence.
    target = create_target(
        table, outcome, frozen_predictions={"prs": (predictions, model.horizon)}, **options
    )
    return evaluate_clinical(target, replicate_count=20, seed=1, threads=1), table["predictor"]


@pytest.mark.parametrize("family", [BINARY, SURVIVAL], ids=lambda family: family.name)
def test_a_cohort_with_twice_the_baseline_risk_shows_that_miscalibration(family):
    tables, predictor = evaluate_stored_model(family, np.log(2))
    ratio = (
        compute_true_risk(family, predictor).mean() / compute_true_risk(family, predictor - np.log(2)).mean()
    )
    assert get_metric(tables, "observed_expected", "frozen")["estimate"] == pytest.approx(ratio, rel=0.08)
    assert get_metric(tables, "calibration_intercept", "frozen")["estimate"] == pytest.approx(
        np.log(2), abs=0.12
    )
    assert [diagnostic.code for diagnostic in tables.diagnostics] == [
        "frozen_missing",
        "frozen_miscalibrated",
    ]
    assert tables["frozen_calibration"]["n"].sum() == 19_950 and "frozen" in set(
        tables["frozen_decision"]["strategy"]
    )


def test_a_shifted_quantitative_trait_shows_in_the_frozen_intercept_and_r2():
    tables, predictor = evaluate_stored_model(QUANTITATIVE, 0.5)
    assert get_metric(tables, "calibration_intercept", "frozen")["estimate"] == pytest.approx(0.5, abs=0.03)
    assert get_metric(tables, "r2", "frozen")["estimate"] == pytest.approx(
        1 - 1.25 / (1 + predictor.var()), abs=0.03
    )

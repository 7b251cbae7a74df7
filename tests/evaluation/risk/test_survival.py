from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from prsflow.evaluation.risk.calibration import predict_cumulative_incidence
from prsflow.evaluation.risk.discrimination import DenseRanks, UnoConcordance
from prsflow.evaluation.risk.population import CumulativeIncidence, compute_default_horizon
from prsflow.evaluation.risk.uncertainty import SandwichEstimator
from prsflow.stats.outcome_families import SURVIVAL
from prsflow.stats.outcomes import Outcome
from tests.evaluation.risk.support import evaluate_arrays, get_metric

R_VALUES = pd.read_csv(Path(__file__).with_name("expected_survival.tsv"), sep="\t", index_col="name")


@pytest.fixture(scope="module")
def table(reference):
    return pd.read_csv(reference / "survival.tsv.gz", sep="\t")


def build_outcome(table, scenario):
    row, event, years = np.arange(len(table)), table["event"].to_numpy(float), table["years"].to_numpy()
    entry = years * (row % 4) / 4 if "entry" in scenario else None
    return Outcome(
        SURVIVAL, event, years, entry, (1 - event) * (row % 3 == 0) if "competing" in scenario else None
    )


@pytest.mark.parametrize("scenario", ["plain", "entry", "families", "competing", "competing_entry"])
def test_cumulative_risk_and_its_error_match_r(table, scenario):
    incidence = CumulativeIncidence.from_outcome(build_outcome(table, scenario))
    sandwich = SandwichEstimator(np.arange(len(table)) // 3 if scenario == "families" else None, None, 1, "")
    for time in (2, 5.25, 8):
        estimate = incidence.estimate_risk(time)
        actual = estimate.value, sandwich.compute_standard_error(estimate)
        assert actual == pytest.approx(tuple(R_VALUES.loc[f"{scenario} {time}"]), rel=1e-6)
        assert np.mean(np.prod(incidence.compute_weighted_status(time), axis=0)) == pytest.approx(
            estimate.value
        )


@pytest.mark.parametrize("horizon", [5.25, 8])
@pytest.mark.parametrize("scenario", ["", "competing_"])
def test_uno_c_and_time_auc_match_r(table, scenario, horizon):
    covariates = pd.get_dummies(table[["age", "sex", "site"]], drop_first=True).to_numpy(float)
    tables = evaluate_arrays(
        build_outcome(table, scenario), table["prs"].to_numpy(), covariates, horizon=horizon
    )
    for model in ("covariates", "score", "full"):
        for name, reference_name in (("uno_c_index", "uno_c_index"), ("time_auc", f"{scenario}time_auc")):
            row = get_metric(tables, name, model)
            expected = R_VALUES.loc[f"{reference_name} {model} {horizon}"]
            assert row["estimate"] == pytest.approx(expected["estimate"], rel=1e-6)
            error = (row["ci_high"] - row["ci_low"]) / (2 * 1.959963985)
            assert error == pytest.approx(expected["standard_error"], rel=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_uno_c_equals_a_sum_over_all_pairs_with_ties_and_delayed_entry(seed):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, 3, 80) * 1.0
    time = entry + rng.integers(1, 7, 80)
    event = rng.random(80) < 0.6
    predictor = rng.integers(0, 30, 80)
    survival, concordant, pairs = 1.0, 0.0, 0.0
    for step_time in range(1, 6):
        at_risk, failing = (entry < step_time) & (time >= step_time), event & (time == step_time)
        signs = np.sign(predictor[failing, None] - predictor[at_risk & ~failing])
        concordant += (survival / at_risk.sum()) ** 2 * np.sum(signs + 1) / 2
        pairs += (survival / at_risk.sum()) ** 2 * signs.size
        survival *= 1 - failing.sum() / at_risk.sum()
    estimate = UnoConcordance(Outcome(SURVIVAL, 1.0 * event, time, entry), 5).estimate_c_index(
        DenseRanks(1.0 * predictor)
    )
    assert estimate.value == pytest.approx(concordant / pairs)
    assert estimate.influence.sum() == pytest.approx(0, abs=1e-12)


def test_predicted_incidence_follows_the_integral_when_the_hazards_differ_in_shape():
    time = np.linspace(0, 1, 5001)
    event_hazard, competing_hazard, ratios = 0.3 * time, 0.8 * time**3, np.array([0.2, 1, 4])
    exact = np.trapezoid(
        0.3 * ratios[:, None] * np.exp(-np.outer(ratios, event_hazard) - 2 * competing_hazard), time
    )
    assert predict_cumulative_incidence(
        event_hazard, competing_hazard, ratios, np.full(3, 2.0)
    ) == pytest.approx(exact, rel=2e-3)


def test_an_event_among_the_first_two_to_enter_does_not_halve_the_curve():
    entry, time = np.append([0, 0], np.full(50, 5.0)), np.append([1, 9], np.linspace(6, 9, 50))
    event = np.isin(np.arange(52), [0, 2]) * 1.0
    assert CumulativeIncidence.from_outcome(Outcome(SURVIVAL, event, time, entry)).estimate_risk(
        8
    ).value == pytest.approx(1 / 51)


def test_curves_are_the_risk_within_each_score_group(table):
    outcome, score = build_outcome(table, "competing"), table["prs"].to_numpy()
    curves = evaluate_arrays(outcome, score, horizon=8)["survival_curves"]
    top = curves[curves["score_group"] == "highest 20%"].set_index("time").loc[8]
    group = outcome.take(score > np.quantile(score, 0.8))
    assert top["risk"] == pytest.approx(CumulativeIncidence.from_outcome(group).estimate_risk(8).value)
    assert top["at_risk"] == np.sum(group.time >= 8)
    assert (
        top["risk"] < CumulativeIncidence.from_outcome(replace(group, competing=None)).estimate_risk(8).value
    )
    assert curves["at_risk"].min() >= 10


@pytest.mark.parametrize(("horizon", "code"), [(500, "horizon_too_late"), (1e-4, "horizon_too_early")])
def test_a_horizon_out_of_range_gives_a_warning_and_no_risks(table, horizon, code):
    tables = evaluate_arrays(build_outcome(table, "plain"), table["prs"].to_numpy(), horizon=horizon)
    (warning,) = tables.diagnostics
    assert (warning.code, warning.level, warning.fields["horizon"]) == (code, "warning", horizon)
    assert "survival_curves" in tables and not {"risk", "calibration", "metrics"} & set(tables.to_dict())


@pytest.mark.parametrize(
    ("time", "entry", "horizon"), [(12.7, 0, 10), (17, 0, 15), (3700, 0, 3000), (77, 58, 75)]
)
def test_the_default_horizon_is_round(time, entry, horizon):
    assert (
        compute_default_horizon(Outcome(SURVIVAL, np.ones(4), np.full(4, time), np.full(4, entry))) == horizon
    )

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import mannwhitneyu, rankdata

from prsflow.evaluation.clinical.analysis import evaluate_clinical
from prsflow.evaluation.inference import compute_expansion_factor
from prsflow.evaluation.risk.analysis import evaluate_risk
from prsflow.evaluation.risk.calibration import assign_folds
from prsflow.evaluation.risk.population import CumulativeIncidence
from prsflow.evaluation.target import create_subsets
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL
from prsflow.stats.outcomes import Outcome
from tests.evaluation.risk.support import build_target, get_metric

DIRECTORY = Path(__file__).parent
R_VALUES = pd.read_csv(DIRECTORY / "expected.tsv", sep="\t", index_col="name")
CLINICAL = pd.read_csv(DIRECTORY / "clinical.tsv.gz", sep="\t")
IS_CASE, QRISK, PRS, CRP = (CLINICAL[name].to_numpy(float) for name in ("y", "qrisk", "prs", "crp"))
DISEASE = Outcome(BINARY, IS_CASE)
NORMAL_QUANTILE = 1.959963985


@pytest.fixture(scope="module")
def survival(reference):
    table = pd.read_csv(reference / "survival.tsv.gz", sep="\t")
    return table, Outcome(SURVIVAL, table["event"].to_numpy(float), table["years"].to_numpy())


def evaluate_arrays(*arguments, **options):
    return evaluate_clinical(build_target(*arguments, **options), replicate_count=20, seed=1, threads=1)


def evaluate_table(outcome, table, **options):
    values = {name: table[name].to_numpy(float) for name in ("age", "sex")}
    covariates = np.column_stack(list(values.values()))
    return evaluate_arrays(outcome, table["prs"].to_numpy(), covariates, covariate_values=values, **options)


def list_codes(tables):
    return [diagnostic.code for diagnostic in tables.diagnostics]


def get_unexpanded_error(row, target):
    return row["standard_error"] / compute_expansion_factor(create_subsets(target)[0])


def compute_auc(is_case, values):
    return mannwhitneyu(values[is_case], values[~is_case]).statistic / is_case.sum() / (~is_case).sum()


@pytest.mark.parametrize("is_score", [False, True], ids=["baseline_risk", "score"])
def test_a_miscalibrated_risk_is_evaluated_as_given(is_score):
    tables = (
        evaluate_arrays(DISEASE, QRISK) if is_score else evaluate_arrays(DISEASE, PRS, baseline_risk=QRISK)
    )
    assert list_codes(tables) == ["score_miscalibrated_as_risk" if is_score else "baseline_miscalibrated"]
    estimates = tables["metrics"].query("model == 'baseline'").set_index("metric")["estimate"]
    offset_fit = sm.GLM(IS_CASE, np.ones(len(QRISK)), sm.families.Binomial(), offset=logit(QRISK)).fit()
    assert estimates["calibration_intercept"] == pytest.approx(offset_fit.params[0])
    assert estimates["observed_expected"] == pytest.approx(IS_CASE.mean() / QRISK.mean())
    assert estimates["auc"] == pytest.approx(compute_auc(IS_CASE == 1, QRISK))
    bins = tables["baseline_calibration"].query("model == 'baseline'")
    assert bins[["predicted", "observed"]].mean().tolist() == pytest.approx([0.222, 0.108], abs=0.001)


@pytest.mark.parametrize("score", [PRS, rankdata(PRS) / 6001, 0.002 + 1e-4 * PRS], ids=["z", "rank", "mean"])
def test_an_ordinary_score_is_not_read_as_a_risk(score):
    assert list(evaluate_arrays(DISEASE, score).to_dict()) == ["characteristics"]


def test_nri_idi_and_net_benefit_equal_their_definitions():
    thresholds, cases = (0.075, 0.2), IS_CASE == 1
    tables = evaluate_arrays(DISEASE, PRS, baseline_risk=QRISK, risk_thresholds=thresholds)
    folds, (old, new) = assign_folds(build_target(DISEASE, PRS).trait, seed=1), np.empty((2, len(PRS)))
    for risk, columns in ((old, [logit(QRISK)]), (new, [logit(QRISK), PRS])):
        design = sm.add_constant(np.column_stack(columns))
        for fold in np.unique(folds):
            fit = sm.Logit(IS_CASE[folds != fold], design[folds != fold]).fit(disp=False)
            risk[folds == fold] = fit.predict(design[folds == fold])
    old_category, new_category = np.digitize(old, thresholds), np.digitize(new, thresholds)
    up, down = new_category > old_category, new_category < old_category
    events, nonevents = up[cases].mean() - down[cases].mean(), down[~cases].mean() - up[~cases].mean()
    expected = {
        "auc": compute_auc(cases, new) - compute_auc(cases, old),
        "idi": (new[cases].mean() - new[~cases].mean()) - (old[cases].mean() - old[~cases].mean()),
        "nri": events + nonevents,
        "nri_events": events,
        "nri_nonevents": nonevents,
    }
    actual = tables["metrics"].query("model == 'baseline_incremental'").set_index("metric")["estimate"]
    assert actual.to_dict() == pytest.approx(expected, abs=1e-6)
    cells = tables["reclassification"].query("status == 'cases'")
    assert cells["n"].tolist() == np.bincount((3 * old_category + new_category)[cases], minlength=9).tolist()
    assert cells["updated_category"].tolist()[:3] == ["<7.5%", "7.5-20%", ">=20%"]
    benefits = tables["baseline_decision"].query("threshold == 0.075").set_index("strategy")["net_benefit"]
    for strategy, risk in {
        "baseline": QRISK,
        "baseline_recalibrated": old,
        "baseline_plus_score": new,
    }.items():
        assert benefits[strategy] == pytest.approx(
            np.mean((risk >= 0.075) * np.where(cases, 1, -0.075 / 0.925))
        )


def test_recalibration_is_not_credited_to_a_noise_score():
    noise = np.random.default_rng(1).standard_normal(len(PRS))
    tables = evaluate_arrays(DISEASE, noise, baseline_risk=QRISK, risk_thresholds=(0.1,))
    increments = tables["metrics"].query("model == 'baseline_incremental'")
    assert len(increments) == 5 and (increments["ci_low"] < 0).all()
    assert increments["estimate"].abs().max() < 0.02


def test_a_survival_risk_is_compared_with_the_incidence_by_its_horizon(survival):
    table, outcome = survival
    risk = expit((table["age"].to_numpy() - 80) / 15)
    tables = evaluate_table(outcome, table, baseline_risk=risk, horizon=8, risk_thresholds=(0.2,))
    observed = CumulativeIncidence.from_outcome(outcome).estimate_risk(8).value
    assert get_metric(tables, "observed_expected", "baseline")["estimate"] == pytest.approx(
        observed / risk.mean()
    )
    assert get_metric(tables, "uno_c_index", "baseline_incremental")["ci_low"] > 0
    assert list_codes(evaluate_table(outcome, table, baseline_risk=risk)) == ["baseline_skipped"]


def test_weighted_calibration_matches_r_survey():
    target = build_target(DISEASE, PRS, baseline_risk=QRISK, sample_weights=CLINICAL["w"].to_numpy())
    tables = evaluate_clinical(target, replicate_count=20, seed=1, threads=1)
    for metric in ("observed_expected", "calibration_slope"):
        row, expected = get_metric(tables, metric, "baseline"), R_VALUES.loc[f"weighted {metric}"]
        assert row["estimate"] == pytest.approx(expected["estimate"], rel=1e-6)
        # survey multiplies the variance by n / (n - 1).
        assert get_unexpanded_error(row, target) * (6000 / 5999) ** 0.5 == pytest.approx(
            expected["standard_error"], rel=1e-5
        )


def test_weighted_incidence_and_concordance_match_r(survival):
    table, outcome = survival
    weights = 0.5 + np.arange(len(table)) % 7
    estimate = CumulativeIncidence.from_outcome(outcome, weights).estimate_risk(8)
    actual = estimate.value, np.linalg.norm(estimate.influence)
    assert actual == pytest.approx(tuple(R_VALUES.loc["weighted incidence"]), rel=1e-6)
    target = build_target(outcome, table["prs"].to_numpy(), sample_weights=weights, horizon=8)
    row = get_metric(evaluate_risk(target, seed=1, threads=1), "uno_c_index", "score")
    actual = row["estimate"], get_unexpanded_error(row, target)
    assert actual == pytest.approx(tuple(R_VALUES.loc["weighted uno_c_index"]), rel=1e-6)


def test_matched_sets_give_no_absolute_risk():
    outcome = Outcome(BINARY, np.arange(400) % 2.0)
    tables = evaluate_arrays(outcome, PRS[:400], baseline_risk=QRISK[:400], strata=np.arange(400) // 2)
    assert list_codes(tables) == ["baseline_skipped"] and "metrics" not in tables


@pytest.mark.parametrize("family", [QUANTITATIVE, BINARY, SURVIVAL], ids=lambda family: family.name)
def test_an_interaction_matches_r(family, survival):
    table, outcome = family.select(
        quantitative=(CLINICAL, Outcome(QUANTITATIVE, CRP)), binary=(CLINICAL, DISEASE), survival=survival
    )
    row = evaluate_table(outcome, table, interactions=("age",), transform="none")["interactions"].iloc[0]
    values = row[["estimate", "ci_low", "ci_high"]].to_numpy(float)
    coefficient, low, high = np.log(values) if family.has_events else values
    quantile = (
        NORMAL_QUANTILE if family.has_events else 1.960359777
    )  # Student's, on 5,995 degrees of freedom.
    expected = tuple(R_VALUES.loc[f"{family.name} age"])
    assert (coefficient, (high - low) / (2 * quantile)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_the_effect_along_a_covariate_matches_r(is_categorical):
    age, sex = CLINICAL[["age", "sex"]].to_numpy(float).T
    values = {"sex": np.where(sex == 1, "m", "f").astype(object) if is_categorical else sex}
    tables = evaluate_arrays(
        DISEASE, PRS, np.column_stack([age, sex]), covariate_values=values, interactions=("sex",)
    )
    effect, low, high = np.log(tables["interaction_curves"][["estimate", "ci_low", "ci_high"]].iloc[1])
    expected = tuple(R_VALUES.loc["binary sex=1 effect"])
    assert (effect, (high - low) / (2 * NORMAL_QUANTILE)) == pytest.approx(expected, rel=1e-6)


def test_family_effects_match_r_and_cover_the_direct_effect():
    table = pd.read_csv(DIRECTORY / "sibs.tsv", sep="\t")
    target = build_target(
        Outcome(QUANTITATIVE, table["y"].to_numpy()),
        table["prs"].to_numpy(),
        families=pd.factorize(table["FID"])[0],
    )
    tables = evaluate_clinical(target, replicate_count=20, seed=1, threads=1)
    for model in ("within_family", "between_family"):
        row = get_metric(tables, "beta_per_sd", model)
        assert (row["estimate"], row["standard_error"]) == pytest.approx(tuple(R_VALUES.loc[model]), rel=1e-6)
    within = get_metric(tables, "beta_per_sd", "within_family")
    assert within["estimate"] == pytest.approx(R_VALUES.loc["fixed effects", "estimate"], rel=1e-6)
    assert within["ci_low"] < 0.2 * table["prs"].std() < within["ci_high"]
    assert get_metric(tables, "family_difference_neg_log10_p", "within_family")["estimate"] > 2
    without_siblings = replace(target, sibships=np.arange(len(table)))
    assert "metrics" not in evaluate_clinical(without_siblings, replicate_count=20, seed=1, threads=1)


@pytest.mark.parametrize(("offset", "transform"), [(0, "log"), (-5, "inverse_normal")])
def test_a_skewed_trait_is_also_evaluated_on_a_transformed_scale(offset, transform):
    tables = evaluate_arrays(Outcome(QUANTITATIVE, CRP + offset), PRS)
    (warning,) = tables.diagnostics
    assert (warning.code, warning.fields["transform"]) == ("skewed_trait", transform)
    row = (
        tables["transformed_metrics"]
        .set_index(["transform", "metric", "model"])
        .loc[transform, "r2", "incremental"]
    )
    expected = np.corrcoef(np.log(CRP), PRS)[0, 1] ** 2
    assert row["estimate"] == pytest.approx(expected, rel=1e-9 if transform == "log" else 0.03)


def test_a_declared_transform_or_a_symmetric_trait_is_evaluated_once():
    assert "transformed_metrics" not in evaluate_arrays(Outcome(QUANTITATIVE, CRP), PRS, transform="none")
    assert "transformed_metrics" not in evaluate_arrays(Outcome(QUANTITATIVE, np.log(CRP)), PRS)


def test_characteristics_are_summarised_by_status():
    table = evaluate_table(DISEASE, CLINICAL)["characteristics"].set_index(["status", "variable", "level"])
    cases = CLINICAL.query("y == 1")
    age, sex = table.loc["cases", "age", ""], table.loc["cases", "sex", "1"]
    assert (age["n"], age["mean"], age["sd"]) == pytest.approx(
        (len(cases), cases["age"].mean(), cases["age"].std())
    )
    assert (sex["n"], sex["proportion"]) == pytest.approx((cases["sex"].sum(), cases["sex"].mean()))
    assert np.isnan(sex["mean"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("risk", [QRISK, np.full(6000, 0.1), IS_CASE, QRISK.round(1)], ids=range(4))
def test_degenerate_risks_and_scores_give_diagnostics_or_finite_estimates(risk):
    scores = {"constant": np.ones(400), "perfect": IS_CASE[:400], "the risk": QRISK[:400], "prs": PRS[:400]}
    tables = evaluate_arrays(
        DISEASE.take(np.arange(400)), scores, baseline_risk=risk[:400], risk_thresholds=(0.1,)
    )
    skipped = {note.score for note in tables.diagnostics if note.code == "baseline_update_skipped"}
    increments = tables["metrics"].query("model == 'baseline_incremental'")
    assert skipped >= {"constant", "perfect"} and skipped | set(increments["score"]) == set(scores)
    assert np.isfinite(increments["estimate"]).all()

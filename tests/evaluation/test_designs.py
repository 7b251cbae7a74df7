"""Strata and sampling weights. stored/designs.R computes the expected values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from prsflow.core.errors import InputError
from prsflow.evaluation.bootstrap import Resampler
from prsflow.evaluation.inference import fit_trait_model
from prsflow.evaluation.nested_models import NestedModels
from prsflow.evaluation.target import create_subsets
from prsflow.stats.outcome_families import BINARY
from prsflow.stats.outcomes import Outcome
from tests.evaluation.targets import (
    FAMILY_NAMES,
    create_table_target,
    create_target,
    find_diagnostics,
    get_metrics,
    get_warning_codes,
    run_evaluation,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STORED = Path(__file__).parent / "stored"
TABLE = pd.read_csv(STORED / "designs.tsv", sep="\t")
EXPECTED = pd.read_csv(STORED / "designs.expected.tsv", sep="\t", index_col="design")
OUTCOME_COLUMNS = {"quantitative": ["y"], "binary": ["case"], "survival": ["event", "time", "entry"]}
ESTIMATE_COLUMNS = ["estimate", "ci_low", "ci_high"]


def create_design_target(design, table=TABLE, covariates=("age", "sex"), scores=("prs",), **options):
    """`design` names the outcome family, the column of strata and the column of weights."""
    family_name, *columns = design.split()
    trait, *times = OUTCOME_COLUMNS[family_name]
    target = create_table_target(table, family_name, trait, list(covariates), scores, *times, **options)
    strata, weights = (None if column == "none" else table[column].to_numpy() for column in columns)
    return replace(
        target, trait=replace(target.trait, strata=strata, sample_weights=weights, covariate_names=covariates)
    )


@pytest.mark.parametrize("design", EXPECTED.index.unique().drop("families"))
def test_estimates_and_intervals_match_r(design):
    target = create_design_target(design, quantile_reference="middle")
    tables = run_evaluation(target, replicate_count=10, quantile_count=5)
    metrics, coefficients = get_metrics(tables, "prs"), tables["coefficients"].set_index("term")
    quantiles = tables["quantiles"].query("adjusted").set_index("quantile")
    family = target.trait.outcome.family
    for row in EXPECTED.loc[[design]].itertuples():
        if row.metric == "coefficient":
            term = coefficients.loc["score_per_sd" if row.model == "z" else row.model]
            limits = term[["ci_low", "ci_high"]].to_numpy(float)
            actual = [
                term.coefficient,
                term.standard_error,
                *(np.log(limits) if family.has_events else limits),
            ]
        elif row.metric == "quantile":
            estimate, *limits = quantiles.loc[int(row.model), ESTIMATE_COLUMNS]
            actual = [estimate, np.nan, *limits]
        else:
            actual = [metrics["estimate"][row.metric, row.model], np.nan, np.nan, np.nan]
        expected = np.array([row.estimate, row.standard_error, row.ci_low, row.ci_high])
        assert actual[0] == pytest.approx(expected[0], rel=1e-6), row
        assert_allclose(np.where(np.isnan(expected), np.nan, actual), expected, atol=1e-6, err_msg=str(row))
    columns = [*ESTIMATE_COLUMNS, "standard_error"]
    assert (
        metrics.T[family.effect_metric, "full"][columns].tolist()
        == coefficients.loc["score_per_sd", columns].tolist()
    )
    assert quantiles.loc[3, ESTIMATE_COLUMNS].tolist() == [family.has_events] * 3


def test_relatives_in_different_strata_are_clustered():
    trait = create_design_target("survival centre none", families=TABLE["family"].to_numpy()).trait
    fit = fit_trait_model(trait, TABLE[["age", "sex", "prs"]].to_numpy())
    expected = EXPECTED.loc["families", ["estimate", "standard_error"]].tolist()
    assert [fit.coefficients[2], fit.standard_errors[2]] == pytest.approx(expected, rel=1e-5)


def test_matched_pairs_give_the_conditional_odds_ratio_and_no_unconditional_metric():
    table = pd.read_csv(STORED / "matched.tsv", sep="\t").rename(columns={"y": "case"})
    table = table.assign(pair=pd.factorize(table["pair"])[0], age=lambda rows: 0.1 * rows["pair"] % 7)
    target = create_design_target("binary pair none", table, ("age",), prevalence=0.1)
    tables = run_evaluation(target)
    metrics = get_metrics(tables, "prs")
    assert target.headline_metric == ("odds_ratio_per_sd", "full") and find_diagnostics(
        tables, "matched_sets"
    )
    assert metrics.T[target.headline_metric][ESTIMATE_COLUMNS].tolist() == pytest.approx(
        [1.40, 1.19, 1.66], abs=0.005
    )
    names = {
        "odds_ratio_per_sd",
        "effect_neg_log10_p",
        "lrt_neg_log10_p",
        "lrt_chisq",
        "auc",
        "auc_corrected",
    }
    assert set(tables["metrics"]["metric"]) == names
    by_pair = table.pivot(index="pair", columns="case", values="prs")
    assert metrics["estimate"]["auc", "score"] == pytest.approx((by_pair[1] > by_pair[0]).mean())
    assert metrics["ci_method"]["auc", "score"] == "stratum_bootstrap"
    assert tables["coefficients"]["term"].tolist() == [
        "score_per_sd"
    ]  # The pairs absorb the matching variable.


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_replicate_equals_a_fit_to_copies_of_the_drawn_sets(family_name):
    target = create_design_target(f"{family_name} set none")
    weights = Resampler(target, 2, seed=1).draw_weights(0)
    for counts, actual in zip(weights, NestedModels(create_subsets(target)[0]).fit(weights), strict=True):
        assert (pd.Series(counts).groupby(TABLE["set"]).nunique() == 1).all()
        table = TABLE.loc[TABLE.index.repeat(counts.astype(int))]
        table = table.assign(set=table["set"] + 1000 * table.groupby(level=0).cumcount())
        models = NestedModels(create_subsets(create_design_target(f"{family_name} set none", table))[0])
        expected = models.fit(models.unit_weights)[0]
        assert_allclose(actual["linear_log_likelihood"], expected["linear_log_likelihood"])
        assert_allclose(actual["concordance"], expected["concordance"], atol=3e-3)
        assert actual["effect"][3] / TABLE["prs"].std() == pytest.approx(
            expected["effect"][3] / table["prs"].std(), abs=2e-3
        )


def test_small_strata_are_drawn_with_the_families_that_join_them_and_large_ones_are_not():
    strata, families = np.r_[np.arange(100) // 2, np.full(500, 99)], np.r_[0, 1, 1, 3:600]
    target = create_design_target("binary stratum none", TABLE.assign(stratum=strata), families=families)
    assert np.bincount(target.clusters).tolist() == [4] + [2] * 48 + [1] * 500


@pytest.mark.parametrize("design", ["quantitative set", "binary centre", "binary none", "survival centre"])
def test_no_result_depends_on_the_scale_of_the_weights(design):
    table = TABLE.assign(scaled=TABLE["weight"] * 0.0137, other=TABLE["prs"] + TABLE["family"] % 3)
    options = {"scores": ("prs", "other"), "groups": {"sex": TABLE["sex"].to_numpy().astype(str)}}
    expected, actual = (
        run_evaluation(create_design_target(f"{design} {column}", table, **options), replicate_count=12)
        for column in ("weight", "scaled")
    )
    assert not {"aic", "lrt_chisq", "lrt_neg_log10_p", "auc_delong"} & set(expected["metrics"]["metric"])
    for name in ("metrics", "quantiles", "comparisons", "added_value", "group_tests", "coefficients"):
        assert expected[name]["ci_low"].notna().any()
        pd.testing.assert_frame_equal(actual[name], expected[name], rtol=1e-5)


@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_weights_that_differ_within_matched_sets_are_an_error(family_name):
    with pytest.raises(InputError, match="`sample_weights` that differ within its `strata`"):
        run_evaluation(create_design_target(f"{family_name} set weight"))


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_score_that_is_constant_within_strata_adds_nothing(family_name):
    target = create_design_target(f"{family_name} set none", TABLE.assign(prs=TABLE["set"] * 0.1))
    tables = run_evaluation(target, replicate_count=10)
    family, estimates = target.trait.outcome.family, get_metrics(tables, "prs")["estimate"]
    assert get_warning_codes(tables) == ["score_collinear_with_covariates"]
    assert np.isnan(estimates[family.effect_metric, "full"])
    assert estimates[family.discrimination_metric, "incremental"] == 0


def test_a_group_that_splits_every_pair_is_not_estimable():
    table = TABLE.assign(pair=np.arange(600) // 2)
    target = create_design_target("binary pair none", table, groups={"side": np.tile(["a", "b"], 300)})
    assert [subset.is_estimable for subset in create_subsets(target)] == [True, False, False]


def test_the_variance_that_random_pairs_explain_is_corrected():
    table = TABLE.assign(pair=np.random.default_rng(0).permutation(600) // 2)
    paired, simple = (
        get_metrics(run_evaluation(create_design_target(f"quantitative {strata} none", table)), "prs")[
            "estimate"
        ]
        for strata in ("pair", "none")
    )
    assert paired["r2", "covariates"] > 0.5
    assert paired["r2_corrected", "covariates"] == pytest.approx(simple["r2", "covariates"], abs=0.1)


def test_one_sibling_pair_does_not_narrow_a_penalized_interval():
    limits = []
    for name in ("firth.tsv", "firth_one_sibpair.tsv"):
        table = pd.read_csv(STORED / name, sep="\t")
        families = table.get("FID", table["IID"]).to_numpy()
        target = create_target(
            Outcome(BINARY, table["y"].to_numpy(float)),
            np.empty((len(table), 0)),
            {"prs": table["prs"]},
            families,
        )
        quantiles = run_evaluation(target, replicate_count=10)["quantiles"]
        limits.append(quantiles.loc[1, ["ci_low", "ci_high"]].tolist())
    assert_allclose(limits, [[0.23, 133]] * 2, rtol=0.02)


def test_duplicates_within_families_do_not_narrow_a_penalized_interval():
    case, exposed = np.repeat([[0.0, 0, 1], [0, 1, 1]], [20, 18, 2], axis=1)
    indices = np.repeat(np.arange(40), 4)
    trait = create_target(Outcome(BINARY, case[indices]), np.empty((160, 0)), {}, indices).trait
    fit = fit_trait_model(trait, exposed[indices, None])
    assert fit.is_penalized and fit.covariance == pytest.approx(4 * fit.model_covariance)


def test_coefficients_that_diverge_or_describe_few_samples_are_missing():
    table = TABLE.assign(
        rare=np.arange(600) % 67 == 5, separated=(TABLE["case"] == 0) & (np.arange(600) > 550)
    )
    target = create_design_target("binary none none", table, ("age", "rare", "separated"))
    for min_cell_count, expected in [(10, ["age", "score_per_sd"]), (0, ["age", "rare", "score_per_sd"])]:
        coefficients = run_evaluation(replace(target, min_cell_count=min_cell_count), replicate_count=10)[
            "coefficients"
        ]
        assert coefficients.dropna(subset="coefficient")["term"].tolist() == expected


def test_the_coefficients_of_a_simple_design_are_those_of_least_squares():
    tables = run_evaluation(create_design_target("quantitative none none"), replicate_count=200)
    score = (TABLE["prs"] - TABLE["prs"].mean()) / TABLE["prs"].std()
    design = np.column_stack([np.ones(600), TABLE["age"], TABLE["sex"], score])
    assert_allclose(tables["coefficients"]["coefficient"], np.linalg.lstsq(design, TABLE["y"])[0])
    row = get_metrics(tables, "prs").T["r2", "full"]
    assert row["standard_error"] == pytest.approx((row["ci_high"] - row["ci_low"]) / 3.92, rel=0.15)


@pytest.mark.parametrize("min_cell_count", [0, 1, 10, 40])
def test_min_cell_count_pools_quantiles_around_the_reference_and_changes_no_estimate(min_cell_count):
    target = create_design_target("binary none none", quantile_reference="middle")
    expected, actual = (
        run_evaluation(replace(target, min_cell_count=count), replicate_count=10)
        for count in (10, min_cell_count)
    )
    pd.testing.assert_frame_equal(actual["quantiles"], expected["quantiles"])
    pooled = actual["pooled_quantiles"].query("adjusted")
    assert pooled["n"].sum() == 600 and (len(pooled) == 10 or min_cell_count > 1)
    assert min(pooled["n_cases"].min(), (pooled["n"] - pooled["n_cases"]).min()) >= min_cell_count
    (reference,) = pooled.query("ci_low == ci_high").itertuples()
    assert reference.lowest <= 5 <= reference.highest

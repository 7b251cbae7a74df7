import numpy as np
import pandas as pd
import pytest

from prsflow.core import limits
from prsflow.io.phenotypes.covariates import is_category_code
from prsflow.stats.linalg import orthonormalize_covariates


def build_design_frame(phenotypes):
    data = phenotypes.build_trait_data(
        "height", phenotypes.declared_families, None, phenotypes.exclusion_reasons == ""
    )
    return pd.DataFrame(data.covariates, columns=list(data.covariate_names))


def get_diagnostic_fields(phenotypes):
    return {diagnostic.code: diagnostic.fields for diagnostic in phenotypes.tables.diagnostics}


def test_text_is_dummy_coded_against_its_most_frequent_level(join_tables, cohort):
    cohort["site"] = ["York", "Leeds", "York", "None"] * 15
    expected = pd.get_dummies(cohort["site"], prefix="site", prefix_sep="=", dtype=float)
    pd.testing.assert_frame_equal(
        build_design_frame(join_tables(cohort, covariates="site")), expected.drop(columns="site=York")
    )


def test_constant_and_collinear_covariates_are_dropped_and_named(join_tables, cohort):
    table = cohort.assign(sex="female", first=[1, 0] * 30, second=[0, 1] * 30)
    phenotypes = join_tables(table, covariates=["age", "sex", "first", "second"])
    assert list(build_design_frame(phenotypes)) == ["age", "first"]
    assert get_diagnostic_fields(phenotypes)["covariates_dropped"] == {"covariates": "'sex', 'second'"}


def test_integer_codes_are_categorical_and_reported_unless_declared(join_tables, cohort):
    cohort["centre"] = ["11001", "11002.0", "11010", "11001.0"] * 15
    assert get_diagnostic_fields(join_tables(cohort, covariates="centre")) == {
        "category_code": {"column": "centre"}
    }
    phenotypes = join_tables(cohort, covariates=["centre", "age", "t2d"], categorical="centre")
    assert list(build_design_frame(phenotypes)) == ["centre=11002", "centre=11010", "age", "t2d"]
    assert not get_diagnostic_fields(phenotypes)


def test_equivalent_levels_are_merged_unless_declared_categorical(join_tables, cohort):
    cohort["site"] = ["Zürich", "ZU\u0308RICH", "zürich.", "Bern"] * 15
    assert list(build_design_frame(join_tables(cohort, covariates="site"))) == ["site=Bern"]
    assert build_design_frame(join_tables(cohort, covariates="site", categorical="site")).shape[1] == 3


def test_codes_mixed_with_words_need_declaring(join_tables, get_error_message, cohort):
    cohort["stage"] = ["1", "2", "3", "X"] * 15
    assert "'X' is not a number" in get_error_message(cohort, covariates="stage")
    assert build_design_frame(join_tables(cohort, covariates="stage", categorical="stage")).shape[1] == 3


def test_numbers_with_units_never_become_levels(get_error_message, cohort):
    assert "y' is not a number" in get_error_message(
        cohort.assign(age=cohort["age"].map("{} y".format)), covariates="age"
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("IID", "is the column of IDs"), ("tube", "like a column of IDs")]
)
@pytest.mark.parametrize("setting", ["covariates", "groups"])
def test_id_column_is_rejected_as_covariate_and_group(get_error_message, cohort, name, cause, setting):
    assert cause in get_error_message(cohort.assign(tube="T-" + cohort["IID"]), **{setting: name})


@pytest.mark.parametrize(
    ("setting", "limit"), [("covariates", "MAX_COVARIATE_LEVELS"), ("groups", "MAX_GROUP_LEVELS")]
)
def test_levels_past_the_limit_are_rejected(get_error_message, cohort, monkeypatch, setting, limit):
    monkeypatch.setattr(limits, limit, 3)
    assert "has 4 levels" in get_error_message(cohort.assign(site=list("abcd") * 15), **{setting: "site"})


def test_groups_are_text_and_empty_where_missing(join_tables, cohort):
    phenotypes = join_tables(cohort.assign(wave=[1, 2, np.nan, -9] * 15), groups="wave")
    assert list(phenotypes.groups["wave"][:4]) == ["1", "2", "", ""]
    assert phenotypes.complete_masks["height"].all()


def test_covariate_missingness_is_a_warning_if_high_and_an_error_if_total(
    join_tables, get_error_message, cohort
):
    cohort["bmi"] = cohort["years"].mask(cohort.index < 30)
    fields = get_diagnostic_fields(join_tables(cohort, covariates="bmi"))["covariate_missingness"]
    assert fields == {"reason": "missing covariate bmi", "excluded_count": 30, "total_count": 60}
    cohort.loc[30:, "height"] = np.nan
    assert "'height' has no complete samples" in get_error_message(cohort, covariates="bmi")


def test_terms_equal_their_products(join_tables, cohort):
    design = build_design_frame(join_tables(cohort, covariates=["age", "age^2", "age * sex", "years**2*age"]))
    age, years = cohort["age"], cohort["years"]
    assert design.shape[1] == 6  # With the main effects of sex and of years^2.
    np.testing.assert_array_equal(design["age^2"], age**2)
    np.testing.assert_array_equal(design["age*sex=male"], age * (cohort["sex"] == "male"))
    np.testing.assert_allclose(design["years^2*age"], years**2 * age)


def test_column_with_the_name_of_a_term_takes_precedence(join_tables, cohort):
    design = build_design_frame(join_tables(cohort.assign(**{"age^2": cohort["years"]}), covariates="age^2"))
    np.testing.assert_array_equal(design["age^2"], cohort["years"])


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        ("sex^2", "is categorical"),
        ("age*height", "part of the outcome"),
        ("agee^2", "Did you mean 'age'"),
        ("abs(age)^x", "no column 'abs(age)^x'"),
    ],
)
def test_invalid_term_is_rejected(get_error_message, cohort, term, cause):
    assert cause in get_error_message(cohort, covariates=term)


def test_powers_of_a_year_span_the_centred_polynomial(join_tables, cohort):
    table = cohort.assign(yob=2010 - cohort["age"])
    design = build_design_frame(join_tables(table, covariates=["yob", "yob^2", "yob^3", "yob^4", "age"]))
    assert list(design) == ["yob", "yob^2", "yob^3", "yob^4"]
    expected = np.polynomial.Polynomial.fit(cohort["age"], cohort["height"], 4)(cohort["age"])
    basis = orthonormalize_covariates(design.to_numpy())
    np.testing.assert_allclose(
        cohort["height"].mean() + basis @ (cohort["height"] @ basis), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "values", "is_code"),
    [
        ("p54", np.arange(1000) % 22 + 11001, True),
        ("v7", np.arange(1000) % 60 + 11001, True),
        ("v7", np.arange(1000) // 2, True),
        ("assessmentCentre", np.arange(1000) % 60, True),
        ("centre_number", np.arange(1000) % 60, True),
        ("stage", np.arange(1000) % 4, True),
        ("age", np.arange(1000) % 20 + 40, False),
        ("percent_fat", np.arange(1000) % 40, False),
        ("sbp", np.arange(1000) % 90 + 100, False),
    ],
)
def test_category_code_detection(name, values, is_code):
    assert is_category_code(name, values.astype(float)) == is_code


def test_first_power_fits_codes_as_one_slope(join_tables, cohort):
    table = cohort.assign(grade=[1, 2, 3] * 20)
    assert list(build_design_frame(join_tables(table, covariates="grade"))) == ["grade=2", "grade=3"]
    assert list(build_design_frame(join_tables(table, covariates="grade^1"))) == ["grade"]


@pytest.mark.parametrize("label", ["m{}".format, int])
def test_matched_sets_become_strata_of_a_binary_trait(join_tables, cohort, label):
    table = cohort.assign(pair=[label(index // 3) for index in range(60)])
    phenotypes = join_tables(
        table,
        covariates=["pair", "age"],
        traits={"t2d": {"type": "binary"}, "height": {"type": "quantitative"}},
    )
    data = phenotypes.build_trait_data("t2d", np.arange(60), None, np.ones(60, bool))
    assert (data.covariate_names, phenotypes.strata_columns) == (("age",), {"t2d": "pair"})
    assert list(pd.factorize(data.strata)[0]) == [index // 3 for index in range(60)]
    assert "covariate_as_strata" in get_diagnostic_fields(phenotypes)


def test_second_sparse_factor_is_rejected_unless_constant_within_strata(
    join_tables, get_error_message, cohort
):
    table = cohort.assign(pair=np.arange(60) // 3, site=np.arange(60) // 3 % 12, batch=np.arange(60) % 13)
    settings = {"traits": {"t2d": {"type": "binary"}}, "strata": "pair"}
    assert "Set `strata`" in get_error_message(table, covariates="batch", **settings)
    assert join_tables(table, covariates="site", **settings).covariates["t2d"] == {}


def test_design_columns_are_counted_in_the_complete_samples(join_tables, cohort):
    table = cohort.assign(
        pair=[None, *np.arange(1, 60) // 3],
        weight=[1, 0, *cohort["years"][2:]],
        risk=[0.1, 0.1, None, *cohort["years"][3:] / 20],
    )
    traits = {"t2d": {"type": "binary", "baseline_risk": "risk", "interactions": "sex"}}
    phenotypes = join_tables(table, traits=traits, strata="pair", sample_weights="weight", covariates="sex")
    data = phenotypes.build_trait_data("t2d", np.arange(60), None, np.ones(60, bool))
    np.testing.assert_array_equal(data.sample_weights, cohort["years"][3:])
    np.testing.assert_allclose(phenotypes.baseline_risks["t2d"][3:], cohort["years"][3:] / 20)
    assert list(phenotypes.get_covariate_values("t2d", data.sample_indices)["sex"]) == list(cohort["sex"][3:])
    assert list(phenotypes.tables["flow"]["lost"]) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sample_weights": "prs"}, "negative `sample_weights`"),
        ({"baseline_risk": "years"}, "Divide percentages by 100"),
        ({"baseline_risk": "percent"}, "Divide percentages by 100"),
        ({"strata": "t2d"}, "column of the trait 't2d' itself"),
        ({"interactions": "age"}, "not a fitted covariate"),
    ],
)
def test_invalid_design_column_is_rejected(get_error_message, cohort, settings, cause):
    assert cause in get_error_message(
        cohort.assign(percent="5%"), traits={"t2d": {"type": "binary", **settings}}
    )

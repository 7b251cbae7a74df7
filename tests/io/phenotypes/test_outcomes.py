from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

from prsflow.config.study import Study
from prsflow.io.phenotypes.reading import read_phenotypes

BINARY = {"t2d": {"type": "binary"}}


def make_survival_traits(**settings):
    return {"cad": {"type": "survival", "column": "t2d", "time": "years", **settings}}


def get_diagnostic(phenotypes, code, level):
    (diagnostic,) = [diagnostic for diagnostic in phenotypes.tables.diagnostics if diagnostic.code == code]
    assert diagnostic.level == level
    return diagnostic


@pytest.mark.parametrize(
    ("control", "case", "case_value"),
    [
        ("0", "1", "1"),
        ("1", "2", "2"),
        ("0.0", "1.0", "1"),
        ("FALSE", "TRUE", "true"),
        ("No", "yes", "yes"),
        ("control", "Case", "case"),
    ],
)
def test_binary_codings_agree_and_are_reported(join_tables, cohort, control, case, case_value):
    phenotypes = join_tables(
        cohort.assign(t2d=["-9", "NA", *np.where(cohort["t2d"], case, control)[2:]]), traits=BINARY
    )
    np.testing.assert_array_equal(phenotypes.outcomes["t2d"].value, [np.nan, np.nan, *cohort["t2d"][2:]])
    fields = get_diagnostic(phenotypes, "case_coding", "info").fields
    assert fields == {"column": "t2d", "case_value": case_value, "case_count": 19, "control_count": 39}


@pytest.mark.parametrize(
    ("traits", "code"),
    [
        (BINARY, "case_coding"),
        (make_survival_traits(), "event_coding"),
        (make_survival_traits(competing="died"), "competing_event_coding"),
    ],
)
def test_small_counts_in_coding_diagnostics_are_suppressed(join_tables, cohort, traits, code):
    table = cohort.assign(t2d=[1] * 7 + [0] * 53, died=[0] * 53 + [1] * 7)
    diagnostic = get_diagnostic(join_tables(table, traits=traits), code, "info")
    assert "7" in diagnostic.render()
    assert not any(count in diagnostic.render(min_cell_count=10) for count in ("7", "53"))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([0, 1, 2], "case status is ambiguous"),
        (["yes", "no", "yse"], "'yse'"),
        (["case", "control", "1"], "case status is ambiguous"),
        (["A", "B", "B"], "case status is ambiguous"),
        ([1, None, None], "An empty cell is missing"),
        ([None, None, None], "missing for every sample"),
    ],
)
def test_ambiguous_binary_trait_is_rejected(get_error_message, cohort, values, cause):
    assert cause in get_error_message(cohort.assign(t2d=values * 20), traits=BINARY)


def test_one_for_yes_and_two_for_no_raises_a_warning(join_tables, cohort):
    assert get_diagnostic(
        join_tables(cohort.assign(t2d=2 - cohort["t2d"]), traits=BINARY), "case_coding_reversed", "warning"
    )


@pytest.mark.parametrize("column", ["height", "prs"])
@pytest.mark.parametrize("code", [-9, -999])
def test_code_far_from_the_other_values_is_missing(join_tables, cohort, column, code):
    phenotypes = join_tables(cohort.assign(height=[code, code, *cohort[column][2:]]))
    np.testing.assert_array_equal(phenotypes.outcomes["height"].value, [np.nan, np.nan, *cohort[column][2:]])
    expected = ("missing_code", "info") if column == "height" else ("missing_code_among_negatives", "warning")
    assert get_diagnostic(phenotypes, *expected).fields == {
        "column": "height",
        "value": code,
        "sample_count": 2,
    }


def test_minus_nine_within_the_range_is_retained_and_reported(join_tables, cohort):
    phenotypes = join_tables(cohort.assign(height=np.arange(60) % 30 - 15))
    assert (phenotypes.outcomes["height"].value == -9).sum() == 2
    assert get_diagnostic(phenotypes, "missing_code_retained", "warning").fields["value"] == -9


def test_spike_of_minus_nine_among_real_values_is_rejected(get_error_message, cohort):
    assert "could mean missing" in get_error_message(
        cohort.assign(height=[-9] * 20 + list(10 * cohort["prs"][20:]))
    )


@pytest.mark.parametrize("code", [-1, 999])
def test_other_likely_code_must_be_declared(join_tables, get_error_message, cohort, code):
    table = cohort.assign(height=[code, *cohort["height"][1:]])
    assert f"`missing_values: [{code}]`" in get_error_message(table)
    assert np.isnan(join_tables(table, missing_values=[code]).outcomes["height"].value[0])
    assert join_tables(table, missing_values=[]).outcomes["height"].value[0] == code
    phenotypes = join_tables(table, missing_values=["refused"])
    assert get_diagnostic(phenotypes, "suspect_missing_code", "warning").fields["values"] == str(code)


@pytest.mark.parametrize("column", ["height", "age", "prs"])
@pytest.mark.parametrize("value", ["unknown", "1..5", "inf"])
def test_invalid_value_in_a_numeric_column_is_reported(get_error_message, cohort, column, value):
    table = cohort.assign(**{column: [*cohort[column][:-1], value]})
    message = get_error_message(table, covariates="age", scores={"mine": {"column": "prs"}})
    assert f"table1.csv, column '{column}': '{value}'" in message


def test_follow_up_time_of_zero_is_accepted(join_tables, cohort):
    assert (
        join_tables(cohort.assign(years=[0, 0, *cohort["years"][2:]]), traits=make_survival_traits())
        .complete_masks["cad"]
        .all()
    )


def test_negative_time_names_the_setting_that_excludes_and_counts_it(join_tables, get_error_message, cohort):
    cohort.loc[[0, 3], "years"] = -2.5
    assert "`exclude_prevalent: true` under `traits.cad`" in get_error_message(
        cohort, traits=make_survival_traits()
    )
    phenotypes = join_tables(cohort, traits=make_survival_traits(exclude_prevalent=True))
    assert list(np.flatnonzero(~phenotypes.complete_masks["cad"])) == [0, 3]
    assert phenotypes.tables["flow"].iloc[-1][["step", "lost", "left"]].tolist() == [
        "diagnosed before entry",
        2,
        58,
    ]


def test_delayed_entry_excludes_samples_never_at_risk(join_tables, get_error_message, cohort):
    cohort["years"] = cohort["age"] + np.r_[-1, 0, cohort["years"][2:]]
    assert "before 'age'" in get_error_message(cohort, traits=make_survival_traits(entry="age"))
    phenotypes = join_tables(
        cohort, traits=make_survival_traits(entry="age", exclude_prevalent=True), covariates="age"
    )
    outcome = phenotypes.build_trait_data(
        "cad", phenotypes.declared_families, None, phenotypes.exclusion_reasons == ""
    ).outcome
    np.testing.assert_array_equal(outcome.entry, cohort["age"][2:])
    assert list(phenotypes.tables["flow"]["step"][1:]) == [
        "diagnosed before entry",
        "no follow-up after entry",
    ]


def test_death_after_the_event_is_no_competing_event(join_tables, cohort):
    phenotypes = join_tables(
        cohort.assign(died=["yes", "yes", "no", None] + ["no"] * 56),
        traits=make_survival_traits(competing="died"),
    )
    assert list(phenotypes.outcomes["cad"].competing[:4]) == [0, 1, 0, 0]
    assert get_diagnostic(phenotypes, "event_and_competing_event", "warning").fields == {"sample_count": 1}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"t2d": [0, 1, 2] * 20}, "name that as `competing`"),
        ({"t2d": [1, None] * 30}, "only events and empty cells"),
        ({"t2d": 0}, "has no events"),
        ({"died": [1, None] * 30}, "competing event for every sample"),
        ({"years": "2020-01-05"}, "must both be columns of dates"),
    ],
)
def test_ambiguous_survival_columns_are_rejected(get_error_message, cohort, columns, cause):
    assert cause in get_error_message(
        cohort.assign(**{"died": 0, **columns}), traits=make_survival_traits(competing="died")
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"covariates": "height"}, "both a covariate and part of the outcome"),
        (
            {"covariates": "years", "traits": make_survival_traits()},
            "both a covariate and part of the outcome",
        ),
        ({"covariates": "metres"}, "determine it exactly"),
        ({"covariates": "prs", "scores": {"mine": {"column": "prs"}}}, "both a covariate and a score"),
        ({"scores": {"mine": {"column": "height"}}}, "a column of the trait 'height' itself"),
        ({"traits": make_survival_traits(entry="years")}, "one column for two purposes"),
    ],
)
def test_column_with_two_roles_is_rejected(get_error_message, cohort, settings, cause):
    assert cause in get_error_message(cohort.assign(metres=cohort["height"] / 100), **settings)


DAYS = np.arange(60) * 37 + 5
START_DATES = pd.Series(pd.date_range("2001-01-01", periods=60, freq="17D"))
END_DATES = START_DATES + pd.to_timedelta(DAYS, "D")


@pytest.mark.parametrize(
    "date_format",
    [
        "%F",
        "%FT%TZ",
        "%d/%m/%Y",
        "%m/%d/%Y %H:%M",
        "%d.%m.%y",
        "%d-%b-%Y",
        "%d%b%Y",
        "%B %d, %Y",
        "%Y%m%d",
        "serial",
    ],
)
def test_dates_give_days_since_entry(join_tables, cohort, date_format):
    start, end = (
        (dates - pd.Timestamp("1899-12-30")).dt.days
        if date_format == "serial"
        else dates.dt.strftime(date_format)
        for dates in (START_DATES, END_DATES)
    )
    table = cohort.assign(start=start, years=end.mask(cohort.index == 0))
    outcome = join_tables(table, traits=make_survival_traits(entry="start")).outcomes["cad"]
    np.testing.assert_array_equal(outcome.time, [np.nan, *DAYS[1:]])
    assert outcome.entry is None


def test_workbook_dates_give_days_since_entry(tmp_path, cohort):
    cohort.assign(start=START_DATES, years=END_DATES).to_excel(tmp_path / "table.xlsx", index=False)
    study = Study(samples=str(tmp_path / "table.xlsx"), traits=make_survival_traits(entry="start"))
    np.testing.assert_array_equal(read_phenotypes(study.phenotype_settings, None).outcomes["cad"].time, DAYS)


def test_date_format_of_one_column_resolves_the_other(join_tables, cohort):
    table = cohort.assign(start="01/02/2010", years=["13/02/2010", "01/03/2010"] * 30)
    phenotypes = join_tables(table, traits=make_survival_traits(entry="start"))
    assert list(phenotypes.outcomes["cad"].time[:2]) == [12, 28]


@pytest.mark.parametrize(
    ("end_dates", "cause"),
    [
        (["03/04/2011", "05/06/2012"], "is ambiguous"),
        (["2011-02-30", "2011-02-20"], "'2011-02-30' is not a date"),
        (["1900-01-01", "2011-02-20"], "placeholder"),
        (["13/02/67", "13/02/11"], "ambiguous century"),
    ],
)
def test_invalid_dates_are_rejected(get_error_message, cohort, end_dates, cause):
    table = cohort.assign(start="01/02/2010", years=end_dates * 30)
    assert cause in get_error_message(table, traits=make_survival_traits(entry="start"))


@pytest.mark.parametrize("transform", ["log", "inverse_normal"])
def test_transform_uses_only_the_selected_samples(join_tables, cohort, transform):
    traits = {"age": {"type": "quantitative", "transform": transform}}
    values = cohort["age"][:40]
    ranks = [(values < value).sum() + ((values == value).sum() + 1) / 2 for value in values]
    expected = (
        np.log(values)
        if transform == "log"
        else [NormalDist().inv_cdf((rank - 0.375) / 40.25) for rank in ranks]
    )
    for table in (cohort, cohort.assign(age=[*values, *range(20, 40)])):
        data = join_tables(table, traits=traits).build_trait_data(
            "age", np.arange(60), None, np.arange(60) < 40
        )
        np.testing.assert_allclose(data.outcome.value, expected, atol=1e-12)


def test_log_of_a_non_positive_value_is_rejected(get_error_message, cohort):
    assert "cannot be log" in get_error_message(
        cohort, traits={"prs": {"type": "quantitative", "transform": "log"}}
    )

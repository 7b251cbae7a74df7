"""Missing-value codes, and stored tables in the forms that biobanks and spreadsheets export."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.columns import find_suspect_codes
from prsflow.io.phenotypes.ids import WITHDRAWN, match_id_list
from prsflow.io.phenotypes.reading import read_phenotypes

DATA = Path(__file__).parent / "data"
RNG = np.random.default_rng(1)
DISTRIBUTIONS = {
    "sleep": RNG.normal(7, 1, 1000).round(),
    "children": RNG.poisson(2, 1000),
    "yes or no": RNG.integers(0, 2, 1000),
    "z": RNG.normal(size=1000).round(3),
    "age": RNG.integers(40, 71, 1000),
    "lognormal": RNG.lognormal(0, 1.5, 1000).round(2),
    "skewed count": RNG.negative_binomial(0.5, 0.02, 1000),
    "percent": RNG.integers(0, 101, 1000),
    "change": RNG.normal(3, 2.5, 1000).round(),
    "negative change": RNG.normal(-5, 3, 1000).round(),
    "likert": RNG.integers(-2, 3, 1000),
    "sign": RNG.choice([-1, 1], 1000),
    "trend": RNG.integers(-1, 2, 1000),
    "zero-inflated": RNG.gamma(2, 5, 1000).round(1) * RNG.integers(0, 2, 1000),
    "bmi": RNG.normal(27, 4, 1000).round(1),
}


def read_stored_table(name, trait_type="quantitative", trait=None, **settings):
    traits = {"y": {"type": trait_type, **(trait or {})}}
    study = Study(samples=str(DATA / name), traits=traits, scores={"prs": {"column": "prs"}}, **settings)
    return read_phenotypes(study.phenotype_settings, None)


def compute_adjusted_r2_gain(phenotypes):
    data = phenotypes.build_trait_data(
        "y", phenotypes.declared_families, None, phenotypes.complete_masks["y"]
    )
    covariates = (data.covariates - data.covariates.mean(axis=0)) / data.covariates.std(axis=0)
    full = np.c_[np.ones(len(data)), covariates, phenotypes.scores["prs"][data.sample_indices]]
    null_squares, full_squares = (
        np.linalg.lstsq(matrix, data.outcome.value)[1][0] for matrix in (full[:, :-1], full)
    )
    degrees_of_freedom = len(data) - full.shape[1]
    return (
        null_squares / (degrees_of_freedom + 1) - full_squares / degrees_of_freedom
    ) / data.outcome.value.var(ddof=1)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_ordinary_distribution_has_no_suspect_code(name):
    assert not len(find_suspect_codes(DISTRIBUTIONS[name].astype(float)))


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("sleep", [-3, -1]),
        ("sleep", [-10]),
        ("sleep", [-555]),
        ("sleep", [77, 99]),
        ("children", [-3, -1]),
        ("children", [-1]),
        ("yes or no", [-1]),
        ("yes or no", [9]),
        ("z", [-818]),
        ("z", [999]),
        ("age", [99]),
        ("bmi", [0]),
        ("bmi", [-1, 0]),
        ("lognormal", [-7, -1]),
    ],
)
def test_codes_are_detected(name, codes):
    assert list(find_suspect_codes(np.r_[DISTRIBUTIONS[name], codes * 12].astype(float))) == codes


@pytest.mark.parametrize(
    ("name", "codes"), [("ukb_m818", [-818, -121]), ("ukb_m10", [-10]), ("ukb_sleep_m1m3", [-3, -1])]
)
def test_biobank_codes_must_be_declared(name, codes):
    with pytest.raises(InputError) as error:
        read_stored_table(f"{name}.tsv.gz")
    assert f"`missing_values: {codes}`" in str(error.value)
    assert compute_adjusted_r2_gain(
        read_stored_table(f"{name}.tsv.gz", missing_values=codes)
    ) == pytest.approx(0.151, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "covariates", "expected"),
    [
        ("de_thousands.csv.gz", [], 0.261),
        ("centre_codes.tsv.gz", ["centre"], 0),
        ("centre_codes.tsv.gz", ["p54"], 0),
        ("yob_raw.tsv.gz", ["yob", "yob2", "yob3"], 0.187),
    ],
)
def test_stored_table_gives_the_expected_r2(name, covariates, expected):
    assert compute_adjusted_r2_gain(read_stored_table(name, covariates=covariates)) == pytest.approx(
        expected, abs=5e-4
    )


def test_withdrawn_samples_are_excluded_and_counted():
    phenotypes = read_stored_table("ukb_negative_ids.tsv.gz")
    assert phenotypes.tables["flow"].set_index("step")["lost"][WITHDRAWN] == 20
    assert np.isnan(phenotypes.scores["prs"][phenotypes.samples["IID"].str.startswith("-")]).all()


@pytest.mark.parametrize("name", ["utf16.txt.gz", "cp1252.csv.gz"])
def test_legacy_encoding_equals_utf8(name):
    values = read_stored_table(name, covariates="town").get_covariate_values("y", np.arange(400))
    assert list(values["town"]) == list(pd.read_csv(DATA / "base.csv.gz")["town"])


def test_workbook_error_cell_is_rejected_unless_declared():
    with pytest.raises(InputError, match="'#VALUE!' is a spreadsheet error"):
        read_stored_table("errors.xlsx")
    assert not read_stored_table("errors.xlsx", missing_values=["#VALUE!"]).complete_masks["y"][4]


def test_dated_overlap_list_matches_its_samples():
    assert match_id_list(DATA / "overlap_dated.csv.gz", pd.read_csv(DATA / "base.csv.gz")["IID"]).sum() == 200


@pytest.mark.parametrize(("time", "entry"), [("end", "start"), ("ymd1", "ymd0"), ("td", None)])
def test_stored_dates_equal_days(time, entry):
    outcome = read_stored_table("dates.tsv.gz", "survival", {"time": time, "entry": entry}).outcomes["y"]
    np.testing.assert_array_equal(outcome.time, pd.read_csv(DATA / "dates.tsv.gz", sep="\t")["days"])

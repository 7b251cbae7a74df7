import pickle

import numpy as np
import pandas as pd
import pytest

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.reading import parse_phenotype_frame, read_phenotypes

BINARY = {"t2d": {"type": "binary"}}
SCORE = {"mine": {"column": "prs"}}


def select_trait_data(phenotypes, name="height", pcs=None):
    return phenotypes.build_trait_data(
        name, phenotypes.declared_families, pcs, phenotypes.exclusion_reasons == ""
    )


def get_exclusion_counts(phenotypes):
    flow = phenotypes.tables["flow"]
    return dict(zip(flow["step"][1:], flow["lost"][1:], strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_tables_in_any_order_join_as_a_pandas_merge_does(join_tables, cohort, seed):
    first = cohort[["IID", "height"]].sample(50, random_state=seed)
    second = cohort[["IID", "age", "prs"]].sample(45, random_state=seed + 10)
    genotyped_ids = cohort[["IID"]].sample(55, random_state=seed + 20)
    phenotypes = join_tables(
        first, second.rename(columns={"IID": "eid"}), genotyped_ids=genotyped_ids["IID"], covariates="age"
    )
    expected = genotyped_ids.merge(first, how="left").merge(second, how="left").dropna()
    data = select_trait_data(pickle.loads(pickle.dumps(phenotypes)))
    np.testing.assert_array_equal(data.sample_indices, expected.index)
    np.testing.assert_array_equal(data.outcome.value, expected["height"])
    np.testing.assert_array_equal(data.covariates[:, 0], expected["age"])
    assert sum(get_exclusion_counts(phenotypes).values()) == 55 - len(expected)


def test_ids_are_text(join_tables, cohort):
    ids = ["007", "7", "1e5", "100000", "NA", "=1+1", *cohort["IID"][10:64]]
    phenotypes = join_tables(cohort[:56].assign(IID=ids), genotyped_ids=ids[::-1])
    np.testing.assert_array_equal(phenotypes.outcomes["height"].value, cohort["height"][:56][::-1])


def test_incomplete_samples_are_excluded_and_counted(join_tables, cohort):
    cohort.loc[:1, "height"] = np.nan
    cohort.loc[1:4, "sex"] = None
    phenotypes = join_tables(cohort[:-1], genotyped_ids=cohort["IID"], covariates="sex", scores=SCORE)
    assert list(select_trait_data(phenotypes).sample_indices) == list(range(5, 59))
    assert get_exclusion_counts(phenotypes) == {
        "not in the sample tables": 1,
        "missing the trait": 2,
        "missing covariate sex": 3,
    }


def test_trait_may_override_covariates_and_pcs_come_last(join_tables, cohort):
    traits = {"height": {"type": "quantitative"}, "t2d": {"type": "binary", "covariates": ["height"]}}
    phenotypes = join_tables(cohort, traits=traits, covariates="age")
    pcs = np.random.default_rng(0).normal(size=(60, 2))
    pcs[0] = np.nan
    assert select_trait_data(phenotypes, "t2d", pcs).covariate_names == ("height", "PC1", "PC2")
    np.testing.assert_array_equal(
        select_trait_data(phenotypes, "height", pcs).covariates, np.c_[cohort["age"], pcs][1:]
    )


def test_headers_may_differ_in_letter_case_and_word_separators(join_tables, cohort):
    table = cohort.rename(columns={"IID": "Sample ID", "height": "HEIGHT", "age": "Age At.Visit"})
    np.testing.assert_array_equal(
        select_trait_data(join_tables(table, covariates="age_at_visit")).covariates[:, 0], cohort["age"]
    )


@pytest.mark.parametrize("name", ["a/b", "{x}", "$(x)", "=1+1", "<b>"])
def test_special_characters_in_names_are_preserved(join_tables, cohort, name):
    table = cohort.rename(columns={"height": name}).assign(sex=cohort["sex"].replace("male", name))
    phenotypes = join_tables(table, traits={name: {"type": "quantitative"}}, groups="sex")
    assert select_trait_data(phenotypes, name).name == name
    assert set(phenotypes.groups["sex"]) == {name, "female"}


def test_all_errors_are_reported_at_once(get_error_message, cohort):
    table = pd.concat([cohort, cohort[:1]]).assign(t2d=np.arange(61) % 3, prs=1, age=["4o", *range(60)])
    message = get_error_message(table, traits=BINARY, covariates=["age", "sez"], scores=SCORE)
    for fragment in (
        "Did you mean 'sex'",
        "duplicate IDs (1 in all): '000'",
        "'4o'",
        "constant score",
        "case status is ambiguous",
    ):
        assert sum(fragment in line for line in message.splitlines()) == 1
    assert len(message.splitlines()) == 5


@pytest.mark.parametrize(
    ("reformat", "hint"),
    [
        (lambda iid: "0" + iid, "leading zeros"),
        (lambda iid: f"f1_{iid}", "FID_IID"),
        ("x{}".format, "id_column"),
    ],
)
def test_no_shared_ids_shows_both_sides_and_a_hint(get_error_message, cohort, reformat, hint):
    message = get_error_message(cohort, genotyped_ids=map(reformat, cohort["IID"]))
    assert all(
        fragment in message for fragment in ("shares no ID", "'000', '001'", f"'{reformat('000')}'", hint)
    )


@pytest.mark.parametrize("fid", ["FID", "IID", "zero"])
def test_fid_iid_is_matched_for_tables_but_not_for_id_lists(join_tables, get_error_message, cohort, fid):
    table = cohort.assign(FID=["f_1", "f_2"] * 30, zero="0")
    genotyped_ids = (table[fid] + "_" + table["IID"])[::-1]
    np.testing.assert_array_equal(
        select_trait_data(join_tables(table, genotyped_ids=genotyped_ids)).outcome.value,
        table["height"][::-1],
    )
    assert "looks like FID_IID" in get_error_message(table, genotyped_ids=genotyped_ids, remove=["003"])


def test_ids_without_their_leading_zeros_are_rejected(get_error_message, cohort):
    assert "has '7' where the genotype file has '007'" in get_error_message(
        cohort.replace({"IID": {"007": "7"}}), genotyped_ids=cohort["IID"]
    )


def test_duplicate_genotyped_id_is_rejected_unless_removed(join_tables, get_error_message, cohort):
    genotyped_ids = [*cohort["IID"], "005"]
    assert "genotype file has duplicate IDs" in get_error_message(cohort, genotyped_ids=genotyped_ids)
    assert list(
        np.flatnonzero(join_tables(cohort, genotyped_ids=genotyped_ids, remove=["005"]).exclusion_reasons)
    ) == [5, 60]


@pytest.mark.parametrize(("iid", "cause"), [("", "row 60 below the header has values"), ("Total", "'Total'")])
def test_blank_id_and_summary_row_are_rejected(get_error_message, cohort, iid, cause):
    assert cause in get_error_message(cohort.replace({"IID": {"059": iid}}))


def test_column_in_two_tables_must_agree(join_tables, get_error_message, cohort):
    other = cohort[["IID", "age"]].astype({"age": float})
    incomplete = cohort.assign(age=cohort["age"].astype("Int64").mask(cohort.index < 5))
    np.testing.assert_array_equal(
        select_trait_data(join_tables(incomplete, other, covariates="age")).covariates[:, 0], cohort["age"]
    )
    other.loc[8, "age"] = 20
    assert "disagree on 'age' (n = 1): '008'" in get_error_message(cohort, other, covariates="age")


def test_tables_of_different_samples_are_stacked(join_tables, cohort):
    np.testing.assert_array_equal(
        select_trait_data(join_tables(cohort[:20], cohort[20:])).outcome.value, cohort["height"]
    )


def test_ids_are_optional_only_where_nothing_is_joined(join_tables, get_error_message, cohort):
    table = cohort.rename(columns={"IID": "barcode"})
    assert len(select_trait_data(join_tables(table))) == 60
    assert "`id_column`" in get_error_message(table, genotyped_ids=cohort["IID"])
    assert len(select_trait_data(join_tables(table, genotyped_ids=cohort["IID"], id_column="barcode"))) == 60


def test_study_without_tables_has_the_genotyped_samples(join_tables, cohort):
    phenotypes = join_tables(genotyped_ids=cohort["IID"], traits={}, remove=["001"])
    assert list(phenotypes.exclusion_reasons[:3]) == ["", "removed", ""]


@pytest.mark.parametrize(
    ("in_genotypes", "in_table", "expected"),
    [
        ("000000", "000000", [0, 1, 2, 3, 4, 5]),
        ("aaaaaa", "bbbbbb", [0, 1, 2, 3, 4, 5]),
        ("aa0000", "000000", [0, 0, 1, 2, 3, 4]),
        ("abcdef", "xx00yy", [0, 0, 1, 2, 3, 3]),
        ("aabbcc", "0yyxx0", [0, 0, 0, 0, 0, 0]),
    ],
)
def test_families_come_from_the_fids_of_genotypes_and_tables(
    join_tables, cohort, in_genotypes, in_table, expected
):
    table = cohort[:6].assign(FID=list(in_table))
    phenotypes = join_tables(table, genotyped_ids=table["IID"], families=list(in_genotypes))
    assert list(phenotypes.declared_families) == expected


def test_split_column_accepts_aliases(join_tables, cohort):
    phenotypes = join_tables(
        cohort.assign(set=["Train", "validation", "TEST", None] * 15), split={"column": "set"}
    )
    assert list(phenotypes.sets[:4]) == ["discovery", "tuning", "target", ""]


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        (["train", "validation", "train"], "'validation', which `split.column` does not accept"),
        (["discovery", "target", "traget"], "'traget'"),
        (["discovery", "tuning", "tuning"], "no target samples"),
        (["discovery", "target", "target"], "no cases in the target set"),
    ],
)
def test_invalid_split_is_rejected(get_error_message, cohort, sets, cause):
    assert cause in get_error_message(cohort.assign(set=sets * 20), split={"column": "set"}, traits=BINARY)


def test_data_frame_of_any_dtypes_gives_exact_values(cohort):
    frame = cohort.set_index("IID").assign(
        t2d=pd.array([None, *cohort["t2d"][1:]], dtype="boolean"),
        prs=np.random.default_rng(0).normal(size=60),
        centre=pd.Categorical([10, 20, 30, 10] * 15),
    )
    phenotypes = parse_phenotype_frame(
        frame, Study(traits=BINARY, covariates=["centre"], scores=SCORE).phenotype_settings
    )
    np.testing.assert_array_equal(phenotypes.scores["mine"], frame["prs"])
    np.testing.assert_array_equal(select_trait_data(phenotypes, "t2d").outcome.value, cohort["t2d"][1:])
    assert select_trait_data(phenotypes, "t2d").covariate_names == ("centre=20", "centre=30")
    assert list(phenotypes.samples["IID"]) == list(cohort["IID"])


def test_mouse_phenotypes_match_pandas(public_data):
    path = public_data / "mice" / "phenotypes.tsv"
    study = Study(samples=str(path), traits={"CD8": {"type": "quantitative"}}, split={"column": "set"})
    phenotypes, expected = read_phenotypes(study.phenotype_settings, None), pd.read_csv(path, sep="\t")
    np.testing.assert_allclose(phenotypes.outcomes["CD8"].value, expected["CD8"])
    assert list(phenotypes.sets) == list(expected["set"].fillna(""))
    assert phenotypes.declared_families.max() + 1 == expected["FID"].nunique()


def test_named_levels_of_the_index_are_columns(cohort):
    frame = cohort.assign(FID=np.arange(60) // 3 + 1, age=pd.arrays.SparseArray(cohort["age"]))
    study = Study(traits=BINARY, covariates=["age", "sex"], scores=SCORE)
    indexed = frame.set_index(["FID", "IID", "sex"])
    phenotypes = parse_phenotype_frame(indexed, study.phenotype_settings)
    assert list(phenotypes.samples["IID"]) == list(cohort["IID"])
    assert len(set(phenotypes.declared_families)) == 20
    np.testing.assert_array_equal(phenotypes.covariates["t2d"]["age"], cohort["age"])
    assert "FID" not in indexed


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda frame: frame.to_dict(), "must be a pandas DataFrame, not a dict"),
        (lambda frame: frame.assign(prs=frame["prs"] + 1j), "is not a number"),
        (lambda frame: pd.concat({"a": frame}, axis=1), "no column 'prs'"),
    ],
)
def test_invalid_data_frame_is_rejected(cohort, transform, cause):
    with pytest.raises(InputError, match=cause):
        parse_phenotype_frame(transform(cohort), Study(traits=BINARY, scores=SCORE).phenotype_settings)


@pytest.mark.parametrize("style", ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%d-%b-%Y", "%d%b%Y", "%F %T"])
def test_dates_are_levels_of_a_covariate_only_on_request(join_tables, get_error_message, cohort, style):
    table = cohort.assign(born=[*pd.date_range("1960-01-01", periods=15, freq="400D").strftime(style)] * 4)
    assert "holds dates" in get_error_message(table, covariates=["born"])
    assert (
        len(join_tables(table, covariates=["born"], categorical=["born"]).covariates["height"]["born"].levels)
        == 15
    )


def test_every_sample_may_have_the_event(join_tables, cohort):
    traits = {"died": {"type": "survival", "time": "years"}}
    assert join_tables(cohort.assign(died=1), traits=traits, covariates=["age"]).complete_masks["died"].all()


@pytest.mark.parametrize(("value", "is_outlier"), [(6, False), (1234, True)])
def test_score_outlier_is_reported(join_tables, cohort, value, is_outlier):
    phenotypes = join_tables(cohort.assign(prs=[value, *cohort["prs"][1:]]), traits=BINARY, scores=SCORE)
    assert (
        "score_outliers" in [diagnostic.code for diagnostic in phenotypes.tables.diagnostics]
    ) == is_outlier

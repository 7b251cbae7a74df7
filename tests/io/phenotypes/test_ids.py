import numpy as np
import pytest

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.ids import WITHDRAWN, get_exclusion_reasons, match_id_list, read_ids


@pytest.mark.parametrize(
    "text",
    [
        "007\nNA\nb\n",
        "\ufeff007\r\n\r\n NA \r\nb",
        "eid\n007\nNA\nb\n",
        "Withdrawn in May\neid\n007\nNA\nb\n",
        "# Withdrawn, May\n007  # by letter\nNA\nb\n",
        "f1 007\nf1  NA\n0 b\n",
        "f1\t007\nf1\tNA\n0\tb\n",
        "#FID\tIID\nf1\t007\nf1\tNA\n0\tb\n",
        "date,participant_id\n2020,007\n2021,NA\n2021,b\n",
        '"007",\n"NA",\n"b",\n',
        "f1 007 0 0 1 -9\nf1 NA 0 0 2 -9\nf2 b 0 0 1 -9\n",
    ],
)
def test_list_is_read_in_every_usual_form(tmp_path, text):
    (tmp_path / "ids").write_text(text, encoding="utf-8")
    assert read_ids(tmp_path / "ids") == {"007", "NA", "b"}


@pytest.mark.parametrize(("text", "cause"), [("1\n2 withdrew\n", "line 2"), ("1,2,3,4\n", "one ID per line")])
def test_list_in_which_an_id_could_be_missed_is_rejected(tmp_path, text, cause):
    (tmp_path / "ids").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_ids(tmp_path / "ids")


def test_sample_whose_id_looks_like_a_header_is_listed(tmp_path):
    (tmp_path / "ids").write_text("ID1 ID1\nID2 ID2\nID_2 ID_2\n")
    assert read_ids(tmp_path / "ids") == {"ID1", "ID2", "ID_2"}


def test_remove_overrides_keep_and_no_table_is_read(tmp_path):
    (tmp_path / "keep").write_text("a\nb\n")
    (tmp_path / "remove").write_text("b\nz\n")
    study = Study(samples="absent.tsv", keep=str(tmp_path / "keep"), remove=str(tmp_path / "remove"))
    assert list(get_exclusion_reasons(study.sample_filter, ["a", "b", "c"])) == [
        "",
        "removed",
        "not in keep list",
    ]


def test_values_of_removed_samples_are_neither_validated_nor_stored(join_tables, cohort):
    phenotypes = join_tables(
        cohort.assign(height=["withdrawn", *cohort["height"][1:]]), remove=["000"], groups="sex"
    )
    assert np.isnan(phenotypes.outcomes["height"].value[0])
    assert phenotypes.groups["sex"][0] == ""


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"remove": ["x1", "x2"]}, "matches no sample"),
        ({"remove": ["001", "7"]}, "lists '7', and the cohort has '007'"),
        ({"remove": []}, "matches no sample"),
        ({"keep": ["x1"]}, "excludes every sample"),
        ({"keep": []}, "excludes every sample"),
    ],
)
def test_unmatched_id_list_is_rejected(get_error_message, cohort, lists, cause):
    assert cause in get_error_message(cohort, **lists)


def test_remove_may_name_only_samples_without_genotypes(join_tables, cohort):
    assert not join_tables(cohort, genotyped_ids=cohort["IID"][1:], remove=["000"]).exclusion_reasons.any()


@pytest.mark.parametrize(
    "template", ["{0},2019-03-01", "2019-03-01\tconsent\t{0}", "{0} 1", "3 {0}", "{0} {0}"]
)
def test_id_column_of_a_headerless_list_is_found_by_matching(tmp_path, template):
    (tmp_path / "ids").write_text("\n".join(map(template.format, "456")))
    assert list(match_id_list(tmp_path / "ids", list("123456"))) == [False] * 3 + [True] * 3


@pytest.mark.parametrize("ids", [["-1", "1001", "-22"], ["-1_-1", "1001_1001", "-2_-2"]])
def test_negative_ids_are_excluded_without_any_list(ids):
    assert list(get_exclusion_reasons(Study().sample_filter, ids)) == [WITHDRAWN, "", WITHDRAWN]


def test_hyphens_in_other_ids_are_not_negative():
    assert not get_exclusion_reasons(Study().sample_filter, ["-1", "A-1", "B_-2"]).any()

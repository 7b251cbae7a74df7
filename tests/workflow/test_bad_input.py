"""Bad input stops with a message that names the cause, before any job starts."""

import shutil

import pytest

from prsflow.config.loading import parse_study, read_config
from prsflow.config.validation import check_study
from prsflow.core.errors import InputError
from tests.studies import make_small_study, parse_steps, read_table, run_command, run_study, write_config

BINARY = {"traits": {"t2d": {"type": "binary"}}}
SURVIVAL = {"traits": {"cad": {"type": "survival", "column": "cad_event", "time": "cad_years"}}}
COLUMN = {"samples": "a.tsv", "traits": {"y": {"type": "binary"}}, "scores": {"a": {"column": "a"}}}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda samples: samples.drop(columns="age"), {}, "age"),
        (lambda samples: samples.iloc[[0, *range(500)]], {}, "P0001"),
        (lambda samples: samples.assign(IID="x" + samples["IID"]), {}, "xP0001"),
        (lambda samples: samples.assign(t2d=samples.index % 3), BINARY, "t2d"),
        (lambda samples: samples.assign(cad_years=samples["cad_years"] - 5), SURVIVAL, "exclude_prevalent"),
        (
            lambda samples: samples.assign(
                set=samples["t2d"].where(samples.index % 2 == 0, 1).map({0: "target", 1: "discovery"})
            ),
            BINARY | {"split": {"column": "set"}},
            "'t2d' has no cases in the target",
        ),
        (
            lambda samples: samples.head(60),
            {"pcs": 10},
            "has 12 complete samples in the target.*Reduce `pcs`",
        ),
        (lambda samples: samples.head(150), {"pcs": 10}, "15 samples in the tuning set"),
    ],
)
def test_a_bad_table_is_named(tmp_path, small_cohort, change, settings, message):
    change(read_table(small_cohort, "phenotypes.tsv")).to_csv(tmp_path / "samples.tsv", sep="\t", index=False)
    with pytest.raises(InputError, match=message):
        check_study(
            parse_study(make_small_study(small_cohort, samples=str(tmp_path / "samples.tsv"), **settings))
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"covariate": ["age"]}, "Did you mean 'covariates'"),
        ({"traits": {"y": {"type": "binary", "prevalence": 10}}}, "traits.y.prevalence.*less than 1"),
        ({"traits": {"y": {}}}, "traits.y.type.*required"),
        ({"covariates": [False]}, "quotes"),
        ({"scores": {"a": {"column": "a", "traits": "Y"}}}, "Did you mean 'y'"),
        ({"scores": {"a": {"method": "bayes"}}}, "requires `genotypes`"),
        ({"scores": {"a": {"column": "a"}, "A": {"column": "b"}}}, "same file"),
        ({"bootstrap": {"replicates": 10**9}}, "100000"),
        ({"traits": {}}, "requires a trait"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        parse_study(COLUMN | settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: 'seed' is given twice"),
        ("a:\n\tb: 1\n", "line 2"),
        ("", "no `key: value`"),
    ],
)
def test_bad_yaml_is_named(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "study.yaml")


def test_all_problems_are_listed_at_once_and_no_job_starts(tmp_path, small_cohort):
    for path in small_cohort.glob("cohort.*"):
        shutil.copy(path, tmp_path)
    with (tmp_path / "cohort.bed").open("r+b") as file:
        file.truncate(1000)
    config = make_small_study(small_cohort, genotypes="cohort.bed", covariates=["agee"])
    output_text = run_study(tmp_path, config, succeeds=False)
    assert parse_steps(output_text) == set()
    assert output_text.count("Error") == 2
    checked = run_command(
        tmp_path, "check", write_config(tmp_path, config | {"remove": "gone.txt"}), succeeds=False
    )
    assert all(cause in checked for cause in ("truncated", "agee", "gone.txt"))


def test_a_failed_job_shows_its_cause_once(tmp_path, small_cohort):
    _, variant_id, _, _, allele, _ = (small_cohort / "cohort.bim").read_text().split(maxsplit=6)[:6]
    rows = f"rsid effect_allele effect_weight\n{variant_id} {allele} 1\nabsent A 1\n"
    (tmp_path / "weights.txt").write_text(rows)
    config = {"genotypes": str(small_cohort / "cohort.bed"), "scores": {"mine": {"weights": "weights.txt"}}}
    output_text = run_study(tmp_path, config, succeeds=False)
    assert "Matching the scoring files" in output_text
    assert output_text.count("Error") == 1
    assert "Error: weights.txt" in output_text

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from prsflow.config.loading import parse_study
from prsflow.config.template.rendering import classify_files, render_config_template
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.reading import read_phenotypes

VCF = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tp0\n"
WEIGHTS = "#pgs_id=PGS000007\nrsID\teffect_allele\teffect_weight\nrs1\tA\t0.1\n"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "sample_id": [f"p{index}" for index in range(100)],
            "Age": rng.integers(40, 70, 100),
            "sex": rng.choice(["F", "M"], 100),
            "centre": rng.choice([11, 12, 15], 100),
            "PC1": rng.normal(size=100),
            "ancestry": rng.choice(["AFR", "EUR"], 100),
            "ALT": rng.normal(30, 5, 100),
            "t2d": rng.choice(["case", "control"], 100),
            "cad_event": rng.integers(0, 2, 100),
            "cad_years": rng.uniform(-1, 15, 100),
            "cad_death": rng.integers(0, 2, 100),
            "comment": "fine",
        }
    )


def infer_study(table, files):
    """Return the study of the rendered config, after checking that its tables can be read."""
    table.to_csv("samples.csv", index=False)
    for name, text in files.items():
        Path(name).write_text(text)
    study = parse_study(
        yaml.safe_load(render_config_template([Path(name) for name in ("samples.csv", *files)]))
    )
    read_phenotypes(
        study.phenotype_settings,
        pd.DataFrame({"FID": "0", "IID": table.iloc[:, 0]}) if study.genotypes else None,
    )
    return study


def test_table_vcf_and_scoring_file_make_a_study_unedited(table):
    study = infer_study(table, {"cohort.vcf": VCF, "score.txt": WEIGHTS, "withdrawn.txt": "p3\n"})
    assert (study.genotypes, study.samples, study.remove) == (
        ["cohort.vcf"],
        ["samples.csv"],
        "withdrawn.txt",
    )
    assert (study.covariates, study.categorical) == (["Age", "sex", "centre"], ["centre"])
    assert study.groups == ["ancestry"]
    assert {name: trait.model_dump(exclude_defaults=True) for name, trait in study.traits.items()} == {
        "ALT": {"type": "quantitative"},
        "t2d": {"type": "binary"},
        "cad": {
            "type": "survival",
            "column": "cad_event",
            "time": "cad_years",
            "competing": "cad_death",
            "exclude_prevalent": True,
        },
    }
    assert (study.scores["PGS000007"].weights, study.scores["PGS000007"].overlap) == ("score.txt", "unknown")


def test_without_genotypes_the_tables_score_and_pcs_are_used(table):
    study = infer_study(table.assign(PRS_t2d=table["ALT"] ** 2), {})
    assert study.scores["PRS_t2d"].column == "PRS_t2d"
    assert "PC1" in study.covariates


@pytest.mark.parametrize("name", ["a/b", "{x}", "$(x)", "=1+1", "<b>", "no", "1e5", "21001", "a: b #c", "é"])
def test_special_column_name_round_trips_through_yaml(table, name):
    assert name in infer_study(table.rename(columns={"ALT": name}), {"cohort.vcf": VCF}).traits


def test_unusual_id_column_is_named_and_chromosomes_are_in_order(table):
    study = infer_study(table.rename(columns={"sample_id": "barcode"}), {"chr10.vcf": VCF, "chr2.vcf": VCF})
    assert (study.id_column, study.genotypes) == ("barcode", ["chr2.vcf", "chr10.vcf"])


def test_wide_table_gives_a_short_list_of_traits_and_still_finds_covariates(table):
    fields = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 200))).add_prefix("field")
    study = infer_study(
        pd.concat([table[["sample_id"]], fields, table[["sex"]]], axis=1), {"cohort.vcf": VCF}
    )
    assert (len(study.traits), study.covariates) == (10, ["sex"])


def test_with_no_files_it_is_a_valid_example():
    assert list(parse_study(yaml.safe_load(render_config_template([]))).traits) == ["height"]


def test_every_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"(?s)a\.csv does not exist.*b\.vcf"):
        render_config_template([tmp_path / "a.csv", tmp_path / "b.vcf"])


@pytest.mark.parametrize(("directory", "role"), [("sumstats", "sumstats"), ("scoring_files", "weights")])
def test_real_files_are_recognised(public_data, directory, role):
    files = {path for path in (public_data / directory).iterdir() if "LICENSE" not in path.name}
    assert set(getattr(classify_files(list(files)), role)) == files


def test_negative_codes_are_proposed_as_missing_values(table):
    study = infer_study(table.assign(ALT=[-1, -3, *table["ALT"][2:]]), {"cohort.vcf": VCF})
    assert (study.missing_values, "ALT" in study.traits) == (["-1", "-3"], True)

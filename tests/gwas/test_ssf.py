import hashlib
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import yaml

from prsflow.domain.genome import HUMAN, create_genome
from prsflow.gwas.ssf import write_gwas
from tests.gwas.cohorts import run_trait_gwas, simulate_study
from tests.support import create_genotypes

MANDATORY_COLUMNS = "chromosome base_pair_location effect_allele other_allele beta standard_error"
MANDATORY_COLUMNS += " effect_allele_frequency p_value"


@pytest.fixture(scope="module")
def gwas_inputs():
    counts, trait = simulate_study("binary", seed=1, variant_count=8)
    counts[2] = 0
    variants = create_genotypes(counts, ["1", "1", "2", "0", "X", "XY", "Y", "MT"]).variants
    variants.loc[1, "id"] = "1:2000:G:A"
    return run_trait_gwas(counts, trait), variants, trait


def write_and_read(directory, statistics, variants, trait, **options):
    path = directory / "trait.tsv.gz"
    write_gwas(path, statistics, variants, genome=HUMAN, trait=trait, genome_build="GRCh38", **options)
    metadata = yaml.safe_load((directory / "trait.tsv.gz-meta.yaml").read_text())
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False), metadata


def test_the_table_has_the_standards_columns_and_codes_and_no_missing_values(tmp_path, gwas_inputs):
    table, _ = write_and_read(tmp_path, *gwas_inputs)
    expected = gwas_inputs[0].drop([2, 3])
    assert list(table.columns[:8]) == MANDATORY_COLUMNS.split()
    assert list(table["chromosome"]) == ["1", "1", "23", "23", "24", "25"]
    assert list(table["rsid"][:3]) == ["rs1", "#NA", "rs5"]
    assert table["id"][1] == "1:2000:G:A"
    assert set(table["n"]) == {"900"}
    np.testing.assert_allclose(table["beta"].astype(float), expected["beta"], rtol=1e-7)
    np.testing.assert_allclose(table["p_value"].astype(float), 10 ** -expected["neg_log10_p"], rtol=1e-7)


def test_p_values_are_exact_below_the_smallest_float(tmp_path, gwas_inputs):
    statistics, variants, trait = gwas_inputs
    neg_log10_p = [535.17, 0, np.nan, 1, 1e-12, 310, 7.3, 12345.678]
    table, _ = write_and_read(tmp_path, statistics.assign(neg_log10_p=neg_log10_p), variants, trait)
    parsed = [-float(Decimal(text).log10()) for text in table["p_value"]]
    np.testing.assert_allclose(parsed, np.delete(neg_log10_p, [2, 3]), atol=1e-7)


def test_the_metadata_describe_the_file_and_the_sample(tmp_path, gwas_inputs):
    _, metadata = write_and_read(tmp_path, *gwas_inputs, note="Not itself evaluated.")
    (sample,), case_count = metadata["samples"], gwas_inputs[2].outcome.case_count
    assert (sample["sample_size"], sample["case_count"], sample["control_count"]) == (
        900,
        case_count,
        900 - case_count,
    )
    assert metadata["data_file_md5sum"] == hashlib.md5((tmp_path / "trait.tsv.gz").read_bytes()).hexdigest()
    assert (metadata["genome_assembly"], metadata["coordinate_system"]) == ("GRCh38", "1-based")
    assert metadata["adjusted_covariates"] == ["x0", "x1", "x2"]
    assert metadata["author_notes"].startswith("Not itself evaluated. Logistic")
    assert metadata["author_notes"].endswith("unplaced: 2.")


def test_the_bytes_do_not_depend_on_the_directory_or_the_threads(tmp_path, gwas_inputs):
    write_and_read(tmp_path / "a", *gwas_inputs)
    write_and_read(tmp_path / "b", *gwas_inputs, threads=3)
    for name in ("trait.tsv.gz", "trait.tsv.gz-meta.yaml"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_gwas_without_results_gives_a_header(tmp_path, gwas_inputs):
    statistics, variants, trait = gwas_inputs
    for empty in (statistics.assign(beta=np.nan), statistics[:0]):
        table, _ = write_and_read(tmp_path, empty, variants, trait)
        assert table.shape == (0, 12)


def test_symbolic_alleles_are_omitted_unless_most_alleles_are_codes(tmp_path, gwas_inputs):
    statistics, variants, trait = gwas_inputs
    alleles = ["I", "*", "A", "A", "<CN0>", "ACGT", "a", "A"]
    table, metadata = write_and_read(tmp_path, statistics, variants.assign(other_allele=alleles), trait)
    assert list(table["other_allele"]) == ["ACGT", "a", "A"]
    assert metadata["author_notes"].endswith("A, C, G and T: 3.")
    assert len(write_and_read(tmp_path, statistics, variants.assign(other_allele="2"), trait)[0]) == 6


def test_the_metadata_name_the_model_and_omit_small_counts(tmp_path, gwas_inputs):
    statistics, variants, trait = gwas_inputs
    options = {"min_cell_count": trait.outcome.case_count + 1}
    _, metadata = write_and_read(tmp_path, statistics.assign(model="mixed"), variants, trait, **options)
    assert "Model: mixed" in metadata["author_notes"]
    assert not {"case_count", "control_count"} & set(metadata["samples"][0])
    assert "Model: fixed" in write_and_read(tmp_path, *gwas_inputs)[1]["author_notes"]


def test_another_genome_keeps_its_chromosome_names_and_unmapped_markers(tmp_path, gwas_inputs):
    statistics, variants, trait = gwas_inputs
    variants = variants.assign(
        chromosome=["1A"] * 4 + ["25", "25", "0", "X"], position=[1, 2, 3, 4, 5, 0, 0, 8]
    )
    genome = create_genome(["1A", "25"])
    write_gwas(tmp_path / "a.tsv", statistics, variants, genome=genome, trait=trait, genome_build=None)
    table = pd.read_csv(tmp_path / "a.tsv", sep="\t", dtype=str, keep_default_na=False)
    assert list(table["chromosome"]) == ["1A", "1A", "1A", "25", "25", "#NA", "X"]
    assert list(table["base_pair_location"]) == ["1", "2", "4", "5", "#NA", "#NA", "8"]

import numpy as np
import pytest

from prsflow.domain.genome import HUMAN
from prsflow.harmonization.keys import CHUNK_ROWS
from prsflow.harmonization.sumstats import harmonize_sumstats
from prsflow.harmonization.sumstats_qc import map_chunks
from prsflow.io.genotypes.opening import open_genotypes
from tests.harmonization.support import create_cohort, create_gwas_table, create_sumstats_input, load_sumstats

OPTIONAL_COLUMNS = ["n", "effect_allele_frequency"]


@pytest.fixture
def genotypes():
    return create_cohort()


@pytest.fixture
def table(genotypes):
    return create_gwas_table(genotypes)


def get_exclusions(harmonized):
    return harmonized.log.query("status != 'matched'")["status"].to_dict()


@pytest.mark.parametrize("sample_count", [24, 378])
@pytest.mark.parametrize("trait_sd", [0.01, 1, 300])
@pytest.mark.parametrize("omitted_columns", [[], OPTIONAL_COLUMNS])
def test_qc_keeps_valid_variants_for_any_cohort_size_and_trait_scale(
    tmp_path, sample_count, trait_sd, omitted_columns
):
    genotypes = create_cohort(3000, sample_count)
    assert (
        get_exclusions(
            load_sumstats(
                tmp_path,
                create_gwas_table(genotypes, trait_sd=trait_sd).drop(columns=omitted_columns),
                genotypes,
            )
        )
        == {}
    )


@pytest.mark.parametrize("omitted_columns", [[], OPTIONAL_COLUMNS])
def test_qc_excludes_few_variants_for_another_ancestry(tmp_path, omitted_columns):
    genotypes = create_cohort(3000, 1000)
    true_frequency, fst = genotypes.variants["true_frequency"], 0.12
    shapes = (1 / fst - 1) * true_frequency, (1 / fst - 1) * (1 - true_frequency)
    genotypes.variants["true_frequency"] = np.random.default_rng(0).beta(*shapes).clip(0.01, 0.99)
    assert (
        len(
            get_exclusions(
                load_sumstats(tmp_path, create_gwas_table(genotypes).drop(columns=omitted_columns), genotypes)
            )
        )
        < 15
    )


def test_every_qc_filter_excludes_its_outlier(tmp_path, genotypes, table):
    frequency = table["effect_allele_frequency"]
    low_n_index, wrong_frequency_index, high_se_index, low_se_index = (
        *(frequency - 0.3).abs().nsmallest(3).index,
        frequency.idxmin(),
    )
    table.loc[low_n_index, "n"] = 20_000
    table.loc[wrong_frequency_index, "effect_allele_frequency"] = 0.7
    table.loc[high_se_index, ["beta", "standard_error"]] *= 4
    table.loc[low_se_index, ["beta", "standard_error"]] /= 3
    expected = {
        low_n_index: "low_sample_size",
        wrong_frequency_index: "frequency_differs",
        high_se_index: "sd_differs",
        low_se_index: "sd_differs",
    }
    harmonized = load_sumstats(tmp_path, table, genotypes)
    assert get_exclusions(harmonized) == expected
    assert harmonized.tables["flow"]["lost"].tolist() == [0, 1, 1, 2]


def test_minor_allele_frequencies_are_replaced_without_exclusions(tmp_path, genotypes, table):
    frequency = table["effect_allele_frequency"]
    harmonized = load_sumstats(
        tmp_path, table.assign(effect_allele_frequency=frequency.clip(upper=1 - frequency)), genotypes
    )
    np.testing.assert_allclose(harmonized.statistics["frequency"], frequency, atol=0.1)


@pytest.mark.parametrize("sample_count", [24, 378])
def test_uk_biobank_statistics_all_pass_qc_against_1000_genomes(public_data, sample_count):
    genotypes = open_genotypes([public_data / "chr22" / "1000G_eur_chr22.bed"])
    sumstats = create_sumstats_input(
        public_data / "chr22" / "ukb_height_chr22.fastGWA.gz", needs_sample_size=True
    )

    def read_moments(variant_indices):
        return genotypes.compute_moments(variant_indices, np.arange(378) < sample_count)

    statistics = harmonize_sumstats(
        sumstats,
        genotypes.variants,
        read_moments,
        genome=HUMAN,
        genome_build=None,
        min_coverage=0.75,
        threads=1,
    ).statistics
    assert len(statistics) == 15_935
    assert (
        np.corrcoef(statistics["frequency"], read_moments(statistics["variant_index"].to_numpy()).frequency)[
            0, 1
        ]
        > 0.85
    )


@pytest.mark.parametrize("row_count", [0, 1, CHUNK_ROWS, 2 * CHUNK_ROWS + 1])
def test_map_chunks_equals_the_unchunked_result(row_count):
    def sum_positive_rows(chunk):
        return (chunk["a"] + chunk["b"])[chunk["a"] > 0]

    columns = dict(zip("ab", np.random.default_rng(1).normal(size=(2, row_count)), strict=True))
    np.testing.assert_array_equal(map_chunks(sum_positive_rows, columns), sum_positive_rows(columns))

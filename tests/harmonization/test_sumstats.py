import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from prsflow.harmonization.inputs import validate_sumstats
from prsflow.io.tables import reading
from tests.harmonization.support import (
    create_cohort,
    create_gwas_table,
    create_sumstats_input,
    load_sumstats,
    write_input,
)


@pytest.fixture
def genotypes():
    return create_cohort()


@pytest.fixture
def table(genotypes):
    return create_gwas_table(genotypes)


def test_p_values_that_underflow_float64_are_retained_and_rank_first(tmp_path, genotypes, table):
    table["p_value"] = ["6.7e-536", "0", "0.0E+00", "1E-320", *table["p_value"][4:]]
    table.loc[1:2, "beta"] = table["standard_error"] * pd.Series({1: -39, 2: 60})
    statistics = load_sumstats(tmp_path, table, genotypes).statistics
    assert statistics["neg_log10_p"].nlargest(4).index.tolist() == [2, 1, 0, 3]
    np.testing.assert_allclose(statistics["neg_log10_p"][[0, 3]], [536 - np.log10(6.7), 320])
    np.testing.assert_allclose(statistics["z"][:3].abs(), [49.56, 39, 60], atol=0.01)


def test_z_is_derived_from_p_and_a_systematic_mismatch_warns(tmp_path, genotypes, table):
    harmonized = load_sumstats(tmp_path, table.assign(standard_error=table["standard_error"] * 2), genotypes)
    np.testing.assert_allclose(harmonized.statistics["z"], table["beta"] / table["standard_error"])
    (warning,) = (diagnostic for diagnostic in harmonized.tables.diagnostics if diagnostic.level == "warning")
    assert (warning.code, warning.fields["z_ratio"]) == ("z_p_mismatch", pytest.approx(0.5))


def test_missing_sample_size_raises_only_if_required(tmp_path, genotypes, table):
    path = write_input(tmp_path, table.drop(columns="n"))
    assert load_sumstats(tmp_path, path, genotypes).statistics["n_effective"].isna().all()
    with pytest.raises(InputError, match="Add `n`"):
        load_sumstats(tmp_path, path, genotypes, needs_sample_size=True)
    with pytest.raises(InputError, match="Add `n`"):
        validate_sumstats(create_sumstats_input(path, needs_sample_size=True))
    assert set(
        load_sumstats(tmp_path, path, genotypes, needs_sample_size=True, sample_size=5000).statistics[
            "n_effective"
        ]
    ) == {5000}


@pytest.mark.parametrize("sizes", [{}, {"n": 100_000}, {"n_cases": 10_000, "n_controls": 90_000}])
def test_odds_ratios_imply_the_effective_sample_size(tmp_path, genotypes, sizes):
    table = create_gwas_table(genotypes, sample_size=36_000, trait_sd=2).drop(columns="n").assign(**sizes)
    table["odds_ratio"] = np.exp(table.pop("beta"))
    statistics = load_sumstats(tmp_path, table, genotypes, needs_sample_size=True).statistics
    assert len(statistics) == len(table)
    np.testing.assert_allclose(statistics["n_effective"], 36_000, rtol=1e-5)


def test_z_without_beta_gives_standardized_effects(tmp_path, genotypes, table):
    metal = table[["rsid", "effect_allele", "other_allele", "effect_allele_frequency", "n"]]
    metal = metal.set_axis(["MarkerName", "Allele1", "Allele2", "Freq1", "Weight"], axis=1)
    statistics = load_sumstats(
        tmp_path, metal.assign(Zscore=table["beta"] / table["standard_error"]), genotypes
    ).statistics
    np.testing.assert_allclose(statistics["beta"], table["beta"], rtol=1e-3)


def test_statistics_are_invariant_to_batch_size_and_threads(tmp_path, genotypes, table, monkeypatch):
    table = pd.concat([table[::-1], table[:3].assign(p_value=0.5)])
    unbatched = load_sumstats(tmp_path, table, genotypes)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 2000)
    batched = load_sumstats(tmp_path, table, genotypes, threads=2)
    pd.testing.assert_frame_equal(batched.statistics, unbatched.statistics, check_exact=True)
    pd.testing.assert_frame_equal(batched.log, unbatched.log)

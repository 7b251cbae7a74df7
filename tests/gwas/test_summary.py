import numpy as np
import pandas as pd
import pytest
from scipy import stats

from prsflow.domain.genome import HUMAN
from prsflow.gwas.summary import summarize_gwas

VARIANT_COUNT = 100_000


def summarize_z_scores(z, sample_count=2000):
    indices = np.arange(len(z))
    neg_log10_p = -stats.norm.logsf(np.abs(z)) / np.log(10) - np.log10(2)
    statistics = pd.DataFrame(
        {
            "variant_index": indices,
            "z": z,
            "neg_log10_p": neg_log10_p,
            "n": sample_count,
            "n_effective": sample_count,
            "model": "fixed",
        }
    )
    variants = pd.DataFrame(
        {"chromosome": np.repeat(["2", "X"], len(z) // 2), "position": 1 + 1000 * indices}
    )
    return summarize_gwas(statistics, variants, genome=HUMAN, case_count=300)


@pytest.fixture
def noise():
    return np.random.default_rng(1).normal(size=VARIANT_COUNT)


def test_noise_is_not_inflated_and_lies_on_the_diagonal(noise):
    tables = summarize_z_scores(noise)
    summary, qq = tables["inflation"].iloc[0], tables["qq"].query("expected < 3")
    assert summary["inflation"] == pytest.approx(1, abs=0.02)
    assert list(summary[["variants", "n", "n_cases", "hits"]]) == [VARIANT_COUNT, 2000, 300, 0]
    np.testing.assert_allclose(qq["observed"], qq["expected"], atol=0.1)
    assert not tables.diagnostics


def test_thinning_keeps_the_peaks(noise):
    noise[[10, 11, 70_000]] = 60, -9, -7
    tables = summarize_z_scores(noise)
    peaks = tables["manhattan"].query("neg_log10_p > 8")
    assert list(zip(peaks["chromosome"], peaks["position"], strict=True)) == [
        ("2", 10_001),
        ("2", 11_001),
        ("X", 70_000_001),
    ]
    assert len(tables["manhattan"]) < 15_000
    assert list(tables["qq"]["observed"][-3:]) == sorted(peaks["neg_log10_p"])
    assert tables["inflation"]["hits"][0] == 3


def test_inflation_is_a_warning_only_where_the_study_is_too_small_for_polygenicity_to_explain_it(noise):
    (diagnostic,) = summarize_z_scores(1.4 * noise, sample_count=2000).diagnostics
    assert (diagnostic.code, diagnostic.level) == ("gwas_inflation", "warning")
    assert not summarize_z_scores(1.4 * noise, sample_count=50_000).diagnostics


def test_untested_variants_are_counted(noise):
    noise[:1500] = np.nan
    diagnostic = summarize_z_scores(noise).diagnostics[0]
    assert (diagnostic.code, diagnostic.fields) == ("gwas_untested_variants", {"variant_count": 1500})
    untested = summarize_z_scores(noise[:1500])
    assert [diagnostic.code for diagnostic in untested.diagnostics] == ["gwas_no_testable_variants"]
    assert not untested.to_dict()

import hashlib

import numpy as np
import pandas as pd
import pytest

from prsflow.io.genotypes.opening import open_genotypes
from prsflow.methods.clumping import estimate_window_kb, find_clumps
from prsflow.methods.clumping_kernels import compute_haplotype_r2
from tests.methods.cohorts import compute_ld, create_mapped_genotypes, simulate_ld_counts
from tests.support import create_genotypes


def compute_reference_r2(first, second):
    """Search a fine grid for the haplotype frequency that makes the nine genotype counts most likely."""
    called = ~np.isnan(first + second)
    table = np.histogram2d(first[called], second[called], [np.arange(4) - 0.5] * 2)[0]
    p, q = first[called].mean() / 2, second[called].mean() / 2
    p_ab = np.linspace(max(0, p + q - 1), min(p, q), 4001)
    haplotypes = {(1, 1): p_ab, (1, 0): p - p_ab, (0, 1): q - p_ab, (0, 0): 1 - p - q + p_ab}
    probabilities = np.full((3, 3, len(p_ab)), 1e-300)
    for (a, b), first_haplotype in haplotypes.items():
        for (c, d), second_haplotype in haplotypes.items():
            probabilities[a + c, b + d] += np.abs(first_haplotype * second_haplotype)
    best = p_ab[np.argmax(np.tensordot(table, np.log(probabilities)))]
    return (best - p * q) ** 2 / (p * (1 - p) * q * (1 - q))


def create_statistics(neg_log10_p):
    return pd.DataFrame(
        {"variant_index": np.arange(len(neg_log10_p)), "beta": 0.1, "neg_log10_p": neg_log10_p}
    )


@pytest.mark.parametrize("sample_count", [25, 700])
def test_r2_is_that_of_the_most_likely_haplotypes(tmp_path, sample_count):
    counts = simulate_ld_counts(120, sample_count, sample_count, missing_rate=0.05)
    counts[::3] = 2 - counts[::3]
    planes = compute_ld(tmp_path, create_genotypes(counts), with_correlations=False).read_chromosome(0).planes
    for first, second in zip(range(117), np.arange(117) + np.resize([1, 2, 3], 117), strict=True):
        if min(np.nanstd(counts[first] + 0 * counts[second]), np.nanstd(counts[second] + 0 * counts[first])):
            expected = compute_reference_r2(counts[first], counts[second])
            assert compute_haplotype_r2(planes[first], planes[second]) == pytest.approx(expected, abs=2e-3)


def test_clumps_are_those_of_a_reference_greedy_search(tmp_path):
    genotypes = create_mapped_genotypes(simulate_ld_counts(200, 300, 1), 2)
    ld, neg_log10_p = compute_ld(tmp_path, genotypes), np.random.default_rng(1).exponential(size=200)
    planes, leads = [*ld.read_chromosome(0).planes, *ld.read_chromosome(1).planes], []
    for variant in np.argsort(-neg_log10_p)[: np.count_nonzero(neg_log10_p > 0.5)]:
        nearby_leads = [lead for lead in leads if lead // 100 == variant // 100 and abs(lead - variant) < 3]
        if all(compute_haplotype_r2(planes[lead], planes[variant]) < 0.2 for lead in nearby_leads):
            leads.append(variant)
    clumps = find_clumps(create_statistics(neg_log10_p), ld, p=10**-0.5, r2=0.2, window_kb=30, threads=2)
    assert clumps.variant_indices.tolist() == sorted(leads)


@pytest.mark.parametrize(
    ("neg_log10_p", "lead"), [([400.0, 900.0, 500.0], 1), ([5.0, 9.0, 9.0], 1), ([np.nan, 1, 4], 2)]
)
def test_the_lead_is_the_most_significant_variant_despite_underflow_and_the_first_of_ties(
    tmp_path, neg_log10_p, lead
):
    ld = compute_ld(tmp_path, create_mapped_genotypes(np.repeat(simulate_ld_counts(1, 100, 1), 3, axis=0), 1))
    assert find_clumps(
        create_statistics(neg_log10_p), ld, p=1e-4, r2=0.1, window_kb=250, threads=1
    ).variant_indices == [lead]


def test_the_default_window_grows_where_ld_is_long(tmp_path):
    short, long = (
        create_mapped_genotypes(simulate_ld_counts(600, 400, 2, persistence=persistence), 1)
        for persistence in (0.8, 0.98)
    )
    assert estimate_window_kb(compute_ld(tmp_path, short, with_correlations=False)) == 250
    assert estimate_window_kb(compute_ld(tmp_path, long, with_correlations=False)) == 1000


@pytest.mark.parametrize(
    ("p", "r2", "count", "digest"), [(1e-4, 0.1, 98, "afe4b3deebfa"), (1, 0.5, 4959, "ec52bfb48e72")]
)
def test_height_clumps_are_those_of_plink(tmp_path, public_data, p, r2, count, digest):
    """The digest is of the sorted leads from `plink1.9 --clump --clump-p1 P --clump-p2 1 --clump-r2 R2`."""
    genotypes = open_genotypes([public_data / "chr22/1000G_eur_chr22.bed"])
    height = pd.read_csv(public_data / "chr22/ukb_height_chr22.fastGWA.gz", sep="\t", index_col="SNP")
    statistics = create_statistics(-np.log10(height["P"].reindex(genotypes.variants["id"]).to_numpy()))
    ld = compute_ld(tmp_path, genotypes, with_correlations=False)
    clumps = find_clumps(statistics, ld, p=p, r2=r2, window_kb=estimate_window_kb(ld), threads=1)
    leads = sorted(genotypes.variants["id"].iloc[clumps.variant_indices])
    assert (len(leads), hashlib.sha256(" ".join(leads).encode()).hexdigest()[:12]) == (count, digest)

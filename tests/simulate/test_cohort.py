from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.domain.genotypes.blocks import Calls
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.simulate.cohort import simulate_cohort
from prsflow.simulate.kernels import LABEL_BITS, LABEL_COUNT, draw_calls
from prsflow.simulate.traits import simulate_traits
from tests.support import create_genotypes


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    simulate_cohort(directory, people=601, variants=30_000, seed=1, threads=1, relatives=0.05)
    genotypes = open_genotypes([directory / "cohort.bed"])
    tables = {path.stem: pd.read_csv(path, sep="\t") for path in directory.glob("*.tsv")}
    calls = genotypes.read(np.arange(30_000))
    return SimpleNamespace(
        directory=directory, genotypes=genotypes, calls=calls, counts=calls.to_dense(), **tables
    )


def compute_ancestry_frequency(cohort, ancestry):
    return cohort.calls.compute_moments((cohort.phenotypes["ancestry"] == ancestry).to_numpy()).frequency


def impute_counts(cohort, ids):
    counts = cohort.counts[pd.Index(cohort.genotypes.variants["id"]).get_indexer(ids)].astype(float)
    return np.where(np.isnan(counts), np.nanmean(counts, axis=1, keepdims=True), counts)


def test_files_depend_on_the_seed_and_not_on_threads(tmp_path):
    files = {}
    for seed, threads in [(1, 1), (1, 3), (2, 1)]:
        directory = tmp_path / f"{seed}-{threads}"
        simulate_cohort(directory, people=70, variants=300, seed=seed, threads=threads, chromosomes=4)
        files[seed, threads] = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert len(files[1, 1]) == 8
    assert files[1, 1] == files[1, 3]
    assert all(files[1, 1][name] != files[2, 1][name] for name in files[1, 1])


def test_ld_decays_to_background_within_a_megabase(cohort):
    frequency = compute_ancestry_frequency(cohort, "A")
    variant_indices = np.flatnonzero(np.abs(frequency - 0.5) < 0.45)[:1500]
    calls = cohort.calls.take(variant_indices).select_samples(
        (cohort.phenotypes["ancestry"] == "A").to_numpy()
    )
    positions = cohort.genotypes.variants["position"].to_numpy()[variant_indices]
    r2, distance = (
        np.corrcoef(calls.to_dense(2 * frequency[variant_indices])) ** 2,
        positions[:, None] - positions,
    )
    assert 0.25 < r2[(distance > 0) & (distance < 10_000)].mean() < 0.5
    assert 0.03 < r2[(distance > 100_000) & (distance < 200_000)].mean() < 0.08
    assert r2[distance > 1_000_000].mean() < 1.3 / calls.sample_count


def test_populations_have_the_expected_fst_and_admixed_samples_are_intermediate(cohort):
    first, second = compute_ancestry_frequency(cohort, "A"), compute_ancestry_frequency(cohort, "B")
    fst = ((first - second) ** 2).sum() / (first * (1 - second) + second * (1 - first)).sum()
    assert fst == pytest.approx(0.1, abs=0.01)
    axis = (second - first) / ((second - first) ** 2).sum()
    admixture = pd.Series(axis @ (cohort.calls.to_dense(first + second) / 2 - first[:, None]))
    by_ancestry = admixture.groupby(cohort.phenotypes["ancestry"])
    assert by_ancestry.mean()["admixed"] == pytest.approx(0.5, abs=0.1)
    assert by_ancestry.std()["admixed"] > 4 * by_ancestry.std()["A"]


def test_calls_have_the_requested_missing_rate_and_hardy_weinberg_proportions(cohort):
    assert np.isnan(cohort.counts).mean() == pytest.approx(0.01, rel=0.02)
    moments = cohort.calls.compute_moments((cohort.phenotypes["ancestry"] == "A").to_numpy())
    assert moments.variance.sum() == pytest.approx((moments.mean * (1 - moments.frequency)).sum(), rel=0.01)


def test_only_the_listed_pairs_are_related(cohort):
    zero_copies, one_copy, two_copies = ((cohort.counts == count).astype(np.float32) for count in range(3))
    opposite, heterozygous = (
        zero_copies.T @ two_copies + two_copies.T @ zero_copies,
        one_copy.T @ (zero_copies + one_copy + two_copies),
    )
    kinship = (one_copy.T @ one_copy - 2 * opposite) / (heterozygous + heterozygous.T)
    ids, true_pairs = pd.Index(cohort.genotypes.samples["IID"]), cohort.relatives
    first, second = ids.get_indexer(true_pairs["first"]), ids.get_indexer(true_pairs["second"])
    assert len(true_pairs) == 30
    assert_allclose(kinship[first, second], true_pairs["kinship"], atol=0.07)
    assert_array_equal(opposite[first, second] > 50, true_pairs["relationship"] == "siblings")
    kinship[first, second] = kinship[second, first] = 0
    assert np.triu(kinship, 1).max() < 0.06


def test_effects_reproduce_the_true_genetic_values(cohort):
    for trait, effects in cohort.effects.groupby("trait"):
        values = effects["effect"].to_numpy() @ impute_counts(cohort, effects["id"])
        assert len(effects) == 600
        assert_allclose(values - values.mean(), cohort.truth[trait], atol=1e-7)
        assert values.var() == pytest.approx(0.4)


def test_the_published_score_is_moderately_correlated_with_the_truth(cohort):
    weights = pd.read_csv(cohort.directory / "published.txt.gz", sep="\t", comment="#")
    counted_alleles = cohort.genotypes.variants.set_index("id")["effect_allele"][weights["rsID"]].to_numpy()
    signs = np.where(weights["effect_allele"] == counted_alleles, 1, -1)
    score = (signs * weights["effect_weight"].to_numpy()) @ impute_counts(cohort, weights["rsID"])
    assert 0.3 < np.corrcoef(score, cohort.truth["t2d"])[0, 1] < 0.8


def test_traits_follow_their_documented_models():
    import statsmodels.api as sm

    genotypes = create_genotypes(np.random.default_rng(0).binomial(2, 0.3, (40, 10_000)))
    traits = simulate_traits(genotypes, seed=1, threads=1, causal_share=1, heritability=0.3)
    table, truth, noise = traits.phenotypes, traits.truth, np.sqrt(0.75 * 0.7)

    def build_design(trait):
        return np.column_stack([truth[trait], table["age"], table["sex"], np.ones(len(table))])

    full, covariates = (sm.OLS(table["height"], build_design("height")[:, start:]).fit() for start in (0, 1))
    assert full.rsquared - covariates.rsquared == pytest.approx(0.3, abs=0.02)
    assert covariates.rsquared == pytest.approx(0.175, abs=0.02)
    assert table["t2d"].mean() == pytest.approx(0.1)
    assert sm.Probit(table["t2d"], build_design("t2d")).fit(disp=0).params.iloc[0] == pytest.approx(
        1 / noise, rel=0.1
    )
    cox = sm.PHReg(table["cad_years"][:2000], build_design("cad")[:2000, :3], table["cad_event"][:2000]).fit()
    assert cox.params[0] == pytest.approx(np.pi / np.sqrt(6) / noise, abs=3 * cox.bse[0])
    assert 0.03 < table["cad_death"].mean() < 0.12
    assert (table["cad_event"] + table["cad_death"]).max() == 1


def test_the_kernel_matches_a_reference_implementation():
    rng = np.random.default_rng(4)
    labels, origins = rng.integers(LABEL_COUNT, size=128), rng.integers(3, size=128)
    arcs, copies = rng.integers(LABEL_COUNT, size=(200, 3, 2)), np.array([[127, 0], [5, 70]])
    arcs[:3] = np.array([[0, 0], [1, LABEL_COUNT - 1], [labels[0], 1]])[:, None]
    planes, population_masks = (
        np.packbits(bits, axis=1, bitorder="little").view(np.uint64)
        for bits in (labels >> np.arange(LABEL_BITS)[:, None] & 1, origins == np.arange(3)[:, None])
    )
    calls, event_counts = np.zeros((200, 2), np.uint64), np.zeros((200, 2), np.int64)
    draw_calls(planes, population_masks, copies, arcs, event_counts, event_counts.astype(np.uint64), calls)
    alleles = (labels - arcs[:, origins, 0]) % LABEL_COUNT < arcs[:, origins, 1]
    alleles[:, copies[:, 0]] = alleles[:, copies[:, 1]]
    assert_array_equal(Calls(calls.view(np.uint8), 64).to_dense(), alleles.reshape(200, 64, 2).sum(axis=2))


@pytest.mark.parametrize(
    "settings",
    [
        {"people": 2, "variants": 1},
        {"heritability": 0, "missing": 0, "relatives": 0, "populations": 1},
        {"heritability": 1, "causal_share": 1, "relatives": 0.5, "populations": 5, "admixed_share": 1},
    ],
)
def test_extreme_settings_give_complete_tables(tmp_path, settings):
    simulate_cohort(tmp_path, **{"people": 35, "variants": 40, "seed": 0, "threads": 1} | settings)
    for name in ("phenotypes.tsv", "truth.tsv"):
        assert pd.read_csv(tmp_path / name, sep="\t").notna().all(axis=None)


def test_invalid_settings_are_reported_together(tmp_path):
    with pytest.raises(InputError, match=r"people is 0.*\nheritability is 1.5"):
        simulate_cohort(tmp_path, people=0, variants=10, seed=1, threads=1, heritability=1.5)
    with pytest.raises(InputError, match="GB free"):
        simulate_cohort(tmp_path, people=10**7, variants=10**8, seed=1, threads=1)

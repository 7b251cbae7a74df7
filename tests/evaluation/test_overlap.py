from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from prsflow.domain.traits import TraitData
from prsflow.evaluation.overlap import GwasStatistics, evaluate_overlap
from prsflow.simulate.study import simulate_study
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from tests.evaluation.targets import find_diagnostics
from tests.studies import read_table, run_study
from tests.support import create_genotypes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TARGET_SIZE, GWAS_SIZE, VARIANT_COUNT = 1000, 1500, 3000


@pytest.fixture(scope="module")
def population():
    """Allele counts with autoregressive LD, and a trait of heritability 0.3. The target is first."""
    rng, sample_count = np.random.default_rng(0), TARGET_SIZE + GWAS_SIZE
    haplotypes = rng.random((VARIANT_COUNT, 2 * sample_count), np.float32) < 0.3
    for index, persistence in enumerate(rng.uniform(0.5, 0.99, VARIANT_COUNT - 1), start=1):
        np.copyto(haplotypes[index], haplotypes[index - 1], where=rng.random(2 * sample_count) < persistence)
    counts = haplotypes[:, ::2].astype(np.float32) + haplotypes[:, 1::2]
    genetic_values = rng.normal(size=VARIANT_COUNT) @ counts
    values = 0.3**0.5 * genetic_values / genetic_values.std() + 0.7**0.5 * rng.normal(size=sample_count)
    return counts, values - values.mean()


def run_external_gwas(counts, values, shared_count):
    start = TARGET_SIZE - shared_count
    counts, values = counts[:, start : start + GWAS_SIZE], values[start : start + GWAS_SIZE]
    z = counts @ (values - values.mean()) / (counts.std(axis=1) * values.std() * np.sqrt(GWAS_SIZE))
    return pd.DataFrame({"variant_index": np.arange(VARIANT_COUNT), "z": z, "n": GWAS_SIZE})


def run_test(counts, outcome, statistics_by_score, *, variant_count=VARIANT_COUNT, threads=1):
    indices = np.arange(TARGET_SIZE)
    trait = TraitData(
        "trait", indices, outcome.take(indices), 1.0 * (indices % 2)[:, None], ("sex",), indices
    )
    sources = [GwasStatistics(name, f"{name}.tsv", table) for name, table in statistics_by_score.items()]
    ensembles = {"both": ["clean", "leaky"], "safe": ["clean"]}
    genotypes = create_genotypes(counts[:, :TARGET_SIZE])
    return evaluate_overlap(genotypes, np.arange(variant_count), trait, sources, ensembles, threads)


@pytest.mark.parametrize("family", [QUANTITATIVE, BINARY])
def test_overlap_is_estimated_and_flags_its_score_and_the_ensembles_that_hold_it(population, family):
    counts, values = population
    values = 1.0 * (values > 0.5) if family.has_events else values
    statistics = {
        "clean": run_external_gwas(counts, values, 0),
        "leaky": run_external_gwas(counts, values, 500),
    }
    tables = run_test(counts, Outcome(family, values), statistics)
    clean, leaky = tables["overlap"].itertuples()
    assert clean.ci_low < 0 < clean.ci_high < 250 < leaky.ci_low < 500 < leaky.ci_high
    warnings = find_diagnostics(tables, "sample_overlap")
    assert [(warning.trait, warning.score) for warning in warnings] == [("trait", "leaky"), ("trait", "both")]
    assert warnings[1].fields["sumstats"] == "leaky.tsv" and "leaky.tsv" in warnings[1].render()


def test_neither_threads_nor_the_direction_of_the_gwas_changes_the_result(population):
    counts, values = population
    statistics, outcome = run_external_gwas(counts, values, 300), Outcome(QUANTITATIVE, values)
    expected = run_test(counts, outcome, {"leaky": statistics})["overlap"]
    actual = run_test(counts, outcome, {"leaky": statistics.assign(z=-statistics["z"])}, threads=2)["overlap"]
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_a_gwas_of_exactly_the_target_gives_its_size(population):
    counts, values = population[0][:, :TARGET_SIZE], np.random.default_rng(1).normal(size=TARGET_SIZE)
    z = counts @ (values - values.mean()) / (counts.std(axis=1) * values.std() * np.sqrt(TARGET_SIZE))
    statistics = pd.DataFrame({"variant_index": np.arange(VARIANT_COUNT), "z": z, "n": TARGET_SIZE})
    table = run_test(counts, Outcome(QUANTITATIVE, values), {"leaky": statistics})["overlap"]
    assert table["shared_samples"][0] == pytest.approx(TARGET_SIZE, rel=0.1)


@pytest.mark.parametrize("defect", ["few variants", "monomorphic variants", "constant trait"])
def test_insufficient_data_gives_a_blank_row_and_a_diagnostic(population, defect):
    counts, values = population
    statistics, outcome = run_external_gwas(counts, values, 500), Outcome(QUANTITATIVE, values)
    tables = run_test(
        np.zeros_like(counts) if defect == "monomorphic variants" else counts,
        replace(outcome, value=0 * values) if defect == "constant trait" else outcome,
        {"leaky": statistics},
        variant_count=999 if defect == "few variants" else VARIANT_COUNT,
    )
    assert tables["overlap"]["p_value"].isna().tolist() == [True]
    assert [diagnostic.code for diagnostic in tables.diagnostics] == ["overlap_not_tested"]


@pytest.mark.studies
def test_a_study_that_declares_no_overlap_is_still_tested(tmp_path):
    simulate_study(
        tmp_path, seed=1, threads=1, people=1500, variants=2000, gwas_people=1000, target_overlap=1
    )
    scores = {
        name: {"method": "bayes", "sumstats": f"gwas_{name}.tsv.gz", "overlap": "none"} for name in "ab"
    }
    config = {
        "genotypes": "cohort.bed",
        "samples": "phenotypes.tsv",
        "traits": {"height": {"type": "quantitative"}},
        "bootstrap": {"replicates": 20},
        "scores": {"ensemble": {"method": "ensemble"}, **scores},
    }
    run_study(tmp_path, config)
    table = read_table(tmp_path / "out", "tables/overlap.tsv").set_index("sumstats")
    samples = read_table(tmp_path / "out", "individuals/samples.tsv")
    shared_count = (samples["set"][:500] == "target").sum()
    assert table["ci_low"]["gwas_a.tsv.gz"] < shared_count < table["ci_high"]["gwas_a.tsv.gz"]
    assert (table["p_value"] < 0.05).to_dict() == {"gwas_a.tsv.gz": True, "gwas_b.tsv.gz": False}
    notes = read_table(tmp_path / "out", "tables/notes.tsv").query("level == 'warning'")
    assert notes["score"][notes["text"].str.contains("gwas_a.tsv.gz has about")].tolist() == ["a", "ensemble"]

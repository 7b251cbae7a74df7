import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN, create_genome
from prsflow.domain.settings import QualityControlSettings
from prsflow.qc import GenotypeCounts, count_genotypes, select_structure_variants, validate_variant_qc
from tests.cohort.cohorts import (
    count_all_variants,
    draw_counts,
    draw_frequencies,
    get_diagnostic_fields,
    run_structure,
)
from tests.support import create_genotypes


@pytest.fixture
def counts():
    rng = np.random.default_rng(1)
    return draw_counts(rng, draw_frequencies(rng, 300, [1000]).clip(0.1, 0.9))


def list_excluded_variants(structure):
    return np.setdiff1d(np.arange(300), structure.variant_indices).tolist()


def test_each_filter_excludes_and_counts_its_variants(counts):
    counts[5, :60], counts[6], counts[7], counts[8] = np.nan, np.arange(1000) < 19, np.arange(1000) < 20, 1
    counts[9], counts[10] = np.arange(1000) % 10 > 0, 2 * (np.arange(1000) % 3 == 0)
    genotypes = create_genotypes(counts)
    changes = [
        ("chromosome", "0"),
        ("position", -9),
        ("chromosome", "MT"),
        ("other_allele", "A"),
        ("info", 0.7),
    ]
    for variant_index, (column, value) in enumerate(changes):
        genotypes.variants.loc[variant_index, column] = value
    structure = run_structure(genotypes)
    assert list_excluded_variants(structure) == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10]
    assert structure.tables["flow"].query("what == 'variants'")["lost"].tolist() == [0, 2, 1, 1, 1, 1, 2, 2]
    assert list_excluded_variants(run_structure(genotypes, hardy_weinberg=0))[-1] == 8


@pytest.mark.parametrize("sizes", [[3000, 3000], [5700, 300], [2000, 2000, 2000]])
def test_hardy_weinberg_tolerates_structure_but_not_excess_heterozygotes(sizes):
    rng = np.random.default_rng(2)
    counts = draw_counts(rng, draw_frequencies(rng, 300, sizes, fst=0.2))
    counts[0], counts[1] = np.arange(6000) % 4 > 0, 2 * (np.arange(6000) < sizes[0])
    counts[2:, :2] = [0, 2]
    assert list_excluded_variants(run_structure(create_genotypes(counts), maf=0)) == [0]


def test_hardy_weinberg_on_x_uses_females_only(counts):
    counts[:20, :900] = 2 * (counts[:20, :900] > 0)
    counts[0, 900:] = 1
    genotypes = create_genotypes(counts, chromosome=["X"] * 20 + ["1"] * 280)
    genotypes.samples["sex"] = [1] * 800 + [0] * 100 + [2] * 100
    structure = run_structure(genotypes)
    assert list_excluded_variants(structure) == [0]
    assert "x_chromosome_coding" in get_diagnostic_fields(structure)


def test_fractional_dosages_are_not_counted_as_heterozygotes(counts):
    counts[0], counts[1] = 1 + 0.4 * (counts[0] - 1), np.arange(1000) % 10 > 0
    assert list_excluded_variants(run_structure(create_genotypes(counts))) == [1]


def test_failed_samples_do_not_cause_variant_exclusions(counts):
    counts[:, :80] = np.nan
    structure = run_structure(create_genotypes(counts), pc_count=2)
    assert list_excluded_variants(structure) == []
    assert (structure.exclusion_reasons != "").tolist() == [True] * 80 + [False] * 920
    assert np.isnan(structure.pcs[:80]).all() and np.isfinite(structure.pcs[80:]).all()


def test_merged_arrays_exclude_variants_and_not_samples(counts):
    counts[:200, :100] = np.nan
    structure = run_structure(create_genotypes(counts))
    assert list_excluded_variants(structure) == list(range(200)) and not any(structure.exclusion_reasons)


def test_no_sample_passing_the_call_rate_is_an_error(counts):
    counts[np.random.default_rng(1).random(counts.shape) < 0.4] = np.nan
    with pytest.raises(InputError, match=r"variant_call_rate: 0\.4\d, person_call_rate: 0\.4\d"):
        run_structure(create_genotypes(counts), person_call_rate=0.9)


def test_concatenated_shards_equal_unsharded_counts(counts):
    genotypes, sample_mask = create_genotypes(counts), np.arange(1000) % 3 > 0
    shards = [
        count_genotypes(genotypes, variant_indices, sample_mask, 2)
        for variant_indices in np.split(np.arange(300), [0, 77])
    ]
    np.testing.assert_equal(
        vars(GenotypeCounts.concat(shards)), vars(count_all_variants(genotypes, sample_mask))
    )
    np.testing.assert_equal(GenotypeCounts.concat(shards).dosage_sum, counts[:, sample_mask].sum(axis=1))


def test_the_variant_list_restricts_fitting_but_not_pca(counts, tmp_path):
    path, genotypes = tmp_path / "list.txt", create_genotypes(counts)
    path.write_text("SNP A1\r\nrs3 A\r\nrs9 C\r\nabsent G\r\n")
    structure = run_structure(genotypes, variants=str(path), pc_count=1)
    assert structure.variant_indices.tolist() == [2, 8] and len(structure.pca_model.variant_indices) == 300
    path.write_text("1:3000\n")
    with pytest.raises(InputError, match=r"list\.txt.*'rs1'"):
        run_structure(genotypes, variants=str(path))


def test_structure_variants_are_invariant_to_preselection_by_file(monkeypatch):
    monkeypatch.setattr("prsflow.qc.MAX_STRUCTURE_VARIANTS", 100)
    variants = create_genotypes(np.zeros((900, 1)), chromosome=np.repeat(["1", "2", "X"], 300)).variants
    variants["info"] = np.where(np.arange(900) % 2, 0.3, 1)
    preselected = pd.concat(
        [shard.take(select_structure_variants(shard, HUMAN)) for _, shard in variants.groupby("chromosome")]
    )
    variant_indices = select_structure_variants(variants, HUMAN)
    assert (
        preselected.index[select_structure_variants(preselected, HUMAN)].tolist() == variant_indices.tolist()
    )
    assert len(variant_indices) == 100 and variant_indices.max() < 600 and not (variant_indices % 2).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variant_count", "sample_count"), [(1, 1), (1, 24), (3, 24), (300, 1), (300, 2), (300, 24)]
)
@pytest.mark.parametrize("chromosome", ["1", "X", "0"])
def test_degenerate_study_sizes_complete(counts, variant_count, sample_count, chromosome):
    genotypes = create_genotypes(
        counts[:variant_count, :sample_count],
        chromosome=np.resize([chromosome, chromosome, "2"], variant_count),
    )
    structure = run_structure(genotypes, pc_count=10, max_kinship=0.0884)
    assert len(structure.variant_indices) <= variant_count and not any(structure.exclusion_reasons)
    assert (
        "pca_skipped" in get_diagnostic_fields(structure)
        if structure.pcs is None
        else np.isfinite(structure.pcs).all()
    )


def test_default_call_rates_are_relaxed_if_missing_calls_are_the_norm(counts):
    counts[np.random.default_rng(1).random(counts.shape) < 0.3] = np.nan
    counts[0, 40:], counts[100:, 0] = np.nan, np.nan
    structure = run_structure(create_genotypes(counts))
    assert list_excluded_variants(structure) == [0]
    assert np.flatnonzero(structure.exclusion_reasons != "").tolist() == [0]
    assert get_diagnostic_fields(structure)["call_rates_relaxed"]["person_call_rate"] == 0.5


def test_no_remaining_variant_is_an_error_whose_suggested_settings_work(counts):
    counts[np.random.default_rng(1).random(counts.shape) < 0.6] = np.nan
    genotypes, sample_mask = create_genotypes(counts), np.ones(1000, bool)
    with pytest.raises(
        InputError, match=r"None of 300 variants.*variant_call_rate: 0\.29, person_call_rate: 0\.29"
    ):
        run_structure(genotypes, requires_variants=True, person_call_rate=0, variant_call_rate=0.5)
    with pytest.raises(InputError, match="None of 300 variants"):
        validate_variant_qc(
            genotypes, sample_mask, QualityControlSettings(person_call_rate=0, variant_call_rate=0.5)
        )
    settings = {"variant_call_rate": 0.29, "person_call_rate": 0.29}
    validate_variant_qc(genotypes, sample_mask, QualityControlSettings(**settings))
    assert list_excluded_variants(run_structure(genotypes, requires_variants=True, **settings)) == []


@pytest.mark.parametrize("material", ["inbred", "hybrid", "clonal"])
def test_hardy_weinberg_retains_the_variants_of_breeding_material(counts, material):
    lines = 2.0 * (counts > 0)
    counts = {
        "inbred": lines,
        "hybrid": (lines + lines[:, :1]) / 2,
        "clonal": np.repeat(counts[:, :8], 125, axis=1),
    }[material]
    genotypes = create_genotypes(counts)
    expected = list_excluded_variants(run_structure(genotypes, hardy_weinberg=0))
    assert list_excluded_variants(run_structure(genotypes)) == expected


def test_unmapped_markers_pass_in_a_nonhuman_genome_only(counts):
    unmapped = {"chromosome": ["0"] * 300, "position": np.zeros(300, int)}
    assert len(run_structure(create_genotypes(counts, **unmapped)).variant_indices) == 0
    structure = run_structure(create_genotypes(counts, **unmapped, genome=create_genome([])), pc_count=2)
    assert list_excluded_variants(structure) == [] and np.isfinite(structure.pcs).all()

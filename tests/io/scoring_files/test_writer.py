import gzip
from dataclasses import replace

import numpy as np
import pytest

from prsflow.domain.genome import create_genome
from prsflow.domain.weights import Weights
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.scoring.scores import compute_scores
from tests.harmonization.support import (
    create_ag_cohort,
    create_cohort,
    load_weights,
)
from tests.support import create_genotypes


@pytest.fixture
def genotypes():
    return create_ag_cohort(8)


def export_weights(tmp_path, weights, genotypes, name="ct"):
    path = tmp_path / "weights.txt.gz"
    write_scoring_file(
        path, weights, genotypes.variants, name=name, trait="t2d", genome_build="GRCh37", comment="a\nb"
    )
    return path


def test_export_round_trips(genotypes, tmp_path):
    by_dosage = np.array([[0, -1, -2], [2, 1, 0], [0, 1, 1], [1, 0, 0], [3, 4, 5], [-1, 5, 2]]) * np.pi * 1e-7
    for variant_count in (2, 6):
        weights = Weights(
            np.arange(variant_count) + 1, by_dosage[:variant_count], np.linspace(0.1, 0.7, variant_count)
        )
        harmonized = load_weights(
            tmp_path, export_weights(tmp_path, weights, genotypes, "=a/b\t{x}"), genotypes, min_coverage=1
        )
        assert harmonized.weights.variant_indices.tolist() == weights.variant_indices.tolist()
        np.testing.assert_allclose(*compute_scores(genotypes, [harmonized.weights, weights], 1).T, rtol=1e-10)
        np.testing.assert_allclose(harmonized.weights.frequency, weights.frequency, rtol=1e-10)


def read_lines(path):
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def test_export_meets_the_pgs_catalog_specification(tmp_path):
    """Checked with pgscatalog-core 1.1.1: a header line has one `=`, and a position is positive."""
    genotypes = create_cohort(
        2, chromosome=["0"], position=[0], effect_allele=["A"] * 2, other_allele=["G"] * 2
    )
    weights = Weights(
        np.arange(2), np.array([[0.0, -1, -2], [4, 2, 0]]), np.array([np.nan, 0.25]), offset=1.5
    )
    lines = read_lines(export_weights(tmp_path, weights, genotypes, "a=b c"))
    assert {"#pgs_id=t2d_a_b_c", "#pgs_name=a_b c", "#score_offset=1.5"} <= set(lines)
    assert lines[-2:] == ["rs1\t0\t1\tA\tG\t-1\t", "rs2\t1\t2000\tG\tA\t2\t0.75"]


def test_nonadditive_export_has_no_number_in_the_column_that_plink_reads(genotypes, tmp_path):
    weights = Weights(np.arange(2), np.array([[0.0, -1, -2], [0, 1, 1]]), np.full(2, 0.25))
    lines = read_lines(export_weights(tmp_path, weights, genotypes))
    assert [line.split()[5:9] for line in lines[-2:]] == [
        ["additive", "0", "-1", "-2"],
        ["non-additive", "0", "1", "1"],
    ]


def test_export_of_release_0_1_0_still_scores(tmp_path, genotypes):
    text = (
        "#format_version=2.0\n#pgs_name=x\n#weight_type=beta\n#genome_build=NR\n#variants_number=2\n"
        "rsID chr_name chr_position effect_allele other_allele effect_weight allelefrequency_effect "
        "dosage_0_weight dosage_1_weight dosage_2_weight\n"
        "rs1 1 1000 A G 1 NA 3 4 5\nrs2 1 2000 A G NA 0.25 0 1 1\n"
    )
    assert load_weights(tmp_path, text, genotypes).weights.by_dosage.tolist() == [[3, 4, 5], [0, 1, 1]]


@pytest.mark.parametrize(
    ("chromosomes", "positions"), [(["1A", "scaffold_7"], [5, 5]), (["0", "1A"], [0, 0])]
)
def test_export_round_trips_for_named_contigs_and_unmapped_markers(tmp_path, chromosomes, positions):
    genotypes = create_cohort(2, id=["1A_9", "m2"], chromosome=chromosomes, position=positions)
    genotypes = replace(genotypes, genome=create_genome(["1A", "scaffold_7"]))
    weights = Weights.from_effects(np.arange(2), np.array([0.3, -2]), np.full(2, 0.5))
    harmonized = load_weights(
        tmp_path, export_weights(tmp_path, weights, genotypes), genotypes, min_coverage=1
    )
    np.testing.assert_allclose(harmonized.weights.by_dosage, weights.by_dosage)


def test_empty_score_can_be_written_and_applied(genotypes, tmp_path):
    empty = Weights.from_effects(np.arange(2), np.zeros(2), np.zeros(2))
    harmonized = load_weights(
        tmp_path, export_weights(tmp_path, empty, genotypes), genotypes, min_coverage=0.75
    )
    assert not compute_scores(genotypes, [harmonized.weights], 1).any()


def test_weights_of_duplicate_variants_are_summed(tmp_path):
    duplicate_columns = {
        "id": ["rs1"] * 2,
        "position": [9, 9],
        "effect_allele": ["A"] * 2,
        "other_allele": ["G"] * 2,
    }
    genotypes = create_cohort(3, **duplicate_columns)
    weights = Weights.from_effects(np.arange(3), np.array([1.0, 2, 4]), np.full(3, 0.5))
    assert load_weights(tmp_path, export_weights(tmp_path, weights, genotypes), genotypes).weights.by_dosage[
        :, 1
    ].tolist() == [3, 4]


def test_sample_score_is_independent_of_the_batch(tmp_path):
    random = np.random.default_rng(0)
    counts = random.binomial(2, 0.3, (50, 1050)).astype(float)
    counts[random.random(counts.shape) < 0.1] = np.nan
    large = create_genotypes(counts)
    small = create_genotypes(2 - counts[:, :24])
    small = replace(small, variants=small.variants.assign(effect_allele="G", other_allele="A"))
    fitted = Weights.from_effects(np.arange(50), random.normal(size=50), np.nanmean(counts, axis=1) / 2)
    path = export_weights(tmp_path, fitted, large)
    scores = [
        compute_scores(batch, [load_weights(tmp_path, path, batch).weights], 1)[:24]
        for batch in (small, large)
    ]
    np.testing.assert_allclose(*scores, atol=1e-9)
    np.testing.assert_allclose(scores[0], compute_scores(large, [fitted], 1)[:24], atol=1e-9)

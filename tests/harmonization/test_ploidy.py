"""Expected values are from `plink2 --score cols=scoresums` (2.00a3.5), unless a test says otherwise."""

from dataclasses import replace

import numpy as np
import pytest

from prsflow.domain.weights import compute_expected_weights
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.prediction.application import AlignedGenotypes
from prsflow.scoring.scores import compute_covered_scores
from tests.harmonization.support import create_called_genotypes, load_weights

NA = np.nan
SEX = [1, 1, 1, 2, 2, 1]
COUNTS = [
    [0, 1, 2, 1, 0, 2],
    [0, 2, 2, NA, NA, 2],
    [2, 0, NA, NA, 2, NA],
    [0, 2, NA, 2, 0, 0],
    [2, 1, 0, NA, 0, 0],
]
HEADER = "rsID chr_name chr_position effect_allele effect_weight allelefrequency_effect is_recessive\n"


def create_sexed_genotypes(counts=COUNTS, sex=SEX):
    ids, chromosomes = [f"rs{index}" for index in range(1, 6)], ["1", "Y", "Y", "MT", "MT"]
    genotypes = create_called_genotypes(ids, chromosomes, range(1, 6), ["G"] * 5, ["A"] * 5, counts)
    return replace(genotypes, samples=genotypes.samples.assign(sex=sex))


def score_text(directory, text, genotypes, **settings):
    weights = load_weights(directory, text, genotypes, **{"missing_calls": "impute"} | settings).weights
    return compute_covered_scores(genotypes, [weights], 1)[:, 0]


@pytest.mark.parametrize("has_dosages", [False, True])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("rs2 G", [0, 1, 1, 0, 0, 1]),
        ("rs2 A", [1, 0, 0, 0, 0, 0]),
        ("rs3 G", [1, 0, 0.5, 0, 0, 0.5]),
        ("rs3 A", [0, 1, 0.5, 0, 0, 0.5]),
        ("rs4 G", [0, 1, 0.4, 1, 0, 0]),
        ("rs4 A", [1, 0, 0.6, 0, 1, 1]),
        ("rs5 G", [1, 0.5, 0, 0.3, 0, 0]),
    ],
)
def test_haploid_call_is_one_copy_and_a_female_has_no_y(tmp_path, row, expected, has_dosages):
    genotypes = create_sexed_genotypes([[0.5 * has_dosages] * 6, *COUNTS[1:]])
    np.testing.assert_allclose(score_text(tmp_path, f"{row} 1\n", genotypes), expected, atol=1e-12)


def test_y_counts_as_missing_in_males_only(tmp_path):
    counts = [[1] * 6, [2, 2, NA, NA, NA, 2], [2, 2, NA, NA, NA, 2], *COUNTS[3:]]
    text = "rs1 G 1\nrs2 G 10\nrs3 G 10\n"
    scores = score_text(tmp_path, text, create_sexed_genotypes(counts), min_coverage=0.75)
    np.testing.assert_allclose(scores, [21, 21, NA, 1, 1, 21])
    females = create_sexed_genotypes(counts).select_samples(np.array([3, 4]))
    assert score_text(tmp_path, text, females, min_coverage=1, missing_calls=None).tolist() == [1, 1]


def test_unknown_sex_scores_the_calls_on_y_and_warns(tmp_path):
    """PLINK 2 gives 0 to every sample of unknown sex."""
    genotypes = create_sexed_genotypes(sex=0)
    assert score_text(tmp_path, "rs2 G 1\n", genotypes).tolist() == [0, 1, 1, 0, 0, 1]
    diagnostics = load_weights(tmp_path, "rs2 G 1\n", genotypes).tables.diagnostics
    assert "y_without_sex" in [diagnostic.code for diagnostic in diagnostics]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("rs9 MT 99 G 1 0.25 F", 0.25),
        ("chrM:99 . . G 1 0.25 F", 0.25),
        ("rs5 . . N 1 0.25 F", 0.25),
        ("rs9 24 99 G 1 0.25 F", 0),
        ("rs9 2 99 G 1 0.25 F", 0.5),
        ("rs4 MT 4 G 1 0.25 T", 0),
    ],
)
def test_expected_values_and_recessive_weights_use_one_copy(tmp_path, row, expected):
    """PLINK 2 does not impute absent variants."""
    scores = score_text(tmp_path, f"{HEADER}rs1 1 1 G 0 0.5 F\n{row}\n", create_sexed_genotypes())
    np.testing.assert_allclose(scores, expected)


@pytest.mark.parametrize("first_weight", [0, 7])
def test_export_and_prediction_reproduce_scores_on_y_and_mt(tmp_path, first_weight):
    genotypes, path = create_sexed_genotypes(), tmp_path / "export.txt"
    text = "rsID effect_allele dosage_0_weight dosage_1_weight dosage_2_weight\n"
    text += f"rs1 G 0 1 2\nrs2 A 0 2 4\nrs3 G {first_weight} 3 6\nrs4 A 0 5 10\nrs5 G 0 9 18\n"
    weights = load_weights(tmp_path, text, genotypes, missing_calls="impute").weights
    expected = compute_covered_scores(genotypes, [weights], 1)[:, 0]
    write_scoring_file(path, weights, genotypes.variants, name="x", trait="y", genome_build=None)
    np.testing.assert_allclose(score_text(tmp_path, path, genotypes), expected)
    missing_weights = compute_expected_weights(weights.by_dosage, weights.frequency)
    by_code = np.column_stack([weights.by_dosage, missing_weights])[:, :, None]
    aligned = AlignedGenotypes(genotypes, np.arange(5), np.zeros(5, bool), 1)
    np.testing.assert_allclose(aligned.sum_terms(np.arange(5), by_code)[:, 0], expected)

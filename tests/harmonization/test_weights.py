import subprocess
import sys

import numpy as np
import pytest

from prsflow.core.errors import InputError
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.scoring.scores import compute_covered_scores, compute_scores
from tests.harmonization.support import (
    create_ag_cohort,
    create_called_genotypes,
    create_cohort,
    create_weights_table,
    load_weights,
    write_input,
)


@pytest.fixture
def genotypes():
    return create_ag_cohort(8)


def test_dominant_and_recessive_weights_are_aligned_to_the_counted_allele(tmp_path, genotypes):
    rows = "rs1 A 1 True False\nrs2 G 1 TRUE FALSE\nrs3 A 1 False True\nrs4 G 1 F T\nrs4 A 10 F F\n"
    harmonized = load_weights(
        tmp_path, "rsID effect_allele effect_weight is_dominant is_recessive\n" + rows, genotypes
    )
    assert harmonized.weights.by_dosage.tolist() == [[0, 1, 1], [1, 1, 0], [0, 0, 1], [1, 10, 20]]


def test_interaction_is_excluded_and_reduces_weight_coverage(tmp_path, genotypes):
    header = "chr_name chr_position effect_allele effect_weight allelefrequency_effect is_interaction\n"
    path = write_input(tmp_path, header + "1 1000 A 3 NR False\n1_x_1 2000_x_3000 A_x_A 4 0.1_x_0.2 True\n")
    harmonized = load_weights(tmp_path, path, genotypes)
    assert harmonized.log["status"].tolist() == ["matched", "haplotype"]
    assert harmonized.tables["coverage"]["weight_share"].item() == 9 / 25


def test_min_coverage_applies_by_weight_and_by_count(tmp_path):
    genotypes = create_cohort(100)
    text = "".join(
        f"{variant.id} {variant.effect_allele} 0.01\n" for variant in genotypes.variants.itertuples()
    )
    with pytest.raises(InputError, match=r"99.0% by count and 1.0% by weight.*rs429358"):
        load_weights(tmp_path, text + "rs429358 C 1\n", genotypes, min_coverage=0.75)
    with pytest.raises(InputError, match=r"50.0% by count and 100.0% by weight"):
        load_weights(
            tmp_path, text + text.replace("rs", "x").replace("0.01", "1e-5"), genotypes, min_coverage=0.75
        )


def test_scores_with_opposite_effect_alleles_are_computed_jointly(tmp_path, genotypes):
    weights = [
        load_weights(tmp_path, text, genotypes).weights for text in ("rs1 A 0.5\nrs2 A 1\n", "rs1 G 0.3\n")
    ]
    counts = genotypes.read(np.arange(2)).to_dense().astype(float)
    expected = np.column_stack([0.5 * counts[0] + counts[1], 0.3 * (2 - counts[0])])
    np.testing.assert_allclose(compute_scores(genotypes, weights, 1), expected, atol=1e-9)


def test_import_does_not_load_slow_libraries():
    code = (
        "import sys, prsflow.harmonization.weights; print(*{'numba', 'pydantic', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def create_snps(counts):
    """Return A/G SNPs rs1, rs2... with [variants, samples] counts of A."""
    indices = np.arange(1, len(counts) + 1)
    ids, chromosomes, counted, other = zip(*((f"rs{index}", "1", "A", "G") for index in indices), strict=True)
    return create_called_genotypes(ids, chromosomes, indices, counted, other, counts)


def test_absent_and_uncalled_variants_contribute_their_expected_value(tmp_path):
    genotypes = create_snps([[0, 1, 2], [np.nan] * 3, [np.nan] * 3])
    rows = "rs1 A 1 0.5\nrs2 G 10 0.2\nrs3 G 7 NA\nrs8 A 100 0.3\nrs8 A 100 0.3\nrs9 A 1000 NA\n"
    harmonized = load_weights(
        tmp_path, "rsID effect_allele effect_weight allelefrequency_effect\n" + rows, genotypes
    )
    weights, expected = harmonized.weights, [[64], [65], [66]]
    assert harmonized.log["status"][:4].tolist() == ["matched", "not_called", "not_called", "not_found"]
    np.testing.assert_allclose(compute_scores(genotypes, [weights], 1), expected)
    shards = [weights.select_range(*bounds) for bounds in [(0, 0), (0, 1), (1, 3)]]
    np.testing.assert_allclose(compute_scores(genotypes, shards, 1).sum(axis=1, keepdims=True), expected)
    path = tmp_path / "export.txt"
    write_scoring_file(path, weights, genotypes.variants, name="x", trait="y", genome_build=None)
    np.testing.assert_allclose(
        compute_scores(genotypes, [load_weights(tmp_path, path, genotypes).weights], 1), expected
    )


def test_variants_without_calls_are_not_covered(tmp_path):
    genotypes = create_snps([[0, 1]] + [[np.nan] * 2] * 9)
    with pytest.raises(InputError, match=r"10.0% by count.*no sample has a call: 9"):
        load_weights(
            tmp_path, "".join(f"rs{index} A 1\n" for index in range(1, 11)), genotypes, min_coverage=0.75
        )


@pytest.mark.parametrize("last_dosage", [1, 0.5])
def test_sample_below_min_coverage_by_count_or_weight_has_no_score(tmp_path, last_dosage):
    counts = np.ones((16, 60))
    counts[:, -2:] = 2 - last_dosage, last_dosage
    counts[:, 0] = counts[:3, 1] = counts[1:6, 2] = counts[1:5, 3] = np.nan
    genotypes, text = create_snps(counts), "rs1 A 9\n" + "".join(f"rs{index} A 1\n" for index in range(2, 17))
    weights = load_weights(tmp_path, text, genotypes, min_coverage=0.75).weights
    np.testing.assert_allclose(
        compute_covered_scores(genotypes, [weights], 1)[:5, 0], [np.nan] * 3 + [24] * 2
    )
    with pytest.raises(InputError, match=r"no sample has calls for more than 62.5%"):
        load_weights(tmp_path, text, create_snps([[1, np.nan]] * 10 + [[np.nan, 1]] * 6), min_coverage=0.75)


def test_few_samples_do_not_impute_missing_calls_unless_declared(tmp_path):
    genotypes, text = create_snps([[np.nan, 2, 1]]), "rs1 A 1\n"
    with pytest.raises(InputError, match="missing_calls: impute"):
        load_weights(tmp_path, text, genotypes)
    assert load_weights(tmp_path, text, genotypes, missing_calls="impute").weights.frequency == [0.75]
    text = "rsID effect_allele effect_weight allelefrequency_effect\nrs1 A 1 0.1\n"
    assert load_weights(tmp_path, text, genotypes).weights.frequency == [0.1]


def test_frequencies_of_another_allele_are_not_used(tmp_path):
    genotypes = create_cohort()
    table, frequency = create_weights_table(genotypes), genotypes.variants["true_frequency"]
    with pytest.raises(InputError, match="wrong sign"):
        load_weights(tmp_path, table.assign(allelefrequency_effect=1 - frequency), genotypes)
    weights = load_weights(
        tmp_path, table.assign(allelefrequency_effect=frequency.clip(upper=1 - frequency)), genotypes
    ).weights
    np.testing.assert_allclose(weights.frequency, frequency, atol=0.1)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("rs1 A G 1 0.6", [2, 1, 0, 1, 0, 0, 1.2]),
        ("rs1 A . 1 0.6", [2, 1, 0, 1, 0, 0, 1.2]),
        ("rs1 T A,G 1 0.1", [0, 0, 0, 1, 2, 1, 0.2]),
        ("rs1 T G 1 0.1", [0, 0, 0, 1, 2, 1, 0.2]),
        ("rs1 A . 1 0.6\nrs1 G . 10 0.3\nrs1 T . 100 0.1", [2, 11, 20, 101, 200, 110, 27.2]),
    ],
)
def test_weight_at_a_multiallelic_site_counts_only_its_allele(tmp_path, rows, expected):
    counts = [[0, 1, 2, 0, 0, 1, np.nan], [0, 0, 0, 1, 2, 1, np.nan]]
    genotypes = create_called_genotypes(["rs1"] * 2, ["1"] * 2, [100] * 2, ["G", "T"], ["A"] * 2, counts)
    text = f"rsID effect_allele other_allele effect_weight allelefrequency_effect\n{rows}\n"
    weights = load_weights(tmp_path, text, genotypes).weights
    path = tmp_path / "export.txt"
    write_scoring_file(path, weights, genotypes.variants, name="x", trait="y", genome_build=None)
    scores = compute_scores(genotypes, [weights, load_weights(tmp_path, path, genotypes).weights], 1)
    np.testing.assert_allclose(scores.T, [expected] * 2, atol=1e-9)


def test_dominant_weight_on_a_multiallelic_reference_is_excluded(tmp_path):
    genotypes = create_cohort(
        3, position=[5, 5], id=["rs1"] * 2, effect_allele=["G", "T", "A"], other_allele=["A", "A", "G"]
    )
    log = load_weights(tmp_path, "rsID A1 BETA is_dominant\nrs1 A 1 T\nrs3 A 1 T\n", genotypes).log
    assert log["status"].tolist() == ["several_fit", "matched"]


@pytest.mark.parametrize(("variant_count", "missing_count"), [(3, 1), (8, 2), (40, 4)])
def test_sporadic_missing_call_at_a_large_weight_is_imputed(tmp_path, variant_count, missing_count):
    counts = np.ones((variant_count, 60))
    counts[:missing_count, :2] = counts[missing_count, 1] = np.nan
    text = "rs1 A 9\n" + "".join(f"rs{index + 1} A 1\n" for index in range(1, variant_count))
    assert load_weights(tmp_path, text, create_snps(counts), min_coverage=0.75).weights.uncovered_samples == [
        1
    ]

import numpy as np
import pandas as pd
import pytest

from prsflow.core import limits
from prsflow.core.errors import InputError
from prsflow.domain.genome import create_genome
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.relatedness.families import select_unrelated_samples
from prsflow.relatedness.kinship import find_relatives
from tests.cohort.cohorts import (
    append_relatives,
    count_all_variants,
    create_genome_wide,
    draw_counts,
    draw_frequencies,
    get_diagnostic_fields,
    run_split,
    run_structure,
)
from tests.support import create_genotypes


def compute_reference_kinship(counts):
    called, values = np.isfinite(counts).astype(np.float32), np.nan_to_num(counts)
    squares, heterozygotes = (values**2).T @ called, (values == 1).astype(np.float32).T @ called
    distance = (squares + squares.T - 2 * values.T @ values).astype(float)
    return 0.5 - distance / (4 * np.minimum(heterozygotes, heterozygotes.T))


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(1)
    counts, close_pairs, half_siblings = append_relatives(
        rng, draw_counts(rng, draw_frequencies(rng, 12_000, [401, 100])), 30
    )
    counts[rng.random(counts.shape, np.float32) < rng.uniform(0, 0.06, counts.shape[1])] = np.nan
    return create_genome_wide(counts), compute_reference_kinship(counts), close_pairs, half_siblings


def run_kinship(genotypes, cutoff=0.0884, sample_indices=None, threads=1):
    sample_indices = np.arange(len(genotypes.samples)) if sample_indices is None else sample_indices
    return find_relatives(
        genotypes, count_all_variants(genotypes), sample_indices, cutoff=cutoff, seed=1, threads=threads
    )


@pytest.mark.parametrize(("cutoff", "step"), [(0.0884, 1), (0.125, 1), (0.25, 1), (0.0442, 1), (0.0884, 2)])
def test_pairs_equal_those_of_an_exhaustive_search(cohort, cutoff, step):
    """Cutoffs of 0.125 and 0.25 are the expected kinship of the half siblings and the siblings."""
    genotypes, kinship, _, _ = cohort
    sample_indices = np.arange(0, len(kinship), step)
    first, second = sample_indices[np.array(np.nonzero(np.triu(kinship[::step, ::step] > cutoff, 1)))]
    expected = pd.DataFrame({"first": first, "second": second, "kinship": kinship[first, second]})
    pd.testing.assert_frame_equal(
        run_kinship(genotypes, cutoff, sample_indices, threads=2).pairs[list(expected)], expected
    )


def test_true_relatives_are_always_in_the_same_set(cohort):
    genotypes, kinship, close_pairs, half_siblings = cohort
    structure = run_structure(genotypes, max_kinship=0.0884)
    true_pairs = np.vstack([close_pairs, half_siblings])
    for seed in range(5):
        sets = run_split(len(kinship), pairs=structure.pairs, seed=seed).sets
        assert (sets[true_pairs[:, 0]] == sets[true_pairs[:, 1]]).all()
    assert not structure.unrelated_mask[true_pairs].all(axis=1).any()
    assert get_diagnostic_fields(structure)["related_pairs"]["duplicate_count"] == 30
    histogram = structure.tables["kinship_histogram"]
    assert histogram["pairs"].sum() == len(structure.pairs) and histogram["pairs"].min() >= 10


def test_few_variants_raise_the_cutoff_and_fewer_skip_kinship():
    rng = np.random.default_rng(2)
    counts, close_pairs, _ = append_relatives(rng, draw_counts(rng, draw_frequencies(rng, 1000, [500])), 10)
    result = run_kinship(create_genome_wide(counts))
    detected_pairs = set(zip(result.pairs["first"], result.pairs["second"], strict=True))
    assert set(map(tuple, close_pairs)) <= detected_pairs and len(detected_pairs) < 100
    assert get_diagnostic_fields(result)["kinship_cutoff_raised"]["requested_cutoff"] == 0.0884
    assert run_kinship(create_genome_wide(counts[:100])).pairs is None
    fields = get_diagnostic_fields(run_kinship(create_genotypes(counts)))
    assert fields["kinship_skipped"]["cause"] == "single_chromosome"


def test_too_many_pairs_raise_an_error(cohort, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RELATED_PAIRS", 50)
    with pytest.raises(InputError, match="max_kinship"):
        run_kinship(cohort[0])


def test_both_parents_are_selected_instead_of_their_child():
    pairs = pd.DataFrame({"first": [0, 0], "second": [1, 2]})
    assert select_unrelated_samples(
        np.array([True] * 4 + [False]), pairs, pd.Series(list("abcde"))
    ).tolist() == [
        False,
        True,
        True,
        True,
        False,
    ]


def test_kinship_is_skipped_on_the_null_reference(reference):
    structure = run_structure(open_genotypes([reference / "null.bed"]), max_kinship=0.0884)
    assert structure.pairs is None and len(structure.variant_indices) == 100
    assert "kinship_skipped" in get_diagnostic_fields(structure)


def test_the_error_for_related_mice_suggests_a_feasible_cutoff(public_data):
    genotypes = open_genotypes([public_data / "mice" / "mice.bed"])
    pairs = run_structure(genotypes, max_kinship=0.0884).pairs
    assert len(pairs) == 84_285  # plink2 --make-king-table --king-table-filter 0.0884, on the same variants
    declared_families = pd.factorize(genotypes.samples["FID"])[0]
    options = {"pairs": pairs, "declared_families": declared_families, "kinship_cutoff": 0.0884}
    with pytest.raises(InputError, match=r"1,940 of the 1,940 .* `max_kinship: 0\.225`"):
        run_split(1940, **options)
    for cutoff, cutoff_pairs in ((0.225, run_structure(genotypes, max_kinship=0.225).pairs), (None, None)):
        sets = run_split(
            1940, {"max_kinship": cutoff}, pairs=cutoff_pairs, declared_families=declared_families
        ).sets
        assert pd.Series(sets).groupby(declared_families).nunique().max() == 1
        assert np.mean(sets == "target") == pytest.approx(0.2, abs=0.02)


def test_sibships_hold_full_siblings_but_not_parents_or_half_siblings(cohort):
    genotypes, _, close_pairs, _ = cohort
    sibships = run_split(genotypes.sample_count, pairs=run_kinship(genotypes).pairs).sibships
    first, second = np.nonzero(np.triu(sibships[:, None] == sibships, 1))
    assert np.column_stack([first, second]).tolist() == close_pairs[-30:].tolist()


def test_structure_and_split_are_invariant_to_the_order_of_samples():
    rng = np.random.default_rng(3)
    counts = append_relatives(rng, draw_counts(rng, draw_frequencies(rng, 1500, [500, 300])), 10)[0]
    genotypes, declared_families = create_genome_wide(counts), rng.integers(5000, size=840)
    strata, results = rng.integers(2, size=840), []
    for order in (np.arange(840), rng.permutation(840)):
        subset = genotypes.select_samples(order)
        structure = run_structure(subset, pc_count=2, max_kinship=0.0884)
        assignment = run_split(
            840,
            {"folds": 3},
            sample_ids=subset.samples["IID"],
            pairs=structure.pairs,
            declared_families=pd.factorize(declared_families[order])[0],
            strata=strata[order],
        )
        columns = [structure.unrelated_mask, *structure.pcs.T, assignment.folds, assignment.families]
        table = pd.DataFrame(dict(enumerate([*columns, assignment.sibships, *assignment.fold_sets])), order)
        results.append((structure.kinship_cutoff, table.sort_index()))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-12)
    pd.testing.assert_frame_equal(results[0][1], results[1][1], atol=1e-9)


def draw_inbred_lines(variant_count, missing_rate):
    """Return three diverged subpopulations, in which lines 300 + i and 10 i differ at 2% of variants."""
    rng = np.random.default_rng(4)
    frequency = draw_frequencies(rng, variant_count, [150, 100, 50], fst=0.5)
    counts = 2.0 * (rng.random(frequency.shape) < frequency)
    copies = counts[:, ::10]
    counts = np.hstack([counts, np.where(rng.random(copies.shape) < 0.02, 2 - copies, copies)])
    counts[rng.random(counts.shape) < missing_rate] = np.nan
    return counts


@pytest.mark.parametrize(("chromosome", "missing_rate"), [("1A", 0), ("0", 0.25)])
def test_near_identical_inbred_lines_are_in_one_fold(chromosome, missing_rate):
    counts = draw_inbred_lines(1500, missing_rate)
    position = np.arange(1, 1501) * (chromosome != "0")
    genotypes = create_genotypes(counts, [chromosome] * 1500, position, genome=create_genome(["1A"]))
    structure = run_structure(genotypes, max_kinship=0.0884)
    assert get_diagnostic_fields(structure)["related_pairs"]["estimator"] == "distance"
    assignment = run_split(330, {"folds": 5}, pairs=structure.pairs)
    assert assignment.folds[:300:10].tolist() == assignment.folds[300:].tolist()
    assert len(set(assignment.families)) == 300


def test_distance_kinship_equals_its_definition_for_every_pair():
    counts = draw_inbred_lines(1500, 0.1)
    counts = counts[np.nanstd(counts, axis=1) > 0]
    result = run_kinship(create_genome_wide(counts))
    called, values = np.isfinite(counts).astype(float), np.nan_to_num(counts)
    squares = (values**2).T @ called
    mean_distance = (squares + squares.T - 2 * values.T @ values) / (called.T @ called)
    random_distance = 2 * np.average(np.nanvar(counts, axis=1), weights=called.sum(axis=1) ** 2)
    kinship = (1 - mean_distance / random_distance) / 2
    first, second = np.nonzero(np.triu(kinship > result.cutoff, 1))
    expected = pd.DataFrame({"first": first, "second": second, "kinship": kinship[first, second]})
    pd.testing.assert_frame_equal(result.pairs, expected)


def test_clones_are_detected_on_a_panel_too_small_for_king():
    rng = np.random.default_rng(5)
    counts = draw_counts(rng, draw_frequencies(rng, 120, [200]))
    genotypes = create_genotypes(
        np.hstack([counts, counts[:, :10]]), ["1A"] * 120, genome=create_genome(["1A"])
    )
    pairs = run_kinship(genotypes).pairs
    assert pairs[["first", "second"]].to_numpy().tolist() == [[index, 200 + index] for index in range(10)]


def test_the_soybeans_pass_with_default_settings(public_data):
    genotypes = open_genotypes([public_data / "soybean" / "soybean.bed"])
    structure = run_structure(genotypes, pc_count=None, max_kinship=0.0884, requires_variants=True)
    assert len(structure.variant_indices) > 4000 and np.count_nonzero(structure.exclusion_reasons != "") < 20
    sets = run_split(genotypes.sample_count, pairs=structure.pairs).sets
    assert np.mean(sets == "target") == pytest.approx(0.2, abs=0.01)

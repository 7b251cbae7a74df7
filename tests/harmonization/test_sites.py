"""A split multiallelic site gives the same scores whichever allele its records count."""

from itertools import product

import numpy as np
import pytest

from prsflow.domain.genotypes.sites import find_sites
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.scoring.scores import compute_scores
from tests.harmonization.support import create_called_genotypes, load_weights

ALT_COUNTS = np.array([[0, 1, 2, 0, 0, 1, np.nan], [0, 0, 0, 1, 2, 1, np.nan]])


def create_site(reversed_mask):
    """Return the site A>G,T, whose records in `reversed_mask` count A."""
    counted, other = np.where(reversed_mask, "A", ["G", "T"]), np.where(reversed_mask, ["G", "T"], "A")
    counts = np.where(np.array(reversed_mask)[:, None], 2 - ALT_COUNTS, ALT_COUNTS)
    return create_called_genotypes(["rs1"] * 2, ["1"] * 2, [100] * 2, counted, other, counts)


@pytest.mark.parametrize("reversed_mask", list(product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("rs1 A G 1 0.6", [2, 1, 0, 1, 0, 0, 1.2]),
        ("rs1 A . 1 0.6", [2, 1, 0, 1, 0, 0, 1.2]),
        ("rs1 T A 1 0.1", [0, 0, 0, 1, 2, 1, 0.2]),
        ("rs1 T G 1 0.1", [0, 0, 0, 1, 2, 1, 0.2]),
        ("rs1 A . 1 0.6\nrs1 G . 10 0.3\nrs1 T . 100 0.1", [2, 11, 20, 101, 200, 110, 27.2]),
    ],
)
def test_weight_counts_only_its_allele_in_any_column_order(tmp_path, reversed_mask, rows, expected):
    genotypes = create_site(reversed_mask)
    text = f"rsID effect_allele other_allele effect_weight allelefrequency_effect\n{rows}\n"
    weights, path = load_weights(tmp_path, text, genotypes).weights, tmp_path / "export.txt"
    write_scoring_file(path, weights, genotypes.variants, name="x", trait="y", genome_build=None)
    scores = compute_scores(genotypes, [weights, load_weights(tmp_path, path, genotypes).weights], 1)
    np.testing.assert_allclose(scores.T, [expected] * 2, atol=1e-9)


@pytest.mark.parametrize(
    ("records", "site_indices", "reversed_indices"),
    [
        ("1 A G, 1 G A", [], []),
        ("1 A G, 1 A T, 1 G T", [1, 2], []),
        ("1 A G, 1 0 A", [], []),
        ("1 A G, 1 A AT", [], []),
        ("1 A AT, 1 A ATT", [], []),
        ("1 AT A, 1 A ATT", [], []),
        ("1 ATT A, 1 ATT AT", [0, 1], [0, 1]),
        ("1 A AT, 1 A ATT, 5 C G, 5 C T", [0, 1, 2, 3], [0, 1, 2, 3]),
        ("1 AT A, 1 ATT A, 5 C G, 5 C T", [2, 3], [2, 3]),
        ("1 A AT, 1 A ATT, 5 G C, 5 T C", [2, 3], []),
        ("1 A AT, 1 A ATT, 5 G C, 5 C T", [2, 3], [3]),
    ],
)
def test_reference_allele_is_inferred_only_from_evidence(records, site_indices, reversed_indices):
    """Each record is a position, the counted allele and the other allele."""
    positions, counted, other = zip(*map(str.split, records.split(",")), strict=True)
    count = len(positions)
    genotypes = create_called_genotypes(
        ["."] * count, ["1"] * count, np.array(positions, int), counted, other
    )
    sites = find_sites(genotypes.variants)
    assert sites.first_indices.index.tolist() == site_indices
    assert np.flatnonzero(sites.counts_reference).tolist() == reversed_indices

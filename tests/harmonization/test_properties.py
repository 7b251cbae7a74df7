"""However a file writes its variants, a score is the sum of weight times copies of the effect allele."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from prsflow.harmonization.keys import trim_alleles
from prsflow.scoring.scores import compute_scores
from tests.harmonization.support import create_called_genotypes, load_weights

SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=25)
PADDING = st.text("ACGT", max_size=3)
SITE_ALLELES = st.sampled_from(["A G", "A T", "C G T", "T A C G", "A ATT", "GCA G", "C CA CAA"]).map(
    str.split
)


@SETTINGS
@given(st.sampled_from([("A", "G"), ("A", "ATT"), ("GCT", "G"), ("AC", "GT")]), PADDING, PADDING)
def test_trimming_removes_any_padding(alleles, prefix, suffix):
    assert trim_alleles(*(prefix + allele + suffix for allele in alleles)) == (*alleles, len(prefix))


@SETTINGS
@given(
    st.lists(SITE_ALLELES, min_size=1, max_size=6), st.sampled_from(["rsID", "position", "both"]), st.data()
)
def test_score_counts_the_effect_allele_in_any_representation(sites, key, data):
    variants, counts, rows, expected = [], [], [], np.zeros(4)
    # Five SNPs in one allele order would overrule the REF that a sixth row declares.
    for site_index, alleles in enumerate(sites[:5] if key == "position" else sites):
        rsid, position, weight = f"rs{site_index}", 100 * (site_index + 1), 3.0**site_index
        haplotypes = np.reshape(data.draw(st.lists(st.sampled_from(alleles), min_size=8, max_size=8)), (4, 2))
        cohort_suffix = data.draw(PADDING)
        for alt in alleles[1:]:
            variants.append((rsid, "1", position, alt + cohort_suffix, alleles[0] + cohort_suffix))
            counts.append((haplotypes == alt).sum(axis=1))
        pair = list(data.draw(st.permutations([alleles[0], data.draw(st.sampled_from(alleles[1:]))])))
        prefix, suffix, change_case = data.draw(
            st.tuples(PADDING, PADDING, st.sampled_from([str.upper, str.lower]))
        )
        rows.append(
            (
                rsid,
                "chr1",
                position - len(prefix),
                *(change_case(prefix + allele + suffix) for allele in pair),
                weight,
            )
        )
        if key == "position":  # Unless its ID declares REF, an indel may be the opposite one.
            alt = pair[pair[0] == alleles[0]]
            variant_id = f"1:{position}:{alleles[0]}:{alt}" if len(alt) != len(alleles[0]) else "."
            rows[-1] = (variant_id, *rows[-1][1:])
        expected += weight * (haplotypes == pair[0]).sum(axis=1)
    columns = ["rsID", "chr_name", "chr_position", "effect_allele", "other_allele", "effect_weight"]
    table = pd.DataFrame(data.draw(st.permutations(rows)), columns=columns)
    table = table.drop(columns=columns[1:3] if key == "rsID" else [])
    genotypes = create_called_genotypes(*zip(*variants, strict=True), counts)
    with tempfile.TemporaryDirectory() as directory:
        weights = load_weights(Path(directory), table, genotypes, min_coverage=1).weights
    np.testing.assert_allclose(compute_scores(genotypes, [weights], 1)[:, 0], expected, atol=1e-9)

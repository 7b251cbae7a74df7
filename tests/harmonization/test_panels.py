from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN
from prsflow.ld.reference_panel import match_reference_panel
from tests.harmonization.support import create_cohort


def match_panel(panel, genotypes):
    return match_reference_panel(
        Path("panel"),
        panel.variants,
        panel.compute_moments,
        genotypes.variants,
        genotypes.compute_moments,
        genome=HUMAN,
    )


def test_reordered_panel_with_swapped_alleles_is_matched():
    genotypes = create_cohort(30)
    variants = genotypes.variants[:4:-1].reset_index(drop=True)
    variants.loc[:1, ["effect_allele", "other_allele"]] = variants.loc[
        :1, ["other_allele", "effect_allele"]
    ].values
    variant_indices, panel_indices, swapped = match_panel(replace(genotypes, variants=variants), genotypes)
    assert variant_indices.tolist() == list(range(5, 30))
    assert panel_indices.tolist() == list(range(24, -1, -1))
    assert variant_indices[swapped].tolist() == [28, 29]


def test_opposite_strand_panel_has_palindromic_variants_resolved_by_frequency():
    genotypes = create_cohort(effect_allele=["A"] * 40, other_allele=["T"] * 40)
    variants = genotypes.variants.replace({"A": "T", "T": "A", "C": "G", "G": "C"})
    variant_indices, panel_indices, swapped = match_panel(replace(genotypes, variants=variants), genotypes)
    assert 180 < len(variant_indices) < 200
    assert np.array_equal(variant_indices, panel_indices)
    assert not swapped.any()


def test_panel_in_another_genome_build_is_rejected():
    genotypes = create_cohort()
    variants = genotypes.variants.assign(id=".", position=genotypes.variants["position"] + 1000)
    with pytest.raises(InputError, match=r"panel: .*builds differ"):
        match_panel(replace(genotypes, variants=variants), genotypes)

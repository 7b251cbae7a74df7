import numpy as np
import pytest

from prsflow.core.errors import InputError
from prsflow.ld.reference_panel import align_reference_panel
from tests.methods.cohorts import simulate_ld_counts
from tests.support import create_genotypes


def test_the_panel_is_read_with_the_variant_indices_and_alleles_of_the_cohort():
    genotypes = create_genotypes(simulate_ld_counts(60, 30, 1))
    counts, cohort_indices = simulate_ld_counts(60, 20, 2), np.arange(59, 9, -1)
    swapped_mask = cohort_indices % 3 == 0
    panel_counts = np.where(swapped_mask[:, None], 2 - counts[cohort_indices], counts[cohort_indices])
    panel = create_genotypes(panel_counts, position=1000 * (cohort_indices + 1))
    panel.variants["id"] = [f"rs{index + 1}" for index in cohort_indices]
    panel.variants.loc[swapped_mask, ["effect_allele", "other_allele"]] = ["G", "A"]
    sample_mask = np.ones(30, bool)
    aligned, variant_indices = align_reference_panel(panel, genotypes, np.arange(40), sample_mask, 1)
    assert variant_indices.tolist() == list(range(10, 40)) and aligned.sample_count == 20
    np.testing.assert_array_equal(aligned.read(variant_indices).to_dense(), counts[10:40])
    with pytest.raises(InputError, match="`ld_reference` has none of the 10 variants"):
        align_reference_panel(panel, genotypes, np.arange(10), sample_mask, 1)

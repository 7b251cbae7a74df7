"""Convert matched weights from copies of the effect allele to the genotypes' stored dosages."""

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Mask
from prsflow.domain.genotypes.ploidy import to_haploid_weights
from prsflow.domain.weights import Weights, is_additive
from prsflow.harmonization.candidates import SAME_ORDER, MatchStatus
from prsflow.harmonization.keys import VariantIndex
from prsflow.harmonization.matching import Matches, deduplicate_matches
from prsflow.io.scoring_files.reader import EFFECT_TYPES

_REFERENCE_TYPE = len(EFFECT_TYPES)  # An additive weight on the REF allele of a multiallelic site.


def align_weights(matches: Matches, index: VariantIndex) -> None:
    """Align `by_dosage` to the counted alleles and their ploidy, and exclude duplicate rows."""
    values, variant_indices = matches.values, matches.variant_indices
    is_swapped, is_haploid = ~matches.has_flags(SAME_ORDER), index.is_haploid[variant_indices]
    values["by_dosage"][is_haploid] = to_haploid_weights(values["by_dosage"][is_haploid])
    values["by_dosage"] = np.where(is_swapped[:, None], values["by_dosage"][:, ::-1], values["by_dosage"])
    is_reference = is_swapped != index.counts_reference[variant_indices]
    is_reference &= np.isin(variant_indices, index.sites.index)
    values["effect_type"] = np.where(is_reference, np.uint8(_REFERENCE_TYPE), values["effect_type"])
    # A non-additive function of the REF count is not a sum of functions of the ALT counts.
    is_reference[is_reference] = ~is_additive(values["by_dosage"][is_reference])
    matches.exclude_rows(is_reference, MatchStatus.SEVERAL_FIT)
    deduplicate_matches(
        matches, values["by_dosage"][:, 1:] - values["by_dosage"][:, :1], values["effect_type"]
    )


def list_site_alleles(matches: Matches, sites: pd.Series) -> pd.DataFrame:
    """Return `row`, `variant_index` and `is_matched` for each ALT allele beside a weight on REF.

    `row` indexes the active rows. `is_matched` marks the variant that the row was matched to.
    """
    rows = np.flatnonzero(matches.values["effect_type"] == _REFERENCE_TYPE)
    matched_indices = matches.variant_indices[rows]
    references = pd.DataFrame(
        {"row": rows, "matched": matched_indices, "site": sites[matched_indices].to_numpy()}
    )
    alleles = references.merge(
        pd.DataFrame({"site": sites.to_numpy(), "variant_index": sites.index}), on="site"
    )
    return alleles.assign(is_matched=alleles["matched"] == alleles["variant_index"])


def build_weights(matches: Matches, index: VariantIndex) -> Weights:
    """The REF count is 2 minus the counts of all ALT alleles, so a weight on REF has a term for each ALT."""
    variant_indices, by_dosage = matches.variant_indices, matches.values["by_dosage"]
    frequency, alleles = matches.get_aligned_frequency(), list_site_alleles(matches, index.sites)
    if alleles.empty:
        return Weights.from_terms(variant_indices, by_dosage, frequency)
    by_dosage, frequency = _swap_alleles(by_dosage, frequency, index.counts_reference[variant_indices])
    rows, is_matched = alleles["row"].to_numpy(), alleles["is_matched"].to_numpy()
    total_frequency = frequency[rows]  # Of all ALT alleles together.
    frequency[rows] = np.nan
    slopes = (by_dosage[rows, 1] - by_dosage[rows, 0]) * ~is_matched
    weights = Weights.from_terms(
        np.concatenate([variant_indices, alleles["variant_index"]]),
        np.concatenate([by_dosage, np.outer(slopes, [0.0, 1.0, 2.0])]),
        np.concatenate([frequency, np.full(len(rows), np.nan)]),
    )
    # ALT alleles without a frequency of their own divide the remainder, so that REF is imputed from its own.
    offsets = np.searchsorted(weights.variant_indices, alleles["variant_index"])
    is_unknown = np.isnan(weights.frequency[offsets])
    remainder = total_frequency - np.bincount(rows, np.nan_to_num(weights.frequency[offsets]))[rows]
    fractions = np.maximum(remainder, 0) / np.maximum(np.bincount(rows, is_unknown)[rows], 1)
    weights.frequency[offsets[is_unknown]] = fractions[is_unknown]
    swap_mask = index.counts_reference[weights.variant_indices]
    return Weights(weights.variant_indices, *_swap_alleles(weights.by_dosage, weights.frequency, swap_mask))


def _swap_alleles(by_dosage: Floats, frequency: Floats, swap_mask: Mask) -> tuple[Floats, Floats]:
    """Return copies in which the rows in `swap_mask` describe the other allele."""
    return (
        np.where(swap_mask[:, None], by_dosage[:, ::-1], by_dosage),
        np.where(swap_mask, 1 - frequency, frequency),
    )

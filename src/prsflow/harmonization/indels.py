"""Tell an insertion from the deletion with the same alleles: ATT/A may be A>ATT or ATT>A."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Integers, Mask
from prsflow.harmonization.candidates import (
    CONFLICTING_ID,
    INDEL,
    PALINDROMIC,
    RELATED_ID,
    SAME_ID,
    SAME_ORDER,
    SAME_STRAND,
    SINGLE_ALLELE,
    VERBATIM,
    MatchStatus,
)
from prsflow.harmonization.fasta import ReferenceSequence
from prsflow.harmonization.keys import VariantIndex
from prsflow.io.external import parse_id_alleles

if TYPE_CHECKING:
    from prsflow.harmonization.matching import Matches

MAX_SWAPPED_FRACTION = 0.01
MIN_CONVENTION_VARIANTS = 5
MAX_CONTROL_VARIANTS = 2000
MIN_FASTA_AGREEMENT = 0.8  # About half of all SNPs have an allele that agrees with another genome build.


def flag_unconfirmed_indels(matches: Matches) -> Mask:
    """Return the indels whose direction neither an ID nor padding shows."""
    is_untrimmed = matches.has_flags(VERBATIM) & ~matches.has_flags(SINGLE_ALLELE)
    is_confirmed = matches.has_flags(SAME_ID) | matches.has_flags(RELATED_ID) | is_untrimmed
    return matches.has_flags(INDEL) & ~is_confirmed


def exclude_opposite_indels(matches: Matches) -> Mask:
    """Exclude unconfirmed indels that contradict the allele order, and return those that remain ambiguous.

    If the file's order varies relative to the genotypes', a row must declare its REF, and must not have a
    conflicting ID.
    """
    is_swapped, is_indel = ~matches.has_flags(SAME_ORDER), matches.has_flags(INDEL)
    is_unconfirmed, is_ambiguous = flag_unconfirmed_indels(matches), np.zeros(matches.matched_count, bool)
    alt_signs = matches.values.pop("alt_sign", np.zeros(matches.matched_count, np.int8))
    if not is_unconfirmed.any():
        return is_ambiguous
    for is_evidence in (~is_indel, is_indel & ~matches.has_flags(CONFLICTING_ID)):
        if (convention := _infer_convention(is_swapped[is_evidence])) is not None:
            is_opposite = is_swapped != convention
            break
    else:
        agreement = _compare_declared_references(matches, alt_signs, is_unconfirmed)
        is_opposite = matches.has_flags(CONFLICTING_ID) | (agreement < 0)
        is_ambiguous = is_unconfirmed & (agreement == 0)
    is_opposite &= is_unconfirmed
    matches.exclude_rows(is_opposite, MatchStatus.OPPOSITE_INDEL)
    return is_ambiguous[~is_opposite]


def _infer_convention(values: Mask) -> bool | None:
    """Return the value that nearly all of `values` have, or None if they vary or are too few."""
    fraction = values.mean() if len(values) >= MIN_CONVENTION_VARIANTS else 0.5
    return bool(fraction > 0.5) if min(fraction, 1 - fraction) < MAX_SWAPPED_FRACTION else None


def list_control_snps(matches: Matches) -> Integers:
    """Return the indices of evenly spaced active rows whose alleles are in no doubt."""
    is_doubtful = matches.has_flags(INDEL) | matches.has_flags(PALINDROMIC) | matches.has_flags(SINGLE_ALLELE)
    indices = np.flatnonzero(~is_doubtful)
    return indices[:: 1 + len(indices) // MAX_CONTROL_VARIANTS]


def _compare_declared_references(matches: Matches, alt_signs: Integers, row_mask: Mask) -> Integers:
    """Return 1 where a row in `row_mask` declares the genotypes' REF, -1 where their ALT, and otherwise 0.

    The SNPs that declare theirs show whether the genotypes count ALT, REF or either. ALT is assumed if none
    does, as in every format but a .bim file.
    """
    controls = list_control_snps(matches)
    indices = np.union1d(controls, np.flatnonzero(row_mask))
    id_signs = _parse_alt_signs(
        matches.identifiers.take(matches.active_rows[indices]), matches.has_flags(SINGLE_ALLELE)[indices]
    )
    counts_alt = np.zeros(matches.matched_count, np.int8)
    counts_alt[indices] = np.where(alt_signs[indices] != 0, alt_signs[indices], id_signs)
    counts_alt[~matches.has_flags(SAME_ORDER)] *= -1
    evidence = counts_alt[controls][counts_alt[controls] != 0] > 0
    if (convention := _infer_convention(evidence)) is not None:
        return counts_alt * (1 if convention else -1)
    return (counts_alt > 0) * int(evidence.all())


def _parse_alt_signs(identifiers: pa.Table, is_single_allele: Mask) -> Integers:
    """Return 1 where the effect allele is the ALT that ends the row's ID, -1 where its REF, and otherwise 0.

    An indel is compared by length, since its ID may be padded differently.
    """
    ref, alt = parse_id_alleles(identifiers["id"].combine_chunks())
    effect, other = (
        pc.ascii_upper(identifiers[name].cast(pa.large_string()))
        for name in ("effect_allele", "other_allele")
    )
    lengths = np.array([np.asarray(pc.binary_length(alleles)) for alleles in (alt, ref, effect, other)])
    signs = np.sign(lengths[0] - lengths[1]) * np.sign(lengths[2] - lengths[3]) * ~is_single_allele
    is_alt, is_ref = (np.asarray(pc.equal(effect, alleles), np.int8) for alleles in (alt, ref))
    return np.where(signs != 0, signs, is_alt - is_ref)


def flag_insertions(
    matches: Matches, row_mask: Mask, index: VariantIndex, reference: ReferenceSequence
) -> Mask:
    """Return the rows in `row_mask` whose longer allele is not in the sequence, so cannot be deleted.

    No row is returned if the sequence does not fit the SNPs, as in another genome build.
    """
    is_insertion = row_mask & matches.has_flags(SAME_STRAND) & ~matches.has_flags(SINGLE_ALLELE)
    is_insertion &= ~matches.values["is_realigned"]  # It is in a repeat, where both directions are possible.
    if not is_insertion.any():
        return is_insertion
    controls = list_control_snps(matches)
    controls = controls[matches.has_flags(SAME_STRAND)[controls]]
    indices = np.concatenate([controls, np.flatnonzero(is_insertion)])
    has_short, has_long = reference.compare_alleles(
        index.locus[matches.variant_indices[indices]], matches.identifiers.take(matches.active_rows[indices])
    )
    is_same_build = not len(controls) or (has_short | has_long)[: len(controls)].mean() >= MIN_FASTA_AGREEMENT
    is_insertion[is_insertion] = (has_short & ~has_long)[len(controls) :] & is_same_build
    return is_insertion

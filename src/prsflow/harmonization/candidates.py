"""Find the best cohort variant for each row of an external file, once by locus and once by ID."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.harmonization.fasta import ReferenceSequence
from prsflow.harmonization.keys import (
    POSITION_BITS,
    UNKNOWN_LENGTH,
    SortedKeys,
    VariantIndex,
    VariantKeys,
    encode_batch,
)
from prsflow.io.external import Batch, ExternalFile, count_rows, to_alias

# The flags of a (row, variant) pair. Pairs are ranked by their flags as an integer, so the order of the bits
# is significant down to SAME_ORDER.
COMPATIBLE = 1 << 15  # The alleles are equal, possibly after trimming, a swap or a strand flip.
SAME_STRAND = 1 << 14
SAME_LOCUS = 1 << 13
BOTH_ALLELES = 1 << 12  # The genotypes name both alleles of the variant.
SAME_ID = 1 << 11
RELATED_ID = 1 << 10  # The IDs contain the same rsID, or both describe an insertion, or both a deletion.
VERBATIM = 1 << 9  # The row's single allele, or its untrimmed pair, is written as in the genotypes.
SAME_ORDER = 1 << 8  # The effect allele is the counted allele.
PALINDROMIC = 1 << 7  # A/T or C/G: the alleles are compatible on both strands.
SINGLE_ALLELE = 1 << 6  # Only one allele could be compared.
INDEL = 1 << 5
CONFLICTING_ID = 1 << 4  # The IDs have different rsIDs, or describe an insertion and a deletion.
TIED = 1 << 3  # A different variant has the same rank.
SHARED_REFERENCE = 1 << 2  # As TIED, but only because the effect allele is the REF of a multiallelic site.
MIRRORED = 1 << 1  # A different variant has the same rank apart from SAME_ORDER.
KEY_MATCH = 1 << 0  # A variant has the row's locus, or its ID and chromosome.

MAX_VARIANTS_PER_KEY = 256  # Far above the allele count of any locus; a placeholder ID can be on every row.


class MatchStatus(IntEnum):
    """The outcome for a row, in the order of the checks. The match log has the names in lower case."""

    MATCHED = 0
    NOT_ADDITIVE = 1
    HAPLOTYPE = 2
    NO_EFFECT = 3
    BAD_ALLELES = 4
    NO_LOCATION = 5
    NOT_FOUND = 6
    ALLELES_DIFFER = 7
    SEVERAL_FIT = 8
    STRAND_UNKNOWN = 9
    REPEATED = 10
    CONFLICTING = 11
    LOW_SAMPLE_SIZE = 12
    FREQUENCY_DIFFERS = 13
    SD_DIFFERS = 14
    OPPOSITE_INDEL = 15
    NOT_CALLED = 16
    UNMAPPED = 17
    AMBIGUOUS_INDEL = 18


class Candidates(NamedTuple):
    """For each row of a file, the index of a cohort variant, or -1, and the flags of the pair."""

    variant_indices: Integers
    flags: Integers

    @classmethod
    def create_empty(cls, row_count: int) -> Candidates:
        return cls(np.full(row_count, -1, np.int32), np.zeros(row_count, np.uint16))

    def has_flags(self, flags: int) -> Mask:
        return self.flags & flags == flags

    def copy_from(self, source: Candidates, mask: Mask) -> None:
        np.copyto(self.variant_indices, source.variant_indices, where=mask)
        np.copyto(self.flags, source.flags, where=mask)


class SearchResult(NamedTuple):
    """Rows of a file with their candidates. To save memory, `values` covers only the rows in `has_values`."""

    identifiers: pa.Table
    status: Integers
    by_locus: Candidates
    by_id: Candidates
    coverage_weights: Floats
    has_values: Mask
    values: dict[str, np.ndarray]


def search_batch(
    file: ExternalFile,
    batch: Batch,
    index: VariantIndex,
    *,
    status: Integers,
    coverage_weights: Floats,
    values: dict[str, np.ndarray],
    reference: ReferenceSequence | None = None,
) -> SearchResult:
    """Look up one batch in `index`. `status` is MATCHED except for rows that parsing has excluded.

    With `reference`, an indel that is not found as written is looked up in its other alignments.
    """
    keys, identifiers = encode_batch(file, batch, index.genome)
    if "position" not in batch and not index.genome.is_human:
        # A marker name such as 1_0234 only resembles a locus.
        keys.locus[index.by_id.find_ranges(keys.id)[1] > 0] = 0
    by_locus, by_id = _find_candidates(keys, index)
    is_compatible = by_locus.has_flags(COMPATIBLE) | by_id.has_flags(COMPATIBLE)
    if reference:
        is_realigned = _find_realigned(
            *reference.encode_equivalents(keys, identifiers, ~is_compatible), index, by_locus
        )
        is_compatible |= is_realigned
        values = values | {"is_realigned": is_realigned}
    if (alt_signs := _get_alt_signs(file, batch)) is not None:
        values = values | {"alt_sign": alt_signs}
    has_invalid_alleles = (keys.effect_allele == keys.other_allele) | (
        (keys.effect_allele == 0) & ~is_compatible
    )
    status = np.select(
        [status != MatchStatus.MATCHED, has_invalid_alleles, (keys.locus == 0) & (keys.id == 0)],
        [status, MatchStatus.BAD_ALLELES, MatchStatus.NO_LOCATION],
        MatchStatus.MATCHED,
    ).astype(np.uint8)
    has_values = is_compatible & (status == MatchStatus.MATCHED)
    values = {name: column[has_values] for name, column in values.items()}
    return SearchResult(identifiers, status, by_locus, by_id, coverage_weights, has_values, values)


def _get_alt_signs(file: ExternalFile, batch: Batch) -> Integers | None:
    """Return 1 where the effect allele is ALT and -1 where it is REF, or None if no column is named REF."""
    if "ref" in batch and "effect_allele" in batch:
        is_ref = pc.equal(pc.ascii_upper(batch["effect_allele"]), pc.ascii_upper(batch["ref"]))
        return np.where(np.asarray(is_ref), np.int8(-1), np.int8(1))
    effect_alias, other_alias = (
        to_alias(file.columns.get(role, "")) for role in ("effect_allele", "other_allele")
    )
    sign = {("alt", "ref"): 1, ("ref", "alt"): -1}.get((effect_alias, other_alias))
    return np.full(count_rows(batch), sign, np.int8) if sign else None


def _find_realigned(rows: Integers, keys: VariantKeys, index: VariantIndex, by_locus: Candidates) -> Mask:
    """Overwrite `by_locus` for the `rows` whose equivalent `keys` are in `index`, and return their mask."""
    best = _find_best(keys, keys.locus, index.by_locus, index)
    matches = np.flatnonzero(best.has_flags(COMPATIBLE | SAME_STRAND | BOTH_ALLELES))
    matched_rows, first, counts = np.unique(rows[matches], return_index=True, return_counts=True)
    by_locus.variant_indices[matched_rows] = best.variant_indices[matches[first]]
    by_locus.flags[matched_rows] = best.flags[matches[first]] | (counts > 1) * np.uint16(TIED)
    return np.isin(np.arange(len(by_locus.flags)), matched_rows)


def concat_search_results(results: Iterable[SearchResult]) -> SearchResult:
    """Concatenate one or more results. Growing buffers in place needs half the memory of np.concatenate."""
    identifier_tables = []
    buffers: dict[int, bytearray] = defaultdict(bytearray)
    for result in results:
        identifier_tables.append(result.identifiers)
        arrays = [result.status, *result.by_locus, *result.by_id, result.coverage_weights, result.has_values]
        arrays += result.values.values()
        for array_index, array in enumerate(arrays):
            buffers[array_index] += array.tobytes()
    columns: list[np.ndarray] = [
        np.frombuffer(buffers[array_index], array.dtype).reshape(-1, *array.shape[1:])
        for array_index, array in enumerate(arrays)
    ]
    status, locus_indices, locus_flags, id_indices, id_flags, coverage_weights, has_values, *values = columns
    return SearchResult(
        pa.concat_tables(identifier_tables),
        status,
        Candidates(locus_indices, locus_flags),
        Candidates(id_indices, id_flags),
        coverage_weights,
        has_values,
        dict(zip(result.values, values, strict=True)),
    )


def _find_candidates(keys: VariantKeys, index: VariantIndex) -> tuple[Candidates, Candidates]:
    """Return the best variant at each row's locus, and the best with its ID."""
    by_locus = _find_best(keys, keys.locus, index.by_locus, index)
    is_resolved = by_locus.has_flags(COMPATIBLE | SAME_ID)
    by_id = Candidates.create_empty(len(keys.id))
    for queries in (keys.id, keys.rsid * (keys.rsid != keys.id)):
        unresolved = np.flatnonzero(~is_resolved & ~by_id.has_flags(COMPATIBLE) & (queries != 0))
        if len(unresolved):
            best = _find_best(keys.take(unresolved), queries[unresolved], index.by_id, index)
            by_id.variant_indices[unresolved], by_id.flags[unresolved] = best
    by_id.copy_from(by_locus, is_resolved)
    return by_locus, by_id


def _find_best(keys: VariantKeys, queries: Integers, lookup: SortedKeys, index: VariantIndex) -> Candidates:
    offsets, counts = lookup.find_ranges(queries)
    best = Candidates.create_empty(len(queries))
    active = np.flatnonzero((counts > 0) & (counts <= MAX_VARIANTS_PER_KEY))
    best.variant_indices[active] = lookup.variant_indices[offsets[active]]
    best.flags[active] = _compute_flags(keys.take(active), best.variant_indices[active], index)
    # The variants whose ALT is each of a row's two alleles, in case both are ALT alleles of one site.
    effect_indices, other_indices = np.full((2, len(queries)), -1, np.int32)
    active = active[counts[active] > 1]
    for step in range(counts[active].max(initial=0)):
        active = active[counts[active] > step]
        variant_indices = lookup.variant_indices[offsets[active] + step]
        alt_alleles = np.where(
            index.counts_reference[variant_indices],
            index.keys.raw_other_allele[variant_indices],
            index.keys.raw_effect_allele[variant_indices],
        )
        for indices, alleles in (
            (effect_indices, keys.raw_effect_allele),
            (other_indices, keys.raw_other_allele),
        ):
            is_alt = (alt_alleles == alleles[active]) & (alleles[active] != 0)
            indices[active[is_alt]] = variant_indices[is_alt]
        if step:
            alternative = Candidates(
                variant_indices, _compute_flags(keys.take(active), variant_indices, index)
            )
            current = Candidates(best.variant_indices[active], best.flags[active])
            best.variant_indices[active], best.flags[active] = _select_better(current, alternative, index)
    rows = np.flatnonzero((effect_indices >= 0) & (other_indices >= 0) & ~best.has_flags(SAME_STRAND))
    rows = rows[index.is_same_site(effect_indices[rows], other_indices[rows])]
    absent = np.zeros(len(rows), np.uint32)
    effect_keys = keys.take(rows)._replace(other_allele=absent, raw_other_allele=absent)
    best.variant_indices[rows] = effect_indices[rows]
    best.flags[rows] = _compute_flags(effect_keys, effect_indices[rows], index) & ~np.uint16(PALINDROMIC)
    return best


def _select_better(first: Candidates, second: Candidates, index: VariantIndex) -> Candidates:
    """At equal rank, select the lower variant index. Duplicates of one variant are not flagged as TIED."""
    first_rank, second_rank = first.flags // SAME_ORDER, second.flags // SAME_ORDER
    is_same_rank = first_rank == second_rank
    is_second_better = (second_rank > first_rank) | (
        is_same_rank & (second.variant_indices < first.variant_indices)
    )
    is_same_rank_but_for_order = first.flags // VERBATIM == second.flags // VERBATIM
    is_duplicate = np.all(
        [
            keys[first.variant_indices] == keys[second.variant_indices]
            for keys in (index.locus, index.keys.effect_allele, index.keys.other_allele)
        ],
        0,
    )
    is_reference = index.is_same_site(first.variant_indices, second.variant_indices)
    for pair in (first, second):
        is_reference &= pair.has_flags(SAME_ORDER) == index.counts_reference[pair.variant_indices]
    ambiguity_flag = np.select([is_reference, ~is_same_rank], [SHARED_REFERENCE, MIRRORED], TIED).astype(
        np.uint16
    )
    flags = np.where(is_second_better, second.flags, first.flags)
    flags |= (is_same_rank_but_for_order & ~is_duplicate) * ambiguity_flag
    flags |= is_same_rank * (first.flags & (TIED | SHARED_REFERENCE | MIRRORED))
    return Candidates(np.where(is_second_better, second.variant_indices, first.variant_indices), flags)


def _compute_flags(keys: VariantKeys, variant_indices: Integers, index: VariantIndex) -> Integers:
    cohort = index.keys.take(variant_indices)
    counted, other = cohort.effect_allele, cohort.other_allele
    has_both_alleles, is_single_allele = (counted != 0) & (other != 0), keys.other_allele == 0
    is_identical, is_swapped, is_verbatim = _compare_forward_alleles(keys, cohort)
    reverse = keys.flipped_effect_allele, keys.flipped_other_allele
    is_flipped = has_both_alleles & _compare_alleles(*reverse, counted, other)
    is_flipped_swapped = has_both_alleles & _compare_alleles(*reverse, other, counted)
    is_same_strand = is_identical | is_swapped
    is_unplaced = (keys.locus == 0) | (cohort.locus == 0)
    # The same ID on another chromosome is a different variant.
    is_same_chromosome = ((keys.locus ^ cohort.locus) >> POSITION_BITS == 0) | is_unplaced
    is_same_id = (keys.id == cohort.id) & (keys.id != 0)
    has_rsids, direction = (keys.rsid != 0) & (cohort.rsid != 0), keys.id_direction * cohort.id_direction
    is_related_id = (has_rsids & (keys.rsid == cohort.rsid) & (direction >= 0)) | (direction > 0)
    # A record with only a REF base does not show whether that base is an indel's REF or its ALT.
    is_unverifiable = (keys.length_difference != 0) & ~has_both_alleles & ~is_same_id & ~is_related_id
    is_compatible = (is_same_strand | is_flipped | is_flipped_swapped) & (counted != other) & ~is_unverifiable
    masks_by_flag = {
        COMPATIBLE: is_compatible & is_same_chromosome,
        SAME_STRAND: is_same_strand,
        SAME_LOCUS: (keys.locus == cohort.locus) | is_unplaced,
        BOTH_ALLELES: has_both_alleles,
        SAME_ID: is_same_id,
        RELATED_ID: is_related_id,
        VERBATIM: is_verbatim,
        SAME_ORDER: is_identical | (is_flipped & ~is_swapped),
        PALINDROMIC: (is_identical & is_flipped_swapped) | (is_swapped & is_flipped),
        SINGLE_ALLELE: is_single_allele | ~has_both_alleles,
        INDEL: (keys.length_difference != 0) | (cohort.length_difference != 0),
        CONFLICTING_ID: (has_rsids & ~is_related_id) | (direction < 0),
        KEY_MATCH: is_same_chromosome,
    }
    flags = np.zeros(len(variant_indices), np.uint16)
    for flag, mask in masks_by_flag.items():
        flags |= mask * np.uint16(flag)
    return flags


def _compare_forward_alleles(keys: VariantKeys, cohort: VariantKeys) -> tuple[Mask, Mask, Mask]:
    """Return where the alleles are identical, where they are swapped, and where they are VERBATIM."""
    raw, trimmed = (keys.raw_effect_allele, keys.raw_other_allele), (keys.effect_allele, keys.other_allele)
    is_raw_identical = _compare_alleles(*raw, cohort.raw_effect_allele, cohort.raw_other_allele)
    is_raw_swapped = _compare_alleles(*raw, cohort.raw_other_allele, cohort.raw_effect_allele)
    is_raw_match = is_raw_identical | is_raw_swapped
    is_identical = is_raw_identical | (
        ~is_raw_match & _compare_alleles(*trimmed, cohort.effect_allele, cohort.other_allele)
    )
    is_swapped = is_raw_swapped | (
        ~is_raw_match & _compare_alleles(*trimmed, cohort.other_allele, cohort.effect_allele)
    )
    lengths = np.abs(keys.length_difference), np.abs(cohort.length_difference)
    is_coded_match = (keys.is_coded | cohort.is_coded) & ~is_raw_match
    is_coded_match &= (lengths[0] == lengths[1]) | (np.maximum(*lengths) == UNKNOWN_LENGTH)
    sign = np.sign(keys.length_difference) * np.sign(cohort.length_difference)
    is_verbatim = is_raw_match & ((keys.other_allele == 0) | (keys.raw_effect_allele != keys.effect_allele))
    return (
        is_identical | (is_coded_match & (sign > 0)),
        is_swapped | (is_coded_match & (sign < 0)),
        is_verbatim,
    )


def _compare_alleles(effect: Integers, other: Integers, first: Integers, second: Integers) -> Mask:
    """Return where (effect, other) equals (first, second). 0 is an allele that is unnamed or unobserved."""
    by_effect_allele = (effect == first) & (effect != 0) & ((other == second) | (other == 0) | (second == 0))
    is_unobserved = (first == 0) & (second != 0) & (effect != second)
    return by_effect_allele | (is_unobserved & ((other == second) | ((other == 0) & (effect != 0))))

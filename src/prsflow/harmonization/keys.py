"""Encode loci, IDs and alleles as integer keys, so that millions of variants are matched as arrays.

The key 0 always means missing.
"""

import re
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genome import Genome
from prsflow.domain.genotypes.ploidy import is_haploid, is_y
from prsflow.domain.genotypes.sites import find_sites
from prsflow.harmonization.liftover import LiftoverStatus, lift_positions
from prsflow.io.external import Batch, ExternalFile, count_rows, parse_id_alleles
from prsflow.io.tables.cells import MISSING_TOKENS, to_string_array

CHUNK_ROWS = 2**16
POSITION_BITS = 32
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOWER_CASE_BITS = np.uint64(0x2020202020202020)
_PREFIX_MASKS = np.array([2 ** (8 * byte_count) - 1 for byte_count in range(9)], np.uint64)
UNKNOWN_LENGTH = 127
_COMPLEMENT = str.maketrans("ACGT", "TGCA")
_BASES = re.compile("[ACGTN]+")
_INDEL_CODE_SIGNS = {
    ("I", "D"): 1,
    ("I", "R"): 1,
    ("R", "D"): 1,
    ("D", "I"): -1,
    ("R", "I"): -1,
    ("D", "R"): -1,
}
_LOCUS_ID_PATTERN = r"^(?P<chromosome>[^:]+?)[:_-](?P<position>\d+)(?:[:_,\[-]\D.*|[:_-]?)$"
_RSID_PATTERN = r"(?i)(?:^|[^a-z0-9])(?P<rsid>rs\d+)"


class VariantKeys(NamedTuple):
    """The keys of a file's rows or a cohort's variants, whose effect allele is the counted allele.

    The locus and the alleles are trimmed to the shortest representation; the `raw_` alleles are as written.
    `length_difference` is the effect allele's length minus the other's, or +-UNKNOWN_LENGTH.
    `is_coded` marks an indel without sequences, such as I/D or -/TT. `id_direction` is 1 or -1 for an
    insertion or a deletion whose ID ends in REF and ALT, as in 1:100:A:AT. `rsid` is the first in the ID.
    """

    locus: Integers
    id: Integers
    rsid: Integers
    id_direction: Integers
    effect_allele: Integers
    other_allele: Integers
    raw_effect_allele: Integers
    raw_other_allele: Integers
    flipped_effect_allele: Integers
    flipped_other_allele: Integers
    length_difference: Integers
    is_coded: Mask

    def take(self, indices: Integers) -> VariantKeys:
        return VariantKeys._make(column[indices] if len(column) else column for column in self)


class SortedKeys:
    """A multimap from a key to the indices of the variants that have it."""

    def __init__(self, keys: Integers, variant_indices: Integers | None = None) -> None:
        order = np.argsort(keys).astype(np.int32)
        self.variant_indices = order if variant_indices is None else variant_indices[order]
        self._keys = keys[order]

    def find_ranges(self, queries: Integers) -> tuple[Integers, Integers]:
        """Return the offset and the length of each query's range in `variant_indices`."""
        offsets, counts = np.zeros((2, len(queries)), np.intp)
        if not len(self._keys):
            return offsets, counts
        order = np.argsort(queries)  # Sorted queries have better cache locality: several times faster.
        queries = queries[order]
        starts = np.searchsorted(self._keys, queries)
        hits = np.flatnonzero((self._keys.take(starts, mode="clip") == queries) & (queries != 0))
        repeats = hits[self._keys.take(starts[hits] + 1, mode="clip") == queries[hits]]
        offsets[order] = starts
        counts[order[hits]] = 1
        counts[order[repeats]] = np.searchsorted(self._keys, queries[repeats], "right") - starts[repeats]
        return offsets, counts

    def find_pairs(self, queries: Integers) -> tuple[Integers, Integers]:
        """Return the query's index and the variant's, for every variant that has the key of a query."""
        offsets, counts = self.find_ranges(queries)
        rows = np.repeat(np.arange(len(queries)), counts)
        return rows, self.variant_indices[(offsets + counts - np.cumsum(counts))[rows] + np.arange(len(rows))]


class VariantIndex:
    """The keys of a cohort's variants, with lookup by locus and by ID. `keys` has no flipped alleles."""

    def __init__(self, variants: pd.DataFrame, genome: Genome) -> None:
        self.genome = genome
        self.sites, self.counts_reference = find_sites(variants)
        self.is_haploid, self.is_y = is_haploid(variants["chromosome"]), is_y(variants["chromosome"])
        columns: dict[str, np.ndarray] = {}
        alias_keys, alias_indices = [], []
        for rows in iter_chunks(len(variants)):
            chunk = variants.iloc[rows]
            ids, chromosomes, effect_alleles, other_alleles = (
                to_string_array(chunk[name]).fill_null("")
                for name in ("id", "chromosome", "effect_allele", "other_allele")
            )
            loci = encode_loci(chromosomes.dictionary_encode(), chunk["position"].to_numpy(), genome)
            keys = encode_variants(
                loci, ids, effect_alleles.dictionary_encode(), other_alleles.dictionary_encode()
            )
            for name, column in keys._asdict().items():
                if name not in columns:
                    columns[name] = np.empty(0 if name.startswith("flipped") else len(variants), column.dtype)
                if len(columns[name]):
                    columns[name][rows] = column
            aliases, offsets = _list_id_aliases(ids, keys)
            alias_keys.append(aliases)
            alias_indices.append((rows.start + offsets).astype(np.int32))
        self.keys = VariantKeys(**columns)
        self.alias_keys, self.alias_indices = np.concatenate(alias_keys), np.concatenate(alias_indices)

    def __len__(self) -> int:
        return len(self.locus)

    @property
    def locus(self) -> Integers:
        return self.keys.locus

    @cached_property
    def by_locus(self) -> SortedKeys:
        return SortedKeys(self.locus)

    @cached_property
    def by_id(self) -> SortedKeys:
        variant_indices = np.concatenate([np.arange(len(self), dtype=np.int32), self.alias_indices])
        return SortedKeys(np.concatenate([self.keys.id, self.alias_keys]), variant_indices)

    def is_same_site(self, first: Integers, second: Integers) -> Mask:
        """Return where two variant indices are alleles of one multiallelic site."""
        return self.sites.reindex(first).to_numpy() == self.sites.reindex(second).to_numpy()


_index_cache: dict[int, VariantIndex] = {}


def get_variant_index(variants: pd.DataFrame, genome: Genome) -> VariantIndex:
    """Return the index of `variants`, which is cached until the data frame is garbage collected."""
    if id(variants) not in _index_cache or _index_cache[id(variants)].genome != genome:
        _index_cache[id(variants)] = VariantIndex(variants, genome)
        weakref.finalize(variants, _index_cache.pop, id(variants), None)
    return _index_cache[id(variants)]


def iter_chunks(row_count: int) -> Iterator[slice]:
    """Yield at least one slice, so that an empty input still gives a result of the right dtype."""
    return (slice(start, start + CHUNK_ROWS) for start in range(0, max(row_count, 1), CHUNK_ROWS))


def encode_batch(file: ExternalFile, batch: Batch, genome: Genome) -> tuple[VariantKeys, pa.Table]:
    """Return the keys of the rows, and the columns that identify them in the match log."""
    empty_column = pa.repeat("", count_rows(batch))
    ids = batch.get("id", empty_column)
    chromosome, effect_allele, other_allele = (
        batch.get(role, empty_column).dictionary_encode()
        for role in ("chromosome", "effect_allele", "other_allele")
    )
    positions = file.parse_numbers(batch, "position") + file.position_offset
    loci = encode_loci(chromosome, positions, genome)
    if "id" in batch and (unplaced_indices := np.flatnonzero(loci == 0)).size:
        id_chromosomes, id_positions = parse_loci_from_ids(ids.take(unplaced_indices))
        loci[unplaced_indices] = encode_loci(id_chromosomes.dictionary_encode(), id_positions, genome)
    identifiers = {
        "id": ids.cast(pa.large_string()),
        "chromosome": chromosome,
        "position": np.where(np.abs(positions) < 2**31, positions, 0).astype(np.int32),
        "effect_allele": effect_allele,
        "other_allele": other_allele,
    }
    keys = encode_variants(loci, ids, effect_allele, other_allele)
    if file.chain_path:
        keys, liftover_columns = _lift_keys(keys, file.chain_path, genome)
        identifiers |= liftover_columns
    return keys, pa.table(identifiers)


def _lift_keys(
    keys: VariantKeys, chain_path: Path, genome: Genome
) -> tuple[VariantKeys, dict[str, pa.Array]]:
    """Return the keys in the chain's target build, and the match log's columns for the liftover.

    An indel that changes strand is unmapped: its anchor base would have to come from the reference sequence.
    """
    old_codes, old_positions = np.divmod(keys.locus.astype(np.int64), 2**POSITION_BITS)
    codes, positions, status = lift_positions(chain_path, old_codes, old_positions, genome)
    status[(status == LiftoverStatus.STRAND_CHANGED) & (keys.length_difference != 0)] = (
        LiftoverStatus.UNMAPPED
    )
    is_reversed, is_unmapped = status == LiftoverStatus.STRAND_CHANGED, status == LiftoverStatus.UNMAPPED
    alleles = {}
    for name in ("effect_allele", "other_allele"):
        forward, reverse = getattr(keys, name), getattr(keys, f"flipped_{name}")
        alleles[name] = np.where(is_reversed, reverse, forward)
        alleles[f"raw_{name}"] = np.where(is_reversed, reverse, getattr(keys, f"raw_{name}"))
        alleles[f"flipped_{name}"] = np.where(is_reversed, forward, reverse)
    loci = np.where(is_unmapped, 0, (codes << POSITION_BITS) + positions).astype(np.uint64)
    columns = {
        "lifted_chromosome": pa.DictionaryArray.from_arrays(
            codes.astype(np.int32), genome.chromosome_names, is_unmapped
        ),
        "lifted_position": np.where(is_unmapped, 0, positions).astype(np.int32),
        "liftover": pa.DictionaryArray.from_arrays(
            status, [member.name.lower() for member in LiftoverStatus]
        ),
    }
    return keys._replace(locus=loci, **alleles), columns


def encode_ids(ids: pa.Array) -> Integers:
    """Return case-insensitive 64-bit hashes."""
    keys = _hash_strings(ids)
    keys[np.isin(keys, _MISSING_ID_HASHES)] = 0
    return keys


def encode_loci(chromosomes: pa.DictionaryArray, positions: Floats | Integers, genome: Genome) -> Integers:
    """Return (chromosome code << POSITION_BITS) + position. The pseudoautosomal regions count as X."""
    codes = genome.encode_chromosomes(chromosomes.dictionary.to_pandas())
    is_pseudoautosomal = codes == genome.chromosome_names.index("XY")
    codes = np.where(is_pseudoautosomal, genome.x_code, codes)[chromosomes.indices.to_numpy()]
    is_placed = (codes != 0) & (positions > 0) & (positions < 2**POSITION_BITS)
    return np.where(is_placed, (codes << POSITION_BITS) + positions, 0).astype(np.uint64)


def parse_loci_from_ids(ids: pa.Array) -> tuple[pa.Array, Floats]:
    """Return the chromosome and position of IDs like chr11:882, 11-882-A-G or 11_882_A_G, or '' and 0."""
    groups = pc.extract_regex(pc.if_else(pc.starts_with(ids, "rs"), None, ids), _LOCUS_ID_PATTERN)
    positions = pc.struct_field(groups, "position").cast(pa.float64()).fill_null(0).to_numpy()
    return pc.struct_field(groups, "chromosome").fill_null(""), positions


def trim_alleles(first: str, second: str) -> tuple[str, str, int]:
    """Return the shortest representation of two sequences, and how far it moves their position.

    As in Tan et al. 2015 (Bioinformatics 31:2202), without the left alignment, which needs the reference.
    """
    shift = 0
    if first != second and _BASES.fullmatch(first) and _BASES.fullmatch(second):
        max_trimmed, suffix = min(len(first), len(second)) - 1, 0
        while suffix < max_trimmed and first[-1 - suffix] == second[-1 - suffix]:
            suffix += 1
        while suffix + shift < max_trimmed and first[shift] == second[shift]:
            shift += 1
        first, second = first[shift : len(first) - suffix], second[shift : len(second) - suffix]
    return first, second, shift


def _measure_indel(effect_allele: str, other_allele: str) -> tuple[int, bool]:
    """Return `length_difference` and `is_coded`."""
    if sign := _INDEL_CODE_SIGNS.get((effect_allele, other_allele)):
        return sign * UNKNOWN_LENGTH, True
    alleles = (effect_allele, other_allele)
    if not all(allele == "-" or _BASES.fullmatch(allele) for allele in alleles):
        return 0, False
    difference = len(effect_allele.strip("-")) - len(other_allele.strip("-"))
    return max(1 - UNKNOWN_LENGTH, min(difference, UNKNOWN_LENGTH - 1)), "-" in alleles


def encode_variants(
    loci: Integers, ids: pa.Array, effect_alleles: pa.DictionaryArray, other_alleles: pa.DictionaryArray
) -> VariantKeys:
    """Each distinct pair of alleles is processed once, and there are few."""
    effect_levels, other_levels = (
        pc.ascii_upper(alleles.dictionary).to_pylist() for alleles in (effect_alleles, other_alleles)
    )
    pair_codes = effect_alleles.indices.to_numpy().astype(np.int64) * len(other_levels)
    pair_indices, codes = pd.factorize(pair_codes + other_alleles.indices.to_numpy())
    raw = [
        (effect_levels[code // len(other_levels)], other_levels[code % len(other_levels)])
        for code in codes.tolist()
    ]
    trimmed_with_shifts = [trim_alleles(*pair) for pair in raw]
    trimmed = [(first, second) for first, second, _ in trimmed_with_shifts]
    indels = np.array([_measure_indel(*pair) for pair in raw], np.int8).reshape(-1, 2)
    shifts = np.array([shift for _, _, shift in trimmed_with_shifts], np.uint64)

    allele_keys, flipped_keys = [], []
    for pairs in (trimmed, raw):
        allele_keys += [_hash_alleles([pair[side] for pair in pairs]) for side in (0, 1)]
    for side in (0, 1):
        keys = _hash_alleles([pair[side].translate(_COMPLEMENT)[::-1] for pair in trimmed])
        flipped_keys.append(keys * (allele_keys[side] != 0))
    id_keys, length_difference = encode_ids(ids), indels[pair_indices, 0]
    return VariantKeys._make(
        [
            loci + shifts[pair_indices] * (loci != 0),
            id_keys,
            _encode_rsids(ids, id_keys),
            _parse_id_directions(ids, length_difference != 0),
            *(keys[pair_indices] for keys in (*allele_keys, *flipped_keys)),
            length_difference,
            indels[pair_indices, 1] != 0,
        ]
    )


def _encode_rsids(ids: pa.Array, id_keys: Integers) -> Integers:
    """The regular expression is slow, so it runs only on IDs that have more than an rsID."""
    has_rsid = np.asarray(pc.match_substring(pc.ascii_lower(ids), "rs"))
    is_plain = np.asarray(pc.ascii_is_alnum(ids))
    rsids = id_keys * (has_rsid & is_plain)
    indices = np.flatnonzero(has_rsid & ~is_plain)
    groups = pc.extract_regex(ids.take(indices), _RSID_PATTERN)
    rsids[indices] = encode_ids(pc.struct_field(groups, "rsid").fill_null(""))
    return rsids


def _parse_id_directions(ids: pa.Array, is_indel: Mask) -> Integers:
    directions = np.zeros(len(ids), np.int8)
    first, second = (
        pc.binary_length(alleles).to_numpy() for alleles in parse_id_alleles(ids.filter(is_indel))
    )
    directions[is_indel] = np.sign(second - first)
    return directions


def _list_id_aliases(ids: pa.Array, keys: VariantKeys) -> tuple[Integers, Integers]:
    """Return the other keys that identify a row, and its index: each of `rs1;rs2`, and rs1 for `rs1:A:G`."""
    is_list = np.asarray(pc.match_substring(ids, ";"))
    lists = pc.split_pattern(ids.filter(is_list), ";")
    list_indices = np.flatnonzero(is_list)[pc.list_parent_indices(lists).to_numpy()]
    composite_indices = np.flatnonzero((keys.rsid != 0) & (keys.rsid != keys.id) & ~is_list)
    return (
        np.concatenate([encode_ids(lists.flatten()), keys.rsid[composite_indices]]),
        np.concatenate([list_indices, composite_indices]),
    )


def _hash_alleles(alleles: list[str]) -> Integers:
    """32 bits suffice, because only the few alleles at one locus are ever compared."""
    keys = _hash_strings(pa.array(alleles, pa.string()))
    keys[np.isin(keys, _MISSING_ALLELE_HASHES)] = 0
    return (keys >> 32).astype(np.uint32)


def _hash_strings(strings: pa.Array) -> Integers:
    """Multiply-shift hash over 8-byte words. Each round processes the strings that have bytes remaining."""
    offsets, data = _get_buffers(strings)
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    words = np.ndarray(len(data) + 1, "<u8", padded, strides=1)
    starts, lengths = offsets[:-1].astype(np.intp), np.diff(offsets)
    hashes = _update_hashes(np.uint64(0), words[starts], lengths)
    active_indices = np.arange(len(strings))
    while (unfinished := np.flatnonzero(lengths > 8)).size:
        active_indices = active_indices[unfinished]
        starts, lengths = starts[unfinished] + 8, lengths[unfinished] - 8
        hashes[active_indices] = _update_hashes(hashes[active_indices], words[starts], lengths)
    return hashes


def _update_hashes(hashes: Integers | np.uint64, words: Integers, lengths: Integers) -> Integers:
    mixed = (
        (words | _LOWER_CASE_BITS) & _PREFIX_MASKS.take(lengths, mode="clip") ^ hashes
    ) * _HASH_MULTIPLIER
    mixed ^= mixed >> 32
    mixed *= _HASH_MULTIPLIER
    return mixed


def _get_buffers(strings: pa.Array) -> tuple[Integers, Integers]:
    """Return the Arrow offsets, rebased to 0, and the concatenated bytes."""
    _, offset_buffer, data = strings.cast(pa.binary()).buffers()
    if not len(strings):
        return np.zeros(1, np.int32), np.zeros(0, np.uint8)
    offsets = np.frombuffer(offset_buffer, np.int32, len(strings) + 1, 4 * strings.offset)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


_MISSING_ID_HASHES = _hash_strings(pa.array(MISSING_TOKENS))
_MISSING_ALLELE_HASHES = _hash_strings(pa.array([*MISSING_TOKENS, "0", "?"]))

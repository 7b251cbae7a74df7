"""The chromosomes of a species: their names and integer codes, and their inference from a variant table."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError

UNMAPPED_SPACING = 10_000
_NON_AUTOSOMES = ("X", "Y", "XY", "MT")
_ALIASES = {"M": "MT", "PAR1": "XY", "PAR2": "XY", "0X": "X", "0Y": "Y", "0M": "MT", "NC_012920.1": "MT"}
_ALIASES |= dict.fromkeys(
    ["", ".", "-", "NA", "NAN", "U", "UN", "UNK", "UNKNOWN", "UNMAPPED", "-1", "-9"], "0"
)
_ALIASES |= {name: name for name in _NON_AUTOSOMES}
_PREFIX = re.compile(r"^chr(om(osome)?)?[_-]?", re.IGNORECASE)
_NUMERAL = re.compile(r"([0-9]{1,18})(?:\.0)?|NC_0000([01][0-9]|2[0-4])(?:\.[0-9]+)?")
_MAX_INFERRED_NUMERAL = 98  # Arrays use 99 for unplaced markers, and assemblies larger numbers for scaffolds.

_HUMAN_X_NUMERAL = 23
# The longest of each chromosome in NCBI36, GRCh37, GRCh38 and T2T-CHM13, rounded up: 1 to 22, X, Y, XY.
_HUMAN_MEGABASES = [250, 244, 202, 194, 183, 173, 161, 147, 151, 136, 136, 134, 116, 108, 103, 97, 85, 81, 64]
_HUMAN_MEGABASES += [67, 49, 52, 157, 63, 157]
_LENGTH_TOLERANCE = 1.1
_MAX_HUMAN_MT_BASES, _MAX_MT_BASES = 17_000, 3_000_000
_HUMAN_NON_PAR = (2_781_480, 154_931_043)  # Outside the pseudo-autosomal regions in both GRCh37 and GRCh38.
_HUMAN_X_TRANSPOSED_START = 55_000_000  # Arrays also label Y's PAR2 and the X-transposed region as XY.
_HUMAN_CONTIG = re.compile(
    r"_(random|alt|fix|decoy|hap\d)|^(Un|GL|KI|JH|K[NQVZ]\d|N[TW]_|HLA|HS|HG\d|EBV)", re.I
)
_MAX_HUMAN_NAMED_FRACTION = 0.05


class Region(NamedTuple):
    """An interval in base pairs that includes both ends."""

    chromosome: str
    start: int
    end: int


# LCT, the MHC and two inversions, wide enough for both GRCh37 and GRCh38.
_HUMAN_LONG_RANGE_LD = (
    Region("2", 133_000_000, 139_000_000),
    Region("6", 25_000_000, 35_000_000),
    Region("8", 7_000_000, 13_000_000),
    Region("17", 43_000_000, 47_000_000),
)


@dataclass(frozen=True)
class Genome:
    """Chromosomes coded as in PLINK: 0 if unplaced, the autosomes from 1, then X, Y, XY and MT.

    XY is the pseudo-autosomal region. In files, the numerals from `x_numeral` denote X, Y, XY and MT.
    In a variant table, chromosome "0" and position 0 mean unknown. Such a marker is used for learning
    unless the genome is human, where it indicates a probe that failed to align.
    """

    autosome_names: tuple[str, ...]
    x_numeral: int
    is_human: bool

    @property
    def chromosome_names(self) -> tuple[str, ...]:
        """The canonical names, indexed by code."""
        return ("0", *self.autosome_names, *_NON_AUTOSOMES)

    @property
    def autosome_count(self) -> int:
        return len(self.autosome_names)

    @property
    def x_code(self) -> int:
        return self.autosome_count + 1

    @property
    def long_range_ld_regions(self) -> tuple[Region, ...]:
        return _HUMAN_LONG_RANGE_LD if self.is_human else ()

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        numerals = {str(self.x_numeral + index): self.x_code + index for index in range(len(_NON_AUTOSOMES))}
        return numerals | {name.upper(): code for code, name in enumerate(self.chromosome_names)}

    def encode_chromosomes(self, names: Any) -> Integers:
        """Return the code of each name, in any spelling. Other contigs and missing names are 0."""
        name_indices, unique_names = factorize_chromosomes(names)
        return np.array([self._codes_by_key.get(name.upper(), 0) for name in unique_names])[name_indices]

    def decode_chromosomes(self, codes: Integers) -> ExtensionArray:
        return pd.array(self.chromosome_names, dtype="str").take(codes)

    def normalize_chromosomes(self, names: Any) -> ExtensionArray:
        """Return canonical names: chr1 and 01 become 1, and in humans 23 and chrX become X."""
        return self.decode_chromosomes(self.encode_chromosomes(names))

    def normalize_loci(self, variants: pd.DataFrame) -> pd.DataFrame:
        """Return `variants` with canonical chromosome names, and 0 for what is unknown."""
        codes, positions = self.encode_chromosomes(variants["chromosome"]), variants["position"].to_numpy()
        is_mapped = (codes > 0) & (positions > 0)
        chromosomes = self.decode_chromosomes(codes * is_mapped if self.is_human else codes)
        return variants.assign(chromosome=chromosomes, position=positions * is_mapped)

    def is_autosome(self, names: Any) -> Mask:
        """Unplaced markers count as autosomal unless the genome is human."""
        codes = self.encode_chromosomes(names)
        return (codes >= int(self.is_human)) & (codes <= self.autosome_count)

    def is_x(self, names: Any) -> Mask:
        """Return True for X outside the pseudo-autosomal region."""
        return self.encode_chromosomes(names) == self.x_code

    def is_hemizygous(self, variants: pd.DataFrame) -> Mask:
        """As `is_x`, but also exclude human pseudo-autosomal positions that are labelled X."""
        positions = variants["position"].to_numpy()
        is_pseudoautosomal = (positions > 10_000) & ~variants["position"].between(*_HUMAN_NON_PAR).to_numpy()
        return self.is_x(variants["chromosome"]) & ~(is_pseudoautosomal & self.is_human)

    def is_eligible(self, variants: pd.DataFrame) -> Mask:
        """Return False for variants that their locus excludes from learning: unplaced ones, in humans."""
        if not self.is_human:
            return np.ones(len(variants), bool)
        return (self.encode_chromosomes(variants["chromosome"]) > 0) & (variants["position"] > 0).to_numpy()

    def impute_positions(self, variants: pd.DataFrame) -> Integers:
        """Return positions for LD windows and plots, never for matching or export.

        Markers without a position follow their chromosome's others in file order, `UNMAPPED_SPACING` apart.
        """
        positions = variants["position"].to_numpy(np.int64)
        if self.is_human or (positions > 0).all():
            return positions
        codes, is_unmapped = self.encode_chromosomes(variants["chromosome"]), positions <= 0
        ends = pd.Series(positions).groupby(codes).transform("max").to_numpy()
        ranks = pd.Series(is_unmapped).groupby(codes).cumsum().to_numpy()
        return np.where(is_unmapped, ends + UNMAPPED_SPACING * ranks, positions)

    def is_in_long_range_ld(self, chromosomes: Any, positions: Any) -> Mask:
        codes, positions = self.encode_chromosomes(chromosomes), np.asarray(positions)
        mask = np.zeros(len(codes), bool)
        for chromosome, start, end in self.long_range_ld_regions:
            mask |= (codes == self._codes_by_key[chromosome]) & (positions >= start) & (positions <= end)
        return mask


HUMAN = Genome(tuple(map(str, range(1, _HUMAN_X_NUMERAL))), _HUMAN_X_NUMERAL, is_human=True)


def create_genome(autosome_names: Iterable[str], x_numeral: int | None = None) -> Genome:
    """Return a non-human genome. By default X has its human numeral, unless an autosome has that name."""
    names = tuple(autosome_names)
    numerals = [int(name) for name in names if name.isdecimal() and int(name) <= _MAX_INFERRED_NUMERAL]
    return Genome(names, x_numeral or max(max(numerals, default=0) + 1, _HUMAN_X_NUMERAL), is_human=False)


def factorize_chromosomes(names: Any) -> tuple[Integers, list[str]]:
    """Return indices into a list of names without `chr`, leading zeros or aliases. The list may repeat."""
    name_indices, spellings = pd.factorize(pd.array(names, dtype="str"))
    # A missing name has index -1, which selects the appended "0".
    return name_indices, [*map(_normalize_name, spellings), "0"]


def _normalize_name(spelling: str) -> str:
    name = _PREFIX.sub("", spelling.strip())
    if numeral := _NUMERAL.fullmatch(name.upper()):
        return str(int(numeral[1] or numeral[2]))
    return _ALIASES.get(name.upper(), name)


def summarize_chromosomes(variants: pd.DataFrame) -> pd.DataFrame:
    """Return the evidence for `infer_genome`, a row per chromosome. Several files' rows are concatenated."""
    name_indices, names = factorize_chromosomes(variants["chromosome"])
    name_indices, positions = name_indices % len(names), variants["position"].to_numpy(np.int64)
    lengths = np.zeros(len(names), np.int64)
    np.maximum.at(lengths, name_indices, positions)
    is_interior = (positions >= _HUMAN_NON_PAR[0]) & (positions < _HUMAN_X_TRANSPOSED_START)
    masks = {"variant_count": slice(None), "mapped_count": positions > 0, "interior_count": is_interior}
    counts = {column: np.bincount(name_indices[mask], minlength=len(names)) for column, mask in masks.items()}
    summary = pd.DataFrame({"name": pd.array(names, dtype="str"), "length": lengths, **counts})
    return summary[summary["variant_count"] > 0]


def infer_genome(summary: pd.DataFrame, autosome_count: int | None, source: object) -> tuple[Genome, str]:
    """Return the genome that fits `summary`, and the evidence that it is not human, or ''.

    `autosome_count` is the declared one, or None. `source` names the files in error messages.
    """
    totals = summary.groupby("name").sum().assign(length=summary.groupby("name")["length"].max())
    max_numeral = max(_MAX_INFERRED_NUMERAL, (autosome_count or 0) + len(_NON_AUTOSOMES))
    lengths = {
        int(name): int(length)
        for name, length in zip(totals.index, totals["length"], strict=True)
        if name.isdecimal() and 0 < int(name) <= max_numeral
    }
    contigs = [name for name in totals.index if name not in ("0", *_NON_AUTOSOMES, *map(str, lengths))]
    contigs = sorted({name.upper(): name for name in contigs}.values(), key=_get_natural_key)
    evidence = _find_nonhuman_contigs(totals, contigs) or _find_overlong_autosomes(lengths)
    if autosome_count:
        _validate_autosome_count(lengths, autosome_count, source)
        if autosome_count != HUMAN.autosome_count:
            evidence = f"`genome` declares {autosome_count} autosomes"
        numbered_count, x_numeral = autosome_count, autosome_count + 1
    elif numbering_evidence := _find_nonhuman_numbering(totals, lengths):
        evidence, numbered_count, x_numeral = numbering_evidence, max(lengths), max(lengths) + 1
    else:
        if evidence and lengths.keys() >= set(range(1, _HUMAN_X_NUMERAL + 2)):
            raise _create_genome_error(source, f"{evidence}, so 23 and 24 may be autosomes or X and Y")
        numbered_count = max((numeral for numeral in lengths if numeral < _HUMAN_X_NUMERAL), default=0)
        x_numeral = _HUMAN_X_NUMERAL
    if not evidence:
        return HUMAN, ""
    return create_genome([*map(str, range(1, numbered_count + 1)), *contigs], x_numeral), evidence


def _get_natural_key(name: str) -> list[str]:
    return [token.zfill(20) if token.isdecimal() else token for token in re.split(r"(\d+)", name.upper())]


def get_max_human_position(numeral: int) -> int:
    """Return the position beyond which chromosome `numeral` is evidence of another species."""
    return int(_LENGTH_TOLERANCE * 1e6 * _HUMAN_MEGABASES[numeral - 1])


def _is_overlong(numeral: int, length: int) -> bool:
    return length > get_max_human_position(numeral)


def _find_nonhuman_numbering(totals: pd.DataFrame, lengths: dict[int, int]) -> str:
    """Return the evidence that the numerals above 22 are autosomes, and not X, Y, XY and MT."""
    if (max_numeral := max(lengths, default=0)) > 26:
        return f"there is a chromosome {max_numeral}"
    if lengths.get(26, 0) > _MAX_HUMAN_MT_BASES:
        return f"chromosome 26 reaches {lengths[26]:,} bp, so it is not the mitochondrion"
    for numeral in (23, 24, 25):
        if _is_overlong(numeral, lengths.get(numeral, 0)):
            return f"chromosome {numeral} reaches {lengths[numeral]:,} bp"
    if 25 in lengths and 2 * totals["interior_count"]["25"] > totals["variant_count"]["25"] >= 10:
        return "most of chromosome 25 is outside the pseudo-autosomal regions"
    # Files of one human cohort may spell X differently, but their loci then have the same extent.
    if 23 in lengths and "X" in totals.index and 0 < 2 * lengths[23] < totals["length"]["X"]:
        return "there is a chromosome 23 in addition to X"
    return ""


def _find_nonhuman_contigs(totals: pd.DataFrame, contigs: list[str]) -> str:
    variant_count = totals["variant_count"].sum()
    named = [name for name in contigs if not (name.isdecimal() or _HUMAN_CONTIG.search(name))]
    if totals["variant_count"][named].sum() > _MAX_HUMAN_NAMED_FRACTION * variant_count:
        return f"there is a chromosome {named[0]}"
    if 2 * totals["mapped_count"].drop(["0", *contigs], errors="ignore").sum() < variant_count:
        return "most variants have no position on a human chromosome"
    return ""


def _find_overlong_autosomes(lengths: dict[int, int]) -> str:
    numerals = [
        numeral for numeral in range(1, _HUMAN_X_NUMERAL) if _is_overlong(numeral, lengths.get(numeral, 0))
    ]
    if len(numerals) < 2:  # A single one may be a mistyped position.
        return ""
    return f"chromosomes {numerals[0]} and {numerals[1]} are longer than in humans"


def _validate_autosome_count(lengths: dict[int, int], autosome_count: int, source: object) -> None:
    mt_numeral = autosome_count + len(_NON_AUTOSOMES)
    max_mt_bases = _MAX_HUMAN_MT_BASES if autosome_count == HUMAN.autosome_count else _MAX_MT_BASES
    declaration = f"`genome` declares {autosome_count} autosomes, but"
    if max(lengths, default=0) > mt_numeral:
        raise _create_genome_error(source, f"{declaration} there is a chromosome {max(lengths)}")
    if lengths.get(mt_numeral, 0) > max_mt_bases:
        cause = f"chromosome {mt_numeral}, which would be MT, reaches {lengths[mt_numeral]:,} bp"
        raise _create_genome_error(source, f"{declaration} {cause}")


def _create_genome_error(source: object, cause: str) -> InputError:
    return InputError(
        f"{source}: {cause}. Set `genome` to the number of autosomes, as in `genome: {{autosomes: 26}}`."
    )

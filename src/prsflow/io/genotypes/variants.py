"""The variant table, which has the same columns for every format."""

from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.dataset import Reader
from prsflow.io.genotypes.sidecars import read_columns

QUALITY_KEYS = ("R2", "DR2", "INFO", "INFO_SCORE", "IMPINFO", "RSQ", "AR2")
"""The INFO keys under which imputation programs write quality, in order of precedence."""

VARIANT_COLUMNS = ["chromosome", "position", "id", "effect_allele", "other_allele", "info", "allele_index"]
NO_ALLELE_NAME = "0"
UNSPECIFIED_ALLELES = (".", "<NON_REF>", "<*>", "<X>")
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_VCF_COLUMNS = {"chromosome": "CHROM", "position": "POS", "id": "ID", "ref": "REF", "alt": "ALT"}


@dataclass(frozen=True)
class GenotypeFile:
    """An opened file, whose loci are not normalised yet: the genome depends on all files of a cohort.

    `chromosomes` is `summarize_chromosomes` of all its variants, including any that were not transcoded. On
    `reference_chromosomes`, a variant that it lacks is homozygous reference.
    """

    path: Path
    samples: pd.DataFrame
    variants: pd.DataFrame
    reader: Reader
    chromosomes: pd.DataFrame
    reference_chromosomes: tuple[str, ...] = ()

    @property
    def inferred_count(self) -> int:
        """The number of variants that were added from `fasta`."""
        return int(self.variants["is_inferred"].sum()) if "is_inferred" in self.variants else 0


def build_variant_table(path: Path, sites: dict[str, Any]) -> pd.DataFrame:
    """Return one row per counted allele, with `allele_index`: its index within its site, from 1.

    `sites` has chromosome, position, id, `ref` (the allele that is not counted), `alt` (the others, comma-
    separated) and optionally `info` (a VCF's INFO column). Chromosomes are as written, a negative
    position is 0, and an absent or unspecified allele is NO_ALLELE_NAME.
    """
    text = {name: pa.array(values).cast(pa.large_string()) for name, values in sites.items()}
    alt_alleles = pc.split_pattern(text["alt"], ",")
    site_indices = pc.list_parent_indices(alt_alleles).to_numpy()
    allele_indices = np.arange(len(site_indices)) - alt_alleles.offsets.to_numpy()[site_indices] + 1
    columns = {
        "chromosome": pd.array(text["chromosome"].take(site_indices), dtype="str"),
        "position": np.maximum(_parse_positions(path, text), 0)[site_indices],
        "id": pd.array(text["id"].take(site_indices), dtype="str"),
        **_normalize_alleles(
            effect_allele=alt_alleles.flatten(), other_allele=text["ref"].take(site_indices)
        ),
        "info": _parse_quality(text["info"].take(site_indices), allele_indices) if "info" in text else np.nan,
        "allele_index": allele_indices.astype(np.int32),
    }
    return pd.DataFrame(columns, copy=False)


def read_plink_variants(path: Path) -> pd.DataFrame:
    """Read a .bim file, whose fifth column is the counted allele, or a .pvar file, whose ALT alleles are."""
    batches = read_columns(path, partial(_locate_plink_columns, path))
    return pd.concat([build_variant_table(path, sites) for sites in batches], ignore_index=True)


def get_site_indices(variants: pd.DataFrame) -> Integers:
    """Return, for each row of an unfiltered variant table, the index of its record in the file."""
    return np.cumsum(variants["allele_index"].to_numpy() == 1) - 1


@lru_cache(maxsize=256)
def count_allele_copies(ploidy: int, allele_count: int, allele_index: int) -> Floats:
    """Return the copies of an allele in each unordered genotype, in VCF and BGEN order: 00 01 11 02 12..."""
    genotypes = combinations_with_replacement(range(allele_count), ploidy)
    ordered_genotypes = sorted(genotypes, key=lambda genotype: genotype[::-1])
    return np.array([genotype.count(allele_index) for genotype in ordered_genotypes], float)


def _locate_plink_columns(path: Path, first_line: list[str]) -> tuple[dict[str, int], bool]:
    names = [name.removeprefix("#") for name in first_line]
    if names[0] == "CHROM" and set(names) >= set(_VCF_COLUMNS.values()):
        header_names = _VCF_COLUMNS | {"info": "INFO"}
        return {column: names.index(name) for column, name in header_names.items() if name in names}, True
    if len(first_line) not in (5, 6):
        raise InputError(
            f"{path}: the first line has {len(first_line)} column(s). Expected chromosome, ID, centimorgans, "
            "position and two alleles, delimited by tabs or spaces, or the header #CHROM POS ID REF ALT."
        )
    last = len(first_line) - 1
    return {"chromosome": 0, "id": 1, "position": last - 2, "alt": last - 1, "ref": last}, False


def _parse_positions(path: Path, text: dict[str, pa.Array]) -> Integers:
    """Parse through float64, because R writes position 100000 as 1e+05."""
    try:
        positions = text["position"].cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        positions = parse_floats(text["position"])
    invalid_mask = ~(np.abs(positions) < 2**32) | (positions != np.rint(positions))
    if invalid_mask.any():
        row = invalid_mask.argmax()
        raise InputError(
            f"{path}: variant {text['id'][row]} has the position '{text['position'][row]}'. "
            "Write an integer in base pairs, or 0 if it is unknown."
        )
    return positions.astype(np.int64)


def _normalize_alleles(**alleles: pa.Array) -> dict[str, Any]:
    """Convert to upper case, unless the alleles differ only in case, like D and d from plink --simulate."""
    upper = {name: pc.ascii_upper(text) for name, text in alleles.items()}
    differs_in_case = pc.and_(pc.equal(*upper.values()), pc.not_equal(*alleles.values()))
    normalized = {name: pc.if_else(differs_in_case, text, upper[name]) for name, text in alleles.items()}
    return {
        name: pd.array(
            pc.if_else(pc.is_in(text, pa.array(UNSPECIFIED_ALLELES, text.type)), NO_ALLELE_NAME, text),
            dtype="str",
        )
        for name, text in normalized.items()
    }


def _parse_quality(info: pa.Array, allele_indices: Integers) -> Floats:
    """Return imputation quality from INFO, where a key has a single value or one per ALT allele."""
    quality = np.full(len(info), np.nan)
    # Most files have at most one key, and a substring search is far faster than a regular expression.
    content = info.buffers()[2].to_pybytes()
    for key in filter(lambda key: f"{key}=".encode() in content, QUALITY_KEYS):
        missing_indices = np.flatnonzero(np.isnan(quality))
        matches = pc.extract_regex(info.take(missing_indices), f"(?:^|;){key}=(?P<values>[^;]*)")
        values = pc.split_pattern(matches.field("values"), ",")
        offsets = values.offsets.to_numpy()
        value_indices = np.minimum(offsets[:-1] + allele_indices[missing_indices], offsets[1:]) - 1
        quality[missing_indices] = parse_floats(values.values.take(value_indices))
    return quality


def parse_floats(text: pa.Array) -> Floats:
    """Return NaN for text that is not a number."""
    numerals = pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, "nan")
    return numerals.cast(pa.float64()).to_numpy()

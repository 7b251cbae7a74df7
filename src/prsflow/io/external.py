"""What summary statistics and scoring files have in common: columns identified by role, read in batches."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError, suggest_name
from prsflow.io.tables.cells import parse_numbers
from prsflow.io.tables.dialect import TableDialect
from prsflow.io.tables.reading import read_batches
from prsflow.io.tables.text import normalize_column_name

Batch = dict[str, pa.Array]
"""Consecutive rows as text, keyed by the role of each column."""

# Each role's space-separated aliases, in order of priority and as `to_alias` spells them.
LOCATION_ALIASES = {
    "id": "rsid rsids rs_id snp snpid snp_id id markername markerid marker variant_id variant",
    "chromosome": "chr_name chromosome chrom chr",
    "position": "chr_position base_pair_location position pos bp",
}
EFFECT_ALLELE_ALIASES = "effect_allele effectallele ea tested_allele risk_allele"
OTHER_ALLELE_ALIASES = "other_allele otherallele non_effect_allele noneffect_allele nea oa"
_BUILDS_BY_VERSION = {"36": "NCBI36", "18": "NCBI36", "37": "GRCh37", "19": "GRCh37", "38": "GRCh38"}


@dataclass(frozen=True)
class ExternalFile:
    """A file whose header has been parsed.

    `columns` maps each role, such as `effect_allele`, to a column name. `metadata` holds the key-value pairs
    that the file declares. `position_offset` converts its positions to 1-based coordinates. `chain_path`
    is the chain file through which its loci are lifted before they are matched.
    """

    path: Path
    dialect: TableDialect
    file_format: str
    columns: Mapping[str, str]
    genome_build: str | None = None
    position_offset: int = 0
    metadata: Mapping[str, str] = field(default_factory=dict)
    chain_path: Path | None = None

    def iter_batches(self, roles: Sequence[str] | None = None) -> Iterator[Batch]:
        """Yield at least one batch, with the columns of `roles` or by default of all roles."""
        columns = {role: name for role, name in self.columns.items() if roles is None or role in roles}
        is_empty = True
        for batch in read_batches(self.path, self.dialect, list(dict.fromkeys(columns.values()))):
            is_empty = False
            yield {role: batch[name] for role, name in columns.items()}
        if is_empty:
            if self.metadata.get("variants_number") != "0":  # The export of an empty score declares 0.
                raise InputError(f"{self.path} has a header but no variants. Copy or download it again.")
            yield dict.fromkeys(columns, pa.array([], pa.string()))

    def describe_column(self, role: str) -> str:
        """Return the path and the column name, as the prefix of an error message."""
        return f"{self.path}, column '{self.columns.get(role, role)}'"

    def parse_numbers(self, batch: Batch, role: str) -> Floats:
        """Return the column as floats, which are all NaN if the file has no column for `role`."""
        if role not in batch:
            return np.full(count_rows(batch), np.nan)
        return parse_numbers(batch[role], self.describe_column(role), self.dialect.decimal_mark)

    def parse_log_ratios(self, batch: Batch, role: str) -> Floats:
        """Return the logarithms of odds or hazard ratios; NaN for the 0 or infinity of a failed fit."""
        ratios = self.parse_numbers(batch, role)
        if (ratios < 0).any():
            raise InputError(
                f"{self.describe_column(role)}: {ratios[ratios < 0][0]:g} is negative, so it is not a ratio. "
                "If the column holds log odds ratios, rename it to beta."
            )
        return np.log(ratios, where=(ratios > 0) & np.isfinite(ratios), out=np.full(len(ratios), np.nan))

    def parse_frequencies(self, batch: Batch) -> Floats:
        """Return the effect allele frequencies; NaN if absent, a code such as -9, or percentages."""
        frequency = self.parse_numbers(batch, "frequency")
        is_percent = np.count_nonzero(frequency > 1) > np.count_nonzero(frequency <= 1)
        frequency[(frequency < 0) | (frequency > 1) | is_percent] = np.nan
        return frequency


def count_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def to_alias(column_name: str) -> str:
    """Return the spelling in which aliases are compared: `#Chrom` is chrom, and `P-value` is p_value."""
    return normalize_column_name(column_name, alphanumeric=True)


def find_columns(header: Sequence[str], aliases_by_role: Mapping[str, str]) -> dict[str, str]:
    """Map each role to the name in `header` that matches the earliest of its aliases."""
    names_by_alias = {to_alias(name): name for name in header}
    names_by_role = {
        role: [names_by_alias[alias] for alias in aliases.split() if alias in names_by_alias]
        for role, aliases in aliases_by_role.items()
    }
    return {role: names[0] for role, names in names_by_role.items() if names}


def resolve_overrides(
    path: Path, header: Sequence[str], overrides: Mapping[str, str], roles: Sequence[str]
) -> dict[str, str]:
    """Return the `columns` setting with the names as `header` spells them. '' or `none` becomes ''."""
    header_names = {name.casefold(): name for name in header} | {name: name for name in header}
    columns, errors = {}, []
    for role, name in overrides.items():
        if role not in roles:
            hint = suggest_name(role, roles) or f" The valid keys are: {', '.join(roles)}."
            errors.append(f"`columns` for {path} has the unknown key '{role}'.{hint}")
        elif header_name := header_names.get(name) or header_names.get(name.casefold()):
            columns[role] = header_name
        elif name.casefold() in ("", "none"):
            columns[role] = ""
        else:
            errors.append(f"{path} has no column '{name}' for `{role}`.{suggest_name(name, header)}")
    if errors:
        raise InputError(*errors)
    return columns


def parse_id_alleles(ids: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the two alleles that end IDs such as 1:100:A:G, 1-100-A-G or rs1_A_G, or '' for other IDs."""
    groups = pc.extract_regex(pc.ascii_upper(ids), r"\d[:_-](?P<first>[ACGT]+)[:_/>,-](?P<second>[ACGT]+)$")
    return pc.struct_field(groups, "first").fill_null(""), pc.struct_field(groups, "second").fill_null("")


def has_location(columns: Mapping[str, str]) -> bool:
    return "id" in columns or {"chromosome", "position"} <= columns.keys()


def parse_genome_build(text: str) -> str | None:
    """Return the canonical name, such as GRCh37 for hg19, b37 or GRCh37.p13; None if unrecognised."""
    match = re.search(r"(?:grch|hg|b|ncbi|build ?)(\d\d)", text.lower())
    return _BUILDS_BY_VERSION.get(match[1]) if match else None

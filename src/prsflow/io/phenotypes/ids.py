"""Sample IDs: detection of the ID column, ID lists, and diagnosis of IDs that do not match."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Mask
from prsflow.core.errors import InputError
from prsflow.domain.settings import SampleFilter
from prsflow.io.tables.cells import match_pattern, to_string_array, unescape_formulas
from prsflow.io.tables.dialect import WHITESPACE, EmptyTableError, detect_dialect, split_line
from prsflow.io.tables.reading import read_columns
from prsflow.io.tables.streams import read_text
from prsflow.io.tables.text import normalize_column_name

REMOVED, NOT_KEPT, NOT_IN_TABLES = "removed", "not in keep list", "not in the sample tables"
WITHDRAWN = "withdrawn (negative ID)"
# In order of preference.
ID_NAMES = (
    *("iid", "sampleid", "eid", "feid", "participanteid", "personid", "participantid", "subjectid"),
    *("individualid", "patientid", "finngenid", "id", "sample", "samplename", "subject", "participant"),
    *("individual", "indid", "subjid"),
)
REFORMATTED_ID_HINT = (
    "IDs are matched as text: restore the leading zeros or the letter case that one file has lost."
)
FAMILY_ID_NAMES = ("fid", "familyid", "famid")


def find_column(names: Sequence[str], choices: Sequence[str]) -> str | None:
    """Return the name that matches the earliest of `choices`, ignoring case and word separators."""
    names_by_key = {_get_name_key(name): name for name in reversed(names)}
    return next(filter(None, (names_by_key.get(_get_name_key(choice)) for choice in choices)), None)


@lru_cache(maxsize=1024)
def _get_name_key(name: str) -> str:
    return normalize_column_name(name).replace("_", "")


def is_id_name(name: str, id_column: str | None = None) -> bool:
    return _get_name_key(name) in ID_NAMES or (
        id_column is not None and _get_name_key(name) == _get_name_key(id_column)
    )


def find_id_column(names: Sequence[str], id_column: str | None = None) -> str | None:
    if id_column in names:
        return id_column
    if tuple(names[:2]) == ("ID_1", "ID_2"):  # An Oxford .sample file. Elsewhere, ID_2 may be a sample ID.
        return "ID_2"
    return find_column(names, [id_column, *ID_NAMES] if id_column else ID_NAMES)


def read_ids(path: str | Path, id_column: str | None = None, sample_ids: Any = ()) -> set[str]:
    """Read the IDs of a table with a header, or of a headerless list.

    In a headerless list with several columns, the IDs are in the second, as in PLINK's FID and IID, unless
    another column has more than twice as many of `sample_ids`.
    """
    try:
        dialect = detect_dialect(path, lambda name: is_id_name(name, id_column))
    except EmptyTableError:
        return set()
    if name := find_id_column(dialect.column_names, id_column):
        return set(read_columns(path, dialect, [name])[0].to_pylist()) - {""}
    columns = [
        unescape_formulas(to_string_array(cells)) for cells in zip(*_read_headerless_rows(path), strict=False)
    ]
    if len(columns) < 2:
        return {cell for column in columns for cell in column.to_pylist()}
    cohort_ids = to_string_array(sample_ids)
    match_counts = [match_ids(cohort_ids, column).sum() for column in columns]
    index = int(np.argmax(match_counts)) if max(match_counts) > 2 * match_counts[1] else 1
    return set(columns[index].to_pylist()) - {""}


def _read_headerless_rows(path: str | Path) -> list[list[str]]:
    """Read every line as a row, because skipping one as a title could retain a withdrawn sample."""
    text = read_text(path)
    lines = [re.sub(r"(^|\s)#.*", "", line) if "#" in line else line for line in text.splitlines()]
    separator = next(
        (delimiter for delimiter in "\t;," if any(delimiter in line for line in lines[:1000])), WHITESPACE
    )
    rows: list[list[str]] = []
    for line_number, line in enumerate(lines, 1):
        cells = split_line(line.rstrip("\t ;,"), separator)
        if not any(cells):
            continue
        if rows and min(len(cells), 2) != min(len(rows[0]), 2):
            raise InputError(
                f"{path}, line {line_number}: some lines have one cell and some have more. "
                "Write one ID per line, or FID and IID on every line, and start a title or a comment with #."
            )
        rows.append(cells)
    if len(rows) == 1 and len(rows[0]) > 2 and not str(path).endswith(".fam"):
        raise InputError(f"{path} has one line with {len(rows[0])} cells. Give one ID per line.")
    return rows


def match_id_list(path: str | Path, sample_ids: Any, id_column: str | None = None) -> Mask:
    """Return the mask of `sample_ids` listed in `path`. A reformatted ID, such as 7 for 007, is an error."""
    cohort_ids = to_string_array(sample_ids)
    listed_ids = to_string_array(sorted(read_ids(path, id_column, cohort_ids)))
    if pair := find_reformatted_id(listed_ids, cohort_ids):
        raise InputError(f"{path} lists '{pair[0]}', and the cohort has '{pair[1]}'. {REFORMATTED_ID_HINT}")
    listed_mask = match_ids(cohort_ids, listed_ids)
    if not listed_mask.any() and (
        _find_composite_id(cohort_ids, listed_ids) or _find_composite_id(listed_ids, cohort_ids)
    ):
        raise InputError(f"{path} matches no sample. {explain_id_mismatch(cohort_ids, listed_ids)}")
    return listed_mask


def compute_filter_mask(sample_filter: SampleFilter, sample_ids: Any) -> Mask:
    """Return True for each sample that `get_exclusion_reasons` does not exclude."""
    return get_exclusion_reasons(sample_filter, sample_ids) == ""


def get_exclusion_reasons(sample_filter: SampleFilter, sample_ids: Any) -> np.ndarray:
    """Return the reason why `keep`, `remove` or a negative ID excludes each sample, or ''."""
    reasons = np.full(len(sample_ids), "", dtype=object)
    if sample_filter.keep:
        reasons[~match_id_list(sample_filter.keep, sample_ids, sample_filter.id_column)] = NOT_KEPT
    if sample_filter.remove:
        reasons[match_id_list(sample_filter.remove, sample_ids, sample_filter.id_column)] = REMOVED
    # UK Biobank replaces the ID of a withdrawn participant by a negative number. A VCF has it as FID_IID.
    ids = to_string_array(sample_ids)
    negative_mask = match_pattern(ids, r"^(-?\d+_)?-\d+$")
    if negative_mask.any() and match_pattern(ids, r"^(\d+_)?\d+$").any():
        reasons[negative_mask & (reasons != REMOVED)] = WITHDRAWN
    return reasons


def match_ids(ids: pa.Array, other_ids: pa.Array) -> Mask:
    """Return the mask of `ids` that occur in `other_ids`."""
    return pc.is_in(ids, other_ids).to_numpy(zero_copy_only=False)


def find_reformatted_id(left_ids: pa.Array, right_ids: pa.Array) -> tuple[str, str] | None:
    """Return a pair of unmatched IDs that differ only by leading zeros, letter case or a trailing '.0'."""
    left_ids, right_ids = (
        left_ids.filter(~match_ids(left_ids, right_ids)),
        right_ids.filter(~match_ids(right_ids, left_ids)),
    )
    if not len(left_ids) or not len(right_ids):
        return None
    normalized_ids = [
        pc.replace_substring_regex(pc.utf8_lower(ids), r"^0+|[.,]0+$", "") for ids in (left_ids, right_ids)
    ]
    indices = pc.index_in(*normalized_ids)
    matches = left_ids.filter(indices.is_valid())
    return (matches[0].as_py(), right_ids[indices.drop_null()[0].as_py()].as_py()) if len(matches) else None


def _find_composite_id(composite_ids: pa.Array, iids: pa.Array) -> str | None:
    """Return an element of `composite_ids` of the form FID_IID whose IID is in `iids`."""
    composite_ids = composite_ids.filter(pc.match_substring(composite_ids, "_"))
    for prefix in (r"^[^_]*_", r"^[^_]*_[^_]*_", r"^.*_"):
        if matches := composite_ids.filter(
            match_ids(pc.replace_substring_regex(composite_ids, prefix, ""), iids)
        ):
            return str(matches[0])
    return None


def format_examples(values: Collection[Any], max_count: int = 3) -> str:
    quoted = [f"'{str(value)[:60]}'" for value, _ in zip(values, range(max_count), strict=False)]
    return ", ".join(quoted) + (", ..." if len(values) > max_count else "") or "nothing"


def explain_id_mismatch(left_ids: pa.Array, right_ids: pa.Array) -> str:
    """Return the likely cause and the fix for two disjoint sets of IDs."""
    if pair := find_reformatted_id(left_ids, right_ids):
        return f"'{pair[0]}' and '{pair[1]}' appear to be the same sample. {REFORMATTED_ID_HINT}"
    if composite_id := _find_composite_id(left_ids, right_ids) or _find_composite_id(right_ids, left_ids):
        return (
            f"'{composite_id}' looks like FID_IID, as PLINK writes into a VCF, and the other file has "
            "the IID alone. Write the IDs as the genotype file does."
        )
    return "Check that both use the same kind of ID, and that `id_column` names the column that holds it."

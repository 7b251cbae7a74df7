"""Cell values: numbers, missing-value tokens, and the escaping of spreadsheet formulas."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Mask
from prsflow.core.errors import InputError

MISSING_TOKENS = ("", "na", "n/a", "nan", "#na", "#n/a", "<na>", ".", "null", "#null!")
MISSING_NUMBER_TOKENS = (*MISSING_TOKENS, "-", "none")  # In a categorical column, both are levels.
NUMBER_PATTERN = r"[+\-−]?(\d+[.,]?\d*|[.,]\d+)([eE][+\-−]?\d+)?"
FLOAT_PATTERN = rf"^({NUMBER_PATTERN}|(?i:[+-]?(inf|infinity|nan)))$"
AMBIGUOUS_PATTERN = r"^[+\-−]?[1-9]\d{0,2}[.,]\d{3}$"  # The mark may separate decimals or thousands.
DIGIT_GROUP_SPACES = r"[ '’\x{a0}\x{2009}\x{202f}]"
OTHER_MARK = {".": ",", ",": "."}


def to_string_array(values: Any) -> pa.Array:
    """Convert a list, array or Series to one contiguous Arrow string array."""
    strings = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    return strings.cast(pa.string())


def match_pattern(strings: pa.Array, pattern: str) -> Mask:
    return pc.match_substring_regex(strings, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def is_number(cell: str) -> bool:
    return re.fullmatch(NUMBER_PATTERN, cell) is not None


def mask_missing(strings: pa.Array, tokens: tuple[str, ...] = MISSING_TOKENS) -> pa.Array:
    """Replace the cells that equal one of `tokens`, ignoring case, by null."""
    missing_mask = pc.is_in(pc.ascii_lower(strings), pa.array(tokens))
    return pc.if_else(missing_mask, pa.scalar(None, strings.type), strings)


def parse_numbers(strings: Any, location: str, decimal_mark: str | None = None) -> Floats:
    """Parse numbers with either decimal mark and optional thousands separators. Missing is NaN.

    `decimal_mark`, that of the whole table, decides a column whose only marks are like those of 1.300 or
    1,300. `location` is the prefix of errors.
    """
    cells = mask_missing(to_string_array(strings), MISSING_NUMBER_TOKENS)
    with suppress(pa.ArrowInvalid):
        numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        # If points separate thousands, every number was parsed as less than 1,000.
        if decimal_mark == "." or (
            decimal_mark is None and not 100 <= np.fmax.reduce(numbers, initial=0) < 1000
        ):
            return numbers
    cells = _normalize_numbers(cells, location, decimal_mark)
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)


def infer_decimal_mark(cells: pa.Array) -> str | None:
    """Return the decimal mark of the unambiguous numbers in `cells`; None if they show neither or both."""
    examples = _find_decimal_examples(cells)
    return next(iter(examples)) if len(examples) == 1 else None


def _find_decimal_examples(cells: pa.Array) -> dict[str, str]:
    """Return, by decimal mark, a cell that is a number only under that mark."""
    cells = cells.filter(~match_pattern(cells, AMBIGUOUS_PATTERN))
    examples = {}
    for mark in OTHER_MARK:
        plain_mask = match_pattern(cells, f"^{NUMBER_PATTERN}$") & match_pattern(cells, f"[{mark}]")
        if matches := cells.filter(plain_mask | _match_grouped(cells, f"[{OTHER_MARK[mark]}]", mark)):
            examples[mark] = matches[0].as_py()
    return examples


def _match_grouped(cells: pa.Array, separator_pattern: str, decimal_marks: str) -> Mask:
    return match_pattern(
        cells, rf"^[+\-−]?[1-9]\d{{0,2}}({separator_pattern}\d{{3}})+([{decimal_marks}]\d+)?$"
    )


def _normalize_numbers(cells: pa.Array, location: str, table_mark: str | None) -> pa.Array:
    """Rewrite `cells` with decimal points and without thousands separators."""
    cells = mask_missing(pc.utf8_trim_whitespace(cells), MISSING_NUMBER_TOKENS)
    if (space_separator_mask := _match_grouped(cells, DIGIT_GROUP_SPACES, ".,")).any():
        cells = pc.if_else(
            space_separator_mask, pc.replace_substring_regex(cells, DIGIT_GROUP_SPACES, ""), cells
        )
    mark = _select_decimal_mark(cells, location, table_mark)
    grouped_mask = _match_grouped(cells, f"[{OTHER_MARK[mark]}]", mark)
    if invalid_cells := cells.filter(~grouped_mask & ~match_pattern(cells, FLOAT_PATTERN)).drop_null():
        raise InputError(
            f"{location}: '{invalid_cells[0].as_py()[:60]}' is not a number. "
            "Correct it, or leave the cell empty or write NA if the value is missing."
        )
    # 1,234 among numbers such as 0.567 is more likely a mistyped decimal than a thousand.
    decimal_mask = match_pattern(cells, f"[{mark}]")
    if grouped_mask.any() and decimal_mask.any() and not (grouped_mask & decimal_mask).any():
        raise _create_mixed_marks_error(
            location, cells.filter(grouped_mask)[0], cells.filter(decimal_mask)[0]
        )
    cells = pc.replace_substring(pc.replace_substring(cells, OTHER_MARK[mark], ""), mark, ".")
    return pc.replace_substring(cells, "−", "-")


def _select_decimal_mark(cells: pa.Array, location: str, table_mark: str | None) -> str:
    examples = _find_decimal_examples(cells)
    if len(examples) == 2:
        raise _create_mixed_marks_error(location, *examples.values())
    if mark := next(iter(examples), table_mark):
        return mark
    # A point is the default, except in a column such as 502, 1.827, where no other number has decimals.
    ambiguous_cells = cells.filter(match_pattern(cells, AMBIGUOUS_PATTERN))
    if ambiguous_cells and (
        match_pattern(ambiguous_cells, ",").any() or match_pattern(cells, r"^\d{3}$").any()
    ):
        raise InputError(
            f"{location}: the separator in '{ambiguous_cells[0]}' could mark decimals or thousands. "
            "Write the column with decimal points, and no thousands separators."
        )
    return "."


def _create_mixed_marks_error(location: str, first_cell: object, second_cell: object) -> InputError:
    return InputError(
        f"{location} has both '{first_cell}' and '{second_cell}'. "
        "Use one decimal mark, and no thousands separators."
    )


def escape_formulas(strings: pa.Array) -> pa.Array:
    """Prefix ' to text that a spreadsheet would evaluate. `unescape_formulas` is the exact inverse."""
    formula_mask = match_pattern(strings, r"^'*[=@+\-]") & ~match_pattern(
        strings, rf"^({NUMBER_PATTERN}|[+-]|-inf)$"
    )
    return pc.if_else(formula_mask, pc.utf8_replace_slice(strings, 0, 0, "'"), strings)


def unescape_formulas(strings: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(strings, r"^'('*[=@+\-])", r"\1")

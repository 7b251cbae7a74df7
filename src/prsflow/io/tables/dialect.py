"""Detect the separator and the header of a text table from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prsflow.core import limits
from prsflow.core.errors import InputError
from prsflow.io.tables.cells import infer_decimal_mark, is_number, to_string_array, unescape_formulas
from prsflow.io.tables.streams import create_line_length_error, open_binary
from prsflow.io.tables.text import decode_text

WHITESPACE = " "
SEPARATORS = ("\t", ";", ",", WHITESPACE, "|")
PROBE_LINES = 60
PROBE_BYTES = 2**20


class EmptyTableError(InputError):
    """The file has only comments and blank lines, which is valid for an ID list."""


@dataclass(frozen=True)
class TableDialect:
    """The format of a table. The separator `WHITESPACE` denotes any run of spaces and tabs.

    `preamble` holds the lines above the header. Offsets are in bytes of the decompressed file.
    `decimal_mark` is None if the first rows show neither mark, or both.
    """

    column_names: tuple[str, ...]
    separator: str
    preamble: tuple[str, ...]
    header_offset: int
    body_offset: int
    decimal_mark: str | None = None

    @property
    def has_header(self) -> bool:
        return self.body_offset > self.header_offset

    def with_column_names(self, names: Sequence[str]) -> TableDialect:
        """Return the dialect of a table without a header: the detected header line becomes the first row."""
        return replace(self, column_names=tuple(names), body_offset=self.header_offset)


@dataclass(frozen=True)
class _Candidate:
    """One parse of the first lines. The candidate with the highest `rank` is selected."""

    separator: str
    header_index: int
    names: list[str]
    rank: tuple[bool, bool, float]


def detect_dialect(
    path: str | Path, is_expected_name: Callable[[str], bool] = lambda name: False
) -> TableDialect:
    """Return the table's dialect. A line with an expected column name is the preferred header."""
    raw_lines = _read_first_lines(path)
    # One call decodes all lines, so that they have the same encoding.
    lines = decode_text(b"\n".join(line.rstrip(b"\r\n") for line in raw_lines)).split("\n")
    line_indices = _find_table_lines(lines)
    if not line_indices:
        raise EmptyTableError(f"{path} is empty. A header line and one line per row are required.")
    candidates = [
        _parse_candidate(separator, lines, line_indices, is_expected_name) for separator in SEPARATORS
    ]
    single_column = _parse_single_column(lines, line_indices, is_expected_name)
    best = max(filter(None, candidates), key=lambda candidate: candidate.rank, default=single_column)
    header_offset = sum(map(len, raw_lines[: best.header_index]))
    cells = [
        cell
        for index in line_indices
        if index > best.header_index
        for cell in split_line(lines[index], best.separator)
    ]
    return TableDialect(
        column_names=tuple(unescape_formulas(to_string_array(best.names)).to_pylist()),
        separator=best.separator,
        preamble=tuple(line for line in lines[: best.header_index] if line.strip()),
        header_offset=header_offset,
        body_offset=header_offset + len(raw_lines[best.header_index]),
        decimal_mark=infer_decimal_mark(to_string_array(cells)),
    )


def split_line(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == WHITESPACE else [cell.strip() for cell in line.split(separator)]
    line = line.replace("\t", " ").strip() if separator == WHITESPACE else line
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _read_first_lines(path: str | Path) -> list[bytes]:
    """Return all leading comments and up to `PROBE_LINES` data lines."""
    lines: list[bytes] = []
    data_line_count = byte_count = 0
    # Latin-1 maps bytes to characters one to one; the wrapper splits lines at CR as well as at LF.
    with io.TextIOWrapper(open_binary(path), encoding="latin-1", newline="") as file:
        while data_line_count < PROBE_LINES and (byte_count < PROBE_BYTES or data_line_count < 8):
            line = file.readline(limits.MAX_LINE_BYTES + 1).encode("latin-1")
            if not line:
                break
            if b"\0" in line:
                raise InputError(
                    f"{path} has NUL bytes, so it is not a text table. Save it as CSV UTF-8, TSV or .xlsx."
                )
            if len(line) > limits.MAX_LINE_BYTES:
                raise create_line_length_error(path)
            lines.append(line)
            byte_count += len(line)
            data_line_count += bool(line.strip(b"\r\n\t ,;") and not line.startswith(b"#"))
            if len(lines) > limits.MAX_PREAMBLE_LINES or byte_count > 16 * limits.MAX_LINE_BYTES:
                raise InputError(f"{path} starts with too many comments or blank lines. Remove them.")
    return lines


def _find_table_lines(lines: Sequence[str]) -> list[int]:
    """Return the indices of lines that are neither blank nor comments. `#IID` and `#CHROM` start headers."""
    nonblank_indices = [index for index, line in enumerate(lines) if line.strip('\t ,;"')]
    data_indices = [index for index in nonblank_indices if not lines[index].startswith("#")]
    comment_indices = [index for index in nonblank_indices if not data_indices or index < data_indices[0]]
    is_header = comment_indices and re.match(r"#[^#\s=,;]+([\s,;]|$)", lines[comment_indices[-1]])
    return comment_indices[-1:] + data_indices if is_header else data_indices


def _parse_single_column(
    lines: Sequence[str], line_indices: Sequence[int], is_expected_name: Callable[[str], bool]
) -> _Candidate:
    word_index = next((index for index in line_indices if " " not in lines[index].strip()), line_indices[0])
    header_index = word_index if is_expected_name(lines[word_index].strip(' "')) else line_indices[0]
    return _Candidate("\t", header_index, split_line(lines[header_index], "\t"), (False, False, 0))


def _parse_candidate(
    separator: str, lines: Sequence[str], line_indices: Sequence[int], is_expected_name: Callable[[str], bool]
) -> _Candidate | None:
    rows = {index: split_line(lines[index], separator) for index in line_indices}
    column_count = Counter(len(rows[index]) for index in reversed(line_indices)).most_common(1)[0][0]
    if column_count < 2:
        return None
    header_index = _find_header_index(rows, column_count, is_expected_name)
    names = rows[header_index]
    body_indices = [index for index in line_indices if index > header_index]
    if len(names) == column_count - 1 and body_indices:
        if not any(
            rows[index][-1] for index in body_indices
        ):  # Only the data rows have a trailing separator.
            names = [*names, ""]
        elif separator != "," and _has_row_names([lines[index] for index in body_indices], separator):
            names = ["", *names]
    # A title can split at its spaces into as many cells as a row has, so tabs get a bonus.
    consistency = sum(len(row) == column_count for row in rows.values()) + 1.5 * (separator == "\t")
    rank = (any(map(is_expected_name, names)), not any(map(is_number, names)), consistency)
    return _Candidate(separator, header_index, names, rank)


def _find_header_index(
    rows: dict[int, list[str]], column_count: int, is_expected_name: Callable[[str], bool]
) -> int:
    """Return the index of the first line that fills most columns, which excludes a padded title."""
    cell_counts = {index: 1 + sum(map(bool, row[1:])) for index, row in rows.items()}
    max_cell_count = max(cell_counts[index] for index, row in rows.items() if len(row) == column_count)
    wide_indices = [index for index in rows if cell_counts[index] > 0.6 * max_cell_count]
    first_index = next(index for index in wide_indices if len(rows[index]) == column_count)
    for index in wide_indices:
        if (index >= first_index or len(rows[index]) >= column_count - 1) and any(
            map(is_expected_name, rows[index])
        ):
            return index
    # Prefer a header of the wrong width to a numeric row, so that the reader reports the mismatch.
    preceding_indices = [
        index for index in wide_indices if index < first_index and not any(map(is_number, rows[index]))
    ]
    return (
        preceding_indices[-1] if preceding_indices and any(map(is_number, rows[first_index])) else first_index
    )


def _has_row_names(body_lines: Sequence[str], separator: str) -> bool:
    """Detect R's write.table: each row starts with a quoted or sequential name that has no header cell."""
    first_cells = [split_line(line, separator)[0] for line in body_lines]
    is_sequential = first_cells == [str(index + 1) for index in range(len(body_lines))]
    return is_sequential or all(line[0] == '"' for line in body_lines)

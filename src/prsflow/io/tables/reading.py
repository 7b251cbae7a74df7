"""Read the columns of a table as text, in batches."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from prsflow.core import limits
from prsflow.core.errors import InputError, suggest_name
from prsflow.io.tables.cells import unescape_formulas
from prsflow.io.tables.dialect import WHITESPACE, TableDialect, detect_dialect
from prsflow.io.tables.streams import create_line_length_error, open_binary
from prsflow.io.tables.text import decode_text

BLOCK_BYTES = 4 * 2**20
MAX_LINES_IN_CELL = 200
# For `read_columns`, which holds its result in memory.
MAX_TABLE_ROWS = 10_000_000
MAX_COLUMN_BYTES = 256 * 2**20
MAX_TABLE_BYTES = 4 * 2**30


def read_text_table(path: str | Path) -> pd.DataFrame:
    """Read every named column of a table or workbook as text. An empty cell is ''."""
    dialect = detect_dialect(path)
    return read_columns(path, dialect, [name for name in dialect.column_names if name]).to_pandas()


def read_columns(path: str | Path, dialect: TableDialect, names: Sequence[str]) -> pa.Table:
    """Read the columns `names` in full. The size limits are checked after every batch."""
    max_byte_count = min(MAX_TABLE_BYTES, MAX_COLUMN_BYTES * len(names))
    batches, row_count, byte_count = [], 0, 0
    for batch in read_batches(path, dialect, names):
        row_count, byte_count = row_count + batch.num_rows, byte_count + batch.nbytes
        if row_count > MAX_TABLE_ROWS or byte_count > max_byte_count:
            raise InputError(
                f"{path} exceeds the limit of {MAX_TABLE_ROWS:,} rows, or of {max_byte_count:,} bytes in the "
                f"{len(names)} columns that are read. Check that it has one row per sample."
            )
        batches.append(batch)
    return pa.Table.from_batches(batches, pa.schema([(name, pa.string()) for name in names]))


def read_batches(path: str | Path, dialect: TableDialect, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` as trimmed, non-null text. Rows that are empty in all of them are skipped."""
    column_indices = [_get_column_index(path, dialect, name) for name in names]
    for offset, block in _iter_blocks(path, dialect.body_offset):
        if not block.isascii():
            block = decode_text(block).encode()
        try:
            columns = _parse_regular(block, dialect, column_indices)
        except pa.ArrowInvalid:
            columns = _parse_irregular(block, dialect, column_indices, path, offset)
        batch = _drop_non_data_rows(pa.record_batch(_clean_cells(columns, block), names=list(names)), dialect)
        if batch.num_rows:
            yield batch


def _get_column_index(path: str | Path, dialect: TableDialect, name: str) -> int:
    if name not in dialect.column_names:
        raise InputError(f"{path} has no column '{name}'.{suggest_name(name, dialect.column_names)}")
    if dialect.column_names.count(name) > 1:
        raise InputError(
            f"{path} has {dialect.column_names.count(name)} columns named '{name}'. Rename or remove one."
        )
    return dialect.column_names.index(name)


def _iter_blocks(path: str | Path, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the byte offset and the content of blocks of complete rows, starting at `offset`."""
    with open_binary(path) as file:
        file.read(offset)
        remainder = b""
        while chunk := file.read(BLOCK_BYTES):
            data = remainder + chunk
            end = _find_last_row_end(data) if len(chunk) == BLOCK_BYTES else len(data)
            if end:
                yield offset, data[:end]
            offset, remainder = offset + end, data[end:]
            if len(remainder) > limits.MAX_LINE_BYTES:
                raise create_line_length_error(path)
        if remainder:
            yield offset, remainder


def _find_last_row_end(data: bytes) -> int:
    """Return the offset after the last line break that is not inside a quoted cell."""
    newline = b"\n" if b"\n" in data else b"\r"
    end = last_line_end = data.rfind(newline) + 1
    quote_count = data.count(b'"', 0, end) if b'"' in data else 0
    for _ in range(MAX_LINES_IN_CELL):
        if quote_count % 2 == 0:
            return end
        previous_end = data.rfind(newline, 0, end - 1) + 1
        end, quote_count = previous_end, quote_count - data.count(b'"', previous_end, end)
    return last_line_end  # The unpaired quote is literal, such as an inch mark.


def _parse_regular(block: bytes, dialect: TableDialect, column_indices: Sequence[int]) -> list[pa.Array]:
    """Parse with Arrow, which is fast but requires every row to have as many cells as the header."""
    has_quotes = b'"' in block
    if has_quotes and (dialect.separator == WHITESPACE or block.count(b'"') % 2):
        raise pa.ArrowInvalid("Unpaired or whitespace-delimited quotes require the csv module.")
    labels = [str(index) for index in range(len(dialect.column_names))]
    selected_labels = [labels[index] for index in column_indices]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(_normalize_whitespace(block) if dialect.separator == WHITESPACE else block),
        pyarrow.csv.ReadOptions(column_names=labels, use_threads=False, block_size=len(block) + 1),
        pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=has_quotes),
        pyarrow.csv.ConvertOptions(
            include_columns=selected_labels, column_types=dict.fromkeys(selected_labels, pa.string())
        ),
    )
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
    ]


def _normalize_whitespace(block: bytes) -> np.ndarray:
    """Return the block with one space between cells and none at either end of a line."""
    text = np.frombuffer(b"\n" + block.replace(b"\t", b" ") + b"\n", np.uint8)
    text = text[:-1][(text[:-1] != ord(" ")) | (text[1:] > ord(" "))]
    return text[1:][(text[1:] != ord(" ")) | (text[:-1] > ord(" "))]


def _parse_irregular(
    block: bytes, dialect: TableDialect, column_indices: Sequence[int], path: str | Path, offset: int
) -> list[pa.Array]:
    """Parse with the csv module, skipping comments, allowing trailing separators and locating errors."""
    lines: Iterator[str] = io.StringIO(block.decode(), newline="")
    if dialect.separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=dialect.separator, skipinitialspace=True, strict=True)
    rows, line_count = [], 0
    try:
        for row in reader:
            if cells := _select_cells(row, dialect, column_indices):
                rows.append(cells)
            line_count = reader.line_num
    except csv.Error as error:
        cause = "a quotation mark is not closed, or has text after it. Correct or remove it."
        raise InputError(f"{path}, line {_find_line_number(path, offset) + line_count}: {cause}") from error
    except InputError as error:
        raise InputError(f"{path}, line {_find_line_number(path, offset) + line_count}: {error}") from error
    return [pa.array([row[column] for row in rows], pa.string()) for column in range(len(column_indices))]


def _select_cells(row: list[str], dialect: TableDialect, column_indices: Sequence[int]) -> list[str]:
    column_count = len(dialect.column_names)
    if not "".join(row).strip() or (len(row) != column_count and row[0].startswith("#")):
        return []
    if any(dialect.column_names[len(row) :]) or "".join(row[column_count:]).strip():
        raise InputError(
            f"the header has {column_count} cells and this row has {len(row)}. "
            "Write one cell per column, with NA for a missing value, and remove any notes below the table."
        )
    return [row[index] if index < len(row) else "" for index in column_indices]


def _find_line_number(path: str | Path, offset: int) -> int:
    line_number = 1
    for start, block in _iter_blocks(path, 0):
        if start >= offset:
            break
        line_number += len(block[: offset - start].splitlines())
    return line_number


def _clean_cells(columns: list[pa.Array], block: bytes) -> list[pa.Array]:
    if b" " in block or not block.isascii():
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
    return [unescape_formulas(column) for column in columns] if b"'" in block else columns


def _drop_non_data_rows(batch: pa.RecordBatch, dialect: TableDialect) -> pa.RecordBatch:
    """Drop empty rows, and the headers that recur in concatenated files."""
    # A single cell may equal its column name.
    has_repeatable_header = dialect.has_header and batch.num_columns > 1
    non_data_rows = [[""] * batch.num_columns, *([batch.schema.names] if has_repeatable_header else [])]
    for row in non_data_rows:
        drop_mask = pc.equal(batch.column(0), row[0])
        if drop_mask.true_count:
            for column, cell in zip(batch.columns, row, strict=True):
                drop_mask = pc.and_(drop_mask, pc.equal(column, cell))
            batch = batch.filter(pc.invert(drop_mask))
    return batch

"""Tokenize the whitespace-delimited files that accompany genotypes: .bim, .fam, .pvar, .psam, .sample."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.core.limits import MAX_LINE_BYTES
from prsflow.io.tables.streams import open_binary
from prsflow.io.tables.text import decode_text

ColumnLocator = Callable[[list[str]], tuple[Mapping[str, int], bool]]
"""Maps a file's first line to the index of each column to read, and to whether that line is a header."""

_CHUNK_BYTES = 4 * 2**20
_HEADER = r"^#(FID|IID|CHROM)(\s|$)"  # In PLINK 2's files, any earlier line that starts with # is a comment.


def read_columns(path: Path, locate_columns: ColumnLocator) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of the located columns as text. Blank lines and lines that start with ## are skipped."""
    column_indices, expected_width, has_header, row_count = None, 0, False, 0
    for lines, line_numbers in _iter_line_batches(path):
        fields = pc.ascii_split_whitespace(lines)
        if column_indices is None:
            column_indices, has_header = locate_columns(fields[0].as_py())
            expected_width = len(fields[0])
            fields, line_numbers = fields[int(has_header) :], line_numbers[int(has_header) :]
        # Under a header, trailing columns may contain spaces. Without one, a space shifts the columns read.
        widths = np.diff(fields.offsets)
        invalid_mask = widths < expected_width if has_header else widths != expected_width
        if invalid_mask.any():
            row = invalid_mask.argmax()
            raise InputError(
                f"{path}, line {line_numbers[row]}: {widths[row]} columns, but the first line has "
                f"{expected_width}. The file is truncated, or a value is empty or contains a space. "
                "Correct that line."
            )
        starts = fields.offsets.to_numpy()[:-1]
        row_count += len(starts)
        yield {name: fields.values.take(starts + index) for name, index in column_indices.items()}
    if not row_count:
        raise InputError(f"{path} has no rows. Copy or export it again.")


def decode_fields(fields: list[bytes]) -> list[str]:
    """Decode `fields` together, so that the detection of their encoding sees all of them."""
    data = b"\n".join(field.replace(b"\n", b" ") for field in fields)
    return (data.decode() if data.isascii() else decode_text(data)).split("\n") if fields else []


def count_rows(path: Path) -> int:
    return sum(len(lines) for lines, _ in _iter_line_batches(path))


def _iter_line_batches(path: Path) -> Iterator[tuple[pa.Array, Integers]]:
    """Yield batches of data lines, with their line numbers."""
    first_line_number, in_preamble = 1, path.name.removesuffix(".zst").endswith((".psam", ".pvar"))
    with open_binary(path) as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline(MAX_LINE_BYTES):
            text = pa.array([decode_text(chunk)], pa.large_string())
            lines = pc.ascii_trim_whitespace(pc.split_pattern(text, "\n").flatten())
            keep_mask = pc.and_not(pc.not_equal(lines, ""), pc.starts_with(lines, "##"))
            if in_preamble:
                is_comment = pc.and_not(
                    pc.starts_with(lines, "#"), pc.match_substring_regex(lines, _HEADER, ignore_case=True)
                )
                has_started = np.logical_or.accumulate(np.asarray(pc.and_not(keep_mask, is_comment)))
                keep_mask, in_preamble = pc.and_(keep_mask, pa.array(has_started)), not has_started[-1]
            if keep_mask.true_count:
                yield lines.filter(keep_mask), first_line_number + np.flatnonzero(keep_mask)
            first_line_number += len(lines) - 1

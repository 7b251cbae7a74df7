"""Write TSV files atomically and deterministically."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip

from prsflow.core.arrays import Floats
from prsflow.core.files import open_atomic
from prsflow.core.parallel import map_ordered
from prsflow.io.tables.cells import escape_formulas, match_pattern, to_string_array

CHUNK_CELLS = 2**18
POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # All that are exact in float64.
SPECIAL_BYTES = [bytes([byte]) for byte in b'=@+-"\t\r\n']


def write_table(
    frame: pd.DataFrame,
    path: str | Path,
    *,
    preamble: str = "",
    digits: int = 10,
    missing: str = "NA",
    threads: int = 1,
) -> None:
    """Write tab-separated text, gzipped if `path` ends in .gz, with floats to `digits` significant digits."""
    columns = [_to_arrow_array(column) for _, column in frame.items()]
    chunk_row_count = max(2048, CHUNK_CELLS // max(len(columns), 1))
    header = "\t".join(_escape_text(to_string_array([str(name) for name in frame.columns])).to_pylist())
    leading_text = (preamble.removesuffix("\n") + "\n" if preamble else "") + header + "\n"

    def compress_chunk(data: bytes | pa.Buffer) -> bytes | pa.Buffer:
        return igzip.compress(data, compresslevel=1, mtime=0) if str(path).endswith(".gz") else data

    def format_chunk(start: int) -> bytes | pa.Buffer:
        return compress_chunk(
            _join_rows(
                [_format_cells(column.slice(start, chunk_row_count), digits) for column in columns], missing
            )
        )

    with open_atomic(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(compress_chunk(leading_text.encode()))
        file.writelines(map_ordered(format_chunk, range(0, len(frame), chunk_row_count), threads))


def _to_arrow_array(column: pd.Series) -> pa.Array:
    try:
        array = pa.array(column, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # Objects of mixed types.
        array = pa.array(column.astype("str"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _format_cells(column: pa.Array, digits: int) -> pa.Array:
    if pa.types.is_floating(column.type):
        return _format_floats(column.cast(pa.float64()).to_numpy(zero_copy_only=False), digits)
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    return _escape_text(to_string_array(column))


def _format_floats(values: Floats, digits: int) -> pa.Array:
    """Round to `digits` significant digits, never the integer part, and format as the shortest exact text."""
    if digits > 15:
        return pa.array(values, from_pandas=True).cast(pa.string())
    magnitudes = np.where(np.isfinite(values) & (values != 0), np.abs(values), 1.0)
    decimal_counts = np.maximum(digits - 1 - np.floor(np.log10(magnitudes)).astype(np.int64), 0)
    scale = POWERS_OF_TEN.take(decimal_counts, mode="clip")
    rounded = np.rint(values * scale) / scale + 0.0  # Adding zero turns -0 into 0.
    tiny_mask = decimal_counts >= len(POWERS_OF_TEN)
    if tiny_mask.any():
        rounded[tiny_mask] = _round_tiny_values(values[tiny_mask], decimal_counts[tiny_mask])
    return pa.array(rounded, from_pandas=True).cast(pa.string())


def _round_tiny_values(values: Floats, decimal_counts: np.ndarray) -> Floats:
    """Round by parsing text such as '123e-45', because powers of ten above 1e22 are inexact in float64."""
    significands = np.rint(values * POWERS_OF_TEN[22] ** 2 * 10.0 ** (decimal_counts - 44)).astype(np.int64)
    text = pc.binary_join_element_wise(to_string_array(significands), to_string_array(-decimal_counts), "e")
    return text.cast(pa.float64()).to_numpy()


def _escape_text(strings: pa.Array) -> pa.Array:
    content = _get_data_buffer(strings).to_pybytes()
    if not any(special in content for special in SPECIAL_BYTES):
        return strings
    strings = escape_formulas(strings)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(strings, '"', '""'), '"', "")
    return pc.if_else(match_pattern(strings, r'["\t\r\n]'), quoted, strings)


def _join_rows(cells: Sequence[pa.Array], missing: str) -> pa.Buffer:
    options = pc.JoinOptions("replace", missing)
    last_column = pc.binary_join_element_wise(cells[-1], "", "\n", options=options)
    return _get_data_buffer(pc.binary_join_element_wise(*cells[:-1], last_column, "\t", options=options))


def _get_data_buffer(strings: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of `strings`, as a view of Arrow's data buffer."""
    _, offsets, data = strings.buffers()
    if not len(strings) or data is None:
        return pa.py_buffer(b"")
    bounds = np.frombuffer(offsets, np.int32, count=strings.offset + len(strings) + 1)
    return data[int(bounds[strings.offset]) : int(bounds[-1])]

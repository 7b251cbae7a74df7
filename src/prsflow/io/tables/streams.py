"""Open plain files, compressed files and workbooks as byte streams, within the size limits."""

import codecs
import csv
import io
import re
import zipfile
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from isal import igzip, isal_zlib

from prsflow.core import limits
from prsflow.core.errors import InputError
from prsflow.io.tables.text import decode_text

GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_TEXT_BYTES = 256 * 2**20  # For a file that is held in memory in full.
MAX_SHEET_CELLS = 50_000_000


def open_binary(path: str | Path) -> BinaryIO:
    """Open a plain, gzip, bgzip or zstd file as bytes in an ASCII-compatible encoding, for `decode_text`.

    A workbook is read as the TSV of its first data sheet.
    """
    file = _open_decompressed(Path(path))
    with ExitStack() as stack:
        stack.enter_context(file)
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return io.BytesIO(_read_limited_text(file, path).encode())
        stack.pop_all()
    return file


def read_text(path: str | Path) -> str:
    """Return the decoded content of a file of at most `MAX_TEXT_BYTES`, such as a list of IDs."""
    with _open_decompressed(Path(path)) as file:
        return _read_limited_text(file, path)


def _read_limited_text(file: BinaryIO, path: str | Path) -> str:
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} exceeds {MAX_TEXT_BYTES:,} bytes, the limit for a list or a UTF-16 file. "
            "Save it as a UTF-8 table with a header."
        )
    return decode_text(data)


def _open_decompressed(path: Path) -> io.BufferedReader[Any]:
    magic = _read_magic_bytes(path)
    if magic.startswith(GZIP_MAGIC):
        return io.BufferedReader(_DecompressedStream(igzip.open(path), path))
    if magic == ZSTD_MAGIC:
        return io.BufferedReader(_DecompressedStream(pa.input_stream(path, compression="zstd"), path))
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return io.BufferedReader(io.BytesIO(_read_workbook(path)))
    return path.open("rb")


def create_line_length_error(path: str | Path) -> InputError:
    return InputError(
        f"{path} has a line longer than the limit of {limits.MAX_LINE_BYTES:,} bytes. "
        "Check that it is a text table with one row per line."
    )


def _read_magic_bytes(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path: a relative path starts at {Path.cwd()}.")
    if not path.is_file():
        raise InputError(
            f"{path} is a {'directory' if path.is_dir() else 'pipe or device'}. Specify a regular file."
        )
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


class _DecompressedStream(io.RawIOBase):
    """A decompressing stream whose errors name the file."""

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path, self._byte_count = stream, path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            byte_count: int = self._stream.readinto(buffer)
        except (EOFError, OSError, isal_zlib.IsalError) as error:  # type: ignore[misc]
            raise InputError(
                f"{self._path} is truncated or corrupt ({error}). Copy or download it again."
            ) from error
        self._byte_count += byte_count
        if self._byte_count > limits.MAX_DECOMPRESSED_BYTES:
            raise InputError(
                f"{self._path} decompresses to more than {limits.MAX_DECOMPRESSED_BYTES:,} bytes. "
                "Remove unused rows and columns."
            )
        return byte_count

    def close(self) -> None:
        self._stream.close()
        super().close()


def _read_workbook(path: Path) -> bytes:
    """Return the first visible sheet with several rows and columns, which skips a cover sheet, as TSV."""
    from python_calamine import CalamineError

    try:
        return _convert_first_sheet(path.resolve(), path.stat().st_mtime_ns)
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it as CSV.") from error


@lru_cache(maxsize=4)  # A table is opened once for its header and once for its rows.
def _convert_first_sheet(path: Path, mtime_ns: int) -> bytes:
    """`mtime_ns` is only part of the cache key."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    _validate_workbook_size(path)
    text = io.StringIO()
    with CalamineWorkbook.from_path(path) as workbook:
        sheet_names = [
            sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
        ]
        sheets = (
            workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(preserve_errors=True)
            for name in sheet_names
        )
        rows = max(sheets, key=lambda rows: (len(rows) > 1 and len(rows[0]) > 1, bool(rows)), default=[])
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        map(_restore_integer, row) for row in rows
    )
    return text.getvalue().encode()


def _restore_integer(cell: object) -> object:
    """Convert an integral float to int: workbooks store the ID 1001 as 1001.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _validate_workbook_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path} decompresses to more than {limits.MAX_WORKBOOK_BYTES:,} bytes, the workbook limit. "
                "Save the sheet as CSV."
            )
        for name in archive.namelist():
            if "worksheets/" in name and _count_sheet_cells(archive, name) > MAX_SHEET_CELLS:
                raise InputError(
                    f"{path}: {name} spans more than {MAX_SHEET_CELLS:,} cells. "
                    "Delete any values far outside the table, or save the sheet as CSV."
                )


def _count_sheet_cells(archive: zipfile.ZipFile, name: str) -> int:
    """Return the area from A1 to the last non-empty cell, all of which the workbook parser allocates."""
    row_count = column_count = 0
    with archive.open(name) as file:
        suffix = b""
        while chunk := file.read(2**22):
            references = re.findall(rb'c r="([A-Z]{1,3})(\d{1,10})"[^<>/]*>', suffix + chunk)
            row_count = max([row_count, *(int(row) for _, row in references)])
            for letters in {letters for letters, _ in references}:
                column = sum(26**power * (letter - 64) for power, letter in enumerate(letters[::-1]))
                column_count = max(column_count, column)
            suffix = chunk[-256:]
    return row_count * column_count

"""Read a text file as chunks of complete lines, and read single lines again by their offset.

The file is plain, gzip or BGZF. BGZF is a series of gzip members that state their own size, so its chunks are
decompressed in parallel and any line is reached by decompressing one block. Chunk boundaries depend only on
the file. An offset counts decompressed bytes unless it is called compressed.
"""

import io
import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from isal import igzip, isal_zlib

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.core.parallel import map_ordered
from prsflow.io.tables.streams import GZIP_MAGIC

EOF_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_HEADER_BYTES = 18
_MAX_BLOCK_BYTES = 2**16
_BUFFER_BYTES = 2**20


class TextChunk(NamedTuple):
    """`text` starts at `offset`, and its lines are those after its first newline.

    It ends in a newline. If `is_truncated`, its last line exceeded the length limit and was cut.
    """

    offset: int
    text: bytes
    is_truncated: bool


def is_block_header(data: bytes) -> bool:
    return len(data) >= _HEADER_BYTES and data[:4] == EOF_BLOCK[:4] and data[12:14] == b"BC"


def iter_lines(path: Path, max_line_bytes: int) -> Generator[bytes]:
    """A line above the length limit is split."""
    with _open_decompressed(path) as file:
        yield from iter(partial(file.readline, max_line_bytes), b"")


class TextFile:
    def __init__(self, path: Path, max_line_bytes: int, chunk_bytes: int) -> None:
        self._path, self._max_line_bytes, self._chunk_bytes = path, max_line_bytes, chunk_bytes
        # The points at which decompression can start. `map_chunks` adds one per block.
        self._block_offsets, self._compressed_offsets = array("q", [0]), array("q", [0])

    def map_chunks[Result](
        self, function: Callable[[TextChunk], Result], start: int, threads: int
    ) -> Iterator[Result]:
        """Yield `function` of each chunk, in order, for the lines from offset `start`, which is above 0."""
        return map_ordered(lambda load: function(load()), self._iter_loaders(start - 1), threads)

    def iter_lines_at(self, offsets: Integers) -> Iterator[bytes]:
        """Yield the lines at the ascending `offsets`, which `map_chunks` must have passed."""
        with ExitStack() as stack:
            origin, read_offset = 0, -1
            for offset in offsets.tolist():
                block_index = bisect_right(self._block_offsets, offset) - 1
                if self._block_offsets[block_index] > read_offset:
                    stack.close()
                    origin = self._block_offsets[block_index]
                    file = stack.enter_context(
                        _open_decompressed(self._path, self._compressed_offsets[block_index])
                    )
                file.seek(offset - origin)
                line = file.readline()
                read_offset = offset + len(line)
                yield line

    def _iter_loaders(self, start: int) -> Iterator[Callable[[], TextChunk]]:
        """BGZF blocks are left to the loaders. Whatever follows them is decompressed here, sequentially."""
        del self._block_offsets[1:], self._compressed_offsets[1:]
        with _translate_errors(self._path), self._path.open("rb", buffering=_BUFFER_BYTES) as file:
            offset = 0
            while blocks := self._read_blocks(file):
                stop, compressed_stop = self._block_offsets[-1], self._compressed_offsets[-1]
                if stop > start:
                    yield partial(self._decompress_blocks, blocks, start, offset, stop, compressed_stop)
                offset = stop
        with _open_decompressed(self._path, self._compressed_offsets[-1]) as file:
            offset += file.seek(max(start - offset, 0))
            prefix = b""
            while body := file.read(self._chunk_bytes):
                chunk = self._complete_chunk(offset, [prefix, body], file)
                yield partial(TextChunk, *chunk)
                offset, prefix = offset + len(chunk.text) - 1, b"\n"

    def _read_blocks(self, file: BinaryIO) -> bytes:
        """Return the next chunk's blocks, still compressed, and record where each ends."""
        pieces = []
        for _ in range(max(self._chunk_bytes // _MAX_BLOCK_BYTES, 1)):
            if not is_block_header(header := file.read(_HEADER_BYTES)):
                file.seek(self._compressed_offsets[-1])
                break
            compressed_size = int.from_bytes(header[-2:], "little") + 1
            body = file.read(max(compressed_size - _HEADER_BYTES, 0))
            (size,) = struct.unpack("<I", body[-4:])
            if len(header) + len(body) != compressed_size or size > _MAX_BLOCK_BYTES:
                raise EOFError
            pieces += [header, body]
            self._block_offsets.append(self._block_offsets[-1] + size)
            self._compressed_offsets.append(self._compressed_offsets[-1] + compressed_size)
        return b"".join(pieces)

    def _decompress_blocks(
        self, blocks: bytes, start: int, offset: int, stop: int, compressed_stop: int
    ) -> TextChunk:
        """`blocks` spans `offset` to `stop`. What precedes `start` is omitted."""
        with _open_decompressed(self._path, compressed_stop) as remainder:
            with igzip.open(io.BytesIO(blocks)) as file:
                body = file.read(stop - offset + 1)  # Reaching the end verifies the last checksum.
            if len(body) != stop - offset:
                raise EOFError
            body = body[max(start - offset, 0) :]
            if b"\n" not in body:  # It is inside a line of an earlier chunk.
                return TextChunk(stop, b"\n", False)
            return self._complete_chunk(max(start, offset), [body], remainder)

    def _complete_chunk(self, offset: int, pieces: list[bytes], remainder: BinaryIO) -> TextChunk:
        tail = remainder.readline(self._max_line_bytes)
        terminator = b"" if tail.endswith(b"\n") else b"\n"
        # Unlike concatenation, a large join releases the GIL.
        text = b"".join([*pieces, tail, terminator])
        return TextChunk(offset, text, bool(terminator) and len(tail) == self._max_line_bytes)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, struct.error, isal_zlib.error) as error:  # type: ignore[misc]
        raise InputError(f"{path} cannot be read: it is truncated or corrupt. Copy it again.") from error


@contextmanager
def _open_decompressed(path: Path, compressed_offset: int = 0) -> Iterator[BinaryIO]:
    """Open the stream that starts with the gzip member at `compressed_offset`. Only seek forward in it."""
    with _translate_errors(path), path.open("rb") as file:
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        file.seek(compressed_offset)
        with igzip.open(file) if is_gzip else file as stream:
            yield stream

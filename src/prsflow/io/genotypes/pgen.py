"""PLINK 2 filesets: .pgen, .pvar or .pvar.zst, and .psam. pgenlib decodes the records, without the GIL."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pgenlib

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.domain.genome import summarize_chromosomes
from prsflow.domain.genotypes.blocks import Block, Calls, Dosages, count_padded_bytes
from prsflow.io.genotypes.kernels import pack_counts, quantize_dosages
from prsflow.io.genotypes.paths import get_sidecar_paths
from prsflow.io.genotypes.samples import read_plink_samples
from prsflow.io.genotypes.variants import GenotypeFile, get_site_indices, read_plink_variants

_MAGIC = b"\x6c\x1b"
_DOSAGE_BYTES_BY_MODE = {0x02: 0, 0x03: 2, 0x04: 4}
_INDEXED_MODES = (0x10, 0x11, 0x30, 0x31)
_SEPARATE_INDEX_MODES = (b"\x20", b"\x21")
_SITES_PER_BLOCK = 2**16
_DOSAGE_TRACK = 0x60
_BUFFER_VALUES = 2**17


@dataclass(frozen=True)
class _Header:
    site_count: int
    sample_count: int
    has_dosages: bool
    min_file_size: int


def read_samples(path: Path) -> pd.DataFrame:
    return read_plink_samples(get_sidecar_paths(path)[1])


def validate_file(path: Path, sample_count: int) -> None:
    _validate_header(path, _read_header(path), sample_count)


def open_file(path: Path) -> GenotypeFile:
    pvar_path = get_sidecar_paths(path)[0]
    samples, variants = read_samples(path), read_plink_variants(pvar_path)
    header, site_indices = _read_header(path), get_site_indices(variants)
    _validate_header(path, header, len(samples))
    _validate_count(path, pvar_path, "variants", header.site_count, site_indices[-1] + 1)
    allele_indices = variants["allele_index"].to_numpy(np.uint8)
    reader = PgenReader(
        path, len(samples), header.has_dosages, site_indices.astype(np.uint32), allele_indices
    )
    return GenotypeFile(path, samples, variants, reader, summarize_chromosomes(variants))


@dataclass(frozen=True)
class PgenReader:
    """Variant i is allele `allele_indices[i]` of record `site_indices[i]`."""

    path: Path
    sample_count: int
    has_dosages: bool
    site_indices: Integers
    allele_indices: Integers
    handle_pool: list[Any] = field(default_factory=list, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"handle_pool": []}

    def read(self, variant_indices: Integers) -> Block:
        if self.has_dosages:
            values = np.empty((len(variant_indices), self.sample_count), np.uint16)
            for batch, dosages in self._iter_batches(variant_indices, "read_dosages_list", np.float32):
                quantize_dosages(dosages, values[batch])
            return Dosages(values)
        packed = np.empty((len(variant_indices), count_padded_bytes(self.sample_count)), np.uint8)
        for batch, counts in self._iter_batches(variant_indices, "read_list", np.int8):
            pack_counts(counts, packed[batch])
        return Calls.from_padded(packed, self.sample_count)

    def _iter_batches(
        self, variant_indices: Integers, method_name: str, dtype: type
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield runs of variants with equal allele index, decoded into one reused cache-sized buffer."""
        batch_size = max(_BUFFER_VALUES // self.sample_count, 1)
        buffer: np.ndarray = np.empty((batch_size, self.sample_count), dtype)
        sites, alleles = self.site_indices[variant_indices], self.allele_indices[variant_indices]
        starts = np.union1d(
            np.arange(0, len(sites), batch_size), 1 + np.flatnonzero(np.diff(alleles))
        ).tolist()
        with self._acquire_handle() as handle:
            for start, stop in zip(starts, [*starts[1:], len(sites)], strict=False):
                getattr(handle, method_name)(sites[start:stop], buffer, alleles[start])
                yield slice(start, stop), buffer[: stop - start]

    @contextmanager
    def _acquire_handle(self) -> Iterator[Any]:
        """pgenlib's readers are not thread-safe, and are pooled because each loads the complete index."""
        try:
            try:
                handle = self.handle_pool.pop()
            except IndexError:
                handle = pgenlib.PgenReader(bytes(self.path), allele_idx_offsets=self._get_allele_offsets())
            yield handle
        except RuntimeError as error:
            raise InputError(
                f"{self.path} cannot be decoded ({str(error).strip()}). It is corrupt, or does not match "
                "its .pvar file: check it with plink2 --validate."
            ) from error
        self.handle_pool.append(handle)

    def _get_allele_offsets(self) -> Integers | None:
        if self.allele_indices.max() == 1:
            return None
        return np.concatenate([[0], np.cumsum(np.bincount(self.site_indices) + 1)]).astype(np.uintp)


def _validate_header(path: Path, header: _Header, sample_count: int) -> None:
    if (size := path.stat().st_size) < header.min_file_size:
        raise InputError(
            f"{path} is truncated: it has {size:,} of {header.min_file_size:,} bytes. Copy it again."
        )
    _validate_count(path, get_sidecar_paths(path)[1], "samples", header.sample_count, sample_count)


def _validate_count(path: Path, sidecar_path: Path, unit: str, header_count: int, sidecar_count: int) -> None:
    if header_count != sidecar_count:
        raise InputError(
            f"{path} has {header_count:,} {unit}, but {sidecar_path} lists {sidecar_count:,}. A file is "
            "truncated, or they are from different filesets. Copy the fileset again."
        )


def _read_header(path: Path) -> _Header:
    """Parse the header, because pgenlib reports neither the presence of dosages nor the expected size."""
    with _find_index_path(path).open("rb") as file:
        try:
            magic, mode, site_count, sample_count, layout = struct.unpack("<2sBIIB", file.read(12))
            if magic == _MAGIC and mode in _DOSAGE_BYTES_BY_MODE:
                dosage_bytes = _DOSAGE_BYTES_BY_MODE[mode]
                record_bytes = -(-sample_count // 4) + dosage_bytes * sample_count
                return _Header(
                    site_count, sample_count, dosage_bytes > 0, file.tell() + site_count * record_bytes
                )
            if magic == _MAGIC and mode in _INDEXED_MODES:
                return _Header(site_count, sample_count, *_scan_index(file, site_count, layout))
        except struct.error, ValueError:
            raise InputError(f"{path} is truncated within its header. Copy it again.") from None
    raise InputError(f"{path} lacks the magic bytes of a PLINK 2 .pgen file. Check the path.")


def _find_index_path(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(3).removeprefix(_MAGIC) not in _SEPARATE_INDEX_MODES:
            return path
    index_path = path.with_suffix(".pgen.pgi")
    if not index_path.is_file():
        raise InputError(
            f"{index_path} is missing, and is required to read {path.name}. Copy or link it to that path."
        )
    return index_path


def _scan_index(file: BinaryIO, site_count: int, layout: int) -> tuple[bool, int]:
    """Return whether any record has dosages, and the last record's end. 4-bit record types have none."""
    type_bits, length_bytes = 8 if layout & 4 else 4, 1 + (layout & 3)
    allele_bytes, has_flags = layout >> 4 & 3, layout >> 6 == 3
    has_dosages, end = False, 0
    for block_index, offset in enumerate(_read_array(file, -(-site_count // _SITES_PER_BLOCK), "<u8")):
        record_count = min(_SITES_PER_BLOCK, site_count - block_index * _SITES_PER_BLOCK)
        record_types = _read_array(file, -(-record_count * type_bits // 8), "u1")
        has_dosages |= type_bits == 8 and bool((record_types & _DOSAGE_TRACK).any())
        lengths = _read_array(file, record_count * length_bytes, "u1").reshape(record_count, length_bytes)
        end = int(offset) + int(lengths.sum(axis=0, dtype=np.int64) @ 256 ** np.arange(length_bytes))
        file.seek(record_count * allele_bytes + has_flags * -(-record_count // 8), 1)
    return has_dosages, end


def _read_array(file: BinaryIO, count: int, dtype: str) -> Integers:
    return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype, count)

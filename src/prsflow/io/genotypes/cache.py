"""The genotype cache: a BGEN or VCF file transcoded for random access.

It holds the records, then three Arrow tables (variants, chromosomes, sexes), then the offsets of those. It
holds no sample ID. A variant with only integer counts takes two bits per sample; any other takes two bytes,
and is compressed if it is rare.
"""

import os
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.core.files import open_atomic
from prsflow.domain.genome import Genome, infer_genome
from prsflow.domain.genotypes.blocks import MISSING, Block, Calls, Dosages, count_padded_bytes, to_dosages
from prsflow.domain.settings import GenotypeOptions
from prsflow.io.genotypes.filters import SiteReader, VariantFilter
from prsflow.io.genotypes.kernels import pack_integer_dosages
from prsflow.io.genotypes.variants import VARIANT_COLUMNS, GenotypeFile

_MAGIC = b"prsflow2"
_FOOTER = struct.Struct("<QQQ8s")
_BUFFER_BYTES = 2**20
_CODEC = "lz4_raw"
_MAX_COMPRESSED_FRACTION = 0.05


class Encoding(IntEnum):
    CALLS = 0
    DOSAGES = 1
    COMPRESSED_DOSAGES = 2


@dataclass(frozen=True)
class CacheRecord:
    """One variant as it is stored. `info` is its imputation quality if decoding computed it, else NaN."""

    encoding: Encoding
    data: memoryview
    info: float


@dataclass(frozen=True)
class DecodedFile:
    """A format's selected variants, whose records it has appended to the `CacheWriter`.

    `variants` has the additional columns `record_index` and `is_inferred`. `chromosomes` has `fills_gaps`:
    whether a site without a record is homozygous reference. `sex` is inferred from the ploidy of X.
    """

    variants: pd.DataFrame
    chromosomes: pd.DataFrame
    sex: Integers


@dataclass(frozen=True)
class TranscodeRequest:
    """`read_sex` returns the sexes that the cohort's files declare. Removed samples are stored as missing."""

    path: Path
    sample_count: int
    threads: int
    options: GenotypeOptions
    variant_filter: VariantFilter | None
    read_sites: SiteReader | None
    read_sex: Callable[[], Integers]
    removed_indices: Integers

    def infer_genome(self, chromosomes: pd.DataFrame) -> Genome:
        """Return the genome that fits this file alone."""
        return infer_genome(chromosomes, self.options.autosome_count, self.path)[0]

    def select_variants(self, variants: pd.DataFrame, genome: Genome) -> Mask:
        """Return the variants that pass the filter, with every other allele at their loci."""
        if self.variant_filter is None:
            return np.ones(len(variants), bool)
        mask = np.asarray(self.variant_filter(variants[VARIANT_COLUMNS], genome))
        positions = variants["position"].to_numpy()
        loci = genome.encode_chromosomes(variants["chromosome"]) << 32 | positions
        return mask | (np.isin(loci, loci[mask]) & (positions > 0))

    def encode_records(self, values: Integers, info: float = np.nan) -> list[CacheRecord]:
        """Encode [variants, samples] `values`, which are in the units of `Dosages` and are overwritten."""
        values[:, self.removed_indices] = MISSING
        packed = np.empty((len(values), count_padded_bytes(self.sample_count)), np.uint8)
        is_packed, non_homozygous_counts = pack_integer_dosages(values, packed)
        calls = Calls.from_padded(packed, self.sample_count)
        records = []
        for row in range(len(values)):
            if is_packed[row]:
                records.append(CacheRecord(Encoding.CALLS, calls.packed[row].data, info))
            elif non_homozygous_counts[row] < _MAX_COMPRESSED_FRACTION * self.sample_count:
                compressed = memoryview(pa.compress(values[row], _CODEC, asbytes=True))
                records.append(CacheRecord(Encoding.COMPRESSED_DOSAGES, compressed, info))
            else:
                records.append(CacheRecord(Encoding.DOSAGES, values[row].data, info))
        return records


class CacheWriter:
    """Appends records to a cache. Those that no variant refers to in the end are never read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.sizes, self.encodings, self.info = array("q"), array("B"), array("d")

    def append_records(self, records: Iterable[CacheRecord]) -> int:
        """Return the `record_index` of the first of `records`."""
        first_index = len(self.sizes)
        for record in records:
            self.sizes.append(self._file.write(record.data))
            self.encodings.append(record.encoding)
            self.info.append(record.info)
        return first_index


def write_cache(path: Path, decode_file: Callable[[CacheWriter], DecodedFile]) -> None:
    with open_atomic(path) as temporary, temporary.open("wb", buffering=_BUFFER_BYTES) as file:
        writer = CacheWriter(file)
        decoded = decode_file(writer)
        indices, sizes = decoded.variants["record_index"].to_numpy(), np.asarray(writer.sizes)
        record_info = np.asarray(writer.info)[indices]
        variants = decoded.variants[[*VARIANT_COLUMNS, "is_inferred"]].assign(
            info=np.where(np.isnan(record_info), decoded.variants["info"], record_info),
            offset=(np.cumsum(sizes) - sizes)[indices],
            size=sizes[indices],
            encoding=np.asarray(writer.encodings)[indices],
        )
        tables = (variants, decoded.chromosomes, pd.DataFrame({"sex": decoded.sex}))
        file.write(_FOOTER.pack(*(_append_table(file, table) for table in tables), _MAGIC))


def open_cache(path: Path, source_path: Path, samples: pd.DataFrame) -> GenotypeFile:
    """Open the cache of `source_path`, whose sample table is `samples`."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _FOOTER.size, 0))
        footer = file.read()
        if not footer.endswith(_MAGIC):
            raise _create_corruption_error(path)
        variants, chromosomes, sexes = (_read_table(file, offset) for offset in _FOOTER.unpack(footer)[:3])
    if len(sexes) != len(samples):
        raise _create_corruption_error(path)
    offsets, sizes, encodings = (variants.pop(name).to_numpy() for name in ("offset", "size", "encoding"))
    reader = CacheReader(
        path, len(samples), offsets, sizes, encodings, bool((encodings != Encoding.CALLS).any())
    )
    samples = samples.assign(sex=np.where(samples["sex"] == 0, sexes["sex"], samples["sex"]))
    reference_chromosomes = tuple(chromosomes["name"][chromosomes.pop("fills_gaps")])
    return GenotypeFile(source_path, samples, variants, reader, chromosomes, reference_chromosomes)


@dataclass(frozen=True)
class CacheReader:
    path: Path
    sample_count: int
    offsets: Integers
    sizes: Integers
    encodings: Integers
    has_dosages: bool

    def read(self, variant_indices: Integers) -> Block:
        if not self.has_dosages:
            return self._read_calls(variant_indices)
        values = np.empty((len(variant_indices), self.sample_count), np.uint16)
        call_rows, dosage_rows, compressed_rows = (
            np.flatnonzero(self.encodings[variant_indices] == encoding) for encoding in Encoding
        )
        values[call_rows] = to_dosages(self._read_calls(variant_indices[call_rows])).values
        self._fill_buffers(variant_indices[dosage_rows], [values[row] for row in dosage_rows])
        compressed_indices = variant_indices[compressed_rows]
        buffers = [np.empty(size, np.uint8) for size in self.sizes[compressed_indices]]
        self._fill_buffers(compressed_indices, buffers)
        for row, buffer in zip(compressed_rows, buffers, strict=True):
            values[row] = np.frombuffer(pa.decompress(buffer, 2 * self.sample_count, _CODEC), np.uint16)
        return Dosages(values)

    def _read_calls(self, variant_indices: Integers) -> Calls:
        packed = np.empty((len(variant_indices), count_padded_bytes(self.sample_count)), np.uint8)
        self._fill_buffers(variant_indices, list(packed))
        return Calls(packed, self.sample_count)

    def _fill_buffers(self, variant_indices: Integers, buffers: list[Integers]) -> None:
        with self.path.open("rb", buffering=0) as file:
            for offset, buffer in zip(self.offsets[variant_indices].tolist(), buffers, strict=True):
                if os.preadv(file.fileno(), [buffer.data], offset) != buffer.nbytes:
                    raise _create_corruption_error(self.path)


def _append_table(file: BinaryIO, frame: pd.DataFrame) -> int:
    offset, table = file.tell(), pa.Table.from_pandas(frame, preserve_index=False)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return offset


def _read_table(file: BinaryIO, offset: int) -> pd.DataFrame:
    file.seek(offset)
    return pa.ipc.open_stream(file).read_pandas()


def _create_corruption_error(path: Path) -> InputError:
    return InputError(f"The genotype cache {path} is corrupt. Delete it and run again.")

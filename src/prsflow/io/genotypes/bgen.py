"""BGEN 1.2 and 1.3 (Band and Marchini 2018): probabilities become dosages with an imputation quality."""

import io
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from isal import isal_zlib

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.core.limits import MAX_LINE_BYTES
from prsflow.core.parallel import map_ordered
from prsflow.domain.genome import summarize_chromosomes
from prsflow.domain.genotypes.blocks import Dosages
from prsflow.io.genotypes.cache import CacheRecord, CacheWriter, DecodedFile, TranscodeRequest
from prsflow.io.genotypes.kernels import BGEN_MISSING, decode_diploid_dosages
from prsflow.io.genotypes.paths import get_sidecar_paths
from prsflow.io.genotypes.samples import build_sample_table, read_oxford_samples
from prsflow.io.genotypes.sidecars import decode_fields
from prsflow.io.genotypes.variants import build_variant_table, count_allele_copies, get_site_indices

_MAX_VALIDATION_BYTES = 256 * 2**20
_MAX_RECORD_BYTES = 2**30
_BATCH_GENOTYPES = 2**22
_BATCH_SITES = 2**16
_PLOIDY_MASK = 0x3F
_SITE_COLUMNS = ("chromosome", "position", "id", "ref", "alt")


@dataclass(frozen=True)
class _Header:
    """`data_offset` locates the first variant; `id_block` is None if no sample IDs are embedded."""

    data_offset: int
    site_count: int
    sample_count: int
    compression: int
    id_block: bytes | None


def read_samples(path: Path) -> pd.DataFrame:
    """A .sample file overrides the embedded IDs: it has sexes, and users rename samples in it."""
    header = _read_header(path)
    try:
        embedded_ids = None if header.id_block is None else _parse_ids(header.id_block, header.sample_count)
    except EOFError:
        raise InputError(f"{path} is truncated within its sample IDs. Copy it again.") from None
    if sidecar_paths := get_sidecar_paths(path):
        samples = read_oxford_samples(sidecar_paths[0])
        _validate_samples(path, header.sample_count, embedded_ids, sidecar_paths[0], samples)
        return samples
    if embedded_ids is None:
        raise InputError(
            f"{path} has no embedded sample IDs, and {path.with_suffix('.sample')} is missing. "
            "Copy or link the .sample file to that path."
        )
    return build_sample_table(path, embedded_ids)


def validate_file(path: Path, sample_count: int) -> None:
    """Only a scan of all variants detects truncation. For a large file it is deferred to `decode_file`."""
    if path.stat().st_size < _MAX_VALIDATION_BYTES:
        _read_variants(path, _read_header(path))


def decode_file(request: TranscodeRequest, writer: CacheWriter) -> DecodedFile:
    """Every allele of a site except the first is a variant."""
    path, sample_count = request.path, request.sample_count
    header = _read_header(path)
    variants, spans = _read_variants(path, header)
    chromosomes = summarize_chromosomes(variants)
    genome = request.infer_genome(chromosomes)
    selected_indices = np.flatnonzero(request.select_variants(genome.normalize_loci(variants), genome))
    locations = np.column_stack(
        [spans[get_site_indices(variants)], variants["allele_index"], np.arange(len(variants))]
    )

    def decode_batch(batch: Integers) -> list[CacheRecord]:
        records = []
        with path.open("rb", buffering=0) as file:
            for offset, size, allele_count, allele_index, variant_index in locations[batch].tolist():
                try:
                    data = _decompress_record(os.pread(file.fileno(), size, offset), header, allele_count)
                    values, info = _decode_record(data, sample_count, allele_count, allele_index)
                except (ValueError, IndexError, OSError, struct.error, isal_zlib.error) as error:  # type: ignore[misc]
                    raise InputError(
                        f"{path}: the genotypes of variant {variants['id'].iloc[variant_index]} cannot be "
                        f"decoded ({error}). The file is corrupt: copy it again."
                    ) from error
                records += request.encode_records(values[None], info)
        return records

    step = min(max(_BATCH_GENOTYPES // sample_count, 1), 1024)
    batches = (selected_indices[start : start + step] for start in range(0, len(selected_indices), step))
    writer.append_records(chain.from_iterable(map_ordered(decode_batch, batches, request.threads)))
    return DecodedFile(
        variants.iloc[selected_indices].assign(
            record_index=np.arange(len(selected_indices)), is_inferred=False
        ),
        chromosomes.assign(fills_gaps=False),
        np.zeros(sample_count, np.int64),
    )


def _read_header(path: Path) -> _Header:
    with path.open("rb") as file:
        try:
            offset, length, site_count, sample_count, magic = struct.unpack("<4I4s", file.read(20))
            if magic not in (b"bgen", bytes(4)) or not 20 <= length <= offset:
                raise InputError(f"{path} lacks the magic bytes or header of a BGEN file. Check the path.")
            if offset > path.stat().st_size:
                raise EOFError
            file.seek(length)
            flags = _read_integer(file, 4)
            file.seek(8, os.SEEK_CUR)
            id_block = file.read(max(offset + 4 - file.tell(), 0)) if flags >> 31 else None
        except struct.error, EOFError:
            raise InputError(f"{path} is truncated within its header. Copy it again.") from None
    if flags >> 2 & 0xF != 2 or flags & 3 == 3:
        raise InputError(f"{path} is not BGEN 1.2 or 1.3. Convert it with plink2 --make-pgen.")
    if not site_count:
        raise InputError(f"{path} has no variants. Omit it, or export it again.")
    return _Header(offset + 4, site_count, sample_count, flags & 3, id_block)


@lru_cache(maxsize=1)
def _parse_ids(id_block: bytes, sample_count: int) -> list[str]:
    """Cached, because every chromosome's file has the same block."""
    stream = io.BytesIO(id_block)
    return decode_fields([_read_bytes(stream, _read_integer(stream, 2)) for _ in range(sample_count)])


def _validate_samples(
    path: Path, sample_count: int, embedded_ids: list[str] | None, sample_path: Path, samples: pd.DataFrame
) -> None:
    if len(samples) != sample_count:
        raise InputError(
            f"{path} has {sample_count:,} samples, but {sample_path} lists {len(samples):,}. "
            "Use the .sample file that was exported with it."
        )
    for listed_ids in (samples["IID"].tolist(), (samples["FID"] + "_" + samples["IID"]).tolist()):
        if embedded_ids and listed_ids != embedded_ids and set(listed_ids) == set(embedded_ids):
            raise InputError(
                f"{sample_path} lists the samples in a different order from the IDs embedded in {path}. "
                "Use the .sample file that was exported with it, or remove it to use the embedded IDs."
            )


def _read_variants(path: Path, header: _Header) -> tuple[pd.DataFrame, Integers]:
    """Return the variant table and, for each site, its genotypes' offset and size, and its allele count."""
    tables, spans = [], []
    with path.open("rb", buffering=512) as file:
        file.seek(header.data_offset)
        for start in range(0, header.site_count, _BATCH_SITES):
            site_indices = range(start, min(start + _BATCH_SITES, header.site_count))
            *columns, batch_spans = zip(*_iter_sites(path, file, site_indices), strict=True)
            tables.append(build_variant_table(path, dict(zip(_SITE_COLUMNS, columns, strict=True))))
            spans.append(np.array(batch_spans))
    return pd.concat(tables, ignore_index=True), np.concatenate(spans)


def _iter_sites(path: Path, file: BinaryIO, site_indices: range) -> Iterator[tuple]:
    file_size = path.stat().st_size
    for site_index in site_indices:
        try:
            yield _read_site(file, file_size)
        except EOFError, ValueError:
            raise InputError(
                f"{path} is truncated or corrupt at variant {site_index + 1:,}. Copy it again."
            ) from None


def _read_site(file: BinaryIO, file_size: int) -> tuple:
    variant_id, rsid, chromosome = _read_string(file, 2), _read_string(file, 2), _read_string(file, 2)
    position = _read_integer(file, 4)
    ref_allele, *alt_alleles = [_read_string(file, 4) for _ in range(_read_integer(file, 2))]
    size = _read_integer(file, 4)
    end = file.seek(size, os.SEEK_CUR)
    if end > file_size:
        raise EOFError
    variant_id = rsid if rsid not in ("", ".") else variant_id or "."
    return (
        chromosome,
        position,
        variant_id,
        ref_allele,
        ",".join(alt_alleles) or ".",
        (end - size, size, 1 + len(alt_alleles)),
    )


def _read_bytes(file: BinaryIO, size: int) -> bytes:
    data = file.read(min(size, MAX_LINE_BYTES))
    if len(data) < size:
        raise EOFError
    return data


def _read_integer(file: BinaryIO, size: int) -> int:
    return int.from_bytes(_read_bytes(file, size), "little")


def _read_string(file: BinaryIO, length_bytes: int) -> str:
    return decode_fields([_read_bytes(file, _read_integer(file, length_bytes))])[0]


def _decode_record(
    data: memoryview, sample_count: int, allele_count: int, allele_index: int
) -> tuple[Integers, float]:
    """Return one allele's dosages, in the units of `Dosages`, and their imputation quality."""
    record_sample_count, record_allele_count, min_ploidy, max_ploidy = struct.unpack_from("<IHBB", data)
    is_phased, bit_depth = struct.unpack_from("BB", data, 8 + sample_count)
    if (record_sample_count, record_allele_count) != (sample_count, allele_count) or not 1 <= bit_depth <= 32:
        raise ValueError(
            f"the record declares {record_sample_count:,} samples, {record_allele_count:,} alleles and "
            f"{bit_depth} bits"
        )
    ploidy_bytes = np.frombuffer(data, np.uint8, sample_count, 8)
    stored, scale = _unpack_integers(data[10 + sample_count :], bit_depth), 1 / (2**bit_depth - 1)
    if allele_count == min_ploidy == max_ploidy == 2 and len(stored) >= 2 * sample_count:
        values: Integers = np.empty(sample_count, np.uint16)
        sums = decode_diploid_dosages(stored, scale, bool(is_phased), ploidy_bytes, values)
    else:
        values, sums = _decode_dosages(
            stored * scale, bool(is_phased), ploidy_bytes, allele_count, allele_index
        )
    return values, _compute_info(*sums)


def _decompress_record(record: bytes, header: _Header, allele_count: int) -> memoryview:
    if not header.compression:
        return memoryview(record)
    size, body = int.from_bytes(record[:4], "little"), memoryview(record)[4:]
    max_sample_bytes = 1 + 4 * max(allele_count**2, _PLOIDY_MASK + 1)
    if size > min(2**20 + header.sample_count * max_sample_bytes, _MAX_RECORD_BYTES):
        raise ValueError(f"the record declares a decompressed size of {size:,} bytes")
    if header.compression == 2:
        return memoryview(pa.decompress(body, size, "zstd", asbytes=True))
    decompressor = isal_zlib.decompressobj()
    data = decompressor.decompress(body, size + 1)
    if len(data) != size or not decompressor.eof:
        raise ValueError(f"the record does not decompress to the declared {size:,} bytes")
    return memoryview(data)


def _unpack_integers(data: memoryview, bit_depth: int) -> Integers:
    """Unpack little-endian unsigned integers of `bit_depth` bits."""
    if bit_depth in (8, 16, 32):
        return np.frombuffer(data, f"<u{bit_depth // 8}")
    starts = bit_depth * np.arange(8 * len(data) // bit_depth, dtype=np.uint64)
    windows: Integers = np.ndarray(len(data), "<u8", bytes(data) + bytes(7), strides=(1,))
    return (windows[starts >> 3] >> (starts & 7) & (2**bit_depth - 1)).astype(np.uint32)


def _decode_dosages(
    probabilities: Floats, is_phased: bool, ploidy_bytes: Integers, allele_count: int, allele_index: int
) -> tuple[Integers, Floats]:
    """As `decode_diploid_dosages`, for any site. Scaled to two copies, so a haploid call is 0 or 2."""
    ploidies = ploidy_bytes & _PLOIDY_MASK
    unique_ploidies = np.flatnonzero(np.bincount(ploidies)).tolist()
    for ploidy in unique_ploidies:  # The genotypes must not be enumerated before their number is validated.
        width = ploidy * (allele_count - 1) if is_phased else math.comb(ploidy + allele_count - 1, ploidy) - 1
        if width * int(np.count_nonzero(ploidies == ploidy)) > len(probabilities):
            raise ValueError(f"the record is too short for ploidy {ploidy} with {allele_count} alleles")
    # A phased sample is several haploid genotypes, and an unphased sample is one genotype.
    copies = {
        ploidy: count_allele_copies(1 if is_phased else ploidy, allele_count, allele_index)
        for ploidy in unique_ploidies
    }
    shapes = {ploidy: (ploidy if is_phased else 1, len(copies[ploidy]) - 1) for ploidy in unique_ploidies}
    widths = np.array([np.prod(shapes.get(ploidy, 0)) for ploidy in range(unique_ploidies[-1] + 1)])[ploidies]
    starts = np.cumsum(widths) - widths
    dosages, sums = np.full(len(ploidy_bytes), np.nan), np.zeros(3)
    for ploidy in filter(None, unique_ploidies):
        sample_indices = np.flatnonzero((ploidies == ploidy) & (ploidy_bytes < BGEN_MISSING))
        offsets = starts[sample_indices, None, None] + np.arange(np.prod(shapes[ploidy])).reshape(
            shapes[ploidy]
        )
        mean, mean_square = (
            _compute_expectation(probabilities[offsets], copies[ploidy] ** power) for power in (1, 2)
        )
        dosages[sample_indices] = np.clip(mean.sum(axis=1) * (2 / ploidy), 0, 2)
        sums += np.array([ploidy * len(sample_indices), mean.sum(), (mean_square - mean**2).sum()])
    return Dosages.from_floats(dosages[None]).values[0], sums


def _compute_expectation(probabilities: Floats, values: Floats) -> Floats:
    """The last genotype's probability is not stored: it is 1 minus the sum of the others."""
    return np.einsum("phg,g->ph", probabilities, values[:-1] - values[-1]) + values[-1]


def _compute_info(called_count: float, mean_sum: float, variance_sum: float) -> float:
    """Return IMPUTE's info, 1 - sum(Var(count)) / (called_count p (1 - p)) (Marchini and Howie 2010).

    The variance is that of each sample's probabilities. Info is 1 for hard calls and monomorphic variants.
    """
    binomial_variance = mean_sum * (1 - mean_sum / called_count) if called_count else 0.0
    if binomial_variance > 1e-6:
        return round(min(max(1 - variance_sum / binomial_variance, 0.0), 1.0), 6)
    return 1.0

"""PLINK 1 filesets: .bim, .fam, and a .bed of three magic bytes and a row of 2-bit calls per variant."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.domain.genome import summarize_chromosomes
from prsflow.domain.genotypes.blocks import Calls, count_padded_bytes
from prsflow.io.genotypes.paths import get_sidecar_paths
from prsflow.io.genotypes.samples import read_plink_samples
from prsflow.io.genotypes.sidecars import count_rows
from prsflow.io.genotypes.variants import GenotypeFile, read_plink_variants

BED_MAGIC = b"\x6c\x1b\x01"
_MAX_BUFFERS = 1024  # IOV_MAX: the limit per preadv call.
_MAX_COPIED_ROW_BYTES, _MAX_GAP_BYTES = 4_096, 16_384
_PADDING_CHECK_VARIANTS = 256


@dataclass(frozen=True)
class BedReader:
    path: Path
    sample_count: int
    has_dosages = False

    def read(self, variant_indices: Integers) -> Calls:
        row_bytes, padded_bytes = -(-self.sample_count // 4), count_padded_bytes(self.sample_count)
        packed = _read_rows(self.path, variant_indices, len(BED_MAGIC), row_bytes, padded_bytes)
        return Calls.from_padded(packed, self.sample_count)


def read_samples(path: Path) -> pd.DataFrame:
    return read_plink_samples(get_sidecar_paths(path)[1])


def validate_file(path: Path, sample_count: int) -> None:
    variant_count = count_rows(get_sidecar_paths(path)[0])
    _validate_padding(open_bed(path, sample_count, variant_count), variant_count)


def open_file(path: Path) -> GenotypeFile:
    bim_path = get_sidecar_paths(path)[0]
    samples, variants = read_samples(path), read_plink_variants(bim_path)
    if (variants["allele_index"] > 1).any():
        variant_id = variants["id"].iloc[variants["allele_index"].argmax()]
        raise InputError(
            f"{bim_path}: variant {variant_id} has several alleles in one column, which a .bed file cannot "
            "represent. Use the original .pgen or VCF file."
        )
    reader = open_bed(path, len(samples), len(variants))
    _validate_padding(reader, len(variants))
    return GenotypeFile(path, samples, variants, reader, summarize_chromosomes(variants))


def open_bed(path: Path, sample_count: int, variant_count: int) -> BedReader:
    """Return a reader, after validating the magic bytes and the file size."""
    with path.open("rb") as file:
        magic = file.read(len(BED_MAGIC))
    if magic == BED_MAGIC[:2] + b"\x00":
        raise InputError(f"{path} is in PLINK's obsolete sample-major layout. Rewrite it with --make-bed.")
    if magic != BED_MAGIC:
        raise InputError(f"{path} lacks the magic bytes of a PLINK 1 .bed file. Check the path.")
    size, expected_size = path.stat().st_size, len(BED_MAGIC) + variant_count * -(-sample_count // 4)
    if size != expected_size:
        cause = "is truncated, or does not" if size < expected_size else "does not"
        raise InputError(
            f"{path} has {size:,} bytes, but {sample_count:,} samples and {variant_count:,} variants require "
            f"{expected_size:,}: it {cause} match its .fam and .bim. Copy all three files again."
        )
    return BedReader(path, sample_count)


def write_bed(path: Path, blocks: Iterable[Calls]) -> None:
    with path.open("wb") as file:
        file.write(BED_MAGIC)
        for block in blocks:
            rows = block.packed[:, : -(-block.sample_count // 4)].copy()
            if block.sample_count % 4:
                rows[:, -1] &= 4 ** (block.sample_count % 4) - 1  # The format pads with zeros.
            file.write(rows.data)


def _read_rows(path: Path, row_indices: Integers, offset: int, row_bytes: int, padded_bytes: int) -> Integers:
    """Read rows of `row_bytes` into rows of `padded_bytes`, whose padding is uninitialised."""
    row_count = len(row_indices)
    padded = np.empty((row_count, padded_bytes), np.uint8)
    # A buffer per row avoids a copy. For short rows, a copy costs less, and lets one read span small gaps.
    is_copied = row_bytes <= _MAX_COPIED_ROW_BYTES
    max_step = 1 + _MAX_GAP_BYTES // row_bytes if is_copied else 1
    steps = np.diff(row_indices, prepend=-2 - max_step)
    is_run_start = (steps < 1) | (steps > max_step) | (np.arange(row_count) % _MAX_BUFFERS == 0)
    with path.open("rb", buffering=0) as file:
        for start, stop in pairwise([*np.flatnonzero(is_run_start).tolist(), row_count]):
            first_index, rows = int(row_indices[start]), padded[start:stop, :row_bytes]
            span_count = int(row_indices[stop - 1]) - first_index + 1
            buffers: list[Any] = [np.empty((span_count, row_bytes), np.uint8)] if is_copied else list(rows)
            if os.preadv(file.fileno(), buffers, offset + first_index * row_bytes) != span_count * row_bytes:
                raise InputError(f"{path} was truncated while it was being read. Restore it, and run again.")
            if is_copied:
                rows[:] = (
                    buffers[0]
                    if span_count == len(rows)
                    else buffers[0][row_indices[start:stop] - first_index]
                )
    return padded


def _validate_padding(reader: BedReader, variant_count: int) -> None:
    """Detect a .fam file that lacks a line but matches the file size, which would shift later samples.

    The padding after the last sample then varies between variants, as genotypes do.
    """
    path, sample_count = reader.path, reader.sample_count
    if sample_count % 4:
        row_bytes, variant_indices = (
            -(-sample_count // 4),
            np.arange(min(variant_count, _PADDING_CHECK_VARIANTS)),
        )
        last_bytes = _read_rows(path, variant_indices * row_bytes, len(BED_MAGIC) + row_bytes - 1, 1, 1)
        if np.ptp(last_bytes >> 2 * (sample_count % 4) & 3):
            raise InputError(
                f"{path} has genotypes for more samples than the {sample_count:,} in its .fam file. Restore "
                "that file, and exclude samples with `remove`. If it is complete, rewrite the fileset with "
                "--make-bed."
            )

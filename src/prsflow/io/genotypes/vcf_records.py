"""What the readers of text VCF and of BCF share: the header, their interface, and their errors."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.io.genotypes.bgzf import iter_lines
from prsflow.io.genotypes.cache import CacheRecord, TranscodeRequest
from prsflow.io.genotypes.kernels import quantize_dosages
from prsflow.io.genotypes.sidecars import decode_fields
from prsflow.io.genotypes.vcf_dosages import VcfRecord, compute_dosages
from prsflow.io.genotypes.vcf_kernels import SITE_COLUMN_COUNT

SITE_COLUMN_INDICES = {"chromosome": 0, "position": 1, "id": 2, "ref": 3, "alt": 4, "info": 7}
BATCH_SITES = 2**14
NOT_DECODED = -1
_MAX_HEADER_LINE_BYTES = 2**28


class SiteBatch(NamedTuple):
    """Consecutive sites, with the text columns in SITE_COLUMN_INDICES, and the records decoded for them.

    A site's ALT alleles are consecutive in `records` from its `record_indices`, unless that is NOT_DECODED.
    Where `assumes_diploid`, they are not valid for a hemizygous site.
    """

    sites: pa.Table
    records: list[CacheRecord]
    record_indices: Integers
    assumes_diploid: Mask


class VcfReader(Protocol):
    def iter_batches(self) -> Iterator[SiteBatch]:
        """Yield all sites. A reader may decode any of them on the way, but reports no error in genotypes."""

    def iter_records(self, site_indices: Integers) -> Iterator[VcfRecord]:
        """Yield the records at the ascending, unique `site_indices`, once `iter_batches` has ended."""


def read_sample_ids(path: Path) -> list[str]:
    """Read the #CHROM line. A BCF file has the same text header, after its magic bytes and a length."""
    with closing(iter_lines(path, _MAX_HEADER_LINE_BYTES)) as lines:
        first_line = next(lines, b"")
        if first_line.removeprefix(b"\xef\xbb\xbf").startswith((b"##fileformat=VCF", b"BCF\x02")):
            # A BCF header's length may contain a newline byte.
            body = islice(lines, int(b"##" not in first_line), None)
            line = next((line for line in body if not (line.startswith(b"##") or line.isspace())), b"")
            columns = line.rstrip(b"\r\n\t").split(b"\t")
            if columns[0] == b"#CHROM" and len(columns) >= SITE_COLUMN_COUNT:
                return decode_fields(columns[SITE_COLUMN_COUNT + 1 :])
    raise create_header_error(path)


def iter_header_lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of a text VCF that precede its first record."""
    with closing(iter_lines(path, _MAX_HEADER_LINE_BYTES)) as lines:
        yield from islice(lines, 1)
        yield from takewhile(lambda line: line.startswith(b"#") or line.isspace(), lines)


def encode_alleles(
    request: TranscodeRequest, record: VcfRecord, alleles: Sequence[tuple[int, Integers | int]]
) -> list[CacheRecord]:
    """Return a cache record for each pair of an allele index and `compute_dosages`' `sample_ploidies`."""
    missing_is_reference = request.options.missing_calls == "reference"
    cache_records = []
    for allele_index, ploidies in alleles:
        dosages = compute_dosages(record, allele_index, ploidies, missing_is_reference)
        values = np.empty((1, len(dosages)), np.uint16)
        quantize_dosages(np.ascontiguousarray(dosages[None], np.float32), values)
        cache_records += request.encode_records(values)
    return cache_records


def is_bcf(path: Path) -> bool:
    """Detected by content, since bcftools writes either encoding under any extension."""
    return next(iter_lines(path, 3), b"") == b"BCF"


def create_header_error(path: Path) -> InputError:
    return InputError(
        f"{path} has no readable VCF header. It must start with ##fileformat, and have a tab-delimited "
        "#CHROM line with unique sample IDs. Inspect it with bcftools view -h."
    )


def create_record_error(path: Path, site_index: int) -> InputError:
    return InputError(
        f"{path}: record {site_index + 1:,} cannot be read. The file is truncated or corrupt there, or that "
        "line lacks columns. Inspect it with bcftools view."
    )

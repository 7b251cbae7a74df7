"""The records of a text VCF, which is read once, in parallel chunks.

htslib is not used, because it would parse every field of every line, on one core.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.errors import InputError
from prsflow.core.limits import MAX_LINE_BYTES
from prsflow.io.genotypes.bgzf import TextChunk, TextFile
from prsflow.io.genotypes.cache import TranscodeRequest
from prsflow.io.genotypes.filters import KeyedFilter, Prefilter
from prsflow.io.genotypes.sidecars import decode_fields
from prsflow.io.genotypes.variants import parse_floats
from prsflow.io.genotypes.vcf_dosages import MISSING_ALLELE, NO_ALLELE, VcfRecord
from prsflow.io.genotypes.vcf_kernels import (
    DECODED_AS_DIPLOID,
    LINE_END,
    LINE_START,
    SITE_COLUMN_COUNT,
    UNDECODED,
    decode_biallelic_lines,
    gather_sites,
    parse_vcf_field,
    split_lines,
)
from prsflow.io.genotypes.vcf_records import (
    NOT_DECODED,
    SITE_COLUMN_INDICES,
    SiteBatch,
    create_record_error,
    encode_alleles,
    iter_header_lines,
)

_MAX_BYTES_PER_SAMPLE = 1024
# A line costs memory of its own, so a chunk of short lines is smaller.
_CHUNK_BYTES_PER_SAMPLE, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**14, 2**20, 2**23
_MAX_PLOIDY = 64
_MAX_RECORD_VALUES = 2**27


class _ScannedChunk(NamedTuple):
    """If a line is not a record, `batch` is None and `line_offsets` has only the lines before it."""

    line_offsets: Integers
    batch: SiteBatch | None


class TextReader:
    def __init__(self, request: TranscodeRequest) -> None:
        self._request = request
        max_line_bytes = MAX_LINE_BYTES + _MAX_BYTES_PER_SAMPLE * request.sample_count
        chunk_bytes = min(
            max(_CHUNK_BYTES_PER_SAMPLE * request.sample_count, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES
        )
        self._file = TextFile(request.path, max_line_bytes, chunk_bytes)
        self._line_offsets: Integers = np.zeros(0, np.int64)

    def iter_batches(self) -> Iterator[SiteBatch]:
        path, variant_filter = self._request.path, self._request.variant_filter
        prefilter = variant_filter.create_prefilter() if isinstance(variant_filter, KeyedFilter) else None
        header_size = sum(map(len, iter_header_lines(path)))
        line_offsets: list[Integers] = [np.zeros(0, np.int64)]
        scan_chunk = partial(self._scan_chunk, prefilter)
        for chunk in self._file.map_chunks(scan_chunk, header_size, self._request.threads):
            line_offsets.append(chunk.line_offsets)
            if chunk.batch is None:
                raise create_record_error(path, sum(map(len, line_offsets)))
            yield chunk.batch
        self._line_offsets = np.concatenate(line_offsets)

    def iter_records(self, site_indices: Integers) -> Iterator[VcfRecord]:
        lines = self._file.iter_lines_at(self._line_offsets[site_indices])
        return (_TextRecord(line, self._request.sample_count) for line in lines)

    def _scan_chunk(self, prefilter: Prefilter | None, chunk: TextChunk) -> _ScannedChunk:
        text = np.frombuffer(chunk.text, np.uint8)
        bounds = split_lines(text, np.flatnonzero(text == ord("\n")))
        line_offsets, columns = chunk.offset + bounds[:, LINE_START], _split_site_columns(text, bounds)
        # A second header indicates concatenated files, whose sample order may differ.
        is_invalid = (np.diff(columns.offsets) != SITE_COLUMN_COUNT) | (
            text[bounds[:, LINE_START]] == ord("#")
        )
        is_invalid[-1:] |= chunk.is_truncated
        if is_invalid.any():
            return _ScannedChunk(line_offsets[: is_invalid.argmax()], None)
        cells, first_cells = (
            pc.utf8_trim_whitespace(columns.values),
            SITE_COLUMN_COUNT * np.arange(len(bounds)),
        )
        sites = {name: cells.take(first_cells + index) for name, index in SITE_COLUMN_INDICES.items()}
        # A shorter line lacks samples. Excluding it bounds the decoded size by the chunk's.
        decode_mask = bounds[:, LINE_END] - bounds[:, LINE_START] > self._request.sample_count
        if prefilter and len(bounds):
            decode_mask &= prefilter(sites["chromosome"], parse_floats(sites["position"]), sites["id"])
        elif self._request.variant_filter:
            decode_mask[:] = False
        return _ScannedChunk(line_offsets, self._decode_lines(text, bounds, pa.table(sites), decode_mask))

    def _decode_lines(
        self, text: Integers, bounds: Integers, sites: pa.Table, decode_mask: Mask
    ) -> SiteBatch:
        request, line_indices = self._request, np.flatnonzero(decode_mask)
        values = np.empty((len(line_indices), request.sample_count), np.uint16)
        missing_is_reference = request.options.missing_calls == "reference"
        statuses = decode_biallelic_lines(text, bounds[line_indices], missing_is_reference, values)
        decoded_indices = line_indices[statuses != UNDECODED]
        records = request.encode_records(values[: len(decoded_indices)])
        record_indices, assumes_diploid = np.full(len(bounds), NOT_DECODED), np.zeros(len(bounds), bool)
        record_indices[decoded_indices] = np.arange(len(records))
        assumes_diploid[line_indices] = statuses == DECODED_AS_DIPLOID
        for line_index in line_indices[statuses == UNDECODED].tolist():
            start, end = bounds[line_index, [LINE_START, LINE_END]]
            with suppress(InputError):  # If the site is selected, it is decoded again and raises then.
                record = _TextRecord(text[start:end].tobytes(), request.sample_count)
                alleles = [(index + 1, 0) for index in range(max(len(record.alt_alleles), 1))]
                allele_records = encode_alleles(request, record, alleles)
                record_indices[line_index], assumes_diploid[line_index] = len(records), "DS" in record.fields
                records += allele_records
        return SiteBatch(sites, records, record_indices, assumes_diploid)


def _split_site_columns(text: Integers, bounds: Integers) -> pa.ListArray:
    offsets, data = gather_sites(text, bounds)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    sites = pa.Array.from_buffers(pa.large_binary(), len(bounds), buffers)
    if data.max(initial=0) > 0x7F:
        return pa.array(
            [decode_fields(site.split(b"\t")) for site in sites.to_pylist()], pa.list_(pa.large_string())
        )
    return pc.split_pattern(sites.cast(pa.large_string()), "\t")


class _TextRecord:
    def __init__(self, line: bytes, sample_count: int) -> None:
        *columns, sample_columns = line.rstrip().split(b"\t", SITE_COLUMN_COUNT + 1)
        site = decode_fields(columns)
        self.locus = f"{site[0]}:{site[1]}"
        self.alt_alleles = [] if site[4] == "." else site[4].split(",")
        self.fields = site[SITE_COLUMN_COUNT].split(":") if len(site) > SITE_COLUMN_COUNT else []
        self._text, self._sample_count = np.frombuffer(sample_columns + b"\t", np.uint8), sample_count

    def read_alleles(self) -> Floats:
        return self._parse_field("GT", 2, MISSING_ALLELE, NO_ALLELE)

    def read_values(self, field: str) -> Floats:
        return self._parse_field(field, {"GP": 3, "HDS": 2}.get(field, 1), np.nan, np.nan).T

    def _parse_field(self, field: str, capacity: int, missing_value: float, padding_value: float) -> Floats:
        """Return [values, samples], parsing again if a sample has more than `capacity` values."""
        values = np.full((capacity, self._sample_count), padding_value, np.float32)
        is_valid, parsed_count, width = parse_vcf_field(
            self._text, self.fields.index(field), field == "GT", float(missing_value), values
        )
        max_width = min(
            _MAX_PLOIDY + (len(self.alt_alleles) + 1) ** 2, _MAX_RECORD_VALUES // self._sample_count
        )
        if not is_valid or parsed_count != self._sample_count or width > max_width:
            raise self._create_error(field, parsed_count)
        if width > capacity:
            return self._parse_field(field, width, missing_value, padding_value)
        return values[:width]

    def _create_error(self, field: str, parsed_count: int) -> InputError:
        cells = decode_fields(self._text.tobytes().split(b"\t")[:-1])
        if len(cells) != self._sample_count:
            return InputError(
                f"the record has {len(cells):,} sample columns, but the header has {self._sample_count:,}. "
                "Copy the file again, or remove that line."
            )
        if parsed_count == self._sample_count:
            return InputError(f"{field} has more values than its alleles allow. Correct that record.")
        return InputError(
            f"{field} cannot be parsed in '{cells[parsed_count][:50]}', of sample {parsed_count + 1:,}. "
            "Correct it, or write '.' if it is missing."
        )

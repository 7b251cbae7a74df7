"""The records of a BCF file, which htslib reads: one pass lists the sites, and another decodes some."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.io.genotypes.vcf_dosages import VcfRecord
from prsflow.io.genotypes.vcf_records import (
    BATCH_SITES,
    NOT_DECODED,
    SITE_COLUMN_INDICES,
    SiteBatch,
    create_header_error,
    create_record_error,
)


@dataclass(frozen=True)
class BinaryReader:
    path: Path

    def iter_batches(self) -> Iterator[SiteBatch]:
        sites = (
            str(record).rstrip("\n").split("\t") for record in _iter_htslib_records(self.path, samples=[])
        )
        while batch := list(islice(sites, BATCH_SITES)):
            columns = {name: [site[index] for site in batch] for name, index in SITE_COLUMN_INDICES.items()}
            yield SiteBatch(
                pa.table(columns), [], np.full(len(batch), NOT_DECODED), np.zeros(len(batch), bool)
            )

    def iter_records(self, site_indices: Integers) -> Iterator[VcfRecord]:
        selected_indices = set(site_indices.tolist())
        records = islice(_iter_htslib_records(self.path), max(selected_indices, default=-1) + 1)
        return (_BinaryRecord(record) for index, record in enumerate(records) if index in selected_indices)


def _open_with_htslib(path: Path, **options: Any) -> Any:
    import cyvcf2

    cyvcf2.cyvcf2.set_htslib_log_level(0)
    try:
        # An absolute path, since htslib parses a name with a colon as a URL.
        return cyvcf2.VCF(str(path.absolute()), **options)
    except Exception as error:  # cyvcf2 raises the base class.
        raise create_header_error(path) from error


def _iter_htslib_records(path: Path, **options: Any) -> Iterator[Any]:
    with closing(_open_with_htslib(path, **options)) as file:
        record_count = 0
        try:
            for record in file:
                record_count += 1
                yield record
        except Exception as error:  # cyvcf2 raises the base class.
            raise create_record_error(path, record_count) from error


class _BinaryRecord:
    """A copy of the required fields, because htslib's record is invalid once its file is closed."""

    def __init__(self, record: Any) -> None:
        self.locus = f"{record.CHROM}:{record.POS}"
        self.alt_alleles, self.fields = record.ALT, record.FORMAT
        self._values = {
            field: record.format(field) for field in ("DS", "HDS", "GP", "DP") if field in self.fields
        }
        if "GT" in self.fields:
            self._values["GT"] = record.genotype.array()

    def read_alleles(self) -> Floats:
        return np.ascontiguousarray(self._values["GT"][:, :-1].T, np.float32)

    def read_values(self, field: str) -> Floats:
        values = self._values[field]
        if values.dtype.kind == "i":
            return np.where(values < np.iinfo(np.int32).min + 8, np.nan, values).astype(np.float32)
        if values.dtype.kind != "f":
            raise InputError(f"the header does not declare {field} as Type=Float. Add that ##FORMAT line.")
        # htslib marks missing values with signalling NaNs, on which arithmetic warns.
        return np.where(np.isnan(values), np.float32(np.nan), values)

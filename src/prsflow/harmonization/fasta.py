"""What the reference sequence shows about an indel: its equivalent representations, and its direction."""

import threading
from typing import Any

import numpy as np
import pyarrow as pa

from prsflow.core.arrays import Integers, Mask
from prsflow.domain.genome import Genome
from prsflow.harmonization.keys import POSITION_BITS, VariantKeys, encode_variants, trim_alleles
from prsflow.io.fasta import MAX_INDEL_SHIFT_BASES, open_fasta


class ReferenceSequence:
    """A FASTA file, opened on first use. Loci are those of `VariantKeys`; alleles are as written."""

    def __init__(self, path: str, genome: Genome) -> None:
        self._path, self._genome, self._lock = path, genome, threading.Lock()
        self._records: dict[int, Any] | None = None

    def fetch_bases(self, locus: int, count: int) -> str:
        """Return `count` bases from `locus`, or fewer at a chromosome's end; '' if it has no sequence."""
        code, position = divmod(locus, 2**POSITION_BITS)
        with self._lock:
            if self._records is None:
                self._records = self._open_records()
            record = self._records.get(code) if code else None
            if record is None or not 0 < position <= len(record):
                return ""
            return record[position - 1 : min(position - 1 + count, len(record))].upper()

    def _open_records(self) -> dict[int, Any]:
        fasta = open_fasta(self._path)
        names = list(fasta.keys())
        return dict(
            zip(self._genome.encode_chromosomes(names).tolist(), map(fasta.__getitem__, names), strict=True)
        )

    def compare_alleles(self, loci: Integers, identifiers: pa.Table) -> tuple[Mask, Mask]:
        """Return where the shorter, and where the longer, of two trimmed alleles equals the sequence."""
        is_equal = np.zeros((2, len(loci)), bool)
        for row, (locus, pair) in enumerate(zip(loci.tolist(), _list_allele_pairs(identifiers), strict=True)):
            alleles = sorted(pair, key=len)
            bases = self.fetch_bases(locus, len(alleles[1]))
            is_equal[:, row] = [bool(allele) and bases.startswith(allele) for allele in alleles]
        return is_equal[0], is_equal[1]

    def encode_equivalents(
        self, keys: VariantKeys, identifiers: pa.Table, row_mask: Mask | bool = True
    ) -> tuple[Integers, VariantKeys]:
        """Return the row and the keys of every alignment of each indel in `row_mask`, sorted by row."""
        rows = np.flatnonzero(row_mask & (keys.length_difference != 0) & ~keys.is_coded & (keys.locus != 0))
        pairs = _list_allele_pairs(identifiers.take(rows))
        equivalents = [
            (row, locus, *(alleles if len(effect) < len(other) else alleles[::-1]))
            for row, (effect, other) in zip(rows.tolist(), pairs, strict=True)
            for locus, *alleles in self._list_alignments(
                int(keys.locus[row]), *sorted((effect, other), key=len)
            )
        ]
        source_rows, loci, *alleles = zip(*equivalents, strict=True) if equivalents else ((),) * 4
        rows = np.array(source_rows, np.int64)
        effect_alleles, other_alleles = (pa.array(side, pa.string()).dictionary_encode() for side in alleles)
        ids = identifiers["id"].take(rows).combine_chunks().cast(pa.string())
        return rows, encode_variants(np.array(loci, np.uint64), ids, effect_alleles, other_alleles)

    def _list_alignments(self, locus: int, short: str, long: str) -> list[tuple[int, str, str]]:
        """Return the locus and the alleles of each alignment, with the anchor base first.

        The first is the left-aligned one (Tan et al. 2015). They are those of an insertion, which include
        those of the deletion of the same bases.
        """
        if len(short) != 1 or short not in (long[0], long[-1]):
            return []
        margin = min(MAX_INDEL_SHIFT_BASES, locus % 2**POSITION_BITS - 1)
        bases = self.fetch_bases(locus - margin, margin + MAX_INDEL_SHIFT_BASES)
        if not bases.startswith((short, long), margin):
            return []
        anchor, inserted = (margin, long[1:]) if long[0] == short else (margin - 1, long[:-1])
        while anchor > 0 and bases[anchor] == inserted[-1]:
            anchor, inserted = anchor - 1, inserted[-1] + inserted[:-1]
        alignments = []
        while anchor >= 0:
            alignments.append((locus - margin + anchor, bases[anchor], bases[anchor] + inserted))
            if bases[anchor + 1 : anchor + 2] != inserted[0]:
                break
            anchor, inserted = anchor + 1, inserted[1:] + inserted[0]
        return alignments


def _list_allele_pairs(identifiers: pa.Table) -> list[tuple[str, str]]:
    """Return each row's effect allele and other allele, trimmed and in upper case."""
    pairs = zip(
        identifiers["effect_allele"].to_pylist(), identifiers["other_allele"].to_pylist(), strict=True
    )
    return [trim_alleles(effect.upper(), other.upper())[:2] for effect, other in pairs]

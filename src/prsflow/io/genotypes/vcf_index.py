"""Copy the few records that some scores need out of indexed VCF or BCF files, for the usual reader.

The result must equal that of a full read. So the index is not used where that depends on other records: for
the genome, the ploidy of X, the sites that sequencing data omits, or an ID that may be at another locus.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers
from prsflow.domain.genome import HUMAN, factorize_chromosomes, get_max_human_position
from prsflow.domain.settings import GenotypeOptions
from prsflow.io.genotypes.filters import KeyedFilter
from prsflow.io.genotypes.vcf import MAX_SMALL_COHORT
from prsflow.io.genotypes.vcf_records import is_bcf, iter_header_lines, read_sample_ids
from prsflow.io.tables.cells import MISSING_TOKENS

# A query decompresses, on one thread, from the start of the index's window that has its locus.
_WINDOW_BASES = 2**14
_MAX_LOCI = 10_000  # About 5% of the windows of a human genome.
_MAX_REPEATED_WINDOWS = 1_000
_MIN_FILE_BYTES_PER_LOCUS = 2**17


class _IndexedFile(NamedTuple):
    """`fetch(contig, start, stop)` yields POS and the record, for those that overlap a 0-based interval."""

    contigs: list[str]
    fetch: Callable[[str, int, int | None], Iterator[tuple[int, Any]]]
    write: Callable[[Any], object]


def extract_records(
    paths: Sequence[Path], directory: Path, variant_filter: KeyedFilter, options: GenotypeOptions
) -> list[Path]:
    """Return an extract of each of `paths`, written in `directory`, or [] if they must be read in full."""
    index_paths = [index_path for path in paths if (index_path := _find_index(path))]
    if (
        len(index_paths) < len(paths)
        or options.fasta
        or options.autosome_count not in (None, HUMAN.autosome_count)
    ):
        return []
    if (loci := variant_filter.read_loci()) is None or not _are_sparse(*loci, paths):
        return []
    if any(len(read_sample_ids(path)) < MAX_SMALL_COHORT for path in paths):
        return []
    extract_paths = [directory / f"{index}.vcf" for index in range(len(paths))]
    try:
        for path, index_path, extract_path in zip(paths, index_paths, extract_paths, strict=True):
            with _open_indexed(path, index_path, extract_path) as file:
                if not _copy_records(file, *loci):
                    return []
    except OSError, ValueError, IndexError, NotImplementedError:  # The index or the file is corrupt.
        return []
    return extract_paths


def contains_named_sites(variants: pd.DataFrame, sites: pd.DataFrame) -> bool:
    """Return True if every scored site has a position, and each that has an ID is in `variants` as written.

    A match of locus and alleles takes priority over any match by ID, so no other record can then be matched.
    """
    sites = HUMAN.normalize_loci(sites)
    if (sites["position"] == 0).any():
        return False
    columns = ["chromosome", "position", "effect_allele", "other_allele"]
    keys: set[tuple[object, ...]] = set()
    for chromosome, position, alt, ref in variants[columns].itertuples(index=False):
        if set(alt + ref) <= set("ACGT"):
            allele_pairs = [(alt, ref), (ref, alt), *([(alt, ""), (ref, "")] if len(alt + ref) == 2 else [])]
            keys.update((chromosome, position, *pair) for pair in allele_pairs)
    named_sites = sites.loc[~sites["id"].str.lower().isin(MISSING_TOKENS), columns]
    return all(
        (chromosome, position, effect.upper(), other.upper()) in keys
        for chromosome, position, effect, other in named_sites.itertuples(index=False)
    )


def _find_index(path: Path) -> Path | None:
    """An index that is older than its file may describe an earlier version of it."""
    for index_path in (Path(f"{path}.tbi"), Path(f"{path}.csi")):
        if index_path.is_file() and index_path.stat().st_mtime_ns >= path.stat().st_mtime_ns:
            return index_path
    return None


def _are_sparse(codes: Integers, positions: Integers, paths: Sequence[Path]) -> bool:
    max_count = min(_MAX_LOCI, sum(path.stat().st_size for path in paths) // _MIN_FILE_BYTES_PER_LOCUS)
    if not 0 < len(codes) <= max_count:
        return False
    window_count = len(np.unique(np.column_stack([codes, positions // _WINDOW_BASES]), axis=0))
    return len(codes) - window_count <= _MAX_REPEATED_WINDOWS


@contextmanager
def _open_indexed(path: Path, index_path: Path, extract_path: Path) -> Iterator[_IndexedFile]:
    """pysam, unlike cyvcf2, returns a text record unparsed, so that it meets the checks of a full read."""
    import pysam

    pysam.set_verbosity(0)
    # Absolute paths, since htslib parses a name with a colon as a URL.
    name, index_name = str(path.absolute()), str(index_path.absolute())
    if is_bcf(path):
        with (
            pysam.VariantFile(name, index_filename=index_name) as source,
            pysam.VariantFile(str(extract_path), "wb", header=source.header) as target,
        ):
            yield _IndexedFile(
                list(cast(Iterable[str] | None, source.index) or ()),
                lambda *region: ((record.pos, record) for record in source.fetch(*region)),
                target.write,
            )
        return
    with (
        pysam.TabixFile(name, index=index_name, encoding="latin-1") as table,
        extract_path.open("wb") as file,
    ):
        file.writelines(iter_header_lines(path))
        yield _IndexedFile(
            table.contigs,
            lambda *region: ((int(line.split("\t", 2)[1]), line) for line in table.fetch(*region)),
            lambda line: file.write(f"{line}\n".encode("latin-1")),
        )


def _copy_records(file: _IndexedFile, codes: Integers, positions: Integers) -> bool:
    """Copy what overlaps the loci, and each contig's first record. Return False if that does not suffice."""
    name_indices, names = factorize_chromosomes(file.contigs)
    for contig, name in zip(file.contigs, (names[index] for index in name_indices), strict=True):
        if name not in HUMAN.chromosome_names[1:]:
            return False
        contig_positions = positions[codes == HUMAN.chromosome_names.index("X" if name == "XY" else name)]
        if name == "X" and len(contig_positions):
            return False
        if name.isdecimal() and next(file.fetch(contig, get_max_human_position(int(name)), None), None):
            return False
        first_position, _ = next(file.fetch(contig, 0, None), (0, None))
        if first_position <= 0:
            return False
        _copy_contig(file, contig, [first_position, *np.sort(contig_positions).tolist()])
    return True


def _copy_contig(file: _IndexedFile, contig: str, positions: list[int]) -> None:
    """Copy, once and in order, all records that share POS with one that overlaps any of `positions`."""
    copied_position = 0
    for position in positions:
        overlapping = list(file.fetch(contig, position - 1, position))
        for start in sorted({start for start, _ in overlapping if start > copied_position}):
            candidates = overlapping if start == position else file.fetch(contig, start - 1, start)
            for record_position, record in candidates:
                if record_position == start:
                    file.write(record)
            copied_position = start

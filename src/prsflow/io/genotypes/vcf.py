"""VCF and BCF files, from arrays, imputation or sequencing."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.core.parallel import map_ordered
from prsflow.domain.genome import Genome, summarize_chromosomes
from prsflow.io.genotypes.bgzf import EOF_BLOCK, is_block_header
from prsflow.io.genotypes.cache import CacheRecord, CacheWriter, DecodedFile, TranscodeRequest
from prsflow.io.genotypes.samples import build_sample_table
from prsflow.io.genotypes.sequencing import NO_RECORD, SiteResolver, count_probe_variants
from prsflow.io.genotypes.variants import (
    NO_ALLELE_NAME,
    VARIANT_COLUMNS,
    build_variant_table,
    get_site_indices,
)
from prsflow.io.genotypes.vcf_binary import BinaryReader
from prsflow.io.genotypes.vcf_dosages import VcfRecord, infer_ploidies
from prsflow.io.genotypes.vcf_records import (
    BATCH_SITES,
    NOT_DECODED,
    VcfReader,
    encode_alleles,
    is_bcf,
    read_sample_ids,
)
from prsflow.io.genotypes.vcf_text import TextReader

_BATCH_GENOTYPES = 2**20
_PLOIDY_PROBE_SITES = 5000
_DOSAGE_FIELDS, _DEPTH_FIELDS = {"DS", "HDS"}, {"AD", "DP", "PL"}
_MIN_CARRIER_CALLS, _MIN_SEQUENCED_RECORDS = 5, 100
MAX_SMALL_COHORT = 50  # In a larger one, an omitted site is rare, and is absent for all samples alike.


def read_samples(path: Path) -> pd.DataFrame:
    return build_sample_table(path, read_sample_ids(path))


def validate_file(path: Path, sample_count: int) -> None:
    """Check the end-of-file marker, because truncation between two records causes no parse error."""
    with path.open("rb") as file:
        head = file.read(len(EOF_BLOCK))
        file.seek(max(path.stat().st_size - len(EOF_BLOCK), 0))
        tail = file.read()
    is_bgzf = is_block_header(head)
    if (is_bgzf and tail != EOF_BLOCK) or (head.startswith(b"##") and not tail.endswith(b"\n")):
        terminator = "BGZF end-of-file block" if is_bgzf else "final newline"
        raise InputError(f"{path} is truncated: it lacks the {terminator}. Copy it again.")


def decode_file(request: TranscodeRequest, writer: CacheWriter) -> DecodedFile:
    """Every ALT allele is a variant.

    The selection depends on the complete variant table, so the pass that lists the sites decodes those that
    are likely to be selected. Only the selected variants that it left out are read again.
    """
    reader: VcfReader = BinaryReader(request.path) if is_bcf(request.path) else TextReader(request)
    written_variants, record_indices, assumes_diploid = _scan_file(request.path, reader, writer)
    chromosomes = summarize_chromosomes(written_variants)
    genome = request.infer_genome(chromosomes)
    variants = genome.normalize_loci(written_variants)
    site_indices = get_site_indices(variants)
    # <NON_REF> is a variant only where it is the sole ALT allele, and REF is a base.
    is_redundant = (variants["effect_allele"] == NO_ALLELE_NAME).to_numpy() & (np.bincount(site_indices) > 1)[
        site_indices
    ]
    is_unspecified = (variants["effect_allele"] == NO_ALLELE_NAME) & (variants["other_allele"] == "N")
    selected_mask = request.select_variants(variants, genome) & ~is_redundant & ~is_unspecified.to_numpy()
    fills_gaps, inferred = _infer_sites(
        request, reader, variants[~is_redundant], genome, site_indices[-1] + 1, is_redundant.any()
    )

    table = written_variants.loc[selected_mask, VARIANT_COLUMNS]
    table = table.assign(source_index=np.flatnonzero(selected_mask), is_inferred=False)
    if len(inferred):
        table = _merge_inferred_variants(table, inferred, written_variants, variants, genome)
    source_indices = table["source_index"].to_numpy()
    required_mask = np.zeros(len(variants), bool)
    required_mask[source_indices[source_indices != NO_RECORD]] = True
    is_hemizygous = genome.is_hemizygous(variants)
    x_sites = np.unique(site_indices[is_hemizygous & is_hemizygous[required_mask].any()])
    sex, ploidies = _infer_ploidies(request, reader, x_sites, genome)

    is_stale = assumes_diploid & is_hemizygous & ploidies.any()
    pending_indices = np.flatnonzero(required_mask & ((record_indices == NOT_DECODED) | is_stale))
    alleles: Integers = np.column_stack(
        [variants["allele_index"].to_numpy()[pending_indices], is_hemizygous[pending_indices]]
    )
    records = _iter_cache_records(request, reader, site_indices[pending_indices], alleles, ploidies)
    record_indices[pending_indices] = writer.append_records(records) + np.arange(len(pending_indices))
    record_indices = record_indices[source_indices]
    if (source_indices == NO_RECORD).any():
        reference_records = request.encode_records(np.zeros((1, request.sample_count), np.uint16))
        record_indices[source_indices == NO_RECORD] = writer.append_records(reference_records)
    return DecodedFile(
        table.assign(record_index=record_indices), chromosomes.assign(fills_gaps=fills_gaps), sex
    )


def _scan_file(path: Path, reader: VcfReader, writer: CacheWriter) -> tuple[pd.DataFrame, Integers, Mask]:
    """Return the variant table, and each variant's record index and `assumes_diploid`, as in `SiteBatch`."""
    tables, record_indices, assumes_diploid = [], [], []
    pending_sites, pending_count = [], 0
    for batch in reader.iter_batches():
        first_index = writer.append_records(batch.records)
        record_indices.append(batch.record_indices + first_index * (batch.record_indices != NOT_DECODED))
        assumes_diploid.append(batch.assumes_diploid)
        pending_sites.append(batch.sites)
        pending_count += len(batch.sites)
        if pending_count >= BATCH_SITES:
            tables.append(_build_variants(path, pending_sites))
            pending_sites, pending_count = [], 0
    if pending_count:
        tables.append(_build_variants(path, pending_sites))
    if not tables:
        raise InputError(f"{path} has no variants. Omit it, or export it again.")
    variants = pd.concat(tables, ignore_index=True)
    site_indices = get_site_indices(variants)
    first_indices = np.concatenate(record_indices)[site_indices]
    allele_offsets = (variants["allele_index"].to_numpy() - 1) * (first_indices != NOT_DECODED)
    return variants, first_indices + allele_offsets, np.concatenate(assumes_diploid)[site_indices]


def _build_variants(path: Path, site_tables: list[pa.Table]) -> pd.DataFrame:
    """Return the variant table with `end`: the last base of a record's REF, or of its reference block."""
    sites = pa.concat_tables(site_tables)
    columns = {name: sites[name].combine_chunks() for name in sites.column_names}
    table = build_variant_table(path, columns)
    ends = (table["position"] + table["other_allele"].str.len() - 1).to_numpy(np.int64, copy=True)
    if (is_block := (table["effect_allele"] == NO_ALLELE_NAME).to_numpy()).any():
        info = columns["info"].take(get_site_indices(table)[is_block]).to_pandas()
        block_ends = info.str.extract(r"(?:^|;)END=([0-9]{1,10})", expand=False).fillna("0")
        ends[is_block] = np.maximum(ends[is_block], block_ends.astype(np.int64))
    return table.assign(end=ends)


def _infer_sites(
    request: TranscodeRequest,
    reader: VcfReader,
    variants: pd.DataFrame,
    genome: Genome,
    site_count: int,
    has_non_ref: bool,
) -> tuple[bool, pd.DataFrame]:
    """Return whether omitted sites are homozygous reference, and the scored variants that are implicit."""
    options = request.options
    is_block = variants["effect_allele"] == NO_ALLELE_NAME
    has_blocks = bool((is_block & (variants["end"] > variants["position"])).any())
    may_omit_sites = evidently_omits_sites = False
    if not (has_blocks or has_non_ref) and options.missing_calls != "impute":
        may_omit_sites, evidently_omits_sites = _detect_omitted_sites(request, reader, site_count)
    fills_gaps = may_omit_sites and bool(options.fasta)
    resolves_blocks = has_blocks and (bool(options.fasta) or options.missing_calls != "impute")
    if not (request.read_sites and (fills_gaps or evidently_omits_sites or resolves_blocks)):
        return fills_gaps, pd.DataFrame()
    resolver = SiteResolver(request.path, variants, genome, options, fills_gaps=not has_blocks)
    return fills_gaps, resolver.infer_variants(request.read_sites())


def _detect_omitted_sites(request: TranscodeRequest, reader: VcfReader, site_count: int) -> tuple[bool, bool]:
    """Return whether the first records are compatible with a variant-only VCF, and whether they prove one."""
    if request.sample_count >= MAX_SMALL_COHORT and not request.options.fasta:
        return False, False
    probe_count = min(site_count, count_probe_variants(request.sample_count))
    fields: set[str] = set()
    reference_record_count = reference_call_count = carrier_count = 0
    for record in reader.iter_records(np.arange(probe_count)):
        fields.update(record.fields)
        if "GT" not in record.fields or fields & _DOSAGE_FIELDS:
            return False, False
        with _locate_errors(request.path, record.locus):
            max_alleles = record.read_alleles().max(axis=0)
        reference_record_count += max_alleles.max() == 0
        reference_call_count += int(np.count_nonzero(max_alleles == 0))
        carrier_count += int(np.count_nonzero(max_alleles > 0))
    # Callers such as DeepVariant also write the candidate sites that they rejected.
    has_depth = bool(fields & _DEPTH_FIELDS)
    is_compatible = bool(reference_record_count <= (0.5 if has_depth else 0.1) * probe_count)
    has_only_carriers = not reference_call_count and carrier_count >= _MIN_CARRIER_CALLS
    return is_compatible, is_compatible and (
        has_only_carriers or (has_depth and probe_count >= _MIN_SEQUENCED_RECORDS)
    )


def _merge_inferred_variants(
    table: pd.DataFrame,
    inferred: pd.DataFrame,
    written_variants: pd.DataFrame,
    variants: pd.DataFrame,
    genome: Genome,
) -> pd.DataFrame:
    """Insert `inferred` in locus order, with chromosomes as the file spells them."""
    first_rows = variants.loc[variants["position"] > 0, "chromosome"].drop_duplicates()
    spellings = dict(zip(first_rows, written_variants["chromosome"][first_rows.index], strict=True))
    inferred = inferred.assign(chromosome=inferred["chromosome"].map(spellings), is_inferred=True)
    table = pd.concat([table, inferred[table.columns]], ignore_index=True)
    return table.iloc[np.lexsort((table["position"], genome.encode_chromosomes(table["chromosome"])))]


def _infer_ploidies(
    request: TranscodeRequest, reader: VcfReader, x_sites: Integers, genome: Genome
) -> tuple[Integers, Integers]:
    probe_sites = x_sites[:: 1 + len(x_sites) // _PLOIDY_PROBE_SITES]
    locus = "X"

    def iter_probe_records() -> Iterator[VcfRecord]:
        nonlocal locus
        for record in reader.iter_records(probe_sites):
            locus = record.locus
            yield record

    try:
        sex, ploidies = infer_ploidies(iter_probe_records(), request.read_sex, genome.is_human)
    except InputError as error:
        raise InputError(f"{request.path}, at {locus}: {error}") from None
    sex = np.broadcast_to(sex, request.sample_count).copy()
    sex[request.removed_indices] = 0
    return sex, ploidies


def _iter_cache_records(
    request: TranscodeRequest,
    reader: VcfReader,
    site_indices: Integers,
    alleles: Integers,
    ploidies: Integers,
) -> Iterator[CacheRecord]:
    """`alleles` has a row per element of `site_indices`: the allele index, and 1 if it is hemizygous."""
    unique_sites, starts = np.unique(site_indices, return_index=True)
    records = reader.iter_records(unique_sites)
    items = zip(np.split(alleles, starts)[1:], records, strict=False)

    def decode_batch(batch: list[tuple[Integers, VcfRecord]]) -> list[CacheRecord]:
        cache_records = []
        for site_alleles, record in batch:
            pairs = [
                (index, ploidies if is_hemizygous else 0) for index, is_hemizygous in site_alleles.tolist()
            ]
            with _locate_errors(request.path, record.locus):
                cache_records += encode_alleles(request, record, pairs)
        return cache_records

    batch_size = min(1 + _BATCH_GENOTYPES // request.sample_count, BATCH_SITES)
    batches = iter(lambda: list(islice(items, batch_size)), [])
    return chain.from_iterable(map_ordered(decode_batch, batches, request.threads))


@contextmanager
def _locate_errors(path: Path, locus: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, at {locus}: {error}") from None

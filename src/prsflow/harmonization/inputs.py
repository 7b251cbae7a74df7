"""Use external files before the genotypes are read: validate them, and select the variants to decode."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, create_info
from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN, Genome
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.settings import GenotypeOptions
from prsflow.harmonization.candidates import SearchResult, search_batch
from prsflow.harmonization.coverage import describe_format, raise_low_coverage
from prsflow.harmonization.fasta import ReferenceSequence
from prsflow.harmonization.keys import (
    POSITION_BITS,
    VariantIndex,
    encode_batch,
    encode_ids,
    encode_loci,
    get_variant_index,
    parse_loci_from_ids,
)
from prsflow.harmonization.liftover import LiftoverStatus, lift_positions, list_chains, open_chain
from prsflow.harmonization.matching import resolve_with_liftover
from prsflow.io.external import (
    LOCATION_ALIASES,
    Batch,
    ExternalFile,
    count_rows,
    find_columns,
    has_location,
    to_alias,
)
from prsflow.io.genotypes.filters import KeyedFilter, Prefilter
from prsflow.io.genotypes.paths import requires_transcoding
from prsflow.io.scoring_files.catalog import ScoringFileInput, download_chain, is_catalog_id
from prsflow.io.scoring_files.header import ScoringFile, open_scoring_file
from prsflow.io.scoring_files.reader import iter_scoring_batches, parse_weights
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.io.sumstats.reader import iter_sumstats_batches, open_sumstats
from prsflow.io.tables.dialect import detect_dialect

_PROBE_BATCHES = 2
_MIN_PROBE_FRACTION = 0.05
_NON_ANNOTATION_ALIASES = frozenset(["a1", "a2", "ref", "alt", "effect_allele", "other_allele", "cm"])
_SITE_ROLES = ["id", "chromosome", "position", "effect_allele", "other_allele"]


def validate_sumstats(sumstats: SummaryStatisticsInput) -> Diagnostic:
    """Parse the header and the first batch, and report the detected format and effect allele column."""
    from prsflow.io.sumstats import values  # Imports scipy, which scoring files do not need.

    file = open_sumstats(sumstats)
    batch = next(iter_sumstats_batches(file))
    file.parse_numbers(batch, "position")
    values.parse_statistics(file, batch)
    if sumstats.needs_sample_size and not (
        sumstats.sample_size or values.can_determine_sample_size(file, batch)
    ):
        values.raise_missing_sample_size(file)
    diagnostic = _report_format(file)
    if "ambiguous_alleles" in file.metadata:
        diagnostic.message.template += " Tools differ on this layout, so the run verifies the effect allele."
    return diagnostic


def validate_scoring_file(scoring_file: ScoringFileInput) -> Diagnostic:
    """Like `validate_sumstats`, for a scoring file. A PGS Catalog ID is not downloaded."""
    if is_catalog_id(scoring_file.path):
        return create_info(
            "catalog_score",
            "{pgs_id} is downloaded from the PGS Catalog, unless it is cached.",
            pgs_id=scoring_file.path,
        )
    file = open_scoring_file(Path(scoring_file.path), scoring_file.columns)
    batch = next(iter_scoring_batches(file))
    file.parse_numbers(batch, "position")
    parse_weights(file, batch)
    file.parse_frequencies(batch)
    return _report_format(file)


def _report_format(file: ExternalFile) -> Diagnostic:
    description = describe_format(file)
    template = description.template + (" Its positions are in {genome_build}." if file.genome_build else "")
    return create_info("external_file_format", template, genome_build=file.genome_build, **description.fields)


def create_variant_filter(
    *,
    sumstats: Sequence[SummaryStatisticsInput] = (),
    scoring_files: Sequence[ScoringFileInput] = (),
    genome_build: str | None = None,
    chains: Sequence[str] = (),
    fasta: str | None = None,
) -> KeyedFilter:
    """Return a predicate for the variants whose ID or locus, as written or lifted, is in any of the files.

    With `fasta`, that includes the loci of every alignment of a scoring file's indels.
    """

    @cache
    def read_keys(genome: Genome) -> tuple[Integers, Integers]:
        readers: list[tuple[ExternalFile, Iterator[Batch]]] = [
            (file, iter_sumstats_batches(file)) for file in map(open_sumstats, sumstats)
        ]
        readers += _open_scoring_files(scoring_files)
        loci: Integers = np.zeros(0, np.uint64)
        ids, reference = loci, ReferenceSequence(fasta, genome) if fasta else None
        for file, batches in readers:
            file_loci, file_ids = [], []
            lifted_files = [
                replace(file, chain_path=chain.path)
                for chain in list_chains(chains, file.genome_build, genome_build)
            ]
            for batch in batches:
                for candidate in (*lifted_files, file):
                    keys, identifiers = encode_batch(candidate, batch, genome)
                    file_loci.append(keys.locus)
                    if reference and isinstance(file, ScoringFile):
                        file_loci.append(reference.encode_equivalents(keys, identifiers)[1].locus)
                file_ids += [keys.id, keys.rsid[keys.rsid != keys.id]]
            loci, ids = _merge_keys(loci, *file_loci), _merge_keys(ids, *file_ids)
        return loci, ids

    def select_variants(variants: pd.DataFrame, genome: Genome) -> Mask:
        (loci, ids), index = read_keys(genome), VariantIndex(variants, genome)
        mask = _is_member(index.locus, loci) | _is_member(index.keys.id, ids)
        mask[index.alias_indices[_is_member(index.alias_keys, ids)]] = True
        sites = index.sites
        mask[sites.index[sites.isin(sites[mask[sites.index]])]] = True
        return mask

    def create_prefilter() -> Prefilter:
        loci, ids = read_keys(HUMAN)

        def select_records(chromosomes: pa.Array, positions: Floats, record_ids: pa.Array) -> Mask:
            mask = _is_member(encode_loci(chromosomes.dictionary_encode(), positions, HUMAN), loci)
            return mask if mask.all() else mask | _is_member(encode_ids(record_ids), ids)

        return select_records

    def read_loci() -> tuple[Integers, Integers] | None:
        builds = {file.genome_build for file, _ in _open_scoring_files(scoring_files)}
        if sumstats or chains or (genome_build and builds - {None, genome_build}):
            return None
        return np.divmod(read_keys(HUMAN)[0].astype(np.int64), 2**POSITION_BITS)

    return KeyedFilter(select_variants, create_prefilter, read_loci)


def read_scoring_sites(
    scoring_files: Sequence[ScoringFileInput], genome_build: str | None = None, chains: Sequence[str] = ()
) -> pd.DataFrame:
    """Return the distinct id, chromosome, position, effect_allele and other_allele of the files' rows.

    Text is as written, and '' if absent. The position is 0 if neither a column nor the ID has one. A file is
    lifted if it declares the build that a chain starts from.
    """
    tables = []
    for file, batches in _open_scoring_files(scoring_files):
        file_chains = list_chains(chains, file.genome_build, genome_build) if file.genome_build else []
        for batch in batches:
            empty_column = pa.repeat("", count_rows(batch))
            columns = {role: batch.get(role, empty_column) for role in _SITE_ROLES}
            positions = np.nan_to_num(file.parse_numbers(batch, "position"))
            id_chromosomes, id_positions = parse_loci_from_ids(columns["id"])
            columns["chromosome"] = pc.if_else(positions > 0, columns["chromosome"], id_chromosomes)
            columns["position"] = np.where(positions > 0, positions, id_positions).astype(np.int64)
            tables.append(pa.table(_lift_sites(columns, file_chains[0].path) if file_chains else columns))
    if not tables:
        return pd.DataFrame(columns=_SITE_ROLES, dtype="str").astype({"position": np.int64})
    return pa.concat_tables(tables).to_pandas().drop_duplicates(ignore_index=True)


def _lift_sites(columns: dict[str, Any], chain_path: Path) -> dict[str, Any]:
    old_codes = HUMAN.encode_chromosomes(columns["chromosome"].to_pandas()) * (columns["position"] > 0)
    codes, positions, status = lift_positions(chain_path, old_codes, columns["position"], HUMAN)
    lifted = columns | {"chromosome": pa.array(HUMAN.chromosome_names).take(codes), "position": positions}
    for role in ("effect_allele", "other_allele"):
        alleles = columns[role].to_pandas().str.upper()
        complements = alleles.str.translate(str.maketrans("ACGT", "TGCA")).str[::-1]
        lifted[role] = pa.array(
            alleles.mask(status == LiftoverStatus.STRAND_CHANGED, complements), pa.string()
        )
    return lifted


def prepare_chains(
    inputs: Sequence[SummaryStatisticsInput | ScoringFileInput],
    genotype_paths: Sequence[Path],
    options: GenotypeOptions,
    genome_build: str | None,
    chains: Sequence[str],
    genotypes: Genotypes | None = None,
) -> None:
    """Validate `chains` or, if there are none, download those for files that declare another genome build.

    Nothing is downloaded for a file that can match by rsID. `genotypes` is `genotype_paths`, if already open.
    """
    from prsflow.io.genotypes.opening import open_genotypes

    for path in chains:
        open_chain(Path(path))
    for file, batches in map(_open_input, inputs if genome_build and not chains else ()):
        if not (genome_build and file.genome_build) or file.genome_build == genome_build:
            continue
        if not _has_rsids(next(batches).get("id", pa.array([], pa.string()))):
            download_chain(file.genome_build, genome_build)
        elif any(map(requires_transcoding, genotype_paths)):
            with suppress(InputError):  # The genotypes' IDs are not known yet, and may suffice.
                download_chain(file.genome_build, genome_build)
        else:
            genotypes = genotypes or open_genotypes(genotype_paths, options=options)
            if not _has_rsids(pa.array(genotypes.variants["id"])):
                download_chain(file.genome_build, genome_build)


def _has_rsids(ids: pa.Array) -> bool:
    return 2 * (pc.sum(pc.starts_with(ids, "rs", ignore_case=True)).as_py() or 0) > len(ids)


def validate_genome_build(
    file_input: SummaryStatisticsInput | ScoringFileInput,
    genotypes: Genotypes,
    genome_build: str | None,
    chains: Sequence[str],
) -> list[Diagnostic]:
    """Match a file's first rows, and report a build mismatch or a liftover.

    Raises `InputError` if those rows are the entire file, and almost none is in the genotypes.
    """
    file, all_batches = _open_input(file_input)
    batches = list(islice(all_batches, _PROBE_BATCHES + 1))
    is_complete, index = (
        len(batches) <= _PROBE_BATCHES,
        get_variant_index(genotypes.variants, genotypes.genome),
    )

    def search_file(candidate: ExternalFile) -> Iterator[SearchResult]:
        for batch in batches:
            status, weights = np.zeros(count_rows(batch), np.uint8), np.ones(count_rows(batch))
            yield search_batch(candidate, batch, index, status=status, coverage_weights=weights, values={})

    matches = resolve_with_liftover(file, search_file, genome_build, chains, len(index), counts_alleles=True)
    row_count = len(matches.status)
    min_count = max(_MIN_PROBE_FRACTION * min(row_count, len(index)) * bool(matches.build_mismatch), 1)
    if is_complete and row_count and matches.matched_count < min_count:
        raise_low_coverage(
            matches, f"only {matches.matched_count:,} of its {row_count:,} rows match the genotypes."
        )
    return matches.diagnostics


def _open_input(
    file_input: SummaryStatisticsInput | ScoringFileInput,
) -> tuple[ExternalFile, Iterator[Batch]]:
    if isinstance(file_input, ScoringFileInput):
        return _open_scoring_files([file_input])[0]
    file = open_sumstats(file_input)
    return file, iter_sumstats_batches(file)


def open_annotations(path: Path) -> ExternalFile:
    """Every column but the ID, position and alleles is an annotation, with the role `annotation NAME`."""
    aliases = frozenset(" ".join(LOCATION_ALIASES.values()).split())
    dialect = detect_dialect(path, lambda name: to_alias(name) in aliases)
    names = [
        name
        for name in dialect.column_names
        if name and to_alias(name) not in aliases | _NON_ANNOTATION_ALIASES
    ]
    columns = find_columns(dialect.column_names, LOCATION_ALIASES)
    if not (names and has_location(columns)):
        raise InputError(
            f"{path}: `annotations` requires a column `id`, or `chromosome` and `position`, and a numeric "
            f"column per annotation. Its columns are: {', '.join(dialect.column_names[:20])}."
        )
    file = ExternalFile(
        path, dialect, "annotations", columns | {f"annotation {name}": name for name in names}
    )
    batch = next(file.iter_batches())
    for name in names:
        file.parse_numbers(batch, f"annotation {name}")
    return file


def read_annotations(path: Path, variants: pd.DataFrame, genome: Genome) -> pd.DataFrame:
    """Return the annotations by `variant_index`, matched by ID and else by locus. A missing value is 0."""
    file, index = open_annotations(path), get_variant_index(variants, genome)
    names = {role: name for role, name in file.columns.items() if role not in LOCATION_ALIASES}
    tables_by_id, tables_by_locus, row_count = [], [], 0
    for batch in file.iter_batches():
        keys, _ = encode_batch(file, batch, genome)
        values = pd.DataFrame(
            {name: file.parse_numbers(batch, role) for role, name in names.items()}, dtype=np.float32
        )
        if np.isinf(values).any(axis=None):
            raise InputError(f"{path}: an annotation is infinite. Correct it, or leave the cell empty.")
        id_rows, id_indices = index.by_id.find_pairs(keys.id)
        keys.locus[id_rows] = 0
        locus_rows, locus_indices = index.by_locus.find_pairs(keys.locus)
        tables_by_id.append(values.iloc[id_rows].set_axis(id_indices))
        tables_by_locus.append(values.iloc[locus_rows].set_axis(locus_indices))
        row_count += len(values)
    table = pd.concat([*tables_by_id, *tables_by_locus]).fillna(0).rename_axis("variant_index")
    if len(table) < max(_MIN_PROBE_FRACTION * min(row_count, len(variants)), 1):
        raise InputError(
            f"{path}: only {len(table):,} of its {row_count:,} rows are in the genotypes. "
            "In `annotations`, use the genotypes' IDs, or positions in their genome build."
        )
    return table[~table.index.duplicated()].sort_index()


def _open_scoring_files(inputs: Sequence[ScoringFileInput]) -> list[tuple[ExternalFile, Iterator[Batch]]]:
    files = [open_scoring_file(Path(scoring_file.path), scoring_file.columns) for scoring_file in inputs]
    return [(file, iter_scoring_batches(file)) for file in files]


def _merge_keys(*key_arrays: Integers) -> Integers:
    """Return the sorted nonzero union. np.unique hashes first, which is far slower for millions of keys."""
    sorted_keys = np.sort(np.concatenate(key_arrays))
    return sorted_keys[np.diff(sorted_keys, prepend=np.uint64(0)) != 0]


def _is_member(keys: Integers, sorted_keys: Integers) -> Mask:
    return (keys != 0) & (np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys))

"""Open one or more genotype files, of any format, as one `Genotypes`.

A format is a module that is imported on first use. It defines `read_samples(path)` and
`validate_file(path, sample_count)`, and either `open_file(path)` or, if it requires transcoding,
`decode_file(request, writer)`.
"""

import importlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import NamedTuple

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ValidationReport
from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS, GenotypeOptions
from prsflow.io.genotypes.cache import TranscodeRequest, open_cache, write_cache
from prsflow.io.genotypes.filters import KeyedFilter, SiteReader, VariantFilter
from prsflow.io.genotypes.merging import merge_files
from prsflow.io.genotypes.paths import (
    expand_paths,
    get_format,
    get_sidecar_paths,
    requires_transcoding,
    validate_unique_paths,
)
from prsflow.io.genotypes.samples import concat_samples, group_files
from prsflow.io.genotypes.sequencing import (
    MissingAsReferenceReader,
    validate_bed_reference,
    validate_missing_calls,
    validate_reference_calls,
)
from prsflow.io.genotypes.variants import GenotypeFile

_MODULES_BY_FORMAT = {"plink1": "bed", "pgen": "pgen", "bgen": "bgen", "vcf": "vcf"}
_MAX_VARIANT_TABLE_BYTES = 64 * 2**20


class ValidatedFiles(NamedTuple):
    """`samples` is as from `read_samples`. `genotypes` is None unless all files open in seconds."""

    samples: pd.DataFrame
    genotypes: Genotypes | None


def read_samples(paths: Sequence[Path]) -> pd.DataFrame:
    """Return `open_genotypes(paths).samples` without reading any variant, so without sexes from ploidy."""
    return _merge_samples(paths, [_load_format(path).read_samples(path) for path in paths])


def validate_files(
    paths: Sequence[Path], options: GenotypeOptions = DEFAULT_GENOTYPE_OPTIONS
) -> ValidatedFiles:
    """Raise one `InputError` with every error that can be detected in seconds."""
    validate_unique_paths(paths)
    report, sample_tables = ValidationReport(), []
    for path in paths:
        with report.collect_errors():
            sample_tables.append(_read_validated_samples(path))
    report.raise_errors()
    samples, genotypes = _merge_samples(paths, sample_tables), None
    plink_paths = [path for path in paths if not requires_transcoding(path)]
    variant_table_bytes = sum(get_sidecar_paths(path)[0].stat().st_size for path in plink_paths)
    if plink_paths and variant_table_bytes <= _MAX_VARIANT_TABLE_BYTES:
        genotypes = open_genotypes(plink_paths, options=options)
    return ValidatedFiles(samples, genotypes if len(plink_paths) == len(paths) else None)


def transcode_file(
    path: Path,
    cache_path: Path,
    threads: int,
    variant_filter: VariantFilter | None = None,
    options: GenotypeOptions = DEFAULT_GENOTYPE_OPTIONS,
    read_sites: SiteReader | None = None,
    cohort_paths: Sequence[Path] = (),
    match_removed: Callable[[pd.Series], Mask] | None = None,
) -> None:
    """Write the variants of a BGEN or VCF file that pass `variant_filter` to a genotype cache.

    `read_sites` gives the sites to add where a sequencing VCF leaves them implicit. Any of `cohort_paths` may
    declare the sexes that scale dosages on X. `match_removed` maps IIDs to the mask of samples to blank.
    """
    samples = _read_validated_samples(path)

    def read_sex() -> Integers:
        sex_by_id = read_samples(cohort_paths or [path]).set_index("IID")["sex"]
        return sex_by_id.reindex(samples["IID"], fill_value=0).to_numpy()

    removed_indices = np.flatnonzero(match_removed(samples["IID"]) if match_removed else [])
    request = TranscodeRequest(
        path, len(samples), threads, options, variant_filter, read_sites, read_sex, removed_indices
    )
    write_cache(cache_path, partial(_load_format(path).decode_file, request))


def open_genotypes(
    paths: Sequence[Path],
    cache_paths: Mapping[Path, Path] = MappingProxyType({}),
    options: GenotypeOptions = DEFAULT_GENOTYPE_OPTIONS,
) -> Genotypes:
    """Return all `paths` as one cohort, with the genome that fits their chromosomes.

    `cache_paths` maps each path that requires transcoding to the output of `transcode_file`.
    """
    validate_unique_paths(paths)
    files = [_open_file(path, cache_paths, options) for path in paths]
    genotypes = merge_files(files, options.autosome_count)
    arguments = (paths[0], genotypes.reader, genotypes.variant_count, genotypes.sample_count)
    if options.missing_calls is None:
        validate_missing_calls(*arguments)
    if options.missing_calls != "impute" and get_format(paths[0]) != "vcf":
        validate_reference_calls(*arguments)
    return genotypes


@contextmanager
def open_with_temporary_cache(
    patterns: Sequence[str],
    threads: int,
    variant_filter: VariantFilter | None = None,
    options: GenotypeOptions = DEFAULT_GENOTYPE_OPTIONS,
    read_sites: SiteReader | None = None,
) -> Iterator[Genotypes]:
    """Open `patterns`, transcoding BGEN and VCF files into a temporary directory under TMPDIR."""
    paths = expand_paths(patterns)
    transcoded_paths = list(filter(requires_transcoding, paths))
    if transcoded_paths:
        validate_files(paths, options)
    read_sites = read_sites and cache(read_sites)
    with tempfile.TemporaryDirectory(prefix="prsflow-") as directory:
        cache_paths = {path: Path(directory, f"{index}.cache") for index, path in enumerate(transcoded_paths)}

        def transcode_and_open(source_paths: Sequence[Path]) -> Genotypes:
            for path, cache_path in zip(source_paths, cache_paths.values(), strict=True):
                transcode_file(path, cache_path, threads, variant_filter, options, read_sites, paths)
            return open_genotypes(paths, cache_paths, options)

        genotypes = None
        if isinstance(variant_filter, KeyedFilter) and read_sites and set(map(get_format, paths)) == {"vcf"}:
            from prsflow.io.genotypes.vcf_index import contains_named_sites, extract_records

            with suppress(InputError):  # The full read raises it again, with the path of the user's file.
                if extract_paths := extract_records(paths, Path(directory), variant_filter, options):
                    extracted = transcode_and_open(extract_paths)
                    genotypes = extracted if contains_named_sites(extracted.variants, read_sites()) else None
        yield transcode_and_open(transcoded_paths) if genotypes is None else genotypes


def _merge_samples(paths: Sequence[Path], sample_tables: list[pd.DataFrame]) -> pd.DataFrame:
    return concat_samples([batch.samples for batch in group_files(paths, sample_tables)])


def _open_file(path: Path, cache_paths: Mapping[Path, Path], options: GenotypeOptions) -> GenotypeFile:
    module = _load_format(path)
    if requires_transcoding(path):
        file = open_cache(cache_paths[path], path, module.read_samples(path))
    else:
        file = module.open_file(path)
    if options.missing_calls != "reference":
        return file
    if get_format(path) == "plink1":
        validate_bed_reference(path, file.reader, len(file.variants), len(file.samples))
    reader = MissingAsReferenceReader(file.reader)
    return replace(file, reader=reader, reference_chromosomes=tuple(file.chromosomes["name"]))


def _read_validated_samples(path: Path) -> pd.DataFrame:
    module = _load_format(path)
    samples = module.read_samples(path)
    module.validate_file(path, len(samples))
    return samples


def _load_format(path: Path) -> ModuleType:
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(
            f"{path} cannot be opened: {error.strerror}. Check its path and permissions."
        ) from None
    return importlib.import_module(f"prsflow.io.genotypes.{_MODULES_BY_FORMAT[get_format(path)]}")

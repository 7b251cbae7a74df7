"""Combine genotype files into one cohort.

Files that have samples in common form a batch: their variants are concatenated, for the samples that are in
all of them. Batches are then stacked: their samples are concatenated, for the union of their variants.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.genome import Genome, infer_genome
from prsflow.domain.genotypes.blocks import MISSING, Block, Dosages, concat_blocks, to_dosages
from prsflow.domain.genotypes.dataset import Genotypes, Reader
from prsflow.io.genotypes.samples import SampleBatch, concat_samples, group_files
from prsflow.io.genotypes.variants import NO_ALLELE_NAME, VARIANT_COLUMNS, GenotypeFile

_ABSENT_MISSING, _ABSENT_REFERENCE = -1, -2
_STACK_VARIANTS = 64


@dataclass(frozen=True)
class MultiFileReader:
    """`offsets` holds each file's first variant index, then the total. An order of None is the identity."""

    readers: list[Reader]
    offsets: Integers
    sample_orders: list[Integers | None]

    @property
    def has_dosages(self) -> bool:
        return any(reader.has_dosages for reader in self.readers)

    def read(self, variant_indices: Integers) -> Block:
        bounds = np.searchsorted(variant_indices, self.offsets)
        file_indices = np.flatnonzero(np.diff(bounds)).tolist() or [0]
        return concat_blocks(
            [
                self._read_file(index, variant_indices[bounds[index] : bounds[index + 1]])
                for index in file_indices
            ]
        )

    def _read_file(self, file_index: int, variant_indices: Integers) -> Block:
        block = self.readers[file_index].read(variant_indices - self.offsets[file_index])
        if self.has_dosages:
            block = to_dosages(block)
        order = self.sample_orders[file_index]
        return block if order is None else block.select_samples(order)


@dataclass(frozen=True)
class MultiBatchReader:
    """`source_indices[batch, variant]` is an index into that batch's reader, or an `_ABSENT_` code."""

    readers: list[Reader]
    sample_counts: list[int]
    source_indices: Integers
    flip_masks: Mask

    @property
    def has_dosages(self) -> bool:
        return any(reader.has_dosages for reader in self.readers)

    def read(self, variant_indices: Integers) -> Block:
        # Calls are stacked as dosages, which are eight times larger, so only a few variants at a time.
        starts = range(0, max(len(variant_indices), 1), _STACK_VARIANTS)
        return concat_blocks(
            [self._stack(variant_indices[start : start + _STACK_VARIANTS]) for start in starts]
        )

    def _stack(self, variant_indices: Integers) -> Block:
        batch_values = []
        for batch_index, reader in enumerate(self.readers):
            sources = self.source_indices[batch_index, variant_indices]
            values = np.zeros((len(sources), self.sample_counts[batch_index]), np.uint16)
            values[sources == _ABSENT_MISSING] = MISSING
            unique_sources, inverse = np.unique(sources[sources >= 0], return_inverse=True)
            values[sources >= 0] = to_dosages(reader.read(unique_sources)).values[inverse]
            batch_values.append(
                Dosages(values).flip_alleles(self.flip_masks[batch_index, variant_indices]).values
            )
        block = Dosages(np.concatenate(batch_values, axis=1))
        return block if self.has_dosages else block.to_calls()


def merge_files(files: Sequence[GenotypeFile], autosome_count: int | None) -> Genotypes:
    """Return one dataset, with the genome that fits all `files` and the declared `autosome_count`."""
    source = f"{files[0].path}" + f" and {len(files) - 1} other file(s)" * (len(files) > 1)
    genome, evidence = infer_genome(pd.concat([file.chromosomes for file in files]), autosome_count, source)
    batches = group_files([file.path for file in files], [file.samples for file in files])
    files = [replace(file, variants=genome.normalize_loci(file.variants)) for file in files]
    files_by_batch = [[files[index] for index in batch.file_indices] for batch in batches]
    datasets = [_concat_files(*arguments, genome) for arguments in zip(files_by_batch, batches, strict=True)]
    dataset = datasets[0] if len(datasets) == 1 else _stack_batches(datasets, files_by_batch)
    diagnostics = _describe_merge(files, batches)
    if evidence and not autosome_count:
        template = (
            "The genome is not read as human, because {evidence}. It has {autosome_count:,} autosomes; "
            "`genome` overrides the number."
        )
        diagnostics.append(
            create_info("genome_inferred", template, evidence=evidence, autosome_count=genome.autosome_count)
        )
    return replace(dataset, variants=dataset.variants[VARIANT_COLUMNS], diagnostics=tuple(diagnostics))


def _describe_merge(files: Sequence[GenotypeFile], batches: Sequence[SampleBatch]) -> list[Diagnostic]:
    diagnostics = []
    if excluded_count := sum(batch.excluded_count for batch in batches):
        batch = max(batches, key=lambda batch: batch.excluded_count)
        smallest_file = min(
            (files[index] for index in batch.file_indices), key=lambda file: len(file.samples)
        )
        diagnostics.append(
            create_warning(
                "samples_not_in_all_files",
                "{sample_count:,} sample(s) are excluded because they are not in every genotype file. "
                "{file_name} has the fewest samples.",
                sample_count=SampleCount(excluded_count),
                file_name=smallest_file.path.name,
            )
        )
    if site_count := max(file.inferred_count for file in files):
        template = (
            "Up to {site_count:,} scored sites per genotype file have no record, and take REF from `fasta`."
        )
        diagnostics.append(create_info("reference_sites_added", template, site_count=site_count))
    return diagnostics


def _concat_files(files: Sequence[GenotypeFile], batch: SampleBatch, genome: Genome) -> Genotypes:
    if len(files) == 1:
        return Genotypes(batch.samples, files[0].variants, files[0].reader, genome)
    _validate_distinct_variants(files)
    orders = [
        None if np.array_equal(order, np.arange(len(file.samples))) else order
        for file, order in zip(files, batch.sample_orders, strict=True)
    ]
    offsets = np.cumsum([0, *(len(file.variants) for file in files)])
    reader: Reader = MultiFileReader([file.reader for file in files], offsets, orders)
    variants = pd.concat([file.variants for file in files], ignore_index=True)
    if any(file.inferred_count for file in files):
        # Where a chromosome spans several files, each infers the sites that the others have.
        is_inferred = variants["is_inferred"].eq(True)
        loci = variants[["chromosome", "position", "effect_allele", "other_allele"]]
        is_duplicate = loci.iloc[np.argsort(is_inferred, kind="stable")].duplicated().sort_index()
        indices = np.flatnonzero(~(is_inferred & is_duplicate))
        if len(indices) < len(variants):
            flip_masks = np.zeros((1, len(indices)), bool)
            reader = MultiBatchReader([reader], [len(batch.samples)], indices[None], flip_masks)
            variants = variants.iloc[indices].reset_index(drop=True)
    return Genotypes(batch.samples, variants, reader, genome)


def _validate_distinct_variants(files: Sequence[GenotypeFile]) -> None:
    loci = [file.variants[["position", "chromosome", "id"]] for file in files]
    for first, second in combinations(range(len(files)), 2):
        if len(loci[first]) > files[first].inferred_count and loci[first].equals(loci[second]):
            raise InputError(
                f"{files[first].path} and {files[second].path} have the same variants, and samples in "
                "common. Remove the duplicate file, or the duplicate samples from one of them."
            )


def _stack_batches(
    datasets: Sequence[Genotypes], files_by_batch: Sequence[Sequence[GenotypeFile]]
) -> Genotypes:
    genome = datasets[0].genome
    _validate_common_chromosomes(files_by_batch, genome)
    rows = pd.concat([_add_merge_keys(dataset.variants) for dataset in datasets], ignore_index=True)
    keys = ["chromosome", "position", "unmapped_id", "allele_pair", "occurrence"]
    rows["union_index"] = rows.groupby(keys, sort=False).ngroup()
    variants = rows.drop_duplicates("union_index").reset_index(drop=True)
    groups = rows.assign(id=rows["id"].where(rows["id"] != ".")).groupby("union_index")
    variants = variants.assign(id=groups["id"].first().fillna("."), info=groups["info"].min())
    source_indices = np.full((len(datasets), len(variants)), _ABSENT_MISSING, np.int32)
    flip_masks = np.zeros(source_indices.shape, bool)
    is_superseded = np.zeros(len(variants), bool)
    bounds = np.cumsum([0, *(dataset.variant_count for dataset in datasets)])
    for index, files in enumerate(files_by_batch):
        batch_rows = rows.iloc[bounds[index] : bounds[index + 1]].reset_index(drop=True)
        union_indices, sources = batch_rows["union_index"].to_numpy(), source_indices[index]
        names = [name for file in files for name in file.reference_chromosomes]
        sources[variants["chromosome"].isin(genome.normalize_chromosomes(names))] = _ABSENT_REFERENCE
        sources[union_indices] = np.arange(len(batch_rows))
        counted_alleles = variants["effect_allele"].array.take(union_indices)
        flip_masks[index, union_indices] = batch_rows["effect_allele"] != counted_alleles
        for allele_column in ("other_allele", "effect_allele"):
            targets, monomorphic_indices = _match_monomorphic_rows(variants, batch_rows, allele_column)
            is_superseded[union_indices[monomorphic_indices]] = True
            is_absent = sources[targets] < 0
            sources[targets[is_absent]] = monomorphic_indices[is_absent]
            flip_masks[index, targets[is_absent]] = allele_column == "effect_allele"
    order = np.lexsort((variants["position"], genome.encode_chromosomes(variants["chromosome"])))
    order = order[~is_superseded[order]]
    readers, sample_counts = [data.reader for data in datasets], [data.sample_count for data in datasets]
    reader = MultiBatchReader(readers, sample_counts, source_indices[:, order], flip_masks[:, order])
    samples = concat_samples([dataset.samples for dataset in datasets])
    return Genotypes(samples, variants.iloc[order].reset_index(drop=True), reader, genome)


def _add_merge_keys(variants: pd.DataFrame) -> pd.DataFrame:
    """A SNP's alleles are unordered. An indel's are not: A/AT and AT/A are an insertion and a deletion."""
    effect, other = variants["effect_allele"], variants["other_allele"]
    is_reversed = (effect.str.len() == other.str.len()) & (effect > other)
    keyed = variants[VARIANT_COLUMNS].assign(
        unmapped_id=variants["id"].where(variants["position"] == 0, ""),
        allele_pair=(effect + "/" + other).where(~is_reversed, other + "/" + effect),
    )
    return keyed.assign(
        occurrence=keyed.groupby(["chromosome", "position", "unmapped_id", "allele_pair"]).cumcount()
    )


def _match_monomorphic_rows(
    variants: pd.DataFrame, batch_rows: pd.DataFrame, allele_column: str
) -> tuple[Integers, Integers]:
    """Pair each SNP of `variants` with the batch's row, if any, that has only its `allele_column` allele."""
    keys = ["chromosome", "position", "unmapped_id"]
    monomorphic = batch_rows[batch_rows["effect_allele"] == NO_ALLELE_NAME]
    is_snp = (variants["allele_pair"].str.len() == 3) & (variants["effect_allele"] != NO_ALLELE_NAME)
    pairs = pd.merge(
        variants.loc[is_snp, [*keys, allele_column]].reset_index(names="target"),
        monomorphic[[*keys, "other_allele"]].reset_index(names="source"),
        left_on=[*keys, allele_column],
        right_on=[*keys, "other_allele"],
    )
    return pairs["target"].to_numpy(), pairs["source"].to_numpy()


def _validate_common_chromosomes(files_by_batch: Sequence[Sequence[GenotypeFile]], genome: Genome) -> None:
    """Files of different chromosomes without a common sample indicate mismatched IDs, not batches."""
    paths: list[Path] = [files[0].path for files in files_by_batch]
    codes = [
        set(genome.encode_chromosomes([name for file in files for name in file.chromosomes["name"]]))
        for files in files_by_batch
    ]
    for path, batch_codes in zip(paths, codes, strict=True):
        if batch_codes.isdisjoint(codes[0]):
            raise InputError(
                f"{paths[0]} and {path} have neither a sample ID nor a chromosome in common. If they are of "
                "the same samples, give them the same IDs, for example with bcftools reheader --samples."
            )

"""The LD file: one Arrow record batch per chromosome, written once and then memory-mapped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.parallel import limit_blas_threads
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Block, Calls, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.ld.band import TILE_SIZE, BandMatrix, StandardizedVariants, compute_band
from prsflow.stats.linalg import orthonormalize_covariates

_COLUMN_DTYPES = {
    "variant_indices": "int64",
    "position": "int64",
    "frequency": "float64",
    "planes": "uint64",
    "band_indices": "int64",
    "values": "int8",
    "offsets": "int64",
    "first_columns": "int64",
}


@dataclass(frozen=True)
class ChromosomeLD:
    """A chromosome's variants in position order, with the calls of the LD sample and their correlations.

    `planes[i]` holds two bit masks over samples: carriers of the counted allele, and carriers of the other.
    Heterozygotes are in both, and missing calls in neither. Row j of `band` is the variant at index
    `band_indices[j]` of these arrays.
    """

    variant_indices: Integers
    position: Integers
    frequency: Floats
    planes: Integers
    band_indices: Integers
    band: BandMatrix


@dataclass(frozen=True)
class LDMatrix:
    """A block-diagonal LD matrix on disk. `batches` has the file and record batch of each chromosome.

    `sample_count` is the size of the LD sample, and `background_r2` the mean r2 of unlinked variants in it.
    """

    batches: tuple[tuple[Path, int], ...]
    sample_count: int
    background_r2: float

    def __len__(self) -> int:
        return len(self.batches)

    def read_chromosome(self, index: int) -> ChromosomeLD:
        path, batch_index = self.batches[index]
        batch = _open_arrow_file(path).get_batch(batch_index)
        arrays = {name: batch[name].values.to_numpy() for name in _COLUMN_DTYPES}
        band = BandMatrix(arrays.pop("values"), arrays.pop("offsets"), arrays.pop("first_columns"))
        planes = arrays.pop("planes").reshape(len(arrays["variant_indices"]), 2, -1)
        return ChromosomeLD(planes=planes, band=band, **arrays)

    @property
    def variant_indices(self) -> Integers:
        by_chromosome = [self.read_chromosome(index).variant_indices for index in range(len(self))]
        return np.sort(np.concatenate([np.arange(0), *by_chromosome]))


def _open_arrow_file(path: Path) -> pa.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(str(path)))


def save_ld(
    path: Path, chromosomes: Iterable[tuple[int, ChromosomeLD]], sample_count: int, background_r2: float
) -> None:
    """Write (index, chromosome) pairs. The index is genome-wide, so that `open_ld` can order the shards."""
    columns = [(name, pa.large_list(pa.type_for_alias(dtype))) for name, dtype in _COLUMN_DTYPES.items()]
    metadata = {"sample_count": str(sample_count), "background_r2": str(background_r2)}
    schema = pa.schema([("chromosome_index", pa.int64()), *columns], metadata)
    with pa.ipc.new_file(str(path), schema) as writer:
        for chromosome_index, chromosome in chromosomes:
            fields = vars(chromosome) | vars(chromosome.band)
            arrays = [
                fields[name].astype(dtype, copy=False).ravel() for name, dtype in _COLUMN_DTYPES.items()
            ]
            cells = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
            writer.write_batch(pa.record_batch([pa.array([chromosome_index]), *cells], schema=schema))


def open_ld(paths: Sequence[Path]) -> LDMatrix:
    """Open the files of all shards as one matrix."""
    readers = {Path(path): _open_arrow_file(path) for path in paths}
    batches = {
        reader.get_batch(batch_index)["chromosome_index"][0].as_py(): (path, batch_index)
        for path, reader in readers.items()
        for batch_index in range(reader.num_record_batches)
    }
    metadata = readers[Path(paths[0])].schema.metadata
    return LDMatrix(
        tuple(batches[chromosome_index] for chromosome_index in sorted(batches)),
        int(metadata[b"sample_count"]),
        float(metadata[b"background_r2"]),
    )


MAX_SAMPLES = 10_240
MAX_BANDED_VARIANTS = 1_500_000
# Above MAX_BANDED_VARIANTS, fewer samples keep a chromosome's calls within about 1 GB.
MAX_SAMPLES_WHEN_THINNED = 3_072
MAX_BAND_BYTES = 2 * 10**9
MAX_BANDWIDTH = 4_096


@dataclass(frozen=True)
class _LDSample:
    genotypes: Genotypes
    sample_indices: Integers
    ancestry_axes: QuantizedMatrix | None

    def select_calls(self, block: Block) -> Calls:
        return block.select_samples(self.sample_indices).to_calls()


def write_ld(
    path: Path,
    genotypes: Genotypes,
    variant_indices: Integers,
    sample_indices: Integers,
    *,
    pcs: Floats | None = None,
    with_correlations: bool = True,
    shard_index: int = 0,
    shard_count: int = 1,
    seed: int,
    threads: int,
) -> None:
    """Write this shard's chromosomes. Clumping needs only the calls; `with_correlations` adds the band.

    Like the GWAS, the band is adjusted for `pcs`, which has one row per sample of `genotypes`.
    """
    variant_count = len(variant_indices)
    max_samples = MAX_SAMPLES if variant_count <= MAX_BANDED_VARIANTS else MAX_SAMPLES_WHEN_THINNED
    sample_indices = np.sort(create_random_stream(seed, "ld").permutation(sample_indices)[:max_samples])
    ancestry_axes = None if pcs is None else _build_ancestry_axes(pcs[sample_indices])
    ld_sample = _LDSample(genotypes, sample_indices, ancestry_axes)
    background_r2 = _estimate_background_r2(ld_sample, variant_indices) if with_correlations else np.nan
    thinning_factor = -(-variant_count // MAX_BANDED_VARIANTS)
    max_bandwidth = min(MAX_BANDWIDTH, MAX_BAND_BYTES * thinning_factor // (2 * max(variant_count, 1)))

    positions = genotypes.genome.impute_positions(genotypes.variants)

    def compute_chromosome(indices: Integers) -> ChromosomeLD:
        info = genotypes.variants["info"].to_numpy()[indices]
        band_mask = _thin_variants(info, thinning_factor) & with_correlations
        return _compute_chromosome_ld(
            ld_sample, indices, positions[indices], band_mask, background_r2, max_bandwidth, threads
        )

    groups = list(enumerate(_group_by_chromosome(genotypes.variants, positions, variant_indices)))
    chromosomes = (
        (index, compute_chromosome(indices)) for index, indices in groups[shard_index::shard_count]
    )
    save_ld(path, chromosomes, len(sample_indices), background_r2)


def _group_by_chromosome(
    variants: pd.DataFrame, positions: Integers, variant_indices: Integers
) -> list[Integers]:
    """Return the indices of each chromosome's variants, sorted by position."""
    codes, names = pd.factorize(variants["chromosome"].iloc[variant_indices])
    groups = (variant_indices[codes == code] for code in range(len(names)))
    return [group[np.argsort(positions[group], kind="stable")] for group in groups]


def _build_ancestry_axes(pcs: Floats) -> QuantizedMatrix | None:
    with limit_blas_threads():
        axes = orthonormalize_covariates(pcs)
    return QuantizedMatrix(axes) if axes.size else None


def _thin_variants(info: Floats, factor: int) -> Mask:
    """Select the variant with the highest imputation quality in every `factor` consecutive variants."""
    padded = np.pad(np.nan_to_num(info, nan=1.0), (0, -len(info) % factor), constant_values=-1)
    return (np.arange(factor) == padded.reshape(-1, factor).argmax(axis=1)[:, None]).ravel()[: len(info)]


def _estimate_background_r2(ld_sample: _LDSample, variant_indices: Integers) -> float:
    """Return the mean r2 between the first and last third of variants: sampling noise plus relatedness."""
    noise = 1 / len(ld_sample.sample_indices)
    if len(variant_indices) < 6 * TILE_SIZE:
        return noise
    third = len(variant_indices) // 3
    offsets = np.linspace(0, third - 1, TILE_SIZE).astype(np.int64)
    distant_indices = variant_indices[np.concatenate([offsets, len(variant_indices) - third + offsets])]
    calls = ld_sample.select_calls(ld_sample.genotypes.read(distant_indices))
    variants = StandardizedVariants.from_calls(calls, ld_sample.ancestry_axes)
    return max(noise, variants.compute_tile(0, TILE_SIZE, noise)[1])


def _compute_chromosome_ld(
    ld_sample: _LDSample,
    variant_indices: Integers,
    position: Integers,
    band_mask: Mask,
    background_r2: float,
    max_bandwidth: int,
    threads: int,
) -> ChromosomeLD:
    genotypes, file_order = ld_sample.genotypes, np.argsort(variant_indices)
    word_count = ld_sample.select_calls(genotypes.read(variant_indices[:1])).to_bit_planes()[0].shape[1]
    planes = np.empty((len(variant_indices), 2, word_count), np.uint64)
    frequency = np.empty(len(variant_indices))

    def process_block(block: Block, chunk: slice) -> tuple[Integers, StandardizedVariants | None]:
        calls, indices = ld_sample.select_calls(block), file_order[chunk]
        heterozygous, two_copies, zero_copies = calls.to_bit_planes()
        planes[indices, 0], planes[indices, 1] = heterozygous | two_copies, heterozygous | zero_copies
        frequency[indices] = calls.compute_moments().frequency
        selected = np.flatnonzero(band_mask[indices])
        if not len(selected):
            return indices[selected], None
        return indices[selected], StandardizedVariants.from_calls(
            calls.take(selected), ld_sample.ancestry_axes
        )

    results = genotypes.map_blocks(process_block, variant_indices[file_order], threads)
    chunk_indices, chunks = zip(*results, strict=True)
    band_indices: Integers = np.arange(0)
    band = BandMatrix(np.zeros(0, np.int8), np.zeros(1, np.int64), band_indices)
    if band_mask.any():
        band_indices, variants = _sort_valid_variants(
            np.concatenate(chunk_indices), [chunk for chunk in chunks if chunk]
        )
        band = compute_band(
            variants,
            sample_count=len(ld_sample.sample_indices),
            background_r2=background_r2,
            max_bandwidth=max_bandwidth,
            threads=threads,
        )
    return ChromosomeLD(variant_indices, position, frequency, planes, band_indices, band)


def _sort_valid_variants(
    indices: Integers, chunks: list[StandardizedVariants]
) -> tuple[Integers, StandardizedVariants]:
    variants = StandardizedVariants.concat(chunks)
    order = np.argsort(indices)
    order = order[variants.valid_mask[order]]
    return indices[order], variants.take(order)

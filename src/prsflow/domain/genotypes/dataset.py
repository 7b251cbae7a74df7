"""One interface over every genotype format: tables of samples and variants, and blocks on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.diagnostics import Diagnostic
from prsflow.core.parallel import map_ordered
from prsflow.domain.genome import Genome

if TYPE_CHECKING:  # Importing blocks loads numba.
    from prsflow.domain.genotypes.blocks import Block, Moments

BLOCK_BYTES = 64 * 2**20


class Reader(Protocol):
    """Reads variants by index. Implementations are picklable and thread-safe."""

    @property
    def has_dosages(self) -> bool: ...

    def read(self, variant_indices: Integers) -> Block:
        """Return the block of `variant_indices`, which must be ascending."""


@dataclass(frozen=True)
class _SampleSubsetReader:
    reader: Reader
    sample_indices: Integers

    @property
    def has_dosages(self) -> bool:
        return self.reader.has_dosages

    def read(self, variant_indices: Integers) -> Block:
        return self.reader.read(variant_indices).select_samples(self.sample_indices)


@dataclass(frozen=True)
class Genotypes:
    """A cohort's genotypes, read block by block.

    `samples` has FID, IID (text) and sex (1 male, 2 female, 0 unknown). `variants` has chromosome (one of
    `genome.chromosome_names`), position, id, effect_allele (the counted allele), other_allele, info (NaN if
    absent) and allele_index (1 for a record's first ALT). Both are in file order; sample and variant indices
    are row positions in them. `diagnostics` describes what opening the files inferred or excluded.
    """

    samples: pd.DataFrame
    variants: pd.DataFrame
    reader: Reader
    genome: Genome
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    @property
    def variant_count(self) -> int:
        return len(self.variants)

    def read(self, variant_indices: Integers) -> Block:
        """Return the block of `variant_indices`, which must be ascending."""
        return self.reader.read(variant_indices)

    def select_samples(self, sample_indices: Integers) -> Genotypes:
        """Return a lazy view of the samples at `sample_indices`, in that order."""
        samples = self.samples.iloc[sample_indices].reset_index(drop=True)
        return replace(self, samples=samples, reader=_SampleSubsetReader(self.reader, sample_indices))

    def split_chunks(self, variant_indices: Integers) -> list[slice]:
        """Return one slice of `variant_indices` per block. The block size depends on the data alone."""
        bytes_per_variant = self.sample_count * (2 if self.reader.has_dosages else 0.25)
        chunk_size = 64 * int(np.clip(BLOCK_BYTES / bytes_per_variant // 64, 1, 16))
        stop = len(variant_indices)
        return [slice(start, min(start + chunk_size, stop)) for start in range(0, stop, chunk_size)]

    def select_shard(self, variant_indices: Integers, shard_index: int, shard_count: int) -> Integers:
        """Return a shard's variant indices, which may be empty.

        A shard consists of complete chunks, so a variant's block does not depend on `shard_count`.
        """
        chunks = self.split_chunks(variant_indices)
        start, stop = (len(chunks) * index // shard_count for index in (shard_index, shard_index + 1))
        if start == stop:
            return variant_indices[:0]
        return variant_indices[chunks[start].start : chunks[stop - 1].stop]

    def map_blocks[Result](
        self, function: Callable[[Block, slice], Result], variant_indices: Integers, threads: int
    ) -> Iterator[Result]:
        """Yield `function(block, chunk)` in order, where `block` holds `variant_indices[chunk]`."""
        return map_ordered(
            lambda chunk: function(self.read(variant_indices[chunk]), chunk),
            self.split_chunks(variant_indices),
            threads,
        )

    def compute_moments(
        self, variant_indices: Integers, sample_mask: Mask | None = None, threads: int = 1
    ) -> Moments:
        """Return the moments of `variant_indices` over the samples in `sample_mask`, or over all."""
        from prsflow.domain.genotypes.blocks import Moments

        chunks = [Moments(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))]
        chunks += self.map_blocks(
            lambda block, _: block.compute_moments(sample_mask), variant_indices, threads
        )
        return Moments(
            np.concatenate([chunk.called_count for chunk in chunks]),
            np.concatenate([chunk.total for chunk in chunks]),
            np.concatenate([chunk.sum_of_squares for chunk in chunks]),
        )

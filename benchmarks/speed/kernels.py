"""The inner loops on one core, each compared with a microbenchmark of the operation that bounds it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.speed import machine
from benchmarks.speed.harness import Harness
from benchmarks.speed.inputs import Cohort
from benchmarks.speed.tables import print_header, print_row
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Calls, Dosages, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.ld.band import TILE_SIZE, StandardizedVariants
from prsflow.ld.matrix import MAX_SAMPLES
from prsflow.relatedness.kernels import STAGE_WORDS, screen_pairs
from prsflow.relatedness.king import STAGE_VARIANTS, KinshipScreen

TABLE_BYTES_PER_BYTE = 128  # Each nibble of calls looks up sixteen 32-bit sums.
SCREENED_SAMPLE_COUNT = 5_000


class Kernel(NamedTuple):
    name: str
    bottleneck: str
    operation_count: float
    run: Callable[[], object]


def print_table(harness: Harness) -> None:
    genotypes = Cohort.from_shape(harness, harness.size.main).genotypes
    rng = create_random_stream(harness.seed, "kernels")
    print_header("Kernel, one core", "Bounded by", "Billions per second", "Peak", "Fraction of peak")
    with threadpool_limits(1):
        peak_rates = machine.measure_peak_rates()
        for kernel in (*_iter_product_kernels(genotypes, rng), *_iter_popcount_kernels(genotypes)):
            rate = kernel.operation_count / machine.measure_best_seconds(kernel.run)
            peak_rate = peak_rates[kernel.bottleneck]
            print_row(
                kernel.name,
                kernel.bottleneck,
                f"{rate / 1e9:.1f}",
                f"{peak_rate / 1e9:.1f}",
                f"{rate / peak_rate:.0%}",
            )


def _iter_product_kernels(genotypes: Genotypes, rng: np.random.Generator) -> Iterator[Kernel]:
    sample_count = genotypes.sample_count
    variant_indices = np.arange(min(len(genotypes.variants), 4 * machine.STREAMED_BYTES // sample_count))
    chunks = [variant_indices[chunk] for chunk in genotypes.split_chunks(variant_indices)]
    byte_count = len(variant_indices) * sample_count / 4
    blocks = [genotypes.read(chunk) for chunk in chunks]

    def apply_to_blocks(method: Callable[..., object], *arguments: object) -> Callable[[], object]:
        return lambda: [method(block, *arguments) is None for block in blocks]

    def compute_scores(block: Calls, by_code: np.ndarray) -> np.ndarray:
        return block.compute_scores(by_code[: len(block)])

    yield Kernel(
        "Reading a cached .bed",
        machine.MEMORY,
        byte_count,
        lambda: [len(genotypes.read(chunk)) for chunk in chunks],
    )
    yield Kernel("Counting genotypes", machine.MEMORY, byte_count, apply_to_blocks(Calls.count_genotypes))
    bounds = {1: (machine.LOOKUPS, byte_count), 16: (machine.CACHE, byte_count * TABLE_BYTES_PER_BYTE)}
    for column_count, bound in bounds.items():
        matrix = QuantizedMatrix(rng.normal(size=(sample_count, column_count)))
        by_code = rng.normal(size=(len(blocks[0]), 4, column_count))
        yield Kernel(f"G'V, {column_count} at once", *bound, apply_to_blocks(Calls.compute_sums, matrix))
        yield Kernel(f"G W, {column_count} at once", *bound, apply_to_blocks(compute_scores, by_code))
    dosages = Dosages.from_floats(blocks[0].to_dense(np.ones(len(blocks[0]))))
    operation_count = dosages.values.size * column_count
    yield Kernel(
        f"G'V of dosages, {column_count} at once",
        machine.MULTIPLICATIONS,
        operation_count,
        partial(dosages.compute_sums, matrix),
    )


def _iter_popcount_kernels(genotypes: Genotypes) -> Iterator[Kernel]:
    """Both kernels take two popcounts for each word of a pair."""
    variant_indices, sample_indices = np.arange(STAGE_VARIANTS), np.arange(genotypes.sample_count)
    planes = KinshipScreen.from_genotypes(
        genotypes, variant_indices, sample_indices[:SCREENED_SAMPLE_COUNT], 1
    ).planes
    sample_count = planes.shape[1]
    screen = partial(
        screen_pairs, planes, np.zeros((1, sample_count)), 0, sample_count, np.empty((0, 2), np.int64)
    )
    yield Kernel("Kinship screen", machine.POPCOUNTS, sample_count * (sample_count - 1) * STAGE_WORDS, screen)
    variants = StandardizedVariants.from_calls(
        genotypes.read(variant_indices).select_samples(sample_indices[:MAX_SAMPLES]).to_calls(), None
    )
    offsets = [
        (row, column) for row in variant_indices[::TILE_SIZE] for column in variant_indices[::TILE_SIZE]
    ]
    operation_count = 2 * len(variant_indices) ** 2 * variants.planes.shape[2]
    yield Kernel(
        "LD",
        machine.POPCOUNTS,
        operation_count,
        lambda: [variants.compute_tile(*offset, 1e-4) for offset in offsets],
    )

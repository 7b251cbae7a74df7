"""The peak rates of one core, from microbenchmarks of one operation each."""

import timeit
from collections.abc import Callable
from functools import partial

import numba
import numpy as np

from prsflow.domain.genotypes.intrinsics import count_set_bits
from prsflow.domain.genotypes.product_kernels import allocate_aligned

STREAMED_BYTES = 2**29  # More than a processor's caches hold.
MEMORY, CACHE, LOOKUPS = "memory bandwidth, bytes", "L1 cache bandwidth, bytes", "table look-ups"
POPCOUNTS, MULTIPLICATIONS = "64-bit popcounts", "multiply-adds of doubles"
_CACHED_BYTES, _ITERATIONS, _MATRIX_SIZE = 2**14, 20_000, 1_024


def measure_best_seconds(function: Callable[[], object]) -> float:
    """Return the minimum of four runs, because the first also loads the kernel."""
    return min(timeit.repeat(function, number=1, repeat=4))


@numba.njit
def _sum_words(words: np.ndarray) -> int:
    total = 0
    for _ in range(_ITERATIONS):
        for index in range(len(words)):
            total += words[index]
    return total


@numba.njit
def _count_bits(words: np.ndarray) -> int:
    total = 0
    for _ in range(_ITERATIONS):
        for index in range(len(words)):
            total += count_set_bits(words[index])
    return total


@numba.njit
def _sum_lookups(words: np.ndarray, table: np.ndarray) -> float:
    """Sums of floats are not reordered, which keeps the compiler from its slower vector look-ups."""
    total = 0.0
    for _ in range(_ITERATIONS):
        for word in words:
            word_sum = table[word & 255]
            for byte in range(1, 8):
                word_sum += table[word >> 8 * byte & 255]
            total += word_sum
    return total


def measure_peak_rates() -> dict[str, float]:
    """Return the operations per second of each bottleneck."""
    words, matrix = allocate_aligned((_CACHED_BYTES // 8,), np.int64), np.ones((_MATRIX_SIZE, _MATRIX_SIZE))
    loops: dict[str, tuple[int, Callable[[], object]]] = {
        MEMORY: (STREAMED_BYTES, np.ones(STREAMED_BYTES // 8, np.uint64).max),
        CACHE: (_ITERATIONS * _CACHED_BYTES, partial(_sum_words, words)),
        LOOKUPS: (_ITERATIONS * _CACHED_BYTES, partial(_sum_lookups, words, np.ones(256))),
        POPCOUNTS: (_ITERATIONS * len(words), partial(_count_bits, words.view(np.uint64))),
        MULTIPLICATIONS: (_MATRIX_SIZE**3, partial(np.matmul, matrix, matrix)),
    }
    return {
        bottleneck: operation_count / measure_best_seconds(loop)
        for bottleneck, (operation_count, loop) in loops.items()
    }

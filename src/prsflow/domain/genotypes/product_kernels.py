"""Kernels for G'V and G W on packed calls, which are never decoded.

For several columns, a lookup table holds the 16 possible sums of each pair of adjacent calls, so four bits of
genotypes cost one vector addition. The tables of 64 calls fit the L1 cache. Values are fixed-point integers:
sums are exact, and so do not depend on their order.

For a single column most lanes would be idle. There a table holds the 256 possible sums of four calls, so a
byte of genotypes costs one float64 addition.
"""

import math

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel
from prsflow.domain.genotypes.intrinsics import (
    LANES,
    LOW_BITS,
    add_rows,
    add_table_entries,
    count_trailing_zeros,
    fetch_cache_line,
    fill_pair_table,
)
from prsflow.domain.genotypes.kernels import CODE_OF_COUNT, transpose_calls

TILE_CALLS = 64
STRIP_SAMPLES = 1024
_MISSING_STRIP_WORDS = 256  # The values of these words' samples fit the L2 cache.
_PREFETCH_ROWS = 16
_ONE = np.uint64(1)

_BYTE_TABLES = 8
_WORD_CALLS = 4 * _BYTE_TABLES
_STRIP_WORDS = 128
_INTERLEAVED_WORDS = 4 * _STRIP_WORDS + 8  # The extra cache line prevents conflict misses between rows.
_BYTE_MASK = np.uint64(255)
_LOW_PAIRS, _LOW_NIBBLES = np.uint64(0x3333333333333333), np.uint64(0x0F0F0F0F0F0F0F0F)


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> Integers:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def allocate_table() -> Integers:
    """Return a buffer for the lookup tables of one tile."""
    return allocate_aligned((TILE_CALLS // 2 * 16, LANES), np.int32)


@compile_kernel
def add_products(
    words: Integers, values: Integers, factors: Integers, table: Integers, sums: Integers
) -> None:
    """sums[row] += values[i, code] * factors[code] over each row's calls i. The code axis may broadcast."""
    (row_count, width), code_count = words.shape, values.shape[1]
    for tile in range((width + 1) // 2):
        for pair in range(TILE_CALLS // 2):
            call = tile * TILE_CALLS + 2 * pair
            fill_pair_table(table, pair, values, call * code_count, (call + 1) * code_count, factors)
        # Beyond an odd width `values` are zero, so the second word is arbitrary.
        first, second = np.uint64(2 * tile), np.uint64(min(2 * tile + 1, width - 1))
        for row in range(row_count):
            fetch_cache_line(words, (row + _PREFETCH_ROWS) * width + 2 * tile)
            add_table_entries(sums, row, table, words[row, first], words[row, second])


@compile_kernel
def _mask_missing(word: np.uint64) -> np.uint64:
    return word & ~(word >> _ONE) & LOW_BITS


@compile_kernel
def add_missing(words: Integers, values: Integers, sums: Integers) -> None:
    """sums[row] += values[i] over each row's missing calls i.

    Missing calls are too rare to visit every call and too common for branch prediction, so the words that
    have any are queued first, without branching.
    """
    masks = np.empty(_MISSING_STRIP_WORDS + 1, np.uint64)
    starts = np.empty(_MISSING_STRIP_WORDS + 1, np.int64)
    missing_indices = np.empty(32 * _MISSING_STRIP_WORDS, np.int64)
    row_count, width = words.shape
    for strip in range(0, width, _MISSING_STRIP_WORDS):
        for row in range(row_count):
            queue_size = missing_count = np.uint64(0)
            for start in range(strip, min(strip + _MISSING_STRIP_WORDS, width), 64):
                chunk, flags = words[row, start : start + 64], np.uint64(0)
                for line in range(0, 64, 8):
                    fetch_cache_line(words, (row + 2) * width + start + line)
                for word in range(len(chunk)):
                    flags |= np.uint64(_mask_missing(chunk[word]) != 0) << np.uint64(word)
                while flags:
                    word = count_trailing_zeros(flags)
                    masks[queue_size] = _mask_missing(chunk[np.uint64(word)])
                    starts[queue_size] = 32 * (start + word)
                    queue_size, flags = queue_size + _ONE, flags & (flags - _ONE)
            while queue_size:
                item_count, queue_size = queue_size, np.uint64(0)
                for item in range(item_count):
                    mask, first_call = masks[item], starts[item]
                    missing_indices[missing_count] = first_call + (count_trailing_zeros(mask) >> 1)
                    missing_count, mask = missing_count + _ONE, mask & (mask - _ONE)
                    masks[queue_size], starts[queue_size] = mask, first_call
                    queue_size += np.uint64(mask != 0)
            add_rows(sums, row, values, missing_indices, np.int64(missing_count))


@compile_kernel
def add_scores(
    words: Integers,
    values: Integers,
    units: Floats,
    columns: Integers,
    table: Integers,
    sums: Integers,
    scores: Floats,
) -> None:
    """scores[sample, columns[lane]] += units[lane] * the sum over variants of values[variant, code, lane].

    `sums` is a buffer for one strip of samples.
    """
    factors = np.ones((4, LANES), np.int32)
    transposed = np.empty((len(sums), (words.shape[0] + 31) // 32), np.uint64)
    for start in range(0, len(scores), len(sums)):
        sample_count = min(len(sums), len(scores) - start)
        transpose_calls(words, start // 32, (start + sample_count + 31) // 32, transposed)
        sums[:] = 0
        add_products(transposed[:sample_count], values, factors, table, sums)
        for sample in range(sample_count):
            for lane in range(len(units)):
                scores[start + sample, columns[lane]] += units[lane] * sums[sample, lane]


def to_code_order(by_count: Floats) -> Floats:
    """Reorder [calls, (0, 1, 2 copies, missing)] by 2-bit code, and pad it with zeros to complete words."""
    values = np.zeros((-(-len(by_count) // _WORD_CALLS) * _WORD_CALLS, 4))
    values[: len(by_count), CODE_OF_COUNT] = by_count
    return values


@compile_kernel
def _fill_byte_tables(values: Floats, first_call: int, tables: Floats) -> None:
    """tables[i, byte] = the sum of values[call, code] over the byte's four calls, from first_call + 4 * i."""
    nibble_sums = np.empty((2, 16))
    for table in range(_BYTE_TABLES):
        call = first_call + 4 * table
        for nibble in range(16):
            nibble_sums[0, nibble] = values[call, nibble & 3] + values[call + 1, nibble >> 2]
            nibble_sums[1, nibble] = values[call + 2, nibble & 3] + values[call + 3, nibble >> 2]
        for high in range(16):
            high_sum = nibble_sums[1, high]
            for low in range(16):
                tables[table * 256 + 16 * high + low] = nibble_sums[0, low] + high_sum


@compile_kernel
def compute_row_sums(words: Integers, values: Floats) -> Floats:
    """Return, for each row, the sum of values[i, code] over its calls i."""
    row_count, width = words.shape
    sums, tables = np.zeros(row_count), np.empty(_BYTE_TABLES * 256)
    for column in range(width):
        _fill_byte_tables(values, _WORD_CALLS * column, tables)
        for row in range(row_count):
            fetch_cache_line(words, (row + _PREFETCH_ROWS) * width + column)
            word, total = words[row, column], sums[row]
            for table in range(_BYTE_TABLES):
                total += tables[np.uint64(256 * table) + (word >> np.uint64(8 * table) & _BYTE_MASK)]
            sums[row] = total
    return sums


@compile_kernel
def _swap_bits(
    upper: np.uint64, lower: np.uint64, mask: np.uint64, shift: int
) -> tuple[np.uint64, np.uint64]:
    swap = (upper >> np.uint64(shift) ^ lower) & mask
    return upper ^ swap << np.uint64(shift), lower ^ swap


@compile_kernel
def _transpose_four_rows(words: Integers, row: int, start: int, width: int, output: Integers) -> None:
    """Byte j of quarter k of `output` gets the calls of the strip's sample 4 * j + k in rows row..row + 3."""
    last = len(words) - 1  # Beyond it the values are zero, so the row is arbitrary.
    first, second = words[min(row, last), start:], words[min(row + 1, last), start:]
    third, fourth = words[min(row + 2, last), start:], words[min(row + 3, last), start:]
    for word in range(width):
        a, b = _swap_bits(first[word], second[word], _LOW_PAIRS, 2)
        c, d = _swap_bits(third[word], fourth[word], _LOW_PAIRS, 2)
        output[word], output[2 * _STRIP_WORDS + word] = _swap_bits(a, c, _LOW_NIBBLES, 4)
        output[_STRIP_WORDS + word], output[3 * _STRIP_WORDS + word] = _swap_bits(b, d, _LOW_NIBBLES, 4)


@compile_kernel
def compute_column_sums(words: Integers, values: Floats) -> Floats:
    """Return, for each sample including the padding, the sum over rows of values[row, code]."""
    row_count, width = words.shape
    tables = np.empty(_BYTE_TABLES * 256)
    interleaved = np.zeros((_BYTE_TABLES, _INTERLEAVED_WORDS), np.uint64)
    indices = interleaved.reshape(-1).view(np.uint8)
    sums = np.zeros((-(-width // _STRIP_WORDS), 4, 8 * _STRIP_WORDS))
    for row in range(0, row_count, _WORD_CALLS):
        _fill_byte_tables(values, row, tables)
        for strip in range(len(sums)):
            start = strip * _STRIP_WORDS
            strip_width = min(_STRIP_WORDS, width - start)
            for table in range(_BYTE_TABLES):
                _transpose_four_rows(words, row + 4 * table, start, strip_width, interleaved[table])
            for quarter in range(4):
                quarter_sums = sums[strip, quarter]
                for byte in range(8 * strip_width):
                    total, offset = quarter_sums[byte], 8 * _STRIP_WORDS * quarter + byte
                    for table in range(_BYTE_TABLES):
                        index = indices[np.uint64(8 * _INTERLEAVED_WORDS * table + offset)]
                        total += tables[np.uint64(256 * table + index)]
                    quarter_sums[byte] = total
    return sums.transpose(0, 2, 1).copy().reshape(-1)

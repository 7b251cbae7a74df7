"""Kernels that count, transpose and decode genotypes."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel
from prsflow.domain.genotypes.intrinsics import LOW_BITS, count_set_bits, fetch_cache_line

UNIT = 16384
MISSING = 65535
CODE_OF_COUNT = np.array([0b11, 0b10, 0b00, 0b01], np.uint8)  # Of 0, 1 and 2 copies, and of a missing call.
_ONE = np.uint64(1)
_LOW_BIT_OF_BYTES = np.uint64(0x0101010101010101)
_LINE_WORDS = 8  # The words in a cache line.
# The lower half of every group of 4, 8, 16, 32 and 64 bits.
_HALF_MASKS = np.array([(2**64 - 1) // (2**bits + 1) for bits in (2, 4, 8, 16, 32)], np.uint64)


@compile_kernel
def count_codes(words: Integers, mask_words: Integers, counts: Integers) -> None:
    """Fill counts[row, 1:] with the number of calls in `mask_words` that are 1, 2 and missing."""
    for row in range(words.shape[0]):
        heterozygous = homozygous = missing = 0
        for word in range(words.shape[1]):
            low, high = words[row, word], words[row, word] >> _ONE
            heterozygous += count_set_bits(~low & high & mask_words[word])
            homozygous += count_set_bits(~(low | high) & mask_words[word])
            missing += count_set_bits(low & ~high & mask_words[word])
        counts[row, 1], counts[row, 2], counts[row, 3] = heterozygous, homozygous, missing


@compile_kernel
def count_missing_by_sample(words: Integers) -> Integers:
    """Return each sample's missing calls, including the padding's. A word holds 8 counters of one byte."""
    width = words.shape[1]
    counts, counters = np.zeros((8 * width, 4), np.int64), np.empty((4, width), np.uint64)
    for start in range(0, len(words), 255):
        counters[:] = 0
        for row in range(start, min(start + 255, len(words))):
            source = words[row]
            for call in range(4):
                target, shift = counters[call], np.uint64(2 * call)
                for word in range(width):
                    target[word] += (source[word] & ~(source[word] >> _ONE)) >> shift & _LOW_BIT_OF_BYTES
        for call in range(4):
            for byte, count in enumerate(counters[call].view(np.uint8)):
                counts[byte, call] += count
    return counts.ravel()


@compile_kernel
def _transpose_tiles(tiles: Integers) -> None:
    """Transpose the 32 x 32 calls of each column, by swapping off-diagonal blocks of doubling size."""
    for level in range(5):
        step, mask, shift = 1 << level, _HALF_MASKS[level], np.uint64(2 << level)
        for pair in range(16):
            top = 2 * pair - (pair & (step - 1))
            upper, lower = tiles[top], tiles[top + step]
            for column in range(_LINE_WORDS * _LINE_WORDS):
                swap = ((upper[column] >> shift) ^ lower[column]) & mask
                upper[column] ^= swap << shift
                lower[column] ^= swap


@compile_kernel
def transpose_calls(words: Integers, start: int, stop: int, transposed: Integers) -> None:
    """Transpose the calls in words[:, start:stop], reading and writing complete cache lines."""
    tiles = np.empty((32, _LINE_WORDS * _LINE_WORDS), np.uint64)
    for first_group in range(0, transposed.shape[1], _LINE_WORDS):
        group_count = min(_LINE_WORDS, transposed.shape[1] - first_group)
        row_count = min(32 * group_count, words.shape[0] - 32 * first_group)
        for strip in range(start, stop, _LINE_WORDS):
            width = min(_LINE_WORDS, stop - strip)
            if row_count % 32:
                tiles[:] = ~np.uint64(0)
            for row in range(row_count):
                fetch_cache_line(words, (32 * first_group + row) * words.shape[1] + strip + 2 * _LINE_WORDS)
                source, target = words[32 * first_group + row, strip:], tiles[row & 31, row >> 5 :]
                for word in range(_LINE_WORDS):
                    if word < width:
                        target[word * _LINE_WORDS] = source[word]
            _transpose_tiles(tiles)
            for sample in range(32 * width):
                tile_row = tiles[sample & 31, (sample >> 5) * _LINE_WORDS :]
                line = transposed[32 * (strip - start) + sample, first_group:]
                for group in range(_LINE_WORDS):
                    if group < group_count:
                        line[group] = tile_row[group]


@compile_kernel
def _extract_low_bits(word: np.uint64) -> np.uint64:
    """Return the lower bits of a word's 32 calls, packed into 32 bits."""
    word &= LOW_BITS
    for level in range(5):
        word = (word | (word >> np.uint64(1 << level))) & _HALF_MASKS[level]
    return word


@compile_kernel
def split_planes(words: Integers, one_copy: Integers, two_copies: Integers, zero_copies: Integers) -> None:
    """Fill one bit plane per genotype, as 32-bit words."""
    for row in range(words.shape[0]):
        for word in range(words.shape[1]):
            low, high = _extract_low_bits(words[row, word]), _extract_low_bits(words[row, word] >> _ONE)
            one_copy[row, word], two_copies[row, word] = ~low & high, ~(low | high)
            zero_copies[row, word] = low & high


@compile_kernel
def decode_calls(packed: Integers, fill: Floats, dense: Floats) -> None:
    """Fill `dense`, which includes the padding, with allele counts: two per table lookup."""
    counts, table = np.empty(4, np.float32), np.empty(32, np.float32)
    pairs = table.view(np.uint64)
    for row in range(packed.shape[0]):
        counts[0], counts[1], counts[2], counts[3] = 2, fill[row], 1, 0
        for entry in range(16):
            table[2 * entry], table[2 * entry + 1] = counts[entry & 3], counts[entry >> 2]
        target = dense[row].view(np.uint64)
        for byte in range(packed.shape[1]):
            calls = packed[row, byte]
            target[2 * byte], target[2 * byte + 1] = pairs[calls & 15], pairs[calls >> 4]


@compile_kernel
def pack_codes(codes: Integers, packed: Integers) -> None:
    """Pack a row of 2-bit `codes`, one per byte, four to a byte."""
    quads = codes.view(np.uint32)
    for byte in range(len(quads)):
        quad = quads[byte]
        packed[byte] = quad | quad >> 6 | quad >> 12 | quad >> 18


@compile_kernel
def round_dosages(values: Integers, packed: Integers) -> None:
    """Fill `packed` with the calls nearest to the dosages. A tie gives 1, and padding is undefined."""
    codes = np.zeros(4 * packed.shape[1], np.uint8)
    for row in range(len(values)):
        source = values[row]
        for sample in range(len(source)):
            value = source[sample]
            codes[sample] = 3 - (value >= UNIT // 2) - 2 * (value > 3 * UNIT // 2) + (value == MISSING)
        pack_codes(codes, packed[row])


@compile_kernel
def compute_dosage_moments(values: Integers, sample_mask: Integers, moments: Integers) -> None:
    """Fill moments[:, row] with the count, sum and sum of squares of the dosages in `sample_mask`."""
    for row in range(values.shape[0]):
        source, called_count, total, sum_of_squares = values[row], np.int32(0), np.uint64(0), np.uint64(0)
        for sample in range(len(source)):
            is_counted = sample_mask[sample] & (source[sample] != MISSING)
            value = np.uint64(np.uint16(source[sample] * is_counted))
            called_count = np.int32(called_count + is_counted)
            total += value
            sum_of_squares += value * value
        moments[0, row], moments[1, row], moments[2, row] = called_count, total, sum_of_squares


@compile_kernel
def decode_dosages(values: Integers, start: int, tile: Floats) -> int:
    """Fill `tile` with the dosages of the samples from `start`, missing as 0. Return the missing count."""
    missing_count = 0
    for row in range(tile.shape[0]):
        source = values[row, start:]
        for sample in range(tile.shape[1]):
            is_missing = source[sample] == MISSING
            tile[row, sample] = np.uint16(source[sample] * (not is_missing)) * (1 / UNIT)
            missing_count += is_missing
    return missing_count

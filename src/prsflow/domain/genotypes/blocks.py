"""A block of variants, as 2-bit calls or 16-bit dosages, and the quantised operand of its products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes import kernels, product_kernels
from prsflow.domain.genotypes.intrinsics import LANES, LOW_BITS
from prsflow.domain.genotypes.kernels import CODE_OF_COUNT, MISSING, UNIT
from prsflow.domain.genotypes.product_kernels import (
    TILE_CALLS,
    allocate_aligned,
    allocate_table,
    to_code_order,
)

_VALUE_BITS = 25  # The sum of a tile's 64 values then fits a signed 32-bit integer.


@dataclass(frozen=True)
class Lanes:
    """The operand of one pass. Lane i contributes to column `columns[i]`, in multiples of `units[i]`."""

    values: Integers
    units: Floats
    columns: Integers


def quantize_columns(values: Floats, headroom_bits: Integers, precise: Mask) -> list[Lanes]:
    """Round values[calls, codes, columns] to integers. A precise column's remainder takes a second lane."""
    if not np.isfinite(values).all():
        raise ValueError("`values` must be finite to be multiplied with genotypes.")
    bits = _VALUE_BITS - headroom_bits
    max_magnitudes = np.abs(values).max(axis=(0, 1), initial=1e-200)
    units = np.ldexp(1.0, np.frexp(max_magnitudes * (1 + 1e-6))[1] - bits)
    columns = np.repeat(np.arange(len(units)), 1 + precise)
    is_remainder = np.diff(columns, prepend=-1) == 0
    refinement = np.where(is_remainder, np.ldexp(1.0, bits[columns]), 1.0)
    padded_length = -(-len(values) // TILE_CALLS) * TILE_CALLS
    passes = []
    for start in range(0, len(columns), LANES):
        lanes = slice(start, start + LANES)
        scaled = values[:, :, columns[lanes]] / units[columns[lanes]]
        scaled = (scaled - np.rint(scaled) * is_remainder[lanes]) * refinement[lanes]
        padded = allocate_aligned((padded_length, values.shape[1], LANES), np.int32)
        padded[: len(values), :, : scaled.shape[2]] = np.rint(scaled)
        passes.append(Lanes(padded, units[columns[lanes]] / refinement[lanes], columns[lanes]))
    return passes


class QuantizedMatrix:
    """[samples, columns] values, to be summed against genotypes raised to each column's power, 1 or 2.

    A row of zeros excludes a sample. Against calls, 16 columns cost one pass and are rounded to 2^-23 of
    their largest value; a `precise` column counts twice and is rounded to 2^-46.
    """

    def __init__(self, values: Floats, powers: ArrayLike = 1, precise: ArrayLike = False) -> None:
        self.values = np.asarray(values, dtype=np.float64)
        self.powers = np.broadcast_to(np.asarray(powers, dtype=np.int64), self.values.shape[1])
        self.precise = np.broadcast_to(np.asarray(precise, dtype=bool), self.values.shape[1])

    @cached_property
    def passes(self) -> list[tuple[Lanes, Integers]]:
        """Each pass's lanes, and their [code, lane] factors."""
        passes: list[tuple[Lanes, Integers]] = []
        for lanes in quantize_columns(self.values[:, None], self.powers, self.precise):
            factors = np.zeros((4, LANES), np.int32)
            factors[0b00, : len(lanes.columns)] = 2 ** self.powers[lanes.columns]
            factors[0b10] = 1
            passes.append((lanes, factors))
        return passes

    @cached_property
    def columns_by_code(self) -> list[Floats]:
        """For each column, its [sample, code] products with the genotype's factor, not quantized."""
        columns = zip(self.values.T, self.powers, strict=True)
        return [to_code_order(np.outer(values, [0, 1, 2**power, 0])) for values, power in columns]


__all__ = [
    "MISSING",
    "UNIT",
    "Block",
    "Calls",
    "Dosages",
    "Moments",
    "concat_blocks",
    "count_padded_bytes",
    "to_dosages",
]

_MAX_SCALAR_COLUMNS = 2  # Up to this count, a scalar pass per column is faster than one vector pass.
_TILE_VALUES = 2**16


@dataclass(frozen=True)
class Moments:
    """Per variant: the number of called samples, and the sum and sum of squares of their allele counts."""

    called_count: Integers
    total: Floats
    sum_of_squares: Floats

    @property
    def mean(self) -> Floats:
        """Zero where no sample is called."""
        return self.total / np.maximum(self.called_count, 1)

    @property
    def frequency(self) -> Floats:
        return self.mean / 2

    @property
    def variance(self) -> Floats:
        return np.maximum(self.sum_of_squares / np.maximum(self.called_count, 1) - self.mean**2, 0)


def count_padded_bytes(sample_count: int) -> int:
    """Return the length of a row of calls, padded to complete 64-bit words."""
    return 8 * -(-sample_count // 32)


@dataclass(frozen=True)
class Calls:
    """PLINK 1 codes: 00 two copies of the counted allele, 10 one, 11 none, 01 missing. Padding is 11."""

    packed: Integers
    sample_count: int

    @classmethod
    def from_padded(cls, packed: Integers, sample_count: int) -> Calls:
        """Wrap rows of complete words without a copy, and overwrite their padding."""
        if sample_count % 32:
            packed.view(np.uint64)[:, -1] |= ~np.uint64(4 ** (sample_count % 32) - 1)
        return cls(packed, sample_count)

    @classmethod
    def from_bytes(cls, rows: Integers, sample_count: int) -> Calls:
        packed = np.empty((len(rows), count_padded_bytes(sample_count)), np.uint8)
        packed[:, : rows.shape[1]] = rows
        return cls.from_padded(packed, sample_count)

    @classmethod
    def from_counts(cls, counts: Floats | Integers) -> Calls:
        """Pack [variants, samples] allele counts. Negative and NaN are missing."""
        codes = np.zeros((len(counts), 4 * count_padded_bytes(counts.shape[1])), np.uint8)
        codes[:, : counts.shape[1]] = CODE_OF_COUNT[np.where(counts >= 0, counts, 3).astype(np.uint8)]
        packed = codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
        return cls.from_padded(packed.astype(np.uint8, copy=False), counts.shape[1])

    def __len__(self) -> int:
        return len(self.packed)

    @property
    def words(self) -> Integers:
        return self.packed.view(np.uint64)

    def to_calls(self) -> Calls:
        return self

    def take(self, variants: Integers | Mask | slice) -> Calls:
        return Calls(np.ascontiguousarray(self.packed[variants]), self.sample_count)

    def select_samples(self, samples: Integers | Mask) -> Calls:
        all_indices = np.arange(self.sample_count)
        is_identity = np.array_equal(all_indices[samples], all_indices)
        return self if is_identity else self.transpose().take(samples).transpose()

    def transpose(self) -> Calls:
        """Return the same calls with a row per sample."""
        width = self.words.shape[1]
        words = np.empty((32 * width, count_padded_bytes(len(self)) // 8), np.uint64)
        kernels.transpose_calls(self.words, 0, width, words)
        return Calls(words[: self.sample_count].view(np.uint8), len(self))

    def flip_alleles(self, variant_mask: Mask) -> Calls:
        """Return a copy that counts the other allele of the variants in `variant_mask`."""
        words = self.words.copy()
        homozygous = ~(words[variant_mask] ^ words[variant_mask] >> 1) & LOW_BITS
        words[variant_mask] ^= homozygous * 3
        return Calls.from_padded(words.view(np.uint8), self.sample_count)

    def to_dense(self, fill: Floats | None = None) -> Floats:
        """Return [variants, samples] float32 allele counts. A missing call is NaN, or `fill[variant]`."""
        dense = np.empty((len(self), 4 * self.packed.shape[1]), np.float32)
        fill_values = np.full(len(self), np.nan if fill is None else fill, np.float32)
        kernels.decode_calls(self.packed, fill_values, dense)
        return np.ascontiguousarray(dense[:, : self.sample_count])

    def count_genotypes(self, sample_mask: Mask | None = None) -> Integers:
        """Return [variants, 4]: the number of samples with 0, 1 and 2 copies, and with a missing call."""
        mask_bits = np.zeros(8 * self.packed.shape[1], bool)
        mask_bits[: 2 * self.sample_count : 2] = True if sample_mask is None else sample_mask
        counts = np.zeros((len(self), 4), np.int64)
        kernels.count_codes(self.words, np.packbits(mask_bits, bitorder="little").view(np.uint64), counts)
        counts[:, 0] = np.count_nonzero(mask_bits) - counts.sum(axis=1)
        return counts

    def compute_moments(self, sample_mask: Mask | None = None) -> Moments:
        zero_copies, one_copy, two_copies, _ = self.count_genotypes(sample_mask).T
        return Moments(
            zero_copies + one_copy + two_copies, one_copy + 2.0 * two_copies, one_copy + 4.0 * two_copies
        )

    def count_missing_per_sample(self) -> Integers:
        return kernels.count_missing_by_sample(self.words)[: self.sample_count]

    def to_bit_planes(self) -> tuple[Integers, Integers, Integers]:
        """Return bit masks of the calls with 1, 2 and 0 copies, in rows of a multiple of 8 words."""
        shape = (3, len(self), 16 * -(-self.sample_count // 512))
        one_copy, two_copies, zero_copies = np.zeros(shape, np.uint32)
        kernels.split_planes(self.words, one_copy, two_copies, zero_copies)
        if self.sample_count % 32:
            zero_copies[:, self.sample_count // 32] &= 2 ** (self.sample_count % 32) - 1
        return one_copy.view(np.uint64), two_copies.view(np.uint64), zero_copies.view(np.uint64)

    def compute_sums(self, matrix: QuantizedMatrix) -> tuple[Floats, Floats]:
        """Return G'V over called samples, and the sum of V over missing samples: each [variants, columns]."""
        _validate_length(matrix.values, self.sample_count)
        totals = np.zeros((2, len(self), matrix.values.shape[1]))
        is_scalar = matrix.values.shape[1] <= _MAX_SCALAR_COLUMNS
        if is_scalar:
            for column, values in enumerate(matrix.columns_by_code):
                totals[0, :, column] = product_kernels.compute_row_sums(self.words, values)
        for lanes, factors in matrix.passes:
            sums = allocate_aligned((2, len(self), LANES), np.int64)
            if not is_scalar:
                product_kernels.add_products(self.words, lanes.values, factors, allocate_table(), sums[0])
            product_kernels.add_missing(self.words, lanes.values, sums[1])
            first_lanes = np.flatnonzero(np.diff(lanes.columns, prepend=-1))
            scaled = sums[:, :, : len(lanes.units)] * lanes.units
            totals[:, :, lanes.columns[first_lanes]] += np.add.reduceat(scaled, first_lanes, axis=2)
        return totals[0], totals[1]

    def compute_scores(self, by_code: Floats, precise: bool = False) -> Floats:
        """Return [samples, columns] sums of by_code[variant, call], for calls 0, 1, 2 copies and missing."""
        _validate_length(by_code, len(self))
        column_count = by_code.shape[2]
        scores = np.zeros((self.sample_count, column_count))
        if column_count <= _MAX_SCALAR_COLUMNS:
            for column in range(column_count):
                values = product_kernels.to_code_order(by_code[:, :, column])
                scores[:, column] = product_kernels.compute_column_sums(self.words, values)[: len(scores)]
            return scores
        table, sums = allocate_table(), allocate_aligned((product_kernels.STRIP_SAMPLES, LANES), np.int64)
        values = by_code[:, np.argsort(CODE_OF_COUNT)]
        headroom_bits = np.zeros(column_count, np.int64)
        for lanes in quantize_columns(values, headroom_bits, np.full(column_count, precise)):
            product_kernels.add_scores(
                self.words, lanes.values, lanes.units, lanes.columns, table, sums, scores
            )
        return scores


@dataclass(frozen=True)
class Dosages:
    """[variants, samples] expected allele counts, in 1/UNIT of an allele. `Calls` documents the methods."""

    values: Integers

    @classmethod
    def from_floats(cls, dosages: Floats) -> Dosages:
        return cls(np.where(dosages >= 0, np.rint(dosages * UNIT), MISSING).astype(np.uint16, order="C"))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def sample_count(self) -> int:
        return self.values.shape[1]

    def to_calls(self) -> Calls:
        """Round each dosage to the nearest call."""
        packed = np.empty((len(self), count_padded_bytes(self.sample_count)), np.uint8)
        kernels.round_dosages(self.values, packed)
        return Calls.from_padded(packed, self.sample_count)

    def take(self, variants: Integers | Mask | slice) -> Dosages:
        return Dosages(np.ascontiguousarray(self.values[variants]))

    def select_samples(self, samples: Integers | Mask) -> Dosages:
        return Dosages(self.values.take(np.arange(self.sample_count)[samples], axis=1))

    def flip_alleles(self, variant_mask: Mask) -> Dosages:
        values = self.values.copy()
        selected = values[variant_mask]
        values[variant_mask] = np.where(selected == MISSING, MISSING, 2 * UNIT - selected)
        return Dosages(values)

    def to_dense(self, fill: Floats | None = None) -> Floats:
        dense = self.values * np.float32(1 / UNIT)
        fill_values = np.full(len(self), np.nan if fill is None else fill, np.float32)
        np.copyto(dense, fill_values[:, None], where=self.values == MISSING)
        return dense

    def compute_moments(self, sample_mask: Mask | None = None) -> Moments:
        moments = np.empty((3, len(self)), np.int64)
        mask = np.full(self.sample_count, True if sample_mask is None else sample_mask)
        kernels.compute_dosage_moments(self.values, mask, moments)
        return Moments(moments[0], moments[1] / UNIT, moments[2] / UNIT**2)

    def _iter_tiles(self) -> Iterator[tuple[slice, Floats, Floats | None]]:
        """Yield cache-sized sample ranges, their dosages with missing as 0, and any missing indicators."""
        step = max(_TILE_VALUES // max(len(self), 1), 128)
        for start in range(0, self.sample_count, step):
            samples = slice(start, min(start + step, self.sample_count))
            tile = np.empty((len(self), samples.stop - start))
            missing_count = kernels.decode_dosages(self.values, start, tile)
            yield samples, tile, (self.values[:, samples] == MISSING).astype(float) if missing_count else None

    def compute_sums(self, matrix: QuantizedMatrix) -> tuple[Floats, Floats]:
        _validate_length(matrix.values, self.sample_count)
        called_sums, missing_sums = np.zeros((2, len(self), matrix.values.shape[1]))
        squared_columns = np.flatnonzero(matrix.powers == 2)
        squared_sums = np.zeros((len(self), len(squared_columns)))
        for samples, tile, is_missing in self._iter_tiles():
            called_sums += tile @ matrix.values[samples]
            if len(squared_columns):
                squared_sums += np.square(tile, out=tile) @ matrix.values[samples, squared_columns]
            if is_missing is not None:
                missing_sums += is_missing @ matrix.values[samples]
        called_sums[:, squared_columns] = squared_sums
        return called_sums, missing_sums

    def compute_scores(self, by_code: Floats, precise: bool = False) -> Floats:
        """A dosage's term is interpolated linearly between those of the two adjacent calls."""
        _validate_length(by_code, len(self))
        zero_copies, one_copy, two_copies, missing = np.moveaxis(by_code, 1, 0)
        slope, slope_change = one_copy - zero_copies, two_copies - 2 * one_copy + zero_copies
        missing_offset = missing - zero_copies
        nonadditive = np.flatnonzero((np.abs(slope_change) > 1e-12 * np.abs(slope)).any(axis=1))
        scores = np.empty((self.sample_count, by_code.shape[2]))
        for samples, tile, is_missing in self._iter_tiles():
            scores[samples] = tile.T @ slope
            if len(nonadditive):
                scores[samples] += np.maximum(tile[nonadditive] - 1, 0).T @ slope_change[nonadditive]
            if is_missing is not None:
                scores[samples] += is_missing.T @ missing_offset
        return scores + zero_copies.sum(axis=0)


Block = Calls | Dosages


def _validate_length(values: Floats, expected_length: int) -> None:
    """Raise ValueError on a mismatch, because kernels do not check bounds."""
    if len(values) != expected_length:
        raise ValueError(f"`values` has {len(values)} rows; the genotype block requires {expected_length}.")


def concat_blocks(blocks: Sequence[Block]) -> Block:
    """Return the variants of all blocks, in order; as `Dosages` if any block is."""
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, Calls) for block in blocks):
        return Calls(np.concatenate([block.to_calls().packed for block in blocks]), blocks[0].sample_count)
    return Dosages(np.concatenate([to_dosages(block).values for block in blocks]))


def to_dosages(block: Block) -> Dosages:
    return block if isinstance(block, Dosages) else Dosages.from_floats(block.to_dense())

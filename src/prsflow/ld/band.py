"""A band matrix of correlations between variants, whose bandwidth follows the decay of LD."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.parallel import map_ordered
from prsflow.domain.genotypes.blocks import Calls, QuantizedMatrix
from prsflow.ld.kernels import correlate_tile, multiply_band, sum_squares

TILE_SIZE = 64
TILES_PER_TASK = 8
NEGLIGIBLE_R2 = 2e-4
# At r2 = CHANCE_R2 / sample_count, which is two standard errors, r is shrunk by half.
CHANCE_R2 = 4.0


@dataclass(frozen=True)
class BandMatrix:
    """A symmetric correlation matrix with a zero diagonal, in units of 1 / CORRELATION_SCALE.

    Row i is `values[offsets[i] : offsets[i + 1]]`, and starts at the column `first_columns[i]`.
    """

    values: Integers
    offsets: Integers
    first_columns: Integers

    def __len__(self) -> int:
        return len(self.first_columns)

    def multiply(self, vector: Floats) -> Floats:
        product = np.empty(len(self), np.float32)
        multiply_band(self.values, self.offsets, self.first_columns, vector.astype(np.float32), product)
        return product

    def compute_ld_scores(self) -> Floats:
        """Return each variant's sum of r2, including 1 for the diagonal."""
        sums = np.empty(len(self))
        sum_squares(self.values, self.offsets, sums)
        return 1 + sums

    def sum_windows(self, vector: Floats) -> Floats:
        """Return, for each row, the sum of `vector` over the columns within the band."""
        cumulative = np.concatenate([[0], np.cumsum(vector)])
        return cumulative[self.first_columns + np.diff(self.offsets)] - cumulative[self.first_columns]


@dataclass(frozen=True)
class StandardizedVariants:
    """The operands of `correlate_tile`. `valid_mask` marks variants with variance that ancestry leaves."""

    planes: Integers
    scale: Floats
    loadings: Floats
    valid_mask: Mask

    @classmethod
    def from_calls(cls, calls: Calls, ancestry_axes: QuantizedMatrix | None) -> Self:
        """Standardize `calls`, partialling out `ancestry_axes`, which are centered and orthonormal.

        A missing call is imputed as the genotype nearest the mean. Any constant gives the same expected
        covariance as the mean, so dividing by the mean-imputed SD gives the correlation that the GWAS has.
        """
        heterozygous, two_copies, zero_copies = calls.to_bit_planes()
        counts = calls.count_genotypes()
        call_count = np.maximum(counts[:, :3].sum(axis=1), 1)
        mean = (counts[:, 1] + 2 * counts[:, 2]) / call_count
        imputed = np.rint(mean)
        all_samples = Calls.from_counts(np.ones((1, calls.sample_count), np.int8)).to_bit_planes()[0]
        missing = all_samples & ~(heterozygous | two_copies | zero_copies)
        two_copies = np.where((imputed == 2)[:, None], two_copies | missing, two_copies)
        zero_copies = np.where((imputed == 0)[:, None], zero_copies | missing, zero_copies)
        coded_sum = counts[:, 2] - counts[:, 0] + (imputed - 1) * counts[:, 3]
        loadings = (coded_sum / np.sqrt(calls.sample_count))[:, None]
        total_squares = residual_squares = counts[:, 1] + 4 * counts[:, 2] - call_count * mean**2
        if ancestry_axes is not None:
            called_sums, missing_sums = calls.compute_sums(ancestry_axes)
            ancestry_loadings = called_sums + mean[:, None] * missing_sums
            loadings = np.hstack([loadings, ancestry_loadings])
            residual_squares = total_squares - (ancestry_loadings**2).sum(axis=1)
        valid_mask = (total_squares > 1e-6) & (residual_squares > 0.01 * total_squares)
        scale = valid_mask / np.sqrt(np.where(valid_mask, residual_squares, 1))
        planes = np.stack([two_copies | zero_copies, two_copies], axis=1)
        return cls(planes, scale, loadings * scale[:, None], valid_mask)

    @classmethod
    def concat(cls, chunks: Sequence[Self]) -> Self:
        fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return cls(*map(np.concatenate, fields))

    def take(self, indices: Integers) -> Self:
        return type(self)(*(array[indices] for array in vars(self).values()))

    def compute_tile(self, row_start: int, column_start: int, noise: float) -> tuple[Integers, float]:
        """Return the quantized correlations of one tile, and their mean r2."""
        tile = np.zeros((TILE_SIZE, TILE_SIZE), np.int8)
        return tile, correlate_tile(
            self.planes, self.scale, self.loadings, noise, row_start, column_start, tile
        )


def compute_band(
    variants: StandardizedVariants,
    *,
    sample_count: int,
    background_r2: float,
    max_bandwidth: int,
    threads: int,
) -> BandMatrix:
    """Extend each row of tiles until two consecutive tiles have a mean r2 near `background_r2`."""
    tile_count = -(-len(variants.scale) // TILE_SIZE)
    min_r2 = 1.5 * background_r2 + NEGLIGIBLE_R2

    def compute_upper_row(row: int) -> list[Integers]:
        tiles: list[Integers] = []
        unlinked_count = 0
        for column in range(row, min(tile_count, row + 1 + max_bandwidth // TILE_SIZE)):
            tile, mean_r2 = variants.compute_tile(
                row * TILE_SIZE, column * TILE_SIZE, CHANCE_R2 / sample_count
            )
            unlinked_count = unlinked_count + 1 if mean_r2 < min_r2 and column > row else 0
            if unlinked_count == 2:
                break
            tiles.append(tile)
        np.fill_diagonal(tiles[0], 0)
        return tiles

    def compute_upper_rows(start: int) -> list[list[Integers]]:
        return [compute_upper_row(row) for row in range(start, min(start + TILES_PER_TASK, tile_count))]

    tasks = map_ordered(compute_upper_rows, range(0, tile_count, TILES_PER_TASK), threads)
    return _build_symmetric_band([tiles for task in tasks for tiles in task], len(variants.scale))


def _build_symmetric_band(upper_rows: list[list[Integers]], variant_count: int) -> BandMatrix:
    """Store both triangles, so that the Gibbs sampler reads a variant's row only when its effect changes."""
    stop_tiles = np.array([row + len(tiles) for row, tiles in enumerate(upper_rows)], np.int64)
    start_tiles = np.searchsorted(np.maximum.accumulate(stop_tiles), np.arange(len(upper_rows)), side="right")
    first_columns = np.repeat(start_tiles * TILE_SIZE, TILE_SIZE)[:variant_count]
    stop_columns = np.repeat(np.minimum(stop_tiles * TILE_SIZE, variant_count), TILE_SIZE)[:variant_count]
    widths = stop_columns - first_columns
    offsets = np.concatenate([[0], np.cumsum(widths)])
    values = np.empty(offsets[-1], np.int8)
    zero_tile = np.zeros((TILE_SIZE, TILE_SIZE), np.int8)
    for row, upper_tiles in enumerate(upper_rows):
        lower_tiles = [
            upper_rows[column][row - column].T if row < stop_tiles[column] else zero_tile
            for column in range(start_tiles[row], row)
        ]
        start, stop = row * TILE_SIZE, min((row + 1) * TILE_SIZE, variant_count)
        rows = np.hstack(lower_tiles + upper_tiles)[: stop - start, : widths[start]]
        values[offsets[start] : offsets[stop]] = rows.ravel()
    return BandMatrix(values, offsets, first_columns)

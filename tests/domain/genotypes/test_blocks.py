"""Compare each kernel with the same operation on a dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.domain.genotypes.blocks import UNIT, Calls, Dosages, QuantizedMatrix, concat_blocks

SHAPES = [(1, 1), (3, 31), (33, 64), (70, 97), (129, 4999)]


def draw_counts(shape, dosages=False):
    random = np.random.default_rng(shape)
    counts = random.integers(0, 2 * UNIT + 1, shape) / UNIT if dosages else random.integers(0, 3, shape)
    return np.where(random.random(shape) < 0.1, np.nan, counts)


@pytest.fixture(params=[(shape, dosages) for shape in SHAPES for dosages in (False, True)], ids=str)
def case(request):
    counts = draw_counts(*request.param)
    return counts, Dosages.from_floats(counts) if request.param[1] else Calls.from_counts(counts)


def test_selection_and_conversion_preserve_genotypes(case):
    counts, block = case
    sample_indices, flip_mask = np.arange(counts.shape[1])[::-3], np.arange(len(counts)) % 2 == 0
    assert_array_equal(block.to_dense(), counts)
    assert_array_equal(block.to_dense(np.full(len(counts), 7.0)), np.nan_to_num(counts, nan=7))
    assert_array_equal(block.select_samples(sample_indices).to_dense(), counts[:, sample_indices])
    assert_array_equal(
        block.flip_alleles(flip_mask).to_dense(), np.where(flip_mask[:, None], 2 - counts, counts)
    )
    assert_array_equal(
        concat_blocks([block.take(flip_mask), block]).to_dense(), np.vstack([counts[flip_mask], counts])
    )
    assert_allclose(block.to_calls().to_dense(), counts, atol=0.5)


def test_moments_use_only_the_masked_samples(case):
    counts, block = case
    sample_mask = np.arange(counts.shape[1]) % 3 != 1
    moments = block.compute_moments(sample_mask)
    assert_array_equal(moments.called_count, np.isfinite(counts[:, sample_mask]).sum(axis=1))
    assert_allclose(moments.total, np.nansum(counts[:, sample_mask], axis=1))
    assert_allclose(moments.sum_of_squares, np.nansum(counts[:, sample_mask] ** 2, axis=1))


@pytest.mark.parametrize("column_count", [1, 2, 19])
@pytest.mark.parametrize(("precise", "tolerance"), [(False, 1e-4), (True, 1e-10)])
def test_sums_equal_the_matrix_product(case, column_count, precise, tolerance):
    counts, block = case
    scales, powers = np.logspace(-9, 9, column_count), np.arange(column_count) % 2 + 1
    values = np.random.default_rng(1).normal(size=(counts.shape[1], column_count))
    called_sums, missing_sums = block.compute_sums(QuantizedMatrix(values * scales, powers, precise))
    zero_filled = np.nan_to_num(counts)
    assert_allclose(
        called_sums / scales,
        np.where(powers == 1, zero_filled @ values, zero_filled**2 @ values),
        atol=tolerance,
    )
    assert_allclose(missing_sums / scales, np.isnan(counts) @ values, atol=tolerance)


def test_the_largest_possible_sums_do_not_overflow():
    values = np.full((256, 3), np.nextafter(1, 0))
    called_sums, _ = Calls.from_counts(np.full((1, 256), 2)).compute_sums(QuantizedMatrix(values, [1, 2, 2]))
    assert_allclose(called_sums, [[512, 1024, 1024]])


@pytest.mark.parametrize("column_count", [1, 2, 17])
@pytest.mark.parametrize(("precise", "tolerance"), [(False, 1e-5), (True, 1e-11)])
def test_scores_sum_the_interpolated_genotype_effects(case, column_count, precise, tolerance):
    counts, block = case
    by_code = np.random.default_rng(2).normal(size=(len(counts), 4, column_count))
    scores = block.compute_scores(by_code, precise)
    for column in {0, column_count // 2, column_count - 1}:
        terms = [
            np.where(np.isnan(row), effects[3], np.interp(row, [0, 1, 2], effects[:3]))
            for row, effects in zip(counts, by_code[:, :, column], strict=True)
        ]
        assert_allclose(scores[:, column], np.sum(terms, axis=0), atol=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
def test_bit_planes_mark_each_genotype(shape):
    counts = draw_counts(shape)
    calls = Calls.from_counts(counts)
    assert_array_equal(calls.count_missing_per_sample(), np.isnan(counts).sum(axis=0))
    for plane, count in zip(calls.to_bit_planes(), (1, 2, 0), strict=True):
        bits = np.unpackbits(plane.view(np.uint8), axis=1, bitorder="little")
        assert_array_equal(bits[:, : shape[1]], counts == count)
        assert not bits[:, shape[1] :].any()

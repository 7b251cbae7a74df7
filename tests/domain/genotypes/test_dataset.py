import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import create_genotypes

COUNTS = np.random.default_rng(0).integers(0, 3, (2500, 7))


@pytest.mark.parametrize("shard_count", [1, 2, 5])
def test_shards_partition_the_variants_at_chunk_boundaries(shard_count):
    genotypes, variant_indices = create_genotypes(COUNTS), np.arange(2500)
    shards = [genotypes.select_shard(variant_indices, index, shard_count) for index in range(shard_count)]
    assert_array_equal(np.concatenate(shards), variant_indices)
    chunk_starts = {chunk.start for chunk in genotypes.split_chunks(variant_indices)}
    assert {shard[0] for shard in shards if len(shard)} <= chunk_starts


@pytest.mark.parametrize("variant_count", [0, 2500])
def test_moments_are_concatenated_over_blocks(variant_count):
    sample_mask = np.arange(7) % 2 == 0
    moments = create_genotypes(COUNTS).compute_moments(np.arange(variant_count), sample_mask, threads=2)
    assert_array_equal(moments.total, COUNTS[:variant_count, sample_mask].sum(axis=1))


def test_a_sample_subset_reorders_ids_and_genotypes_alike():
    subset = create_genotypes(COUNTS).select_samples(np.array([5, 1]))
    assert subset.samples["IID"].to_dict() == {0: "person5", 1: "person1"}
    assert_array_equal(subset.read(np.arange(9)).to_dense(), COUNTS[:9, [5, 1]])

"""Resample the target and refit its nested models, in batches whose size depends only on the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.core.random import create_random_stream
from prsflow.evaluation.nested_models import NestedModels, Summaries
from prsflow.evaluation.target import Target, create_subsets

WEIGHTS_PER_BATCH = 2**20
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 8, 100


@dataclass(frozen=True)
class BootstrapShard:
    """The replicates of one job: by batch index, the summaries of each estimable subset."""

    batches: dict[int, list[Summaries]]


class Resampler:
    """The cluster bootstrap: `Target.clusters` are sampled with replacement."""

    def __init__(self, target: Target, replicate_count: int, seed: int) -> None:
        self.trait_name, self.replicate_count, self.seed = target.trait.name, replicate_count, seed
        _, first_indices, inverse = np.unique(target.clusters, return_index=True, return_inverse=True)
        # Indexed in order of first occurrence, so that the result does not depend on the cluster labels.
        self.cluster_indices: Integers = np.argsort(np.argsort(first_indices))[inverse]
        self.cluster_count = len(first_indices)

    def draw_weights(self, batch_index: int) -> Floats:
        """Return each sample's frequency in each replicate of the batch: [replicates, samples]."""
        sample_count, cluster_count = len(self.cluster_indices), self.cluster_count
        batch_size = get_batch_size(sample_count)
        stream = create_random_stream(self.seed, "bootstrap", self.trait_name, batch_index)
        counts = np.empty((min(batch_size, self.replicate_count - batch_index * batch_size), cluster_count))
        for row in counts:
            row[:] = np.bincount(stream.integers(cluster_count, size=cluster_count), minlength=cluster_count)
        return counts if cluster_count == sample_count else counts.take(self.cluster_indices, axis=1)


def run_bootstrap(
    target: Target, *, replicate_count: int, job_index: int, job_count: int, seed: int, threads: int
) -> BootstrapShard:
    """Fit the batches whose index is `job_index` modulo `job_count`. All scores use the same resamples."""
    if not 0 <= job_index < job_count:
        raise ValueError(f"job_index is {job_index}; it must be from 0 to job_count - 1 = {job_count - 1}.")
    batch_indices = range(job_index, count_batches(len(target.trait), replicate_count), job_count)
    if not batch_indices:
        return BootstrapShard({})
    with limit_blas_threads():
        subset_models = [NestedModels(subset) for subset in create_subsets(target) if subset.is_estimable]
    if not subset_models:
        return BootstrapShard({})
    resampler = Resampler(target, replicate_count, seed)

    def fit_batch(batch_index: int) -> list[Summaries]:
        weights = resampler.draw_weights(batch_index)
        return [
            models.fit(np.ascontiguousarray(weights[:, models.subset.selection])) for models in subset_models
        ]

    return BootstrapShard(
        dict(zip(batch_indices, map_ordered(fit_batch, batch_indices, threads), strict=True))
    )


def gather_replicates(shards: Sequence[BootstrapShard], subset_index: int) -> Summaries:
    """Concatenate a subset's summaries in replicate order. `subset_index` counts estimable subsets only."""
    batches = {index: batch for shard in shards for index, batch in shard.batches.items()}
    return np.concatenate([batches[index][subset_index] for index in range(max(batches) + 1)])


def get_batch_size(sample_count: int) -> int:
    return min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, WEIGHTS_PER_BATCH // max(sample_count, 1)))


def count_batches(sample_count: int, replicate_count: int) -> int:
    return -(-replicate_count // get_batch_size(sample_count))

"""Small cohorts with LD and known effects, for the tests of the weight methods."""

import numpy as np

from prsflow.domain.traits import TraitData
from prsflow.ld.matrix import open_ld, write_ld
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL, get_family
from prsflow.stats.outcomes import Outcome
from tests.support import create_genotypes


def simulate_ld_counts(variant_count, sample_count, seed, *, persistence=0.85, missing_rate=0.0):
    """A haplotype's latent value carries over to the next variant with probability `persistence`."""
    random = np.random.default_rng(seed)
    frequency = np.random.default_rng(0).uniform(0.1, 0.6, variant_count)
    counts, latent = np.empty((variant_count, sample_count)), random.random((2, sample_count))
    for variant in range(variant_count):
        latent = np.where(random.random(latent.shape) < persistence, latent, random.random(latent.shape))
        counts[variant] = (latent < frequency[variant]).sum(axis=0)
    counts[random.random(counts.shape) < missing_rate] = np.nan
    return counts


def create_mapped_genotypes(counts, chromosome_count):
    """Divide the variants evenly among the chromosomes, 10 kb apart."""
    size = -(-len(counts) // chromosome_count)
    index = np.arange(len(counts))
    return create_genotypes(counts, (1 + index // size).astype(str), 10_000 * (1 + index % size))


def compute_ld(directory, genotypes, sample_indices=None, *, shard_count=1, threads=1, **options):
    if sample_indices is None:
        sample_indices = np.arange(genotypes.sample_count)
    paths = [directory / f"{shard}.arrow" for shard in range(shard_count)]
    for shard, path in enumerate(paths):
        variant_indices = np.arange(genotypes.variant_count)
        write_ld(
            path,
            genotypes,
            variant_indices,
            sample_indices,
            shard_index=shard,
            shard_count=shard_count,
            seed=1,
            threads=threads,
            **options,
        )
    return open_ld(paths)


def simulate_genetic_values(counts, causal_count, heritability, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=causal_count) @ np.nan_to_num(
        counts[random.choice(len(counts), causal_count, replace=False)]
    )
    return np.sqrt(heritability) * (values - values.mean()) / values.std()


def simulate_trait(genetic, seed, family_name="quantitative"):
    random = np.random.default_rng(seed)
    indices, age = np.arange(len(genetic)), random.normal(size=len(genetic))
    liability = genetic + np.sqrt(1 - genetic.var()) * random.normal(size=len(genetic))
    time = np.exp(-liability - 0.3 * age)
    outcome = get_family(family_name).select(
        quantitative=Outcome(QUANTITATIVE, 170 + 9 * liability + 3 * age),
        binary=Outcome(BINARY, (time < 0.5).astype(float)),
        survival=Outcome(SURVIVAL, (time < 0.8).astype(float), np.minimum(time, 0.8)),
    )
    return TraitData("trait", indices, outcome, age[:, None], ("age",), indices)


def compute_r2(first, second):
    return np.corrcoef(first, second)[0, 1] ** 2

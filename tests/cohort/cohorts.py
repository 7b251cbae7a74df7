"""Small cohorts with known ancestry and relatives, as [variants, samples] allele counts."""

import numpy as np

from prsflow.cohort.split import split_samples
from prsflow.cohort.structure import infer_structure
from prsflow.domain.settings import QualityControlSettings, SplitSettings
from prsflow.qc import count_genotypes
from tests.support import create_genotypes


def draw_frequencies(rng, variant_count, population_sizes, fst=0.1):
    """Return [variants, samples] Balding-Nichols frequencies."""
    ancestral = rng.uniform(0.1, 0.9, (variant_count, 1))
    shape = (variant_count, len(population_sizes))
    by_population = rng.beta(ancestral * (1 / fst - 1), (1 - ancestral) * (1 / fst - 1), shape)
    return np.repeat(by_population, population_sizes, axis=1).astype(np.float32)


def draw_counts(rng, frequency):
    return (rng.random((2, *frequency.shape), np.float32) < frequency).sum(axis=0, dtype=np.float32)


def draw_children(rng, mothers, fathers):
    return sum((rng.random(parent.shape) < parent / 2).astype(np.float32) for parent in (mothers, fathers))


def append_relatives(rng, counts, family_count):
    """Return the counts with relatives, the duplicate and first-degree pairs, and the half-sibling pairs."""
    original, mother, father, second_father = np.arange(4 * family_count).reshape(4, -1)
    duplicate, child, sibling, half_sibling = counts.shape[1] + np.arange(4 * family_count).reshape(4, -1)
    children = [
        draw_children(rng, counts[:, mother], counts[:, parent]) for parent in (father, father, second_father)
    ]
    close_pairs = np.hstack([(original, duplicate), (mother, child), (father, sibling), (child, sibling)]).T
    counts = np.hstack([counts, counts[:, original], *children])
    return counts, close_pairs, np.column_stack([child, half_sibling])


def create_genome_wide(counts, **options):
    return create_genotypes(counts, chromosome=1 + np.arange(len(counts)) * 22 // len(counts), **options)


def count_all_variants(genotypes, sample_mask=None):
    sample_mask = np.ones(genotypes.sample_count, bool) if sample_mask is None else sample_mask
    return count_genotypes(genotypes, np.arange(genotypes.variant_count), sample_mask, 1)


def run_structure(
    genotypes,
    sample_mask=None,
    *,
    pc_count=0,
    max_kinship=None,
    requires_variants=False,
    reference=None,
    **qc,
):
    sample_mask = np.ones(genotypes.sample_count, bool) if sample_mask is None else sample_mask
    return infer_structure(
        genotypes,
        count_all_variants(genotypes, sample_mask),
        sample_mask,
        qc=QualityControlSettings(**qc),
        pc_count=pc_count,
        max_kinship=max_kinship,
        requires_variants=requires_variants,
        reference=reference,
        seed=1,
        threads=1,
    )


def get_diagnostic_fields(result):
    """Return the fields of the diagnostics of `result`, by code."""
    return {diagnostic.code: diagnostic.fields for diagnostic in result.tables.diagnostics}


def run_split(sample_count, settings=None, **overrides):
    """Split samples, by default unrelated ones for a study that needs all three sets."""
    defaults = {
        "eligible_mask": np.ones(sample_count, bool),
        "declared_families": np.arange(sample_count),
        "pairs": None,
        "predefined_sets": None,
        "strata": np.zeros(sample_count, int),
        "overlap_mask": np.zeros(sample_count, bool),
        "needs_discovery": True,
        "needs_tuning": True,
        "seed": 1,
    }
    return split_samples(split=SplitSettings(**settings or {}), **defaults | overrides)

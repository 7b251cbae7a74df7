"""Small simulated studies for the tests of the GWAS and the pitfall audit."""

import numpy as np

from prsflow.domain.traits import TraitData
from prsflow.gwas.association import run_gwas
from prsflow.stats.outcome_families import FAMILIES, get_family
from prsflow.stats.outcomes import Outcome
from tests.support import create_genotypes

FAMILY_NAMES = list(FAMILIES)


def create_trait(outcome, covariates=None, name="trait"):
    indices = np.arange(len(outcome.value))
    covariates = np.zeros((len(indices), 0)) if covariates is None else covariates
    names = tuple(f"x{column}" for column in range(covariates.shape[1]))
    return TraitData(name, indices, outcome, covariates, names, indices)


def run_trait_gwas(counts, trait):
    return run_gwas(create_genotypes(counts), np.arange(len(counts)), [trait], threads=1)[0]


def impute_mean(counts):
    return np.where(np.isnan(counts), np.nanmean(counts, axis=1, keepdims=True), counts)


def simulate_outcome(family_name, risk, rng):
    """Survival has whole-year times, so many ties, and half of the samples have delayed entry."""
    family = get_family(family_name)
    if not family.has_events:
        return Outcome(family, risk + rng.normal(size=len(risk)))
    if not family.has_time:
        return Outcome(family, 1.0 * (risk + rng.logistic(size=len(risk)) > 1.5))
    onset, censoring_time = 8 * rng.exponential(np.exp(-risk)), rng.uniform(0, 10, len(risk))
    time = np.ceil(np.minimum(onset, censoring_time))
    entry = np.floor(time * rng.random(len(risk)) * (rng.random(len(risk)) < 0.5))
    return Outcome(family, 1.0 * (onset < censoring_time), time, entry)


def simulate_study(family_name, seed, *, sample_count=900, variant_count=30, dosages=False):
    """Two populations, strong and null variants, some without heterozygotes, and 3% missing calls."""
    rng = np.random.default_rng(seed)
    second_population = rng.random(sample_count) < 0.3
    first_frequency = rng.uniform(0.05, 0.95, (variant_count, 1))
    second_frequency = np.clip(first_frequency + rng.normal(0, 0.2, first_frequency.shape), 0.01, 0.99)
    frequencies = np.where(second_population, second_frequency, first_frequency)
    counts = rng.binomial(2, frequencies).astype(float)
    counts[-3:] = 2 * rng.binomial(1, frequencies[-3:])
    covariates = np.column_stack(
        [second_population, rng.normal(50, 10, sample_count), rng.normal(size=sample_count)]
    )
    risk = (
        [1.2, -0.7, 0.4, 0.2] @ (counts[:4] - 2 * frequencies[:4])
        + 0.6 * second_population
        + 0.7 * covariates[:, 2]
    )
    if dosages:
        counts = np.clip(counts + rng.integers(-20, 21, counts.shape) / 64, 0, 2)
    counts[rng.random(counts.shape) < 0.03] = np.nan
    return counts, create_trait(simulate_outcome(family_name, risk, rng), covariates, family_name)


def simulate_sibships(family_count, sibling_count, variant_count, seed, chromosome_count=10):
    """Full siblings, with unlinked variants that are divided evenly among the chromosomes."""
    rng = np.random.default_rng(seed)
    counts = np.zeros((variant_count, family_count, sibling_count), np.int8)
    for variant, frequency in enumerate(rng.uniform(0.05, 0.5, variant_count)):
        parents = rng.binomial(2, frequency, (2, family_count, 1))
        counts[variant] = (2 * rng.random((2, family_count, sibling_count)) < parents).sum(axis=0)
    chromosomes = 1 + np.arange(variant_count) * chromosome_count // variant_count
    return create_genotypes(counts.reshape(variant_count, -1), chromosomes.astype(str))


def simulate_liability_outcome(family_name, liability, case_fraction):
    """The samples with the highest liability are the cases, and have the earliest events."""
    family = get_family(family_name)
    if not family.has_events:
        return Outcome(family, liability)
    threshold = np.quantile(liability, 1 - case_fraction)
    time = np.exp(-np.maximum(liability, threshold)) if family.has_time else None
    return Outcome(family, 1.0 * (liability > threshold), time)

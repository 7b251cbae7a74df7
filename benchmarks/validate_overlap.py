"""The level and the power of the test for sample overlap, in simulations with untyped causal variants.

The studies of a batch share their genotypes, and each has new causal variants and noise.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.random import create_random_stream
from prsflow.domain.genome import HUMAN
from prsflow.domain.genotypes.blocks import Calls, concat_blocks
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.evaluation.overlap import SIGNIFICANCE_LEVEL, estimate_overlap
from prsflow.simulate.chromosomes import (
    AUTOSOME_MEGABASES,
    Population,
    allocate_variants,
    compute_mean_spacing,
    draw_chromosome,
    draw_genotypes,
)
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL, OutcomeFamily
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import residualize_outcome

TYPED_COUNT, VARIANTS_PER_TYPED = 22_000, 5
GWAS_SIZE, BATCH_SIZE = 20_000, 200
POOL_SIZES = {"A": 5_000, "B": 3_000, "admixed": 1_000, "GWAS": GWAS_SIZE, "GWAS B": 2_000}
POOLS = dict(
    zip(
        POOL_SIZES,
        np.split(np.arange(sum(POOL_SIZES.values())), np.cumsum([*POOL_SIZES.values()])),
        strict=False,
    )
)
MIXED_TARGET = np.r_[POOLS["A"][:2_500], POOLS["B"][:1_500], POOLS["admixed"]]
TARGETS = {"A": POOLS["A"], "B": POOLS["B"], "mixed": MIXED_TARGET, "400 of A": POOLS["A"][:400]}
LEVEL, POWER, UNCONSTRAINED = (0, 0.06), (0.9, 1), (-np.inf, np.inf)


@dataclass(frozen=True)
class Scenario:
    """The GWAS is of A. With an `ancestry_effect` a tenth is of B, and its ancestry covariate is inexact."""

    name: str
    target: str = "mixed"
    family: OutcomeFamily = QUANTITATIVE
    heritability: float = 0.3
    shared_count: int = 0
    ancestry_effect: float = 0.0
    genomic_control: float = 1.0
    has_rare_effects: bool = False
    accepted_range: tuple[float, float] = LEVEL


SCENARIOS = [
    Scenario("one ancestry", "A"),
    Scenario("mixed target"),
    Scenario("another ancestry, heritability 0.8", "B", heritability=0.8),
    Scenario("400 samples, heritability 0.8", "400 of A", heritability=0.8),
    Scenario("heritability 0", heritability=0),
    Scenario("mixed target", family=BINARY),
    Scenario("mixed target", family=SURVIVAL),
    Scenario("shared stratification", ancestry_effect=1),
    Scenario("genomic control, heritability 0.8", heritability=0.8, genomic_control=1.5),
    Scenario("equal variance at every frequency, heritability 0.8", heritability=0.8, has_rare_effects=True),
    Scenario("10% shared, one ancestry", "A", shared_count=500, accepted_range=POWER),
    Scenario("10% shared, mixed target", shared_count=500, accepted_range=POWER),
    Scenario("10% shared, mixed target", family=BINARY, shared_count=500, accepted_range=POWER),
    Scenario("10% shared, mixed target", family=SURVIVAL, shared_count=500, accepted_range=POWER),
    Scenario("5% shared, mixed target", shared_count=250, accepted_range=UNCONSTRAINED),
]


@dataclass(frozen=True)
class MemoryReader:
    calls: Calls
    has_dosages: bool = False

    def read(self, variant_indices: Integers) -> Calls:
        return self.calls.take(variant_indices)


def simulate_batch(study_count: int, rng: np.random.Generator) -> tuple[Genotypes, Floats, Floats]:
    """Return genotypes, each sample's fraction of B, and genetic values: [2, samples, studies].

    A causal variant's effect has variance (2pq)^-0.5 in the first genetic values, and 1 / 2pq in the second.
    """
    ancestry = np.repeat([0.0, 1, 0, 0, 1], [*POOL_SIZES.values()])
    ancestry[POOLS["admixed"]] = rng.beta(2, 2, POOL_SIZES["admixed"])
    samples = pd.DataFrame({"IID": np.arange(len(ancestry))})
    population = Population(samples, np.column_stack([1 - ancestry, ancestry]), np.zeros((0, 3), np.int64))
    blocks, variants, values = [], [], np.zeros((2, len(ancestry), study_count), np.float32)
    spacing = compute_mean_spacing(VARIANTS_PER_TYPED * TYPED_COUNT)
    for index, typed_count in enumerate(allocate_variants(TYPED_COUNT, len(AUTOSOME_MEGABASES))):
        chromosome = draw_chromosome(index + 1, VARIANTS_PER_TYPED * typed_count, spacing, 2, rng)
        calls = concat_blocks(list(draw_genotypes(chromosome, population, 0.0, rng)))
        frequency = calls.compute_moments().frequency
        is_rare = np.minimum(frequency, 1 - frequency) < 0.03
        typed_indices = np.sort(np.argsort(rng.random(len(calls)) + is_rare)[:typed_count])
        blocks.append(calls.take(typed_indices))
        variants.append(
            pd.DataFrame({"chromosome": str(index + 1), "position": chromosome.positions[typed_indices]})
        )
        candidates = np.flatnonzero(rng.random(len(calls)) < 0.05)  # A fifth of them is causal in a study.
        effects = rng.normal(size=(len(candidates), study_count)) * (
            rng.random((len(candidates), study_count)) < 0.2
        )
        variances = np.maximum(2 * frequency * (1 - frequency), 0.01)[candidates, None]
        scaled_effects = np.array([effects * variances**-0.25, effects * variances**-0.5], np.float32)
        values += calls.take(candidates).to_dense().T @ scaled_effects
    centered = ancestry - ancestry.mean()
    values -= values.mean(axis=1, keepdims=True) + centered[:, None] * (centered @ values)[:, None] / (
        centered @ centered
    )
    genotypes = Genotypes(samples, pd.concat(variants), MemoryReader(concat_blocks(blocks)), HUMAN)
    return genotypes, ancestry, values / values.std(axis=1, keepdims=True)


def draw_residuals(family: OutcomeFamily, liabilities: Floats, covariate: Floats) -> tuple[Floats, Floats]:
    """Return the residuals of each column, and the covariate basis. A fifth are cases, or a half events."""
    columns = []
    for liability in liabilities.T:
        outcome = family.select(
            quantitative=Outcome(family, liability),
            binary=Outcome(family, 1.0 * (liability > 0.84)),
            survival=Outcome(family, 1.0 * (liability > 0), np.minimum(np.exp(-liability), 1)),
        )
        residuals, basis = residualize_outcome(outcome, covariate[:, None], None)
        columns.append(residuals)
    return np.column_stack(columns), basis


def compute_gwas_z(genotypes: Genotypes, basis: Floats, residuals: Floats) -> Floats:
    outcomes = (residuals / residuals.std(axis=0)).astype(np.float32)

    def test_block(block: Calls, _: slice) -> Floats:
        counts, moments = block.to_dense(), block.compute_moments()
        squares = moments.variance * len(outcomes) - ((counts @ basis.astype(np.float32)) ** 2).sum(axis=1)
        return counts @ outcomes / np.sqrt(np.maximum(squares, 1))[:, None]

    return np.vstack(list(genotypes.map_blocks(test_block, np.arange(TYPED_COUNT), 1)))


def iter_batch_results(study_count: int, rng: np.random.Generator) -> Iterator[pd.DataFrame]:
    genotypes, ancestry, genetic_values = simulate_batch(study_count, rng)
    for index, scenario in enumerate(SCENARIOS):
        liabilities = (
            np.sqrt(scenario.heritability) * genetic_values[int(scenario.has_rare_effects)]
            + np.sqrt(1 - scenario.heritability) * rng.normal(size=(len(ancestry), study_count))
            + scenario.ancestry_effect * ancestry[:, None]
        )
        target = TARGETS[scenario.target]
        stratified = POOLS["GWAS B"] if scenario.ancestry_effect else target[:0]
        gwas = np.r_[target[: scenario.shared_count], stratified, POOLS["GWAS"]][:GWAS_SIZE]
        # A PC measures ancestry with an error of about 0.02, and the GWAS corrects with a poorer measure.
        gwas_covariate = ancestry[gwas] + 0.1 * rng.normal(size=len(gwas))
        residuals, basis = draw_residuals(scenario.family, liabilities[gwas], gwas_covariate)
        z = compute_gwas_z(genotypes.select_samples(gwas), basis, residuals) / np.sqrt(
            scenario.genomic_control
        )
        covariate = ancestry[target] + 0.02 * rng.normal(size=len(target))
        residuals, basis = draw_residuals(scenario.family, liabilities[target], covariate)
        estimates = estimate_overlap(
            genotypes.select_samples(target), np.arange(TYPED_COUNT), basis, residuals, z, GWAS_SIZE, 1
        )
        yield pd.DataFrame(
            {
                "scenario": index,
                "rejected": estimates.p_value < SIGNIFICANCE_LEVEL,
                "shared": estimates.shared_samples,
            }
        )


def run_overlap_checks(*, study_count: int, seed: int) -> pd.DataFrame:
    """Return the rows of `make validate`: each scenario's rejection rate and mean estimate."""
    results = pd.concat(
        table
        for start in range(0, study_count, BATCH_SIZE)
        for table in iter_batch_results(
            min(BATCH_SIZE, study_count - start), create_random_stream(seed, "overlap", start)
        )
    )
    rows = []
    for scenario, means in zip(SCENARIOS, results.groupby("scenario").mean().itertuples(), strict=True):
        label = f"overlap: {scenario.name}, {scenario.family.name}"
        rows.append((label, "p < 0.05", means.rejected, *scenario.accepted_range))
        rows.append((label, "mean estimate", means.shared, *UNCONSTRAINED))
    return pd.DataFrame(rows, columns=["scenario", "check", "value", "low", "high"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=BATCH_SIZE)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(run_overlap_checks(study_count=options.studies, seed=options.seed).to_string(index=False))

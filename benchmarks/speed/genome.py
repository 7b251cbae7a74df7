"""A simulated genome with one trait, from which cohorts, panels and external GWAS are drawn independently.

An external GWAS simulates no participants. With X the centered genotypes of m samples of its ancestry, g
their genetic values from the nearby variants and e standard normal, X'(g / m + e / sqrt(m n)) has about the
mean and the covariance of X'y / n in a GWAS of n samples, if n is below the number of variants.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pgenlib
from scipy.special import ndtr

from prsflow.core.arrays import Floats
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Calls, QuantizedMatrix
from prsflow.io.genotypes.bed import write_bed
from prsflow.io.tables.writing import write_table
from prsflow.simulate.chromosomes import (
    AUTOSOME_MEGABASES,
    Population,
    SimulatedChromosome,
    allocate_variants,
    draw_chromosome,
    draw_genotypes,
    draw_population,
)
from prsflow.simulate.cohort import write_headerless_tables
from prsflow.simulate.kernels import LABEL_COUNT

HERITABILITY, CAUSAL_FRACTION = 0.4, 0.01
UNCERTAIN_FRACTION = 0.3
_LD_SAMPLE_COUNT = 2_048
_LD_RADIUS = 256  # In variants.
_SHRINKAGE_POOL_SIZE = 2**22


@dataclass(frozen=True)
class SimulatedGenome:
    """`spacing` is the mean distance between variants, in bases. Ancestries are named A, B, C..."""

    seed: int
    variant_count: int
    spacing: float
    ancestry_count: int

    def create_stream(self, *labels: str | int) -> np.random.Generator:
        return create_random_stream(self.seed, "genome", *labels)

    @cached_property
    def chromosomes(self) -> list[SimulatedChromosome]:
        counts, rng = allocate_variants(self.variant_count, len(AUTOSOME_MEGABASES)), self.create_stream()
        return [
            draw_chromosome(code, count, self.spacing, self.ancestry_count, rng)
            for code, count in enumerate(counts, 1)
        ]

    @cached_property
    def bim(self) -> pd.DataFrame:
        tables = [chromosome.to_bim(0) for chromosome in self.chromosomes]
        table = pd.concat(tables, ignore_index=True)
        table[1] = _format_rsids(table.index + 1)
        return table

    @cached_property
    def effects(self) -> Floats:
        """The effects per counted allele on a trait of variance 1, which all ancestries share."""
        rng = self.create_stream("effects")
        frequency = (
            np.concatenate([chromosome.arcs[:, :, 1] for chromosome in self.chromosomes]) / LABEL_COUNT
        )
        effects = rng.normal(size=self.variant_count) * (rng.random(self.variant_count) < CAUSAL_FRACTION)
        return effects * np.sqrt(HERITABILITY / (2 * (frequency * (1 - frequency)).mean(axis=1) @ effects**2))

    def _iter_blocks(self, population: Population, label: str) -> Iterator[tuple[Calls, Floats]]:
        """Yield each segment's calls, and the genetic values that its variants contribute."""
        rng, start = self.create_stream("genotypes", label), 0
        for chromosome in self.chromosomes:
            for calls in draw_genotypes(chromosome, population, 0.0, rng):
                effects, start = self.effects[start : start + len(calls)], start + len(calls)
                yield calls, effects[effects != 0] @ calls.take(effects != 0).to_dense()

    def write_samples(self, path: Path, sample_count: int, *, is_panel: bool = False) -> pd.DataFrame:
        """Write hard calls to a .bed `path` or dosages to a .pgen `path`, and return the phenotypes.

        Unless `is_panel`, some samples are admixed and some are related.
        """
        rng = self.create_stream("samples", path.stem)
        admixed_fraction, pairs_per_sample = (0, 0) if is_panel else (0.1, 0.01)
        population = draw_population(
            sample_count, self.ancestry_count, admixed_fraction, pairs_per_sample, rng
        )
        samples = population.samples.assign(IID=path.stem + population.samples["IID"])
        genetic_values = np.zeros(sample_count)

        def iter_calls() -> Iterator[Calls]:
            for calls, values in self._iter_blocks(population, path.stem):
                genetic_values[:] += values
                yield calls

        if path.suffix == ".pgen":
            self._write_pgen(path, iter_calls(), samples)
        else:
            write_bed(path, iter_calls())
            write_headerless_tables(path.with_suffix(".bim"), [self.bim])
            fam = pd.DataFrame(dict(enumerate([samples["IID"], samples["IID"], 0, 0, samples["sex"], -9])))
            write_headerless_tables(path.with_suffix(".fam"), [fam])
        trait = genetic_values + rng.normal(0, np.sqrt(1 - HERITABILITY), sample_count)
        height = 170 + 9 * (trait - trait.mean()) + 4 * (samples["sex"] == 1)
        return samples.assign(age=rng.integers(40, 71, sample_count), height=height.round(2))

    def _write_pgen(self, path: Path, blocks: Iterable[Calls], samples: pd.DataFrame) -> None:
        """`UNCERTAIN_FRACTION` of the calls move up to half way to the variant's mean."""
        rng = self.create_stream("dosages")
        pool = rng.random(_SHRINKAGE_POOL_SIZE + 256 * len(samples), np.float32)
        pool = np.maximum(UNCERTAIN_FRACTION - pool, 0) / (2 * UNCERTAIN_FRACTION)
        with pgenlib.PgenWriter(
            bytes(path), len(samples), self.variant_count, False, dosage_present=True
        ) as writer:
            for calls in blocks:
                dosages = calls.to_dense()
                shifts = calls.compute_moments().mean.astype(np.float32)[:, None] - dosages
                shifts *= pool[rng.integers(_SHRINKAGE_POOL_SIZE) :][: dosages.size].reshape(dosages.shape)
                dosages += shifts
                writer.append_dosages_batch(dosages)
        names = {0: "#CHROM", 3: "POS", 1: "ID", 5: "REF", 4: "ALT"}
        write_table(self.bim[list(names)].rename(columns=names), path.with_suffix(".pvar"))
        write_table(samples[["IID", "sex"]].set_axis(["#IID", "SEX"], axis=1), path.with_suffix(".psam"))

    def draw_gwas(self, ancestry_index: int, sample_count: int) -> pd.DataFrame:
        """Return the GWAS-SSF columns of the variants that are polymorphic in the ancestry."""
        proportions = np.eye(self.ancestry_count)[np.full(_LD_SAMPLE_COUNT, ancestry_index)]
        population = Population(pd.DataFrame(proportions), proportions, np.zeros((0, 3), np.int64))
        blocks, values = zip(*self._iter_blocks(population, f"gwas{ancestry_index}"), strict=True)
        noise = self.create_stream("noise", ancestry_index).normal(size=_LD_SAMPLE_COUNT)
        ends = np.cumsum([len(calls) for calls in blocks])
        starts, by_block = np.r_[0, ends[:-1]], []
        for index, calls in enumerate(blocks):
            is_nearby = (ends > starts[index] - _LD_RADIUS) & (starts < ends[index] + _LD_RADIUS)
            nearby_values = np.sum([values[neighbor] for neighbor in np.flatnonzero(is_nearby)], axis=0)
            outcome = nearby_values / _LD_SAMPLE_COUNT + noise / np.sqrt(_LD_SAMPLE_COUNT * sample_count)
            sums, _ = calls.compute_sums(QuantizedMatrix((outcome - outcome.mean())[:, None]))
            moments = calls.compute_moments()
            by_block.append([moments.frequency, moments.variance, sums[:, 0]])
        frequency, variance, covariance = np.concatenate(by_block, axis=1)
        variance[variance <= 0] = np.nan
        names = {0: "chromosome", 3: "base_pair_location", 4: "effect_allele", 5: "other_allele"}
        statistics = self.bim[list(names)].rename(columns=names)
        statistics = statistics.assign(
            beta=covariance / variance,
            standard_error=(sample_count * variance) ** -0.5,
            effect_allele_frequency=frequency,
            p_value=lambda table: _compute_p_values(table["beta"] / table["standard_error"]),
            rsid=self.bim[1],
            n=sample_count,
        )
        return statistics.dropna(ignore_index=True)

    def draw_absent_rows(self, statistics: pd.DataFrame, row_count: int, label: str) -> pd.DataFrame:
        """Return about `row_count` rows like those of `statistics`, for null variants at other positions."""
        rng = self.create_stream("absent", label)
        rows = statistics.take(np.sort(rng.integers(len(statistics), size=row_count)))
        z_scores = rng.normal(size=row_count)
        rows = rows.assign(
            base_pair_location=rows["base_pair_location"] + rng.integers(1, 50_000, row_count),
            beta=z_scores * rows["standard_error"],
            p_value=_compute_p_values(z_scores),
            rsid=_format_rsids(self.variant_count + 1 + np.arange(row_count)),
        )
        loci = compute_loci(rows)
        return rows[~loci.isin(self.bim[0] * 2**32 + self.bim[3]) & ~loci.duplicated()]


def compute_loci(statistics: pd.DataFrame) -> pd.Series:
    """Return an integer per row that orders the rows by chromosome and position."""
    return statistics["chromosome"] * 2**32 + statistics["base_pair_location"]


def _compute_p_values(z_scores: Floats) -> Floats:
    return np.maximum(2 * ndtr(-np.abs(z_scores)), 1e-300)


def _format_rsids(numbers: Iterable[int]) -> pd.api.extensions.ExtensionArray:
    return "rs" + pd.array(numbers, "int64[pyarrow]").astype("string[pyarrow]").astype("str")

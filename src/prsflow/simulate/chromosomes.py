"""Simulate a population's pedigree and ancestry, and its genotypes along each chromosome.

At each locus a haplotype has a label: a point on a circle that represents its lineage in the local genealogy.
A variant is carried by the haplotypes whose label lies on its arc. Variants with the same arc are in perfect
LD, and arcs with the same start are nested, like mutations on one lineage. Recombination draws a new label.
"""

import string
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Calls, count_padded_bytes
from prsflow.simulate.kernels import LABEL_BITS, LABEL_COUNT, draw_calls

MAX_POPULATIONS = len(string.ascii_uppercase)
_KINSHIP_BY_RELATIONSHIP = {"parent_child": 0.25, "siblings": 0.25, "duplicate": 0.5}
_MEIOSIS_COUNTS = np.array([1, 2, 0])
_INDEPENDENT = -1
# [relationship, haplotype of the second sample, state]: the haplotype of the first sample that it copies.
_SOURCE_HAPLOTYPES = np.array(
    [
        [[0, 1], [_INDEPENDENT, _INDEPENDENT]],
        [[0, _INDEPENDENT], [1, _INDEPENDENT]],
        [[0, 0], [1, 1]],
    ]
)


@dataclass(frozen=True)
class Population:
    """`proportions` is [samples, populations]. `pairs` is [pairs, (first, second, relationship index)].

    No sample is in two pairs. Haplotypes 2i and 2i + 1 belong to sample i.
    """

    samples: pd.DataFrame
    proportions: Floats
    pairs: Integers

    def build_relatives_table(self) -> pd.DataFrame:
        sample_ids = self.samples["IID"].to_numpy()
        first, second, relationship = self.pairs.T
        return pd.DataFrame(
            {
                "first": sample_ids[first],
                "second": sample_ids[second],
                "relationship": np.array(list(_KINSHIP_BY_RELATIONSHIP))[relationship],
                "kinship": np.array(list(_KINSHIP_BY_RELATIONSHIP.values()))[relationship],
            }
        )

    def draw_origins(self, haplotype_indices: Integers, rng: np.random.Generator) -> Integers:
        """Draw a population for each haplotype from the ancestry proportions of its sample."""
        bounds = np.cumsum(self.proportions[haplotype_indices // 2, :-1], axis=1)
        return (rng.random((len(haplotype_indices), 1)) >= bounds).sum(axis=1)

    def compute_switch_probability(self, morgans: float) -> Floats:
        """Return [pairs, 1]: the probability of an odd number of crossovers within `morgans` (Haldane)."""
        return -np.expm1(-2 * morgans * _MEIOSIS_COUNTS[self.pairs[:, 2:]]) / 2

    def list_haplotype_copies(self, states: Integers) -> Integers:
        """Return [copies, (destination, source)] haplotype indices for [pairs, 2] inheritance `states`."""
        first, second, relationship = self.pairs.T[:, :, None]
        sources = _SOURCE_HAPLOTYPES[relationship, np.arange(2), states]
        return np.stack([2 * second + np.arange(2), 2 * first + sources], axis=2)[sources != _INDEPENDENT]


def draw_population(
    sample_count: int,
    population_count: int,
    admixed_fraction: float,
    pairs_per_sample: float,
    rng: np.random.Generator,
) -> Population:
    """Draw populations A, B, C... of relative sizes 1, 1/2, 1/3... IDs and order do not reveal relatives."""
    sizes = 1 / np.arange(1, population_count + 1)
    origins = rng.choice(population_count, sample_count, p=sizes / sizes.sum())
    proportions = np.eye(population_count)[origins]
    ancestry = np.array(list(string.ascii_uppercase), object)[origins]
    admixed_mask = (rng.random(sample_count) < admixed_fraction) & (population_count > 1)
    proportions[admixed_mask] = rng.dirichlet([2] * population_count, admixed_mask.sum())
    ancestry[admixed_mask] = "admixed"
    sex = rng.integers(1, 3, sample_count)

    pair_count = min(round(pairs_per_sample * sample_count), sample_count // 2)
    first, second = rng.choice(sample_count, (2, pair_count), replace=False)
    relationship = np.arange(pair_count) % len(_KINSHIP_BY_RELATIONSHIP)
    proportions[second], ancestry[second] = proportions[first], ancestry[first]
    sex[second] = np.where(_MEIOSIS_COUNTS[relationship] == 0, sex[first], sex[second])

    sample_ids = "P" + pd.Series(np.arange(1, sample_count + 1)).astype("str").str.zfill(
        len(str(sample_count))
    )
    samples = pd.DataFrame({"IID": sample_ids, "sex": sex, "ancestry": ancestry})
    return Population(samples, proportions, np.column_stack([first, second, relationship]))


AUTOSOME_MEGABASES = np.array(
    [248, 242, 198, 190, 182, 171, 159, 145, 138, 134, 135, 133, 114, 107, 102, 90, 83, 80, 59, 64, 47, 51]
)
FST = 0.1
_MORGANS_PER_MEGABASE = 0.012
_ARRAY_VARIANT_COUNT = 500_000
_ALLELE_PAIRS = np.array([["A", "G"], ["C", "T"], ["A", "C"], ["G", "T"], ["A", "T"], ["C", "G"]])
_ALLELE_PAIR_PROBABILITIES = [0.38, 0.38, 0.09, 0.09, 0.03, 0.03]
_MIN_FREQUENCY = 0.005
_MEAN_LINEAGE_BASES = 40_000
_SAME_ARC_PROBABILITY, _SAME_START_PROBABILITY, _POPULATION_SPECIFIC_PROBABILITY = 0.55, 0.85, 0.25
_BACKGROUND_RATE_PER_BASE = 1 / 800_000
_BASES_PER_HOTSPOT, _HOTSPOT_MEDIAN_RATE, _HOTSPOT_LOG_SD = 60_000, 0.2, 1.3
_MAX_RECOMBINATION_RATE = 5.0
_GENERATIONS_SINCE_ADMIXTURE = 8
_MIN_SEGMENT_COUNT, _MAX_SEGMENT_VARIANTS = 32, 256


@dataclass(frozen=True)
class SimulatedChromosome:
    """`arcs` is [variants, populations, (start, length)] in labels, and `morgans` is the genetic length.

    From the preceding variant to variant i, a haplotype keeps its label with probability
    exp(-recombination_rates[i]).
    """

    code: int
    positions: Integers
    alleles: np.ndarray
    arcs: Integers
    recombination_rates: Floats
    morgans: float

    def to_bim(self, first_variant_index: int) -> pd.DataFrame:
        rs_numbers = pd.Series(first_variant_index + 1 + np.arange(len(self.positions)))
        columns = [self.code, "rs" + rs_numbers.astype("str"), 0, self.positions, *self.alleles.T]
        return pd.DataFrame(dict(enumerate(columns)))


def allocate_variants(variant_count: int, chromosome_count: int) -> Integers:
    """Return a variant count per chromosome, at least 1 and in proportion to `AUTOSOME_MEGABASES`."""
    ends = np.cumsum(AUTOSOME_MEGABASES[:chromosome_count])
    return 1 + np.diff(ends * (variant_count - chromosome_count) // ends[-1], prepend=0)


def compute_mean_spacing(variant_count: int) -> float:
    """Return the bases between variants. With few variants the genome is shortened, to retain LD."""
    genome_wide_spacing = 1e6 * AUTOSOME_MEGABASES.sum() / variant_count
    return genome_wide_spacing * min(variant_count / _ARRAY_VARIANT_COUNT, 1) ** 0.55


def draw_chromosome(
    code: int, variant_count: int, spacing: float, population_count: int, rng: np.random.Generator
) -> SimulatedChromosome:
    positions = 100_000 + np.cumsum(1 + rng.gamma(0.7, spacing / 0.7, variant_count).astype(np.int64))
    allele_pairs = rng.choice(_ALLELE_PAIRS, variant_count, p=_ALLELE_PAIR_PROBABILITIES)
    return SimulatedChromosome(
        code,
        positions,
        rng.permuted(allele_pairs, axis=1),
        _draw_arcs(positions, population_count, rng),
        _draw_recombination_rates(positions, rng),
        _MORGANS_PER_MEGABASE * AUTOSOME_MEGABASES[code - 1],
    )


def _draw_arcs(positions: Integers, population_count: int, rng: np.random.Generator) -> Integers:
    variant_count = len(positions)
    starts = rng.integers(LABEL_COUNT, size=(variant_count, population_count))
    # A mutation on a different lineage in another population makes LD differ between populations.
    starts = np.where(rng.random(starts.shape) < _POPULATION_SPECIFIC_PROBABILITY, starts, starts[:, :1])
    frequencies = _draw_frequencies(variant_count, population_count, rng)
    lengths = np.minimum(np.rint(LABEL_COUNT * frequencies), LABEL_COUNT - 1)
    parents = np.searchsorted(positions, positions - rng.exponential(_MEAN_LINEAGE_BASES, variant_count))
    uniforms = rng.random(variant_count)
    starts = starts[_find_roots(parents, uniforms < _SAME_START_PROBABILITY)]
    lengths = lengths[_find_roots(parents, uniforms < _SAME_ARC_PROBABILITY)]
    return np.stack([starts, lengths.astype(np.int64)], axis=2)


def _find_roots(parents: Integers, has_parent: Mask) -> Integers:
    """Return the root of each variant in the forest in which it copies the arc of `parents`."""
    roots = np.where(has_parent, parents, np.arange(len(parents)))
    while (roots != roots[roots]).any():
        roots = roots[roots]
    return roots


def _draw_frequencies(variant_count: int, population_count: int, rng: np.random.Generator) -> Floats:
    """Draw an array-like spectrum, skewed to rare alleles, with drift as in Balding and Nichols (1995)."""
    minor = _MIN_FREQUENCY + (0.5 - _MIN_FREQUENCY) * rng.random(variant_count) ** 1.3
    ancestral = np.where(rng.random(variant_count) < minor, 1 - minor, minor)[:, None]
    if population_count == 1:
        return ancestral
    concentration = (1 - FST) / FST
    shape = (variant_count, population_count)
    return rng.beta(concentration * ancestral, concentration * (1 - ancestral), shape)


def _draw_recombination_rates(positions: Integers, rng: np.random.Generator) -> Floats:
    """Draw a low background rate plus log-normal hotspots, which account for most recombination."""
    gaps = np.diff(positions, prepend=positions[0])
    hotspot_gaps = np.repeat(np.arange(len(gaps)), rng.poisson(gaps / _BASES_PER_HOTSPOT))
    hotspot_rates = rng.lognormal(np.log(_HOTSPOT_MEDIAN_RATE), _HOTSPOT_LOG_SD, len(hotspot_gaps))
    rates = gaps * _BACKGROUND_RATE_PER_BASE + np.bincount(hotspot_gaps, hotspot_rates, len(gaps))
    return np.minimum(rates, _MAX_RECOMBINATION_RATE)


def draw_genotypes(
    chromosome: SimulatedChromosome, population: Population, missing_rate: float, rng: np.random.Generator
) -> Iterator[Calls]:
    """Yield the calls by segment. Local ancestry and inheritance states change only between segments."""
    sample_count, variant_count = len(population.samples), len(chromosome.positions)
    word_count = count_padded_bytes(sample_count) // 8
    labels = rng.integers(2**64, size=(LABEL_BITS, word_count), dtype=np.uint64)
    rates = np.column_stack(
        [chromosome.recombination_rates, np.full(variant_count, -np.log1p(-missing_rate))]
    )
    event_counts = rng.poisson(64 * word_count * rates)
    keys = rng.integers(2**64, size=event_counts.shape, dtype=np.uint64)
    segment_size = min(-(-variant_count // _MIN_SEGMENT_COUNT), _MAX_SEGMENT_VARIANTS)
    morgans = chromosome.morgans * segment_size / variant_count
    population_masks = _iter_population_masks(population, morgans, rng)
    copies = _iter_haplotype_copies(population, morgans, rng)
    for start in range(0, variant_count, segment_size):
        segment = slice(start, start + segment_size)
        arcs = chromosome.arcs[segment]
        calls = np.zeros((len(arcs), word_count), np.uint64)
        draw_calls(
            labels, next(population_masks), next(copies), arcs, event_counts[segment], keys[segment], calls
        )
        yield Calls.from_padded(calls.view(np.uint8), sample_count)


def _iter_population_masks(
    population: Population, morgans: float, rng: np.random.Generator
) -> Iterator[Integers]:
    """Yield, for each segment, a bit mask per population of the haplotypes with that local ancestry."""
    sample_count, population_count = population.proportions.shape
    origins = np.zeros(8 * count_padded_bytes(sample_count), np.uint8)
    origins[: 2 * sample_count] = population.draw_origins(np.arange(2 * sample_count), rng)
    admixed_indices = np.flatnonzero(np.repeat(population.proportions.max(axis=1) < 1, 2))
    while True:
        masks = origins == np.arange(population_count, dtype=np.uint8)[:, None]
        yield np.packbits(masks, axis=1, bitorder="little").view(np.uint64)
        switch_mask = rng.exponential(size=len(admixed_indices)) < _GENERATIONS_SINCE_ADMIXTURE * morgans
        origins[admixed_indices[switch_mask]] = population.draw_origins(admixed_indices[switch_mask], rng)


def _iter_haplotype_copies(
    population: Population, morgans: float, rng: np.random.Generator
) -> Iterator[Integers]:
    states = rng.integers(2, size=(len(population.pairs), 2))
    switch_probability = population.compute_switch_probability(morgans)
    while True:
        yield population.list_haplotype_copies(states)
        states ^= rng.random(states.shape) < switch_probability

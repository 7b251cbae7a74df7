"""Gibbs samplers for regression on all variants at once, and the mixture prior that they learn."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import open_thread_pool
from prsflow.core.progress import track_progress
from prsflow.ld.band import BandMatrix
from prsflow.methods.bayesian.kernels import (
    BIN_COUNT,
    BIN_SCALE,
    COMPONENT_COUNT,
    compute_likelihoods,
    run_band_sweeps,
    run_genotype_sweeps,
    tabulate_posteriors,
    update_proportions,
)
from prsflow.methods.individual_data import GenotypeOperator
from prsflow.stats.exponential import sum_products

# Variances of a standardised effect, in units of the median variant's sampling variance.
VARIANCES = np.concatenate([[0.0], 4.0 ** np.arange(-2, COMPONENT_COUNT - 3)])
BIN_SQUARED_Z = ((np.arange(BIN_COUNT) + 0.5) / BIN_SCALE) ** 4
MAF_EDGES = [0.02, 0.05, 0.1, 0.2, 0.3]
PSEUDO_COUNT = 0.02
EM_ITERATIONS = 30
SLOPE_DAMPING = 0.15


class MixturePrior:
    """With probability `proportions[k]`, a standardised effect is N(0, VARIANCES[k] * (2pq) ** slope).

    Variants of similar frequency and sample size form a group, which has one lookup table.
    """

    def __init__(self, frequency: Floats, n: Floats, heritability: float) -> None:
        median_n = float(np.median(n))
        size_bins = np.rint(2 * np.log2(n / median_n)).clip(-20, 20).astype(np.int64)
        maf_bins = np.searchsorted(MAF_EDGES, np.minimum(frequency, 1 - frequency))
        _, self.groups, sizes = np.unique(41 * maf_bins + size_bins, return_inverse=True, return_counts=True)
        log_variance = np.log(np.maximum(2 * frequency * (1 - frequency), 1e-3))
        self.log_heterozygosity = np.bincount(self.groups, log_variance - log_variance.mean()) / sizes
        self.relative_n = np.bincount(self.groups, n / median_n) / sizes
        self.slope = 0.25
        self.noise_variance = 1.0
        self.proportions = _initialize_proportions(heritability * median_n / len(n))

    def create_histogram(self) -> Integers:
        return np.zeros((len(self.relative_n), BIN_COUNT), np.int64)

    def _compute_shrinkage(self) -> Floats:
        group_scale = self.relative_n * np.exp(self.slope * self.log_heterozygosity) / self.noise_variance
        ratio = np.outer(group_scale, VARIANCES)
        return ratio / (1 + ratio)

    def build_lookup_table(self) -> Floats:
        """By group and bin of |z|: the cumulative posterior, each component's shrinkage, and its mean."""
        shrinkage = self._compute_shrinkage()
        groups = np.repeat(np.arange(len(shrinkage)), BIN_COUNT)
        likelihoods = compute_likelihoods(shrinkage, groups, np.tile(BIN_SQUARED_Z, len(shrinkage)))
        return tabulate_posteriors(likelihoods, shrinkage, self.proportions)

    def update(self, histogram: Integers, sweep_count: int) -> None:
        """Move towards the prior that best explains a histogram of conditional z-scores.

        Given a posterior draw of all other effects, a variant's z is its effect plus unit noise, so the prior
        can be deconvolved from the histogram. Several EM steps on it converge far sooner than one update from
        the drawn effects. Full convergence would overshoot, because variants in LD carry the same signal.
        """
        group, bin_index = np.nonzero(histogram)
        counts, squared_z = histogram[group, bin_index] / sweep_count, BIN_SQUARED_Z[bin_index]
        shrinkage = self._compute_shrinkage()
        likelihoods = compute_likelihoods(shrinkage, group.copy(), squared_z)
        self.proportions = update_proportions(
            likelihoods, counts, self.proportions, EM_ITERATIONS, PSEUDO_COUNT
        )
        posterior, shrinkage = likelihoods * self.proportions[:, None], shrinkage.T[:, group]
        scores = (posterior * shrinkage * (squared_z * (1 - shrinkage) - 1)).sum(axis=0) / (
            2 * posterior.sum(axis=0)
        )
        self._update_slope(scores * self.log_heterozygosity[group], counts)

    def _update_slope(self, scores: Floats, counts: Floats) -> None:
        """Take a damped Fisher-scoring step, under a normal prior with mean 0.5 and SD 0.5."""
        step = (counts @ scores - 4 * (self.slope - 0.5)) / (counts @ scores**2 + 4)
        self.slope = float(np.clip(self.slope + SLOPE_DAMPING * step, -0.25, 1.25))


def _initialize_proportions(mean_variance: float) -> Floats:
    """Divide `mean_variance` equally among the smaller components whose variance is at least half of it."""
    large_penalty = np.where(VARIANCES[1:] > 64 * max(mean_variance, 1), 1e-2, 1.0)
    weights = large_penalty * (VARIANCES[1:] > mean_variance / 2)
    proportions = mean_variance * (weights + 1e-3) / max(weights.sum(), 1) / VARIANCES[1:]
    proportions *= min(1, 0.9 / proportions.sum())
    return np.concatenate([[1 - proportions.sum()], proportions])


SWEEPS_PER_ROUND = 4
MAX_CHAINS = 16
# Chains times variants. A genome of a million variants averages over its many loci instead.
CHAIN_BUDGET = 200_000
# Rounds of (burn-in, averaging): on the marginal statistics, and then after each correction of them.
Stages = tuple[tuple[int, int], ...]
REFINEMENT_STAGES: Stages = ((20, 10), (5, 10), (5, 50))
EXACT_BURN_IN, EXACT_ROUNDS = 30, 90


class DivergenceError(ArithmeticError):
    """The effects diverged, because the LD does not match the statistics."""


class RefinementError(ArithmeticError):
    """Correcting the statistics made the fit worse: LD beyond the band is too strong, as from ancestry."""


def round_coarsely(values: Any) -> Any:
    """Round to 1/1024 of a standard deviation, which is far below any sampling error.

    One changed digit in a sampler's input changes its trajectory. Rounding removes the last digits, in which
    builds of the numerical libraries differ.
    """
    return np.rint(values * 1024) / 1024


def _draw_counter(random: np.random.Generator) -> int:
    """Return the start of the counter from which a kernel derives one round's random numbers."""
    return int(random.integers(2**62))


@dataclass
class Posterior:
    """Averages over a sampler's rounds, for effects of standardised genotypes on a standardised trait."""

    mean_sums: Floats
    variances: list[float] = field(default_factory=list)
    polygenicities: list[float] = field(default_factory=list)

    def record_round(self, effects: Floats, variance: float) -> None:
        """Polygenicity is 3 / kurtosis: the fraction of causal variants, if their effects are normal."""
        squares = np.square(effects)
        fourth_power_sum = sum_products(squares, squares)
        self.variances.append(variance)
        self.polygenicities.append(3 * squares.sum() ** 2 / (len(squares) * fourth_power_sum or np.inf))

    @property
    def mean(self) -> Floats:
        return self.mean_sums / (len(self.variances) * SWEEPS_PER_ROUND)

    @property
    def heritability(self) -> float:
        return float(np.mean(self.variances))

    @property
    def polygenicity(self) -> float:
        return min(1.0, float(np.mean(self.polygenicities)))


class BandSampler:
    """Samples from marginal = R effects + noise, where R is the identity plus `ld_scale` times the bands.

    Chromosomes are independent given the prior, so each has its own random stream and runs on any thread.
    Arrays are over the bands' variants in order; `n` is 0 for a variant without a statistic.
    """

    def __init__(
        self,
        bands: list[BandMatrix],
        marginal: Floats,
        n: Floats,
        prior: MixturePrior,
        *,
        ld_scale: float,
        random: np.random.Generator,
        threads: int,
    ) -> None:
        self.bands, self.marginal, self.n, self.prior = bands, marginal, n, prior
        self.ld_scale, self.threads = ld_scale, threads
        ends = np.cumsum([len(band) for band in bands])
        self.spans = [slice(end - len(band), end) for band, end in zip(bands, ends, strict=True)]
        self.streams = random.spawn(len(bands))
        self.groups = np.zeros(len(n), np.int64)
        self.groups[n > 0] = prior.groups
        self.effects = np.zeros(len(n))
        self.neighbor_effects = np.zeros(len(n), np.float32)

    def multiply_ld(self, effects: Floats) -> Floats:
        """Return R effects."""
        products = [band.multiply(effects[span]) for band, span in zip(self.bands, self.spans, strict=True)]
        return effects + self.ld_scale * np.concatenate(products)

    def run_chains(self) -> Posterior:
        """Average several chains, since one can remain on either of two variants in near-perfect LD."""
        chain_count = min(max(CHAIN_BUDGET // len(self.n), 1), MAX_CHAINS)
        round_count = max(70 // chain_count, 15)
        posteriors = [self.run_chain(burn_in=30, round_count=round_count)]
        for _ in range(chain_count - 1):
            self.effects[:] = self.neighbor_effects[:] = 0
            posteriors.append(self.run_chain(burn_in=10, round_count=round_count))
        return Posterior(
            np.sum([posterior.mean_sums for posterior in posteriors], axis=0),
            [value for posterior in posteriors for value in posterior.variances],
            [value for posterior in posteriors for value in posterior.polygenicities],
        )

    def run_chain(self, *, burn_in: int, round_count: int) -> Posterior:
        """Average `round_count` rounds after `burn_in` rounds, updating the prior after every round."""
        self.prior.noise_variance = float(round_coarsely(self.prior.noise_variance))
        precision = np.sqrt(np.ceil(self.n) / self.prior.noise_variance)
        self.marginal = round_coarsely(self.marginal * precision) / np.where(precision > 0, precision, 1)
        posterior = Posterior(np.zeros(len(self.n)))
        with open_thread_pool(self.threads) as map_items:
            for round_index in track_progress(range(burn_in + round_count), "rounds of sampling"):
                if round_index == burn_in:
                    posterior = Posterior(np.zeros(len(self.n)))
                table = self.prior.build_lookup_table()
                run_round = partial(self._run_round, table, precision, posterior.mean_sums)
                histogram = sum(map_items(run_round, range(len(self.bands))), self.prior.create_histogram())
                posterior.record_round(self.effects[self.n > 0], self._compute_genetic_variance())
                self.prior.update(histogram, SWEEPS_PER_ROUND)
        return posterior

    def _run_round(self, table: Floats, precision: Floats, mean_sums: Floats, band_index: int) -> Integers:
        band, span, histogram = self.bands[band_index], self.spans[band_index], self.prior.create_histogram()
        model = (self.ld_scale, self.marginal[span], precision[span], self.groups[span], table)
        state = (self.effects[span], self.neighbor_effects[span], mean_sums[span], histogram)
        sweeps = SWEEPS_PER_ROUND, _draw_counter(self.streams[band_index])
        run_band_sweeps(band.values, band.offsets, band.first_columns, *model, *state, *sweeps)
        return histogram

    def _compute_genetic_variance(self) -> float:
        """Return effects' R effects, or raise `DivergenceError`.

        In a stable fit it is near the sum of squared effects; diverging effects cancel each other.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            squares = sum_products(self.effects, self.effects)
            variance = squares + sum_products(self.effects, self.neighbor_effects)
        if not (squares < 2 * variance + 50 / self.n.max() and squares < 2):
            raise DivergenceError
        return float(variance)


def sample_with_refinement(sampler: BandSampler, operator: GenotypeOperator, stages: Stages) -> Posterior:
    """Alternate sampling with subtracting the fitted effects beyond each variant's band from its statistic.

    That removes the chance LD with the rest of the genome, a noise variance equal to the score's R2. The fit
    has also absorbed some of the variant's signal. The Onsager term of approximate message passing (Donoho,
    Maleki and Montanari 2009) restores it: the last residual times the degrees of freedom per sample.
    """
    observed_mask, prior = sampler.n > 0, sampler.prior
    residual = operator.trait.residual
    off_band_fraction = 1 - sum(len(band.values) for band in sampler.bands) / len(observed_mask) ** 2
    (burn_in, round_count), *later_stages = stages
    posterior = sampler.run_chain(burn_in=burn_in, round_count=round_count)
    for burn_in, round_count in later_stages:
        within_band = sampler.multiply_ld(posterior.mean)
        posterior_variance = posterior.heritability - np.sum(posterior.mean * within_band)
        onsager = np.clip(posterior_variance / prior.noise_variance * off_band_fraction, 0, 0.9)
        prediction = operator.predict(posterior.mean[observed_mask])
        residual = operator.trait.residual - prediction + onsager * residual
        noise_variance = float(np.square(residual).mean())
        if noise_variance > 1.1 * prior.noise_variance:
            raise RefinementError
        prior.noise_variance = noise_variance
        sampler.marginal = within_band
        sampler.marginal[observed_mask] += operator.correlate(residual)
        posterior = sampler.run_chain(burn_in=burn_in, round_count=round_count)
    return posterior


def sample_exactly(operator: GenotypeOperator, prior: MixturePrior, random: np.random.Generator) -> Posterior:
    """Run the Gibbs sampler on the genotypes in memory, which is robust to relatedness and long-range LD."""
    matrix, scale = operator.quantize()
    effects, residual = np.zeros(len(matrix)), round_coarsely(operator.trait.residual).astype(np.float32)
    degrees_of_freedom = max(operator.trait.projection.degrees_of_freedom, 1)
    posterior = Posterior(np.zeros(len(matrix)))
    for round_index in track_progress(range(EXACT_BURN_IN + EXACT_ROUNDS), "rounds of sampling"):
        if round_index == EXACT_BURN_IN:
            posterior = Posterior(np.zeros(len(matrix)))
        precision = np.sqrt(operator.sample_count / prior.noise_variance)
        model = (matrix, scale, precision, prior.groups, prior.build_lookup_table())
        histogram, sweeps = prior.create_histogram(), (SWEEPS_PER_ROUND, _draw_counter(random))
        run_genotype_sweeps(*model, effects, residual, posterior.mean_sums, histogram, *sweeps)
        posterior.record_round(effects, float(np.var(operator.trait.residual - residual)))
        prior.update(histogram, SWEEPS_PER_ROUND)
        residual_squares = float(np.square(residual).sum())
        prior.noise_variance = max(residual_squares / random.chisquare(degrees_of_freedom), 0.05)
    return posterior

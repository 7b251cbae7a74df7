"""Bayesian regression on all variants at once, with a mixture prior that is estimated from the data.

The model is that of LDpred2 (Privé et al. 2020) and SBayesR (Lloyd-Jones et al. 2019), with more components.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.domain.weights import Weights
from prsflow.gwas.mixed.relationship import measure_relatedness
from prsflow.ld.band import BandMatrix
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.bayesian.samplers import (
    REFINEMENT_STAGES,
    BandSampler,
    DivergenceError,
    MixturePrior,
    Posterior,
    RefinementError,
    Stages,
    round_coarsely,
    sample_exactly,
    sample_with_refinement,
)
from prsflow.methods.individual_data import GenotypeOperator, add_ancestry_covariates

# Each level is tried if the previous one diverges: the shrinkage of the band towards zero, and the fraction
# of the statistics' excess chi-square that is attributed to confounding or error instead of effects.
REGULARIZATION_LEVELS = (
    (0, 0), (0.02, 0), (0.05, 0), (0.1, 0), (0.2, 0.05), (0.35, 0.15), (0.5, 0.4), (1, 1),
)  # fmt: skip
# Statistics from other samples never match the LD exactly, and slight shrinkage has no measurable cost.
FIRST_SUMMARY_LEVEL = 2
# The largest product of samples and variants that is sampled exactly.
MAX_EXACT_GENOTYPES = 10**7
MAX_EXACT_GENOTYPES_IF_RELATED = 5 * 10**8
# In a related cohort, unlinked variants have more than this many times the r2 that sampling alone gives.
RELATED_BACKGROUND_RATIO = 1.5

DataLevel = Literal["summary", "individual"]


@dataclass(frozen=True)
class BayesFit:
    """Variances are fractions of the covariate-adjusted trait's.

    `explained_variance` is that of the score in the samples behind the fit. `expected_r2` is the accuracy
    that the model expects in new samples, or NaN. `noise_variance` is that of a standardised statistic, given
    the other effects.
    """

    weights: Weights
    data_level: DataLevel
    heritability: float
    polygenicity: float
    ld_shrinkage: float
    explained_variance: float
    noise_variance: float
    expected_r2: float = np.nan


class UnstableFitError(InputError):
    """The sampler diverged at every level of regularisation."""


@dataclass(frozen=True)
class BandedStatistics:
    """The statistics in the bands' order, as correlations with the trait; `n` is 0 where there is none.

    `scale` converts the effect of a standardised genotype on the standardised trait to one per allele. It
    includes any `reliability` of the statistics: the probability that a statistic is not an error.
    `variant_heritability` is a moment estimate, by band: a variant's r2 beyond chance, over its LD score.
    """

    bands: list[BandMatrix]
    variant_indices: Integers
    marginal: Floats
    n: Floats
    scale: Floats
    frequency: Floats
    variant_heritability: list[Floats]

    @classmethod
    def from_table(cls, statistics: pd.DataFrame, ld: LDMatrix, size_column: str) -> Self:
        """r = z / sqrt(n + z^2), and beta = r * standard_error * sqrt(n + z^2)."""
        bands: list[BandMatrix] = []
        variant_indices: list[Integers] = [np.arange(0)]
        frequency: list[Floats] = [np.zeros(0)]
        for chromosome in map(ld.read_chromosome, range(len(ld))):
            if len(chromosome.band):
                bands.append(chromosome.band)
                variant_indices.append(chromosome.variant_indices[chromosome.band_indices])
                frequency.append(chromosome.frequency[chromosome.band_indices])
        table = statistics.set_index("variant_index").reindex(np.concatenate(variant_indices))
        z, n, se, beta = (
            table[name].to_numpy(float) for name in ("z", size_column, "standard_error", "beta")
        )
        valid_mask = np.isfinite([z, n, se, beta]).all(axis=0) & (n > 0) & (se > 0)
        root = np.sqrt(np.where(valid_mask, n + z**2, 1))
        marginal, n, scale = (np.where(valid_mask, values, 0.0) for values in (z / root, n, se * root))
        if "reliability" in table:
            scale *= table["reliability"].fillna(0).to_numpy()
        excess_r2 = np.where(valid_mask, z**2 - 1, 0) / root**2
        excess_by_band = np.split(excess_r2, np.cumsum([len(band) for band in bands]))
        heritability = [
            r2 / band.compute_ld_scores() for r2, band in zip(excess_by_band, bands, strict=False)
        ]
        return cls(bands, table.index.to_numpy(), marginal, n, scale, np.concatenate(frequency), heritability)

    @property
    def observed_indices(self) -> Integers:
        """The offsets of the variants that have a statistic."""
        return np.flatnonzero(self.n)

    def create_prior(self) -> MixturePrior:
        n = self.n[self.observed_indices]
        total = sum(values.sum() for values in self.variant_heritability)
        heritability = float(np.clip(total, 10 / n.max(), 0.5))
        rounded = float(np.exp(round_coarsely(np.log(heritability))))
        return MixturePrior(self.frequency[self.observed_indices], np.ceil(n), rounded)

    def with_ld_error(self, ld_sample_count: int) -> Self:
        """Count the LD's sampling error as noise in the statistics, by lowering their sample sizes.

        Subtracting the neighbours' effects with r from a separate sample leaves an error whose variance is
        the neighbours' heritability / `ld_sample_count`. A large GWAS would fit that error as signal.
        """
        pairs = zip(self.bands, self.variant_heritability, strict=True)
        local_heritability = np.concatenate([band.sum_windows(values) for band, values in pairs])
        return replace(self, n=self.n / (1 + self.n * np.maximum(local_heritability, 0) / ld_sample_count))

    def compute_score_variance(self, weights: Weights) -> float:
        """Return the standardised score's variance under the bands, which omit the sample's chance LD."""
        per_allele = pd.Series(weights.by_dosage[:, 1], weights.variant_indices)
        effects = per_allele.reindex(self.variant_indices, fill_value=0).to_numpy()
        effects = effects / np.where(self.scale > 0, self.scale, 1)
        by_band = np.split(effects, np.cumsum([len(band) for band in self.bands]))
        return float(
            sum(
                np.sum(values * (values + band.multiply(values)))
                for band, values in zip(self.bands, by_band, strict=False)
            )
        )

    def to_weights(self, effects: Floats) -> Weights:
        """Convert standardised `effects` of the variants that have a statistic."""
        order = np.argsort(self.variant_indices[self.observed_indices])
        offsets = self.observed_indices[order]
        per_allele = effects[order] * self.scale[offsets]
        return Weights.from_effects(self.variant_indices[offsets], per_allele, self.frequency[offsets])


def fit_bayes(
    statistics: pd.DataFrame,
    ld: LDMatrix,
    *,
    individual_data: tuple[Genotypes, TraitData] | None = None,
    always_exact: bool = False,
    stages: Stages = REFINEMENT_STAGES,
    random: np.random.Generator,
    threads: int,
) -> BayesFit:
    """Return posterior mean effects. The `individual_data` behind `statistics` allows a more accurate fit.

    With it, `always_exact` samples on the genotypes at any size, and `stages` sets the banded fit's length.
    """
    data = BandedStatistics.from_table(statistics, ld, "n" if individual_data else "n_effective")
    if not len(data.observed_indices):
        return BayesFit(data.to_weights(np.zeros(0)), "summary", np.nan, np.nan, 0.0, 0.0, 1.0)
    if individual_data is None:
        return _fit_banded(data.with_ld_error(ld.sample_count), None, stages, random, threads)
    is_related = ld.background_r2 * ld.sample_count > RELATED_BACKGROUND_RATIO
    fit = _fit_individual_data(data, *individual_data, is_related, always_exact, stages, random, threads)
    # Among relatives, accuracy depends on the target's kinship; with events, R2 is on another scale.
    if is_related or fit.ld_shrinkage or individual_data[1].outcome.family.has_events:
        return fit
    return replace(fit, expected_r2=data.compute_score_variance(fit.weights))


def _fit_individual_data(
    data: BandedStatistics,
    genotypes: Genotypes,
    trait: TraitData,
    is_related: bool,
    always_exact: bool,
    stages: Stages,
    random: np.random.Generator,
    threads: int,
) -> BayesFit:
    variant_indices = data.variant_indices[data.observed_indices]
    max_genotypes = MAX_EXACT_GENOTYPES_IF_RELATED if is_related else MAX_EXACT_GENOTYPES
    is_exact = always_exact or len(trait) * len(variant_indices) <= max_genotypes
    if not is_exact and len(trait) * len(variant_indices) <= MAX_EXACT_GENOTYPES_IF_RELATED:
        # In a cross, LD spans the chromosome, and the band's rounding errors add up.
        is_exact = measure_relatedness(genotypes, np.sort(variant_indices), trait).has_long_haplotypes
    if is_related and not is_exact:
        trait = add_ancestry_covariates(genotypes, trait, variant_indices, random, threads)
    operator = GenotypeOperator(genotypes, trait, variant_indices, threads)
    data.scale[data.observed_indices] = operator.scale
    data.marginal[data.observed_indices] = operator.marginal
    if not is_exact:
        if trait.strata is not None:
            data = replace(data, n=data.n * operator.trait.projection.degrees_of_freedom / len(trait))
        return _fit_banded(data, operator, stages, random, threads)
    prior = data.create_prior()
    posterior = sample_exactly(operator, prior, random)
    explained_variance = float(operator.predict(posterior.mean).var())
    return _build_fit(
        data.to_weights(posterior.mean), "individual", posterior, prior, 0.0, explained_variance
    )


def _fit_banded(
    data: BandedStatistics,
    operator: GenotypeOperator | None,
    stages: Stages,
    random: np.random.Generator,
    threads: int,
) -> BayesFit:
    """Fit at the lowest level of regularisation that is stable; without `operator` if none is."""
    excess_chi_square = max(float(np.mean((data.n * data.marginal**2)[data.observed_indices])) - 1, 0)
    for shrinkage, confounded_fraction in REGULARIZATION_LEVELS[0 if operator else FIRST_SUMMARY_LEVEL :]:
        prior = data.create_prior()
        prior.noise_variance += confounded_fraction * excess_chi_square
        sampler = BandSampler(
            data.bands, data.marginal, data.n, prior, ld_scale=1.0 - shrinkage, random=random, threads=threads
        )
        try:
            posterior = (
                sample_with_refinement(sampler, operator, stages) if operator else sampler.run_chains()
            )
        except DivergenceError:
            continue
        except RefinementError:
            break
        explained_variance = float(np.sum(posterior.mean * sampler.multiply_ld(posterior.mean)))
        weights = data.to_weights(posterior.mean[data.observed_indices])
        data_level: DataLevel = "individual" if operator else "summary"
        return _build_fit(weights, data_level, posterior, prior, float(shrinkage), explained_variance)
    if operator:
        return _fit_banded(data, None, stages, random, threads)
    raise UnstableFitError(
        "The summary statistics imply a heritability above 1. If they are from a file, check its sample "
        "size, or set `n`. If they are from the study's own GWAS, adjust for ancestry with `pcs`."
    )


def _build_fit(
    weights: Weights,
    data_level: DataLevel,
    posterior: Posterior,
    prior: MixturePrior,
    ld_shrinkage: float,
    explained_variance: float,
) -> BayesFit:
    return BayesFit(
        weights,
        data_level,
        posterior.heritability,
        posterior.polygenicity,
        ld_shrinkage,
        explained_variance,
        prior.noise_variance,
    )

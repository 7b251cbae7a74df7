"""Simulate three traits with known genetic values on any genotypes.

Each has a liability of variance 1, of which `heritability` is genetic. A quarter of the remainder comes from
age and sex, and the rest is noise. The heritability is therefore the incremental R2 of a perfect score.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.weights import Weights
from prsflow.scoring.scores import compute_scores

PREVALENCE = 0.1
_COVARIATE_VARIANCE_FRACTION = 0.25
_AGE_AND_MALE_EFFECTS = {"height": (-0.25, 1.0), "t2d": (1.0, 0.4), "cad": (1.0, 0.7)}
_MEAN_HEIGHT, _HEIGHT_SD = 170.0, 9.0
_FOLLOW_UP_YEARS, _TEN_YEAR_RISK, _LOG_YEARS_PER_SD = (8.0, 15.0), 0.15, 1.2
_DEATH_RATE_AT_55, _DEATH_LOG_HAZARD_PER_YEAR = 0.006, 0.08


@dataclass(frozen=True)
class SimulatedTraits:
    """`truth` has each sample's centered genetic values, which `weights` reproduce up to a constant."""

    phenotypes: pd.DataFrame
    truth: pd.DataFrame
    weights: dict[str, Weights]

    def build_effects_table(self, variants: pd.DataFrame) -> pd.DataFrame:
        """Return one row per trait and causal variant, with the effect per effect allele on the liability."""
        tables = [
            variants.iloc[weights.variant_indices].assign(
                trait=trait, frequency=weights.frequency, effect=weights.by_dosage[:, 1]
            )
            for trait, weights in self.weights.items()
        ]
        columns = ["trait", "id", "chromosome", "position", "effect_allele", "other_allele"]
        return pd.concat(tables, ignore_index=True)[[*columns, "frequency", "effect"]]


def simulate_traits(
    genotypes: Genotypes, *, seed: int, threads: int, causal_share: float = 0.02, heritability: float = 0.4
) -> SimulatedTraits:
    """Simulate height, type 2 diabetes, and time to coronary artery disease with death as a competing risk.

    `causal_share` is the fraction of variants that affect each trait. `threads` does not change the result.
    """
    sample_ids, sample_count = genotypes.samples["IID"], len(genotypes.samples)
    weights, genetic_values = _draw_genetic_values(genotypes, causal_share, heritability, seed, threads)
    rng = create_random_stream(seed, "simulate", "phenotypes")
    age, sex = rng.integers(40, 71, sample_count), genotypes.samples["sex"].to_numpy()
    sex = np.where(sex == 0, rng.integers(1, 3, sample_count), sex)
    # Gumbel noise on log time gives proportional hazards.
    noises = [*rng.normal(size=(2, sample_count)), rng.gumbel(size=sample_count)]
    height, diabetes, coronary = (
        genetic_values[trait] + np.sqrt(1 - heritability) * _compute_environment(trait, age, sex, noise)
        for trait, noise in zip(genetic_values, noises, strict=True)
    )
    phenotypes = {
        "IID": sample_ids,
        "age": age,
        "sex": sex,
        "height": np.round(_MEAN_HEIGHT + _HEIGHT_SD * height, 2),
        "t2d": (diabetes > np.quantile(diabetes, 1 - PREVALENCE)).astype(int),
        **_draw_follow_up(coronary, age, rng),
    }
    truth = pd.DataFrame({"IID": sample_ids, **genetic_values})
    return SimulatedTraits(pd.DataFrame(phenotypes), truth, weights)


def compute_frequencies(genotypes: Genotypes, variant_indices: Integers, threads: int) -> Floats:
    """Return the frequency of the counted allele among all samples."""
    return genotypes.compute_moments(variant_indices, threads=threads).frequency


def _draw_genetic_values(
    genotypes: Genotypes, causal_fraction: float, heritability: float, seed: int, threads: int
) -> tuple[dict[str, Weights], dict[str, Floats]]:
    """Draw mean-imputed genetic values, scaled so that their variance in this cohort is `heritability`."""
    streams = [create_random_stream(seed, "simulate", "effects", trait) for trait in _AGE_AND_MALE_EFFECTS]
    unscaled_weights = [_draw_effects(genotypes, causal_fraction, rng, threads) for rng in streams]
    weights, genetic_values = {}, {}
    scores = compute_scores(genotypes, unscaled_weights, threads).T
    for trait, unscaled, score in zip(_AGE_AND_MALE_EFFECTS, unscaled_weights, scores, strict=True):
        scale = np.sqrt(heritability) / (score.std() or 1)
        weights[trait] = Weights(unscaled.variant_indices, scale * unscaled.by_dosage, unscaled.frequency)
        genetic_values[trait] = scale * (score - score.mean())
    return weights, genetic_values


def _draw_effects(
    genotypes: Genotypes, causal_fraction: float, rng: np.random.Generator, threads: int
) -> Weights:
    """Draw normal effects with variance (2pq) ** -0.4: rarer alleles have larger effects but explain less."""
    variant_count = len(genotypes.variants)
    causal_count = max(round(causal_fraction * variant_count), 1)
    causal_indices = np.sort(rng.choice(variant_count, causal_count, replace=False))
    frequency = compute_frequencies(genotypes, causal_indices, threads)
    effects = rng.normal(size=causal_count) * np.maximum(2 * frequency * (1 - frequency), 0.01) ** -0.2
    return Weights.from_effects(causal_indices, effects, frequency)


def _compute_environment(trait: str, age: Integers, sex: Integers, noise: Floats) -> Floats:
    age_effect, male_effect = _AGE_AND_MALE_EFFECTS[trait]
    covariates = _standardize(age_effect * _standardize(age) + male_effect * _standardize(sex == 1))
    fraction = _COVARIATE_VARIANCE_FRACTION
    return np.sqrt(fraction) * covariates + np.sqrt(1 - fraction) * _standardize(noise)


def _draw_follow_up(liability: Floats, age: Integers, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return Weibull times to disease, censored by death or by the end of follow-up."""
    disease_years = 10 * np.exp(_LOG_YEARS_PER_SD * (np.quantile(liability, 1 - _TEN_YEAR_RISK) - liability))
    death_years = rng.exponential(np.exp(-_DEATH_LOG_HAZARD_PER_YEAR * (age - 55)) / _DEATH_RATE_AT_55)
    years = np.minimum(np.minimum(disease_years, death_years), rng.uniform(*_FOLLOW_UP_YEARS, len(age)))
    return {
        "cad_event": (years == disease_years).astype(int),
        "cad_years": np.ceil(1000 * years) / 1000,
        "cad_death": (years == death_years).astype(int),
    }


def _standardize(values: np.ndarray) -> Floats:
    return (values - values.mean()) / (values.std() or 1)

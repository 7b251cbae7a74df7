"""Measure candidate weights: on a tuning set, or on a held-out fraction of a GWAS's summary statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import log_ndtr

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.domain.weights import Weights
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.individual_data import AdjustedTrait
from prsflow.scoring.scores import compute_scores

# A squared distance in the PCs is four times the Fst, so this is an Fst of 0.02.
ANCESTRY_SQUARED_DISTANCE = 0.08
ANCESTRY_PC_COUNT = 4
# With this many samples, an ancestry's own correlations are as informative as those of the other ancestries.
HALF_WEIGHT_SAMPLE_COUNT = 150
MAX_DENSITY_SAMPLES = 500

HELD_OUT_FRACTION = 0.2
MAX_LD_WORDS = 16  # Of 64 samples each.
CHUNK_VARIANTS = 2_048


@dataclass(frozen=True)
class TuningScore:
    """A covariate-adjusted score in the tuning data. `values` have SD 1, or are 0 if it is constant."""

    values: Floats
    sd: float
    correlation: float

    @property
    def r2(self) -> float:
        """The partial R2, or 0 if the correlation is negative."""
        return max(self.correlation, 0.0) ** 2


def _standardize_scores(values: Floats, covariances: Floats) -> list[TuningScore]:
    """`values` is [samples, scores], centered. `covariances` are with a trait that has SD 1."""
    sds = np.sqrt(np.square(values).mean(axis=0))
    divisors = np.where(sds > 0, sds, np.inf)
    return [
        TuningScore(*fields)
        for fields in zip((values / divisors).T, sds, covariances / divisors, strict=True)
    ]


@dataclass(frozen=True)
class SampleTuning:
    """The tuning set. `pcs` has a row per sample of `genotypes`."""

    genotypes: Genotypes
    data: TraitData
    pcs: Floats | None
    threads: int

    def evaluate(self, weights: Sequence[Weights]) -> list[TuningScore]:
        """Score the samples with all `weights` in one pass."""
        scores = compute_scores(
            self.genotypes.select_samples(self.data.sample_indices), weights, self.threads
        )
        trait = AdjustedTrait.from_trait(self.data)
        adjusted = trait.remove_covariates(scores)
        adjusted[:, adjusted.std(axis=0) <= 1e-6 * np.abs(scores).max(axis=0)] = 0
        return _standardize_scores(adjusted, trait.residual @ adjusted / len(self.data))

    def balance_ancestries(self, scores: Sequence[TuningScore]) -> tuple[Sequence[TuningScore], float]:
        """Return `scores` with an ancestry of n samples weighted as n / (n + 150), and Kish's sample size.

        A sample's ancestry is its neighbourhood in the PCs, so labels are not required.
        """
        if self.pcs is None:
            return scores, len(self.data)
        pcs = np.nan_to_num(self.pcs[self.data.sample_indices, :ANCESTRY_PC_COUNT])
        references = pcs[:: 1 + len(pcs) // MAX_DENSITY_SAMPLES]
        near_counts = np.zeros(len(pcs))
        for point in references:
            near_counts += np.square(pcs - point).sum(axis=1) < ANCESTRY_SQUARED_DISTANCE
        weights = 1 / (near_counts * len(pcs) / len(references) + HALF_WEIGHT_SAMPLE_COUNT)
        roots = np.sqrt(weights / weights.mean())
        values = np.column_stack([score.values * score.sd * roots for score in scores])
        residual = AdjustedTrait.from_trait(self.data).residual * roots
        balanced = _standardize_scores(values, residual @ values / len(values))
        return balanced, weights.sum() ** 2 / np.square(weights).sum()


@dataclass(frozen=True)
class SummaryTuning:
    """A random split of a GWAS, without its samples, as in PUMAS (Zhao et al. 2021, Genome Biol 22:257).

    With e ~ N(0, R) and the held-out fraction f, sqrt(1 - f) z + sqrt(f) e and sqrt(f) z - sqrt(1 - f) e are
    distributed as the z-scores of two disjoint subsets. `noise` is e, and `covariances` are those of the
    standardised genotypes with the trait in the held-out subset. Both are indexed by variant_index.
    """

    ld: LDMatrix
    noise: pd.Series
    covariances: pd.Series
    sample_count: float

    @classmethod
    def from_statistics(cls, statistics: pd.DataFrame, ld: LDMatrix, random: np.random.Generator) -> Self:
        noise_by_chunk: list[Floats] = [np.zeros(0)]
        index_chunks: list[Integers] = [np.arange(0)]
        for index in range(len(ld)):
            variates = random.standard_normal(64 * MAX_LD_WORDS, np.float32)
            for variant_indices, genotypes, _ in _iterate_genotypes(ld, index):
                noise_by_chunk.append(genotypes @ variates[: genotypes.shape[1]])
                index_chunks.append(variant_indices)
        noise = pd.Series(np.concatenate(noise_by_chunk), np.concatenate(index_chunks))
        table = statistics.set_index("variant_index")
        # A file for C+T may lack the sample size, which the standard errors then imply.
        implied_n = 1 / (2 * table["frequency"] * (1 - table["frequency"]) * table["standard_error"] ** 2)
        n = table["n_effective"].fillna(implied_n[np.isfinite(implied_n)].median())
        z = table["z"] - np.sqrt(1 / HELD_OUT_FRACTION - 1) * noise.reindex(table.index)
        return cls(ld, noise, (z / np.sqrt(n + table["z"] ** 2)).dropna(), HELD_OUT_FRACTION * n.median())

    def get_training_statistics(self, statistics: pd.DataFrame) -> pd.DataFrame:
        """Return the statistics of the subset that is not held out."""
        fraction = 1 - HELD_OUT_FRACTION
        noise = self.noise.reindex(statistics["variant_index"]).to_numpy()
        z = np.sqrt(fraction) * statistics["z"] + np.sqrt(HELD_OUT_FRACTION) * noise
        standard_error = statistics["standard_error"] / np.sqrt(fraction)
        table = statistics.assign(
            z=z,
            beta=z * standard_error,
            standard_error=standard_error,
            neg_log10_p=-(np.log(2) + log_ndtr(-np.abs(z))) / np.log(10),
            n_effective=fraction * statistics["n_effective"],
        )
        return table[np.isfinite(table["beta"])].reset_index(drop=True)

    def evaluate(self, weights: Sequence[Weights]) -> list[TuningScore]:
        """The `values` are the LD samples' scores on each chromosome, since chromosomes are independent."""
        values, covariances = [np.zeros((1, len(weights)))], np.zeros(len(weights))
        for index in range(len(self.ld)):
            partial_scores = []
            for variant_indices, genotypes, sds in _iterate_genotypes(self.ld, index):
                effects = np.column_stack([term.get_effects(variant_indices) * sds for term in weights])
                partial_scores.append(genotypes.T @ effects.astype(np.float32))
                covariances += self.covariances.reindex(variant_indices, fill_value=0).to_numpy() @ effects
            values += [np.sum(partial_scores, axis=0, dtype=float)] if partial_scores else []
        stacked = np.concatenate(values)
        return _standardize_scores(stacked * np.sqrt(len(stacked)), covariances)

    def balance_ancestries(self, scores: Sequence[TuningScore]) -> tuple[Sequence[TuningScore], float]:
        """Return `scores` and the held-out sample size: a GWAS has one ancestry."""
        return scores, self.sample_count


def _iterate_genotypes(ld: LDMatrix, chromosome_index: int) -> Iterator[tuple[Integers, Floats, Floats]]:
    """Yield variant indices, their [variants, LD samples] genotypes as centered unit vectors, and the SDs."""
    chromosome = ld.read_chromosome(chromosome_index)
    word_count = -(-ld.sample_count // 64)
    words = np.arange(word_count)[:: -(-word_count // MAX_LD_WORDS)]
    for start in range(0, len(chromosome.variant_indices), CHUNK_VARIANTS):
        chunk = slice(start, start + CHUNK_VARIANTS)
        bits = np.unpackbits(chromosome.planes[chunk].take(words, axis=2).view(np.uint8), axis=2).view(
            np.int8
        )
        called = bits[:, 0] | bits[:, 1]
        called_counts = np.maximum(called.sum(axis=1), 1)
        genotypes = (bits[:, 0] - bits[:, 1]).astype(np.float32)
        genotypes -= (genotypes.sum(axis=1) / called_counts).astype(np.float32)[:, None] * called
        norms = np.linalg.norm(genotypes, axis=1)
        genotypes /= np.maximum(norms, 1e-3)[:, None]
        yield chromosome.variant_indices[chunk], genotypes, norms / np.sqrt(called_counts)

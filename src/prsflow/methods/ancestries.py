"""Combine the effects that were fitted for several ancestries into one set of weights that serves each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse.linalg import LinearOperator, cg

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.traits import EXCLUDED
from prsflow.domain.weights import Weights
from prsflow.ld.band import BandMatrix
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.context import FitContext
from prsflow.methods.stacking import combine_weights, solve_non_negative

MIN_ANCESTRY_FST = 0.02
MIN_ANCESTRY_FRACTION = 0.05
ANCESTRY_VARIANT_COUNT = 5_000
LD_SHRINKAGE = 0.3  # A rounded and truncated band is indefinite, and conjugate gradients need it definite.
MAX_ITERATIONS, TOLERANCE = 30, 3e-3


def find_distinct_ancestries(ld_by_index: Mapping[int, LDMatrix]) -> pd.DataFrame:
    """Return allele frequencies by variant_index, with a column for the first key of each ancestry."""
    table = pd.DataFrame({index: _read_frequencies(ld) for index, ld in ld_by_index.items()}).dropna()
    table = table.sort_index().iloc[:: 1 + len(table) // ANCESTRY_VARIANT_COUNT]
    first_index, *other_indices = ld_by_index
    indices = [first_index]
    for index in other_indices if len(table) else ():
        if all(_compute_fst(table[index], table[other]) >= MIN_ANCESTRY_FST for other in indices):
            indices.append(index)
    return table[indices]


def select_cohort_ancestries(frequencies: pd.DataFrame, context: FitContext) -> list[int]:
    """Return the columns of `find_distinct_ancestries` that are at least 5% of the cohort.

    The cohort's allele frequencies are regressed on them. No outcome is read, so the result does not depend
    on the size or the ancestry of the tuning set.
    """
    if frequencies.shape[1] == 1:
        return frequencies.columns.tolist()
    sample_mask = None if context.trait is None else context.trait.sets != EXCLUDED
    moments = context.genotypes.compute_moments(frequencies.index.to_numpy(), sample_mask, context.threads)
    observed_mask = np.isfinite(moments.frequency)
    predictors = frequencies.to_numpy()[observed_mask] - 0.5
    norms = np.linalg.norm(predictors, axis=0)
    predictors /= norms
    targets = (moments.frequency[observed_mask] - 0.5) @ predictors
    fractions = solve_non_negative(predictors.T @ predictors, targets) / norms
    return frequencies.columns[fractions >= MIN_ANCESTRY_FRACTION * fractions.sum()].tolist()


def _read_frequencies(ld: LDMatrix) -> pd.Series:
    chromosomes = map(ld.read_chromosome, range(len(ld)))
    return pd.concat(
        [pd.Series(chromosome.frequency, chromosome.variant_indices) for chromosome in chromosomes]
    )


def _compute_fst(first: pd.Series, second: pd.Series) -> float:
    """Return Hudson's Fst between two sets of allele frequencies, without the correction for sample size."""
    return float(((first - second) ** 2).sum() / (first + second - 2 * first * second).sum())


@dataclass(frozen=True)
class _Covariance:
    """One ancestry's covariance matrix of allele counts. Each band has its variants' offsets and SDs."""

    bands: list[tuple[BandMatrix, Integers, Floats]]

    @classmethod
    def from_ld(cls, ld: LDMatrix, variant_indices: Integers) -> Self:
        bands, index = [], pd.Index(variant_indices)
        for chromosome in map(ld.read_chromosome, range(len(ld))):
            offsets = index.get_indexer(chromosome.variant_indices[chromosome.band_indices])
            frequency = chromosome.frequency[chromosome.band_indices]
            bands.append(
                (chromosome.band, offsets, np.sqrt(2 * frequency * (1 - frequency)) * (offsets >= 0))
            )
        return cls(bands)

    def multiply(self, effects: Floats, ld_scale: float = 1 - LD_SHRINKAGE) -> Floats:
        product = np.zeros(len(effects) + 1)  # The last element absorbs the offsets of -1.
        for band, offsets, sds in self.bands:
            standardized = effects[offsets] * sds
            product[offsets] = sds * (standardized + (ld_scale and ld_scale * band.multiply(standardized)))
        return product[:-1]


def merge_ancestry_weights(fits: Sequence[tuple[Weights, LDMatrix, float]]) -> Weights:
    """Return the weights with the highest mean R2 over `fits`, which are (weights, LD, explained variance).

    With each ancestry's covariance C and its effects b, scaled so that b'Cb = 1, they minimise the sum of
    explained variance * (w - b)' C (w - b). Where the ancestries differ in allele frequency or LD, w follows
    the one in which a variant matters, which an average of the effects does not.
    """
    union = combine_weights([(1.0, weights) for weights, _, _ in fits])
    size, terms, target = len(union), [], np.zeros(len(union))
    for weights, ld, explained_variance in fits:
        covariance, effects = (
            _Covariance.from_ld(ld, union.variant_indices),
            weights.get_effects(union.variant_indices),
        )
        product, importance = covariance.multiply(effects), max(explained_variance, 1e-9)
        target += importance * product / np.sqrt(max(float(effects @ product), 1e-300))
        terms.append((importance, covariance))

    def multiply(effects: Floats, ld_scale: float = 1 - LD_SHRINKAGE) -> Floats:
        return np.sum(
            [importance * covariance.multiply(effects, ld_scale) for importance, covariance in terms], axis=0
        )

    diagonal = multiply(np.ones(size), 0)
    solution, _ = cg(
        LinearOperator((size, size), multiply, dtype=float),
        target,
        rtol=TOLERANCE,
        maxiter=MAX_ITERATIONS,
        M=LinearOperator((size, size), lambda residual: residual / diagonal, dtype=float),
    )
    return Weights.from_effects(union.variant_indices, solution, union.frequency)

"""The individual-level data behind the study's own GWAS, adjusted for covariates and standardised."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.gwas.scan import CovariateProjection, create_sample_mask, impute_sums
from prsflow.scoring.scores import multiply_genotypes
from prsflow.stats.regression import compute_null_residuals

AXIS_COUNT, AXIS_VARIANTS, POWER_ITERATIONS = 10, 2_048, 3
# An axis is ancestry if its eigenvalue is this many times the largest that independent variants would give.
MIN_EIGENVALUE_RATIO = 5.0


@dataclass(frozen=True)
class AdjustedTrait:
    """A trait's residual from the covariates' linear, logistic or Cox model, with SD 1.

    A standardised effect times `effect_scale`, over the genotype's SD, is a beta, a log odds ratio or a log
    hazard ratio. `projection` removes the covariates and any strata.
    """

    projection: CovariateProjection
    residual: Floats
    effect_scale: float

    @classmethod
    def from_trait(cls, trait: TraitData) -> Self:
        projection = CovariateProjection.from_trait(trait)
        residual = projection.apply(compute_null_residuals(trait.outcome, trait.covariates)[0])
        sd = float(residual.std()) or 1.0
        effect_scale = trait.outcome.family.select(quantitative=sd, binary=1 / sd, survival=1 / sd)
        return cls(projection, residual / sd, effect_scale)

    def remove_covariates(self, values: Floats) -> Floats:
        """Project the covariates out of `values`, which has a row per sample."""
        return self.projection.apply(values)


class GenotypeOperator:
    """The matrix X of covariate-adjusted genotypes with SD 1, which is streamed and never stored.

    Vectors over variants are in the order of `variant_indices`, which need not ascend. `scale` converts their
    effects to effects per allele, and `marginal` is each variant's correlation with the trait.
    """

    def __init__(
        self, genotypes: Genotypes, trait: TraitData, variant_indices: Integers, threads: int
    ) -> None:
        self.genotypes, self.sample_indices, self.threads = genotypes, trait.sample_indices, threads
        self.sample_count = len(trait)
        self.trait = AdjustedTrait.from_trait(trait)
        self._order = np.argsort(variant_indices)
        self._sorted_indices = variant_indices[self._order]
        self._mean, self._inverse_sd, covariance = self._compute_moments()
        self.marginal = self._restore_order(covariance * self._inverse_sd)
        self.scale = self._restore_order(self._inverse_sd) * self.trait.effect_scale

    def _restore_order(self, sorted_values: Floats) -> Floats:
        values = np.empty_like(sorted_values)
        values[self._order] = sorted_values
        return values

    def _build_matrix(self, values: Floats) -> QuantizedMatrix:
        """Pad `values` to the cohort. The first column is a residual, and needs double precision."""
        padded = np.zeros((self.genotypes.sample_count, values.shape[1]))
        padded[self.sample_indices] = values
        return QuantizedMatrix(padded, precise=np.arange(values.shape[1]) == 0)

    def _compute_moments(self) -> Floats:
        """Return each variant's mean, 1 / its adjusted SD, and its covariance with the trait.

        The SD that a logistic standard error implies is too imprecise: it would cost 2% of accuracy.
        """
        matrix = self._build_matrix(
            np.column_stack([self.trait.residual, self.trait.projection.basis[:, 1:]])
        )
        sample_mask = create_sample_mask(self.sample_indices, self.genotypes.sample_count)

        def measure_block(block: Block, _: slice) -> Floats:
            moments = block.compute_moments(sample_mask)
            sums = impute_sums(*block.compute_sums(matrix), moments.mean)
            squares = moments.variance * moments.called_count - np.square(sums[:, 1:]).sum(axis=1)
            if self.trait.projection.strata is not None:
                counts = block.select_samples(self.sample_indices).to_dense(moments.mean)
                squares = np.array([np.square(self.trait.remove_covariates(row)).sum() for row in counts])
            variance = squares / self.sample_count
            inverse_sd = (variance > 1e-6) / np.sqrt(np.maximum(variance, 1e-6))
            return np.array([moments.mean, inverse_sd, sums[:, 0] / self.sample_count])

        return np.hstack(list(self.genotypes.map_blocks(measure_block, self._sorted_indices, self.threads)))

    def predict(self, effects: Floats) -> Floats:
        """Return X effects."""
        per_allele = (effects[self._order] * self._inverse_sd)[:, None]
        frequency = self._mean / 2
        scores = multiply_genotypes(self.genotypes, self._sorted_indices, per_allele, frequency, self.threads)
        return self.trait.remove_covariates(scores[self.sample_indices, 0])

    def correlate(self, residual: Floats) -> Floats:
        """Return X' residual / n, for a `residual` that is orthogonal to the covariates."""
        matrix = self._build_matrix(residual[:, None])

        def sum_block(block: Block, chunk: slice) -> Floats:
            return impute_sums(*block.compute_sums(matrix), self._mean[chunk])[:, 0]

        products = list(self.genotypes.map_blocks(sum_block, self._sorted_indices, self.threads))
        return self._restore_order(np.concatenate(products) * self._inverse_sd / self.sample_count)

    def quantize(self) -> tuple[Integers, Floats]:
        """Return X' as int8, and the factor that gives each row SD 1."""
        matrix = np.empty((len(self._order), self.sample_count), np.int8)
        factors = np.empty(len(self._order))

        def store_block(block: Block, chunk: slice) -> None:
            counts = block.select_samples(self.sample_indices).to_dense(self._mean[chunk])
            values = self.trait.remove_covariates(counts.T)
            rounded = np.rint(127 * values / np.maximum(np.abs(values).max(axis=0), 1e-6))
            matrix[self._order[chunk]] = rounded.T
            factors[self._order[chunk]] = 1 / np.sqrt(np.maximum(np.square(rounded).mean(axis=0), 1e-6))

        list(self.genotypes.map_blocks(store_block, self._sorted_indices, self.threads))
        return matrix, factors


def add_ancestry_covariates(
    genotypes: Genotypes,
    trait: TraitData,
    variant_indices: Integers,
    random: np.random.Generator,
    threads: int,
) -> TraitData:
    """Add as covariates the strong axes of the adjusted genotypes, found by power iteration.

    Such an axis correlates every variant with every other, which a banded LD matrix cannot represent.
    """
    variant_indices = variant_indices[:: -(-len(variant_indices) // AXIS_VARIANTS)]
    operator = GenotypeOperator(genotypes, trait, variant_indices, threads)
    loadings = random.standard_normal((AXIS_COUNT, len(variant_indices)))
    for _ in range(POWER_ITERATIONS):
        axes = np.linalg.qr(np.column_stack([operator.predict(loading) for loading in loadings]))[0]
        loadings = np.array([operator.correlate(axis) for axis in axes.T])
    eigenvalues = len(trait) * np.square(loadings).sum(axis=1)
    max_null_eigenvalue = (1 + np.sqrt(len(variant_indices) / len(trait))) ** 2
    strong_axes = axes[:, eigenvalues > MIN_EIGENVALUE_RATIO * max_null_eigenvalue]
    names = (*trait.covariate_names, *(f"axis {index}" for index in range(strong_axes.shape[1])))
    return replace(trait, covariates=np.hstack([trait.covariates, strong_axes]), covariate_names=names)

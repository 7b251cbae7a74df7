"""Test variants with a random effect or strata, by passing rescaled scores to the fixed model's test.

With v the variance of y and w = x'P x / x'x, the score x'P (y - f) has the variance s w x'x. Multiplied by
sqrt(v / (s w)), it has that of the fixed model's score x'y, whose t or saddlepoint tail then applies, as in
SAIGE (Zhou et al. 2018). The effect and its standard error are multiplied by sqrt(s / (v w)).
"""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.gwas.likelihood import LikelihoodScan
from prsflow.gwas.linear import fit_least_squares
from prsflow.gwas.mixed.random_effects import ScoreAdjustment
from prsflow.gwas.null_model import NullModel
from prsflow.gwas.scan import (
    MIN_RESIDUAL_FRACTION,
    Estimates,
    ScanColumns,
    compute_sum_of_squares,
    create_sample_mask,
    impute_sums,
    stack_columns,
)
from prsflow.stats.linalg import orthonormalize_covariates, residualize

MAX_EXPLAINED_FRACTION = (
    0.99  # x'P x is approximate, so a variant could appear to explain more than all of y.
)


class MixedScan:
    def __init__(
        self, trait: TraitData, null_model: NullModel | None, adjustment: ScoreAdjustment, cohort_size: int
    ) -> None:
        self.adjustment = adjustment
        self.sample_mask = create_sample_mask(trait.sample_indices, cohort_size)
        basis = orthonormalize_covariates(trait.covariates)
        self.rank, self.degrees_of_freedom = basis.shape[1], len(trait) - basis.shape[1] - 2
        self.trait_squares = float(np.square(residualize(trait.outcome.value, basis)).sum())
        values = np.column_stack([basis, np.ones(len(trait))])  # The matrix must not be empty.
        self.totals = values.sum(axis=0)
        ones = np.ones(values.shape[1], np.int64)
        columns = [ScanColumns(trait.sample_indices, values, ones, ones == 0)]
        self.likelihood_scan = LikelihoodScan(null_model, cohort_size) if null_model else None
        if self.likelihood_scan:
            columns.append(self.likelihood_scan.build_columns())
        self.matrix, self.spans = stack_columns(columns, cohort_size)
        padded = np.zeros((adjustment.residuals.shape[1], cohort_size))
        padded[:, trait.sample_indices] = adjustment.residuals.T
        padded[:, trait.sample_indices] -= padded.sum(axis=1, keepdims=True) / len(trait)
        self.residuals = padded

    def test_block(self, block: Block, variant_indices: Integers) -> tuple[Estimates, Floats]:
        """Return the estimates, and the fixed model's sampling variance over the mixed model's."""
        moments, groups = block.compute_moments(self.sample_mask), self.adjustment.groups[variant_indices]
        called, missing = block.compute_sums(self.matrix)
        sums = (
            impute_sums(called, missing, moments.mean)[:, self.spans[0]] - moments.mean[:, None] * self.totals
        )
        total_squares = compute_sum_of_squares(moments)
        squares = total_squares - np.square(sums[:, : self.rank]).sum(axis=1)
        squares[squares < MIN_RESIDUAL_FRACTION * total_squares] = np.nan
        precision = self.adjustment.precisions[variant_indices]
        relative_variance = self.adjustment.relative_variances[groups]
        score = self._compute_scores(block, groups, moments.mean) / np.sqrt(relative_variance * precision)
        score[np.isnan(squares)] = np.nan
        if self.likelihood_scan:
            span = self.spans[1]
            estimates = self.likelihood_scan.test_scores(block, called[:, span], missing[:, span], score)
        else:
            limit = np.sqrt(MAX_EXPLAINED_FRACTION * squares * self.trait_squares)
            score = np.clip(score, -limit, limit)
            fit = fit_least_squares(score, squares, self.trait_squares, self.degrees_of_freedom)
            estimates = Estimates(*fit, moments.frequency)
        factor = self.adjustment.effect_scale * np.sqrt(relative_variance / precision)
        scaled = estimates._replace(
            beta=estimates.beta * factor, standard_error=estimates.standard_error * factor
        )
        return scaled, 1 / np.square(factor)

    def _compute_scores(self, block: Block, groups: Integers, mean: Floats) -> Floats:
        scores = np.empty(len(block))
        for group in np.unique(groups):
            offsets = np.flatnonzero(groups == group)
            sums = block.take(offsets).compute_sums(
                QuantizedMatrix(self.residuals[group, :, None], precise=True)
            )
            scores[offsets] = impute_sums(*sums, mean[offsets])[:, 0]
        return scores


def scan_variants(
    genotypes: Genotypes, variant_indices: Integers, scan: MixedScan, threads: int
) -> tuple[Floats, Floats]:
    """Return the fields of `Estimates` as rows, and each variant's relative efficiency."""

    def test_block(block: Block, chunk: slice) -> Floats:
        estimates, efficiency = scan.test_block(block, variant_indices[chunk])
        return np.vstack([*estimates, efficiency])

    empty = np.empty((len(Estimates._fields) + 1, 0))
    results = np.hstack([empty, *genotypes.map_blocks(test_block, variant_indices, threads)])
    return results[:-1], results[-1]

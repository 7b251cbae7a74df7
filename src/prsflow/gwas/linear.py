"""Ordinary least squares of quantitative traits on each variant and the covariates.

With r the trait's residual and Q an orthonormal basis of the covariates, a centred variant g has
beta = g'r / (g'g - |Q'g|²) (Frisch and Waugh 1933). Q'g dominates the cost, so it is computed once over the
union of a group of traits' samples, and each trait subtracts the sum over the few samples that it lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block, QuantizedMatrix
from prsflow.domain.traits import TraitData
from prsflow.gwas.scan import (
    MIN_RESIDUAL_FRACTION,
    Estimates,
    ScanColumns,
    compute_sum_of_squares,
    create_sample_mask,
    create_sample_selector,
    impute_sums,
)
from prsflow.stats.linalg import orthonormalize_covariates, residualize
from prsflow.stats.significance import compute_absolute_z, compute_student_neg_log10_p

MAX_ABSENT_FRACTION = 0.35  # Beyond it, selecting the absent samples costs more than a separate sum.


@dataclass
class TraitGroup:
    """Traits with the same covariates and mostly the same samples. `sample_mask` is their union."""

    sample_mask: Mask
    covariates: Floats
    trait_indices: list[int] = field(default_factory=list)
    min_sample_count: float = np.inf

    def can_add(self, trait: TraitData) -> bool:
        common_mask = self.sample_mask[trait.sample_indices]
        union_size = int(self.sample_mask.sum() + (~common_mask).sum())
        return (
            trait.covariates.shape[1] == self.covariates.shape[1]
            and min(self.min_sample_count, len(trait)) >= (1 - MAX_ABSENT_FRACTION) * union_size
            and np.array_equal(
                self.covariates[trait.sample_indices[common_mask]], trait.covariates[common_mask]
            )
        )

    def add(self, trait_index: int, trait: TraitData) -> None:
        self.trait_indices.append(trait_index)
        self.sample_mask[trait.sample_indices] = True
        self.covariates[trait.sample_indices] = trait.covariates
        self.min_sample_count = min(self.min_sample_count, len(trait))


def group_traits(traits: dict[int, TraitData], cohort_size: int) -> list[TraitGroup]:
    """Assign each trait, by its index, to the first compatible group."""
    groups: list[TraitGroup] = []
    for trait_index, trait in traits.items():
        group = next((group for group in groups if group.can_add(trait)), None)
        if group is None:
            covariates = np.zeros((cohort_size, trait.covariates.shape[1]))
            group = TraitGroup(np.zeros(cohort_size, bool), covariates)
            groups.append(group)
        group.add(trait_index, trait)
    return groups


class _SampleSubset:
    """The samples of one or more traits. `basis_change` makes the group's basis orthonormal in them."""

    def __init__(self, sample_indices: Integers, group: TraitGroup, group_basis: Floats) -> None:
        self.cohort_mask = create_sample_mask(sample_indices, len(group.sample_mask))
        self.group_mask = self.cohort_mask[group.sample_mask]
        self.absent_indices = np.flatnonzero(group.sample_mask & ~self.cohort_mask)
        self.absent_basis = QuantizedMatrix(group_basis[~self.group_mask])
        self.basis_totals = group_basis[self.group_mask].sum(axis=0)
        self.trait_columns: list[int] = []
        basis = orthonormalize_covariates(group.covariates[sample_indices])
        self.basis_change = np.linalg.pinv(basis.T @ group_basis[self.group_mask])
        self.degrees_of_freedom = len(sample_indices) - basis.shape[1] - 2


class LinearScan:
    def __init__(self, group: TraitGroup, traits: Sequence[TraitData]) -> None:
        self.sample_indices = np.flatnonzero(group.sample_mask)
        self.basis = orthonormalize_covariates(group.covariates[self.sample_indices])
        self.residuals = np.zeros((len(self.sample_indices), len(traits)))
        self.subsets: dict[bytes, _SampleSubset] = {}
        for column, trait in enumerate(traits):
            key = trait.sample_indices.tobytes()
            if key not in self.subsets:
                self.subsets[key] = _SampleSubset(trait.sample_indices, group, self.basis)
            subset = self.subsets[key]
            subset.trait_columns.append(column)
            basis = (self.basis[subset.group_mask] - subset.basis_totals / len(trait)) @ subset.basis_change
            self.residuals[subset.group_mask, column] = residualize(trait.outcome.value, basis)
        self.trait_squares = np.einsum("ij,ij->j", self.residuals, self.residuals)

    def build_columns(self) -> ScanColumns:
        values = np.hstack([self.basis, self.residuals])
        columns = np.arange(values.shape[1])
        precise_mask = columns >= self.basis.shape[1]
        return ScanColumns(self.sample_indices, values, np.ones_like(columns), precise_mask)

    def test_block(self, block: Block, called_sums: Floats, missing_sums: Floats) -> list[Estimates]:
        rank = self.basis.shape[1]
        proper_subsets = [subset for subset in self.subsets.values() if len(subset.absent_indices) and rank]
        select_samples = create_sample_selector(block) if proper_subsets else block.select_samples
        estimates = {}
        for subset in self.subsets.values():
            moments = block.compute_moments(subset.cohort_mask)
            sums = impute_sums(called_sums, missing_sums, moments.mean)
            basis_sums = sums[:, :rank] - moments.mean[:, None] * subset.basis_totals
            if subset in proper_subsets:
                absent_sums = select_samples(subset.absent_indices).compute_sums(subset.absent_basis)
                basis_sums -= impute_sums(*absent_sums, moments.mean)
            projections = np.vecmat(basis_sums, subset.basis_change)
            total_squares = compute_sum_of_squares(moments)
            variant_squares = total_squares - np.vecdot(projections, projections)
            variant_squares[variant_squares < MIN_RESIDUAL_FRACTION * total_squares] = np.nan
            for column in subset.trait_columns:
                products, trait_squares = sums[:, rank + column], self.trait_squares[column]
                fit = fit_least_squares(products, variant_squares, trait_squares, subset.degrees_of_freedom)
                estimates[column] = Estimates(*fit, moments.frequency)
        return [estimates[column] for column in sorted(estimates)]


def fit_least_squares(
    products: Floats, variant_squares: Floats, trait_squares: float, degrees_of_freedom: int
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return beta, its standard error, z and -log10 p from covariate-adjusted squares and products."""
    is_testable = trait_squares > 0 and degrees_of_freedom > 0
    beta = products / variant_squares if is_testable else np.full(len(products), np.nan)
    # The lower bound keeps a perfect fit's statistics finite.
    residual_squares = np.maximum(trait_squares - beta * products, 1e-12 * trait_squares)
    standard_error = np.sqrt(residual_squares / variant_squares / max(degrees_of_freedom, 1))
    neg_log10_p = compute_student_neg_log10_p(beta / standard_error, degrees_of_freedom)
    return beta, standard_error, np.sign(beta) * compute_absolute_z(neg_log10_p), neg_log10_p

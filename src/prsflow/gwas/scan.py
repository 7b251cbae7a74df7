"""The interface of an association scan, and the operations on genotype sums that scans have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block, Calls, Moments, QuantizedMatrix
from prsflow.domain.traits import TraitData
from prsflow.stats.linalg import orthonormalize_covariates
from prsflow.stats.strata import Strata

MIN_SUM_OF_SQUARES = 1e-6  # A smaller one is the rounding error of a monomorphic variant.
MIN_RESIDUAL_FRACTION = 1e-4  # With less of its variance unexplained, a variant is collinear with covariates.


class Estimates(NamedTuple):
    """One trait's results for a block of variants. The first four are NaN for an untestable variant."""

    beta: Floats
    standard_error: Floats
    z: Floats
    neg_log10_p: Floats
    frequency: Floats


@dataclass(frozen=True)
class ScanColumns:
    """A scan's columns of the matrix that multiplies the genotypes: `values` is [samples, columns].

    Each column is summed against the allele count raised to its entry of `powers`, in double precision if it
    is in `precise_mask`.
    """

    sample_indices: Integers
    values: Floats
    powers: Integers
    precise_mask: Mask


class Scan(Protocol):
    """Tests one or more traits from the products of a block of variants with its columns."""

    def build_columns(self) -> ScanColumns: ...

    def test_block(self, block: Block, called_sums: Floats, missing_sums: Floats) -> list[Estimates]: ...


@dataclass(frozen=True)
class CovariateProjection:
    """Removes the strata's means, and then the orthonormal `basis`, whose first column is the intercept."""

    basis: Floats
    strata: Strata | None

    @classmethod
    def from_trait(cls, trait: TraitData) -> Self:
        strata, covariates = None if trait.strata is None else Strata(trait.strata), trait.covariates
        if strata is not None:
            centered = strata.center_values(covariates.T).T
            covariates = centered[:, centered.std(axis=0) > 1e-8 * covariates.std(axis=0)]
        intercept = np.full(len(trait), 1 / np.sqrt(len(trait)))
        return cls(np.column_stack([intercept, orthonormalize_covariates(covariates)]), strata)

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.basis) - self.basis.shape[1] - (0 if self.strata is None else len(self.strata) - 1)

    def apply(self, values: Floats) -> Floats:
        """Return the residuals of `values`, which has a row per sample."""
        if self.strata is not None:
            values = self.strata.center_values(np.atleast_2d(values.T)).T.reshape(values.shape)
        return values - self.basis @ (self.basis.T @ values)


def stack_columns(by_scan: Sequence[ScanColumns], cohort_size: int) -> tuple[QuantizedMatrix, list[slice]]:
    """Return all scans' columns as one matrix, and each scan's span in it."""
    ends = np.cumsum([columns.values.shape[1] for columns in by_scan])
    spans = [slice(end - columns.values.shape[1], end) for columns, end in zip(by_scan, ends, strict=True)]
    values = np.zeros((cohort_size, ends[-1]))
    for columns, span in zip(by_scan, spans, strict=True):
        values[columns.sample_indices, span] = columns.values
    powers = np.concatenate([columns.powers for columns in by_scan])
    precise_mask = np.concatenate([columns.precise_mask for columns in by_scan])
    return QuantizedMatrix(values, powers, precise_mask), spans


def create_sample_mask(sample_indices: Integers, cohort_size: int) -> Mask:
    mask = np.zeros(cohort_size, bool)
    mask[sample_indices] = True
    return mask


def create_sample_selector(block: Block) -> Callable[[Integers], Block]:
    """Return a function that selects samples of `block`, for repeated use: calls are transposed only once."""
    if not isinstance(block, Calls):
        return block.select_samples
    by_sample = block.transpose()
    return lambda sample_indices: by_sample.take(sample_indices).transpose()


def impute_sums(called: Floats, missing: Floats, mean: Floats) -> Floats:
    """Return G'V with each missing call imputed by its variant's `mean`."""
    return called + mean[:, None] * missing


def compute_sum_of_squares(moments: Moments) -> Floats:
    """Return the sum of squares about the mean, to which a missing call adds nothing. NaN if monomorphic."""
    squares = moments.variance * moments.called_count
    return np.where(squares > MIN_SUM_OF_SQUARES, squares, np.nan)

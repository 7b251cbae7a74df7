"""Test whether an external GWAS included target samples. It reads target outcomes, and feeds no weight.

In a block of variants, let u be an eigenvector of the target's LD matrix, with eigenvalue L. Projecting the
z statistics of the target and of the GWAS on u / sqrt(L) gives t and e. As in cross-trait LD score regression
(Bulik-Sullivan et al. 2015), E(t e) is c plus a genetic term, where c = rho n_shared / sqrt(n_target n_gwas)
and rho is the correlation of the two outcomes in the shared samples.

The genetic term is proportional to L only if the GWAS has the target's LD. For another ancestry, or a small
target, it is concave in L, and a regression on L mistakes that for c. The regressor here is instead
(u'z)² / (1 + a L) of the GWAS, with a = n_gwas h² / variants: u'z times the infinitesimal model's posterior
mean effect along u. Its expectation is L if the LD agrees, and follows the GWAS's own LD otherwise.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from prsflow.core.arrays import Floats, Integers
from prsflow.core.diagnostics import Diagnostic, create_info, create_warning
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TraitData
from prsflow.stats.regression import residualize_outcome
from prsflow.stats.significance import adjust_holm

SIGNIFICANCE_LEVEL = 0.05
BLOCK_VARIANTS, MIN_BLOCKS, MAX_BLOCKS, MAX_JACKKNIFE_GROUPS = 250, 20, 1000, 100
MIN_VARIANTS = 1000
MIN_SAMPLES = 100
MIN_FREQUENCY = 0.02
MIN_RELATIVE_SAMPLE_SIZE = 0.7  # Of the GWAS's median. Other variants lack some of its cohorts.
# Smaller eigenvalues amplify rounding error. Larger ones carry population structure, and little information.
EIGENVALUE_EDGES = np.array([0.001, 0.003, 0.01, 0.02, 0.04, 0.08, 0.16, 0.3, 0.5, 0.75, 1, 1.4, 2, 3, 5, 10])
# The null allows c to be this fraction of the genetic term, since effects may depend on LD or frequency.
MODEL_ALLOWANCE = 0.05
MIN_ALLOWANCE = 0.15  # In standard errors. It keeps the level below 5% where there is no genetic term.

COLUMNS = ["score", "shared_samples", "ci_low", "ci_high", "p_value", "sumstats"]


class OverlapEstimates(NamedTuple):
    """One value per outcome and its GWAS. `shared_samples` is rho n_shared; the test is one-sided."""

    shared_samples: Floats
    ci_low: Floats
    ci_high: Floats
    p_value: Floats


class GwasStatistics(NamedTuple):
    """The harmonised `statistics` of the file `label`, from which `score` is fitted."""

    score: str
    label: str
    statistics: pd.DataFrame


def evaluate_overlap(
    genotypes: Genotypes,
    variant_indices: Integers,
    trait: TraitData,
    sources: Sequence[GwasStatistics],
    ensembles: Mapping[str, Sequence[str]],
    threads: int,
) -> ResultTables:
    """Return the `overlap` table of the target samples `trait`, on the variants that pass quality control.

    A GWAS that is significant after Holm's adjustment gives a warning for its score, and for each of
    `ensembles` that lists that score as a member.
    """
    residuals, basis = residualize_outcome(trait.outcome, trait.covariates, trait.strata)
    is_testable = len(trait) >= MIN_SAMPLES + basis.shape[1] and residuals.any()
    genotypes = genotypes.select_samples(trait.sample_indices)
    rows = []
    for source in sources:
        statistics = _select_statistics(genotypes, variant_indices, source.statistics)
        values = [np.nan] * len(OverlapEstimates._fields)
        if is_testable and len(statistics) >= MIN_VARIANTS:
            indices, z = statistics["variant_index"].to_numpy(), statistics[["z"]].to_numpy()
            gwas_size = statistics["n"].median()
            estimates = estimate_overlap(genotypes, indices, basis, residuals[:, None], z, gwas_size, threads)
            values = [float(field[0]) for field in estimates]
        rows.append([source.score, *values, source.label])
    table = pd.DataFrame(rows, columns=COLUMNS)
    return ResultTables(*_iter_diagnostics(table, ensembles), overlap=table).with_labels(trait=trait.name)


def estimate_overlap(
    genotypes: Genotypes,
    variant_indices: Integers,
    covariate_basis: Floats,
    residuals: Floats,
    gwas_z: Floats,
    gwas_size: float,
    threads: int,
) -> OverlapEstimates:
    """Estimate the overlap of each column of `residuals` with the same column of `gwas_z`.

    `genotypes` hold only the target. `residuals` are orthogonal to the orthonormal `covariate_basis` and to
    an intercept. The results are NaN if too few blocks have common variants.
    """
    degrees_of_freedom = len(residuals) - covariate_basis.shape[1] - 1
    outcomes = (residuals * np.sqrt(degrees_of_freedom) / np.linalg.norm(residuals, axis=0)).astype(
        np.float32
    )
    basis = covariate_basis.astype(np.float32)

    def summarize_block(offsets: Integers) -> Floats:
        return _sum_by_eigenvalue(genotypes, variant_indices[offsets], basis, outcomes, gwas_z[offsets])

    with limit_blas_threads():
        block_sums = map_ordered(summarize_block, _split_blocks(genotypes, variant_indices), threads)
        sums = np.array([block for block in block_sums if block.any()])
    if len(sums) < MIN_BLOCKS // 2:
        return OverlapEstimates(*np.full((4, residuals.shape[1]), np.nan))
    groups = np.array(
        [group.sum(axis=0) for group in np.array_split(sums, min(len(sums), MAX_JACKKNIFE_GROUPS))]
    )
    totals = groups.sum(axis=0)
    intercept, genetic_term = _fit_intercept(totals)
    jackknife = np.array([_fit_intercept(totals - group) for group in groups])
    intercept_error, genetic_error = jackknife.std(axis=0) * np.sqrt(len(groups) - 1)

    # A GWAS of a negatively correlated trait, or with its cases coded in reverse, has a negative rho.
    sign = np.where(genetic_term < -3 * genetic_error, -1, 1)
    allowance = np.maximum(MODEL_ALLOWANCE * np.abs(genetic_term), MIN_ALLOWANCE * intercept_error)
    margin = allowance + stdtrit(len(groups) - 1, 0.975) * intercept_error
    p_value = stdtr(len(groups) - 1, (allowance - sign * intercept) / intercept_error)
    scale = np.sqrt(len(residuals) * gwas_size)
    shared, margin = scale * sign * intercept, scale * margin
    return OverlapEstimates(shared, shared - margin, shared + margin, p_value)


def _select_statistics(
    genotypes: Genotypes, variant_indices: Integers, statistics: pd.DataFrame
) -> pd.DataFrame:
    indices = statistics["variant_index"].to_numpy()
    return statistics[
        np.isin(indices, variant_indices)
        & genotypes.genome.is_autosome(genotypes.variants["chromosome"])[indices]
        & np.isfinite(statistics["z"])
        & (statistics["n"] >= MIN_RELATIVE_SAMPLE_SIZE * statistics["n"].median())
    ]


def _split_blocks(genotypes: Genotypes, variant_indices: Integers) -> list[Integers]:
    """Return runs of neighbouring variants as offsets into `variant_indices`: all, or an even selection."""
    variants = genotypes.variants.iloc[variant_indices]
    chromosomes = pd.factorize(variants["chromosome"])[0]
    order = np.lexsort([variants["position"].to_numpy(), chromosomes])
    block_size = min(BLOCK_VARIANTS, len(order) // MIN_BLOCKS)
    blocks = [
        np.sort(block)
        for run in np.split(order, np.cumsum(np.bincount(chromosomes))[:-1])
        for block in np.array_split(run, -(-len(run) // block_size))
    ]
    return [
        blocks[index]
        for index in np.linspace(0, len(blocks) - 1, min(len(blocks), MAX_BLOCKS)).round().astype(int)
    ]


def _sum_by_eigenvalue(
    genotypes: Genotypes, variant_indices: Integers, basis: Floats, outcomes: Floats, gwas_z: Floats
) -> Floats:
    """Return a block's sums of 1, L, t e, t², e² and L e²: [6, eigenvalue bins, outcomes]."""
    block = genotypes.read(variant_indices)
    moments = block.compute_moments()
    counts = block.to_dense(moments.mean)
    counts -= moments.mean.astype(np.float32)[:, None]
    loadings = counts @ basis
    gram = (counts @ counts.T - loadings @ loadings.T).astype(np.float64)
    is_common = np.minimum(moments.frequency, 1 - moments.frequency) >= MIN_FREQUENCY
    keep_mask = is_common & (gram.diagonal() > MIN_FREQUENCY * len(outcomes) / 2)
    norms = np.sqrt(gram.diagonal()[keep_mask])
    eigenvalues, eigenvectors = np.linalg.eigh(gram[np.ix_(keep_mask, keep_mask)] / np.outer(norms, norms))
    whitening = eigenvectors.T / np.sqrt(np.maximum(eigenvalues, EIGENVALUE_EDGES[0]))[:, None]
    target = whitening @ ((counts @ outcomes)[keep_mask] / norms[:, None])
    gwas = whitening @ gwas_z[keep_mask]
    in_bin = np.digitize(eigenvalues, EIGENVALUE_EDGES) == np.arange(1, len(EIGENVALUE_EDGES))[:, None]
    ones, column = np.ones_like(target), eigenvalues[:, None]
    return in_bin @ np.array([ones, column * ones, target * gwas, target**2, gwas**2, column * gwas**2])


@np.errstate(all="ignore")
def _fit_intercept(sums: Floats) -> tuple[Floats, Floats]:
    """Regress the bins' mean t e on the genetic regressor; return c, and the mean genetic term."""
    counts = sums[0]
    eigenvalues, products, target_variances, gwas_variances, squared_projections = np.nan_to_num(
        sums[1:] / counts
    )

    def average(values: Floats, weights: Floats) -> Floats:
        return (values * weights).sum(axis=0) / weights.sum(axis=0)

    # With the target's LD, E(e²) = scale (1 + a L). The scale is below 1 after genomic control.
    is_large = EIGENVALUE_EDGES[:-1, None] >= 1
    small, large = (
        [average(values, counts * mask) for values in (eigenvalues, gwas_variances)]
        for mask in (~is_large, is_large)
    )
    scale = np.clip(small[1] - small[0] * (large[1] - small[1]) / (large[0] - small[0]), 0.1, 1)
    signal_ratio = np.maximum(large[1] / scale - 1, 0) / large[0]
    regressor = squared_projections / (1 + signal_ratio * eigenvalues)
    weights = counts / (np.maximum(gwas_variances, scale) * np.maximum(target_variances, 1))
    centered = regressor - average(regressor, weights)
    slope = average(centered * products, weights) / average(centered**2, weights)
    return average(products - slope * regressor, weights), slope * average(regressor, counts)


def _iter_diagnostics(table: pd.DataFrame, ensembles: Mapping[str, Sequence[str]]) -> Iterator[Diagnostic]:
    for row, p_value in zip(table.itertuples(), adjust_holm(table["p_value"].to_numpy(float)), strict=True):
        if np.isnan(p_value):
            yield create_info(
                "overlap_not_tested",
                "Sample overlap with {sumstats} was not tested. The test requires {min_variants:,} common "
                "autosomal variants, {min_samples} more target samples than covariates, and a trait that "
                "varies.",
                score=row.score,
                sumstats=row.sumstats,
                min_variants=MIN_VARIANTS,
                min_samples=MIN_SAMPLES,
            )
        elif p_value < SIGNIFICANCE_LEVEL:
            for score in (row.score, *(name for name, members in ensembles.items() if row.score in members)):
                yield create_warning(
                    "sample_overlap",
                    "The accuracy of this score is inflated: the GWAS in {sumstats} has about "
                    "{shared_samples:,.0f} samples in common with the target set (p = {p_value:.1g}), or "
                    "relatives of them, or the same uncorrected stratification. Use a GWAS without this "
                    "cohort, or set `overlap` of '{source}' to a file of the shared IDs.",
                    score=score,
                    source=row.score,
                    sumstats=row.sumstats,
                    shared_samples=float(f"{row.shared_samples:.2g}"),
                    p_value=row.p_value,
                )

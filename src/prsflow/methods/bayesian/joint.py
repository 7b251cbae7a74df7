"""Bayesian regression on several GWAS at once, each with its own LD, and with functional annotations."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.core.parallel import limit_blas_threads, open_thread_pool
from prsflow.core.progress import track_progress
from prsflow.domain.weights import Weights
from prsflow.ld.kernels import CORRELATION_SCALE
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.bayesian.joint_kernels import MAX_MEMBERS, run_joint_sweeps
from prsflow.methods.bayesian.joint_prior import JointPrior, PriorTables
from prsflow.methods.bayesian.regression import (
    FIRST_SUMMARY_LEVEL,
    REGULARIZATION_LEVELS,
    BandedStatistics,
    UnstableFitError,
)
from prsflow.methods.bayesian.samplers import SWEEPS_PER_ROUND, DivergenceError, round_coarsely

BURN_IN_ROUNDS, RESTART_ROUNDS, AVERAGED_ROUNDS = 40, 5, 60
MAX_CHAINS, CHAIN_BUDGET = 6, 200_000
MIN_GENETIC_CORRELATION = 0.15
MIN_LOG_ENRICHMENT = 0.15


@dataclass(frozen=True)
class JointFit:
    """Lists have one entry per GWAS, and correlations are with the first.

    `explained_variances` are those of the scores in the samples of their GWAS. `enrichments` has, by
    annotation, the odds ratio for a non-zero effect: for 1 against 0 if it is binary, and otherwise per SD.
    """

    weights: list[Weights]
    heritabilities: list[float]
    explained_variances: list[float]
    genetic_correlations: list[float]
    error_correlations: list[float]
    ld_shrinkages: list[float]
    polygenicity: float
    enrichments: dict[str, float]

    @property
    def related_indices(self) -> list[int]:
        """The GWAS that inform the first one's weights, including itself."""
        return np.flatnonzero(np.abs(self.genetic_correlations) >= MIN_GENETIC_CORRELATION).tolist()

    @property
    def is_informative(self) -> bool:
        """Whether another GWAS or an annotation informs the first GWAS's weights."""
        log_enrichments = np.log(list(self.enrichments.values()))
        return len(self.related_indices) > 1 or bool((np.abs(log_enrichments) >= MIN_LOG_ENRICHMENT).any())


def fit_joint(
    members: Sequence[tuple[pd.DataFrame, LDMatrix]],
    annotations: pd.DataFrame | None,
    *,
    random: np.random.Generator,
    threads: int,
) -> JointFit:
    """Return the posterior mean effects in each GWAS of `members`, which are (statistics, LD).

    `annotations` is indexed by `variant_index`; an absent variant has zeros. If a GWAS proves to be
    unrelated to the first, the others are refitted without it, so that it cannot change their weights.
    """
    if len(members) > MAX_MEMBERS:
        raise InputError(
            f"`sumstats` lists {len(members)} GWAS, and the limit is {MAX_MEMBERS}. Remove some."
        )
    data = [BandedStatistics.from_table(statistics, ld, "n_effective") for statistics, ld in members]
    for number, member in enumerate(data, 1):
        if not len(member.observed_indices):
            raise InputError(
                f"GWAS {number} of `sumstats` has no variant with an effect, a sample size and LD. "
                "Check its columns and its `ld_reference`, or remove it."
            )
    data = [member.with_ld_error(ld.sample_count) for member, (_, ld) in zip(data, members, strict=True)]
    fit = _fit_regularized(data, annotations, deepcopy(random), threads)
    if len(indices := fit.related_indices) == len(data):
        return fit
    refit = _fit_regularized([data[index] for index in indices], annotations, random, threads)
    for name in ("weights", "heritabilities", "explained_variances", "ld_shrinkages"):
        for index, value in zip(indices, getattr(refit, name), strict=True):
            getattr(fit, name)[index] = value
    return replace(fit, polygenicity=refit.polygenicity, enrichments=refit.enrichments)


def _fit_regularized(
    data: list[BandedStatistics], annotations: pd.DataFrame | None, random: np.random.Generator, threads: int
) -> JointFit:
    """Raise the level of regularisation of each GWAS whose effects diverge, until the fit is stable."""
    levels = np.full(len(data), FIRST_SUMMARY_LEVEL)
    while levels.max() < len(REGULARIZATION_LEVELS):
        try:
            with limit_blas_threads():  # The result must not depend on the number of BLAS threads.
                return _JointSampler(data, levels, annotations, random).run_chains(threads)
        except DivergenceError as error:
            levels[error.args[0]] += 1
    raise UnstableFitError(
        f"GWAS {levels.argmax() + 1} of `sumstats` implies a heritability above 1. "
        "Check its sample size, or set `n`."
    )


class _JointSampler:
    """A slot is a row of one member's bands. Arrays over slots are the members' arrays, concatenated."""

    def __init__(
        self,
        data: list[BandedStatistics],
        levels: Integers,
        annotations: pd.DataFrame | None,
        random: np.random.Generator,
    ) -> None:
        self.data, self.random = data, random
        self.shrinkages, confounded_fractions = np.array(REGULARIZATION_LEVELS)[levels].T
        ends = np.cumsum([len(member.n) for member in data])
        self.spans = [slice(end - len(member.n), end) for member, end in zip(data, ends, strict=True)]
        self._index_variants()
        noise_variances = [
            1 + fraction * max(np.mean((member.n * member.marginal**2)[member.observed_indices]) - 1, 0)
            for member, fraction in zip(data, confounded_fractions, strict=True)
        ]
        precision = np.concatenate(
            [
                np.sqrt(np.ceil(member.n / variance))
                for member, variance in zip(data, noise_variances, strict=True)
            ]
        )
        z = round_coarsely(np.concatenate([member.marginal for member in data]) * precision)
        self.precision, self.marginal = (
            values.astype(np.float32) for values in (precision, z / np.maximum(precision, 1))
        )
        self.effects, self.neighbor_effects = np.zeros((2, len(z)), np.float32)
        self.mean_sums = np.zeros(len(z))
        self.conditional_z = np.zeros(self.slots.shape, np.float32)
        matrix, self.annotation_units = _standardize_annotations(annotations, self.variant_indices)
        self.prior = self._create_prior(self._gather(z), matrix)
        self.streams = random.spawn(len(self.chromosomes))

    def _index_variants(self) -> None:
        """Order the union of the members' variants by chromosome, and locate their slots and bands."""
        labels = np.full(1 + max(member.variant_indices.max() for member in self.data), -1)
        slots = np.full((len(labels), len(self.data)), -1)
        bands: list[tuple[int, int, Integers]] = []
        band_rows, start = [], 0
        for member_index, (member, span) in enumerate(zip(self.data, self.spans, strict=True)):
            slots[member.variant_indices[member.observed_indices], member_index] = (
                span.start + member.observed_indices
            )
            for band in member.bands:
                indices = member.variant_indices[start - span.start :][: len(band)]
                # Bands that share a variant are of the same chromosome.
                linked_labels = np.unique(labels[indices])
                labels[np.isin(labels, linked_labels[linked_labels >= 0])] = labels[indices] = len(bands)
                bands.append((member_index, indices[0], band.values))
                band_rows.append(
                    np.column_stack([band.offsets[:-1], np.diff(band.offsets), start + band.first_columns])
                )
                start += len(band)
        indices = np.flatnonzero((slots >= 0).any(axis=1))
        self.variant_indices = indices[np.argsort(labels[indices], kind="stable")]
        self.slots, self.band_rows = slots[self.variant_indices], np.concatenate(band_rows)
        self.chromosomes = []
        for label, first, count in zip(
            *np.unique(labels[self.variant_indices], return_index=True, return_counts=True), strict=True
        ):
            band_values: list[Integers] = [np.zeros(0, np.int8)] * MAX_MEMBERS
            for member_index, variant_index, values in bands:
                if labels[variant_index] == label:
                    band_values[member_index] = values.view()
            for values in band_values:
                values.flags.writeable = False  # The elements of a kernel's tuple must have one type.
            self.chromosomes.append((slice(first, first + count), tuple(band_values)))

    def _gather(self, values: Floats) -> Floats:
        """Convert from slots to [variants, members], with 0 where a member has no statistic."""
        return np.where(self.slots >= 0, values[self.slots], 0)

    def _create_prior(self, z: Floats, annotations: Floats) -> JointPrior:
        observed = self.slots >= 0
        frequency = np.concatenate([member.frequency for member in self.data])
        heterozygosity = self._gather(np.maximum(2 * frequency * (1 - frequency), 1e-3))
        # Effects per allele are shared between populations, with a variance of (mean 2pq) ** -0.5.
        mean_heterozygosity = heterozygosity.sum(axis=1) / observed.sum(axis=1)
        sizes = self._gather(self.precision**2) * heterozygosity / np.sqrt(mean_heterozygosity)[:, None]
        sizes /= [np.median(column[column > 0]) for column in sizes.T]
        mean_variances = []
        for member in self.data:
            n = member.n[member.observed_indices]
            heritability = np.clip(
                sum(values.sum() for values in member.variant_heritability), 10 / n.max(), 0.5
            )
            mean_variances.append(np.exp(round_coarsely(np.log(heritability * np.median(n) / len(n)))))
        signs = np.where(z.T @ z[:, 0] < 0, -1, 1)
        correlation = (np.outer(signs, signs) + np.eye(len(signs))) / 2
        return JointPrior(sizes, np.array(mean_variances), correlation, annotations)

    def run_chains(self, threads: int) -> JointFit:
        """Average several chains, since one can remain on either of two variants in near-perfect LD."""
        chain_count = min(max(CHAIN_BUDGET // len(self.slots), 1), MAX_CHAINS)
        round_count = AVERAGED_ROUNDS // chain_count
        mean_sums, draws = np.zeros(len(self.effects)), []
        with open_thread_pool(threads) as map_items:
            for chain_index in range(chain_count):
                self.effects[:] = self.neighbor_effects[:] = 0
                for _ in range(RESTART_ROUNDS):
                    self._run_round(map_items, update_prior=chain_index == 0)
                for _ in track_progress(range(0 if chain_index else BURN_IN_ROUNDS), "burn-in rounds"):
                    self._run_round(map_items)
                self.mean_sums[:] = 0
                for round_index in track_progress(range(round_count), "rounds of sampling"):
                    variances = self._run_round(map_items)
                    if round_index % 5 == 4:
                        draws.append(
                            (variances, self._compute_genetic_correlations(), self.prior.coefficients.copy())
                        )
                mean_sums += self.mean_sums
        means = mean_sums / (chain_count * round_count * SWEEPS_PER_ROUND)
        heritabilities, correlations, coefficients = (
            np.mean(values, axis=0) for values in zip(*draws, strict=True)
        )
        squares = np.square(self.effects[self.spans[0]][self.data[0].observed_indices], dtype=float)
        return JointFit(
            weights=[
                member.to_weights(means[span][member.observed_indices])
                for member, span in zip(self.data, self.spans, strict=True)
            ],
            heritabilities=heritabilities.tolist(),
            explained_variances=[
                float(means[span] @ self._multiply_ld(index, means[span]))
                for index, span in enumerate(self.spans)
            ],
            genetic_correlations=correlations.tolist(),
            error_correlations=self.prior.error_correlation[0].tolist(),
            ld_shrinkages=self.shrinkages.tolist(),
            polygenicity=float(min(1, 3 * squares.mean() ** 2 / max(np.square(squares).mean(), 1e-300))),
            enrichments={
                name: float(np.exp(coefficient * unit))
                for (name, unit), coefficient in zip(self.annotation_units.items(), coefficients, strict=True)
            },
        )

    def _run_round(self, map_items: Callable[..., object], *, update_prior: bool = True) -> list[float]:
        """Sweep every chromosome, and return each member's genetic variance, or raise `DivergenceError`."""
        tables = self.prior.build_tables()
        log_weights = tables.log_determinants + np.log(self.prior.proportions).astype(np.float32)
        map_items(partial(self._sample_chromosome, tables, log_weights), range(len(self.chromosomes)))
        variances = []
        for index, span in enumerate(self.spans):
            effects = self.effects[span].astype(float)
            with np.errstate(over="ignore", invalid="ignore"):
                squares = effects @ effects
                variances.append(float(squares + effects @ self.neighbor_effects[span]))
            # In a stable fit the variance is near the sum of squares; diverging effects cancel each other.
            if not (squares < 2 * variances[-1] + 50 / self.data[index].n.max() and squares < 2):
                raise DivergenceError(index)
        if update_prior:
            self.prior.update(tables, self.conditional_z, self.random)
            self.prior.update_error_correlation(
                self._gather((self.marginal - self.neighbor_effects - self.effects) * self.precision)
            )
        return variances

    def _sample_chromosome(self, tables: PriorTables, log_weights: Floats, index: int) -> None:
        span, band_values = self.chromosomes[index]
        ld = (band_values, self.band_rows, (1 - self.shrinkages) / CORRELATION_SCALE)
        variants = (
            self.slots[span],
            self.marginal,
            self.precision,
            self.prior.groups[span],
            self.prior.log_odds[span],
        )
        prior = (tables.projections, tables.loadings, tables.variances, log_weights)
        state = (self.effects, self.neighbor_effects, self.mean_sums, self.conditional_z[span])
        run_joint_sweeps(*ld, *variants, *prior, *state, SWEEPS_PER_ROUND, self.streams[index])

    def _multiply_ld(self, member_index: int, effects: Floats) -> Floats:
        bands = self.data[member_index].bands
        by_band = np.split(effects, np.cumsum([len(band) for band in bands])[:-1])
        products = [band.multiply(values) for band, values in zip(bands, by_band, strict=True)]
        return effects + (1 - self.shrinkages[member_index]) * np.concatenate(products)

    def _compute_genetic_correlations(self) -> list[float]:
        """Return the correlation of each member's drawn genetic values with the first's, under its LD."""
        correlations, shared_mask = [1.0], self.slots[:, 0] >= 0
        first_effects = self.effects[self.spans[0]].astype(float)
        first_product = self._multiply_ld(0, first_effects)
        for member_effects in self._gather(self.effects).T[1:]:
            effects = np.zeros(len(first_effects))
            effects[self.slots[shared_mask, 0]] = member_effects[shared_mask]
            variance_product = (first_effects @ first_product) * (effects @ self._multiply_ld(0, effects))
            correlations.append(
                float(np.clip(effects @ first_product / np.sqrt(max(variance_product, 1e-30)), -1, 1))
            )
        return correlations


def _standardize_annotations(
    annotations: pd.DataFrame | None, variant_indices: Integers
) -> tuple[Floats, dict[str, float]]:
    """Return the standardised [variants, annotations], and each one's unit of enrichment in SDs."""
    if annotations is None:
        return np.zeros((len(variant_indices), 0), np.float32), {}
    matrix = np.nan_to_num(annotations.reindex(variant_indices).to_numpy(np.float32))
    is_binary = ((matrix == 0) | (matrix == 1)).all(axis=0)
    sds = matrix.std(axis=0, dtype=float)
    sds[np.ptp(matrix, axis=0) == 0] = np.inf
    matrix -= matrix.mean(axis=0, dtype=float).astype(np.float32)
    matrix /= sds.astype(np.float32)
    return matrix, dict(
        zip(map(str, annotations.columns), np.where(is_binary, 1 / sds, 1).tolist(), strict=True)
    )

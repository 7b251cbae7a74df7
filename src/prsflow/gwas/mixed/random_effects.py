"""Fit the polygenic random effect of a trait, once per LOCO group, and condition on its strata.

The trait is its residual y from the covariates' linear, logistic or Cox model. Without the variants of group
c it has mean f_c and covariance s_c (I + ratio * K_c). With P_c the inverse of that matrix without s_c, a
variant x of the group has the generalised least-squares effect x'P_c (y - f_c) / x'P_c x.

The offset f_c is zero, or comes from a Bayesian fit with posterior mean b and residual r = y - Z b. Z b is
no valid offset, because it has absorbed a part of every tested effect. The prior mean b - t Z'r is, where
ridge regression with the variance ratio t has the degrees of freedom of that fit: to first order it does not
depend on y. This is the extrinsic mean of vector approximate message passing (Rangan, Schniter and Fletcher
2019). It is zero for an infinitesimal trait.
"""

from dataclasses import dataclass, replace

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.intrinsics import LANES
from prsflow.domain.traits import TraitData
from prsflow.gwas.mixed.relationship import Relatedness, RelationshipOperator
from prsflow.gwas.mixed.solvers import Quadrature, iter_quadratures, solve_groups
from prsflow.gwas.scan import MIN_RESIDUAL_FRACTION, MIN_SUM_OF_SQUARES, CovariateProjection
from prsflow.stats.strata import Strata

RATIO_GRID = np.concatenate([[0.0], np.geomspace(1e-3, 50, 1_000)])
RATIO_TOLERANCE = 0.02
PROBE_COUNT = LANES - 2
_DENSE_VARIANTS = 32


@dataclass(frozen=True)
class PolygenicFit:
    """Bayesian effects per allele of the operator's variants, and its degrees of freedom per sample."""

    effects: Floats
    complexity: float


@dataclass(frozen=True)
class ScoreAdjustment:
    """How a random effect or strata change the score test. `groups` and `precisions` cover all variants."""

    groups: Integers
    precisions: Floats
    """x'P_c x / x'x, or NaN for a variant that was not among those to test."""
    residuals: Floats
    """[samples, groups]: P_c (y - f_c)."""
    relative_variances: Floats
    """Each group's s_c over the variance of y."""
    has_random_effect: bool = True
    effect_scale: float = 1.0
    """The factor from a population-averaged effect to one that is conditional on the strata."""


def fit_random_effects(
    operator: RelationshipOperator,
    variant_indices: Integers,
    trait: Floats,
    polygenic_fit: PolygenicFit | None,
    relatedness: Relatedness,
    random: np.random.Generator,
) -> ScoreAdjustment:
    """Fit the model to `trait`, which is orthogonal to the covariates, for tests of `variant_indices`."""
    ratio, offsets, initial = _fit_variance_ratio(operator, trait, polygenic_fit, random)
    targets = trait[:, None] - offsets
    residuals, precisions = solve_groups(
        operator, ratio, targets, variant_indices, initial=initial, relatedness=relatedness, random=random
    )
    return ScoreAdjustment(
        groups=operator.groups,
        precisions=precisions,
        residuals=residuals.astype(np.float32),
        relative_variances=(targets * residuals).sum(axis=0) / (trait @ trait),
    )


def mask_uninformative(values: Floats, trait: TraitData) -> Floats:
    """Zero `values` in the strata that add nothing to a conditional likelihood: those without a case."""
    if trait.strata is None:
        return values
    return values * Strata(trait.strata).find_informative_samples(trait.outcome)


def condition_on_strata(
    genotypes: Genotypes,
    variant_indices: Integers,
    trait: TraitData,
    values: Floats,
    adjustment: ScoreAdjustment | None,
    threads: int,
) -> ScoreAdjustment:
    """Express `adjustment`, which was fitted within strata, relative to the model without them.

    `values` is the trait, or its null residual. For a family with events, each stratum has a separate
    variance, which gives the score test of conditional logistic regression.
    """
    within, overall = (
        CovariateProjection.from_trait(trait),
        CovariateProjection.from_trait(replace(trait, strata=None)),
    )
    assert within.strata is not None
    residual, degrees_of_freedom = (
        within.apply(mask_uninformative(values, trait)),
        max(within.degrees_of_freedom, 1),
    )
    variance = max(float(residual @ residual) / degrees_of_freedom, 1e-300)
    relative_variance = variance * overall.degrees_of_freedom / np.square(overall.apply(values)).sum()
    if relative_variance < 1e-12:  # The strata determine the trait, so no variant is testable.
        relative_variance = np.nan
    weights = np.ones(len(trait))
    if trait.outcome.family.has_events:
        squares = np.bincount(within.strata.indices, np.square(residual))
        weights = (squares / np.maximum(within.strata.sizes - 1, 1) / variance)[within.strata.indices]

    def measure_block(block: Block, _: slice) -> Floats:
        block = block.select_samples(trait.sample_indices)
        fractions = np.empty(len(block))
        for start in range(0, len(block), _DENSE_VARIANTS):
            tile = block.take(slice(start, start + _DENSE_VARIANTS))
            counts = overall.apply(tile.to_dense(tile.compute_moments().mean).T)
            squares = np.maximum(np.square(counts).sum(axis=0), MIN_SUM_OF_SQUARES)
            fractions[start : start + len(tile)] = weights @ np.square(within.apply(counts)) / squares
        return np.where(fractions > MIN_RESIDUAL_FRACTION, fractions, np.nan)

    precisions = np.full(genotypes.variant_count, np.nan)
    precisions[variant_indices] = np.concatenate(
        list(genotypes.map_blocks(measure_block, variant_indices, threads))
    )
    if adjustment is None:
        groups = np.zeros(genotypes.variant_count, np.int8)
        adjustment = ScoreAdjustment(
            groups, np.ones(len(groups)), residual[:, None], np.ones(1), has_random_effect=False
        )
    return replace(
        adjustment,
        precisions=adjustment.precisions * precisions,
        relative_variances=adjustment.relative_variances * relative_variance,
        effect_scale=1 / relative_variance if trait.outcome.family.has_events else 1.0,
    )


def _fit_variance_ratio(
    operator: RelationshipOperator,
    trait: Floats,
    polygenic_fit: PolygenicFit | None,
    random: np.random.Generator,
) -> tuple[float, Floats, Floats | None]:
    """Return the REML variance ratio, the [samples, groups] offsets, and the Bayesian residual if it is used.

    The log determinant is a stochastic Lanczos quadrature (Ubaru, Chen and Saad 2017), so one run of products
    with K serves every ratio. The offset is used if it lowers the standard errors.
    """
    no_offsets = np.zeros((len(trait), operator.group_count))
    predictions = operator.predict_by_group(polygenic_fit.effects) if polygenic_fit else no_offsets
    residual = trait - predictions.sum(axis=1)
    probes = operator.projection.apply(2.0 * random.integers(2, size=(len(trait), PROBE_COUNT)) - 1)
    previous = np.full(3, np.inf)
    for quadrature in iter_quadratures(operator.multiply, np.column_stack([trait, residual, probes])):
        spectrum = _Spectrum(quadrature)
        ridge_ratio = spectrum.match_complexity(polygenic_fit.complexity) if polygenic_fit else 0.0
        ratio, noise = spectrum.estimate_ratio(0, 0.0)
        offset_ratio, offset_noise = spectrum.estimate_ratio(1, ridge_ratio)
        estimates = np.array([ratio, offset_ratio, ridge_ratio])
        # The quadrature's error falls as exp(-4 steps / sqrt(condition number)).
        min_steps = max(1.5 * np.sqrt(1 + estimates.max() * quadrature.nodes.max()), 4)
        is_stable = np.allclose(estimates, previous, rtol=RATIO_TOLERANCE, atol=2e-3)
        if is_stable and quadrature.nodes.shape[1] >= min_steps:
            break
        previous = estimates
    if polygenic_fit is None or offset_noise >= noise:
        return ratio, no_offsets, None
    ridge_effects = ridge_ratio * operator.correlate(residual[:, None])[:, 0] * operator.scale
    predictions = predictions - operator.predict_by_group(ridge_effects)
    return offset_ratio, predictions.sum(axis=1, keepdims=True) - predictions, residual


class _Spectrum:
    """Functions of the variance ratio on RATIO_GRID. The first two rules are of data, the rest of probes."""

    def __init__(self, quadrature: Quadrature) -> None:
        self.quadrature = quadrature
        weights = quadrature.weights[2:].ravel() / quadrature.weights[2:].sum()
        eigenvalues = 1 + np.outer(RATIO_GRID, quadrature.nodes[2:])
        self.mean_log_eigenvalue = np.log(eigenvalues) @ weights
        self.mean_precision = (1 / eigenvalues) @ weights

    def match_complexity(self, complexity: float) -> float:
        """Return the ratio at which ridge regression has `complexity` degrees of freedom per sample."""
        return float(np.interp(complexity, 1 - self.mean_precision, RATIO_GRID))

    def estimate_ratio(self, column: int, ridge_ratio: float) -> tuple[float, float]:
        """Return the REML ratio and the effective noise of (I + `ridge_ratio` K) times a starting vector."""
        nodes, weights = self.quadrature.nodes[column], self.quadrature.weights[column]
        forms = (1 / (1 + np.outer(RATIO_GRID, nodes))) @ (weights * np.square(1 + ridge_ratio * nodes))
        best = np.argmin(np.log(forms) + self.mean_log_eigenvalue)
        return float(RATIO_GRID[best]), float(forms[best] / self.mean_precision[best])

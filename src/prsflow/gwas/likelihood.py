"""Logistic and Cox regression on each variant: in closed form, and by maximum likelihood where needed.

Each Newton step has the exact gradient and the variant's exact row of the Hessian. The covariates' block of
the Hessian stays that of the null model, so a step costs samples x covariates, not samples x covariates². The
variant is kept orthogonal to the covariates under the current weights, so that block has little influence.

At the null model, with residuals r and variances W, a variant g that is made orthogonal to the covariates has
score U = g'r and information V = g'Wg. Both come from one matrix product, and give the fit in closed form.
Only the variants whose error bound exceeds MAX_ERROR are iterated.

The closed form takes the information on an effect b to be V exp(asymmetry * b), where `asymmetry` is the
ratio of the third to the second derivative of the log likelihood at zero. That is exact for carriers of one
allele with a Poisson outcome, and otherwise one order more accurate than the one-step estimate U / V.
"""

from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block, Calls, Moments
from prsflow.gwas.kernels import evaluate_likelihood
from prsflow.gwas.null_model import NullModel, round_to_grid
from prsflow.gwas.scan import (
    MIN_RESIDUAL_FRACTION,
    MIN_SUM_OF_SQUARES,
    Estimates,
    ScanColumns,
    compute_sum_of_squares,
    create_sample_mask,
    impute_sums,
)
from prsflow.stats.regression import fit_model
from prsflow.stats.significance import (
    adjust_for_empty_tail,
    compute_absolute_z,
    compute_saddlepoint_neg_log10_p,
)

MAX_ITERATIONS = 20
MAX_INITIAL_EFFECT = 3.0
MAX_STEP = 1.5
STEP_TOLERANCE = 0.02  # The information is evaluated before the last step, which changes it by about this.
DECREMENT_TOLERANCE = 0.05  # The last step's squared length in standard errors.
EXPLAINED_TOLERANCE = 0.1  # The fraction of the variant's information that the covariates may still explain.
MAX_STANDARD_ERROR = 10  # Of an informative log odds ratio or log hazard ratio.
MIN_INFORMATION = 0.2  # A fifth of a case. With less, the likelihood is flat: there is separation.


@dataclass(frozen=True)
class VariantFits:
    """Per variant: the effect, its information, and the log likelihood ratio against the null model."""

    beta: Floats
    information: Floats
    log_likelihood_ratio: Floats
    separated_mask: Mask

    def update(self, indices: Integers, fits: VariantFits, selection: Mask | slice = slice(None)) -> None:
        for name, values in vars(fits).items():
            getattr(self, name)[indices[selection]] = values[selection]


@dataclass(frozen=True)
class VariantBatch:
    """Variants to refine. `counts` is [variants, cohort]; `adjustments @ basis` orthogonalises it."""

    counts: Floats
    score: Floats
    initial_beta: Floats
    adjustments: Floats


@np.errstate(all="ignore")
def refine_fits(model: NullModel, batch: VariantBatch) -> VariantFits:
    """Under separation, the effect is penalised, and the log likelihood ratio is its unpenalised limit."""
    fits = _run_newton(model, batch, np.arange(len(batch.score)), penalty=0)
    beta, information = fits.beta, fits.information
    log_ratio, separated = fits.log_likelihood_ratio, fits.separated_mask
    if separated.any():
        penalized = _run_newton(model, batch, np.flatnonzero(separated), penalty=1)
        beta[separated], information[separated] = penalized.beta[separated], penalized.information[separated]
        # A limit that was not reached is at least the value at the penalised effect.
        log_ratio[separated] = np.maximum(np.nan_to_num(log_ratio), penalized.log_likelihood_ratio)[separated]
    for index in np.flatnonzero(np.isnan(log_ratio)):
        counts = batch.counts[index, model.trait.sample_indices]
        beta[index], information[index], log_ratio[index], separated[index] = _fit_full_model(model, counts)
    return fits


def _run_newton(model: NullModel, batch: VariantBatch, active: Integers, penalty: int) -> VariantFits:
    """Fit the variants at the indices `active`. The log likelihood ratio is NaN unless a fit converged.

    A `penalty` of 1 is the log-F(1, 1) prior on the effect (Greenland and Mansournia 2015). Like Firth's, it
    adds about half a case, but it never changes the effect's sign.
    """
    adjustments = batch.adjustments.copy()
    initial_beta = np.clip(batch.initial_beta, -MAX_INITIAL_EFFECT, MAX_INITIAL_EFFECT)
    coefficients = np.column_stack([initial_beta, np.zeros_like(adjustments)])
    information, log_ratio = np.full((2, len(coefficients)), np.nan)
    for _ in range(MAX_ITERATIONS):
        beta, score = coefficients[active, 0], batch.score[active]
        values, gradients, hessians = _evaluate_batch(model, batch.counts, active, adjustments, coefficients)
        prior_slope = np.tanh(beta / 2)
        gradients[:, 0] += penalty * prior_slope / 2 - score
        hessians[:, 0] += penalty * (1 - prior_slope**2) / 4
        step = _NewtonStep(model.inverse_information, -gradients, hessians)
        adjustments[active] -= step.coupling
        coefficients[active, 0] += np.clip(step.effect, -MAX_STEP, MAX_STEP)
        coefficients[active, 1:] += step.covariates + beta[:, None] * step.coupling
        finite_mask = np.isfinite(values + step.decrement)
        converged_mask = step.has_converged(allow_flat=not penalty) & finite_mask
        information[active] = np.where(finite_mask, step.information, np.nan)
        log_ratio[active[converged_mask]] = (beta * score - values + step.decrement / 2)[converged_mask]
        active = active[finite_mask & ~converged_mask]
        if not len(active):
            break
    return VariantFits(coefficients[:, 0], information, log_ratio, information < MIN_INFORMATION)


class _NewtonStep:
    """The step after `coupling @ basis` is subtracted from the variant to make it orthogonal again."""

    def __init__(self, inverse_information: Floats, scores: Floats, hessians: Floats) -> None:
        self.coupling = np.matvec(inverse_information, hessians[:, 1:])
        self.covariates = np.matvec(inverse_information, scores[:, 1:])
        self.explained = np.vecdot(self.coupling, hessians[:, 1:])
        self.information = hessians[:, 0] - self.explained
        slope = scores[:, 0] - np.vecdot(self.coupling, scores[:, 1:])
        # A large explained fraction depends on the null model's Hessian, so it is capped at one half.
        self.effect = slope / np.maximum(self.information, hessians[:, 0] / 2)
        self.decrement = self.effect * slope + np.vecdot(self.covariates, scores[:, 1:])

    def has_converged(self, allow_flat: bool) -> Mask:
        orthogonal_mask = self.explained < EXPLAINED_TOLERANCE * self.information
        stationary_mask = (np.abs(self.effect) < STEP_TOLERANCE) & orthogonal_mask
        flat_mask = allow_flat & (self.information + self.explained < MIN_INFORMATION)
        return (self.decrement < DECREMENT_TOLERANCE) & (stationary_mask | flat_mask)


def _evaluate_batch(
    model: NullModel, counts: Floats, active: Integers, adjustments: Floats, coefficients: Floats
) -> tuple[Floats, Floats, Floats]:
    values = np.zeros(len(active))
    gradients, hessians = np.zeros((2, len(active), coefficients.shape[1]))
    null_terms = model.sample_indices, model.basis, model.expected, model.cox_data
    evaluate_likelihood(counts, *null_terms, active, adjustments, coefficients, values, gradients, hessians)
    return values - model.kernel_offset, gradients, hessians


def _fit_full_model(model: NullModel, counts: Floats) -> tuple[float, float, float, bool]:
    """Fit a variant that changes the covariates' information too much for the null model's to be reused."""
    design = np.column_stack([model.trait.covariates, counts])
    fit = fit_model(model.trait.outcome, design, reported=slice(-1, None))
    if not fit.standard_errors[-1] < MAX_STANDARD_ERROR:
        return np.nan, np.nan, np.nan, False
    log_likelihood_ratio = fit.log_likelihood - model.fit.log_likelihood
    return fit.coefficients[-1], 1 / fit.covariance[-1, -1], log_likelihood_ratio, fit.is_penalized


MAX_ERROR = 0.07  # In standard errors.
BATCH_VALUES = 2**21  # Allele counts decoded at once.
MIN_ASYMMETRY = 1e-3
MIN_INFORMATION_RATIO = 0.1
_SQUARES, _RESIDUAL, _WEIGHT = range(3)  # The first columns. The covariates follow, and then the drift.


class LikelihoodScan:
    def __init__(self, model: NullModel, cohort_size: int) -> None:
        self.model = model
        self.sample_mask = create_sample_mask(model.trait.sample_indices, cohort_size)
        self.drift_basis, self.random_drift = self.model.estimate_drift()
        self.column_totals = self.build_columns().values.sum(axis=0)

    def build_columns(self) -> ScanColumns:
        weights = self.model.weights
        covariates = self.model.basis[1:] * weights
        stacked = np.vstack([weights, self.model.residuals, weights, covariates, self.drift_basis])
        values = round_to_grid(stacked.T)
        powers = 1 + (np.arange(values.shape[1]) == _SQUARES)
        return ScanColumns(self.model.trait.sample_indices, values, powers, np.zeros(len(powers), bool))

    def test_block(self, block: Block, called_sums: Floats, missing_sums: Floats) -> list[Estimates]:
        return [self.test_scores(block, called_sums, missing_sums, None)]

    def test_scores(
        self, block: Block, called_sums: Floats, missing_sums: Floats, scores: Floats | None
    ) -> Estimates:
        """Test the variants' scores, or other `scores` that have the same null distribution.

        Those may lie beyond the range of any outcome. No maximum exists there, so the closed form stands, at
        the end of its own range.
        """
        model, moments = self.model, block.compute_moments(self.sample_mask)
        statistics = _ScoreStatistics(
            called_sums, missing_sums, self.column_totals, moments, len(model.basis)
        )
        # The second factor approximates the allele count's third central moment over its second.
        asymmetry = model.asymmetry * ((1 - moments.mean) * _compute_variance_ratio(moments))
        bounded_scores = statistics.score
        if scores is not None:
            statistics.score = scores
            bounded_scores = scores / np.maximum(-asymmetry * scores / statistics.information, 1)
        fits = _fit_closed_form(bounded_scores, statistics.information, asymmetry)
        uncertainty = _compute_asymmetry_uncertainty(
            moments,
            statistics.explained_fraction,
            model.asymmetry_sd,
            has_hard_calls=isinstance(block, Calls),
        )
        error = _compute_error_bound(statistics, uncertainty, moments, self.random_drift)
        for indices in _split_batches(np.flatnonzero(error > MAX_ERROR), block.sample_count):
            counts = block.take(indices).to_dense(moments.mean[indices])
            batch = VariantBatch(
                counts, statistics.score[indices], fits.beta[indices], statistics.adjustments[indices]
            )
            if scores is None:
                fits.update(indices, refine_fits(model, batch))
            else:
                with np.errstate(all="ignore"):
                    refined = _run_newton(model, batch, np.arange(len(indices)), penalty=0)
                valid_mask = np.isfinite(refined.log_likelihood_ratio) & ~refined.separated_mask
                fits.update(indices, refined, valid_mask)
        skewness = asymmetry * max(model.skew_ratio, 0) / np.sqrt(statistics.information)
        neg_log10_p = _compute_neg_log10_p(fits, skewness, model.skew_ratio)
        z = np.sign(fits.beta) * compute_absolute_z(neg_log10_p)
        return Estimates(fits.beta, 1 / np.sqrt(fits.information), z, neg_log10_p, moments.frequency)


class _ScoreStatistics:
    """Each variant's score and information at the null model. `information` is NaN if it is untestable.

    Adding `adjustments @ basis` makes the allele counts orthogonal to the covariates. `explained_fraction`
    and `drift_fraction` are the fractions of the weighted variance that the covariates and time explain.
    """

    def __init__(self, called: Floats, missing: Floats, totals: Floats, moments: Moments, rank: int) -> None:
        mean, total_weight = moments.mean, totals[_WEIGHT]
        centered = impute_sums(called, missing, mean) - mean[:, None] * totals
        covariates, drift = np.split(centered[:, _WEIGHT + 1 :], [rank - 1], axis=1)
        called_weight = total_weight - missing[:, _WEIGHT]
        squares = called[:, _SQUARES] - 2 * mean * called[:, _WEIGHT] + mean**2 * called_weight
        total_squares = squares - centered[:, _WEIGHT] ** 2 / total_weight
        residual_squares = total_squares - np.vecdot(covariates, covariates)
        min_squares = np.maximum(MIN_RESIDUAL_FRACTION * total_squares, MIN_SUM_OF_SQUARES)
        testable_mask = (residual_squares > min_squares) & (compute_sum_of_squares(moments) > 0)
        self.score: Floats = centered[:, _RESIDUAL]
        self.information = np.where(testable_mask, residual_squares, np.nan)
        self.explained_fraction = np.maximum(1 - self.information / total_squares, 0)
        self.drift_fraction = np.vecdot(drift, drift) / self.information
        intercept = (centered[:, _WEIGHT] + mean * total_weight) / np.sqrt(total_weight)
        self.adjustments = -np.column_stack([intercept, covariates])


def _compute_variance_ratio(moments: Moments) -> Floats:
    """Return the variance over that under Hardy-Weinberg: 2 without heterozygotes, below 1 if imputed."""
    return moments.variance / np.maximum(moments.mean * (1 - moments.frequency), 1e-12)


def _fit_closed_form(score: Floats, information: Floats, asymmetry: Floats) -> VariantFits:
    asymmetry = np.where(np.abs(asymmetry) < MIN_ASYMMETRY, MIN_ASYMMETRY, asymmetry)
    growth = np.maximum(asymmetry * score / information, MIN_INFORMATION_RATIO - 1)
    beta = np.log1p(growth) / asymmetry
    log_likelihood_ratio = beta * score - information * (growth / asymmetry - beta) / asymmetry
    return VariantFits(beta, information * (1 + growth), log_likelihood_ratio, np.zeros(len(score), bool))


def _compute_asymmetry_uncertainty(
    moments: Moments, explained_fraction: Floats, asymmetry_sd: float, *, has_hard_calls: bool
) -> Floats:
    """Return a bound on the error of the estimated asymmetry.

    Covariates that explain `explained_fraction` of a variant make its allele frequency, and so its skewness,
    differ between samples. They also let carriers differ from other samples in the outcome's asymmetry, whose
    SD is `asymmetry_sd`. Two moments determine the skewness of hard calls, but not that of dosages.
    """
    carrier_term = asymmetry_sd * np.sqrt(explained_fraction / np.maximum(moments.variance, 1e-12))
    allele_term = (0.1 if has_hard_calls else 0.5) + np.abs(_compute_variance_ratio(moments) - 1) / 2
    return allele_term + 2 * explained_fraction + carrier_term


def _compute_error_bound(
    statistics: _ScoreStatistics, asymmetry_uncertainty: Floats, moments: Moments, random_drift: float
) -> Floats:
    """Return the leading error terms of `_fit_closed_form`, in standard errors.

    With b = U / V, an error in the asymmetry contributes b z / 2 times that error. The fourth derivative, and
    the covariates' effects changing with b, contribute up to b² z / 2. A Cox model's information is
    overestimated by up to twice the fraction of drift.
    """
    standard_error = 1 / np.sqrt(statistics.information)
    z = np.maximum(np.abs(statistics.score) * standard_error, 1)
    step = z * standard_error
    quadratic_term = (step * np.maximum(_compute_variance_ratio(moments), 1)) ** 2 / 2
    drift = statistics.drift_fraction + random_drift
    return z * (step * asymmetry_uncertainty / 2 + quadratic_term + 2 * drift)


def _compute_neg_log10_p(fits: VariantFits, skewness: Floats, skew_ratio: float) -> Floats:
    wald = np.where(fits.separated_mask, np.nan, np.abs(fits.beta) * np.sqrt(fits.information))
    two_sided = compute_saddlepoint_neg_log10_p(fits.log_likelihood_ratio, wald, skew_ratio)
    corrected = adjust_for_empty_tail(two_sided, np.sign(fits.beta) * skewness)
    return np.where(fits.separated_mask, two_sided, corrected)


def _split_batches(indices: Integers, sample_count: int) -> list[Integers]:
    size = max(BATCH_VALUES // sample_count, 8)
    return [indices[start : start + size] for start in range(0, len(indices), size)]

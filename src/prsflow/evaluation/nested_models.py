"""Fit the nested models of every score under sample weights, and record the statistics that metrics need.

Unit weights give the point estimates; a bootstrap replicate is another row of weights. Both are multiplied
by the sampling weights.

With strata, logistic and Cox models condition on them. Linear models count them among the covariates, as
dummies would: the intercept-only and score-only models have no strata.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prsflow.core.arrays import Floats, Mask
from prsflow.evaluation.target import Subset
from prsflow.stats.likelihoods import Logistic, compute_normal_log_likelihood, create_likelihood
from prsflow.stats.optimization import (
    LeastSquares,
    Maximum,
    compute_cross_products,
    compute_weighted_grams,
    maximize_likelihood,
    refit_replicates,
)
from prsflow.stats.regression import whiten_columns

# The summary of a fitted model. `log_likelihood` is that of the outcome family's model,
# `fixed_log_likelihood` is evaluated at the coefficients of the unit-weight fit, and `effect` is the score's
# coefficient. The `linear_` fields are those of the linear model, which regresses a binary trait's 0 and 1.
MODEL_FIELDS = ("log_likelihood", "fixed_log_likelihood", "effect")
SUMMARY_FIELDS = (
    *MODEL_FIELDS,
    *(f"linear_{name}" for name in MODEL_FIELDS),
    *("concordance", "brier", "sample_count", "case_count", "parameter_count"),
)
SUMMARY_DTYPE = np.dtype([(name, np.float64) for name in SUMMARY_FIELDS])
Summaries = np.ndarray
"""An array of `SUMMARY_DTYPE`."""

# The model indices of the two base models. Each score has two further models, one extending each base.
INTERCEPT, COVARIATES = 0, 1


class NestedFits(NamedTuple):
    """The four models of a score, with one summary per replicate."""

    intercept: Summaries
    covariates: Summaries
    score: Summaries
    full: Summaries


def select_score_fits(summaries: Summaries, score_index: int) -> NestedFits:
    """Select a score's models from the result of `NestedModels.fit`."""
    model_indices = (INTERCEPT, COVARIATES, *_get_model_indices(score_index))
    return NestedFits(*(summaries[:, model_index] for model_index in model_indices))


def _get_model_indices(score_index: int) -> tuple[int, int]:
    return 2 + 2 * score_index, 3 + 2 * score_index


class _LinearModels:
    """Linear models of `response`. `is_identifiable[score_index][base]` is False for a collinear score."""

    def __init__(
        self,
        response: Floats,
        covariates: Floats,
        weights: Floats,
        score_names: list[str],
        get_score: Callable[[str], Floats],
    ) -> None:
        self.score_names, self.get_score = score_names, get_score
        whitened = whiten_columns(covariates)[0]
        self.variables = np.vstack([np.ones(len(response)), whitened, response - response.mean()])
        self.regressor_counts = (1, len(self.variables) - 1)
        _, base_fits = self._fit_bases(weights[None])
        self.coefficients = [base_fit.coefficients[0] for base_fit in base_fits]
        self.is_identifiable = []
        for name in score_names:
            cross_products = compute_cross_products(get_score(name), self.variables, weights[None])
            coefficients = [fit.add_regressor(*cross_products).coefficient[0] for fit in base_fits]
            self.is_identifiable.append(np.isfinite(coefficients).tolist())

    def fill_summaries(self, summaries: Summaries, weights: Floats, bases: tuple[int, ...]) -> None:
        """Fill the `linear_` fields of the models `bases`, and of the models that add a score to them."""
        grams, base_fits = self._fit_bases(weights)
        sample_counts = grams[:, 0, 0]
        for base in bases:
            contrast = np.zeros(len(self.variables))  # `contrast @ variables` is the residual.
            contrast[: self.regressor_counts[base]], contrast[-1] = -self.coefficients[base], 1
            for name, squares in (
                ("linear_log_likelihood", base_fits[base].residual_squares),
                ("linear_fixed_log_likelihood", grams @ contrast @ contrast),
            ):
                summaries[name][:, base] = compute_normal_log_likelihood(squares, sample_counts)
        for score_index, name in enumerate(self.score_names):
            cross_products = compute_cross_products(self.get_score(name), self.variables, weights)
            for base in bases:
                summary = summaries[:, _get_model_indices(score_index)[base]]
                squares, summary["linear_effect"] = base_fits[base].residual_squares, 0
                if self.is_identifiable[score_index][base]:
                    squares, summary["linear_effect"] = base_fits[base].add_regressor(*cross_products)
                summary["linear_log_likelihood"] = compute_normal_log_likelihood(squares, sample_counts)

    def _fit_bases(self, weights: Floats) -> tuple[Floats, list[LeastSquares]]:
        grams = compute_weighted_grams(self.variables, weights)
        return grams, [LeastSquares(grams, regressor_count) for regressor_count in self.regressor_counts]


class NestedModels:
    """A subset's models. They are fitted once with unit weights, which is the start of every refit.

    Variables are centred within strata once, not in each replicate. The stratum means are orthogonal to the
    coefficients, so that changes no replicate to first order, and makes the cost independent of their count.
    """

    @np.errstate(all="ignore")
    def __init__(self, subset: Subset) -> None:
        self.subset, self.outcome, strata = subset, subset.trait.outcome, subset.strata
        self.score_names = list(subset.target.scores)
        self.unit_weights, self.sample_weights = np.ones((1, len(subset.trait))), subset.weights
        response, covariates, weights = (
            self.outcome.value,
            subset.trait.covariates,
            subset.trait.relative_weights,
        )
        self.unstratified_models = None
        if strata is not None:
            self.unstratified_models = _LinearModels(
                response, covariates[:, :0], weights, self.score_names, subset.standardize_score
            )
            response, covariates = strata.center_values(response), strata.center_values(covariates.T).T
        self.linear_models = _LinearModels(response, covariates, weights, self.score_names, self._get_score)
        self.variables, self.regressor_counts = (
            self.linear_models.variables,
            self.linear_models.regressor_counts,
        )
        self.is_identifiable = self.linear_models.is_identifiable
        self.is_linear = self.outcome.family.select(quantitative=True, binary=False, survival=False)
        if not self.is_linear:
            from prsflow.stats.concordance import Concordance  # Lazy, because it imports numba.

            # A stratum that is drawn twice is two risk sets, not one with tied events.
            frequency_weights = self.sample_weights is None and not (strata and strata.is_small.any())
            self.likelihood = create_likelihood(
                self.outcome, frequency_weights=frequency_weights, strata=strata
            )
            self.concordance = Concordance(self.outcome, strata)
            self.maxima = self._maximize_likelihoods()

    @np.errstate(all="ignore")
    def fit(self, weights: Floats) -> Summaries:
        """Return summaries of shape [replicates, models]. A failed fit has a NaN `log_likelihood`."""
        if self.sample_weights is not None:
            weights = weights * self.sample_weights
        summaries = np.full((len(weights), 2 + 2 * len(self.score_names)), np.nan, SUMMARY_DTYPE)
        sample_counts, case_counts = weights @ self.unit_weights[0], weights @ self.outcome.value
        summaries["sample_count"], summaries["case_count"] = sample_counts[:, None], case_counts[:, None]
        valid_mask = self._find_valid_replicates(weights, sample_counts, case_counts)
        if valid_mask.any():
            valid_weights = weights if valid_mask.all() else weights[valid_mask]
            summaries[valid_mask] = self._fill_summaries(summaries[valid_mask], valid_weights)
        return summaries

    def _find_valid_replicates(self, weights: Floats, sample_counts: Floats, case_counts: Floats) -> Mask:
        """Return a mask of the replicates with more samples than variables, and an outcome that varies."""
        has_enough_samples = sample_counts > len(self.variables)
        if self.outcome.family.has_time:
            return (case_counts > 0) & has_enough_samples
        response = self.variables[-1]
        squares = weights @ response**2
        return (squares - (weights @ response) ** 2 / sample_counts > 1e-9 * squares) & has_enough_samples

    def _get_score(self, name: str) -> Floats:
        score, strata = self.subset.standardize_score(name), self.subset.strata
        return score if strata is None else strata.center_values(score)

    def _fill_summaries(self, summaries: Summaries, weights: Floats) -> Summaries:
        self.linear_models.fill_summaries(summaries, weights, (INTERCEPT, COVARIATES))
        for base in (INTERCEPT, COVARIATES):
            self._fill_family_fields(summaries[:, base], base, weights)
        for score_index, name in enumerate(self.score_names):
            score = self._get_score(name)
            for base, model_index in enumerate(_get_model_indices(score_index)):
                summary = summaries[:, model_index]
                if self.is_identifiable[score_index][base]:
                    self._fill_family_fields(summary, model_index, weights, score)
                else:
                    summary[:] = summaries[:, base]
                    summary["effect"] = summary["linear_effect"] = 0
        if self.unstratified_models is not None:
            self.unstratified_models.fill_summaries(summaries, weights, (INTERCEPT,))
        return summaries

    def _fill_family_fields(
        self, summary: Summaries, model_index: int, weights: Floats, score: Floats | None = None
    ) -> None:
        """Fill the fields of the outcome family's model. The `linear_` fields must be filled already."""
        base = model_index % 2
        if self.is_linear:
            for name in MODEL_FIELDS:
                summary[name] = summary[f"linear_{name}"]
            summary["parameter_count"] = self.regressor_counts[base] + (score is not None) + 1
            return
        design, maximum = self._build_design(base, score), self.maxima[model_index]
        summary["parameter_count"] = len(design)
        if score is None:
            fixed_predictor = (maximum.coefficients @ design)[None]
            summary["fixed_log_likelihood"] = self.likelihood.compute_log_likelihood(fixed_predictor, weights)
            if self.regressor_counts[base] == 1:
                self._fill_null_fields(summary)
                return
        coefficients = refit_replicates(self.likelihood, design, maximum, weights)
        predictor: Floats = coefficients @ design
        if isinstance(self.likelihood, Logistic):
            summary["log_likelihood"], squared_errors = self.likelihood.compute_losses(predictor, weights)
            summary["brier"] = squared_errors / summary["sample_count"]
        else:
            summary["log_likelihood"] = self.likelihood.compute_log_likelihood(predictor, weights)
        if score is not None:
            summary["effect"] = coefficients[:, -1]
            summary["log_likelihood"][np.isnan(summary["linear_effect"])] = np.nan
            if base == INTERCEPT:  # Rank by the score itself, so that a reversed score is below 0.5.
                predictor = score[None]
        summary["concordance"] = self.concordance(predictor, weights)

    def _fill_null_fields(self, summary: Summaries) -> None:
        """Fill the fields of a model with a constant predictor, which have closed forms."""
        summary["concordance"], summary["log_likelihood"] = 0.5, summary["fixed_log_likelihood"]
        if isinstance(self.likelihood, Logistic):
            case_fraction = summary["case_count"] / summary["sample_count"]
            summary["log_likelihood"] = summary["sample_count"] * (
                case_fraction * np.log(case_fraction) + (1 - case_fraction) * np.log1p(-case_fraction)
            )
            summary["brier"] = case_fraction * (1 - case_fraction)

    def _build_design(self, base: int, score: Floats | None) -> Floats:
        regressors = self.variables[0 if self.likelihood.has_intercept else 1 : self.regressor_counts[base]]
        return regressors if score is None else np.vstack([regressors, score])

    def _maximize_likelihoods(self) -> dict[int, Maximum]:
        """Return the unit-weight fit of every identifiable model, by model index."""
        weights = self.subset.trait.relative_weights
        maxima = {
            base: maximize_likelihood(self.likelihood, self._build_design(base, None), weights)
            for base in (INTERCEPT, COVARIATES)
        }
        for score_index, name in enumerate(self.score_names):
            score = self._get_score(name)
            for base, model_index in enumerate(_get_model_indices(score_index)):
                if self.is_identifiable[score_index][base]:
                    design, start = self._build_design(base, score), np.append(maxima[base].coefficients, 0)
                    maxima[model_index] = maximize_likelihood(self.likelihood, design, weights, start)
        return maxima

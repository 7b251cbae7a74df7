"""Predictions made elsewhere, evaluated as given; and what a score adds to a clinical risk out of sample.

The score's increment is measured against the recalibrated risk, so that repairing a miscalibrated risk is not
credited to the score. For survival, the outcome is an event by the horizon, weighted for censoring.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np
import pandas as pd
from scipy.special import logit

from prsflow.core.arrays import Floats, Integers
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.evaluation.risk import calibration
from prsflow.evaluation.risk.curves import compute_histograms
from prsflow.evaluation.risk.discrimination import DenseRanks, UnoConcordance, estimate_time_auc
from prsflow.evaluation.risk.population import (
    Population,
    create_overall_subset,
    estimate_weighted_mean,
    is_large_enough,
)
from prsflow.evaluation.risk.uncertainty import (
    Estimate,
    Estimates,
    SandwichEstimator,
    build_metric_table,
    fit_with_influence,
)
from prsflow.evaluation.target import Subset, Target, standardize_values
from prsflow.stats.likelihoods import to_probability

BASELINE, RECALIBRATED = "baseline", "baseline_recalibrated"
PLUS_SCORE, INCREMENTAL = "baseline_plus_score", "baseline_incremental"

FROZEN = "frozen"

_MIN_RISK = 1e-4  # Risks that were rounded to 0 or 1 need a finite logit.
_MAX_CALIBRATION_RATIO = 1.2
_DIFFERENCE_STEP = 2.0  # In standard errors: wide enough to smooth the NRI, which is a step function.


def evaluate_baseline(subset: Subset, *, seed: int) -> Iterator[ResultTables | Diagnostic]:
    """Evaluate `baseline_risk` with each score or, if there is none, any score that resembles a risk."""
    target, family = subset.target, subset.trait.outcome.family
    if target.baseline_risk is None:
        score_names = [name for name, values in target.scores.items() if _is_risk_like(values)]
        if score_names and family.has_events and not _find_obstacle(subset):
            evaluator = _RiskEvaluator(subset)
            for name in score_names:
                tables = evaluator.evaluate_as_given(target.scores[name])
                warning = _check_calibration(
                    tables, "score_miscalibrated_as_risk", "Read as a risk, the score"
                )
                yield concat_tables([tables, warning]).with_labels(score=name)
        return
    if obstacle := _find_obstacle(subset):
        yield create_warning(
            "baseline_skipped", "`baseline_risk` was not evaluated: {reason}.", reason=obstacle
        )
        return
    evaluator = _RiskEvaluator(subset)
    tables = evaluator.evaluate_as_given(target.baseline_risk)
    if warning := _check_calibration(tables, "baseline_miscalibrated", "`baseline_risk`"):
        yield warning
    updater = _RiskUpdater(evaluator, target.baseline_risk, seed)
    for name in target.scores:
        yield concat_tables([tables, updater.evaluate_score(name)]).with_labels(score=name)


def evaluate_frozen(target: Target, score_name: str) -> ResultTables:
    """Evaluate a stored model's predictions without refitting, at that model's horizon."""
    predictions, horizon = target.frozen_predictions[score_name]
    valid_mask, results = np.isfinite(predictions), list[ResultTables | Diagnostic | None]()
    subset = create_overall_subset(replace(target, horizon=horizon), valid_mask) if valid_mask.any() else None
    obstacle = _find_obstacle(subset) if subset else "the model predicts none of the target's samples"
    if subset is None or obstacle:
        template = "The stored model's predictions were not evaluated: {reason}."
        return ResultTables(create_warning("frozen_skipped", template, score=score_name, reason=obstacle))
    if missing_count := np.count_nonzero(~valid_mask):
        template = "The stored model has no prediction for {sample_count} samples, which its rows omit."
        results.append(create_info("frozen_missing", template, sample_count=SampleCount(missing_count)))
    evaluator, predictions = _RiskEvaluator(subset, "frozen_calibration"), predictions[valid_mask]
    if evaluator.population.has_events:
        tables = evaluator.evaluate_as_given(predictions, FROZEN)
        curves = calibration.DecisionCurves(evaluator.population, {})
        results += [tables, curves.build_tables(FROZEN, predictions, "frozen_decision")]
        results.append(_check_calibration(tables, "frozen_miscalibrated", "The stored model"))
    else:
        results.append(evaluator.evaluate_means_as_given(predictions, FROZEN))
    return concat_tables(results).with_labels(score=score_name)


def _find_obstacle(subset: Subset) -> str:
    """Return why absolute risks cannot be evaluated in `subset`, or an empty string."""
    if subset.target.is_matched:
        return "matched sets (`strata`) cannot estimate absolute risks"
    if not is_large_enough(subset):
        return "the target has too few samples, cases or controls"
    if subset.trait.outcome.family.has_time and not subset.target.horizon:
        return "set `horizon` to the time by which it predicts an event"
    if Population.from_subset(subset).check_horizon():
        return "too few events precede the horizon, or too few samples are at risk at it"
    return ""


def _is_risk_like(values: Floats) -> bool:
    """Return True for values in [0, 1) that vary as risks do.

    That excludes an average of allele weights, which is narrow, and a percentile, which is uniform.
    """
    if not (values.min() >= 0 and values.max() < 1):
        return False
    is_uniform = np.abs(np.sort(values) - np.linspace(0, 1, len(values))).max() < 0.1
    return bool(_to_log_odds(values).std() > 0.2 and not is_uniform)


def _to_log_odds(risk: Floats) -> Floats:
    return logit(np.clip(risk, _MIN_RISK, 1 - _MIN_RISK))


def _check_calibration(tables: ResultTables, code: str, subject: str) -> Diagnostic | None:
    """Warn if observed / expected or the slope differs from 1 both significantly and materially."""
    rows = tables["metrics"].set_index("metric").loc[["observed_expected", "calibration_slope"]]
    is_significant = (rows["ci_low"] > 1) | (rows["ci_high"] < 1)
    is_material = ~rows["estimate"].between(1 / _MAX_CALIBRATION_RATIO, _MAX_CALIBRATION_RATIO)
    if not (is_significant & is_material).any():
        return None
    ratio, slope = rows["estimate"]
    return create_warning(
        code,
        "{subject} is miscalibrated in the target: observed / expected is {ratio:.2f} and the calibration "
        "slope is {slope:.2f}; both are ideally 1. If cases were oversampled, set `prevalence` or "
        "`sample_weights`.",
        subject=subject,
        ratio=ratio,
        slope=slope,
    )


class _RiskEvaluator:
    """The calibration and discrimination of fixed predictions."""

    def __init__(self, subset: Subset, table_name: str = "baseline_calibration") -> None:
        self._table_name = table_name
        self.subset, self.population = subset, Population.from_subset(subset)
        self._concordance = None
        if self.population.incidence is not None:
            self._concordance = UnoConcordance(
                subset.trait.outcome, self.population.horizon, self.population.weights
            )

    def estimate_discrimination(self, predictor: Floats, model: str) -> Estimates:
        ranks = DenseRanks(predictor)
        auc = estimate_time_auc(self.population, ranks)
        if self._concordance is None:
            return {("auc", model): auc}
        return {("time_auc", model): auc, ("uno_c_index", model): self._concordance.estimate_c_index(ranks)}

    def build_calibration_tables(self, risk: Floats, model: str, sandwich: SandwichEstimator) -> ResultTables:
        tables = calibration.compute_calibration_curves(self.population, risk, sandwich, self._table_name)
        return tables.with_labels(model=model)

    def evaluate_means_as_given(self, means: Floats, model: str) -> ResultTables:
        """For a quantitative trait. R² is 1 - mean squared error / variance, so that bias lowers it."""
        population, values = self.population, self.population.status.value
        error = estimate_weighted_mean((values - means) ** 2, population.weights)
        variance = estimate_weighted_mean((values - population.overall_mean) ** 2, population.weights)
        ratio = error.value / variance.value
        estimates = {
            ("r2", model): Estimate(
                1 - ratio, (ratio * variance.influence - error.influence) / variance.value
            ),
            ("calibration_slope", model): calibration.estimate_calibration_slope(
                population, population.status, means
            ),
            ("calibration_intercept", model): estimate_weighted_mean(values - means, population.weights),
        }
        return self._build_tables(estimates, means, model)

    def evaluate_as_given(self, risk: Floats, model: str = BASELINE) -> ResultTables:
        population, log_odds = self.population, _to_log_odds(risk)
        observed = population.estimate_mean(np.ones(len(risk), bool))
        expected = estimate_weighted_mean(np.maximum(risk, 1e-12), population.weights)
        ratio_influence = observed.influence / observed.value - expected.influence / expected.value
        # A given risk has no hazard function, so survival is calibrated as the status at the horizon.
        binary = replace(population, weights=population.status_weights, incidence=None)
        predictions = calibration.Predictions(log_odds, risk, risk)
        estimates = self.estimate_discrimination(risk, model) | {
            ("observed_expected", model): Estimate(np.log(observed.value / expected.value), ratio_influence),
            ("calibration_slope", model): calibration.estimate_calibration_slope(
                binary, binary.status, log_odds
            ),
            ("calibration_intercept", model): calibration.estimate_calibration_intercept(binary, predictions),
        }
        return self._build_tables(estimates, risk, model)

    def _build_tables(self, estimates: Estimates, predictions: Floats, model: str) -> ResultTables:
        sandwich = SandwichEstimator.from_subset(self.subset)
        metrics = ResultTables(metrics=build_metric_table(self.subset, estimates, sandwich))
        return concat_tables([metrics, self.build_calibration_tables(predictions, model, sandwich)])


@dataclass(frozen=True)
class CrossValidatedModel:
    """A logistic regression of the status. `design` and `influence` are [coefficients, samples].

    Each sample's `log_odds` are from the fit without its fold; `influence` is that of the fit on all samples.
    """

    design: Floats
    log_odds: Floats
    influence: Floats

    @classmethod
    def fit(cls, population: Population, columns: Sequence[Floats], folds: Integers) -> CrossValidatedModel:
        """`log_odds` has NaN if a fit does not converge."""
        status, weights = population.status, population.status_weights
        design, log_odds = np.array([np.ones(len(folds)), *columns]), np.empty(len(folds))
        for fold in np.unique(folds):
            coefficients, _ = fit_with_influence(status, design, weights * (folds != fold))
            log_odds[folds == fold] = coefficients @ design[:, folds == fold]
        return cls(design, log_odds, fit_with_influence(status, design, weights)[1])

    @property
    def is_converged(self) -> bool:
        return bool(np.isfinite(self.log_odds).all() and np.isfinite(self.influence).all())

    def predict_risk(self, coefficient_offsets: Floats | None = None) -> Floats:
        offsets = 0 if coefficient_offsets is None else coefficient_offsets @ self.design
        return to_probability(self.log_odds + offsets)


class _RiskUpdater:
    """Compares the recalibrated baseline risk with the same model plus a score."""

    def __init__(self, evaluator: _RiskEvaluator, risk: Floats, seed: int) -> None:
        subset, population = evaluator.subset, evaluator.population
        self._evaluator, self._population = evaluator, population
        self._thresholds = sorted(set(subset.target.risk_thresholds or ()))
        self._folds = calibration.assign_folds(subset.trait, seed)
        self._baseline_column = standardize_values(_to_log_odds(risk))
        self._reference = CrossValidatedModel.fit(population, [self._baseline_column], self._folds)
        reference_risks = {BASELINE: risk, RECALIBRATED: self._reference.predict_risk()}
        self._decision_curves = calibration.DecisionCurves(population, reference_risks, self._thresholds)
        self._reference_estimates = evaluator.estimate_discrimination(self._reference.log_odds, RECALIBRATED)

    def evaluate_score(self, score_name: str) -> ResultTables:
        evaluator, population, subset = self._evaluator, self._population, self._evaluator.subset
        # The model has no PCs, so a raw score would be credited with differences in risk between ancestries.
        target = replace(subset.target, scores=subset.target.scores | subset.target.normalised)
        score = replace(subset, target=target).standardize_score(score_name)
        model = CrossValidatedModel.fit(population, [self._baseline_column, score], self._folds)
        if not (score.any() and self._reference.is_converged and model.is_converged):
            template = (
                "The score was not added to `baseline_risk`: it is constant, or the model does not converge."
            )
            return ResultTables(create_info("baseline_update_skipped", template))
        estimates = self._reference_estimates | evaluator.estimate_discrimination(model.log_odds, PLUS_SCORE)
        for (metric, _), reference_estimate in self._reference_estimates.items():
            estimates[metric, INCREMENTAL] = estimates[metric, PLUS_SCORE] - reference_estimate
        increments = _add_coefficient_influence(self._estimate_increments, self._reference, model)
        estimates |= {(metric, INCREMENTAL): estimate for metric, estimate in increments.items()}
        sandwich = SandwichEstimator.from_subset(subset, score_name)
        old_risk, new_risk = self._reference.predict_risk(), model.predict_risk()
        return concat_tables(
            [
                ResultTables(metrics=build_metric_table(subset, estimates, sandwich)),
                evaluator.build_calibration_tables(new_risk, PLUS_SCORE, sandwich),
                self._decision_curves.build_tables(PLUS_SCORE, new_risk, "baseline_decision"),
                *self._iter_histograms({RECALIBRATED: old_risk, PLUS_SCORE: new_risk}),
                self._build_reclassification(old_risk, new_risk) if self._thresholds else None,
            ]
        )

    @property
    def _weights_by_status(self) -> dict[str, Floats]:
        weights, is_case = self._population.status_weights, self._population.status.value
        return {"cases": weights * is_case, "controls": weights * (1 - is_case)}

    def _assign_categories(self, risk: Floats) -> Integers:
        return np.searchsorted(self._thresholds, risk, side="right")

    def _estimate_increments(self, old_risk: Floats, new_risk: Floats) -> dict[str, Estimate]:
        """Return the IDI and the categorical NRI (Pencina et al. 2008), treating the risks as fixed."""
        case_weights, control_weights = self._weights_by_status.values()
        change = new_risk - old_risk
        estimates = {
            "idi": estimate_weighted_mean(change, case_weights)
            - estimate_weighted_mean(change, control_weights)
        }
        if self._thresholds:
            direction = 1.0 * np.sign(self._assign_categories(new_risk) - self._assign_categories(old_risk))
            estimates["nri_events"] = estimate_weighted_mean(direction, case_weights)
            estimates["nri_nonevents"] = estimate_weighted_mean(-direction, control_weights)
            estimates["nri"] = estimates["nri_events"] - estimate_weighted_mean(direction, control_weights)
        return estimates

    def _build_reclassification(self, old_risk: Floats, new_risk: Floats) -> ResultTables:
        percents = [f"{100 * threshold:g}" for threshold in self._thresholds]
        labels = [
            f"<{percents[0]}%",
            *(f"{low}-{high}%" for low, high in pairwise(percents)),
            f">={percents[-1]}%",
        ]
        cells = self._assign_categories(old_risk) * len(labels) + self._assign_categories(new_risk)
        rows = []
        for status, weights in self._weights_by_status.items():
            counts = np.bincount(cells[weights > 0], minlength=len(labels) ** 2)
            proportions = np.bincount(cells, weights, len(labels) ** 2) / weights.sum()
            rows += [
                (status, *categories, count, proportion)
                for categories, count, proportion in zip(
                    product(labels, labels), counts, proportions, strict=True
                )
            ]
        columns = ["status", "baseline_category", "updated_category", "n", "proportion"]
        return ResultTables(reclassification=pd.DataFrame(rows, columns=columns))

    def _iter_histograms(self, risks: dict[str, Floats]) -> Iterator[ResultTables]:
        widths = np.array([0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05])
        bin_width = widths[np.argmax(40 * widths >= np.quantile(risks[PLUS_SCORE], 0.99))]
        for model, risk in risks.items():
            table = compute_histograms(
                risk, self._weights_by_status, bin_width, self._population.min_cell_count
            )
            yield ResultTables(baseline_distributions=table).with_labels(model=model)


def _add_coefficient_influence(
    estimate_metrics: Callable[[Floats, Floats], dict[str, Estimate]],
    old_model: CrossValidatedModel,
    new_model: CrossValidatedModel,
) -> dict[str, Estimate]:
    """Add the influence that each sample has through the coefficients, by the delta method.

    Without it the IDI's standard error is about half its true value. Derivatives are central differences
    along the principal axes of the coefficients' covariance, on which the two models move together.
    """
    estimates = estimate_metrics(old_model.predict_risk(), new_model.predict_risk())
    influence, old_count = np.vstack([old_model.influence, new_model.influence]), len(old_model.influence)
    axes, standard_errors, unit_influences = np.linalg.svd(influence, full_matrices=False)
    for axis, unit_influence in zip((axes * standard_errors).T, unit_influences, strict=True):
        upper, lower = (
            estimate_metrics(
                old_model.predict_risk(step[:old_count]), new_model.predict_risk(step[old_count:])
            )
            for step in (_DIFFERENCE_STEP * axis, -_DIFFERENCE_STEP * axis)
        )
        for name, estimate in estimates.items():
            slope = (upper[name].value - lower[name].value) / (2 * _DIFFERENCE_STEP)
            estimates[name] = Estimate(estimate.value, estimate.influence + slope * unit_influence)
    return estimates

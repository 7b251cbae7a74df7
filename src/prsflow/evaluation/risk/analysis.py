"""The risk analysis of one trait: score distributions, discrimination, calibration and absolute risk."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from prsflow.core.arrays import Floats, Mask
from prsflow.core.diagnostics import Diagnostic, create_info, create_warning
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.domain.traits import TraitData
from prsflow.evaluation.inference import fit_trait_model
from prsflow.evaluation.quantiles import WeightedDistribution
from prsflow.evaluation.risk import calibration, curves
from prsflow.evaluation.risk.curves import correlate_with_pcs
from prsflow.evaluation.risk.discrimination import (
    DenseRanks,
    UnoConcordance,
    compute_roc_curve,
    estimate_time_auc,
    pool_roc_curve,
)
from prsflow.evaluation.risk.groups import compute_group_calibration, estimate_group_risks, find_risk_groups
from prsflow.evaluation.risk.population import Population, create_overall_subset, is_large_enough
from prsflow.evaluation.risk.uncertainty import Estimates, SandwichEstimator, build_metric_table
from prsflow.evaluation.target import (
    MIN_FAMILIES,
    MIN_LEVEL_CASES,
    MIN_LEVEL_SAMPLES,
    Subset,
    Target,
    standardize_values,
)


def evaluate_risk(target: Target, *, seed: int, threads: int) -> ResultTables:
    """Return the risk tables of every score. A diagnostic replaces any that the target is too small for."""
    parts: list[ResultTables | Diagnostic]
    with limit_blas_threads():
        subset = create_overall_subset(target)
        if is_large_enough(subset):
            analysis = _RiskAnalysis(subset, seed)
            parts = [*analysis.diagnostics, *map_ordered(analysis.evaluate_score, target.scores, threads)]
        else:
            parts = [
                create_info(
                    "risk_target_too_small",
                    "Curves, calibration and absolute risks were skipped. They require {min_samples} target "
                    "samples and, if the trait has cases, {min_cases} cases and {min_cases} controls.",
                    min_samples=MIN_LEVEL_SAMPLES,
                    min_cases=MIN_LEVEL_CASES,
                )
            ]
        return concat_tables(parts).with_labels(trait=target.trait.name)


class _RiskAnalysis:
    """The state that all scores of a trait share."""

    def __init__(self, subset: Subset, seed: int) -> None:
        target, trait = subset.target, subset.trait
        self.diagnostics: list[Diagnostic] = []
        self._subset = subset
        self._normalized_subset = replace(
            subset, target=replace(target, scores=target.scores | target.normalised)
        )
        weights = trait.relative_weights
        self._pcs = (
            None if target.pcs is None else np.array([standardize_values(pc, weights) for pc in target.pcs.T])
        )
        self._distance_bins: curves.DistanceBins | None = None
        self._models: _RiskModels | None = None
        self._population = population = Population.from_subset(subset)
        self._has_absolute_risks = False
        self._groups = find_risk_groups(subset, population)
        if target.is_matched:
            template = (
                "Absolute risks, calibration and ROC curves were skipped: matched sets cannot estimate them."
            )
            self.diagnostics.append(create_info("risk_skipped_for_strata", template))
            return
        if target.distance is not None and trait.strata is None:
            self._distance_bins = curves.DistanceBins(trait, target.distance)
        if warning := population.check_horizon():
            self.diagnostics.append(warning)
            return
        self._has_absolute_risks = True
        if population.incidence is not None and not target.horizon:
            template = "Risks and calibration are evaluated at time {horizon:g}. Set `horizon` to change it."
            self.diagnostics.append(create_info("horizon_defaulted", template, horizon=population.horizon))
        if trait.strata is not None:
            template = (
                "Calibration, ROC and decision curves were skipped: a model conditioned on `strata` predicts "
                "no absolute value. Risks by percentile are averages over the strata."
            )
            self.diagnostics.append(create_info("risk_skipped_for_strata", template))
            return
        cross_validator = _create_cross_validator(subset.trait, self._population, seed)
        if cross_validator is None:
            template = "Calibration was skipped: too few samples, cases or families for cross-validation."
            self.diagnostics.append(create_info("calibration_skipped", template))
        self._models = _RiskModels(subset, population, cross_validator, self._groups)

    def evaluate_score(self, score_name: str) -> ResultTables:
        return concat_tables(self._iter_score_results(score_name)).with_labels(score=score_name)

    def _iter_score_results(self, score_name: str) -> Iterator[ResultTables | Diagnostic]:
        score = self._subset.standardize_score(score_name)
        if not score.any():
            yield create_info("risk_constant_score", "The score is constant, so it has no curves or risks.")
            return
        normalized = self._normalized_subset.standardize_score(score_name)
        sandwich = SandwichEstimator.from_subset(self._subset, score_name)
        yield ResultTables(distributions=curves.compute_score_histograms(self._subset, score))
        if self._pcs is not None and len(self._pcs):
            yield ResultTables(
                pc_correlations=correlate_with_pcs(
                    self._pcs, score, normalized, self._subset.trait.relative_weights
                )
            )
        if self._distance_bins is not None:
            yield ResultTables(ancestry_accuracy=self._distance_bins.estimate_accuracy(score, sandwich))
        if self._models is not None:
            yield self._models.evaluate_score(score, sandwich)
        if self._subset.target.is_matched:
            return
        if normalized.any():
            yield from self._iter_percentile_results(score_name, normalized, sandwich)
        else:
            template = "The PCs explain all of the score's variance, so its percentiles are undefined."
            yield create_warning("score_explained_by_pcs", template)

    def _iter_percentile_results(
        self, score_name: str, normalized: Floats, sandwich: SandwichEstimator
    ) -> Iterator[ResultTables | Diagnostic]:
        population = self._population
        distribution = WeightedDistribution(normalized, population.weights)
        if population.incidence is not None:
            times, min_count = curves.build_time_grid(population.incidence), population.min_cell_count
            table = curves.estimate_incidence_curves(
                population.incidence, times, distribution, sandwich, min_count
            )
            pooled_table = curves.pool_incidence_curves(table, min_count)
            yield ResultTables(survival_curves=table, pooled_survival_curves=pooled_table)
        if not self._has_absolute_risks:
            return
        if len(risk_curve := curves.estimate_risk_curve(population, distribution, sandwich)):
            yield ResultTables(risk=risk_curve)
            if self._groups:
                yield estimate_group_risks(self._subset, population, self._groups, distribution, score_name)
        else:
            template = "No risk curve was fitted: the score completely separates cases from controls."
            yield create_info("risk_curve_separation", template)
        if population.has_events:
            yield ResultTables(
                top_percent=curves.compare_top_percents(self._subset, score_name, population, distribution)
            )


def _create_cross_validator(
    trait: TraitData, population: Population, seed: int
) -> calibration.CrossValidator | None:
    """Return None unless every training set has enough samples, cases and controls for the full model."""
    folds, status = calibration.assign_folds(trait, seed), population.status.value
    sample_counts, case_counts = len(trait) - np.bincount(folds), status.sum() - np.bincount(folds, status)
    family_count = np.count_nonzero(np.bincount(trait.families))
    if family_count < MIN_FAMILIES or sample_counts.min() < 2 * trait.covariates.shape[1] + 10:
        return None
    if population.has_events and min(case_counts.min(), (sample_counts - case_counts).min()) < 5:
        return None
    return calibration.CrossValidator(trait, population, folds)


class _RiskModels:
    """Discrimination and calibration of the models with and without a score.

    The covariates-only model is fitted once, for all scores.
    """

    def __init__(
        self,
        subset: Subset,
        population: Population,
        cross_validator: calibration.CrossValidator | None,
        groups: dict[str, Mask],
    ) -> None:
        trait = subset.trait
        self._subset, self._population, self._cross_validator = subset, population, cross_validator
        self._concordance = (
            UnoConcordance(trait.outcome, population.horizon, population.weights)
            if population.incidence
            else None
        )
        self._decision_curves: calibration.DecisionCurves | None = None
        self._groups, self._covariates_tables = groups, ResultTables()
        self._covariates_estimates: Estimates = {}
        if population.has_events:
            predictor = self._fit_in_sample(trait.covariates)
            self._covariates_tables, self._covariates_estimates = self._evaluate_discrimination(
                "covariates", predictor
            )
            if cross_validator:
                predictions = cross_validator.predict(trait.covariates)
                self._decision_curves = calibration.DecisionCurves(
                    population, {"covariates": predictions.mean}
                )
                self._covariates_estimates |= self._estimate_horizon_metrics(
                    "covariates", predictions.linear_predictor, "_corrected"
                )

    def evaluate_score(self, score: Floats, sandwich: SandwichEstimator) -> ResultTables:
        design = np.column_stack([self._subset.trait.covariates, score])
        results = [(self._covariates_tables, self._covariates_estimates)]
        if self._population.has_events:
            results.append(self._evaluate_discrimination("score", score))
            results.append(self._evaluate_discrimination("full", self._fit_in_sample(design)))
        if self._cross_validator:
            results.append(self._evaluate_predictions(self._cross_validator.predict(design), sandwich))
        estimates = {key: value for _, model_estimates in results for key, value in model_estimates.items()}
        return concat_tables([*(tables for tables, _ in results), self._build_metrics(estimates, sandwich)])

    def _fit_in_sample(self, design: Floats) -> Floats:
        return fit_trait_model(self._subset.trait, design, reported=slice(0)).linear_predictor

    def _evaluate_discrimination(self, model: str, predictor: Floats) -> tuple[ResultTables, Estimates]:
        if self._concordance:
            return ResultTables(), self._estimate_horizon_metrics(model, predictor)
        curve = compute_roc_curve(self._population, predictor)
        return ResultTables(roc=curve, pooled_roc=pool_roc_curve(self._population, curve)).with_labels(
            model=model
        ), {}

    def _estimate_horizon_metrics(self, model: str, predictor: Floats, suffix: str = "") -> Estimates:
        if not self._concordance:
            return {}
        ranks = DenseRanks(predictor)
        return {
            ("uno_c_index" + suffix, model): self._concordance.estimate_c_index(ranks),
            ("time_auc" + suffix, model): estimate_time_auc(self._population, ranks),
        }

    def _evaluate_predictions(
        self, predictions: calibration.Predictions, sandwich: SandwichEstimator
    ) -> tuple[ResultTables, Estimates]:
        population, predictor = self._population, predictions.linear_predictor
        tables = [calibration.compute_calibration_curves(population, predictions.mean, sandwich)]
        if self._groups:
            tables.append(compute_group_calibration(population, self._groups, predictions.mean, sandwich))
        if self._decision_curves:
            tables.append(self._decision_curves.build_tables("full", predictions.mean))
        slope = calibration.estimate_calibration_slope(population, self._subset.trait.outcome, predictor)
        intercept = calibration.estimate_calibration_intercept(population, predictions)
        estimates = {("calibration_slope", "full"): slope, ("calibration_intercept", "full"): intercept}
        return concat_tables(tables), estimates | self._estimate_horizon_metrics(
            "full", predictor, "_corrected"
        )

    def _build_metrics(self, estimates: Estimates, score_sandwich: SandwichEstimator) -> ResultTables | None:
        increments = {
            (metric, "incremental"): estimates[metric, "full"] - estimate
            for (metric, _), estimate in self._covariates_estimates.items()
        }
        if not estimates:
            return None
        return ResultTables(metrics=build_metric_table(self._subset, estimates | increments, score_sandwich))

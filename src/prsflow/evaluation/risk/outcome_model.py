"""A storable regression of a trait on a score, the covariates and the PCs, for predicting new samples."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError
from prsflow.evaluation.inference import NORMAL_QUANTILE
from prsflow.evaluation.risk.calibration import predict_cumulative_incidence
from prsflow.evaluation.risk.covariate_coding import CovariateCoding, CovariateTable, Record
from prsflow.evaluation.risk.curves import build_time_grid
from prsflow.evaluation.risk.population import (
    COMPETING,
    EVENT,
    MIN_GROUP_SIZE,
    Population,
    create_overall_subset,
    is_large_enough,
)
from prsflow.evaluation.risk.uncertainty import SandwichEstimator
from prsflow.evaluation.target import Subset, Target
from prsflow.io.tables.text import normalize_column_name
from prsflow.stats.likelihoods import to_probability
from prsflow.stats.outcome_families import FamilyName, get_family
from prsflow.stats.outcomes import Outcome
from prsflow.stats.regression import fit_model

_EVENTS_PER_COLUMN = 10
_MIN_EVENTS_FOR_SLOPES = 200
_SLOPE_PC_COUNT = 2
_MAX_LOG_RATIO = 30
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


class SurvivalBaseline(Record):
    """Cumulative hazards at `times`, linear between them, and the competing event's log hazard ratios."""

    horizon: float
    times: list[float]
    event_hazard: list[float]
    competing_hazard: list[float]
    competing_coefficients: list[float]


class OutcomeModel(Record):
    """A linear, logistic or Cox model of the population that the target represents.

    The design is: 1, z, the PCs times `pc_scales`, z times the first `slope_pc_count` of those, and the coded
    covariates, all minus `centers`. `covariance` is that of `coefficients`. `design_means` and
    `design_covariance` describe the design in the population, to average over missing columns.
    """

    family: FamilyName
    transform: str | None
    basis: str
    average: float
    pc_scales: list[float]
    slope_pc_count: int
    codings: list[CovariateCoding]
    centers: list[float]
    coefficients: list[float]
    covariance: list[list[float]]
    design_means: list[float]
    design_covariance: list[list[float]]
    residual_variance: float
    survival: SurvivalBaseline | None

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        size = (
            2
            + len(self.pc_scales)
            + self.slope_pc_count
            + sum(coding.column_count for coding in self.codings)
        )
        vectors: list[list[Any]] = [
            self.centers,
            self.coefficients,
            self.design_means,
            self.covariance,
            self.design_covariance,
        ]
        vectors += [*self.covariance, *self.design_covariance]
        vectors += [self.survival.competing_coefficients] if self.survival else []
        if any(len(vector) != size for vector in vectors) or get_family(self.family).has_time != bool(
            self.survival
        ):
            raise ValueError(f"The arrays of the outcome model do not match its {size} design columns.")
        return self

    @classmethod
    def fit(cls, target: Target, z: Floats) -> Self | None:
        """Return None if `target` cannot estimate absolute values: it is matched, or too small."""
        subset = create_overall_subset(target)
        if target.is_matched or not is_large_enough(subset) or not (np.isfinite(z).all() and np.ptp(z) > 0):
            return None
        population = Population.from_subset(subset)
        return None if population.check_horizon() else cls.from_population(subset, population, z)

    @classmethod
    def from_population(
        cls, subset: Subset, population: Population, z: Floats, factors: dict[str, np.ndarray] | None = None
    ) -> Self | None:
        """`factors` are further categorical covariates. Return None if the covariance is not estimable."""
        target, outcome, weights = subset.target, subset.trait.outcome, population.weights
        family, min_count = outcome.family, max(target.min_cell_count, 1)
        values = (factors or {}) | list_model_covariates(target)
        codings = [
            coding for name in values if (coding := CovariateCoding.fit(name, values[name], min_count))
        ]
        event_count = int(outcome.value.sum()) if family.has_events else len(z)
        event_count = min(event_count, len(z) - event_count) if family.has_controls else event_count
        spare_count = event_count // _EVENTS_PER_COLUMN - 1 - sum(coding.column_count for coding in codings)
        pcs = (
            np.empty((len(z), 0))
            if target.pcs is None
            else target.pcs[:, : max(spare_count, _SLOPE_PC_COUNT)]
        )
        pc_scales = 1 / np.where(pcs.std(axis=0) > 0, pcs.std(axis=0), 1)
        slope_pc_count = min(_SLOPE_PC_COUNT, pcs.shape[1]) if event_count >= _MIN_EVENTS_FOR_SLOPES else 0
        design = np.nan_to_num(_build_design(z, pcs * pc_scales, slope_pc_count, codings, values))
        # At the mean of the events, a baseline hazard is nearly uncorrelated with the coefficients.
        centers = np.average(design, axis=0, weights=weights * outcome.value if family.has_time else weights)
        centers[0] = 0
        design -= centers
        coefficients, covariance = _fit_coefficients(subset, population, design)
        if not np.isfinite(covariance).all():
            return None
        residuals = outcome.value - design @ coefficients
        variance = float(weights @ residuals**2) / max(len(z) - design.shape[1], 1)
        return cls(
            family=family.name,  # type: ignore[arg-type]
            transform=None if target.transform == "none" else target.transform,
            basis=str(population.labels["basis"]),
            average=population.overall_mean,
            pc_scales=pc_scales.tolist(),
            slope_pc_count=slope_pc_count,
            codings=codings,
            centers=centers.tolist(),
            coefficients=coefficients.tolist(),
            covariance=covariance.tolist(),
            design_means=np.average(design, axis=0, weights=weights).tolist(),
            design_covariance=np.cov(design.T, aweights=weights).tolist(),
            residual_variance=0 if family.has_events else variance,
            survival=_fit_survival(subset, population, design, coefficients) if family.has_time else None,
        )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls.model_validate(values)

    @property
    def horizon(self) -> float | None:
        return self.survival.horizon if self.survival else None

    @property
    def covariate_names(self) -> list[str]:
        return [coding.name for coding in self.codings]

    @property
    def description(self) -> str:
        """What `prediction` and its interval mean."""
        if not get_family(self.family).has_events:
            scale = f" after the transform '{self.transform}'" if self.transform else ""
            return f"The expected value of the trait{scale}. The interval covers 95% of individual values."
        subject = (
            f"risk of an event by time {self.horizon:g}" if self.survival else "probability of being a case"
        )
        source = "at the stated prevalence" if self.basis == "population" else "in samples like the study's"
        return (
            f"The {subject}, {source}. The interval is a 95% confidence interval for the average risk of "
            "samples with the same inputs; it does not cover causes that the model lacks."
        )

    def build_design(self, z: Floats, pcs: Floats | None, values: dict[str, np.ndarray]) -> Floats:
        count = len(self.pc_scales)
        pcs = np.full((len(z), count), np.nan) if pcs is None else pcs[:, :count]
        return (
            _build_design(z, pcs * self.pc_scales, self.slope_pc_count, self.codings, values) - self.centers
        )

    def predict(
        self,
        z: Floats,
        pcs: Floats | None = None,
        covariates: pd.DataFrame | None = None,
        ancestry: np.ndarray | None = None,
        time: float | None = None,
    ) -> pd.DataFrame:
        """Predict each sample from its row alone. `covariates` holds text; `time` replaces the horizon.

        The columns that a sample lacks are averaged over, as normal given those that it has.
        """
        columns = {} if ancestry is None else {normalize_column_name("genetic_ancestry"): pd.Series(ancestry)}
        if covariates is not None:
            columns = {
                normalize_column_name(str(name)): cells for name, cells in covariates.items()
            } | columns
        table = CovariateTable(columns, len(z))
        values = {coding.name: table.read_values(coding.name, bool(coding.levels)) for coding in self.codings}
        design = self.build_design(z, pcs, values)
        missing_mask = np.isnan(design[:, 2 + len(self.pc_scales) + self.slope_pc_count :])
        labels = np.select(
            [~missing_mask.any(axis=1), missing_mask.all(axis=1)], ["given", "averaged"], "partly averaged"
        ).astype(object)
        valid_mask = np.isfinite(z)
        labels[~valid_mask] = ""
        for coding in self.codings:
            if not coding.levels:
                range_mask = valid_mask & (np.abs(coding.encode(values[coding.name])[:, 0]) > coding.limit)
                labels[range_mask], valid_mask = f"out of range: {coding.name}", valid_mask & ~range_mask
        design, missing_variances = self._impute_design(design[valid_mask])
        variances = self.compute_variances(design)
        if not get_family(self.family).has_events:
            variances = variances + missing_variances + self.residual_variance
        results = np.full((3, len(z)), np.nan)
        for row, quantile in zip(results, (0, -NORMAL_QUANTILE, NORMAL_QUANTILE), strict=True):
            offsets = quantile * np.sqrt(variances) + np.outer(_NODES, np.sqrt(missing_variances))
            row[valid_mask] = np.average(
                [self.compute_means(design, offset, time) for offset in offsets],
                axis=0,
                weights=_NODE_WEIGHTS,
            )
        names = "prediction", "prediction_low", "prediction_high"
        return pd.DataFrame(dict(zip(names, results, strict=True)) | {"covariates": labels})

    def _impute_design(self, design: Floats) -> tuple[Floats, Floats]:
        """Return `design` with conditional means for NaN, and its predictor's conditional variance."""
        means, covariance = np.array(self.design_means), np.array(self.design_covariance)
        variances = np.zeros(len(design))
        patterns, pattern_indices = np.unique(np.isnan(design), axis=0, return_inverse=True)
        for index, missing in enumerate(patterns):
            rows, cross = pattern_indices.ravel() == index, covariance[np.ix_(~missing, missing)]
            slopes = np.linalg.pinv(covariance[np.ix_(~missing, ~missing)], 1e-10, hermitian=True) @ cross
            design[np.ix_(rows, missing)] = (
                means[missing] + (design[np.ix_(rows, ~missing)] - means[~missing]) @ slopes
            )
            effects = self._coefficient_array[missing]
            variances[rows] = max(
                effects @ (covariance[np.ix_(missing, missing)] - cross.T @ slopes) @ effects, 0
            )
        return design, variances

    @cached_property
    def _coefficient_array(self) -> Floats:
        return np.array(self.coefficients)

    def compute_variances(self, design: Floats) -> Floats:
        """Return the sampling variance of each row's linear predictor."""
        return np.maximum(np.vecdot(design @ np.array(self.covariance), design), 0)

    def compute_means(self, design: Floats, offsets: Floats | float = 0, time: float | None = None) -> Floats:
        """Return each row's expected value or risk, with `offsets` added to its linear predictor."""
        predictor = design @ self._coefficient_array + offsets
        if (survival := self.survival) is None:
            return to_probability(predictor) if get_family(self.family).has_events else predictor
        start, end, time = survival.times[0], survival.times[-1], survival.horizon if time is None else time
        if not start <= time <= end:
            raise InputError(f"`time` is {time:g}, but the model's follow-up is from {start:g} to {end:g}.")
        times = np.linspace(start, time, 200)
        return predict_cumulative_incidence(
            np.interp(times, survival.times, survival.event_hazard),
            np.interp(times, survival.times, survival.competing_hazard),
            _to_ratios(predictor),
            _to_ratios(design @ survival.competing_coefficients),
        )


def list_model_covariates(target: Target) -> dict[str, np.ndarray]:
    """Return the covariates, and the column of `group_prevalence`."""
    return {column: target.groups[column] for column in target.group_prevalence} | target.covariate_values


def _to_ratios(predictor: Floats) -> Floats:
    return np.exp(np.clip(predictor, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def _build_design(
    z: Floats, pcs: Floats, slope_pc_count: int, codings: list[CovariateCoding], values: dict[str, np.ndarray]
) -> Floats:
    covariates = [coding.encode(values[coding.name]) for coding in codings]
    return np.column_stack([np.ones(len(z)), z, pcs, z[:, None] * pcs[:, :slope_pc_count], *covariates])


def _fit_coefficients(subset: Subset, population: Population, design: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients and their covariance. The intercept's variance is that of the overall mean."""
    trait, weights = subset.trait, population.weights
    is_unweighted = bool((weights == 1).all())
    fit = fit_model(
        trait.outcome,
        design[:, 1:],
        weights=weights,
        families=trait.families,
        frequency_weights=is_unweighted,
    )
    coefficients = np.nan_to_num(
        np.append(0 if trait.outcome.family.has_time else fit.intercept, fit.coefficients)
    )
    slope_covariance = np.where(np.isnan(fit.coefficients[:, None] + fit.coefficients), 0, fit.covariance)
    mean = population.estimate_mean(np.ones(len(design), bool))
    sandwich = SandwichEstimator.from_subset(subset)
    # The coefficients are nearly uncorrelated with the linear predictor at `anchor`.
    anchor, error = np.zeros(len(slope_covariance)), sandwich.compute_standard_error(mean)
    if trait.outcome.family.has_time:
        error /= -(1 - mean.value) * np.log1p(-mean.value)
    elif trait.outcome.family.has_events:
        risk = to_probability(design @ coefficients)
        anchor = np.average(design[:, 1:], axis=0, weights=weights * risk * (1 - risk))
        residuals = weights * (trait.outcome.value - risk) / (weights @ (risk * (1 - risk)))
        error = np.sqrt(sandwich.compute_covariance(residuals[None])[0, 0])
    covariance = np.pad(slope_covariance, (1, 0))
    covariance[0, 1:] = covariance[1:, 0] = -anchor @ slope_covariance
    covariance[0, 0] = error**2 + anchor @ slope_covariance @ anchor
    return coefficients, covariance


def _fit_survival(
    subset: Subset, population: Population, design: Floats, coefficients: Floats
) -> SurvivalBaseline:
    """Store Breslow's hazards at the horizon, and at round times that many events separate."""
    incidence, outcome, horizon = population.incidence, subset.trait.outcome, population.horizon
    assert incidence is not None
    is_competing, competing_coefficients = 1.0 * (incidence.exit_type == COMPETING), np.zeros(design.shape[1])
    if is_competing.sum() >= _EVENTS_PER_COLUMN * (design.shape[1] - 1):
        competing = Outcome(outcome.family, is_competing, outcome.time, outcome.entry)
        fit = fit_model(competing, design[:, 1:], weights=population.weights, frequency_weights=False)
        competing_coefficients[1:] = np.nan_to_num(fit.coefficients)
    grid, min_count = build_time_grid(incidence), max(population.min_cell_count, MIN_GROUP_SIZE)
    times = [min([0.0 if outcome.entry is None else horizon, *grid[:1]])]
    counts, horizon_count = [0], incidence.count_events(horizon)
    for time in np.union1d(grid[1:], horizon).tolist():
        count = incidence.count_events(time)
        if time == horizon or min(count - counts[-1], abs(count - horizon_count)) >= min_count:
            times.append(time)
            counts.append(count)
    steps = [0, *map(incidence.find_step, times[1:])]
    event_hazard, competing_hazard = (
        incidence.compute_baseline_hazard(exit_type, _to_ratios(design @ effects))[steps].tolist()
        for exit_type, effects in ((EVENT, coefficients), (COMPETING, competing_coefficients))
    )
    return SurvivalBaseline(
        horizon=horizon,
        times=times,
        event_hazard=event_hazard,
        competing_hazard=competing_hazard,
        competing_coefficients=competing_coefficients.tolist(),
    )

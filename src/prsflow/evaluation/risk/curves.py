"""Curves of a score: its distribution, risk over time and by percentile, and its trends with ancestry."""

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Mask
from prsflow.domain.traits import TraitData
from prsflow.evaluation.inference import NORMAL_QUANTILE, estimate_effects, fit_trait_model
from prsflow.evaluation.quantiles import WeightedDistribution, select_separated_points
from prsflow.evaluation.risk.population import MIN_GROUP_SIZE, CumulativeIncidence, Population
from prsflow.evaluation.risk.uncertainty import Estimate, SandwichEstimator, fit_with_influence
from prsflow.evaluation.target import MIN_LEVEL_CASES, Subset, standardize_values
from prsflow.stats.likelihoods import create_likelihood, to_probability
from prsflow.stats.linalg import orthonormalize_covariates

_MIN_SAMPLES_PER_BIN = 200


def correlate_with_pcs(pcs: Floats, raw: Floats, normalized: Floats, weights: Floats) -> pd.DataFrame:
    """Correlate a score with each row of `pcs`, before and after normalisation. All are standardised."""
    weighted_pcs, sum_of_squares = pcs * weights, weights @ raw**2
    correlations = {
        "raw": weighted_pcs @ raw / sum_of_squares,
        "normalised": weighted_pcs @ normalized / sum_of_squares,
    }
    return pd.DataFrame({"pc": np.arange(1, len(pcs) + 1), **correlations})


class DistanceBins:
    """Up to ten equal bins of genetic distance. A target that is too small for two bins has none."""

    def __init__(self, trait: TraitData, distance: Floats) -> None:
        min_bin_size = max(_MIN_SAMPLES_PER_BIN, 10 * trait.covariates.shape[1])
        value = trait.outcome.value
        minority_count = (
            min(value.sum(), len(value) - value.sum()) if trait.outcome.family.has_events else len(trait)
        )
        bin_count = int(min(len(trait) // min_bin_size, minority_count // (2 * MIN_LEVEL_CASES), 10))
        self._bins: list[_DistanceBin] = []
        if bin_count >= 2 and np.isfinite(distance).all():
            distribution = WeightedDistribution(distance, trait.relative_weights)
            bin_indices = distribution.assign_bins(np.arange(1, bin_count) / bin_count)
            valid_indices = np.flatnonzero(np.bincount(bin_indices) >= min_bin_size / 2)
            self._bins = [_DistanceBin(trait, bin_indices == index, distance) for index in valid_indices]

    def estimate_accuracy(self, score: Floats, sandwich: SandwichEstimator) -> pd.DataFrame:
        """Return the partial correlation of score and trait in each bin, given the covariates."""
        rows = []
        for bin_number, distance_bin in enumerate(self._bins, 1):
            fisher_z = distance_bin.estimate_fisher_z(score)
            correlations = np.tanh([fisher_z.value, *sandwich.compute_wald_interval(fisher_z)])
            rows.append((bin_number, distance_bin.mean_distance, distance_bin.sample_count, *correlations))
        return pd.DataFrame(rows, columns=["bin", "distance", "n", "estimate", "ci_low", "ci_high"])


class _DistanceBin:
    def __init__(self, trait: TraitData, sample_mask: Mask, distance: Floats) -> None:
        bin_trait = trait.take(sample_mask)
        outcome = bin_trait.outcome
        weights = bin_trait.relative_weights
        self.sample_count, self._sample_mask = len(bin_trait), sample_mask
        self.mean_distance = float(np.average(distance[sample_mask], weights=weights))
        self._root_weights = np.sqrt(weights)
        intercept = np.full(len(weights), 1 / np.sqrt(weights.sum()))
        design = np.column_stack([intercept, orthonormalize_covariates(bin_trait.covariates, weights)])
        self._basis = design * self._root_weights[:, None]
        values = outcome.value
        if outcome.family.has_time and outcome.case_count:
            predictor = fit_trait_model(bin_trait, bin_trait.covariates, reported=slice(0)).linear_predictor
            likelihood = create_likelihood(outcome, frequency_weights=bin_trait.sample_weights is None)
            values = likelihood.compute_residuals(predictor[None], weights[None])[0] / weights
        self._trait_residuals = self._compute_unit_residuals(values)

    def _compute_unit_residuals(self, values: Floats) -> Floats:
        """Return weighted residuals of norm 1, or NaN if the covariates explain all of `values`."""
        values = standardize_values(values) * self._root_weights
        residuals = values - self._basis @ (values @ self._basis)
        norm = np.linalg.norm(residuals)
        return residuals / (norm if norm > 1e-6 else np.nan)

    def estimate_fisher_z(self, score: Floats) -> Estimate:
        """Return arctanh of the partial correlation with the trait, or with its martingale residual."""
        x, y = self._compute_unit_residuals(score[self._sample_mask]), self._trait_residuals
        correlation = float(np.clip(x @ y, -1 + 1e-12, 1 - 1e-12))
        influence = (x * y - correlation * (x * x + y * y) / 2) / (1 - correlation**2)
        small_sample_factor = np.sqrt(len(x) / (len(x) - self._basis.shape[1] - 2))
        estimate = Estimate(np.arctanh(correlation), influence * small_sample_factor)
        return estimate.expand_influence(self._sample_mask)


_TOP_PERCENTS = (1, 5, 10, 20)
_PERCENTILES = np.arange(1, 100)
_KNOT_QUANTILES_BY_MIN_CASES = {2000: (0.05, 0.35, 0.65, 0.95), 200: (0.1, 0.5, 0.9)}


def compute_score_histograms(subset: Subset, score: Floats) -> pd.DataFrame:
    """Return histograms of a standardised score. For survival, cases have an event during follow-up."""
    outcome, weights = subset.trait.outcome, subset.trait.relative_weights
    weights_by_status = {"all": weights}
    if outcome.family.has_events:
        weights_by_status |= {"cases": weights * outcome.value, "controls": weights * (1 - outcome.value)}
    bin_width = 0.125 if len(score) >= 20_000 else 0.25 if len(score) >= 1000 else 0.5
    return compute_histograms(score, weights_by_status, bin_width, subset.target.min_cell_count)


def compute_histograms(
    values: Floats, weights_by_status: dict[str, Floats], bin_width: float, min_count: int
) -> pd.DataFrame:
    """Return each status's density, in bins that are merged until each has `min_count` samples."""
    rows, min_count = [], max(min_count, 1)
    for status, weights in weights_by_status.items():
        bin_indices = np.floor(values[weights > 0] / bin_width).astype(int)
        if len(bin_indices) < min_count:
            continue
        first_bin = bin_indices.min()
        edge_indices, count_below = [0], 0
        for edge_index, total in enumerate(np.cumsum(np.bincount(bin_indices - first_bin)).tolist(), 1):
            if total - count_below >= min_count and not 0 < len(bin_indices) - total < min_count:
                edge_indices.append(edge_index)
                count_below = total
        edges = (first_bin + np.array(edge_indices)) * bin_width
        masses = np.add.reduceat(
            np.bincount(bin_indices - first_bin, weights[weights > 0]), edge_indices[:-1]
        )
        densities = masses / np.diff(edges) / weights.sum()
        rows += [(status, *row) for row in zip(edges[:-1], edges[1:], densities, strict=True)]
    return pd.DataFrame(rows, columns=["status", "low", "high", "density"])


def estimate_risk_curve(
    population: Population, distribution: WeightedDistribution, sandwich: SandwichEstimator
) -> pd.DataFrame:
    """Return the risk, or the trait's mean, at each percentile of the score. It is empty under separation.

    The regression is on a natural cubic spline of the score, or on the score alone if cases are few.
    """
    knots = _select_knots(population, distribution)
    design = _build_spline_basis(distribution.values, knots)
    coefficients, influence = fit_with_influence(population.status, design, population.status_weights)
    basis = _build_spline_basis(distribution.compute_quantiles(_PERCENTILES / 100), knots)
    variances = np.sum(basis * (sandwich.compute_covariance(influence) @ basis), axis=0)
    curves = coefficients @ basis + NORMAL_QUANTILE * np.outer([0, -1, 1], np.sqrt(np.maximum(variances, 0)))
    risk, low, high = to_probability(curves) if population.has_events else curves
    table = pd.DataFrame({"percentile": _PERCENTILES, "risk": risk, "ci_low": low, "ci_high": high})
    return table.assign(**population.labels).dropna(subset="risk")


def _select_knots(population: Population, distribution: WeightedDistribution) -> Floats:
    observed = population.status.value[population.status_weights > 0]
    count = min(observed.sum(), len(observed) - observed.sum()) if population.has_events else len(observed)
    supported = (quantiles for minimum, quantiles in _KNOT_QUANTILES_BY_MIN_CASES.items() if count >= minimum)
    knots = np.unique(distribution.compute_quantiles(np.array(next(supported, ()))))
    return knots if len(knots) >= 3 and np.diff(knots).min() > 1e-3 else knots[:0]


def _build_spline_basis(values: Floats, knots: Floats) -> Floats:
    """Return rows for the intercept, the values, and cubic terms that are linear beyond the outer knots."""
    rows = [np.ones(len(values)), values]
    if len(knots):
        excess = np.maximum(values - knots[:, None], 0)
        cubes = excess * excess * excess
        slopes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
        rows += list((slopes[:-1] - slopes[-1]) / (knots[-1] - knots[0]))
    return np.array(rows)


def compare_top_percents(
    subset: Subset, score_name: str, population: Population, distribution: WeightedDistribution
) -> pd.DataFrame:
    """Compare the samples above each cutoff with the rest. A row is blank if either side has a small count.

    Ties can make the `share` column smaller than the nominal percentage.
    """
    rows = []
    for percent in _TOP_PERCENTS:
        top_mask = distribution.values > distribution.compute_quantiles(1 - percent / 100)
        row: dict[str, float] = {"top_percent": percent}
        if min(top_mask.sum(), (~top_mask).sum()) >= MIN_GROUP_SIZE:
            (effect,) = estimate_effects(subset, top_mask[:, None].astype(float), score_name, adjusted=False)
            fraction = population.compute_fraction(top_mask)
            case_count = float(subset.trait.outcome.value[top_mask].sum())
            row |= {"share": fraction, "n": int(top_mask.sum()), "n_cases": case_count, **effect.reported}
            row |= _compute_classification_metrics(
                fraction, population.compute_mean(top_mask), population.compute_mean(~top_mask)
            )
        rows.append(row)
    columns = ["top_percent", "share", "n", "n_cases", "estimate", "ci_low", "ci_high"]
    table = pd.DataFrame(rows, columns=[*columns, "sensitivity", "specificity", "ppv", "npv"])
    return table.rename(columns={"estimate": "ratio"}).assign(**population.labels)


def _compute_classification_metrics(
    positive_fraction: float, positive_risk: float, negative_risk: float
) -> dict[str, float]:
    overall_risk = positive_fraction * positive_risk + (1 - positive_fraction) * negative_risk
    return {
        "sensitivity": positive_fraction * positive_risk / (overall_risk or np.nan),
        "specificity": (1 - positive_fraction) * (1 - negative_risk) / (1 - overall_risk or np.nan),
        "ppv": positive_risk,
        "npv": 1 - negative_risk,
    }


def build_time_grid(incidence: CumulativeIncidence) -> Floats:
    """Return 20 to 50 round times that span follow-up."""
    start, end = max(incidence.entry_time.min(), 0), np.sort(incidence.exit_time)[-MIN_GROUP_SIZE]
    if end <= start:
        return np.empty(0)
    steps = 10 ** np.floor(np.log10((end - start) / 50)) * np.array([1, 2, 5, 10])
    step = steps[np.argmax(steps * 50 >= end - start)]
    return np.round(step * np.arange(np.floor(start / step), np.floor(end / step + 1e-9) + 1), 12)


def _split_score_groups(distribution: WeightedDistribution, weights: Floats) -> dict[str, Mask]:
    """Return the outer quintiles and the rest, labelled with their fractions, which ties can change."""
    bin_indices = distribution.assign_bins(np.array([0.2, 0.8]))
    masks = [bin_indices == index for index in np.unique(bin_indices)]
    labels = ["lowest", "middle", "highest"] if len(masks) == 3 else ["lowest", "highest"]
    return {
        f"{label} {weights @ mask / len(mask):.0%}": mask for label, mask in zip(labels, masks, strict=False)
    }


def estimate_incidence_curves(
    incidence: CumulativeIncidence,
    times: Floats,
    distribution: WeightedDistribution,
    sandwich: SandwichEstimator,
    min_count: int,
) -> pd.DataFrame:
    """Return the risk of three score groups, at the `times` when at least `min_count` are at risk."""
    rows = []
    for label, sample_mask in _split_score_groups(distribution, incidence.weights).items():
        group = incidence.take(sample_mask)
        for time in times:
            at_risk_count = int(group.is_at_risk(time).sum())
            if at_risk_count >= max(min_count, MIN_GROUP_SIZE):
                estimate = group.estimate_risk(time).expand_influence(sample_mask)
                interval = sandwich.compute_wilson_interval(estimate, at_risk_count)
                event_count = group.count_events(time)
                rows.append((label, time, estimate.value, *interval, at_risk_count, event_count))
    columns = ["score_group", "time", "risk", "ci_low", "ci_high", "at_risk", "events"]
    return pd.DataFrame(rows, columns=columns)


def pool_incidence_curves(curves: pd.DataFrame, min_count: int) -> pd.DataFrame:
    """Drop times with a small count of events between them, and groups with a small count in total."""
    row_labels = []
    for _, curve in curves.groupby("score_group", sort=False):
        points = curve[select_separated_points(curve[["events"]].to_numpy(), np.array([np.inf]), min_count)]
        points = points.drop_duplicates("events")  # A flat segment would disclose the adjacent event times.
        if points["events"].any():
            row_labels.extend(points.index)
    return curves.loc[row_labels]

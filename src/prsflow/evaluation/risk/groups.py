"""Risk by percentile, and calibration, within ancestry, sex, age and the study's `groups`."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Mask
from prsflow.domain.results import ResultTables
from prsflow.evaluation.inference import NORMAL_QUANTILE
from prsflow.evaluation.quantiles import WeightedDistribution, pool_groups
from prsflow.evaluation.risk.outcome_model import OutcomeModel, list_model_covariates
from prsflow.evaluation.risk.population import Population
from prsflow.evaluation.risk.uncertainty import SandwichEstimator
from prsflow.evaluation.target import MIN_LEVEL_CASES, MIN_LEVEL_SAMPLES, Subset

_PERCENTILES = np.array([1, 5, 10, 20, 50, 80, 90, 95, 99])
_MAX_AVERAGED_SAMPLES = 1000
_MAX_LEVELS = 20
_BIN_COUNT = 5


def find_risk_groups(subset: Subset, population: Population) -> dict[str, Mask]:
    """Return each level of `groups` and of a covariate named sex, and each tertile of one named age."""
    columns = dict(subset.target.groups)
    for name, values in subset.target.covariate_values.items():
        is_numeric = values.dtype.kind == "f"
        if name in columns or not re.fullmatch(r"(age|sex|gender)([ _]\w+)?", name, re.IGNORECASE):
            continue
        if not is_numeric:
            columns[name] = values
        elif len(levels := np.unique(values)) <= 3:
            columns[name] = np.array([f"{level:g}" for level in levels], object)[
                np.searchsorted(levels, values)
            ]
        else:
            cuts = np.unique([float(f"{cut:.2g}") for cut in np.quantile(values, [1 / 3, 2 / 3])])
            labels = [
                f"<{cuts[0]:g}",
                *(f"{low:g}-{high:g}" for low, high in pairwise(cuts)),
                f">={cuts[-1]:g}",
            ]
            columns[name] = np.array(labels, object)[np.searchsorted(cuts, values, side="right")]
    groups, status = {}, population.status.value
    min_samples, min_cases = (
        max(minimum, population.min_cell_count) for minimum in (MIN_LEVEL_SAMPLES, MIN_LEVEL_CASES)
    )
    for column, values in columns.items():
        names = sorted(set(values.tolist()) - {""})
        for level in names if 1 < len(names) <= _MAX_LEVELS else ():
            mask = values == level
            has_cases = (
                not population.has_events or min(status[mask].sum(), (1 - status[mask]).sum()) >= min_cases
            )
            if mask.sum() >= min_samples and has_cases:
                groups[f"{column}={level}"] = mask
    return groups


def estimate_group_risks(
    subset: Subset,
    population: Population,
    groups: dict[str, Mask],
    distribution: WeightedDistribution,
    score_name: str,
) -> ResultTables:
    """Average the outcome model over each group's covariates, with the score set to each percentile.

    An indicator of the group enters the model, unless the covariates already hold it.
    """
    target, z = subset.target, distribution.values
    model = OutcomeModel.from_population(subset, population, z, target.groups)
    if model is None:
        return ResultTables()
    values, rows = target.groups | list_model_covariates(target), []
    quantile = NORMAL_QUANTILE * np.sqrt(subset.get_variance_factor(score_name))
    times: list[float | None] = [None]
    if model.survival:
        grid = model.survival.times[1:]
        times = [
            *sorted(
                {model.survival.horizon, *(grid[index] for index in (len(grid) // 3, 2 * len(grid) // 3, -1))}
            )
        ]
    for label, mask in groups.items():
        indices = np.flatnonzero(mask)
        indices = indices[
            np.linspace(0, len(indices) - 1, min(len(indices), _MAX_AVERAGED_SAMPLES)).astype(int)
        ]
        weights, pcs = population.weights[indices], None if target.pcs is None else target.pcs[indices]
        group_values = {name: column[indices] for name, column in values.items()}
        # The design is linear in z.
        at_zero, at_one = (
            np.nan_to_num(model.build_design(np.full(len(indices), value), pcs, group_values))
            for value in (0.0, 1.0)
        )
        for percentile, value in zip(
            _PERCENTILES, distribution.compute_quantiles(_PERCENTILES / 100), strict=True
        ):
            design = at_zero + value * (at_one - at_zero)
            margin = quantile * np.sqrt(model.compute_variances(np.average(design, axis=0, weights=weights)))
            offsets = np.repeat([0, -margin, margin], len(design))
            for time in times:
                means = model.compute_means(np.tile(design, (3, 1)), offsets, time).reshape(3, -1)
                rows.append(
                    (label, np.nan if time is None else time, percentile, *means @ weights / weights.sum())
                )
    table = pd.DataFrame(rows, columns=["group", "time", "percentile", "risk", "ci_low", "ci_high"])
    return ResultTables(group_risk=table.assign(basis=population.labels["basis"]))


def compute_group_calibration(
    population: Population, groups: dict[str, Mask], predicted: Floats, sandwich: SandwichEstimator
) -> ResultTables:
    """Compare observed with predicted means in up to five bins per group, pooled to `min_cell_count`."""
    rows = []
    for label, mask in groups.items():
        bin_count = int(np.clip(mask.sum() // MIN_LEVEL_SAMPLES, 1, _BIN_COUNT))
        distribution = WeightedDistribution(predicted[mask], population.weights[mask])
        is_case = population.status.value[mask] if population.has_events else None
        bins = np.full(len(mask), -1)
        bins[mask] = pool_groups(
            distribution.assign_bins(np.arange(1, bin_count) / bin_count), is_case, population.min_cell_count
        )
        for bin_number, index in enumerate(np.unique(bins[mask]), 1):
            bin_mask = bins == index
            mean = np.average(predicted[bin_mask], weights=population.weights[bin_mask])
            case_count = population.status.value[bin_mask].sum() if population.has_events else np.nan
            rows.append(
                (
                    label,
                    bin_number,
                    bin_mask.sum(),
                    case_count,
                    mean,
                    *population.summarize_mean(bin_mask, sandwich),
                )
            )
    table = pd.DataFrame(
        rows, columns=["group", "bin", "n", "n_cases", "predicted", "observed", "ci_low", "ci_high"]
    )
    return ResultTables(group_calibration=table.assign(**population.labels))

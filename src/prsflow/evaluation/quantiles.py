"""The outcome in each quantile group of a score, and the pooling of small cells for figures."""

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, create_info
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.domain.results import ResultTables
from prsflow.evaluation.inference import estimate_effects
from prsflow.evaluation.target import Subset

MIN_GROUP_SIZE = 10
QUANTILE_COLUMNS = ["score", "quantile", "adjusted", "n", "n_cases", "estimate", "ci_low", "ci_high"]


class WeightedDistribution:
    """The empirical distribution of `values` among weighted samples."""

    def __init__(self, values: Floats, weights: Floats) -> None:
        order = np.argsort(values, kind="stable")
        self.values, self._sorted_values = values, values[order]
        self._cumulative_fractions = np.cumsum(weights[order]) / weights.sum()

    def compute_quantiles(self, probabilities: Floats | float) -> Floats:
        """Return the lowest values at which the distribution function reaches `probabilities`."""
        return self._sorted_values[
            np.searchsorted(self._cumulative_fractions, np.subtract(probabilities, 1e-10))
        ]

    def assign_bins(self, probabilities: Floats) -> Integers:
        """Return bin indices from 0, cut at `probabilities` and closed on the right. Ties share a bin."""
        return np.searchsorted(self.compute_quantiles(probabilities), self.values)


def assign_quantiles(score: Floats, quantile_count: int, weights: Floats | None = None) -> Integers:
    """Return each sample's zero-based group index. Groups are right-closed intervals of sample quantiles.

    A cut point is dropped if ties or a small sample would leave a group below `MIN_GROUP_SIZE`. With unequal
    `weights`, the quantiles invert the weighted distribution function, as in R's `survey::svyquantile`.
    """
    ordered = np.sort(score)
    group_count = min(quantile_count, len(score) // MIN_GROUP_SIZE)
    probabilities = np.linspace(0, 1, group_count + 1)[1:-1]
    if weights is None or not np.ptp(weights):
        candidates = np.quantile(ordered, probabilities)
    else:
        candidates = WeightedDistribution(score, weights).compute_quantiles(probabilities)
    cut_points, previous_rank = [], 0
    for candidate, rank in zip(candidates, np.searchsorted(ordered, candidates, side="right"), strict=True):
        if min(rank - previous_rank, len(score) - rank) >= MIN_GROUP_SIZE:
            cut_points.append(candidate)
            previous_rank = rank
    return np.searchsorted(cut_points, score, side="left")


def pool_groups(
    group_indices: Integers, is_case: Floats | None, min_cell_count: int = MIN_CELL_COUNT
) -> Integers:
    """Merge adjacent groups until each has `min_cell_count` cases and non-cases; return the new indices.

    Merging starts at the highest group, so that the cut points mostly agree with those of `top_percent`.
    """
    indicators = [np.ones(len(group_indices))] if is_case is None else [is_case, 1 - is_case]
    # An indicator is all zero if every sample has had the event.
    counts = np.column_stack(
        [np.bincount(group_indices, indicator)[::-1].cumsum() for indicator in indicators if indicator.any()]
    )
    is_group_start = select_separated_points(counts, counts[-1], min_cell_count, allow_empty=False)[::-1]
    is_group_start[0] = False  # It is selected if `min_cell_count` is 0.
    return np.cumsum(is_group_start)[group_indices]


def select_separated_points(
    counts: Floats, totals: Floats, min_cell_count: int = MIN_CELL_COUNT, *, allow_empty: bool = True
) -> Mask:
    """Select points whose counts differ from each other, from zero and from `totals` by `min_cell_count`.

    `counts` has a row of cumulative counts per point. With `allow_empty`, a difference may also be zero.
    """
    keep_mask, previous_point = np.zeros(len(counts), bool), np.zeros(len(totals))
    for index, point in enumerate(np.round(counts)):
        differences = np.append(point - previous_point, totals - point)
        if np.all((differences >= min_cell_count) | (allow_empty & (differences == 0))):
            keep_mask[index], previous_point = True, point
    return keep_mask


def build_quantile_tables(subset: Subset, score_name: str, quantile_count: int) -> ResultTables:
    """Return `quantiles`, and `pooled_quantiles` for its figure, in which no group has a small case count."""
    outcome = subset.trait.outcome
    group_indices = assign_quantiles(subset.standardize_score(score_name), quantile_count, subset.weights)
    group_count = len(np.bincount(group_indices))
    if group_count < 2:
        return ResultTables()
    reference_index = (group_count - 1) // 2 if subset.target.quantile_reference == "middle" else 0
    table, is_penalized = _compare_groups(subset, score_name, group_indices, reference_index)
    tables = {"quantiles": table}
    pooled_indices = pool_groups(
        group_indices, outcome.value if outcome.family.has_events else None, subset.target.min_cell_count
    )
    if pooled_indices.any():
        if not np.array_equal(pooled_indices, group_indices):
            pooled_reference = pooled_indices[np.argmax(group_indices == reference_index)]
            table, _ = _compare_groups(subset, score_name, pooled_indices, pooled_reference)
        ranges = pd.Series(group_indices + 1).groupby(pooled_indices + 1).agg(lowest="min", highest="max")
        tables["pooled_quantiles"] = table.join(ranges, on="quantile")
    diagnostics: list[Diagnostic] = []
    if group_count < quantile_count:
        diagnostics.append(
            create_info(
                "fewer_quantiles",
                "Tied scores or a small sample allow only {group_count} quantile groups of at least "
                "{min_size} samples; `quantiles` is {quantile_count}.",
                score=score_name,
                group_count=group_count,
                min_size=MIN_GROUP_SIZE,
                quantile_count=quantile_count,
            )
        )
    if is_penalized:
        diagnostics.append(
            create_info(
                "penalized_quantiles",
                "A quantile group has no cases, or only cases, so the ratios between groups are Firth's "
                "penalised estimates.",
                score=score_name,
            )
        )
    return ResultTables(*diagnostics, **tables)


def _compare_groups(
    subset: Subset, score_name: str, group_indices: Integers, reference_index: int
) -> tuple[pd.DataFrame, bool]:
    """Return the unadjusted and adjusted effects against a reference group, and whether any is penalised."""
    outcome, sample_counts = subset.trait.outcome, np.bincount(group_indices)
    case_counts = (
        np.bincount(group_indices, outcome.value).astype(int)
        if outcome.family.has_events
        else np.full(len(sample_counts), np.nan)
    )
    indicators = (group_indices[:, None] == np.delete(np.arange(len(sample_counts)), reference_index)).astype(
        float
    )
    rows, is_penalized = [], False
    for adjusted in (False, True):
        effects = estimate_effects(subset, indicators, score_name, adjusted=adjusted)
        is_penalized |= effects[0].is_penalized
        group_estimates = [effect.reported for effect in effects]
        group_estimates.insert(
            reference_index, dict.fromkeys(effects[0].reported, float(effects[0].is_ratio))
        )
        for index, estimates in enumerate(group_estimates):
            counts = sample_counts[index], case_counts[index]
            rows.append([score_name, index + 1, adjusted, *counts, *estimates.values()])
    return pd.DataFrame(rows, columns=QUANTILE_COLUMNS), is_penalized

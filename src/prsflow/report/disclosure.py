"""Statistical disclosure control: cell suppression for every output outside individuals/ and work/.

A count from 1 to `min_cell_count` - 1 is hidden (primary suppression), and so are the counts and proportions
from which subtraction would recover it (secondary suppression). A hidden value is NaN.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from prsflow.config.study import Study
from prsflow.core.arrays import Floats, Mask
from prsflow.core.diagnostics import Diagnostic, Message, SampleCount
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TARGET

_ESTIMATE = ("estimate", "ci_low", "ci_high", "standard_error")
_TOP_COLUMNS = ("n_cases", "share", "ratio", "ci_low", "ci_high", "sensitivity", "specificity", "ppv", "npv")
# The null model's value of each is a function of the case count alone.
_CASE_COUNT_METRICS = ("aic", "brier", "brier_corrected", "cox_snell_r2", "cox_snell_r2_corrected")
# The columns that give case counts, in tables whose `pooled_` twin has no small cells.
_CURVE_COLUMNS = {
    "calibration": ("observed", "ci_low", "ci_high"),
    "decision": ("net_benefit",),
    "baseline_calibration": ("observed", "ci_low", "ci_high"),
    "baseline_decision": ("net_benefit",),
    "frozen_calibration": ("observed", "ci_low", "ci_high"),
    "frozen_decision": ("net_benefit",),
}

_Cells = tuple[str, pd.Index, Sequence[str]]  # A table's name, row labels and columns.


class _SuppressedTables(ResultTables):
    """Tables that have been through `suppress_small_cells`, which therefore returns them unchanged."""


def suppress_small_cells(tables: ResultTables, study: Study) -> ResultTables:
    """Return the tables that may be shared. Render their diagnostics with `study.min_cell_count`."""
    if study.min_cell_count <= 1 or isinstance(tables, _SuppressedTables):
        return tables
    frames = {name: table.reset_index(drop=True) for name, table in tables.to_dict().items()}
    masks: dict[tuple[str, str], Mask] = {}
    for name, index, columns in _CellFinder(frames, study).iter_hidden_cells():
        for column in frames[name].columns.intersection(list(columns)) if len(index) else ():
            masks.setdefault((name, column), np.zeros(len(frames[name]), bool))[index] = True
    for (name, column), mask in masks.items():
        frames[name][column] = frames[name][column].astype(float).mask(mask)
    diagnostics = tables.diagnostics
    if any(name in ("flow", "sets") and column != "families" for name, column in masks):
        diagnostics = tuple(map(_hide_totals, diagnostics))
    return _SuppressedTables(*diagnostics, **frames)


def _hide_totals(diagnostic: Diagnostic) -> Diagnostic:
    """Make a note render its counts as bounds: its totals would reveal a hidden count of a set or a step."""
    if diagnostic.level == "warning":
        return diagnostic
    fields = diagnostic.fields | {"suppressed_count": SampleCount(1)}
    return replace(diagnostic, message=Message(diagnostic.message.template, **fields))


def find_hidden_rows(counts: Floats, min_cell_count: int, hidden_mask: Mask | None = None) -> Mask:
    """Return the rows of `counts` to hide, given that each column's total is public.

    These are the rows of `hidden_mask` and those with a small count, then the smallest other rows, until no
    column's sum over the hidden rows is small.
    """
    mask = _is_small(counts, min_cell_count).any(axis=1)
    if hidden_mask is not None:
        mask |= hidden_mask
    while (small_columns := _is_small(counts[mask].sum(axis=0), min_cell_count)).any():
        candidates = np.flatnonzero(~mask & counts[:, small_columns].any(axis=1))
        if not len(candidates):
            return np.ones(len(counts), bool)
        mask[candidates[np.argmin(counts[candidates].sum(axis=1))]] = True
    return mask


def get_group_column(group: str, columns: Sequence[str]) -> str:
    """Return the column of a label `column=level`. A name in `columns` may itself contain an equals sign."""
    matches = (name for name in columns if group.startswith(f"{name}="))
    return max(matches, key=len, default=group.partition("=")[0])


def _is_small(counts: Floats, min_cell_count: int) -> Mask:
    return (counts > 0) & (counts < min_cell_count)


def _to_cell_counts(rows: pd.DataFrame) -> Floats:
    """Return each row's cases and non-cases. Without `n_cases`, every sample is a non-case."""
    sizes = np.nan_to_num(rows.reindex(columns=["n", "n_cases"]).to_numpy(float))
    return np.column_stack([sizes[:, 1], sizes[:, 0] - sizes[:, 1]])


class _CellFinder:
    """Finds the cells to hide in the exact tables `frames`, which have a default index."""

    def __init__(self, frames: dict[str, pd.DataFrame], study: Study) -> None:
        self._frames = {name: table for name, table in frames.items() if len(table)}
        self._min_count, self._group_columns = study.min_cell_count, study.groups
        self._totals = {
            trait: _to_cell_counts(rows[rows["group"] == "all"].head(1)).sum(axis=0)
            for (trait,), rows in self._iter_groups("metrics", "trait")
        }

    def iter_hidden_cells(self) -> Iterator[_Cells]:
        for name, table in self._frames.items():
            if "n" in table:
                counts = _to_cell_counts(table)
                yield name, table.index[self._is_small(counts.sum(axis=1))], ["n"]
                if "n_cases" in table:
                    yield name, table.index[self._is_small(counts).any(axis=1)], ["n_cases"]
        yield from self._iter_metric_cells()
        yield from self._iter_set_cells()
        if (populations := self._frames.get("genetic_ancestry")) is not None:
            size_mask, _ = self._find_hidden_parts(_to_cell_counts(populations))
            yield "genetic_ancestry", populations.index[size_mask], ["n"]
        yield from self._iter_flow_cells()
        yield from self._iter_quantile_cells()
        yield from self._iter_top_cells()
        yield from self._iter_curve_cells()
        yield from self._iter_group_calibration_cells()
        yield from self._iter_characteristic_cells()
        yield from self._iter_reclassification_cells()

    def _is_small(self, counts: Floats) -> Mask:
        return _is_small(counts, self._min_count)

    def _iter_groups(self, name: str, *keys: str) -> Iterator[tuple[tuple, pd.DataFrame]]:
        if name in self._frames:
            yield from self._frames[name].groupby(list(keys), sort=False)

    def _get_rows(self, name: str, trait: str, score: str) -> pd.DataFrame:
        table = self._frames.get(name, pd.DataFrame(columns=["trait", "score"]))
        return table[(table["trait"] == trait) & (table["score"] == score)]

    def _find_hidden_parts(self, counts: Floats, total: Floats | None = None) -> tuple[Mask, Mask]:
        """Return the masks of the parts whose size is hidden, and of those whose case count is hidden.

        The parts are disjoint subsets of `total` (cases, non-cases). The remainder is never published.
        """
        remainder = np.zeros(2) if total is None else np.maximum(total - counts.sum(axis=0), 0)
        counts = np.vstack([counts, remainder])
        is_remainder = np.arange(len(counts)) == len(counts) - 1
        size_mask = find_hidden_rows(counts.sum(axis=1, keepdims=True), self._min_count, is_remainder)
        if not counts[:, 0].any():
            return size_mask[:-1], size_mask[:-1]
        return size_mask[:-1], find_hidden_rows(counts, self._min_count, size_mask)[:-1]

    def _iter_metric_cells(self) -> Iterator[_Cells]:
        for name in ("metrics", "transformed_metrics"):
            for (trait,), rows in self._iter_groups(name, "trait"):
                sizes = rows.drop_duplicates(["group", "n"])
                # Rows of group `all` with a smaller `n`, such as within-family effects, are subsets too.
                partitions = [
                    n if group == "all" else get_group_column(group, self._group_columns)
                    for group, n in sizes[["group", "n"]].values
                ]
                for _, parts in sizes.groupby(np.array(partitions, str), sort=False):
                    masks = self._find_hidden_parts(_to_cell_counts(parts), self._totals.get(trait))
                    for group, n, *is_hidden in zip(parts["group"], parts["n"], *masks, strict=True):
                        group_rows = rows[(rows["group"] == group) & (rows["n"] == n)]
                        yield from self._iter_group_cells(name, group_rows, *is_hidden)

    def _iter_group_cells(
        self, name: str, rows: pd.DataFrame, is_size_hidden: bool, are_cases_hidden: bool
    ) -> Iterator[_Cells]:
        if are_cases_hidden and rows["n_cases"].notna().any():
            yield name, rows.index, ["n_cases"]
            yield name, rows.index[rows["metric"].isin(_CASE_COUNT_METRICS)], _ESTIMATE
        if not is_size_hidden:
            return
        trait, group, sample_count = rows[["trait", "group", "n"]].iloc[0]
        yield name, rows.index, ["n", *(_ESTIMATE if sample_count < self._min_count else ())]
        if (tests := self._frames.get("group_tests")) is not None:
            row_mask = (tests["trait"] == trait) & (tests["column"] + "=" + tests["level"] == group)
            estimates = ("relative_accuracy", *_ESTIMATE) if sample_count < self._min_count else ()
            yield "group_tests", tests.index[row_mask], ["n", *estimates]

    def _iter_set_cells(self) -> Iterator[_Cells]:
        for _, rows in self._iter_groups("sets", "trait"):
            training = rows[rows["set"] != TARGET]  # The GWAS gives their total.
            size_mask, case_mask = self._find_hidden_parts(_to_cell_counts(training))
            yield "sets", training.index[size_mask], ["n", "families"]
            yield "sets", training.index[case_mask], ["n_cases"]
            family_counts = rows["families"].to_numpy(float)
            relative_counts = rows["n"].to_numpy(float) - family_counts
            yield (
                "sets",
                rows.index[self._is_small(family_counts) | self._is_small(relative_counts)],
                ["families"],
            )

    def _iter_flow_cells(self) -> Iterator[_Cells]:
        """Hide each small exclusion, and the running totals that precede it.

        A trait's steps start from a running total of the cohort and end in the sizes of its sets.
        """
        if (flow := self._frames.get("flow")) is None:
            return
        steps = flow[flow["what"] == "people"]
        small_mask = self._is_small(steps["lost"].to_numpy(float))
        trait_mask = (steps["trait"] != "").to_numpy(bool)
        yield "flow", steps.index[small_mask], ["lost"]
        yield "flow", steps.index[self._is_small(steps["left"].to_numpy(float))], ["left"]
        has_small_set = "sets" in self._frames and self._is_small(self._frames["sets"]["n"].to_numpy()).any()
        if has_small_set or (small_mask & trait_mask).any():
            yield "flow", steps.index, ["left"]
            yield "flow", steps.index[trait_mask & (steps["lost"] > 0)], ["lost"]
        elif small_mask.any():
            yield "flow", steps.index[trait_mask | (steps.index < steps.index[small_mask][-1])], ["left"]

    def _iter_quantile_cells(self) -> Iterator[_Cells]:
        """Hide the groups that the figure pools. A ratio against a hidden reference would reveal its odds."""
        for (trait, score), rows in self._iter_groups("quantiles", "trait", "score"):
            groups = rows.drop_duplicates("quantile")
            pooled_mask = np.zeros(len(groups), bool)
            for pooled in self._get_rows("pooled_quantiles", trait, score).itertuples():
                if pooled.lowest != pooled.highest:
                    pooled_mask |= groups["quantile"].between(pooled.lowest, pooled.highest).to_numpy()
            mask = find_hidden_rows(_to_cell_counts(groups), self._min_count, pooled_mask)
            row_mask = rows["quantile"].isin(groups["quantile"][mask])
            is_reference_hidden = (rows["ci_low"] == rows["ci_high"])[row_mask].any()
            yield "quantiles", rows.index[row_mask], ["n_cases"]
            yield "quantiles", rows.index[row_mask | is_reference_hidden], _ESTIMATE

    def _iter_top_cells(self) -> Iterator[_Cells]:
        """Hide a row with a small count in its 2x2 table, or between its cut-off and a published one.

        Given the group size and the totals, any one proportion or the odds ratio determines the 2x2 table.
        """
        for (trait, score), rows in self._iter_groups("top_percent", "trait", "score"):
            total = self._totals.get(trait, np.full(2, np.nan))
            counts, sizes = _to_cell_counts(rows), rows["n"].to_numpy(float)
            rest_counts = total - counts
            if rows["horizon"].notna().any():  # Add the counts as of the horizon.
                counts = _append_cell_counts(counts, sizes, rows["ppv"].to_numpy(float))
                rest_risks = 1 - rows["npv"].to_numpy(float)
                rest_counts = _append_cell_counts(rest_counts, total.sum() - sizes, rest_risks)
            published = list(counts[np.isin(sizes, self._list_quantile_cuts(trait, score))])
            for label, top, rest in zip(rows.index, counts, rest_counts, strict=True):
                differences = np.abs(np.reshape(published, (-1, len(top))) - top)
                if np.min([top, rest]) >= self._min_count and not self._is_small(differences).any():
                    published.append(top)
                else:
                    yield "top_percent", pd.Index([label]), _TOP_COLUMNS

    def _list_quantile_cuts(self, trait: str, score: str) -> list[float]:
        """Return the sizes of the top groups whose case counts the quantile figure publishes."""
        pooled = self._get_rows("pooled_quantiles", trait, score)
        if pooled.empty or len(self._get_rows("pc_correlations", trait, score)):
            return []  # With PCs, top groups are of the normalised score, and so are other samples.
        return list(pooled.drop_duplicates("quantile")["n"][::-1].cumsum())

    def _iter_curve_cells(self) -> Iterator[_Cells]:
        """Hide each point that pooling has merged or removed."""
        for name, columns in _CURVE_COLUMNS.items():
            if (table := self._frames.get(name)) is None:
                continue
            keys = [column for column in table if column != "bin" and column not in _ESTIMATE]
            pooled = self._frames.get(f"pooled_{name}", table[:0])[keys].drop_duplicates()
            row_mask = table[keys].merge(pooled, how="left", indicator=True)["_merge"] != "both"
            yield name, table.index[row_mask], columns
        small_traits = [trait for trait, total in self._totals.items() if self._is_small(total).any()]
        for name, table in self._frames.items():
            if "net_benefit" in table:  # The treat-all curve gives the overall risk.
                yield name, table.index[table["trait"].isin(small_traits)], ["net_benefit"]

    def _iter_group_calibration_cells(self) -> Iterator[_Cells]:
        """The bins are pooled already, but they sum to their group's counts."""
        for (trait, _), rows in self._iter_groups("group_calibration", "trait", "score"):
            sizes = rows.reindex(columns=["n", "n_cases"]).groupby(rows["group"], sort=False).sum()
            for _, parts in sizes.groupby(lambda group: get_group_column(group, self._group_columns)):
                size_mask, case_mask = self._find_hidden_parts(
                    _to_cell_counts(parts), self._totals.get(trait)
                )
                for mask, columns in ((size_mask, ["n"]), (case_mask, ["n_cases", "observed", *_ESTIMATE])):
                    yield "group_calibration", rows.index[rows["group"].isin(parts.index[mask])], columns

    def _iter_characteristic_cells(self) -> Iterator[_Cells]:
        columns = ["n", "proportion", "mean", "sd"]
        for (trait, _), rows in self._iter_groups("characteristics", "trait", "variable"):
            sizes = rows.pivot_table("n", "level", "status", fill_value=0, sort=False)
            counts = _to_cell_counts(sizes.rename(columns={"all": "n", "cases": "n_cases"}))
            size_mask, case_mask = self._find_hidden_parts(counts, self._totals.get(trait))
            row_mask = rows["level"].isin(sizes.index[size_mask])
            row_mask |= rows["level"].isin(sizes.index[case_mask]) & (rows["status"] != "all")
            yield "characteristics", rows.index[row_mask], columns

    def _iter_reclassification_cells(self) -> Iterator[_Cells]:
        """Treat the totals that move up, move down and stay as public, because the NRI constrains them."""
        for _, rows in self._iter_groups("reclassification", "trait", "score", "status"):
            categories = pd.Index(pd.unique(rows["baseline_category"]))
            old, new = (categories.get_indexer(rows[f"{kind}_category"]) for kind in ("baseline", "updated"))
            counts, mask = rows[["n"]].to_numpy(float), np.zeros(len(rows), bool)
            for direction_mask in (new > old, new < old, new == old):
                mask[direction_mask] |= find_hidden_rows(counts[direction_mask], self._min_count)
                mask |= self._is_small(counts[direction_mask].sum(axis=0))
            yield "reclassification", rows.index[mask], ["n", "proportion"]


def _append_cell_counts(counts: Floats, sizes: Floats, risks: Floats) -> Floats:
    return np.column_stack([counts, np.round(sizes * risks), np.round(sizes * (1 - risks))])

"""Split samples into discovery, tuning and target sets, grouped by family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.core.random import create_random_stream
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.domain.settings import SplitSettings
from prsflow.domain.traits import DISCOVERY, EXCLUDED, TARGET, TUNING
from prsflow.relatedness.families import (
    FIRST_DEGREE,
    FamilyGraph,
    assign_families,
    flag_population_labels,
    label_sibships,
    sort_by_id,
)

MAX_MATCHED_SET = 20
_KINSHIP_CUTOFFS = (0.0884, 0.125, 0.177, 0.2, 0.225, 0.25, 0.275, 0.3, 0.354, 0.4, 0.45)
_BLANK_REASON = "blank in the split column"
_UNUSED_SET_REASON = "in a set that this study does not need"
_OVERLAP_REASON = "in an outside GWAS, or related to someone who was"
_RELATED_REASON = "related to someone in discovery or tuning"


@dataclass(frozen=True)
class SplitAssignment:
    """The split, as arrays over all samples. `exclusion_reasons` is '' for a sample that is not excluded.

    With cross-validation, `sets` is TARGET for every evaluated sample, and `folds` counts from 1 (0 if never
    evaluated). `fold_sets` then holds the sets of each fold, then those of the final fit (no target).
    `sibships` has one label for full siblings, where `families` has one for all relatives.
    """

    sets: np.ndarray
    exclusion_reasons: np.ndarray
    families: Integers
    tables: ResultTables
    folds: Integers | None = None
    fold_sets: list[np.ndarray] | None = None
    sibships: Integers | None = None

    def take(self, indices: Integers) -> SplitAssignment:
        arrays: dict[str, Any] = {
            name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        fold_sets = self.fold_sets and [sets[indices] for sets in self.fold_sets]
        return replace(self, fold_sets=fold_sets, **arrays)


class _InfeasibleSplitError(Exception):
    """The split cannot support an evaluation. The message gives the cause."""


def split_samples(
    *,
    split: SplitSettings,
    eligible_mask: Mask,
    declared_families: Integers,
    pairs: pd.DataFrame | None,
    predefined_sets: np.ndarray | None,
    strata: Integers,
    overlap_mask: Mask,
    needs_discovery: bool,
    needs_tuning: bool,
    seed: int,
    sample_ids: pd.Series | None = None,
    matched_sets: Sequence[Integers] = (),
    kinship_cutoff: float | None = None,
    is_human: bool = True,
) -> SplitAssignment:
    """Assign the samples of `eligible_mask` to sets, stratified by `strata`.

    The fraction of a set that the study does not need is added to the target. Samples of `overlap_mask` and
    their relatives are restricted to discovery. `predefined_sets` holds a set name or '' per sample.

    Given `sample_ids`, the result does not depend on the order of the samples. Each array of `matched_sets`
    has a stratum code per sample, negative for none; a stratum of at most MAX_MATCHED_SET stays in one set.
    `kinship_cutoff`, of `pairs`, and `is_human` decide how population labels are told from declared families.
    """
    has_tuning_samples = predefined_sets is not None and TUNING in predefined_sets[eligible_mask]
    if needs_tuning and not split.tuning and not has_tuning_samples:
        raise InputError(
            "`split.tuning` is 0, but a score requires a tuning set. Raise it, or use only scores that "
            "need none: `method: bayes`, `clump_threshold` with `p` and `r2` or with `sumstats`, or an "
            "ensemble whose members all start from the same `sumstats` file."
        )
    order: Integers = np.arange(len(eligible_mask))
    if sample_ids is not None:
        order = sort_by_id(sample_ids, order)
    ranks, eligible_mask = np.argsort(order), eligible_mask[order]
    if pairs is not None:
        pairs = pairs.assign(first=ranks[pairs["first"]], second=ranks[pairs["second"]])
    has_first_degree = kinship_cutoff is not None and kinship_cutoff <= FIRST_DEGREE
    declared_families, warning = _drop_population_labels(
        declared_families[order], eligible_mask, pairs if has_first_degree else None, is_human
    )
    splitter = _Splitter(
        split,
        eligible_mask,
        None if predefined_sets is None else predefined_sets[order],
        strata[order],
        overlap_mask[order],
        _build_matched_edges([codes[order] for codes in matched_sets], eligible_mask),
        needs_discovery,
        needs_tuning,
        seed,
    )
    graph = FamilyGraph.from_kinship(declared_families, pairs, split.max_kinship or np.inf)
    try:
        assignment = splitter.assign_sets(graph)
    except _InfeasibleSplitError as error:
        raise InputError(f"{error} {_suggest_fix(splitter, declared_families, pairs)}") from None
    flow = _record_exclusions(assignment.exclusion_reasons, eligible_mask)
    sibships = label_sibships(declared_families, assignment.sets != EXCLUDED, pairs)
    return replace(
        assignment, tables=concat_tables([warning, flow, assignment.tables]), sibships=sibships
    ).take(ranks)


def _drop_population_labels(
    declared_families: Integers, eligible_mask: Mask, pairs: pd.DataFrame | None, is_human: bool
) -> tuple[Integers, Diagnostic | None]:
    families = pd.factorize(declared_families)[0]
    population_mask = flag_population_labels(
        families, eligible_mask, pairs, allows_large_families=not is_human
    )
    if not population_mask.any():
        return families, None
    warning = create_warning(
        "fid_not_families",
        "{label_count:,} family IDs (FID) are treated as population or site labels, because {reason}. The "
        "split and the bootstrap are not grouped by them.",
        label_count=len(np.unique(families[population_mask])),
        reason="they are too large for human families (for another species, set `genome` or --autosomes)"
        if pairs is None
        else "most of their samples are unrelated",
    )
    return np.where(population_mask, len(families) + np.arange(len(families)), families), warning


def _build_matched_edges(matched_sets: Sequence[Integers], eligible_mask: Mask) -> Integers:
    """Return [edges, 2] that connect each sample of a small stratum to its first."""
    edges = [np.empty((0, 2), np.int64)]
    for codes in matched_sets:
        indices = np.flatnonzero(eligible_mask & (codes >= 0))
        _, first, inverse, sizes = np.unique(
            codes[indices], return_index=True, return_inverse=True, return_counts=True
        )
        edges.append(np.column_stack([indices, indices[first][inverse]])[sizes[inverse] <= MAX_MATCHED_SET])
    return np.concatenate(edges)


@dataclass(frozen=True)
class _Splitter:
    """Every input of a split except relatedness, so that it can be repeated with another `FamilyGraph`."""

    split: SplitSettings
    eligible_mask: Mask
    predefined_sets: np.ndarray | None
    strata: Integers
    overlap_mask: Mask
    matched_edges: Integers
    needs_discovery: bool
    needs_tuning: bool
    seed: int

    def assign_sets(self, graph: FamilyGraph) -> SplitAssignment:
        restricted_mask = graph.add_relatives(self.overlap_mask)
        if self.predefined_sets is not None:
            return self._apply_predefined_sets(graph, restricted_mask, self.predefined_sets)
        excluded_mask = self.eligible_mask & restricted_mask & (not self.needs_discovery)
        reasons = np.where(excluded_mask, _OVERLAP_REASON, "").astype(object)
        included_mask = self.eligible_mask & ~excluded_mask
        families = graph.label_families(included_mask)
        _validate_family_sizes(families[included_mask], "samples")
        sets = np.where(included_mask, DISCOVERY, EXCLUDED).astype(object)
        groups = self._label_groups(families)
        assignable_mask = included_mask & ~np.isin(groups, groups[included_mask & restricted_mask])
        assignment = SplitAssignment(
            sets, reasons, families, _report_overlap(included_mask & ~assignable_mask)
        )
        if self.split.folds and (self.needs_discovery or self.needs_tuning):
            return self._assign_folds(assignment, assignable_mask, self.split.folds)
        tuning = self.split.tuning * self.needs_tuning
        target = self.split.target + self.split.tuning - tuning if self.needs_discovery else 1 - tuning
        assignable_fraction = assignable_mask.sum() / max(int(included_mask.sum()), 1)
        discovery = max(assignable_fraction - target - tuning, 0) * self.needs_discovery
        proportions = {DISCOVERY: discovery, TARGET: target, TUNING: tuning}
        sets[assignable_mask] = self._draw_labels(families, assignable_mask, proportions)
        self._validate_sets(sets, target * included_mask.sum())
        _validate_family_sizes(families[sets == TARGET], "target samples")
        return assignment

    def is_feasible(self, graph: FamilyGraph, max_family_fraction: float = 1) -> bool:
        """Return True if the split succeeds, with no family above `max_family_fraction` of the target."""
        try:
            assignment = self.assign_sets(graph)
        except _InfeasibleSplitError:
            return False
        sizes = np.bincount(assignment.families[assignment.sets == TARGET])
        return bool(sizes.max() <= max_family_fraction * sizes.sum())

    def _label_groups(self, families: Integers) -> Integers:
        """Label the units of the split: families, joined by matched sets."""
        return FamilyGraph(families, self.matched_edges).label_families(np.ones(len(families), bool))

    def _draw_labels(
        self, families: Integers, sample_mask: Mask, proportions: dict, *stream_labels: str | int
    ) -> np.ndarray:
        """Return a key of `proportions` for each sample of `sample_mask`."""
        rng = create_random_stream(self.seed, "split", *stream_labels)
        indices = assign_families(
            self._label_groups(families)[sample_mask], self.strata[sample_mask], [*proportions.values()], rng
        )
        return np.array(list(proportions), object)[indices]

    def _add_tuning_set(
        self, sets: np.ndarray, families: Integers, pool_mask: Mask, fold: int = 0
    ) -> np.ndarray:
        """Return `sets` with `split.tuning` of `pool_mask` in tuning, or all of it if there is no GWAS."""
        sets = sets.copy()
        if self.needs_tuning:
            fraction = self.split.tuning if self.needs_discovery else 1
            proportions = {DISCOVERY: 1 - fraction, TUNING: fraction}
            sets[pool_mask] = self._draw_labels(families, pool_mask, proportions, "tuning", fold)
        return sets

    def _assign_folds(
        self, assignment: SplitAssignment, assignable_mask: Mask, fold_count: int
    ) -> SplitAssignment:
        families, training_sets = assignment.families, assignment.sets
        proportions = dict.fromkeys(range(1, fold_count + 1), 1)
        folds = np.zeros(len(assignable_mask), np.int64)
        folds[assignable_mask] = self._draw_labels(families, assignable_mask, proportions, "folds")
        fold_sets = []
        for fold in proportions:
            sets = np.where(folds == fold, TARGET, training_sets)
            fold_sets.append(self._add_tuning_set(sets, families, assignable_mask & (folds != fold), fold))
            self._validate_sets(fold_sets[-1], assignable_mask.sum() / fold_count)
        fold_sets.append(self._add_tuning_set(training_sets, families, assignable_mask))
        self._validate_training_sets(fold_sets[-1])
        sets = np.where(assignable_mask, TARGET, training_sets)
        return replace(assignment, sets=sets, folds=folds, fold_sets=fold_sets)

    def _apply_predefined_sets(
        self, graph: FamilyGraph, restricted_mask: Mask, predefined_sets: np.ndarray
    ) -> SplitAssignment:
        """Never move a sample into the target: it may have been used to fit an external score."""
        blank_mask = predefined_sets == ""
        sets = np.where(self.eligible_mask & ~blank_mask, predefined_sets, EXCLUDED).astype(object)
        reasons = np.where(self.eligible_mask & blank_mask, _BLANK_REASON, "").astype(object)
        training_mask, expected_size = (sets == DISCOVERY) | (sets == TUNING), (sets == TARGET).sum()
        reasons[(sets == TARGET) & graph.add_relatives(training_mask)] = _RELATED_REASON
        reasons[restricted_mask & ((sets == TARGET) | (sets == TUNING))] = _OVERLAP_REASON
        sets[reasons != ""] = EXCLUDED
        families = graph.label_families(sets != EXCLUDED)
        if not self.needs_tuning:
            sets[sets == TUNING] = DISCOVERY
        elif not np.any(sets == TUNING):
            discovery_mask = sets == DISCOVERY
            groups = self._label_groups(families)
            pool_mask = discovery_mask & ~np.isin(groups, groups[restricted_mask & discovery_mask])
            sets = self._add_tuning_set(sets, families, pool_mask)
        if not self.needs_discovery:
            reasons[sets == DISCOVERY] = _UNUSED_SET_REASON
            sets[sets == DISCOVERY] = EXCLUDED
        self._validate_sets(sets, expected_size)
        _validate_family_sizes(families[sets == TARGET], "target samples")
        return SplitAssignment(sets, reasons, families, ResultTables())

    def _validate_sets(self, sets: np.ndarray, expected_target_size: float) -> None:
        target_size = np.count_nonzero(sets == TARGET)
        if not target_size:
            raise _InfeasibleSplitError("No samples remain for the target set.")
        if target_size < expected_target_size / 2:
            raise _InfeasibleSplitError(
                f"The target set would have only {target_size:,} of its {expected_target_size:,.0f} samples."
            )
        self._validate_training_sets(sets)

    def _validate_training_sets(self, sets: np.ndarray) -> None:
        for name, is_required in ((DISCOVERY, self.needs_discovery), (TUNING, self.needs_tuning)):
            if is_required and not np.any(sets == name):
                raise _InfeasibleSplitError(f"No samples remain for the {name} set.")


def _validate_family_sizes(families: Integers, description: str) -> None:
    max_size = np.bincount(families).max(initial=0)
    if max_size > max(len(families) / 2, 1):
        raise _InfeasibleSplitError(
            f"{max_size:,} of the {len(families):,} {description} form one cluster of relatives."
        )


def _find_feasible_cutoff(
    splitter: _Splitter, declared_families: Integers, pairs: pd.DataFrame
) -> float | None:
    """Return the lowest feasible cutoff, preferring those with enough target families for a bootstrap."""
    cutoffs = [cutoff for cutoff in _KINSHIP_CUTOFFS if cutoff > (splitter.split.max_kinship or np.inf)]
    for max_family_fraction in (0.15, 1):
        for cutoff in cutoffs:
            graph = FamilyGraph.from_kinship(declared_families, pairs, cutoff)
            if splitter.is_feasible(graph, max_family_fraction):
                return cutoff
    return None


def _suggest_fix(splitter: _Splitter, declared_families: Integers, pairs: pd.DataFrame | None) -> str:
    """Name the setting to change, which is found by repeating the split with each candidate change."""
    declared_graph = FamilyGraph.from_kinship(declared_families)
    if pairs is not None and splitter.is_feasible(declared_graph):
        cutoff = _find_feasible_cutoff(splitter, declared_families, pairs)
        option = f"`max_kinship: {cutoff}`, which is feasible for this cohort, or " if cutoff else ""
        return (
            f"Too many samples are related at a kinship of {splitter.split.max_kinship}. Under `split`, set "
            f"{option}`max_kinship: null`, which groups by declared families (FID) only."
        )
    if splitter.is_feasible(FamilyGraph.from_kinship(np.arange(len(declared_families)))):
        return (
            "The cause is the family IDs (FID), by which the split is grouped. If they identify a site or a "
            "population and not a family, set them to 0."
        )
    if replace(splitter, matched_edges=splitter.matched_edges[:0]).is_feasible(declared_graph):
        return "The matched sets of `strata` link too many samples. Assign the sets in `split.column`."
    without_overlap = replace(splitter, overlap_mask=np.zeros_like(splitter.overlap_mask))
    if splitter.overlap_mask.any() and without_overlap.is_feasible(declared_graph):
        return (
            "Too many samples are in an `overlap` file. Remove that score, or evaluate it in other samples."
        )
    if splitter.predefined_sets is not None:
        return (
            f"Check the column '{splitter.split.column}': it must assign samples with complete data to each "
            "required set."
        )
    return (
        f"{splitter.eligible_mask.sum():,} samples are too few for this `split`. "
        "Add samples, or change its fractions."
    )


def _report_overlap(discovery_only_mask: Mask) -> ResultTables:
    if not discovery_only_mask.any():
        return ResultTables()
    return ResultTables(
        create_info(
            "overlap_discovery_only",
            "Samples restricted to discovery because they or a relative were in an external GWAS: "
            "{sample_count:,}.",
            sample_count=SampleCount(discovery_only_mask.sum()),
        )
    )


def _record_exclusions(reasons: np.ndarray, eligible_mask: Mask) -> ResultTables:
    remaining_count, steps = eligible_mask.sum(), []
    for reason in (_BLANK_REASON, _OVERLAP_REASON, _RELATED_REASON, _UNUSED_SET_REASON):
        if excluded_count := (reasons == reason).sum():
            remaining_count -= excluded_count
            steps.append(record_exclusion("people", reason, excluded_count, remaining_count))
    return concat_tables(steps)

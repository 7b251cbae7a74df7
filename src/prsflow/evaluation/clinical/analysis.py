"""The clinical analyses of one trait, with the target's characteristics and the scale of a skewed trait."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats
from prsflow.core.diagnostics import Diagnostic, create_warning
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.evaluation.bootstrap import run_bootstrap
from prsflow.evaluation.clinical.baseline import evaluate_baseline, evaluate_frozen
from prsflow.evaluation.clinical.effects import estimate_family_effects, estimate_interactions
from prsflow.evaluation.risk.population import create_overall_subset
from prsflow.evaluation.suite import evaluate_target
from prsflow.evaluation.target import MIN_LEVEL_SAMPLES, Subset, Target, create_subsets
from prsflow.io.phenotypes.table import transform_values

MAX_SKEWNESS = 2.0
_MAX_LOG_SKEWNESS = 1.0
_MAX_LISTED_LEVELS = 20


def evaluate_clinical(target: Target, *, replicate_count: int, seed: int, threads: int) -> ResultTables:
    """Return the target's characteristics, and each further analysis that its settings or its data call for.

    `replicate_count` is for the bootstrap of a skewed trait on its transformed scale.
    """
    ungrouped_target = replace(target, groups={})
    subset = create_subsets(ungrouped_target)[0]
    if not subset.is_estimable:
        return ResultTables()

    def estimate_score_effects(name: str) -> ResultTables:
        tables = [estimate_interactions(subset, name), estimate_family_effects(subset, name)]
        return concat_tables(tables).with_labels(score=name)

    with limit_blas_threads():
        results: list[ResultTables | Diagnostic] = [
            ResultTables(characteristics=_build_characteristics(subset))
        ]
        results += evaluate_baseline(create_overall_subset(target), seed=seed)
        results += [evaluate_frozen(target, name) for name in target.frozen_predictions]
        results += map_ordered(estimate_score_effects, target.scores, threads)
    results.append(_evaluate_transformed(ungrouped_target, replicate_count, seed, threads))
    return concat_tables(results).with_labels(trait=target.trait.name)


def _build_characteristics(subset: Subset) -> pd.DataFrame:
    """Summarise each variable, overall and by status. Counts are unweighted, and the rest is weighted."""
    target, outcome = subset.target, subset.trait.outcome
    weights_by_status = {"all": subset.trait.relative_weights}
    variables = []
    if outcome.family.has_events:
        weights = weights_by_status["all"]
        weights_by_status |= {"cases": weights * outcome.value, "controls": weights * (1 - outcome.value)}
    else:
        variables.append((subset.trait.name, outcome.value))
    variables += target.covariate_values.items()
    if outcome.time is not None:
        variables.append(("follow_up", outcome.time - (0 if outcome.entry is None else outcome.entry)))
    if target.baseline_risk is not None:
        variables.append(("baseline_risk", target.baseline_risk))
    variables += [(name, subset.standardize_score(name)) for name in target.scores]
    rows = [
        {"status": status, "variable": name} | row
        for name, values in variables
        for status, row in _iter_summaries(values, weights_by_status)
    ]
    return pd.DataFrame(rows, columns=["status", "variable", "level", "n", "proportion", "mean", "sd"])


def _iter_summaries(
    values: np.ndarray, weights_by_status: dict[str, Floats]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A dichotomous number is summarised by level, because its mean is a count that must be suppressible."""
    codes, levels = pd.factorize(values, sort=True)
    is_numeric = values.dtype.kind == "f"
    for status, weights in weights_by_status.items():
        if not (count := np.count_nonzero(weights)):
            continue
        if is_numeric and len(levels) > 2:
            mean = np.average(values, weights=weights)
            variance = np.average((values - mean) ** 2, weights=weights) * count / (count - 1 or np.nan)
            yield status, {"level": "", "n": count, "mean": mean, "sd": np.sqrt(variance)}
        elif len(levels) <= _MAX_LISTED_LEVELS:
            counts = np.bincount(codes[weights > 0], minlength=len(levels))
            proportions = np.bincount(codes, weights, len(levels)) / weights.sum()
            for level, level_count, proportion in zip(levels, counts, proportions, strict=True):
                label = f"{level:g}" if is_numeric else level
                yield status, {"level": label, "n": level_count, "proportion": proportion}


def _compute_skewness(values: Floats) -> float:
    centered = values - values.mean()
    return float(np.mean(centered**3) / np.mean(centered**2) ** 1.5)


def _evaluate_transformed(target: Target, replicate_count: int, seed: int, threads: int) -> ResultTables:
    """Evaluate a heavily skewed trait again: on its log if that is near symmetric, else on normal scores."""
    outcome = target.trait.outcome
    if outcome.family.has_events or target.transform is not None or len(outcome.value) < MIN_LEVEL_SAMPLES:
        return ResultTables()
    skewness = _compute_skewness(outcome.value)
    if abs(skewness) <= MAX_SKEWNESS or len(np.unique(outcome.value)) <= 2:
        return ResultTables()
    is_log_normal = (
        outcome.value.min() > 0 and abs(_compute_skewness(np.log(outcome.value))) <= _MAX_LOG_SKEWNESS
    )
    transform: Literal["log", "inverse_normal"] = "log" if is_log_normal else "inverse_normal"
    trait = replace(target.trait, outcome=replace(outcome, value=transform_values(outcome.value, transform)))
    target = replace(target, trait=trait, transform=transform)
    shard = run_bootstrap(
        target, replicate_count=replicate_count, job_index=0, job_count=1, seed=seed, threads=threads
    )
    metrics = evaluate_target(target, [shard], quantile_count=2, threads=threads)["metrics"]
    metrics.insert(metrics.columns.get_loc("group"), "transform", transform)
    warning = create_warning(
        "skewed_trait",
        "The trait has a skewness of {skewness:.1f}, so a few extreme values dominate its R². It is also "
        "evaluated after the transform '{transform}'. Set `transform: {transform}` to use that scale "
        "throughout, or `transform: none` to keep only the original.",
        skewness=skewness,
        transform=transform,
    )
    return ResultTables(warning, transformed_metrics=metrics)

"""The calibration study: the coverage of intervals and the type I error of tests, in simulated studies.

python -m benchmarks.validate --studies 2000 --processes 2
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.validate_designs import DESIGNS, run_design
from benchmarks.validate_overlap import run_overlap_checks
from benchmarks.validate_risk import run_risk_checks
from benchmarks.validate_studies import Scenario, simulate_target
from prsflow.core.random import create_random_stream
from prsflow.evaluation.assessment import Assessment, assess_scores
from prsflow.evaluation.bootstrap import Resampler, count_batches
from prsflow.evaluation.comparisons import (
    compare_by_bootstrap,
    compare_by_delong,
    compute_heterogeneity_p_value,
    compute_relative_accuracy,
)
from prsflow.evaluation.metric_table import estimate_model_aucs, supports_delong
from prsflow.evaluation.metrics import Metric, list_metrics
from prsflow.evaluation.nested_models import NestedModels, select_score_fits
from prsflow.evaluation.target import Target, create_subsets
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL

REPLICATE_COUNT = 120  # Under the percentile rule, fewer replicates make intervals noisier but no less valid.
POPULATION_SIZE = 1_000_000
COLUMNS = ["scenario", "check", "value", "low", "high"]
CHECKED_METRICS = ("r2", "nagelkerke_r2", "liability_r2", "auc", "c_index")

# The accepted ranges of a check's rate.
COVERAGE = (0.93, 0.97)
COVERAGE_NEAR_ZERO = (0.93, 1)
EXACT_TEST = (0.03, 0.07)
CONSERVATIVE_TEST = (0, 0.065)
UNCONSTRAINED = (0, 1)

WITH_TWIN = ("signal", "noise", "twin")
SMALL: dict[str, Any] = {
    "name": "600 people, 12 covariates",
    "sample_count": 600,
    "covariate_count": 12,
    "score_names": WITH_TWIN,
}
RARE: dict[str, Any] = {
    "name": "5,000 people, 5% cases",
    "sample_count": 5000,
    "covariate_count": 3,
    "prevalence": 0.05,
    "covariate_r2": 0.05,
}
RELATED: dict[str, Any] = {
    "name": "800 people in 200 families",
    "sample_count": 800,
    "covariate_count": 4,
    "family_sizes": (1, 2, 3, 4, 6, 8),
    "score_r2": 0.1,
    "covariate_r2": 0.05,
}
SCENARIOS = (
    Scenario(family=QUANTITATIVE, **SMALL),
    Scenario(family=BINARY, **SMALL, prevalence=0.1, case_fraction=0.5),
    Scenario(family=SURVIVAL, **SMALL, score_r2=0.08, has_delayed_entry=True),
    Scenario(family=BINARY, **RARE),
    Scenario(family=SURVIVAL, **RARE, score_names=("signal",)),
    Scenario(family=QUANTITATIVE, **RELATED, score_names=WITH_TWIN),
    Scenario(family=BINARY, **RELATED, score_names=WITH_TWIN),
    Scenario(family=SURVIVAL, **RELATED),
    Scenario("600 people in 30 families", QUANTITATIVE, 600, 2, ("noise",), family_sizes=(4, 10, 16, 25, 45)),
    Scenario("2,000 people in 3 groups", QUANTITATIVE, 2000, 2, ("signal",), score_r2=0.1, has_groups=True),
    Scenario("600 people, 5 folds", QUANTITATIVE, 600, 2, fold_count=5),
    Scenario("600 people, 5 folds", BINARY, 600, 2, fold_count=5),
)

TrueValues = dict[tuple[str, str], float]  # By metric and model.


class Observation(NamedTuple):
    """Whether a check's event occurred in one study, and the accepted range of its rate."""

    check: str
    occurred: bool
    accepted_range: tuple[float, float]


def list_checked_metrics(target: Target) -> list[Metric]:
    return [metric for metric in list_metrics(target) if metric.name in CHECKED_METRICS]


def compute_true_values(scenario: Scenario, seed: int) -> TrueValues:
    rng = create_random_stream(seed, "population", scenario.name, scenario.family.name)
    target = simulate_target(scenario.to_population(POPULATION_SIZE), rng)
    models = NestedModels(create_subsets(target)[0])
    fits = select_score_fits(models.fit(models.unit_weights), 0)
    return {
        (metric.name, model): float(metric.compute(fits, model, target.prevalence)[0])
        for metric in list_checked_metrics(target)
        for model in metric.models
    }


def compute_assessments(target: Target, seed: int) -> list[list[Assessment]]:
    """Return, by subset and score, what `run_bootstrap` and `evaluate_target` compute, without the tables."""
    resampler = Resampler(target, REPLICATE_COUNT, seed)
    batches = [
        resampler.draw_weights(index) for index in range(count_batches(len(target.trait), REPLICATE_COUNT))
    ]
    return [
        assess_scores(
            models, np.concatenate([models.fit(weights[:, models.subset.selection]) for weights in batches])
        )
        for models in map(NestedModels, create_subsets(target))
    ]


def check_coverage(signal: Assessment, true_values: TrueValues) -> Iterator[Observation]:
    def check_interval(
        metric: Metric, model: str, corrected: bool, accepted_range: tuple[float, float]
    ) -> Observation:
        low, high = signal.compute_interval(metric, model, corrected=corrected)
        prefix = "for contrast, " if accepted_range == UNCONSTRAINED else ""
        label = f"{prefix}covers: {metric.name}{'_corrected' if corrected else ''}, {model}"
        return Observation(label, low <= true_values[metric.name, model] <= high, accepted_range)

    metrics = list_checked_metrics(signal.subset.target)
    for metric in metrics:
        yield check_interval(metric, "incremental", True, COVERAGE)
        yield check_interval(metric, "full", True, COVERAGE)
        if metric.sign_field:
            yield check_interval(metric, "incremental", False, COVERAGE)
    last_metric = metrics[-1]
    yield check_interval(last_metric, "covariates", True, COVERAGE_NEAR_ZERO)
    for model in ("covariates",) if last_metric.sign_field else ("covariates", "incremental"):
        yield check_interval(last_metric, model, False, UNCONSTRAINED)


def check_null_score(noise: Assessment) -> Iterator[Observation]:
    effect, metrics = noise.effect, list_checked_metrics(noise.subset.target)
    threshold = -np.log10(0.05)
    yield Observation("noise has an effect at p < 0.05", effect.neg_log10_p > threshold, CONSERVATIVE_TEST)
    for metric in dict.fromkeys([metrics[0], metrics[-1]]):
        low, high = noise.compute_interval(metric, "incremental", corrected=True)
        label = f"noise excludes zero: {metric.name}_corrected, incremental"
        yield Observation(label, not low <= 0 <= high, CONSERVATIVE_TEST)
    if noise.subset.has_relatives or noise.subset.target.folds is not None:
        standard_error = effect.standard_error / np.sqrt(effect.design_effect)
        naive_effect = replace(effect, standard_error=standard_error, degrees_of_freedom=np.inf)
        label = "for contrast, noise passes the naive test"
        yield Observation(label, naive_effect.neg_log10_p > threshold, UNCONSTRAINED)


def check_equal_scores(pair: Sequence[Assessment]) -> Iterator[Observation]:
    subset = pair[0].subset
    rows = [
        next(compare_by_bootstrap(pair, metric, "incremental"))
        for metric in list_checked_metrics(subset.target)
        if metric.name in ("r2", "auc", "c_index")
    ]
    if supports_delong(subset):
        scores = {assessment.name: subset.target.scores[assessment.name] for assessment in pair}
        aucs = estimate_model_aucs(replace(subset, target=replace(subset.target, scores=scores)))
        rows += [next(compare_by_delong(pair, model, aucs[model])) for model in ("score", "full")]
    for row in rows:
        label = f"equal scores differ: {row['metric']}, {row['model']}, {row['test']}"
        yield Observation(label, row["p_value"] < 0.05, EXACT_TEST)


def check_equal_groups(overall: Assessment, levels: Sequence[Assessment]) -> Iterator[Observation]:
    p_value = compute_heterogeneity_p_value(overall.subset.standardize_score(overall.name), levels)
    yield Observation("equal groups differ", p_value < 0.05, EXACT_TEST)
    _, (low, high) = compute_relative_accuracy(levels[-1], levels[0])
    yield Observation("covers: relative accuracy", low <= 1 <= high, COVERAGE)


def check_study(
    scenario: Scenario, true_values: TrueValues, seed: int, study_index: int
) -> Iterator[Observation]:
    rng = create_random_stream(seed, "study", scenario.name, scenario.family.name, study_index)
    overall, *levels = compute_assessments(simulate_target(scenario, rng), int(rng.integers(2**31)))
    assessments = {assessment.name: assessment for assessment in overall}
    if levels:
        yield from check_equal_groups(overall[0], [level[0] for level in levels])
    elif "signal" in assessments:
        yield from check_coverage(assessments["signal"], true_values)
    if "noise" in assessments:
        yield from check_null_score(assessments["noise"])
    if "twin" in assessments:
        yield from check_equal_scores([assessments["signal"], assessments["twin"]])


def run_scenario(scenario: Scenario, *, study_count: int, seed: int) -> pd.DataFrame:
    """Return each check's rate over `study_count` studies, with its accepted range."""
    needs_true_values = "signal" in scenario.score_names and not (scenario.fold_count or scenario.has_groups)
    with threadpool_limits(1):
        true_values = compute_true_values(scenario, seed) if needs_true_values else {}
        observations = pd.DataFrame(
            observation
            for index in range(study_count)
            for observation in check_study(scenario, true_values, seed, index)
        )
    rates = observations.groupby(["check", "accepted_range"], sort=False)["occurred"].mean()
    label = f"{scenario.name}, {scenario.family.name}"
    rows = [(label, check, rate, *accepted_range) for (check, accepted_range), rate in rates.items()]
    return pd.DataFrame(rows, columns=COLUMNS)


def run_risk_scenarios(*, study_count: int, seed: int) -> pd.DataFrame:
    with threadpool_limits(1):
        return run_risk_checks(study_count, seed).assign(scenario="risk")[COLUMNS]


def format_result_row(scenario: str, check: str, value: float, low: float, high: float) -> str:
    limits, status = f"{low:g} to {high:g}", "ok" if low <= value <= high else "MISS"
    if (low, high) == UNCONSTRAINED:
        limits = status = ""
    return f"| {scenario} | {check} | {value:.4g} | {limits} | {status} |"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", type=int, default=2000, help="per scenario; the limits assume 2,000")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    tasks: list[Callable[..., pd.DataFrame]] = [partial(run_scenario, scenario) for scenario in SCENARIOS]
    tasks += [run_risk_scenarios, run_overlap_checks, *(partial(run_design, name) for name in DESIGNS)]
    failure_count = 0
    print("| Scenario | Check | Value | Limits | Result |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(options.processes) as pool:
        for future in [pool.submit(task, study_count=options.studies, seed=options.seed) for task in tasks]:
            results = future.result()
            print("\n".join(format_result_row(*row) for row in results.itertuples(index=False)), flush=True)
            failure_count += (~results["value"].between(results["low"], results["high"])).sum()
    print(f"\nChecks outside their limits, in {options.studies} studies per scenario: {failure_count}.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())

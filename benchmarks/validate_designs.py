"""Coverage and type I error for strata, sampling weights, interactions, family effects, NRI and IDI.

`make validate` includes these checks. Alone: python -m benchmarks.validate_designs [STUDIES]
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from prsflow.core.arrays import Floats, Integers
from prsflow.core.random import create_random_stream
from prsflow.domain.results import concat_tables
from prsflow.domain.traits import TraitData
from prsflow.evaluation.clinical.baseline import evaluate_baseline
from prsflow.evaluation.clinical.effects import estimate_family_effects, estimate_interactions
from prsflow.evaluation.inference import estimate_effects
from prsflow.evaluation.target import Subset, Target, create_subsets
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL, OutcomeFamily
from prsflow.stats.outcomes import Outcome

COVERAGE, EXACT_TEST, CONSERVATIVE_TEST = (0.93, 0.97), (0.03, 0.07), (0, 0.065)
HORIZON, THRESHOLDS = 8, (0.1, 0.25)
Observations = Iterator[tuple[str, bool, tuple[float, float]]]  # The check, its event, its accepted range.


def create_subset(
    outcome: Outcome,
    scores: dict[str, Floats],
    covariate: Floats | None = None,
    families: Integers | None = None,
    strata: Integers | None = None,
    sample_weights: Floats | None = None,
    **options: Any,
) -> Subset:
    indices = np.arange(len(outcome.value))
    covariates, names = (
        (np.empty((len(indices), 0)), ()) if covariate is None else (covariate[:, None], ("x",))
    )
    trait = TraitData("trait", indices, outcome, covariates, names, indices if families is None else families)
    trait = replace(trait, strata=strata, sample_weights=sample_weights)
    return create_subsets(Target(trait, scores, **options))[0]


def simulate_outcome(family: OutcomeFamily, predictor: Floats, rng: np.random.Generator) -> Outcome:
    if not family.has_events:
        return Outcome(family, predictor + rng.standard_normal(len(predictor)))
    if not family.has_time:
        return Outcome(family, 1.0 * (rng.random(len(predictor)) < expit(predictor - 1.5)))
    onset, censoring = rng.exponential(40 * np.exp(-predictor)), rng.uniform(4, 16, len(predictor))
    return Outcome(family, 1.0 * (onset < censoring), np.minimum(onset, censoring))


def check_coverage(name: str, row: Any, truth: float) -> tuple[str, bool, tuple[float, float]]:
    return f"covers: {name}", row["ci_low"] <= truth <= row["ci_high"], COVERAGE


def check_effect(subset: Subset, score: Floats, coefficient: float) -> Observations:
    """`coefficient` is per unit of `score`, which is passed unstandardised so that the truth is fixed."""
    low, high = estimate_effects(subset, score[:, None], "signal")[0].limits
    yield "covers: effect", low <= coefficient <= high, COVERAGE


def check_matched_pairs(rng: np.random.Generator) -> Observations:
    # In a pair with one case, a logistic model shifts the case's normal score by its coefficient.
    strata, is_case = np.arange(600) // 2, np.arange(600) % 2.0
    score = rng.standard_normal(300)[strata] + rng.standard_normal(600) + 0.3 * is_case
    yield from check_effect(
        create_subset(Outcome(BINARY, is_case), {"signal": score}, strata=strata), score, 0.3
    )


def check_strata(family: OutcomeFamily, rng: np.random.Generator) -> Observations:
    strata = np.arange(800) // 40
    stratum_effects = rng.standard_normal(20)[strata]
    score = stratum_effects + rng.standard_normal(800)
    outcome = simulate_outcome(family, 0.3 * score + 0.5 * stratum_effects, rng)
    yield from check_effect(create_subset(outcome, {"signal": score}, strata=strata), score, 0.3)


def check_sampling_weights(family: OutcomeFamily, rng: np.random.Generator) -> Observations:
    score = rng.standard_normal(3000)
    outcome = simulate_outcome(family, 0.3 * score, rng)
    probability = np.where((outcome.value > 0.5) & (score > 0), 0.8, 0.25)
    mask = rng.random(3000) < probability
    subset = create_subset(outcome.take(mask), {"signal": score[mask]}, sample_weights=1 / probability[mask])
    yield from check_effect(subset, score[mask], 0.3)


def check_interaction(family: OutcomeFamily, rng: np.random.Generator) -> Observations:
    score, noise, covariate = rng.standard_normal((3, 1000))
    outcome = simulate_outcome(family, 0.3 * covariate + (0.3 + 0.15 * covariate) * score, rng)
    options = {"covariate_values": {"x": covariate}, "interactions": ("x",)}
    subset = create_subset(outcome, {"signal": score, "noise": noise}, covariate, None, None, None, **options)
    signal_row, noise_row = (
        estimate_interactions(subset, name)["interactions"].iloc[0] for name in subset.target.scores
    )
    truth = 0.15 * score.std(ddof=1)
    yield check_coverage("interaction", signal_row, np.exp(truth) if family.has_events else truth)
    yield "noise has an interaction at p < 0.05", noise_row["p_value"] < 0.05, CONSERVATIVE_TEST


def check_siblings(family: OutcomeFamily, rng: np.random.Generator) -> Observations:
    families = np.arange(900) // 3
    score, noise = (rng.standard_normal((2, 300))[:, families] + rng.standard_normal((2, 900))) / 2**0.5
    # A shared residual would attenuate a marginal odds ratio, so only the quantitative trait has one.
    residual = 0 if family.has_events else rng.standard_normal(300)[families]
    means = np.bincount(families, score)[families] / 3
    outcome = simulate_outcome(family, 0.3 * score + 0.3 * means + residual, rng)
    subset = create_subset(outcome, {"signal": score, "noise": noise}, families=families)
    within, between, _ = estimate_family_effects(subset, "signal")["metrics"].to_dict("records")
    for row, truth in ((within, 0.3 * score.std(ddof=1)), (between, 0.6 * score.std(ddof=1))):
        yield check_coverage(row["model"], row, np.exp(truth) if family.has_events else truth)
    neg_log10_p = estimate_family_effects(subset, "noise")["metrics"]["estimate"].iloc[-1]
    yield "equal family effects differ", neg_log10_p > -np.log10(0.05), EXACT_TEST


def simulate_baseline_metrics(
    family: OutcomeFamily, sample_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the metrics, by score, metric and model, of a risk that is too high and too extreme."""
    score, noise, clinical = rng.standard_normal((3, sample_count))
    outcome = simulate_outcome(family, 0.7 * clinical + 0.5 * score, rng)
    options = {"baseline_risk": expit(clinical - 1), "risk_thresholds": THRESHOLDS, "horizon": HORIZON}
    subset = create_subset(outcome, {"signal": score, "noise": noise}, None, None, None, None, **options)
    metrics = concat_tables(evaluate_baseline(subset, seed=1))["metrics"]
    return metrics.set_index(["score", "metric", "model"])


@cache
def compute_true_metrics(family: OutcomeFamily) -> pd.Series:
    return simulate_baseline_metrics(family, 1_000_000, create_random_stream(1, "baseline", family.name))[
        "estimate"
    ]


def check_baseline(family: OutcomeFamily, rng: np.random.Generator) -> Observations:
    truth = compute_true_metrics(family)
    for (score, metric, model), row in simulate_baseline_metrics(family, 2000, rng).to_dict("index").items():
        if score == "signal" and (model == "baseline_incremental" or metric == "observed_expected"):
            yield check_coverage(metric, row, truth[score, metric, model])
        elif model == "baseline_incremental":
            yield f"noise has a positive {metric}", row["ci_low"] > 0, CONSERVATIVE_TEST


DESIGNS: dict[str, Callable[[np.random.Generator], Observations]] = {
    "300 matched pairs": check_matched_pairs,
    **{
        f"{label}, {family.name}": partial(check, family)
        for label, check, families in (
            ("20 strata", check_strata, (QUANTITATIVE, BINARY, SURVIVAL)),
            ("Sampling weights", check_sampling_weights, (QUANTITATIVE, BINARY, SURVIVAL)),
            ("Interaction", check_interaction, (QUANTITATIVE, BINARY, SURVIVAL)),
            ("300 sibships", check_siblings, (QUANTITATIVE, BINARY)),
            ("Baseline risk", check_baseline, (BINARY, SURVIVAL)),
        )
        for family in families
    },
}


def run_design(name: str, *, study_count: int, seed: int) -> pd.DataFrame:
    """Return each check's rate over `study_count` studies, with its accepted range."""
    with threadpool_limits(1):
        rows = [
            (name, check, occurred, *accepted_range)
            for index in range(study_count)
            for check, occurred, accepted_range in DESIGNS[name](create_random_stream(seed, name, index))
        ]
    columns = ["scenario", "check", "value", "low", "high"]
    table = pd.DataFrame(rows, columns=columns)
    return table.groupby(["scenario", "check", "low", "high"], sort=False, as_index=False).mean()[columns]


if __name__ == "__main__":
    for design_name in DESIGNS:
        results = run_design(design_name, study_count=int(sys.argv[1]) if sys.argv[1:] else 2000, seed=1)
        print(results.to_string(index=False, header=False), flush=True)

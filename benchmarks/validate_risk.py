"""Check calibration and absolute risks against the true values of simulated studies.

`make validate` includes these checks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from prsflow.core.arrays import Floats
from prsflow.core.random import create_random_stream
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TraitData
from prsflow.evaluation.risk.analysis import evaluate_risk
from prsflow.evaluation.target import Target
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL
from prsflow.stats.outcomes import Outcome

MAX_STUDY_COUNT = 100
PREVALENCE, LIABILITY_R = 0.05, 0.35
PERCENTILES = np.array([10, 50, 90, 99])
RATIO, COVERAGE, POWER = "ratio", "coverage", "power"
Measurements = Iterator[tuple[str, str, float]]  # The check's type, its name, and its value in one study.


def run_risk_checks(study_count: int, seed: int) -> pd.DataFrame:
    """Return each check's mean over the studies, and its accepted range, which depends on `study_count`."""
    scenarios = {  # By the label of the random stream.
        "oversampled_cases": check_oversampled_cases,
        "competing_deaths": check_competing_deaths,
        "siblings": check_siblings,
        "overfitted_model": check_overfitted_model,
        "misshapen_model": check_misspecified_model,
    }
    values_by_check = defaultdict(list)
    for label, check_scenario in scenarios.items():
        for study_index in range(min(study_count, MAX_STUDY_COUNT)):
            for check_type, name, value in check_scenario(create_random_stream(seed, label, study_index)):
                values_by_check[check_type, name].append(value)
    rows = [
        (name, np.mean(values), *_compute_accepted_range(check_type, values))
        for (check_type, name), values in values_by_check.items()
    ]
    return pd.DataFrame(rows, columns=["check", "value", "low", "high"])


def _compute_accepted_range(check_type: str, values: list[float]) -> tuple[float, float]:
    if check_type == RATIO:
        margin = 0.03 + 3 * np.std(values) / np.sqrt(len(values))
        return 1 - margin, 1 + margin
    rate = 0.95 if check_type == COVERAGE else 0.9
    return rate - 3 * np.sqrt(rate * (1 - rate) / len(values)), 1


def _evaluate_arrays(outcome: Outcome, score, covariates=None, families=None, **options) -> ResultTables:
    indices = np.arange(len(score))
    covariates = np.empty((len(score), 0)) if covariates is None else covariates
    names = tuple(map(str, range(covariates.shape[1])))
    trait = TraitData("trait", indices, outcome, covariates, names, indices if families is None else families)
    return evaluate_risk(Target(trait, {"score": score}, **options), seed=1, threads=1)


def _compute_coverage(rows: pd.DataFrame, truth) -> float:
    return np.mean((rows["ci_low"] <= truth) & (truth <= rows["ci_high"]))


def _get_slope(tables: ResultTables) -> pd.DataFrame:
    return tables["metrics"].query("metric == 'calibration_slope'")


def _compare_with_truth(
    label: str, tables: ResultTables, compute_risk: Callable[[Floats], Floats]
) -> Measurements:
    curve = tables["risk"].set_index("percentile").loc[PERCENTILES]
    truth = compute_risk(ndtri(PERCENTILES / 100))
    for percentile, ratio in (curve["risk"] / truth).items():
        yield RATIO, f"{label}: risk at percentile {percentile} / truth", ratio
    yield COVERAGE, f"{label}: risk intervals cover the truth", _compute_coverage(curve, truth)
    top_risk = compute_risk(ndtri(0.95 + 0.05 * (np.arange(500) + 0.5) / 500)).mean()
    yield RATIO, f"{label}: PPV of the top 5% / truth", tables["top_percent"]["ppv"].iloc[1] / top_risk
    yield COVERAGE, f"{label}: calibration slope covers 1", _compute_coverage(_get_slope(tables), 1)
    bins = tables["calibration"]
    yield RATIO, f"{label}: observed / predicted risk", bins["observed"].mean() / bins["predicted"].mean()


def check_oversampled_cases(rng: np.random.Generator) -> Measurements:
    def compute_risk(score: Floats) -> Floats:
        return ndtr((ndtri(PREVALENCE) + LIABILITY_R * score) / np.sqrt(1 - LIABILITY_R**2))

    score = rng.standard_normal(40_000)
    is_case = rng.random(len(score)) < compute_risk(score)
    indices = np.append(np.flatnonzero(is_case)[:1500], np.flatnonzero(~is_case)[:1500])
    tables = _evaluate_arrays(Outcome(BINARY, 1.0 * is_case[indices]), score[indices], prevalence=PREVALENCE)
    yield from _compare_with_truth("50% cases, prevalence 5%", tables, compute_risk)


def check_competing_deaths(rng: np.random.Generator) -> Measurements:
    def compute_risk(score: Floats) -> Floats:
        hazard = 0.025 * np.exp(0.5 * score)
        return hazard / (hazard + 0.05) * -np.expm1(-8 * (hazard + 0.05))

    score = rng.standard_normal(3000)
    disease, death = rng.exponential(np.exp(-0.5 * score) / 0.025), rng.exponential(20, len(score))
    entry = np.maximum(rng.uniform(-3, 3, len(score)), 0)
    time = np.minimum.reduce([disease, death, rng.uniform(5, 15, len(score))])
    outcome = Outcome(SURVIVAL, 1.0 * (time == disease), time, entry, 1.0 * (time == death))
    tables = _evaluate_arrays(outcome.take(time > entry), score[time > entry], horizon=8)
    yield from _compare_with_truth("Competing deaths, delayed entry", tables, compute_risk)


def check_siblings(rng: np.random.Generator) -> Measurements:
    families = np.arange(1600) // 8
    score, noise = (rng.standard_normal((2, 200))[:, families] + rng.standard_normal((2, 1600))) / 2**0.5
    tables = _evaluate_arrays(Outcome(QUANTITATIVE, 0.4 * score + noise), score, families=families)
    curve = tables["risk"].set_index("percentile").loc[PERCENTILES]
    truth = 0.4 * np.quantile(score, PERCENTILES / 100, method="inverted_cdf")
    yield COVERAGE, "Families of 8: expected value intervals cover the truth", _compute_coverage(curve, truth)
    yield COVERAGE, "Families of 8: calibration slope covers 1", _compute_coverage(_get_slope(tables), 1)


def check_overfitted_model(rng: np.random.Generator) -> Measurements:
    score, noise = rng.standard_normal(300), rng.standard_normal((300, 30))
    tables = _evaluate_arrays(Outcome(BINARY, 1.0 * (rng.random(300) < expit(0.5 * score - 1))), score, noise)
    is_detected = _get_slope(tables)["ci_high"].item() < 1
    yield POWER, "30 useless covariates, 300 people: slope is seen to be below 1", is_detected


def check_misspecified_model(rng: np.random.Generator) -> Measurements:
    score = rng.standard_normal(3000)
    risk = np.where(score > 1, 0.5, 0.08)
    bins = _evaluate_arrays(Outcome(BINARY, 1.0 * (rng.random(3000) < risk)), score)["calibration"]
    is_detected = _compute_coverage(bins, bins["predicted"]) <= 0.7
    yield POWER, "Risk jumps at a threshold: 3 or more bins miss their prediction", is_detected


if __name__ == "__main__":
    print(run_risk_checks(MAX_STUDY_COUNT, seed=1).to_string(index=False, float_format="{:.3f}".format))

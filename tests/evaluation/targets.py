"""Targets for the evaluation tests, and a helper that runs the bootstrap and the evaluation."""

import numpy as np
import pandas as pd

from prsflow.domain.traits import TraitData
from prsflow.evaluation.bootstrap import run_bootstrap
from prsflow.evaluation.suite import evaluate_target
from prsflow.evaluation.target import Target
from prsflow.stats.outcome_families import FAMILIES, get_family
from prsflow.stats.outcomes import Outcome

FAMILY_NAMES = tuple(FAMILIES)
# R's unadjusted estimates for reference/binary.tsv.gz.
DECILE_ODDS_RATIOS = [
    1,
    1.4590237,
    2.0040671,
    2.0204082,
    2.6444509,
    2.7634855,
    3.4086379,
    3.6098901,
    4.6314526,
    6.9877854,
]


def create_target(outcome, covariates, scores, families=None, **options):
    indices = np.arange(len(outcome.value))
    covariates = np.asarray(covariates, float)
    names = tuple(map(str, range(covariates.shape[1])))
    trait = TraitData("trait", indices, outcome, covariates, names, indices if families is None else families)
    return Target(trait, {name: np.asarray(score, float) for name, score in scores.items()}, **options)


def create_table_target(table, family_name, trait, covariates, scores, time=None, entry=None, **options):
    columns = [table[name].to_numpy(float) if name else None for name in (trait, time, entry)]
    outcome = Outcome(get_family(family_name), *columns)
    dummies = pd.get_dummies(table[covariates], drop_first=True)
    return create_target(outcome, dummies, {name: table[name] for name in scores}, **options)


def simulate_data(family_name, sample_count=400, seed=0):
    """Return an outcome, two covariates and a predictive score. Survival has tied times and delayed entry."""
    family, stream = get_family(family_name), np.random.default_rng(seed)
    age, sex, score, noise = stream.normal(size=(4, sample_count))
    covariates, liability = np.column_stack([50 + 10 * age, sex > 0]), 0.3 * age + 0.5 * score + noise
    if not family.has_time:
        return Outcome(family, 1.0 * (liability > 0.5) if family.has_events else liability), covariates, score
    time = np.ceil(20 * np.exp(-liability / 2))
    entry = np.floor(time * stream.random(sample_count) / 2)
    return Outcome(family, 1.0 * (stream.random(sample_count) < 0.6), time, entry), covariates, score


def run_evaluation(target, *, replicate_count=40, job_count=1, threads=1, quantile_count=10):
    options = {"replicate_count": replicate_count, "job_count": job_count, "seed": 1, "threads": threads}
    shards = [run_bootstrap(target, job_index=index, **options) for index in reversed(range(job_count))]
    return evaluate_target(target, shards, quantile_count=quantile_count, threads=threads)


def get_metrics(tables, score, group="all"):
    metrics = tables["metrics"]
    return metrics[(metrics["score"] == score) & (metrics["group"] == group)].set_index(["metric", "model"])


def get_warning_codes(tables):
    return [diagnostic.code for diagnostic in tables.diagnostics if diagnostic.level == "warning"]


def find_diagnostics(tables, code):
    return [diagnostic for diagnostic in tables.diagnostics if diagnostic.code == code]

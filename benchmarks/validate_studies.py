"""Simulated targets with known true values, for the calibration study."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.traits import TraitData
from prsflow.evaluation.target import Target
from prsflow.stats.outcome_families import OutcomeFamily
from prsflow.stats.outcomes import Outcome


@dataclass(frozen=True)
class Scenario:
    """A study design, in which the outcome derives from a liability of variance 1.

    The first covariate explains `covariate_r2` of it and the others nothing, which in a regression is
    equivalent to any division of the effect among them. The scores `signal` and `twin` are equally noisy
    measures of one genetic value, and each explains `score_r2`; `noise` explains nothing. Relatives share
    half the variance of every covariate, score and residual. `prevalence` is the fraction with the disease or
    with an event, and `case_fraction` the fraction of cases after oversampling. With `fold_count`, the only
    score is cross-fitted on null variants. `name` seeds the random streams.
    """

    name: str
    family: OutcomeFamily
    sample_count: int
    covariate_count: int
    score_names: tuple[str, ...] = ("signal", "noise")
    covariate_r2: float = 0.01
    score_r2: float = 0.05
    prevalence: float = 0.3
    case_fraction: float | None = None
    family_sizes: tuple[int, ...] = (1,)
    has_delayed_entry: bool = False
    has_groups: bool = False
    fold_count: int | None = None

    def to_population(self, sample_count: int) -> Scenario:
        """Return the scenario of unrelated samples, without null covariates, that gives the true values."""
        return replace(
            self,
            sample_count=sample_count,
            covariate_count=1,
            score_names=("signal",),
            family_sizes=(1,),
            has_groups=False,
        )


def simulate_target(scenario: Scenario, rng: np.random.Generator) -> Target:
    pool_size = scenario.sample_count
    if scenario.case_fraction is not None:
        pool_size = int(1.5 * scenario.sample_count * scenario.case_fraction / scenario.prevalence)
    families = np.repeat(np.arange(pool_size), np.resize(scenario.family_sizes, pool_size))[:pool_size]
    covariate, genetic, residual = _draw_clustered_normals(rng, families, 3)
    variances = (
        scenario.covariate_r2,
        2 * scenario.score_r2,
        1 - scenario.covariate_r2 - 2 * scenario.score_r2,
    )
    outcome = _simulate_outcome(scenario, np.sqrt(variances) @ [covariate, genetic, residual], rng)
    indices = _select_samples(scenario, outcome, rng)
    families = families[indices]
    null_covariates = _draw_clustered_normals(rng, families, scenario.covariate_count - 1)
    covariates = np.vstack([covariate[indices], null_covariates]).T
    names = tuple(f"covariate{index}" for index in range(scenario.covariate_count))
    trait = TraitData(
        scenario.name, np.arange(len(indices)), outcome.take(indices), covariates, names, families
    )
    if scenario.fold_count:
        folds = 1 + trait.sample_indices % scenario.fold_count
        return Target(trait, {"noise": _fit_null_score(trait.outcome.value, folds, rng)}, folds=folds)
    errors = _draw_clustered_normals(rng, families, len(scenario.score_names))
    scores = {
        name: error + (name != "noise") * genetic[indices]
        for name, error in zip(scenario.score_names, errors, strict=True)
    }
    groups = (
        {"group": rng.choice(["a", "b", "c"], len(indices), p=[0.5, 0.3, 0.2])} if scenario.has_groups else {}
    )
    prevalence = scenario.prevalence if scenario.family.has_controls else None
    return Target(trait, scores, prevalence=prevalence, groups=groups)


def _draw_clustered_normals(rng: np.random.Generator, families: Integers, count: int) -> Floats:
    """Return [count, samples] standard normals with a correlation of 0.5 within families."""
    individual = rng.standard_normal((count, len(families)))
    if (np.diff(families) > 0).all():
        return individual
    return (individual + rng.standard_normal((count, families.max() + 1))[:, families]) / np.sqrt(2)


def _simulate_outcome(scenario: Scenario, liability: Floats, rng: np.random.Generator) -> Outcome:
    family = scenario.family
    if not family.has_events:
        return Outcome(family, liability)
    threshold = -ndtri(scenario.prevalence)
    if not family.has_time:
        return Outcome(family, (liability > threshold).astype(float))
    # Onset is log-normal, so hazards are only approximately proportional, and rounding makes many ties.
    onset, censoring = np.exp((threshold - liability) / 2), rng.uniform(0.7, 1.3, len(liability))
    time = np.ceil(50 * np.minimum(onset, censoring))
    entry = np.minimum(rng.integers(25, size=len(time)), time - 1) if scenario.has_delayed_entry else None
    return Outcome(family, (onset < censoring).astype(float), time, entry)


def _select_samples(scenario: Scenario, outcome: Outcome, rng: np.random.Generator) -> Integers:
    prevalence, case_fraction = scenario.prevalence, scenario.case_fraction
    if case_fraction is None:
        return np.arange(scenario.sample_count)
    control_rate = prevalence / (1 - prevalence) * (1 - case_fraction) / case_fraction
    keep_mask = (outcome.value == 1) | (rng.random(len(outcome.value)) < control_rate)
    return np.flatnonzero(keep_mask)[: scenario.sample_count]


def _fit_null_score(
    values: Floats, folds: Integers, rng: np.random.Generator, variant_count: int = 200
) -> Floats:
    """Return each fold's score, from effects of null variants that are estimated in the other folds."""
    genotypes, score = rng.standard_normal((len(values), variant_count), np.float32), np.empty(len(values))
    for fold in np.unique(folds):
        training_mask = folds != fold
        effects = (values[training_mask] - values[training_mask].mean()) @ genotypes[training_mask]
        score[~training_mask] = genotypes[~training_mask] @ effects
    return score

"""Targets built from arrays."""

from dataclasses import replace

import numpy as np

from prsflow.domain.traits import TraitData
from prsflow.evaluation.risk.analysis import evaluate_risk
from prsflow.evaluation.target import Target


def build_target(outcome, score, covariates=None, families=None, strata=None, sample_weights=None, **options):
    indices = np.arange(len(outcome.value))
    covariates = np.empty((len(indices), 0)) if covariates is None else covariates
    names = tuple(map(str, range(covariates.shape[1])))
    trait = TraitData("trait", indices, outcome, covariates, names, indices if families is None else families)
    trait = replace(trait, strata=strata, sample_weights=sample_weights)
    return Target(trait, score if isinstance(score, dict) else {"prs": score}, **options)


def evaluate_arrays(*arguments, threads=1, **options):
    return evaluate_risk(build_target(*arguments, **options), seed=1, threads=threads)


def get_metric(tables, name, model="full"):
    return tables["metrics"].set_index(["metric", "model"]).loc[name, model]

"""Synthetic result tables in the schemas that the steps pass to the report."""

from collections import defaultdict
from itertools import combinations, pairwise, product

import numpy as np
import pandas as pd

from prsflow.config.study import Study
from prsflow.core.diagnostics import create_info
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.report.results import POOLED_TABLES

TRAITS = {
    "height": {"type": "quantitative"},
    "t2d": {"type": "binary", "prevalence": 0.1},
    "cad": {"type": "survival", "time": "years"},
}
SCORES = {
    "ensemble": {"method": "ensemble"},
    "bayes": {"method": "bayes"},
    "ct": {"method": "clump_threshold"},
    "published": {"weights": "/home/someone/published.txt.gz"},
}
LEVELS = {"all": 2000, "ancestry=north": 1400, "ancestry=south": 593, "ancestry=east": 7}


def create_study(traits=TRAITS, scores=SCORES, **settings):
    defaults = {"genotypes": "cohort.bed", "covariates": ["age", "sex"], "groups": ["ancestry"]}
    return Study(traits=traits, scores=scores, **defaults | settings)


def create_tables(study):
    parts = [_create_trait_tables(study, name).with_labels(trait=name) for name in study.traits]
    return concat_tables([_create_cohort_tables(), *parts])


def replace_metric(tables, metric, /, **values):
    """Return `tables` with the columns `values` replaced in the first score's rows of `metric`."""
    metrics = tables["metrics"].copy()
    row_mask = (metrics["metric"] == metric) & (metrics["score"] == metrics["score"].iloc[0])
    metrics.loc[row_mask, list(values)] = list(values.values())
    return replace_tables(tables, metrics=metrics)


def replace_tables(tables, **replacements):
    return ResultTables(*tables.diagnostics, **tables.to_dict() | replacements)


def drop_tables(tables, names):
    remaining = {name: table for name, table in tables.to_dict().items() if name not in names}
    return ResultTables(*tables.diagnostics, **remaining)


def _build_interval(value, margin, name="estimate"):
    return {name: value, "ci_low": value - margin, "ci_high": value + margin}


def _iter_metrics(trait, gain):
    bases = {
        "quantitative": {"r2": 0.2},
        "binary": {"r2": 0.02, "nagelkerke_r2": 0.04, "auc": 0.64, "auc_corrected": 0.61},
        "survival": {"c_index": 0.66, "c_index_corrected": 0.63},
    }[trait.type] | ({"liability_r2": 0.06} if trait.prevalence else {})
    for metric, base in bases.items():
        values = {"covariates": base, "score": gain, "full": base + gain, "incremental": gain}
        yield from ((metric, model, value) for model, value in values.items())
    yield trait.family.effect_metric, "full", 5 * gain + (trait.family.has_events)
    yield "effect_neg_log10_p", "full", 200 * gain


def _create_trait_tables(study, name):
    trait, rows = study.traits[name], defaultdict(list)
    gains = {score: 0.1234 / (1 + index / 5) for index, score in enumerate(study.get_scores(name))}
    case_fraction = 0.2 if trait.family.has_events else np.nan
    for (score, gain), (group, n) in product(gains.items(), LEVELS.items()):
        for metric, model, value in _iter_metrics(trait, gain):
            record = {"score": score, "group": group, "metric": metric, "model": model}
            record |= _build_interval(value if n > 10 else np.nan, 1 / n**0.5)
            rows["metrics"].append(
                record
                | {
                    "ci_method": "bootstrap" if n > 10 else "too_few",
                    "n": n,
                    "n_cases": np.floor(n * case_fraction),
                }
            )
        if group != "all":
            record = {"score": score, "column": "ancestry", "level": group[9:], "reference": "north", "n": n}
            relative = _build_interval(0.8 if n > 10 else np.nan, 0.2, "relative_accuracy")
            rows["group_tests"].append(record | relative | {"p_heterogeneity": 0.3})
    metric = "c_index" if trait.family.has_time else "liability_r2" if trait.prevalence else "r2"
    for a, b in combinations(gains, 2):
        p = {"p_value": 0.004, "p_adjusted": 0.02}
        record = {"group": "all", "score_a": a, "score_b": b, "metric": metric, "model": "incremental"}
        rows["comparisons"].append(
            record | _build_interval(gains[a] - gains[b], 0.02, "difference") | p | {"test": "bootstrap"}
        )
        rows["added_value"].append({"score": b, "added_to": a} | _build_interval(1.05, 0.1) | p)
    curves = [_create_curve_tables(trait, metric).with_labels(score=score) for score in gains]
    tables = ResultTables(**{table: pd.DataFrame(records) for table, records in rows.items()})
    return concat_tables(
        [
            tables,
            *curves,
            _create_training_tables(),
            create_info("case_coding", "Cases are coded 1."),
            record_exclusion("people", "no value", 12, 9950),
        ]
    )


def _create_curve_tables(trait, metric):
    steps, grid, edges = np.arange(1, 11), np.linspace(0.01, 0.99, 50), np.linspace(-3, 3, 25)
    risk_basis = {"basis": "population" if trait.prevalence else "sample"}
    risk_basis["horizon"] = 10 if trait.family.has_time else np.nan
    bins = {"low": edges[:-1], "high": edges[1:]}
    statuses = {"controls": 0, "cases": 0.6} if trait.family.has_events else {"all": 0}
    frames = {
        "quantiles": [
            {"quantile": steps, "adjusted": adjusted, "n": 200, "n_cases": 40}
            | _build_interval(1.2 ** (steps - 1), steps / 9)
            for adjusted in (False, True)
        ],
        "distributions": [
            bins | {"status": status, "density": np.exp(-((edges[1:] - shift) ** 2) / 2) / 2.5}
            for status, shift in statuses.items()
        ],
        "bootstrap_histogram": [
            {"metric": metric, "model": "incremental", "count": 90 * np.exp(-(edges[1:] ** 2) / 2)}
            | {name: 0.12 + edge / 90 for name, edge in bins.items()}
        ],
        "bootstrap_summary": [{"group": ["all"], "replicates": 1000, "failed": 0}],
        "calibration": [
            {"bin": steps, "n": 200, "predicted": steps / 30}
            | _build_interval(steps / 29, 0.03, "observed")
            | risk_basis
        ],
        "risk": [{"percentile": 100 * grid} | _build_interval(0.05 + grid**3 / 4, 0.02, "risk") | risk_basis],
        "ancestry_accuracy": [
            {"bin": steps, "distance": steps / 4, "n": 200} | _build_interval(0.4 - steps / 50, 0.1)
        ],
        "pc_correlations": [{"pc": steps, "raw": 0.3 / steps**2, "normalised": 0.01}],
    }
    if trait.family.has_events:
        top = np.array([1, 5, 10, 20])
        proportions = dict.fromkeys(["sensitivity", "specificity", "ppv", "npv"], 0.4)
        frames["top_percent"] = [
            {"top_percent": top, "share": top / 100, "n": 20 * top, "n_cases": 10 * top}
            | _build_interval(3, 1, "ratio")
            | proportions
            | risk_basis
        ]
        benefits = {
            "all": 0.1 - grid,
            "none": 0,
            "covariates": 0.1 * (1 - grid) ** 9,
            "full": 0.1 * (1 - grid) ** 5,
        }
        frames["decision"] = [
            {"threshold": grid, "strategy": name, "net_benefit": y} for name, y in benefits.items()
        ]
    if trait.family.has_controls:
        powers = {"covariates": 0.7, "score": 0.6, "full": 0.4}
        frames["roc"] = [
            {"model": name, "false_positive_rate": grid, "true_positive_rate": grid**power}
            for name, power in powers.items()
        ]
    if trait.family.has_time:
        slopes = {"lowest 20%": 0.1, "middle 60%": 0.2, "highest 20%": 0.4}
        frames["survival_curves"] = [
            {"score_group": name, "time": 12 * grid} | _build_interval(slope * grid, grid / 30, "risk")
            for name, slope in slopes.items()
        ]
    frames |= {f"pooled_{name}": frames[name] for name in POOLED_TABLES if name in frames}
    frames["pooled_quantiles"] = [
        frame | {"lowest": steps, "highest": steps} for frame in frames["quantiles"]
    ]
    return ResultTables(
        **{name: pd.concat(map(pd.DataFrame, parts), ignore_index=True) for name, parts in frames.items()}
    )


def _create_training_tables():
    random = np.random.default_rng(1)
    expected = -np.log10(np.linspace(0.001, 1, 200))
    p = np.tile([1e-6, 1e-4, 1e-2, 1], 2)
    tables = {
        "manhattan": {
            "chromosome": np.repeat(np.arange(1, 23), 40).astype(str),
            "position": np.arange(880) % 40,
            "neg_log10_p": random.exponential(1.5, 880),
        },
        "qq": {"expected": expected, "observed": expected**1.3},
        "inflation": {
            "inflation": [1.04],
            "variants": 20000,
            "n": 8000,
            "n_cases": np.nan,
            "hits": 12,
            "model": "fixed",
        },
        "pitfalls": {
            "analysis": ["in_sample", "winners_curse", "overlap", "held_out"],
            "r2": [0.14, 0.05, 0.16, 0.01],
            "expected_under_null": [0.1, 0.01, 0.09, 0.001],
            "n": 2000,
            "variants": 1000,
        },
        "threshold_search": {
            "score": "ct",
            "r2": np.repeat([0.1, 0.5], 4),
            "p": p,
            "variants": 120,
            "tuning_r2": random.random(8) / 9,
            "chosen": np.arange(8) == 2,
        },
        "bayes_fits": {
            "score": ["bayes"],
            "fit": "summary",
            "heritability": 0.4,
            "polygenicity": 0.02,
            "expected_r2": np.nan,
        },
        "ensemble": {
            "score": "ensemble",
            "candidate": ["bayes", "ct"],
            "coefficient": [0.3, 0],
            "tuning_r2": 0.1,
        },
        "sets": {
            "set": ["discovery", "tuning", "target"],
            "n": [7000, 1000, 2000],
            "n_cases": np.nan,
            "families": 900,
        },
    }
    return ResultTables(**{name: pd.DataFrame(columns) for name, columns in tables.items()})


def _create_cohort_tables():
    x, y = (axis.ravel() for axis in np.mgrid[:8, :6])
    tables = {
        "pc_variance": pd.DataFrame({"pc": range(1, 11), "variance_share": 0.02 / np.arange(1, 11) ** 2}),
        "pc_density": pd.DataFrame(
            {"x_pc": 1, "y_pc": 2, "x": x, "y": y, "width": 1, "height": 1, "count": 10 + x * y}
        ),
        "kinship_histogram": pd.DataFrame([*pairwise([0.05, 0.1, 0.2, 0.3])], columns=["low", "high"]).assign(
            pairs=30
        ),
        "coverage": pd.DataFrame(
            {
                "score": ["published"],
                "kind": "weights",
                "file_format": "PGS Catalog",
                "effect_allele": "effect_allele",
                "variants": 500,
                "matched": 490,
                "count_share": 0.98,
                "weight_share": 0.97,
            }
        ),
    }
    steps = [
        record_exclusion("people", "in the genotypes", 0, 10000),
        record_exclusion("variants", "too rare", 80, 19920),
    ]
    return concat_tables(
        [
            ResultTables(**tables),
            *steps,
            create_info(
                "id_column", "Read {path} with `IID` as the ID.", path="/home/someone/phenotypes.tsv"
            ),
        ]
    )

"""Random-effects meta-analysis of finished studies, from their tables/metrics.tsv alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import chdtrc, expit, logit

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError
from prsflow.evaluation.inference import NORMAL_QUANTILE
from prsflow.io.tables.cells import parse_numbers
from prsflow.io.tables.reading import read_text_table
from prsflow.stats.outcome_families import FAMILIES

KEYS = ["trait", "score", "metric", "model"]
COLUMNS = [*KEYS, "estimate", "ci_low", "ci_high", "tau2", "i2", "p_heterogeneity", "cohorts"]
EFFECT_METRICS = [family.effect_metric for family in FAMILIES.values()]
_INTERVAL = ["estimate", "ci_low", "ci_high"]


@dataclass(frozen=True)
class Scale:
    """A transformation under which a metric's estimates are nearly normal.

    `convert_error(estimate, standard_error)` converts the `standard_error` column to this scale.
    """

    name: str
    transform: Callable[[Floats], Floats]
    invert: Callable[[Floats], Floats]
    convert_error: Callable[[Floats, Floats], Floats]


_IDENTITY = Scale("original", np.asarray, np.asarray, lambda _, error: error)
_LOG = Scale("log", np.log, np.exp, lambda _, error: error)  # A ratio's standard error is that of its log.
_LOGIT = Scale("logit", logit, expit, lambda estimate, error: error / (estimate * (1 - estimate)))
# The delta method diverges at an R2 of 0, and would discount null cohorts. The interval is used instead.
_FISHER_Z = Scale(
    "Fisher's z",
    lambda r2: np.arctanh(np.sqrt(np.maximum(r2, 0))),
    lambda z: np.tanh(z) ** 2,
    lambda estimate, _: np.nan * estimate,
)
_METRICS_BY_SCALE = {
    _IDENTITY: "beta_per_sd calibration_slope calibration_intercept idi nri nri_events nri_nonevents",
    _LOG: "odds_ratio_per_sd hazard_ratio_per_sd observed_expected",
    _LOGIT: "auc c_index uno_c_index time_auc",
    _FISHER_Z: "r2 liability_r2 nagelkerke_r2 cox_snell_r2",
}
_SCALES = {metric: scale for scale, metrics in _METRICS_BY_SCALE.items() for metric in metrics.split()}


def get_scale(metric: str, model: str) -> Scale | None:
    """Return the scale on which a metric is pooled, or None if it is not comparable between cohorts."""
    scale = _SCALES.get(metric.removesuffix("_corrected"))
    return _IDENTITY if scale is _LOGIT and model.endswith("incremental") else scale


def read_cohorts(directories: Sequence[Path]) -> pd.DataFrame:
    """Return the studies' metrics in their whole target sets, with a column `cohort` that names each."""
    if len(directories) < 2:
        raise InputError("A meta-analysis requires the output directories of at least two studies.")
    names = [directory.resolve().name for directory in directories]
    if len(set(names)) < len(names):
        names = list(map(str, directories))
    tables = [_read_metrics(directory) for directory in directories]
    metrics = pd.concat(tables, keys=range(len(tables)), names=["study"]).reset_index("study")
    metrics = metrics.assign(cohort=np.array(names, object)[metrics["study"]]).reset_index(drop=True)
    effects = metrics[metrics["metric"].isin(EFFECT_METRICS) & (metrics["model"] == "full")]
    # Effects do not depend on the seed, so this also detects a copy or a rerun of a study.
    for _, rows in effects.dropna(subset="estimate").groupby(["trait", *_INTERVAL, "n"], dropna=False):
        if len(indices := rows["study"].unique()) > 1:
            raise InputError(
                f"{directories[indices[0]]} and {directories[indices[1]]} have identical results for trait "
                f"'{rows['trait'].iloc[0]}', so they are the same study. Remove one of them."
            )
    for trait, rows in effects.groupby("trait"):
        if len(types := rows.drop_duplicates("metric")) > 1:
            studies = " and ".join(f"{row.metric} in {row.cohort}" for row in types.itertuples())
            raise InputError(
                f"Trait '{trait}' has different types: its effect is {studies}. Rename one trait."
            )
    return metrics.drop(columns="study")


def _read_metrics(directory: Path) -> pd.DataFrame:
    path = directory / "tables/metrics.tsv"
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name the `output` directory of a finished study.")
    table = read_text_table(path)
    if missing_columns := [name for name in (*KEYS, "group", *_INTERVAL, "n") if name not in table]:
        raise InputError(f"{path} lacks the columns {missing_columns}. Name a study that prsflow wrote.")
    table = table[table["group"] == "all"]
    numbers = {  # Release 0.1.0 wrote no `standard_error`.
        name: parse_numbers(table[name], f"{path}, column {name}", ".") if name in table else np.nan
        for name in (*_INTERVAL, "n", "standard_error")
    }
    return table[KEYS].assign(**numbers)


def pool_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """Pool each metric that at least two cohorts have, for the same names of trait and score."""
    effects = metrics[metrics["metric"].isin(EFFECT_METRICS) & (metrics["model"] == "full")]
    null_effects = [float(get_scale(metric, "full") is _LOG) for metric in effects["metric"]]
    reversed_keys = set(
        effects[effects["estimate"] < null_effects].set_index(["trait", "score", "cohort"]).index
    )
    rows = []
    for (trait, score, metric, model), cohorts in metrics.groupby(KEYS, sort=False):
        if (scale := get_scale(str(metric), str(model))) is None or model == "covariates":
            continue
        values, errors = _transform_estimates(cohorts, scale)
        if scale is _FISHER_Z and model in ("score", "incremental", "partial"):
            # R2 is unsigned, so opposite effects would otherwise add up instead of cancelling.
            values *= [-1 if (trait, score, name) in reversed_keys else 1 for name in cohorts["cohort"]]
        valid_mask = np.isfinite(values) & np.isfinite(errors) & (errors > 0)
        if valid_mask.sum() > 1:
            pooled = _pool_estimates(values[valid_mask], errors[valid_mask] ** 2, scale)
            rows.append((trait, score, metric, model, *pooled, valid_mask.sum()))
    if not rows:
        pairs = metrics.drop_duplicates(["cohort", "trait", "score"]).head(12)
        examples = ", ".join(f"{row.trait}.{row.score} in {row.cohort}" for row in pairs.itertuples())
        raise InputError(
            f"No two studies have estimates for the same trait and score; they have {examples or 'none'}. "
            "Use the same names under `traits` and `scores` in every study."
        )
    return pd.DataFrame(rows, columns=COLUMNS)


def _transform_estimates(cohorts: pd.DataFrame, scale: Scale) -> tuple[Floats, Floats]:
    """Return the estimates and standard errors on `scale`. A missing error comes from the 95% interval."""
    with np.errstate(divide="ignore", invalid="ignore"):
        values, lows, highs = scale.transform(cohorts[_INTERVAL].to_numpy(float, copy=True).T)
        errors = scale.convert_error(cohorts["estimate"].to_numpy(), cohorts["standard_error"].to_numpy())
        is_truncated = (lows == 0) & (scale is _FISHER_Z)
        margins = np.where(is_truncated, highs - values, (highs - lows) / 2)
    return values, np.where(np.isnan(errors), margins / NORMAL_QUANTILE, errors)


def _pool_estimates(values: Floats, variances: Floats, scale: Scale) -> tuple[float, ...]:
    """Return the estimate, its Wald interval, tau2, I2 and Cochran's p (DerSimonian and Laird 1986)."""
    from statsmodels.stats.meta_analysis import combine_effects

    with np.errstate(divide="ignore", invalid="ignore"):
        fit = combine_effects(values, variances, method_re="dl")
    # statsmodels does not truncate tau2 at 0, where the model is that of a common effect.
    is_heterogeneous = fit.tau2 > 0
    mean, error = (
        (fit.mean_effect_re, fit.sd_eff_w_re) if is_heterogeneous else (fit.mean_effect_fe, fit.sd_eff_w_fe)
    )
    limits = mean + NORMAL_QUANTILE * error * np.array([-1, 1])
    low, high = np.sort(scale.invert(limits))
    if scale is _FISHER_Z and limits.prod() < 0:
        low = 0.0
    tau2, i2 = (fit.tau2, fit.i2) if is_heterogeneous else (0.0, 0.0)
    return float(scale.invert(mean)), low, high, tau2, i2, chdtrc(fit.df, max(fit.q, 0))

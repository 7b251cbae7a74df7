"""Every metric, as a function of a fitted model and the null model against which it is measured.

To add a metric, write its function, add it to `METRICS`, and list its name in the `metrics` of each
`OutcomeFamily` for which it is defined.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np
from scipy.special import ndtri

from prsflow.core.arrays import Floats
from prsflow.evaluation.nested_models import NestedFits, Summaries
from prsflow.evaluation.target import Target

# "incremental" is the full model's metric minus the covariates'. "partial" has the covariates as its null.
STANDARD_MODELS = ("covariates", "score", "full", "incremental")
ALL_MODELS = (*STANDARD_MODELS, "partial")
INCREMENTAL_MODEL = ("incremental",)
SCORE_MODELS = ("score", "full", "incremental")


class Design(Flag):
    """The departures of a study from a simple random sample."""

    SIMPLE = 0
    WEIGHTED = auto()
    """The likelihood is a pseudo-likelihood, whose differences are not chi-squared."""
    STRATIFIED = auto()
    """The likelihood is conditional, and gives no absolute probability."""
    FIXED_EFFECTS = auto()
    """A linear model has a parameter per stratum, which inflates its likelihood ratios."""
    MATCHED_CONTROLS = auto()
    """The case fraction of every stratum is fixed by design."""

    @classmethod
    def from_target(cls, target: Target) -> Design:
        trait, design = target.trait, cls.SIMPLE
        if trait.sample_weights is not None:
            design |= cls.WEIGHTED
        if trait.strata is not None:
            design |= (
                cls.STRATIFIED if trait.outcome.family.has_events else cls.STRATIFIED | cls.FIXED_EFFECTS
            )
        if target.is_matched and trait.outcome.family.has_controls:
            design |= cls.MATCHED_CONTROLS
        return design


def compute_r2(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    """Return 1 - RSS / null RSS of the linear model."""
    return -np.expm1(2 * (null["linear_log_likelihood"] - fit["linear_log_likelihood"]) / fit["sample_count"])


def compute_cox_snell_r2(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    """Return 1 - exp(2 (null log likelihood - log likelihood) / n) (Cox and Snell 1989)."""
    return -np.expm1(2 * (null["log_likelihood"] - fit["log_likelihood"]) / fit["sample_count"])


def compute_nagelkerke_r2(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    """Return Cox and Snell's R² divided by its maximum (Nagelkerke 1991)."""
    maximum = -np.expm1(2 * null["log_likelihood"] / fit["sample_count"])
    return compute_cox_snell_r2(fit, null, prevalence) / maximum


def compute_liability_r2(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    """Convert the observed R² to the liability scale, correcting for ascertainment (Lee et al. 2012)."""
    case_fraction, threshold = fit["case_count"] / fit["sample_count"], -ndtri(prevalence)
    density = np.exp(-(threshold**2) / 2) / np.sqrt(2 * np.pi)
    mean_shift = density / prevalence * (case_fraction - prevalence) / (1 - prevalence)
    scale = (prevalence * (1 - prevalence) / density) ** 2 / (case_fraction * (1 - case_fraction))
    scaled_r2 = scale * compute_r2(fit, null, prevalence)
    denominator = 1 + scaled_r2 * mean_shift * (mean_shift - threshold)
    return scaled_r2 / np.where(denominator > 0, denominator, np.nan)


def get_concordance(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    return fit["concordance"]


def get_brier_score(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    return fit["brier"]


def compute_aic(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    return 2 * fit["parameter_count"] - 2 * fit["log_likelihood"]


def compute_lrt_chisq(fit: Summaries, null: Summaries, prevalence: float) -> Floats:
    return 2 * (fit["log_likelihood"] - null["log_likelihood"])


@dataclass(frozen=True)
class Metric:
    """A metric, and the `models` for which it is reported.

    `sign_field` marks a metric that adding a score cannot decrease, and names the summary's coefficient that
    signs it. `bounds` apply to a single model, not to a difference. `has_correction` adds optimism-corrected
    rows. Pairs of scores are tested in `compared_models`. The metric is absent under any design in
    `undefined_for`.
    """

    name: str
    function: Callable[[Summaries, Summaries, float], Floats]
    models: tuple[str, ...]
    sign_field: str = ""
    bounds: tuple[float, float] = (0, 1)
    has_correction: bool = True
    compared_models: tuple[str, ...] = ()
    needs_prevalence: bool = False
    undefined_for: Design = Design.SIMPLE

    @np.errstate(all="ignore")
    def compute(self, fits: NestedFits, model: str, prevalence: float | None) -> Floats:
        """Return one value per replicate."""
        values: Floats
        if model == "incremental":
            values = self.compute(fits, "full", prevalence) - self.compute(fits, "covariates", prevalence)
        elif model == "partial":
            values = self.function(fits.full, fits.covariates, prevalence or np.nan)
        else:
            values = self.function(getattr(fits, model), fits.intercept, prevalence or np.nan)
        # Rounding error must not make such a metric negative, nor -0.0.
        return np.maximum(values, 0) + 0.0 if self.sign_field else values


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "r2",
            compute_r2,
            ALL_MODELS,
            "linear_effect",
            compared_models=INCREMENTAL_MODEL,
            undefined_for=Design.MATCHED_CONTROLS,
        ),
        Metric(
            "liability_r2",
            compute_liability_r2,
            ALL_MODELS,
            "linear_effect",
            bounds=(0, np.inf),
            compared_models=INCREMENTAL_MODEL,
            needs_prevalence=True,
            undefined_for=Design.MATCHED_CONTROLS,
        ),
        Metric("cox_snell_r2", compute_cox_snell_r2, ALL_MODELS, "effect", undefined_for=Design.STRATIFIED),
        Metric(
            "nagelkerke_r2",
            compute_nagelkerke_r2,
            ALL_MODELS,
            "effect",
            compared_models=INCREMENTAL_MODEL,
            undefined_for=Design.STRATIFIED,
        ),
        Metric("auc", get_concordance, STANDARD_MODELS, compared_models=SCORE_MODELS),
        Metric("c_index", get_concordance, STANDARD_MODELS, compared_models=SCORE_MODELS),
        Metric("brier", get_brier_score, STANDARD_MODELS, undefined_for=Design.STRATIFIED),
        Metric(
            "aic",
            compute_aic,
            STANDARD_MODELS,
            bounds=(-np.inf, np.inf),
            has_correction=False,
            undefined_for=Design.WEIGHTED | Design.STRATIFIED,
        ),
        Metric(
            "lrt_chisq",
            compute_lrt_chisq,
            ("partial",),
            "effect",
            (0, np.inf),
            has_correction=False,
            undefined_for=Design.WEIGHTED | Design.FIXED_EFFECTS,
        ),
    )
}


def list_metrics(target: Target) -> list[Metric]:
    """Return the metrics of the target's outcome family and design, in the order of the metrics table."""
    design = Design.from_target(target)
    metrics = [
        METRICS[name]
        for name in target.trait.outcome.family.metrics
        if not design & METRICS[name].undefined_for
    ]
    return [metric for metric in metrics if target.prevalence or not metric.needs_prevalence]

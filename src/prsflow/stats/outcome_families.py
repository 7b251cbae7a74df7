"""The trait types, and everything that is known of each without data. It imports no numerical library."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class OutcomeFamily:
    """A trait type. Code branches on these attributes or calls `select`; it never compares names."""

    name: str
    has_events: bool = field(repr=False)
    """The value is 0 or 1, and effects are log ratios."""
    has_controls: bool = field(repr=False)
    """A value of 0 is a control, not a censored observation."""
    has_time: bool = field(repr=False)
    regression_name: str = field(repr=False)
    effect_metric: str = field(repr=False)
    """The metric for the score's effect per SD."""
    discrimination_metric: str = field(repr=False)
    metrics: tuple[str, ...] = field(repr=False)
    """The metrics of the nested models that are defined for this family."""
    case_noun: str = field(repr=False)
    setting_keys: tuple[str, ...] = field(repr=False)
    """The keys of a trait's settings that this family accepts and some other does not."""

    def select[Value](self, **alternatives: Value) -> Value:
        """Return the alternative named for this family. Every family must have exactly one."""
        if alternatives.keys() != FAMILIES.keys():
            raise NotImplementedError(f"Expected a case for each of {[*FAMILIES]}, not {[*alternatives]}.")
        return alternatives[self.name]

    def get_headline_metric(self, has_prevalence: bool, is_matched: bool = False) -> tuple[str, str]:
        """Return the `metric` and the `model` of the row of the metrics table that the headline quotes.

        Matching fixes the case fraction of every set, so a matched case-control study has no R².
        """
        if is_matched and self.has_controls:
            return self.effect_metric, "full"
        return self.select(
            quantitative=("r2", "incremental"),
            binary=("liability_r2" if has_prevalence else "r2", "incremental"),
            survival=(self.effect_metric, "full"),
        )


QUANTITATIVE = OutcomeFamily(
    "quantitative",
    has_events=False,
    has_controls=False,
    has_time=False,
    regression_name="linear",
    effect_metric="beta_per_sd",
    discrimination_metric="r2",
    metrics=("r2", "aic", "lrt_chisq"),
    case_noun="cases",
    setting_keys=("transform",),
)
BINARY = OutcomeFamily(
    "binary",
    has_events=True,
    has_controls=True,
    has_time=False,
    regression_name="logistic",
    effect_metric="odds_ratio_per_sd",
    discrimination_metric="auc",
    metrics=("r2", "liability_r2", "cox_snell_r2", "nagelkerke_r2", "auc", "brier", "aic", "lrt_chisq"),
    case_noun="cases",
    setting_keys=("prevalence", "group_prevalence", "baseline_risk"),
)
SURVIVAL = OutcomeFamily(
    "survival",
    has_events=True,
    has_controls=False,
    has_time=True,
    regression_name="Cox",
    effect_metric="hazard_ratio_per_sd",
    discrimination_metric="c_index",
    metrics=("c_index", "aic", "lrt_chisq"),
    case_noun="events",
    setting_keys=("time", "entry", "competing", "horizon", "exclude_prevalent", "baseline_risk"),
)
FAMILIES = {family.name: family for family in (QUANTITATIVE, BINARY, SURVIVAL)}
FamilyName = Literal["quantitative", "binary", "survival"]


def get_family(name: str) -> OutcomeFamily:
    return FAMILIES[name]

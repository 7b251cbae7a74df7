"""Text formatting of estimates, counts, p-values, lists and metric names."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

NOT_ESTIMATED = "not estimated"
HIDDEN = "hidden"
UNLIMITED = 10**6  # A `max_items` that truncates no list.

METRIC_NAMES = {
    "r2": "R²",
    "liability_r2": "liability R²",
    "nagelkerke_r2": "Nagelkerke R²",
    "cox_snell_r2": "Cox-Snell R²",
    "auc": "AUC",
    "c_index": "C-index",
    "brier": "Brier score",
    "aic": "AIC",
    "beta_per_sd": "effect per SD",
    "odds_ratio_per_sd": "odds ratio per SD",
    "hazard_ratio_per_sd": "hazard ratio per SD",
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
    "uno_c_index": "Uno's C-index",
    "time_auc": "AUC at the horizon",
    "observed_expected": "observed / expected",
    "idi": "IDI",
    "nri": "NRI",
    "nri_events": "NRI, events",
    "nri_nonevents": "NRI, non-events",
}


TRANSFORM_NAMES = {"log": "log", "inverse_normal": "rank-based inverse normal"}


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. Any of the three may be NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    metric: str = ""
    model: str = ""
    ci_method: str = ""

    def __bool__(self) -> bool:
        return math.isfinite(self.value)

    def __str__(self) -> str:
        return f"{self.value_text} ({self.interval})" if self.interval else self.value_text

    @property
    def is_corrected(self) -> bool:
        return self.metric.endswith("_corrected")

    @property
    def label(self) -> str:
        return format_metric(self.metric, self.model)

    @property
    def value_text(self) -> str:
        return self._format_value(self.value) if self else NOT_ESTIMATED

    @property
    def limit_texts(self) -> list[str]:
        has_interval = self and math.isfinite(self.low) and math.isfinite(self.high)
        return [self._format_value(self.low), self._format_value(self.high)] if has_interval else []

    @property
    def interval(self) -> str:
        return " to ".join(self.limit_texts)

    def _format_value(self, value: float) -> str:
        """Format `value` with enough decimals to resolve the interval's width and a tiny magnitude."""
        magnitude = max(abs(bound) for bound in (self.value, self.low, self.high) if math.isfinite(bound))
        decimals = (
            1 if abs(self.value) >= 100 else 2 if magnitude >= 1 or "ratio" in self.metric.split("_") else 3
        )
        if magnitude > 0:
            decimals = max(decimals, 1 - math.floor(math.log10(magnitude)))
        if magnitude > 0 and 1e-4 * magnitude < self.high - self.low < math.inf:
            decimals = max(decimals, -math.floor(math.log10(self.high - self.low)))
        return f"{value:z.{min(decimals, 10)}f}"


def format_metric(metric: str, model: str = "") -> str:
    name = METRIC_NAMES.get(metric.removesuffix("_corrected"), metric)
    return f"{model} {name}" if model in ("incremental", "partial") else name


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_number(value: float) -> str:
    return Estimate(value).value_text


def format_percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return NOT_ESTIMATED
    return f"{100 * fraction:z.{2 if 0 < abs(fraction) < 0.01 else 1}f}%"


def format_count(value: float) -> str:
    return f"{round(value):,}" if math.isfinite(value) else ""


def format_sample_count(count: float) -> str:
    """Format a count of samples, which is NaN if disclosure control has suppressed it."""
    return HIDDEN if math.isnan(count) else format_count(count)


def format_log_p_value(neg_log10_p: float) -> str:
    """Format a p-value from its -log10, so that 1e-536 does not underflow to 0."""
    if math.isnan(neg_log10_p):
        return "–"
    if math.isinf(neg_log10_p):
        return "<1e-300"
    if neg_log10_p <= 3:
        return f"{10**-neg_log10_p:#.2g}"
    exponent = math.ceil(neg_log10_p)
    mantissa, carry = f"{10 ** (exponent - neg_log10_p):.1e}".split("e")
    return f"{mantissa}e{int(carry) - exponent}"


def format_p_value(p: float) -> str:
    return format_log_p_value(math.inf if p == 0 else -math.log10(p))


def format_list(items: Sequence[str], max_items: int = 6) -> str:
    """Return 'a, b and c', or 'a, b and 4 more' if there are more than `max_items`."""
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_name(name: str) -> str:
    return f"'{name}'"


def format_plural(count: float, noun: str) -> str:
    return f"{format_count(count)} {noun}{'' if count == 1 else 's'}"


def truncate_text(text: str, max_length: int) -> str:
    """Return at most `max_length` printable characters. Cut the middle: names often differ at the end."""
    text = "".join(character if character.isprintable() else " " for character in re.sub(r"\s+", " ", text))
    return (
        text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
    )

"""Figures of absolute risk, calibration and net benefit for the headline score."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prsflow.report.formatting import truncate_text
from prsflow.report.plots import canvas
from prsflow.report.results import TraitResults

STRATEGY_STYLES = {
    "full": ("With the score", canvas.BLUE, "-"),
    "covariates": ("Covariates", canvas.ORANGE, "--"),
    "baseline_plus_score": ("With the score", canvas.BLUE, "-"),
    "baseline_recalibrated": ("Recalibrated", canvas.GREEN, "--"),
    "baseline": ("As given", canvas.ORANGE, "--"),
    "frozen": ("Not refitted", canvas.ORANGE, "-"),
    "all": ("All", canvas.GREY, "-."),
    "none": ("None", canvas.TEXT_COLOR, ":"),
}
BASELINE_MODEL_STYLES = {
    "baseline": ("As given", canvas.ORANGE),
    "baseline_plus_score": ("Refitted with the score", canvas.BLUE),
}
SCORE_GROUP_STYLES = {
    "lowest": (canvas.BLUE, "-"),
    "middle": (canvas.GREY, "--"),
    "highest": (canvas.VERMILION, "-."),
}


def plot_survival_curves(trait: TraitResults) -> Figure:
    label = "Cumulative incidence" if trait.settings.competing else "Risk (1 − Kaplan-Meier)"
    figure, axes = canvas.create_plot(f"Time ({truncate_text(trait.settings.time or '', 40)})", label)
    for name, curve in trait.get_plot_data("survival_curves").groupby("score_group", sort=False):
        color, line_style = SCORE_GROUP_STYLES[str(name).split()[0]]
        canvas.draw_band(axes, curve["time"], curve, color)
        axes.plot(curve["time"], curve["risk"], line_style, marker=".", color=color, label=str(name))
    axes.set_ylim(bottom=0)
    axes.margins(x=0)
    canvas.set_percent_ticks(axes.yaxis)
    canvas.add_legend(axes)
    return figure


def plot_risk(trait: TraitResults) -> Figure:
    table = trait.get_table("risk", score=trait.score)
    label = f"Expected {_describe_quantity(trait, 'risk')}"
    figure, axes = canvas.create_plot(f"Percentile of {truncate_text(trait.score, 30)}", label)
    canvas.draw_band(axes, table["percentile"], table, canvas.BLUE)
    axes.plot(table["percentile"], table["risk"], color=canvas.BLUE)
    axes.set_xlim(0, 100)
    axes.yaxis.grid(True)
    if trait.family.has_events:
        axes.set_ylim(bottom=0)
        canvas.set_percent_ticks(axes.yaxis)
    return figure


def plot_calibration(trait: TraitResults) -> Figure:
    figure, axes = _create_calibration_plot(trait, "calibration")
    table = trait.get_plot_data("calibration")
    canvas.draw_points(axes, table["predicted"], table, "observed", label="Refitted in this sample")
    _finish_calibration_plot(trait, axes)
    return figure


def plot_baseline_calibration(trait: TraitResults) -> Figure:
    figure, axes = _create_calibration_plot(trait, "baseline_calibration")
    for model, (name, color) in BASELINE_MODEL_STYLES.items():
        if len(table := trait.get_plot_data("baseline_calibration", model=model)):
            canvas.draw_points(axes, table["predicted"], table, "observed", color, label=name)
    _finish_calibration_plot(trait, axes)
    return figure


def plot_frozen_calibration(trait: TraitResults) -> Figure:
    figure, axes = _create_calibration_plot(trait, "frozen_calibration")
    frozen = trait.get_plot_data("frozen_calibration")
    canvas.draw_points(axes, frozen["predicted"], frozen, "observed", canvas.ORANGE, label="Not refitted")
    if len(refitted := trait.get_table("pooled_calibration", score=trait.frozen_scores[0])):
        canvas.draw_points(axes, refitted["predicted"], refitted, "observed", label="Refitted in this sample")
    _finish_calibration_plot(trait, axes)
    return figure


def plot_group_calibration(trait: TraitResults, column: str) -> Figure:
    """Plot the first levels of `column`, as many as there are colours."""
    figure, axes = _create_calibration_plot(trait, "group_calibration")
    table = trait.get_plot_data("group_calibration").dropna(subset="observed")
    levels = table[table["group"].str.startswith(f"{column}=")].groupby("group", sort=False)
    for (group, points), color in zip(levels, canvas.SERIES_COLORS, strict=False):
        label = truncate_text(str(group).removeprefix(f"{column}="), 16)
        canvas.draw_points(axes, points["predicted"], points, "observed", color, label=label)
    _finish_calibration_plot(trait, axes, has_legend_above=False)
    return figure


def _create_calibration_plot(trait: TraitResults, table_name: str) -> tuple[Figure, Axes]:
    quantity = _describe_quantity(trait, table_name)
    return canvas.create_plot(f"Predicted {quantity}", f"Observed {quantity}")


def _finish_calibration_plot(trait: TraitResults, axes: Axes, *, has_legend_above: bool = True) -> None:
    axis_limits = [*axes.get_xlim(), *axes.get_ylim()]
    limits = (min(axis_limits), max(axis_limits))
    canvas.draw_reference_line(axes, x=limits[0], y=limits[0])
    axes.set(xlim=limits, ylim=limits)
    if trait.family.has_events:
        canvas.set_percent_ticks(axes.xaxis)
        canvas.set_percent_ticks(axes.yaxis)
    if has_legend_above:
        canvas.add_legend(axes)
    else:
        axes.legend(loc="upper left")


def plot_decision(trait: TraitResults, table_name: str = "decision") -> Figure:
    figure, axes = canvas.create_plot(
        "Risk above which one would act", f"Net benefit per {trait.singular_noun}"
    )
    for strategy, (name, color, line_style) in STRATEGY_STYLES.items():
        # NaN points are not interpolated: a line across a gap can imply a false gain.
        curve = trait.get_plot_data(table_name, strategy=strategy)
        if curve["net_benefit"].count() and (strategy != "covariates" or trait.describe_covariates()):
            marker = "" if strategy in ("all", "none") else "."
            axes.plot(
                curve["threshold"], curve["net_benefit"], line_style, marker=marker, color=color, label=name
            )
    # The treat-all curve falls far below zero, a range that informs no decision.
    max_benefit = trait.get_plot_data(table_name)["net_benefit"].max()
    if max_benefit > 0:
        axes.set_ylim(-0.15 * max_benefit, 1.08 * max_benefit)
    canvas.set_percent_ticks(axes.xaxis)
    if table_name == "decision":
        canvas.add_legend(axes)
    else:  # Five entries do not fit above the axes, and the curves fall away from this corner.
        axes.legend(loc="upper right")
    return figure


def plot_baseline_distributions(trait: TraitResults) -> Figure:
    figure, axes = canvas.create_plot(
        f"Predicted {_describe_quantity(trait, 'baseline_calibration')}", "Density"
    )
    for status, color in (("controls", canvas.BLUE), ("cases", canvas.ORANGE)):
        for model, line_style in (("baseline_recalibrated", "--"), ("baseline_plus_score", "-")):
            table = trait.get_plot_data("baseline_distributions", model=model, status=status)
            label = trait.status_names[status] if line_style == "-" and len(table) else None
            edges, density = table[["low", "high"]].to_numpy(float).ravel(), table["density"].repeat(2)
            axes.plot(edges, density, line_style, color=color, linewidth=1.3, label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    canvas.set_percent_ticks(axes.xaxis)
    canvas.add_legend(axes)
    return figure


def _describe_quantity(trait: TraitResults, table_name: str) -> str:
    if not trait.family.has_events:
        return truncate_text(trait.name, 26)
    horizon = trait.get_rows(table_name, score=trait.get_plotted_score(table_name))[0].horizon
    return f"risk by time {horizon:g}" if math.isfinite(horizon) else "risk"

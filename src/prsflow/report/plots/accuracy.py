"""Figures of predictive accuracy: of the headline score, then forest plots across scores and groups."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from prsflow.report.formatting import Estimate, capitalize_first, format_metric, truncate_text
from prsflow.report.plots import canvas
from prsflow.report.results import TraitResults
from prsflow.report.verdict import classify_evidence

MODEL_STYLES = {
    "full": ("Both", canvas.BLUE, "-"),
    "score": ("Score alone", canvas.ORANGE, "--"),
    "covariates": ("Covariates alone", canvas.GREY, "-."),
}
STATUS_COLORS = {"all": canvas.BLUE, "controls": canvas.BLUE, "cases": canvas.ORANGE}
MAX_LABELED_QUANTILES = 12  # Beyond this, labels such as "11-12" would collide.
MAX_ROWS = 40
PITFALL_NAMES = {
    "in_sample": "In-sample fit",
    "winners_curse": "Winner's curse",
    "overlap": "Overlap",
    "held_out": "Held out",
}


def plot_quantiles(trait: TraitResults) -> Figure:
    label = trait.family.select(
        quantitative=f"Difference in {truncate_text(trait.name, 22)}",
        binary=f"Odds ratio against the {trait.study.quantile_reference}",
        survival=f"Hazard ratio against the {trait.study.quantile_reference}",
    )
    figure, axes = canvas.create_plot(f"Quantile of {truncate_text(trait.score, 26)}, low to high", label)
    table = trait.get_plot_data("quantiles")
    adjusted_mask = table["adjusted"].astype(bool)
    unadjusted, adjusted = table[~adjusted_mask], table[adjusted_mask]
    midpoints = (unadjusted["lowest"] + unadjusted["highest"]).to_numpy() / 2
    if trait.describe_covariates():
        canvas.draw_points(
            axes, midpoints - 0.13, unadjusted, "estimate", canvas.GREY, mfc="white", label="Unadjusted"
        )
        canvas.draw_points(axes, midpoints + 0.13, adjusted, "estimate", label="Adjusted for covariates")
    else:
        canvas.draw_points(axes, midpoints, unadjusted, "estimate")
    axes.xaxis.set_major_locator(MaxNLocator(11, integer=True, steps=[1, 2, 5, 10]))
    if len(unadjusted) < unadjusted["highest"].max() <= MAX_LABELED_QUANTILES:
        spans = zip(unadjusted["lowest"], unadjusted["highest"], strict=True)
        axes.set_xticks(midpoints, [f"{low}–{high}" if low < high else str(low) for low, high in spans])
    canvas.draw_reference_line(axes, y=trait.null_effect)
    if trait.null_effect == 1:
        canvas.set_ratio_scale(axes, "y")
    canvas.add_legend(axes)
    return figure


def plot_roc(trait: TraitResults) -> Figure:
    figure, axes = canvas.create_plot(
        "False positive rate (1 − specificity)", "True positive rate (sensitivity)"
    )
    for model in MODEL_STYLES if trait.describe_covariates() else ["score"]:
        name, color, line_style = MODEL_STYLES[model]
        curve = trait.get_plot_data("roc", model=model)
        axes.plot(
            curve["false_positive_rate"], curve["true_positive_rate"], line_style, color=color, label=name
        )
    canvas.draw_reference_line(axes, x=0, y=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.005))
    canvas.add_legend(axes)
    return figure


def plot_distributions(trait: TraitResults) -> Figure:
    figure, axes = canvas.create_plot(f"{truncate_text(trait.score, 30)} (SD from the mean)", "Density")
    names = trait.status_names
    for status in trait.plotted_statuses:
        table = trait.get_table("distributions", score=trait.score, status=status)
        canvas.draw_histogram(axes, table, "density", STATUS_COLORS[status], alpha=0.55, label=names[status])
    axes.set_ylim(bottom=0)
    if len(trait.plotted_statuses) > 1:
        canvas.add_legend(axes)
    return figure


def plot_bootstrap_histogram(trait: TraitResults) -> Figure:
    table = trait.get_table("bootstrap_histogram", score=trait.score)
    metric, model = table["metric"].iloc[0], table["model"].iloc[0]
    figure, axes = canvas.create_plot(capitalize_first(format_metric(metric, model)), "Replicates")
    canvas.draw_histogram(
        axes, table[(table["metric"] == metric) & (table["model"] == model)], "count", canvas.SKY
    )
    estimate = trait.get_estimate(metric, model, as_fitted=True)
    x_transform = axes.get_xaxis_transform()
    axes.plot([estimate.value] * 2, [0, 1], color=canvas.TEXT_COLOR, transform=x_transform, label="Estimate")
    limits = canvas.build_whiskers([estimate.low, estimate.high], [0, 0], [1, 1])
    axes.plot(
        *limits, "--", color=canvas.TEXT_COLOR, linewidth=1, transform=x_transform, label="95% interval"
    )
    axes.set_ylim(bottom=0)
    canvas.add_legend(axes)
    return figure


def plot_ancestry_accuracy(trait: TraitResults) -> Figure:
    table = trait.get_table("ancestry_accuracy", score=trait.score)
    figure, axes = canvas.create_plot("Genetic distance, on the PCs", "Partial correlation with the trait")
    canvas.draw_points(axes, table["distance"], table, "estimate")
    canvas.draw_reference_line(axes, y=0)
    return figure


def plot_pc_correlations(trait: TraitResults) -> Figure:
    table = trait.get_table("pc_correlations", score=trait.score)
    figure, axes = canvas.create_plot("Principal component", "Correlation with the score")
    pcs = np.arange(1, len(table) + 1)
    axes.plot(*canvas.build_whiskers(pcs, np.zeros(len(pcs)), table["raw"]), color=canvas.ORANGE)
    axes.plot(pcs, table["raw"], "s", color=canvas.ORANGE, label="Raw")
    axes.plot(pcs, table["normalised"], "o", color=canvas.BLUE, label="Normalised for ancestry")
    canvas.draw_reference_line(axes, y=0)
    y_limit = max(0.2, *np.abs(axes.get_ylim()))
    axes.set(xlim=(0.4, len(pcs) + 0.6), ylim=(-y_limit, y_limit))
    axes.xaxis.set_major_locator(MaxNLocator(11, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.add_legend(axes)
    return figure


def plot_scores(trait: TraitResults) -> Figure:
    rows = [(name, trait.get_headline(name)) for name in trait.scores]
    reversed_indices = [
        index
        for index, name in enumerate(trait.scores[:MAX_ROWS])
        if classify_evidence(trait, name) == "reversed"
    ]
    figure, axes = create_forest_plot(rows, trait.get_headline().label, trait.null_headline)
    if reversed_indices:
        values = [rows[index][1].value for index in reversed_indices]
        axes.plot(
            values, reversed_indices, "X", color=canvas.VERMILION, markersize=9, label="Wrong direction"
        )
        canvas.add_legend(axes)
    return figure


def plot_differences(trait: TraitResults) -> Figure:
    rows = [(row.score_b, Estimate(row.difference, row.ci_low, row.ci_high)) for row in trait.differences]
    first_row = trait.differences[0]
    label = (
        f"{format_metric(first_row.metric, first_row.model)}: {truncate_text(trait.score, 14)} "
        "minus the other"
    )
    return create_forest_plot(rows, label, 0)[0]


def plot_groups(trait: TraitResults) -> Figure:
    rows = [("All", trait.get_headline())]
    rows += [(trait.format_group(group), trait.get_headline(group=group)) for group in trait.groups]
    return create_forest_plot(rows, trait.get_headline().label, trait.null_headline)[0]


def plot_interaction(trait: TraitResults, covariate: str) -> Figure:
    table = trait.get_table("interaction_curves", score=trait.score, covariate=covariate)
    label = trait.get_effect().label
    if table["value"].isna().all():
        rows = [(row.level, Estimate(row.estimate, row.ci_low, row.ci_high)) for row in table.itertuples()]
        return create_forest_plot(rows, label, trait.null_effect)[0]
    figure, axes = canvas.create_plot(covariate, capitalize_first(label))
    canvas.draw_band(axes, table["value"], table, canvas.BLUE)
    axes.plot(table["value"], table["estimate"], color=canvas.BLUE)
    axes.margins(x=0)
    canvas.draw_reference_line(axes, y=trait.null_effect)
    if trait.null_effect == 1:
        canvas.set_ratio_scale(axes, "y")
    return figure


def plot_pitfalls(trait: TraitResults) -> Figure:
    table = trait.get_table("pitfalls")
    figure, axes = _create_row_plot(
        [PITFALL_NAMES[name] for name in table["analysis"]], "R² that the analysis would claim"
    )
    row_indices = np.arange(len(table))
    colors = [canvas.BLUE if name == "held_out" else canvas.ORANGE for name in table["analysis"]]
    axes.barh(row_indices, table["r2"].fillna(0), height=0.6, color=colors)
    null_marks = canvas.build_whiskers(table["expected_under_null"], row_indices - 0.4, row_indices + 0.4)
    axes.plot(
        *null_marks, color=canvas.TEXT_COLOR, linewidth=2, label="What chance alone gives", clip_on=False
    )
    canvas.add_legend(axes)
    return figure


def _create_row_plot(names: Sequence[str], label: str) -> tuple[Figure, Axes]:
    names = [truncate_text(name, 22) for name in names]
    height = max(2.2, canvas.BOTTOM + canvas.TOP + 0.22 * len(names))
    left = max(canvas.LEFT, 0.2 + max(map(canvas.measure_text_width, names)))
    figure, axes = canvas.create_plot(capitalize_first(label), height=height, left=left)
    axes.set_yticks([])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.spines["left"].set_visible(False)
    axes.xaxis.grid(True)
    for index, name in enumerate(names):  # Plain text is several times cheaper than a tick.
        axes.text(-0.03, index, name, ha="right", va="center", transform=axes.get_yaxis_transform())
    return figure, axes


def create_forest_plot(
    rows: Sequence[tuple[str, Estimate]], label: str, null_value: float
) -> tuple[Figure, Axes]:
    if len(rows) > MAX_ROWS:
        label += f", first {MAX_ROWS} of {len(rows)}"
    names, estimates = zip(*rows[:MAX_ROWS], strict=True)
    figure, axes = _create_row_plot(names, label)
    lows, highs = [estimate.low for estimate in estimates], [estimate.high for estimate in estimates]
    y, x = canvas.build_whiskers(range(len(names)), lows, highs)
    axes.plot(x, y, color=canvas.BLUE, linewidth=1.4)
    axes.plot([estimate.value for estimate in estimates], range(len(names)), "o", color=canvas.BLUE)
    canvas.draw_reference_line(axes, x=null_value)
    axes.update_datalim([(null_value, 0)])
    if null_value == 1:
        canvas.set_ratio_scale(axes, "x")
    for index in (index for index, estimate in enumerate(estimates) if not estimate):
        row_transform = axes.get_yaxis_transform()
        axes.text(
            0.5, index, "not estimated", ha="center", va="center", color=canvas.GREY, transform=row_transform
        )
    return figure, axes

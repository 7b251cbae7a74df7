"""Figures of the GWAS, the C+T threshold search, and the cohort's ancestry and relatedness."""

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from prsflow.report.formatting import truncate_text
from prsflow.report.plots import canvas
from prsflow.report.results import StudyResults, TraitResults

GENOME_WIDE_THRESHOLD = -np.log10(5e-8)
LOG_P_LABEL = "−log₁₀ p"


def plot_threshold_search(trait: TraitResults) -> Figure:
    score = trait.get_table("threshold_search")["score"].iloc[0]
    table = trait.get_table("threshold_search", score=score)
    label = f"Threshold for {truncate_text(score, 20)} ({LOG_P_LABEL})"
    figure, axes = canvas.create_plot(label, "R² in the tuning data")
    table = table.assign(threshold=-np.log10(table["p"].astype(float))).sort_values("threshold")
    for index, (r2, line) in enumerate(table.groupby("r2")):
        style = canvas.LINE_STYLES[index % len(canvas.LINE_STYLES)]
        color = canvas.SERIES_COLORS[index % len(canvas.SERIES_COLORS)]
        axes.plot(line["threshold"], line["tuning_r2"], f".{style}", color=color, label=f"r² {r2:g}")
    selected = table[table["chosen"].astype(bool)]
    axes.plot(
        selected["threshold"],
        selected["tuning_r2"],
        "o",
        ms=11,
        mfc="none",
        mec=canvas.TEXT_COLOR,
        label="Chosen",
    )
    canvas.add_legend(axes)
    return figure


def plot_manhattan(trait: TraitResults) -> Figure:
    table = trait.get_table("manhattan")
    has_map = (table["chromosome"] != "0").any()
    figure, axes = canvas.create_plot("Chromosome" if has_map else "Markers, in file order", LOG_P_LABEL)
    extents = table.groupby("chromosome", sort=False, observed=True)["position"].agg(["min", "max"])
    widths = (extents["max"] - extents["min"]).to_numpy(float) + 1
    widths += 0.004 * widths.sum()
    starts = np.cumsum(widths) - widths
    chromosome_indices = extents.index.get_indexer(table["chromosome"])
    x = (
        starts[chromosome_indices]
        + table["position"].to_numpy(float)
        - extents["min"].to_numpy(float)[chromosome_indices]
    )
    y = table["neg_log10_p"].to_numpy(float)
    for parity, color in enumerate((canvas.BLUE, canvas.SKY)):
        parity_mask = chromosome_indices % 2 == parity
        axes.plot(x[parity_mask], y[parity_mask], "o", ms=2.4, mew=0, color=color, rasterized=True)
    canvas.draw_reference_line(axes, y=GENOME_WIDE_THRESHOLD)
    labels = ["unmapped" if name == "0" else truncate_text(str(name), 10) for name in extents.index]
    centers, label_width = starts + widths / 2, 0.02 * max(2.75, *(len(label) + 0.75 for label in labels))
    labeled_indices = _thin_ticks(centers, label_width * widths.sum()) if has_map else []
    axes.set_xticks(centers[labeled_indices], [labels[index] for index in labeled_indices])
    axes.set(
        xlim=(-0.01 * widths.sum(), widths.sum()),
        ylim=(0, max(GENOME_WIDE_THRESHOLD + 1, axes.get_ylim()[1])),
    )
    return figure


def plot_qq(trait: TraitResults) -> Figure:
    table = trait.get_table("qq")
    figure, axes = canvas.create_plot(f"Expected {LOG_P_LABEL}", f"Observed {LOG_P_LABEL}")
    axes.plot(table["expected"], table["observed"], "o", ms=3, mew=0, color=canvas.BLUE, rasterized=True)
    canvas.draw_reference_line(axes, x=0, y=0)
    for row in trait.get_rows("inflation"):
        axes.text(0.04, 0.95, f"λ = {row.inflation:.3f}", transform=axes.transAxes, va="top")
    axes.set(xlim=(0, None), ylim=(0, None))
    return figure


def plot_pc_density(results: StudyResults) -> Figure:
    first_row = results.get_rows("pc_density")[0]
    table = results.get_table("pc_density", x_pc=first_row.x_pc, y_pc=first_row.y_pc)
    figure, axes = canvas.create_plot(
        *(f"PC{str(pc).removeprefix('PC')}" for pc in (first_row.x_pc, first_row.y_pc))
    )
    centers, sizes = table[["x", "y"]].to_numpy(float), table[["width", "height"]].to_numpy(float)
    corners = centers[:, None] + sizes[:, None] * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
    colormap = LinearSegmentedColormap.from_list("density", ["#c6e2f5", canvas.BLUE, "#06283d"])
    density = np.log(table["count"].to_numpy(float) / sizes.prod(axis=1))
    axes.add_collection(PolyCollection(list(corners), array=density, cmap=colormap, linewidths=0))
    axes.autoscale_view()
    return figure


def plot_pc_variance(results: StudyResults) -> Figure:
    fractions = results.get_table("pc_variance")["variance_share"]
    figure, axes = canvas.create_plot("Principal component", "Share of genotype variance")
    axes.plot(np.arange(1, len(fractions) + 1), fractions, "o-", color=canvas.BLUE)
    axes.set(xlim=(0.4, len(fractions) + 0.6), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(11, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.set_percent_ticks(axes.yaxis)
    return figure


def plot_kinship_histogram(results: StudyResults) -> Figure:
    table = results.get_table("kinship_histogram")
    figure, axes = canvas.create_plot("Kinship (KING-robust)", "Pairs per 0.01 of kinship")
    heights = 0.01 * table["pairs"] / (table["high"] - table["low"])  # Sparse bins were joined.
    canvas.draw_histogram(axes, table.assign(height=heights), "height", canvas.BLUE)
    canvas.draw_reference_line(axes, x=results.study.split.max_kinship)
    axes.set(xlim=(0, 0.52), ylim=(0, max(1, axes.get_ylim()[1])))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return figure


def _thin_ticks(positions: np.ndarray, min_distance: float) -> list[int]:
    """Return the indices of `positions` that are at least `min_distance` apart."""
    selected_indices = [0]
    for index, position in enumerate(positions):
        if position - positions[selected_indices[-1]] >= min_distance:
            selected_indices.append(index)
    return selected_indices

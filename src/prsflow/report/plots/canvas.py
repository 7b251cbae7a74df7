"""The shared figure style, drawing primitives and file output.

Margins are fixed and ticks are few, because layout and tick creation dominate matplotlib's run time.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import ArrayLike
from PIL import Image

from prsflow.report.formatting import truncate_text

# The Okabe-Ito palette, which is distinguishable under every type of colour blindness.
BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7"
TEXT_COLOR, GREY, GRID_COLOR = "#22303c", "#75828e", "#e6eaee"
SERIES_COLORS = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE)
LINE_STYLES = ("-", "--", "-.", ":")

# Inches: text stays readable when a figure fills a phone's screen or one column of a journal.
WIDTH, HEIGHT = 4.6, 3.2
LEFT, RIGHT, BOTTOM, TOP = 0.72, 0.18, 0.52, 0.3
MAX_RATIO = 10_000  # A ratio axis clips intervals beyond this.

STYLE = {
    "figure.dpi": 200,
    "font.family": "DejaVu Sans",
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # A score may be named $a$.
    "text.hinting": "no_hinting",
    "axes.edgecolor": GREY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOR,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "lines.linewidth": 1.7,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.1,
    "legend.borderaxespad": 0.1,
    "svg.fonttype": "none",
    "svg.hashsalt": "prsflow",  # Fixed ids, so that the same tables give the same bytes.
}


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply `STYLE` over matplotlib's defaults, ignoring the user's matplotlibrc."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
        # The SVG, which the report shows, stores these characters as text, for the browser's fonts.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield


def measure_text_width(text: str) -> float:
    """Return the width of `text` in inches."""
    return text_to_path.get_text_width_height_descent(text, FontProperties(), ismath=False)[0] / 72


def create_plot(
    x_label: str, y_label: str = "", *, height: float = HEIGHT, left: float = LEFT
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height))
    width_fraction, height_fraction = (WIDTH - left - RIGHT) / WIDTH, (height - BOTTOM - TOP) / height
    axes = figure.add_axes((left / WIDTH, BOTTOM / height, width_fraction, height_fraction))
    axes.set_title("", y=1)  # An explicit `y` skips the automatic title layout.
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    x_label = truncate_text(x_label, 58)
    center = min(left / WIDTH + width_fraction / 2, 1 - (measure_text_width(x_label) / 2 + 0.04) / WIDTH)
    axes.set_xlabel(x_label, verticalalignment="bottom")
    axes.xaxis.set_label_coords(center, 0.05 / height, figure.transFigure)
    axes.set_ylabel(truncate_text(y_label, 38), verticalalignment="top")
    axes.yaxis.set_label_coords(0.04 / WIDTH, BOTTOM / height + height_fraction / 2, figure.transFigure)
    return figure, axes


def add_legend(axes: Axes, column_count: int = 4) -> None:
    """Add the legend above the axes, where it cannot cover data."""
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        axes.legend(handles, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=column_count)


def draw_reference_line(axes: Axes, *, x: float | None = None, y: float | None = None) -> None:
    style: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": (0, (3, 3)), "zorder": 1}
    if x is not None and y is not None:
        axes.axline((x, y), slope=1, **style)
    elif x is not None:
        axes.axvline(x, **style)
    elif y is not None:
        axes.axhline(y, **style)


def build_whiskers(centers: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the cross-axis and value-axis coordinates of all intervals as one NaN-separated line."""
    endpoints = np.column_stack(
        [np.asarray(lows, float), np.asarray(highs, float), np.full(np.shape(lows), np.nan)]
    )
    return np.repeat(np.asarray(centers, float), 3), endpoints.ravel()


def draw_points(
    axes: Axes, x: ArrayLike, table: pd.DataFrame, column: str, color: str = BLUE, **style: Any
) -> None:
    """Plot `table[column]` with the intervals `ci_low` to `ci_high`."""
    axes.plot(*build_whiskers(x, table["ci_low"], table["ci_high"]), color=color, linewidth=1.2)
    axes.plot(x, table[column].to_numpy(float), "o", color=color, **style)


def draw_band(axes: Axes, x: ArrayLike, table: pd.DataFrame, color: str) -> None:
    low, high = table["ci_low"].to_numpy(float), table["ci_high"].to_numpy(float)
    axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def draw_histogram(axes: Axes, table: pd.DataFrame, column: str, color: str, **style: Any) -> None:
    """Draw the bins `low` to `high` as one polygon. Bins that are absent from `table` are gaps."""
    x = np.repeat(table[["low", "high"]].to_numpy(float), 2)
    y = np.outer(table[column].fillna(0), [0, 1, 1, 0]).ravel()
    axes.fill(x, y, color=color, linewidth=0, **style)


def set_percent_ticks(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:.6g}%"))


def set_ratio_scale(axes: Axes, direction: str) -> None:
    """Set a log scale with a few round ticks on axis `direction`, spanning the data already drawn."""
    axis = axes.xaxis if direction == "x" else axes.yaxis
    lowest, highest = axis.get_data_interval()
    lowest, highest = np.clip(lowest, 1 / MAX_RATIO, 0.98), np.clip(highest, 1.02, MAX_RATIO)
    margin = (highest / lowest) ** 0.05
    low, high = lowest / margin, highest * margin
    axes.set(**{f"{direction}lim": (low, high)})
    axes.set(**{f"{direction}scale": "log"})
    ticks: Sequence[float] = list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    if high / low > 4:
        powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
        ticks = list(powers if high / low > 200 else np.outer(powers, [1, 2, 5]).ravel())
    visible_ticks = [tick for tick in ticks if low <= tick <= high]
    visible_ticks = visible_ticks[:: 1 + len(visible_ticks) // 8]
    axis.set_ticks(visible_ticks, [f"{tick:g}" for tick in visible_ticks])
    axis.set_minor_locator(NullLocator())


def save_figure(figure: Figure, stem: Path) -> None:
    raster = FigureCanvasAgg(figure)
    raster.draw()
    pixels = Image.fromarray(np.asarray(raster.buffer_rgba())).convert("RGB")
    pixels.save(f"{stem}.png", compress_level=1, dpi=(figure.dpi, figure.dpi))
    vector = io.StringIO()
    FigureCanvasSVG(figure).print_svg(vector, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # Journals ask for these fonts. They are narrower than the measured font, so the text still fits.
    text = vector.getvalue().replace(
        "font-family: 'DejaVu Sans'", "font-family: Helvetica, Arial, sans-serif"
    )
    Path(f"{stem}.svg").write_text(text, encoding="utf-8")

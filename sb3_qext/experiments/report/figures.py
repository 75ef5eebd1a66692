"""Draws line charts and interval plots with Matplotlib."""

import io
import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from sb3_qext.experiments.report.charts import Chart
from sb3_qext.experiments.report.formatting import replace_unprintable
from sb3_qext.experiments.report.table import Table

TEXT_COLOR = "#1f2937"
_CHART_SIZE = (4.8, 3.1)
_LEGEND_WIDTH_CHARACTERS = 66
# The first seven are Okabe and Ito's, which color-blind readers can distinguish.
_PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#332288"),
    *("#8c564b", "#17becf", "#9467bd", "#7f7f7f", "#d62728", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94", "#dbdb8d"),
)
_REFERENCE_DASHES = ((5, 3), (1, 2), (7, 2, 1, 2), (11, 3), (3, 2, 1, 2, 1, 2), (2, 5))
# Matplotlib types the keys as literals.
_STYLE: dict[Any, object] = {
    # A dollar sign in a name must not start a formula.
    "text.parse_math": False,
    "text.usetex": False,
    # Publishers require real text and TrueType fonts.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "sb3-qext",
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#6b7280",
    "axes.labelcolor": TEXT_COLOR,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.color": "#eceff3",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "legend.frameon": False,
}
# Without a date, the same runs give the same files.
_EMPTY_METADATA = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), itertools.cycle(_PALETTE)))


def select_colors(names: Sequence[str], colors: Mapping[str, str]) -> dict[str, str]:
    """Return the report's ``colors`` for ``names`` if they are all distinct, and otherwise new ones."""
    selected = {name: colors[name] for name in names if name in colors}
    return selected if len(set(selected.values())) == len(names) else assign_colors(names)


def assign_dashes(names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    return dict(zip(names, itertools.cycle(_REFERENCE_DASHES)))


class InlineChartRenderer:
    """Renders charts for the page, which supplies their titles and legends.

    They share one figure, since creating axes and ticks takes most of a small chart's time.
    """

    @matplotlib.rc_context(_STYLE)
    def __init__(self, colors: Mapping[str, str]) -> None:
        self._colors = colors
        self._figure = Figure(figsize=_CHART_SIZE)
        self._axes = self._figure.add_axes((0.15, 0.16, 0.81, 0.81))

    @matplotlib.rc_context(_STYLE)
    def render_svg(self, chart: Chart) -> str:
        for artist in [*self._axes.lines, *self._axes.collections]:
            artist.remove()
        self._axes.relim()
        self._axes.set_autoscale_on(True)
        _draw_chart(self._axes, chart, select_colors(chart.line_names, self._colors))
        # Fixed positions avoid measuring the tick labels.
        self._axes.xaxis.set_label_coords(0.5, -0.12)
        self._axes.yaxis.set_label_coords(-0.135, 0.5)
        document = _serialize_figure(self._figure, "svg").decode()
        return document[document.index("<svg") :]


@matplotlib.rc_context(_STYLE)
def render_chart(chart: Chart, colors: Mapping[str, str], file_format: str) -> bytes:
    """Render with a title, and with the legend below the axes, so that every chart has the same width."""
    figure = Figure(figsize=_CHART_SIZE)
    axes = figure.add_subplot()
    colors = select_colors(chart.line_names, colors)
    _draw_chart(axes, chart, colors)
    axes.set_title(_wrap_label(chart.title, 48))
    handles = [Line2D([], [], color=color, linewidth=2) for color in colors.values()]
    for dashes in assign_dashes(chart.reference_levels).values():
        handles.append(Line2D([], [], color=TEXT_COLOR, linewidth=1, dashes=dashes))
    labels = [_wrap_label(name, 56) for name in (*colors, *chart.reference_levels)]
    column_width = 7 + max(len(line) for label in labels for line in label.split("\n"))
    column_count = max(_LEGEND_WIDTH_CHARACTERS // column_width, 1)
    axes.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.45, -0.19),
        ncols=column_count,
        fontsize=9,
        columnspacing=1.2,
    )
    return _serialize_figure(figure, file_format, bbox_inches="tight")


@matplotlib.rc_context(_STYLE)
def render_intervals(
    table: Table,
    file_format: str,
    *,
    x_label: str,
    colors: Mapping[str, str],
    label_format: str = "{}",
    reference: float | None = None,
    panel_titles: Mapping[int, str] | None = None,
) -> bytes:
    """Render a panel per column of estimates, with a dot per sample.

    :param label_format: Formats a row's cells into its label.
    :param reference: The position of a vertical line.
    :param panel_titles: The columns to draw, by index. The default is every column of estimates.
    """
    titles = panel_titles or {
        column: table.columns[column] if len(table.estimates) > 1 else table.title for column in table.estimates
    }
    labels = [_wrap_label(label_format.format(*row), 40) for row in table.rows]
    row_height = 0.14 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(3.4 if len(titles) == 1 else 1.2 + 1.4 * len(titles), row_height * len(labels)))
    # The axes fill the figure, and the labels extend it when it is saved.
    layout = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.15}
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False, gridspec_kw=layout)[0]
    positions = range(len(labels))
    row_colors = [colors.get(str(row[0]), TEXT_COLOR) for row in table.rows]
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        cells = table.estimates[column]
        if reference is not None:
            axes.axvline(reference, color="#6b7280", linewidth=1)
        lows, highs = [cell.low for cell in cells], [cell.high for cell in cells]
        axes.hlines(positions, lows, highs, color=row_colors, linewidth=7, alpha=0.3)
        axes.scatter([cell.value for cell in cells], positions, color=row_colors, marker="|", s=130, linewidths=2)
        for position, cell in enumerate(cells):
            if cell.samples:
                # Vertical offsets keep equal runs visible.
                offsets = np.linspace(-0.3, 0.3, len(cell.samples) + 2)[1:-1]
                axes.scatter(cell.samples, position + offsets, color=row_colors[position], s=9, linewidths=0)
        axes.set(xlim=table.compute_axis_limits(column, reference), ylim=(len(labels) - 0.5, -0.5))
        axes.set_title(_wrap_label(title, 40))
        axes.xaxis.set_major_locator(MaxNLocator(4 if len(titles) < 3 else 3, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(_format_tick)
        axes.tick_params(axis="y", length=0)
    label_y = -0.32 / figure.get_figheight()
    figure.text(0.5, label_y, _wrap_label(x_label, 64), color=TEXT_COLOR, ha="center", va="top")
    panels[0].set_yticks(positions, labels, color=TEXT_COLOR, fontsize=9)
    return _serialize_figure(figure, file_format, bbox_inches="tight")


def _draw_chart(axes: Axes, chart: Chart, colors: Mapping[str, str]) -> None:
    for line in chart.lines:
        color = colors[line.name]
        axes.plot(
            line.x,
            line.y.value,
            "--" if line.is_dashed else "-",
            color=color,
            linewidth=1.8,
            marker="o" if len(line.x) == 1 else chart.marker,
            markersize=4,
            drawstyle="steps-post" if chart.is_stepped else "default",
        )
        if not np.isnan(line.y.low).all():
            step: Literal["post"] | None = "post" if chart.is_stepped else None
            axes.fill_between(line.x, line.y.low, line.y.high, step=step, color=color, alpha=0.13, linewidth=0)
    x_values = np.concatenate([line.x for line in chart.lines])
    for name, dashes in assign_dashes(chart.reference_levels).items():
        level = chart.reference_levels[name]
        # axhline would not extend the y axis to a level just outside it.
        axes.plot([x_values.min(), x_values.max()], [level, level], color=TEXT_COLOR, linewidth=1, dashes=dashes)
    for axis, set_scale, linear_limit in (
        (axes.xaxis, axes.set_xscale, chart.x_linear_limit),
        (axes.yaxis, axes.set_yscale, chart.y_linear_limit),
    ):
        if linear_limit is None:
            set_scale("linear")
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        else:
            set_scale("symlog", linthresh=linear_limit)
        axis.set_major_formatter(_format_tick)
    x_label = replace_unprintable(chart.x_label) + (" (log scale)" if chart.x_linear_limit else "")
    axes.set(xlabel=x_label, ylabel=chart.y_label, xmargin=0.02)


def _format_tick(value: float, _position: float) -> str:
    text = EngFormatter(sep="")(value) if 1e3 <= abs(value) < 1e12 else f"{round(value, 12):zg}"
    return text.replace("-", "−")


def _wrap_label(text: str, width: int) -> str:
    return "\n".join(
        textwrap.fill(replace_unprintable(line), width, break_on_hyphens=False) for line in text.split("\n")
    )


def _serialize_figure(figure: Figure, file_format: str, bbox_inches: str | None = None) -> bytes:
    buffer = io.BytesIO()
    metadata = _EMPTY_METADATA.get(file_format)
    figure.savefig(buffer, format=file_format, bbox_inches=bbox_inches, dpi=150, metadata=metadata)
    return buffer.getvalue()

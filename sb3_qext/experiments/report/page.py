"""Renders a report as one HTML page, with no script and no external resource."""

import statistics
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sb3_qext.experiments.report import figures
from sb3_qext.experiments.report.content import Report
from sb3_qext.experiments.report.formatting import format_count
from sb3_qext.experiments.report.run_data import Curve
from sb3_qext.experiments.report.run_groups import RunGroup
from sb3_qext.experiments.report.tables import MIN_TASKS_FOR_MEDIAN
from sb3_qext.experiments.report.task_section import MAX_CHART_LINES

# Further tasks get only tables, which bounds the rendering time.
_MAX_CHARTED_TASKS = 100
_MAX_POLYLINE_POINTS = 60


def render_page(report: Report) -> str:
    renderer = figures.InlineChartRenderer(report.colors)
    template = _create_environment().get_template("report.html.jinja")
    return template.render(
        report=report,
        select_colors=partial(figures.select_colors, colors=report.colors),
        render_svg=lambda chart: Markup(renderer.render_svg(chart)),
    )


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sb3_qext.experiments.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(mode=statistics.mode, format_count=format_count)
    environment.globals.update(
        assign_dashes=figures.assign_dashes,
        build_seed_polylines=_build_seed_polylines,
        text_color=figures.TEXT_COLOR,
        max_chart_lines=MAX_CHART_LINES,
        max_charted_tasks=_MAX_CHARTED_TASKS,
        min_tasks_for_median=MIN_TASKS_FOR_MEDIAN,
    )
    return environment


def _build_seed_polylines(groups: Sequence[RunGroup]) -> tuple[float, float, list[list[str]]]:
    """Return the lowest and highest return, and for each group each run's curve as SVG points in a 200 × 100 box."""
    curves = [run.curves["return"] for group in groups for run in group.runs]
    low, high = min(curve.values.min() for curve in curves), max(curve.values.max() for curve in curves)
    last_step = max(curve.steps[-1] for curve in curves) or 1

    def format_points(curve: Curve) -> str:
        indices = np.linspace(0, len(curve.steps) - 1, min(len(curve.steps), _MAX_POLYLINE_POINTS)).round().astype(int)
        # Subsampling must not hide a collapse. The repeated last point makes a single point visible.
        indices = np.append(np.unique([*indices, curve.values.argmin(), curve.values.argmax()]), indices[-1])
        xs, ys = 2 + 196 * curve.steps[indices] / last_step, 98 - 96 * (curve.values[indices] - low) / (high - low or 1)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))

    return low, high, [[format_points(run.curves["return"]) for run in group.runs] for group in groups]

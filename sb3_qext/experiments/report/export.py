"""Writes the page, and the figures and tables for a paper."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.charts import Chart
from sb3_qext.experiments.report.content import Report
from sb3_qext.experiments.report.figures import render_chart, render_intervals
from sb3_qext.experiments.report.page import render_page
from sb3_qext.experiments.report.run_groups import METRICS
from sb3_qext.experiments.report.table import Table
from sb3_qext.experiments.report.tables import build_runs_table
from sb3_qext.files import replace_file_atomically

# Returns a figure's file content in a format such as "pdf".
type Renderer = Callable[[str], bytes]


def write_page(report: Report, path: Path) -> None:
    write_file(path, render_page(report).encode("utf-8", errors="replace"))


def export_report(report: Report, directory: Path) -> None:
    """Write every figure as PDF and SVG, and every table as CSV and LaTeX."""
    for key, render_figure in (build_summary_renderers(report) | build_task_renderers(report)).items():
        for file_format in ("pdf", "svg"):
            write_file(directory / f"{key}.{file_format}", render_figure(file_format))
    for table in list_tables(report):
        # Spreadsheets need the byte order mark to detect UTF-8.
        write_file(directory / f"{table.key}.csv", table.to_csv().encode("utf-8-sig", errors="replace"))
        write_file(directory / f"{table.key}.tex", table.to_latex().encode("utf-8", errors="replace"))


def list_tables(report: Report) -> list[Table]:
    tables = [report.comparison_table, report.pairs_table, report.aggregates_table, report.improvement_table]
    tables += [report.scales_table, report.exclusions_table, build_runs_table(report.aggregator)]
    for section in report.sections:
        tables += [section.results_table, section.comparison_table, section.goal_table, section.references_table]
        tables += [section.bias_table, section.settings_table]
    return [table for table in tables if table.rows]


def build_summary_renderers(report: Report) -> dict[str, Renderer]:
    """Return the figures that cover all tasks, by file stem."""
    renderers = _build_pair_renderer(report, report.comparison_table, f"Difference in mean {report.unit}", 0.0)
    if (table := report.aggregates_table).rows:
        renderers[table.key] = partial(render_intervals, table, x_label=report.unit.capitalize(), colors=report.colors)
    renderers |= _build_pair_renderer(report, report.improvement_table, "Probability of a higher final return", 0.5)
    return renderers | _build_chart_renderers(report, [*report.curves, *report.profiles])


def build_task_renderers(report: Report) -> dict[str, Renderer]:
    """Return the figures of the single tasks, by file stem."""
    renderers: dict[str, Renderer] = {}
    for section in report.sections:
        table, metric = section.results_table, METRICS["final"]
        titles = {table.columns.index(metric): section.task}
        renderers[table.key] = partial(
            render_intervals, table, x_label=metric, colors=report.colors, panel_titles=titles
        )
        x_label = f"Difference in mean return on {section.task}"
        renderers |= _build_pair_renderer(report, section.comparison_table, x_label, 0.0)
        renderers |= _build_chart_renderers(report, [*section.curves, *section.bias_charts])
    return renderers


def _build_pair_renderer(report: Report, table: Table, x_label: str, reference: float) -> dict[str, Renderer]:
    """Plot a table whose rows start with a variant and its baseline. A shared baseline is named once, on the axis."""
    if not table.rows:
        return {}
    label_format = "{}\nvs. {}"
    if len({row[1] for row in table.rows}) == 1:
        label_format, x_label = "{}", f"{x_label} vs. {table.rows[0][1]}"
    renderer = partial(
        render_intervals, table, label_format=label_format, x_label=x_label, colors=report.colors, reference=reference
    )
    return {table.key: renderer}


def _build_chart_renderers(report: Report, charts: Sequence[Chart]) -> dict[str, Renderer]:
    return {chart.key: partial(render_chart, chart, report.colors) for chart in charts}


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file_atomically(path, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error

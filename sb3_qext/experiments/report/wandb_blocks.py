"""Builds the blocks of a W&B Report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import wandb_workspaces.reports.v2 as wr
from wandb_workspaces.reports.v2.interface import PanelTypes

from sb3_qext.experiments.report.content import Report
from sb3_qext.experiments.report.loading import RETURN_COLUMNS
from sb3_qext.experiments.report.run_groups import RunGroup
from sb3_qext.experiments.report.table import Table
from sb3_qext.experiments.report.task_section import TaskSection
from sb3_qext.experiments.report.variants import group_by
from sb3_qext.experiments.report.wandb_merge import PANEL_ID_FIELD, Block, get_grid_items, mark_as_generated

_GRID_WIDTH = 24
_PANEL_HEIGHT = 9
# A grouped plot samples this many runs unless it sets a limit.
_DEFAULT_GROUP_RUNS_LIMIT = 100

type _BlockModel = wr.H1 | wr.H2 | wr.H3 | wr.P | wr.MarkdownBlock | wr.PanelGrid


class Project(NamedTuple):
    entity: str
    name: str


def build_blocks(
    report: Report,
    report_project: Project,
    run_projects: Mapping[str, Project],
    figures_run_id: str,
    figure_keys: Sequence[str],
) -> dict[str, Block]:
    """Return each block under a key that is stable across updates, and stored in ``report.wandb.json``.

    :param run_projects: The project of each run that has a W&B id, by run name.
    """
    blocks = _build_findings_blocks(report)
    blocks |= {
        "aggregates-heading": wr.H1(report.aggregates_table.title),
        "aggregates": wr.MarkdownBlock(report.aggregates_table.to_markdown()),
        "scale": wr.P(" ".join([f"{report.summary}.", report.describe_normalization(), *report.list_pooling_notes()])),
        "figures-heading": wr.H1("Figures"),
        "figures": wr.PanelGrid(
            runsets=[wr.Runset(name="Figures", filters=f"ID in {[figures_run_id]!r}")],
            panels=_arrange_panel_grid([wr.MediaBrowser(media_keys=[key], num_columns=1) for key in figure_keys]),
            hide_run_sets=True,
        ),
        "tasks-heading": wr.H1("Learning curves"),
    }
    run_counts = {}
    for section in report.sections:
        blocks[f"heading of {section.task}"] = wr.H2(section.task)
        groups = section.charted_groups
        if run_sets := [
            run_set for group in groups for run_set in _build_run_sets(group, report_project, run_projects)
        ]:
            panels = _build_curve_panels(section, len(run_sets))
            blocks[f"curves of {section.task}"] = wr.PanelGrid(runsets=run_sets, panels=panels)
            run_counts[f"curves of {section.task}"] = sum(len(group.runs) for group in groups)
        blocks[f"results of {section.task}"] = wr.MarkdownBlock(section.results_table.to_markdown())
        blocks |= _build_table_blocks(f"goal of {section.task}", section.goal_table)
        blocks |= _build_table_blocks(f"references of {section.task}", section.references_table)
    if report.exclusions_table.rows:
        blocks["left-out-heading"] = wr.H1(report.exclusions_table.title)
        blocks["left-out"] = wr.MarkdownBlock(report.exclusions_table.to_markdown())

    serialized = {key: _serialize_block(key, block) for key, block in blocks.items()}
    for key, run_count in run_counts.items():
        for panel in get_grid_items(serialized[key])[PANEL_ID_FIELD]:
            # wandb-workspaces has no argument for this limit.
            panel["config"]["groupRunsLimit"] = max(run_count, _DEFAULT_GROUP_RUNS_LIMIT)
    return serialized


def _build_findings_blocks(report: Report) -> dict[str, _BlockModel]:
    blocks: dict[str, _BlockModel] = {"answer-heading": wr.H1("Findings"), "verdict": wr.P(" ".join(report.findings))}
    if warnings := " ".join(report.list_warnings()):
        blocks["warnings"] = wr.P(warnings)
    if report.seed_advice:
        blocks["seed-advice"] = wr.P(report.seed_advice)
    if report.seed_commands:
        # An indented code block, which unlike a fenced one has no delimiter that its text could close.
        blocks["seed-commands"] = wr.MarkdownBlock("\n".join(f"    {command}" for command in report.seed_commands))
    for section in report.sections:
        blocks |= _build_table_blocks(f"effects on {section.task}", section.comparison_table)
    blocks |= _build_table_blocks("effects", report.comparison_table)
    if report.comparisons:
        blocks["method"] = wr.P(report.describe_method())
    return blocks


def _build_table_blocks(key: str, table: Table) -> dict[str, _BlockModel]:
    return {f"title of {key}": wr.H3(table.title), key: wr.MarkdownBlock(table.to_markdown())} if table.rows else {}


def _build_run_sets(
    group: RunGroup, report_project: Project, run_projects: Mapping[str, Project]
) -> Iterator[wr.Runset]:
    """Runs are selected by id, so that W&B shows exactly those that the tables count."""
    logged_runs = [run for run in group.runs if run.name in run_projects]
    for project, runs in group_by(logged_runs, lambda run: run_projects[run.name]).items():
        # Equivalent commands have different variant names in W&B, and must still form one line.
        shared_key = "variant" if len({run.record.variant for run in runs}) == 1 else "task"
        # Empty names mean the report's own project, which saves a request per run set.
        entity, project_name = ("", "") if project == report_project else project
        run_ids = [run.record.wandb_id for run in runs]
        yield wr.Runset(
            entity, project_name, group.name, filters=f"ID in {run_ids!r}", groupby=[f"config.{shared_key}"]
        )


def _build_curve_panels(section: TaskSection, line_count: int) -> list[PanelTypes]:
    returns = sorted({RETURN_COLUMNS[source] for group in section.groups for source in group.get_results("scored_on")})
    plots = [("Return against steps", "global_step", returns), ("Return against time", "time/train_seconds", returns)]
    if section.bias_table.rows:
        plots.append(("Overestimation", "global_step", ["overestimation/bias"]))
    return _arrange_panel_grid(
        [
            wr.LinePlot(
                title, x, list(y), groupby_aggfunc="mean", groupby_rangefunc="stderr", max_runs_to_show=line_count
            )
            for title, x, y in plots
        ]
    )


def _arrange_panel_grid(panels: Sequence[wr.LinePlot | wr.MediaBrowser]) -> list[PanelTypes]:
    """Lay the panels out in two columns."""
    width = _GRID_WIDTH // 2
    for index, panel in enumerate(panels):
        panel.layout = wr.Layout(x=index % 2 * width, y=index // 2 * _PANEL_HEIGHT, w=width, h=_PANEL_HEIGHT)
    return [*panels]


def _serialize_block(key: str, block: _BlockModel) -> Block:
    serialized = block._to_model().model_dump(mode="json", by_alias=True, exclude_none=True)
    mark_as_generated(key, serialized)
    return serialized

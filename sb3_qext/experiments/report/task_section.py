"""The part of a report that covers one task."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from sb3_qext.experiments.report import charts, tables
from sb3_qext.experiments.report.charts import Chart
from sb3_qext.experiments.report.comparisons import Comparison
from sb3_qext.experiments.report.goals import Goal
from sb3_qext.experiments.report.loading import BIAS_CURVES
from sb3_qext.experiments.report.run_groups import RunGroup, find_bias_trends
from sb3_qext.experiments.report.table import Table
from sb3_qext.experiments.report.variants import find_differing_keys
from sb3_qext.experiments.storage.references import Reference

# More lines cannot be distinguished in one chart. Tables list every variant.
MAX_CHART_LINES = 20


@dataclass(frozen=True)
class TaskSection:
    """The tables and charts of one task.

    :param key: Unique, and valid in a URL and a file name.
    :param references: By display name.
    """

    key: str
    task: str
    groups: list[RunGroup]
    comparisons: list[Comparison]
    goal: Goal | None
    references: dict[str, Reference]

    @cached_property
    def charted_groups(self) -> list[RunGroup]:
        ranking = sorted(self.groups, key=lambda group: -group.scores["final"].mean())
        names = {group.name for group in ranking[:MAX_CHART_LINES]}
        return [group for group in self.groups if group.name in names]

    @cached_property
    def curves(self) -> list[Chart]:
        levels = {name: reference.mean_curve_return for name, reference in self.references.items()}
        if self.goal is not None:
            levels[f"goal ({self.goal.value:,.10g})"] = self.goal.value
        return charts.build_task_curves(self.key, self.task, self.charted_groups, levels)

    @cached_property
    def bias_charts(self) -> list[Chart]:
        trends = enumerate(find_bias_trends(self.groups).items(), start=1)
        bias_charts = [charts.build_trend_chart(f"{self.key}-trend-{number}", *trend) for number, trend in trends]
        if groups := [group for group in self.charted_groups if group.has_curves(*BIAS_CURVES)]:
            bias_charts.append(charts.build_value_chart(self.key, self.task, groups))
        return bias_charts

    @cached_property
    def results_table(self) -> Table:
        return tables.build_results_table(self.key, self.groups)

    @cached_property
    def comparison_table(self) -> Table:
        return tables.build_comparison_table(f"{self.key}-effects", f"On {self.task}", self.comparisons)

    @cached_property
    def goal_table(self) -> Table:
        return tables.build_goal_table(self.key, self.groups, self.goal)

    @cached_property
    def references_table(self) -> Table:
        return tables.build_references_table(self.key, self.references)

    @cached_property
    def bias_table(self) -> Table:
        return tables.build_bias_table(self.key, [group for group in self.groups if group.has_curves(*BIAS_CURVES)])

    @cached_property
    def settings_table(self) -> Table:
        return tables.build_settings_table(self.key, self.groups)

    @cached_property
    def shared_settings(self) -> dict[str, str]:
        differing_keys = find_differing_keys([group.settings for group in self.groups])
        return {key: value for key, value in self.groups[0].settings.items() if key not in differing_keys}

    def list_notes(self) -> Iterator[str]:
        for group in self.groups:
            name = group.name
            if "training" in group.get_results("scored_on"):
                yield f"{name} had evaluation disabled. Its returns are from training episodes, with exploration."
            if truncated_count := group.get_results("final_episodes_cut_short").sum():
                yield f"{name} had {truncated_count} of its final episodes stopped by eval.max_episode_steps."
            was_reset = [any(resume["new_episodes_because"] for resume in run.record.resumes) for run in group.runs]
            if any(was_reset):
                reset_count = sum(was_reset)
                yield f"{name} was resumed in {reset_count} of its runs with a new episode, as its env cannot be saved."
            for stop_reason in ("converged", "diverged"):
                if stopped_count := list(group.get_results("verdict", None)).count(stop_reason):
                    yield f"{name} stopped in {stopped_count} of its runs because the values {stop_reason}."

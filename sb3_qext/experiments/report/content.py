"""The content of a report, computed once for the page, the exported files and W&B."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sb3_qext.experiments.report import charts, figures, tables
from sb3_qext.experiments.report.aggregation import ScoreAggregator
from sb3_qext.experiments.report.comparisons import MAX_TESTED_TASKS, run_comparisons
from sb3_qext.experiments.report.findings import list_findings, recommend_seed_count
from sb3_qext.experiments.report.formatting import format_count, join_phrases, make_slug
from sb3_qext.experiments.report.goals import choose_goals
from sb3_qext.experiments.report.normalization import IDENTITY_SCALE, OBSERVED_SOURCE, choose_scales
from sb3_qext.experiments.report.pairs import find_contrasts
from sb3_qext.experiments.report.run_groups import METRICS, group_runs
from sb3_qext.experiments.report.seed_commands import UNKNOWN_ARGUMENTS, build_seed_commands
from sb3_qext.experiments.report.selection import select_runs
from sb3_qext.experiments.report.task_section import MAX_CHART_LINES, TaskSection
from sb3_qext.experiments.report.variants import find_changed_modules, group_by


class Report:
    """A comparison of the runs under ``directories``. The keyword arguments are the options of ``sb3-qext report``."""

    def __init__(
        self,
        directories: Sequence[Path],
        *,
        reference_file: Path | None = None,
        baseline: str | None = None,
        labels: Sequence[str] = (),
        exclude_patterns: Sequence[str] = (),
        goals: Sequence[str] = (),
    ) -> None:
        selection = select_runs(directories, exclude_patterns=exclude_patterns, label_options=labels, baseline=baseline)
        self.title = " + ".join(dict.fromkeys(directory.resolve().name for directory in directories))
        self.runs, self.excluded_runs, self.baseline = selection.runs, selection.excluded_runs, selection.baseline
        self._reference_file = reference_file
        groups_by_task = group_runs(self.runs)
        self.aggregator = aggregator = ScoreAggregator(groups_by_task, choose_scales(groups_by_task, reference_file))
        self.is_normalized = any(scale != IDENTITY_SCALE for scale in aggregator.scales.values())
        self.unit = "normalized score" if self.is_normalized else "return"
        self.colors = figures.assign_colors(aggregator.groups_by_variant)

        goal_by_task = choose_goals(groups_by_task, goals)
        contrasts = find_contrasts(aggregator, self.baseline)
        self.comparisons = run_comparisons(aggregator, contrasts)
        comparisons_by_task = group_by(self.comparisons, lambda item: None if item.is_pooled else item.tasks[0])
        self.sections = [
            TaskSection(
                key=f"task-{number}-{make_slug(task)}".strip("-"),
                task=task,
                groups=groups,
                comparisons=comparisons_by_task.get(task, []),
                goal=goal_by_task.get(task),
                references={
                    " ".join([reference.name, *reference.overrides]): reference
                    for reference in selection.references
                    if reference.task == groups[0].runs[0].record.task
                },
            )
            for number, (task, groups) in enumerate(groups_by_task.items(), start=1)
        ]

        self.findings = list_findings(self.comparisons, len(groups_by_task))
        seed_count, self.seed_advice = recommend_seed_count(self.comparisons)
        self.seed_commands = build_seed_commands(self.runs, self.excluded_runs, seed_count) if seed_count else []
        if self.seed_commands:
            self.seed_advice += " To add them, run this in the directory where the sweep was launched"
            has_placeholder = any(UNKNOWN_ARGUMENTS in command for command in self.seed_commands)
            self.seed_advice += f", with its arguments in place of {UNKNOWN_ARGUMENTS}:" if has_placeholder else ":"

        pooled_title = "Averaged over tasks" if len(groups_by_task) > 1 else "Differences"
        self.comparison_table = tables.build_comparison_table(
            "effects", pooled_title, comparisons_by_task.get(None, [])
        )
        self.pairs_table = tables.build_pairs_table(aggregator, contrasts)
        self.aggregates_table = tables.build_aggregates_table(aggregator)
        self.improvement_table = tables.build_improvement_table(aggregator, self.comparisons)
        self.scales_table = tables.build_scales_table(aggregator.scales if self.is_normalized else {})
        self.exclusions_table = tables.build_exclusions_table(self.excluded_runs, selection.excluded_references)

        top_variants = set(aggregator.ranking[:MAX_CHART_LINES])
        variants = [variant for variant in aggregator.groups_by_variant if variant in top_variants]
        has_pooled_curves = variants and len(aggregator.pooled_tasks) > 1
        self.curves = charts.build_pooled_curves(aggregator, variants) if has_pooled_curves else []
        self.profiles = (
            [charts.build_profile_chart(aggregator, variants, is_normalized=self.is_normalized)] if variants else []
        )

    @property
    def summary(self) -> str:
        counts = {"finished run": self.runs, "variant": self.aggregator.groups_by_variant, "task": self.sections}
        parts = [format_count(len(items), noun) for noun, items in counts.items()]
        return " · ".join(parts if self.baseline is None else [*parts, f"baseline: {self.baseline}"])

    @property
    def library_versions(self) -> list[tuple[str, str]]:
        return sorted({version for run in self.runs for version in run.record.versions.items()})

    def describe_method(self) -> str:
        text = (
            "Each number is the variant's mean minus the baseline's. The area under the curve is the mean return over "
            "training, so it measures learning speed. Verdicts and p-values come from permutation tests, corrected for "
            f"the {format_count(len(METRICS) * len(self.comparisons), 'test')} here: if no variants differ, at most 5% "
            "of reports call any of them better or worse. Intervals are Welch's at 95%, extended to zero where the "
            "test is inconclusive. There is none with one seed, or where the runs do not vary."
        )
        if len(self.sections) > MAX_TESTED_TASKS:
            text += f" With more than {MAX_TESTED_TASKS} tasks, single tasks are not tested."
        return text

    def describe_normalization(self) -> str:
        if not self.is_normalized:
            return "There is one task, so scores are its returns, not normalized."
        source_counts = Counter(scale.source for scale in self.aggregator.scales.values())
        sources = "; ".join(f"{source} ({format_count(count, 'task')})" for source, count in source_counts.items())
        text = f"A normalized score is (return − low) / (high − low). Low and high come from: {sources}."
        if OBSERVED_SOURCE in source_counts:
            text += (
                " The observed low is the median of the runs' lowest returns, and the observed high is the highest "
                "return, so both change when runs are added. Pass --reference-scores for a fixed scale."
            )
        return text

    def list_warnings(self) -> Iterator[str]:
        """Yield the warnings that limit the validity of the findings."""
        if self.excluded_runs:
            status_counts = Counter(run.status for run in self.excluded_runs)
            statuses = ", ".join(f"{count} {status}" for status, count in status_counts.items())
            yield (
                f"{format_count(len(self.excluded_runs), 'run')} left out ({statuses}). They are in no curve and no "
                "average, so a variant whose bad runs are missing looks better than it is."
            )
        if len({(run.task, run.record.results["scored_on"]) for run in self.runs}) > len(self.sections):
            yield "Some runs are scored on training episodes and others on evaluation, so they are not comparable."
        if self._reference_file is not None:
            scales = self.aggregator.scales
            if tasks := [task for task, scale in scales.items() if scale.source != self._reference_file.name]:
                yield f"{self._reference_file.name} has no row for {join_phrases(tasks)}, so another scale is used."
        if self.baseline is not None:
            variants = self.aggregator.groups_by_variant
            if isolated := [name for name in variants if not self.aggregator.find_common_tasks(name, self.baseline)]:
                yield f"Not compared, for lack of a task in common with the baseline: {join_phrases(isolated)}."
        yield from self._list_code_warnings()

    def _list_code_warnings(self) -> Iterator[str]:
        if modules := find_changed_modules(self.runs):
            yield (
                f"The code of {join_phrases(modules)} differs between runs. On each task, runs of different code are "
                "separate variants, with code.MODULE=HASH in their names. --exclude leaves a variant out."
            )
        if names := [run.name for run in self.runs if any("+" in value for value in run.record.code_hashes.values())]:
            yield f"The code was edited before these runs were resumed: {join_phrases(names)}."
        for variant, runs in group_by(self.runs, lambda run: run.label).items():
            if len({(run.task, bool(run.record.code_hashes)) for run in runs}) > len({run.task for run in runs}):
                yield f"Some runs of {variant} recorded no code hash, so their code may differ from the others'."
            if len(versions := {run.record.versions.get("sb3-qext") for run in runs} - {None}) > 1:
                yield f"{variant} pools runs of sb3-qext {join_phrases(sorted(map(str, versions)))}."

    def list_pooling_notes(self) -> Iterator[str]:
        aggregator = self.aggregator
        if constant := [task for task in aggregator.constant_tasks if task not in aggregator.pooled_tasks]:
            yield f"Not pooled, since every return on them is the same: {', '.join(constant)}."
        if tasks := [task for task in aggregator.groups_by_task if task not in (*aggregator.pooled_tasks, *constant)]:
            yield f"Not pooled here, since some variants have no run on them: {', '.join(tasks)}."
        if variants := [variant for variant in aggregator.groups_by_variant if variant not in aggregator.ranking]:
            yield f"Not pooled here, since they lack a run on some task: {', '.join(variants)}."

"""Builds the tables of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sb3_qext.experiments.report.aggregation import ScoreAggregator
from sb3_qext.experiments.report.comparisons import Comparison
from sb3_qext.experiments.report.formatting import format_count_range
from sb3_qext.experiments.report.goals import Goal, measure_goal_cost
from sb3_qext.experiments.report.normalization import Scale
from sb3_qext.experiments.report.pairs import Contrast
from sb3_qext.experiments.report.run_data import ExcludedRun
from sb3_qext.experiments.report.run_groups import METRICS, RunGroup, find_observed_range
from sb3_qext.experiments.report.statistics import (
    Estimate,
    Statistic,
    compute_iqm,
    compute_mean,
    compute_median,
    estimate_mean,
)
from sb3_qext.experiments.report.table import Cell, Table
from sb3_qext.experiments.report.variants import UNSET, find_differing_keys
from sb3_qext.experiments.storage.references import Reference

# The median of fewer task means equals their mean.
MIN_TASKS_FOR_MEDIAN = 3


def build_comparison_table(key: str, title: str, comparisons: Sequence[Comparison]) -> Table:
    """Each metric has three columns: the difference, the verdict and the evidence. Rows are sorted by difference."""
    columns = ["Variant", "Baseline", "Change", "Tasks", "Seeds"]
    columns += [column for name in METRICS.values() for column in (name, f"{name}: verdict", f"{name}: evidence")]
    rows = []
    for comparison in sorted(comparisons, key=_get_sort_key):
        contrast = comparison.contrast
        row: list[Cell] = [contrast.variant, contrast.baseline, contrast.description]
        row += [len(comparison.tasks), format_count_range(comparison.seed_counts)]
        for result in comparison.results.values():
            row += [result.difference, result.verdict, result.format_evidence()]
        rows.append(row)
    return Table(key, title, columns, rows)


def _get_sort_key(comparison: Comparison) -> list[float]:
    """Single changes to the agent come first, and changes to the env last."""
    pair = comparison.contrast.pairs[0]
    changes_env = all(key.startswith(("env.kwargs.", "eval.")) for key in pair.changes)
    return [
        changes_env,
        not pair.is_single_change,
        *(-result.difference.value for result in comparison.results.values()),
    ]


def build_pairs_table(aggregator: ScoreAggregator, contrasts: Sequence[Contrast]) -> Table:
    """List the pairs of the averaged contrasts. They are not tested, so they have no interval and no verdict."""
    rows: list[list[Cell]] = []
    for pair in (pair for contrast in contrasts if len(contrast.pairs) > 1 for pair in contrast.pairs):
        tasks = aggregator.find_common_tasks(pair.variant, pair.baseline)
        variant_means, baseline_means = (
            np.array([compute_mean(aggregator.get_scores(name, metric, tasks)) for metric in METRICS])
            for name in (pair.variant, pair.baseline)
        )
        rows.append([pair.variant, pair.baseline, *map(Estimate, variant_means - baseline_means)])
    return Table("pairs", "Differences of the individual pairs", ["Variant", "Baseline", *METRICS.values()], rows)


def build_aggregates_table(aggregator: ScoreAggregator) -> Table:
    statistics: dict[str, Statistic] = {"IQM": compute_iqm, "Median": compute_median, "Mean": compute_mean}
    if len(aggregator.pooled_tasks) < MIN_TASKS_FOR_MEDIAN:
        del statistics["Median"]
    rows: list[list[Cell]] = [
        [
            variant,
            format_count_range([len(scores) for scores in aggregator.get_scores(variant, "final")]),
            *(aggregator.estimate_aggregate(statistic, variant, "final") for statistic in statistics.values()),
            aggregator.estimate_aggregate(compute_iqm, variant, "area"),
        ]
        for variant in aggregator.ranking
    ]
    return Table("aggregates", "Aggregate scores", ["Variant", "Seeds", *statistics, "IQM of the area"], rows)


def build_improvement_table(aggregator: ScoreAggregator, comparisons: Sequence[Comparison]) -> Table:
    """An interval excludes 0.5 only if the test of the final return over the same tasks is significant."""
    rows: list[list[Cell]] = []
    for comparison in sorted(comparisons, key=_get_sort_key):
        contrast = comparison.contrast
        pairs = [(pair.variant, pair.baseline) for pair in contrast.pairs]
        if comparison.tasks == aggregator.find_common_tasks(*pairs[0]):
            probability = aggregator.estimate_improvement_probability(pairs)
            if comparison.results["final"].verdict != ("better" if probability.value > 0.5 else "worse"):
                probability = probability.align_interval(0.5, is_significant=False)
            rows.append([contrast.variant, contrast.baseline, probability])
    return Table("improvement", "Probability of improvement", ["Variant", "Baseline", "Probability"], rows)


def build_scales_table(scales: Mapping[str, Scale]) -> Table:
    rows: list[list[Cell]] = [
        [task, Estimate(scale.low), Estimate(scale.high), scale.source] for task, scale in scales.items()
    ]
    # The key is a documented file name.
    return Table("normalisation", "Normalization", ["Task", "Counts as 0", "Counts as 1", "Source"], rows)


def build_results_table(key: str, groups: Sequence[RunGroup]) -> Table:
    bounds = find_observed_range(groups)
    rows: list[list[Cell]] = [
        [
            group.name,
            len(group.runs),
            replace(estimate_mean(group.scores["final"], bounds), samples=tuple(group.scores["final"])),
            Estimate(group.scores["final"].min()),
            Estimate(group.scores["final"].max()),
            estimate_mean(group.scores["area"], bounds),
            Estimate(group.get_results("train_seconds").mean()),
            int(group.get_results("compiled").sum()),
        ]
        for group in groups
    ]
    columns = ["Variant", "Seeds", METRICS["final"], "Worst", "Best", METRICS["area"], "Seconds", "Compiled"]
    return Table(f"{key}-results", "Results", columns, rows)


def build_goal_table(key: str, groups: Sequence[RunGroup], goal: Goal | None) -> Table:
    """The medians count a run that never reached the goal as infinitely slow, so failures cannot lower them."""
    columns = ["Variant", "Seeds", "Reached it", "Ended at or above it", "Median steps", "Median seconds"]
    if goal is None:
        return Table(f"{key}-goal", "", columns, [])
    rows: list[list[Cell]] = []
    for group in groups:
        costs = np.array([measure_goal_cost(run, goal.value) for run in group.runs])
        counts = [len(costs), np.isfinite(costs[:, 0]).sum(), (group.scores["final"] >= goal.value).sum()]
        rows.append([group.name, *map(int, counts), *map(Estimate, np.median(costs, axis=0))])
    return Table(f"{key}-goal", f"Reaching a return of {goal.value:,.10g} ({goal.source})", columns, rows)


def build_references_table(key: str, references: Mapping[str, Reference]) -> Table:
    rows: list[list[Cell]] = [
        [name, len(reference.episode_returns), Estimate(reference.mean_return)]
        for name, reference in references.items()
    ]
    return Table(f"{key}-references", "Reference policies", ["Policy", "Episodes", "Mean return"], rows)


def build_bias_table(key: str, groups: Sequence[RunGroup]) -> Table:
    titles = {"predicted_q": "Final predicted Q", "discounted_return": "Final discounted return", "bias": "Final bias"}
    bounds = {name: find_observed_range(groups, name) for name in titles if groups}
    rows: list[list[Cell]] = [
        [
            group.name,
            *(estimate_mean(group.get_last_values(name), bounds[name]) for name in titles),
            estimate_mean(group.compute_areas("bias"), bounds["bias"]),
        ]
        for group in groups
    ]
    return Table(f"{key}-bias", "Overestimation", ["Variant", *titles.values(), "Mean bias over training"], rows)


def build_settings_table(key: str, groups: Sequence[RunGroup]) -> Table:
    keys = find_differing_keys([group.settings for group in groups])
    rows = [[group.name, *(group.settings.get(key, UNSET) for key in keys)] for group in groups if keys]
    return Table(f"{key}-settings", "Settings that differ", ["Variant", *keys], rows)


def build_runs_table(aggregator: ScoreAggregator) -> Table:
    rows: list[list[Cell]] = [
        [
            task,
            group.name,
            run.record.seed,
            *map(Estimate, (final, area, float(aggregator.scales[task].normalize_returns(final)))),
            run.name,
        ]
        for task, groups in aggregator.groups_by_task.items()
        for group in groups
        for run, final, area in zip(group.runs, group.scores["final"], group.scores["area"], strict=True)
    ]
    return Table("runs", "Runs", ["Task", "Variant", "Seed", *METRICS.values(), "Normalized score", "Directory"], rows)


def build_exclusions_table(runs: Sequence[ExcludedRun], references: Sequence[Reference]) -> Table:
    rows = [[run.name, run.record.variant if run.record else "", run.status, run.reason] for run in runs]
    rows += [
        ["", item.name, "excluded", f"This reference policy on {item.task} matches --exclude."] for item in references
    ]
    return Table("left-out", "Runs left out", ["Directory", "Command", "Status", "Reason"], rows)

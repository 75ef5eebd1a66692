"""Tests every contrast, on each task and over all tasks, as one family of hypotheses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sb3_qext.experiments.report.aggregation import ScoreAggregator
from sb3_qext.experiments.report.hypothesis_tests import ComparisonResult, Sample, Stratum, compare_samples
from sb3_qext.experiments.report.normalization import IDENTITY_SCALE
from sb3_qext.experiments.report.pairs import Contrast
from sb3_qext.experiments.report.run_groups import METRICS, RunGroup
from sb3_qext.experiments.report.statistics import Estimate

# With more tasks, per-task tests would enlarge the family so much that the pooled tests would lose power.
MAX_TESTED_TASKS = 12


@dataclass(frozen=True)
class Comparison:
    """The test results of one contrast, by metric.

    :param is_pooled: Whether it is the mean over ``tasks`` in normalized scores, or one task's difference in returns.
    :param seed_counts: The seed count of each side on each task.
    """

    contrast: Contrast
    tasks: tuple[str, ...]
    is_pooled: bool
    seed_counts: list[int]
    results: dict[str, ComparisonResult]


def run_comparisons(aggregator: ScoreAggregator, contrasts: Sequence[Contrast]) -> list[Comparison]:
    """Return the comparisons in the order of ``contrasts``, with the pooled one first."""
    is_per_task = 1 < len(aggregator.groups_by_task) <= MAX_TESTED_TASKS
    scopes: list[tuple[Contrast, tuple[str, ...], bool]] = []
    for contrast in contrasts:
        variants = [name for pair in contrast.pairs for name in (pair.baseline, pair.variant)]
        pooled_tasks = aggregator.find_common_tasks(*variants)
        if len(pooled_tasks) > 1 or not is_per_task:
            scopes.append((contrast, pooled_tasks, True))
        if is_per_task:
            scopes += [
                (contrast, (task,), False)
                for task in aggregator.groups_by_task
                if all(task in aggregator.groups_by_variant[name] for name in variants)
            ]
    samples = [_build_sample(aggregator, *scope) for scope in scopes]
    comparisons = []
    for (contrast, tasks, is_pooled), sample, results in zip(scopes, samples, compare_samples(samples), strict=True):
        if _has_identical_returns(aggregator, contrast, tasks):
            results = [ComparisonResult(Estimate(0.0), 1.0, "identical")] * len(METRICS)
        results_by_metric = dict(zip(METRICS, results, strict=True))
        comparisons.append(Comparison(contrast, tasks, is_pooled, sample.run_counts, results_by_metric))
    return comparisons


def _build_sample(aggregator: ScoreAggregator, contrast: Contrast, tasks: Sequence[str], is_pooled: bool) -> Sample:
    scales = {task: aggregator.scales[task] if is_pooled else IDENTITY_SCALE for task in tasks}

    def get_scores(variants: Iterable[str], task: str) -> np.ndarray:
        groups = [aggregator.groups_by_variant[variant][task] for variant in variants]
        return scales[task].normalize_returns(_average_by_seed(groups))

    variants, baselines = [pair.variant for pair in contrast.pairs], [pair.baseline for pair in contrast.pairs]
    strata = [Stratum(get_scores(variants, task), get_scores(baselines, task)) for task in tasks]
    ranges = [np.ptp(scales[task].normalize_returns(np.array(aggregator.return_ranges[task]))) for task in tasks]
    return Sample(strata, float(np.mean(ranges)))


def _average_by_seed(groups: Sequence[RunGroup]) -> np.ndarray:
    """Return the mean over ``groups`` with shape ``[metric, seed]``.

    In a grid, the runs of one seed share their initial weights and random numbers, so they count as one sample.
    Deviations from each group's mean are averaged, so that a missing run does not shift its seed.
    """
    all_scores = [np.array([group.scores[metric] for metric in METRICS]) for group in groups]
    if len(groups) == 1:
        return all_scores[0]
    deviations = np.hstack([scores - scores.mean(axis=1, keepdims=True) for scores in all_scores])
    seeds = np.array([run.record.seed for group in groups for run in group.runs])
    seed_means = np.column_stack([deviations[:, seeds == seed].mean(axis=1) for seed in np.unique(seeds)])
    grand_mean = np.mean([scores.mean(axis=1, keepdims=True) for scores in all_scores], axis=0)
    return grand_mean + seed_means - seed_means.mean(axis=1, keepdims=True)


def _has_identical_returns(aggregator: ScoreAggregator, contrast: Contrast, tasks: Sequence[str]) -> bool:
    groups = aggregator.groups_by_variant
    return all(
        groups[pair.variant][task].has_identical_returns(groups[pair.baseline][task])
        for pair in contrast.pairs
        for task in tasks
    )

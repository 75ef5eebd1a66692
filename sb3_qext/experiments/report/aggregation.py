"""The run groups of all tasks on one scale, and the statistics that pool them."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from sb3_qext.experiments.report.normalization import Scale
from sb3_qext.experiments.report.run_groups import METRICS, RunGroup, find_observed_range
from sb3_qext.experiments.report.statistics import (
    Band,
    Bounds,
    Estimate,
    Scores,
    Statistic,
    bootstrap_statistic,
    compute_improvement_probability,
    compute_iqm,
    compute_profile,
)

# For bands and probabilities, which resample many values and decide no verdict.
_REDUCED_RESAMPLE_COUNT = 500


class ScoreAggregator:
    """``groups_by_variant[variant][task]`` exists if that variant has a usable run on that task."""

    def __init__(self, groups_by_task: dict[str, list[RunGroup]], scales: dict[str, Scale]) -> None:
        self.groups_by_task = groups_by_task
        self.scales = scales
        self.return_ranges = {task: find_observed_range(groups) for task, groups in groups_by_task.items()}
        self.groups_by_variant: dict[str, dict[str, RunGroup]] = {}
        for task, groups in groups_by_task.items():
            for group in groups:
                self.groups_by_variant.setdefault(group.name, {})[task] = group

    def find_common_tasks(self, *variants: str) -> tuple[str, ...]:
        """Return the tasks that all ``variants`` have, without ``constant_tasks`` unless no other remains."""
        first, *others = (self.groups_by_variant[variant] for variant in variants)
        tasks = tuple(task for task in first if all(task in other for other in others))
        return tuple(task for task in tasks if task not in self.constant_tasks) or tasks

    @cached_property
    def constant_tasks(self) -> list[str]:
        """The tasks on which all returns are equal. They have no scale, and would dilute the other tasks."""
        return [task for task, scale in self.scales.items() if scale.low == scale.high]

    @cached_property
    def pooled_tasks(self) -> tuple[str, ...]:
        """Aggregates are comparable only over the same tasks. This set keeps the most run groups."""
        variant_counts = Counter(self.find_common_tasks(variant) for variant in self.groups_by_variant)

        def compute_coverage(tasks: tuple[str, ...]) -> tuple[bool, int]:
            variant_count = sum(count for candidate, count in variant_counts.items() if set(tasks) <= set(candidate))
            return bool(tasks) and variant_count > 1, variant_count * len(tasks)

        if not variant_counts:
            return ()
        return max([self.find_common_tasks(*self.groups_by_variant), *variant_counts], key=compute_coverage)

    @cached_property
    def ranking(self) -> list[str]:
        """The variants that ran on all ``pooled_tasks``, by decreasing IQM."""
        variants = [name for name, groups in self.groups_by_variant.items() if set(self.pooled_tasks) <= groups.keys()]
        return sorted(variants, key=lambda name: [-compute_iqm(self.get_scores(name, metric)) for metric in METRICS])

    def get_scores(self, variant: str, metric: str, tasks: Sequence[str] = ()) -> Scores:
        """Return the normalized scores on ``tasks``, by default on ``pooled_tasks``."""
        groups = self.groups_by_variant[variant]
        return [self.scales[task].normalize_returns(groups[task].scores[metric]) for task in tasks or self.pooled_tasks]

    def estimate_aggregate(self, statistic: Statistic, variant: str, metric: str) -> Estimate:
        band = bootstrap_statistic(statistic, self.get_scores(variant, metric), seed=_derive_seed(variant))
        return band.to_estimate(self._compute_bounds(statistic, variant))

    def estimate_improvement_probability(self, pairs: Sequence[tuple[str, str]]) -> Estimate:
        """Estimate the probability that the first variant of a pair has the higher final return, over all ``pairs``."""
        scores, baseline_scores = (
            [task for pair in pairs for task in self.get_scores(pair[side], "final", self.find_common_tasks(*pair))]
            for side in (0, 1)
        )
        return bootstrap_statistic(
            lambda samples: compute_improvement_probability(samples[: len(scores)], samples[len(scores) :]),
            [*scores, *baseline_scores],
            seed=_derive_seed(pairs[0][0]),
            resample_count=_REDUCED_RESAMPLE_COUNT,
        ).to_estimate((0, 1))

    def estimate_profile(self, variant: str, thresholds: np.ndarray) -> Band:
        return bootstrap_statistic(
            partial(compute_profile, thresholds=thresholds),
            self.get_scores(variant, "final"),
            seed=_derive_seed(variant),
            resample_count=_REDUCED_RESAMPLE_COUNT,
        ).clip_intervals((0, 1))

    def estimate_iqm_curve(self, variant: str, steps_by_task: dict[str, np.ndarray]) -> Band:
        """:param steps_by_task: Equally many steps for each of ``pooled_tasks``."""
        groups = self.groups_by_variant[variant]
        scores = [
            self.scales[task].normalize_returns(groups[task].interpolate_curves("return", steps))
            for task, steps in steps_by_task.items()
        ]
        band = bootstrap_statistic(
            compute_iqm, scores, seed=_derive_seed(variant), resample_count=_REDUCED_RESAMPLE_COUNT
        )
        return band.clip_intervals(self._compute_bounds(compute_iqm, variant))

    def _compute_bounds(self, statistic: Statistic, variant: str) -> Bounds:
        """Return ``statistic`` as if every run had its task's lowest observed return, and the highest."""
        groups = self.groups_by_variant[variant]
        extremes = [
            self.scales[task].normalize_returns(np.outer(self.return_ranges[task], np.ones(len(groups[task].runs))))
            for task in self.pooled_tasks
        ]
        low, high = statistic(extremes)
        return low, high


def _derive_seed(variant: str) -> int:
    """Variants are resampled independently, and the same runs always give the same report."""
    return zlib.crc32(variant.encode("utf-8", errors="replace"))

"""A run group holds the runs of one variant on one task, one per seed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3_qext.experiments.report.loading import BIAS_CURVES
from sb3_qext.experiments.report.run_data import Run
from sb3_qext.experiments.report.statistics import Bounds
from sb3_qext.experiments.report.variants import group_by

METRICS = {"final": "Final return", "area": "Area under curve"}
_MAX_CURVE_POINTS = 200

# The run groups that differ only in one numeric setting, by the value of that setting.
type Trend = dict[float, RunGroup]


@dataclass(frozen=True)
class RunGroup:
    """:param name: The label of the variant."""

    name: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, str]:
        return self.runs[0].settings

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """For each of ``METRICS``, a value per run."""
        return {"final": np.array([run.final_return for run in self.runs]), "area": self.compute_areas("return")}

    def get_results(self, key: str, default: object = 0) -> np.ndarray:
        return np.array([run.record.results.get(key, default) for run in self.runs])

    def compute_areas(self, curve_name: str) -> np.ndarray:
        return np.array([run.curves[curve_name].area for run in self.runs])

    def get_last_values(self, curve_name: str) -> np.ndarray:
        return np.array([run.curves[curve_name].values[-1] for run in self.runs])

    def has_curves(self, *curve_names: str) -> bool:
        return all(name in run.curves for run in self.runs for name in curve_names)

    def get_step_range(self, curve_name: str) -> Bounds:
        """Return the first and the last step that all runs cover."""
        curves = [run.curves[curve_name] for run in self.runs]
        return max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)

    def select_steps(self, curve_name: str) -> np.ndarray:
        """Return up to ``_MAX_CURVE_POINTS`` of the logged steps that all runs cover."""
        first_step, last_step = self.get_step_range(curve_name)
        steps = np.unique(np.concatenate([run.curves[curve_name].steps for run in self.runs]))
        steps = steps[(first_step <= steps) & (steps <= last_step)]
        return steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_CURVE_POINTS)).round().astype(int)]

    def interpolate_curves(self, curve_name: str, steps: np.ndarray) -> np.ndarray:
        """Return an array of shape ``[step, run]``."""
        return np.column_stack([run.curves[curve_name].interpolate_values(steps) for run in self.runs])

    def has_identical_returns(self, other: RunGroup) -> bool:
        """Whether the smaller group's seeds are all in the larger one, with equal learning curves and final returns."""
        smaller, larger = sorted((self.runs, other.runs), key=len)
        run_by_seed = {run.record.seed: run for run in larger}
        return all(
            (other_run := run_by_seed.get(run.record.seed)) is not None
            and run.final_return == other_run.final_return
            and np.array_equal(run.curves["return"].steps, other_run.curves["return"].steps)
            and np.array_equal(run.curves["return"].values, other_run.curves["return"].values)
            for run in smaller
        )


def group_runs(runs: Sequence[Run]) -> dict[str, list[RunGroup]]:
    """Return each task's run groups, with the variants in the same order on every task."""
    order = {label: index for index, label in enumerate(dict.fromkeys(run.label for run in runs))}
    groups_by_task = {}
    for task, task_runs in group_by(runs, lambda run: run.task).items():
        runs_by_label = group_by(task_runs, lambda run: run.label)
        groups_by_task[task] = [
            RunGroup(label, runs_by_label[label]) for label in sorted(runs_by_label, key=order.__getitem__)
        ]
    return groups_by_task


def find_observed_range(groups: Iterable[RunGroup], curve_name: str = "return") -> Bounds:
    """Return the lowest and the highest logged value. Returns include the final ones and their episodes.

    An env does not declare its possible returns, so intervals are clipped to those that are known to be possible.
    """
    runs = [run for group in groups for run in group.runs]
    arrays = [run.curves[curve_name].values for run in runs]
    if curve_name == "return":
        arrays += [np.array([run.final_return, *run.episode_returns]) for run in runs]
    values = np.concatenate(arrays)
    return float(values.min()), float(values.max())


def find_bias_trends(groups: Sequence[RunGroup]) -> dict[str, dict[str, Trend]]:
    """For each swept numeric setting, return its trends by the variant name without that setting."""
    candidates: dict[str, dict[str, Trend]] = defaultdict(lambda: defaultdict(dict))
    for group in groups:
        run = group.runs[0]
        for override in run.record.overrides if group.has_curves(*BIAS_CURVES) else ():
            key = override.partition("=")[0]
            with suppress(KeyError, ValueError):
                value = float(group.settings[key])
                candidates[key][f"{run.variant} ".replace(f" {override} ", " ").strip()][value] = group
    return {
        key: trends
        for key, all_trends in candidates.items()
        if (trends := {name: trend for name, trend in all_trends.items() if len(trend) > 1})
    }

"""The goal return of each task, and when the runs reached it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.name_matching import build_unknown_name_error
from sb3_qext.experiments.report.normalization import canonicalize_name, list_task_aliases
from sb3_qext.experiments.report.run_data import Run
from sb3_qext.experiments.report.run_groups import RunGroup


class Goal(NamedTuple):
    value: float
    source: str


class GoalCost(NamedTuple):
    """The training that a run needed to reach a goal. Both are infinite if it never did."""

    steps: float
    seconds: float


def choose_goals(groups_by_task: Mapping[str, Sequence[RunGroup]], options: Sequence[str]) -> dict[str, Goal]:
    """Return the goal of each task that has one: from ``TASK=RETURN``, else ``RETURN``, else ``reward_threshold``."""
    goals = {}
    for task, groups in groups_by_task.items():
        all_results = [run.record.results for group in groups for run in group.runs]
        thresholds = {results["reward_threshold"] for results in all_results if "reward_threshold" in results}
        if len(thresholds) == 1:
            goals[task] = Goal(float(thresholds.pop()), "the env's reward_threshold")
    for option in sorted(options, key=lambda option: "=" in option):
        name, separator, text = option.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UsageError(f"--goal expects RETURN or TASK=RETURN with a finite number, got {option!r}.")
        tasks = [
            task
            for task, groups in groups_by_task.items()
            if not separator or canonicalize_name(name) in list_task_aliases(task, groups[0])
        ]
        if separator and not tasks:
            raise build_unknown_name_error("--goal", name, "task", groups_by_task)
        goals |= dict.fromkeys(tasks, Goal(value, "--goal"))
    return goals


def measure_goal_cost(run: Run, goal: float) -> GoalCost:
    """Return the cost of the first point of the learning curve at or above ``goal``. NaN seconds were not logged.

    The evaluation at step 0 is ignored, since it measures the untrained policy.
    """
    returns, clock = run.curves["return"], run.curves.get("seconds")
    steps = returns.steps[(returns.values >= goal) & (returns.steps > 0)]
    if not steps.size:
        return GoalCost(math.inf, math.inf)
    return GoalCost(steps[0], clock.interpolate_values(steps[:1])[0] if clock else np.nan)

"""The data that the report reads from a run directory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.integrate import trapezoid

from sb3_qext.experiments.storage.run_directory import RunRecord


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    def interpolate_values(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps, self.steps, self.values)

    @property
    def area(self) -> float:
        """The area under the curve divided by its step range, which is the mean over training."""
        step_range = np.ptp(self.steps)
        return float(trapezoid(self.values, self.steps) / step_range if step_range else self.values.mean())


@dataclass(frozen=True)
class Run:
    """A finished run.

    :param name: Its path relative to the directories of the report.
    :param config: The config under dotted keys.
    :param settings: The part of ``config`` that affects results, with each value as text.
    :param curves: Always ``return``. If logged, ``seconds``, ``predicted_q``, ``discounted_return`` and ``bias``.
    :param episode_returns: The episode returns that ``final_return`` averages, if recorded.
    :param variant: Assigned once all runs are loaded, since it names what distinguishes this run from the others.
    :param label: The text that the report shows for ``variant``.
    :param tuning_role: "tuned" or "default" for a validation run of a tuning study.
    """

    name: str
    path: Path
    record: RunRecord
    config: dict[str, object]
    settings: dict[str, str]
    curves: dict[str, Curve]
    final_return: float
    episode_returns: list[float]
    task: str
    variant: str = ""
    label: str = ""
    tuning_role: str | None = None


@dataclass(frozen=True)
class ExcludedRun:
    """A run that is listed with a reason and enters no statistic.

    :param matchable_names: For a finished run, the names by which ``--exclude`` can select it.
    """

    name: str
    status: str
    reason: str
    record: RunRecord | None = None
    matchable_names: tuple[str, ...] = ()

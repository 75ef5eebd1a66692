"""Schedules as values: a callable of the user's is stored as samples, since storing its code would mean running it."""

import math
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle
import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_qext.agents.serialization.class_names import get_qualified_name

INTERVAL_COUNT = 1000
EXACT_SCHEDULES = (ConstantSchedule, FloatSchedule, LinearSchedule)
"""The classes that are stored by their parameters."""


@dataclass(frozen=True)
class SampledSchedule:
    """Interpolates linearly between ``values``, which are evenly spaced over the remaining progress from 0 to 1."""

    name: str
    """The qualified name of the callable that was sampled."""
    values: tuple[float, ...]

    def __call__(self, progress_remaining: float) -> float:
        position = min(max(progress_remaining, 0.0), 1.0) * (len(self.values) - 1)
        lower, upper = self.values[math.floor(position)], self.values[math.ceil(position)]
        return lower + (upper - lower) * (position % 1)

    def __repr__(self) -> str:
        return f"SampledSchedule({self.name})"


def sample_schedule(schedule: Schedule) -> SampledSchedule | None:
    """Evaluate a copy of ``schedule``, so that saving does not advance its state. Return None if it has no value."""
    if isinstance(schedule, SampledSchedule):
        return schedule
    name = get_qualified_name(schedule)
    # One that cannot be copied is evaluated as it is.
    with suppress(Exception):
        schedule = cloudpickle.loads(cloudpickle.dumps(schedule))
    values = np.full(INTERVAL_COUNT + 1, np.nan)
    # In the order of training. A schedule need not be defined everywhere, as with `1 / progress` at 0.
    for index in range(INTERVAL_COUNT, -1, -1):
        try:  # noqa: SIM105 (`suppress` would take longer than the call)
            values[index] = schedule(index / INTERVAL_COUNT)
        except Exception:
            pass
    defined = np.flatnonzero(np.isfinite(values))
    if not len(defined):
        return None
    return SampledSchedule(name, tuple(np.interp(np.arange(len(values)), defined, values[defined]).tolist()))


def are_schedules_equal(first: object, second: object) -> bool:
    if type(first) is type(second) and type(first) in EXACT_SCHEDULES:
        return all(are_schedules_equal(value, vars(second).get(name)) for name, value in vars(first).items())
    return bool(first == second)

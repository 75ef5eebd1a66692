"""Decides when the next checkpoint is due. That does not affect training, so it may depend on the clock."""

import time
from collections.abc import Callable

TIME_FRACTION = 0.02
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 5.0, 1800.0


class CheckpointSchedule:
    """:param step_interval: If None, checkpoints take `TIME_FRACTION` of the run's time."""

    def __init__(self, step_interval: int | None, step: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._step_interval = step_interval
        self._clock = clock
        self.record_checkpoint(step, duration_seconds=0.0)

    def record_checkpoint(self, step: int, *, duration_seconds: float) -> None:
        self._last_step = step
        interval_seconds = min(max(duration_seconds / TIME_FRACTION, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
        self._due_time = self._clock() + interval_seconds

    def is_due(self, step: int) -> bool:
        if self._step_interval is None:
            return self._clock() >= self._due_time
        return step // self._step_interval > self._last_step // self._step_interval

"""Clips reward outliers in the batches of an agent that fits a reward scale or a categorical support."""

import copy
import warnings
from weakref import WeakSet

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext.agents.core.normalization import ValueScale
from sb3_qext.replay.n_step import SampleNormalizer
from sb3_qext.replay.reward_outliers import (
    MAX_SINGLE_REWARD,
    OUTLIER_FACTOR,
    OutlierClipper,
    RewardLimits,
    find_outliers,
    get_reward_limits,
    make_reward_history,
    record_rewards,
    update_goals,
)
from sb3_qext.tensors import StateDict

WARNING_DELAY = 1000
"""Rows within which a large reward may recur without a warning."""
MIN_ROWS_FOR_WARNING = 30
"""In fewer rows, ordinary rewards may not have recurred yet."""


class RewardFilter:
    """Reads the rewards from the replay buffer's array, which also covers loaded and manually added transitions.

    :param min_threshold: A reward of up to this magnitude, such as one within a fixed support, is never an outlier.
    """

    def __init__(self, value_scale: ValueScale, buffer: ReplayBuffer, min_threshold: float = 0.0) -> None:
        self._value_scale, self._min_threshold = value_scale, min_threshold
        self.history = make_reward_history()
        self.magnitude = 0.0
        """The magnitude of the rewards that the value scale was fitted to, or 0 if that is unknown."""
        self.clipping_limits: RewardLimits | None = None
        """Set while there is an outlier."""
        # Weak, so that a replaced buffer is freed; a set, since that can be pickled.
        self._scanned_buffer = WeakSet([buffer])
        # The buffer's `pos` and the vector step count at the last scan.
        self._cursor: tuple[int, int] | None = None

    def wrap_normalizer(self, vec_normalize: VecNormalize | None) -> SampleNormalizer | None:
        """Return the ``env`` argument of the replay buffer's ``sample``."""
        return vec_normalize if self.clipping_limits is None else OutlierClipper(self.clipping_limits, vec_normalize)

    def scan_rewards(self, buffer: ReplayBuffer, vector_step_count: int) -> None:
        """Record the rewards that were added to ``buffer`` since the last call."""
        # A user's subclass may have its own storage.
        if not (buffer.size() and isinstance(getattr(buffer, "rewards", None), np.ndarray)):
            return
        if self._cursor is None or buffer not in self._scanned_buffer:
            if buffer not in self._scanned_buffer:
                # A loaded buffer may contain the candidates' own rows, which would confirm them.
                self.history["candidates"] = []
            if self.history["row_count"] == 0:
                self.history["high"] = _find_demonstrated_goal_reward(buffer, vector_step_count)
            self._scanned_buffer, self.clipping_limits, row_count = WeakSet([buffer]), None, buffer.size()
        else:
            position, previous_step_count = self._cursor
            row_count = max((buffer.pos - position) % buffer.buffer_size, vector_step_count - previous_step_count)
        self._cursor = buffer.pos, vector_step_count
        has_changed = record_rewards(self.history, _get_newest_rewards(buffer, row_count))
        if update_goals(self.history, buffer, row_count) or has_changed:
            self._update_limits()
        if self.clipping_limits is not None:
            self._warn_of_outliers(self.clipping_limits, WARNING_DELAY)

    def _update_limits(self) -> None:
        history = self.history
        limits = get_reward_limits(history)
        limits = limits._replace(threshold=max(limits.threshold, self._min_threshold))
        self.clipping_limits = limits if find_outliers(history, limits) else None
        if 0 < OUTLIER_FACTOR * limits.magnitude < self.magnitude:
            self._value_scale.shrink_values(limits.magnitude / self.magnitude)
        # A pretrained network's scale does not come from the first few rewards, so a smaller one must not shrink it.
        if self.magnitude or history["low"] < history["high"] or not self._value_scale.is_fitted:
            self.magnitude = limits.magnitude or self.magnitude

    def report_remaining_outliers(self) -> None:
        """Call this at the end of `learn`, after a scan."""
        if self.clipping_limits is not None and self.history["row_count"] >= MIN_ROWS_FOR_WARNING:
            self._warn_of_outliers(self.clipping_limits, 0)

    def _warn_of_outliers(self, limits: RewardLimits, min_age: int) -> None:
        for outlier in find_outliers(self.history, limits):
            age, reward = self.history["row_count"] - outlier["row"], outlier["reward"]
            if age >= min_age and not outlier["is_reported"]:
                outlier["is_reported"] = True
                warnings.warn(
                    f"The reward {reward:g} is an outlier: the other rewards lie in [{limits.low:.4g}, "
                    f"{limits.high:.4g}]. It is clipped to {limits.clip_outliers(np.array(reward)):.4g} in training "
                    "until a reward of comparable magnitude recurs. The replay buffer keeps the original value.",
                    stacklevel=2,
                )

    def state_dict(self) -> StateDict:
        return {"history": self.history, "magnitude": self.magnitude}

    def load_state_dict(self, state: StateDict) -> None:
        state = self.state_dict() | copy.deepcopy(state)
        self.history, self.magnitude = state["history"], state["magnitude"]

    def get_scan_state(self, buffer: ReplayBuffer) -> StateDict:
        """Return the state that is valid only together with the current contents of ``buffer``."""
        return {
            "cursor": self._cursor,
            "clipping_limits": self.clipping_limits and list(self.clipping_limits),
            "is_buffer_replaced": buffer not in self._scanned_buffer,
        }

    def load_scan_state(self, state: StateDict, buffer: ReplayBuffer) -> None:
        cursor, limits = state.get("cursor"), state.get("clipping_limits")
        self._cursor = None if cursor is None else (cursor[0], cursor[1])
        self.clipping_limits = None if limits is None else RewardLimits(*limits)
        self._scanned_buffer = WeakSet([] if state.get("is_buffer_replaced") else [buffer])


def _find_demonstrated_goal_reward(buffer: ReplayBuffer, collected_row_count: int) -> float:
    """Return the largest terminal reward, or 0, in the rows that precede the agent's own ``collected_row_count``."""
    row_count = buffer.size() - collected_row_count
    if row_count <= 0 or not isinstance(getattr(buffer, "dones", None), np.ndarray):
        return 0.0
    rows = (buffer.pos - buffer.size() + np.arange(row_count)) % buffer.buffer_size
    rewards = buffer.rewards[rows]
    is_goal = (buffer.dones[rows] > buffer.timeouts[rows]) & (rewards <= MAX_SINGLE_REWARD)
    return float(rewards[is_goal].max(initial=0))


def _get_newest_rewards(buffer: ReplayBuffer, row_count: int) -> np.ndarray:
    """Return up to ``row_count`` rows, oldest first."""
    start = buffer.pos - min(row_count, buffer.size())
    if start >= 0:
        return buffer.rewards[start : buffer.pos]
    return np.concatenate([buffer.rewards[start:], buffer.rewards[: buffer.pos]])

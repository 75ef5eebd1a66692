"""Separates outlying rewards from large rewards that are real: a real reward recurs.

A reward above `OUTLIER_FACTOR` times the magnitude of the accepted rewards is a *candidate*. It is accepted when a
separate step has a reward of comparable magnitude. Until then, it is clipped when it is sampled. A positive one is
clipped to that multiple, so that a real goal is still visited again. A negative one is clipped to the accepted
range: a real penalty then recurs, since the agent does not avoid it.

The exception is a *goal*: a positive candidate at a termination, while every termination has a comparable reward. A
corrupt value is unlikely to fall on the first termination, so a goal counts at its full value. It becomes an outlier
as soon as an episode terminates with another reward.

The replay buffer always keeps the original value. All thresholds but `MAX_SINGLE_REWARD` are independent of units.
"""

import math
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext.tensors import Observations

OUTLIER_FACTOR = 5.0
MIN_SEPARATION = 10
"""Rewards fewer rows apart are one event, such as a fault that affects all envs or a difference of two readings."""
MAX_SINGLE_REWARD = 1e12
"""A first non-zero reward has nothing to be compared with, and is used unless its returns could overflow."""
_CHUNK_ROWS = 256


class Candidate(TypedDict):
    reward: float
    row: int
    is_reported: bool
    is_goal: NotRequired[bool]
    """Set by `update_goals`."""


class RewardHistory(TypedDict):
    """Plain data, so that a model's zip stores it as JSON. Rows are counted from the first that was recorded."""

    row_count: int
    low: float
    high: float
    """The range of the accepted rewards, which always includes 0."""
    candidates: list[Candidate]


class RewardLimits(NamedTuple):
    """The range of the ordinary rewards. One whose magnitude exceeds ``threshold`` is replaced by `clip_outliers`."""

    low: float
    high: float
    threshold: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def clip_outliers(self, rewards: np.ndarray) -> np.ndarray:
        # As float64, since `threshold` can exceed the range of float32.
        is_outlier = np.abs(rewards) > np.float64(self.threshold)
        if not is_outlier.any():
            return rewards
        clipped = rewards.clip(self.low, OUTLIER_FACTOR * self.magnitude)
        return np.where(is_outlier & np.isfinite(rewards), clipped, rewards)


def make_reward_history() -> RewardHistory:
    return RewardHistory(row_count=0, low=0.0, high=0.0, candidates=[])


def record_rewards(history: RewardHistory, rewards: np.ndarray) -> bool:
    """Record the next rows of rewards, ``[rows, envs]``, and return whether the limits may have changed."""
    has_changed = False
    for start in range(0, len(rewards), _CHUNK_ROWS):
        # As a list, since for the few rows between two updates NumPy's reductions cost more than Python's.
        values = rewards[start : start + _CHUNK_ROWS].ravel().tolist()
        if not (history["low"] <= min(values) and max(values) <= history["high"]):
            has_changed = True
            for index, reward in enumerate(values):
                # The update raises on a reward that is not finite.
                if not history["low"] <= reward <= history["high"] and math.isfinite(reward):
                    _record_reward(history, reward, history["row_count"] + start + index // rewards.shape[1])
    history["row_count"] += len(rewards)
    return has_changed


def _record_reward(history: RewardHistory, reward: float, row: int) -> None:
    candidates = history["candidates"]
    is_accepted = abs(reward) <= OUTLIER_FACTOR * max(-history["low"], history["high"]) or any(
        row - candidate["row"] >= MIN_SEPARATION
        and 1 / OUTLIER_FACTOR <= abs(reward / candidate["reward"]) <= OUTLIER_FACTOR
        for candidate in candidates
    )
    if not is_accepted:
        if not any(candidate["reward"] == reward for candidate in candidates):
            candidates.append(Candidate(reward=reward, row=row, is_reported=False))
        return
    limits = _extend_limits(min(history["low"], reward), max(history["high"], reward), candidates)
    history["low"], history["high"] = limits.low, limits.high
    history["candidates"] = find_outliers(history, limits)


def update_goals(history: RewardHistory, buffer: ReplayBuffer, new_row_count: int) -> bool:
    """Classify the candidates after ``new_row_count`` rows were recorded, and return whether a class has changed."""
    if not history["candidates"] or not isinstance(getattr(buffer, "dones", None), np.ndarray):
        return False
    new_rows = np.arange(buffer.pos - min(new_row_count, buffer.size()), buffer.pos)
    if not (buffer.dones[new_rows] > buffer.timeouts[new_rows]).any():
        return False
    has_changed, filled = False, slice(buffer.size())
    for candidate in history["candidates"]:
        # Rejection is final, so that the full buffer is not scanned at every termination.
        if candidate.get("is_goal", True):
            reward = candidate["reward"]
            terminal_rewards = buffer.rewards[filled][buffer.dones[filled] > buffer.timeouts[filled]]
            is_goal = bool(
                0 < reward <= MAX_SINGLE_REWARD
                and (candidate.get("is_goal") or reward in terminal_rewards)
                and reward / OUTLIER_FACTOR <= terminal_rewards.min()
                and terminal_rewards.max() <= OUTLIER_FACTOR * reward
            )
            has_changed |= is_goal != candidate.get("is_goal", False)
            candidate["is_goal"] = is_goal
    return has_changed


def _extend_limits(low: float, high: float, candidates: list[Candidate]) -> RewardLimits:
    """Extend a range by the candidates in order of magnitude, up to the first gap of more than `OUTLIER_FACTOR`."""
    threshold = OUTLIER_FACTOR * max(-low, high)
    for reward in sorted((candidate["reward"] for candidate in candidates), key=abs):
        if abs(reward) <= threshold:
            low, high = min(low, reward), max(high, reward)
            threshold = OUTLIER_FACTOR * max(-low, high)
    return RewardLimits(low, high, threshold)


def get_reward_limits(history: RewardHistory) -> RewardLimits:
    """While no reward has recurred, the median candidate sets the limits: it may be a sparse task's only reward."""
    low, high, candidates = history["low"], history["high"], history["candidates"]
    if low == high:
        rewards = [candidate["reward"] for candidate in candidates if abs(candidate["reward"]) <= MAX_SINGLE_REWARD]
        if not rewards:
            return RewardLimits(0.0, 0.0, MAX_SINGLE_REWARD)
        median = sorted(rewards, key=abs)[(len(rewards) - 1) // 2]
        low, high = min(median, 0.0), max(median, 0.0)
    high = max([high, *(candidate["reward"] for candidate in candidates if candidate.get("is_goal"))])
    return _extend_limits(low, high, candidates)


def find_outliers(history: RewardHistory, limits: RewardLimits) -> list[Candidate]:
    return [candidate for candidate in history["candidates"] if abs(candidate["reward"]) > limits.threshold]


class OutlierClipper(NamedTuple):
    """Replaces the ``env`` argument of a buffer's ``sample``, so that each step is clipped before the n-step sum."""

    limits: RewardLimits
    vec_normalize: VecNormalize | None

    def normalize_obs(self, observations: Observations) -> Observations:
        return observations if self.vec_normalize is None else self.vec_normalize.normalize_obs(observations)

    def normalize_reward(self, rewards: np.ndarray) -> np.ndarray:
        rewards = self.limits.clip_outliers(rewards)
        return rewards if self.vec_normalize is None else self.vec_normalize.normalize_reward(rewards)

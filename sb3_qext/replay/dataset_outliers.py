"""Detects a single corrupt reward in an offline dataset."""

import warnings

import numpy as np

from sb3_qext.replay.dataset import Transitions
from sb3_qext.tensors import Observations

# A reward is isolated if its magnitude exceeds that of every other reward by this factor.
OUTLIER_RATIO = 30
# With fewer rows, a value that occurs once is not unusual.
MIN_ROW_COUNT = 100


def clip_outlier_reward(data: Transitions) -> Transitions:
    """Clip an isolated reward to the range of the other rewards, with a warning, unless it may be a goal's."""
    if len(data.rewards) < MIN_ROW_COUNT:
        return data
    row = int(np.abs(data.rewards).argmax())
    reward, other_rewards = data.rewards[row], np.delete(data.rewards, row)
    if not 0 < OUTLIER_RATIO * np.abs(other_rewards).max() < abs(reward) or _is_unique_transition(data, row):
        return data
    rewards = data.rewards.clip(other_rewards.min(), other_rewards.max())
    warnings.warn(
        f"The reward {reward:g} in row {row} of `dataset` is over {OUTLIER_RATIO} times as large as any other, so it "
        f"is treated as an outlier and clipped to {rewards[row]:g}. If it is correct, include the row twice.",
        stacklevel=2,
    )
    return data._replace(rewards=rewards)


def _is_unique_transition(data: Transitions, row: int) -> bool:
    """Return whether the transition is unique in the dataset, so that no other row contradicts its reward."""
    states, next_states = _hash_states(data.observations), _hash_states(data.next_observations)
    is_duplicate = (states == states[row]) & (data.actions == data.actions[row]) & (next_states == next_states[row])
    if is_duplicate.sum() > 1:
        return False
    # Where states recur, a transition that occurs once is rare. With continuous states, only a termination can be.
    has_recurring_states = 2 * len(np.unique(states)) <= len(states)
    is_rare_termination = data.terminations[row] and len(np.unique(next_states[data.terminations])) < MIN_ROW_COUNT
    return bool(has_recurring_states or is_rare_termination)


def _hash_states(observations: Observations) -> np.ndarray:
    """Return ``[rows]`` of integers that are equal where the observations are equal."""
    arrays = observations.values() if isinstance(observations, dict) else [observations]
    return np.array([hash(tuple(entry.tobytes() for entry in entries)) for entries in zip(*arrays, strict=True)])

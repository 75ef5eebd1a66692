"""Env interaction during a rollout: step guards, and the observations that are stored for a step."""

from typing import cast

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_qext.agents.core.stepping import make_step_function
from sb3_qext.envs.step_hooks import install_step_guards, uninstall_step_guards
from sb3_qext.tensors import ArrayTree, copy_arrays, map_observations


class Collector:
    """Steps one VecEnv, whose sub-envs have step guards until `close`. It has no state to save."""

    def __init__(self, env: VecEnv, *, report_masks: bool, is_optimized: bool) -> None:
        install_step_guards(env, report_masks=report_masks)
        self.env, self._is_optimized = env, is_optimized
        self._copied_observations: ArrayTree = None

    def start_rollout(self, observations: ArrayTree, *, copy_infos: bool) -> ArrayTree:
        """Set ``step``, and return the current ``observations`` in arrays that the env will not overwrite."""
        # For each rollout, since a callback may have replaced the env's `step`.
        self.step = make_step_function(self.env, copy_infos=copy_infos, is_optimized=self._is_optimized)
        # Other observations come from a `reset` by `learn`, a resume or the user.
        return observations if observations is self._copied_observations else copy_arrays(observations)

    def end_rollout(self, observations: ArrayTree) -> None:
        self._copied_observations = observations

    def close(self, *, after_error: bool) -> None:
        # After Ctrl-C a worker may have exited, or hold a result that has not been received.
        uninstall_step_guards(self.env, include_workers=not after_error)


def insert_terminal_observations(
    observations: ArrayTree, dones: np.ndarray, infos: list[dict[str, ArrayTree]], normalizer: VecNormalize | None
) -> ArrayTree:
    """Return a copy in which each env that was reset has the last observation of its previous episode."""
    observations = map_observations(np.copy, observations)
    is_dict = isinstance(observations, dict)
    for index in np.flatnonzero(dones):
        terminal: ArrayTree = infos[index].get("terminal_observation")
        if terminal is None:
            continue
        if normalizer is not None:
            terminal = cast(ArrayTree, normalizer.unnormalize_obs(terminal))
        for key, array in observations.items() if is_dict else [(None, observations)]:
            value = terminal[key] if is_dict else terminal
            # Undoing the normalization turns an integer 1 into 0.9999999, which the assignment would truncate.
            array[index] = np.rint(value) if normalizer is not None and array.dtype.kind != "f" else value
    return observations

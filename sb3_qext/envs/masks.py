"""Reads the action masks of envs that have sb3-contrib's ``action_masks()``."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.choices import DISCRETE_SPACES, Choices
from sb3_qext.envs.step_hooks import MASK_METHOD, call_on_sub_envs, has_mask_method
from sb3_qext.envs.vec_env_api import has_env_attribute


def has_masks(env: VecEnv) -> bool:
    return isinstance(env.action_space, DISCRETE_SPACES) and has_env_attribute(env, MASK_METHOD)


class MaskTracker:
    """Caches the masks of a VecEnv's current observations. It has no state to save, since it can query the env again.

    The env must be stepped inside `guard_steps`, which puts each mask in ``info["action_masks"]``. That provides the
    mask at a time limit, and saves a call to the env's process at every other step.
    """

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        self._choices = Choices(env.action_space)
        self._observations: object = None
        if not all(call_on_sub_envs(env, has_mask_method)):
            raise ValueError(
                f"Each env's `{MASK_METHOD}` must be a method that returns the mask, or pass use_masking=False."
            )

    def get_masks(self, observations: object) -> np.ndarray:
        """Return the masks ``[envs, width]`` of the env's current ``observations``, after any reset or step."""
        if observations is not self._observations:
            self._masks = self._choices.convert_masks(self._env.env_method(MASK_METHOD), self._env.num_envs)
            self._observations = observations
        return self._masks

    def process_step(self, observations: object, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """Take the results of a step, and return the masks of its next states, before any automatic reset."""
        self._observations = None
        reported_masks: list = [info.get(MASK_METHOD) for info in infos]
        done_indices = np.flatnonzero(dones).tolist()
        if not done_indices and all(mask is not None for mask in reported_masks):
            self._masks, self._observations = self._choices.convert_masks(reported_masks, len(infos)), observations
        next_masks = self.get_masks(observations).copy()
        for index in done_indices:
            if not infos[index].get("TimeLimit.truncated"):
                next_masks[index] = True
            elif reported_masks[index] is not None:
                next_masks[index] = self._choices.convert_masks(reported_masks[index], 1)
            else:
                raise ValueError(
                    "At a time limit the target needs the last state's mask: have the VecEnv "
                    f'put it in info["{MASK_METHOD}"], as it does "terminal_observation".'
                )
        return next_masks

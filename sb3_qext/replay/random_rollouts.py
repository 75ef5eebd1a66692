"""Collects transitions with a uniformly random policy."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import ArrayTree, copy_arrays


def collect_random_transitions(
    env: VecEnv,
    n_steps: int,
    generator: np.random.Generator,
    read_masks: Callable[[ArrayTree], np.ndarray] | None = None,
) -> NStepReplayBuffer:
    """Reset ``env``, and collect at least ``n_steps`` steps over all its sub-envs. Its actions must be Discrete.

    Call it inside `guard_steps`, so that a reset does not overwrite the ``terminal_observation``.

    :param read_masks: Returns the action masks of a batch of observations.
    """
    row_count, space = math.ceil(n_steps / env.num_envs), cast(spaces.Discrete, env.action_space)
    buffer = NStepReplayBuffer(
        row_count * env.num_envs, env.observation_space, space, "cpu", env.num_envs, n_steps=1, gamma=1.0
    )
    # Copied, since a wrapper may write every observation into the same array.
    observations = copy_arrays(env.reset())
    for actions in generator.integers(space.n, size=(row_count, env.num_envs)):
        if read_masks is not None:
            masks = read_masks(observations)
            actions[:] = np.where(masks, generator.random(masks.shape), -1).argmax(axis=1)
        new_observations, rewards, dones, infos = env.step(actions + space.start)
        next_observations, dones = copy_arrays(new_observations), np.asarray(dones, bool).ravel()
        for index in np.flatnonzero(dones):
            final_observation = infos[index]["terminal_observation"]
            if isinstance(next_observations, dict):
                for key, array in next_observations.items():
                    array[index] = final_observation[key]
            else:
                next_observations[index] = final_observation
        buffer.add(observations, next_observations, actions, np.reshape(rewards, env.num_envs), dones, infos)
        observations = copy_arrays(new_observations)
    return buffer

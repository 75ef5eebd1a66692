"""A ``VecEnv`` of one env, as a Gymnasium env."""

from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.envs.masks import has_masks
from sb3_qext.tensors import map_observations


class SingleEnv(gym.Env):
    def __init__(self, vec_env: VecEnv) -> None:
        self.vec_env = vec_env
        self.observation_space, self.action_space = vec_env.observation_space, vec_env.action_space
        self.render_mode, self.metadata = vec_env.render_mode, vec_env.unwrapped.metadata
        if has_masks(vec_env):
            self.action_masks = lambda: vec_env.env_method("action_masks")[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.vec_env.seed(seed)
        return map_observations(itemgetter(0), self.vec_env.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, (reward,), (done,), (info,) = self.vec_env.step(np.asarray(action)[None])
        observation = info["terminal_observation"] if done else map_observations(itemgetter(0), observations)
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, float(reward), bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self.vec_env.get_images()[0]

    def close(self) -> None:
        self.vec_env.close()

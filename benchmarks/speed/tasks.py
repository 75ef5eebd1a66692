"""Envs and extractors for the rows. Each function takes the name of the library that will use its result."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn


def make_env(task: str, library: str, n_envs: int):
    if task == "Pong" and library == "sb3_qext":
        from sb3_qext import AtariVecEnv

        return AtariVecEnv("Pong", n_envs)
    if task.startswith("Pong"):
        import ale_py  # noqa: F401  (registers the games)

        return VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs), 4)
    if task == "dict":
        return make_vec_env("CartPole-v1", n_envs, wrapper_class=DictObservationWrapper)
    if task == "masked":
        return make_vec_env("CartPole-v1", n_envs, wrapper_class=EdgeMaskWrapper)
    if task == "grid":
        return make_vec_env(RandomObservationEnv, n_envs, env_kwargs={"shape": (3, 48, 48), "action_count": 5})
    if task == "wide":
        return make_vec_env(RandomObservationEnv, n_envs, env_kwargs={"shape": (200,), "action_count": 30})
    return make_vec_env(task, n_envs)


class DictObservationWrapper(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        part = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(cart=part, pole=part)

    def observation(self, observation):
        return {"cart": observation[:2], "pole": observation[2:]}


class EdgeMaskWrapper(gym.Wrapper):
    def action_masks(self):
        position = self.unwrapped.state[0]
        return np.array([position > -1, position < 1])


class RandomObservationEnv(gym.Env):
    """Has a negligible step time, so that a row of another shape measures the library."""

    def __init__(self, shape, action_count):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8) if shape[1:] else gym.spaces.Box(-1, 1, shape)
        self.action_space = gym.spaces.Discrete(action_count)
        self.observation_space.seed(0)
        self._observations = [self.observation_space.sample() for _ in range(101)]

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return self._observations[0], {}

    def step(self, action):
        self._step += 1
        return self._observations[self._step], float(action == 0), self._step == 100, False, {}


class ResidualExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 48)
        self.first = nn.Linear(observation_space.shape[0], 48)
        self.block = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.GELU())

    def forward(self, observations):
        hidden = self.first(observations).tanh()
        return hidden + self.block(hidden)

"""Small envs whose answers are known, and helpers for driving agents."""

import io
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.logger import KVWriter, Logger


class Corridor(gym.Env):
    """Four cells. Walking off the right end pays 1 and terminates; bumping the left wall pays 0.17, again and again.

    At γ = 0.8 the two left cells do best to stay at the wall, which only shows if time limits bootstrap.
    """

    GAMMA = 0.8
    STATES = np.arange(4)
    observation_space = spaces.Discrete(4)

    def __init__(self, scale=1.0, first_action=0):
        self.action_space = spaces.Discrete(2, start=first_action)
        self.scale, self.wall_reward, self.exit_reward = scale, 0.17, 1.0

    def get_transition(self, state, action):
        """Next state, reward and termination."""
        if action == 0:
            return max(state - 1, 0), self.scale * self.wall_reward * (state == 0), False
        return min(state + 1, 3), self.scale * self.exit_reward * (state == 3), state == 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(4))
        return self.state, {}

    def step(self, action):
        assert action in self.action_space
        self.state, reward, terminated = self.get_transition(self.state, action - self.action_space.start)
        return self.state, reward, terminated, False, {}

    def compute_fixed_point(self, value=lambda q: q.max(axis=1), bonus=np.zeros_like):
        """Q*, by value iteration, or the fixed point of another backup."""
        q = np.zeros((4, 2))
        for _ in range(500):
            values, q = value(q), bonus(q)
            for state, action in np.ndindex(4, 2):
                next_state, reward, terminated = self.get_transition(state, action)
                q[state, action] += reward + self.GAMMA * values[next_state] * (not terminated)
        return q


def make_corridor(**kwargs):
    return TimeLimit(Corridor(**kwargs), 4)


class Counter(gym.Env):
    """Observes and pays the number of steps since the reset, in the given kind of observation."""

    SPACES: ClassVar = {
        "vector": spaces.Box(0, 2000, (1,)),
        "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    }
    SPACES["dict"] = spaces.Dict({"vector": SPACES["vector"], "image": SPACES["image"], "cell": spaces.Discrete(3)})
    action_space = spaces.Discrete(3)

    def __init__(self, kind="vector", limit=1000, offset=0):
        self.observation_space, self.limit, self.offset = self.SPACES[kind], limit, offset

    def make_observation(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.make_observation(part) for key, part in space.items()}
        if isinstance(space, spaces.Discrete):
            return self.count % 3
        return np.full(space.shape, self.count + self.offset * (space.dtype != np.uint8), space.dtype)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.make_observation(self.observation_space), {}

    def step(self, action):
        self.count += 1
        return self.make_observation(self.observation_space), float(self.count), False, self.count >= self.limit, {}


class Slider(gym.Env):
    """Pays for a two-dimensional action near the observation."""

    observation_space = action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.position = 0, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.position, {}

    def step(self, action):
        reward = 1 - float(np.square(action - self.position).sum())
        self.count, self.position = self.count + 1, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.position, reward, False, self.count == 5, {}


POLICY_BY_OBSERVATION_KIND = {"vector": "MlpPolicy", "image": "CnnPolicy", "dict": "MultiInputPolicy"}


def save_to_memory(save):
    file = io.BytesIO()
    save(file)
    file.seek(0)
    return file


def reload_model(model, **kwargs):
    return type(model).load(save_to_memory(model.save), **kwargs)


def flatten_weights(network):
    return th.cat([tensor.detach().flatten().double() for tensor in network.state_dict().values()])


class LogRecorder(KVWriter):
    """Keeps what a model logs."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

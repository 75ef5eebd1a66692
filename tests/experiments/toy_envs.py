"""Minimal envs with configurable failures. Tests copy this file into their working directory."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


class Toy(gym.Env):
    """The reward equals the action, 0 or 1.

    :param length: Steps per episode. None for episodes that never end.
    :param event: The name of a method to call at the env's 30th step.
    :param seed_log: A file to which each seed passed to ``reset`` is appended.
    """

    observation_space = gym.spaces.Box(-100, 100, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5, event=None, seed_log=None, step_seconds=0.0, api_token=None, note=None):
        self.length, self.event, self.seed_log = length, event, seed_log
        self.step_seconds, self.api_token, self.note = step_seconds, api_token, note
        self.total_step_count = 0

    def make_observation(self):
        return self.np_random.normal(5, 1, 2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.seed_log and seed is not None:
            with Path(self.seed_log).open("a") as log:
                print(seed, file=log)
        self.episode_step_count = 0
        return self.make_observation(), {}

    def step(self, action):
        self.episode_step_count += 1
        self.total_step_count += 1
        if self.step_seconds:
            time.sleep(self.step_seconds)
        if self.total_step_count == 30 and self.event:
            getattr(self, self.event)()
        return self.make_observation(), float(action), self.episode_step_count == self.length, False, {}

    def fail(self):
        raise ConnectionError(f"the simulator refused {self.api_token}")

    def fail_assertion(self):
        raise AssertionError

    def kill_process(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def count_threads(self):
        Path("threads").write_text(os.environ["OMP_NUM_THREADS"])

    def delay_steps(self):
        Path(f"{os.getpid()}.pid").touch()
        self.step_seconds = 0.1

    def exit_once(self):
        if not Path("died").exists():
            Path("died").touch()
            self.kill_process()

    def fail_if_file_exists(self):
        if Path("fail").exists():
            self.fail()


class CloseErrorEnv(Toy):
    def close(self):
        if self.total_step_count:
            raise AssertionError


class GlobalRngEnv(Toy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.offset = np.random.rand()

    def make_observation(self):
        return np.array([np.random.rand() + self.offset, random.random() + torch.rand(()).item()], np.float32)


class StepCountRewardEnv(GlobalRngEnv):
    """The reward depends on the total step count, which ``reset`` does not clear."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.sin(self.total_step_count), *rest


class PixelEnv(Toy):
    observation_space = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def make_observation(self):
        return self.np_random.integers(0, 256, (36, 36, 3), np.uint8)


class DictObservationEnv(Toy):
    observation_space = gym.spaces.Dict(position=Toy.observation_space, room=gym.spaces.Discrete(3))

    def make_observation(self):
        return {"position": super().make_observation(), "room": int(self.np_random.integers(3))}


class LastActionLegalEnv(Toy):
    """Of 8 actions, only the last is legal. Its reward is 1, and that of the others is -1."""

    action_space = gym.spaces.Discrete(8)

    def step(self, action):
        return self.make_observation(), 1.0 if action == 7 else -1.0, True, False, {}

    def action_masks(self):
        return np.arange(8) == 7


class ContinuousToyEnv(Toy):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        return super().step(action[0])


class RewardBonusWrapper(gym.RewardWrapper):
    def __init__(self, env, amount=1.0):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


if "Toy-v0" not in gym.registry:
    gym.register("Toy-v0", Toy, disable_env_checker=True)

"""The resident memory that a full buffer of 84x84 frames in stacks of four takes, with priorities and 3-step returns.

    python benchmarks/atari_memory.py

All frames are distinct, which is the worst case. Eight envs run episodes of 200 steps behind SB3's `VecFrameStack`.
The agent makes one update for every 8,000 steps, so that their memory is interleaved with that of the frames.
"""

import argparse

import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_qext import DQN


class RandomFrameEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (1, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def make_frame(self):
        frame = np.ones((1, 84, 84), np.uint8)
        frame[0, 0, :8] = np.frombuffer(self.np_random.bytes(8), np.uint8)
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.make_frame(), {}

    def step(self, action):
        self.steps += 1
        return self.make_frame(), 0.0, self.steps == 200, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1_000_000)
    size = parser.parse_args().size

    def get_resident_gb() -> float:
        return psutil.Process().memory_info().rss / 1e9

    env = VecFrameStack(DummyVecEnv([RandomFrameEnv] * 8), 4)
    random_policy_settings = {"exploration_final_eps": 1.0, "train_freq": 1000, "compile": False, "seed": 0}
    model = DQN("CnnPolicy", env, buffer_size=size, n_steps=3, prioritized=True, **random_policy_settings).learn(1)
    initial_steps, initial_gb = model.num_timesteps, get_resident_gb()
    print(f"With {initial_steps:,} transitions, the process takes {initial_gb:.2f} GB")
    for fraction in (1.0, 1.1):
        model.learn(int(fraction * size) - model.num_timesteps, reset_num_timesteps=False)
        transition_bytes = (get_resident_gb() - initial_gb) * 1e9 / (size - initial_steps)
        print(
            f"After {model.num_timesteps:,} steps, {get_resident_gb():.2f} GB: "
            f"{transition_bytes:,.0f} bytes per transition",
            flush=True,
        )


if __name__ == "__main__":
    main()

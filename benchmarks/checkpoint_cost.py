"""Measures the fraction of a run's time that checkpoints take on the default schedule, and their memory use.

    python benchmarks/checkpoint_cost.py cartpole
    python benchmarks/checkpoint_cost.py atari --steps-per-second 1000

`atari` fills a buffer with a million random 84x84 frames in stacks of four (7 GB, and as much on disk), beside the
Nature network. It makes no updates, and sleeps to match the given speed. The faster the run, the larger the fraction.
"""

import argparse
import resource
import tempfile
import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext import DQN, Rainbow, ResumeCallback


class TimedResumeCallback(ResumeCallback):
    """Accumulates the time that the callback takes, other than in its empty step."""

    seconds = 0.0
    checkpoint_count = 0

    def _time_call(self, hook):
        start = time.perf_counter()
        hook()
        self.seconds += time.perf_counter() - start

    def _init_callback(self):
        self._time_call(super()._init_callback)

    def on_rollout_start(self):
        self._time_call(super().on_rollout_start)

    def on_training_end(self):
        self._time_call(super().on_training_end)

    def _write_checkpoint(self, **options):
        super()._write_checkpoint(**options)
        self.checkpoint_count += 1


class RandomFrameEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stack = np.zeros((4, 84, 84), np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.bit_generator.random_raw(84 * 84 // 8).view(np.uint8).reshape(1, 84, 84)
        self.stack = np.concatenate([self.stack[1:], frame])
        return self.stack, 0.0, self.np_random.random() < 1e-3, False, {}


class ThrottleCallback(BaseCallback):
    """Sleeps for the time that updates would take."""

    def __init__(self, steps_per_second, checkpoints):
        super().__init__()
        self.clock = lambda: time.perf_counter() - checkpoints.seconds
        self.start, self.steps_per_second = self.clock(), steps_per_second

    def _on_step(self):
        if self.num_timesteps % 1000 == 0:
            time.sleep(max(self.start + self.num_timesteps / self.steps_per_second - self.clock(), 0))
        return True


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["cartpole", "atari"])
    parser.add_argument("--steps", type=int, help="by default 20,000 and 1,000,000")
    parser.add_argument("--steps-per-second", type=float, default=1000)
    parser.add_argument("--directory", help="the parent of the temporary checkpoint directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        checkpoints = TimedResumeCallback(directory)
        if arguments.task == "cartpole":
            steps, callbacks = arguments.steps or 20_000, [checkpoints]
            model = Rainbow("MlpPolicy", "CartPole-v1", seed=0)
        else:
            steps = arguments.steps or 1_000_000
            options = {"buffer_size": steps, "learning_starts": steps}
            model = DQN("CnnPolicy", RandomFrameEnv(), prioritized=True, compile=False, seed=0, **options)
            callbacks = [checkpoints, ThrottleCallback(arguments.steps_per_second, checkpoints)]
        initial_gigabytes, start = get_peak_gigabytes(), time.perf_counter()
        model.learn(steps, callbacks)
        seconds = time.perf_counter() - start
    print(f"{checkpoints.checkpoint_count} checkpoints took {checkpoints.seconds:.2f} s of {seconds:.1f} s: ", end="")
    print(f"{checkpoints.seconds / seconds:.2%}")
    buffer_gigabytes = model.replay_buffer.n_transitions * model.replay_buffer.estimate_transition_bytes() / 1e9
    growth_gigabytes = get_peak_gigabytes() - initial_gigabytes
    print(f"Peak memory grew by {growth_gigabytes:.2f} GB, for {buffer_gigabytes:.2f} GB of replay")


if __name__ == "__main__":
    main()

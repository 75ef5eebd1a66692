"""A prioritized sample, with its transitions and weights, and the update of its priorities, on a million items."""

import subprocess
import sys
from subprocess import PIPE

import numpy as np
from measurement import WorkloadFunction

ITEM_COUNT, FEATURE_COUNT, ALPHA, BETA = 1_000_000, 4, 0.6, 0.4


def _make_data(batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations, their first priorities, and errors to report."""
    random = np.random.default_rng(0).random
    return random((ITEM_COUNT, FEATURE_COUNT), np.float32), random(ITEM_COUNT), random((64, batch_size), np.float32)


def prepare_cpprb(batch_size: int) -> WorkloadFunction:
    """Runs this file under an older Python: cpprb 11 has no wheel for 3.14, and its source does not build there."""
    command = ["run", "--quiet", "--no-project", "--python", ">=3.11,<3.13", "--with", "cpprb>=11", __file__]
    process = subprocess.Popen(
        [sys.executable, "-m", "uv", *command, str(batch_size)], stdin=PIPE, stdout=PIPE, text=True
    )

    def run_workload(batch_count: int) -> int:
        print(batch_count, file=process.stdin, flush=True)
        return int(process.stdout.readline())

    run_workload(10)
    return run_workload


def serve_cpprb(batch_size: int) -> None:
    from cpprb import PrioritizedReplayBuffer

    observations, priorities, errors = _make_data(batch_size)
    columns = {"obs": {"shape": FEATURE_COUNT}, "next_obs": {"shape": FEATURE_COUNT}, "act": {}, "rew": {}, "done": {}}
    buffer, zeros = PrioritizedReplayBuffer(ITEM_COUNT, columns, alpha=ALPHA), np.zeros(ITEM_COUNT)
    buffer.add(obs=observations, next_obs=observations, act=zeros + 1, rew=zeros + 1, done=zeros, priorities=priorities)

    for batch_count in map(int, sys.stdin):
        for index in range(batch_count):
            buffer.update_priorities(buffer.sample(batch_size, BETA)["indexes"], errors[index % len(errors)])
        print(batch_count, flush=True)


def prepare_sb3_qext(batch_size: int, by_rank: bool = False) -> WorkloadFunction:
    from gymnasium import spaces

    from sb3_qext import PrioritizedReplayBuffer

    observations, priorities, errors = _make_data(batch_size)
    n_envs, buffer_spaces = 1000, (spaces.Box(0, 1, (FEATURE_COUNT,)), spaces.Discrete(2))
    buffer = PrioritizedReplayBuffer(
        ITEM_COUNT, *buffer_spaces, "cpu", n_envs, gamma=0.99, alpha=ALPHA, beta=BETA, by_rank=by_rank
    )
    ones, infos = np.ones(n_envs, int), [{}] * n_envs
    for row in observations.reshape(-1, n_envs, FEATURE_COUNT):
        buffer.add(row, row, ones, ones, ones == 0, infos)
    buffer.draw(1)
    buffer.update_priorities(np.arange(ITEM_COUNT), priorities)

    def run_workload(batch_count: int) -> int:
        for index in range(batch_count):
            buffer.update_priorities(buffer.draw(batch_size)[1], errors[index % len(errors)])
        return batch_count

    run_workload(10)
    return run_workload


if __name__ == "__main__":
    serve_cpprb(int(sys.argv[1]))

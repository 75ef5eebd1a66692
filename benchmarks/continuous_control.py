"""NAF and CEMDQN, with no arguments, compared with SB3's SAC.

    python benchmarks/continuous_control.py Pendulum-v1 --seeds 100 101 102

One line per run: the final policy's mean return on fresh episodes, the training time, and when the curve first reached
the task's threshold. Each run is a process of its own, on one thread. Evaluation is not timed; compiling is.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Task(NamedTuple):
    steps: int
    threshold: float
    episodes: int
    eval_freq: int
    sac_settings: dict
    """RL Baselines3 Zoo's settings."""


MOUNTAIN_CAR_SAC = {"batch_size": 512, "gamma": 0.9999, "tau": 0.01, "ent_coef": 0.1, "buffer_size": 50_000}
MOUNTAIN_CAR_SAC |= {"train_freq": 32, "gradient_steps": 32, "learning_starts": 0, "use_sde": True}
MOUNTAIN_CAR_SAC |= {"policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64]}}
TASKS = {
    "Pendulum-v1": Task(20_000, -200, 100, 1000, {"learning_rate": 1e-3}),
    "MountainCarContinuous-v0": Task(50_000, 90, 10, 10_000, MOUNTAIN_CAR_SAC),
    "HalfCheetah-v5": Task(50_000, 1000, 10, 10_000, {"learning_starts": 10_000}),
}
AGENTS = ("NAF", "CEMDQN", "QTOpt", "SAC", "NAF+OU", "CEMDQN+OU")


def train_and_evaluate(env_id: str, agent: str, seed: int) -> None:
    import numpy as np
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

    import sb3_qext

    torch.set_num_threads(1)
    task, (name, _, noise) = TASKS[env_id], agent.partition("+")
    if name == "SAC":
        model = SAC("MlpPolicy", env_id, seed=seed, **task.sac_settings)
    else:
        options = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5))} if noise else {}
        model = getattr(sb3_qext, name)("MlpPolicy", env_id, seed=seed, **options)
    envs = make_vec_env(env_id, task.episodes)

    def evaluate_model(first_seed: int) -> float:
        envs.seed(first_seed)
        return float(evaluate_policy(model, envs, task.episodes)[0])

    evaluation_seconds, threshold_time = 0.0, None

    def check_threshold(*_: object) -> bool:
        nonlocal evaluation_seconds, threshold_time
        if threshold_time is None and model.num_timesteps % task.eval_freq == 0:
            now = time.perf_counter()
            if evaluate_model(10_000) >= task.threshold:
                threshold_time = f"step {model.num_timesteps:,}, {now - start - evaluation_seconds:.0f} s"
            evaluation_seconds += time.perf_counter() - now
        return True

    start = time.perf_counter()
    model.learn(task.steps, callback=check_threshold)
    seconds = time.perf_counter() - start - evaluation_seconds
    final_return = evaluate_model(20_000 + 1000 * seed)
    print(
        f"{env_id} {agent:9} seed {seed}: {final_return:7.1f} after {seconds:.0f} s; "
        f"{task.threshold} reached: {threshold_time}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env_id", choices=TASKS)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=["NAF", "CEMDQN", "SAC"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--cold", action="store_true", help="give each run an empty compile cache")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for agent in arguments.agents:
            if arguments.in_process:
                train_and_evaluate(arguments.env_id, agent, seed)
                continue
            with tempfile.TemporaryDirectory() as cache_directory:
                cache = (
                    {"TMPDIR": cache_directory, "TORCHINDUCTOR_CACHE_DIR": cache_directory} if arguments.cold else {}
                )
                command = [
                    sys.executable,
                    __file__,
                    arguments.env_id,
                    "--in-process",
                    "--agents",
                    agent,
                    "--seeds",
                    str(seed),
                ]
                subprocess.run(command, env=os.environ | cache, check=True)

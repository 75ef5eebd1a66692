"""`Rainbow` with no arguments on small tasks, compared with the RL Zoo's settings for each task in SB3's DQN.

    python benchmarks/untuned.py results.csv rainbow --seeds 20 21 22 23 24 25 26 27 28 29
    python benchmarks/untuned.py results.csv zoo --seeds 10 11 12

Each run is appended to the file, and a run that it already has is skipped, so the script can be resumed.
A score is the final policy's mean return on 20 fresh episodes. Runs have one thread.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import pandas as pd
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext import Rainbow

# The steps of each task, and the return that counts as solving it.
TUNING_TASKS = {
    "CartPole-v1": (50_000, 475),
    "Acrobot-v1": (100_000, -90),
    "MountainCar-v0": (120_000, -110),
    "LunarLander-v3": (100_000, 200),
}
# Gymnasium's own thresholds. No setting was chosen on these.
HELD_OUT_TASKS = {name: (50_000, gym.spec(name).reward_threshold) for name in ("FrozenLake-v1", "Taxi-v4")}
TASKS = TUNING_TASKS | HELD_OUT_TASKS

ZOO_COLUMNS = ("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma", "target_update_interval")
ZOO_COLUMNS += ("train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps")
ZOO_SETTINGS = {
    "CartPole-v1": (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
    "Acrobot-v1": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
    "MountainCar-v0": (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
    "LunarLander-v3": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
}
# The number of envs, the calls of `learn` and the fraction of the steps.
VARIANTS = {
    "rainbow": (1, 1, 1),
    "half": (1, 1, 0.5),
    "ten-calls": (1, 10, 1),
    "eight-envs": (8, 1, 1),
    "zoo": (1, 1, 1),
}
COLUMNS = ["variant", "task", "seed", "score", "seconds"]


def make_envs(task: str, n_envs: int, seed: int | None = None) -> VecEnv:
    # Under SB3's default render mode, LunarLander spends most of a step on the particles of its exhaust.
    return make_vec_env(task, n_envs, seed, env_kwargs={"render_mode": None})


def train_and_evaluate(variant: str, task: str, seed: int) -> tuple[float, float]:
    n_envs, n_calls, step_fraction = VARIANTS[variant]
    env, start = make_envs(task, n_envs), time.process_time()
    if variant == "zoo":
        settings = dict(zip(ZOO_COLUMNS, ZOO_SETTINGS[task], strict=True))
        model = sb3.DQN("MlpPolicy", env, **settings, policy_kwargs={"net_arch": [256, 256]}, seed=seed)
    else:
        model = Rainbow("MlpPolicy", env, seed=seed)
    for _ in range(n_calls):
        model.learn(int(TASKS[task][0] * step_fraction / n_calls), reset_num_timesteps=False)
    seconds = time.process_time() - start
    return float(evaluate_policy(model, make_envs(task, 20, seed=10**6 + 100 * seed), 20)[0]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TUNING_TASKS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    arguments.results.touch()
    for seed in arguments.seeds:
        for task in arguments.tasks:
            run = f"{arguments.variant},{task},{seed},"
            if run not in arguments.results.read_text():
                score, seconds = train_and_evaluate(arguments.variant, task, seed)
                with arguments.results.open("a") as file:
                    print(f"{run}{score:.2f},{seconds:.0f}", file=file)

    for (variant, task), runs in pd.read_csv(arguments.results, names=COLUMNS).groupby(["variant", "task"]):
        scores, threshold = runs.score, TASKS[task][1]
        print(
            f"{variant:10} {task:15} {(scores >= threshold).sum()} of {len(runs)} reach {threshold}; "
            f"median {scores.median():g} ({scores.min():g} to {scores.max():g}), {runs.seconds.median():.0f} s"
        )


if __name__ == "__main__":
    main()

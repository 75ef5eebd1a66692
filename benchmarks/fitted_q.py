"""`FittedQIteration` on the steps of a random policy: Q* of FrozenLake, and CartPole.

python benchmarks/fitted_q.py
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_qext import FittedQIteration

GAMMA = 0.9
# The steps to the goal from each non-terminal state of FrozenLake's 4x4 map without slipping.
STEPS_TO_GOAL = {0: 6, 1: 5, 2: 4, 3: 5, 4: 5, 6: 3, 8: 4, 9: 3, 10: 2, 13: 2, 14: 1}


def benchmark_frozen_lake(seeds: range) -> None:
    env = gym.make("FrozenLake-v1", is_slippery=False)
    dynamics = [[transitions[0] for transitions in env.unwrapped.P[state].values()] for state in STEPS_TO_GOAL]
    q_star = [
        [reward if terminated else GAMMA ** STEPS_TO_GOAL[next_state] for _, next_state, reward, terminated in row]
        for row in dynamics
    ]
    for name, regressor in {"network": None, "linear": LinearRegression()}.items():
        errors = []
        for seed in seeds:
            model = FittedQIteration("MlpPolicy", env, "random", regressor=regressor, gamma=GAMMA, seed=seed).learn(50)
            errors.append(np.abs(model.q_values(list(STEPS_TO_GOAL)) - q_star).max())
        print(f"FrozenLake, {name}: largest error", *(f"{error:.1g}" for error in errors), flush=True)


def benchmark_cartpole(seeds: range) -> None:
    for seed in seeds:
        start = time.process_time()
        model = FittedQIteration("MlpPolicy", "CartPole-v1", "random", seed=seed).learn(50)
        seconds = time.process_time() - start
        score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 20, seed=1000), 20)
        upright_q = model.q_values(np.zeros(4)).max()
        print(f"CartPole, seed {seed}: return {score:.0f}, Q when upright {upright_q:.0f}, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds, starting at 100")
    seeds = range(100, 100 + parser.parse_args().seeds)
    torch.set_num_threads(1)
    benchmark_cartpole(seeds)
    benchmark_frozen_lake(seeds)

"""`TabularQLearning` with no arguments on three toy-text tasks, and its speed relative to the bare VecEnv.

    python benchmarks/tabular.py

Scores are exact: each greedy policy is evaluated on the env's own transition table, within its time limit.
"""

import argparse
import statistics
import time

import gymnasium as gym
import numpy as np

from sb3_qext import TabularQLearning

STEPS_BY_TASK = {"CliffWalking-v1": 100_000, "Taxi-v4": 500_000, "FrozenLake-v1": 200_000}
EXTRA_VARIANTS = {"CliffWalking-v1": [{"double": True, "learning_rate": 0.1}]}
GAMMA = 0.99
# For CliffWalking, which has none.
TIME_LIMIT = 200


class Dynamics:
    """A toy-text env's dynamics as arrays."""

    def __init__(self, env_id: str) -> None:
        env = gym.make(env_id)
        self.time_limit = env.spec.max_episode_steps or TIME_LIMIT
        self.initial_probabilities = env.unwrapped.initial_state_distrib
        self.rewards = np.zeros((env.observation_space.n, env.action_space.n))
        self.transitions = np.zeros((*self.rewards.shape, len(self.rewards)))
        for state, action in np.ndindex(self.rewards.shape):
            for probability, next_state, reward, terminated in env.unwrapped.P[state][action]:
                self.rewards[state, action] += probability * reward
                self.transitions[state, action, next_state] += probability * (not terminated)

    def run_value_iteration(self) -> np.ndarray:
        q_values = np.zeros_like(self.rewards)
        for _ in range(2000):
            q_values = self.rewards + GAMMA * self.transitions @ q_values.max(axis=1)
        return q_values

    def compute_mean_return(self, q_values: np.ndarray) -> float:
        greedy_indices = np.arange(len(q_values)), q_values.argmax(axis=1)
        rewards, transitions, returns = (
            self.rewards[greedy_indices],
            self.transitions[greedy_indices],
            np.zeros(len(q_values)),
        )
        for _ in range(self.time_limit):
            returns = rewards + transitions @ returns
        return float(self.initial_probabilities @ returns)


def print_scores(seeds: range) -> None:
    for env_id, steps in STEPS_BY_TASK.items():
        dynamics = Dynamics(env_id)
        optimal_return = dynamics.compute_mean_return(dynamics.run_value_iteration())
        print(f"{env_id}, {steps:,} steps; value iteration {optimal_return:.3f}")
        for arguments in [{}, {"double": True}, *EXTRA_VARIANTS.get(env_id, [])]:
            agents = (TabularQLearning("TabularPolicy", env_id, seed=seed, **arguments) for seed in seeds)
            returns = [dynamics.compute_mean_return(agent.learn(steps).q_table) for agent in agents]
            print(f"  {arguments}:", *(f"{value:.3f}" for value in returns), flush=True)


def measure_relative_speed(env_id: str, steps: int = 20_000, rounds: int = 5) -> float:
    """The agent's steps per second of CPU time, as a fraction of its VecEnv's with presampled actions."""
    ratios = []
    for seed in range(rounds):
        agent = TabularQLearning("TabularPolicy", env_id, seed=seed)
        actions = np.random.default_rng(seed).integers(agent.action_space.n, size=(steps, 1))
        agent.env.reset()
        start = time.process_time()
        for action in actions:
            agent.env.step(action)
        learn_start = time.process_time()
        agent.learn(steps)
        ratios.append((learn_start - start) / (time.process_time() - learn_start))
    return statistics.median(ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds, starting at 100")
    print_scores(range(100, 100 + parser.parse_args().seeds))
    for env_id in (*STEPS_BY_TASK, "Blackjack-v1", "MountainCar-v0"):
        print(f"{env_id}: {measure_relative_speed(env_id):.2f} of the bare VecEnv's speed")

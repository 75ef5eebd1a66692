"""Agents with default settings, trained with one corrupted reward or observation and evaluated on the clean env.

    python benchmarks/outliers.py benchmarks/outliers.csv Rainbow CartPole-v1 --seeds 0 --faults none reward=1e9@500

A fault is `reward=VALUE@STEP` or `obsINDEX=VALUE@STEP`; step 0 is the first reset. `goal=VALUE` is a real large
reward, given at every termination. Each run is appended to the CSV file, and a run that the file already has is
skipped. A score is the greedy policy's mean return on 20 episodes.
"""

import argparse
import csv
import re
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_qext

COLUMNS = ["agent", "task", "steps", "seed", "fault", "score", "warned"]


class FaultInjection(gym.Wrapper):
    """Replaces the reward or one observation feature at one step."""

    def __init__(self, env: gym.Env, fault: str) -> None:
        super().__init__(env)
        match = re.fullmatch(r"(?:reward|obs(\d+))=(.+)@(\d+)", fault)
        if match is None:
            raise ValueError(f"Expected `reward=VALUE@STEP` or `obsINDEX=VALUE@STEP`, got {fault!r}.")
        self.feature_index = None if match[1] is None else int(match[1])
        self.value, self.fault_step, self.step_count = float(match[2]), int(match[3]), 0

    def corrupt_observation(self, observation: Any) -> Any:
        if self.feature_index is not None and self.step_count == self.fault_step:
            observation = observation.copy()
            observation[self.feature_index] = self.value
        return observation

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self.corrupt_observation(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self.step_count += 1
        if self.feature_index is None and self.step_count == self.fault_step:
            reward = self.value
        return self.corrupt_observation(observation), reward, *rest


class GoalReward(gym.Wrapper):
    def __init__(self, env: gym.Env, reward: float) -> None:
        super().__init__(env)
        self.goal_reward = reward

    def step(self, action: Any) -> Any:
        observation, reward, terminated, *rest = self.env.step(action)
        return observation, self.goal_reward if terminated else reward, terminated, *rest


def make_env(task: str, fault: str) -> gym.Env:
    if fault.startswith("goal="):
        return GoalReward(gym.make(task), float(fault.removeprefix("goal=")))
    return gym.make(task) if fault == "none" else FaultInjection(gym.make(task), fault)


def train_and_evaluate(agent: str, task: str, steps: int, seed: int, fault: str) -> tuple[float, bool]:
    """Return the score, and whether training warned of an outlier."""
    env = make_env(task, fault)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = getattr(sb3_qext, agent)("MlpPolicy", env, seed=seed, compile=True).learn(steps)
    evaluation_env = make_vec_env(task, 20, 10**6 + 100 * seed, env_kwargs={"render_mode": None})
    score = evaluate_policy(model, evaluation_env, 20)[0]
    return float(score), any("outlier" in str(warning.message) for warning in caught)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("agent")
    parser.add_argument("task")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--faults", nargs="+", default=["none"])
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    if not arguments.results.exists():
        arguments.results.write_text(",".join(COLUMNS) + "\n")
    finished_runs = [row[:-2] for row in csv.reader(arguments.results.read_text().splitlines())]
    for seed in arguments.seeds:
        for fault in arguments.faults:
            run = (arguments.agent, arguments.task, arguments.steps, seed, fault)
            if list(map(str, run)) not in finished_runs:
                score, has_warned = train_and_evaluate(*run)
                with arguments.results.open("a") as file:
                    print(*run, f"{score:.2f}", has_warned, sep=",", file=file)


if __name__ == "__main__":
    main()

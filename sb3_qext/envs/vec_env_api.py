"""Support for SuperSuit's wrapper, which forwards to a Gymnasium vector env that lacks parts of SB3's VecEnv API."""

from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv


def has_env_attribute(env: VecEnv, name: str) -> bool:
    return hasattr(env.unwrapped, "has_attr") and env.has_attr(name)


def complete_vec_env_api(env: VecEnv) -> None:
    """Add ``seed``, which SB3 calls, and ``info["TimeLimit.truncated"]``, without which no time limit bootstraps."""
    inner: Any = env.unwrapped
    if isinstance(inner, gym.vector.VectorEnv) and hasattr(type(inner), "step_wait") and not hasattr(inner, "seed"):
        vars(inner).update(seed=partial(_seed_by_reset, inner), step_wait=partial(_step_and_report_truncations, inner))


def _seed_by_reset(env: gym.vector.VectorEnv, seed: int | None = None) -> None:
    env.reset(seed=seed)


def _step_and_report_truncations(env: Any) -> Any:
    observations, rewards, terminations, truncations, infos = type(env).step_wait(env)
    infos = [
        # An agent that ends before the others has no last observation to bootstrap from.
        {**info, "TimeLimit.truncated": bool(truncated and not terminated and "terminal_observation" in info)}
        for info, terminated, truncated in zip(infos, terminations, truncations, strict=True)
    ]
    return observations, rewards, terminations, truncations, infos

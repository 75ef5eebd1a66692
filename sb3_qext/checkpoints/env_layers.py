"""Lists the layers of an env, which are its wrappers, its VecEnv and its sub-envs."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_qext.envs.workers import call_in_workers

type EnvLayer = gym.Env | VecEnv


def list_layers(env: EnvLayer | None) -> list[EnvLayer]:
    """Return the layers that are in this process, outermost first."""
    if env is None:
        return []
    if isinstance(env, VecEnvWrapper):
        return [env, *list_layers(env.venv)]
    if isinstance(env, DummyVecEnv):
        return [env, *(layer for sub_env in env.envs for layer in list_layers(sub_env))]
    return [env, *list_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def describe_layers(class_names: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in Counter(class_names).items())


def find_subprocess_env(env: EnvLayer | None) -> SubprocVecEnv | None:
    return next((layer for layer in list_layers(env) if isinstance(layer, SubprocVecEnv)), None)


def call_in_idle_workers(env: SubprocVecEnv, function: Callable[[gym.Env], None]) -> None:
    """Do nothing if the workers have exited, or if their next reply would be the result of an interrupted step."""
    if not (env.waiting or env.closed):
        with suppress(EOFError, ConnectionError):
            call_in_workers(env, function, [()] * env.num_envs)

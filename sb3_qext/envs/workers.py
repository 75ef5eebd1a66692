"""Runs a function on each env of SB3's ``SubprocVecEnv``, in the env's own process."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

from stable_baselines3.common.vec_env import SubprocVecEnv

_ATTRIBUTE_NAME = "_sb3_qext_call"


def call_in_workers[T](env: SubprocVecEnv, function: Callable[..., T], arguments: Sequence[tuple]) -> list[T]:
    """Return ``function(sub_env, *arguments[index])`` for each worker. An exception terminates the worker."""
    env.set_attr(_ATTRIBUTE_NAME, partial(_call_with_worker_env, function))
    for remote, worker_arguments in zip(env.remotes, arguments, strict=True):
        remote.send(("env_method", (_ATTRIBUTE_NAME, worker_arguments, {})))
    return [remote.recv() for remote in env.remotes]


def _call_with_worker_env[T](function: Callable[..., T], *arguments: object) -> T:
    # No command of the worker passes its env to a callable, so the env is read from the frame of the worker's loop.
    env = sys._getframe(1).f_locals["env"]
    delattr(env, _ATTRIBUTE_NAME)
    return function(env, *arguments)

"""A temporary hook on the ``step`` of a VecEnv's sub-envs. This is the only change that is made to a user's env.

A VecEnv resets a sub-env before it returns the last step of an episode. By then the env may have overwritten the
arrays of that step, and its action mask belongs to the next episode. Both have to be read inside the step. A wrapper
cannot do that, since the env of a ``SubprocVecEnv`` worker cannot be replaced.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_qext.envs.workers import call_in_workers

MASK_METHOD = "action_masks"
_SCALAR_TYPES = (float, int, np.generic)
# Gymnasium leaves the types of observations and of the values of `info` to the env.
type StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class StepGuard:
    """Converts the reward to a scalar, and copies the last observation and info of an episode.

    :param mask_env: If given, the result of its ``action_masks()`` is added to the info.
    """

    def __init__(self, env: gym.Env, mask_env: gym.Env | None) -> None:
        self._env, self.mask_env = env, mask_env
        self.instance_step: Callable[[object], StepResult] | None = vars(env).get("step")
        """The ``step`` that the user has assigned to the instance, if any."""

    def __call__(self, action: object) -> StepResult:
        env, step = self._env, self.instance_step
        result = step(action) if step else type(env).step(env, action)
        if result[2] or result[3]:
            observation, reward, terminated, truncated, info = result
            observation = observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
            result = observation, convert_reward(reward), terminated, truncated, copy.deepcopy(info) if info else {}
        elif not isinstance(result[1], _SCALAR_TYPES):
            result = (result[0], convert_reward(result[1]), *result[2:])
        # An env need not define legal actions for a terminal state.
        if self.mask_env is None or result[2]:
            return result
        return *result[:4], {**result[4], MASK_METHOD: np.array(self.mask_env.get_wrapper_attr(MASK_METHOD)())}


def convert_reward(reward: object) -> SupportsFloat:
    if isinstance(reward, _SCALAR_TYPES):
        return reward
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected one number as the `reward` of `env.step`, got {reward!r}. Reduce it to a scalar, for example "
            "with `gymnasium.wrappers.TransformReward`."
        ) from error


@contextmanager
def guard_steps(env: VecEnv, *, report_masks: bool = True) -> Iterator[None]:
    """Install a `StepGuard` on each sub-env, and restore the sub-envs on exit.

    :param report_masks: Sub-envs that have ``action_masks()`` put its result in ``info["action_masks"]``.
    """
    install_step_guards(env, report_masks=report_masks)
    # After an exception such as Ctrl-C, a worker may have exited or hold a result that has not been received.
    are_workers_usable = False
    try:
        yield
        are_workers_usable = True
    finally:
        uninstall_step_guards(env, include_workers=are_workers_usable)


def install_step_guards(env: VecEnv, *, report_masks: bool = True) -> None:
    call_on_sub_envs(env, partial(_install_guards, report_masks=report_masks))


def uninstall_step_guards(env: VecEnv, *, include_workers: bool = False) -> None:
    inner = env.unwrapped
    if isinstance(inner, DummyVecEnv) or (include_workers and not getattr(inner, "closed", False)):
        call_on_sub_envs(env, _uninstall_guards)


@contextmanager
def suspend_step_guards(sub_env: gym.Env) -> Iterator[None]:
    """Remove the guards of one sub-env for the duration of the block, so that its saved state does not contain them."""
    guard = vars(_find_guarded_envs(sub_env)[0]).get("step")
    _uninstall_guards(sub_env)
    try:
        yield
    finally:
        if isinstance(guard, StepGuard):
            _install_guards(sub_env, report_masks=guard.mask_env is not None)


def call_on_sub_envs[T](env: VecEnv, function: Callable[[gym.Env], T]) -> list[T]:
    """Return ``function(sub_env)`` for each env of a ``DummyVecEnv`` or ``SubprocVecEnv``, or else an empty list."""
    inner = env.unwrapped
    if isinstance(inner, SubprocVecEnv):
        return call_in_workers(inner, function, [()] * inner.num_envs)
    return list(map(function, inner.envs)) if isinstance(inner, DummyVecEnv) else []


def has_mask_method(sub_env: gym.Env) -> bool:
    return sub_env.has_wrapper_attr(MASK_METHOD) and callable(sub_env.get_wrapper_attr(MASK_METHOD))


def _install_guards(sub_env: gym.Env, report_masks: bool) -> None:
    _uninstall_guards(sub_env)
    mask_env = sub_env if report_masks and has_mask_method(sub_env) else None
    for index, env in enumerate(_find_guarded_envs(sub_env)):
        vars(env)["step"] = StepGuard(env, mask_env if index == 0 else None)


def _uninstall_guards(sub_env: gym.Env) -> None:
    """A guard stays if the user has since replaced ``step`` with a function that calls it."""
    for env in _find_guarded_envs(sub_env):
        if isinstance(guard := vars(env).get("step"), StepGuard):
            if guard.instance_step is None:
                del vars(env)["step"]
            else:
                vars(env)["step"] = guard.instance_step


def _find_guarded_envs(env: gym.Env) -> list[gym.Env]:
    """Return the outermost wrapper, and the env in each ``Monitor``, which converts the reward and writes the info."""
    guarded_envs = [] if type(env) is Monitor else [env]
    while isinstance(env, gym.Wrapper):
        if isinstance(env, Monitor):
            guarded_envs.append(env.env)
        env = env.env
    return guarded_envs

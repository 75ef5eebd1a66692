"""Builds the training and evaluation envs from the ``env`` settings."""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, get_method, instantiate
from omegaconf import OmegaConf
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_qext.envs.atari import AtariVecEnv, is_ale_env
from sb3_qext.envs.atari_scores import ReferenceScores, get_reference_scores
from sb3_qext.envs.nested import flatten_if_nested
from sb3_qext.envs.single import SingleEnv
from sb3_qext.envs.wrapping import check_array_observations
from sb3_qext.experiments.config.overrides import escape_interpolations
from sb3_qext.experiments.config.settings import EnvSettings
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.env_subprocesses import SubprocVecEnv
from sb3_qext.extras import require_extra

_ATARI_SCORING_KWARGS = {"clip_rewards": False, "life_signal": False}


def make_training_env(settings: EnvSettings, threads: int) -> VecEnv:
    if _get_vec_env_class(settings) is None:
        vec_env_class = SubprocVecEnv if settings.subprocess else DummyVecEnv
        return vec_env_class([partial(_make_monitored_env, settings)] * settings.n_envs)
    if settings.subprocess:
        raise UsageError(f"{settings._target_} is a VecEnv, so env.subprocess must be false.")
    thread_kwargs = {"threads": threads} if _is_native_atari(settings) and "threads" not in settings.kwargs else {}
    return _instantiate_env(settings, {"n_envs": settings.n_envs, **thread_kwargs})


def make_env(settings: EnvSettings, extra_kwargs: Mapping[str, object], *, for_scores: bool = False) -> gym.Env:
    """Return a single env with its wrappers.

    :param for_scores: Disable Atari's reward clipping and life-loss terminations, which are for training only.
    """
    if _get_vec_env_class(settings) is None:
        return _instantiate_env(settings, extra_kwargs)
    atari_kwargs = _ATARI_SCORING_KWARGS if for_scores and _is_native_atari(settings) else {}
    return SingleEnv(_instantiate_env(settings, {**extra_kwargs, **atari_kwargs, "n_envs": 1}))


def find_reference_scores(env: VecEnv) -> ReferenceScores | None:
    """Return the random and the human score, if the env is one of the standard Atari games."""
    if isinstance(env.unwrapped, AtariVecEnv):
        return get_reference_scores(env.unwrapped.game)
    spec = _get_spec(env)
    return get_reference_scores(spec.kwargs["game"]) if spec and "ale_py" in str(spec.entry_point) else None


def find_reward_threshold(env: VecEnv) -> float | None:
    """Return the return at which the env's registration considers the task solved."""
    spec = _get_spec(env)
    return None if spec is None or spec.reward_threshold is None else float(spec.reward_threshold)


def instantiate_values(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return plain containers, in which each nested mapping with a ``_target_`` is replaced by its instance."""
    config = OmegaConf.create(escape_interpolations(arguments))
    return instantiate(config, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)


def _get_spec(env: VecEnv) -> EnvSpec | None:
    return env.get_attr("spec", 0)[0] if env.has_attr("spec") else None


def _make_monitored_env(settings: EnvSettings) -> gym.Env:
    env = make_env(settings, {})
    check_array_observations(env.observation_space)
    # Monitor goes outside the wrappers: inside, it would miss the episodes that a wrapper ends. Atari has its own.
    return env if is_ale_env(env) else Monitor(env)


def _instantiate_env(settings: EnvSettings, extra_kwargs: Mapping[str, object]) -> Any:
    game_kwargs = {name: value for name in ("game", "protocol") if (value := getattr(settings, name)) is not None}
    for name in game_kwargs.keys() & settings.kwargs.keys():
        raise UsageError(f"env.{name} and env.kwargs.{name} are both set. Keep env.{name}.")
    kwargs = instantiate_values({**game_kwargs, **settings.kwargs, **extra_kwargs})
    if settings.id and settings.id.startswith("ALE/"):
        # Importing it registers these ids.
        with require_extra():
            importlib.import_module("ale_py")
    env = gym.make(settings.id, **kwargs) if settings.id else get_method(str(settings._target_))(**kwargs)
    if is_ale_env(env) and not is_wrapped(env, Monitor):
        # Inside the wrappers, which may clip the rewards and end an episode at each lost life.
        env = Monitor(env)
    for wrapper in settings.wrappers:
        wrapper_kwargs = {"_target_": wrapper} if isinstance(wrapper, str) else dict(wrapper)
        if "_target_" not in wrapper_kwargs:
            raise UsageError("Each of env.wrappers is a class's dotted path, or a mapping with that path as _target_.")
        wrapper_factory = get_method(wrapper_kwargs.pop("_target_"))
        if isinstance(env, VecEnv) and isinstance(wrapper_factory, type) and issubclass(wrapper_factory, gym.Env):
            raise UsageError(
                f"{settings._target_} is a VecEnv, so env.wrappers must be SB3's VecEnv wrappers, and "
                f"{wrapper_factory.__name__} wraps a Gymnasium env. For those, use env=gym with an env.id."
            )
        env = wrapper_factory(env, **instantiate_values(wrapper_kwargs))
    return env if isinstance(env, VecEnv) else flatten_if_nested(env)


def _get_vec_env_class(settings: EnvSettings) -> type[VecEnv] | None:
    target = settings._target_ and get_method(settings._target_)
    return target if isinstance(target, type) and issubclass(target, VecEnv) else None


def _is_native_atari(settings: EnvSettings) -> bool:
    return issubclass(_get_vec_env_class(settings) or object, AtariVecEnv)

"""Builds an agent's replay buffer, and converts a loaded buffer to the agent's settings."""

from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_qext.agents.core.configs import ReplayConfig
from sb3_qext.choices import Choices
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.replay.prioritized import PrioritizedReplayBuffer
from sb3_qext.tensors import map_observations

_QEXT_BUFFERS = (NStepReplayBuffer, PrioritizedReplayBuffer)
_LAYOUT_SETTINGS = ("buffer_size", "optimize_memory_usage")
_SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, sb3_buffers.NStepReplayBuffer)
# Schaul et al. 2016, section 4.
_PROPORTIONAL_DEFAULTS = {"alpha": 0.6, "beta": 0.4}
_RANK_DEFAULTS = {"alpha": 0.7, "beta": 0.5}


class BufferSpec(NamedTuple):
    """The constructor arguments of a buffer that are not in its config."""

    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    device: th.device
    env: VecEnv | None


def make_buffer(config: ReplayConfig, spec: BufferSpec) -> ReplayBuffer:
    buffer_class = config.replay_buffer_class or NStepReplayBuffer
    # With one step and no priorities, `NStepReplayBuffer` is equivalent to SB3's.
    if buffer_class in (NStepReplayBuffer, ReplayBuffer, DictReplayBuffer):
        buffer_class = PrioritizedReplayBuffer if config.prioritized else NStepReplayBuffer
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, ReplayBuffer)):
        raise ValueError(f"`replay_buffer_class` must be a subclass of SB3's ReplayBuffer, not {buffer_class!r}.")
    _check_buffer_class(config, buffer_class)
    if issubclass(buffer_class, NStepReplayBuffer) and buffer_class.sample not in [cls.sample for cls in _QEXT_BUFFERS]:
        raise ValueError(f"{buffer_class.__name__} overrides `sample`, but the agent calls `draw`: override `draw`.")

    options = dict(config.replay_buffer_kwargs)
    if options.get("gamma", config.gamma) != config.gamma:
        _raise_option_conflict("gamma", "gamma")
    if issubclass(buffer_class, NStepReplayBuffer):
        if config.n_steps not in (1, options.get("n_steps", config.n_steps)):
            _raise_option_conflict("n_steps", "n_steps")
        options = {"n_steps": config.n_steps, "gamma": config.gamma} | options
    if issubclass(buffer_class, PrioritizedReplayBuffer):
        options = _get_priority_options(config) | options
    if issubclass(buffer_class, HerReplayBuffer):
        if spec.env is None:
            raise ValueError("HerReplayBuffer needs the env: pass `env` to `load`.")
        options["env"] = spec.env
    return buffer_class(
        config.buffer_size,
        spec.observation_space,
        _get_stored_action_space(spec.action_space),
        device=spec.device,
        n_envs=spec.n_envs,
        optimize_memory_usage=config.optimize_memory_usage,
        **options,
    )


def _get_stored_action_space(space: spaces.Space) -> spaces.Space:
    """Stored actions are flat and zero-based, which the shape and dtype of the env's space may not allow."""
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return spaces.MultiDiscrete(Choices(space).sizes)
    return space


def _get_priority_options(config: ReplayConfig) -> dict[str, object]:
    buffer_kwargs = config.replay_buffer_kwargs
    if config.prioritized and buffer_kwargs.get("by_rank") == (config.prioritized != "rank"):
        _raise_option_conflict("by_rank", "prioritized")
    options = {"by_rank": buffer_kwargs.get("by_rank", config.prioritized == "rank")}
    for name, default in (_RANK_DEFAULTS if options["by_rank"] else _PROPORTIONAL_DEFAULTS).items():
        value = getattr(config, f"prioritized_{name}")
        if value is not None and buffer_kwargs.get(name, value) != value:
            _raise_option_conflict(name, f"prioritized_{name}")
        options[name] = default if value is None else value
    return options


def _raise_option_conflict(option: str, argument: str) -> NoReturn:
    raise ValueError(
        f"`replay_buffer_kwargs[{option!r}]` contradicts the agent's `{argument}`: remove it, and set `{argument}`."
    )


def _check_buffer_class(config: ReplayConfig, buffer_class: type) -> None:
    for name, is_enabled, required_class in (
        ("n_steps", config.n_steps > 1, NStepReplayBuffer),
        ("prioritized", config.prioritized, PrioritizedReplayBuffer),
    ):
        if is_enabled and not issubclass(buffer_class, required_class):
            raise ValueError(
                f"`{name}={getattr(config, name)!r}` is not supported by {buffer_class.__module__}."
                f"{buffer_class.__name__}: disable it, or use sb3_qext.{required_class.__name__} or a subclass of it."
            )


def check_mask_storage(buffer: ReplayBuffer, env_has_masks: bool) -> None:
    """Raise unless all transitions in ``buffer``, or none, will have action masks."""
    if not env_has_masks:
        if getattr(buffer, "has_masks", False):
            raise ValueError(
                "The replay buffer holds action masks, and now there are none: give the env its `action_masks()`, or "
                "empty the buffer with `model.replay_buffer.reset()`."
            )
    elif not isinstance(buffer, NStepReplayBuffer):
        raise ValueError(
            f"The env has action masks, which {type(buffer).__name__} cannot store: omit `replay_buffer_class`, "
            "or pass `use_masking=False`."
        )
    elif buffer.size() and not buffer.has_masks:
        raise ValueError(
            "The env has action masks, and the transitions in the replay buffer have none, so their targets would "
            "include illegal actions: empty it with `model.replay_buffer.reset()`, or pass `use_masking=False`."
        )


def convert_loaded_buffer(loaded: ReplayBuffer, config: ReplayConfig, spec: BufferSpec) -> ReplayBuffer:
    """Return a buffer with the transitions of ``loaded``, and the n-step and priority settings of ``config``."""
    layouts = {"observation_space": _get_observation_layout, "action_space": _get_stored_action_space, "n_envs": int}
    for name, get_layout in layouts.items():
        if get_layout(getattr(loaded, name)) != get_layout(getattr(spec, name)):  # type: ignore[operator]
            raise ValueError(
                f"The saved replay buffer has {name} {getattr(loaded, name)} and the model {getattr(spec, name)}: "
                "load it into a model whose env matches."
            )
    converted = make_buffer(replace(config, buffer_size=loaded.buffer_size * loaded.n_envs), spec)
    if type(loaded) not in (*_QEXT_BUFFERS, *_SB3_BUFFERS):
        # A user's class may hold more than transitions, so it is kept.
        _check_buffer_class(config, type(loaded))
        if isinstance(loaded, NStepReplayBuffer):
            loaded.n_steps = getattr(converted, "n_steps", 1)
        loaded.device = spec.device
        return loaded
    if isinstance(loaded, NStepReplayBuffer) and type(converted) is type(loaded):
        # Replacing its settings saves a copy of every transition. The storage layout stays the saved one.
        settings = {name: value for name, value in converted.get_settings().items() if name not in _LAYOUT_SETTINGS}
        vars(loaded).update(settings, device=spec.device)
        vars(loaded).pop("_annealed_beta", None)
        return loaded
    if isinstance(loaded, NStepReplayBuffer) and isinstance(converted, NStepReplayBuffer):
        # Annealing starts from the model's own `prioritized_beta`, not from the value that the saved one had reached.
        converted.load_state_dict(loaded.state_dict() | {"beta_schedule": None})
    else:
        _copy_transitions(loaded, converted)
    return converted


def _copy_transitions(source: ReplayBuffer, destination: ReplayBuffer) -> None:
    """Add every row of ``source``, oldest first."""
    # Under `optimize_memory_usage`, a full SB3 buffer has overwritten its oldest observation.
    lacks_oldest_row = source.full and source.optimize_memory_usage and not isinstance(source, NStepReplayBuffer)
    for row in np.arange(source.pos - source.size() + lacks_oldest_row, source.pos) % source.buffer_size:
        if isinstance(source, NStepReplayBuffer):
            next_obs = source.get_next_observations(int(row))
        elif source.optimize_memory_usage:
            next_obs = source.observations[(row + 1) % source.buffer_size]
        else:
            next_obs = map_observations(itemgetter(row), source.next_observations)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        obs = map_observations(itemgetter(row), source.observations)
        destination.add(obs, next_obs, source.actions[row], source.rewards[row], source.dones[row], infos)


def _get_observation_layout(space: spaces.Space) -> object:
    """Return what determines the stored arrays. Bounds may differ, as they do under VecNormalize."""
    if isinstance(space, spaces.Dict):
        return {key: _get_observation_layout(subspace) for key, subspace in space.items()}
    return space.shape if isinstance(space, spaces.Box) else space

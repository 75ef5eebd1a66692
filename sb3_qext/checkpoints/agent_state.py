"""Saves an agent's ``state_dict``, its replay buffer and the values that its logger has not written yet."""

import time
from types import SimpleNamespace

import numpy as np
import torch as th
from stable_baselines3.her import HerReplayBuffer

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.checkpoints.agent_settings import list_run_objects
from sb3_qext.checkpoints.archive import CheckpointReader, release_mapped_pages
from sb3_qext.checkpoints.frames import FrameFiles
from sb3_qext.checkpoints.objects.allowlist import UntrustedContentError, check_method_override
from sb3_qext.checkpoints.objects.attribute_names import find_class_state_names
from sb3_qext.checkpoints.objects.graph import is_scalar
from sb3_qext.checkpoints.objects.kinds import is_user_defined
from sb3_qext.checkpoints.objects.restorer import Secrets
from sb3_qext.checkpoints.objects.tracker import ObjectTracker
from sb3_qext.checkpoints.setting_checks import Differences, describe_restore_errors
from sb3_qext.envs.seeds import derive_resume_seed
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import StateDict

EPISODE_ATTRIBUTES = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_LOGGER_TABLES = ("name_to_value", "name_to_count", "name_to_excluded")


def save_agent(model: BaseAgent, secrets: Secrets) -> StateDict:
    state, logger = model.state_dict(), model.logger
    # The action noise is a setting too, and is tracked with the others.
    state["run"].pop("action_noise", None)
    tracker, holder = _track_extra_state(model, secrets)
    holder.extra = state.pop("extra")
    logged_keys = [key for key, value in logger.name_to_value.items() if is_scalar(value)]
    tables = {name: getattr(logger, name) for name in _LOGGER_TABLES}
    return {
        "state": state,
        "extra": tracker.save(),
        "module_options": {name: _get_module_options(module) for name, module in _get_modules(model).items()},
        "logger": {name: {key: table[key] for key in logged_keys if key in table} for name, table in tables.items()},
        "elapsed_ns": time.time_ns() - model.start_time,
    }


def restore_agent(
    model: BaseAgent, saved: StateDict, secrets: Secrets, *, with_optimizer: bool, trusted: bool
) -> Differences:
    """Return the parts of a subclass's state that cannot be restored."""
    tracker, holder = _track_extra_state(model, secrets)
    errors = tracker.restore(saved["extra"], trusted=trusted)
    if not trusted and isinstance(holder.extra, dict):
        errors |= _find_method_overrides(model, "model", holder.extra)
    state = saved["state"] | ({} if errors else {"extra": holder.extra})
    if not with_optimizer:
        state["parameters"] = {name: value for name, value in state["parameters"].items() if name != "policy.optimizer"}
    model.load_state_dict(state)
    for name, module in _get_modules(model).items():
        _set_module_options(module, saved["module_options"].get(name, {}))
    for name in _LOGGER_TABLES:
        getattr(model.logger, name).update(saved["logger"][name])
    model.start_time = time.time_ns() - saved["elapsed_ns"]
    return describe_restore_errors(errors)


def _find_method_overrides(owner: object, path: str, attributes: dict[str, object]) -> dict[str, str]:
    errors = {}
    for name, value in attributes.items():
        try:
            check_method_override(owner, str(name), value)
        except UntrustedContentError as error:
            errors[f"{path}.{name}"] = str(error)
    return errors


def _get_modules(model: BaseAgent) -> dict[str, th.nn.Module]:
    return dict(model.policy.named_modules()) if isinstance(model.policy, th.nn.Module) else {}


def _get_module_options(module: th.nn.Module) -> dict[str, float]:
    """Return what a module's ``state_dict`` omits: numbers such as dropout's ``p``, and each ``requires_grad``."""
    options = {name: value for name, value in vars(module).items() if isinstance(value, int | float) and name[0] != "_"}
    return options | {name: parameter.requires_grad for name, parameter in module.named_parameters(recurse=False)}


def _set_module_options(module: th.nn.Module, options: dict[str, float]) -> None:
    for name in options.keys() & _get_module_options(module).keys():
        if isinstance(parameter := getattr(module, name), th.nn.Parameter):
            parameter.requires_grad_(bool(options[name]))
        else:
            vars(module)[name] = options[name]


def _track_extra_state(model: BaseAgent, secrets: Secrets) -> tuple[ObjectTracker, SimpleNamespace]:
    """A subclass's own ``set_extra_state`` gets copies. Otherwise its attributes are restored in place."""
    has_own_hook = is_user_defined(type(model).get_extra_state)  # type: ignore[arg-type]
    holder = SimpleNamespace(extra=None if has_own_hook else model.get_extra_state())
    return ObjectTracker({"model": holder}, list_run_objects(model), secrets, is_state=True), holder


def save_replay_buffer(model: BaseAgent, secrets: Secrets) -> dict[str, object]:
    buffer = getattr(model, "replay_buffer", None)
    if buffer is None:
        return {}
    parts: dict[str, object] = {"buffer": _track_buffer(model, buffer, secrets)[0].save()}
    return parts | {"transitions": buffer.state_dict()} if isinstance(buffer, NStepReplayBuffer) else parts


def restore_replay_buffer(
    model: BaseAgent, checkpoint: CheckpointReader, frames: FrameFiles, secrets: Secrets, *, trusted: bool
) -> Differences:
    errors: dict[str, str] = {}
    buffer = getattr(model, "replay_buffer", None)
    if "transitions" in checkpoint and isinstance(buffer, NStepReplayBuffer):
        # A model that has trained already would otherwise hold the contents of both buffers.
        buffer.reset()
        transitions = checkpoint.read_part("transitions", memory_map=True)
        with release_mapped_pages(transitions):
            buffer.load_state_dict(frames.read_segments(transitions))  # type: ignore[arg-type]
    if "buffer" in checkpoint:
        tracker, holder = _track_buffer(model, buffer, secrets)
        errors = tracker.restore(checkpoint.read_part("buffer"), trusted=trusted)
        overrides = {} if trusted else _find_method_overrides(buffer, "replay_buffer", vars(holder))
        errors |= overrides
        vars(buffer).update({} if overrides else vars(holder))
    return describe_restore_errors(errors)


def _track_buffer(model: BaseAgent, buffer: object, secrets: Secrets) -> tuple[ObjectTracker, SimpleNamespace]:
    """Track the attributes that no ``state_dict`` declares: all of another library's buffer, or a subclass's own."""
    attributes = vars(buffer)
    if isinstance(buffer, NStepReplayBuffer):
        subclasses = () if is_user_defined(type(buffer).state_dict) else filter(is_user_defined, type(buffer).__mro__)  # type: ignore[arg-type]
        names = {name for subclass in subclasses for name in find_class_state_names(subclass)}
        attributes = {name: value for name, value in attributes.items() if name in names}
    holder = SimpleNamespace(**attributes)
    return ObjectTracker({"replay_buffer": holder}, list_run_objects(model), secrets, is_state=True), holder


def start_new_episodes(model: BaseAgent) -> None:
    """Continue without the saved env, on seeds that the run has not used."""
    buffer, env = getattr(model, "replay_buffer", None), model.env
    assert env is not None
    if isinstance(buffer, NStepReplayBuffer):
        buffer.end_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    if model.seed is not None:
        env.seed(derive_resume_seed(model.seed, model.num_timesteps))
    model._last_obs = env.reset()  # type: ignore[assignment]
    model._last_episode_starts = np.ones(env.num_envs, bool)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()

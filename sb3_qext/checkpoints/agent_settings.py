"""Tracks an agent's settings: those that it had when ``learn`` started, and the changes that callbacks have made."""

from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import TypedDict

import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.checkpoints.env_layers import list_layers
from sb3_qext.checkpoints.objects.descriptions import describe_values
from sb3_qext.checkpoints.objects.restorer import SavedNodes, Secrets
from sb3_qext.checkpoints.objects.tracker import ObjectTracker, save_value
from sb3_qext.checkpoints.setting_checks import Differences, compare_settings, describe_restore_errors

DERIVED_SCHEDULE_NAMES = ("lr_schedule", "exploration_schedule")
_OTHER_SETTING_NAMES = (*DERIVED_SCHEDULE_NAMES, "policy_class", "n_envs", "observation_space", "action_space")
_ROOT_KEY = "model"
_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


class SavedSettings(TypedDict):
    initial: dict[str, str]
    """A description of each setting when ``learn`` started."""
    latest: dict[str, str]
    """A description of each setting that the run has assigned."""
    changes: SavedNodes
    schedules: dict[str, SavedNodes]
    """The initial schedules, which the model's own file only approximates."""


def list_agent_objects(model: BaseAgent) -> dict[str, object]:
    """Return the objects that other state may refer to, and that the agent saves itself."""
    objects: dict[str, object] = {"agent": model, "logger": model.logger}
    objects |= {name: getattr(model, name, None) for name in ("policy", "q_net", "q_net_target", "replay_buffer")}
    objects["optimizer"] = getattr(model.policy, "optimizer", None)
    return {key: value for key, value in objects.items() if value is not None}


def list_run_objects(model: BaseAgent) -> dict[str, object]:
    return list_agent_objects(model) | {f"env layer {i}": layer for i, layer in enumerate(list_layers(model.env))}


class SettingsTracker:
    """Create it before anything is restored."""

    def __init__(self, model: BaseAgent, secrets: Secrets) -> None:
        self._model, self._secrets = model, secrets
        self._initial_values = self._get_values()
        self._settings = SimpleNamespace(**self._initial_values)
        self._external_objects = list_run_objects(model)
        self._objects = ObjectTracker(
            {_ROOT_KEY: self._settings}, self._external_objects, secrets, boundary_types=(BaseCallback,)
        )
        self._initial_descriptions = describe_values(self._initial_values, self._external_objects, secrets)
        # A dataset that the run collects is state. Any other is hashed once, since it can be large.
        is_collected = isinstance(source := getattr(model, "dataset", None), str) and source == "random"
        transitions = None if is_collected else getattr(model, "_transitions", None)
        self._dataset_description = describe_values({} if transitions is None else {"dataset": transitions}, {}, {})

    def _get_values(self) -> dict[str, object]:
        model = self._model
        values = {name: getattr(model, name) for name in _OTHER_SETTING_NAMES if hasattr(model, name)}
        return model.get_settings() | values | {"total_timesteps": model._total_timesteps}

    def add_external_objects(self, objects: Mapping[str, object]) -> None:
        self._external_objects |= objects
        self._objects.add_external_objects(objects)

    def save(self) -> SavedSettings:
        self._model.apply_setting_changes()
        vars(self._settings).update(values := self._get_values())
        changes = self._objects.save()
        assigned = {name: values[name] for name in _list_assigned_names(changes)}
        schedules = {name: self._initial_values.get(name) for name in ("learning_rate", *DERIVED_SCHEDULE_NAMES)}
        return {
            "initial": self._describe_initial_settings(changes),
            "latest": describe_values(assigned, self._external_objects, self._secrets),
            "changes": changes,
            "schedules": {
                name: save_value(schedule, self._external_objects, self._secrets)
                for name, schedule in schedules.items()
                if callable(schedule)
            },
        }

    def _describe_initial_settings(self, changes: SavedNodes) -> dict[str, str]:
        nested_changes = {key: node for key, node in changes.items() if key != _ROOT_KEY}
        return self._objects.describe_settings(_ROOT_KEY, nested_changes) | self._dataset_description

    def compare(self, saved: SavedSettings) -> Differences:
        differences = compare_settings(self._describe_initial_settings(saved["changes"]), saved["initial"])
        # After an exception in this process, the model still has the values that callbacks gave it.
        ignored = saved["latest"].keys() - compare_settings(self._initial_descriptions, saved["latest"]).keys()
        if differences.keys() - set(DERIVED_SCHEDULE_NAMES):
            # They follow from other settings, which the message names.
            ignored |= set(DERIVED_SCHEDULE_NAMES)
        return {name: message for name, message in differences.items() if name not in ignored}

    def restore_changes(self, saved: SavedSettings, kept_names: Collection[str], *, trusted: bool) -> Differences:
        """Repeat the run's changes, other than to ``kept_names``, and return those that cannot be restored."""
        if "learning_rate" in kept_names:
            kept_names = {*kept_names, "lr_schedule"}
        prefixes = tuple(f"{_ROOT_KEY}.{name}{separator}" for name in kept_names for separator in ".[(")
        changes = {key: node for key, node in saved["changes"].items() if not f"{key}.".startswith(prefixes)}
        errors = self._objects.restore(changes, trusted=trusted)
        for name in _list_assigned_names(changes):
            if name in self._initial_values and name not in kept_names and f"{_ROOT_KEY}.{name}" not in errors:
                setattr(self._model, name, getattr(self._settings, name))
        return describe_restore_errors({path.removeprefix(f"{_ROOT_KEY}."): reason for path, reason in errors.items()})


def _list_assigned_names(changes: SavedNodes) -> list[str]:
    return list(changes[_ROOT_KEY]["fields"]) if _ROOT_KEY in changes else []


def describe_structure(model: BaseAgent) -> dict[str, str]:
    """Describe what a callback can change about the model, but a checkpoint cannot rebuild."""
    policy = model.policy
    modules = list(policy.modules()) if isinstance(policy, th.nn.Module) else []
    optimizer = getattr(policy, "optimizer", None)
    owners = [*modules, optimizer, *(policy.parameters() if modules else ())]
    tables = (getattr(owner, name, None) or {} for owner in owners for name in _HOOK_TABLES)
    hooks = (hook for table in tables for hook in table.values())
    user_hooks = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(("sb3_qext.", "torch."))]
    group_sizes = [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]
    return {
        "policy": describe_values({"modules": [type(module) for module in modules]}, {}, {})["modules"],
        "optimizer": f"{type(optimizer).__name__} with parameter groups of {group_sizes}",
        "replay_buffer": type(getattr(model, "replay_buffer", None)).__name__,
        "hooks": str(sorted(getattr(hook, "__name__", type(hook).__name__) for hook in user_hooks)),
    }

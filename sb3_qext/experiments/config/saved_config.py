"""Converts a run's ``config.yaml`` back to its settings, and compares configs."""

import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from sb3_qext.experiments.config.redaction import REDACTED, flatten_config, list_redacted_leaves
from sb3_qext.experiments.config.settings import Settings, is_operational_setting
from sb3_qext.experiments.errors import UsageError


def parse_settings(config: Mapping[str, Any]) -> Settings:
    """OmegaConf is not used, because it would read ``${`` in an already resolved value as an interpolation."""
    groups: dict[str, Any] = {
        setting.name: setting.type(**config[setting.name])
        for setting in fields(Settings)
        if isinstance(setting.type, type) and is_dataclass(setting.type)
    }
    return Settings(**{**config, **groups})


def get_result_settings(config: Mapping[str, object]) -> dict[str, object]:
    """Return the settings that affect a run's results, by dotted key."""
    return {key: value for key, value in flatten_config(config).items() if not is_operational_setting(key)}


def describe_differences(saved_config: Mapping[str, object], config: Mapping[str, object]) -> list[str]:
    """Describe each setting that affects the results and differs between two redacted configs."""
    old, new = ({key: repr(value) for key, value in get_result_settings(c).items()} for c in (saved_config, config))
    return [
        f"{key} is {new.get(key, 'not set')} and was {old.get(key, 'not set')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def restore_secrets(config: dict[str, object], variables: Mapping[str, str], secrets: Mapping[str, object]) -> None:
    """Replace the redacted values in ``config``, in place.

    :param variables: The environment variable that supplies a setting, by dotted key.
    :param secrets: The values of the other redacted settings, by dotted key.
    """
    instructions = []
    for key, parent, name in list_redacted_leaves(config):
        if key in variables and variables[key] in os.environ:
            parent[name] = parent[name].replace(REDACTED, os.environ[variables[key]])
        elif key in variables:
            instructions.append(f"set the environment variable {variables[key]}")
        elif key in secrets:
            parent[name] = secrets[key]
        # W&B receives its settings in their redacted form.
        elif not key.startswith("wandb."):
            instructions.append(f"add {key}=VALUE to the command")
    if instructions:
        raise UsageError(f"The run's secrets were not saved: {' and '.join(dict.fromkeys(instructions))}.")

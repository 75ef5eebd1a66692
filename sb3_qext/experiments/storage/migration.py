"""Converts the config of a run directory in format 1. No other module in ``experiments`` contains an old default."""

from collections.abc import Mapping
from typing import Any

from sb3_qext.agents.serialization.migrations.defaults import UNRECORDED_DEFAULTS

# The settings that the earliest configs omit.
_OMITTED_SETTINGS: dict[str, dict[str, object]] = {
    "checkpoint": {"every": None, "save_env": True},
    "env": {"subprocess": False, "game": None, "protocol": None},
    "eval": {"bias_episodes": 0, "video_every": 0, "video_steps": 2000},
}
_DISCRETE_AGENTS = "DQN DoubleDQN DuelingDQN PrioritizedDQN NoisyDQN MunchausenDQN C51 QRDQN IQN Rainbow"
_CONTINUOUS_AGENTS = "ContinuousDQN NAF CEMDQN QTOpt"
_ARGUMENT_NAMES_BY_TARGET = {
    **{f"sb3_qext.{name}": tuple(UNRECORDED_DEFAULTS) for name in _DISCRETE_AGENTS.split()},
    **{f"sb3_qext.{name}": ("normalize_rewards",) for name in _CONTINUOUS_AGENTS.split()},
}


def migrate_config(config: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    """Return ``config`` in the current format. The file is left unchanged."""
    migrated = dict(config)
    if format_version > 1:
        return migrated
    for group, omitted in _OMITTED_SETTINGS.items():
        migrated[group] = _add_missing(config.get(group, {}), omitted)
    algo = config["algo"]
    names = [name for name in _ARGUMENT_NAMES_BY_TARGET.get(algo["_target_"], ()) if name not in algo]
    migrated["recipe"] = _add_missing(config["recipe"], {name: UNRECORDED_DEFAULTS[name] for name in names})
    return migrated


def select_recorded_defaults(target: str, class_defaults: Mapping[str, object]) -> dict[str, object]:
    """Return the class defaults that a new config must state to equal the migrated config of the same command."""
    return {
        name: class_defaults[name]
        for name, old_default in UNRECORDED_DEFAULTS.items()
        if name in class_defaults and (target in _ARGUMENT_NAMES_BY_TARGET or class_defaults[name] != old_default)
    }


def has_recorded_defaults(arguments: Mapping[str, object]) -> bool:
    """Whether ``arguments`` already contains every name that `select_recorded_defaults` can return."""
    return UNRECORDED_DEFAULTS.keys() <= arguments.keys()


def _add_missing(values: Mapping[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    return {**values, **{name: default for name, default in defaults.items() if name not in values}}

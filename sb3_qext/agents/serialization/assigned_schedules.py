"""Finds a schedule that was assigned to a model, which `load` would otherwise rebuild from the settings."""

import copy
from collections.abc import Collection

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule

from sb3_qext.agents.serialization.schedules import are_schedules_equal

# The prefixes of the settings that each schedule is built from.
_SETTING_PREFIXES = {
    "lr_schedule": ("learning_rate", "final_learning_rate"),
    "exploration_schedule": ("exploration_", "epsilon_greedy"),
}
SCHEDULE_NAMES = tuple(_SETTING_PREFIXES)


def find_assigned_schedules(model: BaseAlgorithm) -> dict[str, Schedule]:
    """Return the schedules that differ from those that the settings give, by attribute name."""
    rebuilt = copy.copy(model)
    if "lr_schedule" in vars(model):
        rebuilt._setup_lr_schedule()
    if "exploration_schedule" in vars(model):
        vars(rebuilt)["exploration_schedule"] = rebuilt._make_exploration_schedule()  # type: ignore[attr-defined]
    return {
        name: vars(model)[name]
        for name in SCHEDULE_NAMES
        if not are_schedules_equal(vars(model).get(name), vars(rebuilt).get(name))
    }


def find_overridden_schedules(supplied_names: Collection[str]) -> list[str]:
    """Return the names of the saved schedules that the arguments of `load` replace."""
    return [
        name
        for name, prefixes in _SETTING_PREFIXES.items()
        if any(supplied.startswith((name, *prefixes)) for supplied in supplied_names)
    ]

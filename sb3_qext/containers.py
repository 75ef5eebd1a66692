"""OmegaConf's containers, as Hydra passes them, in arguments that SB3 and torch expect as dicts and lists."""

import sys
from typing import Any


def convert_containers(value: Any) -> Any:
    """Return ``value`` with each OmegaConf container in it, at any depth, resolved and converted to a builtin one."""
    # Importing it takes time, and none of its objects can exist unless it has been imported.
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None:
        return value
    if omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if type(value) not in (dict, list, tuple):
        return value
    entries = list(value.values() if type(value) is dict else value)
    converted = list(map(convert_containers, entries))
    # An argument without one keeps its identity.
    if all(new is old for new, old in zip(converted, entries, strict=True)):
        return value
    return dict(zip(value, converted, strict=True)) if type(value) is dict else type(value)(converted)

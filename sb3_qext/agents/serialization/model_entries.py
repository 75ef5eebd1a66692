"""Reads the entries of a model's zip, and replaces or rejects those that need code."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch as th

from sb3_qext.agents.serialization.containers import CorruptFileError
from sb3_qext.agents.serialization.encoder import Encoder
from sb3_qext.agents.serialization.model_archive import ModelArchive
from sb3_qext.agents.serialization.object_builder import (
    SCHEDULE_ARGUMENTS,
    ObjectBuilder,
    UnavailableValue,
    UntrustedFileError,
    find_classes,
)
from sb3_qext.agents.serialization.saved_model import SavedModel

_OPTIMIZER_OPTIONS = ("optimizer_class", "optimizer_kwargs")
_OPTIONAL_SETTINGS = ("replay_buffer_class", "replay_buffer_kwargs", "action_noise")
# As text, these name something that the agent would import or open.
_LOCATION_SETTINGS = ("env", "dataset")
# A policy is built from these.
_POLICY_OPTION_DICTS = ("policy_kwargs", "policy_defaults")
_POLICY_SETTINGS = (*_POLICY_OPTION_DICTS, "observation_space", "action_space")


class UnavailableSetting(NamedTuple):
    """A setting that only training needs, and that ``placeholder`` replaces until the user supplies it."""

    placeholder: object
    message: str
    stored_value: object
    """The value that `save` writes for the setting, so that it is not lost."""


class PlaceholderSchedule:
    """Returns 0 during ``load``, where building the optimizer needs a learning rate, and raises afterwards."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.is_loading = True

    def __call__(self, progress_remaining: float) -> float:
        if not self.is_loading:
            raise UntrustedFileError(self.message)
        return 0.0


def read_entries(
    archive: ModelArchive,
    saved: SavedModel,
    custom_objects: Mapping[str, object],
    changes: Mapping[str, object],
    argument_names: Collection[str],
    *,
    trusted: bool,
) -> tuple[dict[str, Any], dict[str, UnavailableSetting]]:
    """Return the value of each entry, and the settings that training lacks. Raise for anything else that is missing.

    :param custom_objects: Replace entries, which are then not read.
    :param changes: The keyword arguments of ``load``, which do so too.
    """
    classes = find_classes([custom_objects, changes])
    values: dict[str, Any] = {}
    unavailable = {}
    for name, reader in saved.entry_readers.items():
        if name in custom_objects or (name in changes and name != "policy_kwargs"):
            values[name] = changes.get(name, custom_objects.get(name))
            continue
        builder = ObjectBuilder(trusted=trusted, classes=classes)
        values[name], stored_value = archive.read_entry(reader, builder)
        if name in _LOCATION_SETTINGS and isinstance(values[name], str) and not trusted:
            builder.record_unavailable(values[name], "would be imported or opened. To allow that, pass `trusted=True`")
        if name in _POLICY_SETTINGS:
            builder.check_setting(name, values[name])
        if not builder.unavailable:
            if name in _POLICY_OPTION_DICTS and not (trusted or isinstance(values[name], dict | None)):
                raise CorruptFileError(f"The saved `{name}` must be a dict, got a {type(values[name]).__name__}.")
            if name in changes:
                _check_policy_kwargs(values[name], changes[name])
        elif name not in changes:
            argument = f"`{name}=...`" if name in argument_names else f'`custom_objects={{"{name}": ...}}`'
            message = (
                f"The saved `{name}` needs {builder.describe_unavailable()}. To replace it, pass {argument} to `load`."
            )
            values[name] = _make_placeholder(name, values[name], message, builder)
            unavailable[name] = UnavailableSetting(values[name], message, stored_value)
    return values, unavailable


def _check_policy_kwargs(saved: object, given: object) -> None:
    # Equal partial functions compare unequal, and their encodings do not.
    if saved != given and Encoder().encode(saved) != Encoder().encode(given):
        raise ValueError(f"`load` cannot change `policy_kwargs` from the saved {saved} to {given}.")


def _make_placeholder(name: str, value: object, message: str, builder: ObjectBuilder) -> object:
    """Return a value with which the model can predict, or raise if there is none."""
    if builder.find_rejected_call() is None:
        if name in SCHEDULE_ARGUMENTS:
            return PlaceholderSchedule(message)
        if name in _OPTIONAL_SETTINGS:
            return {} if name.endswith("_kwargs") else None
        if name == "policy_kwargs" and isinstance(value, dict):
            optimizer_class = value.get("optimizer_class")
            if isinstance(optimizer_class, UnavailableValue) and builder.unavailable == [optimizer_class]:
                # SGD loads the state of any optimizer.
                options = {key: option for key, option in value.items() if key not in _OPTIMIZER_OPTIONS}
                return options | {"optimizer_class": th.optim.SGD}
    raise UntrustedFileError(message)

"""The files of ``policy.save``: the arguments of a policy's or network's constructor, and its state dict."""

from collections.abc import Mapping
from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.utils import ConstantSchedule, get_device

from sb3_qext.agents.serialization.containers import (
    DOCUMENT_NAME,
    ArchiveReader,
    read_tree,
    report_corruption,
    write_tree,
)
from sb3_qext.agents.serialization.migrations.pickle_files import read_pickled_policy
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, find_classes
from sb3_qext.agents.serialization.sklearn_types import REGRESSOR_ARGUMENTS
from sb3_qext.files import File, open_input, open_output

FORMAT_VERSION = 2
_KIND = "policy"
_STATE_KEY = "state_dict"
# A loaded policy is not trained, so SB3 gives it a constant too.
_UNUSED_SCHEDULE = {"lr_schedule": ConstantSchedule(0.0)}


def write_policy(path: File, arguments: Mapping[str, object], state: Mapping[str, object]) -> None:
    entries = {name: _UNUSED_SCHEDULE.get(name, value) for name, value in arguments.items()}
    with open_output(path) as file:
        write_tree(file, _KIND, FORMAT_VERSION, entries | {_STATE_KEY: dict(state)}, checksums=False)


def load_policy[Policy: BaseModel](
    cls: type[Policy], path: File, device: th.device | str, custom_objects: Mapping[str, object], *, trusted: bool
) -> Policy:
    arguments, state = _read_policy(path, custom_objects, trusted=trusted)
    policy = cls(**arguments)
    policy.load_state_dict(state)
    # A table is not a module, and stays on the CPU.
    return policy.to(get_device(device)) if isinstance(policy, th.nn.Module) else policy


def _read_policy(
    path: File, custom_objects: Mapping[str, object], *, trusted: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the constructor's arguments and the state dict. ``custom_objects`` replaces saved arguments."""
    builder = ObjectBuilder(trusted=trusted, classes=find_classes(custom_objects))
    replacements = _UNUSED_SCHEDULE | dict(custom_objects)
    with open_input(path) as file, report_corruption(file, _KIND):
        start, archive = file.tell(), ArchiveReader(file)
        if DOCUMENT_NAME in archive.entry_sizes:
            file.seek(start)
            arguments = read_tree(file, _KIND, FORMAT_VERSION, builder, replacements=replacements)
            state = arguments.pop(_STATE_KEY)
        else:
            arguments, state = read_pickled_policy(archive, builder, replacements)
    for name in arguments.keys() - replacements.keys() - REGRESSOR_ARGUMENTS:
        builder.check_setting(name, arguments[name])
    builder.raise_if_unavailable(f"The saved {_KIND}")
    return arguments, state

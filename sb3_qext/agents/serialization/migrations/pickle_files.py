"""Reads the files that are one pickle: replay buffers, ``VecNormalize`` wrappers, and policies of ``torch.save``."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import IO, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext.agents.serialization.containers import ArchiveReader
from sb3_qext.agents.serialization.migrations.pickled_objects import PickleConverter, TensorStorage
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.unpickling import PickledObject, get_global_name, read_pickle

_STORAGE_DTYPES = {
    f"torch:{name}Storage": dtype
    for name, dtype in (
        *(("Double", th.float64), ("Float", th.float32), ("Half", th.float16), ("BFloat16", th.bfloat16)),
        *(("Long", th.int64), ("Int", th.int32), ("Short", th.int16), ("Char", th.int8)),
        *(("Byte", th.uint8), ("Bool", th.bool)),
    )
}


def read_pickled_buffer(file: IO[bytes], builder: ObjectBuilder) -> object:
    buffer = PickleConverter(builder).convert(read_pickle(file), "replay_buffer")
    if isinstance(buffer, ReplayBuffer) and not hasattr(buffer, "handle_timeout_termination"):
        # SB3 before 1.1 did not record timeouts.
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    return buffer


def read_pickled_policy(
    archive: ArchiveReader, builder: ObjectBuilder, replacements: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, object]]:
    """Return the constructor's arguments, of which those in ``replacements`` are not read, and the state dict."""
    saved, converter = _read_torch_pickle(archive), PickleConverter(builder)
    if isinstance(saved, PickledObject):
        return _convert_tabular_policy(saved, converter)
    arguments = converter.convert({name: value for name, value in saved["data"].items() if name not in replacements})
    return arguments | {name: replacements[name] for name in saved["data"] if name in replacements}, converter.convert(
        saved["state_dict"]
    )


def _convert_tabular_policy(
    policy: PickledObject, converter: PickleConverter
) -> tuple[dict[str, object], dict[str, object]]:
    """A tabular policy was pickled as an object, with the functions of each index axis instead of ``bins``."""
    attributes, index = policy.state, policy.state["index"].state
    values, visits = converter.convert((attributes["values"], attributes["visits"]))
    space = converter.convert(index["_space"], "observation_space")
    subspaces = list(space.values()) if isinstance(space, spaces.Dict) else list(getattr(space, "spaces", [space]))
    is_binned = [
        isinstance(subspace, spaces.Box) for subspace in subspaces for _ in range(math.prod(subspace.shape or ()))
    ]
    bins = [_get_axis_bins(axis, converter) for axis in compress(index["_axes"], is_binned)]
    arguments = {
        "observation_space": space,
        "action_space": converter.convert(attributes["codec"].state["choices"].state["space"], "action_space"),
        "bins": bins or None,
        "double": len(values) == 2,
        "max_table_bytes": values.nbytes + visits.nbytes,
        "mask_source": converter.convert(attributes.get("mask_source")),
    }
    return arguments, {"values": th.from_numpy(values), "visits": th.from_numpy(visits)}


def _get_axis_bins(axis: PickledObject, converter: PickleConverter) -> object:
    size, _, position = axis.arguments
    function, (argument,), *_ = position.state
    function_name = str(get_global_name(function)).rpartition(":")[2]
    if function_name == "_edges_passed":
        return converter.convert(argument).tolist()
    # None gives each value of a Box of integers its own bin.
    return None if function_name == "_from_start" and size > 1 else size


def _read_torch_pickle(archive: ArchiveReader) -> Any:
    """``torch.load(weights_only=True)`` would reject the spaces and the classes in it."""
    directory = next(name for name in archive.entry_sizes if name.endswith("/data.pkl")).removesuffix("data.pkl")
    storages: dict[str, TensorStorage] = {}

    def read_storage(reference: tuple[Any, ...]) -> TensorStorage:
        _, storage_class, key, *_ = reference
        if key not in storages:
            dtype = _STORAGE_DTYPES[str(get_global_name(storage_class))]
            content = bytearray(archive.read_bytes(f"{directory}data/{key}"))
            storages[key] = TensorStorage(th.frombuffer(content, dtype=dtype) if content else th.empty(0, dtype=dtype))
        return storages[key]

    return read_pickle(archive.read_bytes(f"{directory}data.pkl"), read_storage)

"""Reads checkpoint format 1, and converts it to the parts of format 2.

The file is a header, pickles with their large arrays beside them, a JSON index and a checksum. Its pickles hold the
attributes of the agent, of each env layer and of each callback, and are untyped.
"""

import enum
import io
import json
import random
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import xxhash
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.serialization.class_names import find_subclass
from sb3_qext.agents.serialization.decoder import make_random_state
from sb3_qext.agents.serialization.migrations.checkpoint_1_callables import (
    CallableConverter,
    OmittedValue,
    Placeholder,
    make_named_placeholder,
    make_placeholder_class,
    migrate_callable_nodes,
)
from sb3_qext.agents.serialization.migrations.class_paths import migrate_class_path
from sb3_qext.agents.serialization.migrations.defaults import UNRECORDED_MODEL_DEFAULTS
from sb3_qext.agents.serialization.migrations.models import migrate_component_state, migrate_fitted_policy_state
from sb3_qext.agents.serialization.migrations.pickled_objects import (
    Converter,
    PickleConverter,
    TensorStorage,
)
from sb3_qext.agents.serialization.migrations.replay_buffers import migrate_buffer_state
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UnavailableValue
from sb3_qext.agents.serialization.unpickling import PickledObject, get_global_name, read_pickle

_MAGIC = b"sb3qckpt"
_NUMBER = struct.Struct("<Q")
_CHUNK_BYTES = 2**20
_STATE_ATTRIBUTES = frozenset(
    {
        *("num_timesteps", "_total_timesteps", "_num_timesteps_at_start", "_episode_num", "_n_updates", "_n_calls"),
        *("_current_progress_remaining", "_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer"),
        *("ep_success_buffer", "exploration_rate", "_n_target_updates", "_warm_up_start", "_td_error", "verdict"),
        *("bellman_residuals", "regressors", "value_scale"),
    }
)
# Any attribute that is not here, above or among the settings belongs to a user's subclass.
_OTHER_ATTRIBUTES = frozenset(
    {
        *("_stats_window_size", "_vec_normalize_env", "_network_settings", "policy_defaults", "_augmentation"),
        *("_initial_beta", "_support_monitor", "_unseen_observations", "_diagnostics", "_mask_tracker", "_states"),
        *("learned_with_masks", "_noise_period", "_noise_key", "_n_rewards", "_sum_of_squared_rewards", "_saved_bins"),
        *("policy_class", "replay_buffer", "_given_spaces", "_unlogged_actions", "_largest_reward", "action_noise"),
    }
)

_STORAGE_PICKLE_COUNT = 5
_STORAGE_DTYPES = {f"torch:{name}": dtype for dtype, name in th.storage._dtype_to_storage_type_map().items()}
_PROBE_ENTRY_NAMES = {"RunRecorder": "bias_probe", "OverestimationCallback": "probe"}

type _Tree = dict[str, Any]
type _Secrets = Mapping[str, str]


@dataclass(frozen=True)
class ObjectFormat:
    """How format 2 stores objects. These are the functions of `sb3_qext.checkpoints.objects`."""

    save_objects: Callable[[Mapping[str, object], Mapping[str, object], _Secrets], Any]
    describe_values: Callable[[Mapping[str, object], Mapping[str, object], _Secrets], dict[str, str]]
    native_converters: Mapping[str, Converter]
    is_user_module: Callable[[str], bool]


def has_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class _Container:
    """Verifies the checksum when it is opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        end, checksum = path.stat().st_size - _NUMBER.size, xxhash.xxh3_64()
        with path.open("rb") as file:
            while file.tell() < end:
                checksum.update(file.read(min(_CHUNK_BYTES, end - file.tell())))
            if file.read() != checksum.digest():
                raise ValueError(f"{path.name} does not match its checksum")
        (length,) = _NUMBER.unpack(self._read_bytes(end - _NUMBER.size, _NUMBER.size))
        self.index = json.loads(self._read_bytes(end - _NUMBER.size - length, length))

    def _read_bytes(self, start: int, length: int) -> bytearray:
        with self._path.open("rb") as file:
            file.seek(start)
            file.readinto(content := bytearray(min(length, self._path.stat().st_size)))
        return content

    def read_record(self, name: str, persistent_load: Callable[[Any], object] | None = None) -> Any:
        content, *buffers = (self._read_bytes(*span) for span in self.index[name])
        return read_pickle(bytes(content), persistent_load, buffers)


class _DeclaredPlaceholder(Placeholder):
    """Holds the result of an object's ``state_dict``."""

    n_calls = num_timesteps = 0

    def state_dict(self) -> object:
        return self._state

    def load_state_dict(self, state: object) -> None:
        self._state = state


class _PlaceholderBuilder(ObjectBuilder):
    """Describes any class or function with a placeholder class. Only the script's own code is used in the end."""

    def resolve_name(self, name: str, argument: str | None = None, expected_base: type | None = None) -> object:
        unavailable_count = len(self.unavailable)
        resolved = find_subclass(name, enum.Enum) or find_subclass(name, tuple) or super().resolve_name(name, argument)
        del self.unavailable[unavailable_count:]
        return make_named_placeholder(name) if isinstance(resolved, UnavailableValue) else resolved

    def record_bytecode(self, name: str, python_version: str) -> Any:
        return OmittedValue


def _convert_attribute_access(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    """Convert an attribute access, which is an enum member, a native torch function or a native method."""
    if str(get_global_name(record.arguments[0])).endswith(":_VariableFunctionsClass"):
        return make_named_placeholder(f"torch:{record.arguments[1]}")
    owner = converter.convert(record.arguments[0])
    return owner[record.arguments[1]] if isinstance(owner, enum.EnumType) else OmittedValue


def _convert_tensor(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    dtype = vars(th)[str(get_global_name(record.state["dtype"])).removeprefix("torch:")]
    return th.from_numpy(converter.convert(record.state["raw"])).view(dtype).view(record.state["shape"])


def _convert_pickled_tensor(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    storage_record, offset, shape, strides, *_options = record.arguments
    return converter.convert(storage_record).values.as_strided(shape, strides, offset)


def _convert_storage(_: PickleConverter, record: PickledObject, __: str | None) -> object:
    """The argument is in torch's legacy format: five pickles, an element count and the values."""
    file, references = io.BytesIO(record.arguments[0]), list[Any]()
    for _pickle_index in range(_STORAGE_PICKLE_COUNT):
        read_pickle(file, references.append)
    dtype = _STORAGE_DTYPES[str(get_global_name(references[0][1]))]
    content = np.frombuffer(file.read()[_NUMBER.size :], np.uint8).copy()
    return TensorStorage(th.from_numpy(content).view(dtype) if content.size else th.empty(0, dtype=dtype))


def _convert_default_dict(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    name = str(get_global_name(record.arguments[0])) if record.arguments else ""
    factories = {f"builtins:{cls.__name__}": cls for cls in (int, float, list, dict, set)}
    factory: Any = factories.get(name, record.arguments and converter.convert(record.arguments[0]))
    return defaultdict(factory or None, converter.convert(record.entries))


def _convert_random(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    generator = random.Random(0)
    generator.setstate(converter.convert(record.state))
    return generator


_CONVERTERS: dict[str, Converter] = {
    "builtins:getattr": _convert_attribute_access,
    "collections:defaultdict": _convert_default_dict,
    "random:Random": _convert_random,
    "torch._utils:_rebuild_tensor_v2": _convert_pickled_tensor,
    "torch.storage:_load_from_bytes": _convert_storage,
    "_Array": _convert_tensor,
    "_ReportingStep": lambda *_: OmittedValue,
    "Estimate": lambda converter, record, _: converter.convert(record.arguments),
    "Transitions": lambda converter, record, _: converter.convert(record.arguments),
}


class Checkpoint:
    """Has the interface of a checkpoint in format 2.

    :param report_errors: Returns the context in which a part is read.
    """

    def __init__(
        self,
        path: Path,
        secrets: _Secrets,
        object_format: ObjectFormat,
        report_errors: Callable[[Path], Any],
        *,
        trusted: bool,
    ) -> None:
        self._path, self._secrets, self._format, self.trusted = path, secrets, object_format, trusted
        self._report_errors = report_errors
        # A secret stays a token, which `save_objects` turns into its name again.
        self._secret_tokens: dict[str, str] = {}
        with report_errors(path):
            self._container = _Container(path)
            self._frame_names = self._container.read_record("frames")
            for name in self._frame_names:
                self._open_frame_file(name)

    def __contains__(self, name: str) -> bool:
        return name in self._container.index

    def read_part(self, name: str, *, memory_map: bool = False) -> Any:
        readers = {"run": self._read_run, "state": self._read_state, "transitions": self._read_transitions}
        readers |= {"buffer": self._read_buffer, "frames": lambda: self._frame_names}
        with self._report_errors(self._path):
            return readers[name]()

    def _convert(self, record: object, converters: Mapping[str, Converter] | None = None) -> Any:
        builder = _PlaceholderBuilder(trusted=self.trusted)
        converters = {**self._format.native_converters, **_CONVERTERS, **(converters or {})}
        value = CallableConverter(builder, converters, self._format.is_user_module).convert(record)
        builder.raise_if_unavailable("The checkpoint")
        return value

    def _read_record(self, name: str) -> Any:
        def join_secrets(reference: Any) -> str:
            return _join_text(reference, lambda secret_name: self._secrets.get(secret_name, ""))

        return self._container.read_record(name, join_secrets)

    @cached_property
    def _state(self) -> _Tree:
        return self._convert(self._read_record("state"))

    def _save_objects(self, roots: Mapping[str, object], externals: Mapping[str, object]) -> _Tree:
        nodes = self._format.save_objects(roots, externals, {**self._secrets, **self._secret_tokens})
        return migrate_callable_nodes(nodes, self._format.is_user_module)

    def _read_run(self) -> _Tree:
        record = self._read_record("run")
        agent_class = record.pop("class")
        class_name = get_global_name(agent_class)
        run, attributes = self._convert(record), self._state["agent"]["attributes"]
        recorded = UNRECORDED_MODEL_DEFAULTS | run["settings"]
        # The recorded settings are JSON, in which a class or an object is indistinguishable from text.
        initial = {name: value for name, value in recorded.items() if value is None or isinstance(value, int | float)}
        assigned = {name: attributes[name] for name in initial if attributes.get(name, initial[name]) != initial[name]}
        initial |= {name: value for name, value in recorded.items() if _is_equal(attributes.get(name), value)}
        if attributes.get("action_noise") is not None:
            assigned["action_noise"] = attributes["action_noise"]
        settings = {
            "initial": self._format.describe_values(initial, {}, self._secrets),
            "latest": {},
            "changes": self._save_objects({"model": _make_object("types:SimpleNamespace", assigned)}, {}),
            "schedules": {},
        }
        return run | {
            "class": migrate_class_path(str(class_name)),
            "settings": settings,
            "total_timesteps": run["settings"]["total_timesteps"],
            "dataset": "random" if "data" in self else None,
            "call_id": None,
            "previous_call_id": None,
        }

    def _read_state(self) -> _Tree:
        state = self._state
        return {
            "agent": self._migrate_agent(state["agent"]),
            "structure": {},
            "partial_rollout": None,
            "env": state["env"] and self._migrate_env(state["env"]),
            "callbacks": self._migrate_callbacks(state["callbacks"]),
            "random": state["random"],
            "compiled": state["compiled"],
            "device": "cpu",
            "thread_count": state["threads"],
        }

    def _migrate_agent(self, agent: _Tree) -> _Tree:
        attributes, generators = agent["attributes"], dict(agent["generators"])
        run: _Tree = {"action_space": generators.pop("action_space")}
        run |= {name: attributes[f"_{name}"] for name in ("initial_beta", "diagnostics") if f"_{name}" in attributes}
        if "_unseen_observations" in attributes:
            run["observation_statistics"] = {"pending_observations": attributes["_unseen_observations"]}
        if attributes.get("_support_monitor") is not None:
            run["support"] = {"bias": attributes["_support_monitor"].bias}
        if "data" in self:
            fields = ("observations", "actions", "rewards", "terminations", "next_observations")
            run["dataset"] = dict(zip(fields, self._convert(self._read_record("data")), strict=True))
        parameters = dict(agent["tensors"]["parameters"])
        if "_unlogged_actions" in attributes and "policy.optimizer" in parameters:
            added = migrate_fitted_policy_state(attributes, attributes["_unlogged_actions"])
            parameters["policy"] = added | parameters["policy"]
        state = migrate_component_state(attributes) | {
            "attributes": {name: attributes[name] for name in _STATE_ATTRIBUTES & attributes.keys()},
            "generators": generators,
            "parameters": parameters,
            "torch_variables": agent["tensors"]["variables"],
            "run": run,
        }
        known_names = {*_STATE_ATTRIBUTES, *_OTHER_ATTRIBUTES, *self._read_record("run")["settings"]}
        extra = {name: value for name, value in attributes.items() if name not in known_names}
        return {
            "state": state,
            "extra": self._save_objects({"model": _make_object("types:SimpleNamespace", {"extra": extra})}, {}),
            "module_options": {},
            "logger": agent["unlogged"],
            "elapsed_ns": agent["elapsed_ns"],
        }

    def _migrate_env(self, env: _Tree) -> list[_Tree]:
        return [self._migrate_layers(*process) for process in env["processes"]]

    def _migrate_layers(self, class_names: list[str], content: bytes, problem: str | None) -> _Tree:
        # Each object stands for one layer, where an attribute refers to it.
        layers = [object() for _ in class_names]

        def load_reference(reference: Any) -> object:
            return layers[reference] if isinstance(reference, int) else _join_text(reference, self._get_token)

        state_records, random_state_record = read_pickle(content, load_reference)
        random_state = self._convert(random_state_record)
        global_state = make_random_state((random_state or self._state["random"])["numpy"]).get_state(legacy=False)

        def convert_random_state(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
            """A pickle holds a copy of NumPy's global generator, which SciPy's distributions use by default."""
            generator = make_random_state(converter.convert(record.state))
            is_global = _dump_state(generator.get_state(legacy=False)) == _dump_state(global_state)
            return np.random.mtrand._rand if is_global else generator

        states = self._convert(state_records, {"numpy.random._pickle:__randomstate_ctor": convert_random_state})
        roots = {}
        for index, state in states.items():
            # `MinAtarEnv` declared no state, and its inner env has all of it.
            if (name := class_names[index]) != "MinAtarEnv":
                is_declared = _has_declared_state(name)
                attributes = {} if is_declared else {k: v for k, v in state.items() if not _is_rebuilt(v)}
                roots[f"{index}/{name}"] = (
                    _make_declared(name, state) if is_declared else _make_object(name, attributes)
                )
        externals = {f"env {index}/{name}": layers[index] for index, name in enumerate(class_names)}
        counts = {name: class_names.count(name) for name in class_names}
        wrappers = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
        return {
            "classes": class_names,
            "objects": self._save_objects(roots, externals),
            "settings": {"wrappers": wrappers},
            "problem": problem,
            "random_state": random_state,
        }

    def _get_token(self, secret_name: str) -> str:
        return self._secret_tokens.setdefault(secret_name, f"<secret {secret_name}>")

    def _migrate_callbacks(self, saved: _Tree) -> _Tree:
        roots: dict[str, tuple[Any, _Tree]] = {}
        envs, owner = {}, ""
        helpers = defaultdict[str, list[tuple[str, object]]](list)
        for key, state in saved.items():
            class_name, _, number = key.partition(" ")
            if "processes" in state:
                envs[key] = self._migrate_env(state)
                continue
            numbers, declared = state["numbers"], state.get("own")
            if class_name == "BiasProbe":
                declared = {"seed_generator": numbers["_seeds"].bit_generator.state}
            if class_name == "Recorder":
                class_name, declared = "RunRecorder", declared | {"counters": numbers}
            elif class_name == "OverestimationCallback":
                declared = {
                    "history": [(step, *estimate) for step, estimate in numbers["history"].items()],
                    "last_measured_step": numbers.get("_measured_at", 0),
                }
            elif declared is not None and not _find_subclasses(class_name, BaseCallback):
                # An object of sb3_qext, such as a network, was saved after the callback that holds it.
                if class_name == "BiasProbe" and (entry_name := _PROBE_ENTRY_NAMES.get(owner.partition(" ")[0])):
                    roots[owner][0].state_dict()[entry_name] = declared
                else:
                    helpers[owner].append((class_name, declared))
                continue
            root = _make_object(class_name, numbers) if declared is None else _make_declared(class_name, declared)
            roots[f"{class_name} {number}"] = root, {} if declared is None else numbers
            if class_name == "RunRecorder" or _find_subclasses(class_name, BaseCallback):
                owner = f"{class_name} {number}"
        nodes = self._save_objects({key: root for key, (root, _) in roots.items()}, {})
        # Format 1 stored the numbers of a callback in addition to its declared state.
        for key, (_, numbers) in roots.items():
            if numbers:
                attribute_nodes = self._save_objects({key: _make_object("", numbers)}, {})
                nodes |= attribute_nodes | {key: nodes[key] | {"fields": attribute_nodes[key]["fields"]}}
        return {"objects": nodes, "envs": envs, "helpers": dict(helpers)}

    def _read_buffer(self) -> _Tree:
        attributes = {} if "transitions" in self else self._convert(self._read_record("buffer"))
        attributes = {name: value for name, value in attributes.items() if not _is_rebuilt(value)}
        return self._save_objects({"replay_buffer": _make_object("types:SimpleNamespace", attributes)}, {})

    def _read_transitions(self) -> _Tree:
        state = self._convert(self._read_record("transitions"))
        state["store"] = self._read_frames(state["store"])
        return migrate_buffer_state(self._convert(self._read_record("buffer")), state)

    def _read_frames(self, storage: Any) -> Any:
        if not isinstance(storage, dict):
            return storage
        if "frame_files" not in storage:
            return {key: self._read_frames(value) for key, value in storage.items()}
        stacks, next_stacks = [], []
        for name in storage["frame_files"]:
            segment = read_pickle(self._convert(self._open_frame_file(name).read_record("frames")).tobytes())
            stacks += segment[0]
            next_stacks += segment[1]
        return {"stacks": stacks, "next_stacks": next_stacks}

    def _open_frame_file(self, name: str) -> _Container:
        if not (name.isalnum() and (path := self._path.parent / "frames" / name).is_file()):
            raise ValueError(f"its file frames/{name} is missing")
        return _Container(path)


def _join_text(reference: Any, get_secret: Callable[[str], str]) -> str:
    texts, names = ([part.decode() for part in parts] for parts in reference)
    return "".join(text + secret for text, secret in zip(texts, [*map(get_secret, names), ""], strict=True))


def _make_object(class_name: str, attributes: Mapping[str, object]) -> Any:
    vars(instance := make_placeholder_class(class_name)()).update(attributes)
    return instance


def _make_declared(class_name: str, state: object) -> Any:
    (instance := make_placeholder_class(class_name, _DeclaredPlaceholder)()).load_state_dict(state)
    return instance


def _is_rebuilt(value: object) -> bool:
    """Whether the script rebuilds the value, as it does spaces and sb3_qext's hooks."""
    return isinstance(value, gym.Space) or value is OmittedValue


def _dump_state(state: object) -> str:
    return json.dumps(state, default=np.ndarray.tolist)


def _is_equal(value: object, recorded: object) -> bool:
    return isinstance(value, str | list | dict) and json.dumps(value, default=repr, skipkeys=True) == json.dumps(
        recorded
    )


def _has_declared_state(class_name: str) -> bool:
    """The file does not record whether it holds a layer's ``state_dict`` or its attributes."""
    return any(hasattr(cls, "load_state_dict") for cls in _find_subclasses(class_name, gym.Env, VecEnv))


def _find_subclasses(class_name: str, *bases: type) -> list[type]:
    subclasses: list[type] = []
    for base in bases:
        subclasses += type.__subclasses__(base)
    matches = [base for base in bases if base.__name__ == class_name]
    return matches + (_find_subclasses(class_name, *subclasses) if subclasses else [])

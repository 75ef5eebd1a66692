"""Writes saved objects into those that a resumed script has built, and creates the ones that the run had created."""

import copy
import functools
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch as th

from sb3_qext.agents.serialization.decoder import make_bit_generator, make_random_state
from sb3_qext.agents.serialization.migrations.checkpoint_1_callables import LINE_DIGEST_PREFIX
from sb3_qext.checkpoints.objects import kinds
from sb3_qext.checkpoints.objects.allowlist import Allowlist, check_method_override
from sb3_qext.checkpoints.objects.graph import GLOBAL_OBJECTS, Child, ObjectGraph, is_process_local
from sb3_qext.checkpoints.objects.native_values import create_distribution, create_native_instance, load_native_value

type Secrets = Mapping[str, str]
"""Each secret under a name, by which a resumed script supplies it again."""

SavedNode = TypedDict(
    "SavedNode",
    {
        "kind": kinds.Kind,
        "class": str,
        "fields": dict[str, Child],
        "items": NotRequired[list[Child]],
        "data": NotRequired[Any],
        # Whether it is enough to create the object. Otherwise it holds only the changes to an existing one.
        "is_complete": NotRequired[bool],
        "error": NotRequired[str],
    },
)
type SavedNodes = dict[str, SavedNode]

_MUJOCO_DATA = "mujoco._structs:MjData"
REMOVED = ()
"""In `SavedNode.fields`, an attribute that the run has deleted."""


class ObjectRestorer:
    """:param live: The objects of the resumed script. A saved node is written into the one with its key."""

    def __init__(
        self, live: ObjectGraph, externals: Mapping[str, object], saved: SavedNodes, secrets: Secrets, *, trusted: bool
    ) -> None:
        self._live, self._saved, self._secrets = live, saved, secrets
        self._script_objects = {**GLOBAL_OBJECTS, **externals, **{key: node.value for key, node in live.nodes.items()}}
        self._allowlist = Allowlist(self._script_objects.values(), trusted=trusted)
        self._objects = {key: value for key, value in self._script_objects.items() if key not in saved}

    def restore(self) -> dict[str, str]:
        """Return the reason for each path that cannot be restored."""
        matches = {key: self._live.nodes[key].value for key in self._saved if self._can_update(key)}
        self._objects |= matches
        errors = {}
        for key, target in matches.items():
            node = self._saved[key]
            steps = {f"{key}.{name}": functools.partial(self._set_field, target, node, name) for name in node["fields"]}
            for path, step in ({key: functools.partial(self._set_content, target, node)} | steps).items():
                try:
                    step()
                except Exception as error:
                    errors[path.removesuffix(".cell_contents")] = str(error)
        # The state of a root that this script does not have is not needed.
        prefixes = tuple(f"{key}." for key in self._live.root_keys)
        for key in self._saved.keys() - self._objects.keys():
            if key.startswith(prefixes) and not self._saved[key].get("is_complete"):
                errors[key] = "this script does not create it"
        return errors

    def load_value(self, saved: SavedNodes) -> object:
        """Return a copy of the value that `save_value` saved."""
        restorer = copy.copy(self)
        restorer._saved, restorer._objects = saved, dict(self._script_objects)
        return restorer._resolve(saved["value"]["items"][0])

    def _can_update(self, key: str) -> bool:
        node, live = self._saved[key], self._live.nodes.get(key)
        if live is None or live.kind != node["kind"] or "error" in node:
            return False
        value: Any = live.value
        if type(value).__name__ != node["class"].replace(":", ".").rpartition(".")[2]:
            return False
        match live.kind:
            case "array":
                data = node["data"]
                has_same_type = value.dtype == getattr(data, "dtype", object)
                return has_same_type and value.shape == getattr(data, "shape", data) and value.flags.writeable
            case "pickle":
                return kinds.get_data(value, "pickle") == node["data"]
            case "function" if node.get("is_complete") and node["data"][2].startswith(LINE_DIGEST_PREFIX):
                # Format 1 does not record whether the run replaced the function at this path with another.
                with suppress(ValueError):
                    return self._allowlist.find_code(*node["data"])[0] == value.__code__
                return False
        return live.kind not in kinds.REBUILT_KINDS

    def _resolve(self, child: Child) -> object:
        if isinstance(child, list):
            return self._join_secrets(child)
        if not isinstance(child, tuple):
            return child
        if (key := child[0]) in self._objects:
            return self._objects[key]
        node = self._saved.get(key)
        if node is not None and "error" in node:
            raise ValueError(node["error"])
        if node is None or not node.get("is_complete"):
            raise ValueError(f"it refers to `{key}`, which this script does not create")
        target = self._objects[key] = self._create_object(node)
        try:
            if node["kind"] not in kinds.REBUILT_KINDS:
                self._set_content(target, node)
            for name in node["fields"]:
                self._set_field(target, node, name)
        except Exception:
            del self._objects[key]
            raise
        return target

    def _join_secrets(self, parts: list[Any]) -> str | bytes:
        for name in set(parts[1::2]) - self._secrets.keys():
            raise ValueError(f"it was saved with the secret `{name}`, which is not given now")
        secrets = {name: text.encode() if isinstance(parts[0], bytes) else text for name, text in self._secrets.items()}
        return parts[0][:0].join(secrets[part] if index % 2 else part for index, part in enumerate(parts))

    def _create_object(self, node: SavedNode) -> object:
        """Return an object without its contents, or with them if it is immutable. No constructor is called."""
        data = node["data"]
        items: list[Any] = list(map(self._resolve, node["items"])) if node["kind"] in kinds.REBUILT_KINDS else []
        match node["kind"]:
            case "object" | "tuple":
                cls = self._allowlist.find_class(node["class"])
                base: Any = next((b for b in (*kinds.CONTAINER_TYPES, SimpleNamespace) if issubclass(cls, b)), object)
                target = base.__new__(cls, items) if node["kind"] == "tuple" else base.__new__(cls)
                if base is deque:
                    deque.__init__(target, (), data)
                return target
            case "array":
                return np.empty_like(data, subok=False) if isinstance(data, np.ndarray) else np.empty(data, object)
            case "tensor":
                has_device = data["device"] != "cpu" and th.cuda.is_available()
                tensor = th.empty(0, dtype=data["values"].dtype, device=data["device"] if has_device else "cpu")
                return th.nn.Parameter(tensor, requires_grad=False) if node["class"].endswith("Parameter") else tensor
            case "generator":
                return _create_generator(node["class"].rpartition(":")[2], node["class"].startswith("torch"), data)
            case "class":
                return self._allowlist.find_class_value(data)
            case "enum":
                return self._allowlist.find_class(node["class"]).__members__[data]  # type: ignore[attr-defined]
            case "cell":
                return CellType()
            case "function":
                code, global_variables = self._allowlist.find_code(*data)
                if (function := self._allowlist.find_global_function(data[0], code)) is not None:
                    return function
                cells: Any = tuple(self._resolve(node["fields"][name]) for name in code.co_freevars)
                return FunctionType(code, global_variables, closure=cells)
            case "method":
                self._allowlist.check_binding(*items)
                return MethodType(*items)
            case "partial":
                self._allowlist.check_binding(items[0])
                return functools.partial(items[0], *items[1], **items[2])
            case "iterator" if isinstance(items[0], list | tuple | range | np.ndarray):
                iterator: Any = iter(items[0])
                if items[1:] and items[1] is not None:
                    iterator.__setstate__(items[1])
                return iterator
            case "distribution":
                return create_distribution(*items)
            case "table":
                return _create_table(items, is_series=node["class"].endswith("Series"))
            case "pickle":
                return load_native_value(data, trusted=self._allowlist.trusted)
        raise ValueError(f"this script does not create the `{node['class'].rpartition(':')[2]}` that it held")

    def _set_content(self, target: Any, node: SavedNode) -> None:
        if "items" not in node:
            return
        data, items = node["data"], list(map(self._resolve, node["items"]))
        match node["kind"]:
            case "object" if isinstance(target, kinds.CONTAINER_TYPES) or kinds.is_config_container(target):
                _fill_container(target, items)
            case "array" if isinstance(data, np.ndarray):
                target[...] = data
            case "array":
                target[...] = np.fromiter(items, object, len(items)).reshape(data)
            case "tensor":
                values = data["values"].to(target.device)
                target.data = target.data.copy_(values) if target.shape == values.shape else values.clone()
                if target.is_leaf:
                    target.requires_grad_(data["requires_grad"])
            case "generator":
                _set_generator_state(target, data)
            case "declared":
                target.load_state_dict(self.load_value(data))

    def _set_field(self, target: Any, node: SavedNode, name: str) -> None:
        child = node["fields"][name]
        if is_process_local(target, name, child):
            return
        value = None if (is_removed := isinstance(child, tuple) and not child) else self._resolve(child)
        if not self._allowlist.trusted:
            check_method_override(target, name, value)
        match node["kind"]:
            case "function" if name in ("__defaults__", "__kwdefaults__"):
                setattr(target, name, value)
            case "function" if kinds.is_global_name(target, name) and name in kinds.list_global_names(target.__code__):
                target.__globals__[name] = value
            case "class" if kinds.is_user_defined(target) and not name.startswith("__"):
                setattr(target, name, value)
            case "cell":
                target.cell_contents = value
            case "object" | "declared" if name in kinds.list_slots(type(target)):  # type: ignore[arg-type]
                object.__delattr__(target, name) if is_removed else object.__setattr__(target, name, value)
            case "object" | "declared" | "tuple" if is_removed:
                vars(target).pop(name, None)
            case "object" | "declared" | "tuple":
                vars(target)[name] = value


def _fill_container(target: Any, items: list[object]) -> None:
    """Use the built-in type's methods, since a subclass may override them."""
    base: Any = next((base for base in (OrderedDict, dict, list, set, deque) if isinstance(target, base)), type(target))
    base.clear(target)
    if isinstance(target, MutableMapping):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(target, key, value)
    else:
        (base.update if base is set else base.extend)(target, items)


def _create_generator(class_name: str, is_torch: bool, state: Any) -> object:
    if class_name == "MjData":
        return create_native_instance(_MUJOCO_DATA, state)
    if class_name == "Generator":
        return th.Generator() if is_torch else np.random.Generator(make_bit_generator(state))
    return np.random.RandomState(0) if class_name == "RandomState" else random.Random(0)


def _set_generator_state(target: Any, state: Any) -> None:
    if isinstance(target, np.random.Generator):
        target.bit_generator.state = make_bit_generator(state).state
    elif isinstance(target, np.random.RandomState):
        target.set_state(make_random_state(state).get_state(legacy=False))
    elif isinstance(target, th.Generator):
        target.set_state(state)
    elif isinstance(target, random.Random):
        target.setstate(state)
    else:
        sys.modules["mujoco"].mj_copyData(target, target.model, create_native_instance(_MUJOCO_DATA, state))


def _create_table(items: list[Any], *, is_series: bool) -> object:
    import pandas as pd

    (index_name, index_type, labels), *columns = zip(items[::3], items[1::3], items[2::3], strict=True)
    index = pd.Index(labels, dtype=index_type, name=index_name)
    series = [pd.Series(values, index, dtype, name) for name, dtype, values in columns]
    return series[0] if is_series else pd.concat(series, axis=1) if series else pd.DataFrame(index=index)

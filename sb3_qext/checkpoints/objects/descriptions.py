"""Describes a setting as text that is equal in two runs of one script, and differs if the setting does."""

import re
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.checkpoints.objects import kinds
from sb3_qext.checkpoints.objects.attribute_names import is_process_local_name
from sb3_qext.checkpoints.objects.graph import Child, Node, ObjectGraph
from sb3_qext.checkpoints.objects.restorer import SavedNodes, Secrets
from sb3_qext.secret_values import compile_secret_pattern, is_secret_name

_MAX_DEPTH = 10
_MAX_LISTED_ELEMENTS = 16
_MAX_LENGTH = 300
_CODE_DIGEST = re.compile(r"code (\d+\.\d+):\w+")


def describe_attributes(graph: ObjectGraph, root_key: str, saved: SavedNodes, secrets: Secrets) -> dict[str, str]:
    """Describe each attribute of a root and of its classes, omitting the state that ``saved`` holds."""
    describer, root = _Describer(graph, saved, secrets), graph.nodes[root_key]
    fields: dict[str, Child] = {}
    # The base classes come first, so that their attributes are overridden.
    for base in filter(kinds.is_user_defined, reversed(type(root.value).__mro__)):
        if (key := graph.find_key(base)) is not None:
            members = describer.list_settings(key)
            fields |= {name: members[name] for name in members if not isinstance(vars(base).get(name), FunctionType)}
    fields = {name: child for name, child in fields.items() if name not in root.fields and name not in root.state_names}
    fields |= describer.list_settings(root_key)
    return {name: describer.describe_setting(child) for name, child in fields.items() if not name.startswith("__")}


def describe_values(values: Mapping[str, object], externals: Mapping[str, object], secrets: Secrets) -> dict[str, str]:
    graph = ObjectGraph({"values": SimpleNamespace(**values)}, externals, boundary_types=(BaseCallback,))
    return describe_attributes(graph, "values", {}, secrets)


def are_descriptions_equal(first: str, second: str) -> bool:
    """The code of two functions can be compared only under one Python version."""
    if set(_CODE_DIGEST.findall(first)) != set(_CODE_DIGEST.findall(second)):
        first, second = _CODE_DIGEST.sub("", first), _CODE_DIGEST.sub("", second)
    return first == second


def _is_compared(name: object) -> bool:
    return not (isinstance(name, str) and (is_secret_name(name) or is_process_local_name(name)))


class _Describer:
    def __init__(self, graph: ObjectGraph, saved: SavedNodes, secrets: Secrets) -> None:
        self._nodes, self._root_keys, self._saved = graph.nodes, graph.root_keys, saved
        self._secret_pattern = compile_secret_pattern(secrets.values())
        self._descriptions: dict[tuple[str, frozenset[str]], str] = {}

    def list_settings(self, key: str) -> dict[str, Child]:
        state_names = self._saved[key]["fields"] if key in self._saved else ()
        fields = self._nodes[key].fields.items()
        return {name: child for name, child in fields if name not in state_names and _is_compared(name)}

    def describe_setting(self, child: Child) -> str:
        self._descriptions.clear()
        return self._describe(child, _MAX_DEPTH, frozenset())

    def _describe(self, child: Child, depth: int, used_names: frozenset[str]) -> str:
        """:param used_names: The names that the enclosing function reads. Other fields of a config do not affect it."""
        if isinstance(child, np.generic):
            child = child.item()
        if isinstance(child, bytes):
            return f"bytes({xxhash.xxh3_64_hexdigest(self._redact(child.decode('latin-1')).encode())})"
        if not isinstance(child, tuple):
            return repr(self._redact(child)) if isinstance(child, str) else repr(child).removesuffix(".0")
        if (key := child[0]) not in self._nodes or key in self._root_keys or depth == 0:
            return "..."
        if (key, used_names) not in self._descriptions:
            self._descriptions[key, used_names] = "..."
            text = self._describe_node(key, self._nodes[key], depth - 1, used_names)
            if len(text) > _MAX_LENGTH and not _CODE_DIGEST.search(text):
                text = f"{text[: _MAX_LENGTH // 2]}... ({xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))})"
            self._descriptions[key, used_names] = text
        return self._descriptions[key, used_names]

    def _redact(self, text: str) -> str:
        return self._secret_pattern.sub("<secret>", text)

    def _describe_node(self, key: str, node: Node, depth: int, used_names: frozenset[str]) -> str:
        value: Any = node.value
        if "items" in self._saved.get(key, ()):
            return "<state>"
        match node.kind:
            case "class":
                return value.__name__
            case "enum":
                return str(value)
            case "array" | "tensor" if not node.items:
                is_small = np.prod(value.shape) <= _MAX_LISTED_ELEMENTS
                return str(value.tolist()) if is_small else f"array{tuple(value.shape)} {node.digest}"
            case "pickle" if type(value).__module__.partition(".")[0] in sys.stdlib_module_names and not callable(
                value
            ):
                return self._redact(re.sub(" at 0x\\w+", "", repr(value)))
            case "pickle" | "resource" | "output" | "constant" | "generator" | "declared":
                return getattr(value, "__name__", None) or type(value).__name__
            case "cell":
                return self._describe(self.list_settings(key).get("cell_contents", "<state>"), depth + 1, used_names)
            case "function":
                used_names = self._find_used_names(node)
        entries = {name: child for name, child in self.list_settings(key).items() if name != "__class__"}
        if node.kind == "function":
            entries = {name: child for name, child in entries.items() if child is not None}
        elif isinstance(value, Mapping):
            pairs = zip(node.items[::2], node.items[1::2], strict=True)
            entries |= {self._describe_key(name, depth): child for name, child in pairs if _is_compared(name)}
        # A method or a property may read any attribute of its object.
        uses_method = kinds.is_user_defined(type(value)) and any(
            hasattr(type(value), n) for n in used_names - {*entries}
        )
        if node.kind == "object" and used_names & entries.keys() and not uses_method:
            entries = {name: child for name, child in entries.items() if name in used_names}
        parts = [f"{name}={self._describe(entries[name], depth, used_names)}" for name in sorted(entries)]
        if node.kind == "function":
            return f"function({', '.join([f'code {kinds.compute_code_digest(value.__code__)}', *parts])})"
        if not isinstance(value, Mapping):
            parts = [self._describe(child, depth, used_names) for child in node.items] + parts
        # A list and a tuple with equal items are the same setting.
        is_container = isinstance(value, kinds.CONTAINER_TYPES) or kinds.is_config_container(value)
        return f"[{', '.join(parts)}]" if is_container else f"{type(value).__name__}({', '.join(parts)})"

    def _describe_key(self, name: Child, depth: int) -> str:
        return self._redact(name) if isinstance(name, str) else self._describe(name, depth, frozenset())

    def _find_used_names(self, node: Node) -> frozenset[str]:
        """Include the functions that it calls, to which it may pass a config."""
        values = list(kinds.get_attributes(node.value, "function").values())
        values += [
            item
            for cell in values
            if isinstance(cell, CellType)
            for item in kinds.get_attributes(cell, "cell").values()
        ]
        functions = [value for value in (node.value, *values) if isinstance(value, FunctionType)]
        codes = [code for function in functions for code in kinds.list_code_objects(function.__code__)]
        return frozenset(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))

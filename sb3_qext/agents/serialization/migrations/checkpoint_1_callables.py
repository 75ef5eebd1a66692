"""Converts the functions, methods and classes in checkpoint format 1 to references to the script's own code.

Each becomes an inert placeholder, and `migrate_callable_nodes` rewrites the nodes that format 2 saves for those.
"""

import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from sb3_qext.agents.serialization.migrations.pickled_objects import Converter, PickleConverter
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.unpickling import PickledObject

LINE_DIGEST_PREFIX = "line:"
"""Starts the code digest of a function whose bytecode cannot be compared. Its first line number follows."""

_FUNCTION_TAG, _GLOBAL_TAG = "<function>", "<global>"
# Indices into the arguments of `types.CodeType`.
_QUALIFIED_NAME_INDEX, _FIRST_LINE_INDEX, _FREE_VARIABLES_INDEX = 12, 13, 16


class Placeholder:
    """Holds the attributes of an object whose class is only named. They are restored into the script's object."""


class OmittedValue(Placeholder):
    """The class itself stands for a library's closure or hook. The script's value at that path is kept."""


class _CallablePlaceholder(Placeholder):
    def __call__(self, *_: object) -> None:
        raise TypeError("a placeholder cannot be called")


def make_placeholder_class(name: str, base: type = Placeholder) -> type:
    module, _, qualified_name = name.rpartition(":")
    return type(qualified_name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": qualified_name})


def make_named_placeholder(name: str) -> object:
    """Return the placeholder for a class or function that was pickled by name."""
    if _find_imported_function(name) is None:
        return make_placeholder_class(name)
    return make_placeholder_class(f"{_GLOBAL_TAG} {name}", _CallablePlaceholder)()


def _find_imported_function(name: str) -> object:
    module_name, _, path = name.partition(":")
    value: object = sys.modules.get(module_name)
    for part in path.split("."):
        value = getattr(value, "__dict__", {}).get(part)
    return value if inspect.isroutine(value) or isinstance(value, np.ufunc) else None


class CallableConverter(PickleConverter):
    """Keeps the closure and the defaults of a user's function that cloudpickle stored by value."""

    def __init__(
        self, builder: ObjectBuilder, converters: Mapping[str, Converter], is_user_module: Callable[[str], bool]
    ) -> None:
        super().__init__(builder, converters=converters)
        self._is_user_module = is_user_module

    def _convert_function(self, record: PickledObject, argument: str | None) -> object:
        if record.callee is not None and record.callee.arguments == ("MethodType",):
            function = self.convert(record.arguments[0])
            is_known = isinstance(function, _CallablePlaceholder)
            return MethodType(function, self.convert(record.arguments[1])) if is_known else OmittedValue
        calls = (call for call in record.calls if call.name.endswith(":_function_setstate"))
        slots: dict[str, Any] = next((call.arguments[1][1] for call in calls if call.arguments[0] is record), {})
        if not self._is_user_module(module := slots.get("__module__") or "builtins"):
            return super()._convert_function(record, argument)
        code = record.arguments[0].arguments
        name = f"{_FUNCTION_TAG} {code[_FIRST_LINE_INDEX]} {module}:{code[_QUALIFIED_NAME_INDEX]}"
        function = self.register_result(record, make_placeholder_class(name, _CallablePlaceholder)())
        # Any other function is defined once, by the script's `def` statement.
        if "<" in code[_QUALIFIED_NAME_INDEX]:
            cells = map(self._convert_cell, slots["__closure__"] or ())
            vars(function).update(zip(code[_FREE_VARIABLES_INDEX], cells, strict=True))
            vars(function).update({name: self.convert(slots[name]) for name in ("__defaults__", "__kwdefaults__")})
        return function

    def _convert_cell(self, record: PickledObject) -> object:
        if id(record) not in self._results:
            cell = self.register_result(record, CellType())
            if record.arguments:
                cell.cell_contents = self.convert(record.arguments[0])
        return self.convert(record)


def migrate_callable_nodes(nodes: dict[str, Any], is_user_module: Callable[[str], bool]) -> dict[str, Any]:
    """Replace the nodes of placeholders with those that format 2 has for functions, and drop `OmittedValue`."""
    omitted_path = f"{OmittedValue.__module__}:{OmittedValue.__name__}"
    omitted_keys = {key for key, node in nodes.items() if node["kind"] == "class" and node.get("data") == omitted_path}
    for node in nodes.values():
        fields = node["fields"].items()
        node["fields"] = {name: v for name, v in fields if not (isinstance(v, tuple) and omitted_keys.intersection(v))}
        tag, _, name = node["class"].partition(" ")
        if tag == _FUNCTION_TAG:
            line, _, name = name.partition(" ")
            module, _, qualified_name = name.partition(":")
            node |= _describe_function(module, qualified_name, int(line))
        elif tag == _GLOBAL_TAG:
            function = _find_imported_function(name)
            if isinstance(function, FunctionType) and is_user_module(function.__module__):
                code = function.__code__
                node |= _describe_function(function.__module__, code.co_qualname, code.co_firstlineno)
            else:
                class_path = f"{type(function).__module__}:{type(function).__qualname__}"
                node |= {"kind": "pickle", "class": class_path, "data": pickle.dumps(function, protocol=5)}
    return {key: node for key, node in nodes.items() if key not in omitted_keys}


def _describe_function(module: str, qualified_name: str, line: int) -> dict[str, object]:
    data = module, qualified_name, f"{LINE_DIGEST_PREFIX}{line}"
    return {"kind": "function", "class": "builtins:function", "data": data}

"""Decodes what `encoder` wrote. Classes and functions are resolved by an `ObjectBuilder` alone."""

import base64
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.agents.serialization.encoder import TYPE_KEY, ArrayEntry, Json
from sb3_qext.agents.serialization.object_builder import PYTHON_VERSION, ObjectBuilder, select_argument
from sb3_qext.agents.serialization.schedules import SampledSchedule

_CONSTANT_TYPES = frozenset({int, float, bool, type(None)})
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_TORCH_DTYPES = {name: value for name, value in vars(th).items() if isinstance(value, th.dtype)}

# The JSON types of each type tag's fields. A field that holds an encoded value is checked once it is decoded.
_FIELD_TYPES: dict[str, dict[str, type | UnionType]] = {
    **{kind: {"items": list} for kind in (*_COLLECTIONS, "dict", "OrderedDict")},
    **{kind: {"name": str} for kind in ("dtype", "torch_dtype", "device", "space", "schedule", "name")},
    **{kind: {"text": str} for kind in ("float", "path")},
    **{kind: {"index": int} for kind in ("byte_strings", "reference")},
    **{kind: {"dtype": str, "requires_grad": bool} for kind in ("tensor", "parameter")},
    **{kind: {"name": str, "arguments": list} for kind in ("object", "call")},
    "array": {"index": int | None, "base64": str | None, "shape": list | None},
    "deque": {"items": list, "maxlen": int | None},
    "object_array": {"items": list, "shape": list},
    "partial": {"arguments": list},
    "pickle": {"name": str, "python_version": str},
}

# What `json.loads` returns is untyped. A field of the wrong type raises, and `report_corruption` reports it.
type _Fields = dict[str, Any]


class ArraySource(Protocol):
    def read_array(self, index: int) -> np.ndarray: ...

    def read_byte_strings(self, index: int) -> list[bytes]: ...


class Decoder:
    def __init__(self, arrays: ArraySource, builder: ObjectBuilder) -> None:
        self._arrays = arrays
        self._builder = builder
        self._instances: list[object] = []
        self.decoded_arrays: dict[int, ArrayEntry] = {}

    def decode(self, encoded: Json, argument: str | None = None) -> object:
        """:param argument: The name of the setting, which determines the base class of the classes in it."""
        self._instances = []
        return self._decode_entry(argument, encoded, None)

    def _decode_entry(self, key: object, encoded: Json, argument: str | None) -> object:
        value = self._decode(encoded, select_argument(key, argument))
        return self._builder.check_entry(key, value, argument)

    def _decode_items(self, items: Iterable[Json], argument: str | None) -> list[object]:
        return [self._decode(item, argument) for item in items]

    def _decode_as[Value](self, cls: type[Value], encoded: Json, argument: str | None = None) -> Value:
        """Constructors accept other types too, such as a list of pairs for a dict, whose keys would be unchecked."""
        if not isinstance(value := self._decode(encoded, argument), cls):
            raise TypeError(f"expected an encoded {cls.__name__}, got a {type(value).__name__}")
        return value

    def _decode(self, encoded: Json, argument: str | None) -> Any:
        if isinstance(encoded, list):
            return self._decode_items(encoded, argument)
        if not isinstance(encoded, dict):
            return encoded
        if TYPE_KEY not in encoded:
            return {
                key: item
                if argument is None and type(item) in _CONSTANT_TYPES
                else self._decode_entry(key, item, argument)
                for key, item in encoded.items()
            }
        _check_field_types(encoded)
        return self._decode_tagged(encoded, argument)

    def _decode_tagged(self, fields: _Fields, argument: str | None) -> object:
        match kind := fields[TYPE_KEY]:
            case "array" if "index" in fields:
                return self.decoded_arrays.setdefault(fields["index"], self._arrays.read_array(fields["index"]))
            case "array":
                content = bytearray(base64.b64decode(fields["base64"]))
                return np.frombuffer(content, _parse_dtype(fields["dtype"])).reshape(fields["shape"])
            case "tuple" | "set" | "frozenset":
                return _COLLECTIONS[kind](self._decode_items(fields["items"], argument))
            case "dict" | "OrderedDict":
                entries: dict[object, object] = {} if kind == "dict" else OrderedDict()
                for encoded_key, item in fields["items"]:
                    key = self._decode(encoded_key, None)
                    entries[key] = self._decode_entry(key, item, argument)
                return entries
            case "defaultdict":
                factory = self._decode(fields["factory"], None)
                return defaultdict(factory, self._decode_as(dict, fields["entries"], argument))
            case "deque":
                return deque(self._decode_items(fields["items"], argument), fields["maxlen"])
            case "float":
                return float(fields["text"])
            case "scalar":
                return self._decode_as(np.ndarray, fields["array"])[()]
            case "bytes":
                return self._decode_as(np.ndarray, fields["array"]).tobytes()
            case "byte_strings":
                return self.decoded_arrays.setdefault(fields["index"], self._arrays.read_byte_strings(fields["index"]))
            case "object_array":
                return make_object_array(self._decode_items(fields["items"], argument), fields["shape"])
            case "tensor" | "parameter":
                tensor = th.from_numpy(self._decode_as(np.ndarray, fields["array"])).to(_TORCH_DTYPES[fields["dtype"]])
                tensor = th.nn.Parameter(tensor, requires_grad=False) if kind == "parameter" else tensor
                return self._register(tensor.requires_grad_(fields["requires_grad"]))
            case "dtype":
                return np.dtype(fields["name"])
            case "torch_dtype":
                return _TORCH_DTYPES[fields["name"]]
            case "device":
                return th.device(fields["name"])
            case "path":
                return Path(fields["text"])
            case "generator":
                return self._register(np.random.Generator(make_bit_generator(self._decode_as(dict, fields["state"]))))
            case "random_state":
                return self._register(make_random_state(self._decode_as(dict, fields["state"])))
            case "space":
                return make_space(fields["name"], self._decode_as(dict, fields["fields"], "observation_space"))
            case "schedule":
                return SampledSchedule(fields["name"], tuple(self._decode_as(np.ndarray, fields["values"]).tolist()))
            case "reference":
                return self._instances[fields["index"]]
        return self._decode_object(fields, argument)

    def _decode_object(self, fields: _Fields, argument: str | None) -> object:
        builder = self._builder
        match kind := fields[TYPE_KEY]:
            case "name":
                return builder.resolve_name(fields["name"], argument)
            case "object":
                cls = builder.resolve_name(fields["name"], argument)
                arguments = self._decode_items(fields["arguments"], argument)
                instance = self._register(builder.create_instance(cls, arguments))
                builder.set_state(instance, self._decode(fields["state"], argument))
                return instance
            case "call":
                items = fields["arguments"]
                if builder.takes_class_names(fields["name"]):
                    items = [item["name"] if get_type_tag(item) == "name" else item for item in items]
                arguments, state = self._decode_items(items, argument), self._decode(fields.get("state"), argument)
                return builder.call_function(fields["name"], arguments, state, argument)
            case "partial":
                function, arguments, keywords = (
                    self._decode(fields[name], argument) for name in ("function", "arguments", "keywords")
                )
                return builder.create_partial(function, arguments, keywords)
            case "pickle":
                return self._decode_pickle(fields)
        raise ValueError(f"unknown type tag {kind!r}")

    def _decode_pickle(self, fields: _Fields) -> object:
        content, version = self._decode_as(bytes, fields["content"]), fields["python_version"]
        if version != PYTHON_VERSION and b"CodeType" in content:
            return self._builder.record_bytecode(fields["name"], version)
        if not self._builder.trusted:
            return self._builder.record_bytecode(fields["name"], PYTHON_VERSION)
        return pickle.loads(content)

    def _register[Value](self, instance: Value) -> Value:
        self._instances.append(instance)
        return instance


def _check_field_types(fields: _Fields) -> None:
    kind = fields[TYPE_KEY]
    for name, expected_type in _FIELD_TYPES.get(kind, {}).items():
        if not isinstance(value := fields.get(name), expected_type):
            raise TypeError(f"the field {name!r} of a {kind!r} node has the unexpected type {type(value).__name__}")


def get_type_tag(encoded: Json) -> Json:
    return encoded.get(TYPE_KEY) if isinstance(encoded, dict) else None


def _parse_dtype(description: str | list[Any] | _Fields) -> np.dtype:
    if isinstance(description, dict):
        return np.dtype(description | {"formats": list(map(_parse_dtype, description["formats"]))})  # type: ignore[call-overload]
    return np.dtype(description if isinstance(description, str) else (description[0], tuple(description[1])))


def make_object_array(items: list[object], shape: Iterable[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(tuple(shape))


def make_bit_generator(state: Mapping[str, Any]) -> np.random.BitGenerator:
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](0)
    # NumPy indexes its buffers with these, unchecked.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator's position is out of range")
    bit_generator.state = state
    return bit_generator


def make_random_state(state: Mapping[str, Any]) -> np.random.RandomState:
    random_state = np.random.RandomState(make_bit_generator(state))
    random_state.set_state(dict(state))
    return random_state


def make_space(name: str, fields: Mapping[str, Any]) -> spaces.Space:
    """Build a space from its attributes. Those that early versions of Gym lack get their defaults."""
    match name:
        case "Box":
            box = spaces.Box(fields["low"], fields["high"], dtype=fields["dtype"])
            box.bounded_below = fields.get("bounded_below", box.bounded_below)
            box.bounded_above = fields.get("bounded_above", box.bounded_above)
            return box
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields.get("start", 0), dtype=fields["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"], fields["dtype"], start=fields.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(fields["n"])
        case "Dict":
            # A list of pairs keeps its order, and a dict would be sorted.
            return spaces.Dict(list(fields["spaces"].items()))
        case "Tuple":
            return spaces.Tuple(fields["spaces"])
    raise ValueError(f"unknown space {name!r}")

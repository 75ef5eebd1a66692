"""Encodes state trees and settings as JSON values and arrays. `decoder` is the inverse.

A value that JSON lacks becomes an object whose key ``"$"`` holds its type, as in ``{"$": "tuple", "items": [1, 2]}``.
"""

import base64
import copyreg
import enum
import functools
import math
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import NamedTuple

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.agents.serialization.class_names import get_qualified_name, import_object
from sb3_qext.agents.serialization.object_builder import PYTHON_VERSION, SCHEDULE_ARGUMENTS, select_argument
from sb3_qext.agents.serialization.schedules import EXACT_SCHEDULES, sample_schedule

type Json = dict[str, Json] | list[Json] | str | int | float | bool | None
type ArrayEntry = np.ndarray | list[bytes]
"""A list of byte strings of equal length is written as one uint8 array, without being joined in memory."""

TYPE_KEY = "$"
# A smaller array is faster to write and read as base64 than as an entry of its own.
MAX_INLINE_BYTES = 16_384
_JSON_SCALARS = frozenset({str, int, bool, type(None)})
_SPACE_FIELDS: dict[type, tuple[str, ...]] = {
    spaces.Box: ("low", "high", "dtype"),
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Dict: ("spaces",),
    spaces.Tuple: ("spaces",),
}


class EncodedValue(NamedTuple):
    """A value that a reader was not allowed to decode, and that is written again as it was."""

    encoded: Json
    arrays: Mapping[int, ArrayEntry]


class StoredPickle(NamedTuple):
    name: str
    python_version: str
    content: bytes


class Encoder:
    """Collects in ``arrays`` the large arrays that the encoded values refer to by index. It does not copy them.

    :param allow_pickle: Store a value that has no form as data, such as a lambda, as a pickle that only
        ``trusted=True`` opens. Otherwise such a value raises a TypeError.
    """

    def __init__(self, *, allow_pickle: bool = True) -> None:
        self.arrays: list[ArrayEntry] = []
        self._allow_pickle = allow_pickle
        # Holding the objects keeps their ids unique.
        self._instances: dict[int, tuple[int, object]] = {}

    def encode(self, value: object, argument: str | None = None) -> Json:
        """:param argument: The name of the setting, which identifies a callable as a schedule."""
        self._instances = {}
        array_count = len(self.arrays)
        try:
            return self._encode(value, select_argument(argument, None))
        except RecursionError:
            # Containers that contain themselves.
            del self.arrays[array_count:]
            return self._encode_pickle(value)

    def encode_entries(self, values: Mapping[str, object]) -> dict[str, Json]:
        """Encode each value on its own, so that a reader can skip or replace any of them."""
        return {name: self.encode(value, name) for name, value in values.items()}

    def _encode(self, value: object, argument: str | None) -> Json:
        if type(value) in _JSON_SCALARS:
            return value  # type: ignore[return-value]
        if type(value) is float:
            return value if math.isfinite(value) else _tag("float", text=repr(value))
        if type(value) is EncodedValue:
            return self._copy_encoded(value.encoded, value.arrays)
        if type(value) is StoredPickle:
            content = self._encode(value.content, None)
            return _tag("pickle", name=value.name, python_version=value.python_version, content=content)
        if argument in SCHEDULE_ARGUMENTS and callable(value) and type(value) not in EXACT_SCHEDULES:
            if (schedule := sample_schedule(value)) is None:
                return self._encode_pickle(value)
            return _tag("schedule", name=schedule.name, values=self._encode_array(np.array(schedule.values)))
        encoded = self._encode_container(value, argument)
        if encoded is None:
            encoded = self._encode_library_value(value, argument) or self._encode_object(value, argument)
        return encoded

    def _encode_items(self, items: Iterable[object], argument: str | None) -> list[Json]:
        # HerReplayBuffer holds an empty dict for each transition.
        return [{} if type(item) is dict and not item else self._encode(item, argument) for item in items]

    def _encode_container(self, value: object, argument: str | None) -> Json:
        if type(value) is dict and TYPE_KEY not in value and all(type(key) is str for key in value):
            return {
                key: item if type(item) in _JSON_SCALARS else self._encode(item, select_argument(key, argument))
                for key, item in value.items()
            }
        if isinstance(value, dict) and type(value) in (dict, OrderedDict):
            pairs: list[Json] = [
                [self._encode(key, None), self._encode(item, select_argument(key, argument))]
                for key, item in value.items()
            ]
            return _tag(type(value).__name__, items=pairs)
        if type(value) is list:
            if value and all(type(item) is bytes and len(item) == len(value[0]) > 0 for item in value):
                self.arrays.append(value)
                return _tag("byte_strings", index=len(self.arrays) - 1)
            return self._encode_items(value, argument)
        if isinstance(value, tuple | set | frozenset) and type(value) in (tuple, set, frozenset):
            return _tag(type(value).__name__, items=self._encode_items(value, argument))
        if type(value) is defaultdict:
            factory = self._encode(value.default_factory, None)
            return _tag("defaultdict", factory=factory, entries=self._encode(dict(value), argument))
        if type(value) is deque:
            return _tag("deque", items=self._encode_items(value, argument), maxlen=value.maxlen)
        return None

    def _encode_library_value(self, value: object, argument: str | None) -> Json:
        if type(value) is np.ndarray and value.dtype == object:
            return _tag("object_array", shape=list(value.shape), items=self._encode_items(value.flat, argument))
        if isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._encode_array(value)
        if type(value) in _SPACE_FIELDS:
            return self._encode_space(value)  # type: ignore[arg-type]
        match value:
            case np.generic():
                return _tag("scalar", array=self._encode_array(np.asarray(value)))
            case bytes() if type(value) is bytes:
                return _tag("bytes", array=self._encode_array(np.frombuffer(value, np.uint8)))
            case th.Tensor() if type(value) in (th.Tensor, th.nn.Parameter) and value.layout == th.strided:
                return self._get_reference(value) or self._encode_tensor(value)
            case np.dtype() if value.fields is None:
                return _tag("dtype", name=value.str)
            case th.dtype():
                return _tag("torch_dtype", name=str(value).removeprefix("torch."))
            case th.device():
                return _tag("device", name=str(value))
            case PurePath():
                return _tag("path", text=str(value))
            case np.random.Generator():
                return self._get_reference(value) or _tag(
                    "generator", state=self._encode(value.bit_generator.state, None)
                )
            case np.random.RandomState():
                state = value.get_state(legacy=False)
                return self._get_reference(value) or _tag("random_state", state=self._encode(state, None))
            case functools.partial():
                function, arguments = self._encode(value.func, argument), self._encode_items(value.args, argument)
                keywords = self._encode(value.keywords, argument)
                return _tag("partial", function=function, arguments=arguments, keywords=keywords)
        return None

    def _encode_array(self, array: np.ndarray) -> Json:
        if array.nbytes > MAX_INLINE_BYTES:
            self.arrays.append(array)
            return _tag("array", index=len(self.arrays) - 1)
        content = base64.b64encode(array.tobytes()).decode()
        return _tag("array", dtype=_describe_dtype(array.dtype), shape=list(array.shape), base64=content)

    def _encode_tensor(self, tensor: th.Tensor) -> Json:
        values = tensor.detach().cpu()
        # NumPy has no bfloat16.
        array = (values.float() if values.dtype == th.bfloat16 else values).numpy()
        kind = "parameter" if isinstance(tensor, th.nn.Parameter) else "tensor"
        dtype = str(tensor.dtype).removeprefix("torch.")
        return _tag(kind, dtype=dtype, requires_grad=tensor.requires_grad, array=self._encode_array(array))

    def _encode_space(self, space: spaces.Space) -> Json:
        fields = {name: getattr(space, name) for name in _SPACE_FIELDS[type(space)]}
        if isinstance(space, spaces.Box) and space.low.dtype.kind != "f":
            # An integer cannot hold an infinite bound.
            fields |= {"bounded_below": space.bounded_below, "bounded_above": space.bounded_above}
        return _tag("space", name=type(space).__name__, fields=self._encode(fields, "observation_space"))

    def _get_reference(self, value: object) -> Json:
        """Return a reference to an object that has been encoded already, or else assign it the next index."""
        if id(value) in self._instances:
            return _tag("reference", index=self._instances[id(value)][0])
        self._instances[id(value)] = len(self._instances), value
        return None

    def _encode_object(self, value: object, argument: str | None) -> Json:
        if isinstance(value, type) or _is_importable_function(value):
            return _tag("name", name=get_qualified_name(value))
        if isinstance(value, enum.Enum):
            return _tag("call", name=get_qualified_name(type(value)), arguments=[self._encode(value.value, None)])
        match _reduce(value):
            case (copyreg.__newobj__, (cls, *arguments), state):  # type: ignore[attr-defined]
                if id(value) in self._instances:
                    return self._get_reference(value)
                encoded = self._encode_items(arguments, argument)
                self._get_reference(value)
                state = self._encode(state, argument)
                return _tag("object", name=get_qualified_name(cls), arguments=encoded, state=state)
            case (function, [*arguments], state) if isinstance(function, type) or _is_importable_function(function):
                encoded, state = self._encode_items(arguments, argument), self._encode(state, argument)
                return _tag("call", name=get_qualified_name(function), arguments=encoded, state=state)
        return self._encode_pickle(value)

    def _encode_pickle(self, value: object) -> Json:
        if not self._allow_pickle:
            raise TypeError(
                f"{value!r:.200} cannot be stored as data. Use numbers, text, arrays and containers of those."
            )
        return self._encode(StoredPickle(get_qualified_name(value), PYTHON_VERSION, cloudpickle.dumps(value)), None)

    def _copy_encoded(self, encoded: Json, arrays: Mapping[int, ArrayEntry]) -> Json:
        if isinstance(encoded, list):
            return [self._copy_encoded(item, arrays) for item in encoded]
        if not isinstance(encoded, dict):
            return encoded
        if encoded.get(TYPE_KEY) in ("array", "byte_strings") and isinstance(index := encoded.get("index"), int):
            self.arrays.append(arrays[index])
            return encoded | {"index": len(self.arrays) - 1}
        return {key: self._copy_encoded(item, arrays) for key, item in encoded.items()}


def _tag(kind: str, **fields: Json) -> dict[str, Json]:
    return {TYPE_KEY: kind, **fields}


def _describe_dtype(dtype: np.dtype) -> Json:
    if dtype.fields is None:
        return dtype.str if dtype.subdtype is None else [dtype.base.str, list(dtype.shape)]
    fields = dtype.fields.values()
    return {
        "names": list(dtype.fields),
        "formats": [_describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


def _is_importable_function(value: object) -> bool:
    """A function in ``__main__`` does not count, since another script cannot import it."""
    name = get_qualified_name(value)
    return callable(value) and not name.startswith(("__main__:", "None:")) and import_object(name) is value


def _reduce(value: object) -> tuple[object, ...] | None:
    """Return pickle's ``(function, arguments, state)``, or None if the value has no such form."""
    if isinstance(value, types.FunctionType | types.MethodType | types.ModuleType):
        return None
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return None
    if isinstance(reduced, str) or any(part is not None for part in reduced[3:]):
        return None
    return (*reduced, None)[:3]

"""Builds the known types from the description of a pickle. Their own pickling functions are never called."""

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_qext.agents.serialization.decoder import (
    make_bit_generator,
    make_object_array,
    make_random_state,
    make_space,
)
from sb3_qext.agents.serialization.migrations.class_paths import migrate_class_path
from sb3_qext.agents.serialization.object_builder import (
    PYTHON_VERSION,
    ObjectBuilder,
    UnavailableValue,
    select_argument,
)
from sb3_qext.agents.serialization.unpickling import PickledObject, get_global_name

_CLOUDPICKLE = "cloudpickle.cloudpickle"
_SPACES = {
    f"gymnasium.spaces.{module}:{name}": name
    for module, name in (
        *(("box", "Box"), ("discrete", "Discrete"), ("multi_discrete", "MultiDiscrete")),
        *(("multi_binary", "MultiBinary"), ("dict", "Dict"), ("tuple", "Tuple")),
    )
}
_SCALARS = frozenset({str, bytes, bytearray, int, float, bool, type(None)})

type Converter = Callable[[PickleConverter, PickledObject, str | None], object]


class PickleConverter:
    """Converts results of `read_pickle`. What it returns is untyped, as what `pickle.loads` returns.

    :param python_version: The version that wrote the pickle, for error messages.
    :param converters: Functions that build further types, by their migrated name.
    """

    def __init__(
        self,
        builder: ObjectBuilder,
        python_version: str = PYTHON_VERSION,
        converters: Mapping[str, Converter] | None = None,
    ) -> None:
        self.builder = builder
        self._python_version = python_version
        self._converters = converters or {}
        # Holding the sources keeps their ids unique.
        self._results: dict[int, tuple[object, object]] = {}

    def convert(self, value: object, argument: str | None = None) -> Any:
        """:param argument: The name of the setting, which determines the base class of the classes in it."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._results:
            self.register_result(value, self._convert_new(value, argument))
        return self._results[id(value)][1]

    def register_result[Result](self, source: object, result: Result) -> Result:
        """Convert ``source`` to ``result`` from now on. Registering a container before filling it allows cycles."""
        self._results[id(source)] = source, result
        return result

    def _convert_new(self, value: object, argument: str | None) -> object:
        if isinstance(value, dict):
            return self._fill_dict(self.register_result(value, {}), list(value.items()), argument)
        if isinstance(value, list):
            items: list[object] = self.register_result(value, [])
            items.extend(self.convert(item, argument) for item in value)
            return items
        if isinstance(value, tuple | set | frozenset):
            return type(value)([self.convert(item, argument) for item in value])
        if (name := get_global_name(value)) is not None:
            return self.builder.resolve_name(migrate_class_path(name), argument)
        return self._convert_object(value, argument) if isinstance(value, PickledObject) else value

    def _fill_dict(
        self, result: dict[object, object], entries: list[tuple[object, object]], argument: str | None
    ) -> object:
        for pickled_key, item in entries:
            key = self.convert(pickled_key)
            value = self.convert(item, select_argument(key, argument))
            result[key] = self.builder.check_entry(key, value, argument)
        return result

    def _convert_object(self, record: PickledObject, argument: str | None) -> object:
        name = migrate_class_path(record.name)
        if name.startswith(_CLOUDPICKLE):
            return self._convert_function(record, argument)
        if record.callee is not None:
            return self.builder.record_unavailable(name)
        if name in self._converters:
            return self._converters[name](self, record, argument)
        if name in _SPACES:
            # A space's random generator is not needed, and its pickle differs between versions.
            fields = {key: item for key, item in record.state.items() if "np_random" not in key}
            return make_space(_SPACES[name], self.convert(fields, "observation_space"))
        if (result := self._convert_known_call(name, record, argument)) is not NotImplemented:
            return result
        if not record.is_called:
            return self._create_instance(self.builder.resolve_name(name, argument), record, argument)
        arguments = record.arguments
        if self.builder.takes_class_names(name):
            arguments = tuple(get_global_name(item) or item for item in arguments)
        arguments, state = self.convert(arguments, argument), self.convert(record.state, argument)
        return self._add_items(self.builder.call_function(name, arguments, state, argument), record, argument)

    def _create_instance(self, cls: object, record: PickledObject, argument: str | None) -> object:
        instance = self.builder.create_instance(cls, self.convert(record.arguments, argument))
        self.builder.set_state(self.register_result(record, instance), self.convert(record.state, argument))
        return self._add_items(instance, record, argument)

    def _add_items(self, instance: Any, record: PickledObject, argument: str | None) -> object:
        if not isinstance(instance, UnavailableValue):
            if record.items:
                instance.extend(self.convert(record.items, argument))
            self._fill_dict(instance, record.entries, argument)
        return instance

    def _convert_known_call(self, name: str, record: PickledObject, argument: str | None) -> object:
        arguments, convert = record.arguments, self.convert
        match name:
            case "numpy:dtype":
                return _make_dtype(arguments[0], convert(record.state))
            case "numpy._core.numeric:_frombuffer":
                content, dtype, shape, order, *axis_order = convert(arguments)
                array = np.frombuffer(content, dtype)
                array = (
                    array.reshape(shape).transpose(*axis_order) if order == "K" else array.reshape(shape, order=order)
                )
                return array if array.flags.writeable else array.copy("K")
            case "numpy._core.multiarray:_reconstruct":
                *_, shape, dtype, is_fortran_order, content = convert(record.state, argument)
                if isinstance(content, list):
                    return make_object_array(content, shape)
                return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran_order else "C").copy("K")
            case "numpy._core.multiarray:scalar":
                dtype, content = convert(arguments)
                return np.frombuffer(content, dtype)[0]
            case "numpy.random._pickle:__bit_generator_ctor":
                return make_bit_generator(convert(record.state[0] if isinstance(record.state, tuple) else record.state))
            case "numpy.random._pickle:__generator_ctor":
                state = convert(record.state)
                return np.random.Generator(make_bit_generator(state) if state else convert(arguments[0]))
            case "numpy.random._pickle:__randomstate_ctor":
                return make_random_state(convert(record.state))
            case "collections:OrderedDict":
                return self._fill_dict(OrderedDict(), [*(arguments[0] if arguments else ()), *record.entries], argument)
            case "collections:defaultdict":
                return self._fill_dict(defaultdict(*convert(arguments[:1])), record.entries, argument)
            case "collections:deque":
                return deque(convert(record.items, argument), *arguments[1:])
            case "builtins:set" | "builtins:frozenset":
                return (set if name == "builtins:set" else frozenset)(convert(arguments[0], argument))
            case "builtins:bytes" if not arguments:
                return b""
            case "_codecs:encode" if arguments[1] == "latin1":
                return arguments[0].encode("latin1")
            case "builtins:getattr":
                # Python 3.11 pickles the member of an enum in this way.
                if (owner_name := get_global_name(arguments[0])) is None:
                    return NotImplemented
                owner = self.builder.resolve_enum_or_name(migrate_class_path(owner_name), argument)
                if isinstance(owner, enum.EnumType):
                    return owner[arguments[1]]
            case "functools:partial":
                return self.builder.create_partial(*convert(record.state[:3], argument))
            case (
                "pathlib:PosixPath" | "pathlib:WindowsPath" | "pathlib._local:PosixPath" | "pathlib._local:WindowsPath"
            ):
                return Path(*arguments)
            case "torch:device":
                return th.device(*arguments)
            case "torch._utils:_rebuild_tensor_v2" if isinstance(arguments[0], TensorStorage):
                storage, offset, shape, strides, *_ = arguments
                return storage.values.as_strided(shape, strides, offset)
            case "torch._utils:_rebuild_parameter":
                return th.nn.Parameter(convert(arguments[0]), arguments[1])
            case "rl_zoo3.utils:SimpleLinearSchedule":
                return LinearSchedule(float(record.state["initial_value"]), 0.0, 1.0)
        return NotImplemented

    def _convert_function(self, record: PickledObject, argument: str | None) -> object:
        """Recognize SB3's schedules by their name and closure. The bytecode is ignored."""
        module, function_name, closure = _describe_function(record)
        match module, function_name, closure:
            case "stable_baselines3.common.utils", "constant_fn.<locals>.func", [value]:
                return ConstantSchedule(float(self.convert(value)))
            case "stable_baselines3.common.utils", "get_schedule_fn.<locals>.<lambda>", [schedule]:
                return FloatSchedule(self.convert(schedule, argument))
            case "stable_baselines3.common.utils", "get_linear_fn.<locals>.func", [end, end_fraction, start]:
                return LinearSchedule(*map(float, self.convert((start, end, end_fraction))))
            case "utils.utils" | "rl_zoo3.utils", "linear_schedule.<locals>.func", [initial_value]:
                return LinearSchedule(float(self.convert(initial_value)), 0.0, 1.0)
        return self.builder.record_bytecode(f"{module}:{function_name}", self._python_version)


class TensorStorage:
    """The flat values of a storage in a file of ``torch.save``. Unlike a tensor, it gives a pickle nothing to call."""

    __slots__ = ("values",)

    def __init__(self, values: th.Tensor) -> None:
        self.values = values

    def __setstate__(self, state: object) -> None:
        raise TypeError("a storage has no state")


def _describe_function(record: PickledObject) -> tuple[str, str, list[object]]:
    """Return the module, the qualified name and the values in the closure of a function that is stored by value."""
    calls = (call for call in record.calls if call.name.endswith(":_function_setstate") and call.arguments[0] is record)
    slots: dict[str, Any] = next((call.arguments[1][1] for call in calls), {})
    closure = [cell.arguments[0] for cell in slots.get("__closure__") or () if cell.arguments]
    return slots.get("__module__", _CLOUDPICKLE), slots.get("__qualname__", "function"), closure


def _make_dtype(code: str, state: tuple[Any, ...]) -> np.dtype:
    """``dtype.__setstate__`` does not validate its flags, and could present raw bytes as object pointers."""
    _, byte_order, subarray, names, fields, itemsize, *_ = state
    if names is not None:
        formats, offsets = zip(*(fields[name][:2] for name in names), strict=True)
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    return np.dtype(subarray) if subarray is not None else np.dtype(code).newbyteorder(byte_order)

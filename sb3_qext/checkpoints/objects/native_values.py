"""Loads the objects whose state is in native code, and which are therefore stored as their pickles."""

import datetime
import decimal
import functools
import math
import operator
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_qext.agents.serialization.migrations.pickled_objects import Converter, PickleConverter
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.unpickling import PickledObject, get_global_name, read_pickle

_VALUE_TYPES = (
    *(complex, range, slice, bytearray, decimal.Decimal),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
)
_PANDAS_FUNCTIONS = (
    "pandas._libs.tslibs.timestamps:_unpickle_timestamp",
    "pandas._libs.tslibs.timedeltas:_timedelta_unpickle",
)
_SIMULATOR_CLASSES = ("mujoco._structs:MjData", "mujoco._structs:MjModel", "ale_py._ale_py:ALEState")
_TORCH_FUNCTION_NAMES = ("abs", "cos", "exp", "log", "relu", "sigmoid", "sin", "sqrt", "square", "tanh", "mean", "sum")
_TORCH_FUNCTION_OWNERS = ("torch:_VariableFunctionsClass", "torch._C:_VariableFunctionsClass")
_PURE_FUNCTIONS = (
    *(abs, all, any, len, max, min, pow, round, sorted, sum),
    *filter(callable, (member for name, member in vars(math).items() if name[0] != "_")),
    *operator.attrgetter("abs", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")(operator),
    *operator.attrgetter("lt", "le", "eq", "ne", "ge", "gt")(operator),
    *(np.argmax, np.argmin, np.clip, np.max, np.mean, np.median, np.min, np.prod, np.std, np.sum, np.var),
    *operator.attrgetter(*_TORCH_FUNCTION_NAMES)(th),
    *operator.attrgetter("elu", "gelu", "leaky_relu", "relu", "silu", "softmax", "softplus")(th.nn.functional),
    *operator.attrgetter("huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss")(th.nn.functional),
)


def is_pure_function(value: object) -> bool:
    """Whether ``value`` is a library function that only computes a result from its arguments."""
    return isinstance(value, np.ufunc) or any(value is function for function in _PURE_FUNCTIONS)


def create_distribution(
    name: str, arguments: Sequence[object], keywords: Mapping[str, object], random_state: object
) -> object:
    """Return the frozen distribution ``scipy.stats.<name>(*arguments, **keywords)``."""
    from scipy import stats

    if not isinstance(family := vars(stats).get(name), stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"`scipy.stats.{name}` is not a distribution")
    distribution = family(*arguments, **keywords)
    distribution.random_state = random_state
    return distribution


def _get_imported_member(path: str) -> Any:
    """The libraries are optional, so their types are not known here."""
    module_name, _, name = path.partition(":")
    if module_name not in sys.modules:
        raise ValueError(f"it needs `{module_name}.{name}`, which this script has not imported")
    return getattr(sys.modules[module_name], name)


def create_native_instance(class_path: str, state: bytes) -> object:
    cls = _get_imported_member(class_path)
    instance = cls.__new__(cls)
    instance.__setstate__(state)
    return instance


def _convert_call(
    function: Callable[..., object] | str, converter: PickleConverter, record: PickledObject, _: str | None
) -> object:
    function = _get_imported_member(function) if isinstance(function, str) else function
    return function(*converter.convert(record.arguments))


def _convert_instance(class_path: str, _: PickleConverter, record: PickledObject, __: str | None) -> object:
    return create_native_instance(class_path, record.state)


def _convert_distribution(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    family = record.state["dist"].state
    fields = (family["name"], record.state["args"], record.state["kwds"], family["_random_state"])
    return create_distribution(*map(converter.convert, fields))


def _convert_attribute_access(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    """Torch pickles its native functions as attributes of a class."""
    owner, name = record.arguments
    if get_global_name(owner) in _TORCH_FUNCTION_OWNERS and name in _TORCH_FUNCTION_NAMES:
        return getattr(th, name)
    return converter.builder.record_unavailable(f"{getattr(owner, 'name', 'builtins:object')}.{name}")


def _reject_partial(converter: PickleConverter, record: PickledObject, _: str | None) -> object:
    """It would bind a constructor to arguments from the file."""
    return converter.builder.record_unavailable(record.name)


class _NativeValueBuilder(ObjectBuilder):
    def resolve_name(self, name: str, argument: str | None = None, expected_base: type | None = None) -> object:
        module_name, _, member_name = name.partition(":")
        member = getattr(sys.modules.get(module_name), "__dict__", {}).get(member_name)
        return member if is_pure_function(member) else super().resolve_name(name, argument, expected_base)


NATIVE_CONVERTERS: dict[str, Converter] = {
    **{f"{cls.__module__}:{cls.__name__}": functools.partial(_convert_call, cls) for cls in _VALUE_TYPES},
    **{path: functools.partial(_convert_call, path) for path in _PANDAS_FUNCTIONS},
    **{path: functools.partial(_convert_instance, path) for path in _SIMULATOR_CLASSES},
    "re:_compile": functools.partial(_convert_call, re.compile),
    "scipy.stats._distn_infrastructure:rv_continuous_frozen": _convert_distribution,
    "scipy.stats._distn_infrastructure:rv_discrete_frozen": _convert_distribution,
}
"""The native types that an untrusted checkpoint may hold, in addition to those that a model file may."""


def load_native_value(content: bytes, *, trusted: bool) -> object:
    if trusted:
        return pickle.loads(content)
    builder = _NativeValueBuilder()
    converters = NATIVE_CONVERTERS | {
        "functools:partial": _reject_partial,
        "builtins:getattr": _convert_attribute_access,
    }
    # That argument's rule also admits scikit-learn's trees.
    value = PickleConverter(builder, converters=converters).convert(read_pickle(content), "regressor")
    builder.raise_if_unavailable("it")
    return value

"""Defines the stored form of each kind of Python object: its attributes, its items, or its data."""

import enum
import functools
import inspect
import io
import itertools
import pickle
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import suppress
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, Literal

import numpy as np
import torch as th
import xxhash

from sb3_qext.agents.serialization.object_builder import PYTHON_VERSION

type Kind = Literal[
    "object", "tuple", "array", "tensor", "generator", "declared", "class", "function", "cell",
    "method", "partial", "enum", "table", "distribution", "iterator", "pickle", "resource", "output", "constant",
]  # fmt: skip
"""The last three cannot be saved. A resource may have state, an output is a log or a lock, and a constant has none."""

REBUILT_KINDS = frozenset(
    {"tuple", "method", "partial", "enum", "table", "distribution", "iterator", "pickle", "resource"}
)
"""The kinds that cannot be updated in place."""
CONTAINER_TYPES = (OrderedDict, defaultdict, dict, list, set, deque, tuple, frozenset)

_PACKAGE_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))), type(iter(np.empty(0))))
_CONSTANT_MODULES = ("logging.", "typing.", "stable_baselines3.common.logger.")
_OUTPUT_MODULES = tuple(
    f"{name}."
    for name in (
        *("_csv", "csv", "tempfile", "tqdm", "rich", "matplotlib", "tensorboard", "tensorboardX"),
        *("torch.utils.tensorboard", "wandb", "mlflow", "neptune", "comet_ml", "clearml", "optuna"),
        *("_thread", "threading", "multiprocessing", "concurrent", "subprocess", "socket", "contextlib"),
    )
)
_HEAP_TYPE_FLAG, _IMMUTABLE_TYPE_FLAG = 1 << 9, 1 << 8


def get_kind(value: object) -> Kind:
    kind = _get_type_kind(type(value))  # type: ignore[arg-type]
    if isinstance(value, FunctionType | type) and not is_user_defined(value):
        return "class" if isinstance(value, type) else "pickle" if "<" not in value.__qualname__ else "constant"
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return "constant"
    if kind == "table" and any(axis.nlevels > 1 for axis in getattr(value, "axes", ())):
        return "pickle"
    return "distribution" if kind == "object" and _is_frozen_distribution(value) else kind


def _is_frozen_distribution(value: Any) -> bool:
    """Whether ``value`` is one of SciPy's own univariate distributions, whose attributes include generated code."""
    if type(value).__module__ != "scipy.stats._distn_infrastructure" or not type(value).__name__.endswith("_frozen"):
        return False
    return "dist" in vars(value) and type(vars(sys.modules["scipy.stats"]).get(value.dist.name)) is type(value.dist)


@functools.lru_cache(maxsize=1024)
def _get_type_kind(cls: type) -> Kind:
    module = f"{cls.__module__}."
    exact_kinds: dict[type, Kind] = {np.ndarray: "array", th.Tensor: "tensor", th.nn.Parameter: "tensor"}
    exact_kinds |= {FunctionType: "function", CellType: "cell", MethodType: "method", functools.partial: "partial"}
    exact_kinds |= dict.fromkeys((np.random.Generator, np.random.RandomState, random.Random, th.Generator), "generator")
    exact_kinds |= dict.fromkeys(_SEQUENCE_ITERATORS, "iterator")
    if cls in exact_kinds or is_mujoco_data(cls):
        return exact_kinds.get(cls, "generator")
    if issubclass(cls, type | enum.Enum):
        return "class" if issubclass(cls, type) else "enum"
    if issubclass(cls, ModuleType | random.SystemRandom | property) or module.startswith(_CONSTANT_MODULES):
        return "constant"
    if issubclass(cls, io.IOBase) or module.startswith(_OUTPUT_MODULES):
        return "output"
    if module.startswith("pandas."):
        return "table" if cls.__name__ in ("DataFrame", "Series") else "pickle"
    if issubclass(cls, PurePath) or has_native_state(cls):
        return "resource" if issubclass(cls, Iterator) else "pickle"
    return "tuple" if issubclass(cls, tuple | frozenset) else "object"


def is_mujoco_data(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("mujoco._structs", "MjData")


def has_native_state(cls: type) -> bool:
    return any(
        isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        or base.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) != _HEAP_TYPE_FLAG
        for base in cls.__mro__
        if base not in (object, Generic, SimpleNamespace, *CONTAINER_TYPES)
    )


def has_declared_state(value: object) -> bool:
    # By its class, since SB3's wrappers forward the attributes of the env that they wrap.
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_user_defined(definition: type | FunctionType) -> bool:
    """Whether a class or function is defined outside of the standard library and the installed packages."""
    return is_user_module(definition.__module__ or "builtins")


@functools.lru_cache(maxsize=1024)
def _is_installed_file(path: str) -> bool:
    return not _PACKAGE_DIRECTORIES.isdisjoint(PurePath(path).parts)


def is_user_module(name: str) -> bool:
    if name in ("__main__", "__mp_main__"):
        return True
    if (package := name.partition(".")[0]) == "sb3_qext" or package in sys.stdlib_module_names:
        return False
    paths = (getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") for module_name in (package, name))
    return (path := next(filter(None, paths), None)) is not None and not _is_installed_file(path)


def is_config_container(value: object) -> bool:
    """OmegaConf's containers are read by item, since their attributes link to the root config."""
    return type(value).__module__.startswith("omegaconf.") and isinstance(value, MutableMapping | MutableSequence)


@functools.lru_cache(maxsize=1024)
def list_slots(cls: type) -> list[str]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict for item in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def list_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from list_code_objects(constant)


def list_global_names(code: CodeType) -> set[str]:
    return {name for nested in list_code_objects(code) for name in nested.co_names if not name.startswith("__")}


def is_global_name(owner: object, name: str) -> bool:
    """Whether the attribute ``name`` that `get_attributes` lists for ``owner`` is a global of a function."""
    return isinstance(owner, FunctionType) and name not in owner.__code__.co_freevars and not name.startswith("__")


def compute_code_digest(code: CodeType) -> str:
    """The result does not depend on line numbers, local variable names or the docstring."""
    parts = []
    for nested in list_code_objects(code):
        constants = nested.co_consts[bool(nested.co_flags & inspect.CO_HAS_DOCSTRING) :]
        values = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants]
        parts.append((nested.co_code, nested.co_names, [item for item in values if not isinstance(item, CodeType)]))
    return f"{PYTHON_VERSION}:{xxhash.xxh3_64_hexdigest(repr(parts).encode())[:8]}"


def get_attributes(value: Any, kind: Kind) -> dict[str, object]:
    """Return the named references of ``value``. Those of a function are its closure cells, globals and defaults."""
    match kind:
        case "object" if not is_config_container(value):
            attributes = dict(getattr(value, "__dict__", ()))
            for name in list_slots(type(value)):  # type: ignore[arg-type]
                with suppress(AttributeError):
                    attributes[name] = object.__getattribute__(value, name)
            return attributes | ({"__class__": type(value)} if is_user_defined(type(value)) else {})
        case "class" if is_user_defined(value) and not issubclass(value, enum.Enum):
            members = {name: getattr(member, "__func__", member) for name, member in vars(value).items()}
            members = {name: member for name, member in members.items() if is_class_state(name, member)}
            return members | {f"__base{i}__": base for i, base in enumerate(value.__bases__) if is_user_defined(base)}
        case "function":
            names = sorted(list_global_names(value.__code__) & value.__globals__.keys())
            attributes = {name: value.__globals__[name] for name in names}
            attributes |= zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            attributes |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            return {name: item for name, item in attributes.items() if not inspect.ismodule(item)}
        case "cell":
            with suppress(ValueError):
                return {"cell_contents": value.cell_contents}
        case "constant" if isinstance(value, BuiltinFunctionType):
            return {"__self__": value.__self__}
    return {}


def is_class_state(name: str, member: object) -> bool:
    """Methods are included for the globals that they modify."""
    if isinstance(member, FunctionType):
        return name == "__call__" or not name.startswith("__")
    return not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__")


def get_items(value: Any, kind: Kind) -> list[object]:
    """Return the positional references of ``value``. Those of a mapping alternate between key and value."""
    match kind:
        case "object" | "tuple" if isinstance(value, dict):
            return list(itertools.chain.from_iterable(value.items()))
        case "object" | "tuple" if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        case "object" | "tuple" if isinstance(value, CONTAINER_TYPES):
            return list(value)
        case "object" if is_config_container(value) and isinstance(value, Mapping):
            return [item for key in value for item in (key, _read_config_entry(value, key))]
        case "object" if is_config_container(value):
            return [_read_config_entry(value, index) for index in range(len(value))]
        case "array" if value.dtype == object:
            return list(value.flat)
        case "method":
            return [value.__func__, value.__self__]
        case "partial":
            return [value.func, value.args, value.keywords]
        case "distribution":
            return [value.dist.name, value.args, value.kwds, value.random_state]
        case "iterator":
            _, (sequence,), *index = value.__reduce__()
            return [sequence, *index]
        case "table":
            frame = value.to_frame() if value.ndim == 1 else value
            columns = [(frame.index.name, frame.index), *frame.items()]
            return [item for name, column in columns for item in (name, str(column.dtype), _get_column(column))]
    return []


def _get_column(column: Any) -> np.ndarray:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(object)


def _read_config_entry(config: Any, key: object) -> object:
    try:
        return config[key]
    except Exception:
        # OmegaConf raises for a missing value or an unresolvable interpolation, which the run may never read.
        return "???"


def get_data(value: Any, kind: Kind) -> object:
    """Return the content of ``value`` that is not a reference to another object, as a state tree."""
    match kind:
        case "array":
            return value.shape if value.dtype == object else value
        case "tensor":
            return {"values": value.detach(), "requires_grad": value.requires_grad, "device": str(value.device)}
        case "generator" if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        case "generator" if isinstance(value, np.random.RandomState):
            return value.get_state(legacy=False)
        case "generator" if isinstance(value, th.Generator):
            return value.get_state()
        case "generator":
            return value.__getstate__()
        case "object" if isinstance(value, deque):
            return value.maxlen
        case "class":
            return get_class_path(value)
        case "function":
            return value.__module__, value.__code__.co_qualname, compute_code_digest(value.__code__)
        case "enum":
            return value.name
        case "pickle":
            return pickle.dumps(value, protocol=5)
    return None


def get_class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def compute_digest(value: Any, kind: Kind) -> object:
    """Return a value that changes whenever the result of `get_data` does."""
    match kind:
        case "array" if value.dtype != object:
            return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        case "tensor":
            return compute_digest(value.detach().cpu().contiguous().view(-1).view(th.uint8).numpy(), "array")
        case "pickle" | "table":
            return xxhash.xxh3_64_hexdigest(pickle.dumps(value, protocol=5))
        case "resource" if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            return None
        case "resource" if isinstance(value, itertools.count):
            return repr(value)
        case "resource" if isinstance(value, Iterator):
            # Its position cannot be read, so it always counts as changed.
            return object()
    return None

"""Builds the objects that a file describes. Every reader uses it, so it is the only allowlist check."""

import collections
import datetime
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from sb3_qext.agents.serialization import sklearn_types
from sb3_qext.agents.serialization.class_names import (
    EXPECTED_BASES,
    convert_dotted_path,
    find_allowed_class,
    find_subclass,
    has_name,
    import_object,
)

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
SCHEDULE_ARGUMENTS = frozenset({"learning_rate", "lr_schedule", "exploration_schedule", "value_schedule"})
# An agent imports the dotted path that it is given for one of these.
_CLASS_PATH_ARGUMENTS = frozenset(
    {"activation_fn", "features_extractor_class", "optimizer_class", "replay_buffer_class"}
)
_ARGUMENTS = SCHEDULE_ARGUMENTS | EXPECTED_BASES.keys() | sklearn_types.REGRESSOR_ARGUMENTS
_UNSAFE_KEY_PATTERN = re.compile(r'["\\\x00-\x1f]')
# The classes that a file may call, since they only store their arguments.
_VALUE_CLASSES = {
    f"{cls.__module__}:{cls.__name__}": cls
    for cls in (
        collections.Counter,
        datetime.date,
        datetime.datetime,
        datetime.timedelta,
        types.SimpleNamespace,
    )
}


class UntrustedFileError(ValueError):
    """A file needs a class or function that only ``trusted=True``, or the caller, can supply."""


class UnavailableValue:
    """The placeholder for a class, function or object that was not built.

    :param name: The qualified name of the class or function.
    :param reason: Completes the sentence "The file needs ``name``, which ...".
    """

    def __init__(self, name: str, reason: str) -> None:
        self.name = name
        self.message = f"`{name.replace(':', '.')}`, which {reason}"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UntrustedFileError(f"The file needs {self.message}.")


class RejectedCall(UnavailableValue):
    """The placeholder for the result of a call, as opposed to a name or an instance that is only allocated."""


def is_method_name(cls: type, name: object) -> bool:
    """Whether an instance attribute ``name`` would shadow a method of ``cls``."""
    method = getattr(cls, name, None) if isinstance(name, str) else None
    # `isroutine` alone also accepts descriptors such as `cached_property`.
    return callable(method) and inspect.isroutine(method)


def select_argument(key: object, enclosing_argument: str | None) -> str | None:
    """Return the argument whose rule applies to the entry ``key`` of a dict inside ``enclosing_argument``."""
    return key if isinstance(key, str) and key in _ARGUMENTS else enclosing_argument


def find_classes(value: object) -> list[type]:
    """Return the classes in nested containers, such as the arguments of ``load``."""
    if isinstance(value, Mapping | list | tuple):
        return [cls for item in (value.values() if isinstance(value, Mapping) else value) for cls in find_classes(item)]
    return [value] if isinstance(value, type) else []


class ObjectBuilder:
    """Returns an `UnavailableValue` for whatever it may not build, and appends it to ``unavailable``.

    :param trusted: Import and call whatever the file names.
    :param classes: Classes that the caller passed, which the file may use anywhere.
    """

    def __init__(self, *, trusted: bool = False, classes: Iterable[type] = ()) -> None:
        if not isinstance(trusted, bool):
            raise TypeError(f"`trusted` must be True or False, got {trusted!r}.")
        self.trusted = trusted
        self.unavailable: list[UnavailableValue] = []
        self._classes = tuple(classes)
        self._resolved: dict[tuple[str, str | None], type] = {}

    def record_unavailable(self, name: str, reason: str | None = None) -> UnavailableValue:
        if reason is None and self.trusted:
            reason = "cannot be imported. Define or import it before loading"
        elif reason is None:
            reason = (
                "is neither a known type nor an imported subclass of the class that its argument expects. Import or "
                "define it before loading, or pass `trusted=True` if you trust the file's author to run code"
            )
        self.unavailable.append(UnavailableValue(name, reason))
        return self.unavailable[-1]

    def record_bytecode(self, name: str, python_version: str) -> UnavailableValue:
        """Record a value that Python ``python_version`` stored as code."""
        if python_version == PYTHON_VERSION:
            reason = "is stored as code. To run it, pass `trusted=True` if you trust the file's author"
        else:
            reason = f"is stored as bytecode of Python {python_version}. Python {PYTHON_VERSION} cannot run it"
        return self.record_unavailable(name, reason)

    def _record_rejected_call(self, name: str) -> RejectedCall:
        reason = (
            "cannot be imported. Define or import it before loading"
            if self.trusted
            else "it would call. If it is an Enum, import or define it before loading. Any other call runs code, so "
            "pass `trusted=True` only if you trust the file's author"
        )
        self.unavailable.append(call := RejectedCall(name, reason))
        return call

    def find_rejected_call(self) -> RejectedCall | None:
        return next((value for value in self.unavailable if isinstance(value, RejectedCall)), None)

    def describe_unavailable(self) -> str:
        return (self.find_rejected_call() or self.unavailable[0]).message

    def raise_if_unavailable(self, subject: str, fix: str = "") -> None:
        """Raise `UntrustedFileError` if a value was not built. ``subject`` starts the message, and ``fix`` ends it."""
        if self.unavailable:
            raise UntrustedFileError(f"{subject} needs {self.describe_unavailable()}. {fix}".rstrip())

    def resolve_name(self, name: str, argument: str | None = None, expected_base: type | None = None) -> object:
        """Return the class of this name, or in a trusted file any importable object.

        :param expected_base: Replaces the base class that ``argument`` expects.
        """
        if expected_base is not None and (subclass := find_subclass(name, expected_base)) is not None:
            return subclass
        if (name, argument) in self._resolved:
            return self._resolved[name, argument]
        cls = next((cls for cls in self._classes if has_name(cls, name)), None)
        if cls is None and argument in sklearn_types.REGRESSOR_ARGUMENTS:
            cls = sklearn_types.find_sklearn_class(name)
        if cls := cls or find_allowed_class(name, EXPECTED_BASES.get(argument or "")):
            self._resolved[name, argument] = cls
            return cls
        # A class that is local to a function cannot be imported.
        value = (import_object(name) or find_subclass(name, object)) if self.trusted else None
        return self.record_unavailable(name) if value is None else value

    def resolve_enum_or_name(self, name: str, argument: str | None) -> object:
        """As `resolve_name`, but also accept any imported Enum, since looking up a member runs no code."""
        return find_allowed_class(name) or find_subclass(name, enum.Enum) or self.resolve_name(name, argument)

    def check_entry(self, key: object, value: object, argument: str | None) -> object:
        """Return the entry of a dict inside ``argument``, unless its text could lead to running code."""
        # The keys of a Dict space and the names of submodules appear in the source code that torch.fx generates.
        if argument is not None and isinstance(key, str) and _UNSAFE_KEY_PATTERN.search(key) and not self.trusted:
            raise UntrustedFileError(
                f"The saved `{argument}` has a key with a quote, a backslash or a control character: {key!r}. Pass "
                "`trusted=True` if you trust the file's author to run code."
            )
        return self.check_text(key, value) if isinstance(value, str) else value

    def check_setting(self, name: str, value: object) -> None:
        """Apply `check_entry` to every dict in the finished value of an argument of a policy.

        A file can build an object outside any argument, where fewer rules apply, and then refer to it from inside one.
        """
        pending = [] if self.trusted else [(value, select_argument(name, None))]
        visited: set[tuple[int, str | None]] = set()
        while pending:
            item, argument = pending.pop()
            if (id(item), argument) in visited or isinstance(item, type | str | int | float):
                continue
            visited.add((id(item), argument))
            if isinstance(item, dict):
                for key, entry in item.items():
                    self.check_entry(key, entry, argument)
                    pending.append((entry, select_argument(key, argument)))
            else:
                pending += [(child, argument) for child in _list_children(item)]

    def check_text(self, key: object, text: str) -> object:
        """Return ``text``, unless it is the dotted path of a class that must not be imported."""
        if key not in _CLASS_PATH_ARGUMENTS or self.trusted:
            return text
        resolved = self.resolve_name(convert_dotted_path(text), str(key))
        return resolved if isinstance(resolved, UnavailableValue) else text

    def create_instance(self, cls: object, arguments: Sequence[object] = ()) -> object:
        """Allocate an instance of a result of `resolve_name`, without calling its ``__init__``."""
        if isinstance(cls, UnavailableValue):
            return cls
        if not isinstance(cls, type):
            raise TypeError(f"expected a class, got {cls!r}")
        if issubclass(cls, enum.Enum):
            return self._get_enum_member(cls, *arguments)
        if arguments and not (self.trusted or issubclass(cls, tuple)):
            return self.record_unavailable(f"{cls.__module__}:{cls.__qualname__}")
        return cls.__new__(cls, *arguments)

    def _get_enum_member(self, cls: type[enum.Enum], value: object) -> enum.Enum:
        """Calling ``cls`` with an unknown value would run its ``_missing_``, which a `Flag` needs for combinations."""
        if self.trusted or (issubclass(cls, enum.Flag) and type(value) is int):
            return cls(value)
        for member in cls.__members__.values():
            if member.value == value:
                return member
        raise ValueError(f"{cls.__name__} has no member with the value {value!r}")

    def set_state(self, instance: object, state: object) -> None:
        """Set the attributes of a result of `create_instance`, as pickle does."""
        # A placeholder in `state` could break `__setstate__`, and the caller discards the instance anyway.
        if state is None or self.unavailable:
            return
        if isinstance(instance, type | enum.Enum):
            raise TypeError(f"expected a new instance to set attributes on, got the global {instance!r}")
        if sklearn_types.is_estimator(instance) and isinstance(state, dict):
            if state.get("memory") is not None and not self.trusted:
                # `Pipeline` would unpickle the files in that directory.
                self.record_unavailable("joblib:Memory")
            state = sklearn_types.add_missing_attributes(type(instance), state)
        if (set_state := getattr(type(instance), "__setstate__", None)) is not None:
            set_state(instance, state)
        else:
            _set_attributes(instance, state)
        cls = type(instance)
        for name in () if self.trusted else getattr(instance, "__dict__", ()):
            if is_method_name(cls, name):
                raise UntrustedFileError(
                    f"A saved {cls.__name__} has an attribute that would shadow its method `{name}`. Pass "
                    "`trusted=True` if you trust the file's author to run code."
                )

    def takes_class_names(self, name: str) -> bool:
        """Whether `call_function` expects the names of the classes among the arguments of ``name``."""
        return sklearn_types.find_constructor(name) is not None

    def call_function(self, name: str, arguments: Sequence[object], state: object, argument: str | None) -> object:
        """Return the object that pickle would build by calling ``name`` and then setting ``state``."""
        if (build := sklearn_types.find_constructor(name)) is not None:
            return self.unavailable[-1] if self.unavailable else build(arguments, state)
        function = _VALUE_CLASSES.get(name) or self.resolve_enum_or_name(name, argument)
        if isinstance(function, enum.EnumType):
            instance = self.create_instance(function, arguments)
        elif isinstance(function, UnavailableValue) or not (self.trusted or name in _VALUE_CLASSES):
            return self._record_rejected_call(name)
        else:
            instance = function(*arguments)  # type: ignore[operator]
        self.set_state(instance, state)
        return instance

    def create_partial(
        self, function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        if isinstance(function, UnavailableValue):
            return function
        if not (isinstance(arguments, list | tuple) and isinstance(keywords, dict)):
            raise TypeError("expected a sequence of arguments and a dict of keywords for a partial")
        return functools.partial(function, *arguments, **keywords)


def _set_attributes(instance: object, state: object) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    # `update` also accepts a list of pairs, whose keys `check_entry` has not seen.
    if not (isinstance(attributes, dict | None) and isinstance(slots, dict)):
        raise TypeError(f"expected dicts as the state of a {type(instance).__name__}")
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        if name.startswith("__"):
            raise ValueError(f"{name!r} is not a slot")
        object.__setattr__(instance, name, value)


def _list_children(value: object) -> list[object]:
    """Return the items of a container other than a dict, or the ``__dict__`` of an instance."""
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return [vars(value)] if hasattr(value, "__dict__") else []

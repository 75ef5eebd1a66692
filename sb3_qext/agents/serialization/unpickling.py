"""The restricted unpickler. It imports and calls nothing: it returns a description of what the pickle would do.

`migrations.pickled_objects` then builds the known types from that description.
"""

import io
import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

_MEMO_OPCODES = frozenset({"PUT", "BINPUT", "LONG_BINPUT"})
_EXTENSION_OPCODES = frozenset({"EXT1", "EXT2", "EXT4"})


class PickledObject:
    """An object that a pickle would create. Its fields are untyped, since they hold whatever the file does.

    A subclass stands for the class or function ``name``, and its instance for the result of calling or allocating it.
    """

    name: ClassVar[str]
    """``"module:qualified_name"``, as in the file."""
    calls: ClassVar[list[PickledObject]]
    """Every call in the same pickle. cloudpickle sets the state of functions and classes by calls of their own."""
    arguments: tuple[Any, ...]
    is_called: bool
    """False if only ``__new__`` would run, as for most instances."""
    state: Any
    items: list[Any]
    entries: list[tuple[Any, Any]]
    callee: PickledObject | None
    """The object that would be called, where that is not a global."""

    def __new__(cls, *arguments: Any, **_: object) -> Any:
        if cls.name.endswith((":_make_skeleton_class", ":_make_skeleton_enum")):
            return _define_global(_get_by_value_class_name(cls.name, arguments), cls.calls)
        self = super().__new__(cls)
        self.arguments, self.is_called, self.callee = arguments, False, None
        self.state, self.items, self.entries = None, [], []
        return self

    def __init__(self, *_: object) -> None:
        self.is_called = True
        self.calls.append(self)

    def __call__(self, *arguments: object) -> PickledObject:
        result = type(self)(*arguments)
        result.callee = self
        return result

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries.append((key, value))

    def append(self, item: object) -> None:
        self.items.append(item)

    add = append


def _define_global(name: str, calls: list[PickledObject]) -> type:
    return type("PickledGlobal", (PickledObject,), {"name": name, "calls": calls})


def _get_by_value_class_name(function_name: str, arguments: tuple[Any, ...]) -> str:
    """A class that cloudpickle stored with its bytecode is treated as if it were stored by name."""
    if function_name.endswith("enum"):
        return f"{arguments[4]}:{arguments[2]}"
    return f"{arguments[3].get('__module__', '__main__')}:{arguments[1]}"


def get_global_name(value: object) -> str | None:
    """Return the name of the class or function that ``value`` stands for, if it stands for one."""
    return value.name if isinstance(value, type) and issubclass(value, PickledObject) else None


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], buffers: Iterable[object] | None) -> None:
        super().__init__(file, buffers=buffers)
        self._globals: dict[str, type] = {}
        self._calls: list[PickledObject] = []

    def find_class(self, module: str, global_name: str) -> type:
        # Protocols below 3 use Python 2's names.
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        if (name := f"{module}:{global_name}") not in self._globals:
            self._globals[name] = _define_global(name, self._calls)
        return self._globals[name]


def read_pickle(
    source: bytes | IO[bytes],
    persistent_load: Callable[[Any], object] | None = None,
    buffers: Iterable[object] | None = None,
) -> Any:
    """Return a pickle's builtin values as they are, and each global or other object as a `PickledObject`.

    :param persistent_load: As in `pickle.Unpickler`. The pickle can call and modify its results, so return only data.
    """
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    start = file.tell()
    _check_opcodes(file)
    file.seek(start)
    unpickler = _RestrictedUnpickler(file, buffers)
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()


def _check_opcodes(file: IO[bytes]) -> None:
    """Raise for lengths beyond the end of the file and for large memo indices, for which pickle allocates memory."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name in _EXTENSION_OPCODES or (opcode.name in _MEMO_OPCODES and argument > count):  # type: ignore[operator]
            raise pickle.UnpicklingError(f"unsupported opcode {opcode.name} {argument}")

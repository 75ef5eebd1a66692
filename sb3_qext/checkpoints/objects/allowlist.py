"""Finds the classes and functions that a checkpoint names, without importing or running anything that it chooses."""

import enum
import functools
import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, MethodType

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.serialization.class_names import find_allowed_class, get_qualified_name
from sb3_qext.agents.serialization.migrations.checkpoint_1_callables import LINE_DIGEST_PREFIX
from sb3_qext.agents.serialization.object_builder import PYTHON_VERSION
from sb3_qext.checkpoints.objects import kinds
from sb3_qext.checkpoints.objects.graph import ObjectGraph
from sb3_qext.checkpoints.objects.native_values import is_pure_function

_KNOWN_CLASSES = {
    *(f"builtins:{name}" for name in ("bool", "int", "float", "str", "list", "tuple", "set", "frozenset", "dict")),
    *(f"collections:{name}" for name in ("OrderedDict", "defaultdict", "deque", "Counter")),
    *("types:SimpleNamespace", "argparse:Namespace"),
}
_KNOWN_MODULES = (
    *("gymnasium.spaces.", "torch.nn.modules."),
    *(f"stable_baselines3.common.{name}." for name in ("utils", "type_aliases", "running_mean_std", "noise")),
)
_FRAMEWORKS = {"gymnasium", "stable_baselines3", "sb3_contrib", "sb3_qext"}


class UntrustedContentError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"it needs `{name}`, which this script does not supply. If you trust the checkpoint, pass `trusted=True`"
        )


def is_script_callable(value: object) -> bool:
    """Whether calling ``value`` runs only the script's own code or a pure function, and no constructor."""
    if isinstance(value, MethodType):
        return is_script_callable(value.__func__)
    if isinstance(value, functools.partial):
        return is_script_callable(value.func)
    definition = value if isinstance(value, FunctionType) else type(value)
    return not isinstance(value, type) and (kinds.is_user_defined(definition) or is_pure_function(value))


def check_method_override(owner: object, name: str, value: object) -> None:
    """Raise if the attribute ``name`` would replace a method of ``owner`` with a constructor or a library function."""
    cls = owner if isinstance(owner, type) else type(owner)
    if not callable(value) or is_script_callable(value) or getattr(owner, "__dict__", {}).get(name) == value:
        return
    if inspect.isroutine(inspect.getattr_static(cls, name, None)) and callable(getattr(cls, name, None)):
        raise UntrustedContentError(f"{cls.__name__}.{name} = {_get_callable_name(value)}")


def _get_callable_name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


class Allowlist:
    """:param live_objects: The objects that the resumed script has built."""

    def __init__(self, live_objects: Collection[object], *, trusted: bool) -> None:
        self.trusted = trusted
        self._live_objects = live_objects

    @functools.cached_property
    def _live_classes(self) -> dict[str, type]:
        # A module declares its state, so its contents are not listed. A copy of it consists of the same classes.
        modules = {str(id(value)): value for value in self._live_objects if isinstance(value, th.nn.Module)}
        nodes = ObjectGraph(modules, {}, is_state=True, uses_declared_state=False).nodes.values()
        values = (*self._live_objects, *(node.value for node in nodes))
        classes = {value if isinstance(value, type) else type(value) for value in values}
        return {kinds.get_class_path(cls): cls for cls in classes}

    def check_binding(self, function: object, instance: object = None) -> None:
        """Raise unless the checkpoint may choose arguments for ``function``, or it is a method of ``instance``."""
        is_method = isinstance(function, FunctionType) and any(
            member is function for base in type(instance).__mro__ for member in vars(base).values()
        )
        if not (self.trusted or is_method or is_script_callable(function)):
            raise UntrustedContentError(f"{_get_callable_name(function)}(...)")

    def find_class_value(self, path: str) -> type:
        """Return a class that is itself stored in an attribute, where the script may call it."""
        cls = self.find_class(path)
        # An agent's constructor imports the modules that its arguments name.
        if issubclass(cls, BaseAlgorithm) and not self.trusted:
            raise UntrustedContentError(path.replace(":", "."))
        return cls

    def find_class(self, path: str) -> type:
        """Return the class with the path ``module:qualified_name``."""
        module_name, _, name = path.partition(":")
        found: object = self._live_classes.get(path)
        if found is None and "<locals>" not in name:
            found = sys.modules.get(module_name)
            for part in name.split("."):
                found = getattr(found, "__dict__", {}).get(part)
            if found is None and self.trusted:
                found = pkgutil.resolve_name(path)
        if found is None:
            # The script may be imported under another module name than in the checkpointed run.
            user_classes = filter(kinds.is_user_defined, self._live_classes.values())
            found = next((cls for cls in user_classes if cls.__name__ == name.rpartition(".")[2]), None)
        if not isinstance(found, type) or not (self.trusted or self._is_allowed(found)):
            raise UntrustedContentError(path.replace(":", "."))
        return found

    def _is_allowed(self, cls: type) -> bool:
        if kinds.is_user_defined(cls) or kinds.get_class_path(cls) in _KNOWN_CLASSES or issubclass(cls, enum.Enum):
            return True
        # Instances of these classes have side effects even if they are never used.
        if hasattr(cls, "__del__") or issubclass(cls, BaseCallback | gym.Env | VecEnv) or kinds.has_native_state(cls):
            return False
        live_classes = self._live_classes.values()
        if cls in live_classes or f"{cls.__module__}.".startswith(_KNOWN_MODULES):
            return True
        if find_allowed_class(get_qualified_name(cls)) is cls:
            return True
        owners = {base for live in live_classes if issubclass(live, gym.Env | BaseCallback) for base in live.__mro__}
        modules = {base.__module__ for base in owners if issubclass(base, gym.Env | BaseCallback)}
        packages = {module.partition(".")[0] for module in modules} - _FRAMEWORKS
        return cls.__module__ in modules or cls.__module__.partition(".")[0] in packages

    def _list_user_functions(self, module_name: str) -> list[FunctionType]:
        module = sys.modules.get(module_name)
        members: Iterable[object] = vars(module).values() if module and kinds.is_user_module(module_name) else ()
        functions = (item for item in (*self._live_objects, *members) if isinstance(item, FunctionType))
        return list(filter(kinds.is_user_defined, functions))

    def find_global_function(self, module_name: str, code: CodeType) -> FunctionType | None:
        """Return the one function with ``code``, if a module or a class defines it, so that its identity is kept."""
        functions = self._list_user_functions(module_name) if "<" not in code.co_qualname else ()
        return next((function for function in functions if function.__code__ is code), None)

    def find_code(self, module_name: str, name: str, digest: str) -> tuple[CodeType, dict[str, object]]:
        """Return the code and the globals of a function that one of the script's own functions defines."""
        candidates = {
            code: function.__globals__
            for function in self._list_user_functions(module_name)
            for code in kinds.list_code_objects(function.__code__)
            if code.co_qualname == name
        }
        if digest.startswith(LINE_DIGEST_PREFIX) and len(candidates) > 1:
            line = int(digest.removeprefix(LINE_DIGEST_PREFIX))
            candidates = {code: variables for code, variables in candidates.items() if code.co_firstlineno == line}
        # Another Python version compiles the same source to other code.
        is_comparable = digest.startswith(f"{PYTHON_VERSION}:")
        for code, global_variables in candidates.items():
            if kinds.compute_code_digest(code) == digest or (not is_comparable and len(candidates) == 1):
                return code, global_variables
        raise ValueError(f"this script does not define the function `{module_name}.{name}` as the checkpointed one did")

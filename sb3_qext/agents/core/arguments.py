"""Introspection of constructor arguments, and the decorators that are built on it. It does not import torch."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Concatenate, Protocol

REQUIRED = inspect.Parameter.empty
"""The default of an argument that has none."""


class ArgumentConsumer(Protocol):
    def _store_arguments(self, arguments: dict[str, object]) -> None: ...


def get_declared_defaults(cls: type) -> dict[str, object]:
    """Return the default of each named argument in the signature of ``cls.__init__``, in order."""
    return {
        parameter.name: parameter.default
        for parameter in _list_parameters(cls)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def list_constructor_chain(cls: type) -> list[type]:
    """Return the classes in the MRO that define ``__init__``, up to the first one that takes no ``**kwargs``."""
    chain = []
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            chain.append(base)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in _list_parameters(base)):
                break
    return chain


@functools.lru_cache(maxsize=128)
def get_argument_defaults(cls: type) -> Mapping[str, object]:
    """Return the default of each argument that ``cls`` accepts, including those that ``**kwargs`` passes to a base."""
    defaults: dict[str, object] = {}
    for base in reversed(list_constructor_chain(cls)):
        defaults |= get_declared_defaults(base)
    return MappingProxyType(defaults)


@functools.lru_cache(maxsize=128)
def get_inherited_argument_names(cls: type, root: type = object) -> frozenset[str]:
    """Return the arguments of all constructors in the MRO, since a subclass may set its base's without accepting them.

    :param root: Only the subclasses of this class are inspected.
    """
    bases = [base for base in cls.__mro__[:-1] if "__init__" in vars(base) and issubclass(base, root)]
    return frozenset(name for base in bases for name in get_declared_defaults(base))


def _list_parameters(cls: type) -> list[inspect.Parameter]:
    """Return the parameters of ``__init__`` after ``self``."""
    return list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]


def store_arguments[Consumer: ArgumentConsumer, **Parameters](
    constructor: Callable[Concatenate[Consumer, Parameters], None],
) -> Callable[Concatenate[Consumer, Parameters], None]:
    """Pass all arguments of a constructor, defaults included, to ``_store_arguments``. Its signature is then enough."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def initialize(self: Consumer, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        # Python's own TypeError for a misspelled keyword suggests the correct one, and that of `bind` does not.
        constructor(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        self._store_arguments(dict(list(bound.arguments.items())[1:]))

    return initialize


def preset[Class: type](**defaults: object) -> Callable[[Class], Class]:
    """Give a class its parent's constructor with these defaults; ``help`` still shows every argument."""

    def decorate(cls: Class) -> Class:
        inherited = cls.__init__  # type: ignore[misc]
        signature = inspect.signature(inherited)
        parameters = dict(signature.parameters)
        for name, default in defaults.items():
            if name in parameters:
                parameters[name] = parameters[name].replace(default=default)
            elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            else:
                raise TypeError(f"{cls.__name__} has no argument `{name}` whose default a preset could change.")
        ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
        names = [parameter.name for parameter in ordered]

        @functools.wraps(inherited)
        def initialize(*args: object, **kwargs: object) -> None:
            positional = names[: len(args)]
            inherited(*args, **{name: value for name, value in defaults.items() if name not in positional} | kwargs)

        initialize.__signature__ = signature.replace(parameters=ordered)  # type: ignore[attr-defined]
        cls.__init__ = initialize  # type: ignore[misc]
        return cls

    return decorate

"""Direct access to ``nn.Module``'s internals. Their public wrappers take half the time of a small forward pass.

If a release of torch changes the internals, each function uses the public API and every module counts as hooked,
which selects eager execution.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any, cast

import torch as th
from torch import nn

_REGISTRY_NAMES = ("_modules", "_parameters", "_buffers")
_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOK_NAMES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", None) for name in _HOOK_NAMES]
TORCH_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_ARE_INTERNALS_KNOWN = (
    TORCH_MODULE_ATTRIBUTES.issuperset(_REGISTRY_NAMES + _HOOK_NAMES)
    and None not in _GLOBAL_HOOKS
    and all(hasattr(th.Tensor, name) for name in _TENSOR_HOOK_NAMES)
)
_get_hooks = itemgetter(*_HOOK_NAMES)

disable_autograd: Callable[[], AbstractContextManager[object]] = partial(
    getattr(th._C, "_InferenceMode", th.inference_mode), True
)
is_autocast_enabled: Callable[[], bool] = getattr(
    th._C, "_is_any_autocast_enabled", lambda: any(map(th.is_autocast_enabled, ("cpu", "cuda", "mps")))
)


class _RegisteredAttribute:
    """Finds a submodule, parameter or buffer ten times faster than ``nn.Module.__getattr__``, its fallback."""

    def __init__(self, registry_name: str) -> None:
        self._registry_name = registry_name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, owner: type) -> object:
        try:
            return self if module is None else module.__dict__[self._registry_name][self._name]
        except KeyError:
            raise AttributeError(self._name) from None


# These return Any, as `dataclasses.field` does, so that the attribute's own annotation applies.
def declare_submodule() -> Any:
    return _RegisteredAttribute("_modules")


def declare_parameter() -> Any:
    return _RegisteredAttribute("_parameters")


def declare_buffer() -> Any:
    return _RegisteredAttribute("_buffers")


def get_children(module: nn.Module) -> Iterable[nn.Module]:
    """Return the submodules in order. Unlike ``children()``, one that is registered twice appears twice."""
    if _ARE_INTERNALS_KNOWN:
        return cast("Iterable[nn.Module]", module._modules.values())
    return [child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name]


def get_direct_parameters(module: nn.Module) -> dict[str, th.Tensor]:
    """Return the parameters outside submodules by name. A missing bias is None or absent, so read it with ``get``."""
    if _ARE_INTERNALS_KNOWN:
        return cast("dict[str, th.Tensor]", module._parameters)
    return dict(module.named_parameters(recurse=False))


def get_member_views(network: nn.Module) -> list[Iterable[object]]:
    """Return live views that together list the submodules, parameters and buffers of ``network``."""
    if not _ARE_INTERNALS_KNOWN:
        return [_MemberView(network)]
    registries = (vars(module)[name] for module in network.modules() for name in _REGISTRY_NAMES)
    return [registry.values() for registry in registries if registry]


class _MemberView:
    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def __iter__(self) -> Any:
        return iter([*self._network.modules(), *self._network.parameters(), *self._network.buffers()])


def is_hooked(module: nn.Module) -> bool:
    return not _ARE_INTERNALS_KNOWN or any(_get_hooks(module.__dict__)) or any(_GLOBAL_HOOKS)


def has_hooks(network: nn.Module) -> bool:
    """Whether any submodule or parameter of ``network`` has a hook."""
    return any(map(is_hooked, network.modules())) or any(
        getattr(parameter, name) for parameter in network.parameters() for name in _TENSOR_HOOK_NAMES
    )


def run_accumulation_hooks(parameter: th.Tensor) -> None:
    """Call the hooks that ``backward`` runs after it writes ``parameter.grad``, and ``autograd.grad`` skips."""
    for hook in (getattr(parameter, "_post_accumulate_grad_hooks", None) or {}).values():
        hook(parameter)


def call_module(module: nn.Module, *arguments: object) -> th.Tensor:
    return module(*arguments) if is_hooked(module) else module.forward(*arguments)

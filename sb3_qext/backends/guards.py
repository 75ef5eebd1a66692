"""Detects changes to the networks or the optimizer that invalidate a `Learner` and its traces."""

from collections.abc import Sequence
from itertools import chain

import torch as th
from torch import nn

from sb3_qext.backends.module_access import get_member_views, has_hooks
from sb3_qext.backends.user_code import find_user_modules, get_python_state


class TraceGuards:
    def __init__(self, networks: Sequence[nn.Module], optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = list(networks[0].parameters())
        container = nn.ModuleList(networks)
        self.user_modules = find_user_modules(container)
        self._member_views = get_member_views(container)
        # Referenced so that their ids are not reused.
        self._members = list(chain.from_iterable(self._member_views))
        # A backend records these as constants, for example a dropout rate or `huber_delta`.
        floats = [(vars(module), name) for module in container.modules() for name in _get_float_names(module)]
        self._float_namespaces, self._float_names = [namespace for namespace, _ in floats], [name for _, name in floats]
        self._fast_signature = self._compute_fast_signature()
        self._full_signature = _compute_full_signature(networks)

    def check_guards(self, optimizer: th.optim.Optimizer) -> bool:
        """Run before every update. False once a layer is frozen, or a layer, tensor or the optimizer is replaced."""
        return optimizer is self._optimizer and self._fast_signature == self._compute_fast_signature()

    def check_all_guards(self, networks: Sequence[nn.Module]) -> bool:
        """Run at the start of `learn`. False also after a change to the layers' hooks, attributes or memory layouts."""
        return self._full_signature == _compute_full_signature(networks)

    def _compute_fast_signature(self) -> object:
        first_parameter = self._parameters[0]
        return (
            list(map(id, chain.from_iterable(self._member_views))),
            [parameter.requires_grad for parameter in self._parameters],
            (first_parameter.dtype, first_parameter.device, len(self._optimizer.param_groups)),
            list(map(dict.get, self._float_namespaces, self._float_names, strict=True)),
            self.user_modules and get_python_state(self.user_modules),
        )


def _get_float_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, float)]


def _compute_full_signature(networks: Sequence[nn.Module]) -> object:
    return [
        (
            [type(module) for module in network.modules()],
            [(id(tensor), tensor.shape, tensor.stride()) for tensor in (*network.parameters(), *network.buffers())],
            get_python_state(list(network.modules())),
            has_hooks(network),
        )
        for network in networks
    ]

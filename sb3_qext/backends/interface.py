"""The interface of the backends that run the update and action selection faster than eager PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch as th
from torch import nn
from torch.utils.hooks import RemovableHandle

from sb3_qext.backends.module_access import has_hooks
from sb3_qext.backends.trees import Tree
from sb3_qext.backends.user_code import find_user_modules, get_python_state, record_generator_calls
from sb3_qext.randomness import Randomness

type Forward[Inputs, Outputs] = Callable[[Inputs, Randomness], Outputs]


class BackendError(RuntimeError):
    """The module has to run eagerly, for the reason given."""


class TensorFunction(nn.Module):
    """A function ``forward(inputs, randomness)`` of trees of tensors. As a module, it lists the tensors it reads."""

    has_user_code = False


class ArrayFunction(TensorFunction):
    """A `TensorFunction` with one output, which is called on NumPy arrays."""

    def forward_arrays(self, inputs: Tree[np.ndarray], randomness: Randomness | None) -> np.ndarray:
        raise NotImplementedError


class Backend(Protocol):
    """Builds replacements that call the function itself whenever it or its inputs differ from what was built."""

    def build_step[Inputs: Tree[th.Tensor], Outputs](
        self, function: TensorFunction, example_inputs: Inputs
    ) -> Forward[Inputs, Outputs]:
        """Return a replacement for ``forward``. Each call may overwrite the outputs of the last."""

    def build_array_step(
        self, function: ArrayFunction, example_inputs: Tree[th.Tensor]
    ) -> Forward[Tree[np.ndarray], np.ndarray]:
        """Return a replacement for ``forward_arrays``."""


class HookGuard:
    """Detects the module and tensor hooks that a recorded forward pass would skip."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._checked_hook_id = -1
        if self.has_hooks():
            raise BackendError("the network has hooks, which compiled code would skip")

    def has_hooks(self) -> bool:
        # Torch numbers all hooks, so the module is traversed only after one was registered somewhere.
        if RemovableHandle.next_id != self._checked_hook_id:
            if has_hooks(self._module):
                return True
            self._checked_hook_id = RemovableHandle.next_id
        return False


@contextmanager
def forbid_python_effects(function: TensorFunction) -> Iterator[None]:
    """Raise if the enclosed forward pass has Python side effects, which a recording of it would not repeat."""
    if not function.has_user_code:
        yield
        return
    user_modules = find_user_modules(function)
    state = get_python_state(user_modules)
    with record_generator_calls() as generator_calls:
        yield
    if generator_calls:
        raise BackendError(f"{generator_calls[0]} samples from a Python or NumPy generator")
    if get_python_state(user_modules) != state:
        raise BackendError("a forward pass changes Python attributes of the network")

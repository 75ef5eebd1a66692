"""Detects the behavior of user-defined code that a recorded forward pass would not repeat."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType

import numpy as np
import torch as th
from torch import nn

from sb3_qext.backends.module_access import TORCH_MODULE_ATTRIBUTES

_LIBRARY_PREFIXES = ("torch.nn.modules.", "stable_baselines3.", "sb3_qext.")
_MODE_INDEPENDENT_MODULES = ("activation", "container", "conv", "flatten", "linear", "normalization", "pooling")
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState)
# Torch's tracer and its lazy imports use generators for their own purposes.
_UNMONITORED_PATHS = (random.__file__, *(str(Path(th.__file__).parents[1] / name) for name in ("torch/", "sympy/")))
# Not one of the identifiers that Python reserves for debuggers, coverage tools and profilers.
_MONITORING_TOOL_ID = 4


def find_user_modules(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if not type(module).__module__.startswith(_LIBRARY_PREFIXES)]


def get_python_state(modules: list[nn.Module]) -> list[object]:
    """Return the attributes that a trace records as constants, such as a temperature that a callback anneals."""
    return [
        repr(value) if isinstance(value, list | tuple | dict) else value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | list | tuple | dict | None) and name not in TORCH_MODULE_ATTRIBUTES
    ]


@contextmanager
def record_generator_calls() -> Iterator[list[str]]:
    """Collect this thread's calls of Python's and NumPy's generators, whose state other threads may advance too."""
    calls: list[str] = []
    thread_id, monitoring = threading.get_ident(), sys.monitoring

    def record_call(code: CodeType, offset: int, function: object, first_argument: object) -> object:
        if code.co_filename.startswith(_UNMONITORED_PATHS):
            return monitoring.DISABLE
        if threading.get_ident() == thread_id:
            is_bound = hasattr(type(function), "__self__")
            if issubclass(type(getattr(function, "__self__", None) if is_bound else first_argument), _GENERATOR_TYPES):
                calls.append(f"{code.co_qualname} in {code.co_filename}")
        return None

    monitoring.use_tool_id(_MONITORING_TOOL_ID, __name__)
    try:
        monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.CALL, record_call)
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.CALL)
        yield calls
    finally:
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(_MONITORING_TOOL_ID)


class TrainingMode:
    """Puts a network in training mode for one forward pass, unless no layer depends on the mode."""

    def __init__(self, network: nn.Module) -> None:
        self.is_needed = bool(find_user_modules(network)) or not all(map(_is_mode_independent, network.modules()))
        self._network = network

    def __enter__(self) -> None:
        if self.is_needed:
            self._network.train()

    def __exit__(self, *_: object) -> None:
        if self.is_needed:
            self._network.eval()


def _is_mode_independent(module: nn.Module) -> bool:
    if isinstance(module, nn.RReLU | nn.MultiheadAttention):
        return False
    module_name = type(module).__module__
    return not module_name.startswith("torch.") or module_name.rpartition(".")[2] in _MODE_INDEPENDENT_MODULES

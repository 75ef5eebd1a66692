"""Imports the libraries that training needs. That takes seconds, so ``--help`` and usage errors avoid it."""

import atexit
import gc
import importlib
from functools import cache

# torch imports `_dynamo` as soon as an optimizer is built.
_MODULE_NAMES = ("torch._dynamo", "sb3_qext.agents.dqn", "sb3_qext.checkpoints.callback", "wandb")


@cache
def import_training_libraries() -> None:
    """The imports create about a million permanent objects, which are excluded from garbage collection."""
    gc.disable()
    try:
        for name in _MODULE_NAMES:
            importlib.import_module(name)
    finally:
        gc.freeze()
        # Frozen objects are never finalized, which Triton's bindings report as leaks at exit.
        atexit.register(gc.unfreeze)
        gc.enable()

"""Numba compilation for the replay kernels."""

from collections.abc import Callable
from typing import cast

from numba import njit


def compile_kernel[Kernel: Callable[..., object]](function: Kernel) -> Kernel:
    """Compile ``function`` on its first call, with an on-disk cache if a cache directory is writable."""
    try:
        return cast("Kernel", njit(cache=True)(function))
    except RuntimeError:
        # Numba raises this if the package directory and the user's cache directory are both read-only.
        return cast("Kernel", njit(function))

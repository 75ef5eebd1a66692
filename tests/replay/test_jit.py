import pytest
from numba import njit
from numba.core import caching

from sb3_qext.replay.jit import compile_kernel


def add_one(value):
    return value + 1


def test_kernel_compiles_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    with pytest.raises(RuntimeError, match="no locator available"):
        njit(cache=True)(add_one)
    assert compile_kernel(add_one)(1) == 2


def test_kernel_is_cached_by_default():
    assert compile_kernel(add_one).stats.cache_path is not None

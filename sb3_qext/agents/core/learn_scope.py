"""Runs a callback's cleanup on every exit from ``learn``. SB3 notifies callbacks only of a normal return."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_scope: ContextVar[ExitStack] = ContextVar("learn_scope")


@contextmanager
def open_learn_scope() -> Iterator[None]:
    with ExitStack() as scope:
        scope.callback(_scope.reset, _scope.set(scope))
        yield


def make_learn_exit_stack() -> ExitStack:
    """Return a stack that is closed when ``learn`` returns or raises. Under SB3's agents, the caller must close it."""
    return _scope.get(ExitStack()).enter_context(ExitStack())

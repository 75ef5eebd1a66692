"""Defers Ctrl-C past code that an exception would leave inconsistent."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupt(activity: str) -> Iterator[None]:
    """Deliver SIGINT when the block exits. A second SIGINT is delivered immediately.

    :param activity: What the block does, for the message that the first SIGINT prints.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_pending = False

    def record_interrupt(*_: object) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, handler)
        print(f"Stopping after {activity}. Press Ctrl-C again to stop now.", file=sys.stderr)

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            signal.raise_signal(signal.SIGINT)

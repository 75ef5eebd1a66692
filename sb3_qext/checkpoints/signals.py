"""Defers the signals that stop a run until its state is consistent and checkpointed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Self

from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.checkpoints.env_layers import call_in_idle_workers, find_subprocess_env
from sb3_qext.envs.workers import call_in_workers

# How long a signal is deferred at most. An env that hangs must not make a run unstoppable.
SIGNAL_TIMEOUT_SECONDS = 60


type _SignalHandler = Callable[[int, FrameType | None], object] | int | None


def _get_signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# SIGBREAK is Ctrl-Break on Windows.
_STOP_SIGNALS = _get_signals("SIGINT", "SIGTERM", "SIGBREAK")
# POSIX schedulers announce a pre-emption with these. They are deferred only if a handler is installed.
_PREEMPTION_SIGNALS = _get_signals("SIGUSR1", "SIGUSR2")


class DeferredSignals:
    """While it is entered, a signal is only recorded. `deliver_signals` passes it to the previous handler."""

    def __init__(self) -> None:
        self.pending_signals: list[int] = []
        self._handlers: dict[int, _SignalHandler] = {}
        self._timer: threading.Timer | None = None
        self._has_timed_out = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (*_STOP_SIGNALS, *_PREEMPTION_SIGNALS):
                handler = signal.getsignal(signal_number)
                if callable(handler) or (handler == signal.SIG_DFL and signal_number in _STOP_SIGNALS):
                    self._handlers[signal_number] = signal.signal(signal_number, self._defer_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._handlers.items():
            signal.signal(signal_number, handler)
        self.deliver_signals()

    def cancel_timeout(self) -> None:
        """Call when the checkpoint begins: writing it may take longer than `SIGNAL_TIMEOUT_SECONDS`."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._has_timed_out = None, False

    def deliver_signals(self) -> None:
        self.cancel_timeout()
        while self.pending_signals:
            signal_number = self.pending_signals.pop(0)
            if not callable(handler := self._handlers[signal_number]):
                # Unlike the default action, this runs the program's clean-up.
                sys.exit(128 + signal_number)
            handler(signal_number, None)

    def _defer_signal(self, signal_number: int, _: object) -> None:
        if self._has_timed_out or (signal_number == signal.SIGINT and signal_number in self.pending_signals):
            self.deliver_signals()
        elif signal_number not in self.pending_signals:
            self.pending_signals.append(signal_number)
            if self._timer is None:
                self._timer = threading.Timer(SIGNAL_TIMEOUT_SECONDS, self._handle_timeout, [signal_number])
                self._timer.daemon = True
                self._timer.start()
            if signal_number == signal.SIGINT:
                # Not print, which the signal may have interrupted.
                os.write(2, b"Saving a checkpoint. Press Ctrl-C again to stop without it.\n")

    def _handle_timeout(self, signal_number: int) -> None:
        self._has_timed_out = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
        else:
            # On Windows, only SIGINT wakes a main thread that sleeps or waits on a pipe.
            signal.raise_signal(signal.SIGINT if signal.SIGINT in self._handlers else signal_number)


@contextmanager
def defer_env_worker_signals(env: VecEnv | None) -> Iterator[None]:
    """A terminal or a scheduler signals a ``SubprocVecEnv``'s workers too, and the checkpoint needs their state."""
    workers = find_subprocess_env(env)
    if workers is None:
        yield
        return
    with ExitStack() as cleanup:
        if sys.platform == "win32":
            for remote in workers.remotes:
                vars(remote)["recv"] = partial(_retry_interrupted_call, remote.recv)
                cleanup.callback(delattr, remote, "recv")
        call_in_workers(workers, _install_worker_handlers, [()] * workers.num_envs)
        try:
            yield
        finally:
            call_in_idle_workers(workers, _restore_worker_handlers)


def _retry_interrupted_call[Result](function: Callable[[], Result]) -> Result:
    """On Windows, SIGINT makes a pipe read raise ``InterruptedError`` even if the handler returns."""
    while True:
        with suppress(InterruptedError):
            return function()


_worker_handlers: dict[int, _SignalHandler] = {}


def _install_worker_handlers(_: object) -> None:
    # A POSIX parent stops its workers with SIGTERM at exit, so SIGALRM must terminate one that defers it and hangs.
    # A Windows parent calls TerminateProcess, which cannot be ignored.
    handler = _schedule_termination if hasattr(signal, "alarm") else signal.SIG_IGN
    for signal_number in (*_STOP_SIGNALS, *_PREEMPTION_SIGNALS):
        _worker_handlers.setdefault(signal_number, signal.signal(signal_number, handler))


def _schedule_termination(*_: object) -> None:
    signal.alarm(2 * SIGNAL_TIMEOUT_SECONDS)


def _restore_worker_handlers(_: object) -> None:
    if hasattr(signal, "alarm"):
        signal.alarm(0)
    while _worker_handlers:
        signal.signal(*_worker_handlers.popitem())

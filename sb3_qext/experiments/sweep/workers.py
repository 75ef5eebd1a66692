"""A process pool in which a worker's crash affects only the call that it was running.

The standard pools and joblib's lose every running and queued call instead. Workers are reused, so each imports torch
and initializes the compiler once.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Self

import cloudpickle
from hydra.core.utils import env_override

from sb3_qext.experiments.console import escape_unencodable_output
from sb3_qext.experiments.errors import CommandError, WorkerCrashError
from sb3_qext.experiments.finalization import skip_finalization_on_success
from sb3_qext.experiments.heavy_imports import import_training_libraries

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TORCHINDUCTOR_COMPILE_THREADS",
)
_EXIT_TIMEOUT_SECONDS = 10
# After a stop request, a worker finishes its rollout and writes a checkpoint, which may be large.
_STOP_TIMEOUT_SECONDS = 600
# If a call's second worker crashes too, the call itself is the likely cause.
_MAX_ATTEMPTS = 2


class Call[T](NamedTuple):
    make_function: Callable[[], Callable[[], T]]
    """Called in the parent when a worker becomes available, so the function can depend on earlier results."""
    memory_bytes: int


class CallResult[T](NamedTuple):
    call_index: int
    value: T | CommandError
    """The function's return value or `CommandError`, or a `WorkerCrashError`."""
    will_retry: bool = False


class WorkerPool:
    """A context manager. On exit, busy workers are asked to write a checkpoint, and all workers are joined.

    :param initializer: Runs in each worker before its first call.
    """

    def __init__(self, initializer: Callable[[], object] = import_training_libraries) -> None:
        self._initializer = initializer
        self._idle_workers: list[_Worker] = []
        self._call_index_by_worker: dict[_Worker, int] = {}

    def prestart_worker(self, thread_count: int) -> None:
        """Start a worker now, so that it imports torch on another core while the sweep is validated."""
        self._idle_workers.append(_Worker(self._initializer, thread_count, gpu=None))

    def run_calls[T](
        self,
        calls: Sequence[Call[T]],
        *,
        max_workers: int,
        thread_count: int,
        available_bytes: int,
        on_poll: Callable[[list[int]], None],
        gpus: Sequence[str] = (),
    ) -> Iterator[CallResult[T]]:
        """Yield the result of each attempt as it ends.

        :param available_bytes: The limit on the running calls' total ``memory_bytes``. A larger call runs alone.
        :param on_poll: Receives the indices of the running calls, about once a second.
        :param gpus: Values of ``CUDA_VISIBLE_DEVICES``. Each call gets the one with the fewest running calls.
        """
        self._discard_incompatible_workers(thread_count, gpus or [None])
        queue, running = deque(range(len(calls))), self._call_index_by_worker
        crash_counts: Counter[int] = Counter()
        while queue or running:
            while queue and len(running) < max_workers:
                required_bytes = sum(calls[index].memory_bytes for index in (queue[0], *running.values()))
                if running and required_bytes > available_bytes:
                    break
                function = calls[queue[0]].make_function()
                worker = self._acquire_worker(thread_count, gpus)
                running[worker] = queue.popleft()
                worker.submit(function)
            # With a timeout, because an env's subprocesses can keep a crashed worker's pipe open.
            wait([worker.connection for worker in running], timeout=1)
            on_poll(list(running.values()))
            for worker in [worker for worker in running if worker.is_done()]:
                self._idle_workers.append(worker)
                index, value = running.pop(worker), worker.receive_result()
                crash_counts[index] += (has_crashed := isinstance(value, WorkerCrashError))
                if will_retry := has_crashed and crash_counts[index] < _MAX_ATTEMPTS:
                    queue.appendleft(index)
                yield CallResult(index, value, will_retry)  # type: ignore[arg-type]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if running := self._call_index_by_worker:
            print("Saving the running jobs' checkpoints. Press Ctrl-C again to stop without them.", file=sys.stderr)
        for worker in running:
            worker.request_stop()
        workers = [*running, *self._idle_workers]
        for worker in workers:
            worker.connection.close()
        _join_workers([worker for worker in workers if not worker.was_used], timeout=0)
        _join_workers(workers, _STOP_TIMEOUT_SECONDS if running else _EXIT_TIMEOUT_SECONDS)

    def _discard_incompatible_workers(self, thread_count: int, gpus: Sequence[str | None]) -> None:
        for worker in list(self._idle_workers):
            if worker.thread_count != thread_count or worker.gpu not in gpus:
                self._idle_workers.remove(worker)
                worker.connection.close()
                _join_workers([worker], _EXIT_TIMEOUT_SECONDS if worker.was_used else 0)

    def _acquire_worker(self, thread_count: int, gpus: Sequence[str]) -> _Worker:
        call_counts = Counter(worker.gpu for worker in self._call_index_by_worker)
        min_call_count = min((call_counts[gpu] for gpu in gpus), default=0)
        # None leaves CUDA_VISIBLE_DEVICES unchanged.
        candidate_gpus: Sequence[str | None] = [gpu for gpu in gpus if call_counts[gpu] == min_call_count] or [None]
        for worker in reversed(self._idle_workers):
            if worker.gpu in candidate_gpus and worker.process.is_alive():
                self._idle_workers.remove(worker)
                return worker
        return _Worker(self._initializer, thread_count, candidate_gpus[0])


def call_catching_command_error[T](function: Callable[[], T]) -> T | CommandError:
    try:
        return function()
    except CommandError as error:
        return error


def _join_workers(workers: Sequence[_Worker], timeout: float) -> None:
    """Kill the workers that are still alive after ``timeout`` seconds, or at a second Ctrl-C."""
    deadline = time.monotonic() + timeout
    try:
        for worker in workers:
            # In short intervals, because Ctrl-C does not interrupt `join` on Windows.
            while worker.process.is_alive() and time.monotonic() < deadline:
                worker.process.join(0.2)
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()


class _Worker:
    def __init__(self, initializer: Callable[[], object], thread_count: int, gpu: str | None) -> None:
        self.thread_count, self.gpu = thread_count, gpu
        self.was_used = False
        # Not forked: neither CUDA nor a thread pool works after a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        stop_receiver, self._stop_sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve_calls, args=(initializer, child_connection, stop_receiver))
        variables = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        # The libraries read these on import.
        with env_override(variables):
            self.process.start()
        child_connection.close()
        stop_receiver.close()

    def request_stop(self) -> None:
        """Not a signal: on Windows, ``terminate`` and ``os.kill`` end the process before it can save a checkpoint."""
        with suppress(OSError):
            self._stop_sender.send_bytes(b"stop")

    def submit(self, function: Callable[[], object]) -> None:
        self.was_used = True
        # If the worker has crashed, `receive_result` reports it.
        with suppress(ConnectionError):
            self.connection.send_bytes(cloudpickle.dumps(function))

    def is_done(self) -> bool:
        return self.connection.poll() or not self.process.is_alive()

    def receive_result(self) -> object:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
        _join_workers([self], _EXIT_TIMEOUT_SECONDS)
        exit_code = self.process.exitcode or 0
        if exit_code < 0:
            return WorkerCrashError(f"The worker was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}).")
        return WorkerCrashError(f"The worker exited with code {exit_code}.")


def _serve_calls(initializer: Callable[[], object], connection: Connection, stop_receiver: Connection) -> None:
    # SIGINT is sent to the process group. Only the parent handles it, so a worker is interrupted once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    escape_unencodable_output()
    with skip_finalization_on_success(), suppress(EOFError, ConnectionError, KeyboardInterrupt):
        threading.Thread(target=_interrupt_on_stop_request, args=(stop_receiver,), daemon=True).start()
        initializer()
        while True:
            connection.send_bytes(cloudpickle.dumps(call_catching_command_error(connection.recv())))
            # A model has reference cycles, and its replay buffer would stay allocated during the next job.
            gc.collect()


def _interrupt_on_stop_request(stop_receiver: Connection) -> None:
    """Raise SIGTERM in this worker when the parent requests a stop or exits."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([stop_receiver, parent.sentinel])
    if hasattr(signal, "pthread_kill"):
        # Unlike raise_signal, this also interrupts a system call in the main thread.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)
    # If the parent has exited, no other process kills a worker that hangs in native code.
    time.sleep(_STOP_TIMEOUT_SECONDS)
    os._exit(1)

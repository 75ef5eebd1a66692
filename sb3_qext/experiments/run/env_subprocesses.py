"""Steps envs in subprocesses, and raises their exceptions in the parent process."""

import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper, VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from sb3_qext.experiments.errors import EnvSubprocessError, describe_error

_EXIT_TIMEOUT_SECONDS = 10


class SubprocVecEnv(vec_env.SubprocVecEnv):
    """With SB3's class, an env's exception is printed with its secrets, and the parent gets only an ``EOFError``.

    The name must stay that of the base class, because checkpoints record it.
    """

    def __init__(self, env_factories: Sequence[Callable[[], gym.Env]]) -> None:
        self.waiting = self.closed = False
        start_method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        context: Any = multiprocessing.get_context(start_method)
        self.remotes, self.work_remotes = zip(*(context.Pipe() for _ in env_factories), strict=True)
        self.processes = []
        for remote, work_remote, env_factory in zip(self.remotes, self.work_remotes, env_factories, strict=True):
            arguments = (work_remote, remote, CloudpickleWrapper(env_factory))
            self.processes.append(context.Process(target=_run_worker, args=arguments, daemon=True))
            self.processes[-1].start()
            work_remote.close()
        try:
            self.remotes[0].send(("get_spaces", None))
            vec_env.VecEnv.__init__(self, len(env_factories), *self.remotes[0].recv())
        except BaseException:
            self._stop_workers()
            raise

    def step_wait(self) -> VecEnvStepReturn:
        try:
            return super().step_wait()
        except EOFError, ConnectionError:
            self._stop_workers()
            exit_codes = [process.exitcode for process in self.processes]
            raise EnvSubprocessError(f"An env subprocess exited during `step`. Exit codes: {exit_codes}.") from None

    def close(self) -> None:
        # After a failed step, the other workers' errors only repeat the one that was raised.
        if not self.closed and (errors := self._stop_workers()) and not self.waiting:
            raise errors[0]

    def _stop_workers(self) -> list[EnvSubprocessError]:
        """Return the errors that the workers have sent. A worker that hangs in ``step`` is killed."""
        self.closed = True
        for remote in self.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        errors = []
        for remote, process in zip(self.remotes, self.processes, strict=True):
            with remote, suppress(EOFError, OSError):
                try:
                    while remote.poll(_EXIT_TIMEOUT_SECONDS if self.waiting else None):
                        remote.recv()
                except EnvSubprocessError as error:
                    errors.append(error)
                    # The worker has consumed the first request if the error came from `close`.
                    remote.send(("close", None))
            process.join(_EXIT_TIMEOUT_SECONDS)
            process.kill()
            process.join()
        return errors


def _run_worker(remote: Connection, parent_remote: Connection, env_factory: CloudpickleWrapper) -> None:
    try:
        _worker(remote, parent_remote, env_factory)
    except Exception as error:
        with suppress(OSError, EOFError, KeyboardInterrupt):
            remote.send(_ErrorReply(describe_error(error), traceback.format_exc()))
            # Exiting now would fail the parent's next send, before it reads the reply.
            while remote.recv()[0] != "close":
                pass


class _ErrorReply:
    """Unpickling it raises `EnvSubprocessError`, so that every ``recv`` in the parent reports the env's error."""

    def __init__(self, description: str, traceback_text: str) -> None:
        self._arguments = description, traceback_text

    def __reduce__(self) -> tuple[object, ...]:
        return _raise_env_error, self._arguments


def _raise_env_error(description: str, traceback_text: str) -> NoReturn:
    error = EnvSubprocessError(description)
    error.add_note(f"In the env subprocess:\n{traceback_text}")
    raise error

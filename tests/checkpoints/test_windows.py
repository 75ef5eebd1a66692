"""Checkpoints with the POSIX-only functions removed, and with the errors that Windows raises."""

import importlib.util
import mmap
import os
import signal
import sys
import time
from multiprocessing.connection import Connection

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_qext import ResumeCallback, files, resume
from sb3_qext.checkpoints import signals
from tests.checkpoints.helpers import (
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_short_run_dqn,
    make_small_dqn,
    run_until_crash,
)
from tests.tasks import Counter


@pytest.fixture(autouse=True)
def remove_posix_api(monkeypatch):
    for name in ("SIGUSR1", "SIGUSR2", "pthread_kill", "alarm"):
        monkeypatch.delattr(signal, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_DONTNEED", raising=False)


def test_signals_module_imports_without_posix_signals():
    module = importlib.util.module_from_spec(signals.__spec__)
    signals.__spec__.loader.exec_module(module)
    with pytest.raises(KeyboardInterrupt), module.DeferredSignals() as deferred:
        signal.raise_signal(signal.SIGINT)
        pending = list(deferred.pending_signals)
    assert pending == [signal.SIGINT]


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_deferred_signal_times_out_in_a_hung_env(number, error, tmp_path, monkeypatch):
    def send_signal_and_block():
        signal.raise_signal(number)
        for _ in range(1000):
            time.sleep(0.01)
        raise SimulatedCrashError

    monkeypatch.setattr(signals, "SIGNAL_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(error):
        make_small_dqn().learn(80, [ResumeCallback(tmp_path), StepCallback(5, send_signal_and_block)])


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_env_worker_defers_sigint_and_retries_interrupted_reads(monkeypatch):
    env = make_vec_env(Counter, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    errors, receive = [InterruptedError()], Connection.recv

    def receive_or_raise(connection):
        if errors:
            raise errors.pop()
        return receive(connection)

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "recv", receive_or_raise)
        patch.setattr(sys, "platform", "win32")
        with signals.defer_env_worker_signals(env):
            os.kill(env.processes[0].pid, signal.SIGINT)
    assert env.reset().tolist() == [[0]]
    env.close()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_buffer_is_restored_without_madvise(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_qext.checkpoints.archive._PAGE_RELEASE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("sb3_qext.agents.serialization.encoder.MAX_INLINE_BYTES", 16)
    run_until_crash(make_short_run_dqn(), tmp_path)
    assert get_parameter_bytes(resume(tmp_path, "CartPole-v1")) == get_parameter_bytes(make_short_run_dqn().learn(24))


def test_replacing_a_file_in_use_is_retried_until_the_timeout(tmp_path, monkeypatch):
    path, errors, replace = tmp_path / "progress.csv", [PermissionError()] * 3, os.replace

    def replace_or_raise(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_raise)
    with files.replace_file_atomically(path) as temporary_path:
        temporary_path.write_text("first")
    errors += [PermissionError()] * 1000
    monkeypatch.setattr(files, "FILE_IN_USE_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(PermissionError), files.replace_file_atomically(path) as temporary_path:
        temporary_path.write_text("second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]

"""Signals, full disks, corrupt files, concurrent writers, memory and cost."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from sb3_qext import CheckpointError, ResumeCallback, resume
from sb3_qext.checkpoints import archive, frames, signals
from sb3_qext.checkpoints.checkpoint_schedule import CheckpointSchedule
from tests.checkpoints.helpers import (
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_small_dqn,
    run_in_fork,
)
from tests.experiments.toy_envs import PixelEnv
from tests.tasks import Counter

FRAME_BUFFER_OPTIONS = {"buffer_size": 600, "learning_starts": 760, "train_freq": 8}


@pytest.fixture(scope="module")
def expected_parameters():
    return get_parameter_bytes(make_small_dqn().learn(56))


@pytest.fixture
def checkpoint_directory(tmp_path):
    with pytest.raises(SimulatedCrashError):
        make_small_dqn().learn(56, [ResumeCallback(tmp_path, 20), StepCallback(50)])
    return tmp_path


def list_checkpoint_steps(directory):
    return sorted(int(file.stem.removeprefix("step-")) for file in directory.glob("*.ckpt"))


def test_directory_retains_two_checkpoints_and_final_one_omits_buffer(checkpoint_directory):
    assert list_checkpoint_steps(checkpoint_directory) == [20, 40]
    assert "transitions" in archive.Archive(max(checkpoint_directory.glob("*.ckpt")))
    resume(checkpoint_directory, "CartPole-v1")
    assert list_checkpoint_steps(checkpoint_directory) == [56]
    assert "transitions" not in archive.Archive(max(checkpoint_directory.glob("*.ckpt")))


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]],
    ids=["empty", "truncated", "bit flip"],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(corrupt, checkpoint_directory, expected_parameters):
    newest = max(checkpoint_directory.glob("*.ckpt"))
    newest.write_bytes(corrupt(newest.read_bytes()))
    with pytest.warns(UserWarning, match="40.ckpt is corrupt.*Resuming from step-0*20.ckpt"):
        assert get_parameter_bytes(resume(checkpoint_directory, "CartPole-v1")) == expected_parameters


def test_only_corrupt_checkpoints_raise_and_are_kept(checkpoint_directory):
    for file in checkpoint_directory.glob("*.ckpt"):
        file.write_bytes(b"not a checkpoint, though long enough for one")
    with pytest.raises(CheckpointError, match="No earlier checkpoint is valid"):
        make_small_dqn().learn(56, ResumeCallback(checkpoint_directory))
    assert list_checkpoint_steps(checkpoint_directory) == [20, 40]


def test_newer_format_is_rejected(checkpoint_directory, monkeypatch):
    monkeypatch.setattr(archive, "FORMAT_VERSION", 0)
    with pytest.raises(CheckpointError, match="upgrade sb3_qext"):
        resume(checkpoint_directory, "CartPole-v1")


def test_full_disk_raises_and_keeps_the_last_checkpoint(checkpoint_directory, expected_parameters, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "sb3_qext.checkpoints.directory.write_archive",
            lambda _, *rest: archive.write_archive(Path("/dev/full"), *rest),
        )
        with pytest.raises(CheckpointError, match=r"No space left on device. The run can be resumed from step-0*40"):
            resume(checkpoint_directory, "CartPole-v1")
    assert get_parameter_bytes(resume(checkpoint_directory, "CartPole-v1")) == expected_parameters


def test_checkpoints_of_another_run_are_rejected_and_kept(checkpoint_directory):
    with pytest.raises(CheckpointError, match=r"`gamma` is 0.5 and was 0.99; `total_timesteps` is 90 and was 56"):
        make_small_dqn(gamma=0.5).learn(90, ResumeCallback(checkpoint_directory))
    assert list_checkpoint_steps(checkpoint_directory) == [20, 40]


def test_resume_without_a_checkpoint_raises(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint in"):
        resume(tmp_path / "typo", "CartPole-v1")
    assert not (tmp_path / "typo").exists()


def test_concurrent_writer_is_rejected(tmp_path, expected_parameters):
    def start_second_writer():
        with pytest.raises(CheckpointError, match="Another run is writing"):
            make_small_dqn().learn(56, ResumeCallback(tmp_path))

    assert (
        get_parameter_bytes(
            make_small_dqn().learn(56, [ResumeCallback(tmp_path), StepCallback(30, start_second_writer)])
        )
        == expected_parameters
    )


@pytest.mark.parametrize(
    ("signal_number", "error_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_is_delivered_after_a_checkpoint_at_the_end_of_the_rollout(
    signal_number, error_type, tmp_path, expected_parameters
):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(error_type):
        make_small_dqn().learn(
            56, [ResumeCallback(tmp_path), StepCallback(33, lambda: signal.raise_signal(signal_number))]
        )
    assert signal.getsignal(signal_number) == previous_handler
    assert list_checkpoint_steps(tmp_path) == [0, 36]
    assert get_parameter_bytes(resume(tmp_path, "CartPole-v1")) == expected_parameters


def test_preemption_handler_runs_after_the_checkpoint(tmp_path):
    observed_steps = []
    previous_handler = signal.signal(signal.SIGUSR2, lambda *_: observed_steps.append(list_checkpoint_steps(tmp_path)))
    try:
        make_small_dqn().learn(
            40, [ResumeCallback(tmp_path), StepCallback(5, lambda: signal.raise_signal(signal.SIGUSR2))]
        )
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert observed_steps == [[0, 8]]


@pytest.mark.parametrize(
    "next_action",
    [lambda: signal.raise_signal(signal.SIGINT), lambda: time.sleep(600)],
    ids=["second signal", "blocked env"],
)
def test_second_sigint_or_timeout_skips_the_checkpoint(next_action, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "SIGNAL_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(KeyboardInterrupt):
        make_small_dqn().learn(
            80, [ResumeCallback(tmp_path), StepCallback(5, lambda: (signal.raise_signal(signal.SIGINT), next_action()))]
        )
    assert list_checkpoint_steps(tmp_path) == [0]


def test_env_workers_defer_a_signal_to_the_process_group(tmp_path):
    env = make_vec_env(Counter, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})

    def send_sigint():
        for pid in (env.processes[0].pid, os.getpid()):
            os.kill(pid, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make_small_dqn(env).learn(56, [ResumeCallback(tmp_path), StepCallback(5, send_sigint)])
    assert env.get_attr("count") == [8]
    assert list_checkpoint_steps(tmp_path) == [0, 8]
    env.close()


def get_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak memory")
@pytest.mark.parametrize(("shape", "copies"), [((20_000,), 2), ((1, 200, 100), 1)], ids=["arrays", "frames"])
def test_large_buffer_is_not_duplicated_in_memory(shape, copies, tmp_path):
    megabytes, env = 96, Counter(limit=10)
    n_rows = megabytes * 50 // copies
    env.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def measure_relative_growth(action):
        def measure_in_child():
            model = make_small_dqn(env, buffer_size=n_rows)
            # What earlier tests have freed would be reused without raising the peak.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            initial_megabytes = get_peak_megabytes()
            action(model)
            return min(round(100 * (get_peak_megabytes() - initial_megabytes) / megabytes), 255)

        return run_in_fork(measure_in_child) / 100

    def save_checkpoint(model):
        def fill_buffer():
            for row in range(n_rows):
                observation, next_observation = (
                    np.full((1, *shape), count % 256, np.uint8) for count in (row, row + 1)
                )
                # A segment stores equal frames once.
                observation.flat[0], next_observation.flat[0] = row // 256, (row + 1) // 256
                model.replay_buffer.add(
                    observation, next_observation, np.zeros(1), np.zeros(1), np.zeros(1, bool), [{}]
                )

        with pytest.raises(SimulatedCrashError):
            model.learn(12, [ResumeCallback(tmp_path, 8), StepCallback(6, fill_buffer), StepCallback(9)])

    def restore_checkpoint(model):
        assert model.learn(12, ResumeCallback(tmp_path)).replay_buffer.observations[105].max() == 100

    assert 0.5 < measure_relative_growth(save_checkpoint) < 1.6
    assert 0.5 < measure_relative_growth(restore_checkpoint) < 1.6


@pytest.mark.parametrize(
    ("seconds", "steps_per_second", "bytes_per_step", "latency", "bytes_per_second"),
    [(20, 2500, 50, 0.05, 1e8), (3600, 280, 7100, 0.2, 1.5e8), (1000, 1000, 7100, 0.2, 1e9), (9000, 110, 7100, 1, 1e8)],
    ids=["cartpole", "atari", "fast atari", "slow disk"],
)
def test_default_schedule_limits_the_time_fraction(
    seconds, steps_per_second, bytes_per_step, latency, bytes_per_second
):
    now, costs, steps = 0.0, [], [0]
    schedule = CheckpointSchedule(None, 0, clock=lambda: now)
    for trained in np.arange(0, seconds, 0.25):
        now, step = trained + sum(costs), int(trained * steps_per_second)
        if schedule.is_due(step):
            # A checkpoint scans every transition, and writes the new frames.
            costs.append(latency + step * 1e-6 + bytes_per_step * (step - steps[-1]) / bytes_per_second)
            now += costs[-1]
            steps.append(step)
            schedule.record_checkpoint(step, duration_seconds=costs[-1])
    assert len(costs) >= 3
    assert sum(costs) < 0.03 * seconds


def make_frame_stack_env():
    return VecFrameStack(make_vec_env(PixelEnv, 2), 4)


@pytest.fixture
def frame_checkpoints(tmp_path, monkeypatch):
    """Files of 128 transitions, and a buffer of 600 that has wrapped."""
    monkeypatch.setattr("sb3_qext.replay.frames.SEGMENT_BYTES", 1)
    written_paths = []
    monkeypatch.setattr(
        frames, "write_archive", lambda path, *rest: (written_paths.append(path), archive.write_archive(path, *rest))
    )
    with pytest.raises(SimulatedCrashError):
        make_small_dqn(make_frame_stack_env(), **FRAME_BUFFER_OPTIONS).learn(
            800, [ResumeCallback(tmp_path, 240), StepCallback(730)]
        )
    return tmp_path, written_paths


def test_frames_are_written_once_and_deleted_when_unreferenced(frame_checkpoints):
    directory, written_paths = frame_checkpoints
    # At steps 240, 480 and 720: files 0 and 1; 1 to 3; 3, 4 and 0.
    assert len(written_paths) == 2 + 3 + 3
    assert len(list(directory.glob("frames/*"))) == 4 + 3
    resumed, expected = (
        resume(directory, make_frame_stack_env()),
        make_small_dqn(make_frame_stack_env(), **FRAME_BUFFER_OPTIONS).learn(800),
    )
    assert get_parameter_bytes(resumed) == get_parameter_bytes(expected)
    assert np.array_equal(resumed.replay_buffer.next_observations, expected.replay_buffer.next_observations)
    assert not any(directory.glob("frames/*"))


def test_corrupt_frame_file_invalidates_the_checkpoints_that_refer_to_it(frame_checkpoints):
    directory, written_paths = frame_checkpoints
    written_paths[-1].with_suffix("").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"is corrupt.*Resuming from step-0*480"):
        resume(directory, make_frame_stack_env())

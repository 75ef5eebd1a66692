import atexit
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from sb3_qext.experiments.run.factories import build_components
from sb3_qext.experiments.run.memory import estimate_memory_bytes
from sb3_qext.experiments.storage.run_directory import RunDirectory
from sb3_qext.experiments.sweep import scheduling
from sb3_qext.experiments.sweep.scheduling import Scheduler
from sb3_qext.experiments.sweep.workers import Call, WorkerPool
from tests.experiments.helpers import (
    IN_PROCESS_OVERRIDES,
    TINY_RUN_OVERRIDES,
    TOY_ENV_OVERRIDE,
    compose_settings,
    list_runs,
    read_outcome,
    read_record,
    resume,
    train,
)


def read_statuses():
    return [read_record(run)["status"] for run in list_runs(Path("out"))]


def test_experiment_runs_as_sweep_without_multirun_flag(capsys):
    sweep = train(
        "experiment=dqn_additions",
        "hydra/launcher=basic",
        TOY_ENV_OVERRIDE,
        "algo=dqn",
        "total_timesteps=4",
        "eval.episodes=0",
    )
    records = [read_record(run) for run in list_runs(sweep)]
    assert sorted((record["algo"], record["seed"], record["status"]) for record in records) == [
        ("dqn", seed, "finished") for seed in range(5)
    ]
    assert capsys.readouterr().out.endswith(f"sb3-qext report {sweep}\n")
    assert [RunDirectory(run).read_config()["seed"] for run in list_runs(sweep)] == list(range(5))


@pytest.mark.slow
def test_sweep_continues_after_job_failure_and_resumes_crashed_job():
    with pytest.raises(SystemExit, match="1 of 4 jobs failed"):
        train(
            "hydra.mode=MULTIRUN",
            "hydra.launcher.n_jobs=1",
            "env.id=toy_envs:Toy-v0",
            "env.kwargs.event=fail,null,exit_once,count_threads",
            "threads=3",
            "checkpoint.every=10",
            "total_timesteps=40",
        )
    assert read_statuses() == ["failed", "finished", "finished", "finished"]
    _, uninterrupted, crashed, _ = list_runs(Path("out"))
    assert [resume["step"] for resume in read_record(crashed)["resumes"]] == [20]
    assert read_outcome(crashed) == read_outcome(uninterrupted)
    assert Path("threads").read_text() == "3"


def test_user_config_and_module_are_available_in_env_subprocess():
    Path("mine/env").mkdir(parents=True)
    Path("mine/env/toy.yaml").write_text("id: toy_envs:Toy-v0\nsubprocess: true")
    record = read_record(train("env=toy", "--config-dir", "mine"))
    assert (record["task"], record["status"]) == ("toy (toy_envs:Toy-v0)", "finished")


@pytest.mark.parametrize(
    ("send_signal", "exit_code", "n_jobs"),
    [(lambda pid: os.killpg(pid, signal.SIGINT), 130, 2), (lambda pid: os.kill(pid, signal.SIGKILL), -9, 1)],
    ids=["ctrl-c", "sigkill"],
)
@pytest.mark.slow
def test_signal_to_sweep_stops_workers(send_signal, exit_code, n_jobs):
    overrides = [
        *TINY_RUN_OVERRIDES,
        TOY_ENV_OVERRIDE,
        "env.kwargs.event=delay_steps",
        "total_timesteps=5000",
        "seed=0,1,2",
        f"hydra.launcher.n_jobs={n_jobs}",
    ]
    command = [sys.executable, "-m", "sb3_qext", "train", "-m", *overrides, "output_dir=out"]
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as sweep:
        try:
            deadline = time.monotonic() + 120
            while len(list(Path().glob("*.pid"))) < n_jobs:
                assert sweep.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            send_signal(sweep.pid)
            # Every descendant holds these pipes, so they close only when the last one has exited.
            _, errors = sweep.communicate(timeout=60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(sweep.pid, signal.SIGKILL)
    assert sweep.returncode == exit_code
    assert b"Traceback" not in errors
    assert read_statuses() == ["interrupted"] * n_jobs + ["pending"] * (3 - n_jobs)
    assert max(list_runs(Path("out"))[0].glob("checkpoints/*.ckpt")).name > f"step-{30:012}"


def test_repeated_sweep_runs_only_new_jobs(capsys):
    overrides = [*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "total_timesteps=8", "eval.episodes=0"]
    first_runs = list_runs(train(*overrides, "algo=dqn,c51", "seed=0"))
    modification_times = {file: file.stat().st_mtime_ns for run in first_runs for file in run.iterdir()}
    Path("out").rename("moved")
    sweep = train(*overrides, "algo=dqn,c51", "seed=1,0", "checkpoint.every=4", output_dir="moved")

    assert "Running 2 jobs in" in capsys.readouterr().out
    assert [run.name for run in list_runs(sweep)] == [
        "0-dqn-gym-seed0", "1-c51-gym-seed0", "2-dqn-gym-seed1", "3-c51-gym-seed1"
    ]  # fmt: skip
    assert {(read_record(run)["status"], read_record(run)["wandb_group"]) for run in list_runs(sweep)} == {
        ("finished", "out")
    }
    sweep.rename("out")
    assert {file: file.stat().st_mtime_ns for file in modification_times} == modification_times


@pytest.mark.parametrize("uses_workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_basic_sweeper_output_is_resumable(uses_workers, monkeypatch, capsys):
    if not uses_workers:
        monkeypatch.setattr("sb3_qext.experiments.sweep.resume.WorkerPool.prestart_worker", lambda *_: None)
        monkeypatch.setattr(scheduling, "Scheduler", lambda _, n_jobs: Scheduler(None, n_jobs))
    Path("fail").touch()
    with pytest.raises(SystemExit):
        train(
            *IN_PROCESS_OVERRIDES,
            "hydra/sweeper=basic",
            TOY_ENV_OVERRIDE,
            "env.kwargs.event=null,fail_if_file_exists",
            "checkpoint.every=10",
            "total_timesteps=40",
        )
    Path("fail").unlink()
    uninterrupted, failed = sorted(file.parent for file in Path("out").glob("*/run.json"))
    assert read_record(failed)["status"] == "failed"
    capsys.readouterr()

    resume("out")
    assert "Running 1 jobs" in capsys.readouterr().out
    assert read_outcome(failed) == read_outcome(uninterrupted)


def test_submitit_rejects_literal_secret_and_single_run():
    with pytest.raises(SystemExit, match="api_token holds a secret"):
        train("hydra.mode=MULTIRUN", "hydra/launcher=slurm", TOY_ENV_OVERRIDE, "env.kwargs.api_token=typed-by-hand")
    with pytest.raises(SystemExit, match="Add -m"):
        train("hydra/launcher=slurm", TOY_ENV_OVERRIDE)
    assert not Path("out").exists()


def test_pool_respects_memory_limit_and_retries_crashed_call_once():
    def count_concurrent_calls(name):
        Path(f"{name}.busy").touch()
        time.sleep(0.3)
        count = len(list(Path().glob("*.busy")))
        Path(f"{name}.busy").unlink()
        return count

    calls = [
        Call(lambda: partial(count_concurrent_calls, "a"), 60),
        Call(lambda: partial(count_concurrent_calls, "b"), 200),
        Call(lambda: partial(os._exit, 3), 60),
    ]
    with WorkerPool(initializer=int) as pool:
        results = list(pool.run_calls(calls, max_workers=3, thread_count=1, available_bytes=100, on_poll=list))
    assert [(index, str(value), will_retry) for index, value, will_retry in results] == [
        (0, "1", False),
        (1, "1", False),
        (2, "The worker exited with code 3.", True),
        (2, "The worker exited with code 3.", False),
    ]


@pytest.mark.parametrize("leaves_file_open", [False, True])
def test_pool_reuses_worker_and_loses_no_output_at_exit(leaves_file_open):
    def register_exit_handler():
        atexit.register(Path("exited").touch)
        if leaves_file_open:
            sys.env_log = Path("env.log").open("w")  # noqa: SIM115
            sys.env_log.write("buffered")
        return os.getpid()

    calls = [Call(lambda: register_exit_handler, 0)]
    with WorkerPool(initializer=int) as pool:
        run_calls = partial(pool.run_calls, calls, max_workers=2, thread_count=1, available_bytes=0, on_poll=list)
        assert list(run_calls()) == list(run_calls())
    assert Path("exited").exists()
    assert not leaves_file_open or Path("env.log").read_text() == "buffered"


def test_sweep_accepts_study_mapping_and_records_redacted_arguments():
    Path("mine/experiment").mkdir(parents=True)
    study = {"env": "cartpole", "recipe.compile": False, "algo.n_steps": "2,3"}
    experiment = {"hydra": {"sweeper": {"studies": {"lengths": study}}}}
    Path("mine/experiment/mine.yaml").write_text(f"# @package _global_\n{json.dumps(experiment)}")
    overrides = ["experiment=mine", "total_timesteps=4", "eval.episodes=0", "env.kwargs.api_token=hunter22"]
    sweep = train(
        *IN_PROCESS_OVERRIDES,
        TOY_ENV_OVERRIDE,
        *overrides,
        "+hydra.job.env_set.SIM_API_KEY=hunter33",
        "--config-dir",
        "mine",
    )
    assert [RunDirectory(run).read_config()["algo"]["n_steps"] for run in list_runs(sweep)] == [1, 2, 3]
    assert json.loads((sweep / "sweep.json").read_text())["commands"][0][-5:] == [
        "eval.episodes=0",
        "env.kwargs.api_token=<redacted>",
        "+hydra.job.env_set.SIM_API_KEY=<redacted>",
        "--config-dir",
        "mine",
    ]


def test_memory_estimate_counts_only_filled_buffer_rows():
    def estimate_bytes(total_timesteps):
        overrides = ["env=gym", "env._target_=tests.experiments.toy_envs.PixelEnv", "recipe.buffer_size=1000000"]
        settings = compose_settings(*overrides, "eval.episodes=0", f"total_timesteps={total_timesteps}")
        with ExitStack() as cleanup:
            model, *_ = build_components(settings, cleanup)
            return estimate_memory_bytes(model, settings)

    frame_bytes = 36 * 36
    assert frame_bytes <= (estimate_bytes(600_000) - estimate_bytes(100_000)) / 500_000 < 3.3 * frame_bytes
    assert estimate_bytes(9_000_000) == estimate_bytes(1_000_000)

import json
import os
import random
import signal
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest
import yaml

import sb3_qext
from sb3_qext.agents.core.arguments import preset
from sb3_qext.checkpoints import archive
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.experiments.run import training
from sb3_qext.experiments.run.recorder import RunRecorder
from sb3_qext.experiments.storage.run_directory import RunDirectory, lock_directory
from tests.checkpoints.helpers import run_in_fork
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_outcome, read_record, resume, train

FAILING_RUN = [TOY_ENV_OVERRIDE, "env.kwargs.event=fail_if_file_exists", "checkpoint.every=10", "total_timesteps=40"]


def make_failed_run(*overrides):
    Path("fail").touch()
    with pytest.raises(SystemExit, match="ConnectionError"):
        train(*FAILING_RUN, *overrides)
    Path("fail").unlink()
    return Path("out").absolute()


def schedule_kill(owner, method, call_count, event_count):
    """Send SIGKILL to this process ``event_count`` profiler events after call number ``call_count`` of ``method``."""
    original = getattr(owner, method)

    def count_event(*_):
        nonlocal event_count
        if (event_count := event_count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def patched_method(*args, **kwargs):
        nonlocal call_count
        if (call_count := call_count - 1) == 0:
            sys.setprofile(count_event)
        return original(*args, **kwargs)

    setattr(owner, method, patched_method)


@pytest.mark.slow
def test_results_are_identical_after_twenty_random_kills():
    overrides = ["env._target_=toy_envs.StepCountRewardEnv", "algo=rainbow", "env.normalize=true", "env.n_envs=2"]
    overrides += [
        "total_timesteps=120",
        "checkpoint.every=16",
        "eval.every=24",
        "log_every=10",
        "recipe.buffer_size=60",
    ]
    # This also imports and compiles everything that the forks need.
    expected = read_outcome(train(*overrides, output_dir="uninterrupted"))
    rng = random.Random(0)
    kill_point_factories = [
        lambda: (CheckpointDirectory, "write_checkpoint", rng.randint(1, 3), rng.randrange(1500)),
        # Called with the file open, once for each checkpoint.
        lambda: (archive, "write_tree", rng.randint(1, 3), rng.randrange(2000)),
        lambda: (RunRecorder, "_on_step", rng.randint(1, 25), rng.randrange(20_000)),
        lambda: (RunRecorder, "_save_model", 1, rng.randrange(30_000)),
        lambda: (training, "_record_start", 1, rng.randrange(20_000)),
    ]
    kill_point_cycle = cycle(kill_point_factories)
    kill_count = partial_checkpoint_count = resume_count = run_count = 0
    while kill_count < 20:
        run, run_count = Path(f"killed{run_count}"), run_count + 1

        def run_attempt(kill_point, run=run):
            if kill_point is not None:
                schedule_kill(*kill_point)
            resume(run) if run.exists() else train(*overrides, output_dir=run)

        while exit_code := run_in_fork(partial(run_attempt, next(kill_point_cycle)() if kill_count < 20 else None)):
            assert exit_code == -signal.SIGKILL
            kill_count += 1
            partial_checkpoint_count += any(run.glob("checkpoints/step-*.draft"))
        assert read_outcome(run) == expected
        resume_count += len(read_record(run)["resumes"])
        assert not (run / "checkpoints").exists()
    # The kills must have covered partial writes and resumes.
    assert partial_checkpoint_count >= 2
    assert resume_count >= 5


def test_format_1_run_resumes_from_other_directory(monkeypatch, tmp_path_factory, capsys):
    expected = read_outcome(train(*FAILING_RUN, output_dir="uninterrupted"))
    run = make_failed_run()
    assert RunDirectory(run).read_last_logged_step() == 20
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["checkpoint"], config["eval"]["bias_episodes"], config["env"]["subprocess"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "run.json").write_text(json.dumps(read_record(run) | {"format_version": 1}))
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))

    resume(run, "--trusted")
    assert read_outcome(run) == expected
    record = read_record(run)
    assert (record["status"], record["error"]) == ("finished", None)
    assert record["resumes"] == [{"step": 20, "new_episodes_because": None}]
    assert not (run / "traceback.txt").exists()
    resume(run)
    assert capsys.readouterr().out.endswith("has finished.\n")


def test_repeated_train_command_resumes_and_records_new_episode():
    make_failed_run("checkpoint.save_env=false")
    with pytest.warns(UserWarning, match="new episode at step 20"):
        run = train(*FAILING_RUN, "checkpoint.save_env=false")
    assert read_record(run)["resumes"] == [{"step": 20, "new_episodes_because": "`save_env` is False"}]


def test_resume_keeps_original_class_defaults(monkeypatch):
    overrides = ["algo._target_=sb3_qext.Rainbow", "recipe=sb3"]
    run = make_failed_run(*overrides)
    expected = read_outcome(train(*FAILING_RUN, *overrides, output_dir="uninterrupted"))
    modified_class = preset(gamma=0.5, learning_rate=0.1)(
        type("Rainbow", (sb3_qext.Rainbow,), {"__module__": "sb3_qext"})
    )
    monkeypatch.setattr(sb3_qext, "Rainbow", modified_class)
    resume(run)
    assert read_record(run)["resumes"]
    assert read_outcome(run) == expected


def test_resume_requires_secrets_and_checkpoints_omit_them(monkeypatch):
    monkeypatch.setenv("SIM_API_KEY", "from-the-shell")
    run = make_failed_run("env.kwargs.api_token=typed-by-hand", "env.kwargs.note='Bearer ${oc.env:SIM_API_KEY}'")
    file_contents = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert b"Bearer " in max(run.glob("checkpoints/*.ckpt")).read_bytes()
    assert b"typed-by-hand" not in file_contents and b"from-the-shell" not in file_contents

    monkeypatch.delenv("SIM_API_KEY")
    with pytest.raises(SystemExit, match=r"add env.kwargs.api_token=VALUE .* set the environment variable SIM_API_KEY"):
        resume(run)
    monkeypatch.setenv("SIM_API_KEY", "rotated-key")
    with pytest.raises(SystemExit, match="seed is not one of its secrets"):
        resume(run, "env.kwargs.api_token=rotated-token", "seed=3")
    # The env's error message contains the new token.
    Path("fail").touch()
    with pytest.raises(SystemExit, match="the simulator refused <redacted>"):
        resume(run, "env.kwargs.api_token=rotated-token")
    Path("fail").unlink()
    resume(run, "env.kwargs.api_token=rotated-token")
    assert read_record(run)["resumes"] == [{"step": 20, "new_episodes_because": None}] * 2


def test_locked_run_is_rejected_and_unchanged():
    run = make_failed_run()
    original_record = read_record(run)
    with lock_directory(run):
        for command in (lambda: resume(run), lambda: train(*FAILING_RUN)):
            with pytest.raises(SystemExit, match="Another process is writing"):
                command()
    assert read_record(run) == original_record


def test_resume_error_names_invalid_directory():
    with pytest.raises(SystemExit, match="no runs in"):
        resume("missing")
    Path("out").mkdir()
    Path("out/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(SystemExit, match=r"Cannot read the records in .*out.* version 99"):
        resume("out")

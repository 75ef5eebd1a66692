"""An env's error is reported with its type and location, and the run gets one status."""

import multiprocessing
import re
import sys
from pathlib import Path

import pytest

from sb3_qext.experiments.run import env_subprocesses
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, train

SUBPROCESS_ENV_OVERRIDES = ["env.subprocess=true", "env.n_envs=2", "eval.episodes=0"]


@pytest.fixture(autouse=True)
def fork_env_subprocesses(monkeypatch):
    """A forked subprocess does not import torch again."""
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(env_subprocesses.multiprocessing, "get_context", lambda _: context)


@pytest.mark.parametrize("overrides", [[], SUBPROCESS_ENV_OVERRIDES], ids=["in process", "in subprocesses"])
def test_close_error_is_printed_and_status_stays_finished(overrides, capfd):
    (run,) = list_runs(
        train(*IN_PROCESS_OVERRIDES, "env._target_=toy_envs.CloseErrorEnv", "total_timesteps=4", *overrides)
    )
    assert read_record(run)["status"] == "finished"
    assert re.search(r"closing an env raised AssertionError \(toy_envs\.py:\d+ in close\)", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ("fail_assertion", r"AssertionError \(toy_envs\.py:\d+ in fail_assertion\)"),
        ("fail", r"ConnectionError: the simulator refused <redacted> \(toy_envs\.py:\d+ in fail\)"),
        ("kill_process", r"An env subprocess exited during `step`\. Exit codes: \[.*-9.*\]\."),
    ],
)
def test_subprocess_error_is_recorded(event, expected, capfd):
    with pytest.raises(SystemExit, match=expected):
        train(
            TOY_ENV_OVERRIDE,
            f"env.kwargs.event={event}",
            "env.kwargs.api_token=typed-by-hand",
            *SUBPROCESS_ENV_OVERRIDES,
        )
    assert re.fullmatch(expected, read_record(Path("out"))["error"])
    assert ("toy_envs.py" in Path("out/traceback.txt").read_text()) == (event != "kill_process")
    assert capfd.readouterr().err == ""
    assert multiprocessing.active_children() == []


def test_subprocess_constructor_error_rejects_job():
    with pytest.raises(SystemExit, match="unexpected keyword argument 'lenght'"):
        train(TOY_ENV_OVERRIDE, "env.kwargs.lenght=3", *SUBPROCESS_ENV_OVERRIDES)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("module_name", "overrides", "expected"),
    [
        ("ale_py", ["env.id=ALE/Pong-v5"], r"`atari` extra, which needs Python 3\.14: pip install"),
        ("minatar.gym", ["env=minatar"], r"`minatar` extra: pip install"),
        ("sb3_contrib", [TOY_ENV_OVERRIDE, "algo._target_=sb3_contrib.QRDQN"], r'pip install "sb3-qext\[contrib\]"'),
    ],
)
def test_missing_optional_package_error_names_extra(module_name, overrides, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(SystemExit, match=expected):
        train(*overrides)

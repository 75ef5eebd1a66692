import json
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli as wandb_cli

from sb3_qext import ResumeCallback, WandbLoggingCallback
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.tracking.wandb_settings import get_global_settings
from tests.checkpoints.helpers import SimulatedCrashError, StepCallback, make_small_dqn
from tests.experiments.fake_wandb_server import serve_fake_wandb, start_server  # noqa: F401
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, resume, train

SHORT_RUN = ["total_timesteps=4", "eval.episodes=0"]
FAILING_RUN = [
    TOY_ENV_OVERRIDE,
    "env.kwargs.event=fail_if_file_exists",
    "checkpoint.every=20",
    "log_every=5",
    "total_timesteps=40",
]


@pytest.fixture
def unset_wandb_mode(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")


def test_each_job_logs_separate_run_with_exit_code(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_RUN_ID", "left-over")
    overrides = ["seed=7", "eval.bias_episodes=1"]
    with pytest.raises(SystemExit, match="1 of 3 jobs failed"):
        train(
            *IN_PROCESS_OVERRIDES,
            TOY_ENV_OVERRIDE,
            "env.kwargs.event=null,fail,make_observation",
            "env.kwargs.api_token=hunter22",
            *overrides,
        )
    sweep = Path("out")
    runs = [server.runs[read_record(run)["wandb_id"]] for run in list_runs(sweep)]

    assert len(server.runs) == 3
    assert [run["exit_code"] for run in runs] == [0, 1, 0]
    assert {run["groupName"] for run in runs} == {"out"}
    configs = [json.loads(run["config"]) for run in runs]
    variants = [config["variant"]["value"] for config in configs]
    assert len(set(variants)) == 3
    assert not any("seed" in variant for variant in variants)
    assert configs[0]["seed"]["value"] == 7
    # Metrics are keyed by their protobuf field numbers: 1 is the name, 2 a pattern, 5 the position of the axis.
    metrics = configs[0]["_wandb"]["value"]["m"]
    (wildcard_metric,) = (metric for metric in metrics if metric.get("2") == "*")
    assert metrics[wildcard_metric["5"] - 1]["1"] == "global_step"
    assert [row["global_step"] for row in runs[2]["history"]] == [0, 20, 40, 60, 80]
    keys = {"eval/mean_reward", "train/q_mean", "rollout/ep_rew_mean", "overestimation/bias"}
    assert keys <= runs[2]["history"][-1].keys()
    assert f"group out in {server.url}/team/sb3-qext" in capsys.readouterr().out
    assert "hunter22" not in server.received_text

    run_command(["report", "out"])
    report = (sweep / "report.html").read_text()
    assert "1 run left out" in report
    assert "ConnectionError: the simulator refused" in report


def test_sweep_without_login_logs_offline_and_prints_sync_command_once(unset_wandb_mode, capfd):
    sweep = train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "seed=0,1", *SHORT_RUN)
    assert len(list(sweep.glob("*/wandb/offline-run-*/*.wandb"))) == 2
    assert "".join(capfd.readouterr()).count("wandb sync") == 1


@pytest.mark.parametrize("is_listening", [False, True], ids=["connection refused", "no response"])
def test_job_logs_offline_if_server_is_unreachable(is_listening, unset_wandb_mode, monkeypatch, capfd):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server_socket.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "7" * 40)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
        start = time.monotonic()
        run = train(TOY_ENV_OVERRIDE, "wandb.mode=online", *SHORT_RUN)
        wandb.teardown()
        assert time.monotonic() - start < 20
    record = read_record(run)
    assert (record["status"], record["wandb_project_url"]) == ("finished", None)
    assert len(list(run.glob(f"wandb/offline-run-*/run-{record['wandb_id']}.wandb"))) == 1
    output = capfd.readouterr()
    assert "so it logs offline" in output.err
    assert "wandb sync" in output.out


def test_online_mode_without_login_is_rejected(unset_wandb_mode):
    with pytest.raises(SystemExit, match="needs a login"):
        train(TOY_ENV_OVERRIDE, "wandb.mode=online")


@pytest.mark.parametrize("lost_row_count", [0, 4], ids=["the server is ahead", "the server is behind"])
def test_resumed_job_keeps_run_id_and_logs_each_row_once(lost_row_count, server):
    Path("fail").touch()
    with pytest.raises(SystemExit):
        train(*FAILING_RUN)
    Path("fail").unlink()
    (run,) = server.runs.values()
    del run["history"][6 - lost_row_count :]

    resume("out")
    assert list(server.runs) == [read_record(Path("out"))["wandb_id"]]
    assert [row["global_step"] for row in run["history"]] == list(range(0, 41, 5))
    assert run["exit_code"] == 0


def test_callback_logs_crashed_and_resumed_training_as_one_run(server):
    def make_callbacks():
        tracking = WandbLoggingCallback("mine", group="g", config={"api_key": "hunter22", "note": 1}, log_every=20)
        return [tracking, ResumeCallback("checkpoints", 30)]

    with pytest.raises(SimulatedCrashError):
        make_small_dqn(double=True).learn(80, [*make_callbacks(), StepCallback(50)], log_interval=None)
    (run,) = server.runs.values()
    assert run["exit_code"] == 1
    make_small_dqn(double=True).learn(80, make_callbacks(), log_interval=None)

    assert (len(server.runs), run["exit_code"], run["groupName"]) == (1, 0, "g")
    assert [row["global_step"] for row in run["history"]] == [20, 40, 60, 80]
    assert "train/loss" in run["history"][-1]
    config = {key: entry["value"] for key, entry in json.loads(run["config"]).items()}
    assert (config["algo"], config["double"], config["note"]) == ("DQN", True, 1)
    assert "hunter22" not in server.received_text
    assert not any(b"hunter22" in file.read_bytes() for file in Path("checkpoints").iterdir())


def find_sync_arguments(output):
    return re.findall(r"wandb (sync [^`\n]+)", output)[-1]


def run_wandb_command(arguments):
    """Run W&B's command in this process, with a new session. A subprocess would import ``wandb`` again."""
    wandb.teardown()
    # It would add a file handler to the root logger.
    with mock.patch("wandb.cli.cli._setup_logger"):
        result = CliRunner().invoke(wandb_cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def run_printed_sync_command(output):
    run_wandb_command(shlex.split(find_sync_arguments(output)))


def get_steps(run):
    return [row["global_step"] for row in run["history"] if "global_step" in row]


def test_printed_sync_command_uploads_rows_after_outage(server, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    outage = StepCallback(10, lambda: (server.shutdown(), server.server_close()))
    callback = WandbLoggingCallback(log_every=20, folder="my logs")
    assert make_small_dqn().learn(40, [callback, outage], log_interval=None).num_timesteps == 40
    wandb.teardown()
    with serve_fake_wandb(server.server_port) as restarted:
        command = f"{quote_argument(sys.executable)} -m wandb {find_sync_arguments(capfd.readouterr().err)}"
        subprocess.run(command, shell=True, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert get_steps(restarted.runs[callback.run_id]) == [20, 40]


def test_callback_uses_open_run_unless_argument_differs(server):
    with wandb.init(project="mine", config={"gamma": "mine"}) as open_run:
        make_small_dqn().learn(40, WandbLoggingCallback(log_every=20), log_interval=None)
        other = WandbLoggingCallback("other", log_every=20)
        make_small_dqn().learn(20, other, log_interval=None)
        open_run.log({"own": 1})
    run = server.runs[open_run.id]
    assert (get_steps(run), run["history"][-1]["own"]) == ([20, 40], 1)
    config = json.loads(run["config"])
    assert (config["gamma"]["value"], config["algo"]["value"]) == ("mine", "DQN")
    assert not any(metric.get("2") == "*" for metric in config["_wandb"]["value"]["m"])
    assert (server.runs[other.run_id]["project"], get_steps(server.runs[other.run_id])) == ("other", [20])


@pytest.mark.parametrize("resume_first", [False, True])
def test_resumed_offline_callback_uploads_each_row_once(resume_first, server, capfd):
    def make_callbacks():
        callbacks = [WandbLoggingCallback(mode="offline", log_every=20), ResumeCallback("checkpoints", 30)]
        return callbacks[::-1] if resume_first else callbacks

    with pytest.raises(SimulatedCrashError):
        make_small_dqn().learn(80, [*make_callbacks(), StepCallback(50)], log_interval=None)
    callbacks = make_callbacks()
    model = make_small_dqn().learn(80, callbacks, log_interval=None)
    model.learn(20, callbacks[resume_first], log_interval=None, reset_num_timesteps=False)
    run_printed_sync_command(capfd.readouterr().out)
    (run,) = server.runs.values()
    assert get_steps(run) == [20, 40, 60, 80, 100]


def test_wandb_environment_variables_apply_unless_overridden(server, monkeypatch, capfd):
    variables = {"PROJECT": "mine", "TAGS": "a,b", "DIR": "else where", "NAME": "named", "RUN_ID": "given"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    make_small_dqn().learn(4, WandbLoggingCallback())
    explicit = WandbLoggingCallback("other", tags=[], name="own", folder="own")
    make_small_dqn().learn(4, explicit)
    job_id = read_record(train(TOY_ENV_OVERRIDE, "wandb.mode=offline", *SHORT_RUN))["wandb_id"]
    run_printed_sync_command(capfd.readouterr().out)

    def describe_run(run_id):
        run, (log,) = server.runs[run_id], Path().glob(f"*/wandb/*run-*/run-{run_id}.wandb")
        return run["project"], run.get("tags") or [], run["displayName"], log.parts[0]

    assert describe_run("given") == describe_run(job_id) == ("mine", ["a", "b"], "named", "else where")
    assert describe_run(explicit.run_id) == ("other", [], "own", "own")


def test_callback_restores_wandb_console_output(server, capfd):
    make_small_dqn().learn(4, WandbLoggingCallback())
    assert capfd.readouterr() == ("", "")
    with wandb.init(project="mine") as run:
        assert run.settings.mode == "online"
    assert "Find logs at" in capfd.readouterr().err


def test_offline_run_starts_no_telemetry(unset_wandb_mode, monkeypatch):
    modes = []
    proxy_module = sys.modules["wandb.analytics.opentelemetry.opentelemetry_proxy"]
    monkeypatch.setattr(proxy_module, "get_open_telemetry_proxy", lambda: modes.append(get_global_settings().mode))
    make_small_dqn().learn(4, WandbLoggingCallback(log_every=2))
    assert set(modes) == {"offline"}


def test_long_group_is_shortened_and_unique(server):
    groups = []
    for suffix in "ab":
        callback = WandbLoggingCallback(group="x" * 129 + suffix)
        make_small_dqn().learn(4, callback)
        groups.append(server.runs[callback.run_id]["groupName"])
    train(TOY_ENV_OVERRIDE, f"output_dir={'x' * 130}", *SHORT_RUN)
    groups.append(server.runs[read_record(Path("x" * 130))["wandb_id"]]["groupName"])
    assert [(len(group), group[:100]) for group in set(groups)] == [(128, "x" * 100)] * 3


def test_training_continues_after_wandb_service_crash(monkeypatch, capfd):
    def kill_service():
        (service,) = (child for child in psutil.Process().children() if child.name() == "wandb-core")
        service.kill()
        service.wait()

    callback = WandbLoggingCallback(mode="offline", log_every=4)
    assert make_small_dqn().learn(40, [callback, StepCallback(10, kill_service)]).num_timesteps == 40
    assert "to W&B failed" in capfd.readouterr().err
    with suppress(ConnectionError):
        wandb.teardown()


def test_resumed_offline_job_uploads_complete_history(server):
    Path("fail").touch()
    with pytest.raises(SystemExit):
        train(*FAILING_RUN, "wandb.mode=offline")
    Path("fail").unlink()
    resume("out")
    assert not server.runs

    (log,) = Path("out/wandb").glob("offline-run-*")
    run_wandb_command(["sync", str(log)])
    run = server.runs[read_record(Path("out"))["wandb_id"]]
    assert [row["global_step"] for row in run["history"]] == list(range(0, 41, 5))
    assert any(log.glob("*.synced"))

"""The device selects where a job runs and is not part of its identity. GPUs and workers are mocked."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from sb3_qext import DQN
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.run import training
from sb3_qext.experiments.sweep import workers
from sb3_qext.experiments.sweep.scheduling import Scheduler, Task
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_record, resume, train


def test_run_resumes_and_evaluates_on_any_device(monkeypatch, capsys):
    overrides = [TOY_ENV_OVERRIDE, "env.kwargs.event=fail_if_file_exists", "checkpoint.every=10", "total_timesteps=32"]
    build, load = Mock(wraps=training.build_components), Mock(wraps=DQN.load)
    monkeypatch.setattr(training, "build_components", build)
    Path("fail").touch()
    for device in ("cpu", "auto"):
        with pytest.raises(SystemExit, match="ConnectionError"):
            train(*overrides, f"recipe.device={device}")
    Path("fail").unlink()
    resume("out", "recipe.device=cpu:0")
    assert [call.args[0].get_device() for call in build.mock_calls] == ["cpu", "auto", "cpu:0"]
    record = read_record(Path("out"))
    assert (record["status"], len(record["resumes"])) == ("finished", 2)
    assert not any("device" in override for override in record["overrides"])

    monkeypatch.setattr(DQN, "load", load)
    run_command(["eval", "out"])
    run_command(["eval", "out", "recipe.device=auto"])
    assert [call.kwargs["device"] for call in load.mock_calls] == ["cpu", "auto"]


@pytest.mark.parametrize(
    ("visible_devices", "gpu_count", "device", "expected"),
    [
        (None, 2, None, {"0": 4, "1": 4}),
        ("3,5", 2, "cuda", {"3": 4, "5": 4}),
        (None, 2, "cuda:1", {None: 8}),
        (None, 2, "cpu", {None: 8}),
        (None, 1, "auto", {None: 8}),
    ],
)
def test_scheduler_distributes_tasks_over_visible_gpus(visible_devices, gpu_count, device, expected, monkeypatch):
    started_workers, assigned_gpus = [], []

    class FakeWorker:
        connection, was_used = Mock(), True
        process = SimpleNamespace(is_alive=lambda: True)

        def __init__(self, initializer, thread_count, gpu):
            self.gpu, self.is_done, self.receive_result = gpu, lambda: True, float
            started_workers.append(self)

        def submit(self, function):
            assigned_gpus.append(self.gpu)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    for name, replacement in {"_Worker": FakeWorker, "wait": Mock(), "_join_workers": Mock()}.items():
        monkeypatch.setattr(workers, name, replacement)
    with workers.WorkerPool() as pool:
        Scheduler(pool, n_jobs=4).run_tasks([Task("job", workers.Call(lambda: float, 0), 1, device)] * 8, str)
    assert Counter(assigned_gpus) == expected
    assert len(started_workers) == 4

"""A checkpoint runs no code unless it is trusted. Each modified checkpoint would at most create a marker file."""

import fractions
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext import CheckpointError, ResumeCallback, resume
from sb3_qext.checkpoints.archive import Archive, write_archive
from tests.checkpoints.helpers import get_parameter_bytes, make_short_run_dqn, run_until_crash
from tests.tasks import Counter


class MarkerCall:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def modify_checkpoint(directory, modify):
    path = max(directory.glob("*.ckpt"))
    archive = Archive(path)
    parts = {name: archive.read_part(name) for name in ("run", "state", "buffer", "transitions", "frames")}
    modify(parts)
    write_archive(path, parts)


def make_node(kind, class_path, data=None, items=(), **fields):
    return {
        "kind": kind,
        "class": class_path,
        "fields": fields,
        "items": list(items),
        "data": data,
        "is_complete": True,
    }


def add_env_attribute(directory, node):
    def modify(parts):
        objects = parts["state"]["env"][0]["objects"]
        objects["+payload"], objects["2/Counter"]["fields"]["payload"] = node, ("+payload",)

    modify_checkpoint(directory, modify)


@pytest.fixture
def directory(tmp_path):
    run_until_crash(make_short_run_dqn(Counter(), gradient_steps=0, learning_starts=4), tmp_path / "checkpoints")
    return tmp_path / "checkpoints"


def test_checkpoint_is_a_zip_of_json_and_npy_entries(tmp_path):
    run_until_crash(make_short_run_dqn(policy_kwargs={"net_arch": [80, 80]}), tmp_path)
    with zipfile.ZipFile(max(tmp_path.glob("*.ckpt"))) as archive:
        document, *array_names = archive.namelist()
        text = archive.read(document).decode()
        shapes = {np.load(archive.open(name), allow_pickle=False).shape for name in array_names}
    assert (json.loads(text)["format_version"], json.loads(text)["entries"]["run"]["step"]) == (2, 16)
    assert (80, 80) in shapes
    assert "sb3_qext." not in text


def test_pickled_call_runs_only_if_trusted(directory, tmp_path):
    marker = tmp_path / "marker"
    add_env_attribute(directory, make_node("pickle", "builtins:object", pickle.dumps(MarkerCall(marker))))
    with pytest.raises(CheckpointError, match=r"Counter.payload.*open.*trusted=True"):
        resume(directory, Counter())
    assert not marker.exists()
    resume(directory, env := Counter(), trusted=True)
    env.payload.close()
    assert marker.exists()


@pytest.mark.parametrize("part", ["run", "state", "transitions"])
def test_call_in_a_state_tree_is_rejected(part, directory, tmp_path):
    modify_checkpoint(directory, lambda parts: parts[part].update(payload=MarkerCall(tmp_path / "marker")))
    with pytest.raises(CheckpointError, match="trusted=True"):
        resume(directory, Counter())
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("location", ["object", "class", "function", "agent class"])
def test_module_that_a_checkpoint_names_is_not_imported(location, directory, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "marker_module.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Payload: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    if location == "agent class":
        modify_checkpoint(directory, lambda parts: parts["run"].update({"class": "marker_module:Payload"}))
    else:
        data = {"class": "marker_module:Payload", "function": ("marker_module", "Payload", "0")}.get(location)
        add_env_attribute(directory, make_node(location, "marker_module:Payload", data))
    with pytest.raises(CheckpointError, match=r"marker_module\.Payload"):
        resume(directory, Counter())
    assert not marker.exists()
    assert "marker_module" not in sys.modules


@pytest.mark.parametrize(
    "class_path",
    ["tempfile:TemporaryDirectory", "stable_baselines3.common.callbacks:CheckpointCallback", "builtins:type"],
)
def test_imported_library_class_is_not_instantiated(class_path, directory):
    add_env_attribute(directory, make_node("object", class_path))
    with pytest.raises(CheckpointError, match="trusted=True"):
        resume(directory, Counter())


class MarkerFileWriter:
    def __init__(self, path):
        self.path = path
        Path(path).touch()


def test_user_class_is_instantiated_without_its_constructor(directory, tmp_path):
    marker = str(tmp_path / "marker")
    add_env_attribute(directory, make_node("object", f"{__name__}:MarkerFileWriter", items=[marker], path=marker))
    resume(directory, env := Counter())
    assert (type(env.payload), env.payload.path) == (MarkerFileWriter, marker)
    assert not Path(marker).exists()


class FractionCallback(BaseCallback):
    value = None

    def _on_step(self):
        self.value = self.value or fractions.Fraction(self.num_timesteps, 3)
        return True


def test_unknown_library_class_state_requires_trusted(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, FractionCallback())
    with pytest.raises(CheckpointError, match=r"FractionCallback 1\.value.*fractions\.Fraction.*trusted=True"):
        make_short_run_dqn().learn(24, [ResumeCallback(tmp_path), FractionCallback()])
    make_short_run_dqn().learn(24, [ResumeCallback(tmp_path, trusted=True), callback := FractionCallback()])
    assert callback.value == fractions.Fraction(1, 3)


def test_resume_requests_a_schedule_that_the_script_does_not_define(tmp_path):
    def compile_schedule():
        return eval("lambda progress: 0.01 * (progress > 0.3001)", {"__name__": "__main__"})

    run_until_crash(make_short_run_dqn(learning_rate=compile_schedule()), tmp_path)
    with pytest.raises(CheckpointError, match=r"`learning_rate=\.\.\.`"):
        resume(tmp_path, "CartPole-v1")
    resumed = resume(tmp_path, "CartPole-v1", learning_rate=(schedule := compile_schedule()))
    assert resumed.learning_rate is schedule
    assert get_parameter_bytes(resumed) == get_parameter_bytes(make_short_run_dqn(learning_rate=schedule).learn(24))

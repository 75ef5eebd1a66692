"""A 0.4.0 checkpoint restores closures, bound methods, library functions and the objects that callbacks hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sb3_qext import ResumeCallback
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.checkpoints.objects.tracker import load_value
from tests.fixtures import write_callables

DIRECTORY = Path(write_callables.__file__).with_name("checkpoint_1_callables")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(DIRECTORY / "checkpoints", tmp_path / "checkpoints")


@pytest.mark.filterwarnings("error:The env starts a new episode", "error:The run resumes without")
def test_resumed_run_equals_uninterrupted_run(directory):
    model = write_callables.make_model()
    model.learn(24, [resume_callback := ResumeCallback(directory), callback := write_callables.HelperCallback()])
    assert resume_callback.resumed_at == 16
    np.testing.assert_allclose(model.replay_buffer.rewards.ravel(), EXPECTED["rewards"], rtol=1e-6)
    assert {value for parameter in callback.network.parameters() for value in parameter.flatten().tolist()} == {0.25}
    assert callback.probe.state_dict() == {"seed_generator": EXPECTED["probe"]}


def test_network_that_the_script_does_not_create_warns(directory, monkeypatch):
    monkeypatch.delattr(write_callables.HelperCallback, "_init_callback")
    with pytest.warns(UserWarning, match="resumes without the `QNetwork` of `HelperCallback 1`"):
        write_callables.make_model().learn(24, [ResumeCallback(directory), write_callables.HelperCallback()])


def test_each_bias_probe_is_assigned_to_the_preceding_callback(directory):
    generators = [np.random.default_rng(seed) for seed in range(2)]
    saved = {
        "OverestimationCallback 1": {"numbers": {"history": {}}},
        "BiasProbe 1": {"numbers": {"_seeds": generators[0]}},
        "Recorder 1": {"numbers": {}, "own": {}},
        "Evaluator 1": {"numbers": {}},
        "BiasProbe 2": {"numbers": {"_seeds": generators[1]}},
    }
    nodes = CheckpointDirectory(directory).open_newest({}, trusted=False)._migrate_callbacks(saved)["objects"]
    entries = [("OverestimationCallback 1", "probe"), ("RunRecorder 1", "bias_probe")]
    for (key, name), generator in zip(entries, generators, strict=True):
        state = load_value(nodes[key]["data"], {}, {}, trusted=False)
        assert state[name] == {"seed_generator": generator.bit_generator.state}

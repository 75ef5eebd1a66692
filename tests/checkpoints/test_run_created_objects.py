"""Objects that a run creates resume without ``trusted``, and a modified checkpoint cannot use them to call code.

Each modified checkpoint would at most create a marker file.
"""

import copy
import functools
import math
import pickle
import sys
import zipfile
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext import DQN, CheckpointError, ResumeCallback, resume
from sb3_qext.checkpoints.archive import Archive, Signer, write_archive
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.storage.signatures import KEY_FILE_VARIABLE, create_signature, verify_signature
from tests.checkpoints.helpers import get_parameter_bytes, get_tensor_bytes, make_short_run_dqn, run_until_crash
from tests.checkpoints.test_trust import MarkerCall, add_env_attribute, make_node, modify_checkpoint
from tests.tasks import Counter

pytestmark = pytest.mark.filterwarnings("error:The env starts a new episode")
AGENT_PATH = f"{DQN.__module__}:DQN"


@pytest.fixture
def directory(tmp_path):
    run_until_crash(make_short_run_dqn(Counter(), gradient_steps=0), tmp_path / "checkpoints")
    return tmp_path / "checkpoints"


def set_extra_state(directory, name, nodes):
    nodes |= {"model": make_node("object", "types:SimpleNamespace", extra=("+extra",))}
    nodes |= {"+extra": make_node("object", "builtins:dict", items=[name, ("+value",)])}
    modify_checkpoint(directory, lambda parts: parts["state"]["agent"].update(extra=nodes))


def test_method_node_cannot_bind_a_constructor(directory, tmp_path, monkeypatch):
    (tmp_path / "marker_module.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    nodes = {
        "+class": make_node("class", "builtins:type", AGENT_PATH),
        "+inner": make_node("method", "builtins:method", items=[("+class",), "MlpPolicy"]),
        "+value": make_node("method", "builtins:method", items=[("+inner",), "marker_module:Env-v0"]),
    }
    set_extra_state(directory, "_on_step", nodes)
    with pytest.raises(CheckpointError, match=r"DQN.*trusted=True"):
        resume(directory, Counter())
    assert not (tmp_path / "marker").exists()
    assert "marker_module" not in sys.modules


@pytest.mark.parametrize("kind", ["method", "partial", "pickle"])
def test_allowed_class_cannot_be_bound_to_arguments(kind, directory):
    content = pickle.dumps(functools.partial(th.nn.Linear, 1, 1))
    nodes = {
        "+class": make_node("class", "builtins:type", "torch.nn.modules.linear:Linear"),
        "+value": make_node(kind, "builtins:object", content, items=[("+class",), "argument"]),
    }
    set_extra_state(directory, "payload", nodes)
    with pytest.raises(CheckpointError, match=r"(Linear|partial).*trusted=True"):
        resume(directory, Counter())


def test_class_cannot_shadow_an_agent_method(directory):
    node = make_node("class", "builtins:type", "torch.nn.modules.linear:Identity")
    set_extra_state(directory, "save", {"+value": node})
    with pytest.raises(CheckpointError, match=r"DQN\.save = Identity.*trusted=True"):
        resume(directory, Counter())


def test_class_cannot_shadow_an_env_method(directory):
    add_env_attribute(directory, make_node("class", "builtins:type", "torch.nn.modules.linear:Identity"))
    modify_checkpoint(
        directory, lambda p: p["state"]["env"][0]["objects"]["2/Counter"]["fields"].update(close=("+payload",))
    )
    with pytest.raises(CheckpointError, match=r"Counter\.close = Identity.*trusted=True"):
        resume(directory, Counter())


def test_signature_covers_the_document_and_large_byte_strings(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "key"))
    signer, path = Signer(create_signature, verify_signature), tmp_path / "step.ckpt"
    write_archive(path, parts := {"name": "a", "content": bytes(100_000)}, signer)
    assert Archive(path, signer=signer).trusted
    with zipfile.ZipFile(path) as archive:
        signature = archive.comment
    for change in ({"name": "b"}, {"content": bytes(99_999) + b"1"}):
        write_archive(path, parts | change)
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = signature
        assert not Archive(path, signer=signer).trusted


class FractionEnv(Counter):
    def step(self, action):
        self.total = getattr(self, "total", 0) + Fraction(1)
        if self.total == 7 and Path("crash").exists():
            raise RuntimeError("simulated crash")
        return super().step(action)


def test_command_trusts_its_signed_checkpoint_but_not_a_replacement(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "key"))
    monkeypatch.chdir(tmp_path)
    Path("crash").touch()
    overrides = ["algo=dqn", "env=gym", f"env._target_={__name__}.FractionEnv", "total_timesteps=8"]
    overrides += ["checkpoint.every=4", "eval.episodes=0", "eval.final_episodes=1", "wandb.mode=disabled"]
    with pytest.raises(SystemExit, match="simulated crash"):
        run_command(["train", *overrides, "output_dir=run"])
    Path("crash").unlink()
    original = (path := max(Path("run/checkpoints").glob("*.ckpt"))).read_bytes()
    node = make_node("pickle", "builtins:object", pickle.dumps(MarkerCall(tmp_path / "marker")))
    set_extra_state(path.parent, "payload", {"+value": node})
    with pytest.raises(SystemExit, match="--trusted"):
        run_command(["resume", "run"])
    assert not (tmp_path / "marker").exists()
    path.write_bytes(original)
    run_command(["resume", "run"])
    assert Path("run/model.zip").exists()


class SnapshotCallback(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 14:
            self.snapshots = copy.deepcopy([self.model.q_net, self.model.policy])
        return True


def test_network_copies_resume_without_trusted(tmp_path):
    make_short_run_dqn().learn(24, expected := SnapshotCallback())
    run_until_crash(make_short_run_dqn(), tmp_path, SnapshotCallback())
    make_short_run_dqn().learn(24, [ResumeCallback(tmp_path), resumed := SnapshotCallback()])
    outputs = [[network(th.ones(1, 4)).detach() for network in callback.snapshots] for callback in (expected, resumed)]
    assert get_tensor_bytes(outputs[0]) == get_tensor_bytes(outputs[1])


class LibraryObjectWrapper(gym.Wrapper):
    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        mean = self.np_random.normal()
        self.functions = [np.cos, math.tanh, np.mean, abs, functools.partial(max, mean)]
        self.torch_functions = [th.tanh, th.nn.functional.relu]
        self.distributions = [stats.norm(mean, scale=2), stats.poisson(3 + abs(mean))]
        self.distributions[1].random_state = self.np_random
        self.step = self.add_noise
        return result

    def add_noise(self, action):
        observation, _, *rest = self.env.step(action)
        noise = float(sum(distribution.rvs() for distribution in self.distributions)) + np.random.rand()
        reward = sum(function(noise) for function in self.functions)
        return observation, reward + sum(function(th.tensor(noise)).item() for function in self.torch_functions), *rest


def test_library_functions_and_distributions_resume_without_trusted(tmp_path):
    def make_model():
        return make_short_run_dqn(LibraryObjectWrapper(gym.make("CartPole-v1", max_episode_steps=7)))

    expected = get_parameter_bytes(make_model().learn(24))
    run_until_crash(make_model(), tmp_path)
    assert get_parameter_bytes(make_model().learn(24, ResumeCallback(tmp_path))) == expected

"""A few exports that combine many features. tests/integrations/test_onnx.py covers every head and space."""

import functools
import pickle
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sklearn.tree import DecisionTreeRegressor
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import CEMDQN, DQN, FittedQIteration, Rainbow, TabularQLearning, export_onnx
from sb3_qext.experiments.cli import run_command
from sb3_qext.networks.cma import compute_roots, compute_roots_iteratively
from tests.export.helpers import (
    IMAGE,
    VECTOR,
    RandomEnv,
    assert_onnx_actions,
    check_export,
    open_session,
    randomize_weights,
    run_onnx,
    sample_observations,
)
from tests.replay.test_dataset import FileCreatingPayload
from tests.tasks import reload_model

RUN_FIXTURE = Path(__file__).parents[1] / "fixtures/format_1/run"


@pytest.fixture(scope="module", autouse=True)
def _cache_operator_registry():
    """Torch rebuilds it for every export, which takes half of a small export's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


def test_loaded_model_exports_with_raw_channels_last_inputs(tmp_path):
    def make_space():
        return spaces.Dict(camera=IMAGE, speed=VECTOR, position=spaces.Discrete(4))

    env = VecNormalize(DummyVecEnv([lambda: RandomEnv(make_space())]), norm_obs_keys=["speed"], clip_obs=1.2)
    network = {"net_arch": [16], "features_extractor_kwargs": {"cnn_output_dim": 4}}
    options = {"buffer_size": 20, "learning_starts": 4, "batch_size": 4, "n_atoms": 5, "seed": 0}
    model = randomize_weights(Rainbow("MultiInputPolicy", env, policy_kwargs=network, **options).learn(8))
    path = export_onnx(reload_model(model), tmp_path / "new/policy")
    observations = sample_observations(make_space())
    assert_onnx_actions(path, model.predict(env.normalize_obs(observations), deterministic=True)[0], observations)
    assert path == tmp_path / "new/policy.onnx"
    assert b"q_network.py" not in path.read_bytes()


def test_continuous_actions_are_exported_in_env_units(tmp_path):
    env = RandomEnv(VECTOR, spaces.Box(np.float32([1, -3]), np.float32([2, 5])))
    model = CEMDQN("MlpPolicy", env, buffer_size=1, maximizer_kwargs={"n_rounds": 1}, policy_kwargs={"net_arch": [8]})
    path = check_export(randomize_weights(model), VECTOR, tmp_path)
    assert np.isnan(run_onnx(path, np.float32([[np.nan, 0, 0], [0, 0, 0]]))).tolist() == [[True] * 2, [False] * 2]


def test_table_export_matches_at_and_beyond_bin_edges(tmp_path):
    space = spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-0.3, 0.7, (2,), np.float64)])
    model = TabularQLearning("TabularPolicy", RandomEnv(space), bins=[10, [0.0, 0.1]], double=True)
    model.q_table = np.random.default_rng(0).normal(size=model.q_table.shape)
    model.save(tmp_path / "table_0.5.zip")
    run_command(["export", str(tmp_path / "table_0.5"), "--include-q-values"])
    path = tmp_path / "table_0.5.onnx"
    categories, positions = sample_observations(space)
    observations = categories, (2 * positions).round(1)
    assert_onnx_actions(path, model.predict(observations, deterministic=True)[0], observations)
    np.testing.assert_array_equal(run_onnx(path, observations, 1), model.q_values(observations))
    edge_cases = np.array([1, 5, 2, 2]), np.array([[0, 0], [0, 0], [np.nan, 0], [np.inf, 0]])
    assert run_onnx(path, edge_cases).tolist() == [-2, -2, -2, model.predict((2, [np.inf, 0]), deterministic=True)[0]]


def test_command_includes_run_normalization(tmp_path):
    run_directory = shutil.copytree(RUN_FIXTURE, tmp_path / "run")
    model = randomize_weights(DQN.load(run_directory / "model.zip"))
    model.save(run_directory / "model.zip")
    run_command(["export", str(run_directory)])
    normalizer = VecNormalize.load(run_directory / "vecnormalize.pkl", make_vec_env("CartPole-v1"))
    observations = sample_observations(spaces.Box(-0.5, 0.5, (4,)))
    expected = model.predict(normalizer.normalize_obs(observations), deterministic=True)[0]
    assert (expected != model.predict(observations, deterministic=True)[0]).any()
    assert_onnx_actions(run_directory / "model.onnx", expected, observations)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["."], "no model.zip in"),
        (["alone.zip", "--best"], "--best needs a run directory"),
        (["run/run.json"], "is not a saved model"),
        (["alone.zip"], "trained under VecNormalize"),
        (["run", "--vec-normalize", "missing.pkl"], "missing.pkl"),
        (["run", "--best"], "best_vecnormalize.pkl"),
        (["run", "--output", "run/model.zip"], "must end in .onnx"),
    ],
)
def test_command_rejects_invalid_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RUN_FIXTURE, "run", ignore=shutil.ignore_patterns("best_vec*"))
    shutil.copy(RUN_FIXTURE / "model.zip", "alone.zip")
    with pytest.raises(SystemExit, match=message):
        run_command(["export", *arguments])
    assert not list(tmp_path.rglob("*.onnx"))


def test_export_onnx_rejects_unsupported_models(tmp_path):
    for model, options, message in [
        (FittedQIteration(env=RandomEnv(), regressor=DecisionTreeRegressor()), {}, "not fitted yet"),
        (sb3.DQN("MlpPolicy", RandomEnv(), buffer_size=1), {}, "DQN.load"),
        (
            DQN("MlpPolicy", RandomEnv(), buffer_size=1),
            {"vec_normalize": RUN_FIXTURE / "vecnormalize.pkl"},
            "the shape",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            export_onnx(model, tmp_path / "policy", **options)


def test_iterative_matrix_roots_match_eigendecomposition():
    axes = th.linalg.qr(th.randn(5, 4, 4, generator=th.Generator().manual_seed(0), dtype=th.float64)).Q
    covariance = (axes * th.tensor([1e-3, 0.1, 1, 10])) @ axes.mT
    th.testing.assert_close(compute_roots_iteratively(covariance), compute_roots(covariance), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("agent_class", [DQN, TabularQLearning])
def test_masks_apply_to_multidimensional_actions(agent_class, tmp_path):
    env = RandomEnv(spaces.Discrete(5), spaces.MultiDiscrete([2, 3], start=[4, -1]))
    env.action_masks = lambda: np.ones(5, bool)
    model = (DQN("MlpPolicy", env, branching=True) if agent_class is DQN else agent_class("TabularPolicy", env)).learn(
        4
    )
    masks = np.tile([[1, 0, 0, 1, 1], [0, 1, 1, 0, 0], [1, 1, 1, 0, 1]], (5, 1)).astype(bool)
    inputs = {"observation": np.arange(15) % 5, "action_masks": masks}
    expected = model.predict(inputs["observation"], deterministic=True, action_masks=masks)[0]
    assert expected[1].tolist() == [5, -1]
    path = export_onnx(reload_model(model), tmp_path / "policy")
    assert_onnx_actions(path, expected, inputs)
    # No legal choice in the first dimension, and an observation outside the space.
    invalid = {"observation": np.array([0, 5]), "action_masks": np.array([[0, 0, 1, 1, 1], [1] * 5], bool)}
    assert run_onnx(path, invalid).tolist() == [[3, -2]] * 2


def test_invalid_rows_q_values_and_metadata_are_exported_under_autocast(tmp_path, caplog):
    env = RandomEnv(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    env.action_masks = lambda: np.array([False, True, True])
    model = DQN("MlpPolicy", env, buffer_size=10, seed=0).learn(4)
    with th.autocast("cpu"), th.inference_mode():
        session = open_session(export_onnx(model, tmp_path / "dqn_lr0.001", include_q_values=True))
    observations = np.float32([[0.5, 0], [np.nan, 0], [np.inf, 0], [0, 0], [3e38, 3e38]])
    masks = np.tile(env.action_masks(), (5, 1))
    masks[3] = False
    actions, q_values = session.run(["actions", "q_values"], {"observation": observations, "action_masks": masks})
    expected = model.predict(observations[0], deterministic=True, action_masks=masks[0])[0]
    assert actions[:4].tolist() == [expected, -1, -1, -1]
    assert actions[4] != 0
    assert not caplog.records
    np.testing.assert_allclose(q_values[0], model.q_values(observations[0]), atol=1e-6, strict=True)
    assert "DQN after 4 timesteps" in session.get_modelmeta().description
    assert session.get_modelmeta().custom_metadata_map == {
        "agent": "DQN",
        "sb3_qext_version": version("sb3-qext"),
        "observation_space": "Box(-1.0, 1.0, (2,), float32)",
        "action_space": "Discrete(3)",
        "invalid_action": "-1",
    }


def test_failed_write_keeps_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "policy.onnx").write_bytes(b"previous")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        export_onnx(TabularQLearning("TabularPolicy", RandomEnv(spaces.Discrete(2))), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"previous"]


def test_vec_normalize_file_runs_no_code_by_default(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "vecnormalize.pkl"
    path.write_bytes(pickle.dumps(FileCreatingPayload(marker)))
    model = TabularQLearning("TabularPolicy", RandomEnv(spaces.Discrete(2)))
    with pytest.raises(ValueError, match="trusted"):
        export_onnx(model, tmp_path / "policy", vec_normalize=path)
    assert not marker.exists()

"""Every head, maximizer and kind of observation through the exporter, which takes seconds each time."""

import numpy as np
import onnx
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_qext
from sb3_qext import DQN, NAF, ContinuousDQN, FittedQIteration, TabularQLearning, export_onnx
from sb3_qext.envs.nested import FlattenNestedObservation
from sb3_qext.experiments.cli import run_command
from tests.agents.test_contracts import NormAndDropout
from tests.export.helpers import (
    IMAGE,
    VECTOR,
    RandomEnv,
    assert_onnx_actions,
    check_export,
    randomize_weights,
    run_onnx,
    sample_observations,
)
from tests.tasks import reload_model, save_to_memory

SMALL_SETTINGS = {"learning_starts": 8, "batch_size": 8, "buffer_size": 50, "seed": 0}
BOX = spaces.Box(np.array([1, -3, 2], np.float32), np.array([2, 5, 2], np.float32))


def check_q_values(model, space, directory):
    path, observations = check_export(model, space, directory, include_q_values=True), sample_observations(space)
    np.testing.assert_allclose(run_onnx(path, observations, 1), model.q_values(observations), rtol=1e-3, atol=1e-3)
    return path


def test_default_dtype_does_not_affect_graph(tmp_path):
    model, observations = (
        randomize_weights(sb3_qext.IQN("MlpPolicy", RandomEnv(), **SMALL_SETTINGS)),
        sample_observations(VECTOR),
    )
    th.set_default_dtype(th.float64)
    try:
        path = export_onnx(model, tmp_path / "policy", include_q_values=True)
        assert th.get_default_dtype() == th.float64
    finally:
        th.set_default_dtype(th.float32)
    np.testing.assert_allclose(run_onnx(path, observations, 1), model.q_values(observations), atol=1e-4, strict=True)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Cos") <= 1


@pytest.mark.parametrize("name", ["DQN", "DuelingDQN", "NoisyDQN", "C51", "QRDQN", "IQN", "Rainbow"])
@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE)], ids=["vector", "image"])
def test_head_export_matches_q_values(name, policy, space, tmp_path):
    model = getattr(sb3_qext, name)(policy, RandomEnv(space), **SMALL_SETTINGS).learn(16)
    check_q_values(randomize_weights(model), space, tmp_path)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(9),
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiBinary(4),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(-9, 9, (3,), np.int32),
        spaces.Box(0, 1, (2, 2, 2), bool),
        spaces.Dict({"actions": VECTOR, "linear": VECTOR, "relu": spaces.Discrete(3)}),
    ],
    ids=str,
)
def test_observation_space_export_matches_predict(space, tmp_path):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    model = DQN(policy, RandomEnv(space), normalize_observations=True, **SMALL_SETTINGS).learn(16)
    check_export(randomize_weights(model), space, tmp_path)


@pytest.mark.parametrize("maximizer", ["quadratic", "cem", "cma", "gradient", "random"])
@pytest.mark.parametrize("actions", [spaces.Box(-2, 2, (1,)), BOX], ids=["one", "three"])
def test_maximizer_export_matches_predict(maximizer, actions, tmp_path):
    model = ContinuousDQN("MlpPolicy", RandomEnv(VECTOR, actions), maximizer=maximizer, **SMALL_SETTINGS).learn(12)
    observations = sample_observations(VECTOR)
    expected = randomize_weights(model).predict(observations, deterministic=True)[0]
    path = export_onnx(model, tmp_path / "policy", include_q_values=True)
    exported = run_onnx(path, observations)
    np.testing.assert_allclose(run_onnx(path, observations, 1), model.q_values(observations, exported), atol=1e-3)
    assert np.isnan(run_onnx(path, np.full((1, 3), np.nan, np.float32))).all()
    assert len(np.unique(expected, axis=0)) > 1
    # Rounding can rank two candidates of nearly the same value in the opposite order.
    assert np.isclose(exported, expected, atol=1e-4).all(axis=1).mean() >= 0.95
    np.testing.assert_allclose(
        model.q_values(observations, exported), model.q_values(observations, expected), atol=1e-3
    )


@pytest.mark.parametrize(
    "actions", [spaces.Box(-5, 9, (2, 2), np.int64), spaces.Box(0, 0.1, (2,), np.float64)], ids=str
)
def test_action_shape_and_dtype_are_preserved(actions, tmp_path):
    check_export(randomize_weights(NAF("MlpPolicy", RandomEnv(VECTOR, actions), **SMALL_SETTINGS)), VECTOR, tmp_path)


def test_channels_first_layout_is_preserved_by_reload(tmp_path):
    space = spaces.Box(0, 255, (2, 36, 40), np.uint8)
    check_export(reload_model(randomize_weights(DQN("CnnPolicy", RandomEnv(space), **SMALL_SETTINGS))), space, tmp_path)


def test_sb3_zip_exports_with_either_image_layout(tmp_path):
    model = randomize_weights(
        DQN.load(save_to_memory(sb3.DQN("CnnPolicy", RandomEnv(IMAGE, spaces.Discrete(3)), **SMALL_SETTINGS).save))
    )
    check_export(model, IMAGE, tmp_path)
    check_export(model, model.observation_space, tmp_path, channels_last=False)


def test_custom_extractor_is_exported_in_eval_mode(tmp_path):
    space = spaces.Box(-1, 1, (2,))
    model = DQN(
        "MlpPolicy", RandomEnv(space), policy_kwargs={"features_extractor_class": NormAndDropout}, **SMALL_SETTINGS
    )
    randomize_weights(model.learn(16)).policy.set_training_mode(True)
    check_export(model, space, tmp_path)


class FixedBatchExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations.view(len(observations), -1)


def test_fixed_batch_size_raises(tmp_path):
    with pytest.raises(ValueError, match="fixes the batch size"):
        export_onnx(
            DQN("MlpPolicy", RandomEnv(), policy_kwargs={"features_extractor_class": FixedBatchExtractor}),
            tmp_path / "a",
        )


def test_vec_normalize_defaults_to_model_env(tmp_path):
    env = VecNormalize(DummyVecEnv([RandomEnv]), clip_obs=1.1)
    model, observations = (
        randomize_weights(DQN("MlpPolicy", env, **SMALL_SETTINGS).learn(16)),
        sample_observations(VECTOR),
    )
    expected = model.predict(env.normalize_obs(observations), deterministic=True)[0]
    assert_onnx_actions(export_onnx(model, tmp_path / "policy"), expected, observations)
    check_export(reload_model(model), VECTOR, tmp_path, vec_normalize=False)


@pytest.mark.parametrize("shape", [(10, 10, 4), (4, 12, 12)], ids=str)
def test_small_grid_export_matches_predict(shape, tmp_path):
    space = spaces.Box(0, 1, shape, bool)
    check_export(randomize_weights(DQN("CnnPolicy", RandomEnv(space), **SMALL_SETTINGS)), space, tmp_path)


def test_command_exports_her_model_without_env(tmp_path):
    env = BitFlippingEnv(4)
    model = randomize_weights(DQN("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, **SMALL_SETTINGS))
    model.save(tmp_path / "her")
    run_command(["export", str(tmp_path / "her.zip")])
    observations = sample_observations(env.observation_space)
    assert_onnx_actions(tmp_path / "her.onnx", model.predict(observations, deterministic=True)[0], observations)


def test_fitted_export_excludes_unlogged_actions(tmp_path):
    observations, rows = sample_observations(VECTOR), np.arange(100)
    data = {"observations": observations, "next_observations": observations, "actions": rows % 2 - 1}
    model = FittedQIteration(env=RandomEnv(), dataset=data | {"rewards": -rows, "terminations": rows >= 0}, seed=0)
    with pytest.warns(UserWarning, match="lacks the actions"):
        randomize_weights(model.learn(1)).policy.q_net.q_net[-1].bias.data[2] = 1000
    check_q_values(model, VECTOR, tmp_path)


def fit_model(regressor, space):
    return FittedQIteration(
        "MultiInputPolicy", RandomEnv(space), "random", random_steps=200, regressor=regressor, seed=0
    ).learn(2)


@pytest.mark.parametrize(
    "regressor",
    [ExtraTreesRegressor(5), KNeighborsRegressor(), make_pipeline(PolynomialFeatures(), Ridge())],
    ids=lambda regressor: type(regressor).__name__,
)
def test_regressor_export_matches_q_values(regressor, tmp_path):
    space = spaces.Dict(position=spaces.Discrete(3), speed=VECTOR)
    model = fit_model(regressor, space)
    # As if the data had lacked the first action.
    model.regressors = [None, *model.regressors[1:]]
    onnx.checker.check_model(check_q_values(model, space, tmp_path))


@pytest.mark.parametrize("name", ["Rainbow", "normalized", "table", "fitted", "regressor"])
def test_nested_observation_mask_is_applied(name, tmp_path):
    space = spaces.Dict(arm=spaces.Tuple([VECTOR, spaces.Discrete(3)]), action_mask=spaces.MultiBinary(3))
    env, normalize = RandomEnv(space), dict
    if name == "table":
        model = TabularQLearning("TabularPolicy", env, bins=2)
        model.q_table = np.random.default_rng(0).normal(size=model.q_table.shape)
    elif name == "normalized":
        env = VecNormalize(DummyVecEnv([lambda: FlattenNestedObservation(RandomEnv(space))]), norm_obs_keys=["arm/0"])
        model, normalize = (
            randomize_weights(DQN("MultiInputPolicy", env, **SMALL_SETTINGS).learn(16)),
            env.normalize_obs,
        )
    elif name == "Rainbow":
        model = randomize_weights(sb3_qext.Rainbow("MultiInputPolicy", env, **SMALL_SETTINGS).learn(16))
    else:
        model = fit_model(Ridge() if name == "regressor" else None, space)
    observations = sample_observations(model.observation_space)
    expected = model.predict(normalize(observations), deterministic=True)[0]
    path = export_onnx(reload_model(model), tmp_path / "policy")
    assert_onnx_actions(path, expected, observations)
    assert observations.keys() == {"arm/0", "arm/1", "action_mask"}
    masks = observations["action_mask"]
    assert (masks[np.arange(100), expected + 1] | ~masks.any(axis=1)).all()


def test_tuple_inputs_are_named_by_index(tmp_path):
    model = randomize_weights(
        DQN("MultiInputPolicy", RandomEnv(spaces.Tuple([VECTOR, spaces.Discrete(3)])), **SMALL_SETTINGS)
    )
    assert list(model.observation_space) == ["0", "1"]
    check_export(model, model.observation_space, tmp_path)


def test_padded_image_export_matches_q_values(tmp_path):
    space = spaces.Box(0, 255, (43, 43, 1), np.uint8)
    check_q_values(
        reload_model(randomize_weights(DQN("CnnPolicy", RandomEnv(space), **SMALL_SETTINGS))), space, tmp_path
    )


class CustomRegressor(Ridge):
    pass


def test_regressor_without_converter_raises(tmp_path):
    with pytest.raises(ValueError, match="cannot convert CustomRegressor"):
        export_onnx(fit_model(CustomRegressor(), VECTOR), tmp_path / "policy")


@pytest.mark.parametrize(
    "space", [spaces.Discrete(9, start=3), spaces.Dict(a=spaces.MultiBinary(2), b=VECTOR)], ids=str
)
def test_table_export_matches_predict(space, tmp_path):
    model = TabularQLearning("TabularPolicy", RandomEnv(space))
    model.q_table = np.random.default_rng(0).normal(size=model.q_table.shape)
    check_export(model, space, tmp_path)

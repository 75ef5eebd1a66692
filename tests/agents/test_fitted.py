import json
import pickle
import zipfile

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import DQN, FittedQIteration
from sb3_qext.agents.fitted.network_regression import NETWORK_DEFAULTS
from tests.replay.test_dataset import FileCreatingPayload
from tests.tasks import Corridor, Counter, LogRecorder, make_corridor, reload_model, save_to_memory

EXACT_REGRESSOR = LinearRegression(fit_intercept=False)
# On one-hot observations this is a table, which a few large steps fit.
LINEAR_NETWORK = {
    "gradient_steps": 5,
    "learning_rate": 1.0,
    "normalize_observations": False,
    "policy_kwargs": {"net_arch": [], "optimizer_class": th.optim.SGD},
}


def make_dataset(*rows):
    names = ("observations", "actions", "rewards", "next_observations", "terminations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def make_corridor_model(scale=1.0, **kwargs):
    env = make_corridor(scale=scale, first_action=3)
    return FittedQIteration("MlpPolicy", env, "random", **{"random_steps": 200, "gamma": 0.8, "seed": 0, **kwargs})


def test_first_iterations_match_hand_computed_values():
    data = make_dataset((0, 0, 1.0, 1, False), (0, 1, 0.0, 0, True), (1, 0, 2.0, 0, True), (1, 1, 6.0, 1, True))
    model = FittedQIteration(dataset=data, regressor=EXACT_REGRESSOR, gamma=0.5)
    rows = LogRecorder(model).rows
    np.testing.assert_allclose(model.learn(1).q_values([0, 1]), [[1, 0], [2, 6]], atol=1e-9)
    # Only the first row differs from its new target, by 0.5 * 6.
    assert rows[0]["train/bellman_residual"] == pytest.approx((3**2 / 4) ** 0.5)
    assert model.verdict is None
    np.testing.assert_allclose(model.learn(50, reset_num_timesteps=False).q_values(0), [4, 0], atol=1e-9)
    assert (model.verdict, model.num_timesteps) == ("converged", 3)
    assert model.bellman_residuals == pytest.approx([1.5, 0, 0])


@pytest.mark.parametrize(
    ("scale", "settings"),
    [(1, {"regressor": EXACT_REGRESSOR}), (1e-4, LINEAR_NETWORK), (1e4, LINEAR_NETWORK)],
)
def test_random_dataset_gives_q_star_with_time_limits_at_any_reward_scale(scale, settings):
    model = make_corridor_model(scale, **settings).learn(60)
    assert model.verdict == "converged"
    for candidate in (model, reload_model(model)):
        np.testing.assert_allclose(
            candidate.q_values(Corridor.STATES) / scale, Corridor().compute_fixed_point(), atol=0.005
        )
        assert candidate.predict(Corridor.STATES)[0].tolist() == [3, 3, 4, 4]


def test_convergence_tolerance_is_relative_to_each_value():
    data = {
        "observations": np.array([0, 0, 1, 1, 2, 2]),
        "actions": np.array([0, 1] * 3),
        "rewards": np.array([0, 0.5, 0.05, 0.05, -1000, -1000]),
        "next_observations": np.array([1, 0, 1, 1, 2, 2]),
        "terminations": np.array([0, 1, 0, 0, 1, 1]),
    }
    model = FittedQIteration(dataset=data, regressor=EXACT_REGRESSOR, gamma=0.95).learn(500)
    assert model.verdict == "converged"
    assert model.q_values(0) == pytest.approx([0.95, 0.5], abs=0.005)


def test_stalled_fit_is_not_converged():
    data = {"observations": np.zeros((4, 1)), "next_observations": np.zeros((4, 1)), "actions": np.array([0, 1] * 2)}
    data |= {"rewards": np.ones(4), "terminations": np.zeros(4)}
    assert FittedQIteration(dataset=data, learning_rate=lambda _: 0.0, gradient_steps=1).learn(3).verdict is None


def test_noisy_rewards_converge_to_mean_with_nonzero_residual():
    data = make_dataset((0, 0, 0.0, 0, True), (0, 0, 0.0, 0, True), (0, 0, 9.0, 0, True))
    model = FittedQIteration(dataset=data, gradient_steps=50, seed=0).learn(50)
    assert model.verdict == "converged"
    assert model.q_values(0) == pytest.approx([3], abs=0.01)
    assert model.bellman_residuals[-1] == pytest.approx(18**0.5, abs=0.01)


def test_divergence_stops_training_and_warns():
    # Tsitsiklis and Van Roy's example: least squares multiplies the weight by 6γ/5 at each iteration.
    data = make_dataset(([1.0], 0, 1.0, [2.0], False), ([2.0], 0, 0.0, [2.0], False))
    with pytest.warns(RuntimeWarning, match="diverged at iteration"):
        model = FittedQIteration(dataset=data, regressor=EXACT_REGRESSOR, gamma=0.95).learn(500)
    assert model.verdict == "diverged"
    assert 3 * 20 < model.q_values([2.0]).item() * 0.95 + 1 < 4 * 20
    assert FittedQIteration(dataset=data, regressor=EXACT_REGRESSOR, gamma=0.7).learn(500).verdict == "converged"


@pytest.mark.parametrize("regressor", [None, EXACT_REGRESSOR])
def test_unlogged_action_is_never_selected(regressor):
    data = make_dataset((0, 1, -1.0, 0, False))
    model = FittedQIteration(dataset=data, regressor=regressor, gamma=0.5, action_space=spaces.Discrete(3), seed=0)
    with pytest.warns(UserWarning, match=r"lacks the actions \[0 2\]"):
        model.learn(10)
    assert reload_model(model).q_values(0) == pytest.approx([-np.inf, -2, -np.inf], abs=0.01)


@pytest.mark.parametrize(
    "settings", [{"gradient_steps": 3}, {"regressor": make_pipeline(ExtraTreesRegressor(2, max_depth=2))}]
)
def test_loaded_model_training_matches_original(settings):
    generator = np.random.default_rng(0)
    data = make_dataset(
        *[(generator.random(3), row % 2, generator.random(), generator.random(3), False) for row in range(40)]
    )
    uninterrupted, interrupted = (
        FittedQIteration(dataset=data, batch_size=8, seed=1, **settings).learn(count) for count in (4, 2)
    )
    with pytest.raises(ValueError, match="no dataset to learn from"):
        reload_model(interrupted).learn(1)
    resumed = reload_model(interrupted, dataset=data).learn(2, reset_num_timesteps=False)
    assert resumed.bellman_residuals == uninterrupted.bellman_residuals
    contents = json.loads(zipfile.ZipFile(save_to_memory(interrupted.save)).read("data"))
    assert "sb3_qext" not in json.dumps(contents)
    assert "dataset" not in contents


@pytest.mark.parametrize("settings", [{"gradient_steps": 40}, {"regressor": EXACT_REGRESSOR}])
def test_dict_observations_with_images_are_fitted(settings):
    env = Counter("dict", limit=2)
    model = FittedQIteration("MultiInputPolicy", env, "random", random_steps=20, gamma=0.0, seed=0, **settings).learn(1)
    assert model.q_values(env.reset()[0]) == pytest.approx([1, 1, 1], abs=0.25)
    assert model.q_values(env.step(0)[0]) == pytest.approx([2, 2, 2], abs=0.25)


def test_defaults_solve_cartpole_from_random_dataset():
    model = FittedQIteration("MlpPolicy", make_vec_env("CartPole-v1", 8), "random", seed=0).learn(15)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=50), 5)[0] >= 475


def test_callback_stops_training_after_iteration():
    model = make_corridor_model(regressor=EXACT_REGRESSOR)
    assert model.learn(10, lambda local_variables, _: local_variables["self"].num_timesteps < 3).num_timesteps == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass a `dataset`, an `env`"),
        ({"dataset": "random"}, "needs an `env`"),
        ({"dataset": make_dataset((10**9, 0, 0, 0, 0))}, "Pass `observation_space`"),
        ({"dataset": 3}, "`dataset` must be"),
        ({"env": "Pendulum-v1"}, "Discrete action space"),
        ({"env": "CartPole-v1", "action_space": spaces.Discrete(3)}, "the env has Discrete"),
        ({"env": "CartPole-v1", "dataset": make_dataset((0, 0, 0, 0, 0))}, "row of `observations`"),
        ({"env": "CartPole-v1", "regressor": LinearRegression}, "`regressor` must be"),
        ({"env": "CartPole-v1", "regressor": LogisticRegression()}, "`regressor` must be"),
        ({"env": "CartPole-v1", "regressor": EXACT_REGRESSOR, "policy_kwargs": {"net_arch": []}}, "only one of them"),
        ({"env": VecNormalize(make_vec_env("CartPole-v1"))}, "Remove VecNormalize"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        FittedQIteration(**arguments)


def test_saved_replay_buffer_is_read_without_running_code(tmp_path):
    source = DQN("MlpPolicy", make_corridor(), buffer_size=100, learning_starts=999, seed=0).learn(100)
    source.save_replay_buffer(path := tmp_path / "buffer.pkl")
    model = FittedQIteration(dataset=path, regressor=EXACT_REGRESSOR, gamma=0.8).learn(60)
    np.testing.assert_allclose(model.q_values(Corridor.STATES), Corridor().compute_fixed_point(), atol=0.005)
    path.write_bytes(pickle.dumps(FileCreatingPayload(tmp_path / "marker")))
    with pytest.raises(ValueError, match=r"load_replay_buffer\(path, trusted=True\)"):
        FittedQIteration(dataset=path)
    assert not (tmp_path / "marker").exists()


def test_loaded_model_keeps_saved_network_defaults(monkeypatch):
    file = save_to_memory(make_corridor_model().save)
    monkeypatch.setitem(NETWORK_DEFAULTS, "activation_fn", th.nn.Tanh)
    assert FittedQIteration.load(file).policy.activation_fn is th.nn.ELU

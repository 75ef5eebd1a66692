"""The fitted and tabular agents: copied weights, declared state, changed settings and corrupt data."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecMonitor

from sb3_qext import FittedQIteration, TabularQLearning
from sb3_qext.agents.core.policies import DuelingMlpPolicy
from tests.agents.test_tabular import BOX, RandomObservationEnv
from tests.tasks import Counter, make_corridor, reload_model, save_to_memory

OBSERVATION = np.zeros(1, np.float32)


def make_bandit_data(rewards, actions=(0, 1), terminated=True):
    observations = np.zeros((len(rewards), 1))
    columns = {"obs": observations, "next_obs": observations, "actions": actions, "rewards": rewards}
    return columns | {"terminations": np.full(len(rewards), terminated)}


def make_linear_model(rewards, **kwargs):
    return FittedQIteration(dataset=make_bandit_data(rewards, **kwargs), regressor=LinearRegression(), tolerance=0)


def make_step_callback(step, function):
    def callback(local_variables, _):
        if local_variables["self"].num_timesteps == step:
            function(local_variables["self"])
        return True

    return callback


COPY_METHODS = {
    "dict": lambda source, target: target.set_parameters(source.get_parameters()),
    "zip": lambda source, target: target.set_parameters(save_to_memory(source.save)),
    "state_dict": lambda source, target: target.policy.load_state_dict(source.policy.state_dict()),
}


@pytest.mark.parametrize("method", COPY_METHODS)
def test_copying_different_regressors_raises(method):
    source, target = (make_linear_model(rewards).learn(3) for rewards in ([1, 0], [0, 1]))
    with pytest.raises(ValueError, match="regressors are not parameters"):
        COPY_METHODS[method](source, target)
    assert target.q_values(OBSERVATION) == pytest.approx([0, 1])
    COPY_METHODS[method](source, reload_model(source))


def test_assigned_regressors_are_used_by_policy():
    source, target = (make_linear_model(rewards).learn(1) for rewards in ([1, 0], [0, 1]))
    target.regressors = source.regressors
    assert reload_model(target).q_values(OBSERVATION) == pytest.approx([1, 0])
    assert target.policy.predict(OBSERVATION)[0] == 0
    with pytest.raises(ValueError, match="regressors are not parameters"):
        target.policy.load_from_vector(np.zeros(0))


@pytest.mark.filterwarnings("ignore:`dataset` lacks")
@pytest.mark.parametrize("policy", ["MlpPolicy", DuelingMlpPolicy])
def test_copied_weights_keep_reward_scale_and_unlogged_actions(policy):
    def make_model(rewards, actions):
        return FittedQIteration(
            policy, None, make_bandit_data(rewards, actions), action_space=spaces.Discrete(3), seed=0
        )

    def assign_policy(source, target):
        target.policy = copy.deepcopy(source.policy)

    source = make_model([-5, -10], [0, 1]).learn(3)
    for copy_weights in (*COPY_METHODS.values(), assign_policy):
        target = make_model([-0.5, -1], [0, 1])
        copy_weights(source, target)
        assert target.q_values(OBSERVATION) == pytest.approx([-5, -10, -np.inf], abs=0.05)
        assert target.policy.predict(OBSERVATION)[0] == 0
        target.learning_rate, target.gradient_steps = 0.0, 1
        assert target.learn(1).q_values(OBSERVATION).tolist() == source.q_values(OBSERVATION).tolist()
        assert target.verdict != "diverged"
    source.policy.load_state_dict(make_model([1, 1, 1], [0, 1, 2]).policy.state_dict())
    assert np.isfinite(source.q_values(OBSERVATION)).all()


def test_reward_scale_is_refitted_to_larger_rewards():
    model = FittedQIteration(dataset=make_bandit_data([1, 2]), seed=0).learn(1)
    model.set_dataset(make_bandit_data([5000, 10_000]))
    assert model.learn(3).q_values(OBSERVATION) == pytest.approx([5000, 10_000], rel=0.01)
    output_layer = model.policy.q_net.q_net[-1].requires_grad_(False)
    expected = output_layer.weight.clone()
    model.set_dataset(make_bandit_data([1e6, 2e6]))
    model.learn(1)
    assert output_layer.weight.equal(expected)


def test_auto_device_selects_cpu_for_small_network(monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda device: th.device("cuda"))
    assert FittedQIteration(dataset=make_bandit_data([1, 2])).device.type == "cpu"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: setattr(model, "gamma", 0.5), [2, 3]),
        (lambda model: model.set_dataset(make_bandit_data([7, 8])), [7, 8]),
        (lambda model: setattr(model, "dataset", make_bandit_data([7, 8])), [7, 8]),
        (lambda model: setattr(model, "regressors", make_linear_model([0, 100]).learn(1).regressors), [100, 101]),
    ],
    ids=["gamma", "set_dataset", "dataset", "weights"],
)
def test_change_in_callback_applies_to_next_iteration(change, expected):
    model = make_linear_model([1, 2], terminated=False).learn(2, make_step_callback(1, change))
    assert model.q_values(OBSERVATION) == pytest.approx(expected)


def make_table(**kwargs):
    return TabularQLearning("TabularPolicy", RandomObservationEnv(BOX), seed=0, **kwargs)


@pytest.mark.parametrize(
    ("make_model", "name", "value"),
    [
        (lambda: FittedQIteration(dataset=make_bandit_data([1, 2]), gradient_steps=1), name, value)
        for name, value in [("layer_norm", True), ("regressor", LinearRegression()), ("gamma", 2), ("dataset", 3)]
    ]
    + [(make_table, *pair) for pair in [("double", True), ("bins", 3), ("initial_q", 1), ("use_masking", False)]],
)
def test_unsupported_change_raises(make_model, name, value):
    model = make_model()
    with pytest.raises(ValueError, match=f"`{name}`"):
        model.learn(2, make_step_callback(1, lambda model: setattr(model, name, value)))


def test_table_applies_changed_exploration_settings():
    model = make_table().learn(20, make_step_callback(5, lambda model: setattr(model, "exploration_final_eps", 0.7)))
    assert model.exploration_rate == 0.7


@pytest.mark.parametrize("method", COPY_METHODS)
def test_table_is_copied_only_to_same_grid(method):
    source, target = make_table(bins=[2, 3]).learn(20), make_table(bins=[2, 3])
    COPY_METHODS[method](source, target)
    np.testing.assert_array_equal(target.q_table, source.q_table)
    for bins, description in [([3, 2], "3 bins from 0 to 1; 2 bins"), ([[0.9], 3], r"edges \[0.9\]")]:
        with pytest.raises(RuntimeError, match=f"2 bins from 0 to 1; 3 bins.*{description}"):
            COPY_METHODS[method](source, make_table(bins=bins))


class ReusedBatchWrapper(VecEnvWrapper):
    def reset(self):
        self.batch = self.venv.reset()
        return self.batch

    def step_wait(self):
        self.batch[:], *results = self.venv.step_wait()
        return self.batch, *results


class ReusedObservationEnv(Counter):
    array = np.zeros(1, np.float32)

    def make_observation(self, space):
        self.array[:] = self.count
        return self.array


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: ReusedBatchWrapper(DummyVecEnv([lambda: Counter(limit=3)])),
        lambda: ReusedObservationEnv(limit=3),
        lambda: VecMonitor(DummyVecEnv([lambda: ReusedObservationEnv(limit=3)])),
    ],
    ids=["wrapper", "env", "wrapped_env"],
)
def test_reused_observation_arrays_give_correct_transitions(make_env):
    options = {"regressor": DecisionTreeRegressor(), "random_steps": 30, "seed": 0}
    data = FittedQIteration("MlpPolicy", make_env(), "random", **options).learn(1)._transitions
    assert data.observations[:4, 0].tolist() == [0, 1, 2, 0]
    assert data.next_observations[:4, 0].tolist() == [1, 2, 3, 1]
    options = {"bins": [[0.5, 1.5, 2.5]], "learning_rate": 1.0, "gamma": 0.5, "seed": 0}
    table = TabularQLearning("TabularPolicy", make_env(), **options).learn(60)
    assert table.q_table.max(axis=1).tolist() == [2.75, 3.5, 3, 0]


def make_continuous_data():
    """The action with the observation's sign has the reward 1."""
    observations = np.linspace(-1, 1, 100).repeat(2)[:, None] + np.tile([[0], [1e-3]], (100, 1))
    actions = np.arange(200) % 2
    rewards = (actions == (observations[:, 0] > 0)).astype(float)
    columns = {"obs": observations, "next_obs": observations.copy(), "actions": actions, "rewards": rewards}
    return columns | {"terminations": np.ones(200)}


@pytest.mark.parametrize("outlier", [-9999, 1e300])
@pytest.mark.parametrize("regressor", [None, DecisionTreeRegressor(max_depth=1)])
def test_single_outlier_reward_is_clipped(regressor, outlier):
    data = make_continuous_data()
    data["rewards"][100] = outlier
    with pytest.warns(UserWarning, match="in row 100"):
        model = FittedQIteration(dataset=data, regressor=regressor, seed=0).learn(3)
    np.testing.assert_allclose(model.q_values([[-0.6], [0.6]]), np.eye(2), atol=0.15)


@pytest.mark.parametrize("outlier", [-9999, 1e30])
def test_single_outlier_observation_does_not_affect_normalization(outlier):
    data = make_continuous_data()
    data["obs"][0] = outlier
    model = FittedQIteration(dataset=data, seed=0).learn(3)
    np.testing.assert_allclose(model.q_values([[-0.6], [0.6]]), np.eye(2), atol=0.15)


@pytest.mark.filterwarnings("error")
def test_rare_large_reward_is_not_clipped():
    repeated, goal = make_continuous_data(), make_continuous_data()
    repeated["rewards"][[197, 199]] = goal["rewards"][199] = 1000
    goal["terminations"][:199] = 0
    discrete = make_continuous_data() | {"obs": np.arange(200) // 2, "next_obs": np.arange(200) // 2}
    discrete["rewards"][199] = 1000
    for data in (repeated, goal, discrete):
        model = FittedQIteration(dataset=data, regressor=DecisionTreeRegressor()).learn(1)
        assert model.q_values(data["obs"][199])[1] == 1000


def test_changed_random_steps_collects_new_dataset():
    model = FittedQIteration(
        env=make_corridor(), dataset="random", random_steps=20, regressor=LinearRegression(), seed=0
    )
    model.learn(1).random_steps = 30
    assert len(model.learn(1)._transitions.rewards) == 30


def make_corridor_model(kind, seed=0):
    if kind == "table":
        return TabularQLearning("TabularPolicy", make_corridor(), double=True, exploration_steps=50, seed=seed)
    options = {"regressor": ExtraTreesRegressor(2, max_depth=1)} if kind == "trees" else {"gradient_steps": 2}
    return FittedQIteration("MlpPolicy", make_corridor(), "random", random_steps=40, batch_size=8, seed=seed, **options)


@pytest.mark.parametrize(("kind", "family"), [("table", "tabular"), ("network", "fitted"), ("trees", "fitted")])
def test_state_dict_continues_training_exactly(kind, family):
    source, target = make_corridor_model(kind).learn(3), make_corridor_model(kind, seed=1)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    for model in (source, target):
        model.set_env(make_corridor())
        model.env.seed(7)
        model.learn(3, reset_num_timesteps=False)
    np.testing.assert_array_equal(target.q_values(np.arange(4)), source.q_values(np.arange(4)))
    assert (target.family, target.num_timesteps, target._n_updates) == (family, 6, source._n_updates)
    assert source.state_dict()["extra"] == {}
    assert target.get_settings()["seed"] == 1


def test_state_includes_assigned_dataset_and_omits_constructor_dataset():
    source, target = make_linear_model([1, 2]).learn(1), make_linear_model([1, 2])
    assert "dataset" not in source.state_dict()["run"]
    source.dataset = make_bandit_data([7, 8])
    source.apply_setting_changes()
    target.load_state_dict(source.state_dict())
    assert target.learn(1).q_values(OBSERVATION) == pytest.approx([7, 8])
    assert "dataset" in target.state_dict()["run"]


@pytest.mark.parametrize("model_class", [TabularQLearning, FittedQIteration])
def test_subclass_state_is_restored_through_hook(model_class):
    class CountingAgent(model_class):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    policy = "TabularPolicy" if model_class is TabularQLearning else "MlpPolicy"
    source, target = (CountingAgent(policy, make_corridor()) for _ in range(2))
    source.count = 5
    target.load_state_dict(source.state_dict())
    assert target.count == 5

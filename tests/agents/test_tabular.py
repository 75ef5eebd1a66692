import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import TabularQLearning
from sb3_qext.agents.tabular.state_index import StateIndex
from tests.tasks import Corridor, LogRecorder, make_corridor, reload_model, save_to_memory

BOX = spaces.Box(0, 1, (2,))


def make_model(env, **kwargs):
    return TabularQLearning("TabularPolicy", env, **{"seed": 0, **kwargs})


class RandomObservationEnv(gym.Env):
    """The reward is the action's index, and observations are random."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, reward=None):
        self.observation_space, self.reward = space, reward

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.reward or float(action), False, True, {}


class ReferenceQLearning(BaseCallback):
    """A reference implementation of Q-learning, on the agent's own transitions."""

    def __init__(self, step_size):
        super().__init__()
        self.q, self.visits, self.step_size = np.zeros((4, 2)), np.zeros((4, 2)), step_size

    def _on_step(self):
        steps = (self.locals[name] for name in ("actions", "rewards", "new_obs", "dones", "infos"))
        for state, action, reward, next_state, done, info in zip(self.model._last_obs, *steps, strict=True):
            next_state = info["terminal_observation"] if done else next_state
            next_value = 0 if done and not info["TimeLimit.truncated"] else self.q[next_state].max()
            self.visits[state, action] += 1
            self.q[state, action] += self.step_size(self.visits[state, action], self.model) * (
                reward + 0.8 * next_value - self.q[state, action]
            )
        return True


@pytest.mark.parametrize(
    ("settings", "step_size"),
    [
        ({"learning_rate": 0.3}, lambda visits, model: 0.3),
        ({"visit_exponent": 0.7}, lambda visits, model: visits**-0.7),
        (
            {"learning_rate": lambda remaining: remaining / 2},
            lambda visits, model: (1 - (model.num_timesteps - 3) / 300) / 2,
        ),
    ],
)
def test_updates_match_reference_implementation_with_several_envs(settings, step_size):
    reference = ReferenceQLearning(step_size)
    model = make_model(make_vec_env(make_corridor, 3), gamma=0.8, **settings).learn(300, reference)
    assert model.num_timesteps == reference.visits.sum() == 300
    np.testing.assert_allclose(model.q_table, reference.q)


@pytest.mark.parametrize("double", [False, True])
def test_table_converges_to_q_star_with_time_limits_and_offset_actions(double):
    model = make_model(
        make_corridor(first_action=5), gamma=0.8, double=double, learning_rate=0.5, exploration_final_eps=1.0
    )
    np.testing.assert_allclose(model.learn(3000).q_table, Corridor().compute_fixed_point(), atol=1e-4)
    assert model.predict(Corridor.STATES, deterministic=True)[0].tolist() == [5, 5, 6, 6]


def test_double_update_selects_and_evaluates_with_different_tables():
    policy = make_model(make_corridor(), double=True).policy
    results = set()
    for seed in range(10):
        policy.values[:] = 0
        policy.values[:, 1] = [[9, 2], [4, 7]]
        policy.update_value((0, 1, 1.0, 0.5, 1), lambda visits: 1.0, np.random.default_rng(seed))
        results.add(tuple(policy.values[:, 0, 1]))
    assert results == {(1 + 0.5 * 4, 0), (0, 1 + 0.5 * 2)}


def test_ties_are_broken_randomly_unless_deterministic():
    model = make_model("Taxi-v4", learning_rate=0.0, exploration_initial_eps=0.0, exploration_final_eps=0.0)
    model.q_table[:, [0, 3]] = -1
    action_counts = model.learn(400).policy.visits.sum(axis=(0, 1))
    assert action_counts[[0, 3]].sum() == 0
    assert action_counts[[1, 2, 4, 5]].min() > 60
    assert set(model.predict(np.zeros(50, int), deterministic=True)[0]) == {1}


def test_defaults_find_shortest_path_in_cliff_walking():
    model, env = make_model("CliffWalking-v1").learn(12_000), gym.make("CliffWalking-v1")
    observation, _ = env.reset()
    for _ in range(13):
        observation, reward, terminated, _, _ = env.step(model.predict(observation, deterministic=True)[0])
        assert reward == -1
    assert terminated


@pytest.mark.parametrize(
    ("space", "bins", "observation", "state_index", "shape"),
    [
        (spaces.Discrete(3, start=-1), None, 1, (2,), (3,)),
        (spaces.MultiDiscrete([2, 5], start=[1, 0]), None, [2, 3], (1, 3), (2, 5)),
        (spaces.MultiBinary([1, 3]), None, [[1, 0, 1]], (1, 0, 1), (2, 2, 2)),
        (spaces.Tuple([spaces.Discrete(3), BOX]), 4, (2, [0.3, 1.0]), (2, 1, 3), (3, 4, 4)),
        (spaces.Dict(a=BOX, b=spaces.Discrete(2)), [2, 5], {"b": 1, "a": [-np.inf, 0.5]}, (0, 2, 1), (2, 5, 2)),
        (spaces.Box(-np.inf, np.inf, (2,)), [[-1, 0, 1], 1], [0.0, 99.0], (2, 0), (4, 1)),
        (spaces.Box(3, 7, (1,), np.int64), None, [7], (4,), (5,)),
    ],
)
def test_observation_maps_to_expected_state_index(space, bins, observation, state_index, shape):
    model = make_model(RandomObservationEnv(space), bins=bins, gamma=0.0, exploration_final_eps=1.0).learn(40)
    assert model.q_table.shape == (*shape, 2)
    assert model.q_table.max(axis=tuple(range(len(shape)))).tolist() == [0, 1]
    model.q_table[state_index] = [7, 8]
    assert reload_model(model).q_values(observation).tolist() == [7, 8]


def test_evaluate_policy_accepts_tuple_observations():
    model = make_model("Blackjack-v1")
    model.q_table[..., 1] = 1
    # A policy that always hits loses every hand.
    assert evaluate_policy(model, make_vec_env("Blackjack-v1", 2), 6) == (-1, 0)


@pytest.mark.parametrize("double", [False, True])
def test_loaded_model_training_matches_original(double):
    model = make_model(make_corridor(), double=double, exploration_steps=400).learn(200)
    loaded = reload_model(model, env=make_corridor())
    for candidate in (model, loaded):
        candidate.set_env(make_corridor())
        candidate.env.seed(7)
        candidate.learn(200, reset_num_timesteps=False)
    np.testing.assert_array_equal(loaded.q_table, model.q_table)
    data = json.loads(zipfile.ZipFile(save_to_memory(model.save)).read("data"))
    assert "sb3_qext" not in json.dumps(data)
    with pytest.raises(RuntimeError, match="`double` cannot change"):
        reload_model(model, double=not double)


def test_load_rejects_changed_bin_edges():
    model = make_model("MountainCar-v0", bins=[[-0.5], [0.0]])
    with pytest.raises(ValueError, match="`bins` cannot change"):
        reload_model(model, bins=[[0.2], [0.0]])


def test_double_q_table_is_assignable_and_read_only():
    model = make_model(make_corridor(), double=True, initial_q=3.0)
    assert model.q_values(0).tolist() == [3, 3]
    model.q_table = np.ones((4, 2))
    assert (model.policy.values == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        model.q_table[0, 0] = 2


def test_learn_logs_sb3_keys_and_stops_on_callback():
    model = make_model(make_corridor(), learning_rate=0.5, exploration_fraction=1.0, exploration_final_eps=0.0)
    rows = LogRecorder(model).rows
    model.learn(100, lambda local_variables, _: local_variables["self"].num_timesteps < 50, log_interval=1)
    assert model.num_timesteps == 50
    assert rows[-1]["rollout/exploration_rate"] == pytest.approx(1 - rows[-1]["time/total_timesteps"] / 100)
    assert {"rollout/ep_rew_mean", "time/fps", "train/td_error", "train/learning_rate"} <= rows[-1].keys()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (RandomObservationEnv(spaces.MultiBinary(30)), {}, "1,073,741,824 states by 2 actions would take 34.4 GB"),
        (RandomObservationEnv(spaces.Box(0, 255, (84, 84, 1), np.uint8)), {}, r"e\+16992 states"),
        (RandomObservationEnv(BOX), {"bins": 10**10}, "max_table_bytes"),
        (RandomObservationEnv(BOX), {"bins": [3]}, "each of 2 Box dimensions"),
        (RandomObservationEnv(BOX), {"bins": [3, [1, 0]]}, "increasing order"),
        (RandomObservationEnv(BOX), {"bins": 2.5}, "`bins` must be an integer"),
        ("CartPole-v1", {}, "-inf to inf cannot be divided"),
        ("Pendulum-v1", {}, "Discrete, MultiDiscrete or MultiBinary"),
        ("Taxi-v4", {"bins": 3}, "this env has none"),
        ("Taxi-v4", {"learning_rate": 2}, "`learning_rate` must be"),
        ("Taxi-v4", {"learning_rate": lambda remaining: 2}, "schedule must give"),
        (VecNormalize(make_vec_env("MountainCar-v0")), {}, "norm_obs=False"),
    ],
)
def test_invalid_settings_raise(env, settings, message):
    with pytest.raises(ValueError, match=message):
        make_model(env, **settings).learn(1)


@pytest.mark.parametrize(
    ("observation", "message"),
    [(-1, "contains -1"), (4, "contains 4"), (0.5, "contains 0.5"), ([[1, 2]], "Expected one"), ((0, {}), "obs, info")],
)
def test_predict_rejects_observation_outside_space(observation, message):
    with pytest.raises(ValueError, match=message):
        make_model(make_corridor()).predict(observation)


@pytest.mark.parametrize("bins", [3, [[0.5], [0.5]]])
def test_nan_observation_raises(bins):
    with pytest.raises(ValueError, match="contains nan"):
        StateIndex(BOX, bins).get_states(np.array([[0.5, np.nan]]))


def test_nan_reward_raises_and_leaves_table_unchanged():
    model = make_model(RandomObservationEnv(BOX, reward=np.nan))
    with pytest.raises(FloatingPointError, match="reward of nan"):
        model.learn(5)
    assert not model.q_table.any()


def test_policy_file_restores_table_and_bins():
    model = make_model(RandomObservationEnv(BOX), bins=[3, [0.2]], double=True).learn(20)
    loaded = type(model.policy).load(save_to_memory(model.policy.save))
    np.testing.assert_array_equal(loaded.values, model.policy.values)
    assert loaded.index.describe_grid() == "3 bins from 0 to 1; edges [0.2]"

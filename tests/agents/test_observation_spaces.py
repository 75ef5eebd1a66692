"""Nested, Tuple and unsupported observation spaces."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_qext import DQN, NAF, BiasProbe
from sb3_qext.envs.nested import FlattenNestedObservation
from tests.tasks import reload_model

BOX = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
SMALL_MODEL_OPTIONS = {
    "learning_starts": 4,
    "batch_size": 4,
    "buffer_size": 20,
    "seed": 0,
    "policy_kwargs": {"net_arch": [8]},
}
SPACES = {
    "dict_in_dict": (
        spaces.Dict(a=spaces.Dict(b=BOX, image=IMAGE), type=spaces.Discrete(3)),
        {"a/b", "a/image", "type"},
    ),
    "tuple_in_dict": (spaces.Dict(a=spaces.Tuple((BOX, BOX))), {"a/0", "a/1"}),
    "dict_in_tuple": (spaces.Tuple((BOX, spaces.Dict({"b.c": spaces.Discrete(3)}))), {"0", "1/b.c"}),
    "tuple": (spaces.Tuple((spaces.Discrete(3), BOX)), {"0", "1"}),
}


class SamplingEnv(gym.Env):
    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.observations = []

    def sample_observation(self):
        self.observations.append(self.observation_space.sample())
        return self.observations[-1]

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        return self.sample_observation(), 1.0, False, self.step_count == 3, {}


@pytest.mark.parametrize(("name", "agent"), [*((name, DQN) for name in SPACES), ("dict_in_tuple", NAF)])
def test_nested_observations_match_flat_dict(name, agent):
    space, paths = SPACES[name]
    env = SamplingEnv(space, BOX if agent is NAF else None)
    model = agent("MultiInputPolicy", env, **SMALL_MODEL_OPTIONS).learn(8)
    loaded = reload_model(model, env=env).learn(8)
    assert set(loaded.observation_space) == paths
    flat_env = FlattenNestedObservation(env)
    observation = space.sample()
    flat_observation, actions = flat_env.observation(observation), [np.zeros(2)] * (agent is NAF)
    assert reload_model(model).q_values(observation, *actions) == pytest.approx(
        model.q_values(flat_observation, *actions)
    )
    for predictor in (model, model.policy):
        expected = predictor.predict(flat_observation, deterministic=True)[0]
        np.testing.assert_array_equal(predictor.predict(observation, deterministic=True)[0], expected)
    batch = gym.vector.utils.batch_space(space, 5).sample()
    assert model.predict(batch)[0].shape == (5, *env.action_space.shape)
    assert evaluate_policy(model, flat_env, 1, warn=False)[0] == 3
    assert np.isfinite(BiasProbe(SamplingEnv(space, env.action_space), 1).measure(model).bias)


def test_tuple_vec_env_stores_entries_and_terminal_observation():
    env = make_vec_env(lambda: SamplingEnv(SPACES["tuple"][0]), 2)
    model = DQN("MultiInputPolicy", env, **SMALL_MODEL_OPTIONS).learn(8)
    state_indices, positions = zip(*env.get_attr("observations")[1][1:4], strict=True)
    np.testing.assert_array_equal(model.replay_buffer.next_observations["0"][:3, 1, 0], state_indices)
    np.testing.assert_array_equal(model.replay_buffer.next_observations["1"][:3, 1], positions)
    assert evaluate_policy(model, env, 2)[0] == 3


def test_predict_rejects_observation_with_wrong_structure():
    env = SamplingEnv(SPACES["tuple_in_dict"][0])
    model = DQN("MultiInputPolicy", env)
    with pytest.raises(ValueError, match=r"entries \['a/0', 'a/1'\], got \['a/0'\]"):
        model.predict({"a": (BOX.sample(),)})
    with pytest.raises(ValueError, match=r"obs, info = env.reset\(\)"):
        model.predict(env.reset())


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(5), r"Text\(1, 5.*`FlattenObservation`"),
        (spaces.Dict(a=BOX, mission=spaces.Text(5)), "Text.*drop the entry 'mission' with `FilterObservation`"),
        (spaces.Tuple((BOX, spaces.Sequence(BOX))), "Sequence.*: encode them as a Box"),
        (spaces.Graph(BOX, None), "Graph.*`TransformObservation`"),
    ],
    ids=["text", "text_in_dict", "sequence", "graph"],
)
def test_unsupported_space_error_names_fix(space, message):
    with pytest.raises(ValueError, match=message):
        DQN("MultiInputPolicy", SamplingEnv(space))


@pytest.mark.parametrize("deterministic", [True, False])
def test_predicted_action_is_hashable_array(deterministic):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    model = DQN("MlpPolicy", env)
    for predictor in (model, model.policy):
        action, _ = predictor.predict(env.reset()[0], deterministic=deterministic)
        assert env.step(action)[0] == [0, 4, 1, 0][action]
        assert isinstance(action, np.ndarray)
        assert (action.shape, type(action + 1)) == ((), np.int64)

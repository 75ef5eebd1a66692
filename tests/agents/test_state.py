"""`get_settings`, `state_dict`, the subclass hooks and the constructor's introspection."""

import copy

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_qext import CEMDQN, DQN, NAF, DoubleDQN, Rainbow
from sb3_qext.agents.core.arguments import REQUIRED, get_argument_defaults, preset
from sb3_qext.agents.core.settings import AUTO_SETTINGS
from tests.agents.test_contracts import AGENTS, make_model, parametrize_families, train_model
from tests.tasks import Counter, Slider, flatten_weights, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")

SMALL_OPTIONS = {"learning_starts": 8, "batch_size": 4, "buffer_size": 300, "policy_kwargs": {"net_arch": [8]}}


def to_comparable(tree):
    """Also fails for a leaf that is not plain data."""
    if isinstance(tree, dict):
        # "t" is the wall-clock time of an episode.
        return {key: to_comparable(value) for key, value in tree.items() if key != "t"}
    if type(tree) in (list, tuple):
        return list(map(to_comparable, tree))
    if isinstance(tree, np.ndarray | np.generic | th.Tensor):
        return tree.tolist()
    assert tree is None or type(tree) in (bool, int, float, str, bytes)
    return tree


class OutlierEnv(Slider):
    """Has one reward outlier, and ignores its actions."""

    step_count = 0

    def __init__(self, action_space):
        self.action_space = copy.deepcopy(action_space)

    def step(self, action):
        observation, reward, *rest = super().step(np.zeros(2))
        self.step_count += 1
        return observation, 1e6 if self.step_count == 40 else reward, *rest


@pytest.mark.parametrize("agent", [Rainbow, NAF])
def test_state_dict_and_buffer_state_resume_exactly(agent):
    def make_agent(seed):
        env = make_vec_env(lambda: OutlierEnv((Counter if agent is Rainbow else Slider).action_space), 2)
        noise = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))} if agent is NAF else {}
        return agent("MlpPolicy", env, seed=seed, train_freq=4, **SMALL_OPTIONS, **noise)

    def continue_training(model):
        np.random.seed(0)
        callback = model._init_callback(None)
        for _ in range(8):
            model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer, model.action_noise)
            model.train(1, 4)

    expected, actual = make_agent(0), make_agent(1)
    expected.learn(400, lambda *_: expected.num_timesteps < 208)
    assert expected._reward_filter.clipping_limits is not None
    state = expected.state_dict()
    snapshot = to_comparable(state)
    actual.set_env(copy.deepcopy(expected.env))
    actual.replay_buffer.load_state_dict(copy.deepcopy(expected.replay_buffer.state_dict()))
    parameter = next(actual.policy.parameters())
    actual.load_state_dict(state)
    assert next(actual.policy.parameters()) is parameter
    continue_training(actual)
    assert to_comparable(state) == snapshot
    continue_training(expected)
    assert to_comparable(actual.state_dict()) == to_comparable(expected.state_dict()) != snapshot
    assert np.array_equal(actual.replay_buffer.actions, expected.replay_buffer.actions)


@parametrize_families
def test_library_attributes_are_not_extra_state(name):
    model = train_model(make_model(name))
    assert reload_model(model).get_extra_state() == model.get_extra_state() == {}


class CountingDQN(DoubleDQN):
    def __init__(self, *args, bonus=0.5, **kwargs):
        super().__init__(*args, gamma=0.5, **kwargs)
        self.bonus, self.observation_log, self.transform = bonus, [], abs

    def _on_step(self):
        super()._on_step()
        self.observation_log.append(self._last_obs.item())


def test_subclass_attributes_are_state_and_arguments_are_settings():
    source, destination = CountingDQN("MlpPolicy", Counter()).learn(4), CountingDQN("MlpPolicy", Counter(), bonus=2)
    assert source.state_dict()["extra"] == {"observation_log": [1, 2, 3, 4]}
    destination.load_state_dict(source.state_dict())
    source.observation_log.clear()
    assert destination.observation_log == [1, 2, 3, 4]
    settings = destination.get_settings()
    assert settings.items() >= {"bonus": 2, "gamma": 0.5, "double": True, "stats_window_size": 100}.items()
    assert not settings.keys() & {"env", "policy", "device", "verbose"}


def test_extra_state_hooks_replace_the_default():
    class HookDQN(CountingDQN):
        def get_extra_state(self):
            return len(self.observation_log)

        def set_extra_state(self, state):
            self.observation_log = [0] * state

    model = HookDQN("MlpPolicy", Counter())
    model.load_state_dict(HookDQN("MlpPolicy", Counter()).learn(4).state_dict())
    assert model.observation_log == [0] * 4


def test_load_state_dict_keeps_absent_entries_and_rejects_settings():
    model = DQN("MlpPolicy", Counter(), **SMALL_OPTIONS).learn(12)
    expected = flatten_weights(model.policy)
    model.load_state_dict({"attributes": {"num_timesteps": 3}})
    assert (model.num_timesteps, model._n_updates) == (3, 1)
    assert flatten_weights(model.policy).equal(expected)
    with pytest.raises(ValueError, match="`gamma`"):
        model.load_state_dict({"attributes": {"gamma": 0.1}})


def test_argument_defaults_follow_kwargs_and_presets():
    @preset(bonus=3, n_steps=2)
    class PresetDQN(CountingDQN):
        pass

    expected = {"bonus": 3, "n_steps": 2, "double": True, "tau": 1, "env": REQUIRED}
    assert get_argument_defaults(PresetDQN).items() >= expected.items()
    assert PresetDQN("MlpPolicy", Counter()).n_steps == 2
    with pytest.raises(TypeError, match="`duelling`"):
        preset(duelling=True)(type("Misspelled", (DQN,), {}))
    with pytest.raises(TypeError, match="Did you mean 'dueling'"):
        DQN("MlpPolicy", Counter(), duelling=True)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("DQN", Rainbow), ("NAF", NAF), ("QTOpt", CEMDQN), ("TabularQLearning", None), ("FittedQIteration", None)],
)
def test_auto_values_resolve_in_every_family(name, reference):
    defaults = get_argument_defaults(AGENTS[name])
    names = [setting for setting in AUTO_SETTINGS if setting in defaults]
    model = make_model(name, **dict.fromkeys(names, "auto"))
    expected = reference("MlpPolicy", model.env).get_settings() if reference else defaults
    assert [model.get_settings()[setting] for setting in names] == [expected[setting] for setting in names]

"""One corrupt reward or observation does not change what an agent learns, and a rare real reward keeps its value."""

import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import C51, CEMDQN, DQN, NAF, Rainbow
from sb3_qext.agents.core import reward_filter
from tests.agents.test_analytic_values import FAST_TRAINING_OPTIONS
from tests.checkpoints.test_exact_resume import assert_resumes_exactly
from tests.tasks import Corridor, flatten_weights, make_corridor, reload_model, save_to_memory

pytestmark = pytest.mark.usefixtures("short_support_refit")

SMALL_MODEL_OPTIONS = {"seed": 0, "learning_starts": 30, "batch_size": 16, "train_freq": 8, "compile": False}
SMALL_MODEL_OPTIONS |= {"policy_kwargs": {"net_arch": [8]}}


class ScriptedEnv(gym.Env):
    """Returns ``reward`` and random observations, except at the steps in ``rewards`` and ``observations``."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, agent=DQN, reward=1.0, rewards=(), observations=(), episode_length=7):
        self.action_space = spaces.Discrete(2) if issubclass(agent, DQN) else spaces.Box(-1, 1, (1,))
        self.reward, self.rewards, self.observations = reward, dict(rewards), dict(observations)
        self.step_count, self.episode_length = 0, episode_length

    def get_observation(self):
        return np.float32(self.observations.get(self.step_count, self.np_random.normal(size=2)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = self.rewards.get(self.step_count, self.reward)
        return self.get_observation(), reward, self.step_count % self.episode_length == 0, False, {}


def make_agent(agent, options=(), **script):
    return agent("MlpPolicy", ScriptedEnv(agent, **script), **SMALL_MODEL_OPTIONS | dict(options))


def get_value_scale(model):
    network = model.q_net
    return (network.distribution.atoms.abs().max() if network.reward_unit is None else network.reward_unit.size).item()


@pytest.mark.parametrize("agent", [Rainbow, NAF, CEMDQN])
def test_outlying_reward_gives_same_weights_as_clipped_reward(agent):
    for step, value, text in [(1, 1e30, r"1e\+30"), (50, 1e4, "10000")]:
        with warnings.catch_warnings(action="error", category=UserWarning):
            expected = flatten_weights(make_agent(agent, rewards={step: 5}).learn(80).policy)
        with pytest.warns(UserWarning, match=rf"reward {text} is an outlier.*\[0, 1\].*clipped to 5 ") as caught:
            model = make_agent(agent, rewards={step: value}).learn(80)
        assert len(caught) == 1
        assert flatten_weights(model.policy).equal(expected)
        assert model.replay_buffer.rewards[step - 1] == np.float32(value)


def test_outlier_warning_is_issued_once_during_learn(monkeypatch):
    monkeypatch.setattr(reward_filter, "WARNING_DELAY", 20)
    model, steps = make_agent(NAF, rewards={35: -9999}), []
    with warnings.catch_warnings(action="always", category=UserWarning):
        monkeypatch.setattr(warnings, "showwarning", lambda *_: steps.append(model.num_timesteps))
        model.learn(80)
    assert steps == [56]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("step_reward", [0.0, -1.0])
@pytest.mark.parametrize("agent", [C51, NAF])
def test_recurring_large_reward_is_not_clipped(agent, step_reward):
    model = make_agent(agent, {"n_steps": 1}, reward=step_reward, rewards={35: 1000, 70: 1000}).learn(80)
    assert model._make_batch_source().sample_batch(2000)[0].rewards.unique().tolist() == [step_reward, 1000]


def test_large_goal_reward_is_learned_despite_outlier():
    env, step_counter = make_corridor(), itertools.count()
    env.unwrapped.wall_reward, env.unwrapped.exit_reward = -1, 1000
    faulty_env = TransformReward(env, lambda reward: -9999 if next(step_counter) == 200 else reward)
    with pytest.warns(UserWarning, match="reward -9999 is an outlier"):
        model = DQN("MlpPolicy", faulty_env, normalize_rewards=True, loss="squared", **FAST_TRAINING_OPTIONS).learn(450)
    assert model.q_values(Corridor.STATES) == pytest.approx(env.unwrapped.compute_fixed_point(), abs=15)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("step_count", [8, 16, 32])
def test_gaussian_rewards_in_short_run_do_not_warn(step_count):
    rewards = np.random.default_rng(0).normal(size=step_count)
    rewards[0] = 0.01
    model = make_agent(NAF, {"learning_starts": 4}, rewards=enumerate(rewards, start=1)).learn(step_count)
    assert model._reward_filter.clipping_limits is None


@pytest.mark.filterwarnings("ignore:The reward")
@pytest.mark.parametrize(
    ("reward", "is_terminal", "info", "expected"),
    [(1000, True, {}, 1000), (1000, False, {}, 5), (1000, True, {"TimeLimit.truncated": True}, 5), (1e30, True, {}, 5)],
)
def test_demonstrated_goal_reward_is_not_clipped(reward, is_terminal, info, expected):
    model, observation = make_agent(C51, {"n_steps": 1}, reward=-1.0, rewards={7: 1e6}), np.zeros((1, 2))
    model.replay_buffer.add(
        observation, observation, np.array([0]), np.array([reward]), np.array([is_terminal]), [info]
    )
    model.learn(40)
    # The env's terminal reward of 1e6 is not a demonstration.
    assert set(model._make_batch_source().sample_batch(2000)[0].rewards.tolist()) == {
        -1,
        expected,
        5000 if expected == 1000 else 5,
    }


@pytest.mark.filterwarnings("ignore:The reward")
@pytest.mark.parametrize("agent", [C51, NAF])
def test_value_scale_recovers_from_outlier_in_first_non_zero_reward(agent):
    model = make_agent(agent, {"batch_size": 64}, reward=0.0, rewards={10: 1e9, 60: 1, 75: 1}).learn(48)
    assert get_value_scale(model) > 1e7
    model.learn(48, reset_num_timesteps=False)
    assert 0.05 < get_value_scale(model) < 25
    assert np.abs(model.q_values([0.0, 0.0], *[[0.0]] * (agent is NAF))).max() < 5


@pytest.mark.parametrize("agent", [C51, NAF])
def test_value_scale_is_kept_after_load_with_empty_buffer(agent):
    rewards = dict.fromkeys(range(2, 1090, 2), 1000)
    source = make_agent(agent, {"buffer_size": 1100, "train_freq": 109}, rewards=rewards).learn(1090)
    expected = get_value_scale(source)
    model = reload_model(source, env=ScriptedEnv(agent)).learn(109, reset_num_timesteps=False)
    assert get_value_scale(model) > expected / 2 > 100


@pytest.mark.filterwarnings("ignore:The reward")
def test_reward_recurs_across_save_and_load():
    source = make_agent(NAF, {"n_steps": 1}, rewards={10: 1000}).learn(40)
    assert source._make_batch_source().sample_batch(1000)[0].rewards.max() == 5
    model = reload_model(source, env=ScriptedEnv(NAF, rewards={10: 1000})).learn(40, reset_num_timesteps=False)
    assert model._make_batch_source().sample_batch(1000)[0].rewards.max() == 1000


@pytest.mark.filterwarnings("error::UserWarning")
def test_small_first_reward_does_not_shrink_pretrained_support():
    model = make_agent(C51, {"learning_starts": 0, "train_freq": 1}, rewards={2: 0.01})
    model.set_parameters(make_agent(C51).learn(40).get_parameters())
    expected = get_value_scale(model)
    model.learn(3)
    assert get_value_scale(model) >= expected


@pytest.mark.filterwarnings("ignore:The reward")
def test_outlier_in_loaded_buffer_is_not_counted_twice():
    source = make_agent(NAF, {"n_steps": 1}, rewards={10: 1e4}).learn(40)
    model = reload_model(source, env=ScriptedEnv(NAF))
    for _ in range(2):
        model.load_replay_buffer(save_to_memory(source.save_replay_buffer))
        model.learn(8, reset_num_timesteps=False)
        assert model._make_batch_source().sample_batch(1000)[0].rewards.max() == 5


def test_saved_model_keeps_accepted_reward_range():
    source = make_agent(NAF, {"n_steps": 1}, rewards={10: 1000, 30: 1000}).learn(40)
    model = reload_model(source, env=ScriptedEnv(NAF, rewards={10: 1000})).learn(40)
    assert model._make_batch_source().sample_batch(1000)[0].rewards.max() == 1000


@pytest.mark.filterwarnings("ignore:The reward")
def test_outlier_is_clipped_in_custom_buffer_before_vec_normalize():
    class CustomBuffer(ReplayBuffer):
        pass

    env = VecNormalize(DummyVecEnv([lambda: ScriptedEnv(rewards={10: 1e4})]))
    model = C51("MlpPolicy", env, replay_buffer_class=CustomBuffer, buffer_size=100, **SMALL_MODEL_OPTIONS).learn(40)
    env.clip_reward = np.inf
    expected = env.normalize_reward(np.float32([1, 5])).tolist()
    assert model._make_batch_source().sample_batch(1000)[0].rewards.unique().tolist() == expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{}, {"distribution": "categorical", "v_min": -1e4, "v_max": 1e4}], ids=str)
def test_rewards_are_not_clipped_without_fitted_scale(options):
    model = make_agent(DQN, options, rewards={10: 100}).learn(40)
    assert model._make_batch_source().sample_batch(1000)[0].rewards.max() == 100


@pytest.mark.parametrize("agent", [Rainbow, NAF])
@pytest.mark.parametrize(("step", "value"), [(1, -9999), (50, 1e30)])
def test_outlying_observation_does_not_set_scale(agent, step, value):
    model = make_agent(agent, {"train_freq": 32}, observations={step: [value, 0]}).learn(192)
    assert 0.7 < model.q_net.normalizer.variance[0] < 3
    assert model.q_net_target.normalizer.variance.equal(model.q_net.normalizer.variance)


@pytest.mark.filterwarnings("ignore:The reward")
def test_run_with_outliers_resumes_exactly(tmp_path):
    # The checkpoint falls inside the recovery of a feature, and between the two occurrences of a large reward.
    observations = {step: [-9999 * (step == 5), 0] for step in range(100)}
    script = {"rewards": {20: 1e9, 180: 100, 250: 100}, "observations": observations}
    options = {"train_freq": 32, "buffer_size": 500}
    assert_resumes_exactly(lambda: make_agent(Rainbow, options, **script), tmp_path, total=448, every=192, crash=230)


@pytest.mark.parametrize("agent", [C51, NAF])
def test_first_terminal_reward_is_unclipped_until_different_terminal_reward(agent):
    env = ScriptedEnv(agent, reward=-1.0, rewards={40: 1e9}, episode_length=40)
    model = agent("MlpPolicy", env, n_steps=1, **SMALL_MODEL_OPTIONS | {"batch_size": 64})
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.learn(72)
    assert model._make_batch_source().sample_batch(2000)[0].rewards.max() == 1e9
    assert get_value_scale(model) > 1e7
    with pytest.warns(UserWarning, match=r"reward 1e\+09 is an outlier"):
        model.learn(24, reset_num_timesteps=False)
    assert model._make_batch_source().sample_batch(2000)[0].rewards.max() == 5
    assert get_value_scale(model) < 100

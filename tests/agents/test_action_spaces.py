import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from scipy.special import logsumexp
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_qext import DQN, BiasProbe, Rainbow, TabularQLearning
from sb3_qext.choices import Choices
from sb3_qext.learning.distributions import Scalar
from sb3_qext.networks.layouts import BranchingLayout
from tests.agents.test_analytic_values import FAST_TRAINING_OPTIONS, SHORT_RUN_OPTIONS
from tests.tasks import reload_model

OPTIONS = SHORT_RUN_OPTIONS | {"gamma": 0.5}


class ChoiceRewardEnv(gym.Env):
    """One state that never ends, and a reward that is a function of the choices, counted from 0."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        return 0, float(self.reward(np.ravel(action - getattr(self.action_space, "start", 0)))), False, False, {}


def make_choice_reward_env(*arguments):
    return TimeLimit(ChoiceRewardEnv(*arguments), 5)


@pytest.mark.parametrize("agent", [DQN, TabularQLearning])
def test_enumerated_actions_learn_arbitrary_rewards(agent):
    rewards = np.array([[0.0, 0.9, 0.2], [0.5, 0.0, 1.0]])
    env = make_choice_reward_env(spaces.MultiDiscrete([2, 3], start=[-1, 10]), lambda action: rewards[*action])
    table = {"learning_rate": 0.5, "gamma": 0.5, "seed": 0}
    model = DQN("MlpPolicy", env, **OPTIONS) if agent is DQN else TabularQLearning("TabularPolicy", env, **table)
    model = reload_model(model.learn(300 if agent is DQN else 700))
    assert model.q_values(0) == pytest.approx(rewards.ravel() + 1, abs=0.02)
    assert model.predict(0, deterministic=True)[0].tolist() == [0, 12]


@pytest.mark.parametrize(
    "overrides",
    [
        {"double": True, "dueling": True},
        {"distribution": "quantile", "prioritized": True},
        # The others learn from random actions. A mixture of the branches' atoms fits only the actions that are taken.
        {"distribution": "categorical", "exploration_final_eps": 0.05, "exploration_fraction": 0.4, "buffer_size": 200},
    ],
    ids=str,
)
def test_branching_finds_optimal_action_in_large_space(overrides):
    optimal_action = np.array([1, 0, 4, 2, 3])
    env = make_choice_reward_env(
        spaces.MultiDiscrete([2, 4, 5, 5, 5]), lambda action: (action == optimal_action).mean()
    )
    step_count = 1000 if overrides.get("distribution") == "categorical" else 350
    model = reload_model(DQN("MlpPolicy", env, **OPTIONS | overrides).learn(step_count))
    assert model.q_values(0).shape == (21,)
    assert model.predict(0, deterministic=True)[0].tolist() == optimal_action.tolist()
    # The categorical mixture underestimates: six seeds give 1.78 to 1.90.
    min_q_value = 1.75 if model.distribution == "categorical" else 1.92
    assert min_q_value <= BiasProbe(env, 1).measure(model).predicted_q <= 2.08


def test_branching_table_equals_enumerated_reference():
    choices, generator = Choices(spaces.MultiDiscrete([2, 4, 3])), th.Generator().manual_seed(0)
    outputs, masks = th.randn(1, 9, 1, generator=generator), np.array([[1, 1, 0, 1, 1, 0, 0, 1, 1]], bool)
    table = BranchingLayout(choices).make_table(outputs, Scalar(), None)
    table.apply_masks(th.tensor(masks))
    actions = choices.combinations[choices.get_legal_combinations(masks)[0]]
    values = outputs.flatten().numpy()[actions + choices.offsets].mean(axis=1)
    log_policy = table.q_values().log_softmax(dim=-1)
    assert len(actions) == 8
    assert table.greedy()[0].tolist() == actions[values.argmax()].tolist()
    for action, value in zip(th.tensor(actions)[:, None], values, strict=True):
        assert table.at(action).item() == pytest.approx(value)
        assert table.pick(log_policy, action).item() == pytest.approx(value - logsumexp(values), abs=1e-6)
    assert table.expected(log_policy.exp()).item() == pytest.approx(np.exp(values - logsumexp(values)) @ values, 1e-5)


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiBinary(3),
        spaces.MultiBinary(70),
        spaces.MultiBinary([2, 5]),
        spaces.MultiDiscrete([[2, 3], [4, 2]], np.uint8),
        spaces.MultiDiscrete([4], start=[-2]),
    ],
    ids=str,
)
def test_predict_returns_actions_in_action_space(space):
    options = {"learning_starts": 8, "batch_size": 4, "n_atoms": 5, "policy_kwargs": {"net_arch": [8]}}
    options |= {"train_freq": 4, "gradient_steps": 1, "compile": False}
    model = Rainbow("MlpPolicy", make_choice_reward_env(space, np.sum), **options).learn(16)
    for deterministic in (False, True):
        assert model.predict(0, deterministic=deterministic)[0] in space
        assert model.predict(np.zeros(2, int), deterministic=deterministic)[0].shape == (2, *space.shape)


def test_enumerating_oversized_action_space_raises():
    env = make_choice_reward_env(spaces.MultiBinary(70), np.sum)
    with pytest.raises(ValueError, match="omit `branching=False`"):
        DQN("MlpPolicy", env, branching=False)
    with pytest.raises(ValueError, match="`max_table_bytes` allows"):
        TabularQLearning("TabularPolicy", env)


@pytest.mark.parametrize(
    "overrides",
    [
        {"double": True, "dueling": True, "loss": "squared", "layer_norm": True, "normalize_observations": True},
        {"distribution": "categorical", "noisy": True},
        {"distribution": "quantile", "munchausen": True},
        {"distribution": "implicit", "double": True},
    ],
    ids=str,
)
def test_hindsight_replay_solves_bit_flipping(overrides):
    env = BitFlippingEnv(4)
    options = FAST_TRAINING_OPTIONS | {"replay_buffer_class": HerReplayBuffer, "buffer_size": 1000, "batch_size": 64}
    options |= {"learning_rate": 2e-2, "n_atoms": 21, "n_quantiles": 4, "target_update_interval": 10}
    update_count = 450 if overrides.get("noisy") else 200
    model = DQN("MultiInputPolicy", env, learning_starts=400, **options | overrides).learn(400 + update_count)
    states = (np.arange(15)[:, None] >> np.arange(4) & 1).astype(np.int8)
    observations = {"observation": states, "achieved_goal": states, "desired_goal": np.ones_like(states)}
    assert not states[np.arange(15), model.predict(observations, deterministic=True)[0]].any()

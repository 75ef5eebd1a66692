"""The units of rewards and observations must not matter, and `q_values` must stay in the env's."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward

from sb3_qext import CEMDQN, DQN, NAF, QTOpt, Rainbow, recipe
from sb3_qext.networks.normalizer import ImageStandardizer
from tests.agents.test_analytic_values import FAST_TRAINING_OPTIONS, assert_values
from tests.tasks import Corridor, Counter, Slider, make_corridor, reload_model, save_to_memory

SMALL_MODEL_OPTIONS = {
    "seed": 0,
    "learning_starts": 40,
    "batch_size": 16,
    "compile": False,
    "policy_kwargs": {"net_arch": [16, 16]},
}
CLASSIC_CONTROL_OPTIONS = recipe("classic_control") | SMALL_MODEL_OPTIONS | {"n_quantiles": 5}
AGENTS = {
    "huber": (DQN, CLASSIC_CONTROL_OPTIONS | {"loss": "huber", "prioritized": True, "dueling": True, "noisy": True}),
    "munchausen": (DQN, CLASSIC_CONTROL_OPTIONS | {"munchausen": True}),
    "quantile": (DQN, CLASSIC_CONTROL_OPTIONS | {"distribution": "quantile", "n_steps": 3}),
    "implicit": (DQN, CLASSIC_CONTROL_OPTIONS | {"distribution": "implicit"}),
    "rainbow": (Rainbow, SMALL_MODEL_OPTIONS),
    "naf": (NAF, SMALL_MODEL_OPTIONS),
    "cem": (CEMDQN, SMALL_MODEL_OPTIONS),
    "qt_opt": (QTOpt, SMALL_MODEL_OPTIONS),
}


def train_agent(name, reward_scale=1.0, feature_scales=1.0, shift=0.0):
    """Return a model, and a function that gives its Q-values on the same few states, whatever their units."""
    agent, settings = AGENTS[name]
    is_discrete = issubclass(agent, DQN)
    env = TransformReward(gym.make("CartPole-v1") if is_discrete else Slider(), lambda reward: reward * reward_scale)
    shape = env.observation_space.shape

    def convert_units(observation):
        return observation.astype(np.float64) * np.resize(feature_scales, shape) + shift

    env = TransformObservation(env, convert_units, spaces.Box(-np.inf, np.inf, shape, np.float64))
    states, actions = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 6, *shape))
    arguments = [convert_units(states)] if is_discrete else [convert_units(states), 10 * actions]
    return agent("MlpPolicy", env, **settings).learn(80 if is_discrete else 50), lambda m: m.q_values(*arguments)


@pytest.mark.parametrize(("name", "scale"), list(zip(AGENTS, itertools.cycle([1000, 0.001]))))
def test_q_values_are_invariant_to_units_and_reward_scale(name, scale):
    model, compute_q_values = train_agent(name)
    expected = compute_q_values(model)
    if model.q_net.reward_unit is not None:
        model.q_net.set_reward_scale(30 * model.q_net.reward_unit.size.item())
        assert compute_q_values(model) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    other, compute_q_values = train_agent(name, scale, feature_scales=[1e4, 1e-3], shift=-300)
    # Adam magnifies the rounding in a gradient that is close to zero.
    tolerance = 0.02 * float(np.abs(expected).max())
    assert compute_q_values(reload_model(other)) / scale == pytest.approx(expected, abs=tolerance)


def test_reward_scale_tracks_root_mean_square_in_all_networks():
    model, sampled_rewards = DQN("MlpPolicy", Counter(), normalize_rewards=True, **SMALL_MODEL_OPTIONS), []

    def record_draw(*arguments, original_draw=model.replay_buffer.draw):
        batch, indices = original_draw(*arguments)
        sampled_rewards.extend(batch.rewards.tolist())
        return batch, indices

    model.replay_buffer.draw = record_draw
    model.learn(200)
    expected = np.sqrt(np.mean(np.square(sampled_rewards)))
    assert expected / 1.1 <= model.q_net.reward_unit.size == model.q_net_target.reward_unit.size <= expected
    assert reload_model(model).q_net.reward_unit.size == model.q_net.reward_unit.size


def test_late_first_reward_sets_reward_scale():
    def compute_q_values(scale):
        env = TransformReward(Counter(), lambda reward: scale * (reward > 70))
        return DQN("MlpPolicy", env, **CLASSIC_CONTROL_OPTIONS).learn(120).q_values(np.array([[5.0], [90.0]])) / scale

    assert compute_q_values(2.0**-20) == pytest.approx(compute_q_values(2.0**20), rel=1e-5)


def test_weights_without_reward_scale_keep_q_values():
    source, model = (
        NAF("MlpPolicy", Slider(), normalize_rewards=normalize, **SMALL_MODEL_OPTIONS).learn(50)
        for normalize in (False, True)
    )
    model.set_parameters(save_to_memory(source.save))
    assert model.q_values([0.1, 0.2], [0.3, 0.4]) == source.q_values([0.1, 0.2], [0.3, 0.4])


def test_loaded_buffer_sets_reward_scale():
    source = DQN("MlpPolicy", TransformReward(Counter(), lambda _: -500.0), **SMALL_MODEL_OPTIONS).learn(40)
    model = DQN("MlpPolicy", Counter(), normalize_rewards=True, **SMALL_MODEL_OPTIONS).learn(0)
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer))
    model.train(1, 16)
    assert model.q_net.reward_unit.size == 500


@pytest.mark.parametrize("scale", [1000, 0.001])
def test_optimal_q_values_are_learned_in_env_units(scale):
    model = DQN("MlpPolicy", make_corridor(scale=scale), normalize_rewards=True, **FAST_TRAINING_OPTIONS).learn(500)
    assert_values(model, Corridor(scale).compute_fixed_point(), 0.015 * scale)
    assert model.logger.name_to_value["train/q_mean"] == pytest.approx(0.7 * scale, rel=0.2)


def test_image_standardizer_subtracts_mean_and_shares_scale():
    standardizer = ImageStandardizer((1, 1, 2))
    standardizer.update_statistics(np.array([[[[100, 10]]], [[[100, 18]]]], np.uint8))
    # The means are 100 and 14, and the variances 0 and 16.
    result = standardizer(th.tensor([[[[104, 10]]]], dtype=th.uint8))
    assert result.flatten().tolist() == pytest.approx([4 / 8**0.5, -4 / 8**0.5])


@pytest.mark.parametrize(("kind", "policy"), [("image", "CnnPolicy"), ("dict", "MultiInputPolicy")])
def test_standardized_images_are_not_rescaled(kind, policy):
    model = DQN(policy, Counter(kind, limit=9), normalize_observations="all", **SMALL_MODEL_OPTIONS).learn(48)
    recorded_inputs = []
    first = next(layer for layer in model.q_net.modules() if isinstance(layer, th.nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: recorded_inputs.append(inputs[0]))
    model.q_net(model.replay_buffer.gather(np.arange(45)).observations)
    assert (recorded_inputs[0].mean().item(), recorded_inputs[0].std().item()) == pytest.approx((0, 1), abs=0.1)

"""`predict_quantiles`, and sb3-contrib's `quantile_net`."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch as th
from gymnasium import spaces

from sb3_qext import C51, DQN, IQN, QRDQN
from tests.tasks import Counter, save_to_memory


def set_outputs(model, outputs):
    """Make the network return ``outputs``, ``[actions, K]``, for every observation."""
    with th.no_grad():
        model.q_net.q_net[-1].weight.zero_()
        model.q_net.q_net[-1].bias.copy_(th.as_tensor(outputs).flatten())
    return model


def test_quantile_head_interpolates_sorted_quantiles_in_env_units():
    model = QRDQN("MlpPolicy", Counter(), n_quantiles=4, normalize_rewards=True)
    set_outputs(model, [[0, 1, 2, 6], [9, 3, 5, 7], [-1, -1, -1, -1]])
    model.q_net.reward_unit.size.fill_(10)
    # The four quantiles are at 1/8, 3/8, 5/8 and 7/8.
    levels = [0, 0.125, 0.5, 0.75, 1, 0.25]
    expected = [[0, 0, 15, 40, 60, 5], [30, 30, 60, 80, 90, 40], [-10] * 6]
    np.testing.assert_allclose(model.predict_quantiles([0.0], levels), expected)
    np.testing.assert_allclose(model.predict_quantiles(np.zeros((2, 1)), levels), [expected] * 2)
    assert model.quantile_net(th.zeros(1, 1))[0, :, 1].tolist() == [90, 30, 50, 70]


def test_categorical_head_inverts_cumulative_distribution():
    probabilities = th.tensor([[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0], [1, 0, 0, 0]])
    model = set_outputs(C51("MlpPolicy", Counter(), n_atoms=4, v_min=-10, v_max=20), probabilities.log().clamp(-999))
    quantiles = model.predict_quantiles([0.0], [0, 0.09, 0.11, 0.5, 0.61, 1])
    assert quantiles.tolist() == [[-10, -10, 0, 10, 20, 20], [0, 0, 0, 0, 10, 10], [-10] * 6]


@pytest.mark.parametrize("distribution", ["categorical", "quantile", "implicit"])
@pytest.mark.parametrize(("branching", "action_count"), [(False, 6), (True, 5)])
def test_quantiles_are_monotonic_and_average_to_q_values(distribution, branching, action_count):
    env = gym.wrappers.TransformAction(Counter(), lambda action: 0, spaces.MultiDiscrete([2, 3]))
    options = {"branching": branching, "dueling": True, "noisy": True, "v_min": -1, "v_max": 3, "n_quantiles": 8}
    model = DQN("MlpPolicy", env, distribution=distribution, seed=0, **options)
    quantiles = model.predict_quantiles([[1.0], [5.0]], (np.arange(6400) + 0.5) / 6400)
    assert quantiles.shape == (2, action_count, 6400)
    assert (np.diff(quantiles) >= -1e-7).all()
    np.testing.assert_allclose(quantiles.mean(axis=2), model.q_values([[1.0], [5.0]]), atol=1e-3)


def test_implicit_head_learns_uniform_reward_quantiles():
    options = {"huber_delta": 0.01, "n_quantiles": 16, "policy_kwargs": {"net_arch": [16]}, "buffer_size": 100}
    model = IQN("MlpPolicy", Counter(), 0.01, seed=0, **options)
    for reward in np.linspace(0, 2, 100):
        model.replay_buffer.add([1.0], [1.0], 0, reward, True, [{}])
    model.train(200, 64)
    assert model.predict_quantiles([1.0], [0.1, 0.5, 0.9])[0] == pytest.approx([0.2, 1, 1.8], abs=0.15)


@pytest.mark.parametrize("levels", [[5, 95], [-0.1], [np.nan], [[0.5]], "median", None], ids=repr)
def test_predict_quantiles_rejects_invalid_levels(levels):
    with pytest.raises(ValueError, match="`quantile_levels` must be"):
        QRDQN("MlpPolicy", Counter()).predict_quantiles([0.0], levels)


def test_predict_quantiles_rejects_scalar_head():
    model = DQN("MlpPolicy", Counter())
    with pytest.raises(ValueError, match="needs a distributional head"):
        model.predict_quantiles([0.0], [0.5])
    assert not hasattr(model, "quantile_net")
    assert not hasattr(model.policy, "quantile_net")


def test_quantile_net_matches_sb3_contrib(tmp_path):
    expected = sb3_contrib.QRDQN("MlpPolicy", Counter(), buffer_size=1, policy_kwargs={"n_quantiles": 5})
    with th.no_grad():
        expected.quantile_net_target.quantile_net[-1].bias += 1
    model, observations = QRDQN.load(save_to_memory(expected.save)), th.arange(4.0)[:, None]
    keys = list(model.policy.state_dict())
    for name in ("quantile_net", "quantile_net_target"):
        assert getattr(model, name) is getattr(model.policy, name)
        th.testing.assert_close(getattr(model, name)(observations), getattr(expected, name)(observations))
    assert list(model.policy.state_dict()) == keys
    assert list(model.quantile_net.parameters()) == list(model.q_net.parameters())
    assert model.quantile_net.features_extractor is model.q_net.features_extractor
    assert (model.policy.n_quantiles, model.quantile_net_target.training) == (5, False)
    model.quantile_net.save(tmp_path / "network")
    loaded = type(model.quantile_net).load(tmp_path / "network")
    np.testing.assert_array_equal(
        loaded.predict(observations.numpy())[0], expected.predict(observations.numpy(), deterministic=True)[0]
    )

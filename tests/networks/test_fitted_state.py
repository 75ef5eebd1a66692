"""The statistics that a network holds in addition to its weights: copying them, frozen layers, and single precision."""

import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TransformReward

from sb3_qext import C51, DQN, NAF, Rainbow
from sb3_qext.learning.distributions import compute_pairwise_quantile_huber
from sb3_qext.networks import normalizer
from tests.tasks import Counter, Slider

SMALL_MODEL_OPTIONS = {
    "seed": 0,
    "learning_starts": 8,
    "batch_size": 8,
    "compile": False,
    "policy_kwargs": {"net_arch": [8]},
}


@pytest.mark.parametrize(
    ("options", "omitted"),
    [
        ({"normalize_observations": True}, "observation statistics"),
        ({"normalize_rewards": True}, "reward scale"),
        ({"distribution": "categorical"}, "categorical support"),
    ],
)
@pytest.mark.parametrize("attribute", ["q_net", "policy"])
def test_load_from_vector_rejects_network_with_statistics(options, omitted, attribute):
    network = getattr(DQN("MlpPolicy", Counter(), **SMALL_MODEL_OPTIONS, **options), attribute)
    expected = network.parameters_to_vector()
    with pytest.raises(ValueError, match=f"{omitted}.*set_parameters"):
        network.load_from_vector(expected + 1)
    assert np.array_equal(network.parameters_to_vector(), expected)


def test_load_from_vector_copies_network_without_statistics():
    source, model = (
        DQN("MlpPolicy", Counter(), dueling=True, **SMALL_MODEL_OPTIONS | {"seed": seed}) for seed in (0, 1)
    )
    model.q_net.load_from_vector(source.q_net.parameters_to_vector())
    assert np.array_equal(model.q_values([3.0]), source.q_values([3.0]))


@pytest.mark.parametrize(
    ("agent", "options"), [(C51, {}), (Rainbow, {}), (DQN, {"normalize_rewards": True}), (NAF, {})]
)
def test_refit_leaves_frozen_output_layers_unchanged(agent, options):
    # The rewards grow, so the support and the reward scale both need a refit.
    env = Counter() if issubclass(agent, DQN) else TransformReward(Slider(), lambda _: model.num_timesteps)
    model = agent("MlpPolicy", env, **SMALL_MODEL_OPTIONS, **options)
    frozen = model.q_net.get_output_layers()[-1].requires_grad_(False)
    expected = th.nn.utils.parameters_to_vector(frozen.parameters())
    model.learn(40)
    assert th.nn.utils.parameters_to_vector(frozen.parameters()).equal(expected)


def test_support_of_frozen_head_covers_returns_and_stops_growing():
    env = TransformReward(Counter(), lambda _: 2.0)
    model = C51("MlpPolicy", env, gamma=0.5, train_freq=1, target_update_interval=1, **SMALL_MODEL_OPTIONS)
    model.q_net.get_output_layers()[0].requires_grad_(False)
    model.learn(150)
    # The return is 2 / (1 - 0.5).
    assert 4 <= model.q_net.distribution.atoms[-1] <= 4.401
    assert model.q_net_target.distribution.atoms.equal(model.q_net.distribution.atoms)


def test_pairwise_quantile_loss():
    loss = compute_pairwise_quantile_huber(
        th.tensor([[0.0, 2.0]]), th.tensor([[1.0, -4.0]]), th.tensor([[0.25, 0.75]]), delta=2.0
    )
    # The errors are 1, -4 and -1, -6, whose Huber losses divided by delta are 0.25, 3 and 0.25, 5.
    assert loss.item() == pytest.approx((0.25 * 0.25 + 0.75 * 3) / 2 + (0.25 * 0.25 + 0.25 * 5) / 2)


@pytest.mark.parametrize("standardizer_class", [normalizer.Standardizer, normalizer.ImageStandardizer])
def test_statistics_stay_on_cpu_for_device_without_float64(standardizer_class, monkeypatch):
    monkeypatch.setattr(normalizer, "supports_float64", lambda device: device.type == "cpu")
    standardizer = standardizer_class((1, 2, 2)).to("meta")
    assert {(tensor.device.type, tensor.dtype) for tensor in standardizer.buffers()} == {("cpu", th.float64)}
    result = standardizer(th.zeros(3, 1, 2, 2, device="meta"))
    assert (result.device.type, result.dtype) == ("meta", th.float32)

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from torch.testing import assert_close

import sb3_qext
from sb3_qext.networks.heads import FractionEmbedding, combine_dueling_streams
from sb3_qext.networks.layers import NoisyLinear, sample_noise
from sb3_qext.networks.normalizer import Standardizer
from tests.tasks import Counter, flatten_weights, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")

T = th.tensor


def test_dueling_streams_center_each_output_over_actions():
    assert combine_dueling_streams(T([[10.0, 20.0]]), T([[1.0, 0.0, 3.0, 8.0]])).tolist() == [[9, 16, 11, 24]]


def test_noisy_linear_adds_factorized_noise():
    class FixedRandomness:
        def normal(self, size):
            return T([4.0, -9.0, 0.0, 1.0, 0.25])

    layer = NoisyLinear(4, 1, sigma=0.5)
    inputs = T([[1.0, 1.0, 1.0, 1.0]])
    # σ is 0.25, the inputs' noise (2, -3, 0, 1) and the output's 0.5.
    added = layer(inputs, sample_noise([4, 1], FixedRandomness())) - layer(inputs)
    assert added.item() == pytest.approx(0.25 * 0.5 * (2 - 3 + 0 + 1) + 0.25 * 0.5)


def test_fraction_embedding_uses_cosine_features():
    embedding = FractionEmbedding(1)
    embedding.linear.weight.data = th.eye(64)[1:2]
    embedding.linear.bias.data.fill_(0.25)
    assert embedding(T([[4.0]]), T([[0.0, 0.25, 0.5]])).flatten().tolist() == pytest.approx([5, 1, 0], abs=1e-5)


def test_running_statistics_match_full_data():
    data = np.random.default_rng(0).normal([1e6, 0, 5], [2, 1e-4, 0], (100, 3))
    standardizer = Standardizer((3,))
    for chunk in np.split(data, [1, 10, 60]):
        standardizer.update_statistics(chunk)
    expected = (data - data.mean(0)) / [*data.std(0)[:2], 1]
    assert_close(standardizer(T(data)), T(expected).float())


@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        ("vector", sb3_qext.DuelingMlpPolicy),
        ("image", sb3_qext.DuelingCnnPolicy),
        ("dict", sb3_qext.DuelingMultiInputPolicy),
    ],
)
@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3_qext.DQN])
def test_dueling_policies_train_and_reload(algorithm, kind, policy, tmp_path):
    model = algorithm(
        policy, Counter(kind, limit=9), buffer_size=50, learning_starts=4, batch_size=4, policy_kwargs={"net_arch": [8]}
    )
    initial_weights = flatten_weights(model.q_net.q_net.value)
    model.learn(16)
    assert not flatten_weights(model.q_net.q_net.value).equal(initial_weights)

    observations = model.policy.obs_to_tensor(model.env.reset())[0]
    model.policy.save(tmp_path / "policy")
    model.q_net.save(tmp_path / "network")
    for network in (
        reload_model(model).q_net,
        policy.load(tmp_path / "policy").q_net,
        type(model.q_net).load(tmp_path / "network"),
    ):
        assert network(observations).equal(model.q_net(observations))


def test_image_streams_have_separate_noisy_dense_layers():
    head = sb3_qext.Rainbow("CnnPolicy", Counter("image"), buffer_size=1).q_net.q_net
    for stream in (head.value, head.advantage):
        assert (type(stream[0]), stream[0].in_features, stream[0].out_features) == (NoisyLinear, 64, 512)


def test_value_and_advantages_match_dueling_streams():
    model = sb3_qext.DuelingDQN("MlpPolicy", Counter())
    value, advantages = model.value_and_advantages(np.array([3.0]))
    head = model.q_net.q_net
    assert value == pytest.approx(head.value(head.shared(T([[3.0]]))).item(), abs=1e-6)
    assert value + advantages == pytest.approx(model.q_values(np.array([3.0])), abs=1e-6)
    with pytest.raises(ValueError, match="dueling=True"):
        sb3_qext.DQN("MlpPolicy", Counter()).value_and_advantages(np.array([3.0]))

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_qext import C51, DQN, IQN, Convolutions, MinAtarEnv, Rainbow, recipe
from sb3_qext.learning.augmentation import Augmentation
from sb3_qext.networks.layers import NoisyLinear
from sb3_qext.randomness import GeneratorRandomness
from sb3_qext.tensors import Batch
from tests.tasks import Counter, flatten_weights, reload_model, save_to_memory

pytestmark = pytest.mark.filterwarnings("ignore:This CPU has no bfloat16")
SMALL_MODEL_OPTIONS = {"learning_starts": 16, "batch_size": 8, "seed": 0, "compile": False}


def make_randomness(seed=0):
    return GeneratorRandomness(np.random.default_rng(seed), th.device("cpu"))


class BrightnessEnv(gym.Env):
    """An image is all dark (0) or all bright (1), and the action with that index has reward 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape, dtype, high):
        self.observation_space = spaces.Box(0, high, shape, dtype)
        self.images = np.stack([self.observation_space.low, self.observation_space.high])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.brightness = int(self.np_random.integers(2))
        return self.images[self.brightness], {}

    def step(self, action):
        return self.images[0], float(action == self.brightness), True, False, {}


@pytest.mark.parametrize(
    "image_format",
    [
        ((10, 10, 4), bool, 1),
        ((7, 7, 3), np.uint8, 255),
        ((3, 20, 30), np.uint8, 255),
        ((2, 2), np.float32, 1),
        ((20, 20), np.uint8, 255),
        ((36, 36, 3), np.float32, 1),
        ((2, 36, 36, 1), np.uint8, 255),
    ],
    ids=str,
)
def test_cnn_policy_learns_on_images_that_sb3_rejects(image_format):
    env = BrightnessEnv(*image_format)
    model = DQN(
        "CnnPolicy", env, learning_rate=2e-3, train_freq=1, exploration_final_eps=1.0, **SMALL_MODEL_OPTIONS
    ).learn(60)
    np.testing.assert_allclose(reload_model(model).q_values(env.images), np.eye(2), atol=0.2)


def test_convolutions_detect_channel_axis_and_scale_bytes():
    first, last = (Convolutions(spaces.Box(0, high, shape)) for shape, high in (((3, 8, 9), 1), ((8, 9, 3), 255)))
    last.load_state_dict(first.state_dict())
    images = th.rand(2, 3, 8, 9)
    th.testing.assert_close(last(255 * images.permute(0, 2, 3, 1)), first(images))


@pytest.mark.parametrize(
    ("space", "options", "channels"),
    [
        (spaces.MultiBinary((8, 8, 12)), {}, 12),
        (spaces.MultiBinary((12, 8, 8)), {}, 12),
        (spaces.Box(0, 1, (6, 7, 9)), {"channels": "last"}, 9),
        (spaces.Box(0, 1, (6, 7, 9)), {}, 6),
    ],
)
def test_convolutions_select_channel_axis_of_board(space, options, channels):
    assert Convolutions(space, **options).cnn[0].in_channels == channels


def test_minatar_uses_channels_last_and_same_network_for_all_presets():
    dqn, rainbow = (agent("CnnPolicy", MinAtarEnv("Seaquest"), **recipe("minatar")) for agent in (DQN, Rainbow))
    extractor, observations = dqn.q_net.features_extractor, th.rand(2, 10, 10, 10)
    assert extractor(observations).equal(extractor.cnn(observations.permute(0, 3, 1, 2)))
    assert dqn.policy.net_arch == rainbow.policy.net_arch == [128]


def test_small_image_in_dict_is_flattened():
    env = BrightnessEnv((7, 7, 3), np.uint8, 255)
    env = gym.wrappers.TransformObservation(env, lambda obs: {"view": obs}, spaces.Dict(view=env.observation_space))
    assert Rainbow("MultiInputPolicy", env, **SMALL_MODEL_OPTIONS).learn(20).q_net.features_dim == 7 * 7 * 3


@pytest.mark.parametrize(
    ("policy", "kind", "arguments", "message"),
    [
        ("CnnPolicy", "vector", {}, "use `MlpPolicy`"),
        ("MlpPolicy", "vector", {"augment": True}, "`augment` needs uint8 images"),
        ("CnnPolicy", "image", {"policy_kwargs": {"optimizer_class": "torch.optim.Adan"}}, "'torch.optim.Adan' failed"),
        (
            "CnnPolicy",
            "image",
            {
                "policy_kwargs": {
                    "features_extractor_class": "sb3_qext.Convolutions",
                    "features_extractor_kwargs": {"layers": [[8, 20, 10], [8, 3, 1]]},
                }
            },
            "3x3 convolution does not fit the 2x2",
        ),
    ],
)
def test_invalid_image_options_raise_value_error(policy, kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        DQN(policy, Counter(kind), **arguments)


def test_augmentation_is_edge_padded_crop_with_random_gain():
    image = th.randint(1, 256, (1, 2, 9, 11), dtype=th.uint8, generator=th.Generator().manual_seed(0))
    images, speeds = image.expand(1000, -1, -1, -1), th.ones(1000, 1)
    observations = {"screen": images, "speed": speeds}
    batch = Augmentation(("screen",))(Batch(observations, None, None, None, observations), make_randomness())
    padded = F.pad(image.float(), (4, 4, 4, 4), mode="replicate")[0]
    crops = th.stack([padded[:, y : y + 9, x : x + 11] for y in range(9) for x in range(9)])

    def find_crop_and_gain(augmented):
        ratios = (augmented[:, None] / crops).flatten(2)
        spread, crop = ratios.std(dim=2).min(dim=1)
        assert spread.max() < 1e-5
        return crop, ratios[th.arange(1000), crop, 0]

    crop, gain = find_crop_and_gain(batch.observations["screen"])
    next_crop, _ = find_crop_and_gain(batch.next_observations["screen"])
    assert len(crop.unique()) == 81
    assert (crop == next_crop).float().mean() < 0.05
    assert (gain.min(), gain.std(), gain.max()) == pytest.approx((0.9, 0.048, 1.1), abs=0.003)
    assert batch.observations["speed"] is speeds


def test_augmentation_changes_weights_but_not_stored_observations():
    plain, augmented = (
        DQN("CnnPolicy", Counter("image"), augment=augment, **SMALL_MODEL_OPTIONS).learn(24)
        for augment in (False, True)
    )
    assert not flatten_weights(plain.q_net).equal(flatten_weights(augmented.q_net))
    np.testing.assert_array_equal(plain.replay_buffer.observations[:24], augmented.replay_buffer.observations[:24])


@pytest.mark.parametrize("agent", [DQN, C51, IQN, Rainbow])
def test_bfloat16_applies_only_to_hidden_layers(agent):
    results, dtypes_by_precision = {}, {}
    for precision in ("float32", "bfloat16"):
        model = agent(
            "CnnPolicy",
            Counter("image"),
            precision=precision,
            v_min=0,
            v_max=99,
            policy_kwargs={"net_arch": [32]},
            **SMALL_MODEL_OPTIONS,
        ).learn(16)
        dtypes_by_precision[precision] = dtypes = []
        for layer in (model.q_net.features_extractor, *model.q_net.get_output_layers()):
            layer.register_forward_hook(lambda layer, inputs, output, dtypes=dtypes: dtypes.append(output.dtype))
        results[precision] = model._get_learner().update(model.replay_buffer.draw(8)[0], make_randomness())
    float32_result, bfloat16_result = results.values()
    assert set(dtypes_by_precision["float32"]) == {th.float32}
    assert dtypes_by_precision["bfloat16"][:2] == [th.bfloat16, th.float32]
    assert {
        tensor.dtype
        for tensor in (
            bfloat16_result.loss,
            bfloat16_result.outputs,
            bfloat16_result.targets,
            *bfloat16_result.gradients,
        )
    } == {th.float32}
    assert bfloat16_result.loss.item() == pytest.approx(float32_result.loss.item(), rel=0.01)
    gradients = [
        th.cat([gradient.flatten() for gradient in result.gradients]).double()
        for result in (float32_result, bfloat16_result)
    ]
    assert 0.99 < F.cosine_similarity(*gradients, dim=0) < 1


def test_noisy_linear_output_is_independent_of_batch_size():
    layer, inputs, noise = NoisyLinear(300, 200, 0.5), th.randn(20, 300), [th.randn(300), th.randn(200)]
    th.testing.assert_close(layer(inputs[:2], iter(noise)), layer(inputs, iter(noise))[:2])


def test_rainbow_image_defaults_keep_explicit_arguments():
    for policy, kind, batch_size in [
        ("MlpPolicy", "vector", 128),
        ("CnnPolicy", "image", 32),
        ("MultiInputPolicy", "dict", 32),
    ]:
        model = Rainbow(policy, Counter(kind), buffer_size=50)
        for agent in (model, DQN.load(save_to_memory(model.save))):
            assert (agent.batch_size, agent.buffer_size) == (batch_size, 50)
            assert agent.normalize_observations == (True if kind == "vector" else "all")

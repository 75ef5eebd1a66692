"""The networks that the presets build by default, and the padding of images."""

import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces

from sb3_qext import DQN, QRDQN, Rainbow, recipe
from tests.agents.test_observation_spaces import SamplingEnv
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, flatten_weights, reload_model, save_to_memory


@pytest.mark.parametrize(("preset", "kind"), [(Rainbow, "vector"), (Rainbow, "image"), (QRDQN, "vector")])
def test_dqn_with_preset_defaults_equals_preset(preset, kind):
    parameters = list(inspect.signature(preset).parameters.values())[2:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    actual = DQN(POLICY_BY_OBSERVATION_KIND[kind], Counter(kind), **defaults | {"seed": 0})
    expected = preset(POLICY_BY_OBSERVATION_KIND[kind], Counter(kind), seed=0)
    assert flatten_weights(actual.policy).equal(flatten_weights(expected.policy))
    assert actual.policy.optimizer.defaults == expected.policy.optimizer.defaults
    assert all(getattr(actual, name, None) == getattr(expected, name, None) for name in defaults)
    assert all(
        "'auto'" in str(p.annotation) for p in parameters if p.default == "auto" and "str" not in str(p.annotation)
    )


def make_image_space(*shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (make_image_space(43, 43, 1), {}),
        (make_image_space(37, 64, 3), {"dueling": True}),
        (make_image_space(41, 38, dtype=np.float32), {}),
        (make_image_space(23, 18, 3), {}),
        (spaces.Dict(image=make_image_space(43, 37, 1), small=make_image_space(5, 5, 1)), {}),
    ],
    ids=["nature", "dueling", "float", "small", "dict"],
)
def test_padding_gives_every_pixel_a_gradient(space, options, tmp_path):
    is_dict = isinstance(space, spaces.Dict)
    options = options | {"policy_kwargs": {"activation_fn": th.nn.Tanh}, "learning_starts": 0, "batch_size": 2}
    model = DQN("MultiInputPolicy" if is_dict else "CnnPolicy", SamplingEnv(space), seed=0, **options).learn(4)
    reload_model(model).policy.save(tmp_path / "policy")
    network = type(model.policy).load(tmp_path / "policy").q_net
    shapes = {
        key: entry.shape
        for key, entry in (model.observation_space if is_dict else {None: model.observation_space}).items()
    }
    inputs = {key: (255 * th.rand(4, *shape)).requires_grad_() for key, shape in shapes.items()}
    network(inputs if is_dict else inputs[None]).sum().backward()
    assert all((images.grad.abs().sum(dim=0) > 0).all() for images in inputs.values())


def test_padding_is_off_for_sb3_models_recipes_and_fitting_sizes():
    env = SamplingEnv(make_image_space(43, 43, 1))
    sb3_model = sb3.DQN("CnnPolicy", env, buffer_size=1)
    unpadded = DQN("CnnPolicy", env, pad_images=False)
    unpadded.set_parameters(sb3_model.get_parameters())
    image = env.observation_space.sample()
    np.testing.assert_array_equal(DQN.load(save_to_memory(sb3_model.save)).q_values(image), unpadded.q_values(image))
    assert not DQN("CnnPolicy", SamplingEnv(make_image_space(44, 36, 1))).pad_images
    assert not DQN("MlpPolicy", env).pad_images
    der = DQN("CnnPolicy", SamplingEnv(make_image_space(4, 84, 84)), policy_kwargs=recipe("der")["policy_kwargs"])
    assert der.q_net.features_dim == 576
    with pytest.raises(ValueError, match="`pad_images` defines the saved network"):
        reload_model(unpadded, pad_images=True)

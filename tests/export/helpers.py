"""A random env, and the comparison of an agent with its export under onnxruntime."""

import gymnasium as gym
import numpy as np
import onnxruntime
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from sb3_qext import export_onnx

VECTOR = spaces.Box(-2, 5, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
OFFSET_ACTIONS = spaces.Discrete(3, start=-1)


class RandomEnv(gym.Env):
    """Random observations and rewards."""

    def __init__(self, observation_space=VECTOR, action_space=OFFSET_ACTIONS):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


def sample_observations(space, count=100):
    batches = batch_space(space, count)
    batches.seed(1)
    return batches.sample()


def randomize_weights(model):
    """Large weights of zero mean, so that the action depends on the observation."""
    generator = th.Generator().manual_seed(0)
    for name, parameter in model.policy.q_net.named_parameters():
        noise = th.randn(parameter.shape, generator=generator)
        if "from_action" in name:
            parameter.data = noise * 2
        elif parameter.ndim > 1:
            parameter.data = (noise - noise.mean(dim=tuple(range(1, noise.ndim)), keepdim=True)) / 4
        elif name.endswith("bias"):
            parameter.data = noise / 100
    return model


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def run_onnx(path, observations, output_index=0):
    if isinstance(observations, tuple):
        observations = {f"observation_{index}": array for index, array in enumerate(observations)}
    inputs = observations if isinstance(observations, dict) else {"observation": observations}
    return open_session(path).run(None, inputs)[output_index]


def select_first_row(observations):
    if isinstance(observations, dict):
        return {key: array[:1] for key, array in observations.items()}
    return tuple(array[:1] for array in observations) if isinstance(observations, tuple) else observations[:1]


def assert_onnx_actions(path, expected, observations):
    assert len(np.unique(expected, axis=0)) > 1, "the check needs a policy that distinguishes the observations"
    np.testing.assert_allclose(run_onnx(path, observations), expected, atol=1e-4, strict=True)
    np.testing.assert_allclose(run_onnx(path, select_first_row(observations)), expected[:1], atol=1e-4, strict=True)


def check_export(model, space, output_directory, **options):
    observations = sample_observations(space)
    path = export_onnx(model, output_directory / "policy", **options)
    assert_onnx_actions(path, model.predict(observations, deterministic=True)[0], observations)
    return path

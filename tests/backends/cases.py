"""Networks that a trace cannot represent, and changes that a callback can make to a traced one."""

import random

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

SMALL_SETTINGS = {"seed": 0, "learning_starts": 20, "buffer_size": 200, "batch_size": 8, "target_update_interval": 16}


class ScalingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 1)
        self.scale = 1.0

    def forward(self, observations):
        return observations * self.scale


class BranchingExtractor(ScalingExtractor):
    def forward(self, observations):
        return observations / 2 if observations.max() > 3 else observations


class PythonNoiseExtractor(ScalingExtractor):
    def forward(self, observations):
        return observations + random.random()


class NumpyNoiseExtractor(ScalingExtractor):
    generator = np.random.default_rng(0)

    def forward(self, observations):
        return observations + self.generator.normal()


class StatefulExtractor(ScalingExtractor):
    def forward(self, observations):
        self.scale *= 0.999
        return observations * self.scale


UNTRACEABLE_EXTRACTORS = [BranchingExtractor, PythonNoiseExtractor, NumpyNoiseExtractor, StatefulExtractor]


def add_hook(model):
    model.q_net.q_net[0].register_forward_hook(lambda layer, inputs, outputs: outputs + 1)


def replace_weights(model):
    for parameter in model.q_net.parameters():
        parameter.data = th.full_like(parameter, 0.1)


def clear_gradients(model):
    model.policy.optimizer.zero_grad()


def transpose_memory_layout(model):
    weight = model.q_net_target.q_net[2].weight
    weight.data = weight.data.t().contiguous().t()


def replace_layer(model):
    model.q_net.q_net[1] = th.nn.Tanh()


def assign_target_parameters(model):
    model.q_net_target.load_state_dict({name: 2 * x for name, x in model.q_net.state_dict().items()}, assign=True)


TENSOR_CHANGES = [add_hook, replace_weights, clear_gradients, transpose_memory_layout]
STRUCTURAL_CHANGES = [replace_layer, assign_target_parameters]

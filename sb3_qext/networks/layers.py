"""Noisy linear layers, and the MLP that passes them their noise."""

import math
from collections.abc import Iterable, Iterator

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_qext.backends.module_access import (
    call_module,
    declare_parameter,
    get_children,
    get_direct_parameters,
    is_autocast_enabled,
    is_hooked,
)
from sb3_qext.networks.config import NetworkConfig
from sb3_qext.randomness import Randomness

Noise = Iterator[th.Tensor] | None
"""The factorized noise of one forward pass: an input vector and an output vector for each noisy layer in order."""

# For a small batch and a large layer, a second matrix product is faster than materializing the noisy weights.
MAX_FACTORED_BATCH_SIZE, MIN_FACTORED_WEIGHT_COUNT = 8, 50_000


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorized Gaussian noise on its weights (Fortunato et al. 2018).

    ``weight`` and ``bias`` are the means. Torch initializes them in the paper's range, ``±1 / sqrt(in_features)``.
    """

    weight = declare_parameter()
    bias = declare_parameter()
    weight_sigma = declare_parameter()
    bias_sigma = declare_parameter()

    def __init__(self, in_features: int, out_features: int, sigma: float) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma / math.sqrt(in_features)))

    def forward(self, inputs: th.Tensor, noise: Noise = None) -> th.Tensor:
        if noise is None:
            return F.linear(inputs, self.weight, self.bias)
        input_noise, output_noise = next(noise), next(noise)
        if (
            inputs.shape[0] > MAX_FACTORED_BATCH_SIZE
            or inputs.ndim > 2
            or self.weight.numel() < MIN_FACTORED_WEIGHT_COUNT
        ):
            weight = th.addcmul(self.weight, self.weight_sigma, th.outer(output_noise, input_noise))
            return F.linear(inputs, weight, th.addcmul(self.bias, self.bias_sigma, output_noise))
        deviations = F.linear(inputs * input_noise, self.weight_sigma, self.bias_sigma)
        return th.addcmul(F.linear(inputs, self.weight, self.bias), deviations, output_noise)


def sample_noise(sizes: list[int], randomness: Randomness | None) -> Noise:
    """Sample vectors of the given ``sizes`` in one call, as ``sign(x) * sqrt(|x|)`` of standard normal ``x``."""
    if randomness is None or not sizes:
        return None
    normal = randomness.normal(sum(sizes))
    return iter(normal.abs().sqrt().copysign(normal).split(sizes))


class MLP(nn.Sequential):
    """A sequence of layers whose forward pass takes the noise of its noisy layers."""

    def forward(self, inputs: th.Tensor, noise: Noise = None) -> th.Tensor:
        if is_autocast_enabled() and self and isinstance(self[-1], nn.Linear):
            # An output layer stays in float32: bfloat16's three digits cannot separate the values of two actions.
            hidden = _apply_layers(list(self)[:-1], inputs, noise)
            with th.autocast(inputs.device.type, enabled=False):
                return _apply_layers([self[-1]], hidden.float(), noise)
        return _apply_layers(get_children(self), inputs, noise)


def _apply_layers(layers: Iterable[nn.Module], inputs: th.Tensor, noise: Noise) -> th.Tensor:
    linear_output = None
    for layer in layers:
        layer_class = None if is_hooked(layer) else type(layer)
        # The two common layers are inlined, since for small tensors a Python call costs as much as their arithmetic.
        if layer_class is nn.Linear:
            parameters = get_direct_parameters(layer)
            inputs = linear_output = F.linear(inputs, parameters["weight"], parameters.get("bias"))
        elif layer_class is nn.ReLU:
            inputs = inputs.relu_() if inputs is linear_output else inputs.relu()
        else:
            inputs = call_module(layer, inputs, noise) if isinstance(layer, NoisyLinear) else layer(inputs)
    return inputs


def build_mlp(sizes: list[int], activation_fn: type[nn.Module], config: NetworkConfig, *, activate_last: bool) -> MLP:
    """Return linear layers with activations between them, indexed as those of SB3's ``create_mlp``.

    :param sizes: The width of the input and of each layer.
    :param activate_last: The last layer is a hidden layer, so the activation follows it too.
    """
    layers: list[nn.Module] = []
    for index in range(1, len(sizes)):
        in_features, out_features = sizes[index - 1], sizes[index]
        if config.noise_sigma is None:
            layers.append(nn.Linear(in_features, out_features))
        else:
            layers.append(NoisyLinear(in_features, out_features, config.noise_sigma))
        if activate_last or index < len(sizes) - 1:
            if config.layer_norm:
                layers.append(nn.LayerNorm(out_features))
            layers.append(activation_fn())
    return MLP(*layers)

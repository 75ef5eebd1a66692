"""The layers between a features extractor and the action values."""

import math

import torch as th
from torch import nn

from sb3_qext.backends.module_access import call_module, declare_submodule
from sb3_qext.networks.layers import MLP, Noise

N_COSINES = 64


class DuelingHead(nn.Module):
    """A state value plus advantages centered on their mean (Wang et al. 2016), for each of an action's K outputs."""

    shared = declare_submodule()
    value = declare_submodule()
    advantage = declare_submodule()

    def __init__(self, shared: MLP, value: MLP, advantage: MLP) -> None:
        super().__init__()
        self.shared = shared
        self.value = value
        self.advantage = advantage

    def forward(self, features: th.Tensor, noise: Noise = None) -> th.Tensor:
        """Return ``[..., actions * K]``, like an `MLP`."""
        hidden = call_module(self.shared, features, noise)
        return combine_dueling_streams(
            call_module(self.value, hidden, noise), call_module(self.advantage, hidden, noise)
        )


def combine_dueling_streams(value: th.Tensor, advantages: th.Tensor) -> th.Tensor:
    """Combine ``[..., K]`` and ``[..., actions * K]`` into ``[..., actions * K]``."""
    advantages = advantages.unflatten(-1, (-1, value.shape[-1]))
    return (value.unsqueeze(-2) + advantages - advantages.mean(dim=-2, keepdim=True)).flatten(-2)


class FractionEmbedding(nn.Module):
    """Conditions features on quantile fractions τ, as in implicit quantile networks (Dabney et al. 2018)."""

    frequencies: th.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(N_COSINES, width)
        self.register_buffer("frequencies", math.pi * th.arange(1, N_COSINES + 1), persistent=False)

    def forward(self, features: th.Tensor, fractions: th.Tensor) -> th.Tensor:
        """Map ``[batch, width]`` and ``[batch or 1, K]`` to ``[batch, K, width]``."""
        return features[:, None] * self.linear(th.cos(fractions[..., None] * self.frequencies)).relu()

"""Reads the return distribution that a network has learned."""

from typing import Any, cast

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_qext.files import AtomicSaveMixin
from sb3_qext.networks.q_network import QNetwork


def to_quantile_levels(quantile_levels: ArrayLike) -> th.Tensor:
    try:
        levels = np.array(quantile_levels, np.float64, ndmin=1)
    except TypeError, ValueError:
        levels = np.array([np.nan])
    if levels.ndim != 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"`quantile_levels` must be a sequence of numbers from 0 to 1, not {quantile_levels!r}.")
    return th.from_numpy(levels)


def compute_quantiles(network: QNetwork, observations: PyTorchObs, levels: th.Tensor) -> th.Tensor:
    """Return ``[batch, actions, levels]`` in the env's units, on the CPU."""
    distribution = network.distribution
    returns = distribution.decode(network.compute_action_values(observations).get_outputs())
    if distribution.bounded:
        return find_atom_quantiles(
            returns.cpu(), network.unscale_values(cast("nn.Module", distribution).get_buffer("atoms")).cpu(), levels
        )
    return interpolate_quantiles(network.unscale_values(returns).cpu(), levels)


def find_atom_quantiles(probabilities: th.Tensor, atoms: th.Tensor, levels: th.Tensor) -> th.Tensor:
    """Return for each level the lowest atom whose cumulative probability reaches it, from ``[..., atoms]``."""
    cumulative = probabilities.double().cumsum(dim=-1)
    # The float32 probabilities do not sum to exactly 1, and level 0 must not select an atom that has none.
    thresholds = levels.clamp(min=th.finfo(th.float64).tiny) * cumulative[..., -1:]
    return atoms[th.searchsorted(cumulative, thresholds).clamp(max=len(atoms) - 1)]


def interpolate_quantiles(values: th.Tensor, levels: th.Tensor) -> th.Tensor:
    """Interpolate K equally likely values ``[..., K]``, of which the i-th lowest is the quantile at (i + ½) / K."""
    # A network's quantiles can cross. Sorting leaves their distribution as it is.
    values, last_index = values.sort(dim=-1).values, values.shape[-1] - 1
    positions = (levels * (last_index + 1) - 0.5).clamp(0, last_index)
    lower, upper = values[..., positions.floor().long()], values[..., positions.ceil().long()]
    return lower.lerp(upper, positions.frac().to(values.dtype))


def check_has_quantiles(network: QNetwork) -> None:
    """Raise an AttributeError for other heads, so that ``hasattr(model, "quantile_net")`` is False for them."""
    if network.distribution.fractions(1, None) is None:
        raise AttributeError(
            '`quantile_net` needs `distribution="quantile"` or "implicit". For a categorical head, call '
            "`predict_quantiles`."
        )


class QuantileNetwork(AtomicSaveMixin, BasePolicy):
    """A Q-network with the interface of sb3-contrib's ``QuantileNetwork``. It shares that network's parameters."""

    def __init__(self, network: QNetwork) -> None:
        check_has_quantiles(network)
        super().__init__(network.observation_space, network.action_space, normalize_images=network.normalize_images)
        self.network = network
        self.features_dim, self.net_arch = network.features_dim, network.net_arch
        self.activation_fn = network.activation_fn
        self.n_quantiles = cast("th.Tensor", network.distribution.fractions(1, None)).shape[1]

    @property
    def features_extractor(self) -> BaseFeaturesExtractor:
        return self.network.features_extractor

    @features_extractor.setter
    def features_extractor(self, value: BaseFeaturesExtractor | None) -> None:
        """SB3's constructor assigns None."""

    @property
    def training(self) -> bool:
        return self.network.training

    @training.setter
    def training(self, mode: bool) -> None:
        """``train`` sets the mode of the wrapped network, as of any submodule."""

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        """Return ``[batch, n_quantiles, actions]`` in the env's units, without noise."""
        return self.network.unscale_values(self.network.compute_action_values(obs).get_outputs()).transpose(1, 2)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.network._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {"network": self.network}

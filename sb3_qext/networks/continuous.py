"""Networks for Box actions, which are flattened and scaled to [-1, 1]."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_qext.backends.module_access import call_module, declare_submodule
from sb3_qext.networks.action_values import CriticValues, QuadraticValues
from sb3_qext.networks.layers import MLP, sample_noise
from sb3_qext.networks.maximizers import Maximizer
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.randomness import GeneratorRandomness, Randomness

# Keeps the exponential finite. The curvature is at most e^20.
MAX_LOG_CURVATURE = 10.0
# Returns are tens of times as large as rewards, and with layer normalization only the last layer can supply that
# factor. In NAF, a value that converged slowly would also push the maximizer to a bound to fit low returns.
VALUE_GAIN = 20.0


class BoxNetwork(ValueNetwork):
    def forward(self, obs: PyTorchObs, actions: th.Tensor) -> th.Tensor:
        """Return the Q-values ``[batch]`` of scaled actions ``[batch, dimensions]``."""
        return self.unscale_values(self.compute_action_values(obs).at(actions).squeeze(1))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.compute_action_values(observation).greedy()

    def _shrink_output_layer(self) -> None:
        for parameter in self.q_net[-1].parameters():
            parameter.data *= 0.01


class QuadraticNetwork(BoxNetwork):
    """Normalized advantage functions (Gu et al. 2016): Q is quadratic in the action, so its maximum is an output."""

    def _build_head(self) -> None:
        n = self.n_dimensions = get_action_dim(self.action_space)
        self.q_net = self._build_mlp([self.features_dim, *self.net_arch, 1 + 2 * n + n * n * (n > 1)])
        self._shrink_output_layer()

    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> QuadraticValues:
        n = self.n_dimensions
        outputs = call_module(self.q_net, self._compute_features(obs), sample_noise(self._noise_sizes, randomness))
        value, maximizer, log_diagonal, off_diagonal = outputs.split([1, n, n, outputs.shape[1] - 1 - 2 * n], dim=1)
        factor = log_diagonal.clamp(max=MAX_LOG_CURVATURE).exp().diag_embed()
        if n > 1:
            factor = factor + off_diagonal.unflatten(1, (n, n)).tril(-1)
        # Like tanh, but its gradient does not vanish as quickly.
        return QuadraticValues(VALUE_GAIN * value, maximizer * (1 + maximizer.square()).rsqrt(), factor)

    def _multiply_outputs(self, factor: float) -> None:
        n, last_layer = self.n_dimensions, self.q_net[-1]
        for parameter in (last_layer.weight, last_layer.bias):
            parameter[0] *= factor
            parameter[1 + 2 * n :] *= math.sqrt(factor)
        last_layer.bias[1 + n : 1 + 2 * n] += math.log(factor) / 2


class CriticNetwork(BoxNetwork):
    """A critic Q(s, a), and a search for its maximum.

    The action is an input of the last two hidden layers. The layers before them run once per state, not per candidate.
    """

    trunk = declare_submodule()
    from_state = declare_submodule()
    from_action = declare_submodule()

    def __init__(self, *args: Any, maximizer: Maximizer, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.maximizer = maximizer

    def _build_head(self) -> None:
        if not self.net_arch:
            raise ValueError(
                f"A critic needs a hidden layer in `net_arch` to combine action and state, got {self.net_arch}."
            )
        trunk_sizes, joint_sizes = [self.features_dim, *self.net_arch[:-2]], self.net_arch[-2:]
        self.trunk = self._build_mlp(trunk_sizes, activate_last=True)
        # One linear layer on the concatenated state and action, split into two.
        self.from_state, *joint_layers = self._build_mlp([trunk_sizes[-1], *joint_sizes, 1])
        self.from_action = nn.Linear(get_action_dim(self.action_space), joint_sizes[0], bias=False)
        self.q_net = MLP(*joint_layers)
        self._shrink_output_layer()

    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> CriticValues:
        features = self._compute_features(obs)
        state = call_module(self.from_state, call_module(self.trunk, features)).unsqueeze(1)

        def evaluate_actions(actions: th.Tensor) -> th.Tensor:
            return VALUE_GAIN * call_module(self.q_net, state + call_module(self.from_action, actions)).squeeze(2)

        def search_maximum() -> th.Tensor:
            # A deterministic policy uses the same random numbers in every search.
            return self.maximizer(
                evaluate_actions, randomness or GeneratorRandomness(np.random.default_rng(0), state.device)
            )

        return CriticValues(evaluate_actions, search_maximum)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"maximizer": self.maximizer}

"""The result of a forward pass on a batch of states, for every kind of action space."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_qext.randomness import Randomness

MASKED_Q_VALUE = -1e20
"""The Q-value of an illegal action. It is finite, so that its product with a probability of 0 is 0."""


class OutputDistribution(Protocol):
    """The part of `ReturnDistribution` that a network uses. The network predicts its K outputs for each action."""

    n_outputs: int
    implicit: bool
    scalar: bool
    bounded: bool
    has_unit: bool

    def fractions(self, batch_size: int, randomness: Randomness | None) -> th.Tensor | None: ...

    def decode(self, outputs: th.Tensor) -> th.Tensor: ...

    def mean(self, returns: th.Tensor) -> th.Tensor: ...

    def pool(self, outputs: th.Tensor) -> th.Tensor: ...


class ActionValues(Protocol):
    """The values of a batch of states, as a function of the action."""

    @property
    def fractions(self) -> th.Tensor | None:
        """``[batch or 1, K]``: the quantile fraction of each output, if the outputs are quantiles."""

    def greedy(self) -> th.Tensor:
        """Return the best legal action of each state, ``[batch, action dimensions]``."""

    def at(self, actions: th.Tensor) -> th.Tensor:
        """Return the outputs ``[batch, K]`` for one action per state."""


class ActionValueFunction(Protocol):
    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> ActionValues:
        """Run a forward pass.

        :param randomness: The source of the noise and the quantile fractions. None makes the pass deterministic.
        :param masks: ``[batch, choices]``: the legal actions of a discrete space.
        """


def select_greedy_actions(
    network: ActionValueFunction, observations: PyTorchObs, masks: th.Tensor | None, randomness: Randomness | None
) -> th.Tensor:
    """Return the best legal action of each state as the replay buffer stores it, ``[batch, action dimensions]``."""
    return network.compute_action_values(observations, randomness, masks).greedy()


class ActionTable:
    """The outputs ``[batch, actions, K]`` for every action of a discrete space."""

    def __init__(
        self, outputs: th.Tensor, distribution: OutputDistribution, fractions: th.Tensor | None = None
    ) -> None:
        self._outputs = outputs
        self._distribution = distribution
        self.fractions = fractions
        self._masks: th.Tensor | None = None

    def apply_masks(self, masks: th.Tensor) -> None:
        """Exclude the illegal actions. This affects neither the dueling mean nor the mean of a distribution."""
        self._masks = masks

    def get_outputs(self) -> th.Tensor:
        return self._outputs

    def compute_unmasked_values(self) -> th.Tensor:
        """Return the expected return of every action, ``[batch, actions]``."""
        return self._distribution.mean(self._distribution.decode(self._outputs))

    def q_values(self) -> th.Tensor:
        """Return the expected returns, with the actions on the last axis and `MASKED_Q_VALUE` for illegal ones."""
        values = self.compute_unmasked_values()
        return values if self._masks is None else th.where(self._masks, values, MASKED_Q_VALUE)

    def greedy(self) -> th.Tensor:
        return self.q_values().argmax(1, True)

    def at(self, actions: th.Tensor) -> th.Tensor:
        indices = self._to_indices(actions).unsqueeze(2).expand(-1, 1, self._outputs.shape[2])
        return self._outputs.gather(1, indices).squeeze(1)

    def expected(self, policy: th.Tensor) -> th.Tensor:
        """Return the decoded returns ``[batch, K]`` under action probabilities with the shape of `q_values`."""
        return (policy.unsqueeze(2) * self._distribution.decode(self.get_outputs())).sum(dim=1)

    def pick(self, values: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return ``[batch]``: each action's entry of ``values``, which has the shape of `q_values`."""
        return values.gather(1, self._to_indices(actions)).squeeze(1)

    def _to_indices(self, actions: th.Tensor) -> th.Tensor:
        return actions.long()


class QTable(ActionTable):
    """Scalar Q-values ``[batch, actions]``: the case K = 1 without the reshaping, which is slow for small tensors."""

    def get_outputs(self) -> th.Tensor:
        return self._outputs.unsqueeze(2)

    def compute_unmasked_values(self) -> th.Tensor:
        return self._outputs

    def at(self, actions: th.Tensor) -> th.Tensor:
        return self._outputs.gather(1, actions.long())


@dataclass
class QuadraticValues:
    """``Q(a) = value - ½ (a - maximizer)ᵀ L Lᵀ (a - maximizer)``."""

    value: th.Tensor
    """``[batch, 1]``."""
    maximizer: th.Tensor
    """``[batch, D]``."""
    cholesky_factor: th.Tensor
    """L, ``[batch, D, D]``."""
    fractions: th.Tensor | None = None

    def greedy(self) -> th.Tensor:
        return self.maximizer

    def at(self, actions: th.Tensor) -> th.Tensor:
        transformed = ((actions - self.maximizer).unsqueeze(2) * self.cholesky_factor).sum(dim=1)
        return self.value - 0.5 * transformed.square().sum(dim=1, keepdim=True)


@dataclass
class CriticValues:
    """A critic that maps candidate actions ``[batch, N, D]`` to values ``[batch, N]``, and a search for its maximum."""

    critic: Callable[[th.Tensor], th.Tensor]
    search_maximum: Callable[[], th.Tensor]
    fractions: th.Tensor | None = None

    def greedy(self) -> th.Tensor:
        return self.search_maximum()

    def at(self, actions: th.Tensor) -> th.Tensor:
        return self.critic(actions.unsqueeze(1))

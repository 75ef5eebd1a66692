"""Strategies that estimate the return of the next state."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol, cast

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_qext.learning.categorical_returns import CategoricalReturns
from sb3_qext.learning.distributions import ReturnDistribution
from sb3_qext.networks.action_values import ActionTable, ActionValues
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.randomness import Randomness
from sb3_qext.tensors import Batch

type Returns = th.Tensor | CategoricalReturns
type BootstrapResult = tuple[th.Tensor, Returns] | tuple[th.Tensor, Returns, Mapping[str, th.Tensor]]


class Evaluate(Protocol):
    def __call__(self, observations: PyTorchObs, masks: th.Tensor | None = None) -> ActionValues:
        """Run one forward pass. The default ``masks`` are those of the batch's observations or next observations."""


def _evaluate(network: Evaluate, observations: PyTorchObs, masks: th.Tensor | None) -> ActionValues:
    return network(observations) if masks is None else network(observations, masks)


class Bootstrap(Protocol):
    def __call__(
        self, online: Evaluate, target: Evaluate, distribution: ReturnDistribution, batch: Batch
    ) -> BootstrapResult:
        """Return the rewards ``[batch]``, the returns of the next state ``[batch, K]``, and optionally metrics."""


@dataclass(frozen=True)
class Greedy:
    """The target network evaluates the best next action. The online one selects it if `double` (van Hasselt 2016)."""

    double: bool = False

    def __call__(
        self, online: Evaluate, target: Evaluate, distribution: ReturnDistribution, batch: Batch
    ) -> BootstrapResult:
        evaluator = _evaluate(target, batch.next_observations, batch.next_masks)
        selector = _evaluate(online, batch.next_observations, batch.next_masks) if self.double else evaluator
        return batch.rewards, distribution.decode(evaluator.at(selector.greedy()))


@dataclass(frozen=True)
class Munchausen:
    """Soft Q-learning with the action's own log-policy added to its reward (Vieillard et al. 2020).

    The policy is a softmax of the target network's expected returns, or of the online network's if `double`.
    """

    double: bool = False
    alpha: float = 0.9
    temperature: float = 0.03
    clip: float = -1.0

    def __call__(
        self, online: Evaluate, target: Evaluate, distribution: ReturnDistribution, batch: Batch
    ) -> BootstrapResult:
        evaluator = selector = cast("ActionTable", _evaluate(target, batch.next_observations, batch.next_masks))
        if self.double:
            selector = cast("ActionTable", _evaluate(online, batch.next_observations, batch.next_masks))
        next_log_policy = self._compute_log_policy(selector)
        next_policy = next_log_policy.exp()
        next_returns = evaluator.expected(next_policy)
        next_entropy = -(next_policy * next_log_policy).flatten(1).sum(dim=1)

        values = cast("ActionTable", _evaluate(online if self.double else target, batch.observations, batch.masks))
        bonus = (self.temperature * values.pick(self._compute_log_policy(values), batch.actions)).clamp(min=self.clip)
        return batch.rewards + self.alpha * bonus + batch.discounts * self.temperature * next_entropy, next_returns

    def _compute_log_policy(self, values: ActionTable) -> th.Tensor:
        return (values.q_values() / self.temperature).log_softmax(dim=-1)


class MinimumEnsemble(nn.ModuleList):
    """An ensemble of target networks: the first selects an action, and its value is the minimum of theirs (QT-Opt)."""

    def compute_action_values(self, observations: PyTorchObs, randomness: Randomness | None = None) -> ActionValues:
        members = [cast("ValueNetwork", network).compute_action_values(observations, randomness) for network in self]

        def compute_minimum(actions: th.Tensor) -> th.Tensor:
            return th.stack([values.at(actions) for values in members]).amin(dim=0)

        return cast("ActionValues", SimpleNamespace(greedy=members[0].greedy, at=compute_minimum))

"""The update that all network agents share: computes gradients from a batch, without changing the weights."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, cast

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_qext.backends.interface import TensorFunction
from sb3_qext.backends.module_access import declare_buffer, declare_submodule, get_direct_parameters
from sb3_qext.backends.user_code import TrainingMode, find_user_modules
from sb3_qext.learning.bootstrap import Bootstrap, Evaluate, MinimumEnsemble
from sb3_qext.learning.categorical_returns import CategoricalReturns, CategoricalView
from sb3_qext.learning.distributions import Categorical, ReturnDistribution, project_onto_atoms
from sb3_qext.networks.action_values import ActionTable, ActionValues
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.randomness import Randomness
from sb3_qext.tensors import Batch


class UpdateOptions(NamedTuple):
    bootstrap: Bootstrap
    transform: Callable[[Batch, Randomness], Batch] | None = None
    precision: str = "float32"


class Targets(NamedTuple):
    returns: th.Tensor
    """``[batch, K]``, decoded."""
    means: th.Tensor | None
    """``[2, batch]``, if the distribution is bounded: each target's mean before and after clipping."""
    metrics: Mapping[str, th.Tensor] | None


class UpdateResult(NamedTuple):
    gradients: tuple[th.Tensor, ...]
    loss: th.Tensor
    grad_norm: th.Tensor
    clip_divisor: th.Tensor
    """Dividing the gradients by this limits their norm to ``max_grad_norm``."""
    is_nonfinite: th.Tensor
    """1.0 if a squared target, the loss or a gradient is NaN or infinite, and otherwise 0.0."""
    outputs: th.Tensor
    """``[batch, K]``: the network's predictions for the actions taken."""
    targets: th.Tensor
    priorities: th.Tensor | None
    """``[batch]``, if the batch has importance weights."""
    target_means: th.Tensor | None
    metrics: Mapping[str, th.Tensor] | None


def compute_targets(
    bootstrap: Bootstrap, online: Evaluate, target: Evaluate, distribution: ReturnDistribution, batch: Batch
) -> Targets:
    """Apply the Bellman backup to the next state's returns, as ``bootstrap`` estimates them."""
    is_categorical = isinstance(distribution, Categorical)
    view = CategoricalView(distribution, distribution.atoms) if isinstance(distribution, Categorical) else distribution
    rewards, next_returns, *extras = bootstrap(online, target, cast("ReturnDistribution", view), batch)
    _check_shape("A bootstrap strategy's rewards", rewards.shape, batch.rewards.shape)
    _check_shape("A bootstrap strategy's returns", next_returns.shape, (len(rewards), distribution.n_outputs))
    if is_categorical != isinstance(next_returns, CategoricalReturns):
        raise TypeError(
            f"A bootstrap strategy's returns must have the type that `distribution.decode` returns for "
            f"{type(distribution).__name__}, got {type(next_returns).__name__}."
        )
    metrics = {name: value.float().mean() for name, value in extras[0].items()} if extras else None

    if isinstance(next_returns, CategoricalReturns):
        returns = _back_up_categorical(cast("Categorical", distribution), rewards, batch.discounts, next_returns)
        next_means = next_returns.compute_mean()
    else:
        returns = distribution.backup(rewards, batch.discounts, next_returns)
        if not distribution.bounded:
            return Targets(returns, None, metrics)
        next_means = distribution.mean(next_returns)
    return Targets(returns, th.stack([rewards + batch.discounts * next_means, distribution.mean(returns)]), metrics)


def _back_up_categorical(
    distribution: Categorical, rewards: th.Tensor, discounts: th.Tensor, next_returns: CategoricalReturns
) -> th.Tensor:
    if next_returns.values is distribution.atoms:
        return distribution.backup(rewards, discounts, next_returns.probabilities)
    values = ReturnDistribution.backup(distribution, rewards, discounts, next_returns.values)
    return project_onto_atoms(values, next_returns.probabilities, distribution.atoms)


def compute_loss(
    distribution: ReturnDistribution,
    outputs: th.Tensor,
    targets: th.Tensor,
    fractions: th.Tensor | None,
    weights: th.Tensor | None,
) -> tuple[th.Tensor, th.Tensor]:
    """Return the mean loss under the importance weights, and the unweighted losses ``[batch]``."""
    losses = distribution.loss(outputs, targets, fractions)
    _check_shape("A distribution's losses", losses.shape, outputs.shape[:1])
    return (losses if weights is None else losses * weights).mean(), losses


class Update(TensorFunction):
    online: ValueNetwork = declare_submodule()
    target: ValueNetwork | MinimumEnsemble = declare_submodule()
    max_grad_norm: th.Tensor = declare_buffer()
    """A tensor, so that it can change without a new trace."""

    def __init__(self, online: ValueNetwork, target: ValueNetwork | MinimumEnsemble, options: UpdateOptions) -> None:
        super().__init__()
        self.online = online
        self.target = target
        self.options = options
        device = next(online.parameters()).device
        self.register_buffer("max_grad_norm", th.tensor(math.inf, dtype=th.float32, device=device))
        self.training_mode = TrainingMode(online)
        self.has_user_code = bool(find_user_modules(self)) or not all(
            function.__module__.startswith("sb3_qext.")
            for function in (options.bootstrap, options.transform)
            if function
        )
        # Registered again here, so that `get_trained_parameters` returns the tensors that a tracer substitutes.
        for index, parameter in enumerate(parameter for parameter in online.parameters() if parameter.requires_grad):
            self.register_parameter(f"trained_{index}", parameter)

    def forward(self, batch: Batch, randomness: Randomness) -> UpdateResult:
        bootstrap, transform, _ = self.options
        distribution = cast("ReturnDistribution", self.online.distribution)
        if self.online.reward_unit is not None:
            batch = batch._replace(rewards=batch.rewards / self.online.reward_unit.size)
        if transform is not None:
            batch = transform(batch, randomness)
        online, target = (partial(self._evaluate, network, batch, randomness) for network in (self.online, self.target))

        with th.no_grad():
            targets = compute_targets(bootstrap, online, target, distribution, batch)
        with self.training_mode:
            values = online(batch.observations, batch.masks)
        outputs = values.at(batch.actions)
        loss, losses = compute_loss(distribution, outputs, targets.returns, values.fractions, batch.weights)
        gradients = th.autograd.grad(loss, self.get_trained_parameters(), materialize_grads=True)

        with th.no_grad():
            grad_norm = th.linalg.vector_norm(th.stack(th.foreach.norm(gradients)))
            clip_divisor = (grad_norm / self.max_grad_norm).clamp(min=1).float()
            checksum = loss + grad_norm
            if targets.means is not None:
                # Clipping leaves the loss finite for any target, so this overflows where a squared loss would.
                checksum = checksum + targets.means.square().sum()
            # A non-finite number minus itself is NaN. `isfinite` would trace to twice as many operations.
            is_nonfinite = (checksum - checksum).nan_to_num(nan=1.0).float()
            priorities = None
            if batch.weights is not None:
                priorities = distribution.priorities(outputs, targets.returns, losses).detach()
        return UpdateResult(
            gradients,
            loss,
            grad_norm,
            clip_divisor,
            is_nonfinite,
            outputs,
            targets.returns,
            priorities,
            targets.means,
            targets.metrics,
        )

    def _evaluate(
        self,
        network: ValueNetwork | MinimumEnsemble,
        batch: Batch,
        randomness: Randomness,
        observations: PyTorchObs,
        masks: th.Tensor | None = None,
    ) -> ActionValues:
        if self.options.precision == "float32":
            values = network.compute_action_values(observations, randomness)
        else:
            # Output layers disable autocast, so everything after them is float32.
            with th.autocast(batch.rewards.device.type, th.bfloat16, cache_enabled=False):
                values = network.compute_action_values(observations, randomness)
        # Applied here, so that no bootstrap strategy can omit them.
        if batch.masks is not None:
            cast("ActionTable", values).apply_masks(_get_default_masks(batch, observations) if masks is None else masks)
        if isinstance(distribution := self.online.distribution, Categorical):
            return cast("ActionValues", CategoricalView(cast("ActionTable", values), distribution.atoms))
        return values

    def get_trained_parameters(self) -> list[th.Tensor]:
        return list(get_direct_parameters(self).values())


def _get_default_masks(batch: Batch, observations: PyTorchObs) -> th.Tensor:
    if observations is not batch.observations and observations is not batch.next_observations:
        raise ValueError(
            "The env has action masks, and these are not the batch's own `observations` or `next_observations`. Pass "
            "their masks too, as in `target(observations, batch.next_masks)`."
        )
    return cast("th.Tensor", batch.next_masks if observations is batch.next_observations else batch.masks)


def _check_shape(subject: str, shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    """Broadcasting would silently mix the samples of a batch."""
    if shape != expected_shape:
        raise ValueError(
            f"{subject} must have the shape {list(expected_shape)}, with a row per sample, got {list(shape)}."
        )

"""Applies the update to the networks: clipping, the optimizer step and the target network's update."""

import math
from typing import NamedTuple, cast

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_qext.backends.guards import TraceGuards
from sb3_qext.backends.inductor import INDUCTOR
from sb3_qext.backends.interface import ArrayFunction, Backend, Forward
from sb3_qext.backends.module_access import declare_submodule, disable_autograd
from sb3_qext.backends.trees import Tree
from sb3_qext.learning.bootstrap import MinimumEnsemble
from sb3_qext.learning.distributions import get_atoms
from sb3_qext.learning.divergence import make_divergence_error
from sb3_qext.learning.optimizer import OptimizerStep
from sb3_qext.learning.update import Update, UpdateOptions, UpdateResult
from sb3_qext.networks.action_values import select_greedy_actions
from sb3_qext.networks.extractors import to_channels_last
from sb3_qext.networks.layers import NoisyLinear
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.randomness import Randomness
from sb3_qext.tensors import Batch, to_tensors

type ActionInputs = PyTorchObs | tuple[PyTorchObs, th.Tensor]
"""Observations, or a pair of them and their action masks."""
type Steps = tuple[Forward[Batch, UpdateResult], Forward[Tree[np.ndarray], np.ndarray]]


class ExampleInputs(NamedTuple):
    batch: Batch
    action_inputs: ActionInputs


class ActionSelector(ArrayFunction):
    """Selects the greedy action under the given noise."""

    network: ValueNetwork = declare_submodule()

    def __init__(self, network: ValueNetwork, has_user_code: bool = False) -> None:
        super().__init__()
        self.network = network
        self.has_user_code = has_user_code
        self._device = next(network.parameters()).device

    def forward_arrays(self, inputs: Tree[np.ndarray], randomness: Randomness | None) -> np.ndarray:
        return self.forward(to_tensors(inputs, self._device), randomness).cpu().numpy()

    def forward(self, inputs: ActionInputs, randomness: Randomness | None) -> th.Tensor:
        observations, masks = inputs if isinstance(inputs, tuple) else (inputs, None)
        with disable_autograd():
            return select_greedy_actions(self.network, observations, masks, randomness)


class Learner:
    """Has no state of its own: it is rebuilt from its arguments when a guard fails."""

    def __init__(
        self,
        online: ValueNetwork,
        target: ValueNetwork,
        optimizer: th.optim.Optimizer,
        options: UpdateOptions,
        *lagged_targets: ValueNetwork,
        is_fusion_enabled: bool = True,
    ) -> None:
        self.online = online
        self.update = Update(online, MinimumEnsemble([target, *lagged_targets]) if lagged_targets else target, options)
        self.guards = TraceGuards((online, target, *lagged_targets), optimizer)
        self._action_selector = ActionSelector(online, bool(self.guards.user_modules))
        self.act: Forward[Tree[np.ndarray], np.ndarray] = self._action_selector.forward_arrays
        self._run_update: Forward[Batch, UpdateResult] = self.update.forward
        self._step_optimizer = OptimizerStep(optimizer, self.update.get_trained_parameters(), is_fusion_enabled)
        self._parameters: list[th.Tensor] = list(online.parameters())
        self.device = self._parameters[0].device
        self._uses_channels_last = online.accepts_channels_last and self.device.type == "cpu"
        self._target_parameters: list[th.Tensor] = list(target.parameters())
        self._buffer_pairs = list(zip(target.buffers(), online.buffers(), strict=True))
        self.backend: Backend | None = None
        """None means eager execution."""
        self.backend_errors: dict[Backend, str] = {}
        self._max_grad_norm: float | None = None
        self.loss = self.grad_norm = math.nan
        """The loss and the gradient norm of the last batch."""
        # Only a layer with a training mode, such as batch norm, writes to its buffers in a forward pass.
        self._mutable_buffers = list(online.buffers()) if self.update.training_mode.is_needed else []

    def build_steps(self, backend: Backend, examples: ExampleInputs) -> Steps:
        """Build the update and the action selection for inputs like ``examples``."""
        return (
            backend.build_step(self.update, self._convert_layout(examples.batch)),
            backend.build_array_step(self._action_selector, examples.action_inputs),
        )

    def set_backend(self, backend: Backend, steps: Steps) -> None:
        self.backend, (self._run_update, self.act) = backend, steps

    @property
    def is_compiled(self) -> bool:
        return self.backend is INDUCTOR

    @property
    def is_exactly_traceable(self) -> bool:
        """Whether a trace is guaranteed to equal eager execution, also after a callback has changed something."""
        return not (self.update.has_user_code or self.update.training_mode.is_needed)

    def step(self, batch: Batch, randomness: Randomness, max_grad_norm: float | None) -> UpdateResult:
        """The training step: targets, loss, gradients, clipping, the optimizer step and the new priorities.

        With plain Adam it reads no tensor on the host, so a GPU runs it asynchronously. A non-finite loss skips the
        optimizer step, and `check_result` then raises. A later call may overwrite the result.
        """
        if max_grad_norm != self._max_grad_norm:
            self._max_grad_norm = max_grad_norm
            self.update.max_grad_norm.fill_(math.inf if max_grad_norm is None else max_grad_norm)
        self._buffer_backups = self._mutable_buffers and [buffer.clone() for buffer in self._mutable_buffers]
        result = self._run_update(self._convert_layout(batch), randomness)
        divisor = None if max_grad_norm is None else result.clip_divisor
        self._step_optimizer(result.gradients, divisor, result.is_nonfinite)
        return result

    def check_result(self, result: UpdateResult, batch: Batch) -> None:
        """Read `loss` and `grad_norm` of the last step. Raise, with the network as it was, if the step was skipped."""
        self.loss, self.grad_norm = loss, grad_norm = result.loss.item(), result.grad_norm.item()
        if result.is_nonfinite:
            for buffer, backup in zip(self._mutable_buffers, self._buffer_backups, strict=True):
                buffer.copy_(backup)
            symptom = f"the loss is {loss} and the gradient norm {grad_norm}"
            raise make_divergence_error("a target overflows" if math.isfinite(loss + grad_norm) else symptom, batch)

    def _convert_layout(self, batch: Batch) -> Batch:
        """Outside the update, since Inductor's loops for this conversion take several times as long."""
        if not self._uses_channels_last:
            return batch
        observations, next_observations = (
            to_channels_last(cast("th.Tensor", images)).float()
            for images in (batch.observations, batch.next_observations)
        )
        return batch._replace(observations=observations, next_observations=next_observations)

    @th.no_grad()
    def compute_diagnostics(self, result: UpdateResult) -> dict[str, float]:
        """Metrics for the log. Computing them at every update would add a tenth to a small update's time."""
        distribution = self.online.distribution
        q_values = distribution.mean(distribution.decode(result.outputs))
        metrics = {"q_mean": q_values.mean(), "td_error": (distribution.mean(result.targets) - q_values).abs().mean()}
        if self.online.reward_unit is not None:
            metrics = {name: self.online.unscale_values(value) for name, value in metrics.items()}
        if sigmas := [layer.weight_sigma for layer in self.online.modules() if isinstance(layer, NoisyLinear)]:
            metrics["noise_scale"] = th.stack([sigma.abs().sum() for sigma in sigmas]).sum() / sum(
                map(th.numel, sigmas)
            )
        if distribution.bounded:
            metrics["support_min"], metrics["support_max"] = get_atoms(distribution).aminmax()
        return {name: value.item() for name, value in {**metrics, **(result.metrics or {})}.items()}

    @th.no_grad()
    def update_target(self, tau: float) -> None:
        """Move the target's parameters by ``tau``, and copy buffers such as batch-norm statistics."""
        if tau == 1:
            th.foreach.copy_(self._target_parameters, self._parameters)
        else:
            th.foreach.lerp_(self._target_parameters, self._parameters, tau)
        for target_buffer, online_buffer in self._buffer_pairs:
            target_buffer.copy_(online_buffer)

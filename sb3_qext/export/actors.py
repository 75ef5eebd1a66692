"""The deterministic ``predict`` of each agent family, as a torch module from observations to the env's actions."""

import copy
import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_qext.agents.core.policies import QPolicy
from sb3_qext.agents.fitted.policies import FittedQPolicy
from sb3_qext.agents.tabular.table import TabularPolicy
from sb3_qext.envs.observation_masks import ObservationMask
from sb3_qext.export.inputs import ObservationInput
from sb3_qext.export.validity import MaskCheck, ObservationCheck, get_invalid_action
from sb3_qext.networks.maximizers import GradientAscent
from sb3_qext.tensors import ArrayTree


class Actor(nn.Module):
    """Selects actions for preprocessed observations."""

    allows_infinity = False
    """Whether an infinite observation is valid."""
    uses_autograd = False
    observation_mask: ObservationMask | None = None

    def select_actions(self, observations: ArrayTree, masks: th.Tensor | None) -> th.Tensor:
        raise NotImplementedError

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor) -> th.Tensor:
        """Return the result of the agent's ``q_values``. Only an agent with Box actions uses ``actions``."""
        raise NotImplementedError


class ExportedPolicy(nn.Module):
    """Takes a batch for each of ``inputs``, in order, and optionally the action masks as a last one."""

    invalid_action: th.Tensor

    def __init__(
        self, inputs: list[ObservationInput], actor: Actor, action_space: spaces.Space, include_q_values: bool
    ) -> None:
        super().__init__()
        self.inputs = cast(Sequence[ObservationInput], nn.ModuleList(inputs))
        self.actor = actor
        self.observation_checks = nn.ModuleList(
            ObservationCheck(entry.space, actor.allows_infinity) for entry in inputs
        )
        is_continuous = isinstance(action_space, spaces.Box)
        self.mask_check = None if is_continuous else MaskCheck(action_space)
        self.include_q_values = include_q_values
        invalid_action = th.from_numpy(get_invalid_action(action_space))
        self.action_dtype = invalid_action.dtype
        # ONNX Runtime's Where does not support every dtype.
        self.register_buffer("invalid_action", invalid_action.double() if is_continuous else invalid_action.long())

    def forward(self, batches: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        entries = {entry.key: entry(batch) for entry, batch in zip(self.inputs, batches, strict=False)}
        observations = entries.get(None, entries)
        masks = batches[-1] if len(batches) > len(self.inputs) else None
        actions = self.actor.select_actions(observations, masks)
        if masks is None and self.actor.observation_mask is not None:
            masks = self.actor.observation_mask.read(observations)
        outputs = (self._replace_invalid_rows(actions, batches, masks),)
        return (*outputs, self.actor.compute_q_values(observations, actions)) if self.include_q_values else outputs

    def _replace_invalid_rows(self, actions: th.Tensor, batches: list[th.Tensor], masks: th.Tensor | None) -> th.Tensor:
        checks = [check(batch) for check, batch in zip(self.observation_checks, batches, strict=False)]
        if masks is not None and self.mask_check is not None:
            checks.append(self.mask_check(actions, masks))
        is_valid, batch_size = functools.reduce(th.logical_and, checks), batches[0].shape[0]
        rows = actions.reshape(batch_size, -1).to(self.invalid_action.dtype)
        rows = th.where(is_valid[:, None], rows, self.invalid_action.flatten())
        return rows.to(self.action_dtype).reshape(batch_size, *self.invalid_action.shape)


class NetworkActor(Actor):
    def __init__(self, policy: QPolicy) -> None:
        super().__init__()
        # A copy, so that the model keeps its device and its training mode.
        self.policy = copy.deepcopy(policy).cpu()
        # SB3's own policies have no mask source.
        if isinstance(policy, QPolicy) and policy.mask_source is not None:
            self.observation_mask = policy.mask_source.observation_mask

    def select_actions(self, observations: ArrayTree, masks: th.Tensor | None) -> th.Tensor:
        # A subclass's `_predict` may have SB3's signature.
        return self.policy._predict(observations, True, *(() if masks is None else (masks,)))

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor) -> th.Tensor:
        return self.policy.q_net(observations)


class FittedNetworkActor(NetworkActor):
    policy: FittedQPolicy

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor) -> th.Tensor:
        return self.policy.compute_q_values(observations)


class ContinuousActor(NetworkActor):
    """Scales the actions as `BoxCodec` does."""

    low: th.Tensor
    high: th.Tensor

    def __init__(self, policy: QPolicy, space: spaces.Box) -> None:
        super().__init__(policy)
        self.uses_autograd = isinstance(policy.maximizer, GradientAscent)
        self.register_buffer("low", th.from_numpy(space.low.flatten().astype(np.float64)))
        self.register_buffer("high", th.from_numpy(space.high.flatten().astype(np.float64)))
        self.action_dtype = th.from_numpy(space.low).dtype

    def select_actions(self, observations: ArrayTree, masks: th.Tensor | None) -> th.Tensor:
        scaled_actions = super().select_actions(observations, None).double()
        actions = (self.high + self.low) / 2 + (self.high - self.low) / 2 * scaled_actions
        actions = actions if self.action_dtype.is_floating_point else actions.round()
        return actions.maximum(self.low).minimum(self.high).to(self.action_dtype)

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor) -> th.Tensor:
        radius = (self.high - self.low) / 2
        scaled_actions = (actions.double() - (self.high + self.low) / 2) / th.where(radius > 0, radius, 1.0)
        return self.policy.q_net(observations, scaled_actions.float())


class TabularActor(Actor):
    # An infinite value is in the outermost bin.
    allows_infinity = True
    values: th.Tensor
    env_actions: th.Tensor
    mask_columns: th.Tensor

    def __init__(self, policy: TabularPolicy) -> None:
        super().__init__()
        self.index, choices = policy.index, policy.codec.choices
        if policy.mask_source is not None:
            self.observation_mask = policy.mask_source.observation_mask
        self.register_buffer("values", th.tensor(policy.values.mean(axis=0)))
        self.register_buffer("env_actions", th.tensor(policy.codec.to_env(choices.combinations)))
        self.register_buffer("mask_columns", th.tensor(choices.combinations + choices.offsets))

    def select_actions(self, observations: ArrayTree, masks: th.Tensor | None) -> th.Tensor:
        values = self.compute_q_values(observations)
        if masks is None and self.observation_mask is not None:
            masks = self.observation_mask.read(observations)
        if masks is not None:
            values = th.where(masks[:, self.mask_columns].all(dim=2), values, -th.inf)
        return self.env_actions[values.argmax(dim=1)]

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor | None = None) -> th.Tensor:
        # The state index of a NaN can be any integer.
        return self.values[self.index.get_state_tensor(observations).clamp(0, len(self.values) - 1)]

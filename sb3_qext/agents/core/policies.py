"""Policies for discrete actions. SB3's own ``DQN`` accepts them too."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as sb3

from sb3_qext.agents.core.action_codecs import unbatch_action
from sb3_qext.agents.core.arguments import preset
from sb3_qext.agents.core.mask_source import MaskSource
from sb3_qext.backends.module_access import declare_submodule, disable_autograd
from sb3_qext.backends.user_code import find_user_modules
from sb3_qext.choices import Choices
from sb3_qext.envs.nested import flatten_nested_observation
from sb3_qext.files import AtomicSaveMixin
from sb3_qext.learning.distributions import ReturnDistribution, Scalar
from sb3_qext.networks.action_values import select_greedy_actions
from sb3_qext.networks.config import NetworkConfig
from sb3_qext.networks.extractor_selection import select_extractor
from sb3_qext.networks.q_network import QNetwork, ValueNetwork
from sb3_qext.networks.quantiles import QuantileNetwork
from sb3_qext.tensors import ArrayTree, Observations, get_batch_size, narrow_floats, to_tensors


class QPolicy(AtomicSaveMixin, sb3.DQNPolicy):
    """SB3's ``DQNPolicy`` and its arguments, with the network options, which the agents set from their settings.

    :param distribution: What the network predicts for each action; the expected return by default.
    :param mask_source: Where `predict` finds the action masks that it is not given.
    :param kwargs: SB3's arguments, and the fields of `NetworkConfig`, such as ``dueling`` and ``layer_norm``.
    """

    q_net: QNetwork = declare_submodule()
    q_net_target: QNetwork
    mask_source: MaskSource | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        features_extractor_class: type = sb3.FlattenExtractor,
        distribution: ReturnDistribution | None = None,
        mask_source: MaskSource | None = None,
        **kwargs: Any,
    ) -> None:
        self.mask_source = mask_source
        self.network_config = NetworkConfig.pop_from(kwargs)
        distribution = distribution or Scalar()
        # Not an attribute of its own, which would register it as a submodule. Each network has a copy.
        self._network_arguments = {"distribution": distribution}
        features_extractor_class = select_extractor(
            observation_space, features_extractor_class, kwargs, self.network_config, is_implicit=distribution.implicit
        )
        super().__init__(
            observation_space,
            action_space,  # type: ignore[arg-type]
            lr_schedule,
            features_extractor_class=features_extractor_class,
            **kwargs,
        )

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.action_space)

    @cached_property
    def quantile_net(self) -> QuantileNetwork:
        """``q_net`` with the outputs of sb3-contrib's ``QRDQNPolicy``. It is not a submodule, so it is saved once."""
        return QuantileNetwork(self.q_net)

    @cached_property
    def quantile_net_target(self) -> QuantileNetwork:
        return QuantileNetwork(self.q_net_target)

    @property
    def n_quantiles(self) -> int:
        return self.quantile_net.n_quantiles

    @cached_property
    def _disable_gradients(self) -> Callable[[], AbstractContextManager[object]]:
        """User code may keep a tensor for training, or compute gradients, which inference mode does not allow."""
        return th.no_grad if find_user_modules(self) else disable_autograd

    def make_q_net(self) -> QNetwork:
        arguments = self._update_features_extractor(self.net_args, features_extractor=None)
        arguments |= copy.deepcopy(self._network_arguments)
        return self._make_network(**arguments, config=self.network_config).to(self.device)  # type: ignore[return-value]

    def _make_network(self, **arguments: Any) -> ValueNetwork:
        return QNetwork(**arguments)

    @property
    def device(self) -> th.device:
        # SB3's property iterates over the modules.
        return self.optimizer.param_groups[0]["params"][0].device if "optimizer" in vars(self) else super().device

    def obs_to_tensor(self, observation: Observations) -> tuple[PyTorchObs, bool]:
        """As in SB3, whose checks are not needed for an array of the space's own shape."""
        if type(observation) is np.ndarray and observation.shape == self.observation_space.shape:
            return to_tensors(observation[None].copy(), self.device), False
        observation = flatten_nested_observation(observation, self.observation_space)
        return super().obs_to_tensor(narrow_floats(observation, self.device))

    def _predict(self, obs: PyTorchObs, deterministic: bool = True, action_masks: th.Tensor | None = None) -> th.Tensor:
        if action_masks is None and (source := self.mask_source) is not None and source.observation_mask is not None:
            action_masks = source.observation_mask.read(obs)
        actions, choices = select_greedy_actions(self.q_net, obs, action_masks, None), self.choices
        if choices.is_plain_discrete:
            return actions.squeeze_(1)
        actions = actions + th.as_tensor(choices.starts, device=actions.device)
        return actions.to(getattr(th, choices.space.dtype.name)).reshape(-1, *choices.shape)

    def predict(
        self,
        observation: ArrayTree,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the best action, among those that ``action_masks`` or else the ``mask_source`` allows."""
        if type(observation) is not np.ndarray:
            observation = flatten_nested_observation(observation, self.observation_space)
        if action_masks is None and self.mask_source is not None:
            action_masks = self.mask_source.find_masks(observation)
        # SB3 scales Box actions, and raises a specific error for a tuple.
        if self._squash_output or isinstance(observation, tuple):
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        tensors, is_batch = self.obs_to_tensor(observation)
        # A subclass's `_predict` may have SB3's signature.
        masks = {}
        if action_masks is not None:
            masks["action_masks"] = to_tensors(
                self.choices.convert_masks(action_masks, get_batch_size(tensors)), self.device
            )
        with self._disable_gradients():
            selected = self._predict(tensors, deterministic=deterministic, **masks)
        actions, shape = (selected if selected.is_cpu else selected.cpu()).numpy(), self.choices.shape
        return actions.reshape(-1, *shape) if is_batch else unbatch_action(actions, shape), state

    def load_from_vector(self, vector: np.ndarray) -> None:
        self.q_net.check_parameter_vector_support()
        super().load_from_vector(vector)

    def set_training_mode(self, mode: bool) -> None:
        # Iterating over the modules takes as long as a forward pass.
        if self.training != mode or self.q_net.training != mode:
            super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        options = self._network_arguments | asdict(self.network_config)
        if self.mask_source is not None:
            options["mask_source"] = self.mask_source
        return super()._get_constructor_parameters() | options


@preset(features_extractor_class=NatureCNN)
class CnnQPolicy(QPolicy):
    """`QPolicy` for images."""


@preset(features_extractor_class=CombinedExtractor)
class MultiInputQPolicy(QPolicy):
    """`QPolicy` for Dict observations."""


@preset(dueling=True)
class DuelingMlpPolicy(QPolicy):
    """A dueling network for vector observations."""


@preset(dueling=True)
class DuelingCnnPolicy(CnnQPolicy):
    """A dueling network for images."""


@preset(dueling=True)
class DuelingMultiInputPolicy(MultiInputQPolicy):
    """A dueling network for Dict observations."""


POLICY_BY_SB3_POLICY: dict[type, type[QPolicy]] = {
    sb3.MlpPolicy: QPolicy,
    sb3.CnnPolicy: CnnQPolicy,
    sb3.MultiInputPolicy: MultiInputQPolicy,
}
"""Saved models name SB3's classes, and so do not depend on sb3_qext's module paths."""

"""The policy of the agents for Box actions."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule

from sb3_qext.agents.core.action_codecs import BoxCodec
from sb3_qext.agents.core.policies import QPolicy
from sb3_qext.networks.continuous import CriticNetwork, QuadraticNetwork
from sb3_qext.networks.maximizers import Maximizer
from sb3_qext.networks.q_network import ValueNetwork


class ContinuousQPolicy(QPolicy):
    """Takes `QPolicy`'s arguments too.

    :param maximizer: The search over a critic; without one, the network is quadratic in the action.
    :param lagged_target: Keep a second target network, for clipped double targets.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        maximizer: Maximizer | None = None,
        lagged_target: bool = False,
        **kwargs: Any,
    ) -> None:
        self.maximizer = maximizer
        self.lagged_target = lagged_target
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self._squash_output = True
        self._codec = BoxCodec(action_space)
        if lagged_target:
            self.q_net_lagged = self.make_q_net().eval()
            self.q_net_lagged.load_state_dict(self.q_net.state_dict())

    def _make_network(self, **arguments: Any) -> ValueNetwork:
        if self.maximizer is None:
            return QuadraticNetwork(**arguments)
        return CriticNetwork(**arguments, maximizer=self.maximizer)

    def _predict(self, obs: PyTorchObs, deterministic: bool = True, action_masks: th.Tensor | None = None) -> th.Tensor:
        return self.q_net._predict(obs)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        return self._codec.to_env(scaled_action).reshape(scaled_action.shape)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self._codec.to_stored(action).reshape(action.shape)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {
            "maximizer": self.maximizer,
            "lagged_target": self.lagged_target,
        }

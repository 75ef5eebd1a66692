"""Q-learning for Box actions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.continuous_policy import ContinuousQPolicy
from sb3_qext.agents.core.action_codecs import BoxCodec
from sb3_qext.agents.core.algorithm import QLearningAlgorithm
from sb3_qext.agents.core.arguments import preset, store_arguments
from sb3_qext.agents.core.configs import DistributionConfig, make_network_config
from sb3_qext.agents.core.exploration import GaussianExploration
from sb3_qext.agents.core.policy_arguments import make_policy_arguments
from sb3_qext.networks.maximizers import make_maximizer
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.tensors import Observations, get_batch_size, to_tensors

_EXTRACTOR_BY_POLICY: dict[type, type] = {
    sb3.dqn.MlpPolicy: FlattenExtractor,
    sb3.dqn.CnnPolicy: NatureCNN,
    sb3.dqn.MultiInputPolicy: CombinedExtractor,
}
_QUADRATIC_LEARNING_RATE = 4e-4


class ContinuousDQN(QLearningAlgorithm):
    """Q-learning for bounded Box actions, with no actor: the best action is searched for in the Q-function.

    Arguments that `DQN` has too mean the same here. ``"auto"`` selects the default below, except that the learning
    rate of a quadratic Q-function is `NAF`'s.

    :param maximizer: The search over a critic Q(s, a), or ``"quadratic"`` for a Q-function whose maximum is known.
    :param maximizer_kwargs: The sizes of the search, such as ``n_samples`` and ``n_rounds``.
    :param clipped_double: Evaluate the next action by the minimum of the target network and an older copy of it.
    :param lagged_update_interval: Updates between two synchronizations of that copy.
    :param exploration_noise: Standard deviation of the Gaussian noise on actions, as a fraction of half their range.
    :param action_noise: An SB3 ``ActionNoise``, in the same units, that replaces it in training.
    """

    family = "continuous"
    FROZEN_SETTINGS = (*QLearningAlgorithm.FROZEN_SETTINGS, "maximizer", "maximizer_kwargs", "clipped_double")
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = sb3.DQN.policy_aliases
    policy: ContinuousQPolicy
    _codec: BoxCodec

    @store_arguments
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | Literal["auto"] = 1e-3,
        buffer_size: int | Literal["auto"] = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int | Literal["auto"] = 128,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 3,
        *,
        maximizer: Literal["cem", "cma", "gradient", "random", "quadratic"] = "cem",
        maximizer_kwargs: dict[str, int] | None = None,
        double: bool = False,
        clipped_double: bool = False,
        lagged_update_interval: int = 100,
        prioritized: bool | Literal["rank"] = False,
        prioritized_alpha: float | None = None,
        prioritized_beta: float | None = None,
        prioritized_beta_steps: int | None = None,
        loss: Literal["huber", "squared"] = "squared",
        huber_delta: float = 1.0,
        max_grad_norm: float | None = 10,
        target_update_interval: int | Literal["auto"] = 1,
        target_update_unit: Literal["step", "update"] = "update",
        gradient_steps_per_env: bool = True,
        exploration_noise: float = 0.2,
        exploration_initial_eps: float = 0.0,
        exploration_final_eps: float = 0.0,
        exploration_fraction: float = 0.1,
        exploration_steps: int | None = None,
        final_learning_rate: float | None = 0.0,
        learning_rate_steps: int | None = None,
        layer_norm: bool = True,
        normalize_observations: bool | Literal["all", "auto"] = True,
        normalize_rewards: bool = True,
        pad_images: bool | Literal["auto"] = "auto",
        compile: bool | Literal["auto", "eager"] = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        pass

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        # The codec's error for an unbounded space names the fix, and SB3's assertion would precede it.
        BoxCodec(env.action_space)
        return QLearningAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _get_auto_values(self) -> Mapping[str, object]:
        overrides = {"learning_rate": _QUADRATIC_LEARNING_RATE} if self.maximizer == "quadratic" else {}
        return {**super()._get_auto_values(), **overrides}

    def _select_policy_defaults(self) -> dict[str, object]:
        # A search evaluates the last two layers for every candidate action, so they are narrow.
        return {"net_arch": [128, 128] if self.maximizer == "quadratic" else [128, 64, 64]}

    def _get_network_settings(self) -> dict[str, object]:
        is_quadratic = {'maximizer="quadratic"': self.maximizer == "quadratic"}
        return super()._get_network_settings() | is_quadratic | {"clipped_double": self.clipped_double}

    @property
    def _exploration(self) -> GaussianExploration:
        return GaussianExploration(self._codec, self.exploration_noise)

    def _build_policy(self) -> ContinuousQPolicy:
        self._codec = BoxCodec(self.action_space)
        self._check_action_noise()
        policy_class: type = self.policy_class
        arguments = make_policy_arguments(self.policy_kwargs, self.policy_defaults)
        arguments |= make_network_config(vars(self)).get_non_default_options()
        arguments["distribution"] = DistributionConfig.from_settings(vars(self)).make_distribution()
        if policy_class in _EXTRACTOR_BY_POLICY:
            arguments.setdefault("features_extractor_class", _EXTRACTOR_BY_POLICY[policy_class])
            policy_class = ContinuousQPolicy
        elif not issubclass(policy_class, ContinuousQPolicy):
            raise ValueError(f"`policy` must be one of {list(self.policy_aliases)} or a ContinuousQPolicy.")
        if self.maximizer != "quadratic":
            arguments["maximizer"] = make_maximizer(
                self.maximizer, self._codec.n_dimensions, **self.maximizer_kwargs or {}
            )
        elif self.maximizer_kwargs:
            raise ValueError("A quadratic Q-function needs no search: omit `maximizer_kwargs`.")
        return policy_class(
            self.observation_space, self.action_space, self.lr_schedule, lagged_target=self.clipped_double, **arguments
        )

    def _check_action_noise(self) -> None:
        if self.action_noise is None:
            return
        if not isinstance(self.action_noise, ActionNoise):
            raise ValueError("`action_noise` must be one of SB3's noises; for a number, use `exploration_noise`.")
        size = np.size(getattr(self.action_noise, "base_noise", self.action_noise)())
        if size != self._codec.n_dimensions:
            raise ValueError(
                f"`action_noise` has {size} dimensions, and must have the {self._codec.n_dimensions} of an action."
            )

    def _get_networks(self) -> tuple[ValueNetwork, ...]:
        return *super()._get_networks(), *([self.policy.q_net_lagged] if self.clipped_double else [])

    def _after_update(self) -> None:
        super()._after_update()
        if self.clipped_double and self._n_updates % self.lagged_update_interval == 0:
            self.policy.q_net_lagged.load_state_dict(self.q_net_target.state_dict())

    def q_values(self, observation: Observations, actions: np.ndarray) -> np.ndarray:
        """Return the value of each action, given in the env's units: one for each observation, or many for one."""
        actions, shape = np.asarray(actions), self.action_space.shape or ()
        if shape not in (actions.shape, actions.shape[1:]):
            raise ValueError(f"`actions` must have the shape {shape}, or be a batch of that, not {actions.shape}.")
        scaled = to_tensors(self._codec.to_stored(actions), self.device)
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        if is_batch and get_batch_size(tensors) != len(scaled):
            raise ValueError(f"There are {get_batch_size(tensors)} observations and {len(scaled)} actions.")
        with th.no_grad():
            values = self.q_net(tensors, scaled).cpu().numpy()
        return values if is_batch or actions.shape != shape else values[0]


@preset(maximizer="quadratic", learning_rate=_QUADRATIC_LEARNING_RATE, tau=0.005)
class NAF(ContinuousDQN):
    """Normalized advantage functions (Gu et al. 2016): a Q-function that is quadratic in the action."""


@preset(maximizer="cem")
class CEMDQN(ContinuousDQN):
    """`ContinuousDQN` that searches by the cross-entropy method."""


@preset(maximizer="cem", clipped_double=True)
class QTOpt(ContinuousDQN):
    """`CEMDQN` with clipped double targets (Kalashnikov et al. 2018)."""

"""DQN with every extension as an option."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_qext.agents.core import auto_settings
from sb3_qext.agents.core.action_codecs import DiscreteCodec
from sb3_qext.agents.core.algorithm import QLearningAlgorithm
from sb3_qext.agents.core.arguments import store_arguments
from sb3_qext.agents.core.configs import DistributionConfig, make_network_config
from sb3_qext.agents.core.policies import POLICY_BY_SB3_POLICY, QPolicy
from sb3_qext.agents.core.policy_arguments import make_policy_arguments, resolve_quantile_count
from sb3_qext.agents.core.settings import warn_of_slow_precision
from sb3_qext.learning.augmentation import make_augmentation
from sb3_qext.learning.bootstrap import Bootstrap, Munchausen
from sb3_qext.learning.distributions import ReturnDistribution
from sb3_qext.learning.update import UpdateOptions
from sb3_qext.networks.q_network import QNetwork, QNetworkAdapter, ValueNetwork
from sb3_qext.networks.quantiles import QuantileNetwork, check_has_quantiles, compute_quantiles, to_quantile_levels
from sb3_qext.tensors import Observations


class DQN(QLearningAlgorithm, sb3.DQN):  # type: ignore[misc]
    """SB3's ``DQN``, with its arguments and defaults, plus the options below, in any combination.

    An extension's settings apply only while it is enabled, so all variants of an ablation can share their arguments.
    ``learning_rate``, ``buffer_size``, ``batch_size``, ``target_update_interval`` and ``normalize_observations`` also
    take ``"auto"``, which selects `Rainbow`'s value for vectors or for images.

    :param double: The online network selects the next action and the target network evaluates it.
    :param dueling: Split the last hidden layer into a value and an advantage stream.
    :param n_steps: Steps of reward before bootstrapping.
    :param prioritized: Replay in proportion to the error (True), or to one over its rank (``"rank"``).
    :param distribution: Learn the expected return, or its distribution as in C51, QR-DQN or IQN.
    :param noisy: Explore through learned noise on the weights.
    :param munchausen: Add the scaled log-policy to the reward, and bootstrap softly.
    :param prioritized_alpha: Exponent of the priorities; by default 0.6, or 0.7 by rank.
    :param prioritized_beta: Initial exponent of the importance weights, annealed to 1; by default 0.4, or 0.5 by rank.
    :param prioritized_beta_steps: Steps over which it is annealed; by default the call of `learn`.
    :param loss: The scalar head's loss. The categorical head has cross-entropy, the others the quantile Huber loss.
    :param huber_delta: Where the Huber and the quantile Huber loss turn from quadratic to linear.
    :param n_atoms: Atoms of the categorical head.
    :param v_min: The lowest atom. Without `v_min` and `v_max`, the support widens to fit the returns.
    :param v_max: The highest atom.
    :param n_quantiles: Quantiles (by default 200), or fractions sampled per forward pass by the implicit head (64).
        ``policy_kwargs["n_quantiles"]`` works too, as in sb3-contrib.
    :param noise_sigma: Initial scale of the noise, σ₀.
    :param noise_interval: Steps of each env that share one noise sample. Each update samples new noise.
    :param epsilon_greedy: Whether the ``exploration_*`` settings apply; ``"auto"`` means unless `noisy`.
    :param munchausen_alpha: Weight of the log-policy.
    :param munchausen_temperature: Temperature of the softmax policy, in units of the reward scale if there is one.
    :param munchausen_clip: Lower limit of the temperature times the log-policy.
    :param layer_norm: Apply layer normalization before each activation after the features extractor.
    :param normalize_observations: Standardize Box observations other than images, by running statistics that are
        saved as a part of the network. ``"all"`` also subtracts the mean image and scales the residual.
    :param normalize_rewards: Learn values, and measure the loss, in units of the sampled rewards' root mean square.
        `q_values` stays in the env's units. It has no effect on the categorical head.
    :param exploration_steps: Steps over which ε decays, in place of ``exploration_fraction``.
    :param final_learning_rate: The end of the linear decay of a numeric ``learning_rate``.
    :param learning_rate_steps: Steps that the learning rate's schedule spans; by default the call of `learn`.
    :param gradient_steps_per_env: Make ``gradient_steps`` updates for each env, so that the number of envs does not
        change the updates per transition.
    :param target_update_unit: Whether ``target_update_interval`` counts env steps, as in SB3, or updates.
    :param branching: For MultiDiscrete and MultiBinary actions, give each dimension its own outputs in place of one
        for each combination. ``"auto"`` does so above 256 combinations.
    :param use_masking: Select only legal actions if the env has ``action_masks()``, as in sb3-contrib, or a mask
        in its observation.
    :param action_mask_key: The entry of a Dict observation that is the mask, or None. ``"auto"`` takes one that is
        named ``action_mask`` or ``action_masks``.
    :param augment: Shift the images of each batch by up to 4 pixels and vary their brightness, as DrQ does.
    :param pad_images: Pad images with zeros at the right and the bottom, so that the strides of the convolutions skip
        no row or column. ``"auto"`` does so where the default network would skip some.
    :param policy_preset: Defaults of ``policy_kwargs``: ``"rainbow"`` has ``net_arch=[128, 128]`` except under
        ``CnnPolicy``, and ``"qrdqn"`` has sb3-contrib's Adam epsilon of ``0.01 / batch_size``.
    :param precision: The dtype of the hidden layers in an update. Weights, outputs, targets and losses are
        always float32, and so are the forward passes that select actions.
    :param compile: Compile the update. ``"auto"`` does so if that is supported and the run is long enough to benefit.
        ``"eager"`` disables all other optimizations too, such as tracing and the choice of the thread count.
    """

    family = "discrete"
    FROZEN_SETTINGS = (*QLearningAlgorithm.FROZEN_SETTINGS, "augment", "action_mask_key")

    @store_arguments
    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | Literal["auto"] = 1e-4,
        buffer_size: int | Literal["auto"] = 1_000_000,
        learning_starts: int = 100,
        batch_size: int | Literal["auto"] = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int | Literal["auto"] = 10000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = False,
        dueling: bool = False,
        prioritized: bool | Literal["rank"] = False,
        distribution: Literal["scalar", "categorical", "quantile", "implicit"] = "scalar",
        noisy: bool = False,
        munchausen: bool = False,
        prioritized_alpha: float | None = None,
        prioritized_beta: float | None = None,
        prioritized_beta_steps: int | None = None,
        loss: Literal["huber", "squared"] = "huber",
        huber_delta: float = 1.0,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
        n_quantiles: int | None = None,
        noise_sigma: float = 0.5,
        noise_interval: int = 1,
        epsilon_greedy: bool | Literal["auto"] = "auto",
        munchausen_alpha: float = 0.9,
        munchausen_temperature: float = 0.03,
        munchausen_clip: float = -1.0,
        layer_norm: bool = False,
        normalize_observations: bool | Literal["all", "auto"] = False,
        normalize_rewards: bool = False,
        exploration_steps: int | None = None,
        final_learning_rate: float | None = None,
        learning_rate_steps: int | None = None,
        gradient_steps_per_env: bool = False,
        target_update_unit: Literal["step", "update"] = "step",
        branching: bool | Literal["auto"] = "auto",
        use_masking: bool = True,
        action_mask_key: str | None = "auto",
        augment: bool = False,
        pad_images: bool | Literal["auto"] = "auto",
        policy_preset: Literal["rainbow", "qrdqn"] | None = None,
        precision: Literal["float32", "bfloat16"] = "float32",
        compile: bool | Literal["auto", "eager"] = "auto",
    ) -> None:
        pass

    def _get_auto_values(self) -> Mapping[str, object]:
        has_images = auto_settings.has_image_input(self.policy_class, self.observation_space)
        return auto_settings.IMAGE_AUTO_VALUES if has_images else auto_settings.VECTOR_AUTO_VALUES

    def _select_policy_defaults(self) -> dict[str, object]:
        return auto_settings.make_policy_defaults(
            self.policy_preset, self.policy_class, self.policy_kwargs, self.observation_space, self.batch_size
        )

    def _build_policy(self) -> QPolicy:
        warn_of_slow_precision(self.precision, self.device)
        self._codec = DiscreteCodec(self.action_space)
        self._augmentation = make_augmentation(self.observation_space, required=self.augment)
        policy_class: type = POLICY_BY_SB3_POLICY.get(self.policy_class, self.policy_class)
        arguments = make_policy_arguments(self.policy_kwargs, self.policy_defaults)
        # Only those that differ from their defaults, so that a policy class keeps the options that it enables itself.
        options = make_network_config(vars(self)).get_non_default_options()
        if issubclass(policy_class, QPolicy):
            arguments |= {"distribution": self.make_distribution(), **options}
        elif not issubclass(policy_class, DQNPolicy):
            raise ValueError(f"`policy` must be one of {list(self.policy_aliases)} or a DQNPolicy, not {policy_class}.")
        elif not self.make_distribution().scalar or options.keys() - {"branching"} or self.precision != "float32":
            raise ValueError(
                f"{policy_class.__name__} builds its own Q-network, so the options that change the network or its "
                "precision are unsupported: derive it from sb3_qext.QPolicy, or move your layers into a features "
                "extractor."
            )
        elif not isinstance(self.action_space, spaces.Discrete) or self.action_space.start:
            raise ValueError(f"{policy_class.__name__} counts actions from 0: derive it from sb3_qext.QPolicy.")
        policy = policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)  # type: ignore[arg-type]
        policy.mask_source = self._make_mask_source()  # type: ignore[assignment]
        return policy  # type: ignore[return-value]

    def _get_networks(self) -> tuple[ValueNetwork, ...]:
        if isinstance(self.q_net, QNetwork):
            return self.q_net, self.q_net_target
        distribution = self.make_distribution()
        return tuple(QNetworkAdapter(network, distribution) for network in (self.q_net, self.q_net_target))  # type: ignore[misc]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_augmentation"]

    def make_distribution(self) -> ReturnDistribution:
        """Override this to learn a custom representation of the return."""
        config = DistributionConfig.from_settings(vars(self))
        if config.distribution in ("quantile", "implicit"):
            config = replace(config, n_quantiles=resolve_quantile_count(self.n_quantiles, self.policy_kwargs))
        return config.make_distribution()

    def make_bootstrap(self) -> Bootstrap:
        if self.munchausen:
            return Munchausen(self.double, self.munchausen_alpha, self.munchausen_temperature, self.munchausen_clip)
        return super().make_bootstrap()

    def _get_update_options(self) -> UpdateOptions:
        return UpdateOptions(self.make_bootstrap(), self._augmentation if self.augment else None, self.precision)

    def q_values(self, observation: Observations) -> np.ndarray:
        """Return the expected returns without noise: ``[actions]`` for one observation, or ``[batch, actions]``.

        The actions of several dimensions are their combinations in row-major order or, under `branching`, the choices
        of each dimension in turn.
        """
        return self._evaluate_network(lambda obs: [self.q_net(obs)], observation)[0]

    def predict_quantiles(self, observation: Observations, quantile_levels: ArrayLike) -> np.ndarray:
        """Return quantiles of each action's return, without noise: ``[actions, levels]``, or that for each of a batch.

        They are in the units of `q_values`, and the actions are in its order.

        :param quantile_levels: Probabilities from 0 to 1, such as ``[0.05, 0.5, 0.95]``.
        """
        network = self._get_networks()[0]
        if network.distribution.scalar:
            raise ValueError(
                "`predict_quantiles` needs a distributional head, and this model learns only the expected return: "
                'pass `distribution="categorical"`, "quantile" or "implicit", or call `q_values`.'
            )
        levels = to_quantile_levels(quantile_levels)
        return self._evaluate_network(lambda obs: [compute_quantiles(network, obs, levels)], observation)[0]  # type: ignore[arg-type]

    @property
    def quantile_net(self) -> QuantileNetwork:
        """As in sb3-contrib's ``QRDQN``: a module from observations to ``[batch, n_quantiles, actions]``."""
        check_has_quantiles(self._get_networks()[0])  # type: ignore[arg-type]
        return self.policy.quantile_net

    @property
    def quantile_net_target(self) -> QuantileNetwork:
        check_has_quantiles(self._get_networks()[1])  # type: ignore[arg-type]
        return self.policy.quantile_net_target

    def value_and_advantages(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Split `q_values` into the value of the state and each action's advantage, which sum to zero."""
        if not (isinstance(self.q_net, QNetwork) and self.q_net.config.dueling):
            raise ValueError("Only a dueling network has a value and advantages: pass `dueling=True`.")
        value, advantages = self._evaluate_network(self.q_net.value_and_advantages, observation)
        return value, advantages

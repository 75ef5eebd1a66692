"""Builds the policy of an agent that learns a network, and implements `predict`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.core.action_codecs import unbatch_action
from sb3_qext.agents.core.devices import is_faster_on_cpu
from sb3_qext.agents.core.policies import QPolicy
from sb3_qext.agents.core.policy_arguments import NETWORK_SETTINGS
from sb3_qext.agents.core.rollout_algorithm import RolloutAlgorithm
from sb3_qext.agents.core.settings import Settings
from sb3_qext.agents.serialization.normalization_state import check_evaluation_env
from sb3_qext.envs.nested import flatten_nested_observation
from sb3_qext.envs.wrapping import wrap_env
from sb3_qext.learning.learner import ActionSelector
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.randomness import GeneratorRandomness
from sb3_qext.tensors import ArrayTree, Observations, get_batch_size, to_tensors


class NetworkAlgorithm(Settings, RolloutAlgorithm):
    BUILD_ATTRIBUTES = (*RolloutAlgorithm.BUILD_ATTRIBUTES, "policy_defaults", "_network_settings")
    FROZEN_SETTINGS = (*NETWORK_SETTINGS, "noise_sigma", "loss", "huber_delta", "policy_kwargs")

    policy: QPolicy
    q_net: ValueNetwork
    q_net_target: ValueNetwork
    policy_defaults: dict[str, object]
    """The defaults of ``policy_kwargs``. They are selected once and saved, so that any class loads the same network."""
    _network_settings: dict[str, object]
    _is_device_auto: bool
    _randomness: GeneratorRandomness

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrap_env(env, verbose, monitor_wrapper)

    def _select_policy_defaults(self) -> dict[str, object]:
        return {}

    def _build_policy(self) -> QPolicy:
        raise NotImplementedError

    def _get_networks(self) -> tuple[ValueNetwork, ...]:
        """Return the online network, followed by the target networks."""
        return self.q_net, self.q_net_target

    def _get_network_settings(self) -> dict[str, object]:
        """Return the settings that determine the parameters of the network."""
        return {name: vars(self)[name] for name in NETWORK_SETTINGS if name in vars(self)}

    def _check_network_settings(self) -> None:
        """Record them when the network is first built, and reject a `load` that changes one."""
        current = self._get_network_settings()
        for name, saved in vars(self).setdefault("_network_settings", current).items():
            if current.get(name, saved) != saved:
                raise ValueError(f"`{name}` defines the saved network, so `load` cannot change it from {saved!r}.")

    def _setup_policy(self) -> None:
        if not hasattr(self, "policy_defaults"):
            self.policy_defaults = self._select_policy_defaults()
        self.policy = self._build_policy()
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        may_use_cpu = self._is_device_auto and self.device.type != "cpu"
        if may_use_cpu and is_faster_on_cpu(self._get_networks()[0], self.policy.observation_space, self.batch_size):
            self.device = self._randomness.device = th.device("cpu")
            if self.verbose:
                print('Using the CPU, which is faster for this network. Pass device="cuda" to use the GPU.')
        self.policy.to(self.device)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def predict(
        self,
        observation: ArrayTree,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy action without noise if ``deterministic``, and otherwise explore as in training.

        :param action_masks: The legal actions of each observation, as the env's ``action_masks()`` returns them.
            They are not needed for a mask in the observation, or under SB3's ``evaluate_policy``.
        """
        check_evaluation_env(self, observation)
        if type(observation) is not np.ndarray:
            observation = flatten_nested_observation(observation, self.observation_space)
        if action_masks is None and (source := getattr(self.policy, "mask_source", None)) is not None:
            action_masks = source.find_masks(observation)
        if (deterministic and action_masks is None) or isinstance(observation, tuple):
            return self.policy.predict(observation, state, episode_start, deterministic)
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        row_count, generator = get_batch_size(tensors), self._generators["prediction"]
        masks = self._convert_masks(action_masks, row_count)

        def select_greedy() -> np.ndarray:
            inputs = tensors, None if masks is None else to_tensors(masks, self.device)
            noise = None if deterministic else GeneratorRandomness(generator, self.device)
            return ActionSelector(self._get_networks()[0])(inputs, noise).cpu().numpy()

        actions = self._codec.to_env(
            select_greedy()
            if deterministic
            else self._select_epsilon_greedy(select_greedy, row_count, generator, masks)
        )
        return actions if is_batch else unbatch_action(actions, actions.shape[1:]), state

    def _evaluate_network(
        self, function: Callable[[PyTorchObs], Sequence[th.Tensor]], observation: Observations
    ) -> list[np.ndarray]:
        """Apply ``function`` to one observation or a batch, which is converted as in `predict`."""
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(flatten_nested_observation(observation, self.observation_space))
        with th.no_grad():
            return [(result if is_batch else result[0]).cpu().numpy() for result in function(tensors)]

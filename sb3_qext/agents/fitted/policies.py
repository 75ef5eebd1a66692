"""The policies of fitted Q-iteration, which select only actions that occur in the dataset."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as sb3

from sb3_qext.agents.core.arguments import get_argument_defaults
from sb3_qext.agents.core.mask_source import MaskSource
from sb3_qext.agents.core.policies import POLICY_BY_SB3_POLICY, QPolicy
from sb3_qext.envs.nested import flatten_nested_observation
from sb3_qext.files import AtomicSaveMixin
from sb3_qext.learning.distributions import Scalar
from sb3_qext.networks.action_values import MASKED_Q_VALUE
from sb3_qext.tensors import ArrayTree, StateDict

REGRESSOR_COPY_MESSAGE = (
    "Fitted regressors are not parameters, and cannot be set: use `load`, or assign `model.regressors`."
)


class Regressor(Protocol):
    """The members of a fitted scikit-learn regressor that are used, since scikit-learn is optional."""

    n_features_in_: int

    def predict(self, features: np.ndarray, /) -> np.ndarray: ...


class DatasetPolicyMixin:
    """Restricts a policy with Discrete actions to those that occur in the dataset."""

    action_space: spaces.Discrete
    mask_source: MaskSource | None
    unlogged_actions: list[int]
    """The zero-based actions that the dataset lacks, whose values were therefore never fitted."""

    def compute_q_values(self, observations: PyTorchObs) -> th.Tensor:
        """Return ``[batch, actions]``, with -inf for the ``unlogged_actions``."""
        raise NotImplementedError

    def mask_unlogged_actions(self, q_values: th.Tensor) -> th.Tensor:
        if not self.unlogged_actions:
            return q_values
        is_unlogged = np.isin(np.arange(self.action_space.n), self.unlogged_actions)
        return q_values.masked_fill(th.as_tensor(is_unlogged, device=q_values.device), -th.inf)

    def get_mask_reader(self) -> Callable[[ArrayTree], ArrayTree] | None:
        """Return the function from observations to the action masks in them, if they have any."""
        if self.mask_source is None or self.mask_source.observation_mask is None:
            return None
        return self.mask_source.observation_mask.read

    def select_actions(self, q_values: th.Tensor, observations: PyTorchObs) -> th.Tensor:
        """Return the env's actions ``[batch]``. An unlogged legal action is preferred to an illegal one."""
        if (read_masks := self.get_mask_reader()) is not None:
            is_illegal = ~read_masks(observations).to(q_values.device)
            q_values = q_values.clamp(min=MASKED_Q_VALUE).masked_fill(is_illegal, -th.inf)
        return q_values.argmax(dim=1) + int(self.action_space.start)


class FittedQPolicy(DatasetPolicyMixin, QPolicy):
    """A `QPolicy` whose state dict includes the ``unlogged_actions``."""

    action_space: spaces.Discrete

    def __init__(self, *args: Any, unlogged_actions: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unlogged_actions = list(unlogged_actions)

    def compute_q_values(self, observations: PyTorchObs) -> th.Tensor:
        return self.mask_unlogged_actions(self.q_net(observations))

    def _predict(self, obs: PyTorchObs, deterministic: bool = True, action_masks: th.Tensor | None = None) -> th.Tensor:
        values = self.q_net(obs)
        if action_masks is not None:
            values = values.masked_fill(~action_masks, MASKED_Q_VALUE)
        return self.select_actions(self.mask_unlogged_actions(values), obs)

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.unlogged_actions:
            destination[f"{prefix}unlogged_actions"] = th.tensor(self.unlogged_actions, device=self.device)

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
        # Torch passes a copy of the caller's dict.
        if (unlogged_actions := state_dict.pop(f"{prefix}unlogged_actions", None)) is not None:
            self.unlogged_actions = unlogged_actions.tolist()
        elif f"{prefix}q_net.reward_unit.size" in state_dict:
            self.unlogged_actions = []
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _get_constructor_parameters(self) -> StateDict:
        # An empty list is omitted, so that the user's own policy class can load the file.
        arguments = {"unlogged_actions": self.unlogged_actions} if self.unlogged_actions else {}
        return super()._get_constructor_parameters() | arguments


def make_network_policy(
    policy_class: type,
    observation_space: spaces.Space,
    action_space: spaces.Discrete,
    lr_schedule: Schedule,
    arguments: Mapping[str, object],
) -> FittedQPolicy:
    """:param policy_class: One of SB3's three DQN policies, or a subclass of `QPolicy`."""
    if isinstance(observation_space, spaces.Dict) and policy_class in (sb3.MlpPolicy, sb3.CnnPolicy):
        raise ValueError('Dict observations need `policy="MultiInputPolicy"`.')
    defaults: dict[str, object] = {"distribution": Scalar(huber_delta=None), "normalize_rewards": True}
    if policy_class in POLICY_BY_SB3_POLICY:
        name = "features_extractor_class"
        policy_class, defaults[name] = QPolicy, get_argument_defaults(POLICY_BY_SB3_POLICY[policy_class])[name]
    elif not issubclass(policy_class, QPolicy):
        raise ValueError(
            f'`policy` must be "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a QPolicy, not {policy_class}.'
        )
    fitted_class: Callable[..., FittedQPolicy] = derive_fitted_policy_class(policy_class)
    return fitted_class(observation_space, action_space, lr_schedule, **{**defaults, **arguments})


@functools.cache
def derive_fitted_policy_class(policy_class: type[QPolicy]) -> type[FittedQPolicy]:
    """Add the behavior of `FittedQPolicy` to another subclass of `QPolicy`."""
    if issubclass(policy_class, FittedQPolicy):
        return policy_class
    if policy_class is QPolicy:
        return FittedQPolicy
    return type(policy_class.__name__, (FittedQPolicy, policy_class), {})


class RegressorPolicy(DatasetPolicyMixin, AtomicSaveMixin, BasePolicy):
    """Has a scikit-learn regressor for each action, or None for one of the ``unlogged_actions``."""

    action_space: spaces.Discrete

    def __init__(
        self,
        *args: Any,
        regressors: Sequence[Regressor | None] = (),
        unlogged_actions: Sequence[int] = (),
        mask_source: MaskSource | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.regressors = list(regressors)
        self.unlogged_actions = list(unlogged_actions)
        self.mask_source = mask_source

    def set_regressors(self, regressors: Sequence[Regressor | None]) -> None:
        if len(regressors) not in (0, self.action_space.n):
            raise ValueError(f"`regressors` needs one entry per action of {self.action_space}, got {len(regressors)}.")
        self.regressors = list(regressors)
        self.unlogged_actions = [action for action, regressor in enumerate(regressors) if regressor is None]

    def obs_to_tensor(self, observation: ArrayTree) -> tuple[PyTorchObs, bool]:
        return super().obs_to_tensor(flatten_nested_observation(observation, self.observation_space))

    def compute_features(self, observations: PyTorchObs) -> th.Tensor:
        """Return ``[batch, features]`` as SB3's networks receive them, with discrete observations one-hot encoded."""
        inputs = preprocess_obs(observations, self.observation_space)
        tensors = [inputs[key] for key in self.observation_space] if isinstance(inputs, dict) else [inputs]  # type: ignore[attr-defined]
        return th.cat([tensor.reshape(tensor.shape[0], -1) for tensor in tensors], dim=1)

    def compute_feature_array(self, observations: PyTorchObs) -> np.ndarray:
        return self.compute_features(observations).cpu().double().numpy()

    def compute_q_values(self, observations: PyTorchObs) -> th.Tensor:
        features = self.compute_feature_array(observations)
        values = np.zeros((len(features), self.action_space.n))
        for action, regressor in enumerate(self.regressors):
            if regressor is not None:
                values[:, action] = regressor.predict(features).ravel()
        return self.mask_unlogged_actions(th.from_numpy(values))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self.select_actions(self.compute_q_values(observation), observation)

    def _get_digests(self) -> list[int]:
        """Identify the fit by the hash of the training set that `fit_regressors` records in each regressor."""
        digests = (getattr(regressor, "training_digest_", None) for regressor in self.regressors)
        return [digest for digest in digests if digest is not None]

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}digests"] = th.tensor(self._get_digests(), dtype=th.int64)

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
        if state_dict.pop(f"{prefix}digests", th.empty(0)).tolist() != self._get_digests():
            raise ValueError(REGRESSOR_COPY_MESSAGE)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def parameters_to_vector(self) -> np.ndarray:
        raise ValueError(REGRESSOR_COPY_MESSAGE)

    def load_from_vector(self, vector: np.ndarray) -> None:
        raise ValueError(REGRESSOR_COPY_MESSAGE)

    def _get_constructor_parameters(self) -> StateDict:
        return super()._get_constructor_parameters() | {
            "regressors": self.regressors,
            "unlogged_actions": self.unlogged_actions,
            "mask_source": self.mask_source,
        }

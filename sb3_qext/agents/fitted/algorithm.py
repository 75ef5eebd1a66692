"""Fitted Q-iteration: Q-learning from an offline dataset."""

import warnings
from typing import Any, ClassVar, Literal, Self

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_qext.agents.core.devices import is_faster_on_cpu
from sb3_qext.agents.core.mask_source import MaskSource
from sb3_qext.agents.core.policy_arguments import resolve_pad_images
from sb3_qext.agents.fitted.estimator_regression import fit_regressors, is_regressor
from sb3_qext.agents.fitted.iteration import BellmanTargets, ConvergenceStatus, compute_horizon
from sb3_qext.agents.fitted.network_regression import (
    RegressionConfig,
    fit_network,
    fit_normalization,
    make_policy_defaults,
)
from sb3_qext.agents.fitted.offline_algorithm import OfflineAlgorithm
from sb3_qext.agents.fitted.policies import (
    REGRESSOR_COPY_MESSAGE,
    FittedQPolicy,
    Regressor,
    RegressorPolicy,
    make_network_policy,
)
from sb3_qext.agents.serialization.normalization_state import check_evaluation_env
from sb3_qext.agents.serialization.persistence import read_parameters
from sb3_qext.checks import COUNT, NON_NEGATIVE, NONE, Rule
from sb3_qext.containers import convert_containers
from sb3_qext.envs.observation_masks import ObservationMask, find_mask_key
from sb3_qext.files import File
from sb3_qext.networks.config import NETWORK_OPTIONS
from sb3_qext.randomness import GeneratorRandomness
from sb3_qext.replay.dataset import Transitions
from sb3_qext.replay.dataset_outliers import clip_outlier_reward
from sb3_qext.replay.dataset_sources import DatasetSource
from sb3_qext.tensors import Observations, StateDict, to_tensors


class FittedQIteration(OfflineAlgorithm):
    """Each iteration freezes the Q-learning target of every transition, and regresses on those (Ernst et al. 2005).

    One timestep is one iteration, for `learn`, callbacks and the log. Arguments that are not listed have the same
    meaning as in `DQN`. Those from ``learning_rate`` to ``policy_kwargs`` apply to a network only.

    :param env: Only provides the spaces, unless ``dataset="random"``.
    :param dataset: A dict of arrays, the path of an .npz file, a replay buffer or its .pkl file, a Minari dataset or
        the id of a local one, or ``"random"`` to collect one with a random policy in ``env``. No code is run from a
        file. The dataset is not saved with the model.
    :param regressor: Any scikit-learn regressor, to replace the network.
    :param tolerance: Stop once every value is within about this fraction of its limit. 0 disables the test.
    :param random_steps: Env steps to collect for ``dataset="random"``.
    :param learning_rate: The initial rate of each iteration. It decays to zero over the iteration's updates.
    :param gradient_steps: Updates per iteration.
    :param observation_space: For use without an env. By default, that of the dataset.
    :param action_space: Likewise. It must be Discrete.
    """

    family = "fitted"
    policy_aliases: ClassVar = sb3.DQN.policy_aliases
    SETTING_RULES: ClassVar = {
        "learning_rate": NON_NEGATIVE | Rule("a schedule", callable),
        "tolerance": NON_NEGATIVE,
        "random_steps": COUNT,
        "gradient_steps": COUNT,
        "regressor": NONE | Rule("a scikit-learn regressor, such as ExtraTreesRegressor()", is_regressor),
    }
    FROZEN_SETTINGS = ("layer_norm", "normalize_observations", "action_mask_key", "pad_images", "policy_kwargs")
    BUILD_ATTRIBUTES = ("policy_defaults",)
    STATE_ATTRIBUTES = (
        *OfflineAlgorithm.STATE_ATTRIBUTES,
        *("verdict", "bellman_residuals", "value_scale", "regressors", "_regressor_seed"),
    )

    policy: FittedQPolicy | RegressorPolicy
    policy_defaults: dict[str, object]
    _regressor_seed: int | None = None

    def __init__(
        self,
        policy: str | type[DQNPolicy] = "MlpPolicy",
        env: GymEnv | str | None = None,
        dataset: DatasetSource | None = None,
        *,
        regressor: Regressor | None = None,
        gamma: float = 0.99,
        tolerance: float = 1e-3,
        random_steps: int = 20_000,
        learning_rate: float | Schedule = 3e-3,
        batch_size: int = 256,
        gradient_steps: int = 50,
        max_grad_norm: float | None = 10,
        layer_norm: bool = False,
        normalize_observations: bool = True,
        action_mask_key: str | None = "auto",
        pad_images: bool | Literal["auto"] = "auto",
        policy_kwargs: dict[str, Any] | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            dataset,
            random_steps,
            observation_space,
            action_space,
            policy_kwargs=convert_containers(policy_kwargs),
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
        )
        self._is_device_auto = device == "auto"
        self.regressor = regressor
        self.gamma = gamma
        self.tolerance = tolerance
        self.batch_size = batch_size
        self.gradient_steps = gradient_steps
        self.max_grad_norm = max_grad_norm
        self.layer_norm = layer_norm
        self.normalize_observations = normalize_observations
        self.action_mask_key = action_mask_key
        self.pad_images = pad_images
        self.verdict: ConvergenceStatus | None = None
        """``"converged"`` or ``"diverged"``, if that is why the last `learn` stopped."""
        self.bellman_residuals: list[float] = []
        """The root mean square of target minus value over the dataset, after each iteration."""
        self.value_scale = 1.0
        """The largest magnitude of the rewards that the values were fitted to."""
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        if self.pad_images == "auto":
            self.pad_images = resolve_pad_images(self.policy_class, self.policy_kwargs, self.observation_space)
        if self.action_mask_key == "auto":
            self.action_mask_key = find_mask_key(self.observation_space, self.action_space, self.env)
        if self.regressor is None:
            self.policy = self._make_network_policy()
        elif self.policy_kwargs:
            raise ValueError("`policy_kwargs` describe a network, and `regressor` replaces it. Pass only one of them.")
        else:
            self.policy = RegressorPolicy(self.observation_space, self.action_space)
        if (key := self.action_mask_key) is not None:
            self.policy.mask_source = MaskSource(False, ObservationMask(self.observation_space, self.action_space, key))
        self._record_settings()

    def _make_network_policy(self) -> FittedQPolicy:
        # A loaded model keeps its saved defaults, so that it builds the same network in every version.
        vars(self).setdefault("policy_defaults", make_policy_defaults(self.policy_kwargs))
        options = {name: value for name in NETWORK_OPTIONS if (value := vars(self).get(name))}
        arguments = options | self.policy_defaults | self.policy_kwargs
        space = self.observation_space
        policy = make_network_policy(self.policy_class, space, self.action_space, self.lr_schedule, arguments)
        if (
            self._is_device_auto
            and self.device.type != "cpu"
            and is_faster_on_cpu(policy.q_net, space, self.batch_size)
        ):
            self.device = th.device("cpu")
        return policy.to(self.device)

    def _on_settings_changed(self, names: set[str]) -> None:
        if (self.regressor is not None) != isinstance(self.policy, RegressorPolicy):
            raise ValueError("`regressor` cannot change to or from None once the model is built. Create a new model.")
        super()._on_settings_changed(names)

    @property
    def regressors(self) -> list[Regressor | None]:
        """The fitted regressor of each action, or None for an action that the dataset lacks."""
        return self.policy.regressors if isinstance(self.policy, RegressorPolicy) else []

    @regressors.setter
    def regressors(self, regressors: list[Regressor | None]) -> None:
        if isinstance(self.policy, RegressorPolicy):
            self.policy.set_regressors(regressors)
        elif regressors:
            raise ValueError("`regressors` can only be assigned to a model that was built with `regressor`.")

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"] if self.regressor is None else ["policy"], []

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. The entry ``"fit"`` has the state of the divergence test."""
        fit_state = {"value_scale": self.value_scale, "bellman_residuals": list(self.bellman_residuals)}
        return super().get_parameters() | {"fit": fit_state}

    def set_parameters(
        self,
        load_path_or_dict: File | StateDict,
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        parameters = read_parameters(load_path_or_dict, trusted=trusted)
        fit_state = parameters.pop("fit", {})
        residuals = list(fit_state.get("bellman_residuals", self.bellman_residuals))
        # Regressors that were fitted elsewhere have no digest for the policy to compare.
        if self.regressor is not None and residuals != self.bellman_residuals:
            raise ValueError(REGRESSOR_COPY_MESSAGE)
        super().set_parameters(parameters, exact_match, device)
        self.value_scale, self.bellman_residuals = fit_state.get("value_scale", self.value_scale), residuals

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "FittedQIteration",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Run up to ``total_timesteps`` iterations. Stop early on convergence, and with a warning on divergence."""
        with self._open_learn_scope():
            self.apply_setting_changes()
            source_data = self._get_transitions(self.policy.get_mask_reader())
            data, self.verdict = self._prepare_data(source_data), None
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            targets = BellmanTargets(data, self._compute_dataset_values, self.gamma, self.policy.get_mask_reader())
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps and self.verdict is None:
                callback.on_rollout_start()
                self.apply_setting_changes()
                if (current_data := self._get_transitions(self.policy.get_mask_reader())) is not source_data:
                    source_data, data = current_data, self._prepare_data(current_data)
                targets.recompute_if_stale(data, self.gamma)
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                self._fit_targets(data, targets.targets)
                self.num_timesteps += 1
                self._finish_iteration(targets)
                callback.update_locals(locals())
                continue_training = callback.on_step()
                self.apply_setting_changes()
                if log_interval is not None and self.num_timesteps % log_interval == 0:
                    self.dump_logs()
                if not continue_training:
                    break
                callback.on_rollout_end()
            callback.on_training_end()
        return self

    def _prepare_data(self, data: Transitions) -> Transitions:
        """Adapt the policy to a dataset, preserving its values, and return the transitions to learn from."""
        data = clip_outlier_reward(data)
        unlogged_actions = np.setdiff1d(np.arange(self.action_space.n), data.actions)
        self.policy.unlogged_actions = unlogged_actions.tolist()
        if len(unlogged_actions):
            names = np.array2string(unlogged_actions + self.action_space.start, threshold=20)
            warnings.warn(f"`dataset` lacks the actions {names}, so the policy will never select them.", stacklevel=3)
        max_reward = float(np.abs(data.rewards).max()) or 1.0
        self.value_scale = max(max_reward, self.value_scale) if self.bellman_residuals else max_reward
        if isinstance(self.policy, FittedQPolicy):
            # The weights may have been copied from a model with larger rewards.
            self.value_scale = max(self.value_scale, fit_normalization(self.policy.q_net, data, self.value_scale))
        return data

    def _fit_targets(self, data: Transitions, targets: np.ndarray) -> None:
        if isinstance(self.policy, RegressorPolicy):
            assert self.regressor is not None
            if self._regressor_seed is None:
                self._regressor_seed = int(self._generators["noise"].integers(2**31))
            fit_regressors(self.policy, self.regressor, data, targets, self._regressor_seed)
            return
        config = RegressionConfig(
            learning_rate=self.lr_schedule(self._current_progress_remaining),
            batch_size=self.batch_size,
            gradient_steps=self.gradient_steps,
            max_grad_norm=self.max_grad_norm,
        )
        randomness = GeneratorRandomness(self._generators["noise"], self.device)
        loss = fit_network(self.policy, data, targets, config, self._generators["replay"], randomness)
        self._n_updates += config.gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/learning_rate", config.learning_rate)
        self.logger.record("train/loss", loss)

    def _finish_iteration(self, targets: BellmanTargets) -> None:
        metrics = targets.update_targets()
        self.bellman_residuals.append(metrics["bellman_residual"])
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        max_return = self.value_scale * compute_horizon(self.gamma, len(self.bellman_residuals))
        self.verdict = targets.get_status(self.tolerance, max_return)
        if self.verdict == "diverged":
            warnings.warn(
                f"The values diverged at iteration {self.num_timesteps}: they reach {targets.max_magnitude:.3g}, and "
                f"the largest possible return is {max_return:.3g}. Lower `gamma`, use a more diverse `dataset`, or use "
                "a `regressor` that only averages its targets, such as ExtraTreesRegressor.",
                RuntimeWarning,
                stacklevel=3,
            )
        elif self.verdict and self.verbose:
            print(f"Converged at iteration {self.num_timesteps}")

    def _compute_dataset_values(self, observations: Observations) -> th.Tensor:
        return self._compute_q_values(to_tensors(observations, self.policy.device))

    @th.no_grad()
    def _compute_q_values(self, observations: PyTorchObs) -> th.Tensor:
        self.policy.set_training_mode(False)
        return self.policy.compute_q_values(observations).cpu()

    def q_values(self, observation: Observations) -> np.ndarray:
        """Return ``[actions]`` for one observation, or ``[batch, actions]``. An action not in the dataset has -inf."""
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        values = self._compute_q_values(tensors).numpy()
        return values if is_batch else values[0]

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy action. This agent never explores, regardless of ``deterministic``."""
        check_evaluation_env(self, observation)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        actions = self.policy.select_actions(self._compute_q_values(tensors), tensors).numpy()
        actions = actions.astype(self.action_space.dtype)
        return actions if is_batch else actions[0], state

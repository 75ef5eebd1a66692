"""The base of every agent that learns a network from a replay buffer. It builds the components and runs `learn`."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq
from stable_baselines3.common.utils import update_learning_rate

from sb3_qext.agents.core import buffers
from sb3_qext.agents.core.batch_source import ReplayBatchSource
from sb3_qext.agents.core.configs import DistributionConfig, ReplayConfig, TargetConfig
from sb3_qext.agents.core.exploration import ActingNoise
from sb3_qext.agents.core.normalization import STATISTICS_UPDATE_INTERVAL, ObservationStatistics, ValueScale
from sb3_qext.agents.core.policy_arguments import resolve_pad_images
from sb3_qext.agents.core.replay_algorithm import ReplayAlgorithm
from sb3_qext.agents.core.reward_filter import RewardFilter
from sb3_qext.agents.core.schedules import LearningRateMonitor, make_learning_rate_schedule
from sb3_qext.agents.core.settings import check_observation_space, parse_train_freq
from sb3_qext.agents.core.training import Trainer
from sb3_qext.containers import convert_containers
from sb3_qext.learning import backend_selection
from sb3_qext.learning.bootstrap import Bootstrap, Greedy
from sb3_qext.learning.bootstrap_checks import check_bootstrap
from sb3_qext.learning.cpu_tuning import tune_cpu
from sb3_qext.learning.learner import ExampleInputs, Learner
from sb3_qext.learning.update import UpdateOptions
from sb3_qext.randomness import GeneratorRandomness, Randomness
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.replay.prioritized import PrioritizedReplayBuffer
from sb3_qext.tensors import Observations, StateDict

# The memory that images take is known only once some are stored, so the initial estimate is checked again.
MEMORY_CHECK_INTERVAL = 2048
_SB3_ARGUMENTS = (
    *("policy", "env", "learning_rate", "policy_kwargs", "replay_buffer_kwargs"),
    *("stats_window_size", "verbose", "device"),
)


class QLearningAlgorithm(ReplayAlgorithm):
    """A subclass declares its settings in the signature of a constructor with `store_arguments`."""

    STATE_ATTRIBUTES = (*ReplayAlgorithm.STATE_ATTRIBUTES, "_n_calls", "_n_target_updates", "_warm_up_start")
    train_freq: TrainFreq  # type: ignore[assignment]
    noise_interval = 1

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        arguments = convert_containers(arguments)
        should_build = arguments.pop("_init_setup_model")
        env = arguments["env"] = maybe_make_env(arguments["env"], arguments["verbose"])
        # A Tuple observation becomes a Dict, which SB3 rejects for "MlpPolicy".
        if arguments["policy"] == "MlpPolicy" and isinstance(getattr(env, "observation_space", None), spaces.Tuple):
            arguments["policy"] = "MultiInputPolicy"
        self._is_device_auto = arguments["device"] == "auto"
        OffPolicyAlgorithm.__init__(
            self, **{name: arguments.pop(name) for name in _SB3_ARGUMENTS}, sde_support=False, support_multi_env=True
        )
        vars(self).update(arguments)
        self.exploration_rate = 0.0
        self._n_calls = self._n_target_updates = self._warm_up_start = self._requested_step_count = 0
        if should_build:
            self._setup_model()

    def make_bootstrap(self) -> Bootstrap:
        """Override this for a custom target. The update is rebuilt when the result differs from the previous one."""
        return Greedy(self.double)

    def _get_update_options(self) -> UpdateOptions:
        return UpdateOptions(self.make_bootstrap())

    def _setup_model(self) -> None:
        self.replay_buffer_kwargs = self.replay_buffer_kwargs or {}
        super()._setup_model()
        if self.pad_images == "auto":
            self.pad_images = resolve_pad_images(self.policy_class, self.policy_kwargs, self.observation_space)
        self._check_network_settings()
        fixed_support = DistributionConfig.from_settings(vars(self)).fixed_support
        check_observation_space(self.observation_space)
        self.train_freq = parse_train_freq(self.train_freq, self.n_envs)
        self._target_config = TargetConfig.from_settings(vars(self))
        self._target_config.warn_of_ineffective_interval()
        self._setup_lr_schedule()
        self.exploration_schedule = self._make_exploration_schedule()
        self.set_random_seed(self.seed)
        self._setup_policy()
        if self.replay_buffer is None:
            self.replay_buffer = buffers.make_buffer(ReplayConfig.from_settings(vars(self)), self._get_buffer_spec())
        self._attach_buffer()
        self._setup_components(fixed_support)
        self._record_settings()

    def _setup_components(self, fixed_support: tuple[float, float] | None) -> None:
        networks = self._get_networks()
        self._learner: Learner | None = None
        self._learning_rate_monitor = LearningRateMonitor(self.policy.optimizer)
        self._acting_noise = ActingNoise()
        self._observation_statistics = ObservationStatistics()
        self._value_scale = ValueScale(
            networks, fits_reward_scale=self.normalize_rewards, is_support_fixed=fixed_support is not None
        )
        has_support = networks[0].distribution.bounded
        self._filters_rewards = self.normalize_rewards or has_support
        max_atom_magnitude = max(map(abs, fixed_support)) if has_support and fixed_support else 0.0
        self._reward_filter = RewardFilter(self._value_scale, self.replay_buffer, max_atom_magnitude)
        self._trainer = Trainer(self._value_scale)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = make_learning_rate_schedule(self.learning_rate, self.final_learning_rate)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._randomness = GeneratorRandomness(self._generators["noise"], self.device)
        if isinstance(self.replay_buffer, NStepReplayBuffer):
            self.replay_buffer.generator = self._generators["replay"]

    def apply_setting_changes(self) -> None:
        super().apply_setting_changes()
        rate = self._learning_rate_monitor.find_assigned_rate(self.policy.optimizer, self.lr_schedule)
        if rate is not None:
            self.learning_rate, self.final_learning_rate = rate, None
            self._setup_lr_schedule()
            super().apply_setting_changes()

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        self.train_freq = parse_train_freq(self.train_freq, self.n_envs)
        self._target_config = TargetConfig.from_settings(vars(self))
        if names & {"learning_rate", "final_learning_rate", "lr_schedule", "policy"}:
            self._learning_rate_monitor.record_rates(self.policy.optimizer)
        if "replay_buffer" in names:
            self._attach_buffer()
        if "compile" in names:
            self._learner = None
        if self._is_learning and self._collector is not None:
            if names & {"double", "munchausen"}:
                check_bootstrap(self)
            if "compile" in names:
                self._select_backend()

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        state["run"] |= {
            "observation_statistics": self._observation_statistics.state_dict(),
            "reward_scan": self._reward_filter.get_scan_state(self.replay_buffer),
            "support": self._value_scale.support_monitor.state_dict(),
            "initial_beta": self._initial_beta,
            "diagnostics": dict(self._trainer.diagnostics),
            "requested_step_count": self._requested_step_count,
        }
        return state | {
            "reward_filter": self._reward_filter.state_dict(),
            "reward_scale": self._value_scale.state_dict(),
            "acting_noise": self._acting_noise.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._reward_filter.load_state_dict(state.get("reward_filter", {}))
        self._value_scale.load_state_dict(state.get("reward_scale", {}))
        self._acting_noise.load_state_dict(state.get("acting_noise", {}))
        run_state = state.get("run", {})
        self._observation_statistics.load_state_dict(run_state.get("observation_statistics", {}))
        if "reward_scan" in run_state:
            self._reward_filter.load_scan_state(run_state["reward_scan"], self.replay_buffer)
        if "support" in run_state:
            self._value_scale.support_monitor.load_state_dict(run_state["support"])
        self._initial_beta = run_state.get("initial_beta", self._initial_beta)
        self._trainer.diagnostics = dict(run_state.get("diagnostics", self._trainer.diagnostics))
        self._requested_step_count = run_state.get("requested_step_count", self._requested_step_count)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            *("q_net", "q_net_target", "_learner", "_randomness", "_target_config", "_learning_rate_monitor"),
            *("_acting_noise", "_observation_statistics", "_value_scale", "_reward_filter", "_filters_rewards"),
            *("_trainer", "_initial_beta", "_is_device_auto", "_requested_step_count"),
        ]

    def __getstate__(self) -> dict[str, object]:
        # Compiled code cannot be copied, and is rebuilt on demand.
        return vars(self) | {"_learner": None}

    @property
    def compiled(self) -> bool:
        """Whether the update currently runs as compiled C++."""
        return self._learner is not None and self._learner.is_compiled

    def _get_learner(self) -> Learner:
        options, optimizer = self._get_update_options(), self.policy.optimizer
        learner = self._learner
        if learner is None or options != learner.update.options or not learner.guards.check_guards(optimizer):
            online, target, *lagged = self._value_scale.networks = self._get_networks()
            self._learner = learner = Learner(
                online, target, optimizer, options, *lagged, is_fusion_enabled=self.compile != "eager"
            )
        return learner

    def _select_backend(self) -> None:
        # Earlier `learn` calls count too, since more are likely to follow.
        run_length = backend_selection.estimate_run_length(
            self._requested_step_count - self.learning_starts, self.n_envs, self.train_freq, self._count_updates
        )
        backend_selection.select_backend(
            self._get_learner(), self.compile, run_length, self._make_example_inputs, self.logger, self.verbose
        )

    def _make_example_inputs(self) -> ExampleInputs:
        masks = None if self._mask_tracker is None else self._mask_tracker.get_masks(self._last_obs)
        has_weights = isinstance(self.replay_buffer, PrioritizedReplayBuffer)
        return backend_selection.make_example_inputs(
            self._last_obs, self.replay_buffer.actions[0], masks, self.batch_size, has_weights
        )

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's algorithms do; ``tb_log_name`` defaults to the name of the class."""
        self.apply_setting_changes()
        tb_log_name = tb_log_name or type(self).__name__
        with tune_cpu(self.q_net, self.batch_size, is_enabled=self.compile != "eager"), self._open_learn_scope():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            variables = {"self": self, "total_timesteps": total_timesteps, "callback": callback}
            variables |= {"log_interval": log_interval, "tb_log_name": tb_log_name}
            variables |= {"reset_num_timesteps": reset_num_timesteps, "progress_bar": progress_bar}
            callback.on_training_start(variables, globals())
            # Repeated, since a callback may have changed the settings, or restored the counts, that determine it.
            self.apply_setting_changes()
            self._select_backend()
            self._run_training_loop(total_timesteps, callback, log_interval)
            self._scan_rewards()
            self._reward_filter.report_remaining_outliers()
            callback.on_training_end()
        return self

    def _run_training_loop(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        initial_timesteps, initial_update_count = self.num_timesteps, self._n_updates
        while self.num_timesteps < total_timesteps:
            rollout = self.collect_rollouts(
                self.env,  # type: ignore[arg-type]
                callback,
                self.train_freq,
                self.replay_buffer,
                self.action_noise,
                self.learning_starts,
                log_interval,
            )
            self.apply_setting_changes()
            if not rollout.continue_training:
                return
            if self.num_timesteps > self._warm_up_start + self.learning_starts and self.gradient_steps != 0:
                self.train(self._count_updates(rollout.episode_timesteps), self.batch_size)
        is_warm_up_only = self._warm_up_start == initial_timesteps < self.num_timesteps
        if is_warm_up_only and self._n_updates == initial_update_count and self.gradient_steps != 0:
            warnings.warn(
                f"`learn` made no update: it ran for {self.num_timesteps - self._warm_up_start} steps, and updates "
                f"begin after `learning_starts={self.learning_starts}`.",
                stacklevel=3,
            )

    def _count_updates(self, transition_count: int) -> int:
        """Return the number of updates that follow a rollout of ``transition_count`` transitions."""
        if self.gradient_steps < 0:
            return transition_count
        return self.gradient_steps * (self.n_envs if self.gradient_steps_per_env else 1)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._requested_step_count += total_timesteps
        if self._n_updates == 0:
            # Annealing starts from a `beta` that was assigned to the buffer.
            self._attach_buffer()
        resets_env, had_masks = reset_num_timesteps or self._last_obs is None, self._mask_tracker is not None
        total_timesteps, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        check_bootstrap(self)
        buffers.check_mask_storage(self.replay_buffer, self.learned_with_masks)
        first_observations = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        self._check_available_memory(total_timesteps - self.num_timesteps, first_observations if resets_env else None)
        # A model that was loaded without its buffer refills it before it trains again.
        if reset_num_timesteps or self.replay_buffer.size() == 0:
            self._warm_up_start = self.num_timesteps
        is_outdated = self._learner is not None and not self._learner.guards.check_all_guards(self._get_networks())
        if is_outdated or had_masks != (self._mask_tracker is not None):
            self._learner = None
        self._select_backend()
        return total_timesteps, callback

    def _select_greedy_actions(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        learner = self._learner or self._get_learner()
        randomness: Randomness = self._randomness
        if self.noise_interval != 1:
            randomness = self._acting_noise.get_randomness(self._n_calls // self.noise_interval, self._randomness)
        return learner.act(observations if masks is None else (observations, masks), randomness)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._target_config.is_due_after_step(self._n_calls):
            self._update_target()
        if self._n_calls % MEMORY_CHECK_INTERVAL == 0:
            self._check_available_memory()
        self._update_exploration_rate()
        self._logger.record("rollout/exploration_rate", self.exploration_rate)
        # A user's own loop may call `_on_step` to update the target network, and never collect a rollout.
        if self.normalize_observations and self._last_obs is not None:
            statistics = self._observation_statistics
            statistics.pending_observations.append(self._last_obs)
            # The network selects its first actions before its first update.
            acts_untrained = self._n_updates == 0 and self.num_timesteps >= self.learning_starts
            if acts_untrained or len(statistics.pending_observations) >= STATISTICS_UPDATE_INTERVAL:
                statistics.update_normalizers(self._get_networks())

    def _after_update(self) -> None:
        self._n_updates += 1
        if self._target_config.is_due_after_update(self._n_updates):
            self._update_target()

    def _update_target(self) -> None:
        self._get_learner().update_target(self._target_config.tau)
        self._n_target_updates += 1

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make ``gradient_steps`` updates, each on a new batch."""
        self.apply_setting_changes()
        learner = self._get_learner()
        self.policy.set_training_mode(False)
        self._apply_schedules()
        self._scan_rewards()
        source = self._make_batch_source()
        if self.normalize_observations:
            self._prepare_observation_statistics(source)
        self._trainer.run_updates(
            learner,
            source,
            self._randomness,
            self._logger,
            self._after_update,
            gradient_steps=gradient_steps,
            batch_size=batch_size,
            max_grad_norm=self.max_grad_norm,
            previous_update_count=self._n_updates,
        )

    def _scan_rewards(self) -> None:
        if self._filters_rewards:
            self._reward_filter.scan_rewards(self.replay_buffer, self._n_calls)

    def _make_batch_source(self) -> ReplayBatchSource:
        mask_source = getattr(self.policy, "mask_source", None)
        normalizer = self._reward_filter.wrap_normalizer(self._vec_normalize_env)
        return ReplayBatchSource(
            self.replay_buffer, self.gamma, normalizer, None if mask_source is None else mask_source.observation_mask
        )

    def _prepare_observation_statistics(self, source: ReplayBatchSource) -> None:
        """Without rollouts, as with a loaded buffer or a custom loop, the statistics come from buffer samples."""
        statistics = self._observation_statistics
        has_rollouts = self._last_obs is not None or self._total_timesteps
        is_sample_due = not has_rollouts and self._n_updates >= statistics.next_sample_update
        if self._n_updates == 0 or is_sample_due:
            if self.num_timesteps == 0 or is_sample_due:
                statistics.sample_from_buffer(source, self._n_updates)
            statistics.update_normalizers(self._get_networks())

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        """For a subclass's own `train`. The agent's schedule replaces SB3's, and applies to further optimizers too."""
        self.apply_setting_changes()
        self._apply_schedules()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, self.policy.optimizer.param_groups[0]["lr"])

    def _apply_schedules(self) -> None:
        remaining = self._get_progress_remaining(self.learning_rate_steps)
        if self.learning_rate_steps is None and not callable(self.learning_rate) and self._total_timesteps:
            # The decay restarts in each `learn`. By SB3's progress, the tenth call would get a tenth of the rate.
            remaining *= self._total_timesteps / max(self._total_timesteps - self._num_timesteps_at_start, 1)
        learning_rate = self.lr_schedule(remaining)
        update_learning_rate(self.policy.optimizer, learning_rate)
        self._learning_rate_monitor.record_rates(self.policy.optimizer)
        self._logger.record("train/learning_rate", learning_rate)
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            remaining = self._get_progress_remaining(self.prioritized_beta_steps)
            self.replay_buffer.anneal_beta(1 - remaining * (1 - self._initial_beta))
            self._logger.record("train/beta", self.replay_buffer.beta)

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """As in SB3. An error leaves the model unchanged."""
        super().set_parameters(*args, **kwargs)
        # The restored learning rate is not a change of setting.
        self._learning_rate_monitor.record_rates(self.policy.optimizer)

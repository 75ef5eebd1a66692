"""SB3's interface for collecting experience, whose methods and attributes a subclass or a callback may use."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage
from stable_baselines3.her import HerReplayBuffer

from sb3_qext.agents.core import exploration
from sb3_qext.agents.core.action_codecs import ActionCodec, DiscreteCodec
from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.core.collector import Collector, insert_terminal_observations
from sb3_qext.agents.core.configs import ExplorationConfig
from sb3_qext.agents.core.learn_scope import make_learn_exit_stack
from sb3_qext.agents.core.mask_source import MaskSource
from sb3_qext.checks import FRACTION
from sb3_qext.envs.masks import MaskTracker, has_masks
from sb3_qext.envs.observation_masks import ObservationMask, find_mask_key
from sb3_qext.envs.wrapping import wrap_env
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import ArrayTree, Observations, StateDict


class RolloutAlgorithm(BaseAgent, OffPolicyAlgorithm):
    """Calls the callbacks at the same points as SB3, with the same entries in their ``locals``."""

    STATE_ATTRIBUTES = (*BaseAgent.STATE_ATTRIBUTES, "exploration_rate")
    BUILD_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("learned_with_masks",)

    exploration_rate: float
    exploration_schedule: Schedule
    exploration_steps: int | None
    use_masking: bool = False
    action_mask_key: str | None = None
    learned_with_masks: bool = False
    """Whether the masks of the last `learn` came from the env's ``action_masks()``, which the buffer then stores."""
    _last_obs: ArrayTree
    _last_original_obs: ArrayTree
    _codec: ActionCodec
    _mask_tracker: MaskTracker | ObservationMask | None = None
    _collector: Collector | None = None
    _scheduled_exploration_rate: float = 0.0
    """`exploration_rate` before the callbacks ran."""

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrap_env(env, verbose, monitor_wrapper, keep_tuple=True)

    @cached_property
    def _logger(self) -> Logger:  # type: ignore[override]
        """`learn` and `set_logger` replace it. A user's own training loop may call neither."""
        return Logger(None, [])

    @cached_property
    def _exploration(self) -> exploration.EpsilonGreedy:
        return exploration.EpsilonGreedy(self._codec)

    def _excluded_save_params(self) -> list[str]:
        components = ["_codec", "_mask_tracker", "_collector", "_exploration", "_scheduled_exploration_rate"]
        return super()._excluded_save_params() + components

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        state["run"]["scheduled_exploration_rate"] = self._scheduled_exploration_rate
        if self.action_noise is not None:
            state["run"]["action_noise"] = exploration.get_action_noise_state(self.action_noise)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        run_state = state.get("run", {})
        self._scheduled_exploration_rate = run_state.get("scheduled_exploration_rate", self.exploration_rate)
        if run_state.get("action_noise") and (
            noise := exploration.vectorize_action_noise(self.action_noise, len(run_state["action_noise"]))
        ):
            exploration.load_action_noise_state(noise, run_state["action_noise"])
            self.action_noise = noise

    def _on_settings_changed(self, names: set[str]) -> None:
        if "use_masking" in names and self._is_learning and self._collector is not None:
            raise ValueError("`use_masking` cannot change during `learn`: set it between two calls.")
        super()._on_settings_changed(names)
        if "exploration_schedule" not in names and names.intersection(ExplorationConfig.get_field_names()):
            self.exploration_schedule = self._make_exploration_schedule()

    def _apply_callback_changes(self) -> None:
        if self.exploration_rate != self._scheduled_exploration_rate:
            # The schedule would overwrite the assigned rate at the end of the step.
            FRACTION.check("exploration_rate", self.exploration_rate)
            self.exploration_schedule = FloatSchedule(float(self.exploration_rate))
            self._scheduled_exploration_rate = self.exploration_rate
        self.apply_setting_changes()

    def _make_exploration_schedule(self) -> Schedule:
        return ExplorationConfig.from_settings(vars(self)).make_schedule()

    def _update_exploration_rate(self) -> None:
        self.exploration_rate = self.exploration_schedule(self._get_progress_remaining(self.exploration_steps))

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can exceed `total_timesteps`, which would make a linear learning rate negative.
        self._current_progress_remaining = max(1 - num_timesteps / (total_timesteps or 1), 0.0)

    def _get_progress_remaining(self, horizon: int | None) -> float:
        """Falls from 1 to 0 over ``horizon`` steps, or over the current call of `learn`."""
        return self._current_progress_remaining if horizon is None else max(1 - self.num_timesteps / horizon, 0.0)

    def _make_mask_source(self) -> MaskSource | None:
        """Also resolves ``action_mask_key="auto"``, so that the saved model records the key."""
        if self.action_mask_key == "auto":
            self.action_mask_key = find_mask_key(self.observation_space, self.action_space, self.env)
        if not self.use_masking:
            return None
        key = self.action_mask_key
        observation_mask = None if key is None else ObservationMask(self.observation_space, self.action_space, key)
        uses_env_masks = self.learned_with_masks or (self.env is not None and has_masks(self.env))
        return MaskSource(uses_env_masks, observation_mask) if uses_env_masks or observation_mask else None

    def _setup_masks(self, env: VecEnv) -> None:
        self.learned_with_masks = self.use_masking and has_masks(env)
        self.policy.mask_source = source = self._make_mask_source()  # type: ignore[assignment]
        self._mask_tracker = MaskTracker(env) if self.learned_with_masks else source and source.observation_mask

    def _convert_masks(self, action_masks: ArrayLike | None, row_count: int) -> np.ndarray | None:
        if action_masks is None:
            return None
        if not isinstance(self._codec, DiscreteCodec):
            raise ValueError(f"`action_masks` apply to discrete actions, and the model's are {self.action_space}.")
        return self._codec.choices.convert_masks(action_masks, row_count)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._collector = None
        self.apply_setting_changes()
        if self.env is None:
            raise ValueError("The model has no env to learn from: pass `env` to `load`, or call `set_env`.")
        normalizer = self._vec_normalize_env
        if normalizer and spaces.flatdim(normalizer.observation_space) != spaces.flatdim(self.observation_space):
            raise ValueError(
                f"Expected `VecNormalize` as the outermost wrapper of `env`, got `{type(self.env).__name__}`. The "
                "replay buffer stores unnormalized observations, so apply `VecNormalize` last."
            )
        if normalizer is None:
            # An export takes it as a sign of missing statistics, and SB3's own agents leave it set.
            self._last_original_obs = None
        self._setup_masks(self.env)
        parent: type[BaseAlgorithm] = OffPolicyAlgorithm
        if isinstance(self.replay_buffer, NStepReplayBuffer):
            if reset_num_timesteps or self._last_obs is None:
                self.replay_buffer.end_episodes()
            # Under `optimize_memory_usage`, `OffPolicyAlgorithm` would record the truncated step as a termination.
            parent = BaseAlgorithm  # type: ignore[type-abstract]
        self.action_noise = exploration.vectorize_action_noise(self.action_noise, self.n_envs)
        total_timesteps, callback = parent._setup_learn(
            self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
        self._update_exploration_rate()
        self._scheduled_exploration_rate = self.exploration_rate
        return total_timesteps, callback

    def _get_collector(self, env: VecEnv) -> Collector:
        """`learn` closes the collector when it ends. In a user's own training loop, the step guards stay."""
        if self._collector is None or self._collector.env is not env:
            is_optimized = getattr(self, "compile", None) != "eager"
            self._collector = collector = Collector(
                env, report_masks=self.learned_with_masks, is_optimized=is_optimized
            )

            @make_learn_exit_stack().push
            def close_collector(error_type: type[BaseException] | None, *_: object) -> None:
                self._collector = None
                collector.close(after_error=error_type is not None)

        return self._collector

    def _select_greedy_actions(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        """Return the best legal actions under the network's own noise, in the stored form."""
        raise NotImplementedError

    def _select_epsilon_greedy(
        self,
        select_greedy: Callable[[], np.ndarray],
        row_count: int,
        generator: np.random.Generator,
        masks: np.ndarray | None,
    ) -> np.ndarray:
        """Explore as in training, for `predict`."""
        return self._exploration.select_actions(select_greedy, self.exploration_rate, row_count, generator, masks)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        generator, tracker, observations = self._generators["exploration"], self._mask_tracker, self._last_obs
        masks = None if tracker is None else tracker.get_masks(observations)
        if self.num_timesteps < learning_starts:
            stored_actions = self._codec.sample_actions(n_envs, generator, masks)
        else:
            stored_actions = self._exploration.select_actions(
                lambda: self._select_greedy_actions(observations, masks),
                self.exploration_rate,
                n_envs,
                generator,
                masks,
                action_noise,
            )
        return self._codec.to_env(stored_actions), stored_actions

    def _on_step(self) -> None:
        self._update_exploration_rate()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        self.policy.set_training_mode(False)
        step_count = episode_count = 0
        counts_steps = train_freq.unit == TrainFrequencyUnit.STEP
        collector = self._get_collector(env)
        callback.on_rollout_start()
        # Without a callback, SB3 passes an empty `ConvertCallback`.
        if has_callback := type(callback) is not ConvertCallback or callback.callback is not None:
            self._apply_callback_changes()
            variables = {"self": self, "env": env, "callback": callback, "train_freq": train_freq}
            variables |= {"replay_buffer": replay_buffer, "action_noise": action_noise, "continue_training": True}
            variables |= {"learning_starts": learning_starts, "log_interval": log_interval}
        if self._last_obs is None:
            raise ValueError("`collect_rollouts` needs an observation: call `_setup_learn(total_timesteps)` first.")
        copy_infos = isinstance(replay_buffer, HerReplayBuffer) and replay_buffer.copy_info_dict
        self._last_obs = collector.start_rollout(self._last_obs, copy_infos=copy_infos)

        while (step_count if counts_steps else episode_count) < train_freq.frequency:
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = collector.step(actions)
            self.num_timesteps += env.num_envs
            step_count += 1
            if has_callback:
                variables |= {"actions": actions, "buffer_actions": buffer_actions, "new_obs": new_obs}
                variables |= {"rewards": rewards, "dones": dones, "infos": infos}
                variables |= {"num_collected_steps": step_count, "num_collected_episodes": episode_count}
                callback.update_locals(variables)
            continue_training = callback.on_step()
            if has_callback:
                self._apply_callback_changes()

            # Also if the callback stops training: the env has stepped, and a later `learn` continues from there.
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._scheduled_exploration_rate = self.exploration_rate
            for index, done in enumerate(dones.tolist()):
                if done:
                    episode_count += 1
                    self._episode_num += 1
                    if action_noise is not None:
                        action_noise.reset(**({"indices": [index]} if env.num_envs > 1 else {}))
                    if log_interval is not None and self._episode_num % log_interval == 0:
                        self.dump_logs()
            if not continue_training:
                return RolloutReturn(step_count * env.num_envs, episode_count, False)
            if has_callback:
                # In SB3 these loop variables reach the callback one step later.
                variables |= {"idx": index, "done": done}
        collector.end_rollout(self._last_obs)
        callback.on_rollout_end()
        return RolloutReturn(step_count * env.num_envs, episode_count, True)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: ArrayTree,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store unnormalized values, since the buffer normalizes each batch with the current statistics."""
        normalizer, obs, next_obs = self._vec_normalize_env, self._last_obs, new_obs
        if normalizer is not None:
            obs, self._last_original_obs = self._last_original_obs, normalizer.get_original_obs()
            next_obs, reward = self._last_original_obs, normalizer.get_original_reward()
            if isinstance(self.env, VecTransposeImage):
                obs, next_obs = self.env.transpose_observations(obs), self.env.transpose_observations(next_obs)
        if True in dones.tolist():
            next_obs = insert_terminal_observations(next_obs, dones, infos, normalizer)
        if (tracker := self._mask_tracker) is None or not self.learned_with_masks:
            replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)
        else:
            masks = tracker.get_masks(self._last_obs), tracker.process_step(new_obs, dones, infos)
            replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)
            replay_buffer.set_newest_masks(*masks)  # type: ignore[attr-defined]
        self._last_obs = new_obs

"""The base of agents that learn from an offline dataset: its spaces, its transitions, and `learn` without an env."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.core.settings import check_observation_space
from sb3_qext.agents.serialization.buffer_files import read_replay_buffer
from sb3_qext.agents.serialization.object_builder import UntrustedFileError
from sb3_qext.containers import convert_containers
from sb3_qext.envs.masks import has_masks
from sb3_qext.envs.step_hooks import guard_steps
from sb3_qext.envs.wrapping import wrap_env
from sb3_qext.replay.dataset import (
    Transitions,
    infer_action_space,
    infer_observation_space,
    make_transitions,
    to_channels_first,
)
from sb3_qext.replay.dataset_sources import DatasetSource, RawDataset, read_dataset
from sb3_qext.replay.random_rollouts import collect_random_transitions
from sb3_qext.tensors import ArrayTree, StateDict, copy_arrays


class OfflineAlgorithm(BaseAgent):
    """The arguments are described in `FittedQIteration`. Further keywords are those of SB3's ``BaseAlgorithm``."""

    action_space: spaces.Discrete
    _transitions: Transitions | None = None
    _is_dataset_state: bool = False
    """Whether the transitions were collected or assigned after construction, so that a checkpoint must save them."""

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule,
        dataset: DatasetSource | None,
        random_steps: int,
        observation_space: spaces.Space | None,
        action_space: spaces.Space | None,
        **kwargs: Any,
    ) -> None:
        # SB3 overwrites these if there is an env.
        self._given_spaces = {"observation_space": observation_space, "action_space": action_space}
        vars(self).update(self._given_spaces, n_envs=1)
        super().__init__(policy, env, learning_rate, support_multi_env=True, **kwargs)
        self.dataset: DatasetSource | None = convert_containers(dataset)
        self.random_steps = random_steps

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self._vec_normalize_env is not None:
            raise ValueError(
                "`dataset` is unnormalized, and the network normalizes it. Remove VecNormalize from `env`."
            )
        dataset = self._read_dataset(self.dataset)
        self._resolve_spaces(dataset)
        self._transitions = dataset and make_transitions(dataset, self.observation_space, self.action_space)

    def _read_dataset(self, source: DatasetSource | None) -> RawDataset | None:
        if _is_random(source) and self.env is None:
            raise ValueError('`dataset="random"` needs an `env` to collect transitions in.')
        if isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".pkl"):
            try:
                source = read_replay_buffer(source)
            except UntrustedFileError as error:
                raise UntrustedFileError(
                    f"{error} For `dataset`, call `agent.load_replay_buffer(path, trusted=True)` on a DQN and pass "
                    "`agent.replay_buffer`."
                ) from None
        return None if source is None or _is_random(source) else read_dataset(source)

    def _resolve_spaces(self, dataset: RawDataset | None) -> None:
        """Each space is that of the env, or else the constructor's argument, or else that of the dataset."""
        for name, infer_space in (("observation_space", infer_observation_space), ("action_space", infer_action_space)):
            space, given_space = getattr(self, name), self._given_spaces[name]
            if space is None:
                if dataset is None:
                    raise ValueError("Pass a `dataset`, an `env`, or both `observation_space` and `action_space`.")
                space = infer_space(dataset)
            elif given_space is not None and to_channels_first(given_space) != to_channels_first(space):
                raise ValueError(f"`{name}` is {given_space}, and the env has {space}. Pass only one of them.")
            setattr(self, name, to_channels_first(space))
        check_observation_space(self.observation_space)
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(
                f"{type(self).__name__} needs a Discrete action space, not {self.action_space}. `DQN` supports the "
                "other discrete spaces, and `NAF` supports Box."
            )
        if self.env is not None and has_masks(self.env):
            raise ValueError("The env has action masks, which an offline dataset cannot store. Use `DQN`.")

    def set_dataset(self, dataset: DatasetSource | None) -> None:
        """Learn from another dataset from now on, starting from the current values."""
        self.apply_setting_changes()
        self._replace_transitions(dataset)
        self.dataset = dataset
        self._record_settings()

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        if "dataset" in names or ("random_steps" in names and _is_random(self.dataset)):
            self._replace_transitions(self.dataset)

    def _replace_transitions(self, source: DatasetSource | None) -> None:
        dataset = self._read_dataset(source)
        self._transitions = dataset and make_transitions(dataset, self.observation_space, self.action_space)
        self._is_dataset_state = True

    def _get_transitions(self, read_masks: Callable[[ArrayTree], np.ndarray] | None) -> Transitions:
        """For ``dataset="random"``, the first call collects them."""
        if self._transitions is None and _is_random(self.dataset) and self.env is not None:
            generator = self._generators["exploration"]
            with guard_steps(self.env, report_masks=False):
                buffer = collect_random_transitions(self.env, self.random_steps, generator, read_masks)
            self._replace_transitions(buffer)
        if self._transitions is None:
            raise ValueError("There is no dataset to learn from. Pass `dataset`, or call `set_dataset`.")
        return self._transitions

    def _excluded_save_params(self) -> list[str]:
        names = ("dataset", "_transitions", "_is_dataset_state", "_given_spaces", "_is_device_auto")
        return [*super()._excluded_save_params(), *names]

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        if self._is_dataset_state and self._transitions is not None:
            state["run"]["dataset"] = self._transitions._asdict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if (columns := state.get("run", {}).get("dataset")) is not None:
            self._transitions = Transitions(**{name: copy_arrays(column) for name, column in columns.items()})
            self._is_dataset_state = True

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As in SB3, without resetting an env."""
        self.start_time = time.time_ns()
        self.num_timesteps = self._num_timesteps_at_start = 0 if reset_num_timesteps else self.num_timesteps
        self._total_timesteps = total_timesteps = total_timesteps + self.num_timesteps
        self.ep_info_buffer, self.ep_success_buffer = deque(), deque()
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        return total_timesteps, self._init_callback(callback, progress_bar)

    def dump_logs(self) -> None:
        elapsed_seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        self.logger.record("time/fps", (self.num_timesteps - self._num_timesteps_at_start) / elapsed_seconds)
        self.logger.record("time/time_elapsed", int(elapsed_seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)


def _is_random(source: DatasetSource | None) -> bool:
    return isinstance(source, str) and source == "random"

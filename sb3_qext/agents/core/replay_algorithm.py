"""Connects an agent to its replay buffer, and implements SB3's methods for buffer files."""

from collections.abc import Collection

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_qext.agents.core import buffers
from sb3_qext.agents.core.configs import ReplayConfig
from sb3_qext.agents.core.network_algorithm import NetworkAlgorithm
from sb3_qext.agents.serialization.buffer_files import read_replay_buffer, write_replay_buffer
from sb3_qext.files import File
from sb3_qext.replay.memory import check_available_memory
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.replay.prioritized import PrioritizedReplayBuffer
from sb3_qext.tensors import ArrayTree

_BUFFER_SETTINGS = frozenset(ReplayConfig.get_field_names()) - {"gamma"}


class ReplayAlgorithm(NetworkAlgorithm):
    replay_buffer: ReplayBuffer

    def _get_buffer_spec(self) -> buffers.BufferSpec:
        return buffers.BufferSpec(self.observation_space, self.action_space, self.n_envs, self.device, self.env)

    def _attach_buffer(self) -> None:
        buffer = self.replay_buffer
        if isinstance(buffer, NStepReplayBuffer):
            buffer.generator = self._generators["replay"]
        self._initial_beta = 1.0
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.priorities_are_updated = True
            self._initial_beta = buffer.beta

    def _get_frozen_settings(self, changed_names: Collection[str]) -> set[str]:
        names = super()._get_frozen_settings(changed_names)
        return names if "replay_buffer" in changed_names else names | _BUFFER_SETTINGS

    def save_replay_buffer(self, path: File) -> None:
        """Save the buffer as data. A failure leaves the previous file unchanged."""
        write_replay_buffer(path, self.replay_buffer)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True, *, trusted: bool = False) -> None:
        """Load transitions and priorities. The model's own ``n_steps``, ``gamma`` and ``prioritized`` apply.

        :param trusted: Import and call whatever the file names, as in `load`.
        """
        loaded = read_replay_buffer(path, trusted=trusted, classes=[type(self.replay_buffer)])
        if isinstance(loaded, HerReplayBuffer):
            if self.env is None:
                raise ValueError("HerReplayBuffer needs the env: pass `env` to `load`.")
            loaded.set_env(self.env)
            if truncate_last_traj:
                loaded.truncate_last_trajectory()
        self._replace_buffer(loaded)

    def _replace_buffer(self, loaded: ReplayBuffer) -> None:
        config = ReplayConfig.from_settings(vars(self))
        self.replay_buffer = buffers.convert_loaded_buffer(loaded, config, self._get_buffer_spec())
        self._attach_buffer()

    def _check_available_memory(self, remaining_steps: int = 0, first_observations: ArrayTree = None) -> None:
        if isinstance(self.replay_buffer, NStepReplayBuffer) and not self.replay_buffer.full:
            check_available_memory(self.replay_buffer, remaining_steps, first_observations)

"""Estimates the memory that a job needs."""

import copy

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer

from sb3_qext.experiments.config.settings import Settings
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import map_observations

# A worker process with torch, W&B and the C++ compiler running.
WORKER_BYTES = 800_000_000
ENV_PROCESS_BYTES = 300_000_000
# Gradients, Adam's moments, activations and the copies made while saving, as a multiple of the networks' size.
NETWORK_MEMORY_FACTOR = 6


def estimate_memory_bytes(model: BaseAlgorithm, settings: Settings) -> int:
    """Return the peak memory, which is reached when the buffer is fullest."""
    byte_count: float = WORKER_BYTES + ENV_PROCESS_BYTES * settings.env.n_envs * settings.env.subprocess
    byte_count += NETWORK_MEMORY_FACTOR * sum(tensor.nbytes for tensor in model.policy.state_dict().values())
    if (buffer := getattr(model, "replay_buffer", getattr(model, "rollout_buffer", None))) is not None:
        capacity = buffer.buffer_size * buffer.n_envs
        byte_count += min(capacity, settings.total_timesteps) * _estimate_transition_bytes(buffer, capacity)
    return int(byte_count)


def _estimate_transition_bytes(buffer: BaseBuffer, capacity: int) -> float:
    if isinstance(buffer, NStepReplayBuffer):
        observation = copy.deepcopy(buffer.observation_space).sample()
        return buffer.estimate_transition_bytes(map_observations(lambda entry: [entry], observation))
    values = [
        entry for value in vars(buffer).values() for entry in (value.values() if isinstance(value, dict) else [value])
    ]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray)) / capacity

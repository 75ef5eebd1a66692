"""The inputs of an exported policy, and the preprocessing that the agent's VecEnv wrappers applied to them."""

import itertools

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_qext.agents.tabular.state_index import SubspaceKey


class ObservationInput(nn.Module):
    """One array of an observation, batched, in the shape and dtype that the env returns.

    :param key: Its key in a Dict or index in a Tuple, or None if it is the entire observation.
    :param space: Its subspace of the agent's observation space.
    :param channels_last: Whether it is an image that the agent receives transposed.
    """

    mean: th.Tensor
    std: th.Tensor

    def __init__(
        self, key: SubspaceKey, space: spaces.Space, channels_last: bool, normalizer: VecNormalize | None
    ) -> None:
        super().__init__()
        self.key = key
        self.name = key if isinstance(key, str) else "observation" if key is None else f"observation_{key}"
        self.channels_last = channels_last
        shape = space.shape or ()
        self.shape = (*shape[1:], shape[0]) if channels_last else shape
        self.dtype = space.dtype
        self.space = spaces.Box(0, 255, self.shape, np.uint8) if channels_last else space
        self.clip_obs: float | None = None
        if normalizer is not None and normalizer.norm_obs:
            self._register_statistics(normalizer)

    def _register_statistics(self, normalizer: VecNormalize) -> None:
        obs_rms = normalizer.obs_rms
        if isinstance(obs_rms, dict) != (self.key is not None):
            raise ValueError(
                "Only one of `vec_normalize` and the model has Dict observations. Pass the model's own statistics."
            )
        statistics: RunningMeanStd | None = obs_rms.get(self.name) if isinstance(obs_rms, dict) else obs_rms
        if statistics is None:
            return
        if statistics.mean.shape != self.shape:
            raise ValueError(
                f"The statistics of `vec_normalize` have the shape {statistics.mean.shape}, not {self.shape}."
            )
        self.clip_obs = normalizer.clip_obs
        self.register_buffer("mean", th.tensor(statistics.mean))
        self.register_buffer("std", th.tensor(np.sqrt(statistics.var + normalizer.epsilon)))

    def forward(self, batch: th.Tensor) -> th.Tensor:
        if self.clip_obs is not None:
            batch = ((batch.double() - self.mean) / self.std).clamp(-self.clip_obs, self.clip_obs).float()
        return batch.permute(0, 3, 1, 2) if self.channels_last else batch


def make_example_batches(inputs: list[ObservationInput]) -> list[th.Tensor]:
    """The batch size differs from all other sizes, since tracing treats 1 as a constant and unifies equal sizes."""
    used_sizes = {size for entry in inputs for size in entry.shape}
    batch_size = next(size for size in itertools.count(2) if size not in used_sizes)
    return [th.from_numpy(np.zeros((batch_size, *entry.shape), entry.dtype)) for entry in inputs]

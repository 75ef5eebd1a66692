"""Samples the batches of the update from any replay buffer."""

from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext.envs.observation_masks import ObservationMask
from sb3_qext.replay.n_step import NStepReplayBuffer, SampleNormalizer
from sb3_qext.tensors import Batch


@dataclass(slots=True)
class ReplayBatchSource:
    """``buffer`` is an `NStepReplayBuffer`, or a user's class that has only SB3's ``sample``."""

    buffer: ReplayBuffer
    gamma: float
    normalizer: SampleNormalizer | None
    observation_mask: ObservationMask | None

    def sample_batch(self, batch_size: int) -> tuple[Batch, np.ndarray | None]:
        """Return a batch and, if the buffer is prioritized, the indices for `update_priorities`."""
        buffer, indices = self.buffer, None
        if isinstance(buffer, NStepReplayBuffer):
            buffer.gamma = self.gamma
            batch, indices = buffer.draw(batch_size, self.normalizer)
        else:
            samples = buffer.sample(batch_size, env=self.normalizer)  # type: ignore[arg-type]
            discounts = (1 - samples.dones) * (self.gamma if samples.discounts is None else samples.discounts)
            rewards, discounts = (column.flatten().to(th.float32) for column in (samples.rewards, discounts))
            batch = Batch(samples.observations, samples.actions, rewards, discounts, samples.next_observations)
        # Masks that are part of the observations need no storage, so they work with every buffer.
        if self.observation_mask is not None and batch.masks is None:
            read_masks = self.observation_mask.read
            batch = batch._replace(masks=read_masks(batch.observations), next_masks=read_masks(batch.next_observations))
        return batch, None if batch.weights is None else indices

    def update_priorities(self, indices: np.ndarray, priorities: th.Tensor) -> None:
        self.buffer.update_priorities(indices, priorities.cpu().numpy())  # type: ignore[attr-defined]

"""Fits the networks' statistics of observations and rewards, so that learning does not depend on the env's units."""

import copy
import math
from collections.abc import Sequence

import torch as th

from sb3_qext.agents.core.batch_source import ReplayBatchSource
from sb3_qext.learning.distributions import is_support_fitted
from sb3_qext.learning.support import SupportMonitor
from sb3_qext.networks.observation_outliers import TrimmedMoments
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.tensors import Observations, StateDict, concatenate_observations, map_observations

# The observation statistics are updated with this many steps at a time.
STATISTICS_UPDATE_INTERVAL = 128
BUFFER_SAMPLE_SIZE = 512
# The reward scale is updated when it differs from the running RMS of the rewards by this factor.
REWARD_SCALE_TOLERANCE = 1.1


class ObservationStatistics:
    """Updates the normalizer of the online network, and copies it to the target networks."""

    def __init__(self) -> None:
        self.pending_observations: list[Observations] = []
        self.next_sample_update = 0
        self._trimmed_moments: TrimmedMoments | None = None

    def sample_from_buffer(self, source: ReplayBatchSource, update_count: int) -> None:
        """Replace the pending observations with a sample, for transitions that did not come from rollouts."""
        self.next_sample_update = update_count + STATISTICS_UPDATE_INTERVAL
        observations = source.sample_batch(BUFFER_SAMPLE_SIZE)[0].observations
        self.pending_observations = [map_observations(lambda tensor: tensor.cpu().numpy(), observations)]

    def update_normalizers(self, networks: Sequence[ValueNetwork]) -> None:
        batches, self.pending_observations = self.pending_observations, []
        normalizers = [network.normalizer for network in networks if network.normalizer is not None]
        if batches and normalizers:
            online, *targets = normalizers
            self._trimmed_moments = online.update_statistics(concatenate_observations(batches), self._trimmed_moments)  # type: ignore[arg-type, assignment]
            for target in targets:
                for destination, source in zip(target.buffers(), online.buffers(), strict=True):
                    destination.copy_(source)

    def state_dict(self) -> StateDict:
        return {
            "pending_observations": list(self.pending_observations),
            "trimmed_moments": self._trimmed_moments,
            "next_sample_update": self.next_sample_update,
        }

    def load_state_dict(self, state: StateDict) -> None:
        state = self.state_dict() | copy.deepcopy(state)
        self.pending_observations = list(state["pending_observations"])
        self._trimmed_moments, self.next_sample_update = state["trimmed_moments"], state["next_sample_update"]


class ValueScale:
    """The scale of the networks' outputs: a reward scale, or the support of a categorical distribution.

    :param networks: The online network, followed by the target networks.
    """

    def __init__(self, networks: Sequence[ValueNetwork], *, fits_reward_scale: bool, is_support_fixed: bool) -> None:
        self.networks, self.fits_reward_scale, self.is_support_fixed = networks, fits_reward_scale, is_support_fixed
        self.support_monitor = SupportMonitor()
        self._reward_count, self._squared_reward_sum = 0, 0.0

    @property
    def is_fitted(self) -> bool:
        network = self.networks[0]
        if network.reward_unit is not None:
            return bool(network.reward_unit.is_set)
        return network.distribution.bounded and is_support_fitted(network.distribution.atoms)  # type: ignore[attr-defined]

    def shrink_values(self, factor: float) -> None:
        """Multiply the Q-values and their scale by ``factor``, since the rewards that set both were outliers."""
        # The output layers are unchanged: preserving the Q-values would preserve what they learned from the outliers.
        self._reward_count, self._squared_reward_sum = 0, 0.0
        for network in self.networks:
            distribution = network.distribution
            if (scale := network.reward_unit) is not None:
                # The next batch with a non-zero reward sets the scale.
                scale.size.mul_(factor if scale.is_set else 1)
                scale.is_set.fill_(False)
            elif distribution.bounded and not self.is_support_fixed and is_support_fitted(distribution.atoms):  # type: ignore[attr-defined]
                distribution.atoms.mul_(factor)  # type: ignore[attr-defined]
        self.support_monitor.reset_bias()

    def fit_reward_scale(self, rewards: th.Tensor) -> None:
        """Takes sampled ``rewards`` instead of the env's, since relabeled and loaded transitions have their own."""
        online = self.networks[0]
        if (scale := online.reward_unit) is None:
            return
        # The update reports a non-finite reward, which must not reach the saved statistics.
        if not math.isfinite(squared_sum := math.hypot(*rewards.tolist()) ** 2):
            return
        self._reward_count += len(rewards)
        self._squared_reward_sum += squared_sum
        rms = math.sqrt(self._squared_reward_sum / self._reward_count)
        if rms == 0:
            return
        # A new scale preserves the Q-values by rescaling the output layers, so it is not applied to frozen ones.
        if scale.is_set and (
            1 / REWARD_SCALE_TOLERANCE < rms / scale.size.item() < REWARD_SCALE_TOLERANCE or online.has_frozen_outputs()
        ):
            return
        for network in self.networks:
            network.set_reward_scale(rms)

    def state_dict(self) -> StateDict:
        return {"reward_count": self._reward_count, "squared_reward_sum": self._squared_reward_sum}

    def load_state_dict(self, state: StateDict) -> None:
        state = self.state_dict() | state
        self._reward_count, self._squared_reward_sum = state["reward_count"], state["squared_reward_sum"]

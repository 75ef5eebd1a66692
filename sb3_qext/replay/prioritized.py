"""Prioritized experience replay (Schaul et al. 2016)."""

from typing import Any

import numpy as np

from sb3_qext.checks import FLAG, FRACTION
from sb3_qext.replay.n_step import NStepReplayBuffer, SampleNormalizer, import_kernels
from sb3_qext.tensors import ArrayTree, StateDict

# A transition whose error is 0 can still be sampled.
PRIORITY_EPSILON = 1e-8
# An error above this multiple of `max_priority` is an outlier: its priority is capped, and `max_priority` ignores it.
OUTLIER_FACTOR = 100.0
# `max_priority` is lowered if it was an outlier among the errors of this many calls of `update_priorities`.
RECOVERY_INTERVAL = 256
# An upper bound for a priority and its nodes in either sampler's tree.
_BYTES_PER_PRIORITY = 56


class PrioritizedReplayBuffer(NStepReplayBuffer):
    """Samples transitions with larger errors more often. Takes `NStepReplayBuffer`'s arguments too.

    An algorithm calls `draw`, multiplies each sample's loss by ``batch.weights``, and passes the errors to
    `update_priorities`. SB3's algorithms do not, so `sample` raises an error for them.

    :param alpha: Exponent of the priorities; 0 is uniform replay.
    :param beta: Exponent of the importance weights; 1 removes the sampling bias. The agents anneal the attribute
        until another value is assigned to it.
    :param by_rank: Use ``1 / rank`` of the error instead of the error.
    """

    priorities_are_updated = False
    _annealed_beta: float | None = None
    _LAZY_ATTRIBUTES = (*NStepReplayBuffer._LAZY_ATTRIBUTES, "priorities", "_sampler", "_sampler_settings")
    _UNPICKLED_ATTRIBUTES = (*NStepReplayBuffer._UNPICKLED_ATTRIBUTES, "priorities_are_updated")

    def __init__(
        self,
        *args: Any,
        n_steps: int = 1,
        gamma: float | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        by_rank: bool = False,
        **kwargs: Any,
    ) -> None:
        if gamma is None:
            raise ValueError(
                "PrioritizedReplayBuffer needs an algorithm that updates its priorities, which SB3's do not: use "
                "`sb3_qext.PrioritizedDQN`, or `prioritized=True` on any sb3_qext agent. To use the buffer in your "
                "own training loop, pass `gamma`."
            )
        FRACTION.check("alpha", alpha)
        FRACTION.check("beta", beta)
        FLAG.check("by_rank", by_rank)
        self.alpha = alpha
        self.beta = beta
        self.by_rank = by_rank
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)

    def _clear_contents(self) -> None:
        super()._clear_contents()
        self.max_priority = 1.0
        self._recent_max_priority, self._recent_update_count = 0.0, 0
        self._n_unindexed = 0

    def _allocate_arrays(self) -> None:
        super()._allocate_arrays()
        self.priorities = np.zeros(self.buffer_size * self.n_envs)
        self._build_sampler()

    def _build_sampler(self) -> None:
        # Imported here because Numba would slow every other agent's start.
        from sb3_qext.replay.samplers import ProportionalSampler, RankSampler

        self._sampler = (RankSampler if self.by_rank else ProportionalSampler)(len(self.priorities), self.alpha)
        self._sampler_settings = (self.alpha, self.by_rank)

    def anneal_beta(self, beta: float) -> None:
        """Set `beta`, unless it has been assigned another value since the last call."""
        if self._annealed_beta in (None, self.beta):
            self.beta = self._annealed_beta = beta

    def estimate_transition_bytes(self, first_observations: ArrayTree | None = None) -> float:
        return super().estimate_transition_bytes(first_observations) + _BYTES_PER_PRIORITY

    def add(self, *args: Any, **kwargs: Any) -> None:
        start = self.pos * self.n_envs
        super().add(*args, **kwargs)
        self.priorities[start : start + self.n_envs] = self.max_priority
        self._n_unindexed += self.n_envs

    def _sample_indices(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        if self._sampler_settings != (self.alpha, self.by_rank):
            FRACTION.check("alpha", self.alpha)
            self._build_sampler()
            self._n_unindexed = self.n_transitions
        # New transitions are passed to the sampler here, in one call.
        if self._n_unindexed:
            end = self.pos * self.n_envs
            indices = np.arange(end - min(self._n_unindexed, self.n_transitions), end) % len(self.priorities)
            self._sampler.set_priorities(indices, self.priorities.take(indices))
            self._n_unindexed = 0
        fractions, kernels = self.generator.random(batch_size), import_kernels()
        kernels.stratify_uniforms(fractions)
        indices, masses = self._sampler.find_indices(fractions, self.n_transitions)
        weights = np.empty(batch_size, np.float32)
        kernels.fill_importance_weights(weights, masses, float(self.beta))
        return indices, weights

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities from the ``errors`` of the ``indices`` that `draw` returned."""
        indices, priorities = np.asarray(indices, np.int64), np.array(errors, np.float64)
        if indices.ndim != 1 or indices.shape != priorities.shape:
            raise ValueError(
                f"Expected one error per index, but the shapes are {priorities.shape} and {indices.shape}."
            )
        batch_maximum = import_kernels().assign_priorities(
            self.priorities, indices, priorities, PRIORITY_EPSILON, self.n_transitions
        )
        if batch_maximum > OUTLIER_FACTOR * self.max_priority:
            batch_maximum = self._cap_outliers(indices, priorities)
        self._sampler.set_priorities(indices, priorities)
        self._update_max_priority(batch_maximum)
        self.priorities_are_updated = True

    def _cap_outliers(self, indices: np.ndarray, priorities: np.ndarray) -> float:
        """Cap ``priorities`` in place and in the buffer, and return the largest that is not an outlier."""
        # One bad step is in at most `n_steps + 1` windows, so larger errors in more transitions are a change of scale.
        distinct_priorities = np.sort(priorities[np.unique(indices, return_index=True)[1]])
        reference = max(self.max_priority, distinct_priorities[: -self.n_steps - 1].max(initial=0.0))
        limit = OUTLIER_FACTOR * reference
        batch_maximum = priorities[priorities <= limit].max(initial=0.0)
        self.priorities[indices] = np.minimum(priorities, limit, out=priorities)
        return float(batch_maximum)

    def _update_max_priority(self, batch_maximum: float) -> None:
        self.max_priority = max(self.max_priority, batch_maximum)
        self._recent_max_priority = max(self._recent_max_priority, batch_maximum)
        self._recent_update_count += 1
        if self._recent_update_count == RECOVERY_INTERVAL:
            if 0 < OUTLIER_FACTOR * self._recent_max_priority < self.max_priority:
                self.max_priority = self._recent_max_priority
            self._recent_max_priority, self._recent_update_count = 0.0, 0

    def sample(self, batch_size: int, env: SampleNormalizer | None = None) -> Any:
        if not self.priorities_are_updated:
            raise RuntimeError(
                "PrioritizedReplayBuffer was sampled by an algorithm that never updates its priorities: use "
                "`sb3_qext.PrioritizedDQN`, or call `draw` and `update_priorities` in your own training loop."
            )
        return super().sample(batch_size, env)

    def get_settings(self) -> dict[str, object]:
        return super().get_settings() | {"alpha": self.alpha, "beta": self.beta, "by_rank": self.by_rank}

    def state_dict(self) -> StateDict:
        priorities = self.priorities[: self.n_transitions] if self.size() else np.zeros(0)
        return super().state_dict() | {
            "priorities": priorities,
            "max_priority": self.max_priority,
            "recent_max_priority": self._recent_max_priority,
            "recent_update_count": self._recent_update_count,
            "beta_schedule": None if self._annealed_beta is None else (self.beta, self._annealed_beta),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """The state of a uniform buffer is accepted too: its transitions get equal priorities."""
        super().load_state_dict(state)
        if "priorities" in state:
            self.max_priority = state["max_priority"]
            self._recent_max_priority = state["recent_max_priority"]
            self._recent_update_count = state["recent_update_count"]
            if state["beta_schedule"] is not None:
                self.beta, self._annealed_beta = state["beta_schedule"]
        if self.size():
            self.priorities[: self.n_transitions] = state.get("priorities", self.max_priority)
        self._n_unindexed = self.n_transitions

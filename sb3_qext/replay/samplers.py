"""The two sampling distributions of prioritized replay (Schaul et al. 2016, section 3.3).

A sampler has no state to save: it is a function of the buffer's priorities.
"""

from functools import cached_property

import numpy as np

from sb3_qext.replay import rank_tree, sum_tree


class ProportionalSampler:
    """A transition's mass is ``priority ** alpha``."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha = float(alpha)
        self._tree = sum_tree.make_tree(capacity)

    def set_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        sum_tree.set_masses(self._tree, indices, priorities, self._alpha)

    def find_indices(self, fractions: np.ndarray, n_transitions: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices at ``fractions`` of the total mass, and their masses."""
        return sum_tree.find_indices(self._tree, fractions)


class RankSampler:
    """A transition's mass is ``(1 / rank) ** alpha``, where the highest priority has rank 1. Ranks are always exact."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self._capacity = capacity
        self._alpha = alpha
        self._links, self._keys = rank_tree.make_tree(capacity)

    @cached_property
    def _cumulative_masses(self) -> np.ndarray:
        return np.cumsum(np.arange(1.0, self._capacity + 1) ** -self._alpha)

    def set_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        rank_tree.set_priorities(self._links, self._keys, indices, priorities)

    def find_indices(self, fractions: np.ndarray, n_transitions: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices at ``fractions`` of the total mass, and their masses."""
        cumulative = self._cumulative_masses[:n_transitions]
        ranks = cumulative[:-1].searchsorted(fractions * cumulative[-1], side="right")
        return rank_tree.find_indices(self._links, ranks), (ranks + 1.0) ** -self._alpha

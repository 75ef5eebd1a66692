"""The targets of fitted Q-iteration, and the tests for convergence and divergence."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch as th

from sb3_qext.learning.bootstrap import Greedy
from sb3_qext.learning.distributions import Scalar
from sb3_qext.learning.update import compute_targets
from sb3_qext.networks.action_values import QTable
from sb3_qext.replay.dataset import Transitions, iterate_chunks
from sb3_qext.replay.dataset_sources import select_rows
from sb3_qext.tensors import ArrayTree, Batch, Observations

type ConvergenceStatus = Literal["converged", "diverged"]

# Values count as diverged at this multiple of the largest possible return. A stable fit overshoots by less.
DIVERGENCE_FACTOR = 3
# For γ near 1, k backups sum at most k rewards. The first iterations are allowed this horizon.
MIN_HORIZON = 100
# Rows whose values are compared to detect that the Q-function was changed between two iterations.
PROBE_ROW_COUNT = 32


class BellmanTargets:
    """The current ``values`` of the dataset's actions, and the ``targets`` that follow from them, both ``[rows]``.

    :param compute_q_values: Returns a tensor on the CPU, since not every device supports float64.
    """

    def __init__(
        self,
        data: Transitions,
        compute_q_values: Callable[[Observations], th.Tensor],
        gamma: float,
        read_masks: Callable[[Observations], np.ndarray] | None = None,
    ) -> None:
        self.data = data
        self._compute_q_values = compute_q_values
        self._gamma = gamma
        self._read_masks = read_masks
        self._distribution = Scalar()
        self._evaluate_dataset()

    def recompute_if_stale(self, data: Transitions, gamma: float) -> None:
        """Recompute the targets if a callback has changed ``data``, ``gamma`` or the Q-function."""
        if data is not self.data or gamma != self._gamma or not self._compute_probe_values().equal(self._probe_values):
            self.data, self._gamma = data, gamma
            self._evaluate_dataset()

    @property
    def max_magnitude(self) -> float:
        return float(np.abs([self.values, self.targets]).max())

    def update_targets(self) -> dict[str, float]:
        """Recompute the values and targets after a regression, and return the metrics to log."""
        previous_values, previous_targets = self.values, self.targets
        self._evaluate_dataset()
        self._changes = np.abs([previous_values - self.values, previous_targets - self.targets])
        return {
            "bellman_residual": _compute_rms(self.targets - self.values),
            "fit_error": _compute_rms(previous_targets - self.values),
            "value_change": float(self._changes.max()),
            "q_mean": float(self.values.mean()),
        }

    def get_status(self, tolerance: float, max_return: float) -> ConvergenceStatus | None:
        # The negated comparison is also true for NaN.
        if not self.max_magnitude <= DIVERGENCE_FACTOR * max_return:
            return "diverged"
        return "converged" if tolerance and self._has_converged(tolerance) else None

    def _has_converged(self, tolerance: float) -> bool:
        # The tolerance is relative to each value, and future changes accumulate over the horizon.
        rounding_error = np.finfo(np.float32).eps * self.max_magnitude
        max_changes = tolerance / compute_horizon(self._gamma, 0) * np.abs([self.values, self.targets]) + rounding_error
        # Noisy targets leave residuals with a mean near zero, and a stalled fit does not.
        residuals = self.targets - self.values
        max_mean_residual = max(_compute_rms(residuals) / 2, tolerance * self.max_magnitude)
        return bool((self._changes <= max_changes).all() and abs(residuals.mean()) <= max_mean_residual)

    def _compute_probe_values(self) -> th.Tensor:
        row_count = len(self.data.rewards)
        rows = np.arange(0, row_count, max(row_count // PROBE_ROW_COUNT, 1))
        return self._compute_q_values(select_rows(self.data.next_observations, rows))

    def _make_masked_table(self, observations: ArrayTree, masks: th.Tensor | None = None) -> QTable:
        """An `Evaluate` function. A dataset's masks are in its observations, so ``masks`` is always None."""
        values = self._compute_q_values(observations)
        if self._read_masks is not None:
            # If the dataset has none of the legal actions, its best action is the only estimate.
            is_legal = th.from_numpy(self._read_masks(observations)) & (values != -th.inf)
            values = values.masked_fill(~is_legal & is_legal.any(dim=1, keepdim=True), -th.inf)
        return QTable(values, self._distribution)

    def _evaluate_dataset(self) -> None:
        data, distribution, evaluate = self.data, self._distribution, self._make_masked_table
        self._probe_values = self._compute_probe_values()
        columns = data.actions[:, None], data.rewards, self._gamma * ~data.terminations
        values, targets = np.empty((2, len(data.rewards)))
        for rows in iterate_chunks(data):
            actions, rewards, discounts = (th.from_numpy(column[rows]) for column in columns)
            observations = select_rows(data.observations, rows)
            batch = Batch(observations, actions, rewards, discounts, select_rows(data.next_observations, rows))
            targets[rows] = compute_targets(Greedy(), evaluate, evaluate, distribution, batch).returns[:, 0].numpy()
            values[rows] = self._compute_q_values(observations).gather(1, actions)[:, 0].numpy()
        self.values, self.targets = values, targets


def compute_horizon(gamma: float, iteration_count: int) -> float:
    """Return the upper bound on the ratio of a return to the largest reward."""
    return 1 / max(1 - gamma, 1 / max(iteration_count, MIN_HORIZON))


def _compute_rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.square(errors).mean()))

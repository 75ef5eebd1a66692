"""Keeps a categorical support wide enough for the returns, so that no target is clipped silently."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch as th

from sb3_qext.learning.distributions import get_atoms
from sb3_qext.learning.divergence import make_divergence_error
from sb3_qext.learning.support_refit import refit_support
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.tensors import Batch

type Bounds = tuple[float, float]

GROWTH_FACTOR = 1.5
"""A bound that moves is set to this multiple of itself, or of the target beyond it."""
EDGE_FRACTION = 0.1
"""A clipped target whose mean is within this fraction of the support from a bound moves that bound."""
BIAS_SMOOTHING = 0.02
MAX_SUPPORT_WIDTH = 1e18
# The sample of the replay buffer on which a refit preserves the Q-values.
REFIT_BATCH_COUNT, REFIT_BATCH_SIZE = 4, 128


class SupportMonitor:
    """Measures how much the projection clips, and widens the support.

    A bound is too tight if a clipped target has its mean close to it or beyond it, which detects a large reward in its
    first batch; or if the clipping, summed over the horizon, would shift the values by half an atom.
    """

    def __init__(self) -> None:
        self.bias = [0.0, 0.0]
        """Running estimate of how far clipping raises values at the lower bound, and lowers them at the upper."""
        self._has_warned = False

    def reset_bias(self) -> None:
        self.bias = [0.0, 0.0]

    def state_dict(self) -> dict[str, list[float]]:
        return {"bias": list(self.bias)}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self.bias = list(state["bias"])

    def widen_support(
        self,
        networks: Sequence[ValueNetwork],
        batch: Batch,
        target_means: th.Tensor,
        sample_batch: Callable[[int], Batch],
        *,
        is_fixed: bool,
    ) -> bool:
        """Widen the support of all ``networks`` if the targets of ``batch`` were clipped. Return whether it changed.

        :param sample_batch: Returns a batch of the given size from the replay buffer.
        :param is_fixed: The user has set the bounds, so only warn.
        """
        atoms = get_atoms(networks[0].distribution)
        bounds = self._propose_bounds(atoms, batch, target_means)
        if bounds is None:
            return False
        if not bounds[1] - bounds[0] < MAX_SUPPORT_WIDTH:
            raise make_divergence_error(f"returns span from {bounds[0]:.3g} to {bounds[1]:.3g}", batch)
        if is_fixed:
            self._warn_of_clipping(atoms, bounds)
            return False
        if networks[0].has_frozen_outputs():
            return _move_atoms(networks, _limit_to_attainable_returns(bounds, atoms, batch))
        batches = [batch, *(sample_batch(REFIT_BATCH_SIZE) for _ in range(REFIT_BATCH_COUNT))]
        for network in networks:
            refit_support(network, *bounds, batches)
        return True

    def _propose_bounds(self, atoms: th.Tensor, batch: Batch, target_means: th.Tensor) -> Bounds | None:
        low, *inner_atoms, high = atoms.tolist()
        width = high - low
        spacing = width / (len(inner_atoms) + 1)
        targets, clipped_targets = target_means.cpu().numpy()
        horizon = 1 / max(1 - float(batch.discounts.mean()), 1e-3)

        bounds = [low, high]
        for side, sign in enumerate((-1, 1)):
            # Multiplied by `sign`, both bounds are upper bounds.
            excess, bound = np.maximum(sign * (targets - clipped_targets), 0), sign * bounds[side]
            self.bias[side] += BIAS_SMOOTHING * (float(excess.sum()) / len(excess) * horizon - self.bias[side])
            max_target = float((sign * targets)[excess > 1e-3 * spacing].max(initial=-np.inf))
            if max_target > bound - EDGE_FRACTION * width or self.bias[side] > spacing / 2:
                # Moving to the fixed point of the median reward at once saves several refits.
                fixed_point = sign * float(batch.rewards.median()) * horizon
                bounds[side] = sign * max(
                    GROWTH_FACTOR * max(max_target, bound), (1 + EDGE_FRACTION) * fixed_point, bound + width / 4
                )
                self.bias[side] = 0.0
        return None if bounds == [low, high] else (bounds[0], bounds[1])

    def _warn_of_clipping(self, atoms: th.Tensor, bounds: Bounds) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Returns fall outside the fixed support [{atoms[0]:.4g}, {atoms[-1]:.4g}] and are clipped, which "
                f"biases the Q-values. Widen it to at least [{bounds[0]:.4g}, {bounds[1]:.4g}], or omit `v_min` and "
                "`v_max` so that it is fitted automatically.",
                stacklevel=2,
            )


def _limit_to_attainable_returns(bounds: Bounds, atoms: th.Tensor, batch: Batch) -> Bounds | None:
    """Limit ``bounds`` to the returns that the batch's rewards allow; return None if ``atoms`` cover those.

    Without a refit, wider atoms scale up the Q-values, whose targets would be clipped again indefinitely.
    """
    low, high = atoms[0].item(), atoms[-1].item()
    horizon = 1 / max(1 - float(batch.discounts.max()), 1e-3)
    min_return, max_return = (float(reward) * horizon for reward in batch.rewards.aminmax())
    limited_bounds = (
        max(bounds[0], (1 + EDGE_FRACTION) * min_return) if min_return < low else low,
        min(bounds[1], (1 + EDGE_FRACTION) * max_return) if max_return > high else high,
    )
    return None if limited_bounds == (low, high) else limited_bounds


def _move_atoms(networks: Sequence[ValueNetwork], bounds: Bounds | None) -> bool:
    """Move only the atoms. The trainable layers below the frozen output layers then learn the values again."""
    if bounds is None:
        return False
    for network in networks:
        atoms = get_atoms(network.distribution)
        atoms.copy_(th.linspace(*bounds, len(atoms)))
    return True

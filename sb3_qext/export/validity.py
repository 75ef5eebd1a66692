"""A graph cannot raise an error, so a row that has no valid action gets a sentinel outside the action space."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_qext.choices import Choices


def get_invalid_action(space: spaces.Space) -> np.ndarray:
    """NaN for floats, and otherwise one less than the lowest value of each dimension, in the space's dtype."""
    shape = space.shape or ()
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return np.full(shape, np.nan, space.dtype)
    lowest = space.low.astype(np.int64) if isinstance(space, spaces.Box) else Choices(space).starts
    return (lowest - 1).reshape(shape).astype(space.dtype)


class ObservationCheck(nn.Module):
    """Returns ``[batch]``: whether a row is finite and, for a discrete space, in range. Box bounds do not apply.

    :param allows_infinity: Whether infinite values are valid.
    """

    low: th.Tensor
    high: th.Tensor

    def __init__(self, space: spaces.Space, allows_infinity: bool) -> None:
        super().__init__()
        if isinstance(space, spaces.Box):
            high = np.array(np.inf if allows_infinity else np.finfo(np.float64).max)
            low = -high
        else:
            choices = Choices(space)
            low, high = choices.starts, choices.starts + choices.sizes - 1
        self.can_be_invalid = not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating)
        self.register_buffer("low", th.tensor(low, dtype=th.float64))
        self.register_buffer("high", th.tensor(high, dtype=th.float64))

    def forward(self, batch: th.Tensor) -> th.Tensor:
        if not self.can_be_invalid:
            return batch.new_ones(batch.shape[0], dtype=th.bool)
        rows = batch.reshape(batch.shape[0], -1).double()
        # Both comparisons are false for NaN.
        return ((rows >= self.low) & (rows <= self.high)).all(dim=1)


class MaskCheck(nn.Module):
    """Returns ``[batch]``: whether the masks allow the env's ``actions``."""

    column_offsets: th.Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        choices = Choices(space)
        self.register_buffer("column_offsets", th.tensor(choices.offsets - choices.starts))

    def forward(self, actions: th.Tensor, masks: th.Tensor) -> th.Tensor:
        return masks.gather(1, actions.long().reshape(actions.shape[0], -1) + self.column_offsets).all(dim=1)

"""Any discrete action space, as a row of dimensions that each choose from 0 to a size."""

import math
from functools import cached_property

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MAX_AUTO_COMBINATIONS = 256
"""Up to this many combinations, ``branching="auto"`` gives the network one output for each."""
MAX_COMBINATIONS = 100_000


class Choices:
    """A mask has one entry for each choice of each dimension in turn, as in sb3-contrib: ``width`` in all."""

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, DISCRETE_SPACES):
            raise ValueError(
                f"This agent needs Discrete, MultiDiscrete or MultiBinary actions, and the env has {space}; "
                "`NAF` takes Box."
            )
        self.space = space
        self.shape: tuple[int, ...] = space.shape or ()
        if isinstance(space, spaces.MultiBinary):
            sizes, starts = np.full(space.shape, 2), np.zeros(space.shape)
        else:
            sizes, starts = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
        self.sizes, self.starts = np.ravel(sizes).astype(np.int64), np.ravel(starts).astype(np.int64)
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.is_plain_discrete = isinstance(space, spaces.Discrete) and space.start == 0 and space.dtype == np.int64
        self.width = int(self.sizes.sum())
        self.n_combinations = math.prod(self.sizes.tolist())

    @cached_property
    def strides(self) -> np.ndarray:
        """A combination's index is the sum of its choices times these; the last dimension varies fastest."""
        return self.n_combinations // np.cumprod(self.sizes)

    @cached_property
    def combinations(self) -> np.ndarray:
        """``[combinations, dimensions]``."""
        return np.arange(self.n_combinations)[:, None] // self.strides % self.sizes

    @cached_property
    def is_valid_choice(self) -> np.ndarray:
        """``[dimensions, largest size]``: which entries of this padded grid are valid choices."""
        return np.arange(self.sizes.max()) < self.sizes[:, None]

    @cached_property
    def columns(self) -> np.ndarray:
        """``[dimensions, largest size]``: each choice's index in a mask."""
        return (self.offsets[:, None] + np.arange(self.sizes.max())) * self.is_valid_choice

    def should_branch(self, branching: bool | str | None) -> bool:
        if branching is False and len(self.sizes) > 1 and self.n_combinations > MAX_COMBINATIONS:
            raise ValueError(
                f"{self.space} has more than {MAX_COMBINATIONS:,} actions, too many for an output each: omit "
                "`branching=False`."
            )
        return len(self.sizes) > 1 and (
            self.n_combinations > MAX_AUTO_COMBINATIONS if branching == "auto" else bool(branching)
        )

    def get_legal_combinations(self, masks: np.ndarray) -> np.ndarray:
        """Turn ``[batch, width]`` into ``[batch, combinations]``."""
        return masks if len(self.sizes) == 1 else np.all(masks[:, self.combinations + self.offsets], axis=2)

    def convert_masks(self, value: ArrayLike, row_count: int) -> np.ndarray:
        """Validate the masks of an env or a caller, and return them as ``[rows, width]``."""
        try:
            masks = np.asarray(value)
        except ValueError:
            # For example, a list with one array per dimension.
            masks = np.empty(len(value), object)  # type: ignore[arg-type]
        if (
            masks.dtype == object
            or masks.size != row_count * self.width
            or (masks.ndim > 1 and row_count > 1 and len(masks) != row_count)
        ):
            raise ValueError(
                f"An action mask for {self.space} is a flat array of {self.width} flags, one for each choice of each "
                f"dimension. For {row_count} observation(s) the masks have the shape {masks.shape}."
            )
        if masks.dtype != bool and not ((masks == 0) | (masks == 1)).all():
            raise ValueError(f"An action mask holds True or 1 for a legal action, and else False or 0, not {masks}.")
        masks = masks.astype(bool).reshape(row_count, self.width)
        if not np.logical_or.reduceat(masks, self.offsets, axis=1).all():
            raise ValueError(
                "An action mask allows no action in a state that is not terminal: terminate the episode there, or "
                "keep a no-op choice legal in every dimension."
            )
        return masks

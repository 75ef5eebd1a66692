"""Converts between the actions of an env and their stored form, which the buffer and the network use."""

from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_qext.choices import Choices

# Some envs write infinity as the largest float.
MAX_FINITE_BOUND = 1e18


class HashableAction(np.ndarray):
    """One Discrete action. It is a 0-d array, as SB3 returns, and a dict key, as Gymnasium's toy-text envs need."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> np.ndarray:  # type: ignore[override]
        # Arithmetic returns the same types as for a plain array.
        return array[()] if return_scalar else array


def unbatch_action(actions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the only action of a batch, in the ``shape`` of its space."""
    return actions.reshape(shape) if shape else actions.reshape(()).view(HashableAction)


class ActionCodec(Protocol):
    """Stored actions have the shape ``[envs, action dimensions]``."""

    def sample_actions(
        self, env_count: int, generator: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray: ...

    def to_env(self, stored_actions: np.ndarray) -> np.ndarray: ...


class DiscreteCodec:
    """Stored actions are flat and zero-based, regardless of the space's shape and start."""

    def __init__(self, space: spaces.Space) -> None:
        self.choices = Choices(space)

    def sample_actions(
        self, env_count: int, generator: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Each dimension is uniform over its legal choices."""
        choices = self.choices
        if masks is None:
            return (generator.random((env_count, len(choices.sizes))) * choices.sizes).astype(np.int64)
        legal = masks[:, choices.columns] & choices.is_valid_choice
        return np.where(legal, generator.random(legal.shape), -1).argmax(axis=2)

    def to_env(self, stored_actions: np.ndarray) -> np.ndarray:
        if self.choices.is_plain_discrete:
            return stored_actions[:, 0]
        space = self.choices.space
        return (stored_actions + self.choices.starts).astype(space.dtype).reshape(-1, *self.choices.shape)


class BoxCodec:
    """Stored actions are flat and scaled to the box from -1 to 1, as in SB3."""

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Box):
            raise ValueError(
                f"This agent needs a Box action space, and the env has {space}; `DQN` takes discrete ones."
            )
        self._space = space
        self._low, self._high = space.low.flatten().astype(np.float64), space.high.flatten().astype(np.float64)
        if not (np.abs([self._low, self._high]) < MAX_FINITE_BOUND).all():
            raise ValueError(
                f"The best action cannot be searched for in the unbounded space {space}: give the env's action space "
                "finite bounds, for instance with Gymnasium's `TransformAction`."
            )
        self._center, self._radius = (self._high + self._low) / 2, (self._high - self._low) / 2
        self._is_integer = not np.issubdtype(space.dtype, np.floating)
        self.n_dimensions = len(self._low)

    def sample_actions(
        self, env_count: int, generator: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray:
        return 2 * generator.random((env_count, self.n_dimensions), np.float32) - 1

    def to_env(self, stored_actions: np.ndarray) -> np.ndarray:
        actions = self._center + self._radius * stored_actions.reshape(-1, self.n_dimensions)
        # Rounding could otherwise exceed a bound.
        actions = np.minimum(np.maximum(actions.round() if self._is_integer else actions, self._low), self._high)
        return actions.astype(self._space.dtype).reshape(-1, *self._space.shape)

    def to_stored(self, actions: np.ndarray) -> np.ndarray:
        offsets = actions.reshape(-1, self.n_dimensions) - self._center
        return (offsets / np.where(self._radius > 0, self._radius, 1)).astype(np.float32)

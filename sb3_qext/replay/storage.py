"""The observation storages of a replay buffer.

A row holds one step of every env. The transition of env ``env_index`` in ``row`` has the flat index
``row * n_envs + env_index``.
"""

import math
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3_qext.tensors import ArrayTree, StateDict


class Storage(Protocol):
    @property
    def observations(self) -> ArrayTree:
        """``[rows, envs, ...]``, like the attribute of SB3's buffers."""

    @property
    def next_observations(self) -> ArrayTree: ...

    def write(self, row: int, observations: ArrayTree, next_observations: ArrayTree) -> list[int]:
        """Store a row, and return the envs whose observation differs from the previous row's next observation."""

    def read(self, indices: np.ndarray) -> ArrayTree: ...

    def read_next(self, indices: np.ndarray) -> ArrayTree: ...

    def estimate_transition_bytes(self, first_observation: ArrayTree | None) -> float: ...

    def state_dict(self, n_rows: int) -> StateDict:
        """Return the first ``n_rows`` rows, without copying them."""

    def load_state_dict(self, state: StateDict) -> None: ...


class _ArrayStorage:
    """The arrays are allocated on first use, and the operating system commits their pages as they are written."""

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._shape = (n_rows, n_envs, *shape)
        self._row_shape = (n_envs, *shape)
        self._flat_shape = (n_rows * n_envs, *shape)
        self._dtype = np.dtype(dtype)

    @cached_property
    def observations(self) -> np.ndarray:
        return np.zeros(self._shape, self._dtype)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.observations.reshape(self._flat_shape).take(indices, 0)

    def estimate_transition_bytes(self, first_observation: np.ndarray | None) -> float:
        return math.prod(self._shape[2:]) * self._dtype.itemsize


class PlainStorage(_ArrayStorage):
    """Stores both observations of each transition."""

    @cached_property
    def next_observations(self) -> np.ndarray:
        return np.zeros(self._shape, self._dtype)

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> list[int]:
        stored, previous = self.observations[row], self.next_observations[row - 1]
        stored[:] = reshape_row(observations, self._row_shape)
        # Comparing bytes is ten times faster than NumPy on small arrays, and a NaN equals itself.
        discontinuous_envs = [] if stored.tobytes() == previous.tobytes() else _find_differing_envs(stored, previous)
        self.next_observations[row] = reshape_row(next_observations, self._row_shape)
        return discontinuous_envs

    def read_next(self, indices: np.ndarray) -> np.ndarray:
        return self.next_observations.reshape(self._flat_shape).take(indices, 0)

    def estimate_transition_bytes(self, first_observation: np.ndarray | None) -> float:
        return 2 * super().estimate_transition_bytes(first_observation)

    def state_dict(self, n_rows: int) -> StateDict:
        return {"observations": self.observations[:n_rows], "next_observations": self.next_observations[:n_rows]}

    def load_state_dict(self, state: StateDict) -> None:
        n_rows = len(state["observations"])
        self.observations[:n_rows] = state["observations"]
        self.next_observations[:n_rows] = state["next_observations"]


class ChainedStorage(_ArrayStorage):
    """Halves the memory: a next observation is read from the following row, and stored separately if it differs."""

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(n_rows, n_envs, shape, dtype)
        self._capacity = n_rows * n_envs
        self._detached: dict[int, np.ndarray] = {}

    @property
    def next_observations(self) -> np.ndarray:
        raise AttributeError("With `optimize_memory_usage=True`, the buffer has no `next_observations` array.")

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> list[int]:
        stored = self.observations[row]
        stored[:] = reshape_row(observations, self._row_shape)
        n_envs, discontinuous_envs = len(stored), []
        for env_index, next_observation in enumerate(reshape_row(next_observations, self._row_shape)):
            index = row * n_envs + env_index
            previous_index = (index - n_envs) % self._capacity
            previous = self._detached.get(previous_index)
            if previous is not None and previous.tobytes() == stored[env_index].tobytes():
                del self._detached[previous_index]
            else:
                discontinuous_envs.append(env_index)
            self._detached[index] = next_observation.astype(stored.dtype)
        return discontinuous_envs

    def read_next(self, indices: np.ndarray) -> np.ndarray:
        observations = self.read((indices + self.observations.shape[1]) % self._capacity)
        for batch_index, index in enumerate(indices.tolist()):
            if index in self._detached:
                observations[batch_index] = self._detached[index]
        return observations

    def state_dict(self, n_rows: int) -> StateDict:
        return {
            "observations": self.observations[:n_rows],
            "detached_indices": np.fromiter(self._detached, np.int64),
            "detached_observations": np.array(list(self._detached.values()), self._dtype),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.observations[: len(state["observations"])] = state["observations"]
        observations = map(np.array, state["detached_observations"])
        self._detached = dict(zip(state["detached_indices"].tolist(), observations, strict=True))


class DictStorage:
    """One storage for each entry of a Dict observation."""

    def __init__(self, storages: dict[str, Storage]) -> None:
        self._storages = storages

    @property
    def observations(self) -> dict[str, np.ndarray]:
        return {key: storage.observations for key, storage in self._storages.items()}

    @property
    def next_observations(self) -> dict[str, np.ndarray]:
        return {key: storage.next_observations for key, storage in self._storages.items()}

    def write(
        self, row: int, observations: dict[str, np.ndarray], next_observations: dict[str, np.ndarray]
    ) -> list[int]:
        discontinuous_envs = []
        for key, storage in self._storages.items():
            discontinuous_envs += storage.write(row, observations[key], next_observations[key])
        return discontinuous_envs

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {key: storage.read(indices) for key, storage in self._storages.items()}

    def read_next(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {key: storage.read_next(indices) for key, storage in self._storages.items()}

    def estimate_transition_bytes(self, first_observation: dict[str, np.ndarray] | None) -> float:
        entries = first_observation or {}
        return sum(storage.estimate_transition_bytes(entries.get(key)) for key, storage in self._storages.items())

    def state_dict(self, n_rows: int) -> StateDict:
        return {str(key): storage.state_dict(n_rows) for key, storage in self._storages.items()}

    def load_state_dict(self, state: StateDict) -> None:
        for key, storage in self._storages.items():
            storage.load_state_dict(state[str(key)])


def reshape_row(observations: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Add or remove axes of size 1: Discrete observations have no feature axis, and one env may omit the env axis."""
    row = np.asarray(observations)
    if (actual_shape := row.shape) == shape:
        return row
    if (*actual_shape, 1) != shape and row.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"Expected observations of shape {shape}, with the envs on the first axis, got {actual_shape}."
        )
    return row.reshape(shape)


def _find_differing_envs(first: np.ndarray, second: np.ndarray) -> list[int]:
    return [index for index in range(len(first)) if first[index].tobytes() != second[index].tobytes()]

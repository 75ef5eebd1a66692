"""Maps the observations of a space to state indices, which are the rows of a Q-table."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, SupportsInt

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.checks import COUNT
from sb3_qext.envs.nested import SEPARATOR, flatten_nested_observation
from sb3_qext.tensors import ArrayTree

type AxisBins = int | Sequence[float] | None
type Bins = int | Sequence[AxisBins] | None
type SubspaceKey = str | int | None

DEFAULT_BIN_COUNT = 10
# Some envs use the largest float in place of infinity.
_UNBOUNDED_THRESHOLD = 1e30


class Axis(NamedTuple):
    """The discretization of one scalar of an observation."""

    size: int
    get_index: Callable[..., int]
    """Raises a ValueError for a value that has no index."""
    compute_positions: Callable[[th.Tensor], th.Tensor]
    """`get_index` for a float64 column, before clipping and rounding down."""
    description: str
    """Saved with the table, and compared when it is loaded."""


class StateIndex:
    """Has one axis for each scalar in an observation. A state is a row-major index into the grid of these axes."""

    def __init__(self, space: spaces.Space, bins: Bins) -> None:
        self.space = space
        self.bins = bins
        subspaces = get_subspaces(space)
        self._shapes = {key: subspace.shape or () for key, subspace in subspaces.items()}
        axis_bins = iter(_expand_bins(bins, list(subspaces.values())))
        self._axes = [axis for subspace in subspaces.values() for axis in _make_axes(subspace, axis_bins)]
        self.shape = tuple(axis.size for axis in self._axes)

    def describe_grid(self) -> str:
        """Two instances with the same description map each observation to the same state."""
        return "; ".join(axis.description for axis in self._axes)

    def get_states(self, observations: ArrayTree) -> list[int]:
        """Return the states of a batch from a VecEnv. Plain Python is faster than NumPy for a few envs."""
        arrays = [observations if key is None else observations[key] for key in self._shapes]
        n_envs = len(arrays[0])
        columns = [column for array in arrays for column in array.reshape(n_envs, -1).T.tolist()]
        states = [0] * n_envs
        for (size, get_index, _, _), column in zip(self._axes, columns, strict=True):
            for env_index, value in enumerate(column):
                try:
                    states[env_index] = states[env_index] * size + get_index(value)
                except ValueError:
                    raise ValueError(f"An observation contains {value}, which is not in {self.space}.") from None
        return states

    def get_state_tensor(self, observations: ArrayTree) -> th.Tensor:
        """`get_states` in a form that can be exported. A value that has no index gets the nearest one."""
        tensors = [observations if key is None else observations[key] for key in self._shapes]
        columns = [column for tensor in tensors for column in tensor.double().reshape(tensor.shape[0], -1).unbind(1)]
        states = th.zeros((), dtype=th.int64)
        for axis, column in zip(self._axes, columns, strict=True):
            states = states * axis.size + axis.compute_positions(column).clamp(0, axis.size - 1).long()
        return states

    def to_batch(self, observation: ArrayTree) -> tuple[ArrayTree, bool]:
        """Return one observation or a batch as a batch, and whether it was a batch."""
        if None not in self._shapes and any(SEPARATOR in str(key) for key in self._shapes):
            observation = flatten_nested_observation(observation, self.space)
        if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
            raise self._make_observation_error("the tuple that `reset` returns. Write `obs, info = env.reset()`")
        try:
            arrays = {key: np.asarray(observation if key is None else observation[key]) for key in self._shapes}
        except LookupError, TypeError:
            raise self._make_observation_error(f"{observation!r:.200}") from None
        shapes = [array.shape for array in arrays.values()]
        batch_shape = shapes[0][: len(shapes[0]) - len(next(iter(self._shapes.values())))][:1]
        has_extra_entries = None not in arrays and len(observation) != len(arrays)
        if has_extra_entries or shapes != [batch_shape + shape for shape in self._shapes.values()]:
            raise self._make_observation_error(f"{observation!r:.200}")
        batch = {key: array if batch_shape else array[None] for key, array in arrays.items()}
        return batch.get(None, batch), bool(batch_shape)

    def _make_observation_error(self, actual: str) -> ValueError:
        return ValueError(f"Expected one observation in {self.space}, or a batch as a VecEnv returns it, got {actual}.")


def get_subspaces(space: spaces.Space) -> dict[SubspaceKey, spaces.Space]:
    """Return the entries of a Dict by key, those of a Tuple by index, and any other space under None."""
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return {index: space[index] for index in range(len(space))}
    return {None: space}


def _expand_bins(bins: Bins, subspaces: list[spaces.Space]) -> list[AxisBins]:
    """Return one entry for each Box dimension."""
    dimension_count = sum(subspace.low.size for subspace in subspaces if isinstance(subspace, spaces.Box))
    if bins is not None and dimension_count == 0:
        raise ValueError(f"`bins={bins!r}` discretizes Box observations, and this env has none. Omit `bins`.")
    entries: list[AxisBins] = list(bins) if isinstance(bins, Sequence | np.ndarray) else [bins] * dimension_count
    if len(entries) != dimension_count:
        raise ValueError(f"`bins` needs an entry for each of {dimension_count} Box dimensions, and has {len(entries)}.")
    return entries


def _make_axes(space: spaces.Space, axis_bins: Iterator[AxisBins]) -> list[Axis]:
    if isinstance(space, spaces.Discrete):
        return [_make_integer_axis(space.start, space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(map(_make_integer_axis, space.start.flat, space.nvec.flat, strict=True))
    if isinstance(space, spaces.MultiBinary):
        return [_make_integer_axis(0, 2)] * math.prod(space.shape)
    if isinstance(space, spaces.Box):
        lows = np.where(space.bounded_below, space.low, -np.inf).ravel().tolist()
        highs = np.where(space.bounded_above, space.high, np.inf).ravel().tolist()
        is_integer = not np.issubdtype(space.dtype, np.floating)
        return [_make_box_axis(low, high, next(axis_bins), is_integer) for low, high in zip(lows, highs, strict=True)]
    raise ValueError(f"A table cannot index observations in {space}. Use `DQN`, or transform the observations.")


def _make_integer_axis(start: SupportsInt, size: SupportsInt) -> Axis:
    start, size = int(start), int(size)
    return Axis(size, range(start, start + size).index, partial(th.sub, other=start), f"{size} values from {start}")


def _make_box_axis(low: float, high: float, bins: AxisBins, is_integer: bool) -> Axis:
    if isinstance(bins, Sequence | np.ndarray) and not isinstance(bins, str):
        edges = np.asarray(bins, float)
        if edges.ndim != 1 or not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
            raise ValueError(f"The edges in `bins` must be finite numbers in increasing order, not {bins!r}.")
        get_index, compute_positions = partial(_bisect_edges, edges.tolist()), partial(_count_edges, th.tensor(edges))
        return Axis(len(edges) + 1, get_index, compute_positions, f"edges {edges.tolist()}")
    if bins is not None:
        COUNT.check("bins", bins)
    if bins == 1 or low == high:
        return _make_integer_axis(0, 1)._replace(get_index=partial(_bisect_edges, []))
    if max(-low, high) >= _UNBOUNDED_THRESHOLD:
        raise ValueError(
            f"A Box dimension from {low:g} to {high:g} cannot be divided into equal bins. Give `bins` one entry per "
            "dimension, with the edges for each unbounded one, as in `bins=[6, [-0.5, 0, 0.5]]`."
        )
    if bins is None and is_integer:
        return _make_integer_axis(low, high - low + 1)
    size, width = int(bins or DEFAULT_BIN_COUNT), high - low
    return Axis(
        size,
        partial(_get_uniform_bin, low, width, size),
        partial(_compute_uniform_positions, th.tensor([low, width, size], dtype=th.float64)),
        f"{size} bins from {low:.12g} to {low + width:.12g}",
    )


def _bisect_edges(edges: list[float], value: float) -> int:
    if math.isnan(value):
        raise ValueError
    return bisect.bisect_right(edges, value)


def _count_edges(edges: th.Tensor, column: th.Tensor) -> th.Tensor:
    return (column[:, None] >= edges).sum(dim=1)


def _get_uniform_bin(low: float, width: float, size: int, value: float) -> int:
    # As the first argument, a NaN propagates through `max` and `min`, and `int` then raises a ValueError.
    return int(min(max((value - low) / width * size, 0), size - 1))


def _compute_uniform_positions(grid: th.Tensor, column: th.Tensor) -> th.Tensor:
    # The bounds are a tensor, since the ONNX exporter would round Python floats to float32.
    low, width, size = grid.unbind()
    return (column - low) / width * size

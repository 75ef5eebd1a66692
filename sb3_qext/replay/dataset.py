"""Validates the columns of an offline dataset, and converts them to one layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_qext.choices import Choices
from sb3_qext.replay.dataset_sources import Columns, RawDataset, select_rows
from sb3_qext.tensors import ArrayTree, Observations, get_batch_size, map_observations

# A pass over the dataset processes this many bytes of observations at a time, and at most this many rows.
CHUNK_BYTES, CHUNK_ROWS = 2**24, 8192
# Larger integers are more likely measurements or ids than the elements of a Discrete space.
MAX_INFERRED_SIZE = 10_000
_OBSERVATION_COLUMNS = ("observations", "next_observations")


class Transitions(NamedTuple):
    """One row per step. A truncated step is not a termination, and its row has the episode's final observation."""

    observations: Observations
    actions: np.ndarray
    """``[rows]`` of zero-based indices."""
    rewards: np.ndarray
    terminations: np.ndarray
    next_observations: Observations


def iterate_chunks(data: Transitions) -> Iterator[slice]:
    arrays = data.observations.values() if isinstance(data.observations, dict) else [data.observations]
    chunk_size = min(max(CHUNK_BYTES // sum(array[0].nbytes for array in arrays), 1), CHUNK_ROWS)
    return (slice(start, start + chunk_size) for start in range(0, len(data.rewards), chunk_size))


def infer_action_space(dataset: RawDataset) -> spaces.Space:
    """Return the dataset's declared action space, or else the smallest Discrete space that contains its actions."""
    if dataset.action_space is not None:
        return dataset.action_space
    return _infer_discrete_space("action", [_flatten_columns(dataset.columns)["actions"]])


def infer_observation_space(dataset: RawDataset) -> spaces.Space:
    """Return the dataset's declared observation space, or else the simplest space that contains its observations."""
    if dataset.observation_space is not None:
        return dataset.observation_space
    columns = _flatten_columns(dataset.columns)
    observations = columns["observations"]
    samples = [columns[name] for name in _OBSERVATION_COLUMNS if type(columns.get(name)) is type(observations)]
    if not isinstance(observations, dict):
        return _infer_array_space(samples)
    return spaces.Dict(
        {key: _infer_array_space([sample.get(key, array) for sample in samples]) for key, array in observations.items()}
    )


def _infer_discrete_space(kind: str, arrays: list[np.ndarray]) -> spaces.Discrete:
    low, high = min(0, *(int(array.min()) for array in arrays)), max(int(array.max()) for array in arrays)
    if high - low >= MAX_INFERRED_SIZE:
        raise ValueError(
            f"The {kind}s range from {low} to {high}, and an inferred Discrete space has at most "
            f"{MAX_INFERRED_SIZE:,} values. Pass `{kind}_space`."
        )
    return spaces.Discrete(high - low + 1, start=low)


def _infer_array_space(arrays: list[np.ndarray]) -> spaces.Space:
    shape, dtype = arrays[0].shape[1:], arrays[0].dtype
    if dtype.kind in "iu" and shape in ((), (1,)) and min(array.min() for array in arrays) >= 0:
        return _infer_discrete_space("observation", arrays)
    if dtype == np.uint8 and len(shape) == 3:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape or (1,))


def to_channels_first(space: spaces.Space) -> spaces.Space:
    """Return the space with its images transposed, as SB3's networks receive them."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, to_channels_first(subspace)) for key, subspace in space.items()])
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def make_transitions(
    dataset: RawDataset, observation_space: spaces.Space, action_space: spaces.Discrete
) -> Transitions:
    """For invalid data, raise a ValueError that names the column and the first invalid row."""
    columns = _flatten_columns(dataset.columns)
    actions = (_convert_column("actions", columns["actions"], action_space) - action_space.start).astype(np.int64)
    rewards = _convert_column("rewards", columns["rewards"], spaces.Box(-np.inf, np.inf, (), np.float64))
    terminations, truncations = _read_episode_ends(columns)
    observations = _convert_column("observations", columns["observations"], observation_space)
    if "next_observations" in columns:
        next_observations = _convert_column("next_observations", columns["next_observations"], observation_space)
        return Transitions(observations, actions, rewards, terminations, next_observations)

    if truncations is None:
        raise ValueError(
            "`dataset` has no `next_observations`. They can be derived from the following rows only if `truncations` "
            "marks the truncated episodes. Add either column."
        )
    # A truncated row is dropped, since its next observation is unknown. That of a termination is never used.
    last_index = get_batch_size(observations) - 1
    has_successor = ~truncations
    has_successor[-1] = last_index == len(rewards)
    rows = np.flatnonzero(has_successor | terminations)
    if len(rows) == 0:
        raise ValueError("`dataset` has no `next_observations`, and no row from which they can be derived.")
    next_observations = select_rows(observations, np.minimum(rows + 1, last_index))
    return Transitions(
        select_rows(observations, rows), actions[rows], rewards[rows], terminations[rows], next_observations
    )


def _flatten_columns(columns: Columns) -> Columns:
    """Check that the columns are finite and of equal length, and flatten the layout ``[steps, envs, ...]``."""
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if not isinstance(column, dict):
            arrays[name] = column
        elif name in _OBSERVATION_COLUMNS:
            arrays |= {f"{name}/{key}": array for key, array in column.items()}
        else:
            raise ValueError(f"`{name}` must be one array, not a dict.")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise ValueError(f"`{name}` must be an array of numbers with a row per step, not {array!r:.80}.")
        if array.size == 0:
            raise ValueError(f"`dataset` is empty: `{name}` has the shape {array.shape}.")
        if array.dtype.kind == "f":
            _check_values(np.isfinite(array), name, array, "NaN or infinite")

    rewards, has_next_observations = columns["rewards"], "next_observations" in columns
    lengths = {name: len(array) for name, array in arrays.items()}
    # A single trajectory may end with the observation after its last step.
    has_final_row = not has_next_observations and get_batch_size(columns["observations"]) == len(rewards) + 1
    for name, length in lengths.items():
        if length != len(rewards) + (has_final_row and name.startswith("observations")):
            raise ValueError(f"The columns of `dataset` have unequal lengths: {lengths}.")

    if rewards.ndim < 2 or (rewards.shape[1] == 1 and columns["actions"].ndim < 3):
        return columns
    if any(array.shape[1:2] != rewards.shape[1:2] for array in arrays.values()):
        shapes = {name: array.shape for name, array in arrays.items()}
        raise ValueError(f"`rewards` must be [steps], or all columns [steps, envs, ...], but the shapes are {shapes}.")
    if rewards.shape[1] > 1 and not has_next_observations:
        raise ValueError(
            f"`rewards` has the shape {rewards.shape}. The layout [steps, envs] needs `next_observations`."
        )
    return {
        name: map_observations(lambda array: array.reshape(-1, *array.shape[2:]), column)
        for name, column in columns.items()
    }


def _read_episode_ends(columns: Columns) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the terminations, and the truncations if the columns determine them."""
    terminations, truncations, dones = (
        _convert_column(name, columns[name], spaces.Discrete(2)).astype(bool) if name in columns else None
        for name in ("terminations", "truncations", "dones")
    )
    if terminations is not None:
        return terminations, dones & ~terminations if truncations is None and dones is not None else truncations
    if truncations is None:
        raise ValueError(
            "`dones` does not distinguish terminations from truncations, which must bootstrap. Add `truncations` (or "
            "`timeouts`), or name the column `terminations` if no episode was truncated."
        )
    return dones & ~truncations, truncations


def _convert_column(name: str, column: ArrayTree, space: spaces.Space) -> ArrayTree:
    """Return a copy with the shape and dtype of ``space``. Box bounds are not enforced, since envs exceed them."""
    keys = set(column) if isinstance(column, dict) else None
    if keys != (set(space.spaces) if isinstance(space, spaces.Dict) else None):
        description = "is one array" if keys is None else f"has the entries {sorted(keys)}"
        raise ValueError(f"`{name}` {description}, which does not match {space}.")
    if isinstance(space, spaces.Dict):
        return {key: _convert_column(f"{name}/{key}", column[key], subspace) for key, subspace in space.items()}

    shape = space.shape or ()
    if is_image_space(space) and column.shape[1:] != shape and column.shape[1:] == (*shape[1:], shape[0]):
        column = column.transpose(0, 3, 1, 2)
    if [size for size in column.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"A row of `{name}` has the shape {column.shape[1:]}, and must have {shape}.")
    column = column.reshape(len(column), *shape)
    if isinstance(space, spaces.Box):
        with np.errstate(over="ignore", invalid="ignore"):
            converted = column.astype(space.dtype)
        if column.dtype != space.dtype:
            is_valid = np.isfinite(converted) if converted.dtype.kind == "f" else converted == column
            _check_values(is_valid, name, column, f"not a {space.dtype}")
        return converted
    choices = Choices(space)
    indices = column - choices.starts.reshape(shape)
    is_valid = (indices >= 0) & (indices < choices.sizes.reshape(shape)) & (indices % 1 == 0)
    _check_values(is_valid, name, column, f"outside {space}")
    return column.astype(space.dtype)


def _check_values(is_valid: np.ndarray, name: str, column: np.ndarray, reason: str) -> None:
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise ValueError(
            f"`{name}` contains {column[index]} in row {index[0]}, which is {reason} "
            f"({is_valid.size - np.count_nonzero(is_valid):,} such values in total)."
        )

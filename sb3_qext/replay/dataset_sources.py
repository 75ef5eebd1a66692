"""Reads an offline dataset from each supported source into named columns. It runs no code from a file."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext.extras import require_extra
from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import ArrayTree, concatenate_observations, map_observations

# Names are compared in lower case, without punctuation.
COLUMN_ALIASES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "next_observations": ("nextobservations", "nextobservation", "nextobs", "obsnext", "nextstates", "nextstate"),
    "terminations": ("terminations", "termination", "terminated", "terminateds", "terminals", "terminal"),
    "truncations": ("truncations", "truncation", "truncated", "truncateds", "timeouts", "timeout"),
    "dones": ("dones", "done"),
}
_COLUMN_BY_ALIAS = {alias: name for name, aliases in COLUMN_ALIASES.items() for alias in aliases}
_MINARI_ID = re.compile(r"[-\w/]+-v\d+")

type Columns = dict[str, ArrayTree]


@runtime_checkable
class ColumnTable(Protocol):
    """A dict, a DataFrame or an open .npz file."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, key: str, /) -> object: ...


class MinariEpisode(Protocol):
    observations: ArrayTree


@runtime_checkable
class MinariDataset(Protocol):
    """The members of ``minari.MinariDataset`` that are used, since Minari is optional."""

    observation_space: spaces.Space
    action_space: spaces.Space

    def iterate_episodes(self) -> Iterable[MinariEpisode]: ...


type DatasetSource = ColumnTable | ReplayBuffer | MinariDataset | str | os.PathLike[str]


class RawDataset(NamedTuple):
    """Columns that are not validated yet, and the spaces if the source declares them."""

    columns: Columns
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None


def read_dataset(source: DatasetSource) -> RawDataset:
    if isinstance(source, ReplayBuffer):
        return _read_replay_buffer(source)
    if isinstance(source, MinariDataset):
        return _read_minari_dataset(source)
    if isinstance(source, ColumnTable):
        return RawDataset(_read_columns(source))
    if isinstance(source, str) and _MINARI_ID.fullmatch(source) and not Path(source).is_file():
        return _read_minari_dataset(_open_minari_dataset(source))
    if isinstance(source, str | os.PathLike):
        return _read_npz(Path(source).expanduser())
    raise ValueError(
        "`dataset` must be a dict of arrays, the path of an .npz file, a replay buffer, or a Minari dataset or its id, "
        f"not a {type(source).__name__}."
    )


def select_rows(column: ArrayTree, rows: slice | np.ndarray) -> ArrayTree:
    """Index the rows of an array, or of each entry of a Dict observation."""
    return map_observations(lambda array: array[rows], column)


def _read_npz(path: Path) -> RawDataset:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return RawDataset(_read_columns(archive))
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"`dataset` {path} is not a valid .npz file ({error}). Save the columns with `numpy.savez`. The "
                "file of a replay buffer must end in .pkl."
            ) from None


def _read_columns(table: ColumnTable) -> Columns:
    """Unknown columns are never read. The entries of a Dict observation may be named ``observations/KEY``."""
    columns: Columns = {}
    source_keys: dict[tuple[str, str], str] = {}
    for key in list(table.keys()):
        alias, _, entry = str(key).partition("/")
        name = _COLUMN_BY_ALIAS.get(re.sub(r"[\W_]", "", alias).lower())
        if name is None or (entry and "observations" not in name):
            continue
        for (other_name, other_entry), other_key in source_keys.items():
            if other_name == name and (entry == other_entry or not (entry and other_entry)):
                raise ValueError(f"The columns `{other_key}` and `{key}` both contain {name}. Remove one.")
        source_keys[name, entry] = key
        values = _read_column(table, key)
        columns[name] = columns.get(name, {}) | {entry: values} if entry else values
    missing = [f"`{name}`" for name in ("observations", "actions", "rewards") if name not in columns]
    if not columns.keys() & {"terminations", "dones"}:
        missing.append("`terminations`")
    if missing:
        raise ValueError(f"`dataset` has no column {' or '.join(missing)}. Its columns are {list(table.keys())}.")
    return columns


def _read_column(table: ColumnTable, key: str) -> ArrayTree:
    try:
        values = table[key]
        if isinstance(values, Mapping):
            return {entry: _read_column(values, entry) for entry in values}
        array = np.asarray(values)
        if array.dtype == object and array.size and isinstance(array.flat[0], Mapping):
            return {entry: np.asarray([row[entry] for row in array]) for entry in array.flat[0]}
        # A DataFrame stores a column of arrays as objects.
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"The column `{key}` cannot be read as one array of numbers: {error}. No pickle is loaded, so save "
            "numeric arrays with rows of equal shape, and the entries of a Dict observation as `observations/KEY`."
        ) from None


def _open_minari_dataset(dataset_id: str) -> MinariDataset:
    # Minari imports h5py when it opens the dataset.
    with require_extra():
        import minari
        from minari.dataset.minari_storage import MinariStorage  # type: ignore[import-untyped]
        from minari.storage import get_dataset_path  # type: ignore[import-untyped]

        directory = get_dataset_path(dataset_id) / "data"
        space_names = {"observation_space", "action_space"}
        if directory.exists() and not space_names <= MinariStorage.read_raw_metadata(directory).keys():
            raise ValueError(
                f"The Minari dataset {dataset_id!r} does not store its spaces, so Minari would call the entry point "
                f"that its `env_spec` names. If you trust it, pass `dataset=minari.load_dataset({dataset_id!r})`."
            )
        return minari.load_dataset(dataset_id, download=False)


def _read_minari_dataset(dataset: MinariDataset) -> RawDataset:
    episodes = list(dataset.iterate_episodes())
    if not episodes:
        raise ValueError("The Minari dataset has no episodes.")
    names = ("actions", "rewards", "terminations", "truncations")
    columns = {name: concatenate_observations([getattr(episode, name) for episode in episodes]) for name in names}
    for name, rows in {"observations": slice(-1), "next_observations": slice(1, None)}.items():
        columns[name] = concatenate_observations([select_rows(episode.observations, rows) for episode in episodes])
    return RawDataset(columns, dataset.observation_space, dataset.action_space)


def _read_replay_buffer(buffer: ReplayBuffer) -> RawDataset:
    """Return unnormalized one-step transitions, regardless of the buffer's ``n_steps``."""
    if not buffer.handle_timeout_termination:
        warnings.warn(
            "This buffer was filled with `handle_timeout_termination=False`, so time limits count as terminations.",
            stacklevel=2,
        )
    rows = np.arange(buffer.size())
    shares_observations = buffer.optimize_memory_usage and not isinstance(buffer, NStepReplayBuffer)
    if shares_observations:
        # SB3 has overwritten the oldest observation with the newest next observation.
        rows = rows[rows != buffer.pos]

    def flatten_rows(column: ArrayTree, rows: np.ndarray = rows) -> ArrayTree:
        return map_observations(lambda array: array[rows].reshape(-1, *array.shape[2:]), column)

    columns = {name: flatten_rows(getattr(buffer, name)) for name in ("observations", "actions", "rewards", "dones")}
    columns["truncations"] = flatten_rows(buffer.timeouts)
    if isinstance(buffer, NStepReplayBuffer):
        columns["next_observations"] = buffer.get_next_observations(rows)
        # sb3_qext's agents store zero-based actions.
        if isinstance(buffer.action_space, spaces.Discrete):
            columns["actions"] = columns["actions"] + buffer.action_space.start
    elif shares_observations:
        columns["next_observations"] = flatten_rows(buffer.observations, (rows + 1) % buffer.buffer_size)
    else:
        columns["next_observations"] = flatten_rows(buffer.next_observations)
    return RawDataset(columns, buffer.observation_space, buffer.action_space)

"""Converts the pickled state of sb3_qext's replay buffers in formats 1 and 2. That state is untyped."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_qext.replay.frames import FrameStorage, is_stored_as_frames, pack_frame_segments

# The `version` of the result of `migrate_pickled_buffer`.
_PICKLE_VERSION = 3

type _State = dict[str, Any]


def migrate_pickled_buffer(pickled: _State) -> _State:
    """`NStepReplayBuffer.__setstate__` calls this for a state of another version, and rejects a later one."""
    if "version" in pickled:
        return pickled
    state = migrate_buffer_state(pickled["attributes"], pickled["state"])
    return pickled | {"version": _PICKLE_VERSION, "state": state}


def migrate_buffer_state(attributes: _State, state: _State) -> _State:
    """Return the argument of ``load_state_dict``, given the buffer's saved attributes and its old state dict."""
    migrated = {"masks": None} | {
        name: value for name, value in state.items() if name not in ("format_version", "store")
    }
    storage, shape = state["store"], (state["layout"]["buffer_size"], attributes["n_envs"])
    migrated["storage"] = storage and _migrate_storage(storage, attributes["observation_space"], shape)
    if "priorities" not in state:
        return migrated
    annealed_beta = attributes.get("_annealed_beta")
    beta_schedule = None if annealed_beta is None else (attributes["beta"], annealed_beta)
    return {"recent_max_priority": 0.0, "recent_update_count": 0, "beta_schedule": beta_schedule} | migrated


def _migrate_storage(storage: _State, space: spaces.Space, shape: tuple[int, int]) -> _State:
    """:param shape: The capacity in rows, and the number of envs."""
    if isinstance(space, spaces.Dict):
        return {str(key): _migrate_storage(storage[key], subspace, shape) for key, subspace in space.items()}
    if "stacks" in storage:
        return pack_frame_segments(storage["stacks"], storage["next_stacks"])
    if is_stored_as_frames(space):
        return _split_into_frames(storage, shape)
    if "apart" not in storage:
        return storage
    return {
        "observations": storage["observations"],
        "detached_indices": np.array(list(storage["apart"]), np.int64),
        "detached_observations": np.array(list(storage["apart"].values())),
    }


def _split_into_frames(storage: _State, shape: tuple[int, int]) -> _State:
    """Format 1 stored images without splitting them into frames."""
    rows = storage["observations"]
    frames = FrameStorage(*shape, rows.shape[2:], rows.dtype)
    for row, observations in enumerate(rows):
        if "apart" in storage:
            following = enumerate(rows[(row + 1) % len(rows)], start=row * shape[1])
            next_observations = np.stack([storage["apart"].get(index, default) for index, default in following])
        else:
            next_observations = storage["next_observations"][row]
        frames.write(row, observations, next_observations)
    return frames.state_dict(len(rows))

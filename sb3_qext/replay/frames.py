"""An image storage that keeps one copy of each frame, however many stacks contain it."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, count
from types import EllipsisType
from typing import TypedDict

import numpy as np
import xxhash
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from sb3_qext.replay.storage import reshape_row
from sb3_qext.tensors import StateDict

FrameStack = tuple[bytes, ...]
type _AxisIndex = ArrayLike | slice | EllipsisType | None

# For smaller observations or frames, the overhead of the Python objects would exceed the saving.
MIN_OBSERVATION_BYTES, MIN_FRAME_BYTES = 1024, 256
# The overhead of CPython and the allocator for a frame, and for a transition with its tuple and two list entries.
_FRAME_OVERHEAD_BYTES, _TRANSITION_OVERHEAD_BYTES = 48, 64
# The number of rows on which the size of a transition is measured.
_MIN_MEASURED_ROWS, _MAX_MEASURED_ROWS = 256, 2048

FRAME_SEGMENTS_KEY = "frame_segments"
SEGMENT_BYTES = 2**24
# A frame that two segments share is held twice after `load_state_dict`, so segments must not be too short.
_MIN_SEGMENT_ROWS = 64


class FrameSegment(TypedDict):
    """Consecutive transitions of a `FrameStorage`. A checkpoint writes only the segments that have changed."""

    digest: str
    """A hash of the other two entries."""
    frames: list[bytes]
    """The distinct frames. `FrameStorage.load_state_dict` also accepts a uint8 array ``[frames, bytes]``."""
    frame_indices: np.ndarray
    """``[transitions, 2, frames per stack]``: indices into ``frames``, for the observation and the next observation."""


def is_stored_as_frames(space: spaces.Space) -> bool:
    shape = space.shape or ()
    return len(shape) > 1 and math.prod(shape) * np.dtype(space.dtype).itemsize >= MIN_OBSERVATION_BYTES


class FrameStorage:
    """Splits an observation into frames, and reuses those that equal a frame of the same env's previous observation.

    Only equal bytes are shared, so nothing is assumed about padding, resets or whether the observations are stacks at
    all. Each frame is a ``bytes`` object, which Python frees when the last transition that holds it is overwritten.
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._n_rows, self._n_envs, self._shape, self._dtype = n_rows, n_envs, shape, np.dtype(dtype)
        self._is_channels_last = len(shape) == 3 and shape[2] < shape[0]
        n_bytes, n_frames = math.prod(shape) * self._dtype.itemsize, shape[-1 if self._is_channels_last else 0]
        if n_bytes < n_frames * MIN_FRAME_BYTES:
            self._is_channels_last, n_frames = False, 1
        self._n_frames = n_frames
        self._zero_frame = bytes(n_bytes // n_frames)
        self._stacks: list[FrameStack] = []
        self._next_stacks: list[FrameStack] = []
        self._segment_rows = max(SEGMENT_BYTES // (len(self._zero_frame) * n_envs), _MIN_SEGMENT_ROWS)
        self._segment_cache: dict[int, FrameSegment] = {}

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> list[int]:
        n_envs, discontinuous_envs = self._n_envs, []
        observations = reshape_row(observations, (n_envs, *self._shape))
        next_observations = reshape_row(next_observations, (n_envs, *self._shape))
        start, previous_start = row * n_envs, (row - 1) % self._n_rows * n_envs
        previous_stacks = self._next_stacks[previous_start : previous_start + n_envs] or [()] * n_envs
        stacks, next_stacks = [], []
        for env_index, stack in enumerate(previous_stacks):
            frames = self._split_frames(observations[env_index])
            if frames != stack:
                discontinuous_envs.append(env_index)
                stack = self._deduplicate_frames(frames, stack)
            stacks.append(stack)
            next_stacks.append(self._deduplicate_frames(self._split_frames(next_observations[env_index]), stack))
        self._stacks[start : start + n_envs] = stacks
        self._next_stacks[start : start + n_envs] = next_stacks
        if self._segment_cache:
            self._segment_cache.pop(row // self._segment_rows, None)
        return discontinuous_envs

    def _split_frames(self, observation: np.ndarray) -> FrameStack:
        observation = np.asarray(observation, self._dtype).reshape(self._shape)
        frames = observation.transpose(2, 0, 1) if self._is_channels_last else observation
        return tuple(frame.tobytes() for frame in frames) if self._n_frames > 1 else (observation.tobytes(),)

    def _deduplicate_frames(self, frames: FrameStack, previous_stack: FrameStack) -> FrameStack:
        known_frames = {frame: frame for frame in (self._zero_frame, *previous_stack)}
        return tuple([known_frames.setdefault(frame, frame) for frame in frames])

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._join_frames(self._stacks, indices)

    def read_next(self, indices: np.ndarray) -> np.ndarray:
        return self._join_frames(self._next_stacks, indices)

    def _join_frames(self, stacks: list[FrameStack], indices: np.ndarray) -> np.ndarray:
        zero_stack = (self._zero_frame,) * self._n_frames
        selected = [stacks[index] if index < len(stacks) else zero_stack for index in indices.tolist()]
        pixels = np.frombuffer(bytearray().join(chain.from_iterable(selected)), self._dtype)
        if self._is_channels_last:
            return pixels.reshape(-1, self._n_frames, *self._shape[:2]).transpose(0, 2, 3, 1).copy()
        return pixels.reshape(-1, *self._shape)

    @property
    def observations(self) -> LazyObservationArray:
        return LazyObservationArray(self.read, (self._n_rows, self._n_envs, *self._shape), self._dtype)

    @property
    def next_observations(self) -> LazyObservationArray:
        return LazyObservationArray(self.read_next, (self._n_rows, self._n_envs, *self._shape), self._dtype)

    def estimate_transition_bytes(self, first_observation: np.ndarray | None) -> float:
        """Measure the stored rows. While there are few, assume that a step adds one grayscale or RGB image."""
        new_frame_count: float = 1
        if len(self._stacks) >= _MIN_MEASURED_ROWS * self._n_envs:
            end = min(len(self._stacks), _MAX_MEASURED_ROWS * self._n_envs)
            new_frame_count = len(set(map(id, chain(*self._stacks[:end], *self._next_stacks[:end])))) / end
        elif first_observation is not None:
            # A stack of three grayscale frames is padded with zeros or with copies at the start of an episode.
            distinct_count = len(set(self._split_frames(first_observation)) - {self._zero_frame})
            new_frame_count = math.gcd(distinct_count or 1, self._n_frames, 3)
        frame_bytes = len(self._zero_frame) + _FRAME_OVERHEAD_BYTES
        return new_frame_count * frame_bytes + _TRANSITION_OVERHEAD_BYTES + 8 * self._n_frames

    def state_dict(self, n_rows: int) -> StateDict:
        length, segments = self._segment_rows * self._n_envs, []
        for segment_index, start in enumerate(range(0, len(self._stacks), length)):
            if segment_index not in self._segment_cache:
                span = slice(start, start + length)
                self._segment_cache[segment_index] = _pack_segment(self._stacks[span], self._next_stacks[span])
            segments.append(dict(self._segment_cache[segment_index]))
        return {FRAME_SEGMENTS_KEY: segments}

    def load_state_dict(self, state: StateDict) -> None:
        self._stacks, self._next_stacks, self._segment_cache = [], [], {}
        for segment in state[FRAME_SEGMENTS_KEY]:
            frames = np.array(list(map(bytes, segment["frames"])), object)
            self._stacks += map(tuple, frames[segment["frame_indices"][:, 0]].tolist())
            self._next_stacks += map(tuple, frames[segment["frame_indices"][:, 1]].tolist())


def pack_frame_segments(stacks: Sequence[FrameStack], next_stacks: Sequence[FrameStack]) -> StateDict:
    """Return the state of a `FrameStorage` that holds these stacks, one per transition."""
    return {FRAME_SEGMENTS_KEY: [_pack_segment(stacks, next_stacks)]}


def _pack_segment(stacks: Sequence[FrameStack], next_stacks: Sequence[FrameStack]) -> FrameSegment:
    references = list(chain.from_iterable(chain.from_iterable(zip(stacks, next_stacks, strict=True))))
    frames = list(dict.fromkeys(references))
    frame_indices = np.fromiter(map(dict(zip(frames, count())).__getitem__, references), np.int32, len(references))
    digest = xxhash.xxh3_128(frame_indices.tobytes())
    for frame in frames:
        digest.update(frame)
    return {"digest": digest.hexdigest(), "frames": frames, "frame_indices": frame_indices.reshape(len(stacks), 2, -1)}


class LazyObservationArray:
    """A read-only substitute for SB3's array ``[rows, envs, ...]``, which builds only the indexed observations."""

    def __init__(self, read: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._read = read
        self.shape = shape
        self.dtype = dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: _AxisIndex | tuple[_AxisIndex, ...]) -> np.ndarray:
        axes: tuple = index if isinstance(index, tuple) else (index,)
        indices = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2])[axes[:2]]
        observations = self._read(np.ravel(indices)).reshape(*np.shape(indices), *self.shape[2:])
        # This is a copy, so an assignment to it would have no effect on the buffer.
        observations.flags.writeable = False
        return observations[(slice(None),) * np.ndim(indices) + axes[2:]]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)

"""Stores the frames of a replay buffer in files that successive checkpoints share, so that each is written once."""

from collections.abc import Callable, Iterable
from pathlib import Path

from sb3_qext.checkpoints.archive import Archive, write_archive
from sb3_qext.checkpoints.errors import CorruptCheckpointError
from sb3_qext.files import replace_file_atomically, retry_while_in_use
from sb3_qext.replay.frames import FRAME_SEGMENTS_KEY, FrameSegment


class FrameFiles:
    """Each file holds one `FrameSegment`, and is named by its digest."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._verified_names: set[str] = set()

    def write_segments(self, state: object) -> tuple[object, list[str]]:
        """Return the ``state_dict`` of a buffer with a file name in place of each segment, and a list of the names."""
        names = []

        def write_segment(segment: FrameSegment) -> str:
            names.append(name := segment["digest"])
            if name not in self._verified_names:
                self._directory.mkdir(exist_ok=True)
                with replace_file_atomically(self._directory / name) as temporary_path:
                    write_archive(temporary_path, {"segment": segment})
                self._verified_names.add(name)
            return name

        return _map_segments(write_segment, state), names

    def read_segments(self, state: object) -> object:
        """The inverse of `write_segments`. A segment that ``state`` holds itself is kept."""
        return _map_segments(self._read_segment, state)

    def _read_segment(self, name: str | FrameSegment) -> FrameSegment:
        return self._open_file(name).read_part("segment") if isinstance(name, str) else name

    def verify_files(self, names: Iterable[str]) -> None:
        for name in set(names) - self._verified_names:
            self._open_file(name)
            self._verified_names.add(name)

    def _open_file(self, name: str) -> Archive:
        if not (name.isalnum() and (self._directory / name).is_file()):
            raise CorruptCheckpointError(f"The checkpoint's file {self._directory / name} is missing.")
        return Archive(self._directory / name)

    def delete_other_files(self, kept_names: Iterable[str]) -> None:
        kept_names = set(kept_names)
        self._verified_names &= kept_names
        for file in self._directory.glob("*"):
            if file.name not in kept_names:
                retry_while_in_use(file.unlink)


def _map_segments[Segment](function: Callable[[Segment], object], state: object) -> object:
    if isinstance(state, list):
        return [_map_segments(function, item) for item in state]
    if not isinstance(state, dict):
        return state
    if FRAME_SEGMENTS_KEY in state:
        return {FRAME_SEGMENTS_KEY: list(map(function, state[FRAME_SEGMENTS_KEY]))}
    return {key: _map_segments(function, value) for key, value in state.items()}

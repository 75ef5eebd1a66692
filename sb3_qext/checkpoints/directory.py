"""The directory that holds the checkpoints of one run."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_qext.agents.serialization.migrations import checkpoint_1
from sb3_qext.checkpoints.archive import Archive, CheckpointReader, Signer, report_read_errors, write_archive
from sb3_qext.checkpoints.errors import CheckpointError, CorruptCheckpointError
from sb3_qext.checkpoints.frames import FrameFiles
from sb3_qext.checkpoints.objects.descriptions import describe_values
from sb3_qext.checkpoints.objects.kinds import is_user_module
from sb3_qext.checkpoints.objects.native_values import NATIVE_CONVERTERS
from sb3_qext.checkpoints.objects.restorer import Secrets
from sb3_qext.checkpoints.objects.tracker import save_objects
from sb3_qext.files import LOCK_NAME, TEMPORARY_SUFFIX, replace_file_atomically, retry_while_in_use

_CORRUPT_SUFFIX = ".damaged"


class CheckpointDirectory:
    """Keeps the two newest checkpoints, so that one is left if the other is corrupt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.initial_model_file = path / "start.zip"
        """The model at the start of ``learn``, which `resume` loads and then restores into."""
        self.frames = FrameFiles(path / "frames")
        self.signer: Signer | None = None
        self._newest_frame_names: list[str] = []

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """The operating system releases the lock of a process that is killed."""
        with self.report_write_errors():
            try:
                lock = FileLock(self.path / LOCK_NAME, blocking=False).acquire()
            except Timeout:
                raise CheckpointError(f"Another run is writing its checkpoints to {self.path}.") from None
        # The previous holder may have changed the files.
        self.frames, self._newest_frame_names = FrameFiles(self.path / "frames"), []
        with lock:
            yield

    def open_newest(self, secrets: Secrets, *, trusted: bool) -> CheckpointReader | None:
        """Open the newest valid checkpoint, and rename any newer one that is corrupt."""
        errors: dict[Path, CorruptCheckpointError] = {}
        for file in reversed(self._list_files()):
            try:
                checkpoint = self._open_file(file, secrets, trusted)
            except CorruptCheckpointError as error:
                errors[file] = error
                continue
            for corrupt_file, cause in errors.items():
                retry_while_in_use(corrupt_file.replace, corrupt_file.with_suffix(_CORRUPT_SUFFIX))
                warnings.warn(f"{cause} Resuming from {file.name}.", stacklevel=2)
            if not checkpoint.trusted:
                # The later checkpoints derive from this one, so signing them would make its content trusted.
                self.signer = None
            self._newest_frame_names = checkpoint.read_part("frames")
            return checkpoint
        for cause in errors.values():
            raise CorruptCheckpointError(
                f"{cause} No earlier checkpoint is valid. To train from the start, delete {self.path}."
            )
        return None

    def _open_file(self, file: Path, secrets: Secrets, trusted: bool) -> CheckpointReader:
        if checkpoint_1.has_format(file):
            object_format = checkpoint_1.ObjectFormat(save_objects, describe_values, NATIVE_CONVERTERS, is_user_module)
            return checkpoint_1.Checkpoint(file, secrets, object_format, report_read_errors, trusted=trusted)
        archive = Archive(file, trusted=trusted, signer=self.signer)
        self.frames.verify_files(archive.read_part("frames"))
        return archive

    def write_checkpoint(self, step: int, parts: Mapping[str, object], *, replaces_others: bool = False) -> None:
        path = self.path / f"step-{step:012}.ckpt"
        frame_names: list[str] = []
        with self.report_write_errors():
            # Deleting comes first, so that the disk never holds three checkpoints.
            for file in [*self.path.glob(f"step-*{TEMPORARY_SUFFIX}"), *self._list_files()[:-1]]:
                retry_while_in_use(file.unlink)
            self.frames.delete_other_files(self._newest_frame_names)
            if "transitions" in parts:
                transitions, frame_names = self.frames.write_segments(parts["transitions"])
                parts = {**parts, "transitions": transitions}
            with replace_file_atomically(path) as temporary_path:
                write_archive(temporary_path, {**parts, "frames": frame_names}, self.signer)
        self._newest_frame_names = frame_names
        if replaces_others:
            for file in {*self._list_files(), *self.path.glob(f"step-*{_CORRUPT_SUFFIX}")} - {path}:
                retry_while_in_use(file.unlink)
            self.frames.delete_other_files(frame_names)

    @contextmanager
    def report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "".join(f" The run can be resumed from {file.name}." for file in self._list_files()[-1:])
            raise CheckpointError(f"Cannot write a checkpoint to {self.path}: {error.strerror}.{hint}") from error

    def _list_files(self) -> list[Path]:
        return sorted(self.path.glob("step-*.ckpt"))

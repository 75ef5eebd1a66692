"""Atomic writes, which a kill or a full disk cannot corrupt, and the paths of saved models and buffers."""

import errno
import importlib
import io
import os
import re
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, Protocol, Self

if TYPE_CHECKING:
    import torch as th

File = str | os.PathLike[str] | io.BufferedIOBase | IO[bytes]

TEMPORARY_SUFFIX = ".draft"
LOCK_NAME = ".lock"
FILE_IN_USE_TIMEOUT_SECONDS = 10.0
# The dot in "model_lr0.001" or "v1.2" does not start an extension.
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]*")
# Others, such as a gzip file or a pipe's wrapper, may not seek as `zipfile` needs, and are buffered in memory.
_SEEKABLE_FILE_TYPES = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.BytesIO)


@contextmanager
def replace_file_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to ``path`` if the block succeeds.

    :param durable: Call ``fsync`` first, so that a power failure too leaves either the old file or the new one.
    """
    with _replace_on_success(path, path.with_name(path.name + TEMPORARY_SUFFIX), durable=durable) as temporary_path:
        yield temporary_path


@contextmanager
def _replace_on_success(path: Path, temporary_path: Path, *, durable: bool) -> Iterator[Path]:
    # A received directory may hold a link of this name, whose target the caller would overwrite.
    temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        retry_while_in_use(temporary_path.replace, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def retry_while_in_use[Result](operation: Callable[..., Result], *arguments: object) -> Result:
    """Return ``operation(*arguments)``, retrying on ``PermissionError`` for up to `FILE_IN_USE_TIMEOUT_SECONDS`.

    Windows cannot replace or delete a file that another process has open, such as a progress bar or a virus scanner.
    """
    deadline, delay = time.monotonic() + FILE_IN_USE_TIMEOUT_SECONDS, 0.001
    while True:
        try:
            return operation(*arguments)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(delay)
        delay = min(2 * delay, 0.1)


@contextmanager
def open_output(target: File, suffix: str = "") -> Iterator[IO[bytes]]:
    """Yield a binary file whose content replaces ``target`` only if the block succeeds.

    :param target: A path, whose missing parent directories are created, or an open binary file.
    :param suffix: Appended to a path that has no extension.
    """
    if not isinstance(target, str | os.PathLike):
        _check_binary_file(target, "write")
        file = target if isinstance(target, _SEEKABLE_FILE_TYPES) else io.BytesIO()
        yield file
        if file is not target:
            target.write(file.getbuffer())  # type: ignore[union-attr]
        target.flush()
        return
    path = _append_missing_suffix(Path(target).expanduser(), suffix)
    while path.is_dir():
        warnings.warn(f"Path '{path}' is a directory. Saving to '{path}_2' instead.", stacklevel=4)
        path = Path(f"{path}_2")
    if (exists := path.exists()) and not (path.is_file() and path.stat().st_size):
        # Replacing a device, a pipe or an empty `NamedTemporaryFile` would disconnect whoever has it open.
        with path.open("wb") as file:
            yield file
        return
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # A symbolic link keeps pointing to the file.
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique, since several processes may save to one path. fsync only protects a previous file.
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:16]}{TEMPORARY_SUFFIX}")
    with _replace_on_success(path, temporary_path, durable=exists), temporary_path.open("wb") as file:
        if exists:
            shutil.copymode(path, temporary_path)
        yield file


@contextmanager
def open_input(source: File, suffix: str = "") -> Iterator[IO[bytes]]:
    """Yield the binary file that `open_output` wrote for the same arguments, or else the one that SB3 would have."""
    if not isinstance(source, str | os.PathLike):
        _check_binary_file(source, "read")
        yield source if isinstance(source, _SEEKABLE_FILE_TYPES) and source.seekable() else io.BytesIO(source.read())
        return
    with find_input_path(source, suffix).open("rb") as file:
        yield file


def find_input_path(source: str | os.PathLike[str], suffix: str = "") -> Path:
    path = Path(source).expanduser()
    candidates = [_append_missing_suffix(path, suffix), path, Path(f"{path}{suffix}"), Path(f"{path}{suffix.upper()}")]
    return next((candidate for candidate in candidates if candidate.is_file()), candidates[0])


def _append_missing_suffix(path: Path, suffix: str) -> Path:
    return path if _EXTENSION.fullmatch(path.suffix) else Path(f"{path}{suffix}")


def _check_binary_file(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"Expected a path or a file opened in binary mode, got {type(file).__name__}.")


class _Policy(Protocol):
    def _get_constructor_parameters(self) -> Mapping[str, object]: ...

    def state_dict(self) -> Mapping[str, object]: ...


class AtomicSaveMixin:
    """``save`` and ``load`` for a policy or a network, which is rebuilt from ``_get_constructor_parameters``."""

    def save(self: _Policy, path: File) -> None:
        """Save as data. A failure leaves the previous file unchanged."""
        _import_policy_format().write_policy(path, self._get_constructor_parameters(), self.state_dict())

    @classmethod
    def load(
        cls,
        path: File,
        device: th.device | str = "auto",
        *,
        custom_objects: Mapping[str, object] | None = None,
        trusted: bool = False,
    ) -> Self:
        """Load as SB3 does, but run no code from the file.

        :param custom_objects: Replaces saved arguments of the constructor, such as ``activation_fn``.
        :param trusted: Import and call whatever the file names, as in an agent's ``load``.
        """
        return _import_policy_format().load_policy(cls, path, device, custom_objects or {}, trusted=trusted)


def _import_policy_format() -> ModuleType:
    """Bound at call time: the format imports the networks' classes, and those inherit the mixin."""
    return importlib.import_module("sb3_qext.agents.serialization.policy_files")

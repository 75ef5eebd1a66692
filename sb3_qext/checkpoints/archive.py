"""The checkpoint file: a zip of one JSON document and ``.npy`` arrays, whose checksums reveal corruption."""

import hashlib
import mmap
import re
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from sb3_qext.agents.serialization.containers import (
    ArchiveReader,
    CorruptFileError,
    FormatVersionError,
    check_format_version,
    report_corruption,
    write_tree,
)
from sb3_qext.agents.serialization.decoder import Decoder
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UntrustedFileError
from sb3_qext.checkpoints.errors import CheckpointError, CorruptCheckpointError

FORMAT_VERSION = 2
_KIND = "checkpoint"
_PAGE_RELEASE_INTERVAL_SECONDS = 0.002
_NPY_HEADER_BYTES = 128
# A byte string is stored as a one-dimensional uint8 array.
_BYTES_HEADER = re.compile(rb"'descr': '\|u1'.*'shape': \(\d+,\)")


class CheckpointReader(Protocol):
    """The parts are state trees, which are untyped."""

    trusted: bool

    def __contains__(self, name: str) -> bool: ...

    def read_part(self, name: str, *, memory_map: bool = False) -> Any:
        """:param memory_map: Large arrays are read-only maps of the file, to be copied from."""


class Signer(NamedTuple):
    """Identifies the checkpoints that this user wrote, which are read as with ``trusted=True``."""

    create_signature: Callable[[bytes], str]
    verify_signature: Callable[[bytes, str], bool]


def write_archive(path: Path, parts: Mapping[str, object], signer: Signer | None = None) -> None:
    with path.open("wb") as file:
        write_tree(file, _KIND, FORMAT_VERSION, parts)
    if signer is not None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = signer.create_signature(_compute_code_digest(archive)).encode()


def _compute_code_digest(archive: zipfile.ZipFile) -> bytes:
    """Hash all that can select code: the document and the byte strings, but not the weights and the transitions."""
    digest = hashlib.sha256()
    for name in archive.namelist():
        with archive.open(name) as entry:
            if not name.endswith(".npy") or _BYTES_HEADER.search(entry.read(_NPY_HEADER_BYTES)):
                entry.seek(0)
                digest.update(hashlib.sha256(name.encode()).digest() + hashlib.file_digest(entry, "sha256").digest())  # type: ignore[call-overload]
    return _KIND.encode() + digest.digest()


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    try:
        with report_corruption(path, _KIND):
            yield
    except CorruptFileError as error:
        raise CorruptCheckpointError(f"The checkpoint {path} is corrupt: {error.__cause__!r:.200}.") from error
    except (FormatVersionError, UntrustedFileError) as error:
        raise CheckpointError(f"{path}: {error}") from None


class _StateBuilder(ObjectBuilder):
    def check_text(self, key: object, text: str) -> object:
        """Text in a checkpoint is never imported, whatever its key: a resume builds no agent from it."""
        return text


class Archive:
    """Verifies all checksums when it is opened, so that nothing is restored from a corrupt one."""

    def __init__(self, path: Path, *, trusted: bool = False, signer: Signer | None = None) -> None:
        self._path, self.trusted = path, trusted
        with path.open("rb") as file, report_read_errors(path):
            document = ArchiveReader(file).read_document()
            check_format_version(_KIND, document["format_version"], FORMAT_VERSION)
            self._entries = dict(document["entries"])
            archive = zipfile.ZipFile(file)
            if (name := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{name} does not match its checksum")
            if signer is not None and not trusted:
                self.trusted = signer.verify_signature(_compute_code_digest(archive), archive.comment.decode("latin-1"))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read_part(self, name: str, *, memory_map: bool = False) -> Any:
        builder = _StateBuilder(trusted=self.trusted)
        with self._path.open("rb") as file, report_read_errors(self._path):
            part = Decoder(ArchiveReader(file, memory_map=memory_map), builder).decode(self._entries[name], name)
            builder.raise_if_unavailable("The checkpoint")
        return part


@contextmanager
def release_mapped_pages(tree: object) -> Iterator[None]:
    """While the memory-mapped arrays in ``tree`` are copied, keep their pages out of this process's resident set."""
    # Windows has no madvise, and removes clean mapped pages from a working set by itself.
    mappings = list(_find_mappings(tree)) if hasattr(mmap, "MADV_DONTNEED") else []
    is_done = threading.Event()

    def release_pages() -> None:
        while mappings and not is_done.wait(_PAGE_RELEASE_INTERVAL_SECONDS):
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    # NumPy copies without holding the GIL.
    thread = threading.Thread(target=release_pages, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def _find_mappings(tree: object) -> Iterator[mmap.mmap]:
    if isinstance(tree, mmap.mmap):
        yield tree
    elif isinstance(tree, np.ndarray):
        yield from _find_mappings(tree.base)
    elif isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _find_mappings(item)

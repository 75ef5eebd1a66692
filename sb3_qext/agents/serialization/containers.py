"""The file containers: a zip or an uncompressed tar, with a JSON document and ``.npy`` arrays.

A zip has checksums and is what SB3's tools expect. A tar has none, and so writes a large replay buffer at disk speed.
"""

import io
import json
import math
import pickle
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any

import numpy as np
import torch as th
from numpy.lib import format as npy

from sb3_qext.agents.serialization.decoder import Decoder
from sb3_qext.agents.serialization.encoder import ArrayEntry, Encoder, Json
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UntrustedFileError

DOCUMENT_NAME = "data"
"""As in SB3's zips, so that earlier versions find ``format_version`` and report a newer format."""
MAX_DOCUMENT_BYTES = 2**30
# A zip may expand to the larger of these two.
MAX_EXPANDED_BYTES, MAX_COMPRESSION_RATIO = 2**28, 100

_MAX_BUFFERED_BYTES = 2**20
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_PARSING_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, SyntaxError),
    *(TypeError, ValueError, pickle.UnpicklingError, struct.error, tokenize.TokenError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


class CorruptFileError(ValueError):
    """A file is truncated, malformed, above a size limit, or of another kind than expected."""


class FormatVersionError(ValueError):
    """A later version of sb3_qext wrote the file."""


def check_format_version(kind: str, saved_version: int, supported_version: int) -> None:
    if saved_version > supported_version:
        raise FormatVersionError(
            f"This {kind} was saved in format {saved_version}, and this sb3_qext reads formats up to "
            f"{supported_version}: upgrade sb3_qext."
        )


@contextmanager
def report_corruption(file: object, kind: str) -> Iterator[None]:
    """Convert the errors of parsing ``file`` into a `CorruptFileError` that names it."""
    try:
        yield
    except CorruptFileError, FormatVersionError, UntrustedFileError:
        raise
    except _PARSING_ERRORS as error:
        name = getattr(file, "name", "The file")
        raise CorruptFileError(f"{name} is not a saved {kind}, or is corrupt: {error!r:.300}.") from error


def write_zip(
    file: IO[bytes],
    document: Json,
    arrays: Sequence[ArrayEntry],
    torch_entries: Mapping[str, object] | None = None,
    text_entries: Mapping[str, str] | None = None,
) -> None:
    """:param torch_entries: Values for ``torch.save``, which ``weights_only=True`` must be able to read."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(DOCUMENT_NAME, json.dumps(document))
        for name, text in (text_entries or {}).items():
            archive.writestr(name, text)
        for index, array in enumerate(arrays):
            with archive.open(_get_array_name(index), "w", force_zip64=True) as entry:
                entry.writelines(_serialize_array(array)[1])
        for name, value in (torch_entries or {}).items():
            with archive.open(name, "w", force_zip64=True) as entry:
                th.save(value, entry)


def write_tar(file: IO[bytes], document: Json, arrays: Sequence[ArrayEntry]) -> None:
    content = json.dumps(document).encode()
    _write_tar_entry(file, DOCUMENT_NAME, len(content), [content])
    for index, array in enumerate(arrays):
        _write_tar_entry(file, _get_array_name(index), *_serialize_array(array))
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def _write_tar_entry(file: IO[bytes], name: str, size: int, chunks: Iterable[bytes | memoryview]) -> None:
    # `TarFile.addfile` would copy the content through a buffer.
    header = tarfile.TarInfo(name)
    header.size = size
    file.write(header.tobuf())
    file.writelines(chunks)
    file.write(bytes(-size % tarfile.BLOCKSIZE))


def _get_array_name(index: int) -> str:
    return f"arrays/{index}.npy"


def _serialize_array(array: ArrayEntry) -> tuple[int, Sequence[bytes | memoryview]]:
    """Return the size and the chunks of an ``.npy`` file. The chunks are views where the array is contiguous."""
    chunks: Sequence[bytes | memoryview]
    if isinstance(array, list):
        dtype, shape, chunks = np.dtype(np.uint8), (len(array), len(array[0])), array
    else:
        dtype, shape, chunks = array.dtype, array.shape, [np.ravel(array).view(np.uint8).data]
    header = io.BytesIO()
    npy.write_array_header_2_0(header, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return header.tell() + math.prod(shape) * dtype.itemsize, [header.getvalue(), *chunks]


class ArchiveReader:
    """Reads a zip or a tar from a seekable file. Use it inside `report_corruption`.

    :param memory_map: Return the uncompressed arrays of a file on disk as read-only maps, and skip their checksums.
    """

    def __init__(self, file: IO[bytes], *, memory_map: bool = False) -> None:
        self._file = file
        self._memory_map = memory_map and isinstance(getattr(file, "raw", None), io.FileIO)
        self._zip: zipfile.ZipFile | None = None
        start = file.tell()
        file_size, _ = file.seek(0, io.SEEK_END), file.seek(start)
        if is_tar(file):
            with tarfile.open(fileobj=file, mode="r:") as archive:
                self._members = {member.name: member for member in archive}
            self.entry_sizes = {name: member.size for name, member in self._members.items()}
            size_limit = file_size
        else:
            self._zip = zipfile.ZipFile(file)
            self.entry_sizes = {entry.filename: entry.file_size for entry in self._zip.infolist()}
            size_limit = max(MAX_EXPANDED_BYTES, MAX_COMPRESSION_RATIO * file_size)
        if (total_size := sum(self.entry_sizes.values())) > size_limit:
            raise ValueError(f"its entries have {total_size} bytes, and the limit for its size is {size_limit}")

    def _open_entry(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if self._zip is not None:
            return self._zip.open(name)
        self._file.seek(self._members[name].offset_data)
        return nullcontext(self._file)

    def _find_content_offset(self, name: str) -> int | None:
        """Return the position of an entry's content in the file, or None if it is compressed."""
        if self._zip is None:
            return self._members[name].offset_data
        entry = self._zip.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            return None
        self._file.seek(entry.header_offset)
        name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(self._file.read(_ZIP_LOCAL_HEADER.size))
        return self._file.tell() + name_length + extra_length

    def read_bytes(self, name: str) -> bytes:
        with self._open_entry(name) as entry:
            return entry.read(self.entry_sizes[name])

    def read_document(self) -> dict[str, Any]:
        if (size := self.entry_sizes[DOCUMENT_NAME]) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"its JSON has {size} bytes, and the limit is {MAX_DOCUMENT_BYTES}")
        return dict(json.loads(self.read_bytes(DOCUMENT_NAME)))

    def read_torch_entry(self, name: str) -> Any:
        """Return the result of ``torch.load`` for a zip's entry, with its tensors on the CPU."""
        try:
            # Torch seeks often, which is faster in memory for a small entry. A large one would take longer to copy.
            is_small = self.entry_sizes[name] <= _MAX_BUFFERED_BYTES
            with io.BytesIO(self.read_bytes(name)) if is_small else self._open_entry(name) as entry:
                return th.load(entry, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # This disassembles the pickle, and runs nothing.
            global_names = th.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(self.read_bytes(name)))
            reason = ", ".join(sorted(global_names)) or "it is malformed"
            raise ValueError(f"{name} holds more than tensors: {reason}") from None

    def _read_array_header(self, name: str, entry: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
        start = entry.tell()
        npy.read_magic(entry)
        shape, is_fortran_order, dtype = npy.read_array_header_2_0(entry)
        size = self.entry_sizes[name] - (entry.tell() - start)
        if dtype.hasobject or is_fortran_order or size == 0 or math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"{name} declares shape {shape} and dtype {dtype} for {size} bytes")
        return shape, dtype

    def read_array(self, index: int) -> np.ndarray:
        with self._open_entry(name := _get_array_name(index)) as entry:
            shape, dtype = self._read_array_header(name, entry)
            if self._memory_map and (start := self._find_content_offset(name)) is not None:
                offset = start + self.entry_sizes[name] - math.prod(shape) * dtype.itemsize
                return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))
            array = np.empty(shape, dtype)
            if entry.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:  # type: ignore[attr-defined]
                raise EOFError(f"{name} is truncated")
        return array

    def read_byte_strings(self, index: int) -> list[bytes]:
        with self._open_entry(name := _get_array_name(index)) as entry:
            (count, length), _ = self._read_array_header(name, entry)
            return [entry.read(length) for _ in range(count)]


def is_tar(file: IO[bytes]) -> bool:
    """Whether a file that `write_tar` wrote starts at the current position, which is kept."""
    header = file.read(tarfile.BLOCKSIZE)
    file.seek(-len(header), io.SEEK_CUR)
    return header.startswith(f"{DOCUMENT_NAME}\0".encode()) and header[257:262] == b"ustar"


def write_tree(file: IO[bytes], kind: str, version: int, tree: Mapping[str, object], *, checksums: bool = True) -> None:
    """Write a dict of state trees and settings, as a zip or, without ``checksums``, as a tar."""
    encoder = Encoder()
    document: Json = {"format_version": version, "kind": kind, "entries": encoder.encode_entries(tree)}
    (write_zip if checksums else write_tar)(file, document, encoder.arrays)


def read_tree(
    file: IO[bytes],
    kind: str,
    version: int,
    builder: ObjectBuilder | None = None,
    *,
    names: Collection[str] | None = None,
    replacements: Mapping[str, object] | None = None,
    memory_map: bool = False,
) -> dict[str, Any]:
    """Read what `write_tree` wrote, in a format up to ``version``. Its entries are untyped.

    :param names: The entries to read; by default all.
    :param replacements: Values to return in place of the entries of the same names, which are not read.
    :param memory_map: As in `ArchiveReader`.
    """
    builder = builder or ObjectBuilder()
    with report_corruption(file, kind):
        archive = ArchiveReader(file, memory_map=memory_map)
        document = archive.read_document()
        if document.get("kind") != kind:
            raise ValueError(f"it holds a {document.get('kind', 'model')}")
        check_format_version(kind, document["format_version"], version)
        decoder = Decoder(archive, builder)
        tree = {
            name: replacements[name] if replacements and name in replacements else decoder.decode(entry, name)
            for name, entry in document["entries"].items()
            if names is None or name in names
        }
    builder.raise_if_unavailable(f"The saved {kind}")
    return tree

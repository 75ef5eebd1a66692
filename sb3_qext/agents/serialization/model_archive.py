"""A model's zip: a JSON document with its settings and state, and its parameters as in SB3's zips."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_qext.agents.serialization.containers import (
    DOCUMENT_NAME,
    ArchiveReader,
    CorruptFileError,
    check_format_version,
    report_corruption,
    write_zip,
)
from sb3_qext.agents.serialization.decoder import Decoder
from sb3_qext.agents.serialization.encoder import EncodedValue, Encoder, Json
from sb3_qext.agents.serialization.migrations.models import migrate_model
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.saved_model import BASE_CLASS_NAMES, EntryReader, SavedModel
from sb3_qext.files import File, open_input, open_output
from sb3_qext.wandb_artifacts import download_model, is_artifact_reference

FORMAT_VERSION = 2
_KIND = "model"
_SYSTEM_INFO_NAME = "system_info.txt"
_VARIABLES_NAME = "pytorch_variables"


def write_model(
    path: File,
    family: str,
    class_name: str,
    entries: Mapping[str, object],
    parameters: Mapping[str, object],
    torch_variables: Mapping[str, object],
) -> None:
    encoder = Encoder()
    header: dict[str, Json] = {"format_version": FORMAT_VERSION, "kind": _KIND, "family": family, "class": class_name}
    document = header | {"entries": encoder.encode_entries(entries)}
    torch_entries = {**parameters, **({_VARIABLES_NAME: torch_variables} if torch_variables else {})}
    texts = {"_stable_baselines3_version": sb3.__version__, _SYSTEM_INFO_NAME: _describe_system()}
    with open_output(path, ".zip") as file:
        write_zip(file, document, encoder.arrays, {f"{name}.pth": item for name, item in torch_entries.items()}, texts)


@functools.cache
def _describe_system() -> str:
    return get_system_info(print_info=False)[1]


class ModelArchive:
    """An open zip of any format. Its methods raise `CorruptFileError` for whatever they cannot parse."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        with report_corruption(file, _KIND):
            self._reader = ArchiveReader(file)

    def find_entry_reader(self, name: str) -> EntryReader | None:
        """Return None also if the zip holds only parameters, or another algorithm whose parameters may fit."""
        if DOCUMENT_NAME not in self._reader.entry_sizes:
            return None
        with report_corruption(self._file, _KIND):
            if "format_version" not in self._reader.read_document():
                return None
        return self.read_saved_model().entry_readers.get(name)

    def read_system_info(self) -> str:
        with report_corruption(self._file, _KIND):
            has_info = _SYSTEM_INFO_NAME in self._reader.entry_sizes
            return self._reader.read_bytes(_SYSTEM_INFO_NAME).decode() if has_info else ""

    def read_saved_model(self) -> SavedModel:
        with report_corruption(self._file, _KIND):
            document = self._reader.read_document()
            version = document.get("format_version", 0)
            if version >= 2 and document.get("kind", _KIND) != _KIND:
                raise ValueError(f"it holds a {document['kind']}")
            check_format_version(_KIND, version, FORMAT_VERSION)
            if version < FORMAT_VERSION:
                return migrate_model(document, self.read_system_info())
            if document["family"] not in BASE_CLASS_NAMES:
                raise ValueError(f"its family {document['family']!r} is unknown")
            entries = document["entries"]
            readers: dict[str, EntryReader] = {
                name: functools.partial(self._decode_entry, name, entry) for name, entry in entries.items()
            }
            return SavedModel(document["family"], document["class"], entries, readers)

    def _decode_entry(self, name: str, entry: Json, builder: ObjectBuilder) -> tuple[object, EncodedValue]:
        decoder = Decoder(self._reader, builder)
        return decoder.decode(entry, name), EncodedValue(entry, decoder.decoded_arrays)

    def read_entry(self, reader: EntryReader, builder: ObjectBuilder) -> tuple[Any, object]:
        try:
            with report_corruption(self._file, _KIND):
                return reader(builder)
        except CorruptFileError:
            # A container, such as a Dict space, may have rejected a placeholder.
            builder.raise_if_unavailable("The saved model")
            raise

    def read_parameters(self) -> tuple[dict[str, Any], dict[str, th.Tensor]]:
        """Return the state dicts of ``get_parameters`` and the torch variables, on the CPU."""
        with report_corruption(self._file, _KIND):
            names = [name for name in self._reader.entry_sizes if name.endswith(".pth")]
            parameters = {name.removesuffix(".pth"): self._reader.read_torch_entry(name) for name in names}
        variables = parameters.pop(_VARIABLES_NAME, None) or {}
        return parameters, {name: variable for name, variable in variables.items() if variable is not None}


@contextmanager
def open_model(path: File) -> Iterator[ModelArchive]:
    """:param path: A path, an open binary file, or a ``wandb-artifact://`` reference, which is downloaded."""
    with open_input(download_model(str(path)) if is_artifact_reference(path) else path, ".zip") as file:
        yield ModelArchive(file)


def read_model_info(path: File) -> SavedModel:
    """Return a zip's family, class name and encoded entries. No entry is decoded, and none can be afterwards."""
    with open_model(path) as archive:
        return archive.read_saved_model()

"""Downloads W&B artifacts named ``wandb-artifact://ENTITY/PROJECT/NAME:ALIAS``. Their files are untrusted."""

import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import wandb

ARTIFACT_SCHEME = "wandb-artifact:"
MODEL_FILE_NAME = "model.zip"
# `Path` collapses the two slashes into one, which is a backslash on Windows.
_REFERENCE_PATTERN = re.compile(
    rf"{ARTIFACT_SCHEME}//?(?P<name>[^/:]+/[^/:]+/[^/:]+)(?::(?P<alias>[^/]+))?/?(?P<file>.*)"
)


class ArtifactError(OSError):
    """An artifact could not be downloaded."""


def is_artifact_reference(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(ARTIFACT_SCHEME)


def download_model(reference: str | os.PathLike[str]) -> Path:
    """Download the file that follows the alias in ``reference``, or else ``model.zip`` or the only zip file."""
    artifact_name, file_name = _parse_reference(reference)
    artifact = _fetch_artifact(artifact_name)
    file_names = sorted(artifact.manifest.entries)
    zip_names = [name for name in file_names if name.endswith(".zip")]
    file_name = file_name or (zip_names[0] if len(zip_names) == 1 else MODEL_FILE_NAME)
    if file_name not in file_names:
        raise ArtifactError(
            f"W&B artifact {artifact_name} has no file {file_name!r}. Append one of its files to the reference, after "
            f"a slash: {', '.join(file_names[:10])}."
        )
    return _download_files(artifact, artifact_name, path_prefix=file_name) / file_name


def download_artifact(reference: str | os.PathLike[str]) -> Path:
    """Download all files and return their directory, which is under ``WANDB_ARTIFACT_DIR`` or ``./artifacts``."""
    artifact_name, file_name = _parse_reference(reference)
    if file_name:
        raise ArtifactError(f"Expected a reference to an entire artifact, got one to its file {file_name!r}.")
    return _download_files(_fetch_artifact(artifact_name), artifact_name, path_prefix=None)


def _parse_reference(reference: str | os.PathLike[str]) -> tuple[str, str]:
    """Return ``ENTITY/PROJECT/NAME:ALIAS`` and the file name, which may be empty."""
    if (match := _REFERENCE_PATTERN.fullmatch(os.fspath(reference).replace("\\", "/"))) is None:
        raise ArtifactError(f"Expected {ARTIFACT_SCHEME}//ENTITY/PROJECT/NAME:ALIAS, got {os.fspath(reference)!r}.")
    return f"{match['name']}:{match['alias'] or 'latest'}", match["file"]


def _fetch_artifact(artifact_name: str) -> wandb.Artifact:
    import wandb

    try:
        artifact = wandb.Api().artifact(artifact_name)
        entries = artifact.manifest.entries
    except (wandb.Error, OSError, ValueError) as error:
        raise ArtifactError(f"Fetching W&B artifact {artifact_name} failed: {error}") from error
    # W&B would read the URL or local path that the artifact's author chose, with this user's credentials.
    if linked_names := [name for name, entry in entries.items() if entry.ref is not None]:
        raise ArtifactError(
            f"W&B artifact {artifact_name} links {linked_names[0]!r} to an external location. If you trust it, run "
            f"`wandb artifact get {artifact_name}` and pass the local path."
        )
    return artifact


def _download_files(artifact: wandb.Artifact, artifact_name: str, path_prefix: str | None) -> Path:
    import wandb

    # W&B's default directory is the same for equally named artifacts of different projects, whose files would mix.
    suffix = hashlib.sha256(f"{artifact.id} {artifact.digest}".encode()).hexdigest()[:12]
    directory_name = re.sub(r"[^\w-]", "-", artifact_name.rpartition("/")[2].partition(":")[0])
    directory = Path(wandb.env.get_artifact_dir(), f"{directory_name}-{suffix}").absolute()
    try:
        artifact.download(directory, path_prefix=path_prefix)
    except (wandb.Error, OSError, ValueError) as error:
        raise ArtifactError(f"Downloading W&B artifact {artifact_name} failed: {error}") from error
    return directory

"""The run directory: JSON, YAML and CSV files beside the saved models."""

import csv
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from sb3_qext.experiments.errors import DirectoryLockedError, UsageError
from sb3_qext.experiments.storage.migration import migrate_config
from sb3_qext.experiments.storage.signatures import create_signature, verify_signature
from sb3_qext.files import LOCK_NAME, TEMPORARY_SUFFIX, replace_file_atomically, retry_while_in_use

FORMAT_VERSION = 2
RECORD_NAME = "run.json"
SWEEP_RECORD_NAME = "sweep.json"
STUDY_RECORD_NAME = "study.json"
TRIALS_DIRECTORY_NAME = "trials"
STEP_COLUMN = "time/total_timesteps"

Status = Literal["pending", "running", "finished", "failed", "interrupted", "pruned"]


@dataclass(frozen=True)
class RunRecord:
    """The content of ``run.json``."""

    algo: str
    overrides: list[str]
    task: str
    seed: int
    status: Status = "pending"
    error: str | None = None
    results: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    wandb_id: str | None = None
    wandb_project_url: str | None = None
    wandb_group: str | None = None
    launch_dir: str | None = None
    secret_variables: dict[str, str] = field(default_factory=dict)
    """The name of the environment variable that supplies each redacted setting, if one does."""
    resumes: list[dict[str, object]] = field(default_factory=list)
    """For each resume from a checkpoint: the ``step``, and ``new_episodes_because`` or null."""
    is_baseline: bool = False
    """Whether the agent class is from another library, such as SB3."""
    code_hashes: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's modules. A run that was resumed after an edit has ``OLD+NEW``."""
    signatures: dict[str, str] = field(default_factory=dict)
    """By file name. They identify the files that this user's ``train`` wrote."""
    format_version: int = FORMAT_VERSION

    @property
    def variant(self) -> str:
        """The name that the runs of a variant share across seeds and tasks."""
        return " ".join([self.algo, *self.overrides])

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.variant, self.task, self.seed


class RunDirectory:
    """The paths of a run's files, and access to its record and config."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / RECORD_NAME
        self.config_file = path / "config.yaml"
        self.progress_file = path / "progress.csv"
        self.traceback_file = path / "traceback.txt"
        self.checkpoints = path / "checkpoints"
        self.videos = path / "videos"

    def get_model_file(self, *, best: bool = False) -> Path:
        return self.path / ("best_model.zip" if best else "model.zip")

    def get_statistics_file(self, *, best: bool = False) -> Path:
        """Return the path of the ``VecNormalize`` statistics."""
        return self.path / ("best_vecnormalize.pkl" if best else "vecnormalize.pkl")

    def get_video_file(self, step: int) -> Path:
        return self.videos / f"step-{step}.mp4"

    def create(self, record: RunRecord, config: Mapping[str, object]) -> None:
        """Write the record and then the config, unless a process that was killed has already written them."""
        if self.record_file.exists() and self.config_file.exists():
            return
        if not self.record_file.exists():
            require_empty_directory(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
        content = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
        signature = create_signature(_append_record_fields(content, record))
        signatures = {self.config_file.name: signature}
        if self.record_file.exists():
            record = replace(
                self.read_record(),
                launch_dir=record.launch_dir,
                secret_variables=record.secret_variables,
                format_version=record.format_version,
            )
        write_json(self.record_file, asdict(replace(record, signatures=signatures)))
        with replace_file_atomically(self.config_file) as temporary_file:
            temporary_file.write_bytes(content)

    def read_record(self) -> RunRecord:
        fields = json.loads(retry_while_in_use(self.record_file.read_bytes))
        if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"the format is version {version}, and this sb3-qext reads up to version {FORMAT_VERSION}")
        return RunRecord(**fields)

    def update_record(self, **changes: Any) -> None:
        write_json(self.record_file, asdict(replace(self.read_record(), **changes)))

    def read_config(self) -> dict[str, Any]:
        """Return the config in the current format."""
        # PyYAML's pure-Python parser would take most of a report's time.
        config = yaml.load(self.config_file.read_bytes(), Loader=yaml.CSafeLoader)
        return migrate_config(config, self.read_record().format_version)

    def has_signed_config(self) -> bool:
        """Whether this user's ``train`` wrote the config, and it has not been modified since."""
        record = self.read_record()
        content = _append_record_fields(self.config_file.read_bytes(), record)
        return verify_signature(content, record.signatures.get(self.config_file.name))

    def is_signed(self, file: Path) -> bool:
        """Whether this user's ``train`` wrote both the config and ``file``, a model or its statistics."""
        signature = self.read_record().signatures.get(file.name)
        return signature is not None and self.has_signed_config() and verify_signature(file.read_bytes(), signature)

    def add_signatures(self, signatures: Mapping[str, str]) -> None:
        self.update_record(signatures={**self.read_record().signatures, **signatures})

    def read_last_logged_step(self) -> int:
        """Return the step of the last row of ``progress.csv``, or 0 if there is none."""
        with suppress(OSError, LookupError, ValueError):
            # Closed before parsing: on Windows, the job cannot replace the file while it is open here.
            header, *lines = self.progress_file.read_bytes().splitlines()
            (row,) = csv.DictReader([header.decode(), lines[-1].decode()])
            return int(row[STEP_COLUMN] or 0)
        return 0

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("*.ckpt"))

    def archive_attempt(self) -> Path | None:
        """Move the files of an attempt that cannot be resumed into a subdirectory, and return that subdirectory."""
        if self.read_last_logged_step() == 0:
            return None
        attempt_directory = self.path / f"attempt-{len(list(self.path.glob('attempt-*'))) + 1}"
        attempt_directory.mkdir()
        # The progress file is moved last, so that this method is repeated if the process is killed in the loop.
        model_files = [*self.path.glob("*.zip"), *self.path.glob("*.pkl")]
        for file in [*model_files, self.videos, self.checkpoints, self.progress_file]:
            if file.exists():
                retry_while_in_use(file.rename, attempt_directory / file.name)
        self.update_record(wandb_id=None, wandb_project_url=None, resumes=[])
        return attempt_directory

    def remove_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)


def list_changed_modules(first: RunRecord, second: RunRecord) -> list[str]:
    """Return the names of the user's modules that both runs used, in different versions."""
    return [name for name, digest in first.code_hashes.items() if second.code_hashes.get(name, digest) != digest]


def write_json(file: Path, fields: Mapping[str, object]) -> None:
    with replace_file_atomically(file) as temporary_file:
        temporary_file.write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2), encoding="utf-8")


def find_record_files(path: Path) -> Iterator[Path]:
    """Yield each record of a run or a sweep under ``path`` once, following symbolic links.

    The trials of a tuning study are skipped: they selected the settings, so their returns are biased upward.
    """
    visited = set()
    for directory, subdirectory_names, file_names in os.walk(path, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectory_names.clear()
            continue
        visited.add(real_path)
        skipped = ["wandb", "checkpoints", "videos"] if RECORD_NAME in file_names else []
        skipped += [TRIALS_DIRECTORY_NAME] if STUDY_RECORD_NAME in file_names else []
        subdirectory_names[:] = sorted(name for name in subdirectory_names if name not in skipped)
        yield from (Path(directory, name) for name in (RECORD_NAME, SWEEP_RECORD_NAME) if name in file_names)


def find_run_directories(path: Path) -> list[RunDirectory]:
    """Return ``path`` if it is a run, or else the runs under it, with job 2 before job 10."""
    paths = (file.parent for file in find_record_files(path) if file.name == RECORD_NAME)
    return [RunDirectory(run) for run in sorted(paths, key=lambda run: (len(run.name.partition("-")[0]), run))]


def list_planned_runs(sweep_dir: Path) -> list[RunDirectory]:
    """Return the runs that ``sweep.json`` lists, whether or not they exist."""
    if not (file := sweep_dir / SWEEP_RECORD_NAME).exists():
        return []
    with report_read_errors(sweep_dir):
        return [RunDirectory(sweep_dir / name) for name in json.loads(file.read_bytes())["runs"]]


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors that a missing or damaged file causes into a `UsageError` that names ``path``."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the records in {path}. {type(error).__name__}: {error}") from None


def require_empty_directory(path: Path) -> None:
    """Accept a missing directory, and one with only the temporary files of a killed process."""
    temporary_names = {LOCK_NAME, RECORD_NAME + TEMPORARY_SUFFIX, SWEEP_RECORD_NAME + TEMPORARY_SUFFIX}
    if path.exists() and (not path.is_dir() or {file.name for file in path.iterdir()} - temporary_names):
        raise UsageError(f"{path} is in use, and results are never overwritten. Choose another output_dir.")


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Hold the exclusive lock of a run or sweep directory. The OS releases it if the process is killed."""
    try:
        lock = FileLock(path / LOCK_NAME, blocking=False).acquire()
    except Timeout:
        raise DirectoryLockedError(f"Another process is writing to {path}. Wait for it to exit, or stop it.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error.strerror}. Choose another output_dir.") from error
    with lock:
        yield


def _append_record_fields(config_content: bytes, record: RunRecord) -> bytes:
    """The config's signature also covers the fields that select an import directory and environment variables."""
    return config_content + b"\0" + json.dumps([record.launch_dir, record.secret_variables]).encode()

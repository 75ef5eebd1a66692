"""Decides whether the code that a stored run names may be imported, and from which directory."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from sb3_qext.experiments.config.allowlist import find_unsafe_settings
from sb3_qext.experiments.config.project_directory import find_project_directory
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.run_directory import RunDirectory


def authorize_run(
    directory: RunDirectory, config: Mapping[str, object], *, trusted: bool, unused_keys: Collection[str] = ()
) -> Path | None:
    """Return the project directory to import from, or None if the run may use only allowlisted classes.

    Raises `UsageError` if the run needs other code, unless this user created it or ``trusted`` is true.

    :param unused_keys: The settings whose stored values the command does not use, for example overridden ones.
    """
    record = directory.read_record()
    project_directory = find_project_directory(directory.path, config, record.launch_dir)
    if trusted:
        return project_directory
    is_signed = directory.has_signed_config()
    if is_signed and _is_user_directory(project_directory, directory.path, record.launch_dir):
        return project_directory
    descriptions = {key: f"{key}={value!r}" for key, value in find_unsafe_settings(config).items()}
    if not is_signed:
        descriptions |= {key: f"{key} from the variable {name!r}" for key, name in record.secret_variables.items()}
    prefixes = tuple(f"{key}." for key in unused_keys)
    unsafe_settings = [text for key, text in descriptions.items() if not f"{key}.".startswith(prefixes)]
    if is_signed and unsafe_settings:
        raise UsageError(
            f"The run in {directory.path} was created in {record.launch_dir}, and its modules would now be imported "
            f"from {project_directory}. If you trust the code there, run the command in that directory, or add "
            "--trusted."
        )
    if unsafe_settings:
        raise UsageError(
            f"The run in {directory.path} has settings that can run code or access files: "
            f"{', '.join(unsafe_settings)}. Its config.yaml has no signature of yours: another user, another machine "
            "or an earlier version of sb3-qext wrote it, or it was edited. If you trust its source, add --trusted."
        )
    return None


def reject_external_links(directory: RunDirectory) -> None:
    """Training writes to the run's files, so a link in another user's run could overwrite any file of this user."""
    root = directory.path.resolve()
    for path in root.rglob("*"):
        # W&B links to its own logs, and starts each attempt in a new subdirectory.
        if root / "wandb" not in path.parents and path.is_symlink() and not path.resolve().is_relative_to(root):
            raise UsageError(
                f"{path} is a symbolic link to {path.resolve()}, outside the run. Remove it, or add --trusted."
            )


def _is_user_directory(project_directory: Path, run_directory: Path, launch_dir: str | None) -> bool:
    """A signed run can be copied into another user's archive, so its new parent directories are not trusted."""
    real_path = project_directory.resolve()
    if launch_dir is not None and real_path == Path(os.path.realpath(launch_dir)):
        return True
    return real_path == Path.cwd().resolve() and not real_path.is_relative_to(run_directory.resolve())

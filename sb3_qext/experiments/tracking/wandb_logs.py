"""W&B's local logs, and the commands that upload them."""

import glob
import os
import uuid
from pathlib import Path

from sb3_qext.experiments.console import quote_argument


def get_log_directory(root_directory: Path) -> Path:
    """W&B prefers ``.wandb`` where that exists."""
    hidden_directory = root_directory / ".wandb"
    return hidden_directory if hidden_directory.exists() else root_directory / "wandb"


def find_offline_logs(log_directory: Path, run_id: str) -> list[Path]:
    """Each process that logs to the run writes a directory of its own."""
    return sorted(file.parent for file in log_directory.glob(f"offline-run-*/run-{glob.escape(run_id)}.wandb"))


def is_synced(log: Path) -> bool:
    return any(log.glob("*.synced"))


def archive_unsynced_logs(log_directory: Path, run_id: str) -> bool:
    """Rename the run's offline logs so that ``wandb sync`` skips them, unless one was uploaded. Return whether it did.

    After a crash, a log may have rows past the last checkpoint or lack earlier rows, so a complete log replaces it.
    """
    logs = find_offline_logs(log_directory, run_id)
    if any(map(is_synced, logs)):
        return False
    for log in logs:
        log.rename(log.with_name(f"replaced-{uuid.uuid4().hex[:8]}-{log.name}"))
    return True


def format_pattern(directory: Path, *pattern: str) -> str:
    """Quote ``directory`` and leave the wildcards to the shell or, on Windows, to W&B's command."""
    return os.sep.join([quote_argument(directory), *pattern])  # noqa: PTH118


def print_sync_command(*arguments: str) -> None:
    print(f"W&B logged offline. To upload: wandb login && wandb sync {' '.join(arguments)}")

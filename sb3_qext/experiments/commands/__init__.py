"""One module for each command except ``train``, named after the command.

Its docstring is the command's help, ``add_arguments(parser)`` declares the options, and ``run_command(arguments)``
executes it. Slow imports go inside ``run_command``, which keeps ``--help`` fast.
"""

import argparse
from pathlib import Path

from sb3_qext.experiments.errors import UsageError


def parse_path(text: str) -> Path:
    """Windows shells do not expand ``~``, and other shells do not in ``--output=~/file``."""
    return Path(text).expanduser()


def resolve_run_source(source: Path) -> Path:
    """Return ``source``, or the downloaded run directory if it is a reference to a W&B artifact."""
    from sb3_qext.wandb_artifacts import ArtifactError, download_artifact, is_artifact_reference

    try:
        return download_artifact(source) if is_artifact_reference(source) else source
    except ArtifactError as error:
        raise UsageError(str(error)) from None


def add_trusted_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trusted",
        action="store_true",
        help="let files that you did not create import modules and run code; your own runs do not need this",
    )

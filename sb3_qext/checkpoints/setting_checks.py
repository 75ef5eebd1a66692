"""Compares the settings of a run with those in its checkpoint."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from sb3_qext.checkpoints.errors import CheckpointError
from sb3_qext.checkpoints.objects.descriptions import are_descriptions_equal

type Differences = dict[str, str]
"""A message for each setting that differs, by the name that ``allow_changes`` takes."""


def compare_settings(current: Mapping[str, str], saved: Mapping[str, str]) -> Differences:
    """Compare the descriptions that both have. A key is ``name`` or ``<position>/<class>.<name>``."""
    differences: Differences = {}
    for key in sorted(current.keys() & saved.keys()):
        if not are_descriptions_equal(current[key], saved[key]):
            label = key.rpartition("/")[2]
            differences.setdefault(label.rpartition(".")[2], f"`{label}` is {current[key]} and was {saved[key]}")
    return differences


def describe_restore_errors(errors: Mapping[str, str]) -> Differences:
    """:param errors: The reason for each attribute path that cannot be restored."""
    labels = {path: re.sub(r"^\d+/|\(\)", "", path) for path in errors}
    return {
        re.sub(r"\[.*?\]", "", label).rpartition(".")[
            2
        ]: f"the run changed `{label}`, which cannot be restored: {errors[path]}"
        for path, label in labels.items()
    }


def require_no_differences(differences: Differences, allowed_names: Collection[str], directory: Path) -> None:
    if rejected := {name: message for name, message in differences.items() if name not in allowed_names}:
        raise CheckpointError(
            f"{directory} holds the checkpoints of another run: {'; '.join(rejected.values())}. Restore these "
            "settings, or give this run its own directory. To resume with this script's values, pass "
            f"`allow_changes={list(rejected)}` to `ResumeCallback` or `resume`."
        )

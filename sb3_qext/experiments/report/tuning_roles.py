"""Records which validation runs of a tuning study have the tuned settings, and which have the defaults."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sb3_qext.experiments.report.run_data import Run
from sb3_qext.experiments.report.variants import group_by
from sb3_qext.experiments.storage.run_directory import report_read_errors, write_json

ROLES_RECORD_NAME = "tuning_roles.json"


def write_tuning_roles(directory: Path, role_by_run_name: Mapping[str, str]) -> None:
    """:param role_by_run_name: "tuned" or "default", by the name of a run directory in ``directory``."""
    write_json(directory / ROLES_RECORD_NAME, {"roles": role_by_run_name})


def assign_tuning_roles(runs: Sequence[Run]) -> list[Run]:
    """Set each validation run's role, and rename its variant to ``ROLE ALGO`` unless that name is ambiguous."""
    roles: dict[Path, str] = {}
    for directory in {run.path.parent for run in runs}:
        if (file := directory / ROLES_RECORD_NAME).exists():
            with report_read_errors(file):
                roles |= {directory / name: role for name, role in json.loads(file.read_bytes())["roles"].items()}
    runs = [replace(run, tuning_role=roles.get(run.path)) for run in runs]
    runs_by_name = group_by(
        (run for run in runs if run.tuning_role), lambda run: f"{run.tuning_role} {run.record.algo}"
    )
    names = {
        named_runs[0].variant: name
        for name, named_runs in runs_by_name.items()
        if len({run.variant for run in named_runs}) == 1
    }
    return [replace(run, variant=(name := names.get(run.variant, run.variant)), label=name) for run in runs]

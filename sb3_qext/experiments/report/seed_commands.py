"""Builds the commands that add seeds to the sweeps of a report."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path

from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.report.formatting import replace_unprintable
from sb3_qext.experiments.report.loading import READ_ERRORS
from sb3_qext.experiments.report.run_data import ExcludedRun, Run
from sb3_qext.experiments.report.variants import group_by
from sb3_qext.experiments.storage.run_directory import STUDY_RECORD_NAME, SWEEP_RECORD_NAME, TRIALS_DIRECTORY_NAME

UNKNOWN_ARGUMENTS = "ORIGINAL_ARGUMENTS"
_REPLACED_ARGUMENT = re.compile(r"\+*(seed|output_dir)=|-m$|--multirun$")
_REPLACED_STUDY_ARGUMENT = re.compile(r"\+*(hydra\.sweeper\.n_validation_seeds|output_dir)=|-m$|--multirun$")
_OVERRIDE = re.compile(r"~|[^-].*=")


def build_seed_commands(runs: Sequence[Run], excluded_runs: Sequence[ExcludedRun], seed_count: int) -> list[str]:
    """Return the commands that give every run group ``seed_count`` seeds, to run where the sweeps were launched.

    A sweep that did not record its command gets a placeholder for its arguments. The trials of a tuning study get no
    command, since a study's ``n_seeds`` cannot change.
    """
    records = [run.record for run in runs] + [run.record for run in excluded_runs if run.record]
    first_seed = 1 + max(record.seed for record in records)
    run_counts = Counter((run.task, run.variant) for run in runs)
    excluded_algos = {run.record.algo for run in excluded_runs if run.record and run.status == "excluded"}
    excluded_algos -= {run.record.algo for run in runs}
    commands = []
    for directory, sweep_runs in group_by(runs, lambda run: run.path.parent).items():
        group_keys = {(run.task, run.variant) for run in sweep_runs}
        missing_count = seed_count - min(run_counts[key] for key in group_keys)
        if missing_count <= 0:
            continue
        run_counts.update(dict.fromkeys(group_keys, missing_count))
        if (directory.parent / STUDY_RECORD_NAME).exists():
            if directory.name == TRIALS_DIRECTORY_NAME:
                continue
            directory = directory.parent
            validation_seed_count = len({run.record.seed for run in sweep_runs}) + missing_count
            seed_override = f"hydra.sweeper.n_validation_seeds={validation_seed_count}"
            argument_lists = _read_study_arguments(directory)
        else:
            seed_override = f"seed=range({first_seed},{first_seed + missing_count})"
            argument_lists = [
                arguments
                for launch_arguments in _read_launch_arguments(directory)
                if (arguments := _remove_algos(launch_arguments, excluded_algos)) is not None
            ]
            if not (directory / SWEEP_RECORD_NAME).exists():
                # Single runs. A sweep cannot be written into their parent, which is not empty.
                directory /= "more-seeds"
        launch_directory = Path(sweep_runs[0].record.launch_dir or Path.cwd())
        if directory.is_relative_to(launch_directory):
            directory = directory.relative_to(launch_directory)
        overrides = [seed_override, f"output_dir={_quote_value(directory)}"]
        for arguments in argument_lists:
            # Hydra needs the overrides in one block, which an option such as --config-dir may follow.
            index = next((index for index, item in enumerate(arguments) if _OVERRIDE.match(item)), len(arguments))
            while index < len(arguments) and _OVERRIDE.match(arguments[index]):
                index += 1
            quoted = map(quote_argument, [*arguments[:index], *overrides, *arguments[index:]])
            commands.append(replace_unprintable(" ".join(["sb3-qext train -m", *quoted])))
    return commands


def _read_launch_arguments(directory: Path) -> list[tuple[str, ...]]:
    """Return the distinct argument lists that launched runs in ``directory``, without ``_REPLACED_ARGUMENT``."""
    try:
        commands = json.loads((directory / SWEEP_RECORD_NAME).read_bytes())["commands"]
        argument_lists = [tuple(filterfalse(_REPLACED_ARGUMENT.match, command)) for command in commands]
    except READ_ERRORS:
        argument_lists = []
    return list(dict.fromkeys(argument_lists)) or [(UNKNOWN_ARGUMENTS,)]


def _read_study_arguments(directory: Path) -> list[tuple[str, ...]]:
    """Return the study's argument list without ``_REPLACED_STUDY_ARGUMENT``, or no list if its record is corrupt."""
    try:
        command = json.loads((directory / STUDY_RECORD_NAME).read_bytes())["command"]
        return [tuple(filterfalse(_REPLACED_STUDY_ARGUMENT.match, command))]
    except READ_ERRORS:
        return []


def _remove_algos(arguments: Sequence[str], algos: set[str]) -> tuple[str, ...] | None:
    """Remove ``algos`` from ``algo=A,B``, and their ``per_algo`` overrides. Return None if no algo remains."""
    for argument in arguments:
        listed_algos = argument.removeprefix("algo=").split(",")
        if argument.startswith("algo=") and (removed_algos := algos.intersection(listed_algos)):
            if not (remaining_algos := [algo for algo in listed_algos if algo not in removed_algos]):
                return None
            prefixes = tuple(f"per_algo.{algo}." for algo in removed_algos)
            return tuple(
                f"algo={','.join(remaining_algos)}" if item == argument else item
                for item in arguments
                if not item.lstrip("+~").startswith(prefixes)
            )
    return tuple(arguments)


def _quote_value(path: Path) -> str:
    """Quote for Hydra's override grammar, in which most punctuation is syntax."""
    text = path.as_posix()
    if re.fullmatch(r"[\w/.-]+", text, re.ASCII):
        return text
    return "'" + text.replace("'", r"\'") + "'"

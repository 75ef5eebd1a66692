"""Reads run directories and separates the runs that must not enter a statistic. It imports nothing that they name."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

import numpy as np
import pandas as pd
import yaml

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.name_matching import matches_pattern
from sb3_qext.experiments.report.run_data import Curve, ExcludedRun, Run
from sb3_qext.experiments.report.tuning_roles import assign_tuning_roles
from sb3_qext.experiments.report.variants import affects_results, assign_variants
from sb3_qext.experiments.storage.run_directory import (
    RECORD_NAME,
    STEP_COLUMN,
    SWEEP_RECORD_NAME,
    RunDirectory,
    find_record_files,
)

RETURN_COLUMNS = {"evaluation": "eval/mean_reward", "training": "rollout/ep_rew_mean"}
BIAS_CURVES = ("predicted_q", "discounted_return", "bias")
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError)
_OPTIONAL_COLUMNS = {"time/train_seconds": "seconds"} | {f"overestimation/{name}": name for name in BIAS_CURVES}
_REASON_BY_STATUS = {
    "failed": "No cause was recorded.",
    "pending": "It never started.",
    "running": "It is still running, or was killed.",
    "interrupted": "It was interrupted.",
    "pruned": "The tuning study pruned it.",
}


def load_runs(*directories: Path, exclude_patterns: Sequence[str] = ()) -> tuple[list[Run], list[ExcludedRun]]:
    """Return the usable runs, each with its variant, and the excluded runs. Both are in launch order.

    :param exclude_patterns: Globs for the variant, task or directory of runs to exclude.
    """
    paths = dict.fromkeys(path for directory in directories for path in _find_run_paths(directory))
    roots = [directory.resolve() for directory in directories]
    loaded = [_load_run(RunDirectory(path), name=format_run_name(path, roots)) for path in paths]
    excluded = [run for run in loaded if isinstance(run, ExcludedRun)]
    runs: dict[tuple[str, str, int], Run] = {}
    # Variants are named before exclusion, so that a pattern can use the names of the unfiltered report.
    for run in assign_tuning_roles(assign_variants([run for run in loaded if isinstance(run, Run)])):
        names = list_matchable_names(run)
        if patterns := [pattern for pattern in exclude_patterns if matches_pattern(pattern, names)]:
            reason = f"It matches --exclude {patterns[0]}."
            excluded.append(ExcludedRun(run.name, "excluded", reason, run.record, names))
        elif (first_run := runs.setdefault((run.task, run.variant, run.record.seed), run)) is not run:
            reason = f"{first_run.name} has the same task, settings and seed."
            excluded.append(ExcludedRun(run.name, "duplicate", reason, run.record, names))
    return list(runs.values()), excluded


def list_matchable_names(run: Run) -> tuple[str, ...]:
    """Return the names by which ``--exclude`` can select ``run``."""
    return run.variant, run.task, run.name, run.path.name


def format_run_name(path: PurePath, directories: Sequence[PurePath]) -> str:
    """Return ``path`` with forward slashes, relative to the common parent of ``directories`` if they have one.

    On Windows, directories on different drives have none.
    """
    for parent in (directories[0], *directories[0].parents):
        if all(directory.is_relative_to(parent) for directory in directories):
            return path.relative_to(parent, walk_up=True).as_posix()
    return path.as_posix()


def _find_run_paths(directory: Path) -> list[Path]:
    """Return the runs that exist, and those that a sweep record lists."""
    record_files = list(find_record_files(directory.resolve()))
    paths = {file.parent for file in record_files if file.name == RECORD_NAME}
    if not paths:
        raise UsageError(f"There are no runs in {directory}. Pass the directory that `sb3-qext train` printed.")
    for file in record_files:
        if file.name == SWEEP_RECORD_NAME:
            try:
                paths.update(file.parent / name for name in json.loads(file.read_bytes())["runs"])
            except READ_ERRORS:
                # `_load_run` lists it as unreadable, since runs may be missing.
                paths.add(file)
    # Shorter job numbers first, so that job 2 precedes job 10.
    return sorted(paths, key=lambda path: (path.parent, len(path.name.partition("-")[0]), path.name))


def _load_run(directory: RunDirectory, name: str) -> Run | ExcludedRun:
    if directory.path.is_file():
        return ExcludedRun(name, "unreadable", "The sweep's list of runs is corrupt.")
    if not directory.record_file.exists():
        return ExcludedRun(name, "missing", f"The sweep lists it, but it has no {RECORD_NAME}.")
    try:
        record = directory.read_record()
        if record.status != "finished":
            return ExcludedRun(name, record.status, record.error or _REASON_BY_STATUS[record.status], record)
        if (final_return := record.results["final_return"]) is None:
            return ExcludedRun(name, "no score", "Evaluation was disabled and no training episode ended.", record)
        if not math.isfinite(final_return):
            return ExcludedRun(name, "no score", f"Its final return is {final_return}.", record)
        curves = _read_curves(directory.progress_file, RETURN_COLUMNS[record.results["scored_on"]])
        if "return" not in curves:
            return ExcludedRun(name, "no score", f"{directory.progress_file.name} contains no returns.", record)
        config = dict(_flatten_config(directory.read_config()))
        return Run(
            name=name,
            path=directory.path,
            record=record,
            config=config,
            settings={key: _format_setting(value) for key, value in config.items() if affects_results(key)},
            curves=curves,
            final_return=float(final_return),
            episode_returns=[float(value) for value in record.results.get("final_episode_returns", [])],
            task=record.task,
        )
    except READ_ERRORS as error:
        return ExcludedRun(name, "unreadable", f"{type(error).__name__}: {error}")


def _read_curves(file: Path, return_column: str) -> dict[str, Curve]:
    curve_names = {STEP_COLUMN: "steps", return_column: "return", **_OPTIONAL_COLUMNS}
    progress = pd.read_csv(file, usecols=curve_names.__contains__, dtype=float, encoding="utf-8")
    columns = {curve_names[column]: values for column, values in zip(progress, progress.to_numpy().T, strict=True)}
    steps = columns.pop("steps")
    if not (np.diff(steps) >= 0).all():
        raise ValueError(f"the steps in {file.name} are out of order or missing")
    masks = {name: np.isfinite(values) for name, values in columns.items()}
    return {name: Curve(steps[mask], columns[name][mask]) for name, mask in masks.items() if mask.any()}


def _flatten_config(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""The results of sweeps as a pandas DataFrame."""

import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.loading import load_runs
from sb3_qext.experiments.report.run_data import Run
from sb3_qext.experiments.report.variants import find_differing_keys

_RUN_COLUMNS = ["variant", "task", "seed", "final_return"]
_CURVE_COLUMNS = ["timesteps", "train_seconds", "mean_return"]


def load_results(*sweep_directories: str | os.PathLike[str], include_curves: bool = False) -> pd.DataFrame:
    """Load the finished runs that ``sb3-qext report`` would compare. It runs no code from the directories.

    Failed, unfinished, unreadable and duplicate runs are omitted, with a warning.

    :param sweep_directories: Directories of sweeps or runs, searched to any depth.
    :param include_curves: Return a row per evaluation, with the further columns ``timesteps``, ``train_seconds`` and
        ``mean_return``.
    :return: A row per run, with ``variant``, ``task``, ``seed``, ``final_return`` and a column for each setting that
        differs between runs, such as ``recipe.gamma``.
    """
    if not sweep_directories:
        raise TypeError("load_results() needs at least one sweep directory.")
    try:
        runs, excluded_runs = load_runs(*(Path(directory).expanduser() for directory in sweep_directories))
    except UsageError as error:
        raise FileNotFoundError(str(error)) from None
    if excluded_runs:
        listing = ", ".join(f"{run.name} ({run.status})" for run in excluded_runs)
        warnings.warn(f"load_results omitted these runs: {listing}.", stacklevel=2)
    keys = find_differing_keys([run.settings for run in runs])
    rows = [[run.variant, run.task, run.record.seed, run.final_return, *map(run.config.get, keys)] for run in runs]
    results = pd.DataFrame(rows, columns=[*_RUN_COLUMNS, *keys])
    if not include_curves:
        return results
    curves = [_stack_curve_columns(run) for run in runs]
    results = results.loc[results.index.repeat([len(curve) for curve in curves])].reset_index(drop=True)
    results[_CURVE_COLUMNS] = np.concatenate([np.empty((0, len(_CURVE_COLUMNS))), *curves])
    return results.astype({"timesteps": int})


def _stack_curve_columns(run: Run) -> np.ndarray:
    returns, clock = run.curves["return"], run.curves.get("seconds")
    seconds = clock.interpolate_values(returns.steps) if clock else np.full(len(returns.steps), np.nan)
    return np.column_stack([returns.steps, seconds, returns.values])

"""Runs one trial: its seeds in sequence, until the pruner stops it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
from optuna.pruners import BasePruner
from optuna.storages import RDBStorage
from sqlalchemy import URL, NullPool

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.errors import JobFailedError
from sb3_qext.experiments.sweep.task import run_job

# A pruner's step is a percentage of one run, so that its options do not depend on total_timesteps.
_STEPS_PER_SEED = 100
_DATABASE_LOCK_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class TrialResult:
    """``final_returns`` has an entry per finished seed. ``pruning_step`` is None unless the trial was pruned."""

    overrides: Sequence[str]
    final_returns: Sequence[float]
    pruning_step: int | None = None

    def format_summary(self) -> str:
        if self.pruning_step is None:
            status = f"mean final return {fmean(self.final_returns):.2f}"
        else:
            status = f"pruned after {self.pruning_step / _STEPS_PER_SEED:.2f} seeds"
        return f"{status} ({' '.join(override.removeprefix('recipe.') for override in self.overrides)})"


def open_storage(database_file: Path, *, check_schema: bool = True) -> RDBStorage:
    """:param check_schema: Whether to create missing tables and check their version, which loads every migration."""
    url = URL.create("sqlite", database=str(database_file)).render_as_string()
    # Without a connection pool, the file is open only during a query.
    engine_arguments = {"poolclass": NullPool, "connect_args": {"timeout": _DATABASE_LOCK_TIMEOUT_SECONDS}}
    return RDBStorage(
        url,
        engine_kwargs=engine_arguments,
        skip_compatibility_check=not check_schema,
        skip_table_creation=not check_schema,
    )


def run_trial(
    database_file: Path,
    study_name: str,
    trial_number: int,
    pruner: BasePruner,
    jobs: Sequence[Job],
    overrides: Sequence[str],
) -> TrialResult:
    """Finished runs are not repeated, and an interrupted one resumes from its checkpoint.

    The pruner receives the mean of the finished seeds' final returns and the current seed's latest evaluation.
    """
    # The parent process has checked the schema.
    storage = open_storage(database_file, check_schema=False)
    study = optuna.load_study(study_name=study_name, storage=storage, pruner=pruner)
    trial_id = storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(study_name), trial_number)
    trial = optuna.Trial(study, trial_id)
    reported_steps = set(storage.get_trial(trial_id).intermediate_values)
    final_returns: list[float] = []

    def report_return(step: int, latest_return: float) -> None:
        if step not in reported_steps:
            reported_steps.add(step)
            trial.report(fmean([*final_returns, latest_return]), step)

    def should_prune(total_timesteps: int, timestep: int, mean_return: float) -> bool:
        if not 0 < (seed_step := _STEPS_PER_SEED * timestep // total_timesteps) < _STEPS_PER_SEED:
            return False
        report_return(len(final_returns) * _STEPS_PER_SEED + seed_step, mean_return)
        return trial.should_prune()

    for job in jobs:
        if _read_status(job) != "pruned":
            final_return = run_job(job, verbose=False, should_prune=partial(should_prune, job.settings.total_timesteps))
        if _read_status(job) == "pruned":
            return TrialResult(overrides, final_returns, max(reported_steps))
        if not math.isfinite(final_return):
            raise JobFailedError(
                f"{job.directory.path.name} has the final return {final_return}. With eval.episodes=0, at least one "
                "training episode must end."
            )
        report_return(step := (len(final_returns) + 1) * _STEPS_PER_SEED, final_return)
        final_returns.append(final_return)
        # A resumed trial has already passed this check if it has reported a later step.
        if job is not jobs[-1] and step == max(reported_steps) and trial.should_prune():
            return TrialResult(overrides, final_returns, step)
    return TrialResult(overrides, final_returns)


def _read_status(job: Job) -> str | None:
    return job.directory.read_record().status if job.directory.record_file.exists() else None

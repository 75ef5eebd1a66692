"""Resumes the runs in a directory from their saved configs, without the command that started them."""

import json
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import parse_overrides, resolve_overrides
from sb3_qext.experiments.config.redaction import list_redacted_leaves
from sb3_qext.experiments.config.settings import DEVICE_KEY, replace_device
from sb3_qext.experiments.errors import CommandError, UsageError
from sb3_qext.experiments.storage.run_directory import (
    STUDY_RECORD_NAME,
    RunDirectory,
    find_run_directories,
    list_planned_runs,
    lock_directory,
    report_read_errors,
)
from sb3_qext.experiments.sweep.runner import format_train_command, run_jobs, validate_jobs
from sb3_qext.experiments.sweep.task import run_job
from sb3_qext.experiments.sweep.workers import WorkerPool


def resume_directory(directory: Path, overrides: Sequence[str], n_jobs: int | None, *, trusted: bool = False) -> None:
    """:param overrides: ``KEY=VALUE`` for ``recipe.device`` and for the secrets that were passed literally."""
    if n_jobs is not None and n_jobs < 1:
        raise UsageError(f"--jobs must be at least 1, got {n_jobs}.")
    if (directory / STUDY_RECORD_NAME).exists():
        with report_read_errors(directory):
            command = format_train_command(json.loads((directory / STUDY_RECORD_NAME).read_bytes())["command"])
        raise UsageError(f"{directory} is a tuning study, which its own command resumes: {command}")
    runs = find_run_directories(directory)
    if not runs:
        raise UsageError(f"There are no runs in {directory}. Pass the directory that `sb3-qext train` printed.")
    if missing_names := [run.path.name for run in list_planned_runs(directory) if not run.record_file.exists()]:
        print(f"The directories {', '.join(missing_names)} are missing. Run the sweep's command again to add them.")
    unfinished_runs = _select_unfinished_runs(runs)
    if not unfinished_runs:
        print(f"Every run in {directory} has finished.")
        return
    for run in unfinished_runs:
        if not run.config_file.exists():
            raise UsageError(f"{run.config_file} is missing. Run the `sb3-qext train` command again to write it.")
    _check_override_keys(overrides, unfinished_runs)
    jobs = [_load_job(run, overrides, trusted) for run in unfinished_runs]
    if len(runs) == 1 and runs[0].path == directory:
        _run_in_launch_directory(jobs[0], verbose=True)
        return
    with lock_directory(directory):
        if error := run_jobs(directory, jobs, len(runs) - len(jobs), partial(_launch_jobs, jobs, n_jobs)):
            raise error


def _select_unfinished_runs(runs: Sequence[RunDirectory]) -> list[RunDirectory]:
    unfinished_runs = []
    for run in runs:
        with report_read_errors(run.path):
            status = run.read_record().status
        if status in ("finished", "pruned"):
            # The process may have been killed between writing the results and removing the checkpoints.
            run.remove_checkpoints()
        else:
            unfinished_runs.append(run)
    return unfinished_runs


def _check_override_keys(overrides: Sequence[str], runs: Sequence[RunDirectory]) -> None:
    allowed_keys = {DEVICE_KEY}
    for run in runs:
        with report_read_errors(run.path):
            allowed_keys |= {key for key, *_ in list_redacted_leaves(run.read_config())}
    for key in parse_overrides(overrides).keys() - allowed_keys:
        raise UsageError(f"A resumed run keeps its settings except {DEVICE_KEY}, and {key} is not one of its secrets.")


def _load_job(run: RunDirectory, overrides: Sequence[str], trusted: bool) -> Job:
    with report_read_errors(run.path):
        values = resolve_overrides(overrides, run.read_config())
    job = Job.from_directory(run.path, values, trusted)
    return replace(job, settings=replace_device(job.settings, values[DEVICE_KEY])) if DEVICE_KEY in values else job


def _launch_jobs(jobs: Sequence[Job], n_jobs: int | None) -> list[float | CommandError]:
    with WorkerPool() as pool:
        pool.prestart_worker(max(job.settings.threads for job in jobs))
        jobs[0].enable_project_imports()
        with chdir(jobs[0].launch_dir):
            memory_estimates = validate_jobs(jobs)
        from sb3_qext.experiments.sweep.scheduling import Scheduler, format_final_return, make_job_task

        tasks = [
            make_job_task(job, partial(_run_in_launch_directory, job, verbose=False), memory_bytes)
            for job, memory_bytes in zip(jobs, memory_estimates, strict=True)
        ]
        return Scheduler(pool, n_jobs).run_tasks(tasks, format_final_return)


def _run_in_launch_directory(job: Job, *, verbose: bool) -> float:
    job.enable_project_imports()
    with chdir(job.launch_dir):
        return run_job(job, verbose=verbose)

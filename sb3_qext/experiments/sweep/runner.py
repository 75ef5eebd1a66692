"""Runs a sweep: validates every job, creates the run directories, launches unfinished jobs and records failures."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import parse_overrides
from sb3_qext.experiments.config.redaction import REDACTED, Redactor, list_redacted_leaves
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.errors import DirectoryLockedError, JobFailedError, UsageError
from sb3_qext.experiments.heavy_imports import import_training_libraries
from sb3_qext.experiments.storage.run_directory import (
    SWEEP_RECORD_NAME,
    RunDirectory,
    list_planned_runs,
    lock_directory,
    report_read_errors,
    require_empty_directory,
    write_json,
)
from sb3_qext.experiments.sweep.planning import PlannedJob, plan_jobs

type LaunchJobs = Callable[[Sequence[PlannedJob], Sequence[int]], Sequence[float | BaseException]]
"""Takes jobs and their estimated memory in bytes, and returns each job's final return or error."""


class SweepResult(NamedTuple):
    runs: list[RunDirectory]
    error: JobFailedError | None
    """Lists the jobs that failed."""


def run_sweep(
    sweep_directory: Path,
    configs: Sequence[DictConfig],
    launch_jobs: LaunchJobs,
    *,
    arguments: Sequence[str] | None = None,
    launcher_saves_overrides: bool = False,
) -> SweepResult:
    """Run the jobs that have not finished in ``sweep_directory``.

    :param configs: Each job's composed config, with its ``hydra`` node.
    :param arguments: The command line after ``train``, from which the report derives the command that adds seeds.
    :param launcher_saves_overrides: Whether the launcher writes the command line and the configs to disk.
    """
    existing_runs = _list_existing_runs(sweep_directory)
    planned_jobs = plan_jobs(configs, sweep_directory, existing_runs)
    jobs = [planned.job for planned in planned_jobs]
    if launcher_saves_overrides:
        _reject_literal_secrets(jobs)
    unfinished = [planned for planned in planned_jobs if not planned.job.has_finished()]
    unfinished_jobs = [planned.job for planned in unfinished]
    memory_estimates = validate_jobs(unfinished_jobs)
    with lock_directory(sweep_directory):
        if len(_list_existing_runs(sweep_directory)) != len(existing_runs):
            raise DirectoryLockedError(f"Another process has added runs to {sweep_directory}. Run the command again.")
        paths = dict.fromkeys([*(run.path for run in existing_runs), *(job.directory.path for job in jobs)])
        _write_sweep_record(sweep_directory, paths, arguments and redact_arguments(arguments, jobs))
        wandb_group = _read_wandb_group(existing_runs[0]) if existing_runs else None
        # Created before the launch, so that the report can list the jobs that never started.
        for job in unfinished_jobs:
            job.create_directory(wandb_group)
        finished_count = len(jobs) - len(unfinished)
        error = run_jobs(
            sweep_directory, unfinished_jobs, finished_count, lambda: launch_jobs(unfinished, memory_estimates)
        )

    return SweepResult([job.directory for job in jobs], error)


def validate_jobs(jobs: Sequence[Job]) -> list[int]:
    """Build one job per variant, task and device, and return each job's estimated memory in bytes."""
    import_training_libraries()
    from sb3_qext.experiments.run.training import validate_job

    keys = [(job.record.variant, job.record.task, job.settings.get_device()) for job in jobs]
    memory_estimates = {key: validate_job(job) for key, job in dict(zip(keys, jobs, strict=True)).items()}
    return [memory_estimates[key] for key in keys]


def run_jobs(
    directory: Path, jobs: Sequence[Job], finished_count: int, launch: Callable[[], Sequence[float | BaseException]]
) -> JobFailedError | None:
    """Launch ``jobs`` and print the location of the results. If any failed, return an error that lists them."""
    from sb3_qext.experiments.tracking.job_tracking import print_wandb_location

    finished_note = f"; {finished_count} had finished" if finished_count else ""
    print(f"Running {len(jobs)} jobs in {directory}{finished_note}", flush=True)
    try:
        results = zip(jobs, launch() if jobs else [], strict=True)
        failures = [
            f"{job.directory.path.name}: {message}"
            for job, result in results
            if isinstance(result, BaseException) and (message := record_job_failure(job, result)) is not None
        ]
    finally:
        if jobs:
            print_wandb_location(directory, jobs[0])
        print(f"Sweep directory: {directory}\nReport with: sb3-qext report {quote_argument(directory)}", flush=True)
    if not failures:
        return None
    return JobFailedError("\n  ".join([f"{len(failures)} of {len(jobs)} jobs failed:", *failures]))


def record_job_failure(job: Job, error: BaseException) -> str | None:
    """Set the status that a crashed worker could not, unless another process has locked the run.

    Returns the redacted error message, or None if the job had finished before the error.
    """
    message = job.redactor.redact_text(str(error))
    with suppress(UsageError, OSError), lock_directory(job.directory.path):
        record = job.directory.read_record()
        if record.status == "finished":
            return None
        if record.status == "failed" and record.error and record.error in message:
            # Without the path of the traceback file.
            return record.error
        job.directory.update_record(status="failed", error=message)
    return message


def redact_arguments(arguments: Sequence[str], jobs: Sequence[Job]) -> list[str]:
    """Return the command line with `REDACTED` in place of each value that contains a secret."""

    def redact_argument(argument: str) -> str:
        is_override = "=" in argument and not argument.startswith("-")
        # Escapes in the typed text would hide a secret, so the parsed value is checked too.
        texts = [argument, *map(str, (parsed := parse_overrides([argument] if is_override else [])).values())]
        has_secret_name = not any("${" in text for text in texts) and bool(Redactor(parsed).secrets)
        if has_secret_name or any(job.redactor.redact_text(text) != text for job in jobs for text in texts):
            return f"{argument.partition('=')[0]}={REDACTED}" if is_override else REDACTED
        return argument

    return list(map(redact_argument, arguments))


def format_train_command(arguments: Iterable[str]) -> str:
    return " ".join(["sb3-qext train", *map(quote_argument, arguments)])


def _write_sweep_record(sweep_directory: Path, run_paths: Iterable[Path], arguments: Sequence[str] | None) -> None:
    record_file = sweep_directory / SWEEP_RECORD_NAME
    commands = json.loads(record_file.read_bytes()).get("commands", []) if record_file.exists() else []
    if arguments and arguments not in commands:
        commands.append(arguments)
    run_names = [path.relative_to(sweep_directory).as_posix() for path in run_paths]
    write_json(record_file, {"runs": run_names, "commands": commands})


def _list_existing_runs(sweep_directory: Path) -> list[RunDirectory]:
    if not (sweep_directory / SWEEP_RECORD_NAME).exists():
        require_empty_directory(sweep_directory)
    return [run for run in list_planned_runs(sweep_directory) if run.record_file.exists()]


def _read_wandb_group(run: RunDirectory) -> str | None:
    with report_read_errors(run.path):
        return run.read_record().wandb_group or run.read_config()["wandb"]["group"]


def _reject_literal_secrets(jobs: Sequence[Job]) -> None:
    for job in jobs:
        for key, *_ in list_redacted_leaves(job.config):
            if key not in job.record.secret_variables:
                raise UsageError(
                    f"submitit writes each job's settings to disk, and {key} holds a secret. Put it in an environment "
                    f"variable, and pass '{key}=${{oc.env:MY_API_KEY}}'."
                )

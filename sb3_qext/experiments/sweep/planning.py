"""Assigns a run directory to each job of a sweep."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.saved_config import get_result_settings
from sb3_qext.experiments.config.sweep_jobs import (
    add_distinguishing_settings,
    select_distinct_jobs,
    warn_about_changed_code,
)
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.run_directory import RunDirectory, report_read_errors
from sb3_qext.experiments.sweep.composition import make_job, set_job_number


class PlannedJob(NamedTuple):
    job: Job
    config: DictConfig
    """The composed config, with its ``hydra`` node."""


def plan_jobs(
    configs: Sequence[DictConfig], sweep_directory: Path, existing_runs: Sequence[RunDirectory]
) -> list[PlannedJob]:
    """A job that matches one of ``existing_runs`` gets its directory. New jobs are numbered after the existing ones."""
    runs_by_settings, runs_by_identity = defaultdict(list), defaultdict(list)
    existing_records = []
    for run in existing_runs:
        with report_read_errors(run.path):
            existing_records.append(record := run.read_record())
            runs_by_identity[record.identity].append(run)
            if run.config_file.exists():
                runs_by_settings[_serialize_result_settings(run.read_config())].append(run)
    prefixes = [run.path.name.partition("-")[0] for run in existing_runs]
    job_number = max([len(existing_runs), *(int(prefix) + 1 for prefix in prefixes if prefix.isdecimal())])
    jobs = [
        make_job(config, _resolve_run_path(config, provisional_number, sweep_directory))
        for provisional_number, config in enumerate(configs, job_number)
    ]
    distinct_indices = select_distinct_jobs(jobs)
    jobs, configs = [jobs[index] for index in distinct_indices], [configs[index] for index in distinct_indices]
    _reject_swept_secrets(jobs)
    warn_about_changed_code(jobs, existing_records)
    records = [*existing_records, *(job.record for job in jobs)]
    planned_jobs = []
    matched_runs: set[RunDirectory] = set()
    for job, config in zip(jobs, configs, strict=True):
        # A run that matches only by identity has other settings, which `Job.has_finished` lists in its error.
        matches = [*runs_by_settings[_serialize_result_settings(job.config)], *runs_by_identity[job.record.identity]]
        if matched_run := next((run for run in matches if run not in matched_runs), None):
            matched_runs.add(matched_run)
            path = matched_run.path
        else:
            path = _resolve_run_path(config, job_number, sweep_directory)
            # A name from the user's own hydra.sweep.subdir is kept.
            if path.name.startswith(f"{job_number}-{job.record.algo}-"):
                path = path.with_name(add_distinguishing_settings(path.name, job.record, records))
            job_number += 1
        # Rebuilt, because a setting may interpolate the directory.
        planned_jobs.append(PlannedJob(job if path == job.directory.path else make_job(config, path), config))
    if len({job.directory.path for job, _ in planned_jobs}) < len(planned_jobs):
        raise UsageError("Some jobs would share a directory. Keep ${hydra.job.num} in hydra.sweep.subdir.")
    return planned_jobs


def _resolve_run_path(config: DictConfig, job_number: int, sweep_directory: Path) -> Path:
    set_job_number(config, job_number)
    if Path(config.hydra.sweep.dir).absolute() != sweep_directory:
        raise UsageError("All jobs of a sweep share one output_dir. It cannot be swept or depend on a swept setting.")
    return sweep_directory / str(config.hydra.sweep.subdir)


def _serialize_result_settings(config: Mapping[str, object]) -> str:
    return json.dumps(get_result_settings(config), sort_keys=True, default=str)


def _reject_swept_secrets(jobs: Sequence[Job]) -> None:
    secrets_by_settings: dict[str, dict[str, str]] = {}
    for job in jobs:
        secrets = job.redactor.secrets
        if (other := secrets_by_settings.setdefault(_serialize_result_settings(job.config), secrets)) != secrets:
            names = ", ".join(name for name in secrets if secrets[name] != other.get(name))
            raise UsageError(
                f"Some jobs differ only in {names}, which is treated as a secret and not recorded, so their results "
                "would be indistinguishable. If it is not a secret, rename it."
            )

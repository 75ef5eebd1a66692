"""One W&B run per job."""

import logging
import os
from pathlib import Path

import wandb

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.run_directory import RECORD_NAME, RunDirectory
from sb3_qext.experiments.tracking.wandb_logs import (
    archive_unsynced_logs,
    find_offline_logs,
    format_pattern,
    get_log_directory,
    print_sync_command,
)
from sb3_qext.experiments.tracking.wandb_settings import (
    build_run_settings,
    generate_run_id,
    get_root_directory,
    shorten_name,
)
from sb3_qext.experiments.tracking.wandb_writer import WandbWriter


def build_job_wandb_settings(job: Job) -> wandb.Settings:
    wandb_config = job.config["wandb"]
    # WANDB_NAME would give all jobs of a sweep the same name.
    name = (job.sweep_dir is None and os.environ.get("WANDB_NAME")) or job.directory.path.name
    try:
        return build_run_settings(
            project=wandb_config["project"],
            entity=wandb_config["entity"],
            group=job.wandb_group,
            tags=wandb_config["tags"] or None,
            mode=wandb_config["mode"],
            name=name,
            root_directory=get_root_directory(job.directory.path),
        )
    except ValueError as error:
        raise UsageError(str(error)) from None


def start_tracking(job: Job, settings: wandb.Settings) -> WandbWriter:
    """Every attempt of a job logs under one id, which is recorded before W&B receives it."""
    logging.getLogger("opentelemetry.sdk.metrics._internal").addFilter(_filter_repeated_shutdown)
    config = {key: value for key, value in job.config.items() if key != "wandb"}
    config |= {"variant": job.record.variant, "task": job.record.task}
    record = job.directory.read_record()
    # Never WANDB_RUN_ID, which would put every job into one run.
    run_id = record.wandb_id or generate_run_id()
    job.directory.update_record(wandb_id=run_id)
    log_directory = get_log_directory(Path(settings.root_dir))
    rewrites_log = record.wandb_project_url is None and archive_unsynced_logs(log_directory, run_id)
    writer = WandbWriter(job.redactor.redact_text)
    writer.start_run(settings, config, run_id, resume=record.wandb_id is not None)
    writer.has_missing_rows |= rewrites_log
    if writer.run is not None and writer.project_url is not None:
        # Under `wandb agent`, W&B replaces the id with the agent's.
        job.directory.update_record(wandb_project_url=writer.project_url, wandb_id=writer.run.id)
    return writer


def upload_run_model(job: Job, writer: WandbWriter) -> None:
    """With ``wandb.log_model``, log the files that ``sb3-qext eval`` needs from a finished run as an artifact."""
    if not job.settings.wandb.log_model:
        return
    directory, record = job.directory, job.directory.read_record()
    model_files = [file for pattern in ("*model.zip", "*vecnormalize.*") for file in directory.path.glob(pattern)]
    metadata = {"variant": record.variant, "task": record.task, "seed": record.seed}
    metadata["final_return"] = record.results["final_return"]
    if reference := writer.upload_model([directory.record_file, directory.config_file, *model_files], metadata):
        print(f"Model of {directory.path.name}: {reference}", flush=True)


def _filter_repeated_shutdown(record: logging.LogRecord) -> bool:
    """At exit, W&B's telemetry is shut down by two hooks, and the second logs a warning."""
    return record.msg != "shutdown can only be called once"


def print_wandb_location(directory: Path, job: Job) -> None:
    """Print the URL of the W&B runs in ``directory``, which include ``job``, or the command that uploads their logs."""
    job_pattern = () if directory == job.directory.path else ("*",)
    log_pattern = (*job_pattern, "wandb", "offline-run-*")
    arguments = [format_pattern(directory, *log_pattern)] if any(directory.glob(str(Path(*log_pattern)))) else []
    if os.environ.get("WANDB_DIR"):
        # That directory also has the logs of unrelated runs.
        run_ids = [
            RunDirectory(file.parent).read_record().wandb_id
            for file in directory.glob(str(Path(*job_pattern, RECORD_NAME)))
        ]
        log_directory = get_log_directory(get_root_directory(directory))
        logs = [log for run_id in run_ids if run_id for log in find_offline_logs(log_directory, run_id)]
        arguments += map(quote_argument, sorted(logs))
    if arguments:
        print_sync_command(*arguments)
    elif url := job.directory.read_record().wandb_project_url:
        print(f"W&B: group {shorten_name(job.wandb_group)} in {url}")

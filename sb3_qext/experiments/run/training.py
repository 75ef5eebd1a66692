"""Runs one job, from its settings or its checkpoint to its completed run directory."""

import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import configure_logger

from sb3_qext.agents.core.learn_scope import open_learn_scope
from sb3_qext.agents.serialization.model_archive import read_model_info
from sb3_qext.checkpoints.archive import Signer
from sb3_qext.checkpoints.callback import ResumeCallback
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.checkpoints.errors import CheckpointError
from sb3_qext.experiments.config.class_defaults import is_baseline, pin_class_defaults
from sb3_qext.experiments.config.code_hashes import compute_code_hashes, merge_code_hashes
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.settings import Settings
from sb3_qext.experiments.config.trust import reject_external_links
from sb3_qext.experiments.errors import JobFailedError, describe_error
from sb3_qext.experiments.run.factories import JobComponents, build_components
from sb3_qext.experiments.run.memory import estimate_memory_bytes
from sb3_qext.experiments.run.recorder import PruningPredicate, RunPrunedError, RunRecorder
from sb3_qext.experiments.storage.run_directory import lock_directory
from sb3_qext.experiments.storage.signatures import create_signature, verify_signature
from sb3_qext.experiments.tracking.job_tracking import build_job_wandb_settings, start_tracking, upload_run_model
from sb3_qext.experiments.tracking.wandb_writer import WandbWriter

_RECORDED_LIBRARIES = ("sb3-qext", "stable-baselines3", "torch", "gymnasium", "numpy", "hydra-core", "wandb")


def validate_job(job: Job) -> int:
    """Build and discard the job's components, to detect invalid settings early. Return its peak memory in bytes."""
    job.enable_project_imports()
    settings = job.settings
    reduced = replace(settings, env=replace(settings.env, subprocess=False), eval=replace(settings.eval, n_envs=1))
    with job.open_cleanup_stack() as cleanup, job.report_setup_errors():
        build_job_wandb_settings(job)
        return estimate_memory_bytes(build_components(reduced, cleanup).model, settings)


def train_job(job: Job, *, verbose: bool = False, should_prune: PruningPredicate | None = None) -> dict[str, Any]:
    """Train the agent in this process and return the results. The record's ``status`` is updated on every exit path.

    :param should_prune: Called after each evaluation except the last. True ends the run with the status ``pruned``.
    """
    job.enable_project_imports()
    directory = job.directory
    if not job.allows_project_imports:
        reject_external_links(directory)
    with job.open_cleanup_stack() as cleanup:
        if not job.has_finished():
            # Before the directory is created, so that an invalid job leaves none.
            with job.report_setup_errors():
                wandb_settings = build_job_wandb_settings(job)
                components = build_components(_load_original_settings(job), cleanup)
        cleanup.enter_context(lock_directory(directory.path))
        if job.has_finished():
            print(f"{directory.path.name} has already finished.", flush=True)
        else:
            job.create_directory()
            _record_start(job)
            recorder = RunRecorder(job.settings, directory, components, should_prune, verbose=int(verbose))
            with _record_failure(job), start_tracking(job, wandb_settings) as wandb_writer:
                _run_training(job, components, recorder, wandb_writer)
        directory.remove_checkpoints()
        return directory.read_record().results


def _load_original_settings(job: Job) -> Settings:
    """Only the agents of ``sb3_qext`` are known to store each argument unchanged."""
    # Without the initial model, the checkpoint still rejects a model whose settings differ.
    with suppress(OSError, ValueError):
        if not is_baseline(job.settings):
            initial_model_file = CheckpointDirectory(job.directory.checkpoints).initial_model_file
            return pin_class_defaults(job.settings, read_model_info(initial_model_file).encoded_entries)
    return job.settings


def _record_start(job: Job) -> None:
    directory, name = job.directory, job.directory.path.name
    # A baseline does not declare its state. It restarts from step 0, which gives the uninterrupted run's result.
    can_resume = directory.has_checkpoint() and not is_baseline(job.settings)
    if not can_resume and (attempt_directory := directory.archive_attempt()):
        print(f"{name} has no checkpoint and restarts. Its previous files are in {attempt_directory}.", flush=True)
    record = directory.read_record()
    libraries = [*_RECORDED_LIBRARIES, *["sb3-contrib"] * job.settings.algo["_target_"].startswith("sb3_contrib.")]
    versions = {"python": platform.python_version()} | {library: version(library) for library in libraries}
    changes = [
        f"{key} {old} is now {versions[key]}" for key, old in record.versions.items() if versions.get(key, old) != old
    ]
    code_hashes = compute_code_hashes(job.config)
    if can_resume:
        code_hashes = merge_code_hashes(record.code_hashes, code_hashes)
        changes += [f"{key} was edited" for key, old in record.code_hashes.items() if code_hashes[key] != old]
    if changes:
        print(f"{name} may differ from an uninterrupted run: {', '.join(changes)}.", file=sys.stderr, flush=True)
    directory.update_record(status="running", error=None, versions=versions, code_hashes=code_hashes)
    directory.traceback_file.unlink(missing_ok=True)


@contextmanager
def _record_failure(job: Job) -> Iterator[None]:
    directory = job.directory
    try:
        yield
    except KeyboardInterrupt, SystemExit:
        # After the results are written, only the W&B upload can be interrupted.
        if directory.read_record().status == "running":
            directory.update_record(status="interrupted")
        raise
    except Exception as error:
        message = job.redactor.redact_text(describe_error(error))
        traceback_hint = ""
        # The message must be reported even if the disk is full.
        with suppress(OSError):
            directory.update_record(status="failed", error=message)
            if not isinstance(error, CheckpointError):
                directory.traceback_file.write_text(job.redactor.redact_text(traceback.format_exc()), encoding="utf-8")
                traceback_hint = f" (traceback: {directory.traceback_file})"
        raise JobFailedError(message + traceback_hint) from None


def _run_training(job: Job, components: JobComponents, recorder: RunRecorder, wandb_writer: WandbWriter) -> None:
    model = components.model
    # SB3's logger keeps `verbose` and `tensorboard_log` working.
    logger = configure_logger(model.verbose, model.tensorboard_log, job.directory.path.name)
    logger.output_formats += [recorder.progress, wandb_writer]
    model.set_logger(logger)
    # With the checkpoint callbacks first, the last checkpoint precedes the final evaluation, which can be repeated.
    callbacks = [] if is_baseline(job.settings) else _make_checkpoint_callbacks(job, recorder, wandb_writer)
    try:
        # SB3's algorithms do not open a scope themselves.
        with closing(logger), open_learn_scope():
            # The recorder logs by step count, which replaces SB3's logging by episode count.
            model.learn(job.settings.total_timesteps, [*callbacks, recorder], log_interval=None)  # type: ignore[arg-type]
    except RunPrunedError:
        job.directory.update_record(status="pruned", results={"timesteps": model.num_timesteps, "final_return": None})
        return
    wandb_writer.update_summary({f"final/{key}": value for key, value in recorder.results.items()})
    job.directory.update_record(status="finished", results=recorder.results)
    upload_run_model(job, wandb_writer)


def _make_checkpoint_callbacks(job: Job, recorder: RunRecorder, wandb_writer: WandbWriter) -> list[BaseCallback]:
    directory, settings = job.directory, job.settings.checkpoint
    resume_callback = ResumeCallback(
        directory.checkpoints,
        settings.every,
        save_env=settings.save_env,
        secrets=job.redactor.secrets,
        trusted=job.trusted,
    )
    if directory.has_signed_config():
        resume_callback._set_signer(Signer(create_signature, verify_signature))

    def record_resume() -> None:
        if resume_callback.resumed_at is not None:
            entry = {"step": resume_callback.resumed_at, "new_episodes_because": resume_callback.new_episodes_because}
            directory.update_record(resumes=[*directory.read_record().resumes, job.redactor.redact_config(entry)])
            wandb_writer.send_missing_rows(recorder.iterate_rows())

    return [resume_callback, _TrainingStartCallback(record_resume)]


class _TrainingStartCallback(BaseCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def _on_training_start(self) -> None:
        self._action()

    def _on_step(self) -> bool:
        return True

"""The function that Hydra calls for each job."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.errors import CommandError, JobFailedError, UsageError, describe_error
from sb3_qext.experiments.heavy_imports import import_training_libraries


def run_task(config: DictConfig) -> float:
    """Train one agent and return its final return."""
    hydra = HydraConfig.get()
    try:
        if hydra.mode != RunMode.MULTIRUN and "submitit" in hydra.launcher["_target_"]:
            raise UsageError("Hydra uses hydra/launcher only for sweeps, and would run this job locally. Add -m.")
        return run_job(Job.from_hydra(config, hydra), verbose=hydra.mode != RunMode.MULTIRUN)
    except CommandError as error:
        if hydra.mode == RunMode.MULTIRUN:
            raise
        # Hydra created the directory before the job was validated. rmdir removes it only if it is empty.
        with suppress(OSError):
            Path(hydra.runtime.output_dir).rmdir()
        # Hydra would print a traceback and the full command line.
        sys.exit(str(error))


def run_job(job: Job, *, verbose: bool, should_prune: Callable[[int, float], bool] | None = None) -> float:
    """Start or resume the job unless it has finished, and return its final return.

    :param verbose: Whether to print its progress and result.
    :param should_prune: As in `train_job`.
    """
    # Raises for a directory with other settings before the slow imports.
    job.has_finished()
    import_training_libraries()
    from sb3_qext.experiments.run.training import train_job
    from sb3_qext.experiments.tracking.job_tracking import print_wandb_location

    try:
        final_return = train_job(job, verbose=verbose, should_prune=should_prune)["final_return"]
    except Exception as error:
        if isinstance(error, CommandError) or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        # Raised outside the training itself, for example while run.json was written.
        raise JobFailedError(job.redactor.redact_text(describe_error(error))) from None
    final_return = math.nan if final_return is None else final_return
    if verbose:
        print(f"Final return: {final_return:.2f}")
        print_wandb_location(job.directory.path, job)
        print(f"Run directory: {job.directory.path}")
    return final_return

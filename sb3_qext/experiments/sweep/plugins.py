"""The sweeper and the launcher of ``sb3-qext train``.

Every Hydra application in the Python environment loads this module through the ``hydra.plugins`` entry points, so
the rest of ``sb3_qext`` is imported inside the methods.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobReturn, JobRuntime, JobStatus, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

if TYPE_CHECKING:
    from sb3_qext.experiments.sweep.composition import ConfigComposer
    from sb3_qext.experiments.sweep.planning import PlannedJob
    from sb3_qext.experiments.sweep.scheduling import Scheduler
    from sb3_qext.experiments.sweep.workers import WorkerPool

# A study has its own agents and env, so it does not inherit these from the command line.
_MAIN_GRID_OVERRIDE = re.compile(r"[+~]*(algo|per_algo|recipe|env|eval\.env_kwargs)\b")


class LocalLauncher(Launcher):
    """Runs jobs in worker processes on this machine. A job that fails or crashes does not stop the others."""

    def __init__(self, n_jobs: int | None) -> None:
        if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs < 1):
            sys.exit(f"hydra.launcher.n_jobs must be null or an integer of at least 1, got {n_jobs!r}.")
        self.n_jobs = n_jobs

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._hydra_context, self._task_function, self._config = hydra_context, task_function, config
        # Resolving it caches ${now:...} for all jobs, under any sweeper.
        str(config.hydra.sweep.dir)

    def _make_job_function(self, config: DictConfig) -> Callable[[], float]:
        return partial(_run_hydra_job, self._hydra_context, self._task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Used by other sweepers, which provide neither run directories nor memory estimates."""
        from sb3_qext.experiments.run.memory import WORKER_BYTES
        from sb3_qext.experiments.sweep.composition import ConfigComposer, set_job_number
        from sb3_qext.experiments.sweep.scheduling import Scheduler, Task, format_final_return
        from sb3_qext.experiments.sweep.workers import Call, WorkerPool

        composer = ConfigComposer(self._hydra_context.config_loader, self._config)
        tasks = []
        for job_number, overrides in enumerate(job_overrides, initial_job_idx):
            set_job_number(config := composer.compose_config(overrides), job_number)
            call = Call(partial(self._make_job_function, config), WORKER_BYTES)
            tasks.append(Task(f"job {job_number}", call, config.threads, config.recipe.get("device")))
        with WorkerPool() as pool:
            results = Scheduler(pool, self.n_jobs).run_tasks(tasks, format_final_return)
        return [
            JobReturn(
                overrides=overrides,
                status=JobStatus.FAILED if isinstance(result, Exception) else JobStatus.COMPLETED,
                _return_value=result,
            )
            for overrides, result in zip(job_overrides, results, strict=True)
        ]


class CheckedSweeper(BasicSweeper):
    """Hydra's grid sweeper, which also validates every job before the first starts and records every failure.

    :param studies: Further grids with their own agents and envs. Each is a list of overrides or a mapping of them.
    """

    def __init__(
        self, params: dict[str, str], studies: Mapping[str, Sequence[str] | Mapping[str, object]] | None = None
    ) -> None:
        super().__init__(max_batch_size=None, params=params)
        self._studies = studies or {}
        self._pool: WorkerPool | None = None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self._task_function = task_function

    def sweep(self, arguments: list[str]) -> None:
        from sb3_qext.experiments.errors import CommandError
        from sb3_qext.experiments.sweep.composition import ConfigComposer

        assert self.config is not None and self.hydra_context is not None
        # Resolving it caches ${now:...}, and the jobs' configs copy the cache.
        directory = Path(self.config.hydra.sweep.dir).absolute()
        try:
            with self._open_worker_pool():
                self._run_sweep(directory, ConfigComposer(self.hydra_context.config_loader, self.config), arguments)
        except CommandError as error:
            sys.exit(str(error))

    def _run_sweep(self, directory: Path, composer: ConfigComposer, overrides: list[str]) -> None:
        from sb3_qext.experiments.sweep.runner import run_sweep

        job_overrides = self._expand_grid([*format_overrides(self.params), *overrides])
        shared_overrides = [override for override in overrides if not _MAIN_GRID_OVERRIDE.match(override)]
        for study in self._studies.values():
            study_jobs = self._expand_grid([*format_overrides(study), *shared_overrides])
            job_overrides += [job for job in study_jobs if sorted(job) not in map(sorted, job_overrides)]
        _, error = run_sweep(
            directory,
            list(map(composer.compose_config, job_overrides)),
            self._launch_jobs,
            arguments=sys.argv[1:],
            launcher_saves_overrides="submitit" in type(self.launcher).__module__,
        )
        if error is not None:
            raise error

    def _expand_grid(self, overrides: list[str]) -> list[list[str]]:
        assert self.hydra_context is not None
        parsed = OverridesParser.create(self.hydra_context.config_loader).parse_overrides(overrides)
        if any(override.key_or_group == "experiment" and override.is_sweep_override() for override in parsed):
            sys.exit("experiment cannot be swept, because each experiment defines a sweep. Run one at a time.")
        (job_overrides,) = self.split_arguments(parsed, max_batch_size=None)
        return job_overrides

    @contextmanager
    def _open_worker_pool(self) -> Iterator[None]:
        from sb3_qext.experiments.sweep.workers import WorkerPool

        assert self.config is not None
        with WorkerPool() as pool:
            if isinstance(self.launcher, LocalLauncher):
                self._pool = pool
                pool.prestart_worker(self.config.threads)
            yield

    def _make_scheduler(self) -> Scheduler | None:
        """Return None for a launcher that schedules the jobs itself, such as submitit's."""
        from sb3_qext.experiments.sweep.scheduling import Scheduler

        if isinstance(self.launcher, LocalLauncher):
            return Scheduler(self._pool, self.launcher.n_jobs)
        return Scheduler(pool=None) if isinstance(self.launcher, BasicLauncher) else None

    def _launch_jobs(
        self, planned_jobs: Sequence[PlannedJob], memory_estimates: Sequence[int]
    ) -> Sequence[float | BaseException]:
        from sb3_qext.experiments.config.overrides import escape_interpolations
        from sb3_qext.experiments.errors import JobFailedError
        from sb3_qext.experiments.sweep.scheduling import format_final_return, make_job_task

        assert self.launcher is not None and self.hydra_context is not None
        for job, config in planned_jobs:
            subdirectory = job.directory.path.relative_to(Path(config.hydra.sweep.dir).absolute())
            config.hydra.sweep.subdir = escape_interpolations(str(subdirectory))
        if (scheduler := self._make_scheduler()) is not None:
            tasks = [
                make_job_task(
                    job, partial(_run_hydra_job, self.hydra_context, self._task_function, config), memory_bytes
                )
                for (job, config), memory_bytes in zip(planned_jobs, memory_estimates, strict=True)
            ]
            return scheduler.run_tasks(tasks, format_final_return)
        job_overrides = [_list_job_overrides(config) for _, config in planned_jobs]
        try:
            return list(map(_get_return_value, self.launcher.launch(job_overrides, initial_job_idx=0)))
        except Exception as error:
            # submitit raises at the first job that was killed or canceled, while the others may still be running.
            message = planned_jobs[0].job.redactor.redact_text(str(error))
            raise JobFailedError(f"{message}\nThe launcher failed. The same command resumes the sweep.") from None


def format_overrides(overrides: Sequence[str] | Mapping[str, object]) -> list[str]:
    """Convert a YAML list or mapping of overrides to ``KEY=VALUE`` strings."""
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]


def _list_job_overrides(config: DictConfig) -> list[str]:
    """Return the overrides from which another launcher composes ``config`` again."""
    subdirectory = QuotedString(OmegaConf.to_container(config.hydra.sweep)["subdir"], Quote.single)  # type: ignore[call-overload,index]
    overrides = OmegaConf.to_container(config.hydra.overrides.task) or []
    return [*map(str, overrides), f"hydra.sweep.subdir={subdirectory.with_quotes()}"]


def _run_hydra_job(hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> float:
    setup_globals()
    JobRuntime.instance().set("name", config.hydra.job.name)
    result = _get_return_value(run_job(task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", hydra_context))
    if isinstance(result, BaseException):
        raise result
    return result


def _get_return_value(job_return: JobReturn) -> float | BaseException:
    # The public `return_value` would raise the error, after printing the overrides with any secrets in them.
    return job_return._return_value

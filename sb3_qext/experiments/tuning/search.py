"""Runs one algo's Optuna study through its ask-and-tell interface."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from optuna.pruners import BasePruner, NopPruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.errors import CommandError, DirectoryLockedError, UsageError, WorkerCrashError
from sb3_qext.experiments.storage.run_directory import RunDirectory
from sb3_qext.experiments.sweep.runner import record_job_failure
from sb3_qext.experiments.sweep.scheduling import Task, read_progress
from sb3_qext.experiments.sweep.workers import Call
from sb3_qext.experiments.tuning.options import TuningOptions
from sb3_qext.experiments.tuning.search_space import format_sample
from sb3_qext.experiments.tuning.study_plan import StudyPlan
from sb3_qext.experiments.tuning.trial import TrialResult, run_trial


class Search:
    """Creates the study of ``plan.algo`` in ``storage``, or continues it."""

    def __init__(self, plan: StudyPlan, options: TuningOptions, storage: BaseStorage, database_file: Path) -> None:
        self.plan = plan
        self._options = options
        self._database_file = database_file
        self._pruner = make_pruner(options)
        self._jobs_by_trial: dict[int, list[Job]] = {}
        self.study = optuna.create_study(
            study_name=plan.algo, storage=storage, direction="maximize", pruner=self._pruner, load_if_exists=True
        )

    def list_remaining_trials(self) -> list[int]:
        """Return the numbers of the interrupted trials, followed by those of the trials that have not started."""
        trials = self.study.get_trials(deepcopy=False)
        unfinished_numbers = [trial.number for trial in trials if not trial.state.is_finished()]
        return [*unfinished_numbers, *range(len(trials), self._options.n_trials)]

    def find_best_trial(self) -> FrozenTrial:
        """Of the trials with the highest score, as on a task with a maximum return, select the fastest learner."""
        completed = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return max(completed, key=lambda trial: (trial.value, fmean(trial.intermediate_values.values())))

    def diagnose_ranking(self) -> str | None:
        """Return why the scores of the completed trials cannot rank their settings, or None if they can."""
        completed = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if all(count == 0 for trial in completed for count in self._read_update_counts(trial.number)):
            return (
                f"No completed trial made an update in total_timesteps={self.plan.default_job.settings.total_timesteps}"
                ". Raise it above learning_starts, or above n_steps * n_envs for an on-policy algo."
            )
        first = completed[0]
        if len(completed) > 1 and all(
            (trial.value, trial.intermediate_values) == (first.value, first.intermediate_values) for trial in completed
        ):
            return (
                f"All {len(completed)} completed trials have the same returns. Raise total_timesteps, and check that "
                "the searched settings take effect."
            )
        return None

    def _read_update_counts(self, trial_number: int) -> list[int | None]:
        """Return a count per seed, or None for a run whose count is not available."""
        runs = (RunDirectory(self.plan.get_trial_path(trial_number, seed)) for seed in self.plan.search_seeds)
        return [run.read_record().results.get("update_count") if run.record_file.exists() else None for run in runs]

    def format_best_overrides(self) -> list[str]:
        return format_sample(self.plan.dimensions, self.find_best_trial().params)

    def make_task(self, trial_number: int) -> Task[TrialResult]:
        def get_progress() -> float:
            return fmean(map(read_progress, jobs)) if (jobs := self._jobs_by_trial.get(trial_number)) else 0.0

        call = Call(partial(self._make_trial_function, trial_number), self.plan.memory_bytes)
        settings = self.plan.default_job.settings
        return Task(self.plan.get_trial_name(trial_number), call, settings.threads, settings.get_device(), get_progress)

    def record_result(self, trial_number: int, result: TrialResult | CommandError) -> None:
        jobs = self._jobs_by_trial.pop(trial_number, [])
        if isinstance(result, DirectoryLockedError):
            # A worker of an earlier command is still saving its checkpoint. The trial can be resumed later.
            raise result
        if isinstance(result, WorkerCrashError):
            for job in jobs:
                if job.directory.record_file.exists():
                    record_job_failure(job, result)
        if isinstance(result, CommandError):
            self.study.tell(trial_number, state=TrialState.FAIL)
        elif result.pruning_step is not None:
            self.study.tell(trial_number, state=TrialState.PRUNED)
        else:
            self.study.tell(trial_number, fmean(result.final_returns))

    def _make_trial_function(self, trial_number: int) -> Callable[[], TrialResult]:
        trials = self.study.get_trials(deepcopy=False)
        distributions = {dimension.parameter_name: dimension.distribution for dimension in self.plan.dimensions}
        if trial_number < len(trials) and trials[trial_number].state == TrialState.RUNNING:
            parameters = trials[trial_number].params
        else:
            self.study.sampler = make_sampler(self._options, trial_number)
            parameters = self.study.ask(distributions).params
        if parameters.keys() != distributions.keys():
            return partial(_raise_error, CommandError("The trial was interrupted while its values were sampled."))
        overrides = format_sample(self.plan.dimensions, parameters)
        try:
            jobs = self._jobs_by_trial[trial_number] = self.plan.make_trial_jobs(trial_number, overrides)
        except (UsageError, HydraException) as error:
            return partial(_raise_error, UsageError(f"{' '.join(overrides)} is invalid: {error}"))
        return partial(run_trial, self._database_file, self.plan.algo, trial_number, self._pruner, jobs, overrides)


def make_sampler(options: TuningOptions, trial_number: int) -> BaseSampler:
    """Each trial has its own seed. With one seed, a resumed study would sample its first trials again."""
    seed = options.sampler.get("seed")
    arguments = {"seed": (seed * 100_003 + trial_number) % 2**32} if isinstance(seed, int) else {}
    return _instantiate_option("sampler", options.sampler, BaseSampler, arguments)  # type: ignore[type-abstract]


def make_pruner(options: TuningOptions) -> BasePruner:
    if options.pruner is None:
        return NopPruner()
    return _instantiate_option("pruner", options.pruner, BasePruner, {})  # type: ignore[type-abstract]


def _instantiate_option[T](name: str, config: DictConfig, base_class: type[T], arguments: dict[str, int]) -> T:
    try:
        instance = instantiate(OmegaConf.merge(config, arguments))
    except HydraException as error:
        raise UsageError(f"Cannot build hydra.sweeper.{name}: {error}") from None
    if not isinstance(instance, base_class):
        raise UsageError(
            f"hydra.sweeper.{name}._target_ must be a {base_class.__name__}, got {type(instance).__name__}."
        )
    return instance


def _raise_error(error: CommandError) -> TrialResult:
    raise error

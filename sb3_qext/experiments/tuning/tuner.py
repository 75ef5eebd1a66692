"""Runs a tuning command: the trials of every algo, then the validation of the best settings."""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, zip_longest
from pathlib import Path
from textwrap import indent

import optuna
import yaml
from optuna.trial import TrialState

from sb3_qext.experiments.config.overrides import (
    escape_interpolations,
    get_override_key,
    parse_overrides,
    quote_override,
)
from sb3_qext.experiments.config.saved_config import get_result_settings
from sb3_qext.experiments.config.sweep_jobs import warn_about_changed_code
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.errors import CommandError, JobFailedError, UsageError
from sb3_qext.experiments.report.tuning_roles import write_tuning_roles
from sb3_qext.experiments.storage.run_directory import (
    STUDY_RECORD_NAME,
    TRIALS_DIRECTORY_NAME,
    find_run_directories,
    lock_directory,
    report_read_errors,
    require_empty_directory,
    write_json,
)
from sb3_qext.experiments.sweep.composition import ConfigComposer
from sb3_qext.experiments.sweep.runner import LaunchJobs, format_train_command, redact_arguments, run_sweep
from sb3_qext.experiments.sweep.scheduling import Scheduler
from sb3_qext.experiments.tracking.job_tracking import print_wandb_location
from sb3_qext.experiments.tuning.best_settings import format_python_code, format_recipe_command, write_recipe
from sb3_qext.experiments.tuning.options import TuningOptions
from sb3_qext.experiments.tuning.search import Search, make_pruner, make_sampler
from sb3_qext.experiments.tuning.study_plan import VALIDATION_DIRECTORY_NAME, StudyPlan, plan_studies
from sb3_qext.experiments.tuning.trial import TrialResult, open_storage
from sb3_qext.experiments.tuning.validation import ValidationReturns, format_comparison, read_final_return
from sb3_qext.files import replace_file_atomically

DATABASE_NAME = "study.db"
RESULTS_NAME = "optimization_results.yaml"


def run_tuning(
    directory: Path,
    composer: ConfigComposer,
    overrides: Sequence[str],
    options: TuningOptions,
    *,
    scheduler: Scheduler,
    launch_jobs: LaunchJobs,
    arguments: Sequence[str],
) -> None:
    """Start the study in ``directory``, or resume it.

    :param arguments: The command line after ``train``.
    """
    if not (directory / STUDY_RECORD_NAME).exists():
        require_empty_directory(directory)
    plans = plan_studies(directory, composer, overrides, options)
    # Invalid options must raise before the directory is created.
    make_sampler(options, trial_number=0)
    make_pruner(options)
    with lock_directory(directory), _suppress_optuna_logging():
        command = _record_study(directory, plans, arguments)
        for plan in plans:
            _print_plan(plan, options)
        print(f"To resume, or to add trials with a larger hydra.sweeper.n_trials: {command}\n", flush=True)
        storage = open_storage(directory / DATABASE_NAME)
        searches = [Search(plan, options, storage, directory / DATABASE_NAME) for plan in plans]
        _run_trials(searches, scheduler)
        successful = [search for search in searches if search.study.get_trials(states=[TrialState.COMPLETE])]
        results = {search.plan.algo: _report_best_trial(search) for search in successful}
        if results:
            _write_results(directory, results)
        if failed_algos := [search.plan.algo for search in searches if search not in successful]:
            raise JobFailedError(
                f"No trial of {', '.join(failed_algos)} completed. The errors are in the run.json files under "
                f"{directory / TRIALS_DIRECTORY_NAME}. Fix their cause and choose another output_dir."
            )
        ranked_searches = [search for search in searches if "warning" not in results[search.plan.algo]]
        if ranked_searches and options.n_validation_seeds:
            _validate_best_trials(directory, ranked_searches, launch_jobs, results)
        elif ranked_searches:
            print("With hydra.sweeper.n_validation_seeds=0, the best settings were not compared with the defaults.")


@contextmanager
def _suppress_optuna_logging() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _record_study(directory: Path, plans: Sequence[StudyPlan], arguments: Sequence[str]) -> str:
    """Raise `UsageError` if the existing trials are not comparable with new ones. Return the resume command."""
    record_file, jobs = directory / STUDY_RECORD_NAME, [plan.default_job for plan in plans]
    with report_read_errors(directory):
        definitions = dict(json.loads(record_file.read_bytes())["studies"]) if record_file.exists() else {}
        trial_records = [run.read_record() for run in find_run_directories(directory / TRIALS_DIRECTORY_NAME)]
    for plan in plans:
        definition = get_result_settings(plan.default_job.config) | {"hydra.sweeper.n_seeds": len(plan.search_seeds)}
        definition |= {
            f"the range of {dimension.parameter_name}": dimension.distribution for dimension in plan.dimensions
        }
        definition = {key: repr(value) for key, value in definition.items()}
        saved = definitions.setdefault(plan.algo, definition)
        if differences := [
            f"{key} is {definition.get(key, 'not set')} and was {saved.get(key, 'not set')}"
            for key in saved | definition
            if saved.get(key) != definition.get(key)
        ]:
            raise UsageError(
                f"{directory} holds a study of {plan.algo} with other settings, whose scores are not comparable: "
                f"{'; '.join(differences[:5])}. Choose another output_dir."
            )
        # Trials differ in their overrides, but all must run the same code.
        records = [replace(record, overrides=plan.default_job.record.overrides) for record in trial_records]
        warn_about_changed_code([plan.default_job], records)
    if "output_dir" not in map(get_override_key, arguments):
        path = escape_interpolations(str(directory))
        arguments = [*arguments, quote_override(f"output_dir={path}")]
    command = redact_arguments(arguments, jobs)
    write_json(record_file, {"command": command, "studies": definitions})
    return format_train_command(command)


def _print_plan(plan: StudyPlan, options: TuningOptions) -> None:
    timesteps = plan.default_job.settings.total_timesteps
    print(
        f"Tuning {plan.algo} on {plan.default_job.record.task}: {options.n_trials} trials of up to {options.n_seeds} "
        f"runs, then {2 * options.n_validation_seeds} validation runs, of {timesteps:,} steps each. Search space:",
        *(f"  {dimension.definition}" for dimension in plan.dimensions),
        sep="\n",
    )


def _run_trials(searches: Sequence[Search], scheduler: Scheduler) -> None:
    """The algos alternate, so that they have had the same budget whenever the command is interrupted."""
    rounds = zip_longest(*([(search, number) for number in search.list_remaining_trials()] for search in searches))
    trials = [trial for trial_round in rounds for trial in trial_round if trial is not None]

    def record_result(index: int, result: TrialResult | CommandError) -> None:
        search, trial_number = trials[index]
        search.record_result(trial_number, result)

    scheduler.run_tasks(
        [search.make_task(number) for search, number in trials], TrialResult.format_summary, record_result
    )


def _report_best_trial(search: Search) -> dict[str, object]:
    """Print the best settings, write their recipe file, and return the algo's entry of the results file."""
    plan, best_trial, overrides = search.plan, search.find_best_trial(), search.format_best_overrides()
    counts = Counter(trial.state for trial in search.study.get_trials(deepcopy=False))
    trial_counts = {
        "completed": counts[TrialState.COMPLETE],
        "pruned": counts[TrialState.PRUNED],
        "failed": counts[TrialState.FAIL],
    }
    result: dict[str, object] = {
        "best_trial": best_trial.number,
        "best_params": parse_overrides(overrides),
        "best_value": best_trial.value,
        "trial_counts": trial_counts,
    }
    if warning := search.diagnose_ranking():
        print(f"\nNo best settings for {plan.algo}, so there is no recipe and no validation. {warning}", flush=True)
        return result | {"warning": warning}
    job = plan.make_trial_jobs(best_trial.number, overrides)[0]
    recipe_file = write_recipe(plan, job)
    print(
        f"\nBest trial of {plan.algo}: {best_trial.number} "
        f"({', '.join(f'{count} {state}' for state, count in trial_counts.items())})",
        *(f"  {override}" for override in overrides),
        f"Its search score, {best_trial.value:.2f}, is biased upward because it was selected as the highest.",
        f"\nAs a recipe, in {recipe_file}:",
        indent(recipe_file.read_text(encoding="utf-8"), "  "),
        f"  {format_recipe_command(plan, job, overrides, recipe_file)}",
        "\nIn Python:",
        indent(format_python_code(job), "  "),
        sep="\n",
        flush=True,
    )
    print_wandb_location(plan.factory.directory / TRIALS_DIRECTORY_NAME, job)
    return result


def _validate_best_trials(
    directory: Path, searches: Sequence[Search], launch_jobs: LaunchJobs, results: Mapping[str, dict[str, object]]
) -> None:
    print("\nRunning the best settings and the defaults on fresh seeds.", flush=True)
    configs = [
        config
        for search in searches
        for overrides in (search.format_best_overrides(), [])
        for config in search.plan.compose_validation_configs(overrides)
    ]
    runs, error = run_sweep(directory / VALIDATION_DIRECTORY_NAME, configs, launch_jobs)
    seeds = searches[0].plan.validation_seeds
    roles = [role for _ in searches for role in ValidationReturns._fields for _ in seeds]
    role_by_run_name = {run.path.name: role for run, role in zip(runs, roles, strict=True)}
    write_tuning_roles(directory / VALIDATION_DIRECTORY_NAME, role_by_run_name)
    returns = map(list, batched(map(read_final_return, runs), len(seeds), strict=True))
    returns_by_algo = {search.plan.algo: ValidationReturns(next(returns), next(returns)) for search in searches}
    for algo, algo_returns in returns_by_algo.items():
        results[algo]["validation"] = {"seeds": list(seeds), **algo_returns._asdict()}
    _write_results(directory, results)
    print(f"\n{format_comparison(returns_by_algo, seeds)}")
    print(f"The trials' report: sb3-qext report {quote_argument(directory / TRIALS_DIRECTORY_NAME)}", flush=True)
    if error is not None:
        raise error


def _write_results(directory: Path, results: Mapping[str, dict[str, object]]) -> None:
    """The top level repeats the entry of the first algo, which is usually the only one."""
    content = copy.deepcopy(next(iter(results.values()))) | {"algos": dict(results)}
    with replace_file_atomically(directory / RESULTS_NAME) as temporary_file:
        temporary_file.write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), encoding="utf-8")

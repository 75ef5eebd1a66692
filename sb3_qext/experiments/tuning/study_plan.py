"""Determines each algo's search space and jobs, and validates them before the first trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from sb3_qext.experiments.config.class_defaults import get_effective_defaults, import_agent_class
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import escape_interpolations, get_override_key
from sb3_qext.experiments.config.sweep_jobs import select_distinct_jobs
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.factories import build_agent_arguments
from sb3_qext.experiments.run.training import validate_job
from sb3_qext.experiments.storage.run_directory import TRIALS_DIRECTORY_NAME
from sb3_qext.experiments.sweep.composition import ConfigComposer, make_job, set_job_number
from sb3_qext.experiments.sweep.plugins import format_overrides
from sb3_qext.experiments.sweep.runner import redact_arguments
from sb3_qext.experiments.tuning.options import TuningOptions
from sb3_qext.experiments.tuning.search_space import Dimension, get_argument_name, select_search_space, split_overrides

VALIDATION_DIRECTORY_NAME = "validation"


@dataclass(frozen=True)
class JobFactory:
    """Composes the jobs of one algo in the study at ``directory``."""

    directory: Path
    composer: ConfigComposer
    fixed_overrides: Sequence[str]

    def merge_overrides(self, overrides: Sequence[str]) -> list[str]:
        keys = set(map(get_override_key, overrides))
        return [*(line for line in self.fixed_overrides if get_override_key(line) not in keys), *overrides]

    def compose_config(self, overrides: Sequence[str], subdirectory: str) -> DictConfig:
        config = self.composer.compose_config(self.merge_overrides(overrides))
        set_job_number(config, 0)
        config.hydra.sweep.dir = escape_interpolations(str(self.directory / subdirectory))
        return config

    def make_trial_job(self, overrides: Sequence[str], name: str) -> Job:
        config = self.compose_config(overrides, TRIALS_DIRECTORY_NAME)
        config.wandb.group = escape_interpolations(f"{config.wandb.group or self.directory.name}-trials")
        config.wandb.log_model = False
        return make_job(config, self.directory / TRIALS_DIRECTORY_NAME / name)

    def list_pinned_arguments(self) -> set[str]:
        """Return the constructor arguments that the algo, env or experiment file sets, whichever recipe is chosen."""
        overrides = [line for line in self.fixed_overrides if get_override_key(line).partition(".")[0] != "recipe"]
        config = self.composer.compose_config([*overrides, "recipe=sb3"])
        algo_arguments = config.per_algo.get(config.hydra.runtime.choices.algo, {})
        return {str(name) for name in (*config.recipe, *config.algo, *algo_arguments)}


@dataclass(frozen=True)
class StudyPlan:
    """The search for one algo. ``default_job`` has the fixed overrides only."""

    factory: JobFactory
    default_job: Job
    dimensions: Sequence[Dimension]
    search_seeds: range
    validation_seeds: range
    memory_bytes: int

    @property
    def algo(self) -> str:
        return self.default_job.record.algo

    def make_trial_jobs(self, trial_number: int, overrides: Sequence[str]) -> list[Job]:
        return [
            self.factory.make_trial_job([*overrides, f"seed={seed}"], self.get_trial_path(trial_number, seed).name)
            for seed in self.search_seeds
        ]

    def get_trial_path(self, trial_number: int, seed: int) -> Path:
        return self.factory.directory / TRIALS_DIRECTORY_NAME / f"{self.get_trial_name(trial_number)}-seed{seed}"

    def get_trial_name(self, trial_number: int) -> str:
        return f"{self.algo.replace('/', '-')}-trial{trial_number}"

    def compose_validation_configs(self, overrides: Sequence[str]) -> list[DictConfig]:
        configs = []
        for seed in self.validation_seeds:
            configs.append(
                config := self.factory.compose_config([*overrides, f"seed={seed}"], VALIDATION_DIRECTORY_NAME)
            )
            config.wandb.group = escape_interpolations(config.wandb.group or self.factory.directory.name)
        return configs


def plan_studies(
    directory: Path, composer: ConfigComposer, overrides: Sequence[str], options: TuningOptions
) -> list[StudyPlan]:
    """Return a plan per algo in ``overrides``. Raises `UsageError` for an invalid setting or range."""
    algo_overrides, fixed_overrides, user_dimensions = split_overrides(overrides)
    factories = [JobFactory(directory, composer, [*algo, *fixed_overrides]) for algo in algo_overrides]
    example_overrides = [dimension.format_example_override() for dimension in user_dimensions]
    example_jobs = [factory.make_trial_job(example_overrides, "example") for factory in factories]
    # Raises for an override that no algo uses.
    select_distinct_jobs(example_jobs)
    if len(tasks := {job.record.task for job in example_jobs}) > 1:
        raise UsageError(f"The algos would be tuned on different tasks: {', '.join(sorted(tasks))}. Set env.")
    for dimension, override in zip(user_dimensions, example_overrides, strict=True):
        if redact_arguments([override], example_jobs) != [override]:
            raise UsageError(f"{dimension.key} is treated as a secret and not recorded, so it cannot be searched.")

    plans = []
    for factory, example_job in zip(factories, example_jobs, strict=True):
        default_job = factory.make_trial_job([], "default")
        memory_bytes = validate_job(default_job)
        agent_class = import_agent_class(default_job.settings)
        with example_job.report_setup_errors():
            build_agent_arguments(example_job.settings, agent_class)
        dimensions = [dimension for dimension in user_dimensions if dimension.key not in example_job.ignored_keys]
        user_keys = example_job.override_keys - example_job.ignored_keys
        excluded_arguments = factory.list_pinned_arguments() | set(filter(None, map(get_argument_name, user_keys)))
        default_dimensions = _select_default_dimensions(agent_class, options, user_keys, excluded_arguments)
        if not (dimensions := [*default_dimensions, *dimensions]):
            raise UsageError(
                f"The search space of {default_job.record.algo} is empty. Add a range, such as "
                "'recipe.learning_rate=tag(log,interval(1e-4,1e-2))'."
            )
        search_seeds = range(default_job.settings.seed, default_job.settings.seed + options.n_seeds)
        validation_seeds = range(search_seeds.stop, search_seeds.stop + options.n_validation_seeds)
        used_overrides = [
            line for line in factory.fixed_overrides if get_override_key(line) not in default_job.ignored_keys
        ]
        factory = replace(factory, fixed_overrides=used_overrides)
        plans.append(StudyPlan(factory, default_job, dimensions, search_seeds, validation_seeds, memory_bytes))
    return plans


def _select_default_dimensions(
    agent_class: type, options: TuningOptions, user_keys: frozenset[str], excluded_arguments: set[str]
) -> list[Dimension]:
    name = select_search_space(agent_class) if options.search_space == "auto" else options.search_space
    if name is None or name not in options.search_spaces:
        return []
    ranges = OmegaConf.to_container(options.search_spaces[name])
    searchable_arguments = {None, *get_effective_defaults(agent_class)} - excluded_arguments
    return [
        dimension
        for dimension in split_overrides(format_overrides(ranges)).dimensions  # type: ignore[arg-type]
        if dimension.key not in user_keys and get_argument_name(dimension.key) in searchable_arguments
    ]

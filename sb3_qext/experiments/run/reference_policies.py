"""Evaluates a random policy or a hand-written controller on the tasks of a sweep, with the runs' episode seeds."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym

from sb3_qext.envs.global_generators import fork_global_generators
from sb3_qext.envs.observation_masks import ObservationMask, find_mask_key
from sb3_qext.envs.seeds import get_curve_seeds, get_final_seeds
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.project_directory import add_import_directory
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.experiments.errors import UsageError, describe_error
from sb3_qext.experiments.run.environments import make_env
from sb3_qext.experiments.run.evaluation import Episode, EpisodeRunner, has_mask_method
from sb3_qext.experiments.run.saved_runs import describe_episodes, load_job
from sb3_qext.experiments.storage.references import Reference, add_references
from sb3_qext.experiments.storage.run_directory import RunDirectory, find_run_directories, report_read_errors

RANDOM_POLICY = "random"
_MASK_PARAMETER = "action_mask"
_TRAINING_ONLY_KEYS = ("env.n_envs", "env.subprocess", "env.normalize", "eval.every", "eval.episodes", "eval.bias_")

type Controller = Callable[..., object]


def evaluate_references(path: Path, names: Sequence[str], secrets: Sequence[str], *, trusted: bool) -> Iterator[str]:
    """Store a `Reference` in ``path`` for each of ``names`` on each task, and yield a line to print for each.

    :param names: ``random``, or the dotted path of a function or a class.
    :param secrets: ``KEY=VALUE`` for the settings that ``config.yaml`` shows as redacted.
    """
    path = path.absolute()
    tasks = [(_load_task_job(run, secrets, trusted), overrides) for run, overrides in _select_task_runs(path)]
    for job, _ in tasks:
        job.enable_project_imports()
    controllers = {name: None if name == RANDOM_POLICY else _import_controller(name) for name in names}
    for job, overrides in tasks:
        task = " ".join([job.record.task, *overrides])
        final_seeds = get_final_seeds(job.settings.eval.final_episodes)
        curve_seeds = get_curve_seeds(job.settings.eval.episodes)
        for name, controller in controllers.items():
            try:
                episodes = _run_reference_episodes(job, controller, final_seeds)
                curve_episodes = _run_reference_episodes(job, controller, curve_seeds) if curve_seeds else []
            except Exception as error:
                message = f"Cannot evaluate {name} on {task}. {describe_error(error)}"
                raise UsageError(job.redactor.redact_text(message)) from None
            returns = [episode.total_reward for episode in episodes]
            curve_returns = [episode.total_reward for episode in curve_episodes]
            add_references(path, [Reference(name, job.record.task, overrides, returns, curve_returns)])
            yield f"{name} on {task}. {'. '.join(describe_episodes(episodes))}"


def _select_task_runs(path: Path) -> list[tuple[RunDirectory, list[str]]]:
    """Return one run for each distinct evaluation env, with the overrides that distinguish it within its task."""
    runs_by_task: dict[str, list[tuple[RunDirectory, list[str]]]] = {}
    for run in find_run_directories(path):
        with report_read_errors(run.path):
            record = run.read_record()
        if run.config_file.exists():
            overrides = [line for line in record.overrides if line.startswith(("env.", "eval."))]
            runs_by_task.setdefault(record.task, []).append((run, overrides))
    if not runs_by_task:
        raise UsageError(f"There are no runs in {path}. Pass the directory that `sb3-qext train` printed.")
    selected: dict[tuple[str, ...], tuple[RunDirectory, list[str]]] = {}
    for task, runs in runs_by_task.items():
        shared = set.intersection(*(set(overrides) for _, overrides in runs))
        for run, overrides in runs:
            distinct = [line for line in overrides if line not in shared and not line.startswith(_TRAINING_ONLY_KEYS)]
            selected.setdefault((task, *distinct), (run, distinct))
    return list(selected.values())


def _load_task_job(run: RunDirectory, secrets: Sequence[str], trusted: bool) -> Job:
    job, changes = load_job(run, secrets, trusted=trusted, unused_keys=("algo", "recipe"))
    if changes:
        raise UsageError(f"A reference uses the runs' own settings, and {min(changes)} is not one of their secrets.")
    return job


def _import_controller(name: str) -> Controller:
    # The user has named this code on the command line.
    add_import_directory(Path.cwd())
    try:
        controller = pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(
            f"Expected {RANDOM_POLICY} or a controller's dotted path, such as my_module.my_function, got {name!r}. "
            f"{describe_error(error)}"
        ) from None
    if not callable(controller):
        raise UsageError(f"The controller {name} must be a function or a class, got a {type(controller).__name__}.")
    return controller


def _run_reference_episodes(job: Job, controller: Controller | None, seeds: Sequence[int]) -> list[Episode]:
    settings = job.settings
    with chdir(job.launch_dir), job.open_cleanup_stack() as cleanup:
        with fork_global_generators(seed=0):
            env = cleanup.enter_context(closing(make_env(settings.env, settings.eval.env_kwargs, for_scores=True)))
        mask_key = find_mask_key(env.observation_space, env.action_space, None)
        observation_mask = ObservationMask(env.observation_space, env.action_space, mask_key) if mask_key else None
        with fork_global_generators(seeds[0]):
            return [_run_episode(env, seed, settings.eval, observation_mask, controller) for seed in seeds]


def _run_episode(
    env: gym.Env, seed: int, settings: EvalSettings, mask: ObservationMask | None, controller: Controller | None
) -> Episode:
    """A controller class is instantiated for each episode, so that its state does not carry over."""
    if controller is None:
        settings, controller = replace(settings, epsilon=1.0), lambda _: None
    select_action = controller() if isinstance(controller, type) else controller
    accepts_mask = _MASK_PARAMETER in inspect.signature(select_action).parameters
    runner = EpisodeRunner(env, seed, settings, has_mask_method(env), mask)
    while not runner.done:
        kwargs = {_MASK_PARAMETER: runner.action_mask} if accepts_mask else {}
        runner.step(select_action(runner.observation, **kwargs))
    return runner.episode

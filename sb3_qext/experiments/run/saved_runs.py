"""Evaluates the model of a run directory, and records a video of it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import chdir, closing
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, cast

from omegaconf import OmegaConf
from scipy import stats
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.agents.serialization.vec_normalize import load_vec_normalize
from sb3_qext.envs.atari_scores import ReferenceScores
from sb3_qext.envs.seeds import get_final_seeds
from sb3_qext.experiments.config.class_defaults import get_family, import_agent_class
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import escape_interpolations, resolve_overrides
from sb3_qext.experiments.config.project_directory import add_import_directory
from sb3_qext.experiments.config.redaction import list_redacted_leaves
from sb3_qext.experiments.config.saved_config import parse_settings
from sb3_qext.experiments.config.settings import DEVICE_KEY, OPEN_NODES, Settings, check_settings, replace_device
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.environments import find_reference_scores, make_training_env
from sb3_qext.experiments.run.evaluation import Episode
from sb3_qext.experiments.run.factories import build_agent_arguments, make_agent, make_evaluator, make_video_recorder
from sb3_qext.experiments.storage.run_directory import RunDirectory, report_read_errors

_IMPORTING_KEYS = {"env.id", "env._target_", "env.wrappers"}


def evaluate_run(
    path: Path, overrides: Sequence[str], *, best: bool = False, video_file: Path | None = None, trusted: bool = False
) -> str:
    """Return the text to print. Without ``overrides``, the episodes are those of the run's final evaluation."""
    directory = RunDirectory(path.absolute())
    model_file = directory.get_model_file(best=best)
    if not (directory.record_file.is_file() and model_file.is_file()):
        hint = " For an unfinished run, add --best." if directory.get_model_file(best=True).is_file() else ""
        raise UsageError(f"There is no run with a {model_file.name} in {path}. Pass the directory of one run.{hint}")
    if video_file is not None and (video_file.suffix.lower() != ".mp4" or video_file.exists()):
        raise UsageError(f"--video must be the path of a new .mp4 file, got {video_file}.")
    video_file = video_file and video_file.absolute()

    job, changes = load_job(directory, overrides, trusted=trusted)
    job.enable_project_imports()
    if changes.keys() & _IMPORTING_KEYS:
        # The user has named this code on the command line.
        add_import_directory(Path.cwd())
    with chdir(job.launch_dir), job.open_cleanup_stack() as cleanup, job.report_setup_errors():
        settings = apply_changes(job.settings, changes)
        env = make_training_env(replace(settings.env, n_envs=1, subprocess=False), settings.threads)
        cleanup.enter_context(closing(env))
        model = _load_model(job, settings, env, best=best)
        evaluator = cleanup.enter_context(closing(make_evaluator(model, settings)))
        video_recorder = video_file and cleanup.enter_context(closing(make_video_recorder(model, settings)))
        seeds = get_final_seeds(settings.eval.final_episodes)
        lines = describe_episodes(evaluator.run_episodes(seeds), find_reference_scores(env))
        if video_recorder and video_file:
            episode = video_recorder.record_episode(seeds[0], video_file)
            lines.append(f"Video: {video_file} ({episode.length:,} steps, return {episode.total_reward:.2f})")
    return "\n".join(lines)


def load_job(
    directory: RunDirectory, overrides: Sequence[str], *, trusted: bool, unused_keys: Sequence[str] = ()
) -> tuple[Job, dict[str, Any]]:
    """Return the job with the secrets among ``overrides``, and the values of the other overrides by dotted key."""
    with report_read_errors(directory.path):
        config = directory.read_config()
    changes = resolve_overrides(overrides, config)
    secrets = {leaf.key: changes.pop(leaf.key) for leaf in list_redacted_leaves(config) if leaf.key in changes}
    return Job.from_directory(directory.path, secrets, trusted, [*unused_keys, *changes]), changes


def apply_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return the settings for an evaluation after training, with ``changes`` to the device, ``env`` and ``eval``."""
    # By default, a video shows the full episode.
    changes = {"eval.video_steps": settings.eval.max_episode_steps, **changes}
    if DEVICE_KEY in changes:
        settings = replace_device(settings, changes.pop(DEVICE_KEY))
    config = asdict(replace(settings, eval=replace(settings.eval, bias_episodes=0, video_every=0)))
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        if group in ("env", "eval"):
            # The schema rejects an unknown key or a wrong type.
            schema = OmegaConf.structured(type(getattr(settings, group)))
            OmegaConf.update(schema, name, escape_interpolations(value))
            config[group][name] = cast(dict[str, object], OmegaConf.to_container(schema, resolve=True))[name]
        elif group in OPEN_NODES and group.endswith("kwargs"):
            config[group.partition(".")[0]][group.partition(".")[2]][name] = value
        else:
            raise UsageError(
                f"Only {DEVICE_KEY}, env and eval settings can change after training, and {key} is not one."
            )
    changed_settings = parse_settings(config)
    check_settings(changed_settings)
    return changed_settings


def describe_episodes(episodes: Sequence[Episode], reference_scores: ReferenceScores | None = None) -> list[str]:
    returns = [episode.total_reward for episode in episodes]
    estimates = [fmean(returns)]
    if len(returns) > 1:
        margin = stats.t.ppf(0.975, len(returns) - 1) * stdev(returns) / math.sqrt(len(returns))
        estimates += [estimates[0] - margin, estimates[0] + margin]
    lines = [f"Mean return: {_format_estimate(*estimates)} over {len(returns)} episode{'s' * (len(returns) > 1)}"]
    if reference_scores is not None:
        lines.append(f"Human-normalized: {_format_estimate(*map(reference_scores.normalize, estimates))}")
    if limited_count := sum(episode.reached_step_limit for episode in episodes):
        lines.append(f"Episodes stopped by eval.max_episode_steps: {limited_count}")
    return lines


def _load_model(job: Job, settings: Settings, env: VecEnv, *, best: bool) -> BaseAlgorithm:
    directory = job.directory
    if settings.env.normalize:
        file = directory.get_statistics_file(best=best)
        env = load_vec_normalize(file, env, trusted=job.trusted or directory.is_signed(file))
    model_file, device = directory.get_model_file(best=best), settings.get_device() or "auto"
    agent_class: Any = import_agent_class(settings)
    trusted = job.trusted or directory.is_signed(model_file)
    if get_family(agent_class) is not None:
        return agent_class.load(model_file, env, device=device, trusted=trusted)
    if trusted:
        return agent_class.load(model_file, env, device=device)
    # SB3's `load` unpickles the zip's settings. The config has them too, and `set_parameters` reads only tensors.
    arguments = build_agent_arguments(settings, agent_class) | {"device": device}
    if issubclass(agent_class, OffPolicyAlgorithm):
        arguments["buffer_size"] = 1
    model = make_agent(agent_class, env, arguments)
    model.set_parameters(str(model_file), device=model.device)
    return model


def _format_estimate(mean: float, *interval: float) -> str:
    return f"{mean:.2f}" + (" (95% interval {:.2f} to {:.2f})".format(*interval) if interval else "")

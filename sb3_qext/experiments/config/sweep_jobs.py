"""Checks and names the jobs of one sweep in relation to each other."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

import yaml

from sb3_qext.experiments.config.code_hashes import compute_code_hashes
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import get_override_key
from sb3_qext.experiments.config.redaction import flatten_config
from sb3_qext.experiments.config.variant_overrides import describe_unused_override
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.run_directory import RunRecord, list_changed_modules

_MAX_LABEL_LENGTH = 60
_UNSAFE_NAME_CHARACTERS = re.compile(r"[^\w.=+-]+")
_SEED_SUFFIX = re.compile(r"(-seed\d+)?$")
_TASK_WITH_CHOICE = re.compile(r"(\w+) \((.*)\)")


def select_distinct_jobs(jobs: Sequence[Job]) -> list[int]:
    """Return the indices of the jobs to run. A job is not repeated for the values of an override that it ignores.

    Raises `UsageError` for an override that every job ignores, or that has different meanings for different jobs.
    """
    for key in sorted({key for job in jobs for key in job.ignored_keys}):
        if not any(key in job.override_keys - job.ignored_keys for job in jobs):
            raise UsageError(describe_unused_override(key, [job.record.algo for job in jobs]))
    _check_n_steps_is_unambiguous(jobs)
    _warn_about_replaced_options(jobs)
    first_indices: dict[str | int, int] = {}
    for index, job in enumerate(jobs):
        identity = json.dumps([job.record.algo, job.config, job.redactor.secrets], sort_keys=True, default=str)
        first_indices.setdefault(identity if job.ignored_keys else index, index)
    return list(first_indices.values())


def add_distinguishing_settings(name: str, record: RunRecord, records: Sequence[RunRecord]) -> str:
    """Insert into a run directory's ``name`` the overrides and the env in which ``record`` differs from ``records``.

    For example, ``0-dqn-cartpole-seed0`` becomes ``0-dqn-cartpole-gamma=0.9-seed0``.
    """
    env_choice, env_name = _split_task(record.task)
    same_env = [other for other in records if _split_task(other.task)[0] == env_choice]
    labels = []
    if any(other.task != record.task for other in same_env):
        labels += [part for part in env_name.split(", ") if f"-{part}-" not in name]
    same_algo = [other for other in same_env if other.algo == record.algo]
    overrides = [line for line in record.overrides if any(line not in other.overrides for other in same_algo)]
    short_keys = [get_override_key(line).rpartition(".")[2] for line in overrides]
    for override, short_key in zip(overrides, short_keys, strict=True):
        is_unique = short_keys.count(short_key) == 1
        labels.append(f"{short_key}={override.partition('=')[2]}" if is_unique else override)
    label = "-".join(_UNSAFE_NAME_CHARACTERS.sub("_", text).replace("=_", "=").strip("_") for text in labels)
    label = label[:_MAX_LABEL_LENGTH].rstrip(".")
    return _SEED_SUFFIX.sub(lambda suffix: f"-{label}{suffix[0]}", name, count=1) if label else name


def warn_about_changed_code(jobs: Sequence[Job], earlier_records: Sequence[RunRecord]) -> None:
    """Warn before ``jobs`` start if the report will be unable to pool them with the earlier runs of their variant."""
    changed_modules = set()
    for job in {job.record.identity[:2]: job for job in jobs}.values():
        same_variant = [other for other in earlier_records if other.identity[:2] == job.record.identity[:2]]
        if any(other.code_hashes for other in same_variant):
            job.enable_project_imports()
            record = replace(job.record, code_hashes=compute_code_hashes(job.config))
            changed_modules |= {name for other in same_variant for name in list_changed_modules(record, other)}
    if changed_modules:
        _print_warning(
            f"The code of {', '.join(sorted(changed_modules))} has changed since the earlier runs of this sweep. "
            "The report does not pool runs of different code. To repeat all seeds, choose another output_dir."
        )


def _check_n_steps_is_unambiguous(jobs: Sequence[Job]) -> None:
    for key in ("algo.n_steps", "recipe.n_steps"):
        records = [job.record for job in jobs if key in job.override_keys - job.ignored_keys]
        if len({record.is_baseline for record in records}) > 1:
            algo = next(record.algo for record in records if not record.is_baseline)
            raise UsageError(
                f"{key} would apply to the baselines too, where n_steps can be the rollout length and not that of "
                f"the n-step return. Set it for one algo, as in per_algo.{algo}.n_steps=VALUE."
            )


def _warn_about_replaced_options(jobs: Sequence[Job]) -> None:
    """For example, ``algo.n_steps=5`` turns ``rainbow_no_n_step`` into ``rainbow``."""
    jobs_by_algo = {job.record.algo: job for job in jobs}
    if len(jobs_by_algo) == 1:
        return
    for algo, job in jobs_by_algo.items():
        for key in sorted(job.override_keys & _list_defining_keys(algo)):
            other_algo = next(name for name in reversed(jobs_by_algo) if name != algo)
            argument = key.partition(".")[2]
            alternative = " recipe.n_steps applies only to algos with n-step returns." * (argument == "n_steps")
            _print_warning(
                f"{key} replaces the value that defines {algo}. To set it for one algo only, use "
                f"per_algo.{other_algo}.{argument}=VALUE.{alternative}"
            )


def _list_defining_keys(algo: str) -> set[str]:
    """Return the constructor arguments to which the packaged file of ``algo`` gives a fixed value."""
    if not (file := files("sb3_qext.conf") / "algo" / f"{algo}.yaml").is_file():
        return set()
    text = file.read_text(encoding="utf-8")
    content = yaml.safe_load(text)
    values = flatten_config(content if text.startswith("# @package _global_") else {"algo": content})
    return {
        key
        for key, value in values.items()
        if key.startswith(("algo.", "recipe.")) and key != "algo._target_" and "oc.select" not in str(value)
    }


def _split_task(task: str) -> tuple[str, str]:
    """Return the choice of the ``env`` config group and the env's name."""
    return (match[1], match[2]) if (match := _TASK_WITH_CHOICE.fullmatch(task)) else ("gym", task)


def _print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)

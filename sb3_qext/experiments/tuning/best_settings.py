"""Formats a study's best settings as a recipe file, a command and Python code."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from sb3_qext.experiments.config.class_defaults import import_agent_class
from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.config.overrides import escape_interpolations, get_override_key
from sb3_qext.experiments.config.settings import is_operational_setting
from sb3_qext.experiments.run.environments import make_training_env
from sb3_qext.experiments.run.factories import build_agent_arguments, select_policy
from sb3_qext.experiments.sweep.runner import format_train_command, redact_arguments
from sb3_qext.experiments.tuning.search_space import get_argument_name
from sb3_qext.experiments.tuning.study_plan import StudyPlan
from sb3_qext.files import replace_file_atomically


def write_recipe(plan: StudyPlan, job: Job) -> Path:
    """Write the complete recipe of ``job`` into the study's directory, which is then valid as a ``--config-dir``."""
    recipe_file = plan.factory.directory / "recipe" / f"tuned_{plan.algo.replace('/', '_')}.yaml"
    recipe_file.parent.mkdir(exist_ok=True)
    with replace_file_atomically(recipe_file) as temporary_file:
        text = yaml.safe_dump(escape_interpolations(job.config["recipe"]), sort_keys=False, allow_unicode=True)
        temporary_file.write_text(text, encoding="utf-8")
    return recipe_file


def format_recipe_command(plan: StudyPlan, job: Job, overrides: Sequence[str], recipe_file: Path) -> str:
    """Return the command that trains with ``recipe_file`` and with the ``overrides`` that a recipe cannot express."""
    pinned_arguments = plan.factory.list_pinned_arguments()

    def is_required(override: str) -> bool:
        key = get_override_key(override)
        if key.partition(".")[0] == "recipe":
            return get_argument_name(key) in pinned_arguments or redact_arguments([override], [job]) != [override]
        return key not in ("experiment", "seed") and not is_operational_setting(key)

    hydra = plan.factory.compose_config([], "").hydra
    arguments = ["--config-dir", str(plan.factory.directory)]
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line":
            # Hydra accepts only one --config-dir.
            search_path = QuotedString(f"file://{plan.factory.directory}", Quote.single).with_quotes()
            arguments = ["--config-dir", source.path, f"hydra.searchpath=[{search_path}]"]
    arguments += [f"recipe={recipe_file.stem}", *filter(is_required, plan.factory.merge_overrides(overrides))]
    command = format_train_command(redact_arguments(arguments, [job]))
    experiment = hydra.runtime.choices.experiment
    return (
        command if experiment in (None, "tune") else f"{command}  # and the other settings of experiment={experiment}"
    )


def format_python_code(job: Job) -> str:
    settings = job.settings
    agent_class = import_agent_class(settings)
    configured = job.config["recipe"] | job.config["algo"]
    arguments = {name: configured[name] for name in build_agent_arguments(settings, agent_class)}
    with closing(make_training_env(replace(settings.env, n_envs=1, subprocess=False), settings.threads)) as env:
        policy = arguments.pop("policy", select_policy(agent_class, env.observation_space))
    modules = {settings.algo["_target_"].rpartition(".")[0]}
    lines = [f"model = {settings.algo['_target_']}(", f"    {_format_python_value(policy, modules)},", "    env,"]
    lines += [f"    {name}={_format_python_value(value, modules)}," for name, value in arguments.items()]
    lines.append(f").learn({settings.total_timesteps:_})")
    if settings.env.n_envs > 1 or settings.env.normalize:
        lines.insert(0, f"# Tuned with {settings.env.n_envs} envs{' in VecNormalize' * settings.env.normalize}.")
    return "\n".join([*(f"import {module}" for module in sorted(modules)), *lines])


def _format_python_value(value: object, modules: set[str]) -> str:
    """Return an expression for a config ``value``, and add the modules that it needs to ``modules``."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(_format_python_value(item, modules) for item in value)}]"
    if isinstance(value, float) and repr(value) in ("inf", "-inf", "nan"):
        return f"float('{value}')"
    if not isinstance(value, Mapping):
        return repr(value)
    items = {key: _format_python_value(item, modules) for key, item in value.items()}
    if "_target_" not in value:
        return f"{{{', '.join(f'{key!r}: {item}' for key, item in items.items())}}}"
    target = value["_target_"]
    modules.add(target.rpartition(".")[0])
    arguments = [_format_python_value(item, modules) for item in value.get("_args_", [])]
    arguments += [f"{key}={item}" for key, item in items.items() if not (key.startswith("_") and key.endswith("_"))]
    if value.get("_partial_"):
        modules.add("functools")
        return f"functools.partial({', '.join([target, *arguments])})"
    return f"{target}({', '.join(arguments)})"

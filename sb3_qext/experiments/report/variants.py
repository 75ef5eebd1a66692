"""Groups runs into variants, and names each variant by what distinguishes it.

On one task, runs with equal settings and code are one variant. Across tasks the settings cannot decide, since a recipe
or a budget may depend on the env. There a variant is its algo and the overrides that distinguish it within that algo.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from sb3_qext.experiments.config.settings import is_operational_setting
from sb3_qext.experiments.report.run_data import Run

UNSET = "unset"
DISABLED_VALUES = (UNSET, "false", "null", "[]")
AGENT_CLASS_KEY = "algo._target_"
# Prefixes the pseudo-setting that holds the hash of a user's module.
_CODE_PREFIX = "code."
_HASH_LENGTH = 8
_TASK_KEYS = ("env.game", "env.protocol")
# An absent constructor argument takes the constructor's default, which is not recorded.
_CONSTRUCTOR_ARGUMENT = re.compile(r"(algo|recipe|env\.kwargs|env\.normalize_kwargs|eval\.env_kwargs)\.")


class _Command(NamedTuple):
    algo: str
    overrides: tuple[str, ...]


class _SettingsGroup(NamedTuple):
    """Runs of one task with equal settings, and one of the commands that produced them."""

    task: str
    command: _Command
    settings: dict[str, str]
    runs: list[Run]


def group_by[Item, Key: Hashable](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def find_differing_keys(all_settings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({settings.get(key, UNSET) for settings in all_settings}) > 1]


def find_changed_modules(runs: Iterable[Run]) -> list[str]:
    """Return the user's modules that have more than one code hash among ``runs``."""
    versions = {version for run in runs for version in run.record.code_hashes.items()}
    return sorted(module for module, count in Counter(module for module, _ in versions).items() if count > 1)


@cache
def affects_results(key: str) -> bool:
    return key != "seed" and not is_operational_setting(key)


def assign_variants(runs: Sequence[Run]) -> list[Run]:
    """Return ``runs`` in the same order, with comparable settings and the names of their task and variant."""
    runs_by_task = group_by(runs, lambda run: run.task).values()
    changed_modules = {module for task_runs in runs_by_task for module in find_changed_modules(task_runs)}
    groups = _group_by_settings(
        [run for task_runs in runs_by_task for run in _normalize_settings(task_runs, changed_modules)]
    )
    named_runs = {
        run.name: replace(run, variant=variant, label=variant)
        for group, variant in zip(groups, _build_variant_names(groups), strict=True)
        for run in group.runs
    }
    return [named_runs[run.name] for run in runs]


def _normalize_settings(runs: Sequence[Run], changed_modules: set[str]) -> list[Run]:
    """Rewrite the settings of one task's runs so that equal settings mean one variant."""
    completed = []
    for class_runs in group_by(runs, lambda run: run.settings.get(AGENT_CLASS_KEY)).values():
        defaults = _infer_absent_settings(class_runs)
        for run in class_runs:
            code_hashes = {
                _CODE_PREFIX + module: "+".join(digest[:_HASH_LENGTH] for digest in code_hash.split("+"))
                for module, code_hash in run.record.code_hashes.items()
                if module in changed_modules
            }
            completed.append(
                replace(run, config=run.config | code_hashes, settings=defaults | run.settings | code_hashes)
            )
    launch_order = {run.name: index for index, run in enumerate(runs)}
    completed.sort(key=lambda run: launch_order[run.name])
    task_keys = [key for key in find_differing_keys([run.settings for run in completed]) if key in _TASK_KEYS]
    completed = [
        replace(run, task=" ".join([run.task, *(_format_override(key, run.settings) for key in task_keys)]))
        for run in completed
    ]
    repetitions = group_by(completed, lambda run: (run.task, _get_command(run))).values()
    return [run for seed_runs in repetitions for run in _restore_seed_interpolations(seed_runs)]


def _infer_absent_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Return the values assumed for keys that a run lacks: another run's default, or for an argument, disabled."""
    defaults: dict[str, str] = {}
    for run in runs:
        overridden_keys = {_get_override_key(override) for override in run.record.overrides}
        for key, value in run.settings.items():
            if key not in overridden_keys and (value in DISABLED_VALUES or not _CONSTRUCTOR_ARGUMENT.match(key)):
                defaults.setdefault(key, value)
    return defaults


def _restore_seed_interpolations(runs: Sequence[Run]) -> Sequence[Run]:
    """Write ``${seed}`` back into the settings that were interpolated from it."""
    last_run = max(runs, key=lambda run: run.record.seed)
    templates = {
        key: template
        for key in find_differing_keys([run.settings for run in runs])
        if (template := last_run.settings.get(key, UNSET).replace(str(last_run.record.seed), "${seed}"))
        and all(run.settings.get(key) == template.replace("${seed}", str(run.record.seed)) for run in runs)
    }
    return [replace(run, settings=run.settings | templates) for run in runs]


def _group_by_settings(runs: Sequence[Run]) -> list[_SettingsGroup]:
    """If several commands produced the same settings, the one that ran on most tasks names them, then the shortest."""
    task_counts = Counter(command for command, _ in {(_get_command(run), run.task) for run in runs})
    groups = []
    for equal_runs in group_by(runs, lambda run: (run.task, frozenset(run.settings.items()))).values():
        command = min(
            map(_get_command, equal_runs), key=lambda command: (-task_counts[command], len(command.overrides))
        )
        groups.append(_SettingsGroup(equal_runs[0].task, command, equal_runs[0].settings, equal_runs))
    return groups


def _build_variant_names(groups: Sequence[_SettingsGroup]) -> list[str]:
    identities = _compute_identities(groups)
    groups_by_task = group_by(groups, lambda group: group.task)
    task_overrides = {task: _find_shared_overrides(task_groups) for task, task_groups in groups_by_task.items()}
    names = {}
    for identity, indices in group_by(range(len(groups)), identities.__getitem__).items():
        variant_groups = [groups[index] for index in indices]
        # The name also has the overrides that this variant has on all its tasks and that other variants lack.
        common_overrides = set.intersection(*(task_overrides[group.task] for group in variant_groups))
        exclusive_overrides = _find_shared_overrides(variant_groups) - common_overrides
        names[identity] = " ".join([identity.algo, *sorted({*identity.overrides, *exclusive_overrides})])
    return [names[identity] for identity in identities]


def _compute_identities(groups: Sequence[_SettingsGroup]) -> list[_Command]:
    """Return for each group a key that is unique on its task and equal for the same variant on other tasks."""
    distinguishing: dict[str, set[str]] = defaultdict(set)
    for (_, algo), algo_groups in group_by(groups, lambda group: (group.task, group.command.algo)).items():
        all_overrides = {override for group in algo_groups for override in group.command.overrides}
        distinguishing[algo] |= all_overrides - _find_shared_overrides(algo_groups)
    identities = [
        # An overridden algo option always counts: dqn with algo.double=true is not DQN.
        _Command(algo, tuple(item for item in overrides if item in distinguishing[algo] or item.startswith("algo.")))
        for algo, overrides in (group.command for group in groups)
    ]
    # One command produces different settings after a config file is edited.
    for indices in group_by(range(len(groups)), lambda index: (groups[index].task, identities[index])).values():
        keys = find_differing_keys([groups[index].settings for index in indices])
        for index in indices:
            algo, overrides = identities[index]
            differences = (_format_override(key, groups[index].settings) for key in keys)
            identities[index] = _Command(algo, (*overrides, *differences))
    return identities


def _find_shared_overrides(groups: Sequence[_SettingsGroup]) -> set[str]:
    return set.intersection(*(set(group.command.overrides) for group in groups))


def _get_command(run: Run) -> _Command:
    overrides = [
        override
        for override in run.record.overrides
        if affects_results(key := _get_override_key(override)) and key not in _TASK_KEYS
    ]
    code_keys = (_CODE_PREFIX + module for module in sorted(run.record.code_hashes))
    overrides += [_format_override(key, run.settings) for key in code_keys if key in run.settings]
    return _Command(run.record.algo, tuple(overrides))


def _format_override(key: str, settings: Mapping[str, str]) -> str:
    return f"{key}={settings.get(key, UNSET)}"


def _get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")

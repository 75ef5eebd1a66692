"""Overrides that apply to only some algos of a sweep: ``per_algo.ALGO.ARGUMENT`` and ``recipe.n_steps``."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from sb3_qext.experiments.config.overrides import get_override_key
from sb3_qext.experiments.errors import UsageError

_N_STEPS_KEY = "recipe.n_steps"


def apply_variant_overrides(
    config: DictConfig, algo: str, overrides: Sequence[str]
) -> tuple[DictConfig, list[str], set[str]]:
    """Merge the ``per_algo`` entries of ``algo`` into a copy of ``config``, and remove those of other algos.

    :return: The config, the overrides that apply with ``per_algo`` keys rewritten, and the keys of the others.
    """
    per_algo = _read_unresolved(config.per_algo)
    for name, arguments in per_algo.items():
        if not isinstance(arguments, Mapping):
            raise UsageError(f"Expected per_algo.ALGO.ARGUMENT=VALUE, and per_algo.{name} has no ARGUMENT.")
    if not per_algo and _N_STEPS_KEY not in map(get_override_key, overrides):
        return config, list(overrides), set()
    config = copy.deepcopy(config)
    config.per_algo = {}
    for name, value in per_algo.get(algo, {}).items():
        OmegaConf.update(config, f"{_select_group(config, name)}.{name}", value, merge=True, force_add=True)
    # `conf/algo` interpolates recipe.n_steps into the algos that have n-step returns.
    ignores_n_steps = _N_STEPS_KEY not in str(_read_unresolved(config.algo).get("n_steps", _N_STEPS_KEY))

    shared, specific, ignored_keys = [], [], set()
    for override in overrides:
        key = get_override_key(override)
        group, _, rest = key.partition(".")
        target_algo, _, argument = rest.partition(".")
        if group == "per_algo" and target_algo == algo and argument:
            prefix = _select_group(config, argument.partition(".")[0])
            specific.append(f"{prefix}.{argument}={override.partition('=')[2]}")
        elif group == "per_algo" and target_algo not in ("", algo):
            ignored_keys.add(key)
        elif key == _N_STEPS_KEY and ignores_n_steps:
            ignored_keys.add(key)
            config.recipe.pop("n_steps", None)
        else:
            shared.append(override)
    specific_keys = set(map(get_override_key, specific))
    ignored_keys |= specific_keys & set(map(get_override_key, shared))
    shared = [override for override in shared if get_override_key(override) not in specific_keys]
    return config, [*shared, *specific], ignored_keys


def describe_unused_override(key: str, algos: Iterable[str]) -> str:
    """Return the error message for an override that none of ``algos`` uses."""
    names = ", ".join(dict.fromkeys(algos))
    if key.startswith("per_algo."):
        return f"{key} applies to no job, because the command's algos are: {names}."
    if key == _N_STEPS_KEY:
        return f"{key} applies only to algos with n-step returns, and has no effect on {names}. Use algo.n_steps."
    if key == "recipe":
        return (
            f"The packaged recipes are for Q-learning agents, and {names} keeps the defaults of its own class. "
            "Use recipe.ARGUMENT=VALUE or a recipe file of your own."
        )
    return f"{key} has no effect, because per_algo replaces it for every algo: {names}."


def _select_group(config: DictConfig, argument: str) -> str:
    return "algo" if argument in config.algo else "recipe"


def _read_unresolved(node: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node))

"""The settings that a config leaves to the defaults of its agent class."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from hydra.utils import get_class

from sb3_qext.agents.core.arguments import (
    REQUIRED,
    get_argument_defaults,
    get_declared_defaults,
    list_constructor_chain,
)
from sb3_qext.experiments.config.settings import Settings, is_operational_setting
from sb3_qext.experiments.heavy_imports import import_training_libraries
from sb3_qext.experiments.storage.migration import has_recorded_defaults, select_recorded_defaults
from sb3_qext.recipes import recipe

_SCALAR = bool | int | float | str
_DEFAULT_TARGET = "sb3_qext.DQN"


def import_agent_class(settings: Settings) -> type:
    import_training_libraries()
    return get_class(settings.algo["_target_"])


def get_family(agent_class: type) -> str | None:
    """Return None for a baseline: an agent class from another library."""
    return getattr(agent_class, "family", None)


def is_baseline(settings: Settings) -> bool:
    # The packaged agents are recognized without importing torch.
    return not settings.algo["_target_"].startswith("sb3_qext.") and get_family(import_agent_class(settings)) is None


def get_effective_defaults(agent_class: type) -> dict[str, object]:
    """Return the default of every accepted argument, including the values that `get_forwarded_values` finds."""
    return {**get_argument_defaults(agent_class), **get_forwarded_values(agent_class)}


@cache
def get_forwarded_values(agent_class: type) -> dict[str, object]:
    """Return the values that a constructor with ``**kwargs`` sets in its body, as in ``double=True, **kwargs``."""
    *subclasses, base = list_constructor_chain(agent_class)
    if not subclasses:
        return {}
    try:
        # SB3's `load` calls every constructor this way, which builds no network or buffer.
        values, base_values = (
            vars(cls(policy="MlpPolicy", env=None, device="cpu", _init_setup_model=False))
            for cls in (agent_class, base)
        )
    except Exception:
        # For example, a required argument is missing. Building the job reports any real error.
        return {}
    names = get_declared_defaults(base).keys() - get_declared_defaults(agent_class).keys()
    return {
        name: values[name]
        for name in names
        if isinstance(values.get(name), _SCALAR) and values[name] != base_values.get(name)
    }


def apply_class_defaults(settings: Settings, unset_options: Collection[str], default_recipe: str | None) -> Settings:
    """Replace the values that the user did not choose with the defaults of the class in ``algo._target_``.

    :param unset_options: The keys of ``algo`` that still have the fallback values of ``conf/algo/dqn.yaml``.
    :param default_recipe: The name of the recipe, unless the user chose it. Only a user's subclass overrides it.
    """
    if settings.algo["_target_"] == _DEFAULT_TARGET:
        return settings
    agent_class = import_agent_class(settings)
    defaults = get_effective_defaults(agent_class)
    algo = {name: value for name, value in settings.algo.items() if name not in unset_options}
    algo |= {name: defaults[name] for name in unset_options if isinstance(defaults.get(name), _SCALAR)}
    arguments = dict(settings.recipe)
    packaged_base = next((base for base in agent_class.__mro__ if base.__module__.startswith("sb3_qext.")), agent_class)
    if default_recipe is not None and packaged_base is not agent_class:
        inherited_defaults = get_declared_defaults(packaged_base)
        for name, value in recipe(default_recipe).items():
            default = defaults.get(name, REQUIRED)
            if default in (REQUIRED, inherited_defaults.get(name)) or arguments.get(name) != value:
                continue
            del arguments[name]
            if isinstance(default, _SCALAR):
                arguments[name] = default
    return replace(settings, algo=algo, recipe=arguments)


def remove_recipe_values(settings: Settings, recipe_name: str, chosen_keys: Collection[str]) -> Settings:
    """Remove the values that come from the packaged recipe ``recipe_name``, except those in ``chosen_keys``."""

    def remove_packaged_values(
        values: Mapping[str, object], packaged: Mapping[str, object], prefix: str
    ) -> dict[str, object]:
        remaining = {}
        for name, value in values.items():
            key = f"{prefix}.{name}"
            if key in chosen_keys or name not in packaged:
                remaining[name] = value
            elif isinstance(value, Mapping) and isinstance(packaged_value := packaged[name], Mapping):
                if nested := remove_packaged_values(value, packaged_value, key):
                    remaining[name] = nested
            elif value != packaged[name]:
                remaining[name] = value
        return remaining

    return replace(settings, recipe=remove_packaged_values(settings.recipe, recipe(recipe_name), "recipe"))


def add_recorded_defaults(settings: Settings) -> Settings:
    """Add the class defaults that a new config states explicitly, so that it can be compared with migrated configs."""
    if has_recorded_defaults(settings.recipe):
        return settings
    defaults = select_recorded_defaults(settings.algo["_target_"], _get_unset_defaults(settings))
    return replace(settings, recipe=settings.recipe | defaults)


def pin_class_defaults(settings: Settings, initial_settings: Mapping[str, object]) -> Settings:
    """Give a resumed run the defaults that its class had when it started, from its initial model's settings."""
    pinned = {
        name: initial_settings[name]
        for name in _get_unset_defaults(settings)
        if isinstance(initial_settings.get(name), _SCALAR) and not is_operational_setting(f"recipe.{name}")
    }
    return replace(settings, recipe=settings.recipe | pinned)


def _get_unset_defaults(settings: Settings) -> dict[str, object]:
    """Return the scalar defaults of the arguments that ``settings`` does not set."""
    arguments = settings.algo | settings.recipe
    defaults = get_effective_defaults(import_agent_class(settings))
    return {name: value for name, value in defaults.items() if name not in arguments and isinstance(value, _SCALAR)}

"""Converts an agent's ``policy_kwargs`` and settings to the arguments of its policy."""

import copy
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from sb3_qext.agents.core.arguments import get_argument_defaults
from sb3_qext.agents.core.policies import POLICY_BY_SB3_POLICY, QPolicy
from sb3_qext.checks import COUNT
from sb3_qext.networks.config import NETWORK_OPTIONS
from sb3_qext.networks.extractor_selection import skips_pixels

NETWORK_SETTINGS = (
    # The initial noise scale has no effect on saved weights.
    *(name for name in NETWORK_OPTIONS if name != "noise_sigma"),
    *("noisy", "distribution", "n_atoms", "v_min", "v_max", "n_quantiles", "policy_preset"),
)
"""The settings that `load` cannot change."""
# sb3-contrib takes `n_quantiles` as an argument of the policy.
_AGENT_ARGUMENTS = [name for name in (*NETWORK_SETTINGS, "noise_sigma", "maximizer") if name != "n_quantiles"]
# YAML cannot hold a class, so these may be dotted paths.
_CLASS_ARGUMENTS = ("features_extractor_class", "optimizer_class", "activation_fn")


def make_policy_arguments(policy_kwargs: Mapping[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    """Return the arguments of SB3's policy as a copy, so that ``policy_kwargs`` stays unchanged."""
    for name in _AGENT_ARGUMENTS:
        if name in policy_kwargs:
            raise ValueError(f"`{name}` is an argument of the agent: move it out of `policy_kwargs`.")
    arguments: dict[str, Any] = {**defaults, **policy_kwargs}
    if not all(map(COUNT.accepts, arguments.get("net_arch") or ())):
        raise ValueError(f"`net_arch` must be a list of layer widths such as [64, 64], not {arguments['net_arch']}.")
    for name in _CLASS_ARGUMENTS:
        if isinstance(arguments.get(name), str):
            arguments[name] = _import_class(name, arguments[name])
    return {name: copy.copy(value) for name, value in arguments.items() if name != "n_quantiles"}


def _import_class(argument_name: str, path: str) -> type:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"`{argument_name}` must be a class or its dotted path, and importing {path!r} failed: {error}"
        ) from error


def resolve_pad_images(policy_class: type, policy_kwargs: Mapping[str, Any], observation_space: spaces.Space) -> bool:
    """Return the value of ``pad_images="auto"``: whether the policy's default convolutions would skip pixels."""
    policy_class = POLICY_BY_SB3_POLICY.get(policy_class, policy_class)
    extractor_kwargs = policy_kwargs.get("features_extractor_kwargs") or {}
    # A user's constructor may select its own extractor, and need not accept `pad_images`.
    constructor = policy_class.__init__
    if inspect.unwrap(constructor) is not QPolicy.__init__:
        return False
    if "features_extractor_class" in policy_kwargs or "layers" in extractor_kwargs:
        return False
    extractor_class = get_argument_defaults(policy_class)["features_extractor_class"]
    return skips_pixels(observation_space, extractor_class, extractor_kwargs)  # type: ignore[arg-type]


def resolve_quantile_count(n_quantiles: int | None, policy_kwargs: Mapping[str, Any]) -> int | None:
    if "n_quantiles" not in policy_kwargs:
        return n_quantiles
    COUNT.check("n_quantiles", count := policy_kwargs["n_quantiles"])
    if n_quantiles not in (None, count):
        raise ValueError(
            f"`n_quantiles={n_quantiles}` differs from `policy_kwargs['n_quantiles']={count}`: pass only one of them."
        )
    return count

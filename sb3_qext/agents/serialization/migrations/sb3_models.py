"""Converts the settings and parameters of SB3's ``DQN`` and sb3-contrib's ``QRDQN``, which are untyped."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.policies import BasePolicy

from sb3_qext.replay.n_step import NStepReplayBuffer

_CONTRIB_MODULE, _SB3_MODULE = "sb3_contrib.qrdqn.policies", "stable_baselines3.dqn.policies"
_PLAIN_NETWORK = dict.fromkeys(("dueling", "noisy", "layer_norm", "normalize_observations", "normalize_rewards"), False)


def describe_sb3_network(
    policy_name: str, attributes: Mapping[str, Any]
) -> tuple[dict[str, object], dict[str, object]]:
    """Return the settings that the zip implies, and those that the class that loads it must not contradict.

    Other options keep the defaults of that class, so ``DoubleDQN.load`` continues with Double targets.
    """
    module = policy_name.partition(":")[0]
    distribution = "quantile" if module == _CONTRIB_MODULE else "scalar"
    implied: dict[str, object] = {
        "distribution": distribution,
        "policy_defaults": {},
        "action_mask_key": None,
        "pad_images": False,
    }
    if module not in (_CONTRIB_MODULE, _SB3_MODULE):
        return implied, {}
    fixed: dict[str, object] = {**_PLAIN_NETWORK, "distribution": distribution}
    return implied, fixed | ({"n_quantiles": attributes["n_quantiles"]} if module == _CONTRIB_MODULE else {})


def check_fixed_settings(
    fixed: Mapping[str, object], defaults: Mapping[str, object], changes: Mapping[str, object]
) -> None:
    """Raise if a class's ``defaults`` or the arguments of ``load`` specify a network other than the saved one."""
    adaptable = ("n_quantiles", "distribution") if defaults.get("distribution") == "scalar" else ("n_quantiles",)
    requested = {name: value for name, value in defaults.items() if name not in adaptable} | dict(changes)
    for name, value in fixed.items():
        if requested.get(name, value) != value:
            raise ValueError(
                f"The saved network has `{name}={value!r}`, so it cannot be loaded with `{name}={requested[name]!r}`. "
                "Call `DQN.load`, with only the options that do not change the network."
            )


def convert_sb3_settings(attributes: Mapping[str, Any]) -> dict[str, object]:
    """Return the settings that differ in meaning: SB3 trains with the ``n_steps`` and ``gamma`` of its buffer."""
    buffer_class, options = attributes.get("replay_buffer_class"), dict(attributes.get("replay_buffer_kwargs") or {})
    if buffer_class is sb3_buffers.NStepReplayBuffer:
        parameters = inspect.signature(buffer_class).parameters
        options = {name: parameters[name].default for name in ("n_steps", "gamma")} | options
        buffer_class = None
    elif not (isinstance(buffer_class, type) and issubclass(buffer_class, NStepReplayBuffer)):
        # With any other buffer, SB3 ignores `n_steps`.
        return {"n_steps": 1}
    settings = {name: options.pop(name) for name in ("n_steps", "gamma") if name in options}
    return settings | {"replay_buffer_class": buffer_class, "replay_buffer_kwargs": options}


def migrate_unbounded_space(saved: spaces.Space, current: spaces.Space) -> spaces.Space:
    """Return ``current`` if it only has infinite bounds where ``saved`` has the largest float, as in Gym."""
    if not (isinstance(saved, spaces.Box) and isinstance(current, spaces.Box)):
        return saved
    return (
        current
        if saved == spaces.Box(np.nan_to_num(current.low), np.nan_to_num(current.high), dtype=current.dtype)
        else saved
    )


def convert_sb3_parameters(parameters: dict[str, Any], policy: BasePolicy) -> dict[str, Any]:
    """Return ``parameters`` in the layout of ``policy``. Those of sb3_qext are returned unchanged."""
    if isinstance(optimizer := parameters.get("policy.optimizer"), dict) and hasattr(policy, "optimizer"):
        count, (group, *_) = len(policy.optimizer.param_groups[0]["params"]), optimizer["param_groups"]
        if len(group["params"]) == 2 * count and optimizer["state"].keys().isdisjoint(group["params"][count:]):
            # Before SB3 2.4, the optimizer also listed the target network's parameters.
            groups = [group | {"params": group["params"][:count]}]
            parameters = parameters | {"policy.optimizer": optimizer | {"param_groups": groups}}
    if any(key.startswith("quantile_net.") for key in parameters.get("policy", ())):
        return _convert_contrib_layout(parameters, policy.q_net)
    return parameters


def _convert_contrib_layout(parameters: dict[str, Any], network: Any) -> dict[str, Any]:
    """Rename the networks, and reorder the last layer's rows from quantiles by actions to actions by quantiles."""
    n_actions = int(network.action_space.n)
    last_layer = {f"q_net.{len(network.q_net) - 1}.{name}" for name in ("weight", "bias")}

    def reorder_rows(value: object) -> object:
        # An optimizer's state also holds step counts.
        if not (isinstance(value, th.Tensor) and value.ndim > 0 and len(value) % n_actions == 0):
            return value
        return value.unflatten(0, (-1, n_actions)).transpose(0, 1).flatten(0, 1)

    weights = {}
    for key, tensor in parameters["policy"].items():
        owner, name = (re.sub("^quantile_net", "q_net", part) for part in key.split(".", 1))
        weights[f"{owner}.{name}"] = reorder_rows(tensor) if name in last_layer else tensor
    converted = parameters | {"policy": weights}
    if (optimizer := parameters.get("policy.optimizer")) is not None:
        indices = {index for index, (name, _) in enumerate(network.named_parameters()) if name in last_layer}
        states = {
            index: {name: reorder_rows(value) for name, value in state.items()} if index in indices else state
            for index, state in optimizer["state"].items()
        }
        converted["policy.optimizer"] = optimizer | {"state": states}
    return converted

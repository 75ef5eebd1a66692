"""Converts the zips of format 1 and of SB3, which hold the model's attributes as JSON or as pickles."""

import base64
import io
import pickle
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_qext.agents.serialization.class_names import import_object
from sb3_qext.agents.serialization.encoder import StoredPickle
from sb3_qext.agents.serialization.migrations.class_paths import migrate_class_path
from sb3_qext.agents.serialization.migrations.defaults import UNRECORDED_DEFAULTS, UNRECORDED_MODEL_DEFAULTS
from sb3_qext.agents.serialization.migrations.pickled_objects import PickleConverter
from sb3_qext.agents.serialization.migrations.sb3_models import describe_sb3_network
from sb3_qext.agents.serialization.object_builder import PYTHON_VERSION, ObjectBuilder
from sb3_qext.agents.serialization.saved_model import COMPONENT_STATE, VEC_NORMALIZE, EntryReader, SavedModel
from sb3_qext.agents.serialization.unpickling import get_global_name, read_pickle

# JSON and pickles are untyped.
type _Attributes = Mapping[str, Any]

_PICKLE_KEY = ":serialized:"
# These zips do not record their class. The first family of which a zip has most of these attributes wrote it. One
# attribute is not enough, since a subclass may have one of the same name.
_ATTRIBUTES_BY_FAMILY = {
    "tabular": {"visit_exponent", "initial_q", "max_table_bytes", "_saved_bins"},
    "fitted": {"random_steps", "bellman_residuals", "verdict", "regressor", "tolerance"},
    "continuous": {"maximizer", "maximizer_kwargs", "clipped_double", "lagged_update_interval"},
    "discrete": {"exploration_fraction", "exploration_final_eps", "target_update_interval"},
}
_UNRECORDED_SETTINGS_BY_FAMILY = {
    "tabular": ("action_mask_key",),
    "fitted": ("action_mask_key", "pad_images"),
    "continuous": ("normalize_rewards",),
    "discrete": tuple(UNRECORDED_MODEL_DEFAULTS),
}
# Rebuilt from the settings, or no longer used.
_DISCARDED_ATTRIBUTES = frozenset(
    {
        *("lr_schedule", "exploration_schedule", "format_version", "start_time", "_largest_reward"),
        *("use_sde", "sde_sample_freq", "use_sde_at_warmup", "batch_norm_stats", "batch_norm_stats_target"),
        *("actor", "remove_time_limit_termination", "_last_dones", "_episode_storage", "eval_env", "_custom_logger"),
    }
)
_RENAMED_ATTRIBUTES = {
    "_stats_window_size": "stats_window_size",
    "assigned_lr_schedule": "lr_schedule",
    "assigned_exploration_schedule": "exploration_schedule",
}
# The location of each attribute that is now the state of a component.
_COMPONENT_STATE_PATHS = {
    "_reward_history": ("reward_filter", "history"),
    "_reward_magnitude": ("reward_filter", "magnitude"),
    "_n_rewards": ("reward_scale", "reward_count"),
    "_sum_of_squared_rewards": ("reward_scale", "squared_reward_sum"),
    "_noise_period": ("acting_noise", "period"),
    "_noise_key": ("acting_noise", "key"),
    "_random_state": ("generators",),
}


def migrate_model(attributes: _Attributes, system_info: str) -> SavedModel:
    """:param attributes: The zip's JSON document."""
    python_version = match[1] if (match := re.search(r"Python: (\d+\.\d+)", system_info)) else "of an unknown version"
    family, is_from_sb3 = _infer_family(attributes), "format_version" not in attributes
    entries = {
        _RENAMED_ATTRIBUTES.get(name, name): entry
        for name, entry in attributes.items()
        if name not in _DISCARDED_ATTRIBUTES and name not in _COMPONENT_STATE_PATHS
    }
    fixed_settings: Mapping[str, object] = {}
    if is_from_sb3:
        policy_name = get_global_name(read_pickle(base64.b64decode(attributes["policy_class"][_PICKLE_KEY])))
        implied_settings, fixed_settings = describe_sb3_network(str(policy_name), attributes)
        entries |= implied_settings
    else:
        entries = {name: UNRECORDED_MODEL_DEFAULTS[name] for name in _UNRECORDED_SETTINGS_BY_FAMILY[family]} | entries
    if "_network_settings" in entries:
        entries["_network_settings"] = {"normalize_rewards": UNRECORDED_DEFAULTS["normalize_rewards"]} | entries[
            "_network_settings"
        ]
    normalizer = entries.pop("_saved_vec_normalize", None)
    readers: dict[str, EntryReader] = {
        name: partial(_read_entry, name, entry, python_version) for name, entry in entries.items()
    }
    readers[COMPONENT_STATE] = partial(_read_component_state, attributes, python_version)
    if normalizer is not None:
        readers[VEC_NORMALIZE] = lambda _: (_migrate_normalizer(normalizer), None)
    # Version 0.4 set `_last_original_obs` only under VecNormalize, and SB3 sets it always.
    lacks_vec_normalize = not (is_from_sb3 or normalizer) and bool(attributes.get("_last_original_obs"))
    return SavedModel(family, None, attributes, readers, is_from_sb3, fixed_settings, lacks_vec_normalize)


def _infer_family(attributes: _Attributes) -> str:
    for family, names in _ATTRIBUTES_BY_FAMILY.items():
        if 2 * len(names & attributes.keys()) > len(names):
            return family
    raise ValueError("it holds no Q-learning agent. Of other libraries, SB3's DQN and sb3-contrib's QRDQN load")


def _read_entry(name: str, entry: object, python_version: str, builder: ObjectBuilder) -> tuple[Any, object]:
    converter = PickleConverter(builder, python_version)
    if not (isinstance(entry, dict) and _PICKLE_KEY in entry):
        return converter.convert({name: entry})[name], entry
    content = base64.b64decode(entry[_PICKLE_KEY])
    value = converter.convert({name: read_pickle(content)})[name]
    if not builder.unavailable:
        return value, None
    if builder.trusted and python_version == PYTHON_VERSION and b"CodeType" in content:
        builder.unavailable.clear()
        return _TrustedUnpickler(io.BytesIO(content)).load(), None
    return value, StoredPickle(builder.unavailable[0].name, python_version, content)


class _TrustedUnpickler(pickle.Unpickler):
    """Runs bytecode, so only for a trusted file of this Python version."""

    def find_class(self, module: str, name: str) -> Any:
        moved = import_object(migrate_class_path(f"{module}:{name}")) if module.startswith("sb3_qext.") else None
        return moved or super().find_class(module, name)


def _read_component_state(attributes: _Attributes, python_version: str, builder: ObjectBuilder) -> tuple[Any, object]:
    names = _COMPONENT_STATE_PATHS.keys() & attributes.keys()
    values = {name: _read_entry(name, attributes[name], python_version, builder)[0] for name in names}
    return migrate_component_state(values), None


def migrate_component_state(attributes: _Attributes) -> dict[str, Any]:
    """Return the entries of ``state_dict()`` for those old attributes of an agent that now belong to a component."""
    state: dict[str, Any] = {}
    for name in _COMPONENT_STATE_PATHS.keys() & attributes.keys():
        component, *keys = _COMPONENT_STATE_PATHS[name]
        if keys:
            state.setdefault(component, {})[keys[0]] = attributes[name]
        else:
            state[component] = attributes[name]
    return state


def migrate_entries(entries: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Move, in place, what a fitted network of version 0.4 kept in attributes into its policy's state dict."""
    unlogged_actions = entries.pop("_unlogged_actions", None)
    if unlogged_actions is not None and entries["regressor"] is None:
        parameters["policy"] = migrate_fitted_policy_state(entries, unlogged_actions) | parameters["policy"]


def migrate_fitted_policy_state(attributes: _Attributes, unlogged_actions: list[int]) -> dict[str, th.Tensor]:
    return {
        "q_net.reward_unit.size": th.tensor(attributes["value_scale"]),
        "q_net.reward_unit.is_set": th.tensor(bool(attributes["bellman_residuals"])),
        "unlogged_actions": th.tensor(unlogged_actions, dtype=th.int64),
    }


def _migrate_normalizer(saved: _Attributes) -> dict[str, object]:
    return saved["options"] | {name: _migrate_statistics(entry) for name, entry in saved["statistics"].items()}


def _migrate_statistics(entry: _Attributes) -> object:
    if "by_key" in entry:
        return {key: _migrate_statistics(item) for key, item in entry["by_key"].items()}
    statistics = RunningMeanStd(epsilon=entry["count"])
    statistics.mean, statistics.var = (
        np.frombuffer(base64.b64decode(entry[name]), "<f8").reshape(entry["shape"]).copy() for name in ("mean", "var")
    )
    return statistics

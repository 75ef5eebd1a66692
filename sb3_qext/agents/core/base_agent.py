"""The base class of all agents: settings, state and random generators."""

import annotationlib
import copy
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_qext.agents.core import arguments
from sb3_qext.agents.core.learn_scope import open_learn_scope
from sb3_qext.agents.core.settings import AUTO_SETTINGS, NON_SETTING_ARGUMENTS, RULES, check_settings
from sb3_qext.agents.core.settings_snapshot import SettingsSnapshot, copy_containers
from sb3_qext.agents.serialization.persistence import PersistentAlgorithm
from sb3_qext.checks import Rule
from sb3_qext.files import File
from sb3_qext.tensors import StateDict

type Family = Literal["discrete", "continuous", "tabular", "fitted"]

GENERATOR_NAMES = ("exploration", "replay", "noise", "prediction")
_EPISODE_BUFFERS = ("ep_info_buffer", "ep_success_buffer")
# Assigning one of these objects is a change of settings too.
_TRACKED_OBJECTS = ("policy", "replay_buffer", "lr_schedule", "exploration_schedule", "dataset")
# SB3 assigns these without an argument or an annotation of the same name.
_SB3_ATTRIBUTES = ("policy_class", "start_time", "_stats_window_size", "action_noise")


class BaseAgent(PersistentAlgorithm):
    """A constructor only stores its arguments, since `load` overwrites them. `_setup_model` validates and builds."""

    family: ClassVar[Family]
    STATE_ATTRIBUTES: ClassVar[tuple[str, ...]] = (
        *("num_timesteps", "_total_timesteps", "_num_timesteps_at_start", "_current_progress_remaining"),
        *("_episode_num", "_n_updates", "_last_obs", "_last_original_obs", "_last_episode_starts", *_EPISODE_BUFFERS),
    )
    """The attributes that `state_dict` returns as they are."""
    BUILD_ATTRIBUTES: ClassVar[tuple[str, ...]] = ()
    """The attributes besides the settings that `_setup_model` needs in order to rebuild a saved model."""
    SETTING_RULES: ClassVar[Mapping[str, Rule]] = {}
    """Replace or extend the common rules."""
    FROZEN_SETTINGS: ClassVar[tuple[str, ...]] = ()
    """The settings that the policy is built from."""

    _generators: dict[str, np.random.Generator]
    _snapshot: SettingsSnapshot | None = None
    _is_learning: bool = False

    @classmethod
    def get_argument_defaults(cls) -> Mapping[str, object]:
        """Return the default of each argument that the constructor accepts."""
        return arguments.get_argument_defaults(cls)

    @classmethod
    def get_setting_names(cls) -> frozenset[str]:
        """Return the names of the arguments that determine a run, including those that a subclass fixes."""
        names = arguments.get_inherited_argument_names(cls, BaseAgent).union(cls.get_argument_defaults())
        return names - NON_SETTING_ARGUMENTS

    @classmethod
    def _get_family_defaults(cls) -> Mapping[str, object]:
        """Return the defaults of the class that declares `family`, which are the same for all its presets."""
        return arguments.get_argument_defaults(next(base for base in cls.__mro__ if "family" in vars(base)))

    def get_settings(self) -> dict[str, object]:
        """Return the current values of the constructor's arguments, except for the policy, env, device and logging."""
        attributes = {"stats_window_size": self._stats_window_size} | vars(self)
        return {name: attributes[name] for name in sorted(self.get_setting_names() & attributes.keys())}

    def _setup_model(self) -> None:
        """A subclass calls this first, and `_record_settings` last."""
        self._resolve_auto_settings()
        check_settings(vars(self), self.SETTING_RULES)
        # A later edit of the caller's own `policy_kwargs`, for another model, is not a change of this model's.
        for name in vars(self).keys() & self._get_frozen_settings(()):
            vars(self)[name] = copy_containers(vars(self)[name])

    def _get_auto_values(self) -> Mapping[str, object]:
        return self._get_family_defaults()

    def _resolve_auto_settings(self) -> None:
        for name in AUTO_SETTINGS:
            if isinstance(value := vars(self).get(name), str) and value == "auto":
                vars(self)[name] = self._get_auto_values().get(name, value)

    def _get_frozen_settings(self, changed_names: Collection[str]) -> set[str]:
        """A setting may change together with the object that is built from it."""
        return set() if "policy" in changed_names else set(self.FROZEN_SETTINGS)

    def _record_settings(self) -> None:
        names = (self._get_family_defaults().keys() - NON_SETTING_ARGUMENTS).union(_TRACKED_OBJECTS)
        self._snapshot = SettingsSnapshot(vars(self), names, self._get_frozen_settings(()))

    def apply_setting_changes(self) -> None:
        """Apply the settings that were assigned since the last call. `learn`, `train` and `save` call this.

        :raises ValueError: If a new value is invalid, or the setting cannot change once the model is built.
        """
        if self._snapshot is None or not (previous_values := self._snapshot.find_changes(vars(self))):
            return
        self._resolve_auto_settings()
        attributes, rules = vars(self), RULES | dict(self.SETTING_RULES)
        frozen_names = self._get_frozen_settings(previous_values)
        for name, previous in previous_values.items():
            if name in frozen_names:
                raise ValueError(
                    f"`{name}` cannot change once the model is built, and was changed from {previous!r} to "
                    f"{attributes[name]!r}. Restore it, and pass the new value to the constructor or `load`."
                )
            if name in rules:
                rules[name].check(name, attributes[name])
        self._on_settings_changed(set(previous_values))
        self._record_settings()

    def _on_settings_changed(self, names: set[str]) -> None:
        """Rebuild what depends on the settings ``names``, whose new values are valid."""
        if "seed" in names:
            self.set_random_seed(self.seed)
        if names & {"learning_rate", "final_learning_rate"} and "lr_schedule" in vars(self).keys() - names:
            self._setup_lr_schedule()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed as SB3 does, and the agent's own generators: one per purpose, so that evaluation never changes a run."""
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_generators"):
            # Without a seed they follow NumPy's global generator, as SB3's algorithms do.
            entropy = np.random.randint(2**32, size=4, dtype=np.uint32) if seed is None else seed
            generators = np.random.default_rng(entropy).spawn(len(GENERATOR_NAMES))
            self._generators = dict(zip(GENERATOR_NAMES, generators, strict=True))

    @contextmanager
    def _open_learn_scope(self) -> Iterator[None]:
        self._is_learning = True
        try:
            with open_learn_scope():
                yield
        except BaseException:
            # After Ctrl-C the env may be one step ahead of `_last_obs`, so the next `learn` must reset it.
            self._last_obs = None
            raise
        finally:
            self._is_learning = False

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self.apply_setting_changes()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the settings and the state as data. A failure leaves the previous file unchanged."""
        # A zip must not record a setting that its weights contradict.
        self.apply_setting_changes()
        super().save(path, exclude, include)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_generators", "_snapshot", "_is_learning"]

    def state_dict(self) -> StateDict:
        """Return all that training changes, except for the replay buffer, which has its own ``state_dict``.

        As in torch, the result shares memory with the agent. The entry ``"run"`` is valid only together with the
        replay buffer and the env of the same step.
        """
        attributes = {name: getattr(self, name) for name in self.STATE_ATTRIBUTES}
        return {
            "attributes": {name: list(v) if isinstance(v, deque) else v for name, v in attributes.items()},
            "generators": {name: generator.bit_generator.state for name, generator in self._generators.items()},
            "parameters": self.get_parameters(),
            "torch_variables": {name: recursive_getattr(self, name) for name in self._get_torch_save_params()[1]},
            "run": {"action_space": self.action_space.np_random.bit_generator.state},
            "extra": self.get_extra_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy the result of `state_dict` into an agent with the same settings. An absent entry keeps its value."""
        # A pending change of `seed` must not overwrite the restored generators later.
        self.apply_setting_changes()
        for name, value in copy.deepcopy(state.get("attributes", {})).items():
            if name not in self.STATE_ATTRIBUTES:
                raise ValueError(f"`state` has the attribute `{name}`, which is not state of {type(self).__name__}.")
            is_episode_buffer = name in _EPISODE_BUFFERS and value is not None
            setattr(self, name, deque(value, self._stats_window_size) if is_episode_buffer else value)
        for name, generator_state in state.get("generators", {}).items():
            self._generators[name].bit_generator.state = generator_state
        if "action_space" in state.get("run", {}):
            self.action_space.np_random.bit_generator.state = state["run"]["action_space"]
        # Restored first, since it may create the objects that the parameters belong to.
        if "extra" in state:
            self.set_extra_state(state["extra"])
        if "parameters" in state:
            # An optimizer keeps the tensors that it is given, whereas a module copies them.
            parameters = {name: v if name == "policy" else copy.deepcopy(v) for name, v in state["parameters"].items()}
            self.set_parameters(parameters, exact_match=parameters.keys() >= set(self._get_torch_save_params()[0]))
        for name, tensor in state.get("torch_variables", {}).items():
            if tensor is not None:
                recursive_getattr(self, name).data.copy_(tensor)

    def get_extra_state(self) -> object:
        """Return the state of a subclass. Override it together with `set_extra_state`, as in torch.

        By default it is a dict of the attributes that a subclass or a callback has added. That excludes settings,
        functions, spaces, and the objects named by ``_get_torch_save_params`` or ``_excluded_save_params``.
        """
        excluded_names = self._excluded_save_params()
        return {
            name: value
            for name, value in self._get_user_attributes().items()
            if _is_data(value) or not (name in excluded_names or callable(value) or isinstance(value, spaces.Space))
        }

    def _get_user_attributes(self) -> dict[str, object]:
        library_class = next(base for base in type(self).__mro__ if base.__module__.startswith("sb3_qext."))
        known_names = _get_library_attributes(library_class).union(
            library_class._excluded_save_params(self),  # type: ignore[attr-defined]
            self.get_setting_names(),
            self.STATE_ATTRIBUTES,
            self.BUILD_ATTRIBUTES,
            (name.partition(".")[0] for names in self._get_torch_save_params() for name in names),
        )
        return {name: value for name, value in vars(self).items() if name not in known_names}

    def set_extra_state(self, state: object) -> None:
        """Restore the result of `get_extra_state`."""
        if not isinstance(state, dict):
            raise TypeError(
                f"{type(self).__name__} must override `set_extra_state` to restore a {type(state).__name__}."
            )
        vars(self).update({name: copy.deepcopy(value) if _is_data(value) else value for name, value in state.items()})


@lru_cache(maxsize=64)
def _get_library_attributes(library_class: type) -> frozenset[str]:
    annotations = (
        annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF) for base in library_class.__mro__
    )
    return arguments.get_inherited_argument_names(library_class).union(_SB3_ATTRIBUTES, *annotations)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(_is_data, value))
    leaf_types = (int, float, str, bytes, np.generic, np.ndarray, np.random.Generator, np.random.RandomState)
    return value is None or isinstance(value, leaf_types)

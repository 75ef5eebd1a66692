"""``save``, ``load`` and ``set_parameters`` of every agent."""

import copy
import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from sb3_qext.agents.serialization.assigned_schedules import (
    SCHEDULE_NAMES,
    find_assigned_schedules,
    find_overridden_schedules,
)
from sb3_qext.agents.serialization.class_names import get_qualified_name
from sb3_qext.agents.serialization.migrations.models import migrate_entries
from sb3_qext.agents.serialization.migrations.sb3_models import (
    check_fixed_settings,
    convert_sb3_parameters,
    convert_sb3_settings,
    migrate_unbounded_space,
)
from sb3_qext.agents.serialization.model_archive import open_model, write_model
from sb3_qext.agents.serialization.model_entries import PlaceholderSchedule, UnavailableSetting, read_entries
from sb3_qext.agents.serialization.normalization_state import (
    check_normalization,
    get_normalizer_state,
    initialize_statistics,
    make_normalizer,
    wrap_in_vec_normalize,
)
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UntrustedFileError, is_method_name
from sb3_qext.agents.serialization.parameter_checks import check_layer_widths, check_scale_buffers, check_support
from sb3_qext.agents.serialization.saved_model import (
    BOOTSTRAP_CLASS,
    COMPONENT_STATE,
    EXTRA_STATE,
    VEC_NORMALIZE,
    SavedModel,
)
from sb3_qext.agents.serialization.sklearn_types import REGRESSOR_ARGUMENTS
from sb3_qext.checks import FLAG, NONE
from sb3_qext.containers import convert_containers
from sb3_qext.envs.seeds import derive_resume_seed
from sb3_qext.files import File

type Parameters = dict[str, Any]
"""State dicts by attribute name, as SB3's ``get_parameters`` returns them."""

_SPACE_NAMES = ("observation_space", "action_space")
# The entries of a zip besides `get_settings`, `BUILD_ATTRIBUTES` and `state_dict`.
_SB3_ATTRIBUTES = ("policy_class", *_SPACE_NAMES, "n_envs", "verbose", "tensorboard_log")
# The saved weights would undo a change to these. The agents with a replay buffer check their own as they build.
_SETTINGS_FIXED_BY_WEIGHTS = {"tabular": ("initial_q",), "fitted": ("layer_norm", "normalize_observations")}


class PersistentAlgorithm(BaseAlgorithm):
    """Saves the settings and the state that a subclass declares.

    A loaded model continues its saved random streams, where SB3 would repeat the first run's random numbers.
    """

    family: ClassVar[str]
    BUILD_ATTRIBUTES: ClassVar[tuple[str, ...]]
    STATE_ATTRIBUTES: ClassVar[tuple[str, ...]]

    _is_loading: bool = False
    _saved_vec_normalize: VecNormalize | None = None
    _transposed_images: list[str | None] | None = None
    _unavailable_settings: Mapping[str, UnavailableSetting] = MappingProxyType({})
    _missing_bootstrap_class: str | None = None
    _discarded_tensorboard_log: object = None

    @classmethod
    def get_argument_defaults(cls) -> Mapping[str, object]:
        raise NotImplementedError

    @classmethod
    def get_setting_names(cls) -> Collection[str]:
        raise NotImplementedError

    def get_settings(self) -> dict[str, object]:
        raise NotImplementedError

    def apply_setting_changes(self) -> None:
        raise NotImplementedError

    def _get_user_attributes(self) -> dict[str, object]:
        """Return the attributes that a subclass or a callback has added."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def get_transposed_image_keys(self) -> list[str | None] | None:
        """Return the keys of the images that are transposed for the network, or None if they are not known.

        An observation that is not a Dict has the key None. The model's own space does not show them, so they are saved.
        """
        if self.env is None:
            return self._transposed_images
        transposer = unwrap_vec_wrapper(self.env, VecTransposeImage)
        if transposer is None or transposer.skip:
            return []
        return list(transposer.image_space_keys) if isinstance(self.observation_space, spaces.Dict) else [None]

    def get_training_normalizer(self) -> VecNormalize | None:
        """Return the ``VecNormalize`` of the model's env or, without one, the copy that was loaded from the zip."""
        return self._vec_normalize_env or self._saved_vec_normalize

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. A model that was trained under ``VecNormalize`` needs one, and gives a new one its statistics."""
        normalizer = self.get_training_normalizer() if self.num_timesteps else self._saved_vec_normalize
        check_normalization(normalizer, _find_normalizer(env), for_training=False)
        super().set_env(env, force_reset)
        initialize_statistics(normalizer, self._vec_normalize_env)
        if self._vec_normalize_env is None:
            self._saved_vec_normalize = normalizer

    def _check_can_learn(self) -> None:
        """Raise if the model was loaded without something that training needs."""
        for setting in self._get_unavailable_settings().values():
            raise UntrustedFileError(f"The model can predict, but not learn. {setting.message}")
        if (name := self._missing_bootstrap_class) is not None:
            class_name = name.rpartition(":")[2].rpartition(".")[2]
            raise ValueError(
                f"The model was trained by `{name.replace(':', '.')}`, which overrides `make_bootstrap`, so "
                f"`{type(self).__name__}` would continue with another target. Load it with `{class_name}.load`. To "
                f'change the target on purpose, pass `custom_objects={{"{BOOTSTRAP_CLASS}": None}}` to `load`.'
            )
        if self.env is not None:
            check_normalization(self._saved_vec_normalize, self._vec_normalize_env, for_training=True)

    def _get_unavailable_settings(self) -> dict[str, UnavailableSetting]:
        """Return the unavailable settings that the user has not assigned since ``load``."""
        settings = self._unavailable_settings.items()
        return {name: setting for name, setting in settings if vars(self).get(name) is setting.placeholder}

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        self._check_can_learn()
        directory = vars(self).pop("_discarded_tensorboard_log", None)
        if directory is not None and self.tensorboard_log is None:
            warnings.warn(
                f"The saved `tensorboard_log={directory!r}` is ignored, since a file must not select an output "
                "directory. To log to TensorBoard, pass `tensorboard_log=...` or `trusted=True` when loading.",
                stacklevel=2,
            )
        return super()._init_callback(callback, progress_bar)

    def set_parameters(
        self,
        load_path_or_dict: File | Parameters,
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        """As in SB3. The parameters of sb3-contrib's ``QRDQN`` fit a quantile network too.

        Parameters that would give other Q-values in this model are rejected, and an error leaves the model unchanged.

        :param device: Not used: the parameters are copied to the model's device.
        :param trusted: As in `load`. The parameters themselves are always read as tensors.
        """
        parameters, normalizer = _read_parameter_source(load_path_or_dict, trusted=trusted)
        parameters = convert_sb3_parameters(parameters, self.policy)
        if self._is_loading:
            super().set_parameters(parameters, exact_match)
            return
        weights = parameters.get("policy", {})
        check_support(weights, getattr(self, "v_min", None), getattr(self, "v_max", None))
        if not exact_match:
            check_scale_buffers(weights, self.policy.state_dict())
        if self.env is not None:
            check_normalization(normalizer, self._vec_normalize_env, for_training=False)
        # Torch copies the tensors that match before it raises for those that do not.
        previous: Parameters = copy.deepcopy(super().get_parameters())
        try:
            super().set_parameters(parameters, exact_match)
        except Exception:
            super().set_parameters(previous)
            raise
        initialize_statistics(normalizer, self._vec_normalize_env)
        self._saved_vec_normalize = normalizer or self._saved_vec_normalize

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the settings, the state and the statistics of ``VecNormalize`` as data.

        A failure leaves the previous file unchanged.

        :param exclude: Settings and attributes to omit, as in SB3.
        :param include: Attributes to save although they are omitted by default, such as ``"replay_buffer"``.
        """
        state, attributes = self.state_dict(), vars(self)
        parameters, torch_variables = state.pop("parameters"), state.pop("torch_variables", {})
        state.pop("run", None)
        entries = {name: attributes[name] for name in (*_SB3_ATTRIBUTES, *self.BUILD_ATTRIBUTES) if name in attributes}
        entries |= self.get_settings() | state.pop("attributes") | find_assigned_schedules(self)
        extra_state = state.pop("extra")
        if _find_override(type(self), "get_extra_state"):
            entries[EXTRA_STATE] = extra_state
        else:
            # As in SB3, `exclude` and `custom_objects` can name each of them. Functions are code, and are omitted.
            user_attributes = self._get_user_attributes().items()
            entries |= {name: value for name, value in user_attributes if not inspect.isroutine(value)}
        entries |= {name: setting.stored_value for name, setting in self._get_unavailable_settings().items()}
        entries |= {COMPONENT_STATE: state, "_transposed_images": self.get_transposed_image_keys()}
        if (normalizer := self.get_training_normalizer()) is not None:
            entries[VEC_NORMALIZE] = get_normalizer_state(normalizer)
        if bootstrap_class := self._missing_bootstrap_class or _find_override(type(self), "make_bootstrap"):
            entries[BOOTSTRAP_CLASS] = bootstrap_class
        included = set(include or ()) - {name.partition(".")[0] for name in (*parameters, *torch_variables)}
        excluded = {*(exclude or ()), *_list_user_exclusions(self)} - included
        entries = {name: attributes[name] for name in sorted(included & attributes.keys())} | entries
        entries = {name: value for name, value in entries.items() if name not in excluded}
        write_model(path, self.family, get_qualified_name(type(self)), entries, parameters, torch_variables)

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        vec_normalize: bool | None = None,
        trusted: bool = False,
        **kwargs: object,
    ) -> Self:
        """Load as SB3 does, but run no code from the file. Keyword arguments replace saved settings.

        A ``seed`` starts new random streams. `DQN` and its presets also open the zips of SB3's ``DQN`` and
        sb3-contrib's ``QRDQN``.

        :param path: A path, an open binary file, or ``wandb-artifact://entity/project/name:alias``.
        :param vec_normalize: For a model that was trained under ``VecNormalize``. True wraps ``env`` in one with the
            saved statistics, and False discards them. By default, ``env`` must be wrapped in one already.
        :param trusted: Import and call whatever the file names, which can run any code. Otherwise a class of the
            user's must be passed, or be imported already and derive from the class that its argument expects,
            and the saved ``tensorboard_log`` is ignored.
        """
        (FLAG | NONE).check("vec_normalize", vec_normalize)
        custom_objects, changes = convert_containers((dict(custom_objects or {}), kwargs))
        with open_model(path) as archive:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{archive.read_system_info()}")
            saved = archive.read_saved_model()
            cls._check_can_load(saved, changes)
            skipped = find_overridden_schedules([*changes, *custom_objects])
            skipped += [VEC_NORMALIZE] * (vec_normalize is False)
            skipped += [EXTRA_STATE] * (not _find_override(cls, "set_extra_state"))
            for name in skipped:
                saved.entry_readers.pop(name, None)
            entries, unavailable = read_entries(
                archive, saved, custom_objects, changes, cls.get_setting_names(), trusted=trusted
            )
            parameters, torch_variables = archive.read_parameters()
        if not trusted:
            _restrict_entries(cls, entries, {*custom_objects, *changes})
        if saved.is_from_sb3:
            entries |= {
                name: value for name, value in convert_sb3_settings(entries).items() if name not in custom_objects
            }
        migrate_entries(entries, parameters)
        check_layer_widths(entries.get("policy_kwargs") or {}, parameters.get("policy", {}))
        entries |= changes

        normalizer = make_normalizer(options) if (options := entries.pop(VEC_NORMALIZE, None)) else None
        saved_env = entries.pop("env", None)
        env = wrap_in_vec_normalize(env, normalizer) if vec_normalize else env
        if env is not None:
            check_normalization(normalizer, _find_normalizer(env), for_training=False)
            verbose = entries.get("verbose", 0)
            env = cls._wrap_env(maybe_make_env(env, verbose), verbose)
            if saved.is_from_sb3:
                entries["observation_space"] = migrate_unbounded_space(
                    entries["observation_space"], env.observation_space
                )
            _check_spaces(env, entries)
            entries |= {"n_envs": env.num_envs} | ({"_last_obs": None} if force_reset else {})
        state = entries.pop(COMPONENT_STATE, {}) | {"parameters": parameters, "torch_variables": torch_variables}
        if "seed" in changes:
            state.pop("generators", None)
        entries["_saved_vec_normalize"] = normalizer
        model = cls._build_loaded_model(entries, state, saved_env if env is None else env, device)

        # `_setup_model` may have copied a placeholder.
        model._unavailable_settings = {
            name: setting._replace(placeholder=vars(model).get(name)) for name, setting in unavailable.items()
        }
        for setting in unavailable.values():
            if isinstance(setting.placeholder, PlaceholderSchedule):
                setting.placeholder.is_loading = False
        initialize_statistics(normalizer, model._vec_normalize_env)
        if saved.lacks_vec_normalize and vec_normalize is None and env is not None and not model._vec_normalize_env:
            warnings.warn(
                "The model was trained under VecNormalize, and its zip predates the saving of the statistics. Pass "
                "`sb3_qext.load_vec_normalize(file, env)` as `env`, or `vec_normalize=False` if observations were not "
                "normalized.",
                stacklevel=2,
            )
        if "seed" not in changes and model.env is not None and model.seed is not None and model.num_timesteps > 0:
            model.env.seed(derive_resume_seed(model.seed, model.num_timesteps))
        return model

    @classmethod
    def _check_can_load(cls, saved: SavedModel, changes: Mapping[str, object]) -> None:
        if saved.family != cls.family:
            raise ValueError(f"{cls.__name__} cannot open a {saved.family} agent: use `{saved.base_class_name}.load`.")
        names = {*cls.get_argument_defaults(), *cls.get_setting_names(), *_SPACE_NAMES} - {
            "policy",
            "_init_setup_model",
        }
        for name in changes.keys() - names:
            suggestions = " or ".join(f"`{match}`" for match in difflib.get_close_matches(name, names))
            raise ValueError(
                f"{cls.__name__} has no setting `{name}` that `load` could change."
                + (suggestions and f" Did you mean {suggestions}?")
            )
        for name in changes.keys() & saved.encoded_entries.keys() & set(_SETTINGS_FIXED_BY_WEIGHTS.get(cls.family, ())):
            if changes[name] != (value := saved.encoded_entries[name]):
                raise ValueError(f"`{name}` defines the saved values, so `load` cannot change it from {value!r}.")
        check_fixed_settings(saved.fixed_settings, cls.get_argument_defaults(), changes)

    @classmethod
    def _build_loaded_model(
        cls, entries: dict[str, Any], state: dict[str, Any], env: GymEnv | None, device: th.device | str
    ) -> Self:
        """As in SB3, the constructor only stores its defaults, which the entries replace before `_setup_model`."""
        model = cls(policy=entries["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        schedules = {name: entries.pop(name) for name in SCHEDULE_NAMES if name in entries}
        state["attributes"] = {name: entries.pop(name) for name in cls.STATE_ATTRIBUTES if name in entries}
        # `save` writes neither to `COMPONENT_STATE`. The default `set_extra_state` would set any attribute.
        state.pop("extra", None)
        state.pop("run", None)
        if EXTRA_STATE in entries:
            state["extra"] = entries.pop(EXTRA_STATE)
        if "stats_window_size" in entries:
            entries["_stats_window_size"] = entries.pop("stats_window_size")
        bootstrap_class = entries.pop(BOOTSTRAP_CLASS, None)
        # By name alone, since the class may have moved to another module.
        if bootstrap_class and not any(
            bootstrap_class.endswith((f":{base.__name__}", f".{base.__name__}")) for base in cls.__mro__
        ):
            entries["_missing_bootstrap_class"] = bootstrap_class
        vars(model).update(entries, _is_loading=True)
        model._setup_model()
        # Not in `state`, where the optimizer's tensors would be copied and missing entries accepted.
        parameters = state.pop("parameters")
        # Fitted regressors are not in `state` either, since they take longer to copy than to read.
        for name in REGRESSOR_ARGUMENTS & state["attributes"].keys():
            setattr(model, name, state["attributes"].pop(name))
        model.load_state_dict(state)
        model.set_parameters(parameters)
        vars(model).update(schedules)
        model.apply_setting_changes()
        del model._is_loading
        return model


def _restrict_entries(cls: type, entries: dict[str, Any], supplied_names: Collection[str]) -> None:
    """Reject the entries of an untrusted file that shadow methods, and discard its output directory in place."""
    for name in entries:
        if name not in supplied_names and is_method_name(cls, name):
            raise UntrustedFileError(
                f"The saved `{name}` would shadow the method `{cls.__name__}.{name}`. Pass `trusted=True` if you trust "
                "the file's author to run code."
            )
    if "tensorboard_log" not in supplied_names:
        entries |= {"_discarded_tensorboard_log": entries.get("tensorboard_log"), "tensorboard_log": None}


def read_parameters(source: File | Parameters, *, trusted: bool = False) -> Parameters:
    """Return a new dict of the parameters in the arguments of ``set_parameters``. A zip's tensors are on the CPU."""
    return _read_parameter_source(source, trusted=trusted)[0]


def _read_parameter_source(source: File | Parameters, *, trusted: bool) -> tuple[Parameters, VecNormalize | None]:
    """Return the parameters, and a zip's ``VecNormalize``."""
    if isinstance(source, dict):
        return dict(source), None
    builder = ObjectBuilder(trusted=trusted)
    with open_model(source) as archive:
        reader = archive.find_entry_reader(VEC_NORMALIZE)
        normalizer = None if reader is None else make_normalizer(archive.read_entry(reader, builder)[0])
        builder.raise_if_unavailable("The saved VecNormalize")
        return archive.read_parameters()[0], normalizer


def _find_override(cls: type, method_name: str) -> str | None:
    """Return the qualified name of the class that defines this method of ``cls``, if it is a class of the user's."""
    owner = next((base for base in cls.__mro__ if method_name in vars(base)), None)
    return None if owner is None or owner.__module__.startswith("sb3_qext.") else get_qualified_name(owner)


def _list_user_exclusions(model: PersistentAlgorithm) -> set[str]:
    """Return the names that a subclass adds to ``_excluded_save_params``, which may be settings of its own."""
    if not _find_override(type(model), "_excluded_save_params"):
        return set()
    base = next(base for base in type(model).__mro__ if base.__module__.startswith("sb3_qext."))
    return set(model._excluded_save_params()) - set(base._excluded_save_params(model))  # type: ignore[attr-defined]


def _find_normalizer(env: GymEnv | str) -> VecNormalize | None:
    return unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None


def _check_spaces(env: VecEnv, entries: Mapping[str, Any]) -> None:
    try:
        check_for_correct_spaces(env, entries["observation_space"], entries["action_space"])
    except ValueError as error:
        name = "action_space" if env.observation_space == entries["observation_space"] else "observation_space"
        raise ValueError(
            f'{error}. If only the bounds differ, pass `custom_objects={{"{name}": env.{name}}}` to `load`.'
        ) from None

"""Saves an env, and restores it into one that the script has built in the same way.

A layer with ``state_dict`` and ``load_state_dict`` is saved through those, a Box2D or ALE env as its recent actions,
and any other layer by an `ObjectTracker`. The way that an env pickles itself is never used: ``EzPickle`` and others
store the constructor's arguments and drop the state.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self, TypedDict

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from sb3_qext.checkpoints.action_replay import ActionRecorder, needs_action_replay
from sb3_qext.checkpoints.env_layers import (
    EnvLayer,
    call_in_idle_workers,
    describe_layers,
    find_subprocess_env,
    list_layers,
)
from sb3_qext.checkpoints.objects.attribute_names import find_state_names
from sb3_qext.checkpoints.objects.descriptions import describe_values
from sb3_qext.checkpoints.objects.kinds import has_declared_state
from sb3_qext.checkpoints.objects.restorer import SavedNodes, Secrets
from sb3_qext.checkpoints.objects.tracker import ObjectTracker
from sb3_qext.checkpoints.random_state import get_global_random_state, set_global_random_state
from sb3_qext.checkpoints.setting_checks import Differences, compare_settings, describe_restore_errors
from sb3_qext.envs.step_hooks import suspend_step_guards
from sb3_qext.envs.workers import call_in_workers
from sb3_qext.secret_values import find_secrets
from sb3_qext.tensors import StateDict


class SavedLayers(TypedDict):
    """The layers of an env that are in one process."""

    classes: list[str]
    objects: SavedNodes
    settings: dict[str, str]
    problem: str | None
    """The reason why the episodes cannot be restored, or None. If set, ``objects`` holds only the wrappers."""
    random_state: StateDict | None


class EnvTracker:
    """Tracks an env in this process and in its workers, while it is entered. Enter it before anything is restored.

    :param externals: The objects that the env may refer to, and that are saved elsewhere.
    :param saves_sub_envs: If False, only the wrappers are saved.
    """

    def __init__(
        self, env: EnvLayer, externals: Mapping[str, object], secrets: Secrets, *, saves_sub_envs: bool
    ) -> None:
        self._workers = find_subprocess_env(env)
        self._local = _LayerTracker(env, externals, secrets, saves_sub_envs)
        if self._workers is not None:
            call_in_workers(self._workers, _start_worker_tracker, [(secrets, saves_sub_envs)] * self._workers.num_envs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._local.close()
        if self._workers is not None:
            call_in_idle_workers(self._workers, _close_worker_tracker)

    def add_external_objects(self, objects: Mapping[str, object]) -> None:
        self._local.objects.add_external_objects(objects)

    def save(self) -> list[SavedLayers]:
        process_count = 1 + (self._workers.num_envs if self._workers else 0)
        return self._call_trackers(_LayerTracker.save, [()] * process_count)

    def compare_settings(self, saved: Sequence[SavedLayers]) -> Differences:
        results = self._call_trackers(_LayerTracker.compare_settings, [(layers,) for layers in saved])
        return {name: message for differences in reversed(results) for name, message in differences.items()}

    def restore(self, saved: Sequence[SavedLayers], *, trusted: bool) -> tuple[str | None, Differences]:
        """Return why the episodes cannot be restored, or None, and the attributes that cannot be restored."""
        results = self._call_trackers(_LayerTracker.restore, [(layers, trusted) for layers in saved])
        errors = {name: message for _, differences in results for name, message in differences.items()}
        return next((problem for problem, _ in results if problem), None), errors

    def _call_trackers[Result](self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        results = [method(self._local, *arguments[0])]
        if self._workers is not None and len(arguments) == 1 + self._workers.num_envs:
            results += call_in_workers(self._workers, _call_worker_tracker, [(method, *own) for own in arguments[1:]])
        return results


class _LayerTracker:
    def __init__(
        self,
        env: EnvLayer,
        externals: Mapping[str, object],
        secrets: Secrets,
        saves_sub_envs: bool,
        *,
        is_worker: bool = False,
    ) -> None:
        self._env, self._is_worker = env, is_worker
        self._layers = {f"{index}/{type(layer).__name__}": layer for index, layer in enumerate(list_layers(env))}
        self._class_names = [type(layer).__name__ for layer in self._layers.values()]
        self._secrets = {**_find_secret_arguments(list(self._layers.values())), **secrets}
        self._external_objects = {**externals, **{f"env {key}": layer for key, layer in self._layers.items()}}
        self._sub_env_keys = {
            k for k, layer in self._layers.items() if not isinstance(layer, gym.Wrapper | VecEnvWrapper)
        }
        roots: dict[str, object] = {
            k: v for k, v in self._layers.items() if saves_sub_envs or k not in self._sub_env_keys
        }
        with self._suspend_step_guards():
            self._recorders = {key: ActionRecorder(root) for key, root in roots.items() if _needs_recorder(root)}
            self._roots = roots | self._recorders
            self.objects = ObjectTracker(
                self._roots, self._external_objects, self._secrets, boundary_types=(BaseCallback,)
            )
        self._unsaved_reasons = {} if saves_sub_envs else dict.fromkeys(self._sub_env_keys, "`save_env` is False")
        for path, resource in self.objects.find_resources().items():
            reason = f"`{path.partition('/')[2]}` cannot be saved (it is a `{type(resource).__name__}`)"
            self._unsaved_reasons.setdefault(path.partition(".")[0], reason)
        self._initial_arguments = self._describe_arguments()

    def close(self) -> None:
        with self._suspend_step_guards():
            for recorder in self._recorders.values():
                recorder.uninstall()

    @contextmanager
    def _suspend_step_guards(self) -> Iterator[None]:
        innermost = getattr(self._env, "unwrapped", None)
        sub_envs = (
            [self._env]
            if isinstance(self._env, gym.Env)
            else innermost.envs
            if isinstance(innermost, DummyVecEnv)
            else []
        )
        with ExitStack() as stack:
            for sub_env in sub_envs:
                stack.enter_context(suspend_step_guards(sub_env))
            yield

    def _is_tracked_by_attributes(self, key: str) -> bool:
        is_excluded = key in self._unsaved_reasons or (bool(self._unsaved_reasons) and key in self._sub_env_keys)
        return not is_excluded and not has_declared_state(self._roots[key])

    def _describe_arguments(self) -> dict[str, str]:
        """Describe each layer's spec, and its constructor's arguments if its other attributes are not tracked."""
        descriptions: dict[str, str] = {}
        for key, layer in self._layers.items():
            attributes, values = vars(layer), dict[str, object]()
            if isinstance(spec := attributes.get("spec"), EnvSpec):
                values = {"id": spec.id, **spec.kwargs}
            if not self._is_tracked_by_attributes(key):
                names = inspect.signature(type(layer).__init__).parameters.keys() - find_state_names(type(layer))  # type: ignore[arg-type]
                values |= {name: attributes[name] for name in names & attributes.keys()}
            layer_descriptions = describe_values(values, self._external_objects, self._secrets)
            descriptions |= {f"{key}.{name}": text for name, text in layer_descriptions.items()}
        return descriptions

    def _describe_settings(self, saved: SavedNodes) -> dict[str, str]:
        settings = {"wrappers": describe_layers(self._class_names)}
        for key in filter(self._is_tracked_by_attributes, self._layers):
            settings |= {f"{key}.{name}": text for name, text in self.objects.describe_settings(key, saved).items()}
        return settings

    def save(self) -> SavedLayers:
        problems: dict[str, str] = {}
        new_problems: dict[str, str] | None = None
        with self._suspend_step_guards():
            while new_problems != {}:
                problems |= new_problems or self._unsaved_reasons
                objects, new_problems = self._save_objects(self._find_excluded_keys(problems))
        arguments = dict(self._initial_arguments.items() & self._describe_arguments().items())
        settings = arguments | self._describe_settings(objects)
        excluded_prefixes = tuple(f"{key}." for key in self._find_excluded_keys(problems))
        return {
            "classes": self._class_names,
            "objects": objects,
            "settings": {
                key: text for key, text in settings.items() if key in arguments or not key.startswith(excluded_prefixes)
            },
            "problem": next(iter(problems.values()), None),
            "random_state": get_global_random_state() if self._is_worker else None,
        }

    def _find_excluded_keys(self, problems: Mapping[str, str]) -> set[str]:
        return {*problems, *self._sub_env_keys} if problems else set()

    def _save_objects(self, excluded_keys: set[str]) -> tuple[SavedNodes, dict[str, str]]:
        """Also return the reason for each further layer that cannot be saved."""
        try:
            objects = self.objects.save(excluded_keys)
        except Exception as error:
            # An exception would terminate a worker.
            declared_keys = {key for key, root in self._roots.items() if has_declared_state(root)} - excluded_keys
            return {}, dict.fromkeys(declared_keys or self._roots.keys() - excluded_keys, f"saving it raised {error!r}")
        errors = {path.lstrip("+"): node["error"] for path, node in objects.items() if "error" in node}
        reasons = {
            path.partition(".")[0]: f"`{path.partition('/')[2]}` cannot be saved ({e})" for path, e in errors.items()
        }
        return objects, {key: reason for key, reason in reasons.items() if key in self._roots.keys() - excluded_keys}

    def compare_settings(self, saved: SavedLayers) -> Differences:
        return compare_settings(self._initial_arguments | self._describe_settings(saved["objects"]), saved["settings"])

    def restore(self, saved: SavedLayers, trusted: bool) -> tuple[str | None, Differences]:
        if saved["classes"] != self._class_names:
            return f"it was {describe_layers(saved['classes'])}, and is {describe_layers(self._class_names)}", {}
        with self._suspend_step_guards():
            errors = self.objects.restore(saved["objects"], trusted=trusted)
        if saved["random_state"] is not None:
            set_global_random_state(saved["random_state"])
        problems = [saved["problem"], *self._unsaved_reasons.values()]
        for key in errors.keys() & self._roots.keys():
            if "trusted=True" not in errors[key]:
                problems.append(f"`{key.partition('/')[2]}` cannot be restored ({errors.pop(key)})")
        return next(filter(None, problems), None), describe_restore_errors(errors)


def _needs_recorder(layer: object) -> bool:
    return needs_action_replay(layer) and not has_declared_state(layer)


def _find_secret_arguments(layers: Sequence[EnvLayer]) -> dict[str, str]:
    """Only constructor arguments count: in a game, a ``token`` or a ``secret`` is as likely to be state."""
    arguments = {}
    for index, layer in enumerate(layers):
        attributes = vars(layer)
        names = inspect.signature(type(layer).__init__).parameters
        values = {name: attributes.get(name, attributes.get(f"_{name}")) for name in names}
        values |= getattr(attributes.get("spec"), "kwargs", {})
        arguments[index] = {name: value for name, value in values.items() if isinstance(value, str | dict)}
    return find_secrets({"layer": arguments})


# Only a worker process uses it, for its one env.
_worker_trackers: list[_LayerTracker] = []


def _start_worker_tracker(env: gym.Env, secrets: Secrets, saves_sub_envs: bool) -> None:
    _close_worker_tracker(env)
    _worker_trackers.append(_LayerTracker(env, {}, secrets, saves_sub_envs, is_worker=True))


def _close_worker_tracker(_: gym.Env) -> None:
    if _worker_trackers:
        _worker_trackers.pop().close()


def _call_worker_tracker[Result](_: gym.Env, method: Callable[..., Result], *arguments: object) -> Result:
    return method(_worker_trackers[0], *arguments)

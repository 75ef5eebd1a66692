"""Saves the other callbacks of a ``learn`` call, and their evaluation envs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.checkpoints.env_layers import EnvLayer, list_layers
from sb3_qext.checkpoints.env_state import EnvTracker
from sb3_qext.checkpoints.objects.graph import ObjectGraph
from sb3_qext.checkpoints.objects.kinds import has_declared_state
from sb3_qext.checkpoints.objects.restorer import Secrets
from sb3_qext.checkpoints.objects.tracker import ObjectTracker
from sb3_qext.checkpoints.setting_checks import Differences, describe_restore_errors
from sb3_qext.tensors import StateDict

_COMPONENT_TYPES = (BaseCallback, gym.Env, VecEnv)


class CallbackTracker:
    """Tracks the callbacks and envs that ``root`` refers to. They are matched with saved ones by class and order.

    Their settings are not compared: one that the run has not changed keeps the resumed script's value.

    :param externals: The objects that are saved elsewhere, such as the model and the training env.
    :param cleanup: Ends the tracking of the envs when it is closed.
    """

    def __init__(
        self,
        root: BaseCallback,
        externals: Mapping[str, object],
        secrets: Secrets,
        cleanup: ExitStack,
        *,
        saves_sub_envs: bool,
    ) -> None:
        self._root, self._external_objects, self._secrets = root, externals, secrets
        self._cleanup, self._saves_sub_envs = cleanup, saves_sub_envs
        self._envs: dict[str, EnvTracker] = {}
        self.unrestored_helpers: set[str] = set()
        """The objects in a format 1 checkpoint that the last `restore` found no counterpart for."""
        self.record_baseline()

    def record_baseline(self) -> None:
        """Call it again once every callback has started: the paths and files of a start belong to the process."""
        counts, callbacks, externals = Counter[str](), dict[str, object](), dict(self._external_objects)
        for component in _find_components(self._root, externals):
            counts[class_name := type(component).__name__] += 1
            key = f"{class_name} {counts[class_name]}"
            if isinstance(component, BaseCallback):
                callbacks[key] = component
                continue
            externals |= {f"{key} layer {index}": layer for index, layer in enumerate(list_layers(component))}
            if key not in self._envs:
                tracker = EnvTracker(
                    component, self._external_objects, self._secrets, saves_sub_envs=self._saves_sub_envs
                )
                self._envs[key] = self._cleanup.enter_context(tracker)
        self._objects = ObjectTracker(
            dict(sorted(callbacks.items())),
            externals,
            self._secrets,
            boundary_types=_COMPONENT_TYPES,
            holds_configuration=True,
        )

    def list_objects(self) -> dict[str, object]:
        return {f"callback {key}": value for key, value in self._objects.list_objects().items()}

    def save(self) -> StateDict:
        return {"objects": self._objects.save(), "envs": {key: tracker.save() for key, tracker in self._envs.items()}}

    def restore(self, saved: StateDict, *, trusted: bool) -> Differences:
        for key in self._envs.keys() & saved["envs"].keys():
            # An evaluation env that has other settings now, or cannot be restored, is reset before its next use.
            if not self._envs[key].compare_settings(saved["envs"][key]):
                self._envs[key].restore(saved["envs"][key], trusted=trusted)
        errors = self._objects.restore(saved["objects"], trusted=trusted)
        self.unrestored_helpers.clear()
        for owner_key, states in saved.get("helpers", {}).items():
            errors |= self._restore_helpers(owner_key, states)
        return describe_restore_errors(errors)

    def _restore_helpers(self, owner_key: str, states: list[tuple[str, StateDict]]) -> dict[str, str]:
        """Restore the objects of a callback that format 1 identifies by class and order, such as networks."""
        objects, errors = self._objects.list_objects().items(), {}
        helpers: dict[str, Any] = {
            key: value for key, value in objects if key.startswith(f"{owner_key}.") and has_declared_state(value)
        }
        for class_name, state in states:
            if (key := next((k for k, v in helpers.items() if type(v).__name__ == class_name), None)) is None:
                self.unrestored_helpers.add(f"the `{class_name}` of `{owner_key}`")
                continue
            try:
                helpers.pop(key).load_state_dict(state)
            except (KeyError, RuntimeError) as error:
                errors[key] = str(error)
        return errors


def _find_components(root: BaseCallback, externals: Mapping[str, object]) -> list[BaseCallback | EnvLayer]:
    """Return the callbacks and the outermost layers of the envs, depth first."""
    visited_ids = set(map(id, externals.values()))

    def visit(component: BaseCallback | EnvLayer) -> Iterator[BaseCallback | EnvLayer]:
        if id(component) in visited_ids:
            return
        if not isinstance(component, BaseCallback):
            visited_ids.update(map(id, list_layers(component)))
            yield component
            return
        visited_ids.add(id(component))
        if type(component) is not CallbackList:
            yield component
        graph = ObjectGraph(
            {"callback": component}, externals, boundary_types=_COMPONENT_TYPES, uses_declared_state=False
        )
        for node in graph.nodes.values():
            if isinstance(node.value, _COMPONENT_TYPES):
                yield from visit(node.value)

    return list(visit(root))

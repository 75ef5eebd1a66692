"""Lists the objects that are reachable from some roots, each under the attribute path at which it is first found."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_qext.checkpoints.objects import kinds
from sb3_qext.checkpoints.objects.attribute_names import find_state_names, is_process_local_name

type Child = object
"""A scalar, or the tuple ``(key,)`` for another object. Tuples are objects, so the two cannot be confused."""

GLOBAL_OBJECTS: dict[str, object] = {"numpy.random": np.random.mtrand._rand}
"""External to every graph. A copy of the global generator would not share its state with `numpy.random`."""

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# Pipes, files, windows, caches and records of constructor arguments.
_PROCESS_LOCAL_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    BaseCallback: ("locals", "globals", "parent", "model"),
    VecEnv: ("metadata",),
    SubprocVecEnv: ("remotes", "work_remotes", "processes", "waiting", "closed"),
    VecEnvWrapper: ("class_attributes",),
    VecMonitor: ("results_writer",),
    Monitor: ("results_writer",),
    gym.Env: (
        *("spec", "_cached_spec", "metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"),
        *("mujoco_renderer", "fullpath"),
    ),
}
_CALLBACK_COUNTERS = ("n_calls", "num_timesteps")


@dataclass(slots=True)
class Node:
    value: object
    kind: kinds.Kind
    is_state: bool
    """Whether all its contents are saved, even if the run has not changed it."""
    state_names: frozenset[str]
    """The attributes that are saved even if the run has not changed them."""
    is_shared: bool
    """Whether it is reached through a class or a global, and so is shared within the process."""
    fields: dict[str, Child] = field(default_factory=dict)
    items: list[Child] = field(default_factory=list)
    digest: object = None


class _Edge(NamedTuple):
    path: str
    value: object
    parent: Node
    slot: str | int
    is_state: bool
    is_shared: bool


def is_scalar(value: object) -> bool:
    return type(value) in _SCALAR_TYPES or isinstance(value, np.number | np.bool_ | np.str_)


def is_process_local(owner: object, name: str, value: object) -> bool:
    """Whether the attribute ``name`` of ``owner`` always keeps the value that the script gave it."""
    if is_process_local_name(name) and (name != "device" or not isinstance(value, int | np.integer)):
        return True
    return any(name in names and isinstance(owner, cls) for cls, names in _PROCESS_LOCAL_ATTRIBUTES.items())


def _make_attribute_path(key: str, owner: object, name: str, value: object) -> str:
    """The path of a class or a global does not depend on which of the objects that share it is found first."""
    if isinstance(value, type):
        return value.__qualname__
    if kinds.is_global_name(owner, name):
        return f"{owner.__module__}.{name}"
    return f"{key}()" if isinstance(owner, CellType) else f"{key}.{name}"


class ObjectGraph:
    """:param roots: The objects to start from, by key.
    :param externals: The objects that are saved elsewhere, by key. They are referred to, and not listed.
    :param baseline: An earlier graph, whose objects keep their keys. The keys of other objects start with ``+``.
    :param boundary_types: Instances other than the roots are listed without their contents.
    :param is_state: Whether all objects are state.
    :param uses_declared_state: False lists the attributes of an object that has ``state_dict``.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        externals: Mapping[str, object],
        *,
        baseline: ObjectGraph | None = None,
        boundary_types: tuple[type, ...] = (),
        is_state: bool = False,
        uses_declared_state: bool = True,
    ) -> None:
        self.nodes: dict[str, Node] = {}
        self.root_keys = roots.keys()
        self._keys = {id(value): key for key, value in {**GLOBAL_OBJECTS, **externals}.items()}
        self._baseline, self._boundary_types, self._uses_declared_state = baseline, boundary_types, uses_declared_state
        # Paths through state are followed late, so that an object's key is the same in every run if it can be.
        self._setting_edges, self._state_edges, self._shared_edges = deque[_Edge](), deque[_Edge](), deque[_Edge]()
        self._keys |= {id(value): key for key, value in roots.items()}
        for key, value in roots.items():
            self._add_node(key, Node(value, kinds.get_kind(value), is_state, frozenset(), is_shared=False))
        while edges := self._setting_edges or self._state_edges or self._shared_edges:
            self._follow_edge(edges.popleft())

    def find_key(self, value: object) -> str | None:
        return key if (key := self._keys.get(id(value))) in self.nodes else None

    def _follow_edge(self, edge: _Edge) -> None:
        if (key := self._keys.get(id(edge.value))) is None:
            key = edge.path if self._baseline is None else self._baseline.find_key(edge.value) or f"+{edge.path}"
            while key in self.nodes:
                key += "'"
            self._keys[id(edge.value)] = key
            kind = "constant" if isinstance(edge.value, self._boundary_types) else kinds.get_kind(edge.value)
            self._add_node(key, Node(edge.value, kind, edge.is_state, edge.parent.state_names, edge.is_shared))
        if isinstance(edge.slot, str):
            edge.parent.fields[edge.slot] = (key,)
        else:
            edge.parent.items[edge.slot] = (key,)

    def _add_node(self, key: str, node: Node) -> None:
        self.nodes[key] = node
        value, cls = node.value, type(node.value)
        # `load_state_dict` needs an instance, which the script does not build for an object that the run created.
        if self._uses_declared_state and node.kind == "object" and kinds.has_declared_state(value) and key[0] != "+":
            node.kind = "declared"
        if node.kind == "object" and cls not in kinds.CONTAINER_TYPES and not kinds.is_config_container(value):
            node.state_names |= find_state_names(cls)  # type: ignore[arg-type]
        if node.kind in ("class", "function"):
            node.is_state = False
        node.is_state |= node.kind in ("generator", "declared") or cls.__module__.startswith("mujoco.")
        if not node.is_state or node.kind in ("pickle", "resource"):
            try:
                node.digest = kinds.compute_digest(value, node.kind)
            except Exception:
                node.kind = "resource"
        self._add_fields(key, node)
        self._add_items(key, node)

    def _add_fields(self, key: str, node: Node) -> None:
        attributes = kinds.get_attributes(node.value, node.kind)
        if node.kind == "declared" and isinstance(node.value, BaseCallback):
            attributes = {name: getattr(node.value, name, 0) for name in _CALLBACK_COUNTERS}
        for name, value in attributes.items():
            if is_process_local(node.value, name, value):
                continue
            node.fields[name] = value
            if is_scalar(value):
                continue
            is_shared = name == "__class__" or node.kind == "class" or kinds.is_global_name(node.value, name)
            is_state = not is_shared and (node.is_state or (node.kind == "object" and name in node.state_names))
            path = _make_attribute_path(key, node.value, name, value)
            edges = self._shared_edges if is_shared else self._state_edges if is_state else self._setting_edges
            edges.append(_Edge(path, value, node, name, is_state, is_shared or node.is_shared))

    def _add_items(self, key: str, node: Node) -> None:
        items = node.items = kinds.get_items(node.value, node.kind)
        if _SCALAR_TYPES.issuperset(map(type, items)):
            return
        is_mapping, edges = isinstance(node.value, Mapping), self._state_edges if node.is_state else self._setting_edges
        for index, item in enumerate(items):
            if not is_scalar(item):
                label = (
                    repr(items[index - 1]) if is_mapping and index % 2 and is_scalar(items[index - 1]) else f"#{index}"
                )
                edges.append(_Edge(f"{key}[{label}]", item, node, index, node.is_state, node.is_shared))

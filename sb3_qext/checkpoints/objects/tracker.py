"""Compares objects with their values at the start of ``learn``: changed attributes are state, the others settings."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePath

from sb3_qext.checkpoints.objects import kinds
from sb3_qext.checkpoints.objects.descriptions import describe_attributes
from sb3_qext.checkpoints.objects.graph import Child, Node, ObjectGraph
from sb3_qext.checkpoints.objects.restorer import REMOVED, ObjectRestorer, SavedNode, SavedNodes, Secrets
from sb3_qext.secret_values import MIN_SUBSTRING_SECRET_LENGTH, compile_secret_pattern, is_secret_name

# In a set of changed attribute names, it stands for the items and the data.
_CONTENT_MARKER = ""
_UNSAVED_KINDS = ("resource", "output", "constant")


class ObjectTracker:
    """Create it before anything is restored into ``roots``. The first two parameters are as for `ObjectGraph`.

    :param secrets: Text that is saved as its name.
    :param boundary_types: Objects of these types are saved elsewhere.
    :param is_state: Save everything, changed or not.
    :param holds_configuration: The roots' unchanged text is never saved, nor any attribute with the name of a secret.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        externals: Mapping[str, object],
        secrets: Secrets,
        *,
        boundary_types: tuple[type, ...] = (),
        is_state: bool = False,
        holds_configuration: bool = False,
    ) -> None:
        self._roots, self._external_objects, self._secrets = dict(roots), dict(externals), dict(secrets)
        self._boundary_types, self._is_state, self._holds_configuration = boundary_types, is_state, holds_configuration
        self._baseline = ObjectGraph(roots, externals, boundary_types=boundary_types, is_state=is_state)
        # An attribute that has changed once is state from then on, even if it has its first value again.
        self._changed_names = defaultdict[str, set[str]](set)
        if holds_configuration:
            self._secrets |= _find_secret_entries(self._baseline)

    def list_objects(self) -> dict[str, object]:
        return {key: node.value for key, node in self._baseline.nodes.items()}

    def add_external_objects(self, objects: Mapping[str, object]) -> None:
        """Refer to ``objects`` by key if the roots come to hold them, so that they stay shared after a resume."""
        self._external_objects |= {
            key: value for key, value in objects.items() if self._baseline.find_key(value) is None
        }

    def find_resources(self) -> dict[str, object]:
        """Return the objects that cannot be saved and may have state, such as connections, by key."""
        nodes = self._baseline.nodes.items()
        return {key: node.value for key, node in nodes if node.kind in ("resource", "output") and not node.is_shared}

    def save(self, excluded_roots: Collection[str] = ()) -> SavedNodes:
        """Return the changes since the tracker was created. The arrays in the result are not copies."""
        roots = {key: root for key, root in self._roots.items() if key not in excluded_roots}
        graph = ObjectGraph(
            roots,
            self._roots | self._external_objects,
            baseline=self._baseline,
            boundary_types=self._boundary_types,
            is_state=self._is_state,
        )
        saved: SavedNodes = {}
        # Children first, since an attribute must be assigned again if its value cannot be updated in place.
        for key, node in reversed(graph.nodes.items()):
            if key in self._baseline.nodes and (names := self._find_saved_names(key, graph, saved)):
                is_complete = node.is_state or node.kind in kinds.REBUILT_KINDS
                saved[key] = self._save_node(node, None if is_complete and key not in self._roots else names)
        self._add_new_nodes(graph, saved)
        return saved

    def restore(self, saved: SavedNodes, *, trusted: bool) -> dict[str, str]:
        """Apply the result of `save`. Return the reason for each path that cannot be restored."""
        for key, node in saved.items():
            self._changed_names[key] |= {*node["fields"], *[_CONTENT_MARKER] * ("items" in node)}
        restorer = ObjectRestorer(self._baseline, self._external_objects, saved, self._secrets, trusted=trusted)
        return restorer.restore()

    def describe_settings(self, root_key: str, saved: SavedNodes) -> dict[str, str]:
        """Describe the attributes of a root at the tracker's creation, omitting the state that ``saved`` holds."""
        return describe_attributes(self._baseline, root_key, saved, self._secrets)

    def _find_saved_names(self, key: str, graph: ObjectGraph, saved: SavedNodes) -> set[str]:
        node, initial = graph.nodes[key], self._baseline.nodes[key]

        def has_changed(child: Child, initial_child: Child) -> bool:
            if isinstance(child, tuple) and child[0] in saved and saved[child[0]]["kind"] in kinds.REBUILT_KINDS:
                return True
            return child is not initial_child and (type(child) is not type(initial_child) or child != initial_child)

        changed = self._changed_names.get(key, set())
        changed |= {
            name for name, child in node.fields.items() if has_changed(child, initial.fields.get(name, REMOVED))
        }
        changed |= initial.fields.keys() - node.fields.keys()
        has_same_items = len(node.items) == len(initial.items) and not any(
            map(has_changed, node.items, initial.items, strict=True)
        )
        if node.digest != initial.digest or not (has_same_items or node.kind == "table"):
            changed.add(_CONTENT_MARKER)
        if changed:
            self._changed_names[key] = changed
        names = set(changed)
        if node.is_state and node.kind not in _UNSAVED_KINDS:
            names |= {_CONTENT_MARKER, *node.fields}
        elif node.kind == "object":
            names |= node.state_names & node.fields.keys()
        for name in names & node.fields.keys():
            child = node.fields[name]
            target = graph.nodes.get(child[0]) if isinstance(child, tuple) else None
            kind, value = (target.kind, target.value) if target else (None, child)
            is_text = self._holds_configuration and key in self._roots and isinstance(value, str | PurePath)
            is_secret = self._holds_configuration and is_secret_name(name)
            if (
                is_secret
                or (kind == "output" and self._holds_configuration)
                or (name not in changed and (is_text or kind in _UNSAVED_KINDS))
            ):
                names.remove(name)
        return names

    def _add_new_nodes(self, graph: ObjectGraph, saved: SavedNodes) -> None:
        """Add the objects that the run has created, as far as the saved ones refer to them."""
        pending = list(saved.values())
        while pending:
            node = pending.pop()
            for child in (*node["fields"].values(), *node.get("items", ())):
                key = child[0] if type(child) is tuple and child else ""
                if key in graph.nodes and key not in saved and (key[0] == "+" or _is_singleton(graph.nodes[key])):
                    saved[key] = self._save_node(graph.nodes[key], None)
                    pending.append(saved[key])

    def _save_node(self, node: Node, names: set[str] | None) -> SavedNode:
        """:param names: The attributes to save. None saves all that is needed to create the object."""
        if names is None:
            excluded = {"__class__", *(name for name in node.fields if kinds.is_global_name(node.value, name))}
            excluded |= set(filter(is_secret_name, node.fields) if self._holds_configuration else ())
            field_names = [] if node.kind == "class" else [name for name in node.fields if name not in excluded]
        else:
            field_names = [
                name for name in (node.fields | dict.fromkeys(names)) if name in names - {_CONTENT_MARKER, "__class__"}
            ]
        children = self._redact_secrets([node.fields.get(name, REMOVED) for name in field_names])
        saved: SavedNode = {
            "kind": node.kind,
            "class": kinds.get_class_path(type(node.value)),
            "fields": dict(zip(field_names, children, strict=True)),
        }
        if names is None or _CONTENT_MARKER in names:
            saved["items"], saved["data"] = self._redact_secrets(node.items), self._get_data(node)
        if names is None:
            saved["is_complete"] = True
        if node.kind in _UNSAVED_KINDS:
            saved["error"] = f"an object of type `{type(node.value).__name__}` cannot be saved"
        elif node.kind in ("array", "pickle") and (name := self._find_secret_in_bytes(saved.get("data"))):
            saved["data"], saved["error"] = None, f"it holds the secret `{name}` in a form that cannot be redacted"
        return saved

    def _get_data(self, node: Node) -> object:
        if node.kind == "declared":
            return save_value(node.value.state_dict(), self._external_objects | self._roots, self._secrets)  # type: ignore[attr-defined]
        return kinds.get_data(node.value, node.kind)

    def _find_secret_in_bytes(self, data: object) -> str | None:
        if not isinstance(data, bytes) and getattr(getattr(data, "dtype", None), "kind", "") not in ("S", "U"):
            return None
        content = data if isinstance(data, bytes) else repr(data.tolist()).encode()  # type: ignore[attr-defined]
        secrets = self._secrets.items()
        return next(
            (name for name, text in secrets if len(text) >= MIN_SUBSTRING_SECRET_LENGTH and text.encode() in content),
            None,
        )

    def _redact_secrets(self, children: list[Child]) -> list[Child]:
        """Replace text that contains secrets with a list that alternates between other text and their names."""
        if not self._secrets or not any(isinstance(child, str | bytes) for child in children):
            return children
        names = {secret: name for name, secret in self._secrets.items()}
        pattern = compile_secret_pattern(names)
        bytes_pattern = re.compile(pattern.pattern.encode())

        def split_text(child: Child) -> Child:
            if isinstance(child, str) and len(parts := pattern.split(child)) > 1:
                return [names[part] if index % 2 else part for index, part in enumerate(parts)]
            if isinstance(child, bytes) and len(byte_parts := bytes_pattern.split(child)) > 1:
                return [names[part.decode()] if index % 2 else part for index, part in enumerate(byte_parts)]
            return child

        return list(map(split_text, children))


def _is_singleton(node: Node) -> bool:
    """Such an object is found by its name, so it need not be at the same path in the resumed script."""
    is_empty_tuple = node.kind == "tuple" and not node.items
    return node.kind in ("class", "enum") or is_empty_tuple or (node.kind == "pickle" and callable(node.value))


def _find_secret_entries(graph: ObjectGraph) -> dict[str, str]:
    mappings = ((key, node.items) for key, node in graph.nodes.items() if isinstance(node.value, Mapping))
    entries = ((key, *entry) for key, items in mappings for entry in zip(items[::2], items[1::2], strict=True))
    return {
        f"{key}[{name!r}]": text
        for key, name, text in entries
        if isinstance(text, str) and text and is_secret_name(name)
    }


def save_objects(roots: Mapping[str, object], externals: Mapping[str, object], secrets: Secrets) -> SavedNodes:
    """Save all the contents of ``roots``, for an `ObjectTracker` to restore into roots with the same keys."""
    return ObjectTracker(roots, externals, secrets, is_state=True).save()


def save_value(value: object, externals: Mapping[str, object], secrets: Secrets) -> SavedNodes:
    """Save all contents of ``value``, for `load_value` to create a copy of it."""
    holder: list[object] = []
    tracker = ObjectTracker({"value": holder}, externals, secrets, is_state=True)
    holder.append(value)
    return tracker.save()


def load_value(saved: SavedNodes, externals: Mapping[str, object], secrets: Secrets, *, trusted: bool) -> object:
    return ObjectRestorer(ObjectGraph({}, {}), externals, {}, secrets, trusted=trusted).load_value(saved)

"""Removes secrets from everything that a job writes."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sb3_qext.secret_values import compile_secret_pattern, find_secrets, get_secret_name, is_secret

REDACTED = "<redacted>"

_ENVIRONMENT_REFERENCE = re.compile(r"oc\.env:\s*(\w+)")


class Leaf(NamedTuple):
    """A value in a nested config, with its dotted ``key``. It is stored at ``parent[name]``."""

    key: str
    parent: Any
    name: str | int

    @property
    def value(self) -> Any:
        return self.parent[self.name]


class Redactor:
    """Detects the secrets of a config by their key names, and replaces every occurrence of their values.

    :param config: The resolved config.
    :param source: The config's YAML before resolution, which names the environment variables that it reads.
    """

    def __init__(self, config: Mapping[str, object], source: str = "") -> None:
        variable_names = _ENVIRONMENT_REFERENCE.findall(source)
        self._variables = {name: os.environ[name] for name in variable_names if name in os.environ}
        self.secrets = find_secrets(config) | find_secrets(self._variables)
        # Tracebacks show a string with its escape sequences.
        escaped_secrets = (repr(secret)[1:-1] for secret in self.secrets.values())
        self._pattern = compile_secret_pattern([*self.secrets.values(), *escaped_secrets])

    def redact_text(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text)

    def redact_config(self, config: Mapping[str, object]) -> dict[str, Any]:
        return {key: self._redact_node(value, get_secret_name(key, "")) for key, value in config.items()}

    def find_secret_variables(self, config: Mapping[str, object]) -> dict[str, str]:
        """Return the name of the environment variable that supplies each redacted setting, by dotted key."""
        values = flatten_config(config)
        return {
            leaf.key: variable
            for leaf in list_redacted_leaves(self.redact_config(config))
            for variable, value in self._variables.items()
            if leaf.value.replace(REDACTED, value) == values[leaf.key]
        }

    def _redact_node(self, node: object, secret_name: str) -> object:
        if isinstance(node, Mapping):
            return {key: self._redact_node(value, get_secret_name(key, secret_name)) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self._redact_node(item, secret_name) for item in node]
        if is_secret(node, secret_name):
            return REDACTED
        return self.redact_text(node) if isinstance(node, str) else node


def iterate_leaves(node: Mapping[str, object] | list[object] | tuple[object, ...], prefix: str = "") -> Iterator[Leaf]:
    for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(value, Mapping | list | tuple) and value:
            yield from iterate_leaves(value, f"{prefix}{name}.")
        else:
            yield Leaf(f"{prefix}{name}", node, name)


def flatten_config(config: Mapping[str, object]) -> dict[str, object]:
    return {leaf.key: leaf.value for leaf in iterate_leaves(config)}


def list_redacted_leaves(config: Mapping[str, object]) -> list[Leaf]:
    return [leaf for leaf in iterate_leaves(config) if isinstance(leaf.value, str) and REDACTED in leaf.value]

"""Detects the settings that were assigned, or edited in place, after an agent was built."""

from collections.abc import Collection, Mapping
from operator import itemgetter


class SettingsSnapshot:
    """The values that an agent last applied. A comparison takes about a microsecond.

    :param container_names: The settings whose dicts and lists are copied, so that an edit in place is detected.
    """

    def __init__(
        self, attributes: Mapping[str, object], names: Collection[str], container_names: Collection[str]
    ) -> None:
        self._names = sorted(attributes.keys() & names)
        self._get_values = itemgetter(*self._names)
        self._values = tuple(
            copy_containers(attributes[name]) if name in container_names else attributes[name] for name in self._names
        )

    def find_changes(self, attributes: Mapping[str, object]) -> dict[str, object]:
        """Return the previous value of each setting that has changed."""
        values = self._get_values(attributes)
        if _are_equal(values, self._values):
            return {}
        return {
            name: previous
            for name, value, previous in zip(self._names, values, self._values, strict=True)
            if not _are_equal(value, previous)
        }


def copy_containers(value: object) -> object:
    """Copy nested dicts and lists, but not the other objects in them."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return list(map(copy_containers, value)) if type(value) is list else value


def _are_equal(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    # Two different arrays, tensors or data frames have no truth value.
    except ValueError, RuntimeError:
        return False

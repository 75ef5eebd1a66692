"""Matches the names in command-line options to the variants and tasks of a report."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from sb3_qext.experiments.errors import UsageError

_MAX_LISTED_NAMES = 20


def matches_pattern(pattern: str, names: Iterable[str]) -> bool:
    """Whether a name equals ``pattern`` or matches it as a glob. A name may itself contain ``[`` or ``*``."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def build_unknown_name_error(option: str, value: str, noun: str, names: Iterable[str]) -> UsageError:
    """:param noun: What ``names`` are, such as "variant"."""
    names = list(dict.fromkeys(names))
    close_matches = get_close_matches(value, names, n=1)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    choices = ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    return UsageError(f"{option} {value!r} matches no {noun}.{suggestion} The choices are: {choices or 'none'}.")


def parse_labels(assignments: Iterable[str], names: Collection[str]) -> dict[str, str]:
    """Return a distinct label for each of ``names``, from ``NAME=TEXT`` options. The default is the name itself."""
    labels = {name: name for name in names}
    for assignment in assignments:
        if "=" not in assignment:
            raise UsageError(f"--label expects VARIANT=TEXT, got {assignment!r}.")
        # Both the name and the text may contain "=".
        name = max((name for name in names if assignment.startswith(f"{name}=")), key=len, default=None)
        if name is None:
            raise build_unknown_name_error("--label", assignment.rpartition("=")[0], "variant or task", names)
        labels[name] = assignment[len(name) + 1 :].strip()
        if not labels[name]:
            raise UsageError(f"--label {assignment!r} has no text after '='.")
    name_by_label: dict[str, str] = {}
    for name, label in labels.items():
        if (other_name := name_by_label.setdefault(label, name)) != name:
            raise UsageError(f"--label gives {other_name!r} and {name!r} the same text, {label!r}. Labels must differ.")
    return labels

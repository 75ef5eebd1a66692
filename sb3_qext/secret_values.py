"""Detects secrets by the names of their keys."""

import re
from collections.abc import Iterable, Iterator, Mapping

# A shorter secret often occurs as a substring of unrelated words.
MIN_SUBSTRING_SECRET_LENGTH = 6

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|private|secret|license|licence)_?key|(?:auth|access)?token|secrets?|passw(?:or)?d"
    r"|passphrase|credentials?|authorization|auth|cookies?)(?:_|$)"
)
_PASSWORD = re.compile(r"(passw(or)?d|passphrase)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_URL_PARAMETER = re.compile(r"[?&;]([\w-]+)=([^&;\s]+)")


def is_secret_name(name: object) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    return _SECRET_NAME.search(snake_case) is not None


def get_secret_name(key: object, parent_name: str) -> str:
    """Return the innermost secret name among ``key`` and its parents, or "" if there is none."""
    return str(key) if is_secret_name(key) else parent_name


def is_secret(value: object, name: str) -> bool:
    """A small number is a setting, such as ``secret_length=4`` or ``pad_token=0``, unless it is a password."""
    if not name or value is None or isinstance(value, bool | float):
        return False
    return (
        not isinstance(value, int)
        or len(str(value)) >= MIN_SUBSTRING_SECRET_LENGTH
        or _PASSWORD.search(name) is not None
    )


def compile_secret_pattern(secrets: Iterable[str]) -> re.Pattern[str]:
    """The only group matches a secret: a long one anywhere, a short one between word boundaries."""
    patterns = [
        re.escape(secret) if len(secret) >= MIN_SUBSTRING_SECRET_LENGTH else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(secrets, key=len, reverse=True)
    ]
    return re.compile(f"({'|'.join(patterns) or '(?!)'})")


def find_secrets(node: object) -> dict[str, str]:
    """Return the secrets in nested mappings and lists, by dotted path."""
    return {path: secret for path, secret in _iterate_secrets(node, "", secret_name="") if secret}


def _iterate_secrets(node: object, path: str, *, secret_name: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _iterate_secrets(
                value, f"{path}.{key}".lstrip("."), secret_name=get_secret_name(key, secret_name)
            )
    elif isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from _iterate_secrets(item, f"{path}.{index}", secret_name=secret_name)
    elif is_secret(node, secret_name):
        yield path, str(node)
    elif isinstance(node, str):
        matches = _URL_PASSWORD.findall(node)
        matches += [value for name, value in _URL_PARAMETER.findall(node) if name == "key" or is_secret_name(name)]
        yield from ((f"{path}#{index}", value) for index, value in enumerate(matches))

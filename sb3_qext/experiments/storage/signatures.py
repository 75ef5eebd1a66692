"""Signs the files that this user's runs write, to distinguish them from files received from someone else.

A signature is an HMAC under a random key that is stored outside every run directory. It remains valid when the run is
moved or copied, and becomes invalid when the file is modified.
"""

import hashlib
import hmac
import os
import secrets
import warnings
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_config_path

KEY_FILE_VARIABLE = "SB3_QEXT_KEY_FILE"
_KEY_BYTES = 32


def create_signature(content: bytes) -> str:
    """Return "" with a warning if the key cannot be stored, for example in a read-only home directory."""
    key_file = _get_key_file()
    try:
        return hmac.digest(_read_key(key_file) or _create_key(key_file), content, hashlib.sha256).hex()
    except OSError as error:
        warnings.warn(
            f"Cannot create the signing key {key_file}: {error.strerror}. `eval`, `export` and `resume` will need "
            f"--trusted for this run if it uses your own classes. Set {KEY_FILE_VARIABLE} to a writable path.",
            stacklevel=1,
        )
        return ""


def verify_signature(content: bytes, signature: object) -> bool:
    key = _read_key(_get_key_file())
    if key is None or not isinstance(signature, str):
        return False
    return hmac.compare_digest(hmac.digest(key, content, hashlib.sha256).hex().encode(), signature.encode())


def _get_key_file() -> Path:
    default = user_config_path("sb3-qext", appauthor=False) / "signing.key"
    return Path(os.environ.get(KEY_FILE_VARIABLE) or default).expanduser()


def _read_key(key_file: Path) -> bytes | None:
    with suppress(OSError):
        if len(key := key_file.read_bytes()) >= _KEY_BYTES:
            return key
    return None


def _create_key(key_file: Path) -> bytes:
    key_file.parent.mkdir(parents=True, exist_ok=True)
    # The jobs of a sweep may all create it at the same time.
    with FileLock(f"{key_file}.lock"):
        if (key := _read_key(key_file)) is None:
            key = secrets.token_bytes(_KEY_BYTES)
            key_file.touch(mode=0o600)
            key_file.write_bytes(key)
    return key

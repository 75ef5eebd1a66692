"""Errors that the command prints as a single message, without a traceback. Their text contains no secrets."""

import sysconfig
import traceback
from pathlib import Path

from sb3_qext.extras import find_install_hint

_LIBRARY_DIRECTORIES = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))


class CommandError(Exception):
    """Terminates the command with this message and a non-zero exit code."""


class UsageError(CommandError):
    """The arguments or settings are invalid. No job was started."""


class JobFailedError(CommandError):
    """Training started and did not finish."""


class DirectoryLockedError(UsageError):
    """Another process holds the lock of the run or sweep directory."""


class WorkerCrashError(JobFailedError):
    """The worker process exited without returning a result, for example after an out-of-memory kill."""


class EnvSubprocessError(Exception):
    """An env raised or exited in its subprocess. The message describes that error and is not yet redacted."""


def describe_error(error: BaseException) -> str:
    """Return the type and message of ``error``, and its location in the user's code. The caller must redact it."""
    if isinstance(error, CommandError | EnvSubprocessError):
        return str(error)
    if hint := find_install_hint(error):
        return hint
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if is_user_file(Path(frame.filename))]
    description = type(error).__name__ + (f": {describe_trust_option(str(error))}" if str(error) else "")
    # Without a message, even a location in a library is informative.
    if locations := user_frames or ([] if str(error) else frames):
        frame = locations[-1]
        description += f" ({Path(frame.filename).name}:{frame.lineno} in {frame.name})"
    return description


def describe_trust_option(message: str) -> str:
    """Add the command-line equivalent to a ``message`` of the library that recommends ``trusted=True``."""
    return f"{message} On the command line, that is --trusted." if "trusted=True" in message else message


def is_user_file(path: Path) -> bool:
    """Whether ``path`` is Python source outside ``sb3_qext``, the standard library and the installed packages."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.suffix == ".py" and not is_installed and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))

"""Console output that works in every encoding and shell."""

import io
import logging
import re
import shlex
import sys
from pathlib import Path


def escape_unencodable_output() -> None:
    """Redirected stdout has a legacy code page on Windows, in which printing a path can raise an encoding error."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "win32":
        # W&B writes debug.log in that code page too, and logging would print a traceback for each such line.
        logging.raiseExceptions = False


def quote_argument(argument: str | Path) -> str:
    """Quote ``argument`` for a command that the user will paste. cmd.exe does not recognize single quotes."""
    if sys.platform != "win32":
        return shlex.quote(str(argument))
    # Not list2cmdline, which leaves shell operators such as "&" unquoted.
    return str(argument) if re.fullmatch(r"[\w\\/:.-]+", str(argument)) else f'"{argument}"'

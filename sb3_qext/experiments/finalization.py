"""Ends a process that this package started without finalizing torch's modules, which takes about two seconds."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast


@contextmanager
def skip_finalization_on_success() -> Iterator[None]:
    """Wrap a process's entry point. If it returns with no file open for writing, the exit handlers end the process."""
    can_skip = False

    def exit_process() -> None:
        if can_skip:
            logging.shutdown()
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(0)

    # Registered first, so it runs after the exit handlers of W&B, torch and the user's code.
    atexit.register(exit_process)
    yield
    # An env may have left a file open with buffered data, which only finalization would write. Frozen objects, which
    # are the libraries', are not listed.
    can_skip = not any(map(_is_open_for_writing, gc.get_objects()))


def _is_open_for_writing(instance: object) -> bool:
    if type(instance) not in (io.BufferedWriter, io.BufferedRandom):
        return False
    file = cast(io.BufferedWriter, instance)
    # A detached file raises ValueError.
    with suppress(ValueError):
        return not file.closed and file.fileno() > 2
    return False

"""Finds the directory that holds a run's own modules and data files, also after the project was copied or moved."""

import os
import re
import sys
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

from sb3_qext.experiments.config.redaction import flatten_config
from sb3_qext.experiments.config.settings import is_operational_setting

_MODULE_PREFIX = re.compile(r"([\w.]+)[.:]")


def find_project_directory(run_directory: Path, config: Mapping[str, object], recorded_directory: str | None) -> Path:
    """Return the directory that contains the most of the modules and relative paths in ``config``.

    Ties go to the nearest ancestor of ``run_directory``, then to the working directory, then to ``recorded_directory``.

    :param recorded_directory: Where ``train`` was run. It is the result if no directory contains any, and it exists.
    """
    fallback = Path(recorded_directory) if recorded_directory and os.path.isdir(recorded_directory) else Path.cwd()  # noqa: PTH112
    paths = _list_referenced_paths(config)
    # Unlike Path.absolute, abspath removes "..", which would list the working directory as an ancestor.
    candidates = [*Path(os.path.abspath(run_directory)).parents, Path.cwd(), fallback]  # noqa: PTH100
    match_counts = {directory: sum((directory / path).exists() for path in paths) for directory in candidates}
    best = max(match_counts, key=match_counts.__getitem__)
    return best if match_counts[best] else fallback


def add_import_directory(directory: str | Path) -> None:
    """Installed packages keep their priority. The working directory, which ``python -m`` adds, does not."""
    if str(directory) not in sys.path:
        working_directory = str(Path.cwd())
        index = sys.path.index(working_directory) if working_directory in sys.path else len(sys.path)
        sys.path.insert(index, str(directory))


def _list_referenced_paths(config: Mapping[str, object]) -> set[str]:
    paths = set()
    for key, value in flatten_config(config).items():
        if not isinstance(value, str) or is_operational_setting(key):
            continue
        if (match := _MODULE_PREFIX.match(value)) and not value.startswith(("sb3_qext.", ".")):
            for module_path in accumulate(match[1].split("."), "{}/{}".format):
                paths |= {f"{module_path}.py", f"{module_path}/__init__.py"}
        # A bare word such as "data" or "tmp" names some unrelated directory too often.
        if re.search(r"\w[./\\]\w", value) and not Path(value).is_absolute():
            paths.add(value)
    return paths

"""Hashes the user's modules that a config names, and those that they import, without importing any of them."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sb3_qext.experiments.config.redaction import flatten_config
from sb3_qext.experiments.config.settings import is_operational_setting
from sb3_qext.experiments.errors import is_user_file

_LIBRARIES = {"sb3_qext", "stable_baselines3", "sb3_contrib", "gymnasium", "ale_py", "torch", "sklearn", "hydra"}
_IMPORT_PATH = re.compile(r"([^\W\d][\w.]*)[.:][\w/.-]+")
# As in `gym.register(entry_point="module:Class")`.
_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):\w+")
_TARGET_KEY = re.compile(r".*\._target_|env\.id|env\.wrappers\.\d+")
_DIGEST_LENGTH = 16


def compute_code_hashes(config: Mapping[str, object]) -> dict[str, str]:
    """Return a hash for each module name. Comments and formatting do not affect it.

    An installed package is included only if it contains the agent, the env, a wrapper or another ``_target_``.
    """
    pending_names, target_packages = [], set()
    for key, value in flatten_config(config).items():
        if isinstance(value, str) and not is_operational_setting(key) and (match := _IMPORT_PATH.fullmatch(value)):
            pending_names.append(match[1])
            if _TARGET_KEY.fullmatch(key):
                target_packages.add(match[1].partition(".")[0])
    hashes = {}
    while pending_names:
        for name, file in _find_source_files(pending_names.pop()):
            if name in hashes or not (is_user_file(file) or name.partition(".")[0] in target_packages):
                continue
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            hashes[name], imported_names = _analyze_source(file.read_bytes(), package)
            pending_names += imported_names
    return dict(sorted(hashes.items()))


def merge_code_hashes(previous: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """Return the hashes of a resumed run. A module that was edited in between has both, joined by ``+``."""
    merged = {**current, **previous}
    for name, digest in current.items():
        if not merged[name].endswith(digest):
            merged[name] += f"+{digest}"
    return merged


def _find_source_files(dotted_name: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each module along ``dotted_name``, which may end in attribute names."""
    name, *child_names = dotted_name.split(".")
    if name in _LIBRARIES or name in sys.stdlib_module_names or name == "__main__":
        return
    # For a top-level name, `find_spec` imports nothing.
    if (spec := find_spec(name)) is None:
        return
    if spec.origin and spec.origin.endswith(".py"):
        yield name, Path(spec.origin)
    directories = list(map(Path, spec.submodule_search_locations or ()))
    for child_name in child_names:
        name += f".{child_name}"
        directories = [directory / child_name for directory in directories]
        candidates = (file for path in directories for file in (path / "__init__.py", path.with_suffix(".py")))
        if file := next(filter(Path.is_file, candidates), None):
            yield name, file


@lru_cache(maxsize=1024)
def _analyze_source(source: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return a module's hash and imports. Cached, because every job of a sweep names the same modules."""
    tree = _parse_source(source)
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:_DIGEST_LENGTH]
    return digest, tuple(_list_imports(tree, package))


def _parse_source(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        # The run need not import every module that an import statement names. Hash this one's text.
        return ast.Module([ast.Expr(ast.Constant(source))], [])


def _list_imports(tree: ast.Module, package: str) -> list[str]:
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                if level <= (package.count(".") + 1 if package else 0):
                    module_name = resolve_name("." * level + (module or ""), package)
                    names += [f"{module_name}.{alias.name}" for alias in aliases]
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                names.append(entry_point[1].strip("."))
    return names

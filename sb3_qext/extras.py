"""Finds the extra of sb3-qext that installs a missing optional package."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_BY_MODULE = {
    "Box2D": "box2d",
    "ale_py": "atari",
    "h5py": "minari",
    "imageio": "video",
    "imageio_ffmpeg": "video",
    "minari": "minari",
    "minatar": "minatar",
    "mujoco": "mujoco",
    "onnx": "onnx",
    "onnx_ir": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "optuna": "optuna",
    "rl_zoo3": "zoo",
    "sb3_contrib": "contrib",
    "skl2onnx": "onnx-sklearn",
    "sklearn": "sklearn",
    "submitit": "slurm",
}
# ale-py, h5py and onnxruntime have no wheels for Python 3.15.
_PYTHON_314_EXTRAS = {"atari", "minari", "onnx", "onnx-sklearn"}


def format_install_hint(module_name: str) -> str | None:
    """Return a message that names the extra for ``module_name``, or None if no extra installs that module."""
    if (extra := _EXTRA_BY_MODULE.get(package := module_name.partition(".")[0])) is None:
        return None
    requirement = ", which needs Python 3.14" * (extra in _PYTHON_314_EXTRAS)
    return f'{package} is not installed. It is in the `{extra}` extra{requirement}: pip install "sb3-qext[{extra}]".'


def find_install_hint(error: BaseException | None) -> str | None:
    """Return the install hint for the missing module that caused ``error``, at any depth of its exception chain."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and (hint := format_install_hint(error.name or "")):
            return hint
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def require_extra() -> Iterator[None]:
    """Wrap the import of an optional package, so that its ``ModuleNotFoundError`` names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if hint := find_install_hint(error):
            raise ModuleNotFoundError(hint, name=error.name) from error
        raise

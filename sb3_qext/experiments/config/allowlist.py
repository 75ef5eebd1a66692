"""Decides which settings of a run from another user are safe: they name only known classes, and no file to write.

Everything else is rejected, including any string that could be an import path. The checks import only the modules
listed here, and call nothing.
"""

import importlib
import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any

# By module: the base classes whose subclasses a setting may name.
type ClassAllowlist = Mapping[str, tuple[str, ...]]

_ALGORITHM = "stable_baselines3.common.base_class:BaseAlgorithm"
_VEC_ENV = "stable_baselines3.common.vec_env:VecEnv"
_MODULE, _OPTIMIZER, _WRAPPER = "torch.nn:Module", "torch.optim:Optimizer", "gymnasium:Wrapper"

_AGENTS: ClassAllowlist = dict.fromkeys(("sb3_qext", "stable_baselines3", "sb3_contrib"), (_ALGORITHM,))
_ENVS: ClassAllowlist = {"sb3_qext": ("gymnasium:Env", _VEC_ENV)}
_WRAPPERS: ClassAllowlist = {
    "sb3_qext": (_WRAPPER,),
    "gymnasium.wrappers": (_WRAPPER,),
    "stable_baselines3.common.atari_wrappers": (_WRAPPER,),
    "stable_baselines3.common.vec_env": ("stable_baselines3.common.vec_env:VecEnvWrapper",),
}
_FILE_WRITING_WRAPPERS = {"RecordVideo", "VecVideoRecorder", "VecMonitor"}
# Classes that are passed to the agent as arguments.
_ARGUMENT_CLASSES: ClassAllowlist = {
    "sb3_qext": (_MODULE, "stable_baselines3.common.buffers:BaseBuffer"),
    "sb3_qext.experiments.baird_policy": (_MODULE,),
    "stable_baselines3.common.torch_layers": (_MODULE,),
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like": (_OPTIMIZER,),
    "torch.nn": (_MODULE,),
    "torch.optim": (_OPTIMIZER,),
}
# Classes that are instantiated, and passed to the agent as objects.
_ARGUMENT_OBJECTS: ClassAllowlist = {
    "stable_baselines3.common.noise": ("stable_baselines3.common.noise:ActionNoise",),
    "stable_baselines3.common.utils": ("stable_baselines3.common.utils:LinearSchedule",),
    **{
        f"sklearn.{name}": ("sklearn.base:RegressorMixin",)
        for name in ("ensemble", "linear_model", "neighbors", "neural_network", "svm", "tree")
    },
}
_ENV_ID_MODULES = {"ale_py", "sb3_qext.envs.counterexamples"}
# Without a dot, a colon or a slash, text is neither an import path nor the path of a file with a suffix.
_PLAIN_TEXT = re.compile(r"[\w ,+<>-]*|(cuda|mps|xpu):\d+")
_DATASET = re.compile(r"random|.*\.npz")


def find_unsafe_settings(config: Mapping[str, Any]) -> dict[str, object]:
    """Return the values of ``config`` that the allowlist does not cover, by dotted key."""
    return dict(_check_config(config))


def _check_config(config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    algo, env = dict(config["algo"]), dict(config["env"])
    if not _is_allowed_class(target := algo.pop("_target_"), _AGENTS):
        yield "algo._target_", target
    for group, arguments in (("algo", algo), ("recipe", config["recipe"])):
        for name, value in arguments.items():
            if name == "tensorboard_log" and value is not None:
                yield f"{group}.{name}", value
            elif name != "dataset":
                yield from _check_value(f"{group}.{name}", value)
            # A Minari dataset names the entry point of its env.
            elif not (isinstance(value, str) and _DATASET.fullmatch(value)):
                yield f"{group}.{name}", value
    if (target := env.pop("_target_")) is not None and not _is_allowed_class(target, _ENVS):
        yield "env._target_", target
    if (env_id := env.pop("id")) is not None and not _is_allowed_env_id(env_id):
        yield "env.id", env_id
    for index, wrapper in enumerate(env.pop("wrappers")):
        arguments = dict(wrapper) if isinstance(wrapper, Mapping) else {"_target_": wrapper}
        target = arguments.pop("_target_", None)
        if not _is_allowed_class(target, _WRAPPERS) or target.rpartition(".")[2] in _FILE_WRITING_WRAPPERS:
            yield f"env.wrappers.{index}", target
        yield from _check_value(f"env.wrappers.{index}", arguments)
    yield from _check_value("env", env)
    yield from _check_value("eval", config["eval"])


def _check_value(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        arguments = dict(value)
        if arguments.keys() == {"_target_", "path"} and arguments["_target_"] == "hydra.utils.get_class":
            if not _is_allowed_class(arguments["path"], _ARGUMENT_CLASSES):
                yield f"{key}.path", arguments["path"]
            return
        if "_target_" in arguments and not _is_allowed_class(target := arguments.pop("_target_"), _ARGUMENT_OBJECTS):
            yield f"{key}._target_", target
        for name, item in arguments.items():
            yield from _check_value(f"{key}.{name}", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _check_value(f"{key}.{index}", item)
    elif isinstance(value, str):
        # The agents import the value of an argument such as `optimizer_class`, even if it has no dot.
        is_plain = _PLAIN_TEXT.fullmatch(value) and not key.endswith(("_class", "_fn"))
        if not (is_plain or _is_allowed_class(value, _ARGUMENT_CLASSES)):
            yield key, value
    elif not isinstance(value, bool | int | float | None):
        yield key, value


def _is_allowed_env_id(env_id: object) -> bool:
    """``gym.make`` imports the module before a colon."""
    if not isinstance(env_id, str):
        return False
    module_name, colon, _ = env_id.rpartition(":")
    return not colon or module_name in _ENV_ID_MODULES


def _is_allowed_class(path: object, allowlist: ClassAllowlist) -> bool:
    if not isinstance(path, str):
        return False
    module_name, _, name = path.rpartition(".")
    if module_name not in allowlist or name.startswith("_"):
        return False
    try:
        candidate = getattr(importlib.import_module(module_name), name, None)
    except ModuleNotFoundError:
        # The optional package is not installed, so nothing can run. Building the job names the missing extra.
        return module_name.startswith(("sb3_contrib", "sklearn."))
    base_classes = tuple(map(pkgutil.resolve_name, allowlist[module_name]))
    return isinstance(candidate, type) and issubclass(candidate, base_classes)

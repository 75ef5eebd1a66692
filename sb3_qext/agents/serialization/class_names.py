"""Names of classes in files, and the rule for which of them an untrusted file may use."""

import gc
import importlib
import sys
from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers, noise, policies, torch_layers, type_aliases, utils
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from sb3_qext.envs.observation_masks import ObservationMask
from sb3_qext.learning.distributions import ReturnDistribution
from sb3_qext.networks.config import NetworkConfig
from sb3_qext.networks.maximizers import Maximizer

_PACKAGE = "sb3_qext"

EXPECTED_BASES: dict[str, type] = {
    "policy": policies.BasePolicy,
    "policy_class": policies.BasePolicy,
    "features_extractor_class": torch_layers.BaseFeaturesExtractor,
    "features_extractor_kwargs": th.nn.Module,
    "features_extractor": th.nn.Module,
    "activation_fn": th.nn.Module,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": buffers.ReplayBuffer,
    "replay_buffer": buffers.ReplayBuffer,
    "action_noise": noise.ActionNoise,
    "observation_space": spaces.Space,
    "action_space": spaces.Space,
    "distribution": ReturnDistribution,
    "maximizer": Maximizer,
    "vec_normalize": VecNormalize,
}
"""The base class that each argument expects. An imported subclass of it needs no ``trusted=True``."""

# Subclasses of these are known types if a module with one of the prefixes defines them.
_KNOWN_BASES: dict[type, tuple[str, ...]] = {
    th.nn.Module: ("torch.nn.modules.", "stable_baselines3.", f"{_PACKAGE}."),
    th.optim.Optimizer: ("torch.optim.",),
    buffers.ReplayBuffer: ("stable_baselines3.", f"{_PACKAGE}."),
    noise.ActionNoise: ("stable_baselines3.",),
    spaces.Space: ("gymnasium.spaces.",),
    Maximizer: (f"{_PACKAGE}.",),
    np.number: ("numpy",),
}
_known_classes: dict[str, type] = {}


def get_qualified_name(value: object) -> str:
    """Return ``"module:name"`` for a class or function. sb3_qext's classes omit the module, so they can move."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", type(value).__qualname__)
    return name if str(module).startswith(f"{_PACKAGE}.") else f"{module}:{name}"


def register_known_class[Class: type](cls: Class) -> Class:
    """Let every file build ``cls``. Neither creating it nor setting its attributes may have a side effect."""
    _known_classes[get_qualified_name(cls)] = cls
    return cls


for _cls in (
    *(
        bool,
        int,
        float,
        list,
        dict,
        set,
        np.bool_,
        ObservationMask,
        RunningMeanStd,
        VecNormalize,
        GoalSelectionStrategy,
    ),
    NetworkConfig,
    *(utils.ConstantSchedule, utils.FloatSchedule, utils.LinearSchedule),
    *(type_aliases.TrainFreq, type_aliases.TrainFrequencyUnit),
):
    register_known_class(_cls)


def find_allowed_class(name: str, expected_base: type | None = None) -> type | None:
    """Return the known type of this name, or else the imported subclass of ``expected_base``. Nothing is imported."""
    if name in _known_classes:
        return _known_classes[name]
    if ":" not in name:
        candidates = (cls for base in _KNOWN_BASES for cls in _iterate_subclasses(base) if cls.__name__ == name)
        return next((cls for cls in candidates if get_qualified_name(cls) == name), None)
    cls = _get_imported_object(name)
    if cls is None and expected_base is not None:
        cls = find_subclass(name, expected_base)
    if not isinstance(cls, type):
        return None
    if any(issubclass(cls, base) and cls.__module__.startswith(prefixes) for base, prefixes in _KNOWN_BASES.items()):
        return cls
    # Torch's other modules compile or load code from their attributes: GraphModule, ScriptModule and the like.
    is_expected = expected_base is not None and issubclass(cls, expected_base)
    return cls if is_expected and not cls.__module__.startswith("torch.") else None


def find_subclass(name: str, base: type) -> type | None:
    """Return the imported subclass of ``base`` with this name, unless it is missing or ambiguous.

    This also finds a class that is local to a function, and one that was in ``__main__`` when it was saved.
    """
    if isinstance(cls := _get_imported_object(name), type) and issubclass(cls, base):
        return cls
    if _count_subclasses(name, base) > 1:
        # An earlier definition stays a subclass until it is collected.
        gc.collect()
    matches = {cls for cls in _iterate_subclasses(base) if has_name(cls, name)}
    if len(matches) > 1 and "<locals>" not in name:
        matches = {cls for cls in matches if "<locals>" not in cls.__qualname__}
    return matches.pop() if len(matches) == 1 else None


def has_name(cls: type, name: str) -> bool:
    return name in (get_qualified_name(cls), f"{cls.__module__}:{cls.__name__}", f"__main__:{cls.__name__}")


def _count_subclasses(name: str, base: type) -> int:
    return len({cls for cls in _iterate_subclasses(base) if has_name(cls, name)})


def _iterate_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        yield from _iterate_subclasses(subclass)


def _get_imported_object(name: str) -> object:
    """Read only ``__dict__``, since a module's ``__getattr__`` can import others."""
    module, _, path = name.partition(":")
    value: object = sys.modules.get(module)
    for attribute in path.split("."):
        namespace: Mapping[str, object] = getattr(value, "__dict__", {})
        value = namespace.get(attribute)
    return value


def convert_dotted_path(path: str) -> str:
    """Return the qualified name for a path such as ``"torch.nn.ReLU"``, which arguments accept in place of a class."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return name if module == _PACKAGE else f"{module}:{name}"


def import_object(name: str) -> object:
    """Import the class or function of this name, which runs its module. Return None if it does not exist."""
    module, _, path = name.rpartition(":")
    try:
        return reduce(getattr, path.split("."), importlib.import_module(module or _PACKAGE))
    except ImportError, AttributeError:
        return None

"""The batch types that the packages exchange, and conversions between arrays and tensors."""

from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

_CPU = th.device("cpu")
Observations = np.ndarray | dict[str, np.ndarray]

# SB3 annotates observations with several unions of an array, a dict and a tuple, of which the space selects one at run
# time. The functions that preserve this structure therefore have to take and return `Any`.
type ArrayTree = Any
# As in torch, the value types depend on the key.
type StateDict = dict[str, Any]


class Batch(NamedTuple):
    """Transitions of one or more steps, with one row per sample."""

    observations: PyTorchObs
    actions: th.Tensor
    """``[batch, action dimensions]``."""
    rewards: th.Tensor
    """``[batch]``: the discounted sum over the window."""
    discounts: th.Tensor
    """``[batch]``: γ to the power of the window length, or 0 at a termination."""
    next_observations: PyTorchObs
    weights: th.Tensor | None = None
    """``[batch]``: importance weights, if sampling was not uniform."""
    masks: th.Tensor | None = None
    """``[batch, choices]``: the legal actions, if the env has action masks."""
    next_masks: th.Tensor | None = None


def map_observations(function: Callable[..., object], observations: ArrayTree) -> ArrayTree:
    """Apply ``function`` to an array, or to each entry of a Dict observation."""
    if isinstance(observations, dict):
        return {key: function(entry) for key, entry in observations.items()}
    return function(observations)


def copy_arrays(observations: ArrayTree) -> ArrayTree:
    """Copy an array, or a dict or tuple of arrays."""
    if isinstance(observations, tuple):
        return tuple(map(np.array, observations))
    return map_observations(np.array, observations)


def get_batch_size(observations: Sized | Mapping[str, Sized]) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def concatenate_observations(batches: Sequence[ArrayTree]) -> Observations:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def get_tensor_converter(observations: Observations, device: th.device) -> Callable[[ArrayTree], ArrayTree]:
    """Return `to_tensors` for ``device``, or the faster ``torch.from_numpy`` if it can convert ``observations``."""
    return th.from_numpy if type(observations) is np.ndarray and device == _CPU else partial(to_tensors, device=device)


def to_tensors(arrays: ArrayTree, device: th.device) -> ArrayTree:
    """Convert an array, or a dict or tuple of arrays. On the CPU, the tensors share the arrays' memory."""
    if isinstance(arrays, np.ndarray):
        return th.from_numpy(arrays) if device == _CPU else th.from_numpy(narrow_floats(arrays, device)).to(device)
    if isinstance(arrays, dict):
        return {key: to_tensors(array, device) for key, array in arrays.items()}
    return tuple(to_tensors(entry, device) for entry in arrays)


@cache
def supports_float64(device: th.device) -> bool:
    # The devices that are traced are not probed, since the trace would record the probe.
    if device.type in ("cpu", "cuda"):
        return True
    try:
        th.zeros(1, dtype=th.float64, device=device)
    except TypeError:
        return False
    return True


def narrow_floats(arrays: ArrayTree, device: th.device) -> ArrayTree:
    """Convert an array, or each array of a dict, from float64 to float32 if ``device`` has no float64."""
    if supports_float64(device):
        return arrays
    return map_observations(lambda array: np.float32(array) if np.asarray(array).dtype == np.float64 else array, arrays)

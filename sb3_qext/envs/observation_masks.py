"""Action masks that are an entry of a Dict observation, as in PettingZoo, or of the info, as in Gymnasium's Taxi."""

import itertools
import math
import warnings
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, is_vecenv_wrapped

from sb3_qext.choices import Choices
from sb3_qext.envs.nested import SEPARATOR
from sb3_qext.tensors import ArrayTree

_DEFAULT_KEYS = ("action_mask", "action_masks")


class ObservationMask:
    """Reads the masks ``[batch, width]`` from one observation or a batch, of arrays or of tensors.

    :param key: The entry, or the path of a Tuple that has one entry for each dimension of the action.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, key: str) -> None:
        choices = Choices(action_space)
        self.sizes, self.width = _get_entry_sizes(observation_space, key), choices.width
        self._bounds = list(itertools.pairwise([*choices.offsets.tolist(), choices.width]))
        size = sum(self.sizes.values())
        if size != self.width and not (len(self.sizes) == 1 and size % self.width == 0):
            raise ValueError(
                f"`action_mask_key={key!r}` must name an entry of a Dict observation with {self.width} flags, one for "
                f"each choice of {action_space}, and the observations are {observation_space}."
            )

    def read(self, observations: ArrayTree) -> ArrayTree:
        """A dimension without a legal choice allows all: envs report such a mask where they ignore the action."""
        array_module: ModuleType = th if isinstance(observations[next(iter(self.sizes))], th.Tensor) else np
        entries = [array_module.reshape(observations[key], (-1, size)) for key, size in self.sizes.items()]
        # The last frame of a stack is the current one. VecNormalize maps 1 to a positive value, and 0 never.
        masks = array_module.concatenate(entries, axis=1)[:, -self.width :] > 0
        dimensions = [masks[:, start:stop] for start, stop in self._bounds]
        return array_module.concatenate([mask | ~mask.any(axis=1, keepdims=True) for mask in dimensions], axis=1)

    def get_masks(self, observations: ArrayTree) -> np.ndarray:
        """This and `process_step` implement the interface of `MaskTracker`."""
        return self.read(observations)

    def process_step(self, observations: ArrayTree, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        masks = self.read(observations)
        for index in np.flatnonzero(dones):
            if (terminal_observation := infos[index].get("terminal_observation")) is not None:
                masks[index] = self.read(terminal_observation)[0]
        return masks


def find_mask_key(observation_space: spaces.Space, action_space: spaces.Space, env: VecEnv | None) -> str | None:
    """Return the path of the entry named ``action_mask`` or ``action_masks``, at any depth, if there is one."""
    paths = observation_space.keys() if isinstance(observation_space, spaces.Dict) else ()
    keys = {
        SEPARATOR.join(names[: index + 1])
        for names in (str(path).split(SEPARATOR) for path in paths)
        for index, name in enumerate(names)
        if name in _DEFAULT_KEYS
    }
    if not keys:
        return None
    key, *other_keys = sorted(keys)
    size, width = sum(_get_entry_sizes(observation_space, key).values()), Choices(action_space).width
    if not other_keys and (size == width or (size % width == 0 and env is not None and _has_frame_stack(env))):
        return key
    warnings.warn(
        f"Expected one mask of {width} flags for {action_space}, and the observation has {sorted(keys)} with {size}, "
        "so actions are not masked. Pass the mask's key as `action_mask_key`, or `action_mask_key=None`.",
        stacklevel=2,
    )
    return None


def _get_entry_sizes(space: spaces.Space, key: str) -> dict[str, int]:
    entries = space.items() if isinstance(space, spaces.Dict) else ()
    sizes = {
        path: math.prod(subspace.shape or ())
        for path, subspace in entries
        if path == key or str(path).startswith(key + SEPARATOR)
    }
    # Shorter paths first, so that index 10 of a Tuple follows index 9.
    return dict(sorted(sizes.items(), key=lambda entry: (len(entry[0]), entry[0])))


def _has_frame_stack(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, VecFrameStack) or all(env.env_is_wrapped(gym.wrappers.FrameStackObservation))


class ActionMaskFromInfo(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives an env that reports its action mask in ``info[key]`` an ``action_masks()`` method, which the agents use."""

    def __init__(self, env: gym.Env, key: str = "action_mask") -> None:
        gym.utils.RecordConstructorArgs.__init__(self, key=key)
        super().__init__(env)
        self._key = key
        self._mask: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._store_mask(info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            self._store_mask(info)
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        if self._mask is None:
            raise gym.error.ResetNeeded("Call `env.reset()` before `env.action_masks()`.")
        return self._mask

    def _store_mask(self, info: dict[str, Any]) -> None:
        if self._key not in info:
            raise ValueError(f"Expected the action mask in `info[{self._key!r}]`, and `info` has {list(info)}.")
        # Gymnasium's mask for a MultiDiscrete space is a tuple with an array for each dimension.
        mask = info[self._key]
        self._mask = np.hstack(mask) if isinstance(mask, tuple) else np.array(mask)

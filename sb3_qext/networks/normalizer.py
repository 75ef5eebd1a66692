"""Modules that hold the statistics by which a network normalizes observations and rewards."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_qext.backends.module_access import declare_buffer
from sb3_qext.networks.extractors import to_channels_last
from sb3_qext.networks.observation_outliers import (
    TrimmedMoments,
    clip_outliers,
    remove_extreme_values,
    update_trimmed_moments,
)
from sb3_qext.tensors import supports_float64

# Bounds the standardized value of a feature whose variance has been close to 0.
MAX_STANDARDIZED_VALUE = 10.0


class RewardScale(nn.Module):
    """The reward that a network represents as 1. It is unset until the first non-zero reward."""

    size = declare_buffer()
    is_set = declare_buffer()

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("size", th.ones(()))
        self.register_buffer("is_set", th.tensor(False))

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        # Weights of a network without a reward scale, such as SB3's, are in the env's units.
        defaults = {f"{prefix}size": th.ones(()), f"{prefix}is_set": th.tensor(True)}
        super()._load_from_state_dict(defaults | state_dict, prefix, *args)


class Standardizer(nn.Module):
    """Shifts and scales each feature by the running mean and standard deviation, with outliers clipped."""

    count = declare_buffer()
    mean = declare_buffer()
    variance = declare_buffer()

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # Double precision, so that a feature with a large offset keeps its precision.
        self.register_buffer("count", th.zeros((), dtype=th.float64))
        self.register_buffer("mean", th.zeros(shape, dtype=th.float64))
        self.register_buffer("variance", th.zeros(shape, dtype=th.float64))

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> Self:
        """Implements `to`. The statistics stay on the CPU if the destination has no double precision."""
        return super()._apply(fn, recurse) if supports_float64(fn(th.zeros(1)).device) else self

    def update_statistics(
        self, observations: np.ndarray, trimmed: TrimmedMoments | None = None
    ) -> TrimmedMoments | None:
        """Update the statistics. To recover from outliers, pass each result to the next call as ``trimmed``."""
        values = np.asarray(observations, np.float64).reshape(len(observations), -1)
        if not np.isfinite(values).all():
            raise FloatingPointError("The env returned an observation that is NaN or infinite.")
        count, mean, variance = self.count.item(), self.mean.cpu().numpy().ravel(), self.variance.cpu().numpy().ravel()
        values = clip_outliers(values, count, mean, variance)
        trimmed = update_trimmed_moments(trimmed, values, count, mean, variance)
        self._merge_moments(values)
        mean, variance = self.mean.cpu().numpy().flatten(), self.variance.cpu().numpy().flatten()
        if remove_extreme_values(trimmed, mean, variance):
            self.mean.copy_(th.from_numpy(mean).view(self.mean.shape))
            self.variance.copy_(th.from_numpy(variance).view(self.variance.shape))
        return trimmed

    def _merge_moments(self, rows: np.ndarray) -> None:
        values = th.as_tensor(rows, dtype=th.float64, device=self.mean.device).reshape(-1, *self.mean.shape)
        variance, mean = th.var_mean(values, dim=0, correction=0)
        self.count += len(values)
        fraction, shift = len(values) / self.count, mean - self.mean
        self.mean += fraction * shift
        self.variance += fraction * (variance - self.variance + (1 - fraction) * shift**2)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        scale = th.where(self.variance > 0, self.variance.rsqrt(), 1.0)
        mean = self.mean
        if mean.device != observations.device:
            mean, scale = mean.float().to(observations.device), scale.float().to(observations.device)
        # An env may return bools for a Box of integers, such as an action mask, and torch cannot subtract from those.
        if observations.dtype is th.bool:
            observations = observations.float()
        return ((observations - mean) * scale).clamp(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE).float()


class ImageStandardizer(Standardizer):
    """Subtracts the mean image, so that a static background becomes 0.

    All pixels share one standard deviation. Otherwise a pixel that rarely changes would dominate the input.
    """

    def update_statistics(self, observations: np.ndarray, trimmed: TrimmedMoments | None = None) -> None:
        # Pixels are bytes, so they have no outliers.
        self._merge_moments(observations)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        variance = self.variance.mean()
        scale = th.where(variance > 0, variance.rsqrt(), 1.0).float()
        # In the layout of a training batch, which makes the subtraction five times as fast.
        mean = to_channels_last(self.mean.float().unsqueeze(0))
        if mean.device != observations.device:
            mean, scale = mean.to(observations.device), scale.to(observations.device)
        return ((observations - mean) * scale).clamp(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)


class DictStandardizer(nn.Module):
    """A `Standardizer` for some entries of a Dict observation."""

    def __init__(self, standardizers: dict[str, Standardizer]) -> None:
        super().__init__()
        # A list, since a ModuleDict rejects keys such as "joint.angle" or "values".
        self.names = list(standardizers)
        self.parts = nn.ModuleList(standardizers.values())

    def update_statistics(
        self, observations: dict[str, np.ndarray], trimmed: dict[str, TrimmedMoments | None] | None = None
    ) -> dict[str, TrimmedMoments | None]:
        return {
            name: standardizer.update_statistics(observations[name], trimmed[name] if trimmed else None)
            for name, standardizer in self._iterate_entries()
        }

    def forward(self, observations: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        return observations | {name: standardizer(observations[name]) for name, standardizer in self._iterate_entries()}

    def _iterate_entries(self) -> Iterator[tuple[str, Standardizer]]:
        return zip(self.names, self.parts, strict=True)  # type: ignore[arg-type]


type Normalizer = Standardizer | DictStandardizer


def make_normalizer(space: spaces.Space, include_images: bool) -> Normalizer | None:
    """Return None if nothing in ``space`` needs normalization: discrete observations have a fixed scale."""
    if not isinstance(space, spaces.Dict):
        return _make_standardizer(space, include_images)
    standardizers = {
        key: standardizer
        for key, subspace in space.items()
        if (standardizer := _make_standardizer(subspace, include_images))
    }
    return DictStandardizer(standardizers) if standardizers else None


def _make_standardizer(space: spaces.Space, include_images: bool) -> Standardizer | None:
    if not isinstance(space, spaces.Box) or space.dtype == bool:
        return None
    if is_image_space(space):
        return ImageStandardizer(space.shape) if include_images else None
    return Standardizer(space.shape)

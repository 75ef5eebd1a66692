"""Features extractors beyond SB3's, for images of any size and layout."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import TensorDict
from torch import nn
from torch.nn import functional as F

from sb3_qext.checks import make_choice_rule

NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
MIN_NATURE_IMAGE_SIZE = 36
Padding = tuple[int, int, int, int]
"""Left, right, top and bottom, as torch's ``pad`` takes them."""
NO_PADDING = (0, 0, 0, 0)


class PaddedNatureCNN(NatureCNN):
    """SB3's ``NatureCNN`` on an image that is padded with zeros, so that its strides skip no row or column."""

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 512, normalized_image: bool = False
    ) -> None:
        super().__init__(_pad_space(observation_space), features_dim, normalized_image)
        self._padding = compute_padding(observation_space, "first", NATURE_LAYERS)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(F.pad(observations, self._padding))


class NatureConvolutions(NatureCNN):
    """SB3's ``NatureCNN`` without its dense layer."""

    linear: nn.Module  # type: ignore[assignment]

    def __init__(self, observation_space: spaces.Space, normalized_image: bool = False) -> None:
        super().__init__(observation_space, 1, normalized_image)
        self._features_dim = self.linear.get_parameter("0.weight").shape[1]
        self.linear = nn.Identity()


class PaddedNatureConvolutions(PaddedNatureCNN, NatureConvolutions):
    """`PaddedNatureCNN` without its dense layer."""

    def __init__(self, observation_space: spaces.Space, normalized_image: bool = False) -> None:
        NatureConvolutions.__init__(self, _pad_space(observation_space), normalized_image)
        self._padding = compute_padding(observation_space, "first", NATURE_LAYERS)


class Convolutions(BaseFeaturesExtractor):
    """Convolutions with ReLU, flattened. The dense layers are the policy's ``net_arch``.

    Takes ``(height, width)``, channels first or last, or ``(stack, height, width, channels)``, of any type.

    :param layers: ``(filters, kernel, stride)`` of each; by default Nature DQN's, or smaller ones for a small image.
    :param normalized_image: The values are already scaled. Otherwise those that go up to 255 are divided by it.
    :param channels: The channel axis. By default it is the one that leaves a square image, or else the shorter one; if
        all three axes are equal, the last.
    :param pad: Add zeros at the right and the bottom, so that the strides skip no row or column.
    """

    _padding: Padding = NO_PADDING

    def __init__(
        self,
        observation_space: spaces.Space,
        layers: Sequence[Sequence[int]] | None = None,
        normalized_image: bool = False,
        channels: Literal["first", "last"] | None = None,
        pad: bool = False,
    ) -> None:
        super().__init__(observation_space, 1)
        make_choice_rule("first", "last", None).check("channels", channels)
        self._channels = channels
        channel_count, height, width = get_image_shape(observation_space, channels)
        # SB3 has already divided the observations of an image space by 255.
        is_unscaled = not (normalized_image or is_image_space(observation_space))
        self._is_in_bytes = (
            is_unscaled and isinstance(observation_space, spaces.Box) and observation_space.high.max() == 255
        )
        modules: list[nn.Module] = []
        layers = _get_default_layers(min(height, width)) if layers is None else layers
        if pad:
            self._padding = compute_padding(observation_space, channels, layers)
            height, width = height + self._padding[3], width + self._padding[1]
        for filters, kernel, stride in layers:
            if kernel > min(height, width):
                raise ValueError(
                    f"A {kernel}x{kernel} convolution does not fit the {height}x{width} pixels that remain of "
                    f"{observation_space}: pass smaller `layers` in `features_extractor_kwargs`, or none."
                )
            modules += [nn.Conv2d(channel_count, filters, kernel, stride), nn.ReLU()]
            channel_count, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.cnn = nn.Sequential(*modules, nn.Flatten())
        self._features_dim = channel_count * height * width

    def forward(self, observations: th.Tensor) -> th.Tensor:
        images = _to_channels_first(observations, self._channels)
        if self._padding != NO_PADDING:
            images = F.pad(images, self._padding)
        return self.cnn(images / 255 if self._is_in_bytes else images)


class CombinedWithSmallImages(CombinedExtractor):
    """SB3's ``CombinedExtractor`` for any keys. Images too small for its convolutions are flattened like vectors."""

    _module_names: Mapping[str, str] = MappingProxyType({})

    def __init__(self, observation_space: spaces.Dict, **kwargs: Any) -> None:
        names = {key: f"entry {index}" for index, key in enumerate(observation_space) if not is_module_name(key)}
        entries = [
            (names.get(key, key), spaces.flatten_space(space) if is_small_image(space) else space)
            for key, space in observation_space.items()
        ]
        super().__init__(spaces.Dict(entries), **kwargs)
        self._module_names = names

    def forward(self, observations: TensorDict) -> th.Tensor:
        return super().forward(observations | {name: observations[key] for key, name in self._module_names.items()})


def is_module_name(key: object) -> bool:
    """Whether a ``ModuleDict`` accepts ``key``, which excludes ``"joint.angle"`` and ``"values"``."""
    return isinstance(key, str) and key != "" and "." not in key and not hasattr(nn.ModuleDict(), key)


class PaddedCombinedExtractor(CombinedWithSmallImages):
    """Pads the images of a Dict observation as `PaddedNatureCNN` does."""

    def __init__(self, observation_space: spaces.Dict, **kwargs: Any) -> None:
        paddings = compute_dict_paddings(observation_space, kwargs.get("normalized_image", False))
        entries = [(key, _pad_space(space) if key in paddings else space) for key, space in observation_space.items()]
        super().__init__(spaces.Dict(entries), **kwargs)
        self._paddings = paddings

    def forward(self, observations: TensorDict) -> th.Tensor:
        padded = {key: F.pad(observations[key], padding) for key, padding in self._paddings.items()}
        return super().forward(observations | padded)


def compute_padding(
    space: spaces.Space, channels: str | None, layers: Sequence[Sequence[int]] | None = None
) -> Padding:
    """Return the smallest padding with which ``layers``, by default those for this size, read every pixel."""
    _, height, width = get_image_shape(space, channels)
    layers = _get_default_layers(min(height, width)) if layers is None else layers

    def count_missing_pixels(size: int) -> int:
        covered_size = size
        for _, kernel, stride in layers:
            covered_size = math.ceil(max(covered_size - kernel, 0) / stride) + 1
        for _, kernel, stride in reversed(layers):
            covered_size = (covered_size - 1) * stride + kernel
        return covered_size - size

    return 0, count_missing_pixels(width), 0, count_missing_pixels(height)


def compute_dict_paddings(space: spaces.Dict, normalized_image: bool) -> dict[str, Padding]:
    """Return the padding of each image of which the convolutions of ``CombinedExtractor`` would skip pixels."""
    return {
        key: padding
        for key, image in space.items()
        if is_image_space(image, normalized_image=normalized_image)
        and not is_small_image(image)
        and (padding := compute_padding(image, "first", NATURE_LAYERS)) != NO_PADDING
    }


def _pad_space(space: spaces.Space) -> spaces.Box:
    assert isinstance(space, spaces.Box)
    (channel_count, height, width), (_, right, _, bottom) = space.shape, compute_padding(space, "first", NATURE_LAYERS)
    return spaces.Box(
        space.low.min(), space.high.max(), (channel_count, height + bottom, width + right), space.dtype.type
    )


def supports_channels_last(extractor: nn.Module) -> bool:
    """A user's extractor may call ``view`` on the output of its convolutions, so it needs the contiguous layout."""
    return type(extractor) in (NatureCNN, NatureConvolutions, PaddedNatureCNN, PaddedNatureConvolutions, Convolutions)


def to_channels_last(images: th.Tensor) -> th.Tensor:
    """Copy ``[batch, channels, height, width]`` into torch's ``channels_last`` layout.

    It halves the time of the first layer's gradient. For a few channels, ``stack`` is 3x as fast as ``contiguous``.
    """
    return th.stack(images.unbind(1), dim=-1).permute(0, 3, 1, 2)


def is_small_image(space: spaces.Space) -> bool:
    """Whether ``space`` is an image space that is too small for Nature DQN's convolutions."""
    return is_image_space(space) and min(space.shape[1:]) < MIN_NATURE_IMAGE_SIZE  # type: ignore[index]


def is_image_like(space: spaces.Space) -> bool:
    """Whether convolutions are the default for ``space``: for large images, and small ones with a 1-byte dtype."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 2 <= len(space.shape) <= 4:
        return False
    is_large, has_byte_dtype = (
        min(get_image_shape(space)[1:]) >= MIN_NATURE_IMAGE_SIZE,
        np.dtype(space.dtype).itemsize == 1,
    )
    return is_large and has_byte_dtype if len(space.shape) == 2 else is_large or has_byte_dtype


def get_image_shape(space: spaces.Space, channels: str | None = None) -> tuple[int, int, int]:
    """Return the channels, height and width."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 2 <= len(space.shape) <= 4:
        policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
        raise ValueError(f"Convolutions need images, and the observations are {space}: use `{policy}`.")
    return tuple(_to_channels_first(th.empty(0, *space.shape), channels).shape[1:])  # type: ignore[return-value]


def _to_channels_first(images: th.Tensor, channels: str | None) -> th.Tensor:
    if images.ndim == 3:
        return images.unsqueeze(1)
    first, middle, last = images.shape[-3:]
    if channels == "last" or (channels is None and (first == middle or (middle != last and last < first))):
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)


def _get_default_layers(size: int) -> Sequence[Sequence[int]]:
    if size >= MIN_NATURE_IMAGE_SIZE:
        return NATURE_LAYERS
    # A grid of up to 16 cells gets MinAtar's single layer. A larger image gets two strided layers.
    return [(16, min(size, 3), 1)] if size <= 16 else [(16, 4, 2), (32, 3, 2)]

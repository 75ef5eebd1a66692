"""DrQ's augmentation of images (Kostrikov et al. 2021)."""

from dataclasses import dataclass

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_qext.networks.extractors import get_image_shape
from sb3_qext.randomness import Randomness
from sb3_qext.tensors import Batch


@dataclass(frozen=True)
class Augmentation:
    """Shifts each image ``[channels, height, width]`` at random, repeating its edge, and varies its brightness.

    :param keys: The entries of a Dict observation that are images.
    """

    keys: tuple[str, ...] = ()
    max_shift: int = 4
    brightness: float = 0.05

    def __call__(self, batch: Batch, randomness: Randomness) -> Batch:
        return batch._replace(
            observations=self._augment_observations(batch.observations, randomness),
            next_observations=self._augment_observations(batch.next_observations, randomness),
        )

    def _augment_observations(self, observations: PyTorchObs, randomness: Randomness) -> PyTorchObs:
        if isinstance(observations, dict):
            return observations | {key: self._augment_images(observations[key], randomness) for key in self.keys}
        return self._augment_images(observations, randomness)

    def _augment_images(self, images: th.Tensor, randomness: Randomness) -> th.Tensor:
        image_count, _, height, width = images.shape
        shifts = (randomness.uniform(2, image_count, 1) * (2 * self.max_shift + 1)).long() - self.max_shift
        rows = (th.arange(height, device=images.device) + shifts[0]).clamp(0, height - 1)
        columns = (th.arange(width, device=images.device) + shifts[1]).clamp(0, width - 1)
        # Pixel by pixel with the channels last, the memory layout that is fastest for the convolutions.
        source_indices = (rows[:, :, None] * width + columns[:, None, :]).view(image_count, -1, 1)
        pixels = images.permute(0, 2, 3, 1).reshape(image_count, height * width, -1)
        shifted = (
            pixels.gather(1, source_indices.expand_as(pixels)).view(image_count, height, width, -1).permute(0, 3, 1, 2)
        )
        return shifted * (1 + self.brightness * randomness.normal(image_count, 1, 1, 1).clamp(-2, 2))


def make_augmentation(space: spaces.Space, *, required: bool) -> Augmentation | None:
    if _is_channels_first_image(space):
        return Augmentation()
    if isinstance(space, spaces.Dict) and (keys := tuple(key for key in space if _is_channels_first_image(space[key]))):
        return Augmentation(keys)
    if required:
        raise ValueError(
            f"`augment` needs uint8 images with values up to 255, three axes and few channels, got {space}."
        )
    return None


def _is_channels_first_image(space: spaces.Space) -> bool:
    return is_image_space(space) and get_image_shape(space) == space.shape

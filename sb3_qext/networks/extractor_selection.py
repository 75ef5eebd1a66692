"""Replaces SB3's features extractors for the images and options that they do not support."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from sb3_qext.networks.config import NetworkConfig
from sb3_qext.networks.extractors import (
    MIN_NATURE_IMAGE_SIZE,
    NO_PADDING,
    CombinedWithSmallImages,
    Convolutions,
    NatureConvolutions,
    PaddedCombinedExtractor,
    PaddedNatureCNN,
    PaddedNatureConvolutions,
    compute_dict_paddings,
    compute_padding,
    get_image_shape,
    is_module_name,
    is_small_image,
)

_PADDED_CLASSES: dict[type, type] = {
    NatureCNN: PaddedNatureCNN,
    NatureConvolutions: PaddedNatureConvolutions,
    CombinedExtractor: PaddedCombinedExtractor,
    CombinedWithSmallImages: PaddedCombinedExtractor,
}


def select_extractor(
    space: spaces.Space,
    extractor_class: type,
    policy_kwargs: dict[str, Any],
    config: NetworkConfig,
    *,
    is_implicit: bool,
) -> type:
    """Return the class to build, and write the arguments that it needs into ``policy_kwargs``.

    :param is_implicit: The dense layers take quantile fractions, so they cannot be part of the extractor.
    """
    if extractor_class is NatureCNN:
        extractor_class = _select_convolutions(space, policy_kwargs, config.changes_layers or is_implicit)
    elif (
        extractor_class is CombinedExtractor
        and isinstance(space, spaces.Dict)
        and not _supports_combined_extractor(space)
    ):
        extractor_class = CombinedWithSmallImages
    if extractor_class is Convolutions:
        flags = {"normalized_image": config.normalize_observations, "pad": config.pad_images}
        defaults = {name: True for name, is_enabled in flags.items() if is_enabled}
        policy_kwargs["features_extractor_kwargs"] = defaults | _get_extractor_kwargs(policy_kwargs)
    # A saved policy names the padded class.
    elif config.pad_images and extractor_class not in _PADDED_CLASSES.values():
        if extractor_class not in _PADDED_CLASSES:
            raise ValueError(
                f"`pad_images=True` applies to `CnnPolicy`, `MultiInputPolicy` and `Convolutions`, and the features "
                f"extractor is {extractor_class.__name__}."
            )
        return _PADDED_CLASSES[extractor_class]
    return extractor_class


def skips_pixels(space: spaces.Space, extractor_class: type | None, extractor_kwargs: dict[str, Any]) -> bool:
    """Whether the extractor that `select_extractor` selects for an SB3 class skips pixels if it is not padded."""
    if extractor_class is CombinedExtractor and isinstance(space, spaces.Dict):
        return bool(compute_dict_paddings(space, extractor_kwargs.get("normalized_image", False)))
    if extractor_class is not NatureCNN:
        return False
    channels = "first" if _supports_nature_cnn(space, extractor_kwargs) else extractor_kwargs.get("channels")
    return compute_padding(space, channels) != NO_PADDING


def _select_convolutions(space: spaces.Space, policy_kwargs: dict[str, Any], changes_layers: bool) -> type:
    """Return SB3's ``NatureCNN`` where it applies, or else a class whose dense layer is moved into ``net_arch``."""
    extractor_kwargs = _get_extractor_kwargs(policy_kwargs)
    is_large = min(get_image_shape(space, extractor_kwargs.get("channels"))[1:]) >= MIN_NATURE_IMAGE_SIZE
    supports_nature_cnn = _supports_nature_cnn(space, extractor_kwargs)
    # As in the papers, dueling, noise and layer normalization apply to the dense layer too.
    if supports_nature_cnn and not (changes_layers and policy_kwargs.get("net_arch") is None):
        return NatureCNN
    width = extractor_kwargs.pop("features_dim", 512 if is_large or supports_nature_cnn else 128)
    net_arch = [width] if policy_kwargs.get("net_arch") is None else policy_kwargs["net_arch"]
    policy_kwargs |= {"net_arch": net_arch, "features_extractor_kwargs": extractor_kwargs}
    return NatureConvolutions if supports_nature_cnn else Convolutions


def _supports_combined_extractor(space: spaces.Dict) -> bool:
    return all(is_module_name(key) and not is_small_image(subspace) for key, subspace in space.items())


def _supports_nature_cnn(space: spaces.Space, extractor_kwargs: dict[str, Any]) -> bool:
    is_image = is_image_space(space, normalized_image=extractor_kwargs.get("normalized_image", False))
    return is_image and min((space.shape or ())[1:]) >= MIN_NATURE_IMAGE_SIZE and "channels" not in extractor_kwargs


def _get_extractor_kwargs(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(policy_kwargs.get("features_extractor_kwargs") or {})

"""Checks that saved weights fit their settings, and keep the scales that determine their Q-values."""

import re
from collections.abc import Mapping

import torch as th

# The buffers of a network that scale its inputs or outputs, by the argument that adds them.
_SCALE_BUFFERS = {
    "normalize_observations": re.compile(r"(^|\.)normalizer\."),
    "normalize_rewards": re.compile(r"(^|\.)reward_unit\."),
    "distribution": re.compile(r"(^|\.)distribution\.atoms$"),
}
# A policy of the user's may ignore `net_arch`.
_MAX_UNCHECKED_WIDTH = 8192


def check_layer_widths(policy_kwargs: Mapping[str, object], weights: Mapping[str, object]) -> None:
    """Raise before a corrupt ``net_arch`` allocates a network that is far larger than the saved one."""
    weight_count = sum(tensor.numel() for tensor in weights.values() if isinstance(tensor, th.Tensor))
    widths = policy_kwargs.get("net_arch")
    if (
        weight_count
        and isinstance(widths, list | tuple)
        and any(isinstance(width, int) and width > max(weight_count, _MAX_UNCHECKED_WIDTH) for width in widths)
    ):
        raise ValueError(f"The zip is corrupt: `net_arch` is {widths}, and it has only {weight_count} weights.")


def check_support(source: Mapping[str, th.Tensor], v_min: float | None, v_max: float | None) -> None:
    """Raise if ``source``, a policy's state dict, has another categorical support than the fixed one."""
    if v_min is None or v_max is None:
        return
    for key in filter(_SCALE_BUFFERS["distribution"].search, source):
        bounds = source[key][[0, -1]].cpu()
        if not th.allclose(bounds, bounds.new_tensor([v_min, v_max]), rtol=1e-6, atol=0):
            low, high = bounds.tolist()
            raise ValueError(
                f"The parameters have the support [{low:.7g}, {high:.7g}], and this model's `v_min` and `v_max` fix it "
                f"at [{v_min:.7g}, {v_max:.7g}]. Build the model with the same support, or without `v_min` and `v_max`."
            )


def check_scale_buffers(source: Mapping[str, th.Tensor], target: Mapping[str, th.Tensor]) -> None:
    """Raise if a non-strict ``load_state_dict`` would separate an entire network from its scale buffers."""
    weights = [
        key
        for key in target
        if key.startswith("q_net.") and not any(pattern.search(key) for pattern in _SCALE_BUFFERS.values())
    ]
    # A partial transfer, such as that of a features extractor, is followed by training.
    if not source.keys() >= set(weights):
        return
    for argument, pattern in _SCALE_BUFFERS.items():
        in_source, in_target = (any(map(pattern.search, keys)) for keys in (source, target))
        # Weights without a reward scale are in the env's units, and load with a scale of 1.
        if in_source != in_target and (in_source or argument != "normalize_rewards"):
            raise ValueError(
                f"The parameters {'have' if in_source else 'lack'} the scale buffers of `{argument}`, which this model "
                f"{'lacks' if in_source else 'has'}, so the weights would give other Q-values. Build both models with "
                f"the same `{argument}`, and pass all of `get_parameters()`."
            )

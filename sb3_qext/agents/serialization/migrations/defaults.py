"""The values that settings had in the versions that did not record them."""

UNRECORDED_DEFAULTS = {"normalize_rewards": False, "noise_interval": 1, "noise_sigma": 0.5, "epsilon_greedy": "auto"}
"""The value of a setting that a saved model, checkpoint or run lacks, regardless of its current default."""

UNRECORDED_MODEL_DEFAULTS = UNRECORDED_DEFAULTS | {"action_mask_key": None, "pad_images": False}
"""Adds the settings that a model resolves from its spaces. It saves the result, so a run's config omits them."""

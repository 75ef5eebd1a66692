"""Finds the action masks for a call of ``predict`` that passes none."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

from sb3_qext.agents.serialization.class_names import register_known_class
from sb3_qext.envs.evaluation_env import find_evaluation_env
from sb3_qext.envs.masks import MASK_METHOD, has_masks
from sb3_qext.envs.observation_masks import ObservationMask
from sb3_qext.tensors import ArrayTree

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


@register_known_class
class MaskSource(NamedTuple):
    """The source of a policy's action masks."""

    uses_env_masks: bool
    """Whether the masks come from the env's ``action_masks()``."""
    observation_mask: ObservationMask | None

    def find_masks(self, observation: ArrayTree) -> ArrayTree:
        """Return the masks of one observation or a batch. If none are available, warn and return None."""
        if self.uses_env_masks and (env := find_evaluation_env(observation)) is not None and has_masks(env):
            return env.env_method(MASK_METHOD)
        if self.observation_mask is not None:
            return self.observation_mask.read(observation)
        warnings.warn(
            "This model learned with action masks or its env has them, and without them it may choose illegal actions. "
            "Pass `action_masks=env.action_masks()` to `predict`, or give `evaluate_policy` an env with that method.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
        return None

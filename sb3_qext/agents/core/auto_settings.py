"""The defaults of `DQN` and its presets that depend on the observations or on other arguments."""

from collections.abc import Mapping

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn import CnnPolicy

from sb3_qext.agents.core.policies import CnnQPolicy

VECTOR_AUTO_VALUES = {
    "learning_rate": 2e-3,
    "buffer_size": 200_000,
    "batch_size": 128,
    "target_update_interval": 125,
    "normalize_observations": True,
}
IMAGE_AUTO_VALUES = {
    "learning_rate": 5e-4,
    "buffer_size": 100_000,
    "batch_size": 32,
    "target_update_interval": 1000,
    "normalize_observations": "all",
}


def has_image_input(policy_class: type, space: spaces.Space) -> bool:
    subspaces = space.values() if isinstance(space, spaces.Dict) else [space]
    return issubclass(policy_class, CnnPolicy | CnnQPolicy) or any(map(is_image_space, subspaces))


def make_policy_defaults(
    policy_preset: str | None,
    policy_class: type,
    policy_kwargs: Mapping[str, object],
    observation_space: spaces.Space,
    batch_size: int,
) -> dict[str, object]:
    """Return the policy arguments that ``policy_preset`` stands for."""
    if policy_preset == "qrdqn" and "optimizer_class" not in policy_kwargs:
        return {"optimizer_kwargs": {"eps": 0.01 / batch_size}}
    is_single_image = not isinstance(observation_space, spaces.Dict) and has_image_input(
        policy_class, observation_space
    )
    return {"net_arch": [128, 128]} if policy_preset == "rainbow" and not is_single_image else {}

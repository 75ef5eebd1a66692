"""The options of a Q-network.

To add one, declare a field here, read it in the layer that it affects, and add an argument of the same name to the
agent's constructor. The agent, the policy and the saved files handle all fields alike.
"""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from sb3_qext.checks import FLAG, NON_NEGATIVE, NONE, make_choice_rule


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """With the defaults, a network for a Discrete action space equals that of SB3's ``DQN``."""

    dueling: bool = False
    """Split the last hidden layer into a value stream and an advantage stream."""
    noise_sigma: float | None = None
    """The initial noise scale of the layers after the features extractor, or None for layers without noise."""
    layer_norm: bool = False
    """Apply layer normalization before each activation."""
    normalize_observations: bool | Literal["all"] = False
    """Standardize Box observations by running statistics; with ``"all"``, images too."""
    normalize_rewards: bool = False
    """Predict values divided by a reward scale, which the agent fits."""
    branching: bool | Literal["auto"] = "auto"
    """Give each action dimension its own outputs instead of one per combination; ``"auto"`` does for large spaces."""
    pad_images: bool = False
    """Pad images with zeros, so that the strides of the convolutions skip no row or column."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool:
                FLAG.check(field.name, getattr(self, field.name))
        (NON_NEGATIVE | NONE).check("noise_sigma", self.noise_sigma)
        (FLAG | make_choice_rule("all")).check("normalize_observations", self.normalize_observations)
        (FLAG | make_choice_rule("auto")).check("branching", self.branching)

    @classmethod
    def pop_from(cls, arguments: dict[str, Any]) -> Self:
        """Remove the network options from a constructor's keyword ``arguments``, and return them as a config."""
        return cls(**{name: arguments.pop(name) for name in NETWORK_OPTIONS if name in arguments})

    @property
    def changes_layers(self) -> bool:
        """Whether an option applies to the dense layers, which then cannot be part of the features extractor."""
        return self.dueling or self.layer_norm or self.noise_sigma is not None

    def get_non_default_options(self) -> dict[str, object]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}


NETWORK_OPTIONS = tuple(field.name for field in fields(NetworkConfig))

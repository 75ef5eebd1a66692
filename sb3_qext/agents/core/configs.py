"""The flat arguments of an agent, grouped into the frozen configs that its components take.

A field has the name of its argument. The network's config is defined next to its layers, in `networks.config`.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_qext.learning.distributions import Categorical, Implicit, Quantile, ReturnDistribution, Scalar
from sb3_qext.networks.config import NETWORK_OPTIONS, NetworkConfig

# A warning is issued if the target network's time constant exceeds this many steps or updates.
MAX_TARGET_TIME_CONSTANT = 100_000


@dataclass(frozen=True, kw_only=True)
class Config:
    @classmethod
    def get_field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> Self:
        """A field keeps its default if the agent has no such setting."""
        return cls(**{name: settings[name] for name in cls.get_field_names() if name in settings})


def make_network_config(settings: Mapping[str, object]) -> NetworkConfig:
    options = {name: settings[name] for name in NETWORK_OPTIONS if name in settings}
    return NetworkConfig.pop_from(options if settings.get("noisy") else options | {"noise_sigma": None})


@dataclass(frozen=True, kw_only=True)
class DistributionConfig(Config):
    loss: str
    huber_delta: float
    distribution: str = "scalar"
    n_atoms: int = 51
    v_min: float | None = None
    v_max: float | None = None
    n_quantiles: int | None = None

    def __post_init__(self) -> None:
        if (self.v_min is None) != (self.v_max is None):
            raise ValueError(
                f"Pass both `v_min` and `v_max` for a fixed support, or neither, not {self.v_min} and {self.v_max}."
            )
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError(f"`v_min` must be below `v_max`, got {self.v_min} and {self.v_max}.")

    @property
    def fixed_support(self) -> tuple[float, float] | None:
        return None if self.v_min is None or self.v_max is None else (self.v_min, self.v_max)

    def make_distribution(self) -> ReturnDistribution:
        match self.distribution:
            case "categorical":
                return Categorical(self.n_atoms, *(self.fixed_support or ()))
            case "quantile":
                return Quantile(self.n_quantiles or 200, self.huber_delta)
            case "implicit":
                return Implicit(self.n_quantiles or 64, self.huber_delta)
        return Scalar(self.huber_delta if self.loss == "huber" else None)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    buffer_size: int
    gamma: float
    n_steps: int
    optimize_memory_usage: bool
    replay_buffer_class: type[ReplayBuffer] | None
    replay_buffer_kwargs: dict[str, Any]
    prioritized: bool | str
    prioritized_alpha: float | None
    prioritized_beta: float | None


@dataclass(frozen=True, kw_only=True)
class TargetConfig(Config):
    tau: float
    target_update_interval: int
    target_update_unit: str
    n_envs: int

    def is_due_after_step(self, vector_step_count: int) -> bool:
        interval = self.target_update_interval // self.n_envs or 1
        return self.target_update_unit == "step" and vector_step_count % interval == 0

    def is_due_after_update(self, update_count: int) -> bool:
        return self.target_update_unit == "update" and update_count % self.target_update_interval == 0

    def warn_of_ineffective_interval(self) -> None:
        interval = self.target_update_interval
        if self.tau == 1 and self.target_update_unit == "step" and self.n_envs > interval:
            warnings.warn(
                f"The number of environments used is greater than `target_update_interval` ({self.n_envs} > "
                f"{interval}), so the target network is updated every {self.n_envs} steps.",
                stacklevel=2,
            )
        if 0 < self.tau < 1 and interval / self.tau > MAX_TARGET_TIME_CONSTANT:
            warnings.warn(
                f"`tau={self.tau}` is applied only once per `target_update_interval={interval}`, so the target "
                "network will barely change. For Polyak averaging, pass `target_update_interval=1`.",
                stacklevel=2,
            )


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Config):
    exploration_initial_eps: float
    exploration_final_eps: float
    exploration_fraction: float
    exploration_steps: int | None
    epsilon_greedy: bool | str = True
    noisy: bool = False

    def make_schedule(self) -> Schedule:
        """Return ε as a function of the remaining progress."""
        if self.epsilon_greedy is False or (self.epsilon_greedy == "auto" and self.noisy):
            return FloatSchedule(0.0)
        fraction = self.exploration_fraction if self.exploration_steps is None else 1.0
        if fraction == 0:
            return FloatSchedule(self.exploration_final_eps)
        return LinearSchedule(self.exploration_initial_eps, self.exploration_final_eps, fraction)

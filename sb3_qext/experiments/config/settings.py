"""The types and ranges of a job's settings. Their defaults are in ``conf/``."""

import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from sb3_qext.envs.seeds import MAX_ENVS, MAX_EPISODES
from sb3_qext.experiments.errors import UsageError


@dataclass
class EnvSettings:
    id: str | None = MISSING
    _target_: str | None = MISSING
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Any] = MISSING
    n_envs: int = MISSING
    subprocess: bool = MISSING
    normalize: bool = MISSING
    normalize_kwargs: dict[str, Any] = field(default_factory=dict)
    game: str | None = None
    protocol: str | None = None


@dataclass
class EvalSettings:
    every: int = MISSING
    episodes: int = MISSING
    final_episodes: int = MISSING
    bias_episodes: int = MISSING
    epsilon: float = MISSING
    max_episode_steps: int = MISSING
    n_envs: int = MISSING
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    video_every: int = 0
    video_steps: int = 2000


@dataclass
class WandbSettings:
    project: str = MISSING
    entity: str | None = MISSING
    group: str | None = MISSING
    tags: list[str] = MISSING
    mode: str = MISSING
    log_model: bool = False


@dataclass
class CheckpointSettings:
    every: int | None = MISSING
    save_env: bool = MISSING


@dataclass
class Settings:
    algo: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    env: EnvSettings = field(default_factory=EnvSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    seed: int = MISSING
    total_timesteps: int = MISSING
    log_every: int = MISSING
    threads: int = MISSING
    output_dir: str = MISSING
    per_algo: dict[str, Any] = field(default_factory=dict)
    """Constructor arguments by algo name. A job merges its own into ``algo`` and ``recipe``, and records none."""

    def get_device(self) -> str | None:
        """Return None if the agent class's default applies."""
        return self.algo.get("device", self.recipe.get("device"))


# These hold constructor arguments, so their keys are validated against the constructor and not by Hydra.
OPEN_NODES = ("algo", "recipe", "env.kwargs", "env.normalize_kwargs", "eval.env_kwargs", "per_algo")

DEVICE_KEY = "recipe.device"

_OPERATIONAL_KEY = re.compile(
    r"(checkpoint|wandb|log_every|threads|output_dir|eval\.video_\w+|(algo|recipe)\.(device|verbose|tensorboard_log))"
    r"(\.|$)"
)

_VALID_RANGES: dict[str, tuple[int, int | None]] = {
    "seed": (0, 2**32 - 1),
    "total_timesteps": (1, None),
    "log_every": (1, None),
    "threads": (1, None),
    "checkpoint.every": (1, None),
    "env.n_envs": (1, MAX_ENVS),
    "eval.every": (1, None),
    "eval.episodes": (0, MAX_EPISODES),
    "eval.final_episodes": (1, MAX_EPISODES),
    "eval.bias_episodes": (0, MAX_EPISODES),
    "eval.epsilon": (0, 1),
    "eval.max_episode_steps": (1, None),
    "eval.n_envs": (1, None),
    "eval.video_every": (0, None),
    "eval.video_steps": (1, None),
}


def is_operational_setting(key: str) -> bool:
    """Whether the dotted ``key`` affects only where and how a run is executed and logged, and not its results."""
    return _OPERATIONAL_KEY.match(key) is not None


def replace_device(settings: Settings, device: str) -> Settings:
    algo = {name: value for name, value in settings.algo.items() if name != "device"}
    return replace(settings, algo=algo, recipe=settings.recipe | {"device": device})


def register_schema() -> None:
    """Make the types available to ``conf/config.yaml``."""
    schema = OmegaConf.structured(Settings)
    for key in OPEN_NODES:
        OmegaConf.set_struct(OmegaConf.select(schema, key), False)
    ConfigStore.instance().store(name="settings_schema", node=schema, replace=True)


def check_settings(settings: Settings) -> None:
    """Raise `UsageError` for the invalid values that can be detected without building an env or an agent."""
    # Hydra lets a leading + add any key, which nothing would then read.
    groups = {f"{name}.": group for name, group in vars(settings).items() if is_dataclass(group)}
    for prefix, group in ({"": settings} | groups).items():
        field_names = [setting.name for setting in fields(group)]
        for name in vars(group).keys() - field_names:
            raise UsageError(
                f"{prefix}{name} is not a setting. The settings are: {', '.join(prefix + key for key in field_names)}."
            )
    for key, (low, high) in _VALID_RANGES.items():
        value = attrgetter(key)(settings)
        if value is not None and not (low <= value and (high is None or value <= high)):
            allowed = f"at least {low}" if high is None else f"between {low} and {high}"
            raise UsageError(f"{key} must be {allowed}, not {value}.")
    for name in ("bias_episodes", "video_every"):
        if getattr(settings.eval, name) and not settings.eval.episodes:
            raise UsageError(f"eval.episodes=0 disables evaluation, so eval.{name} must be 0 too.")
    env = settings.env
    if env.id is None and env._target_ is None:
        raise UsageError("Name an environment with env.id=CartPole-v1 or env._target_=my_package.MyEnv.")
    if env.id is not None and env._target_ is not None:
        raise UsageError(f"env.id ({env.id}) and env._target_ are both set. With env._target_, use env=gym.")
    if env.normalize_kwargs and not env.normalize:
        raise UsageError("env.normalize_kwargs has no effect without env.normalize=true.")

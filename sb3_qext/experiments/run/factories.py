"""Builds a job's agent, evaluator and video recorder from its settings."""

import difflib
import warnings
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_qext.envs.masks import MASK_METHOD
from sb3_qext.envs.seeds import get_first_training_seed
from sb3_qext.experiments.config.class_defaults import (
    get_effective_defaults,
    get_family,
    get_forwarded_values,
    import_agent_class,
)
from sb3_qext.experiments.config.settings import Settings
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.environments import instantiate_values, make_env, make_training_env
from sb3_qext.experiments.run.evaluation import Evaluator
from sb3_qext.experiments.run.video import VideoRecorder
from sb3_qext.networks.extractors import is_image_like

_RESERVED_ARGUMENTS = {"env", "seed", "_init_setup_model"}


class JobComponents(NamedTuple):
    """``evaluator`` and ``video_recorder`` are None if the settings disable them."""

    model: BaseAlgorithm
    evaluator: Evaluator | None = None
    video_recorder: VideoRecorder | None = None


def build_components(settings: Settings, cleanup: ExitStack) -> JobComponents:
    """:param cleanup: Closes the envs."""
    agent_class = import_agent_class(settings)
    arguments = build_agent_arguments(settings, agent_class)
    torch.set_num_threads(settings.threads)
    # Some envs draw from the global generators in their constructor.
    set_random_seed(settings.seed)

    env = cleanup.enter_context(closing(make_training_env(settings.env, settings.threads)))
    if settings.env.normalize:
        discount = {"gamma": arguments["gamma"]} if "gamma" in arguments else {}
        env = VecNormalize(env, **discount | settings.env.normalize_kwargs)
    model = make_agent(agent_class, env, arguments | {"seed": settings.seed})
    # The constructor has seeded env i with `seed + i`, which overlaps with the envs of neighboring seeds.
    env.seed(get_first_training_seed(settings.seed))
    if get_family(agent_class) is None:
        _check_baseline(model, env, settings)

    if settings.eval.episodes == 0:
        return JobComponents(model)
    evaluator = cleanup.enter_context(closing(make_evaluator(model, settings)))
    if settings.eval.video_every == 0:
        return JobComponents(model, evaluator)
    return JobComponents(model, evaluator, cleanup.enter_context(closing(make_video_recorder(model, settings))))


def make_agent(agent_class: type, env: VecEnv, arguments: dict[str, Any]) -> BaseAlgorithm:
    return agent_class(env=env, **{"policy": select_policy(agent_class, env.observation_space)} | arguments)


def make_evaluator(model: BaseAlgorithm, settings: Settings) -> Evaluator:
    return Evaluator(model, partial(make_env, settings.env, settings.eval.env_kwargs), settings.eval, settings.seed)


def make_video_recorder(model: BaseAlgorithm, settings: Settings) -> VideoRecorder:
    kwargs = {**settings.eval.env_kwargs, "render_mode": "rgb_array"}
    return VideoRecorder(model, partial(make_env, settings.env, kwargs), settings.eval)


def select_policy(agent_class: type, observation_space: gym.Space) -> str:
    """Return the name of the policy for ``observation_space``, among the ``policy_aliases`` of ``agent_class``."""
    family = get_family(agent_class)
    if family == "tabular":
        return "TabularPolicy"
    # SB3's CNN accepts only uint8 images.
    is_image = is_image_like(observation_space) if family else is_image_space(observation_space)
    prefix = "MultiInput" if isinstance(observation_space, gym.spaces.Dict) else "Cnn" if is_image else "Mlp"
    aliases = getattr(agent_class, "policy_aliases", {})
    is_recurrent_only = f"{prefix}Policy" not in aliases and f"{prefix}LstmPolicy" in aliases
    return f"{prefix}LstmPolicy" if is_recurrent_only else f"{prefix}Policy"


def build_agent_arguments(settings: Settings, agent_class: type) -> dict[str, Any]:
    """Merge ``algo`` and ``recipe`` into the constructor's arguments. Raises `UsageError` for an unknown name."""
    options = {name: value for name, value in settings.algo.items() if name != "_target_"}
    accepted_names = get_effective_defaults(agent_class).keys() - _RESERVED_ARGUMENTS
    for group, names in (("algo", options), ("recipe", settings.recipe)):
        for name in names:
            if name in _RESERVED_ARGUMENTS:
                raise UsageError(f"{group}.{name} is set by the job. Use the top-level seed and env settings.")
            if name not in accepted_names:
                matches = difflib.get_close_matches(name, accepted_names, n=1)
                suggestion = f" Did you mean {matches[0]}?" if matches else ""
                raise UsageError(
                    f"{group}.{name} is not an argument of {agent_class.__name__}.{suggestion} "
                    f"To set it for another algo of a sweep only, use per_algo.ALGO.{name}=VALUE."
                )
    # `conf/algo` interpolates recipe.n_steps into the algos that have n-step returns.
    for name in options.keys() & settings.recipe.keys() - {"n_steps"}:
        raise UsageError(f"algo.{name} and recipe.{name} are both set. Keep algo.{name}, which defines the variant.")
    arguments = settings.recipe | options
    # A constructor that calls `super().__init__(double=True, **kwargs)` would receive `double` twice.
    for name, value in get_forwarded_values(agent_class).items():
        if arguments.get(name) == value:
            del arguments[name]
    return instantiate_values(arguments)


def _check_baseline(model: BaseAlgorithm, env: VecEnv, settings: Settings) -> None:
    name = type(model).__name__
    if hasattr(getattr(model, "rollout_buffer", None), "action_masks") and not env.has_attr(MASK_METHOD):
        raise UsageError(
            f"{name} needs an env with an `{MASK_METHOD}` method. If the mask is in `info`, set "
            "env.wrappers=[sb3_qext.ActionMaskFromInfo]. For an env without masks, use algo=ppo."
        )
    if isinstance(model, OnPolicyAlgorithm) and settings.total_timesteps < model.n_steps * env.num_envs:
        warnings.warn(
            f"{name} will make no update: total_timesteps={settings.total_timesteps} is less than one rollout of "
            f"n_steps={model.n_steps} in each of {env.num_envs} envs.",
            stacklevel=1,
        )

"""Keeps a model together with the ``VecNormalize`` statistics that it was trained under."""

import copy
from typing import Protocol

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_qext.envs.evaluation_env import find_evaluation_env

_OPTIONS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_STATISTICS = {"obs_rms", "ret_rms"}


class NormalizerOwner(Protocol):
    def get_training_normalizer(self) -> VecNormalize | None: ...


def get_normalizer_state(normalizer: VecNormalize) -> dict[str, object]:
    """Return its options and statistics, without its env or the attributes of a subclass."""
    options = {name: np.asarray(getattr(normalizer, name)).tolist() for name in _OPTIONS}
    return options | {name: vars(normalizer)[name] for name in sorted(_STATISTICS & vars(normalizer).keys())}


def make_normalizer(state: dict[str, object]) -> VecNormalize:
    """Return a ``VecNormalize`` without an env, which can only normalize, from `get_normalizer_state`."""
    normalizer = VecNormalize.__new__(VecNormalize)
    # Any other name in a file could shadow a method.
    state = {name: value for name, value in state.items() if name in _OPTIONS or name in _STATISTICS}
    # These are the attributes that its `__getstate__` expects.
    vars(normalizer).update(state, venv=None, class_attributes={}, returns=None)
    return normalizer


def wrap_in_vec_normalize(env: GymEnv | str | None, saved: VecNormalize | None) -> VecEnv:
    """Return ``env`` inside a ``VecNormalize`` with the options and statistics of ``saved``."""
    if saved is None:
        raise ValueError(
            "`vec_normalize=True` needs the VecNormalize statistics, and the zip has none. If they are in a file of "
            "their own, pass `sb3_qext.load_vec_normalize(file, env)` as `env`."
        )
    if env is None:
        raise ValueError("`vec_normalize=True` wraps `env`, so pass `env` too.")
    env = maybe_make_env(env, verbose=0)
    if not isinstance(env, VecEnv):
        monitored_env = env if env.has_wrapper_attr("get_episode_rewards") else Monitor(env)
        env = DummyVecEnv([lambda: monitored_env])
    if unwrap_vec_normalize(env) is not None:
        raise ValueError("`env` is already wrapped in VecNormalize, so omit `vec_normalize=True`.")
    wrapper = VecNormalize(env, **{name: getattr(saved, name) for name in _OPTIONS})
    initialize_statistics(saved, wrapper)
    return wrapper


def check_normalization(trained: VecNormalize | None, current: VecNormalize | None, *, for_training: bool) -> None:
    """Raise if the model would get observations, or in training rewards, on another scale than it was trained on."""
    if trained is None:
        return
    if trained.norm_obs and not (current and current.norm_obs):
        missing = "observations"
    elif for_training and trained.norm_reward and current is None:
        missing = "rewards"
    else:
        return
    raise ValueError(
        f"The model was trained on {missing} that VecNormalize normalized, and the env returns raw {missing}. Call "
        "`load(path, env, vec_normalize=True)` to wrap the env with the statistics in the zip, or pass "
        "`sb3_qext.load_vec_normalize(file, env)` as the env. If the env normalizes them itself, pass "
        "`vec_normalize=False`."
    )


def check_evaluation_env(model: NormalizerOwner, observation: object) -> None:
    """Raise if SB3's ``evaluate_policy`` passes raw observations to a model that was trained on normalized ones."""
    trained = model.get_training_normalizer()
    if trained and trained.norm_obs and (env := find_evaluation_env(observation, require_same_observation=True)):
        check_normalization(trained, unwrap_vec_normalize(env), for_training=False)


def initialize_statistics(trained: VecNormalize | None, current: VecNormalize | None) -> None:
    """Copy the statistics into a new ``VecNormalize``. One that has stepped or was loaded keeps its own."""
    if trained is None or current is None or current is trained or current.ret_rms.count >= 1:
        return
    # Only steps update `ret_rms`, so statistics that the user assigned to `obs_rms` show in its own count.
    statistics = vars(current).get("obs_rms", {})
    counts = [entry.count for entry in (statistics.values() if isinstance(statistics, dict) else [statistics])]
    if max(counts, default=0) < current.num_envs + 1:
        vars(current).update(copy.deepcopy({name: vars(trained)[name] for name in _STATISTICS & vars(trained).keys()}))

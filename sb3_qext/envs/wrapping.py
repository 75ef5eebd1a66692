"""Converts a user's env to the VecEnv that an agent trains on."""

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.envs.nested import FlattenNestedObservation, VecFlattenTuple, is_nested, iterate_leaves
from sb3_qext.envs.vec_env_api import complete_vec_env_api

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True, *, keep_tuple: bool = False) -> VecEnv:
    """SB3's ``_wrap_env``, after nested and Tuple observations have been turned into a flat Dict.

    :param keep_tuple: Do not convert a Tuple that is not nested, since the agent supports it.
    """
    if isinstance(env, gym.Env | VecEnv):
        space = env.observation_space
        check_array_observations(space)
        if isinstance(env, VecEnv) and is_nested(space):
            raise ValueError(
                f"A VecEnv cannot batch the nested observations of {space}: wrap each of its envs in "
                "`sb3_qext.FlattenNestedObservation`."
            )
        if is_nested(space) or (isinstance(space, spaces.Tuple) and not keep_tuple):
            env = VecFlattenTuple(env) if isinstance(env, VecEnv) else FlattenNestedObservation(env)
    env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    complete_vec_env_api(env)
    return env


def check_array_observations(space: spaces.Space) -> None:
    """Raise a ValueError for a space such as Text, Sequence or Graph, whose values are not arrays of a fixed shape."""
    for path, leaf in iterate_leaves(space):
        if not isinstance(leaf, _ARRAY_SPACES):
            fixes = ["encode them as a Box with Gymnasium's `TransformObservation`"]
            if isinstance(leaf, spaces.Text | spaces.OneOf):
                fixes.insert(0, "wrap the env in `FlattenObservation`")
            if path:
                fixes.append(f"drop the entry {path!r} with `FilterObservation`")
            raise ValueError(f"Observations in {leaf} are not supported: {', or '.join(fixes)}.")

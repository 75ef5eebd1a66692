"""Nested Dict and Tuple observations as the flat Dict that SB3 supports, keyed by paths such as ``"arm/0"``."""

from collections.abc import Container, Iterable, Iterator, Mapping

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_qext.tensors import ArrayTree

SEPARATOR = "/"


def is_nested(space: spaces.Space) -> bool:
    """Whether a Dict or Tuple contains another one."""
    return _is_container(space) and any(_is_container(subspace) for _, subspace in _get_entries(space))


def iterate_leaves(space: spaces.Space, path: str = "") -> Iterator[tuple[str, spaces.Space]]:
    """Yield the path and the space of each array of an observation."""
    if not _is_container(space):
        yield path, space
        return
    for key, subspace in _get_entries(space):
        yield from iterate_leaves(subspace, _join_path(path, key))


def flatten_nested_space(space: spaces.Space) -> spaces.Dict:
    leaves = list(iterate_leaves(space))
    if len(dict(leaves)) < len(leaves):
        raise ValueError(f"Two entries of {space} have the same path: remove {SEPARATOR!r} from its keys.")
    return spaces.Dict(leaves)


def flatten_nested_observation(observation: ArrayTree, space: spaces.Space) -> ArrayTree:
    """Convert one observation or a batch for a flat Dict ``space``. For other spaces, return it unchanged."""
    if not isinstance(space, spaces.Dict):
        return observation
    paths = space.spaces.keys()
    if isinstance(observation, dict) and observation.keys() == paths:
        return observation
    if (leaves := _collect_leaves(observation, paths, "")).keys() == paths:
        return leaves
    is_reset_result = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
    raise ValueError(
        f"Expected an observation with the entries {list(paths)}, got {list(leaves)}."
        + is_reset_result * " Gymnasium's `reset` returns a tuple: write `obs, info = env.reset()`."
    )


def _collect_leaves(value: ArrayTree, paths: Container[str], path: str) -> dict[str, ArrayTree]:
    if path in paths or not isinstance(value, Mapping | tuple | list):
        return {path: value}
    leaves: dict[str, ArrayTree] = {}
    for key, entry in _get_entries(value):
        leaves |= _collect_leaves(entry, paths, _join_path(path, key))
    return leaves


def _is_container(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def _get_entries(container: ArrayTree) -> Iterable[tuple[object, ArrayTree]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _join_path(path: str, key: object) -> str:
    return f"{path}{SEPARATOR}{key}" if path else str(key)


class FlattenNestedObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turns a Dict or Tuple observation of any depth into a flat Dict, whose keys are paths such as ``"arm/0"``.

    sb3_qext's agents apply it automatically. SB3's ``make_vec_env``, ``evaluate_policy`` and ``EvalCallback`` need it.
    """

    def __init__(self, env: gym.Env) -> None:
        if not _is_container(env.observation_space):
            raise ValueError(f"Expected a Dict or Tuple `observation_space`, got {env.observation_space}.")
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = flatten_nested_space(env.observation_space)

    def observation(self, observation: ArrayTree) -> dict[str, ArrayTree]:
        return dict(_select_leaves(observation, self.env.observation_space, ""))


def _select_leaves(value: ArrayTree, space: spaces.Space, path: str) -> Iterator[tuple[str, ArrayTree]]:
    """Iterate over ``space``, so that entries which it does not declare are ignored, as in SB3."""
    if not _is_container(space):
        yield path, value
        return
    for key, subspace in _get_entries(space):
        yield from _select_leaves(value[key], subspace, _join_path(path, key))


class VecFlattenTuple(VecEnvWrapper):
    """`FlattenNestedObservation` for a VecEnv with Tuple observations."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, observation_space=flatten_nested_space(venv.observation_space))

    def reset(self) -> ArrayTree:
        return self._flatten_observations(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        key = "terminal_observation"
        infos = [info | {key: self._flatten_observations(info[key])} if key in info else info for info in infos]
        return self._flatten_observations(observations), rewards, dones, infos

    def _flatten_observations(self, observations: ArrayTree) -> dict[str, ArrayTree]:
        return dict(_select_leaves(observations, self.venv.observation_space, ""))


def flatten_if_nested(env: gym.Env) -> gym.Env:
    """Wrap an env that SB3's VecEnvs would reject."""
    return FlattenNestedObservation(env) if is_nested(env.observation_space) else env

"""Restores Box2D and ALE envs, whose native state cannot be pickled, by replaying their recent actions."""

import copy
import inspect
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import xxhash

# ALE's state is cloned this often, and between one and two such segments are replayed.
_ALE_SEGMENT_STEPS = 256
# With sticky actions at 0.25, the probability that ALE has not applied an action after this many frames is 1e-19.
_STICKY_ACTION_FRAMES = 32
_PRESERVED_ATTRIBUTES = ("spec", "observation_space", "action_space", "screen", "clock", "step", "reset")


@dataclass
class _Segment:
    attributes: dict[str, Any]
    emulator_state: Any
    reset_arguments: dict[str, Any] | None
    actions: Any = field(default_factory=list)


# A Box2D world depends on its full history, so its log is kept for the next `learn` call on the same env.
_box2d_logs = weakref.WeakKeyDictionary[gym.Env, tuple[list[_Segment], object]]()


def needs_action_replay(env: object) -> bool:
    return isinstance(env, gym.Env) and (_is_ale_env(env) or _is_box2d_env(env))


def _is_ale_env(env: object) -> bool:
    return "ale_py" in sys.modules and isinstance(env, sys.modules["ale_py"].AtariEnv)


def _is_box2d_env(env: object) -> bool:
    """Only Gymnasium's envs and their subclasses are known to have no side effects outside the Box2D world."""
    return any(base.__module__.startswith("gymnasium.envs.box2d") for base in type(env).__mro__)


def _is_numeric(value: object) -> bool:
    """An empty list or None is not numeric, since it may hold native objects at other times."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, int | float | np.generic | np.ndarray | np.random.Generator)


class ActionRecorder:
    """Keeps the calls that lead from a restorable state to the env's current one, until `uninstall` is called.

    The env is typed as ``Any``, since neither library is imported here.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._step, self._reset = env, env.step, env.reset
        self._ale = env.ale if _is_ale_env(env) else None
        self._observation: Any = None
        self._segments: list[_Segment] = []
        self._replaced_methods = {name: vars(env)[name] for name in ("step", "reset") if name in vars(env)}
        vars(env).update(step=self.step, reset=self.reset)
        if env in _box2d_logs:
            self._segments, self._observation = _box2d_logs.pop(env)
            return
        # A Box2D episode that is running is assumed to be the first since seeding. A restore verifies that.
        is_episode_running = self._ale is None and env._np_random is not None
        self._start_segment({"seed": env.np_random_seed} if is_episode_running else None)

    def uninstall(self) -> None:
        for name in ("step", "reset"):
            if vars(self._env).get(name) == getattr(self, name):
                del vars(self._env)[name]
        vars(self._env).update(self._replaced_methods)
        if self._ale is None:
            _box2d_logs[self._env] = self._segments, self._observation

    def step(self, action: Any) -> Any:
        if self._ale is not None and len(self._segments[-1].actions) >= _ALE_SEGMENT_STEPS:
            self._start_segment(None)
        result = self._step(action)
        self._segments[-1].actions.append(np.array(action)[()])
        self._observation = result[0]
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None, **arguments: Any) -> Any:
        arguments |= {"seed": seed, "options": options}
        self._start_segment(arguments)
        world = vars(self._env).get("world")
        result = self._reset(**arguments)
        # Box2D's `reset` takes a step of its own, which a replay of the reset repeats.
        self._segments[-1].actions.clear()
        self._observation = result[0]
        # A Box2D world that is reused orders its contacts by its history, which must then be replayed in full.
        if vars(self._env).get("world") is not world:
            del self._segments[:-1]
        return result

    def _start_segment(self, reset_arguments: dict[str, Any] | None) -> None:
        segments = self._segments
        if segments:
            segments[-1].actions = np.array(segments[-1].actions)
        while self._ale is not None and sum(len(segment.actions) for segment in segments[1:]) >= _ALE_SEGMENT_STEPS:
            del segments[0]
        kept_types = int | float | np.generic | np.random.Generator
        attributes = {name: value for name, value in vars(self._env).items() if isinstance(value, kept_types)}
        emulator_state = None if self._ale is None else self._ale.cloneState(include_rng=True)
        segments.append(_Segment(copy.deepcopy(attributes), emulator_state, reset_arguments))

    def state_dict(self) -> dict[str, Any]:
        argument_names = inspect.signature(type(self._env).__init__).parameters
        attributes = {
            name: value for name, value in vars(self._env).items() if _is_numeric(value) and name not in argument_names
        }
        segments = [vars(segment) for segment in self._segments]
        has_observation = self._observation is not None
        digest = self._compute_digest(with_observation=has_observation)
        return {"segments": segments, "attributes": attributes, "digest": digest, "has_observation": has_observation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_replayed = state["has_observation"] and self._matches_state(state)
        # ALE's cloned state lacks the action that a sticky step repeats, so each is tried.
        sticky_actions = [None] if self._ale is None else self._env._action_set
        is_restored = is_replayed or any(self._replay_segments(state, action) for action in sticky_actions)
        vars(self._env).update(state["attributes"])
        if not is_restored:
            raise RuntimeError("replaying its actions produced a different state")

    def _replay_segments(self, state: dict[str, Any], sticky_action: Any) -> bool:
        segments = [_Segment(**segment) for segment in copy.deepcopy(state["segments"])]
        self._observation = None
        if self._ale is None:
            self._rebuild_world()
        else:
            self._ale.reset_game()
            for _ in range(_STICKY_ACTION_FRAMES):
                self._ale.act(sticky_action)
            self._ale.restoreState(segments[0].emulator_state)
        for segment in segments:
            vars(self._env).update(copy.deepcopy(segment.attributes))
            if segment.reset_arguments is not None:
                self._observation = self._reset(**segment.reset_arguments)[0]
            for action in segment.actions:
                self._observation = self._step(action)[0]
        self._segments = segments
        return self._matches_state(state)

    def _matches_state(self, state: dict[str, Any]) -> bool:
        return self._compute_digest(with_observation=state["has_observation"]) == state["digest"]

    def _rebuild_world(self) -> None:
        # Copying an EzPickle calls the constructor, with the base class's arguments if a subclass recorded none.
        with suppress(TypeError):
            attributes = vars(copy.copy(self._env))
            vars(self._env).update({name: attributes[name] for name in attributes.keys() - _PRESERVED_ATTRIBUTES})

    def _compute_digest(self, *, with_observation: bool) -> str:
        generator = self._env._np_random
        parts = [self._observation if with_observation else None, generator and str(generator.bit_generator.state)]
        if self._ale is not None:
            parts += [self._ale.getRAM(), self._ale.getEpisodeFrameNumber()]
        return xxhash.xxh3_64_hexdigest(b"".join(np.asarray(part).tobytes() for part in parts if part is not None))

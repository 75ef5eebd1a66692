"""Atari games on ale-py's native vector env, as an SB3 ``VecEnv``."""

import difflib
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_qext.checks import COUNT, FLAG, FRACTION, NONE, make_choice_rule, make_integer_rule
from sb3_qext.envs.atari_emulators import N_SEEDS, AtariEmulators
from sb3_qext.envs.atari_scores import get_reference_scores, normalize_game_name
from sb3_qext.extras import require_extra
from sb3_qext.tensors import StateDict


class EvaluationProtocol(NamedTuple):
    max_noops: int
    sticky: float
    life_signal: bool


PROTOCOLS = {
    "noop": EvaluationProtocol(max_noops=30, sticky=0.0, life_signal=True),
    "sticky": EvaluationProtocol(max_noops=0, sticky=0.25, life_signal=False),
    # The same emulator settings as "noop". Only the step budget differs, which conf/env/atari100k.yaml sets.
    "atari100k": EvaluationProtocol(max_noops=30, sticky=0.0, life_signal=True),
}
_COUNTERS = ("_lives", "_scores", "_lengths", "_seeds")
# ALE terminates the process on these games.
_TWO_PLAYER_GAMES = ("combat", "joust", "maze_craze", "warlords")


class AtariVecEnv(VecEnv):
    """Copies of one game, with the papers' preprocessing: 4 frames a step, gray, 84x84, in stacks of 4.

    The agent may get clipped rewards and a termination at each lost life. ``info["episode"]``, from which SB3's logs
    and ``evaluate_policy`` take their scores, always holds the unclipped score of a full game.

    :param game: Such as ``"Pong"``, ``"MsPacman"`` or ``"ms_pacman"``.
    :param n_envs: The number of games that run in parallel.
    :param protocol: ``"noop"``, ``"sticky"`` or ``"atari100k"``; it sets the next three arguments, unless given.
    :param max_noops: A game starts with a random number of no-op frames, up to this.
    :param sticky: The probability, in each frame, that the previous action is repeated instead of the chosen one.
    :param life_signal: Report a termination at each lost life. The game continues.
    :param clip_rewards: Clip rewards to the range from -1 to 1.
    :param max_frames: A game is truncated after this many frames.
    :param screen_size: Height and width of a frame.
    :param n_stack: Frames in an observation.
    :param full_action_space: All 18 actions, instead of those that the game uses.
    :param seed: As ``VecEnv.seed``. An agent's own ``seed`` replaces it.
    :param threads: Threads that run the emulators; by default one per env, up to the CPU count. It has no effect
        on the results.
    :param render_mode: ``"rgb_array"`` renders the screen in color, from a second set of emulators.
    """

    def __init__(
        self,
        game: str,
        n_envs: int = 1,
        protocol: str = "noop",
        *,
        max_noops: int | None = None,
        sticky: float | None = None,
        life_signal: bool | None = None,
        clip_rewards: bool = True,
        max_frames: int = 108_000,
        screen_size: int = 84,
        n_stack: int = 4,
        full_action_space: bool = False,
        seed: int | None = None,
        threads: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        counts = {"n_envs": n_envs, "max_frames": max_frames, "screen_size": screen_size, "n_stack": n_stack}
        for name, count in counts.items():
            COUNT.check(name, count)
        make_choice_rule(*PROTOCOLS).check("protocol", protocol)
        (make_integer_rule(0) | NONE).check("max_noops", max_noops)
        (FRACTION | NONE).check("sticky", sticky)
        (FLAG | NONE).check("life_signal", life_signal)
        FLAG.check("clip_rewards", clip_rewards)
        FLAG.check("full_action_space", full_action_space)
        (make_integer_rule(0) | NONE).check("seed", seed)
        (COUNT | NONE).check("threads", threads)
        make_choice_rule(None, "rgb_array").check("render_mode", render_mode)
        self.game = _find_rom_name(game)
        defaults = PROTOCOLS[protocol]
        self.protocol = EvaluationProtocol(
            defaults.max_noops if max_noops is None else max_noops,
            defaults.sticky if sticky is None else sticky,
            defaults.life_signal if life_signal is None else life_signal,
        )
        self.clip_rewards = clip_rewards
        self.max_frames = max_frames
        self.render_mode = render_mode
        options: dict[str, object] = {
            "num_threads": min(threads or os.cpu_count() or 1, n_envs),
            "autoreset_mode": "SameStep",
            # ALE's own bound is exclusive.
            "noop_max": self.protocol.max_noops + 1,
            "repeat_action_probability": self.protocol.sticky,
            "max_num_frames_per_episode": max_frames,
            "full_action_space": full_action_space,
            # The papers use no automatic FIRE action. Rewards and lives are handled here, with the score.
            "use_fire_reset": False,
            "reward_clipping": False,
            "img_height": screen_size,
            "img_width": screen_size,
            "stack_num": n_stack,
        }
        self._emulators = AtariEmulators(self.game, n_envs, options, renders=render_mode is not None)
        self._pending_actions: np.ndarray | None = None
        self._lives, self._scores, self._lengths = np.zeros(n_envs, int), np.zeros(n_envs), np.zeros(n_envs, int)
        self._start_time = time.time()
        super().__init__(n_envs, self._emulators.observation_space, self._emulators.action_space)
        self.metadata["render_fps"] = 15  # type: ignore[assignment]
        if seed is not None:
            self.seed(seed)

    def reset(self) -> np.ndarray:
        """Start new games. A step that `step_async` began is discarded."""
        seeds = None if self._seeds[0] is None else [int(seed) % N_SEEDS for seed in self._seeds]  # type: ignore[arg-type]
        self._pending_actions = None
        observations, self._lives = self._emulators.reset(seeds)
        self._reset_seeds()
        self._scores, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Only store the actions, so that an interrupt before `step_wait` leaves no result in ALE's queue."""
        actions = np.asarray(actions).reshape(self.num_envs).astype(np.int64)
        if not 0 <= actions.min() <= actions.max() < self.action_space.n:  # type: ignore[attr-defined]
            raise ValueError(f"The actions {actions} are not all in {self.action_space}.")
        self._pending_actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        actions, self._pending_actions = self._pending_actions, None
        if actions is None:
            raise RuntimeError("Call `step_async` before `step_wait`.")
        observations, raw_rewards, terminated, truncated, info = self._emulators.step(actions)
        self._scores += raw_rewards
        self._lengths += 1
        # At the end of a game, `lives` already belongs to the next one.
        game_over, lives = terminated | truncated, info["lives"]
        dones = game_over | ((lives > 0) & (lives < self._lives)) if self.protocol.life_signal else game_over
        self._lives = lives
        infos: list[dict[str, Any]] = [
            {"lives": life_count, "TimeLimit.truncated": is_truncated}
            for life_count, is_truncated in zip(lives.tolist(), (truncated & ~terminated).tolist(), strict=True)
        ]
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = (info["final_obs"] if game_over[index] else observations)[
                index
            ].copy()
            if game_over[index]:
                infos[index]["episode"] = self._finish_episode(index)
        rewards = raw_rewards.astype(np.float32)
        return observations, rewards.clip(-1, 1) if self.clip_rewards else rewards, dones, infos

    def _finish_episode(self, index: np.intp) -> dict[str, float]:
        episode = {"r": float(self._scores[index]), "l": int(self._lengths[index]), "t": time.time() - self._start_time}
        self._scores[index] = self._lengths[index] = 0
        reference = get_reference_scores(self.game)
        return episode | ({} if reference is None else {"human_normalized": reference.normalize(episode["r"])})

    def state_dict(self) -> StateDict:
        """Return the state of all games. `load_state_dict` restores it by replaying each emulator's recent actions."""
        counters = {name: getattr(self, name).copy() for name in _COUNTERS}
        return {"emulators": self._emulators.state_dict(), "counters": counters}

    def load_state_dict(self, state: StateDict) -> None:
        self._emulators.load_state_dict(state["emulators"])
        vars(self).update({name: state["counters"][name].copy() for name in _COUNTERS}, _pending_actions=None)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self._emulators.screens)

    def close(self) -> None:
        self._emulators.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"The games run in C++ and have no `{attr_name}` to set: pass it to the constructor.")

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        raise AttributeError(f"The games run in C++ and have no method `{method_name}`.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Report a ``Monitor``, so that ``evaluate_policy`` takes full-game scores from ``info["episode"]``."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "ale-py's vector env cannot be saved or copied by pickle: use `state_dict` and `load_state_dict`"
        )


def is_ale_env(env: object) -> bool:
    """Whether ``env`` is ale-py's Gymnasium env, under any wrappers."""
    return isinstance(env, gym.Env) and hasattr(env.unwrapped, "ale")


def _find_rom_name(game: str) -> str:
    with require_extra():
        from ale_py import roms

    names = {normalize_game_name(name): name for name in roms.get_all_rom_ids() if name not in _TWO_PLAYER_GAMES}
    key = normalize_game_name(str(game))
    if key not in names:
        close_matches = [name for name in names if name in key and len(name) > 3] or difflib.get_close_matches(
            key, names
        )
        suggestion = "".join(f" Did you mean {names[match].title().replace('_', '')!r}?" for match in close_matches[:1])
        raise ValueError(f"`game` must be the name of a one-player Atari game, not {game!r}.{suggestion}")
    return names[key]

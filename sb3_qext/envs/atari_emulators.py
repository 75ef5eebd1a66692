"""ale-py's native vector env, with a log of its inputs. It cannot be cloned, so a restore replays the log."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from sb3_qext.tensors import StateDict

N_SEEDS = 2**31
# An emulator is reseeded at its first game over after this many steps, which bounds the log. Reseeding reloads the ROM,
# and takes as long as 400 steps.
RESEED_INTERVAL = 50_000
_SCREEN_OPTIONS = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}


class _ResetCall(NamedTuple):
    mask: list[bool]
    seeds: list[int] | None


class AtariEmulators:
    """Copies of one game.

    :param options: For ``ale_py.AtariVectorEnv``.
    :param renders: Run a second set of emulators with the same inputs, since ALE shows only the preprocessed frames.
    """

    def __init__(self, game: str, n_envs: int, options: dict[str, Any], *, renders: bool) -> None:
        self._game, self._n_envs, self._options, self._renders = game, n_envs, options, renders
        self._build_envs()
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space
        self.screens: np.ndarray | list[None] = [None] * n_envs
        self.seeds: list[int] | None = None
        """The seed that each emulator was last given."""
        self._log: list[bytes | tuple] = []
        self._seed_log_indices = np.zeros(n_envs, int)
        self._observations = np.empty(0)
        # Stays set if KeyboardInterrupt ends a call, which may leave an unread result in ALE's queue.
        self._is_call_in_progress = False

    def _build_envs(self) -> None:
        from ale_py.vector_env import AtariVectorEnv

        self._env = AtariVectorEnv(self._game, self._n_envs, **self._options)
        screen_options: dict[str, Any] = self._options | _SCREEN_OPTIONS
        self._screen_env = AtariVectorEnv(self._game, self._n_envs, **screen_options) if self._renders else None

    def reset(self, seeds: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
        """Start new games, and return their observations and lives."""
        if self._is_call_in_progress:
            self._build_envs()
            seeds = seeds or (self.seeds and list(map(_derive_seed, self.seeds)))
        if seeds is None and self.seeds is None:
            seeds = np.random.default_rng().integers(N_SEEDS, size=self._n_envs).tolist()
        self._is_call_in_progress = True
        observations, lives = self._apply_reset(_ResetCall([True] * self._n_envs, seeds))
        self._is_call_in_progress = False
        return observations, lives

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if self.seeds is None or self._is_call_in_progress:
            raise RuntimeError("Call `reset` before the first step, and after a step that was interrupted.")
        self._is_call_in_progress = True
        observations, rewards, terminated, truncated, info = self._apply_step(actions)
        if len(self._log) > RESEED_INTERVAL and "final_obs" in info:
            mask = (terminated | truncated) & (len(self._log) - self._seed_log_indices > RESEED_INTERVAL)
            if mask.any():
                seeds = [_derive_seed(self.seeds[index]) for index in np.flatnonzero(mask)]
                observations, info["lives"] = self._apply_reset(_ResetCall(mask.tolist(), seeds))
        self._is_call_in_progress = False
        return observations, rewards, terminated, truncated, info

    def _apply_step(self, actions: np.ndarray) -> tuple:
        self._log.append(actions.astype(np.uint8).tobytes())
        self._env.send(actions)
        if self._screen_env is not None:
            self.screens = self._screen_env.step(actions)[0][:, 0]
        result = self._env.recv()
        self._observations = result[0]
        return result

    def _apply_reset(self, reset: _ResetCall) -> tuple[np.ndarray, np.ndarray]:
        mask, seeds = np.array(reset.mask), reset.seeds and np.array(reset.seeds)
        arguments: dict[str, Any] = {"seed": seeds, "options": {"reset_mask": mask}}
        self._observations, info = self._env.reset(**arguments)
        if self._screen_env is not None:
            self.screens = self._screen_env.reset(**arguments)[0][:, 0]
        if reset.seeds is not None:
            all_seeds = np.array(self.seeds or reset.seeds)
            all_seeds[mask], self._seed_log_indices[mask] = reset.seeds, len(self._log)
            self.seeds = all_seeds.tolist()
            # A seed determines an emulator's full state, so its earlier inputs are not needed.
            first_index = self._seed_log_indices.min()
            del self._log[:first_index]
            self._seed_log_indices -= first_index
        self._log.append(tuple(reset))
        return self._observations, info["lives"]

    def state_dict(self) -> StateDict:
        return {"log": list(self._log), "digest": xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self._observations))}

    def load_state_dict(self, state: StateDict) -> None:
        if not state["log"] or (state == self.state_dict() and not self._is_call_in_progress):
            return
        # The log may start with a partial reset, which ALE allows only after a full one.
        self.reset(None)
        self._log, self._seed_log_indices[:], self._is_call_in_progress = [], 0, True
        for entry in state["log"]:
            if isinstance(entry, bytes):
                self._apply_step(np.frombuffer(entry, np.uint8).astype(np.int64))
            else:
                self._apply_reset(_ResetCall(*entry))
        self._is_call_in_progress = False
        if self.state_dict()["digest"] != state["digest"]:
            raise RuntimeError("replaying the saved actions gave other frames than the saved ones")

    def close(self) -> None:
        self._env.close()
        if self._screen_env is not None:
            self._screen_env.close()


def _derive_seed(previous_seed: int) -> int:
    return int(np.random.default_rng(previous_seed).integers(N_SEEDS))

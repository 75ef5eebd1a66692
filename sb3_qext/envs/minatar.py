"""MinAtar (Young and Tian 2019): five Atari games on a 10x10 grid, with one channel for each kind of object."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_qext.envs.atari_scores import normalize_game_name
from sb3_qext.extras import require_extra
from sb3_qext.tensors import StateDict

GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
_PIXELS_PER_CELL = 24


class MinAtarEnv(gym.Wrapper):
    """One game with all six actions and a sticky action probability of 0.1, as in the published results.

    :param game: Asterix, Breakout, Freeway, Seaquest or SpaceInvaders.
    :param kwargs: For MinAtar's own env, such as ``use_minimal_action_set`` or ``sticky_action_prob``.
    """

    def __init__(self, game: str, **kwargs: Any) -> None:
        names = {normalize_game_name(name): name for name in GAMES}
        if normalize_game_name(str(game)) not in names:
            choices = ", ".join(name.title().replace("_", "") for name in GAMES)
            raise ValueError(f"`game` must be one of {choices}, not {game!r}.")
        with require_extra():
            from minatar.gym import BaseEnv

        super().__init__(BaseEnv(names[normalize_game_name(game)], **kwargs))
        self.metadata = {**self.env.metadata, "render_fps": 15}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # MinAtar carries its sticky action into the next game, so a seed alone would not determine an episode.
        self.env.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        cells: Any = self.env.render()
        if self.render_mode != "rgb_array":
            return cells
        return (cells * 255).astype(np.uint8).repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1)

    def state_dict(self) -> StateDict:
        game = self.env.get_wrapper_attr("game")
        return {
            "variables": copy.deepcopy({name: value for name, value in vars(game.env).items() if name != "random"}),
            "last_action": game.last_action,
            "sticky_generator": game.random.get_state(legacy=False),
            # After a seeded reset, the sticky actions and the game share one generator.
            "game_generator": None if game.env.random is game.random else game.env.random.get_state(legacy=False),
        }

    def load_state_dict(self, state: StateDict) -> None:
        game = self.env.get_wrapper_attr("game")
        vars(game.env).update(copy.deepcopy(state["variables"]))
        game.last_action = state["last_action"]
        game.random = game.env.random = _restore_generator(state["sticky_generator"])
        if state["game_generator"] is not None:
            game.env.random = _restore_generator(state["game_generator"])


def _restore_generator(state: StateDict) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator

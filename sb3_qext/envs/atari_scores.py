"""Human-normalized Atari scores.

The scores of a random policy and of a human tester (no-op starts, 108,000 frames) are those of DeepMind's DQN Zoo
(``dqn_zoo/atari_data.py``, Apache-2.0).
"""

import csv
import functools
from importlib import resources
from typing import NamedTuple

import numpy as np


class ReferenceScores(NamedTuple):
    random: float
    human: float

    def normalize[Score: (float, np.ndarray)](self, score: Score) -> Score:
        return (score - self.random) / (self.human - self.random)


def normalize_game_name(game: str) -> str:
    """Return the same string for "MsPacman", "ms_pacman" and "Ms. Pac-Man"."""
    return "".join(filter(str.isalnum, game)).lower()


def get_reference_scores(game: str) -> ReferenceScores | None:
    """Return the scores of one of the 57 standard games, and None for any other."""
    return _load_reference_table().get(normalize_game_name(game))


def human_normalized[Score: (float, np.ndarray)](game: str, score: Score) -> Score:
    """Rescale a score, or an array of scores, so that a random policy has 0 and the human tester 1."""
    reference = get_reference_scores(game)
    if reference is None:
        raise ValueError(f"There are reference scores for the 57 standard Atari games, and {game!r} is not one.")
    return reference.normalize(score)


@functools.cache
def _load_reference_table() -> dict[str, ReferenceScores]:
    lines = (resources.files(__package__) / "atari_reference_scores.csv").read_text(encoding="utf-8").splitlines()
    return {
        normalize_game_name(row["game"]): ReferenceScores(float(row["random"]), float(row["human"]))
        for row in csv.DictReader(lines)
    }

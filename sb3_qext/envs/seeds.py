"""Disjoint blocks of env seeds: one for learning curves, one for final scores, and one per training seed.

SB3 seeds env ``i`` with ``seed + i``, so runs with neighboring seeds would share all their envs but one.
"""

import numpy as np

MAX_EPISODES = 500_000
MAX_ENVS = 1024


def get_curve_seeds(n_episodes: int) -> range:
    """Return the seeds of the episodes of each evaluation during training, which are the same for every run."""
    return range(n_episodes)


def get_final_seeds(n_episodes: int) -> range:
    """Return the seeds of the final evaluation, which are disjoint from those that select the best model."""
    return range(MAX_EPISODES, MAX_EPISODES + n_episodes)


def get_first_training_seed(run_seed: int) -> int:
    """Return the seed of a run's first training env. Env ``i`` has this seed plus ``i``."""
    return 2 * MAX_EPISODES + run_seed * MAX_ENVS


def derive_resume_seed(run_seed: int, step: int) -> int:
    """Return the seed of a new env in a resumed run, where ``run_seed`` would repeat the run's first episodes."""
    return int(np.random.default_rng([run_seed, step]).integers(2**31))

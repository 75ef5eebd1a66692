"""Regret and time of each maximizer, at its default sizes, on functions whose maximum is known.

    python benchmarks/maximizers.py

Regret is the gap to the maximum as a percentage of a uniformly random action's gap, over 20 batches of 128 problems.
Time is for one eager search over a batch of 128 states in the agents' default critic, on one thread.
"""

import math
import timeit
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch as th

from sb3_qext import ContinuousDQN
from sb3_qext.networks.maximizers import MAXIMIZERS, make_maximizer
from sb3_qext.randomness import GeneratorRandomness

BATCH_SIZE, BATCH_COUNT = 128, 20
Objective = Callable[[th.Tensor], th.Tensor]


# Each of these functions samples a batch of problems whose maximum over the box is zero.
def sample_maxima(dimension_count: int, count: int = 1) -> th.Tensor:
    return 1.6 * th.rand(BATCH_SIZE, count, dimension_count) - 0.8


def make_paraboloid_objective(dimension_count: int) -> Objective:
    maximum = sample_maxima(dimension_count)
    return lambda actions: -(actions - maximum).square().sum(dim=2)


def make_ridge_objective(dimension_count: int) -> Objective:
    """A rotated paraboloid whose curvatures span a factor of 100."""
    maximum, rotation, curvatures = (
        sample_maxima(dimension_count),
        th.linalg.qr(th.randn(BATCH_SIZE, dimension_count, dimension_count))[0],
        th.logspace(0, 2, dimension_count),
    )
    return lambda actions: -(((actions - maximum) @ rotation).square() * curvatures).sum(dim=2)


def make_corner_objective(dimension_count: int) -> Objective:
    """Linear, as in bang-bang control."""
    slope = th.randn(BATCH_SIZE, 1, dimension_count)
    return lambda actions: (actions * slope - slope.abs()).sum(dim=2)


def make_rastrigin_objective(dimension_count: int) -> Objective:
    """Rastrigin's function, with five local maxima along each axis."""
    maximum = sample_maxima(dimension_count)
    return lambda actions: ((5 * math.pi * (actions - maximum)).cos() - 1 - 2 * (actions - maximum).square()).sum(dim=2)


def make_gaussian_mixture_objective(dimension_count: int) -> Objective:
    """Four Gaussian modes, of which one is the global maximum."""
    centers, heights = sample_maxima(dimension_count, 4)[:, None], th.tensor([1.0, 0.7, 0.7, 0.7])
    return lambda actions: (
        (heights * (-8 / dimension_count * (actions[:, :, None] - centers).square().sum(dim=3)).exp()).amax(dim=2) - 1
    )


def measure_regret(name: str, make_objective: Callable[[int], Objective], dimension_count: int) -> float:
    th.manual_seed(0)
    randomness, maximizer = (
        GeneratorRandomness(np.random.default_rng(0), th.device("cpu")),
        make_maximizer(name, dimension_count),
    )
    gap = random_gap = 0.0
    for _ in range(BATCH_COUNT):
        objective = make_objective(dimension_count)
        gap += objective(maximizer(objective, randomness)[:, None]).mean().item()
        random_gap += objective(2 * th.rand(BATCH_SIZE, 64, dimension_count) - 1).mean().item()
    return abs(100 * gap / random_gap)


def measure_milliseconds(name: str, dimension_count: int) -> float:
    env = gym.wrappers.TransformAction(
        gym.make("Pendulum-v1"), lambda action: action[:1], gym.spaces.Box(-1, 1, (dimension_count,))
    )
    model, states = (
        ContinuousDQN("MlpPolicy", env, maximizer=name),
        np.random.default_rng(0).normal(size=(BATCH_SIZE, 3)),
    )
    return 1000 * min(timeit.repeat(lambda: model.predict(states, deterministic=True), number=1, repeat=30))


if __name__ == "__main__":
    th.set_num_threads(1)
    objective_factories = {
        "Bowl": make_paraboloid_objective,
        "Ridge": make_ridge_objective,
        "Corner": make_corner_objective,
        "Ripples": make_rastrigin_objective,
        "Hills": make_gaussian_mixture_objective,
    }
    print("| Dimensions | Maximizer | " + " | ".join(objective_factories) + " | ms |")
    print("|---|---|" + "---:|" * (len(objective_factories) + 1))
    for dimension_count in (1, 2, 4, 8, 16):
        for name in MAXIMIZERS:
            regrets = " | ".join(
                f"{measure_regret(name, make_objective, dimension_count):.1f}"
                for make_objective in objective_factories.values()
            )
            print(
                f"| {dimension_count} | `{name}` | {regrets} | {measure_milliseconds(name, dimension_count):.1f} |",
                flush=True,
            )

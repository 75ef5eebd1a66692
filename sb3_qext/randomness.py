"""Networks take their random numbers from an argument, and are deterministic when it is None.

No layer reads ``nn.Module.training`` for this, because SB3 collects experience in evaluation mode.
"""

from functools import cache
from typing import Protocol

import numpy as np
import torch as th

from sb3_qext.tensors import to_tensors


class Randomness(Protocol):
    """The methods are named after their distributions, as in NumPy."""

    def normal(self, *shape: int) -> th.Tensor: ...

    def uniform(self, *shape: int) -> th.Tensor: ...


class GeneratorRandomness:
    """Samples from a NumPy generator, whose stream and saved state are the same on every device."""

    def __init__(self, generator: np.random.Generator, device: th.device) -> None:
        self.generator = generator
        self.device = device

    def normal(self, *shape: int) -> th.Tensor:
        return to_tensors(self.generator.standard_normal(shape, np.float32), self.device)

    def uniform(self, *shape: int) -> th.Tensor:
        return to_tensors(self.generator.random(shape, np.float32), self.device)


class RepeatedNoise:
    """Repeats the normal sample that ``key`` seeds; a forward pass takes one. Uniform samples come from ``source``."""

    def __init__(self, key: int, source: GeneratorRandomness) -> None:
        self.key = key
        self.uniform = source.uniform
        self.normal = cache(GeneratorRandomness(np.random.default_rng(key), source.device).normal)

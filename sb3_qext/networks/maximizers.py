"""Searches for each state's best action in [-1, 1], for a batch of states.

All states use the same random numbers, so that a state's action does not depend on the rest of its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch as th

from sb3_qext.checks import COUNT
from sb3_qext.networks.cma import EvolutionStrategy
from sb3_qext.randomness import Randomness

Objective = Callable[[th.Tensor], th.Tensor]
"""Maps candidates ``[batch or 1, N, dimensions]`` to their values ``[batch, N]``."""

# Large enough that clipping puts some of the first candidates on the bounds, where the best action often is.
INITIAL_STD = 0.7


@dataclass(frozen=True)
class Maximizer:
    """The base of all searches. The result is the best candidate that was evaluated."""

    n_dimensions: int
    n_samples: int

    def __post_init__(self) -> None:
        for field in fields(self):
            COUNT.check(f"maximizer_kwargs[{field.name!r}]", getattr(self, field.name))

    @staticmethod
    def get_default_sizes(n_dimensions: int) -> dict[str, int]:
        raise NotImplementedError

    def __call__(self, objective: Objective, randomness: Randomness) -> th.Tensor:
        """Return ``[batch, dimensions]``."""
        evaluated: list[tuple[th.Tensor, th.Tensor]] = []

        def evaluate(candidates: th.Tensor) -> th.Tensor:
            values = objective(candidates)
            evaluated.append((candidates.detach().expand(values.shape[0], -1, -1), values.detach()))
            return values

        self._run_search(evaluate, randomness)
        candidates, values = (th.cat(tensors, dim=1) for tensors in zip(*evaluated, strict=True))
        return _gather_candidates(candidates, values.argmax(dim=1, keepdim=True)).squeeze(1)

    def _run_search(self, evaluate: Objective, randomness: Randomness) -> None:
        raise NotImplementedError

    def _sample_gaussian(self, mean: th.Tensor | float, std: th.Tensor | float, randomness: Randomness) -> th.Tensor:
        return (mean + std * randomness.normal(1, self.n_samples, self.n_dimensions)).clamp(-1, 1)

    def _check_at_most_n_samples(self, name: str) -> None:
        if getattr(self, name) > self.n_samples:
            raise ValueError(
                f"In `maximizer_kwargs`, `{name}` must not exceed `n_samples`, which is {self.n_samples}, "
                f"got {getattr(self, name)}."
            )


@dataclass(frozen=True)
class RandomSearch(Maximizer):
    """The best of ``n_samples`` uniform actions."""

    @staticmethod
    def get_default_sizes(n_dimensions: int) -> dict[str, int]:
        return {"n_samples": min(32 * n_dimensions, 256)}

    def _run_search(self, evaluate: Objective, randomness: Randomness) -> None:
        evaluate(2 * randomness.uniform(1, self.n_samples, self.n_dimensions) - 1)


@dataclass(frozen=True)
class CrossEntropyMethod(Maximizer):
    """Samples a diagonal Gaussian, and refits it to the best ``n_elites`` for the next round (Rubinstein 1999)."""

    n_elites: int
    n_rounds: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_most_n_samples("n_elites")

    @staticmethod
    def get_default_sizes(n_dimensions: int) -> dict[str, int]:
        n_samples = min(12 + 4 * n_dimensions, 64)
        return {"n_samples": n_samples, "n_elites": max(n_samples // 6, 4), "n_rounds": 1 + n_dimensions.bit_length()}

    def _run_search(self, evaluate: Objective, randomness: Randomness) -> None:
        candidates = self._sample_gaussian(0.0, INITIAL_STD, randomness)
        for _ in range(self.n_rounds - 1):
            elites = _select_top_candidates(candidates, evaluate(candidates), self.n_elites)
            mean = elites.mean(dim=1, keepdim=True)
            candidates = self._sample_gaussian(
                mean, (elites - mean).square().mean(dim=1, keepdim=True).sqrt(), randomness
            )
        evaluate(candidates)


@dataclass(frozen=True)
class CovarianceMatrixAdaptation(Maximizer):
    """CMA-ES, which also learns how the dimensions depend on each other. Candidates are clipped to the box."""

    n_rounds: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_samples < 4:
            raise ValueError(f"CMA-ES needs `maximizer_kwargs['n_samples']` of at least 4, got {self.n_samples}.")

    @staticmethod
    def get_default_sizes(n_dimensions: int) -> dict[str, int]:
        return {"n_samples": 16, "n_rounds": min(3 + n_dimensions, 20)}

    def _run_search(self, evaluate: Objective, randomness: Randomness) -> None:
        normal = randomness.normal(self.n_rounds, 1, self.n_samples, self.n_dimensions)
        strategy = EvolutionStrategy(normal.new_zeros(1, self.n_dimensions), INITIAL_STD, self.n_samples)
        for samples in normal[:-1]:
            candidates = strategy.sample_candidates(samples).clamp(-1, 1)
            strategy.update_distribution(_select_top_candidates(candidates, evaluate(candidates), self.n_samples))
        evaluate(strategy.sample_candidates(normal[-1]).clamp(-1, 1))


@dataclass(frozen=True)
class GradientAscent(Maximizer):
    """Ascends from the best ``n_starts`` of ``n_samples`` random actions, for ``n_rounds`` steps.

    A step uses only the gradient's sign, so the scale of the values has no effect. It is halved when the sign changes.
    """

    n_starts: int
    n_rounds: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_most_n_samples("n_starts")

    @staticmethod
    def get_default_sizes(n_dimensions: int) -> dict[str, int]:
        return {"n_samples": 16, "n_starts": 2, "n_rounds": min(3 + n_dimensions, 10)}

    def _run_search(self, evaluate: Objective, randomness: Randomness) -> None:
        candidates = self._sample_gaussian(0.0, INITIAL_STD, randomness)
        actions = _select_top_candidates(candidates, evaluate(candidates), self.n_starts)
        steps, directions = th.full_like(actions, 0.25), th.zeros_like(actions)
        for _ in range(self.n_rounds):
            with th.inference_mode(False), th.enable_grad():
                position = actions.clone().requires_grad_()
                (gradient,) = th.autograd.grad(evaluate(position).sum(), position)
            steps = th.where(gradient * directions < 0, steps / 2, steps)
            directions = gradient.sign()
            actions = (actions + steps * directions).clamp(-1, 1)
        evaluate(actions)


MAXIMIZERS: dict[str, type[Maximizer]] = {
    "cem": CrossEntropyMethod,
    "cma": CovarianceMatrixAdaptation,
    "gradient": GradientAscent,
    "random": RandomSearch,
}


def make_maximizer(name: str, n_dimensions: int, **sizes: int) -> Maximizer:
    """The defaults of ``sizes`` increase with the number of dimensions."""
    defaults = MAXIMIZERS[name].get_default_sizes(n_dimensions)
    for unknown_name in sizes.keys() - defaults.keys():
        raise ValueError(f"`maximizer_kwargs` for {name!r} may hold {', '.join(defaults)}, and not `{unknown_name}`.")
    return MAXIMIZERS[name](n_dimensions, **defaults | sizes)


def _gather_candidates(candidates: th.Tensor, indices: th.Tensor) -> th.Tensor:
    return candidates.expand(indices.shape[0], -1, -1).gather(1, indices[..., None].expand(-1, -1, candidates.shape[2]))


def _select_top_candidates(candidates: th.Tensor, values: th.Tensor, count: int) -> th.Tensor:
    """Return each state's ``count`` best candidates, sorted by descending value."""
    return _gather_candidates(candidates, values.topk(count, dim=1).indices)

"""The categorical returns that a bootstrap strategy receives, as a type that is distinct from a tensor of values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Never

import torch as th

from sb3_qext.learning.distributions import ReturnDistribution
from sb3_qext.networks.action_values import ActionTable

type Operand = th.Tensor | float


@dataclass(frozen=True)
class CategoricalReturns:
    """Arithmetic acts on ``values``, so ``0.5 * returns + 1`` means the same as for scalar and quantile returns.

    :param values: ``[atoms]`` or ``[batch, atoms]``.
    :param probabilities: ``[batch, atoms]``.
    """

    values: th.Tensor
    probabilities: th.Tensor

    @property
    def shape(self) -> th.Size:
        return self.probabilities.shape

    def compute_mean(self) -> th.Tensor:
        return (self.probabilities * self.values).sum(dim=-1)

    def clamp(self, min: float | None = None, max: float | None = None) -> CategoricalReturns:
        return CategoricalReturns(self.values.clamp(min, max), self.probabilities)

    def __neg__(self) -> CategoricalReturns:
        return CategoricalReturns(-self.values, self.probabilities)

    def __add__(self, other: Operand) -> CategoricalReturns:
        return self._map_values(th.add, other)

    def __sub__(self, other: Operand) -> CategoricalReturns:
        return self._map_values(th.sub, other)

    def __rsub__(self, other: Operand) -> CategoricalReturns:
        return -self + other

    def __mul__(self, other: Operand) -> CategoricalReturns:
        return self._map_values(th.mul, other)

    def __truediv__(self, other: Operand) -> CategoricalReturns:
        return self._map_values(th.div, other)

    __radd__, __rmul__ = __add__, __mul__

    def _map_values(self, operation: Callable[[th.Tensor, Operand], th.Tensor], other: Operand) -> CategoricalReturns:
        if isinstance(other, CategoricalReturns) or (
            isinstance(other, th.Tensor) and other.shape[-1:] not in ((), (1,))
        ):
            raise _make_operation_error(f"`{operation.__name__}` with an operand of shape {list(other.shape)}")
        return CategoricalReturns(operation(self.values, other), self.probabilities)

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *_: object, **__: object) -> Never:
        # Tensor operators convert a TypeError to NotImplemented, and Python then calls the reflected method above.
        raise _make_operation_error(f"`torch.{function.__name__}`")


def _make_operation_error(operation: str) -> TypeError:
    return TypeError(
        f'{operation} is undefined for the returns of `distribution="categorical"`, which are `CategoricalReturns`. '
        "They support negation, `clamp`, and +, -, * and / with a number or a [batch, 1] tensor. For other operations, "
        "build `CategoricalReturns(values, probabilities)` from their two fields."
    )


class CategoricalView:
    """Wraps a categorical distribution or its action values, so that probabilities are `CategoricalReturns`."""

    def __init__(self, wrapped: ReturnDistribution | ActionTable, atoms: th.Tensor) -> None:
        self._wrapped = wrapped
        self._atoms = atoms

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self._wrapped, name)
        if name in ("decode", "expected"):
            return lambda tensor: CategoricalReturns(self._atoms, attribute(tensor))
        return CategoricalReturns.compute_mean if name == "mean" else attribute

"""The representation, Bellman backup and loss of an action's return.

A network gives K *outputs* per action. `decode` turns them into *returns*, a form in which actions can be averaged:
the value itself, the probability of each atom, or the position of each quantile.
"""

import math
from typing import cast

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_qext.backends.module_access import declare_buffer
from sb3_qext.networks.action_values import OutputDistribution
from sb3_qext.networks.heads import N_COSINES
from sb3_qext.randomness import Randomness
from sb3_qext.tensors import supports_float64

# A support that has not been fitted yet is so narrow that any reward falls outside it.
UNFITTED_BOUND = 1e-12


class ReturnDistribution(nn.Module):
    """The base of all representations: K equally likely values of the return."""

    n_outputs = 1
    scalar = False
    """The one output is the Q-value itself."""
    implicit = False
    """The network takes quantile fractions as an input, and has one output for each."""
    bounded = False
    """A backup can fall outside what the distribution can represent."""
    has_unit = True
    """Outputs and losses grow with the rewards, so that `normalize_rewards` applies."""

    def fractions(self, batch_size: int, randomness: Randomness | None) -> th.Tensor | None:
        """Return the quantile fraction of each output, ``[batch or 1, K]``, if outputs are quantiles."""
        return None

    def decode(self, outputs: th.Tensor) -> th.Tensor:
        return outputs

    def mean(self, returns: th.Tensor) -> th.Tensor:
        """Reduce ``[..., K]`` to the expected return ``[...]``."""
        return returns.mean(dim=-1)

    def pool(self, outputs: th.Tensor) -> th.Tensor:
        """Reduce ``[batch, branches, K]`` to the outputs ``[batch, K]`` that decode to the mean of their returns."""
        return outputs.mean(dim=1)

    def backup(self, rewards: th.Tensor, discounts: th.Tensor, next_returns: th.Tensor) -> th.Tensor:
        """Return ``reward + discount * next return`` as ``[batch, K]``, from ``[batch]`` and ``[batch, K]``."""
        return th.addcmul(rewards.unsqueeze(1), discounts.unsqueeze(1), next_returns)

    def loss(self, outputs: th.Tensor, targets: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        """Return the loss of each sample, ``[batch]``, from ``[batch, K]``."""
        raise NotImplementedError

    def priorities(self, outputs: th.Tensor, targets: th.Tensor, losses: th.Tensor) -> th.Tensor:
        """Return each sample's priority for replay, ``[batch]``."""
        return losses


class Scalar(ReturnDistribution):
    """The expected return alone (Mnih et al. 2015), under the Huber loss, or the squared one if there is no delta."""

    scalar = True

    def __init__(self, huber_delta: float | None = 1.0) -> None:
        super().__init__()
        self.huber_delta = huber_delta

    def loss(self, outputs: th.Tensor, targets: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        if self.huber_delta is None:
            return F.mse_loss(outputs, targets, reduction="none").squeeze(1)
        return F.huber_loss(outputs, targets, reduction="none", delta=self.huber_delta).squeeze(1)

    def priorities(self, outputs: th.Tensor, targets: th.Tensor, losses: th.Tensor) -> th.Tensor:
        return (targets - outputs).abs().squeeze(1)


class Categorical(ReturnDistribution):
    """Probabilities on evenly spaced atoms, under the cross-entropy loss (C51; Bellemare et al. 2017)."""

    bounded = True
    has_unit = False
    atoms: th.Tensor = declare_buffer()

    def __init__(self, n_atoms: int, v_min: float = -UNFITTED_BOUND, v_max: float = UNFITTED_BOUND) -> None:
        super().__init__()
        self.n_outputs = n_atoms
        self.register_buffer("atoms", th.linspace(v_min, v_max, n_atoms))

    def decode(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.softmax(dim=-1)

    def mean(self, returns: th.Tensor) -> th.Tensor:
        return (returns * self.atoms).sum(dim=-1)

    def pool(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.log_softmax(dim=2).logsumexp(dim=1) - math.log(outputs.shape[1])

    def backup(self, rewards: th.Tensor, discounts: th.Tensor, next_returns: th.Tensor) -> th.Tensor:
        return project_onto_atoms(super().backup(rewards, discounts, self.atoms), next_returns, self.atoms)

    def loss(self, outputs: th.Tensor, targets: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        return -(targets * outputs.log_softmax(dim=1)).sum(dim=1)


def get_atoms(distribution: OutputDistribution) -> th.Tensor:
    """Return the atoms of a bounded ``distribution``."""
    return cast("Categorical", distribution).atoms


def is_support_fitted(atoms: th.Tensor) -> bool:
    return float(atoms[-1] - atoms[0]) > 4 * UNFITTED_BOUND


def project_onto_atoms(values: th.Tensor, probabilities: th.Tensor, atoms: th.Tensor) -> th.Tensor:
    """Split the probability of each value ``[batch, N]`` between its two nearest atoms, giving ``[batch, atoms]``."""
    last_index = len(atoms) - 1
    positions = ((values - atoms[0]) / (atoms[-1] - atoms[0]) * last_index).clamp(0, last_index)
    if positions.is_cuda:
        # `scatter_add` sums in a varying order there, so a seeded run would not repeat.
        distances = (positions.unsqueeze(2) - th.arange(last_index + 1, device=positions.device)).abs()
        return (probabilities.unsqueeze(2) * (1 - distances).clamp(min=0)).sum(dim=1)
    # A NaN must reach the loss, where it is reported, and not the index.
    lower_indices = positions.nan_to_num().floor().clamp(max=last_index - 1)
    upper_probabilities = probabilities * (positions - lower_indices)
    projected = probabilities.new_zeros(len(probabilities), last_index + 1)
    lower_indices = lower_indices.long()
    projected = projected.scatter_add(1, lower_indices, probabilities - upper_probabilities)
    return projected.scatter_add(1, lower_indices + 1, upper_probabilities)


class Quantile(ReturnDistribution):
    """Quantiles at the midpoints of K equal bins, under the quantile Huber loss (QR-DQN; Dabney et al. 2017)."""

    midpoints: th.Tensor

    def __init__(self, n_quantiles: int, huber_delta: float = 1.0) -> None:
        super().__init__()
        self.n_outputs = n_quantiles
        self.huber_delta = huber_delta
        self.register_buffer("midpoints", (th.arange(n_quantiles)[None] + 0.5) / n_quantiles, persistent=False)

    def fractions(self, batch_size: int, randomness: Randomness | None) -> th.Tensor:
        return self.midpoints

    def loss(self, outputs: th.Tensor, targets: th.Tensor, fractions: th.Tensor | None) -> th.Tensor:
        assert fractions is not None
        compute_loss = compute_quantile_huber if supports_float64(outputs.device) else compute_pairwise_quantile_huber
        return compute_loss(outputs, targets, fractions, self.huber_delta)


def compute_quantile_huber(quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, delta: float) -> th.Tensor:
    """``Σ_i mean_j |τ_i - 1[y_j < θ_i]| huber(y_j - θ_i) / δ``, for θ ``[batch, N]`` and y ``[batch, M]``.

    Each θ splits the sorted targets at θ - δ, θ and θ + δ into four ranges, and a range's loss follows from its count,
    sum and sum of squares. So there is no table of all N x M pairs.
    """
    # Centered and in double precision, since sums of squares cancel.
    targets = targets.sort(dim=1).values.double()
    center = targets.mean(dim=1, keepdim=True)
    y, theta = targets - center, quantiles.double() - center
    edges = th.cat([theta - delta, theta, theta + delta], dim=1).detach()
    counts_below = th.searchsorted(y, edges)
    count_low, count_middle, count_high = counts_below.chunk(3, dim=1)
    (sum_low, sum_middle, sum_high), (squares_low, squares_middle, squares_high) = (
        F.pad(powers.cumsum(dim=1), (1, 0)).gather(1, counts_below).chunk(3, dim=1) for powers in (y, y * y)
    )

    def sum_quadratic_losses(count: th.Tensor, total: th.Tensor, squares: th.Tensor) -> th.Tensor:
        return (squares + theta * (count * theta - 2 * total)) / (2 * delta)

    below = count_low * (theta - delta / 2) - sum_low
    below = below + sum_quadratic_losses(count_middle - count_low, sum_middle - sum_low, squares_middle - squares_low)
    above = y.sum(dim=1, keepdim=True) - sum_high - (y.shape[1] - count_high) * (theta + delta / 2)
    above = above + sum_quadratic_losses(
        count_high - count_middle, sum_high - sum_middle, squares_high - squares_middle
    )
    return (((1 - fractions) * below + fractions * above).sum(dim=1) / y.shape[1]).to(quantiles.dtype)


def compute_pairwise_quantile_huber(
    quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, delta: float
) -> th.Tensor:
    """`compute_quantile_huber` from all N x M pairs: slower, but accurate in single precision."""
    errors = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    weights = (fractions.unsqueeze(2) - (errors < 0).float()).abs()
    return (weights * F.smooth_l1_loss(errors, th.zeros_like(errors), reduction="none", beta=delta)).mean(2).sum(1)


class Implicit(Quantile):
    """Quantiles at random fractions (IQN; Dabney et al. 2018), or at midpoints in a deterministic forward pass."""

    implicit = True

    def __init__(self, n_quantiles: int, huber_delta: float = 1.0) -> None:
        # A coarser grid would meet the embedding's fastest cosines only at their peaks, and bias the mean.
        super().__init__(max(n_quantiles, N_COSINES), huber_delta)
        self.n_outputs = n_quantiles

    def fractions(self, batch_size: int, randomness: Randomness | None) -> th.Tensor:
        return self.midpoints if randomness is None else randomness.uniform(batch_size, self.n_outputs)

"""CMA-ES for a batch of independent problems, with the constants and the active update of Hansen's tutorial (2016)."""

import math

import numpy as np
import torch as th

_MIN_VARIANCE = 1e-12
# Enough for variances that differ by a factor of 10,000.
_ROOT_ITERATIONS = 16


class EvolutionStrategy:
    """Each problem has its own mean ``[batch, D]``, step size ``[batch, 1]`` and covariance ``[batch, D, D]``.

    They start with a batch size of 1, and are broadcast in the first call of `update_distribution`.
    """

    def __init__(self, mean: th.Tensor, sigma: float, n_samples: int) -> None:
        n = self._n_dimensions = mean.shape[1]
        self._n_parents = n_samples // 2
        log_weights = np.log((n_samples + 1) / 2) - np.log(np.arange(1, n_samples + 1))
        positive_weights, negative_weights = log_weights[: self._n_parents], log_weights[self._n_parents :]
        mu = self._effective_parents = float(positive_weights.sum() ** 2 / (positive_weights**2).sum())

        self._rank_one_rate = 2 / ((n + 1.3) ** 2 + mu)
        self._rank_mu_rate = min(1 - self._rank_one_rate - 1e-8, 2 * (mu - 2 + 1 / mu) / ((n + 2) ** 2 + mu))
        self._sigma_path_rate = (mu + 2) / (n + mu + 5)
        self._covariance_path_rate = (4 + mu / n) / (n + 4 + 2 * mu / n)
        self._damping = 1 + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1) + self._sigma_path_rate
        self._expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))

        # The worse half has negative weights, scaled so that the covariance stays positive definite.
        negative_scale = min(
            1 + self._rank_one_rate / self._rank_mu_rate,
            1 + 2 * negative_weights.sum() ** 2 / (negative_weights**2).sum() / (mu + 2),
            (1 - self._rank_one_rate - self._rank_mu_rate) / (n * self._rank_mu_rate),
        )
        self._weights = mean.new_tensor(
            [
                *(positive_weights / positive_weights.sum()).tolist(),
                *(negative_scale * negative_weights / -negative_weights.sum()).tolist(),
            ]
        )

        self.mean = mean
        self.sigma = mean.new_full((1, 1), sigma)
        self.covariance = self._root = self._inverse_root = th.eye(n, dtype=mean.dtype, device=mean.device)[None]
        self._sigma_path = self._covariance_path = th.zeros_like(mean)
        self._generation = 0

    def sample_candidates(self, normal: th.Tensor) -> th.Tensor:
        """Map standard normal samples ``[batch or 1, N, D]`` to candidates."""
        return self.mean[:, None] + self.sigma[..., None] * (normal @ self._root)

    def update_distribution(self, sorted_candidates: th.Tensor) -> None:
        """Update the distribution from the candidates ``[batch, N, D]``, sorted by descending value."""
        self._generation += 1
        steps = (sorted_candidates - self.mean[:, None]) / self.sigma[..., None]
        whitened = steps @ self._inverse_root
        parent_weights = self._weights.clamp(min=0)[:, None]
        mean_step = (parent_weights * steps).sum(dim=1)
        self.mean = self.mean + self.sigma * mean_step

        self._sigma_path = self._update_path(
            self._sigma_path, (parent_weights * whitened).sum(dim=1), self._sigma_path_rate
        )
        path_length = self._sigma_path.norm(dim=1, keepdim=True) / self._expected_norm
        self.sigma = self.sigma * (self._sigma_path_rate / self._damping * (path_length - 1)).exp()

        # The covariance path is stalled while the step size is far too small (h_σ in the tutorial).
        bias_correction = math.sqrt(1 - (1 - self._sigma_path_rate) ** (2 * (self._generation + 1)))
        h_sigma = (path_length / bias_correction < 1.4 + 2 / (self._n_dimensions + 1)).to(sorted_candidates.dtype)
        rate = self._covariance_path_rate
        path = self._covariance_path = self._update_path(self._covariance_path, h_sigma * mean_step, rate)

        weights = (
            th.where(self._weights < 0, self._n_dimensions / (whitened.square().sum(dim=2) + 1e-8), 1) * self._weights
        )
        decay = (
            1 - self._rank_one_rate * (1 - (1 - h_sigma) * rate * (2 - rate)) - self._rank_mu_rate * self._weights.sum()
        )
        self.covariance = (
            decay[..., None] * self.covariance
            + self._rank_one_rate * path[:, :, None] * path[:, None, :]
            + self._rank_mu_rate * (weights[..., None] * steps).mT @ steps
        )
        # ONNX has no eigendecomposition.
        root_function = compute_roots_iteratively if th.compiler.is_exporting() else compute_roots
        self._root, self._inverse_root = root_function(self.covariance)

    def _update_path(self, path: th.Tensor, step: th.Tensor, rate: float) -> th.Tensor:
        return (1 - rate) * path + math.sqrt(rate * (2 - rate) * self._effective_parents) * step


def compute_roots(covariance: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the symmetric square root and its inverse."""
    variances, eigenvectors = th.linalg.eigh(covariance)
    deviations = variances.clamp(min=_MIN_VARIANCE).sqrt()[:, None]
    return (eigenvectors * deviations) @ eigenvectors.mT, (eigenvectors / deviations) @ eigenvectors.mT


def compute_roots_iteratively(covariance: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """`compute_roots` with matrix products only, by the coupled Newton-Schulz iteration."""
    norm = covariance.square().sum(dim=(1, 2), keepdim=True).sqrt()
    identity = th.eye(covariance.shape[1], dtype=covariance.dtype, device=covariance.device)
    root, inverse, scaled_identity = covariance / norm, identity.expand_as(covariance), 1.5 * identity
    for _ in range(_ROOT_ITERATIONS):
        correction = scaled_identity - 0.5 * (inverse @ root)
        root, inverse = root @ correction, correction @ inverse
    return root * norm.sqrt(), inverse / norm.sqrt()

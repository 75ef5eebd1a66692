"""The statistics of Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice", and their intervals.

A statistic takes one array of scores per task, with the runs along the last axis. Tasks have equal weight, even if
their run counts differ.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special, stats

# Values that differ by less than this fraction of their magnitude are equal up to rounding.
RELATIVE_TOLERANCE = 1e-9
UPPER_QUANTILE = 0.975

type Scores = Sequence[np.ndarray]
type Statistic = Callable[[Scores], np.ndarray]
type Bounds = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval. ``low`` and ``high`` are NaN if there is no interval.

    :param samples: The per-run values that ``value`` aggregates, for figures that show each run.
    """

    value: float
    low: float = math.nan
    high: float = math.nan
    samples: tuple[float, ...] = ()

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def clip_interval(self, bounds: Bounds) -> Self:
        """Clip to ``bounds``, and drop an interval of zero width: equal runs do not prove that the variance is zero."""
        low, high = np.clip([self.low, self.high], *bounds).tolist()
        if not high - low > RELATIVE_TOLERANCE * abs(self.value):
            low = high = math.nan
        return replace(self, low=low, high=high)

    def align_interval(self, null_value: float, *, is_significant: bool) -> Self:
        """Make the interval agree with a test: it extends past ``null_value`` only if the test did not reject it."""
        if not self.has_interval:
            return self
        if not is_significant:
            return replace(self, low=min(self.low, null_value), high=max(self.high, null_value))
        return self.clip_interval((null_value, math.inf) if self.value > null_value else (-math.inf, null_value))


@dataclass(frozen=True)
class Band:
    """An array of values, each with an interval. ``low`` and ``high`` are NaN where there is none."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        return cls(values, np.full_like(values, np.nan, dtype=float), np.full_like(values, np.nan, dtype=float))

    def clip_intervals(self, bounds: Bounds) -> Self:
        return replace(self, low=np.clip(self.low, *bounds), high=np.clip(self.high, *bounds))

    def to_estimate(self, bounds: Bounds) -> Estimate:
        """Convert a band of one value."""
        return Estimate(float(self.value), float(self.low), float(self.high)).clip_interval(bounds)


def compute_mean(scores: Scores) -> np.ndarray:
    return np.mean([task_scores.mean(axis=-1) for task_scores in scores], axis=0)


def compute_median(scores: Scores) -> np.ndarray:
    """Return the median of the task means."""
    return np.median([task_scores.mean(axis=-1) for task_scores in scores], axis=0)


def compute_iqm(scores: Scores) -> np.ndarray:
    """Return the interquartile mean: the mean of all runs except the lowest and the highest quarter."""
    pooled = np.concatenate(scores, axis=-1)
    run_counts = np.array([task_scores.shape[-1] for task_scores in scores])
    if (run_counts == run_counts[0]).all():
        return stats.trim_mean(pooled, 0.25, axis=-1)
    # A weighted trim. Without weights, a variant would gain from failed runs on its worst task.
    order = pooled.argsort(axis=-1)
    trim_fraction = run_counts.sum() // 4 / run_counts.sum()
    run_weights = np.repeat(1 / (run_counts * len(run_counts)), run_counts)
    cumulative_weights = run_weights[order].cumsum(axis=-1).clip(trim_fraction, 1 - trim_fraction)
    weights = np.diff(cumulative_weights, prepend=trim_fraction)
    return np.average(np.take_along_axis(pooled, order, -1), axis=-1, weights=weights)


def compute_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs that score above each threshold, along a new first axis."""
    return compute_mean([np.less.outer(thresholds, task_scores) for task_scores in scores])


def compute_improvement_probability(scores: Scores, baseline_scores: Scores) -> np.ndarray:
    """Return the probability that a run scores above a baseline run on a random task. A tie counts half."""
    probabilities = []
    for variant, baseline in zip(scores, baseline_scores, strict=True):
        n, m = variant.shape[-1], baseline.shape[-1]
        ranks = stats.rankdata(np.concatenate([variant, baseline], axis=-1), axis=-1)
        mann_whitney_u = ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2
        probabilities.append(mann_whitney_u / (n * m))
    return np.mean(probabilities, axis=0)


def compute_standard_error_band(values: np.ndarray) -> Band:
    """Return the mean over the last axis, plus and minus one standard error."""
    mean, run_count = values.mean(axis=-1), values.shape[-1]
    if run_count < 2:
        return Band.from_values(mean)
    standard_error = values.std(axis=-1, ddof=1) / math.sqrt(run_count)
    return Band(mean, mean - standard_error, mean + standard_error)


def estimate_mean(values: np.ndarray, bounds: Bounds) -> Estimate:
    """Return the mean of one task's runs with Student's t interval, clipped to ``bounds``."""
    band = compute_standard_error_band(values)
    # stats.t.ppf is equivalent, but its argument checks are slow.
    margin = special.stdtrit(len(values) - 1, UPPER_QUANTILE) * (band.high - band.value)
    return Band(band.value, band.value - margin, band.value + margin).to_estimate(bounds)


def bootstrap_statistic(statistic: Statistic, scores: Scores, *, seed: int, resample_count: int = 2000) -> Band:
    """Return ``statistic`` with a stratified bootstrap interval, or without one if a task has a single run.

    The percentile interval is too narrow for few runs: resampling n runs shrinks their variance by (n − 1) / n and
    treats it as known. It is therefore widened by Bessel's correction and by the ratio of Student's t quantile, at the
    Welch–Satterthwaite degrees of freedom, to the normal quantile. The factor tends to 1 as n grows.
    """
    value = statistic(scores)
    run_counts = np.array([task_scores.shape[-1] for task_scores in scores])
    if run_counts.min() < 2:
        return Band.from_values(value)

    def compute_with_task_means(*resampled: np.ndarray, axis: int) -> np.ndarray:
        return np.stack(np.broadcast_arrays(statistic(resampled), *(sample.mean(axis) for sample in resampled)))

    with warnings.catch_warnings():
        # SciPy warns if all runs have the same score.
        warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)
        draws = stats.bootstrap(
            scores, compute_with_task_means, n_resamples=resample_count, axis=-1, method="percentile", rng=seed
        ).bootstrap_distribution
    low, high = np.quantile(draws[0], [1 - UPPER_QUANTILE, UPPER_QUANTILE], axis=-1)

    # The part of the statistic's variance that each task explains, by regression on that task's mean.
    centered = draws - draws.mean(axis=-1, keepdims=True)
    covariances, task_variances = (centered[0] * centered[1:]).mean(axis=-1), centered[1:].var(axis=-1)
    explained = covariances**2 / np.where(task_variances > 0, task_variances, np.inf)
    explained = np.moveaxis(np.where(explained.sum(axis=0) > 0, explained, 1.0), 0, -1)
    fractions = explained / explained.sum(axis=-1, keepdims=True) * run_counts / (run_counts - 1)
    degrees_of_freedom = fractions.sum(axis=-1) ** 2 / (fractions**2 / (run_counts - 1)).sum(axis=-1)
    quantile_ratio = special.stdtrit(degrees_of_freedom, UPPER_QUANTILE) / special.ndtri(UPPER_QUANTILE)
    factor = np.sqrt(fractions.sum(axis=-1)) * quantile_ratio
    return Band(value, value - factor * np.maximum(value - low, 0), value + factor * np.maximum(high - value, 0))

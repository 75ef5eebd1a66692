"""Permutation tests of differences in mean score, with a step-down correction over a family of tests.

The statistic is Welch's t. Its null distribution comes from reassigning the runs of the two variants within each task,
so it assumes nothing about the distribution of returns.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from sb3_qext.experiments.report.statistics import RELATIVE_TOLERANCE, UPPER_QUANTILE, Estimate

# Below the documented 5%, since the correction is approximate for tests that share a baseline, and for sampled
# permutations. benchmarks/report_calibration.py measures the actual rate.
SIGNIFICANCE_LEVEL = 0.04
MAX_SEED_COUNT = 200
# The estimate is rough, so large counts are rounded up.
_SEED_COUNT_CANDIDATES = np.r_[2:20, 20:50:5, 50 : MAX_SEED_COUNT + 1 : 10]
_TARGET_POWER = 0.8
# Recommended when a single seed gives no variance to plan with.
_DEFAULT_SEED_COUNT = 5
_PERMUTATION_COUNT = 4000
# A fraction of the total variance. It keeps t finite for variants whose runs are all equal.
_VARIANCE_FLOOR = 1e-6
_TIE_TOLERANCE = 1e-7

type Verdict = Literal["better", "worse", "inconclusive", "tied", "identical"]


class Stratum(NamedTuple):
    """The scores of two variants on one task, each of shape ``[metric, run]``."""

    variant: np.ndarray
    baseline: np.ndarray


@dataclass(frozen=True)
class Sample:
    """The data of one comparison. Its difference is the mean of the strata's differences in mean score.

    :param score_range: The width of the range of known scores, which bounds the difference.
    """

    strata: Sequence[Stratum]
    score_range: float = math.inf

    @property
    def run_counts(self) -> list[int]:
        return [scores.shape[1] for stratum in self.strata for scores in stratum]


@dataclass(frozen=True)
class ComparisonResult:
    """The outcome of one comparison in one metric.

    :param difference: Variant minus baseline. Its interval includes zero if the verdict is inconclusive.
    :param required_seed_count: For an inconclusive result, the approximate seed count per variant that would detect
        the observed difference. None for other verdicts, or if it exceeds ``MAX_SEED_COUNT``.
    """

    difference: Estimate
    p_value: float
    verdict: Verdict
    required_seed_count: int | None = None

    @property
    def is_significant(self) -> bool:
        return self.verdict in ("better", "worse")

    def format_evidence(self) -> str:
        """Return the p-value of a significant result, or the seed count that an inconclusive one needs."""
        if self.is_significant:
            return "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        if self.verdict != "inconclusive":
            return ""
        if self.required_seed_count is None:
            return f"needs over {MAX_SEED_COUNT} seeds"
        return f"needs about {self.required_seed_count} seeds"

    def describe(self) -> str:
        """Return the result as one sentence."""
        difference = self.difference
        interval = f" [{difference.low:z.4g}, {difference.high:z.4g}]" if difference.has_interval else ""
        verdict = ", ".join(filter(None, [self.verdict, self.format_evidence()]))
        return f"The mean returns differ by {difference.value:+z.4g}{interval}: {verdict}."


def compare_returns(returns: Sequence[float], baseline_returns: Sequence[float]) -> ComparisonResult:
    """Compare two sets of final returns, one per seed. A significant result needs about four seeds on each side."""
    stratum = Stratum(np.array([returns], dtype=float), np.array([baseline_returns], dtype=float))
    if not all(scores.size and np.isfinite(scores).all() for scores in stratum):
        raise ValueError(
            f"Expected at least one return on each side, all finite, got {returns} and {baseline_returns}."
        )
    return compare_samples([Sample([stratum], float(np.ptp(np.hstack(stratum))))])[0][0]


def compare_samples(samples: Sequence[Sample]) -> list[list[ComparisonResult]]:
    """Test every metric of every sample as one family. The result is indexed by sample and then by metric."""
    if not samples:
        return []
    return [
        [_build_result(sample, metric, p_value, len(samples)) for metric, p_value in enumerate(p_values.tolist())]
        for sample, p_values in zip(samples, compute_adjusted_p_values(samples), strict=True)
    ]


def compute_adjusted_p_values(samples: Sequence[Sample]) -> np.ndarray:
    """Return two-sided p-values of shape ``[sample, metric]``, adjusted for the family-wise error rate.

    The hypotheses are visited in order of decreasing |t|. The adjusted p-value bounds the probability that any
    remaining hypothesis reaches that |t| by chance: it sums over samples the permutation probability that the sample's
    largest remaining |t| does. Holm's method multiplies the p-value by the family size instead, which with five seeds
    (p ≥ 2 / 252) could reject nothing in a family of seven.

    A hypothesis that no assignment of its runs could reject is excluded from the family and keeps its raw p-value.
    """
    null_distributions = [_compute_null_distribution(sample, seed) for seed, sample in enumerate(samples)]
    thresholds = np.array([null[:, 0] for null in null_distributions]) * (1 - _TIE_TOLERANCE)
    p_values = np.array(
        [(null >= row[:, None]).mean(axis=1) for null, row in zip(null_distributions, thresholds, strict=True)]
    )
    min_p_values = [
        (null >= null.max(axis=1, keepdims=True) * (1 - _TIE_TOLERANCE)).mean(axis=1) for null in null_distributions
    ]
    testable = np.flatnonzero(np.array(min_p_values) <= SIGNIFICANCE_LEVEL)
    order = testable[np.argsort(-thresholds.flat[testable], kind="stable")]
    sample_indices, metric_indices = np.unravel_index(order, thresholds.shape)
    sorted_thresholds = thresholds.flat[order]

    tail_sums = np.zeros(len(order))
    for sample_index, null in enumerate(null_distributions):
        ranks = np.flatnonzero(sample_indices == sample_index)
        start = 0
        for index, rank in enumerate(ranks.tolist()):
            maxima = np.sort(null[metric_indices[ranks[index:]]].max(axis=0))
            steps = slice(start, rank + 1)
            tail_sums[steps] += (len(maxima) - np.searchsorted(maxima, sorted_thresholds[steps])) / len(maxima)
            start = rank + 1
    p_values.flat[order] = np.maximum.accumulate(tail_sums).clip(max=1)
    return p_values


def _compute_null_distribution(sample: Sample, seed: int) -> np.ndarray:
    """Return |t| with shape ``[metric, permutation]``. Permutation 0 is the observed assignment."""
    if min(sample.run_counts) < 2:
        return np.zeros((len(sample.strata[0].variant), 1))
    assignments = [_list_assignments(stratum.variant.shape[1], stratum.baseline.shape[1]) for stratum in sample.strata]
    assignment_counts = [matrix.shape[1] for matrix in assignments]
    if math.prod(assignment_counts) <= _PERMUTATION_COUNT:
        indices = np.indices(assignment_counts).reshape(len(assignments), -1)
    else:
        rng = np.random.default_rng(seed)
        indices = np.array([rng.integers(count, size=_PERMUTATION_COUNT) for count in assignment_counts])
        indices[:, 0] = 0

    difference = variance = np.zeros(1)
    for stratum, matrix, selected in zip(sample.strata, assignments, indices, strict=True):
        n, m = stratum.variant.shape[1], stratum.baseline.shape[1]
        scores = np.hstack(stratum)
        scores = np.where(_is_constant(scores)[:, None], 0.0, scores - scores.mean(axis=1, keepdims=True))
        # The scores are centered, so the baseline's sum is the negative of the variant's.
        sums, squares, total_squares = scores @ matrix, scores**2 @ matrix, (scores**2).sum(axis=1, keepdims=True)
        variances = (squares - sums**2 / n) / (n * (n - 1)) + (total_squares - squares - sums**2 / m) / (m * (m - 1))
        difference = difference + (sums * (1 / n + 1 / m)).take(selected, axis=1)
        variance = variance + (variances + _VARIANCE_FLOOR * total_squares / (n + m)).take(selected, axis=1)
    return np.abs(difference) / np.sqrt(np.where(variance > 0, variance, 1.0))


@lru_cache(maxsize=16)
def _list_assignments(variant_count: int, baseline_count: int) -> np.ndarray:
    """Return a 0/1 matrix of shape ``[run, assignment]`` that marks the variant's runs, the observed ones first.

    It holds every assignment if there are at most ``_PERMUTATION_COUNT``, and otherwise that many random ones.
    """
    run_count = variant_count + baseline_count
    if math.comb(run_count, variant_count) <= _PERMUTATION_COUNT:
        members = np.array(list(itertools.combinations(range(run_count), variant_count)))
    else:
        permutations = np.tile(np.arange(run_count), (_PERMUTATION_COUNT, 1))
        permutations[1:] = np.random.default_rng(0).permuted(permutations[1:], axis=1)
        members = permutations[:, :variant_count]
    matrix = np.zeros((run_count, len(members)))
    np.put_along_axis(matrix, members.T, 1.0, axis=0)
    return matrix


def _is_constant(scores: np.ndarray) -> np.ndarray:
    return np.ptp(scores, axis=-1) <= RELATIVE_TOLERANCE * np.abs(scores).max(axis=-1)


def _build_result(sample: Sample, metric: int, p_value: float, family_size: int) -> ComparisonResult:
    sides = [scores[metric] for stratum in sample.strata for scores in stratum]
    stratum_count, run_counts = len(sample.strata), np.array(sample.run_counts)
    means = np.array([scores.mean() for scores in sides])
    value = float((means[::2] - means[1::2]).mean())
    if run_counts.min() < 2:
        return ComparisonResult(Estimate(value), p_value, "inconclusive", max(_DEFAULT_SEED_COUNT, *sample.run_counts))
    if all(_is_constant(np.hstack(stratum)[metric]) for stratum in sample.strata):
        return ComparisonResult(Estimate(0.0), p_value, "tied")

    variances = np.array([0.0 if _is_constant(scores) else scores.var(ddof=1) for scores in sides]) / stratum_count**2
    difference = Estimate(value)
    if variances.any():
        squared_errors = variances / run_counts
        degrees_of_freedom = squared_errors.sum() ** 2 / (squared_errors**2 / (run_counts - 1)).sum()
        margin = special.stdtrit(degrees_of_freedom, UPPER_QUANTILE) * math.sqrt(squared_errors.sum())
        difference = Estimate(value, value - margin, value + margin)
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    difference = difference.clip_interval((-sample.score_range, sample.score_range))
    difference = difference.align_interval(0.0, is_significant=is_significant)
    if is_significant:
        return ComparisonResult(difference, p_value, "better" if value > 0 else "worse")
    seed_count = _estimate_required_seed_count(value, variances, min(sample.run_counts), family_size)
    return ComparisonResult(difference, p_value, "inconclusive", seed_count)


def _estimate_required_seed_count(
    difference: float, variances: np.ndarray, seed_count: int, family_size: int
) -> int | None:
    """Return the smallest larger seed count at which a Bonferroni-corrected t test has ``_TARGET_POWER``.

    :param variances: For each side of each stratum, what one run contributes to the variance of ``difference``.
    """
    candidates = _SEED_COUNT_CANDIDATES[seed_count < _SEED_COUNT_CANDIDATES]
    level = SIGNIFICANCE_LEVEL / family_size
    side_count = variances.sum() ** 2 / (variances**2).sum() if variances.any() else len(variances)
    degrees_of_freedom = side_count * (candidates - 1)
    required_t = special.stdtrit(degrees_of_freedom, 1 - level / 2) + special.stdtrit(degrees_of_freedom, _TARGET_POWER)
    has_power = abs(difference) > required_t * np.sqrt(variances.sum() / candidates)
    log_assignment_counts = np.log(special.comb(2 * candidates, candidates)) * len(variances) / 2
    sufficient = candidates[has_power & (log_assignment_counts >= math.log(2 / level))]
    return int(sufficient[0]) if sufficient.size else None

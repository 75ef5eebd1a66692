from functools import partial

import numpy as np
import pytest
from scipy import stats

from sb3_qext.experiments.report.statistics import (
    bootstrap_statistic,
    compute_improvement_probability,
    compute_iqm,
    compute_mean,
    compute_median,
    compute_profile,
    estimate_mean,
)

SCORES = [np.array([0.0, 1, 2, 9]), np.array([3.0, 4, 5, 100]), np.array([6.0, 7, 8, 11])]
UNBOUNDED = (-np.inf, np.inf)


def test_aggregates_match_hand_computed_values():
    # Three of the 12 runs are trimmed at each end. The task means are 3, 28 and 8.
    assert compute_iqm(SCORES) == (3 + 4 + 5 + 6 + 7 + 8) / 6
    assert compute_median(SCORES) == 8
    assert compute_mean(SCORES) == 13


def test_profile_counts_runs_strictly_above_threshold():
    assert compute_profile(SCORES, np.array([-1, 0, 8, 100])) == pytest.approx([1, 11 / 12, 3 / 12, 0])


def test_improvement_probability_matches_hand_computed_value():
    # First task: 1 loses twice, 2 ties and loses, 5 wins twice. Second task: all ties.
    scores, baseline = [np.array([1.0, 2, 5]), np.zeros(2)], [np.array([2.0, 3]), np.zeros(4)]
    assert compute_improvement_probability(scores, baseline) == pytest.approx((2.5 / 6 + 0.5) / 2)


def test_statistics_match_rliable_definitions():
    x, y = np.random.default_rng(0).integers(9, size=(2, 7, 5)).astype(float)
    assert compute_iqm(x.T) == pytest.approx(stats.trim_mean(x, 0.25, axis=None))
    assert compute_median(x.T) == pytest.approx(np.median(x.mean(axis=0)))
    assert compute_profile(x.T, np.array([3.0])) == pytest.approx([np.mean(x > 3)])
    assert compute_improvement_probability(x.T, y.T) == pytest.approx(stats.mannwhitneyu(x, y).statistic.mean() / 49)


def test_iqm_weights_tasks_equally_regardless_of_run_count():
    low, high = np.array([0.0, 1]), np.array([10.0, 11])
    assert compute_iqm([low, np.tile(high, 3)]) == pytest.approx(compute_iqm([low, high])) == 5.5


def test_bootstrap_resamples_within_tasks_only():
    band = bootstrap_statistic(compute_mean, [np.zeros(3), np.full(4, 100.0)], seed=0)
    assert (band.value, band.low, band.high) == (50, 50, 50)


def test_bootstrap_interval_approaches_naive_percentile_interval_for_many_runs():
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(40, 4)) + np.arange(4)
    resamples = matrix[rng.integers(40, size=(2000, 40, 4)), range(4)].reshape(2000, -1)
    expected = np.percentile(stats.trim_mean(resamples, 0.25, axis=1), [2.5, 97.5])
    band = bootstrap_statistic(compute_iqm, list(matrix.T), seed=0)
    assert [band.low, band.high] == pytest.approx(expected, abs=0.02)


def test_bootstrap_interval_of_two_means_matches_welch_interval():
    x, y = stats.norm.ppf(np.arange(1, 7) / 7) * 3, stats.norm.ppf(np.arange(1, 9) / 9)
    band = bootstrap_statistic(compute_mean, [x, -y], seed=0, resample_count=20_000)
    expected = stats.ttest_ind(x, y, equal_var=False).confidence_interval()
    assert [2 * band.low, 2 * band.high] == pytest.approx(list(expected), rel=0.05)


def test_band_matches_pointwise_intervals():
    thresholds = np.array([1.5, 6.5])
    band = bootstrap_statistic(partial(compute_profile, thresholds=thresholds), SCORES, seed=0)
    point = bootstrap_statistic(lambda scores: compute_profile(scores, thresholds)[1], SCORES, seed=0)
    assert (band.low[1], band.high[1]) == pytest.approx((point.low, point.high))


def test_mean_interval_is_students_t_clipped_to_bounds():
    estimate = estimate_mean(np.array([1.0, 2, 3]), (0, 100))
    assert (estimate.low, estimate.high) == pytest.approx((0, 2 + 4.3027 / 3**0.5), abs=1e-4)


@pytest.mark.parametrize("values", [[1.0], [0.1] * 7])
def test_single_run_or_zero_variance_gives_no_interval(values):
    assert not estimate_mean(np.array(values), UNBOUNDED).has_interval
    assert not bootstrap_statistic(compute_iqm, [np.array(values)], seed=0).to_estimate(UNBOUNDED).has_interval

import itertools

import numpy as np
import pytest
from scipy import stats

from sb3_qext.experiments.report.hypothesis_tests import (
    SIGNIFICANCE_LEVEL,
    Sample,
    Stratum,
    compare_returns,
    compare_samples,
    compute_adjusted_p_values,
)


def make_sample(*strata):
    return Sample([Stratum(*(np.atleast_2d(scores).astype(float) for scores in stratum)) for stratum in strata])


def compute_abs_welch_t(x, y, axis=-1):
    squared_error = x.var(axis, ddof=1) / x.shape[axis] + y.var(axis, ddof=1) / y.shape[axis]
    return np.abs(x.mean(axis) - y.mean(axis)) / np.sqrt(squared_error)


def run_scipy_test(x, y, resample_count=np.inf):
    options = {"alternative": "greater", "axis": -1, "n_resamples": resample_count, "rng": 0}
    return stats.permutation_test((x, y), compute_abs_welch_t, **options)


@pytest.mark.parametrize(("sizes", "tolerance"), [((5, 5), 1e-12), ((4, 7), 1e-12), ((12, 9), 0.02)])
def test_p_value_matches_scipy_permutation_test(sizes, tolerance):
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, 2, size=sizes[0]), rng.normal(size=sizes[1])
    assert compare_returns(x, y).p_value == pytest.approx(run_scipy_test(x, y, 5000).pvalue, abs=tolerance)


def test_stratified_p_value_matches_enumeration():
    scores = np.random.default_rng(0).normal(size=(2, 6)) + np.array([[1, 1, 1, 0, 0, 0], [51, 51, 51, 50, 50, 50]])
    masks = [np.isin(range(6), members) for members in itertools.combinations(range(6), 3)]
    t_values = []
    for task_masks in itertools.product(masks, repeat=2):
        x, y = (scores[mask].reshape(2, 3) for mask in (np.array(task_masks), ~np.array(task_masks)))
        t_values.append(abs((x - y).mean(1).sum()) / np.sqrt((x.var(1, ddof=1) + y.var(1, ddof=1)).sum() / 3))
    p_value = compute_adjusted_p_values([make_sample(*((task[:3], task[3:]) for task in scores))]).item()
    assert p_value == np.mean(np.array(t_values) >= t_values[0] - 1e-9)


def test_step_down_matches_naive_implementation():
    scores = np.random.default_rng(2).normal(size=(4, 2, 2, 5))
    scores[:, 0] += np.array([[6, 3], [3, 0], [0, 2], [2, 4]])[..., None]
    results = [run_scipy_test(x, y) for x, y in scores]
    observed = np.array([result.statistic for result in results])
    nulls = np.array([result.null_distribution for result in results])
    expected, p_value = np.zeros_like(observed), 0
    for t in sorted(observed.flat, reverse=True):
        remaining_nulls = np.where((observed <= t)[:, None], nulls, -np.inf)
        p_value = max(p_value, (remaining_nulls.max(axis=-1) >= t - 1e-9).mean(axis=-1).sum())
        expected[observed == t] = min(p_value, 1)
    assert 0 < (expected <= SIGNIFICANCE_LEVEL).sum() < expected.size
    assert compute_adjusted_p_values([make_sample(pair) for pair in scores]) == pytest.approx(expected)


def test_large_effect_is_significant_with_five_seeds_in_large_family():
    scores = np.random.default_rng(0).normal(size=(20, 2, 5))
    scores[7, 0] += 10
    verdicts = [result.verdict for (result,) in compare_samples([make_sample(pair) for pair in scores])]
    assert verdicts == ["inconclusive"] * 7 + ["better"] + ["inconclusive"] * 12


def test_untestable_hypothesis_does_not_reduce_power():
    testable, untestable = make_sample((np.arange(5) + 5, np.arange(5))), make_sample(([500] * 3, [9] * 3))
    assert compute_adjusted_p_values([testable, untestable]).ravel() == pytest.approx([2 / 252, 2 / 20])


@pytest.mark.parametrize(
    ("strata", "expected"),
    [
        ([([500] * 3, [9] * 3)], "inconclusive"),
        ([([500] * 4, [9] * 4)], "better"),
        ([([1, 2], [90, 91]), ([1, 2], [90, 92])], "inconclusive"),
        ([([1, 2, 3], [90, 91, 92])] * 2, "worse"),
        ([([500] * 3, [9] * 3), ([1] * 3, [1] * 3)], "inconclusive"),
        ([([0.1] * 3, [0.1] * 7)], "tied"),
        ([([0.1 + 0.2] * 9, [0.3] * 9)], "tied"),
        ([([5], [5])], "inconclusive"),
    ],
)
def test_verdict_requires_enough_assignments(strata, expected):
    ((result,),) = compare_samples([make_sample(*strata)])
    assert result.verdict == expected


def test_interval_is_welch_interval_and_includes_zero_when_inconclusive():
    x, y = np.array([5.0, 6, 8, 9, 12]), np.array([0.0, 1, 2, 3, 3])
    difference = compare_returns(x, y).difference
    expected = stats.ttest_ind(x, y, equal_var=False).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)
    # Welch's interval is [486.7, 491.3], but the exact p-value is 0.1 and the returns span 491.
    assert compare_returns([498, 499, 500], [9, 10, 11]).describe() == (
        "The mean returns differ by +489 [0, 491]: inconclusive, needs about 4 seeds."
    )


def test_required_seed_count_matches_power_analysis():
    # For an effect of one standard deviation, a t test at the 4% level has 80% power from 18 runs per side.
    assert compare_returns([1, 2, 3], [0, 1, 2]).required_seed_count == 18
    assert compare_returns([1, 2, 3.01], [1, 2, 3]).required_seed_count is None


@pytest.mark.parametrize("returns", [[], [1, np.nan]])
def test_compare_returns_rejects_empty_or_non_finite_input(returns):
    with pytest.raises(ValueError, match="at least one return on each side, all finite"):
        compare_returns(returns, [1, 2])


def test_family_wise_error_rate_is_controlled_for_bimodal_returns():
    rng = np.random.default_rng(0)
    trials = rng.integers(2, size=(300, 5, 2, 5)) + 0.03 * rng.normal(size=(300, 5, 2, 5))
    families = [[make_sample((variant, scores[0])) for variant in scores[1:]] for scores in trials]
    assert np.mean([compute_adjusted_p_values(family).min() <= SIGNIFICANCE_LEVEL for family in families]) <= 0.05

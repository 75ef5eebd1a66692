import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_qext.networks.normalizer import Standardizer, make_normalizer
from sb3_qext.networks.observation_outliers import clip_outliers

ROW_COUNT = 4096


def fit_standardizer(data, chunk_rows=128):
    standardizer, trimmed = Standardizer(data.shape[1:]), None
    for start in range(0, len(data), chunk_rows):
        trimmed = standardizer.update_statistics(data[start : start + chunk_rows], trimmed)
    return standardizer


def make_features():
    """Columns: normal with offset, heavy-tailed, rare flag, rare impulses, rare change of level, trend, constant."""
    generator, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    normal = generator.normal(size=(3, ROW_COUNT))
    return np.column_stack(
        [
            1e9 + normal[0],
            generator.laplace(size=ROW_COUNT),
            rows % 1500 == 700,
            (rows % 200 == 150) * (1 + np.abs(normal[1])),
            (rows // 1024) % 2 + 1e-3 * normal[2],
            rows,
            np.full(ROW_COUNT, 0.1),
        ]
    )


def test_clean_features_have_exact_statistics():
    data = make_features()
    standardizer = fit_standardizer(data)
    assert standardizer.mean.numpy() == pytest.approx(data.mean(axis=0), rel=1e-12)
    assert standardizer.variance.numpy() == pytest.approx(data.var(axis=0), rel=1e-6)


@pytest.mark.parametrize("wide_row_count", [20, 100, 1000])
def test_feature_with_narrowing_range_keeps_scale(wide_row_count):
    data = np.random.default_rng(0).normal(size=(ROW_COUNT, 8))
    data[wide_row_count:] *= 1e-3
    data[wide_row_count:128] *= 300
    assert fit_standardizer(data).variance.numpy() == pytest.approx(data.var(axis=0))


def test_loaded_statistics_are_not_reset_by_narrow_range():
    data = np.random.default_rng(0).normal(size=(ROW_COUNT, 1))
    data[256:] *= 1e-3
    standardizer, trimmed = fit_standardizer(data[:256]), None
    for chunk in np.split(data[256:], 30):
        trimmed = standardizer.update_statistics(chunk, trimmed)
    assert standardizer.variance.item() == pytest.approx(data.var())


@pytest.mark.parametrize(
    ("count", "variance", "values", "expected"),
    [
        pytest.param(100, 4, [-0.5, 0.5] * 10 + [61], 20, id="10 deviations from the mean"),
        pytest.param(100, 4, [-0.5, 0.5] * 10 + [60], 60, id="at the threshold"),
        pytest.param(100, 4, [-9999], -20, id="single row"),
        pytest.param(0, 0, [2, 3, 4] * 7 + [1e30], 13, id="10 spreads from the median"),
        pytest.param(100, 4, [999, 1001] * 10, 1001, id="change of level"),
        pytest.param(100, 0, [0] * 20 + [1e4], 1e4, id="first non-zero value"),
        pytest.param(10_000, 1e-4, [0] * 20 + [2], 2, id="sparse"),
        pytest.param(10_000, 1e-4, [0] * 20 + [9999], 1, id="sparse with an outlier"),
    ],
)
def test_clip_outliers_applies_thresholds(count, variance, values, expected):
    actual = clip_outliers(np.array(values, float)[:, None], count, np.zeros(1), np.full(1, variance))
    assert actual[:, 0] == pytest.approx([*values[:-1], expected])


@pytest.mark.parametrize(
    ("tail", "expected"),
    [([100, 200, 300, 1e9], [100, 200, 300, 20]), ([-9999] * 4, [-20] * 4), ([100, 200], [20, 20])],
)
def test_distinct_large_values_are_not_outliers(tail, expected):
    values = np.array([-0.5, 0.5] * 50 + tail)[:, None]
    assert clip_outliers(values, 100, np.zeros(1), np.full(1, 4.0))[100:, 0].tolist() == expected


@pytest.mark.parametrize("value", [-9999, 1e9, 1e300])
@pytest.mark.parametrize(
    "rows", [[0], [500], [2000], [ROW_COUNT - 1], range(7, ROW_COUNT, 400), range(600, 680)], ids=str
)
def test_outliers_do_not_set_scale(value, rows):
    data = np.random.default_rng(0).normal(5, 0.1, (ROW_COUNT, 2))
    expected = fit_standardizer(data)
    data[rows, 0] = value
    actual = fit_standardizer(data)
    assert actual.mean[0].item() == pytest.approx(5, abs=0.02)
    # Each clipped value still counts, as 10 deviations.
    assert 0.09 < actual.variance[0].sqrt() < (0.11 if len(rows) == 1 else 0.15)
    assert (actual.mean[1], actual.variance[1]) == (expected.mean[1], expected.variance[1])


def test_statistics_recover_from_outlier_in_first_single_row_batch():
    data = np.resize([[1.0], [3.0]], (200, 1))
    data[0] = 1e9
    standardizer = fit_standardizer(data, chunk_rows=1)
    assert (standardizer.mean.item(), standardizer.variance.item()) == pytest.approx((2, 1), abs=0.02)


@pytest.mark.parametrize("row", [100, 2000], ids=["before the first flag", "between flags"])
def test_sparse_flag_keeps_scale_after_outlier(row):
    normalizer, trimmed = make_normalizer(spaces.Dict(flag=spaces.Box(0, 1, (1,))), include_images=False), None
    data = (np.arange(ROW_COUNT) % 300 == 299).astype(float)[:, None]
    data[row] = -9999
    for chunk in np.split(data, 32):
        trimmed = normalizer.update_statistics({"flag": chunk}, trimmed)
    actual = normalizer({"flag": th.tensor([[0.0], [1.0]])})["flag"]
    assert actual.flatten().tolist() == pytest.approx([0, 10], abs=0.1)

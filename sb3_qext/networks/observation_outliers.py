"""Prevents outlying observations from setting a feature's scale. Every threshold is independent of units.

`clip_outliers` protects a feature whose scale is known. `TrimmedMoments` repairs the statistics of the others: a
feature that was constant up to the outlier, or one whose error code filled much of a batch.
"""

from typing import TypedDict

import numpy as np

OUTLIER_DEVIATIONS = 30.0
"""An outlier is this many standard deviations from the mean, and this many spreads from its batch's median."""
CLIPPED_DEVIATIONS = 10.0
"""The distance to which an outlier is clipped. It still increases the variance, so that frequent ones are accepted."""
SPREAD_QUANTILE = 0.9
"""The spread of a batch is this quantile of the distances from its median."""
MIN_SAMPLE_COUNT = 8
MIN_TAIL_COUNT, MIN_TAIL_FRACTION = 3, 0.01
"""This many distinct outliers in a batch are the tail of the feature's distribution. An error code is one value."""
MAX_MAGNITUDE = 1e100
"""Keeps the variance finite."""
MAX_TRIMMED_FRACTION = 0.05
MIN_AGE, MIN_AGE_FRACTION = 64, 0.25
"""An extreme value is removed only if it is absent from this many of the newest rows, and this fraction of all rows."""
_SIGNS = np.array([[1.0], [-1.0]])


def clip_outliers(values: np.ndarray, count: float, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return ``values``, ``[rows, features]``, with outliers clipped, given the moments of ``count`` earlier rows."""
    deviation = np.sqrt(variance) * (count >= MIN_SAMPLE_COUNT)
    lowest, highest = values.min(axis=0), values.max(axis=0)
    is_distant = np.maximum(highest - mean, mean - lowest) > OUTLIER_DEVIATIONS * deviation
    if not is_distant.any():
        return values
    columns = values[:, is_distant].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    mean, deviation = mean[is_distant], deviation[is_distant]
    median, spread = mean, np.zeros_like(mean)
    if len(values) >= MIN_SAMPLE_COUNT:
        median = np.median(columns, axis=0)
        spread = np.quantile(np.abs(columns - median), SPREAD_QUANTILE, axis=0, method="lower")
    # A sparse feature has no spread. Its non-zero values reach `sqrt(count)` deviations; the rarer, the more.
    sparse_limit = np.where(spread == 0, np.sqrt(count) * deviation, 0)
    distances = np.abs(columns - median)
    is_outlier = (
        (np.abs(columns - mean) > np.maximum(OUTLIER_DEVIATIONS * deviation, 3 * sparse_limit))
        & (distances > OUTLIER_DEVIATIONS * spread)
        & ((deviation > 0) | (spread > 0))
    )
    _exclude_tail_values(is_outlier, distances)
    center = np.where(deviation > spread, mean, median)
    radius = np.maximum(CLIPPED_DEVIATIONS * np.maximum(deviation, spread), sparse_limit)
    clipped = values.copy()
    clipped[:, is_distant] = np.where(is_outlier, columns.clip(center - radius, center + radius), columns)
    return clipped


def _exclude_tail_values(is_outlier: np.ndarray, distances: np.ndarray) -> None:
    """Clear ``is_outlier`` in place for the values that belong to a tail; both arrays are ``[rows, features]``."""
    min_count = max(MIN_TAIL_COUNT, MIN_TAIL_FRACTION * len(distances))
    for feature in np.flatnonzero(is_outlier.sum(axis=0) >= min_count):
        tail = np.unique(distances[is_outlier[:, feature], feature])
        if len(tail) >= min_count:
            is_outlier[:, feature] &= distances[:, feature] > OUTLIER_DEVIATIONS * np.median(tail)


class TrimmedMoments(TypedDict):
    """Each feature's statistics without the rows that equal its maximum.

    The arrays are ``[2, features]``. Index 1 describes the negated feature, and so omits the minimum.
    """

    total_count: float
    maximum: np.ndarray
    age: np.ndarray
    """The number of rows since the last batch that contained ``maximum``."""
    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def update_trimmed_moments(
    trimmed: TrimmedMoments | None, values: np.ndarray, count: float, mean: np.ndarray, variance: np.ndarray
) -> TrimmedMoments:
    """Add ``values`` to ``trimmed``, given the untrimmed moments of the ``count`` earlier rows."""
    # The counts differ if the statistics were loaded. No earlier row is then trimmed.
    if trimmed is None or trimmed["total_count"] != count:
        zeros = np.zeros((2, len(mean)))
        trimmed = TrimmedMoments(
            total_count=count, maximum=zeros - np.inf, age=zeros, count=zeros, mean=zeros, variance=zeros
        )
    signed = _SIGNS * values[:, None]
    batch_maximum = signed.max(axis=0)
    maximum = np.maximum(batch_maximum, trimmed["maximum"])
    # Below a new maximum, all earlier rows are included.
    is_new = maximum > trimmed["maximum"]
    old_count = np.where(is_new, count, trimmed["count"])
    old_mean = np.where(is_new, _SIGNS * mean, trimmed["mean"])
    old_variance = np.where(is_new, variance, trimmed["variance"])

    is_included = signed < maximum
    batch_count = is_included.sum(axis=0)
    # Relative to the minimum, so that the variance of a constant is exactly 0.
    minimum = -batch_maximum[::-1]
    offsets = (signed - minimum) * is_included
    mean_offset = offsets.sum(axis=0) / np.maximum(batch_count, 1)
    batch_variance = np.square(offsets).sum(axis=0) / np.maximum(batch_count, 1) - mean_offset**2
    fraction, shift = batch_count / np.maximum(old_count + batch_count, 1), minimum + mean_offset - old_mean
    return TrimmedMoments(
        total_count=count + len(values),
        maximum=maximum,
        age=np.where(batch_maximum == maximum, 0, trimmed["age"] + len(values)),
        count=old_count + batch_count,
        mean=old_mean + fraction * shift,
        variance=old_variance + fraction * (batch_variance - old_variance + (1 - fraction) * shift**2),
    )


def remove_extreme_values(trimmed: TrimmedMoments, mean: np.ndarray, variance: np.ndarray) -> bool:
    """Remove from the moments, in place, each rare value that alone sets its feature's scale; return whether any did.

    Only one distinct value is removed, so a feature whose range was once wide keeps its scale.
    """
    total_count = trimmed["total_count"]
    is_inflated = (
        (trimmed["age"] >= max(MIN_AGE, MIN_AGE_FRACTION * total_count))
        & (trimmed["count"] >= (1 - MAX_TRIMMED_FRACTION) * total_count)
        & (trimmed["variance"] > 0)
        & (OUTLIER_DEVIATIONS**2 * trimmed["variance"] < variance)
    )
    sides, features = np.nonzero(is_inflated)
    mean[features] = _SIGNS[sides, 0] * trimmed["mean"][sides, features]
    variance[features] = trimmed["variance"][sides, features]
    trimmed["maximum"][:, features] = -np.inf
    return len(features) > 0

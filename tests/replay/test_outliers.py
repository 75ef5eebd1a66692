"""The detection of outlying rewards and priorities."""

import pickle

import numpy as np
import pytest

from sb3_qext.replay.prioritized import RECOVERY_INTERVAL
from sb3_qext.replay.reward_outliers import (
    OutlierClipper,
    get_reward_limits,
    make_reward_history,
    record_rewards,
    update_goals,
)
from tests.replay.test_n_step import add_row, make_buffer
from tests.replay.test_prioritized import estimate_probabilities, make_filled_buffer


def make_clipper(rewards, chunk_count=1):
    history = make_reward_history()
    for chunk in np.array_split(np.array(rewards, np.float32).reshape(len(rewards), -1), chunk_count):
        record_rewards(history, chunk)
    return OutlierClipper(get_reward_limits(history), None)


@pytest.mark.parametrize(("scale", "chunk_count"), [(1, 1), (2**-20, 7), (2**20, 300)])
@pytest.mark.parametrize(
    ("ordinary", "replacements", "expected"),
    [
        pytest.param([1, -2], {0: 1e4}, [10], id="first step"),
        pytest.param([1, -2], {299: -1e30}, [-2], id="last step"),
        pytest.param([1], {50: -9999}, [0], id="the range includes zero"),
        pytest.param([-1], {50: 1000}, [5], id="a goal stays positive"),
        pytest.param([1, -2], {50: -10}, [-10], id="at the threshold"),
        pytest.param([1, -2], {50: -10.5}, [-2], id="above the threshold"),
        pytest.param([1, -2], {50: 1e4, 51: -1e4, 59: 1e4}, [10, -2, 10], id="one event"),
        pytest.param([1, -2], {50: 1e4, 150: 1e9}, [10, 10], id="two magnitudes"),
        pytest.param([-1], {50: 1000, 290: 1000}, [1000, 1000], id="recurring goal"),
        pytest.param([-1], {50: 1000, 90: -9999, 290: 990}, [1000, -1, 990], id="recurring goal and an outlier"),
        pytest.param([0], {50: 1000}, [1000], id="only non-zero reward"),
        pytest.param([0], {50: 1e30}, [0], id="only non-zero reward, which would overflow"),
        pytest.param([0], {50: 1e4, 200: 1}, [5, 1], id="outlier before a sparse reward"),
    ],
)
def test_outlying_reward_is_clipped_until_it_recurs(ordinary, replacements, expected, scale, chunk_count):
    rewards = np.resize(np.float32(ordinary), 300)
    rewards[list(replacements)] = list(replacements.values())
    expected_rewards = rewards.copy()
    expected_rewards[list(replacements)] = expected
    actual = make_clipper(scale * rewards, chunk_count).normalize_reward(scale * rewards)
    assert actual.tolist() == (scale * expected_rewards).tolist()


def test_near_zero_reward_does_not_make_first_rewards_outliers():
    rewards = np.float32([-3, 0.01, -1, 2, 1e9])
    assert make_clipper(rewards).normalize_reward(rewards).tolist() == pytest.approx([-3, 0.01, -1, 2, 15])


def test_simultaneous_outliers_in_all_envs_count_as_one_event():
    rewards = np.ones((30, 16), np.float32)
    rewards[20] = 1e4 + np.arange(16)
    assert make_clipper(rewards).normalize_reward(rewards).max() == 5


def test_clipping_precedes_n_step_sum_and_leaves_buffer_unchanged():
    buffer, rewards = make_buffer(8, n_steps=3, gamma=0.5), [1, 2, 1e9, 4]
    for step, reward in enumerate(rewards):
        add_row(buffer, step, step + 1, reward)
    assert buffer.gather(np.arange(3), make_clipper(rewards)).rewards.tolist() == [1 + 1 + 5, 2 + 10 + 1, 20 + 2]
    assert buffer.rewards[:4, 0].tolist() == rewards


def test_non_finite_reward_is_not_clipped():
    rewards = np.float32([1, np.inf, 1e9, np.nan])
    np.testing.assert_array_equal(make_clipper(rewards).normalize_reward(rewards), [1, np.inf, 5, np.nan])


@pytest.mark.parametrize("error", [1e4, -1e30])
def test_outlying_error_is_capped_and_excluded_from_max_priority(error):
    buffer = make_filled_buffer([4, 4, 4], capacity=4, alpha=0.5)
    for _ in range(3):
        buffer.update_priorities(np.array([0, 0, 0, 1]), np.array([error, error, error, 1]))
    add_row(buffer, 3, 4, 0)
    assert estimate_probabilities(buffer) == pytest.approx(np.array([20, 1, 2, 2]) / 25, abs=1e-3)


def test_all_windows_of_outlying_step_are_capped():
    buffer = make_filled_buffer([2, 1e9, 1e9, 1e9, 1], n_steps=3)
    assert buffer.priorities == pytest.approx([2, 100, 100, 100, 1])
    assert buffer.max_priority == pytest.approx(2)


def test_large_errors_in_many_transitions_are_not_capped():
    buffer = make_filled_buffer([1e6, 2e6, 3e6, 4e6])
    assert buffer.priorities == pytest.approx([1e6, 2e6, 3e6, 4e6])
    assert buffer.max_priority == pytest.approx(4e6)


@pytest.mark.parametrize(("error", "expected"), [(2, 2), (2e4, 1e6)])
def test_max_priority_decreases_after_recovery_interval(error, expected):
    buffer = make_filled_buffer([1e6] * 4)
    for index in range(2 * RECOVERY_INTERVAL - 1):
        assert buffer.max_priority == pytest.approx(1e6)
        buffer.update_priorities(np.array([0]), np.array([error]))
        if index == 300:
            buffer = pickle.loads(pickle.dumps(buffer))
    assert buffer.max_priority == pytest.approx(expected)


@pytest.mark.parametrize("chunk_rows", [1, 40])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param({20: (1000, "terminated")}, 1000, id="only termination"),
        pytest.param({9: (-1, "truncated"), 20: (1000, "terminated")}, 1000, id="after a time limit"),
        pytest.param({20: (1000, "terminated"), 23: (900, "terminated")}, 1000, id="twice within MIN_SEPARATION"),
        pytest.param({20: (1000, "truncated")}, 5, id="at a time limit"),
        pytest.param({9: (-1, "terminated"), 20: (1000, "terminated")}, 5, id="after an ordinary termination"),
        pytest.param({20: (1000, "terminated"), 30: (-1, "terminated")}, 5, id="before an ordinary termination"),
        pytest.param({20: (1000, None), 30: (-1, "terminated")}, 5, id="not at the termination"),
        pytest.param({20: (-1000, "terminated")}, -1, id="negative"),
        pytest.param({20: (1e30, "terminated")}, 5, id="would overflow"),
    ],
)
def test_terminal_reward_is_not_clipped_while_terminal_rewards_match(steps, expected, chunk_rows):
    buffer, history = make_buffer(40, n_steps=1, gamma=0.5), make_reward_history()
    for step in range(1, 41):
        add_row(buffer, step, step + 1, *steps.get(step, (-1, None)))
        if step % chunk_rows == 0:
            record_rewards(history, buffer.rewards[step - chunk_rows : step])
            update_goals(history, buffer, chunk_rows)
    assert get_reward_limits(history).clip_outliers(buffer.rewards[19]) == expected

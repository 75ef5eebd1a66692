import numpy as np
import pytest
import stable_baselines3 as sb3
from hypothesis import given
from hypothesis import strategies as st

from sb3_qext import PrioritizedReplayBuffer
from sb3_qext.replay.samplers import ProportionalSampler, RankSampler
from tests.replay.test_n_step import add_row, make_buffer
from tests.tasks import Counter


def make_filled_buffer(errors, capacity=None, **kwargs):
    buffer = make_buffer(capacity or len(errors), buffer_class=PrioritizedReplayBuffer, gamma=0.9, **kwargs)
    for step in range(len(errors)):
        add_row(buffer, step, step + 1, step)
    buffer.update_priorities(np.arange(len(errors)), np.array(errors))
    return buffer


def estimate_probabilities(buffer):
    return np.bincount(buffer.draw(10_000)[1], minlength=buffer.n_transitions) / 10_000


@pytest.mark.parametrize("errors", [[3], [1, 2, 7], [1, 2, 7, 4, 6]])
def test_sampling_probabilities_are_proportional_to_priorities(errors):
    assert estimate_probabilities(make_filled_buffer(errors, alpha=1)) == pytest.approx(
        np.divide(errors, sum(errors)), abs=1e-3
    )


def test_rank_based_probabilities_and_weights():
    buffer = make_filled_buffer([5, 1000, 1], alpha=1, beta=1, by_rank=True)
    assert estimate_probabilities(buffer) == pytest.approx([3 / 11, 6 / 11, 2 / 11], abs=1e-3)
    batch, indices = buffer.draw(11)
    assert batch.weights.numpy() == pytest.approx(np.array([2 / 3, 1 / 3, 1])[indices])


@pytest.mark.parametrize("sampler_class", [ProportionalSampler, RankSampler])
@given(
    capacity=st.integers(1, 40),
    alpha=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 1000),
    n_updates=st.integers(0, 30),
)
def test_sampler_matches_naive_search(sampler_class, capacity, alpha, seed, n_updates):
    generator = np.random.default_rng(seed)
    n_transitions = generator.integers(1, capacity + 1)
    sampler, priorities = sampler_class(capacity, alpha), np.ones(n_transitions)
    sampler.set_priorities(np.arange(n_transitions), priorities)
    for _ in range(n_updates):
        # Few distinct values and repeated indices, to produce ties.
        indices, values = generator.integers(n_transitions, size=8), generator.integers(1, 12, size=8) / 4
        sampler.set_priorities(indices, values)
        for index, value in zip(indices, values, strict=True):
            priorities[index] = value

    order, masses = np.arange(n_transitions), priorities**alpha
    if sampler_class is RankSampler:
        order, masses = np.argsort(-priorities, kind="stable"), (1 / np.arange(1, n_transitions + 1)) ** alpha
    midpoints = (np.cumsum(masses) - masses / 2) / masses.sum()
    actual_indices, actual_masses = sampler.find_indices(midpoints, n_transitions)
    assert actual_indices.tolist() == order.tolist()
    assert actual_masses == pytest.approx(masses)


@pytest.mark.parametrize("sampler_class", [ProportionalSampler, RankSampler])
def test_sampler_never_returns_unfilled_index(sampler_class):
    generator, sampler = np.random.default_rng(0), sampler_class(64, 1.0)
    for _ in range(1000):
        sampler.set_priorities(generator.integers(5, size=100), 10 ** generator.uniform(-8, 8, 100))
    sampler.set_priorities(np.arange(5), np.ones(5))
    indices, masses = sampler.find_indices(np.array([0, 1, *generator.random(1000)]), 5)
    assert set(indices) == set(range(5))
    assert masses.min() >= 0.2


def test_new_transition_gets_max_priority_with_alpha_applied_once():
    buffer = make_filled_buffer([16, 1], capacity=3, alpha=0.5)
    buffer.update_priorities(np.array([0]), np.array([1.0]))
    add_row(buffer, 2, 3, 0)
    assert estimate_probabilities(buffer) == pytest.approx([1 / 6, 1 / 6, 4 / 6], abs=1e-3)


def test_overwritten_transition_priority_is_reset():
    buffer = make_filled_buffer([1e-6, 2, 2], alpha=1)
    buffer.draw(1)
    add_row(buffer, 3, 4, 0)
    assert estimate_probabilities(buffer) == pytest.approx([1 / 3] * 3, abs=1e-3)


def test_importance_weights_are_normalized_per_batch():
    assert make_filled_buffer([1e-10, 1, 1, 1], beta=1, alpha=1).draw(8)[0].weights.tolist() == [1] * 8
    batch, indices = make_filled_buffer([1, 4], beta=0.5, alpha=1).draw(10)
    assert batch.weights.numpy() == pytest.approx(np.array([1, 0.5])[indices])


def test_window_of_newest_transition_has_length_one():
    batch, indices = make_filled_buffer([1e-6] * 29 + [1e6], capacity=100, n_steps=20, alpha=1).draw(256)
    assert set(indices) == {29}
    assert batch.rewards.unique().tolist() == [29]
    assert batch.discounts.unique().item() == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("indices", "errors", "message"),
    [
        ([0, 1], [5, np.nan], "NaN"),
        ([0, 1], [5, np.inf], "infinite"),
        ([0, 2], [5, 5], "`indices`"),
        ([-1], [5], "`indices`"),
    ],
)
def test_update_priorities_rejects_invalid_input_without_changes(indices, errors, message):
    buffer = make_filled_buffer([1, 3], capacity=8, alpha=1)
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(np.array(indices), np.array(errors))
    assert estimate_probabilities(buffer) == pytest.approx([0.25, 0.75], abs=1e-3)
    assert buffer.max_priority == pytest.approx(3)


def test_priorities_are_independent_per_env():
    buffer = make_buffer(4, 3, buffer_class=PrioritizedReplayBuffer, gamma=0.9, alpha=1)
    for _ in range(2):
        add_row(buffer, [0, 1, 2], [0, 1, 2], [0, 1, 2], [None] * 3)
    buffer.update_priorities(np.array([5]), np.array([5.0]))
    assert estimate_probabilities(buffer) == pytest.approx([0.1] * 5 + [0.5], abs=1e-3)
    batch, indices = buffer.draw(100)
    assert batch.observations.flatten().tolist() == batch.rewards.tolist() == (indices % 3).tolist()


@pytest.mark.parametrize(("options", "error"), [({}, ValueError), ({"gamma": 0.99}, RuntimeError)])
def test_sb3_algorithm_without_priority_updates_is_rejected(options, error):
    with pytest.raises(error, match="PrioritizedDQN"):
        sb3.DQN(
            "MlpPolicy",
            Counter(),
            learning_starts=0,
            replay_buffer_class=PrioritizedReplayBuffer,
            replay_buffer_kwargs=options,
        ).learn(8)

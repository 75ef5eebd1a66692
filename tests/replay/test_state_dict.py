"""A buffer's settings and state: plain data without copies, from which it can be rebuilt."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch.testing import assert_close

from sb3_qext import NStepReplayBuffer, PrioritizedReplayBuffer
from sb3_qext.replay import frames

IMAGE = spaces.Box(0, 255, (4, 16, 16), np.uint8)
VECTOR = spaces.Box(-1, 1, (2,))
CASES = {
    "plain": (NStepReplayBuffer, VECTOR, {}),
    "chained": (NStepReplayBuffer, VECTOR, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
    "frames": (PrioritizedReplayBuffer, IMAGE, {"alpha": 0.9}),
    "dict": (PrioritizedReplayBuffer, spaces.Dict(image=IMAGE, vector=VECTOR), {"by_rank": True, "beta": 0.7}),
}


def make_buffer(case, n_rows=6):
    buffer_class, space, options = CASES[case]
    return buffer_class(2 * n_rows, space, spaces.Discrete(3), "cpu", 2, n_steps=2, gamma=0.5, **options)


def add_rows(buffer, n_rows, seed):
    space, generator = batch_space(buffer.observation_space, 2), np.random.default_rng(seed)
    space.seed(seed)
    observations = space.sample()
    for _ in range(n_rows):
        next_observations, dones = space.sample(), generator.random(2) < 0.3
        infos = [{"TimeLimit.truncated": True}, {}]
        buffer.add(observations, next_observations, generator.integers(3, size=2), generator.random(2), dones, infos)
        buffer.set_newest_masks(*generator.random((2, 2, 3)) < 0.5)
        observations = space.sample() if dones.all() else next_observations
    if n_rows and isinstance(buffer, PrioritizedReplayBuffer):
        buffer.update_priorities(buffer.draw(4)[1], 5 * generator.random(4))


def assert_plain_data(value):
    if isinstance(value, dict):
        assert all(type(key) is str for key in value)
        value = list(value.values())
    if isinstance(value, list | tuple):
        for entry in value:
            assert_plain_data(entry)
    else:
        assert type(value) in (type(None), bool, int, float, str, bytes, np.ndarray)


@pytest.mark.parametrize("n_rows", [0, 4, 9])
@pytest.mark.parametrize("case", CASES)
def test_rebuilt_and_copied_buffers_match_original(case, n_rows):
    original = make_buffer(case)
    add_rows(original, n_rows, seed=0)
    state = original.state_dict()
    assert_plain_data(state)
    np.random.seed(0)
    rebuilt = type(original).from_state_dict(original.get_settings(), state, "cpu")
    assert np.random.random() == np.random.RandomState(0).random()
    results = []
    for buffer in (copy.deepcopy(original), rebuilt, original):
        add_rows(buffer, 3, seed=1)
        results.append(buffer.draw(64)[0])
    for actual in results[:2]:
        assert_close(actual, results[2], rtol=0, atol=0)


def test_state_dict_returns_views_of_the_filled_rows():
    buffer = make_buffer("plain", n_rows=1000)
    add_rows(buffer, 3, seed=0)
    state = buffer.state_dict()
    for view, array in [
        (state["columns"]["rewards"], buffer.rewards),
        (state["storage"]["observations"], buffer.observations),
    ]:
        assert len(view) == 3
        assert np.shares_memory(view, array)


def test_assigned_beta_is_restored_and_not_annealed():
    original, restored = make_buffer("frames"), make_buffer("frames")
    original.anneal_beta(0.5)
    original.beta = 0.9
    restored.load_state_dict(original.state_dict())
    restored.anneal_beta(0.6)
    assert restored.beta == 0.9


def test_only_overwritten_frame_segments_change(monkeypatch):
    monkeypatch.setattr(frames, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(frames, "_MIN_SEGMENT_ROWS", 2)

    def get_digests(buffer):
        return [segment["digest"] for segment in buffer.state_dict()["storage"][frames.FRAME_SEGMENTS_KEY]]

    buffer = make_buffer("frames")
    add_rows(buffer, 8, seed=0)
    old_digests = get_digests(buffer)
    add_rows(buffer, 1, seed=1)
    new_digests = get_digests(buffer)
    assert np.equal(old_digests, new_digests).tolist() == [True, False, True]

    # A file stores the frames of a segment as one array.
    state = buffer.state_dict()
    for segment in state["storage"][frames.FRAME_SEGMENTS_KEY]:
        segment["frames"] = np.frombuffer(b"".join(segment["frames"]), np.uint8).reshape(len(segment["frames"]), -1)
    assert get_digests(PrioritizedReplayBuffer.from_state_dict(buffer.get_settings(), state, "cpu")) == new_digests

import pickle
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import NStepReplayBuffer
from tests.tasks import Counter

BOX = spaces.Box(-1e6, 1e6, (1,))
ENDINGS = st.sampled_from([None, None, "terminated", "truncated", "reset"])
DICT = spaces.Dict({"x": BOX, "parity": spaces.Discrete(2)})


def make_buffer(capacity, n_envs=1, space=BOX, buffer_class=NStepReplayBuffer, **kwargs):
    return buffer_class(capacity * n_envs, space, spaces.Discrete(1000), "cpu", n_envs, **kwargs)


def add_row(buffer, obs, next_obs, reward, ending=None, action=0):
    """Add one row; scalars are accepted for one env. An ending is "terminated", "truncated" or anything else."""
    obs, next_obs, reward, ending = (np.atleast_1d(x) for x in (obs, next_obs, reward, ending))

    def make_observation(numbers):
        if buffer.observation_space is DICT:
            return {"x": numbers[:, None], "parity": numbers % 2}
        return numbers[:, None]

    done = np.array([env_ending in ("terminated", "truncated") for env_ending in ending])
    infos = [{"TimeLimit.truncated": env_ending == "truncated"} for env_ending in ending]
    buffer.add(make_observation(obs), make_observation(next_obs), np.full(len(obs), action), reward, done, infos)


@pytest.mark.parametrize(("ending", "discounts"), [("terminated", [0, 0, 0]), ("truncated", [0.125, 0.25, 0.5])])
def test_window_stops_at_episode_end(ending, discounts):
    buffer = make_buffer(10, n_steps=3, gamma=0.5)
    add_row(buffer, 0, 1, 1)
    add_row(buffer, 1, 2, 2)
    add_row(buffer, 2, 3, 4, ending)
    add_row(buffer, 0, 1, 100)
    batch = buffer.gather(np.arange(3))
    assert batch.rewards.tolist() == [3, 4, 4]
    assert batch.discounts.tolist() == discounts
    assert batch.next_observations.flatten().tolist() == [3, 3, 3]


def test_window_stops_at_write_position_of_full_buffer():
    buffer = make_buffer(5, n_steps=3, gamma=1.0)
    for step in range(7):
        add_row(buffer, 0, 0, step)
    assert buffer.gather(np.array([0])).rewards.item() == 5 + 6


@given(
    capacity=st.integers(1, 7),
    n_steps=st.integers(1, 9),
    space=st.sampled_from([BOX, DICT]),
    is_chained=st.booleans(),
    is_pickled=st.booleans(),
    endings=st.integers(1, 3).flatmap(
        lambda n_envs: st.lists(
            st.lists(ENDINGS, min_size=n_envs, max_size=n_envs),
            min_size=1,
            max_size=20,
        )
    ),
)
def test_gather_matches_naive_n_step_reference(capacity, n_steps, space, is_chained, is_pickled, endings):
    n_envs, gamma = len(endings[0]), 0.9
    buffer = make_buffer(capacity, n_envs, space, n_steps=n_steps, gamma=gamma, optimize_memory_usage=is_chained)
    history, obs = [], 1000 * np.arange(n_envs)
    for step, ending in enumerate(endings):
        reward = np.sin(obs)
        add_row(buffer, obs, obs + 1, reward, ending, action=step)
        history.append((obs, reward, ending))
        obs = obs + [1 if env_ending is None else 8 for env_ending in ending]
        if is_pickled and step == len(endings) // 2:
            buffer = pickle.loads(pickle.dumps(buffer))
            buffer.observation_space = space

    for first, env_index in np.ndindex(len(history), n_envs):
        if first < len(history) - capacity:
            continue
        total, discount = 0.0, 1.0
        for last in range(first, min(first + n_steps, len(history))):
            total, discount = total + discount * history[last][1][env_index], discount * gamma
            if history[last][2][env_index] is not None:
                break
        batch = buffer.gather(np.array([first % capacity * n_envs + env_index]))
        start, end = (x["x"] if space is DICT else x for x in (batch.observations, batch.next_observations))
        assert (start.item(), end.item()) == (history[first][0][env_index], history[last][0][env_index] + 1)
        assert batch.actions.item() == first
        assert batch.rewards.item() == pytest.approx(total, abs=1e-5)
        assert batch.discounts.item() == pytest.approx(discount * (history[last][2][env_index] != "terminated"))


def test_draw_is_uniform_over_filled_indices_of_all_envs():
    buffer = make_buffer(100, 3, n_steps=1, gamma=0.9)
    for _ in range(2):
        add_row(buffer, [0, 1, 2], [0, 1, 2], [0, 1, 2], [None] * 3)
    assert np.bincount(buffer.draw(60_000)[1]) / 60_000 == pytest.approx([1 / 6] * 6, abs=0.01)


def test_timeout_is_termination_without_handle_timeout_termination():
    buffer = make_buffer(5, n_steps=1, gamma=0.9, handle_timeout_termination=False)
    add_row(buffer, 0, 1, 1, "truncated")
    samples = buffer.sample(1)
    assert (samples.dones.item(), samples.discounts.item()) == (1, 0)


def test_pickle_contains_only_filled_rows_and_checks_version():
    buffer = make_buffer(1_000_000, n_steps=1, gamma=0.9)
    add_row(buffer, 0, 1, 1)
    assert len(pickle.dumps(buffer)) < 10_000
    with pytest.raises(ValueError, match="upgrade sb3_qext"):
        buffer.__setstate__(buffer.__getstate__() | {"version": 99})


def test_plain_pickle_opens_buffer_of_older_format():
    buffer = pickle.loads((Path(__file__).parents[1] / "fixtures/format_1/rainbow_buffer.pkl").read_bytes())
    assert buffer.n_transitions > 0
    assert buffer.draw(4)[0].weights.shape == (4,)


def test_sample_raises_for_empty_buffer():
    with pytest.raises(ValueError, match="empty"):
        make_buffer(5, n_steps=1, gamma=0.9).sample(1)


class BoxCounter(Counter):
    action_space = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("algorithm", "kind", "policy"),
    [
        (sb3.DQN, "vector", "MlpPolicy"),
        (sb3.DQN, "dict", "MultiInputPolicy"),
        (sb3.SAC, "vector", "MlpPolicy"),
        (sb3.TD3, "dict", "MultiInputPolicy"),
    ],
)
def test_sb3_algorithms_get_windows_that_stop_at_reset(algorithm, kind, policy):
    env = make_vec_env(Counter if algorithm is sb3.DQN else BoxCounter, 2, env_kwargs={"kind": kind})
    model = algorithm(
        policy,
        env,
        buffer_size=100,
        learning_starts=12,
        batch_size=4,
        replay_buffer_class=NStepReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5},
        policy_kwargs={"net_arch": [8]},
    )
    model.learn(16).learn(16)
    assert model._n_updates > 0
    samples = model.replay_buffer.sample(200)
    start, end = (x["vector"] if kind == "dict" else x for x in (samples.observations, samples.next_observations))
    # Each run has 8 steps, and the second starts again from 0.
    assert end.equal((start + 3).clamp(max=8))
    assert samples.discounts.equal(0.5 ** (end - start))
    assert not samples.dones.any()


def test_constructor_requires_gamma_from_sb3_algorithms():
    with pytest.raises(ValueError, match="replay_buffer_kwargs"):
        sb3.DQN("MlpPolicy", Counter(), replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs={"n_steps": 3})

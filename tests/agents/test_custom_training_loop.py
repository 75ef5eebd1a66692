"""`replay_buffer.add`, `collect_rollouts` and `train` without `learn`."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext import DQN, NAF, NStepReplayBuffer, Rainbow
from tests.agents.test_masks import make_ring_env
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, Slider, flatten_weights

BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("dones", [np.ones((3, 1)), np.ones(3), [True] * 3], ids=["column", "flat", "list"])
def test_extend_matches_sb3_buffer(dones):
    actual = NStepReplayBuffer(10, BOX, spaces.Discrete(2), n_steps=1, gamma=0.99)
    expected = ReplayBuffer(10, BOX, spaces.Discrete(2))
    observations, column = np.arange(6.0).reshape(3, 1, 2), np.array([[0], [1], [0]])
    infos = [{"TimeLimit.truncated": True}]
    expected.extend(observations, -observations, column, column, dones, [infos] * 3)
    actual.extend(observations, -observations, column, column, dones, [[{"TimeLimit.truncated": np.ones(1, bool)}]] * 3)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert actual.timeouts[:3].all()


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("kind", POLICY_BY_OBSERVATION_KIND)
def test_add_accepts_gymnasium_step_results(kind, chained):
    env = Counter(kind, limit=2)
    model = DQN(
        POLICY_BY_OBSERVATION_KIND[kind], env, buffer_size=4, n_steps=2, gamma=0.5, optimize_memory_usage=chained
    )
    observation, _ = env.reset()
    for action in (2, 1):
        next_observation, reward, terminated, truncated, info = env.step(action)
        model.replay_buffer.add(observation, next_observation, action, reward, terminated or truncated, [info])
        observation = next_observation
    batch = model.replay_buffer.gather(np.arange(2))
    assert (batch.actions.tolist(), batch.rewards.tolist(), batch.discounts.tolist()) == ([[2], [1]], [2, 2], [0, 0])
    assert (batch.next_observations["image"] if kind == "dict" else batch.next_observations).eq(2).all()


def test_add_rejects_wrong_shapes():
    buffer = NStepReplayBuffer(4, spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Discrete(2), n_steps=1, gamma=1)
    channels_last = np.zeros((1, 36, 36, 3), np.uint8)
    with pytest.raises(ValueError, match=r"Expected observations of shape \(1, 3, 36, 36\)"):
        buffer.add(channels_last, channels_last, 0, 0.0, False, [{}])
    with pytest.raises(ValueError, match="Expected one `done` for each"):
        buffer.add(channels_last, channels_last, 0, 0.0, [False, False], [{}])
    assert buffer.size() == 0


@pytest.mark.parametrize("agent", [DQN, Rainbow])
def test_train_learns_from_added_transitions(agent):
    model = agent("MlpPolicy", Counter(), learning_rate=0.01, buffer_size=9, seed=0, policy_kwargs={"net_arch": [16]})
    for action in range(3):
        model.replay_buffer.add([0.0], [1.0], action, action - 1, True, [{}])
    model.train(80, 16)
    assert model.q_values([0.0]) == pytest.approx([-1, 0, 1], abs=0.15)


@pytest.mark.parametrize(("agent", "make_env"), [(Rainbow, make_ring_env), (NAF, Slider)])
def test_collect_rollouts_and_train_equal_learn(agent, make_env):
    options = {"learning_starts": 8, "batch_size": 4, "buffer_size": 50, "train_freq": 4, "seed": 0}
    expected = agent("MlpPolicy", make_env(), **options).learn(20)
    model = agent("MlpPolicy", make_env(), **options)
    _, callback = model._setup_learn(20)
    while model.num_timesteps < 20:
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer, learning_starts=8)
        if model.num_timesteps > 8:
            model.train(1, 4)
    assert flatten_weights(model.policy).equal(flatten_weights(expected.policy))


def test_add_resets_masks_of_overwritten_row():
    buffer = DQN("MlpPolicy", make_ring_env(), buffer_size=4, learning_starts=0).learn(4).replay_buffer
    buffer.add(0, 1, 1, 0.0, False, [{}])
    assert buffer.gather(np.arange(2)).next_masks.sum(dim=1).tolist() == [3, 2]

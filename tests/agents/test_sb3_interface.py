"""Behavior that SB3's own test suite expects of its DQN."""

import pytest
import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import DQN
from tests.tasks import save_to_memory


def test_buffer_is_instance_of_sb3_n_step_buffer():
    buffer = DQN("MlpPolicy", "CartPole-v1", buffer_size=10, n_steps=3, gamma=0.9).replay_buffer
    assert isinstance(buffer, NStepReplayBuffer)
    assert (buffer.n_steps, buffer.gamma) == (3, 0.9)


def test_env_count_above_target_update_interval_warns():
    with pytest.warns(UserWarning, match=r"The number of environments used is greater.*every 2 steps"):
        DQN("MlpPolicy", make_vec_env("CartPole-v1", 2), buffer_size=10, target_update_interval=1)


def test_loaded_buffer_uses_model_device():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10).learn(4)
    file = save_to_memory(model.save_replay_buffer)
    model.device = th.device("cuda")
    model.load_replay_buffer(file)
    assert model.replay_buffer.device == model.device

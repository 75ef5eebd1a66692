import re

import gymnasium as gym
import psutil
import pytest
from gymnasium.wrappers import FrameStackObservation

from sb3_qext import DQN, Rainbow
from sb3_qext.replay import memory
from tests.replay.test_frames import RandomFramesEnv
from tests.tasks import reload_model


def make_stacked_env():
    return FrameStackObservation(RandomFramesEnv((84, 84), lengths=(100,)), 4)


def patch_memory(monkeypatch, total, free):
    monkeypatch.setattr(memory, "get_total_and_free_memory", lambda: (total, free))


@pytest.mark.parametrize("agent", [DQN, Rainbow])
def test_oversized_buffer_loads_and_is_rejected_by_learn(agent):
    model = reload_model(agent("MlpPolicy", "CartPole-v1", buffer_size=10**13), env=gym.make("CartPole-v1"))
    assert model.predict(model.observation_space.sample())[0] in (0, 1)
    with pytest.raises(MemoryError, match="10,000,000,000,000 transitions takes"):
        model.learn(10)
    assert model.num_timesteps == 0


def test_memory_check_distinguishes_frame_stacks_from_rgb_images(monkeypatch):
    patch_memory(monkeypatch, 8e9, 7.5e9)
    DQN("CnnPolicy", make_stacked_env(), compile=False).learn(10**6, callback=lambda *_: False)
    with pytest.raises(MemoryError, match=r"takes 21\.4 GB.*buffer_size=320_000"):
        DQN("CnnPolicy", RandomFramesEnv((84, 84, 3))).learn(10)


def test_suggested_buffer_size_is_accepted(monkeypatch):
    patch_memory(monkeypatch, 8e9, 2e9)
    model = DQN("CnnPolicy", make_stacked_env(), compile=False).learn(10)
    with pytest.raises(MemoryError) as error:
        model.learn(10**6)
    size = int(re.search(r"buffer_size=([\d_]+)", str(error.value))[1])
    assert 200_000 < size < 280_000
    assert (
        reload_model(model, env=make_stacked_env(), buffer_size=size)
        .learn(10**6, callback=lambda *_: False)
        .num_timesteps
        == 1
    )


def test_unstacked_images_are_rejected_after_measurement(monkeypatch):
    patch_memory(monkeypatch, 3e9, 3e9)
    model = DQN("CnnPolicy", RandomFramesEnv((4, 36, 36), lengths=(10**6,)), learning_starts=10**4)
    with pytest.raises(MemoryError, match=r"takes 5\.5 GB"):
        model.learn(10**4)
    assert 0 < model.num_timesteps < 3000


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_total_memory_respects_cgroup_limit(line, file, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_total_and_free_memory()[0] == psutil.virtual_memory().total
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("1000000000\n")
    total, free = memory.get_total_and_free_memory()
    assert free < total == 10**9

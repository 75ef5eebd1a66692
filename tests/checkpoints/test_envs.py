"""Envs that cannot be saved, and envs that hold secrets."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_qext import AtariVecEnv, ResumeCallback, resume
from sb3_qext.checkpoints import action_replay
from tests.checkpoints.helpers import (
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_short_run_dqn,
    make_small_dqn,
    run_until_crash,
)
from tests.experiments.toy_envs import Toy
from tests.tasks import Counter


class ConnectedEnv(Counter):
    """Its pickle raises no error, and omits its count."""

    def __init__(self):
        super().__init__()
        self.connection = threading.Lock()

    def __reduce__(self):
        return ConnectedEnv, ()


class DeclaredStateEnv(ConnectedEnv):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class NestedSimulatorEnv(Counter):
    def __init__(self):
        super().__init__()
        self.simulator = EzPickle()
        self.simulator.handle = threading.Lock()


class LateConnectionEnv(Counter):
    def step(self, action):
        self.connection = threading.Lock()
        return super().step(action)


def crash_and_resume(directory, make_env, make_next_env=None, **options):
    with pytest.raises(SimulatedCrashError):
        make_small_dqn(make_env(), n_steps=3, learning_starts=32, train_freq=4).learn(
            60, [ResumeCallback(directory, 40, **options), StepCallback(50)]
        )
    callback = ResumeCallback(directory, 40, **options)
    return make_small_dqn((make_next_env or make_env)(), n_steps=3, learning_starts=32, train_freq=4).learn(
        60, callback
    ), callback


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (ConnectedEnv, {}, "ConnectedEnv.connection` cannot be saved .*lock"),
        (NestedSimulatorEnv, {}, "simulator.handle` cannot be saved"),
        (LateConnectionEnv, {}, "connection` cannot be saved"),
        (Counter, {"save_env": False}, "`save_env` is False"),
    ],
)
def test_unserializable_env_resets_with_warning(env, options, cause, tmp_path):
    with pytest.warns(UserWarning, match=f"new episode at step 40.*{cause}"):
        model, _ = crash_and_resume(tmp_path, lambda: VecNormalize(make_vec_env(env)), **options)
    buffer = model.replay_buffer
    assert buffer.observations[:60].ravel().tolist() == [*range(40), *range(20)]
    # No n-step window spans the resume, and the last step before it still bootstraps.
    batch = buffer.gather(np.array([38]))
    assert (batch.next_observations.item(), batch.discounts.item()) == (40, pytest.approx(0.99**2))
    finished = make_small_dqn(VecNormalize(make_vec_env(env)), n_steps=3, learning_starts=32, train_freq=4).learn(
        60, ResumeCallback(tmp_path)
    )
    for agent in (model, finished):
        assert round(agent.get_vec_normalize_env().obs_rms.count) == 1 + 40 + 1 + 20
    assert finished.learn(4, reset_num_timesteps=False).replay_buffer.observations[:4].ravel().tolist() == [0, 1, 2, 3]


def make_sticky_atari():
    import ale_py

    return gym.wrappers.TimeLimit(
        ale_py.AtariEnv("breakout", obs_type="ram", frameskip=1, repeat_action_probability=0.7), 23
    )


def make_lander():
    return gym.make("LunarLander-v3", max_episode_steps=25, enable_wind=True)


def make_walker():
    env = gym.make("BipedalWalker-v3", max_episode_steps=17)
    return gym.wrappers.TransformAction(env, lambda action: np.full(4, action - 0.5), gym.spaces.Discrete(2))


@pytest.mark.filterwarnings("error:The env starts a new episode")
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: gym.make("LunarLander-v3"),
        lambda: SubprocVecEnv([make_lander], start_method="fork"),
        make_walker,
        make_sticky_atari,
        lambda: AtariVecEnv("Pong", screen_size=36, max_frames=100),
    ],
    ids=["lander", "lander in a subprocess", "walker", "ale", "atari vector env"],
)
def test_box2d_and_atari_resume_exactly(make_env, tmp_path, monkeypatch):
    monkeypatch.setattr(action_replay, "_ALE_SEGMENT_STEPS", 8)
    resumed, _ = crash_and_resume(tmp_path, make_env)
    expected = make_small_dqn(make_env(), n_steps=3, learning_starts=32, train_freq=4).learn(60)
    assert get_parameter_bytes(resumed) == get_parameter_bytes(expected)
    assert np.array_equal(resumed.replay_buffer.observations[:60], expected.replay_buffer.observations[:60])


def test_replay_that_produces_a_different_state_starts_a_new_episode(tmp_path):
    model = make_small_dqn("LunarLander-v3")
    push_lander = StepCallback(30, lambda: model.env.envs[0].unwrapped.lander.ApplyForceToCenter((100, 0), True))
    with pytest.raises(SimulatedCrashError):
        model.learn(60, [ResumeCallback(tmp_path, 40), push_lander, StepCallback(50)])
    with pytest.warns(UserWarning, match="new episode.*replaying its actions produced a different state"):
        make_small_dqn("LunarLander-v3").learn(60, ResumeCallback(tmp_path))


def test_env_with_state_dict_restores_declared_state(tmp_path):
    model, _ = crash_and_resume(tmp_path, DeclaredStateEnv)
    assert model.replay_buffer.observations[:60].ravel().tolist() == list(range(60))


def read_all_files(directory):
    return b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())


def test_env_secret_is_not_saved_or_compared(tmp_path):
    def make_env(token):
        env = gym.make("Toy-v0", api_token=token)
        env.unwrapped.headers = {"Authorization": f"Bearer {token}"}
        return env

    model, _ = crash_and_resume(tmp_path, lambda: make_env("first-token"), lambda: make_env("second-token"))
    assert get_parameter_bytes(model) == get_parameter_bytes(
        make_small_dqn(make_env("any"), n_steps=3, learning_starts=32, train_freq=4).learn(60)
    )
    assert model.env.get_attr("headers") == [{"Authorization": "Bearer second-token"}]
    assert b"-token" not in read_all_files(tmp_path)


class RequestEnv(Toy):
    def __init__(self, encode, api_token):
        super().__init__(api_token=api_token)
        self.encode = encode

    def step(self, action):
        self.request = self.encode(f"{self.api_token} {self.np_random.random()}")
        return super().step(action)


@pytest.mark.parametrize("encode", [str, str.encode])
def test_secret_in_env_state_is_replaced_by_its_name(encode, tmp_path):
    run_until_crash(make_short_run_dqn(RequestEnv(encode, "first-token")), tmp_path)
    assert b"-token" not in read_all_files(tmp_path)
    env = RequestEnv(encode, "second-token")
    with pytest.raises(SimulatedCrashError):
        make_short_run_dqn(env).learn(24, [ResumeCallback(tmp_path), RolloutCrashCallback()])
    assert env.request.startswith(encode("second-token 0."))


class RolloutCrashCallback(StepCallback):
    def __init__(self):
        super().__init__(None)

    def _on_rollout_start(self):
        raise SimulatedCrashError


def test_env_with_a_secret_in_native_state_is_not_saved(tmp_path):
    with pytest.warns(UserWarning, match="cannot be redacted"):
        crash_and_resume(tmp_path, lambda: RequestEnv(lambda text: bytearray(text, "ascii"), "first-token"))
    assert b"-token" not in read_all_files(tmp_path)


def test_action_recorder_is_removed_when_learn_returns(tmp_path):
    env = gym.make("LunarLander-v3")
    make_short_run_dqn(env).learn(12, ResumeCallback(tmp_path))
    assert not {"step", "reset"} & vars(env.unwrapped).keys()


@pytest.mark.filterwarnings("error:The env starts a new episode")
def test_box2d_env_resumes_exactly_in_a_second_learn_call(tmp_path):
    model = make_short_run_dqn(make_walker()).learn(20, ResumeCallback(tmp_path))
    with pytest.raises(SimulatedCrashError):
        model.learn(12, [ResumeCallback(tmp_path, 4), StepCallback(26)], reset_num_timesteps=False)
    expected = make_short_run_dqn(make_walker()).learn(20).learn(12, reset_num_timesteps=False)
    assert get_parameter_bytes(resume(tmp_path, make_walker())) == get_parameter_bytes(expected)


class LevelEnv(Counter):
    def __init__(self):
        super().__init__(limit=5)
        self.levels = [{"reward": float(index)} for index in range(6)]
        self.level, self.episode_count = self.levels[0], 0

    def reset(self, **kwargs):
        self.level, self.episode_count = self.levels[self.episode_count], self.episode_count + 1
        return super().reset(**kwargs)


def test_attribute_that_refers_to_a_setting_keeps_its_identity(tmp_path):
    run_until_crash(make_short_run_dqn(LevelEnv()), tmp_path)
    with pytest.raises(SimulatedCrashError):
        make_short_run_dqn(env := LevelEnv()).learn(24, [ResumeCallback(tmp_path), RolloutCrashCallback()])
    assert env.level is env.levels[3]
    assert env.levels == LevelEnv().levels

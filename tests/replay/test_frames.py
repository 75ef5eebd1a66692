import pickle
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_qext import DQN, AtariVecEnv, NStepReplayBuffer, PrioritizedReplayBuffer
from sb3_qext.replay.frames import FrameStorage
from sb3_qext.replay.storage import PlainStorage


class RandomFramesEnv(gym.Env):
    """Frames that never repeat, in episodes of the given lengths, of which every third is truncated."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape, lengths=(1, 2, 5, 9), dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255, shape, dtype)
        self.lengths, self.n_episodes = lengths, 0

    def sample_frame(self):
        space = self.observation_space
        return self.np_random.integers(256, size=space.shape, dtype=np.uint8).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_episodes += 1
        self.remaining_steps = self.lengths[self.n_episodes % len(self.lengths)]
        return self.sample_frame(), {}

    def step(self, action):
        self.remaining_steps -= 1
        is_done, is_truncated = self.remaining_steps == 0, self.n_episodes % 3 == 0
        return self.sample_frame(), self.np_random.random(), is_done and not is_truncated, is_done and is_truncated, {}


def make_dummy_vec_env(make_env, n_envs):
    return DummyVecEnv([make_env] * n_envs)


def make_sources(size, **env_kwargs):
    """Return, for each observation layout, a VecEnv factory and the number of frames that a step adds."""

    def make_gymnasium_stack(shape, padding):
        return lambda n: make_dummy_vec_env(
            lambda: FrameStackObservation(RandomFramesEnv(shape, **env_kwargs), 4, padding_type=padding), n
        )

    def make_sb3_stack(channels, **kwargs):
        return lambda n: VecFrameStack(
            make_dummy_vec_env(lambda: RandomFramesEnv((size, size, channels), **env_kwargs, **kwargs), n), 4
        )

    return {
        "VecFrameStack": (lambda n: VecTransposeImage(make_sb3_stack(1)(n)), 1),
        "VecFrameStack in color": (lambda n: VecTransposeImage(make_sb3_stack(3)(n)), 3),
        "VecFrameStack, channels last": (make_sb3_stack(1, dtype=np.float32), 4),
        "Gymnasium, repeated padding": (make_gymnasium_stack((size, size), "reset"), 1),
        "Gymnasium, zero padding": (make_gymnasium_stack((size, size), "zero"), 1),
        "Gymnasium, four axes": (make_gymnasium_stack((size, size, 1), "reset"), 1),
        "no stack": (lambda n: make_dummy_vec_env(lambda: RandomFramesEnv((4, size, size), **env_kwargs), n), 4),
        "one gray frame": (
            lambda n: make_dummy_vec_env(lambda: RandomFramesEnv((2 * size, 2 * size), **env_kwargs), n),
            4,
        ),
    }


class ReferenceBuffer(NStepReplayBuffer):
    def _make_storage(self, space):
        return PlainStorage(self.buffer_size, self.n_envs, space.shape, space.dtype)


def make_buffer_for_env(env, n_rows, buffer_class=NStepReplayBuffer, n_steps=1):
    return buffer_class(
        n_rows * env.num_envs, env.observation_space, env.action_space, "cpu", env.num_envs, n_steps=n_steps, gamma=0.5
    )


def fill_buffers(env, buffers, n_steps, reset_at=None):
    env.seed(0)
    generator = np.random.default_rng(0)
    obs = env.reset().copy()
    for step in range(n_steps):
        if step == reset_at:
            obs = env.reset().copy()
        actions = generator.integers(env.action_space.n, size=env.num_envs)
        new_obs, rewards, dones, infos = env.step(actions)
        next_obs = np.stack([info.get("terminal_observation", new) for info, new in zip(infos, new_obs, strict=True)])
        for buffer in buffers:
            buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = new_obs.copy()


def assert_same_samples(buffer, reference):
    indices = np.arange(reference.n_transitions)
    for actual, expected in zip(buffer.gather(indices)[:5], reference.gather(indices)[:5], strict=True):
        assert actual.dtype == expected.dtype
        assert actual.equal(expected)


@settings(max_examples=30)
@given(
    source=st.sampled_from(list(make_sources(16))),
    n_envs=st.integers(1, 3),
    n_rows=st.integers(1, 25),
    n_steps=st.integers(1, 4),
    n_added=st.integers(1, 40),
    reset_at=st.integers(0, 40),
)
def test_frame_storage_matches_plain_storage(source, n_envs, n_rows, n_steps, n_added, reset_at):
    env = make_sources(16)[source][0](n_envs)
    buffer, reference = (
        make_buffer_for_env(env, n_rows, buffer_class, n_steps)
        for buffer_class in (PrioritizedReplayBuffer, ReferenceBuffer)
    )
    fill_buffers(env, [buffer, reference], n_added, reset_at)
    assert isinstance(buffer._storage, FrameStorage)
    assert_same_samples(buffer, reference)
    assert_same_samples(pickle.loads(pickle.dumps(buffer)), reference)


def test_frame_storage_matches_plain_storage_on_atari():
    env = AtariVecEnv("Breakout", 2, max_frames=600, threads=1)
    buffer, reference = (
        make_buffer_for_env(env, 200, buffer_class, 3) for buffer_class in (NStepReplayBuffer, ReferenceBuffer)
    )
    fill_buffers(env, [buffer, reference], 260)
    assert reference.dones.sum() > 6
    assert reference.timeouts.any()
    assert_same_samples(buffer, reference)


@pytest.mark.parametrize("source", make_sources(84))
def test_frames_stay_deduplicated_after_wraparound_and_pickling(source):
    make_env, n_frames = make_sources(84, lengths=(100,))[source]
    env = make_env(2)
    first = env.reset().copy()
    tracemalloc.start()
    buffer = make_buffer_for_env(env, 260, n_steps=3)
    initial_estimate = buffer.estimate_transition_bytes(first)
    fill_buffers(env, [buffer], 300)
    buffer = pickle.loads(pickle.dumps(buffer))
    measured_bytes = tracemalloc.get_traced_memory()[0] / buffer.n_transitions
    tracemalloc.stop()
    # The constant covers the env's own arrays.
    assert measured_bytes < n_frames * 7500 + 1500
    # Four frames that all differ may still be a stack.
    assert initial_estimate == pytest.approx((1 if source == "no stack" else n_frames) * 7150, rel=0.02)
    assert buffer.estimate_transition_bytes() == pytest.approx(n_frames * 7250, rel=0.05)


def test_lazy_observations_index_like_arrays():
    env = make_sources(16)["VecFrameStack"][0](2)
    buffer, reference = make_buffer_for_env(env, 12), make_buffer_for_env(env, 12, ReferenceBuffer)
    fill_buffers(env, [buffer, reference], 9)
    for index in (3, -1, slice(2, 7), (4, 1), (slice(None), 0, -1), np.array([1, 5])):
        np.testing.assert_array_equal(buffer.observations[index], reference.observations[index], strict=True)
    np.testing.assert_array_equal(buffer.next_observations, reference.next_observations)


def test_agent_deduplicates_frames_of_dict_entry_by_default():
    def make_env():
        env = FrameStackObservation(RandomFramesEnv((36, 36), lengths=(500,)), 4)
        space = spaces.Dict({"screen": env.observation_space, "speed": spaces.Box(0, 1, (1,))})
        return gym.wrappers.TransformObservation(env, lambda obs: {"screen": obs, "speed": np.ones(1, "f")}, space)

    buffer = DQN("MultiInputPolicy", make_env(), learning_starts=300).learn(300).replay_buffer
    assert buffer.estimate_transition_bytes() < 1.2 * 36 * 36

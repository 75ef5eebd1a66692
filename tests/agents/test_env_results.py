"""Envs and wrappers that reuse their arrays, return array rewards, or implement only a part of the VecEnv API."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from sb3_qext import DQN, NAF, BiasProbe, TabularQLearning

pytestmark = pytest.mark.filterwarnings("ignore:`learn` made no update")


class ReusingEnv(gym.Env):
    """Counts from 0 to 3 and is truncated. Every call returns the same observation, reward and info objects."""

    observation_space = spaces.Box(0, 3, (1,))

    def __init__(self, is_continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        self.observation, self.reward, self.info = np.zeros(1, np.float32), np.zeros(1), {}

    def reset(self, *, seed=None, options=None):
        self.observation[:] = self.reward[:] = 0
        self.info.clear()
        return self.observation, self.info

    def step(self, action):
        self.observation += 1
        self.reward += 10
        return self.observation, self.reward, False, self.observation.item() == 3, self.info


class ReusingVecWrapper(VecEnvWrapper):
    """Writes every observation into one array, returns rewards as a column, and overwrites the actions."""

    def reset(self):
        self.observations = getattr(self, "observations", np.zeros((self.num_envs, 1), np.float32))
        self.observations[:] = self.venv.reset()
        return self.observations

    def step_async(self, actions):
        actions[:] = 7
        self.venv.step_async(actions)

    def step_wait(self):
        self.observations[:], rewards, dones, infos = self.venv.step_wait()
        return self.observations, rewards[:, None], dones, infos


VECTORIZERS = {
    "bare": lambda make_env: make_env(),
    "dummy": lambda make_env: DummyVecEnv([make_env] * 2),
    "monitor": lambda make_env: VecNormalize(DummyVecEnv([lambda: Monitor(make_env())]), norm_obs=False),
    "vec_monitor": lambda make_env: VecMonitor(DummyVecEnv([make_env] * 2)),
    "frame_stack": lambda make_env: VecFrameStack(DummyVecEnv([make_env]), 1),
    "subprocess": lambda make_env: SubprocVecEnv([make_env, lambda: Monitor(make_env())], "fork"),
    "reusing_wrapper": lambda make_env: ReusingVecWrapper(DummyVecEnv([make_env] * 2)),
}


@pytest.mark.parametrize(("vectorizer", "agent"), [*((name, DQN) for name in VECTORIZERS), ("reusing_wrapper", NAF)])
def test_reused_arrays_are_copied_before_storage(vectorizer, agent):
    env = VECTORIZERS[vectorizer](lambda: ReusingEnv(agent is NAF))
    model = agent("MlpPolicy", env, buffer_size=20, train_freq=2)
    model.learn(4 * model.n_envs).learn(4 * model.n_envs)
    env.close()
    buffer = model.replay_buffer
    assert buffer.observations[:8, -1, 0].tolist() == [0, 1, 2, 0] * 2
    assert buffer.next_observations[:8, :, 0].T.tolist() == [[1, 2, 3, 1] * 2] * model.n_envs
    assert buffer.rewards[:8, 0].tolist() == [10, 20, 30, 10] * 2
    assert buffer.timeouts[:8, 0].tolist() == [0, 0, 1, 0] * 2
    assert np.abs(buffer.actions).max() <= 1


@pytest.mark.parametrize("vectorizer", ["vec_monitor", "reusing_wrapper"])
def test_tabular_agent_bootstraps_from_terminal_observation(vectorizer):
    model = TabularQLearning("TabularPolicy", VECTORIZERS[vectorizer](ReusingEnv), 1.0, 0.5, bins=4)
    model.q_table = np.array([[0, 0], [0, 0], [0, 0], [8, 8]])
    assert model.learn(6).q_table[2].max() == 30 + 0.5 * 8


def test_bias_probe_bootstraps_from_terminal_observation():
    model = TabularQLearning("TabularPolicy", ReusingEnv(), gamma=0.5, bins=4)
    model.q_table = np.repeat([[10 + 0.5 * 37], [20 + 0.5 * 34], [30 + 0.5 * 8], [8]], 2, axis=1)
    assert BiasProbe(ReusingEnv(), 1).measure(model).bias == 0


def test_reused_info_logs_each_episode_once_and_learn_restores_env():
    env = ReusingEnv()
    model = DQN("MlpPolicy", env, buffer_size=20).learn(8)
    assert [info["r"] for info in model.ep_info_buffer] == [60, 60]
    assert "step" not in vars(env)


def test_her_buffer_copies_info_of_each_step():
    class ReusingInfo(VecEnvWrapper):
        def reset(self):
            self.infos = [{"count": np.zeros(1)}]
            return self.venv.reset()

        def step_wait(self):
            self.infos[0]["count"] += 1
            return *self.venv.step_wait()[:3], self.infos

    env = ReusingInfo(DummyVecEnv([lambda: BitFlippingEnv(8)]))
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    buffer = DQN("MultiInputPolicy", env, buffer_size=8, **options).learn(4).replay_buffer
    assert [info["count"].item() for info in buffer.infos[:4, 0]] == [1, 2, 3, 4]


@pytest.mark.parametrize("reward", [[2.0], np.array(2), np.array([[2.0]])], ids=repr)
def test_single_element_reward_is_converted_to_scalar(reward):
    env = gym.wrappers.TransformReward(ReusingEnv(), lambda _: reward)
    assert DQN("MlpPolicy", env, buffer_size=4).learn(4).replay_buffer.rewards.flatten().tolist() == [2] * 4


@pytest.mark.parametrize("reward", [np.ones(2), None, {"a": 1}], ids=repr)
def test_non_scalar_reward_raises_value_error(reward):
    with pytest.raises(ValueError, match="Expected one number as the `reward`"):
        DQN("MlpPolicy", gym.wrappers.TransformReward(ReusingEnv(), lambda _: reward)).learn(4)


class ConcatVecEnv(gym.vector.VectorEnv):
    """Like SuperSuit's, it has none of the methods that `SuperSuitWrapper` inherits and forwards."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(1000, size=2), [{}, {}]

    def step_wait(self):
        """The first agent terminates, and the second is truncated."""
        flags = np.array([[1, 0], [0, 1]], np.uint8)
        return self.reset()[0], np.ones(2, np.float32), *flags, [{"terminal_observation": 0} for _ in range(2)]


class SuperSuitWrapper(VecEnvWrapper):
    def __init__(self):
        self.venv, self.num_envs, self.render_mode = ConcatVecEnv(), 2, None
        self.observation_space, self.action_space = spaces.Discrete(1000), spaces.Discrete(2)

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        pass

    def step_wait(self):
        observations, rewards, terminations, truncations, infos = self.venv.step_wait()
        return observations, rewards, terminations | truncations, infos


@pytest.mark.parametrize(("agent", "policy"), [(DQN, "MlpPolicy"), (TabularQLearning, "TabularPolicy")])
def test_supersuit_vec_env_is_accepted_and_seeded(agent, policy):
    first, second = (agent(policy, SuperSuitWrapper(), seed=1).learn(112) for _ in range(2))
    assert first._n_updates > 0
    assert first._last_obs.tolist() == second._last_obs.tolist()


def test_supersuit_truncations_bootstrap():
    buffer = DQN("MlpPolicy", SuperSuitWrapper(), buffer_size=8, gamma=0.5).learn(8).replay_buffer
    assert buffer.gather(np.arange(2)).discounts.tolist() == [0, 0.5]

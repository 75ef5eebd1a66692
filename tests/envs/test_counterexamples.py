import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_qext.envs.counterexamples import Baird, MaximizationBias


@pytest.mark.parametrize("name", ["MaximizationBias-v0", "Baird-v0"])
def test_envs_pass_gymnasium_env_checker(name):
    env = gym.make(f"sb3_qext.envs.counterexamples:{name}")
    check_env(env.unwrapped)
    assert env.reset()[0] in env.observation_space


def test_maximization_bias_reward_distribution():
    env = MaximizationBias(n_actions=4, noise=2.0, mean=-1.0)
    env.reset(seed=0)
    assert env.step(3)[1:3] == (0, True)
    rewards = []
    for _ in range(2000):
        env.reset()
        assert env.step(2)[:3] == (env.NOISY, 0, False)
        rewards.append(env.step(1)[1])
    assert (np.mean(rewards), np.std(rewards)) == pytest.approx((-1, 2), abs=0.15)


def test_baird_states_are_uniform_under_random_policy():
    env = Baird()
    env.reset(seed=0)
    visited = [env.step(step % 7)[0] for step in range(3500)]
    states, counts = np.unique(visited, axis=0, return_counts=True)
    assert sorted(states @ env.INITIAL_WEIGHTS) == [3] * 6 + [12]
    assert counts == pytest.approx(500, abs=75)

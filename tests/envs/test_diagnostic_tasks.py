import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

CASES = {
    "Overestimation-v0": (lambda observation: 1, 2.0, 0.0),
    "SimilarActions-v0": (lambda observation: int(observation[0] > 0), 1.0, 0.5),
    "RareReward-v0": (lambda observation: int(observation[:-1].prod() > 0), 1.0, 0.5),
}


def collect_returns(env, policy):
    returns = []
    for seed in range(150):
        observation, _ = env.reset(seed=seed)
        episode_return, is_terminal = 0.0, False
        while not is_terminal:
            observation, reward, is_terminal, _, _ = env.step(policy(observation))
            episode_return += reward
        returns.append(episode_return)
    return np.array(returns)


@pytest.mark.parametrize("is_evaluation", [False, True])
@pytest.mark.parametrize("env_id", CASES)
def test_expected_returns_equal_documented_values(env_id, is_evaluation):
    env = gym.make(f"sb3_qext.envs.diagnostic_tasks:{env_id}", is_evaluation=is_evaluation).unwrapped
    check_env(env, skip_render_check=True)
    optimal_policy, optimal_return, constant_action_return = CASES[env_id]
    for policy, expected in (optimal_policy, optimal_return), (lambda observation: 0, constant_action_return):
        returns = collect_returns(env, policy)
        assert returns.mean() == pytest.approx(expected, abs=3 * returns.std() / len(returns) ** 0.5)

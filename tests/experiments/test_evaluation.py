from dataclasses import replace

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import DQN
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.experiments.run.evaluation import Episode, Evaluator
from tests.experiments.toy_envs import Toy

SETTINGS = EvalSettings(bias_episodes=0, epsilon=0.0, max_episode_steps=1000, n_envs=1)


def make_agent(env, policy):
    """Return an agent whose deterministic action is ``policy`` of a batch of observations."""
    model = DQN("MlpPolicy", env, buffer_size=10, compile=False)

    def predict(batch, deterministic):
        assert deterministic
        return policy(batch).astype(int), None

    model.predict = predict
    return model


def make_optimal_agent():
    return make_agent(Toy(), lambda batch: np.ones(len(batch)))


@pytest.mark.parametrize(("length", "reached_step_limit"), [(None, True), (7, False)])
def test_episode_stops_at_step_limit(length, reached_step_limit):
    evaluator = Evaluator(make_optimal_agent(), lambda for_scores: Toy(length), replace(SETTINGS, max_episode_steps=7))
    assert evaluator.run_episodes([0]) == [Episode(total_reward=7, length=7, reached_step_limit=reached_step_limit)]


def test_epsilon_sets_random_action_probability():
    (episode,) = Evaluator(
        make_optimal_agent(), lambda for_scores: Toy(1000), replace(SETTINGS, epsilon=0.4)
    ).run_episodes([0])
    assert episode.total_reward == pytest.approx(800, abs=40)


def test_episode_is_independent_of_batch_size():
    model = make_agent(Toy(), lambda batch: batch[:, 0] > 5)
    sequential, batched = (
        Evaluator(model, lambda for_scores: Toy(20), replace(SETTINGS, n_envs=n_envs, epsilon=0.2)).run_episodes(
            range(7)
        )
        for n_envs in (1, 3)
    )
    assert sequential == batched
    assert len({episode.total_reward for episode in sequential}) > 1


def test_observations_are_normalized_with_frozen_statistics():
    env = VecNormalize(DummyVecEnv([Toy]))
    env.obs_rms.mean[:] = 50
    (episode,) = Evaluator(
        make_agent(env, lambda batch: batch[:, 0] < -5), lambda for_scores: Toy(), SETTINGS
    ).run_episodes([0])
    assert episode.total_reward == 5
    assert list(env.obs_rms.mean) == [50, 50]


class CountingAgent:
    """A recurrent policy that selects action 1 at the third step of an episode only."""

    policy = None

    def get_vec_normalize_env(self):
        return None

    def predict(self, batch, state=None, episode_start=None, deterministic=False):
        assert state is None or not episode_start.any()
        # The env axis is the second, as in sb3-contrib's LSTM states.
        (step_counts,) = state or (np.zeros((1, len(batch))),)
        return (step_counts[0] == 2).astype(int), (step_counts + 1,)


def test_recurrent_state_is_carried_within_episodes_and_reset_between_them():
    lengths = iter([2, 6, 3])
    evaluator = Evaluator(CountingAgent(), lambda for_scores: Toy(next(lengths)), replace(SETTINGS, n_envs=3))
    assert [episode.total_reward for episode in evaluator.run_episodes(range(5))] == [0, 1, 1, 0, 1]

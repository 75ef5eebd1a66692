import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import DQN
from tests.checkpoints.helpers import make_small_dqn


class NormalizingPredictor:
    def __init__(self, model):
        self.model = model

    def predict(self, observation, **kwargs):
        return self.model.predict(self.model.get_training_normalizer().normalize_obs(observation), **kwargs)


def test_evaluate_policy_rejects_raw_observations(tmp_path):
    trained = make_small_dqn(VecNormalize(make_vec_env("CartPole-v1"))).learn(30)
    trained.save(tmp_path / "model")
    for model in (trained, DQN.load(tmp_path / "model")):
        with pytest.raises(ValueError, match="raw observations"):
            evaluate_policy(model, make_vec_env("CartPole-v1"), 1)
        assert evaluate_policy(model, trained.env, 1)[0] > 0
        assert evaluate_policy(NormalizingPredictor(model), make_vec_env("CartPole-v1"), 1)[0] > 0

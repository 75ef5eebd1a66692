"""A pairwise-covering set of options, spaces and envs trains, saves, loads and continues training."""

import numpy as np
import pytest
import torch as th
from allpairspy import AllPairs
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import DQN
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, flatten_weights, reload_model, save_to_memory

pytestmark = pytest.mark.usefixtures("short_support_refit")


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.layers = th.nn.Sequential(th.nn.Linear(1, 6), th.nn.BatchNorm1d(6), th.nn.Dropout(0.2))

    def forward(self, observations):
        return self.layers(observations)


SMALL_EXTRACTOR_OPTIONS = {"image": {"features_dim": 32}, "dict": {"cnn_output_dim": 32}}
AXES = {
    "distribution": ["scalar", "categorical", "quantile", "implicit"],
    "kind": ["vector", "image", "dict", "extractor"],
    "prioritized": [False, True, "rank"],
    "double": [False, True],
    "dueling": [False, True],
    "noisy": [False, True],
    "munchausen": [False, True],
    "n_steps": [1, 3],
    "tau": [1.0, 0.1],
    "loss": ["huber", "squared"],
    "layer_norm": [False, True],
    "normalize_observations": [False, True],
    "optimize_memory_usage": [False, True],
    "optimizer": ["Adam", "RMSprop"],
    "n_envs": [1, 3],
    "vec_normalize": [False, True],
}
COMBINATIONS = [dict(zip(AXES, values, strict=True)) for values in AllPairs(list(AXES.values()))]


@pytest.mark.parametrize("overrides", COMBINATIONS, ids=lambda overrides: "-".join(map(str, overrides.values())))
def test_option_combination_trains_saves_and_loads(overrides):
    overrides = dict(overrides)
    kind, n_envs, vec_normalize = overrides.pop("kind"), overrides.pop("n_envs"), overrides.pop("vec_normalize")
    policy_kwargs = {"optimizer_class": getattr(th.optim, overrides.pop("optimizer"))}
    policy_kwargs["features_extractor_kwargs"] = SMALL_EXTRACTOR_OPTIONS.get(kind, {})
    if kind == "extractor":
        kind, policy_kwargs["features_extractor_class"] = "vector", Extractor
    env = make_vec_env(Counter, n_envs, env_kwargs={"kind": kind, "limit": 5})
    if vec_normalize:
        env = VecNormalize(env, norm_obs=kind != "image", norm_obs_keys=["vector"] if kind == "dict" else None)
    model = DQN(
        POLICY_BY_OBSERVATION_KIND[kind],
        env,
        buffer_size=30,
        learning_starts=12,
        batch_size=5,
        target_update_interval=6,
        n_quantiles=7,
        n_atoms=9,
        policy_kwargs=policy_kwargs,
        seed=0,
        **overrides,
    )
    untrained = [parameter.detach().clone() for parameter in model.q_net.parameters()]
    model.learn(36)
    assert not any(map(th.equal, untrained, model.q_net.parameters(), strict=True))

    loaded = reload_model(model, env=env)
    observations = env.reset()
    q_values = loaded.q_values(observations)
    assert q_values.shape == (n_envs, 3)
    assert np.array_equal(q_values, model.q_values(observations))
    assert np.array_equal(loaded.predict(observations, deterministic=True)[0], q_values.argmax(axis=1))
    assert loaded.predict(observations)[0].shape == (n_envs,)

    loaded.load_replay_buffer(save_to_memory(model.save_replay_buffer))
    loaded.learn(12, reset_num_timesteps=False)
    assert loaded._n_updates > model._n_updates
    assert flatten_weights(loaded.policy).isfinite().all()

"""Masks, nested observations, reused arrays and OmegaConf containers, for each family of agents."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from omegaconf import OmegaConf
from sklearn.tree import DecisionTreeRegressor
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_qext import CEMDQN, DQN, NAF, FittedQIteration, Rainbow, TabularQLearning
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.experiments.run.evaluation import Evaluator
from tests.agents.test_env_results import ReusingEnv, SuperSuitWrapper
from tests.agents.test_mask_sources import RingEnvWithoutMaskMethod, nest_observation
from tests.agents.test_masks import RingEnv
from tests.agents.test_observation_spaces import BOX, SamplingEnv
from tests.tasks import Counter, Slider, reload_model, save_to_memory


def make_fitted(env, **options):
    return FittedQIteration("MultiInputPolicy", env, "random", random_steps=60, gamma=0.5, seed=0, **options)


def test_tabular_agent_applies_masks_under_evaluate_policy():
    model = TabularQLearning("TabularPolicy", RingEnv())
    model.q_table = np.where(RingEnv.LEGAL, RingEnv.Q_STAR, 50)
    for predictor in (model, model.policy):
        assert evaluate_policy(predictor, TimeLimit(RingEnv(), 3), warn=False) == (5, 0)


@pytest.mark.parametrize("agent", ["table", "regressor", "network"])
def test_nested_observation_mask_applies_to_tabular_and_fitted_agents(agent):
    env = RingEnvWithoutMaskMethod()
    if agent == "table":
        options = {"bins": [3, 1, 1, 1], "seed": 0, "exploration_final_eps": 1}
        model = TabularQLearning("TabularPolicy", nest_observation(env), 1.0, 0.5, initial_q=50, **options).learn(300)
    elif agent == "regressor":
        model = make_fitted(nest_observation(env), regressor=DecisionTreeRegressor()).learn(15)
    else:
        model = make_fitted(
            nest_observation(env), policy_kwargs={"net_arch": [16]}, learning_rate=0.02, gradient_steps=25
        ).learn(10)
    model, observations = reload_model(model), ({"observation": np.arange(3.0)[:, None], "action_mask": RingEnv.LEGAL},)
    assert env.illegal_count == 0
    assert model.q_values(observations)[RingEnv.LEGAL] == pytest.approx(RingEnv.Q_STAR[RingEnv.LEGAL], abs=0.1)
    observations[0]["action_mask"] = np.eye(3)
    for predictor in (model, model.policy):
        assert predictor.predict(observations, deterministic=True)[0].tolist() == [0, 1, 2]


def test_evaluator_explores_only_legal_actions():
    env, model = RingEnvWithoutMaskMethod(), DQN("MultiInputPolicy", RingEnvWithoutMaskMethod())
    settings = EvalSettings(bias_episodes=0, epsilon=0.5, max_episode_steps=10, n_envs=1)
    assert len(Evaluator(model, lambda for_scores: env, settings).run_episodes(range(20))) == 20
    assert env.illegal_count == 0


def test_fitted_agent_copies_reused_arrays_and_seeds_supersuit_env():
    model = make_fitted(VecMonitor(DummyVecEnv([ReusingEnv])), regressor=DecisionTreeRegressor()).learn(1)
    assert (model._transitions.next_observations == model._transitions.observations + 1).all()
    models = [make_fitted(SuperSuitWrapper(), regressor=DecisionTreeRegressor()).learn(1) for _ in range(2)]
    np.testing.assert_array_equal(*(model._transitions.observations for model in models))


def test_mlp_policy_accepts_tuple_observations():
    model = DQN("MlpPolicy", "Blackjack-v1", learning_starts=4, batch_size=4).learn(8)
    assert reload_model(model).q_values((14, 10, 0)).shape == (2,)


def test_continuous_and_fitted_agents_pad_images():
    space = spaces.Box(0, 255, (43, 43, 1), np.uint8)
    for model in (NAF("CnnPolicy", SamplingEnv(space, BOX)), FittedQIteration("CnnPolicy", SamplingEnv(space))):
        assert reload_model(model).policy.q_net.features_extractor._padding == (0, 1, 0, 1)


@pytest.mark.parametrize(
    ("agent", "make_env", "arguments"),
    [
        (
            Rainbow,
            Counter,
            {
                "policy": "MlpPolicy",
                "learning_starts": 4,
                "batch_size": 4,
                "train_freq": [2, "step"],
                "replay_buffer_kwargs": {"handle_timeout_termination": False},
                "policy_kwargs": {"net_arch": ["${batch_size}"], "optimizer_kwargs": {"betas": [0.9, 0.99]}},
            },
        ),
        (CEMDQN, Slider, {"policy": "MlpPolicy", "learning_starts": 4, "maximizer_kwargs": {"n_rounds": 1}}),
        (TabularQLearning, Counter, {"policy": "TabularPolicy", "bins": [[1, 2]]}),
        (
            FittedQIteration,
            Counter,
            {"dataset": "random", "random_steps": 20, "gradient_steps": 1, "policy_kwargs": {"net_arch": [4]}},
        ),
    ],
)
def test_omegaconf_containers_are_converted_to_builtins(agent, make_env, arguments):
    config = OmegaConf.create(arguments)
    expected = OmegaConf.to_container(config, resolve=True)
    containers = {name: config[name] for name in config if name.endswith(("kwargs", "bins"))}
    model = agent(env=make_env(), seed=0, **config).learn(8)
    for candidate in (model, reload_model(model), agent.load(save_to_memory(model.save), **containers)):
        assert all(repr(getattr(candidate, name)) == repr(expected[name]) for name in containers)


def test_observation_statistics_update_in_custom_training_loop():
    model = Rainbow("MlpPolicy", Counter(), buffer_size=10, policy_kwargs={"net_arch": [4]})
    for observation in (100.0, 300.0):
        model.replay_buffer.reset()
        model.replay_buffer.add([observation], [observation], 0, 1.0, False, [{}])
        model.num_timesteps += 1
        model._on_step()
        model.train(128 if observation == 100 else 1, 2)
    assert 100 < model.q_net.normalizer.mean.item() <= 300

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_qext
from sb3_qext import BiasProbe, OverestimationCallback, TabularQLearning
from sb3_qext.envs.counterexamples import MaximizationBias
from tests.tasks import Corridor, LogRecorder, flatten_weights, make_corridor


class ConstantRewardEnv(gym.Env):
    """The reward is 2 at each step, and observations come from NumPy's global generator."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, truncation_step=None, termination_step=None):
        self.truncation_step, self.termination_step = truncation_step, termination_step

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.random.rand(1).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        return (
            np.random.rand(1).astype(np.float32),
            2.0,
            self.steps == self.termination_step,
            self.steps == self.truncation_step,
            {},
        )


def make_constant_q_model(value, env=None, gamma=0.5):
    """SB3's own DQN, with this Q-value everywhere."""
    model = sb3.DQN("MlpPolicy", env or ConstantRewardEnv(), gamma=gamma, buffer_size=1, policy_kwargs={"net_arch": []})
    with th.no_grad():
        model.q_net.q_net[0].weight.zero_()
        model.q_net.q_net[0].bias.fill_(value)
    return model


@pytest.mark.parametrize("error", [0.0, 3.0, -1.0, 1e6])
def test_bias_is_independent_of_time_limit(error):
    env = TimeLimit(ConstantRewardEnv(), 2)
    estimate = BiasProbe(env, 2).measure(make_constant_q_model(4 + error))
    assert estimate[:3] == pytest.approx((4 + error, 4, error))
    assert estimate.bootstrapped_share == 0
    env.reset()
    assert [env.step(0)[3] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("env", "past_time_limit"),
    [(ConstantRewardEnv(truncation_step=2), True), (TimeLimit(ConstantRewardEnv(), 2), False)],
)
def test_truncated_episode_bootstraps_and_reports_weight(env, past_time_limit):
    # The returns are 2 + 0.5 * 8 = 6 and 2 + 0.5 * 6 = 5.
    assert BiasProbe(env, 1, past_time_limit=past_time_limit).measure(make_constant_q_model(8)) == (
        8,
        5.5,
        2.5,
        (0.5 + 0.25) / 2,
    )


@pytest.mark.parametrize(("gamma", "expected_return"), [(0.5, (3 + 2) / 2), (1.0, (4 + 2) / 2), (0.0, 2)])
def test_terminated_episode_does_not_bootstrap(gamma, expected_return):
    envs = make_vec_env(ConstantRewardEnv, 2, env_kwargs={"termination_step": 2})
    assert BiasProbe(envs, 3).measure(make_constant_q_model(8, gamma=gamma)) == (
        8,
        expected_return,
        8 - expected_return,
        0,
    )


def test_exact_table_has_zero_bias():
    model = TabularQLearning("TabularPolicy", make_corridor(first_action=3), gamma=0.8)
    model.q_table = Corridor().compute_fixed_point()
    assert BiasProbe(make_corridor(first_action=3)).measure(model).bias == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_metrics_are_unnormalized_under_vec_normalize(wrap):
    training_env = VecNormalize(make_vec_env(ConstantRewardEnv), clip_obs=1.0)
    training_env.ret_rms.var, training_env.obs_rms.mean = np.array(100.0), np.array([50.0])
    model = make_constant_q_model(1.5, training_env)
    # Normalized, every observation is -1, so Q is 0.5 in units of 10.
    model.q_net.q_net[0].weight.data.fill_(1)
    estimate = BiasProbe(wrap(make_vec_env(lambda: TimeLimit(ConstantRewardEnv(), 3))), 1).measure(model)
    assert estimate[:3] == pytest.approx((5, 4, 1), abs=0.002)


@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3_qext.NoisyDQN])
def test_callback_logs_at_interval_without_affecting_training(algorithm):
    def train_model(callback):
        env = VecNormalize(make_vec_env(ConstantRewardEnv, 2, env_kwargs={"termination_step": 5}))
        model = algorithm("MlpPolicy", env, gamma=0.5, learning_starts=10, buffer_size=100, seed=0)
        return model, LogRecorder(model).rows, model.learn(80, callback, log_interval=None)

    callback = OverestimationCallback(ConstantRewardEnv(termination_step=5), eval_freq=25, n_episodes=2)
    (plain_model, *_), (measured_model, rows, _) = train_model(None), train_model(callback)
    assert th.equal(flatten_weights(plain_model.q_net), flatten_weights(measured_model.q_net))
    assert list(callback.history) == [row["time/total_timesteps"] for row in rows] == [26, 50, 76, 80]
    assert rows[-1]["overestimation/bias"] == callback.history[80].bias


@pytest.mark.parametrize("name", ["NAF", "CEMDQN"])
def test_continuous_q_value_is_taken_at_greedy_action(name):
    model = getattr(sb3_qext, name)("MlpPolicy", "Pendulum-v1", gamma=0.0, seed=0)
    env = gym.make("Pendulum-v1", max_episode_steps=1)
    estimate = BiasProbe(env, 1).measure(model)
    observation, _ = env.reset(seed=env.np_random_seed)
    action = model.predict(observation, deterministic=True)[0]
    assert estimate[:2] == pytest.approx((model.q_values(observation, action), env.step(action)[1]), abs=1e-3)


def test_double_estimator_has_lower_bias():
    def measure_bias(double, n_actions, noise):
        settings = {"double": double, "exploration_final_eps": 1.0, "gamma": 1.0}
        env = MaximizationBias(n_actions, noise)
        tables = [TabularQLearning("TabularPolicy", env, seed=seed, **settings).learn(600).q_table for seed in range(8)]
        return np.mean([table[env.START, ::2] for table in tables]) - (-0.1)

    single_bias = measure_bias(False, 16, 1.0)
    assert single_bias > 0.4
    assert abs(measure_bias(True, 16, 1.0)) < single_bias / 3
    assert measure_bias(False, 2, 1.0) < single_bias < measure_bias(False, 16, 2.0)


def test_unsupported_model_or_env_raises_before_training():
    env = ConstantRewardEnv()
    for model, eval_env, message in [
        (make_constant_q_model(0, env), env, "would reset the training env"),
        (make_constant_q_model(0), "Acrobot-v1", "The env's actions are Discrete"),
        (sb3.A2C("MlpPolicy", env, device="cpu"), ConstantRewardEnv(), "has no Q-values"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.learn(10, OverestimationCallback(eval_env))
        assert model.num_timesteps == 0


def test_callback_state_dict_restores_history_and_episode_seeds():
    source, target = (OverestimationCallback(make_corridor(), eval_freq=4, n_episodes=2) for _ in range(2))
    model = TabularQLearning("TabularPolicy", make_corridor(), gamma=0.5, initial_q=1.0, seed=0).learn(8, source)
    target.load_state_dict(source.state_dict())
    assert target.history == source.history
    assert target.history[8].bias > 0
    assert target._probe.measure(model) == source._probe.measure(model)

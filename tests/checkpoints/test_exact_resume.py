"""A run that crashed and was resumed has the same results as an uninterrupted one."""

import random

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from sklearn.ensemble import ExtraTreesRegressor
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import sb3_qext
from sb3_qext import DQN, NAF, FittedQIteration, OverestimationCallback, QTOpt, ResumeCallback, TabularQLearning
from tests.agents.test_masks import make_ring_env
from tests.checkpoints.helpers import (
    SMALL_MODEL_OPTIONS,
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_small_dqn,
)
from tests.experiments.toy_envs import GlobalRngEnv
from tests.tasks import Counter, LogRecorder, make_corridor

pytestmark = pytest.mark.usefixtures("short_support_refit")

TIMING_KEYS = {"time/fps", "time/time_elapsed"}


class DropoutExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = th.nn.Sequential(th.nn.Linear(space.shape[0], 8), th.nn.BatchNorm1d(8), th.nn.Dropout(0.3))

    def forward(self, observations):
        return self.layers(observations)


def make_decay_schedule(initial_rate):
    return lambda progress_remaining: initial_rate * progress_remaining**2


def make_normalized_env():
    return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2))


def make_subprocess_env():
    def make_env():
        # A fork reseeds Python's generator.
        random.seed(0)
        return Monitor(GlobalRngEnv())

    return VecNormalize(SubprocVecEnv([make_env, make_env], start_method="fork"))


RAINBOW_OPTIONS = {"double": True, "dueling": True, "noisy": True, "n_steps": 3, "distribution": "categorical"}
ACTION_NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
AGENT_FACTORIES = {
    "rainbow": lambda: make_small_dqn(
        prioritized=True, normalize_observations=True, final_learning_rate=0.0, **RAINBOW_OPTIONS
    ),
    "ranks, chained": lambda: make_small_dqn(
        make_normalized_env(), prioritized="rank", optimize_memory_usage=True, n_steps=2
    ),
    "iqn, dropout, global draws": lambda: make_small_dqn(
        GlobalRngEnv(),
        distribution="implicit",
        n_quantiles=4,
        policy_kwargs={"features_extractor_class": DropoutExtractor},
    ),
    "subprocesses": lambda: make_small_dqn(make_subprocess_env()),
    "masks in subprocesses": lambda: make_small_dqn(
        SubprocVecEnv([make_ring_env, make_ring_env], start_method="fork"), n_steps=2
    ),
    "minatar": lambda: make_small_dqn(sb3_qext.MinAtarEnv("Breakout")),
    "her": lambda: DQN(
        "MultiInputPolicy",
        BitFlippingEnv(4, max_steps=4),
        replay_buffer_class=sb3.HerReplayBuffer,
        **SMALL_MODEL_OPTIONS,
    ),
    "qt-opt, action noise": lambda: QTOpt(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", 2),
        action_noise=ACTION_NOISE,
        train_freq=4,
        lagged_update_interval=7,
        **SMALL_MODEL_OPTIONS,
    ),
    "naf, mujoco": lambda: NAF("MlpPolicy", "HalfCheetah-v5", train_freq=8, **SMALL_MODEL_OPTIONS),
}


def get_logged_metrics(log):
    return [{key: value for key, value in row.items() if key not in TIMING_KEYS} for row in log.rows]


def make_logged_model(make_model):
    sb3.common.utils.set_random_seed(0)
    model = make_model()
    return model, LogRecorder(model)


def assert_resumes_exactly(make_model, directory, *, total, every, crash, make_callbacks=list):
    uninterrupted, expected_log = make_logged_model(make_model)
    uninterrupted.learn(total, make_callbacks(), log_interval=1)

    crashed, _ = make_logged_model(make_model)
    with pytest.raises(SimulatedCrashError):
        crashed.learn(total, [*make_callbacks(), ResumeCallback(directory, every), StepCallback(crash)], log_interval=1)
    resumed, actual_log = make_logged_model(make_model)
    random.random(), np.random.rand(), th.rand(1)
    callback = ResumeCallback(directory, every)
    resumed.learn(total, [callback, *make_callbacks()], log_interval=1)

    assert 0 < callback.resumed_at < crash
    assert callback.new_episodes_because is None
    assert get_parameter_bytes(resumed) == get_parameter_bytes(uninterrupted)
    assert get_logged_metrics(actual_log) == [
        row for row in get_logged_metrics(expected_log) if row["time/total_timesteps"] > callback.resumed_at
    ]
    for model in (uninterrupted, crashed, resumed):
        model.env.close()
    return uninterrupted, resumed


@pytest.mark.parametrize("agent", AGENT_FACTORIES)
def test_network_agent_resumes_exactly(agent, tmp_path):
    assert_resumes_exactly(AGENT_FACTORIES[agent], tmp_path, total=104, every=80, crash=86)


class CountingDQN(DQN):
    def _setup_model(self):
        super()._setup_model()
        self.train_count = 0

    def train(self, *args, **kwargs):
        self.train_count += 1
        self.gamma = 1 / (1 + self.train_count)
        super().train(*args, **kwargs)


class DeclaredCountingDQN(CountingDQN):
    def get_extra_state(self):
        return {"count": self.train_count}

    def set_extra_state(self, state):
        self.train_count = state["count"]


@pytest.mark.parametrize("agent_class", [CountingDQN, DeclaredCountingDQN])
def test_subclass_state_resumes_exactly(agent_class, tmp_path):
    def make_model():
        return agent_class("MlpPolicy", "CartPole-v1", **SMALL_MODEL_OPTIONS | {"learning_starts": 8, "compile": False})

    assert_resumes_exactly(make_model, tmp_path, total=28, every=20, crash=22)


def test_agent_without_declared_state_is_rejected(tmp_path):
    with pytest.raises(sb3_qext.CheckpointError, match=r"needs an sb3_qext agent.*`DQN`.*CheckpointCallback"):
        sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10).learn(8, ResumeCallback(tmp_path))
    assert not any(tmp_path.iterdir())


def test_resumed_run_uses_the_saved_thread_count_until_it_returns(tmp_path):
    thread_counts = []
    with pytest.raises(SimulatedCrashError):
        make_small_dqn(Counter("image"), policy="CnnPolicy").learn(12, [ResumeCallback(tmp_path, 4), StepCallback(6)])
    th.set_num_threads(2)
    try:
        record_thread_count = StepCallback(6, lambda: thread_counts.append(th.get_num_threads()))
        make_small_dqn(Counter("image"), policy="CnnPolicy").learn(12, [ResumeCallback(tmp_path), record_thread_count])
        assert (thread_counts, th.get_num_threads()) == ([1], 2)
    finally:
        th.set_num_threads(1)


def test_checkpoint_before_learning_starts_resumes_exactly(tmp_path):
    assert_resumes_exactly(lambda: make_small_dqn(prioritized=True), tmp_path, total=32, every=12, crash=14)


def test_tabular_agent_resumes_exactly(tmp_path):
    def make_model():
        return TabularQLearning("TabularPolicy", make_vec_env("FrozenLake-v1", 2), double=True, initial_q=1, seed=0)

    assert_resumes_exactly(make_model, tmp_path, total=480, every=200, crash=280)


@pytest.mark.parametrize("regressor", [None, ExtraTreesRegressor(2)], ids=["network", "trees"])
def test_fitted_q_iteration_resumes_exactly(regressor, tmp_path):
    options = {"regressor": regressor, "random_steps": 60, "gradient_steps": 3, "tolerance": 0, "seed": 0}
    uninterrupted, resumed = assert_resumes_exactly(
        lambda: FittedQIteration(env="CartPole-v1", dataset="random", **options), tmp_path, total=5, every=2, crash=3
    )
    assert resumed.bellman_residuals == uninterrupted.bellman_residuals


def test_evaluation_callbacks_resume_exactly(tmp_path):
    callback_lists = []

    def make_callbacks():
        evaluation = EvalCallback(make_vec_env(make_corridor, seed=1), eval_freq=15, n_eval_episodes=2, verbose=0)
        callback_lists.append([evaluation, OverestimationCallback(make_corridor(), eval_freq=18, n_episodes=1)])
        return callback_lists[-1]

    assert_resumes_exactly(
        lambda: make_small_dqn(make_corridor(), gamma=0.5),
        tmp_path,
        total=48,
        every=24,
        crash=34,
        make_callbacks=make_callbacks,
    )
    assert callback_lists[2][0].best_mean_reward == callback_lists[0][0].best_mean_reward
    assert callback_lists[2][1].history == callback_lists[0][1].history


@pytest.mark.parametrize(
    "make_model",
    [
        lambda env: make_small_dqn(env, prioritized=True, learning_rate=make_decay_schedule(1e-3)),
        lambda env: sb3_qext.Rainbow("MlpPolicy", env, **SMALL_MODEL_OPTIONS, train_freq=8, gradient_steps=1),
    ],
    ids=["schedule", "preset"],
)
def test_resume_finishes_a_second_learn_call(make_model, tmp_path):
    uninterrupted = make_model(gym.make("CartPole-v1")).learn(24).learn(24, reset_num_timesteps=False)
    crashed = make_model(gym.make("CartPole-v1")).learn(24, ResumeCallback(tmp_path))
    with pytest.raises(SimulatedCrashError):
        crashed.learn(24, [ResumeCallback(tmp_path, 32), StepCallback(38)], reset_num_timesteps=False)

    resumed = sb3_qext.resume(tmp_path, "CartPole-v1")
    assert type(resumed) is type(uninterrupted)
    assert get_parameter_bytes(resumed) == get_parameter_bytes(uninterrupted)
    # Once it has finished, the same call only restores the model.
    assert get_parameter_bytes(sb3_qext.resume(tmp_path, "CartPole-v1", StepCallback(52))) == get_parameter_bytes(
        uninterrupted
    )


def test_resume_restores_the_dataset_that_fitted_q_iteration_collected(tmp_path):
    def make_model():
        return FittedQIteration(env=make_corridor(), dataset="random", random_steps=50, gradient_steps=3, seed=0)

    with pytest.raises(SimulatedCrashError):
        make_model().learn(4, [ResumeCallback(tmp_path, 2), StepCallback(3)])
    assert get_parameter_bytes(sb3_qext.resume(tmp_path, make_corridor())) == get_parameter_bytes(make_model().learn(4))


@pytest.mark.parametrize("prioritized", [True, "rank"])
def test_restored_sampler_draws_the_same_indices_with_ties_and_unindexed_rows(prioritized):
    original, rebuilt = (make_small_dqn(buffer_size=1000, prioritized=prioritized).replay_buffer for _ in range(2))
    generator = np.random.default_rng(0)
    for step in range(1303):
        original.add(*np.zeros((2, 1, 4)), np.zeros(1), np.zeros(1), np.zeros(1, bool), [{}])
        if step % 10 == 0:
            indices = original.draw(13)[1]
            original.update_priorities(indices, np.where(indices % 2, 0.5, generator.lognormal(0, 3, 13)))
    rebuilt.load_state_dict(original.state_dict())
    (first, first_indices), (second, second_indices) = original.draw(5000), rebuilt.draw(5000)
    assert first_indices.tolist() == second_indices.tolist()
    assert th.equal(first.weights, second.weights)
    if prioritized is True:
        assert original._sampler._tree.tobytes() == rebuilt._sampler._tree.tobytes()


@pytest.mark.filterwarnings("error:The env starts a new episode")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "LunarLander-v3"])
def test_resume_from_step_zero_keeps_the_initial_buffer(env_id, tmp_path):
    def make_model():
        model = make_small_dqn(env_id)
        model.replay_buffer = make_small_dqn(env_id, seed=1).learn(24).replay_buffer
        return model

    with pytest.raises(SimulatedCrashError):
        make_model().learn(28, [ResumeCallback(tmp_path), StepCallback(10)])
    assert get_parameter_bytes(sb3_qext.resume(tmp_path, env_id)) == get_parameter_bytes(make_model().learn(28))

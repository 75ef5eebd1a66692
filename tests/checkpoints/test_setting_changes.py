"""A resume with other settings is rejected by name, and what callbacks changed during the run is restored."""

import argparse
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sklearn.linear_model import LinearRegression
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import LinearSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import CheckpointError, FittedQIteration, ResumeCallback, resume
from tests.checkpoints.helpers import (
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_short_run_dqn,
    run_until_crash,
)
from tests.tasks import Counter


def make_cartpole(gravity=9.8):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    return Monitor(env)


def make_scaled_reward_env(factor):
    return gym.wrappers.TransformReward(Counter(), lambda reward: factor * reward)


def make_constant_schedule(learning_rate, resumes=False):
    arguments = argparse.Namespace(learning_rate=learning_rate, resumes=resumes)
    return lambda _: arguments.learning_rate


@pytest.mark.parametrize(
    ("make_first", "make_second", "message"),
    [
        (dict, lambda: {"env": gym.make("CartPole-v1", max_episode_steps=7)}, "_max_episode_steps` is 7 and was 500"),
        (dict, lambda: {"env": make_cartpole(20)}, "`CartPoleEnv.gravity` is 20 and was 9.8"),
        (dict, lambda: {"env": VecNormalize(make_vec_env("CartPole-v1"))}, "`wrappers` is VecNormalize"),
        (lambda: {"env": Counter()}, lambda: {"env": Counter(offset=1)}, "`Counter.offset` is 1 and was 0"),
        (
            lambda: {"env": make_scaled_reward_env(1)},
            lambda: {"env": make_scaled_reward_env(2)},
            "func` is .*factor=2.*factor=1",
        ),
        (lambda: {"learning_rate": lambda _: 1e-4}, lambda: {"learning_rate": lambda _: 0.5}, "`learning_rate`"),
        (
            lambda: {"learning_rate": LinearSchedule(0.1, 0, 1)},
            lambda: {"learning_rate": LinearSchedule(0.2, 0, 1)},
            "`learning_rate` is .*start=0.2.*start=0.1",
        ),
        (
            lambda: {"learning_rate": make_constant_schedule(0.1)},
            lambda: {"learning_rate": make_constant_schedule(0.2)},
            "`learning_rate` is .*0.2.*0.1",
        ),
    ],
)
def test_changed_setting_is_rejected_by_name(make_first, make_second, message, tmp_path):
    run_until_crash(make_short_run_dqn(**make_first()), tmp_path)
    with pytest.raises(CheckpointError, match=message):
        make_short_run_dqn(**make_second()).learn(24, ResumeCallback(tmp_path))
    callback = ResumeCallback(tmp_path)
    make_short_run_dqn(**make_first()).learn(24, callback)
    assert callback.resumed_at == 16


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
def test_changed_env_id_is_rejected_with_both_ids(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path)
    with pytest.raises(CheckpointError, match="is 'CartPole-v0' and was 'CartPole-v1'"):
        resume(tmp_path, "CartPole-v0")


def test_allowed_changes_are_applied(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path)
    model = resume(tmp_path, make_cartpole(20), learning_rate=0.5, allow_changes=["gravity", "learning_rate"])
    assert (model.env.get_attr("gravity"), model.policy.optimizer.param_groups[0]["lr"]) == ([20], 0.5)


class RandomLayoutEnv(Counter):
    size = 3

    def __init__(self, weights=(1, 2), goal=None, generator=None):
        super().__init__()
        self.scale, self.created_at = 2.0, time.time()
        self.reward_weights = np.array(weights)
        self.generator = generator
        self.goal = goal or np.random.default_rng().random()
        start = np.random.default_rng().random()
        self.start = start
        self.walls = []
        self.walls.append(np.random.default_rng().random())
        self.board = np.array([0.0])

    def reset(self, **kwargs):
        self.board[0] = np.random.default_rng().random()
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.generator.random(), *rest


def test_random_attributes_and_unread_arguments_are_not_settings(tmp_path):
    first, second = (RandomLayoutEnv(generator=np.random.default_rng(0)) for _ in range(2))
    run_until_crash(make_short_run_dqn(first, learning_rate=make_constant_schedule(0.1)), tmp_path)
    model = make_short_run_dqn(second, learning_rate=make_constant_schedule(0.1, resumes=True))
    model.learn(24, ResumeCallback(tmp_path))
    for name in ("created_at", "goal", "start", "walls", "board"):
        assert getattr(second, name) == getattr(first, name)
    np.testing.assert_allclose(model.replay_buffer.rewards[:24, 0], np.random.default_rng(0).random(24), rtol=1e-6)


def test_changed_dataset_is_rejected(tmp_path):
    def make_dataset(reward):
        return {"obs": [0, 0], "next_obs": [0, 0], "actions": [0, 1], "rewards": [reward] * 2, "terminations": [1, 1]}

    model = FittedQIteration(dataset=make_dataset(1), regressor=LinearRegression(), tolerance=0)
    with pytest.raises(SimulatedCrashError):
        model.learn(6, [ResumeCallback(tmp_path, 1), StepCallback(3)])
    with pytest.raises(CheckpointError, match="`dataset`"):
        resume(tmp_path, dataset=make_dataset(-1))
    assert resume(tmp_path, dataset=make_dataset(1)).q_values(0).tolist() == [1, 1]


@pytest.mark.parametrize("shares_callback", [True, False])
def test_second_learn_call_does_not_restore_the_previous_env(shares_callback, tmp_path):
    def run_two_calls(first, second):
        model = make_short_run_dqn().learn(24, first)
        model.set_env(make_cartpole(20))
        model.env.seed(1)
        return model.learn(24, second)

    callback = ResumeCallback(tmp_path, 16)
    with pytest.raises(SimulatedCrashError):
        run_two_calls(callback, [callback if shares_callback else ResumeCallback(tmp_path, 16), StepCallback(18)])
    with pytest.raises(CheckpointError, match="later call of `learn`"):
        make_short_run_dqn().learn(24, ResumeCallback(tmp_path))
    assert get_parameter_bytes(resume(tmp_path, make_cartpole(20))) == get_parameter_bytes(run_two_calls(None, None))


class ModifyingCallback(BaseCallback):
    """Calls ``change(self)`` at step 10, or at each occurrence of another callback event."""

    def __init__(self, change, event="step"):
        super().__init__()
        self.change, self.event = change, event
        self.rate = 0.01

    def _on_training_start(self):
        if self.event == "start":
            self.change(self)

    def _on_rollout_start(self):
        if self.event == "rollout":
            self.change(self)

    def _on_step(self):
        self.rate *= 0.99
        if self.event == "step" and self.num_timesteps == 10:
            self.change(self)
        return True


def replace_schedules_and_freeze(callback):
    callback.model.lr_schedule = lambda _: callback.rate
    callback.model.exploration_schedule = lambda _: 0.5
    next(callback.model.q_net.parameters()).requires_grad_(False)


def assign_settings(callback):
    callback.model.learning_rate, callback.model.exploration_final_eps, callback.model.train_freq = 0.02, 0.9, 2


def scale_settings_and_gravity(callback):
    callback.model.gamma *= 0.9
    callback.model.learning_rate *= 1.1
    callback.model.exploration_final_eps = callback.num_timesteps % 8 / 4
    callback.model.env.envs[0].unwrapped.gravity *= 1.1


def write_optimizer_rate(callback):
    update_learning_rate(callback.model.policy.optimizer, callback.rate)


def replace_optimizer(callback):
    callback.model.policy.optimizer = th.optim.SGD(callback.model.q_net.parameters(), 0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("change", "event"),
    [
        (replace_schedules_and_freeze, "step"),
        (assign_settings, "step"),
        (scale_settings_and_gravity, "rollout"),
        (scale_settings_and_gravity, "start"),
        (write_optimizer_rate, "rollout"),
        (replace_optimizer, "start"),
    ],
)
def test_changes_by_a_callback_are_restored(change, event, tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, ModifyingCallback(change, event))
    resumed = make_short_run_dqn().learn(24, [ModifyingCallback(change, event), ResumeCallback(tmp_path)])
    expected = make_short_run_dqn().learn(24, ModifyingCallback(change, event))
    assert get_parameter_bytes(resumed) == get_parameter_bytes(expected)
    assert resumed.exploration_rate == expected.exploration_rate


def test_state_that_a_schedule_shares_with_a_callback_is_restored(tmp_path):
    def make_model_and_callbacks():
        state = {"rate": 0.01}
        halve_rate = lambda: state.update(rate=state["rate"] / 2)  # noqa: E731
        return make_short_run_dqn(learning_rate=lambda _: state["rate"]), [
            StepCallback(10, halve_rate),
            StepCallback(17, halve_rate),
        ]

    model, callbacks = make_model_and_callbacks()
    run_until_crash(model, tmp_path, *callbacks)
    model, callbacks = make_model_and_callbacks()
    assert model.learn(24, [ResumeCallback(tmp_path), *callbacks]).policy.optimizer.param_groups[0]["lr"] == 0.0025


def add_hook(callback):
    callback.model.q_net.q_net[0].register_forward_hook(lambda module, inputs, output: 2 * output)


def set_unpicklable_schedule(callback):
    lock = threading.Lock()
    callback.model.lr_schedule = lambda _: 0.1 * lock.locked()


@pytest.mark.parametrize(
    ("change", "name"),
    [(add_hook, "hooks"), (replace_optimizer, "optimizer"), (set_unpicklable_schedule, "lr_schedule")],
)
def test_changes_that_cannot_be_restored_are_rejected_by_name(change, name, tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, ModifyingCallback(change))
    with pytest.raises(CheckpointError, match=f"`{name}`"):
        resume(tmp_path, "CartPole-v1", ModifyingCallback(change))
    assert resume(tmp_path, "CartPole-v1", allow_changes=[name]).num_timesteps == 24


def test_changed_callback_settings_are_applied(tmp_path):
    run_until_crash(
        make_short_run_dqn(), tmp_path, EvalCallback(make_cartpole(), eval_freq=10, n_eval_episodes=1, verbose=0)
    )
    evaluation = EvalCallback(make_cartpole(20), eval_freq=20, n_eval_episodes=3, verbose=0)
    resume(tmp_path, "CartPole-v1", evaluation)
    assert (evaluation.eval_freq, evaluation.n_eval_episodes, evaluation.n_calls) == (20, 3, 24)
    assert evaluation.eval_env.get_attr("gravity") == [20]


class PhaseCallback(BaseCallback):
    def __init__(self, label):
        super().__init__()
        self.label, self.phase, self.transition_step = label, "warm-up", 10
        self.statistics, self.total = RunningMeanStd(), th.zeros(())

    def _on_step(self):
        if self.num_timesteps == self.transition_step:
            self.phase, self.transition_step = "training", None
        self.statistics.update(np.array([self.num_timesteps]))
        self.total += 1
        return True


def test_modified_callback_strings_and_objects_are_restored(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, PhaseCallback("first"))
    resume(tmp_path, "CartPole-v1", tracker := PhaseCallback("second"))
    assert (tracker.label, tracker.phase, tracker.transition_step, tracker.total) == ("second", "training", None, 24)
    assert tracker.statistics.mean == pytest.approx(12.5, 1e-4)


class StoppingCallback(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step, self.rollout_count = step, 0

    def _on_rollout_start(self):
        self.rollout_count += 1

    def _on_step(self):
        return self.num_timesteps != self.step


@pytest.mark.parametrize("options", [{"train_freq": 8, "gradient_steps": -1}, {"train_freq": (2, "episode")}])
def test_run_stopped_by_callback_resumes_exactly(options, tmp_path):
    expected = make_short_run_dqn(Counter(limit=4), **options).learn(56, expected_callback := StoppingCallback(None))
    for step in (29, 30, 40, None):
        model = make_short_run_dqn(Counter(limit=4), **options).learn(
            56, [ResumeCallback(tmp_path), callback := StoppingCallback(step)]
        )
        assert model.num_timesteps == (step or 56)
    assert get_parameter_bytes(model) == get_parameter_bytes(expected)
    assert callback.rollout_count == expected_callback.rollout_count

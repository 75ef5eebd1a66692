"""What reaches the buffer and the callbacks, and what the user may plug in."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_qext import DQN, DoubleDQN, Rainbow
from sb3_qext.agents.core.stepping import make_step_function
from tests.agents.test_combinations import Extractor
from tests.tasks import Counter, LogRecorder, flatten_weights, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")


class EventRecorder(BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = []

    def _on_rollout_start(self):
        self.events.append("start")

    def _on_rollout_end(self):
        self.events.append("end")

    def _on_step(self):
        step_results = [self.locals[name].tolist() for name in ("new_obs", "rewards", "dones")]
        shape = self.locals["actions"].shape
        self.events.append(
            (self.num_timesteps, self.model.replay_buffer.size(), self.model._n_updates, step_results, shape)
        )
        return True


def test_callback_events_and_locals_match_sb3():
    actual, expected = EventRecorder(), EventRecorder()
    for algorithm, callback in ((DQN, actual), (sb3.DQN, expected)):
        algorithm("MlpPolicy", make_vec_env(Counter, 2, env_kwargs={"limit": 3}), learning_starts=8).learn(30, callback)
    assert actual.events == expected.events


def test_sb3_callbacks_write_expected_files(tmp_path):
    evaluation = EvalCallback(make_vec_env(lambda: Counter(limit=3)), eval_freq=20, best_model_save_path=tmp_path)
    model = Rainbow("MlpPolicy", Counter(limit=5), learning_starts=10, batch_size=8, tensorboard_log=str(tmp_path))
    model.learn(40, [evaluation, CheckpointCallback(40, tmp_path, save_replay_buffer=True)], progress_bar=True)
    assert evaluation.last_mean_reward == 6
    names = {"Rainbow_1", "best_model.zip", "rl_model_40_steps.zip", "rl_model_replay_buffer_40_steps.pkl"}
    assert {path.name for path in tmp_path.iterdir()} == names


@pytest.mark.parametrize(
    "make_env", [lambda: gym.make("CartPole-v1", max_episode_steps=12), lambda: Counter("dict", 3)]
)
def test_optimized_step_matches_dummy_vec_env(make_env):
    optimized_env, reference_env = make_vec_env(make_env, 2, seed=0), make_vec_env(make_env, 2, seed=0)
    optimized_env.reset(), reference_env.reset()
    actions = np.random.default_rng(0).integers(2, size=(60, 2))
    results = [[step(row) for row in actions] for step in (make_step_function(optimized_env), reference_env.step)]
    for info in (info for steps in results for *_, infos in steps for info in infos):
        info.get("episode", {}).pop("t", None)
    np.testing.assert_equal(*results)


def get_n_step_windows(model):
    batch = model.replay_buffer.gather(np.arange(model.replay_buffer.size()))
    return batch.observations.flatten().tolist(), batch.next_observations.flatten().tolist(), batch.discounts


@pytest.mark.parametrize("chained", [False, True])
def test_n_step_windows_end_at_reset_and_bootstrap(chained):
    model = DQN("MlpPolicy", Counter(limit=3), n_steps=2, optimize_memory_usage=chained).learn(4).learn(4)
    starts, ends, discounts = get_n_step_windows(model)
    assert (starts, ends) == ([0, 1, 2, 0] * 2, [2, 3, 3, 1] * 2)
    assert discounts.all()


def test_reset_ends_window_with_constant_observation():
    env = gym.wrappers.TransformObservation(Counter(), np.zeros_like, None)
    model = DQN("MlpPolicy", env, n_steps=3, gamma=1.0).learn(4).learn(4)
    assert model.replay_buffer.gather(np.array([3])).rewards.item() == 4


def test_learn_after_early_stop_stores_valid_transitions():
    model = DQN("MlpPolicy", Counter()).learn(100, callback=lambda variables, _: variables["self"].num_timesteps < 6)
    model.learn(4, reset_num_timesteps=False)
    assert get_n_step_windows(model)[:2] == (list(range(10)), list(range(1, 11)))


def test_learn_after_keyboard_interrupt_stores_valid_transitions():
    def interrupt(variables, _):
        if variables["self"].num_timesteps == 3:
            raise KeyboardInterrupt
        return True

    model = DQN("MlpPolicy", Counter())
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, interrupt)
    model.learn(4, reset_num_timesteps=False)
    assert get_n_step_windows(model)[:2] == ([0, 1, 0, 1, 2, 3], [1, 2, 1, 2, 3, 4])


def test_vec_normalize_applies_to_samples_and_not_to_storage():
    env = VecNormalize(make_vec_env(Counter, env_kwargs={"kind": "dict", "offset": 1000}), norm_obs_keys=["vector"])
    model = DQN("MultiInputPolicy", env, buffer_size=20, prioritized=True, n_steps=2, gamma=0.5).learn(12)
    stored = model.replay_buffer.observations
    assert (stored["image"].dtype, stored["vector"][:3].flatten().tolist()) == (np.uint8, [1000, 1001, 1002])
    batch = model.replay_buffer.gather(np.array([2]), env)
    mean, deviation = env.obs_rms["vector"].mean[0], np.sqrt(env.obs_rms["vector"].var[0])
    assert batch.next_observations["vector"].item() == pytest.approx((1004 - mean) / deviation, abs=1e-4)
    assert batch.rewards.item() == pytest.approx((3 + 0.5 * 4) / np.sqrt(env.ret_rms.var))


def test_images_under_vec_normalize_are_stored_channels_first():
    image = np.random.default_rng(0).integers(256, size=(36, 36, 3), dtype=np.uint8)
    space = gym.spaces.Box(0, 255, image.shape, np.uint8)
    env = make_vec_env(lambda: gym.wrappers.TransformObservation(Counter(limit=3), lambda _: image, space))
    buffer = DQN("CnnPolicy", VecNormalize(env, norm_obs=False), buffer_size=4).learn(4).replay_buffer
    assert (buffer.observations == image.transpose(2, 0, 1)).all()
    assert (buffer.next_observations == image.transpose(2, 0, 1)).all()


def test_observation_normalization_is_scale_invariant():
    def train_model(transform):
        env = gym.wrappers.TransformObservation(Counter(limit=9), transform, gym.spaces.Box(-1e9, 1e9, (1,)))
        model = DQN("MlpPolicy", env, 1e-3, learning_starts=20, normalize_observations=True, seed=0).learn(200)
        return reload_model(model).q_values(transform(np.array([[0.0], [5.0]])))

    assert train_model(lambda x: 1000 * x - 5e4) == pytest.approx(train_model(lambda x: x), abs=1e-4)


def test_batch_norm_updates_once_per_gradient_step():
    policy_kwargs = {"features_extractor_class": Extractor}
    model = DoubleDQN("MlpPolicy", Counter(), learning_starts=8, target_update_interval=41, policy_kwargs=policy_kwargs)
    model.learn(40).learn(4, callback=lambda *_: False)
    observations = th.arange(5.0)[:, None]
    # Only the pass that is differentiated runs in training mode.
    assert model.q_net.features_extractor.layers[1].num_batches_tracked == model._n_updates == 8
    assert model.q_net_target(observations).equal(model.q_net(observations))


@pytest.mark.parametrize("optimizer", [th.optim.Adam, th.optim.RMSprop])
def test_layer_trains_only_while_requires_grad(optimizer):
    model = DQN("MlpPolicy", Counter(), learning_starts=0, policy_kwargs={"optimizer_class": optimizer}).learn(8)
    layer = model.q_net.q_net[0].requires_grad_(False)
    before = flatten_weights(layer)
    model.learn(8)
    assert flatten_weights(layer).equal(before)
    layer.requires_grad_(True)
    model.train(1, 8)
    assert not flatten_weights(layer).equal(before)


class CustomPolicy(DQNPolicy):
    def make_q_net(self):
        network = super().make_q_net()
        network.q_net = th.nn.Linear(1, 3)
        return network


class UserReplayBuffer(ReplayBuffer):
    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        return samples._replace(rewards=th.full_like(samples.rewards, 2.0), dones=th.ones_like(samples.dones))


def test_custom_policy_learns_from_custom_buffer():
    options = {"learning_starts": 20, "train_freq": 1, "exploration_final_eps": 1, "seed": 0}
    model = DoubleDQN(CustomPolicy, Counter(limit=1), 0.05, replay_buffer_class=UserReplayBuffer, **options).learn(250)
    assert reload_model(model).q_values([0.0]) == pytest.approx([2, 2, 2], abs=0.02)


@pytest.mark.parametrize("distribution", ["scalar", "categorical", "quantile"])
@pytest.mark.parametrize("cause", ["reward", "observation"])
def test_nan_input_raises_and_preserves_weights(cause, distribution):
    options = {"distribution": distribution, "n_quantiles": 3, "policy_kwargs": {"features_extractor_class": Extractor}}
    model = DQN("MlpPolicy", Counter(), learning_starts=0, prioritized=True, **options).learn(8)
    valid_weights, priorities = flatten_weights(model.policy), model.replay_buffer.priorities.copy()
    getattr(model.replay_buffer, f"{cause}s")[:8] = np.nan
    with pytest.raises(FloatingPointError, match=f"{cause} that is NaN"):
        model.train(1, 8)
    assert flatten_weights(model.policy).equal(valid_weights)
    assert np.array_equal(model.replay_buffer.priorities, priorities)


@pytest.mark.parametrize("reward", [np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("support", [{}, {"v_min": -500, "v_max": 500}])
def test_overflowing_reward_raises_with_categorical_head(reward, support):
    model = DQN("MlpPolicy", Counter(), learning_starts=0, distribution="categorical", **support).learn(8)
    valid_weights = flatten_weights(model.policy)
    model.replay_buffer.rewards[:8] = reward
    with pytest.raises(FloatingPointError, match=r"[Rr]eward"):
        model.train(1, 8)
    assert flatten_weights(model.policy).equal(valid_weights)


def test_divergence_raises_floating_point_error():
    options = {"loss": "squared", "max_grad_norm": None, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    model = DQN("MlpPolicy", Counter(), 1.0, learning_starts=0, **options)
    LogRecorder(model)
    with pytest.raises(FloatingPointError, match="lower `learning_rate`"):
        model.learn(1000)
    assert flatten_weights(model.policy).isfinite().all()

"""Saving, loading and continuing to train."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import DQN, QRDQN, NStepReplayBuffer, PrioritizedDQN, Rainbow
from tests.tasks import Counter, LogRecorder, flatten_weights, reload_model, save_to_memory

pytestmark = pytest.mark.usefixtures("short_support_refit")


def test_reloaded_run_matches_uninterrupted_run():
    def make_model():
        steps = dict.fromkeys(("exploration_steps", "prioritized_beta_steps", "learning_rate_steps"), 400)
        options = {"epsilon_greedy": True, "normalize_observations": False, "v_min": 0, "v_max": 2000, "batch_size": 8}
        options |= {"policy_kwargs": {"net_arch": [4]}, "n_atoms": 5, "compile": "eager"}
        return Rainbow(
            "MlpPolicy", Counter(limit=10), learning_starts=20, target_update_interval=70, seed=0, **steps, **options
        )

    uninterrupted, first_half = make_model().learn(200), make_model().learn(100)
    resumed = reload_model(first_half, env=Counter(limit=10))
    resumed.load_replay_buffer(save_to_memory(first_half.save_replay_buffer))
    resumed.learn(100, reset_num_timesteps=False)
    assert resumed.exploration_rate == uninterrupted.exploration_rate
    assert resumed._n_target_updates == uninterrupted._n_target_updates == 2
    assert resumed.replay_buffer.beta == uninterrupted.replay_buffer.beta
    assert np.array_equal(resumed.replay_buffer.priorities, uninterrupted.replay_buffer.priorities)
    assert flatten_weights(resumed.policy).equal(flatten_weights(uninterrupted.policy))


def test_loaded_model_continues_random_streams():
    model = DQN("MlpPolicy", "CartPole-v1", seed=0).learn(60)
    loaded = reload_model(model, env=make_vec_env("CartPole-v1")).learn(60)
    assert not np.array_equal(model.replay_buffer.observations[0], loaded.replay_buffer.observations[0])
    assert not np.array_equal(model.replay_buffer.actions[:60], loaded.replay_buffer.actions[:60])
    reseeded = reload_model(model, env=make_vec_env("CartPole-v1"), seed=0).learn(60)
    assert np.array_equal(model.replay_buffer.observations[:60], reseeded.replay_buffer.observations[:60])


def test_save_and_predict_do_not_affect_training():
    def save_and_predict(variables, _):
        model = variables["self"]
        if model.num_timesteps % 20 == 0:
            reload_model(model).predict(np.zeros(4))
            model.predict(np.zeros(4))
        return True

    expected, actual = (
        Rainbow("MlpPolicy", "CartPole-v1", learning_starts=40, batch_size=8, seed=1, compile="eager").learn(
            60, callback
        )
        for callback in (None, save_and_predict)
    )
    assert flatten_weights(expected.policy).equal(flatten_weights(actual.policy))


def test_model_loaded_without_buffer_repeats_warm_up():
    model = DQN("MlpPolicy", Counter(), learning_starts=40).learn(60)
    loaded = reload_model(model, env=Counter())
    assert loaded.learn(40, reset_num_timesteps=False)._n_updates == model._n_updates
    assert loaded.learn(8, reset_num_timesteps=False)._n_updates == model._n_updates + 2


def test_load_applies_settings_to_buffer_without_modifying_arguments():
    policy_kwargs, buffer_kwargs = {"n_quantiles": 3}, {}
    model = QRDQN("MlpPolicy", Counter(), n_steps=3, policy_kwargs=policy_kwargs, replay_buffer_kwargs=buffer_kwargs)
    loaded = reload_model(model, gamma=0.5, n_steps=5, policy_kwargs={"n_quantiles": 3}, buffer_size=1)
    assert (loaded.replay_buffer.gamma, loaded.replay_buffer.n_steps, loaded.replay_buffer.buffer_size) == (0.5, 5, 1)
    assert (policy_kwargs, buffer_kwargs) == ({"n_quantiles": 3}, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gama": 0.5}, "Did you mean `gamma`"),
        ({"gamma": 2}, "from 0 to 1"),
        ({"policy_kwargs": {"net_arch": [3]}}, "cannot change `policy_kwargs`"),
        ({"dueling": True}, "`dueling` defines the saved network"),
        ({"v_min": 0, "v_max": 5}, "defines the saved network"),
    ],
)
def test_load_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        reload_model(DQN("MlpPolicy", Counter(), distribution="categorical"), **arguments)


def test_load_with_different_noise_sigma_keeps_learned_noise():
    model = DQN("MlpPolicy", Counter(), noisy=True, noise_sigma=0.5)
    assert flatten_weights(reload_model(model, noise_sigma=0.3).policy).equal(flatten_weights(model.policy))


class CustomBuffer(ReplayBuffer):
    pass


MEMORY_OPTIONS = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


@pytest.mark.parametrize(
    ("algorithm", "options"), [(DQN, {}), (DQN, MEMORY_OPTIONS), (sb3.DQN, {}), (sb3.DQN, {"n_steps": 2})]
)
def test_loaded_buffer_uses_model_settings(algorithm, options):
    source = algorithm("MlpPolicy", Counter(), buffer_size=12, **options).learn(8).learn(8)
    model = PrioritizedDQN("MlpPolicy", Counter(), n_steps=3, gamma=0.5)
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer))
    batch, _ = model.replay_buffer.draw(64)
    assert batch.next_observations.equal((batch.observations + 3).clamp(max=8))
    assert batch.discounts.min() == 0.125
    assert batch.weights.unique().tolist() == [1]
    assert (model.replay_buffer.size(), model.replay_buffer.handle_timeout_termination) == (12, True)


@pytest.mark.parametrize("algorithm", [DQN, sb3.DQN])
def test_memory_optimized_buffer_loads_into_custom_class(algorithm):
    source = algorithm("MlpPolicy", Counter(), buffer_size=6, **MEMORY_OPTIONS).learn(8)
    model = DQN("MlpPolicy", Counter(), replay_buffer_class=CustomBuffer)
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer))
    samples = model.replay_buffer.sample(200)
    assert isinstance(model.replay_buffer, CustomBuffer)
    assert samples.next_observations.equal(samples.observations + 1)
    assert samples.observations.max() == 7


class TaggedBuffer(NStepReplayBuffer):
    def __init__(self, *args, tag, **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


def test_buffer_subclass_preserves_attributes():
    def make_model(tag, **options):
        return DQN(
            "MlpPolicy", Counter(), replay_buffer_class=TaggedBuffer, replay_buffer_kwargs={"tag": tag}, **options
        )

    model = make_model("new", n_steps=2)
    model.load_replay_buffer(save_to_memory(make_model("old").learn(8).save_replay_buffer))
    assert (model.replay_buffer.tag, model.replay_buffer.size(), model.replay_buffer.n_steps) == ("old", 8, 2)


def test_observation_statistics_initialize_from_loaded_buffer():
    model = Rainbow("MlpPolicy", Counter(offset=100))
    model.load_replay_buffer(save_to_memory(DQN("MlpPolicy", Counter(offset=100)).learn(20).save_replay_buffer))
    LogRecorder(model)
    model.train(1, 8)
    assert model.q_net.normalizer.mean.item() == pytest.approx(109.5, abs=1)


def test_load_accepts_base_arguments_for_subclass_with_kwargs():
    class CustomDQN(DQN):
        def __init__(self, *args, extra=1, **kwargs):
            super().__init__(*args, **kwargs)

    loaded = reload_model(CustomDQN("MlpPolicy", Counter()).learn(4), env=Counter(), gamma=0.5, stats_window_size=5)
    assert (loaded.gamma, loaded.learn(4, reset_num_timesteps=False).ep_info_buffer.maxlen) == (0.5, 5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=10), "observation_space"),
        (lambda: DQN("MlpPolicy", make_vec_env(Counter, 2), buffer_size=10), "n_envs"),
        (lambda: DQN("MlpPolicy", Counter(), buffer_size=10, replay_buffer_class=CustomBuffer), "n_steps=3"),
    ],
)
def test_incompatible_buffer_raises_and_keeps_current_buffer(source, message):
    model = DQN("MlpPolicy", Counter(), n_steps=3).learn(8)
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(save_to_memory(source().save_replay_buffer))
    assert model.replay_buffer.size() == 8


def test_set_parameters_copies_optimizer_state():
    source = DQN("MlpPolicy", Counter(), learning_starts=0).learn(8)
    target = DQN("MlpPolicy", Counter(), learning_starts=0).learn(4)
    target.set_parameters(source.get_parameters())
    before = source.policy.optimizer.state_dict()["state"][0]["exp_avg"].clone()
    target.learn(8)
    assert source.policy.optimizer.state_dict()["state"][0]["exp_avg"].equal(before)
    assert [model.policy.optimizer.state_dict()["state"][0]["step"] for model in (source, target)] == [2, 4]

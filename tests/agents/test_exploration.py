"""Exploration, noise, schedules and update intervals."""

import numpy as np
import pytest
from omegaconf import OmegaConf
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import DQN, IQN, NoisyDQN, PrioritizedDQN, Rainbow
from tests.tasks import Corridor, Counter, LogRecorder, flatten_weights, make_corridor, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")


def make_constant_env(n_envs=1):
    """Envs whose observation never changes."""
    return make_vec_env(Counter, n_envs, env_kwargs={"limit": 1})


def test_epsilon_greedy_samples_independently_per_env():
    model = DQN(
        "MlpPolicy",
        make_constant_env(8),
        0.0,
        learning_starts=0,
        exploration_fraction=0,
        exploration_final_eps=0.3,
        seed=0,
    )
    model.gradient_steps = 0
    model.learn(8 * 400)
    greedy = model.predict([0.0], deterministic=True)[0]
    collected = model.replay_buffer.actions[:400, :, 0]
    predicted = np.array([model.predict(np.zeros((8, 1)))[0] for _ in range(400)])
    for actions in (collected, predicted):
        non_greedy_counts = (actions != greedy).sum(axis=1)
        # Binomial, with 8 trials at 0.3 * 2/3. One sample for all envs would have a variance of 6.5.
        assert (non_greedy_counts.mean(), non_greedy_counts.var()) == pytest.approx((1.6, 1.28), abs=0.25)


def test_network_noise_applies_unless_deterministic():
    model = NoisyDQN("MlpPolicy", make_constant_env(), 0.0, learning_starts=0, noise_sigma=5, seed=0).learn(100)
    assert model.exploration_rate == 0
    assert len(np.unique(model.replay_buffer.actions[:100])) == 3
    assert len({int(model.predict([0.0])[0]) for _ in range(50)}) == 3
    assert {int(model.predict([0.0], deterministic=True)[0]) for _ in range(50)} == {model.q_values([0.0]).argmax()}


@pytest.mark.parametrize("agent", [NoisyDQN, IQN])
def test_each_update_samples_new_noise(agent):
    model = agent("MlpPolicy", Counter(), seed=0).learn(20)
    batch, learner = model._make_batch_source().sample_batch(4)[0], model._get_learner()
    first, second = (learner.update(batch, model._randomness) for _ in range(2))
    assert not first.outputs.equal(second.outputs)
    assert not first.targets.equal(second.targets)
    assert np.array_equal(model.q_values([1.0]), model.q_values([1.0]))


@pytest.mark.parametrize(("options", "epsilon"), [({}, 0), ({"noisy": False}, 0.05), ({"epsilon_greedy": True}, 0.05)])
def test_epsilon_greedy_auto_depends_on_noisy(options, epsilon):
    assert NoisyDQN("MlpPolicy", Counter(), **options).learn(20).exploration_rate == epsilon


def test_actions_are_offset_by_space_start():
    model = DQN("MlpPolicy", make_corridor(first_action=-7), learning_starts=10, seed=0).learn(60)
    greedy = model.q_values(Corridor.STATES).argmax(axis=1) - 7
    assert model.predict(Corridor.STATES, deterministic=True)[0].tolist() == greedy.tolist()
    model.exploration_rate = 1
    assert set(model.predict(np.zeros(50, int))[0]) == {-7, -6}


def test_absolute_schedules_span_learn_calls():
    steps = {"exploration_steps": 400, "prioritized_beta_steps": 400, "learning_rate_steps": 400}
    model = PrioritizedDQN("MlpPolicy", Counter(), 0.01, learning_starts=50, final_learning_rate=0.002, **steps)
    model.learn(100).learn(100, reset_num_timesteps=False)
    assert model.exploration_rate == pytest.approx(0.525)
    assert model.replay_buffer.beta == pytest.approx(0.7)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(0.006)


def test_learning_rate_decay_restarts_in_each_learn_call():
    model, rates = DQN("MlpPolicy", Counter(), 0.01, learning_starts=0, final_learning_rate=0.0).learn(200), []
    model.learn(
        20, lambda *_: not rates.append(model.policy.optimizer.param_groups[0]["lr"]), reset_num_timesteps=False
    )
    assert rates[4::4] == pytest.approx([0.008, 0.006, 0.004, 0.002])


def test_schedules_are_clamped_at_total_timesteps():
    model = PrioritizedDQN("MlpPolicy", Counter(), lambda remaining: remaining, learning_starts=0).learn(10)
    assert (model.num_timesteps, model.replay_buffer.beta, model.policy.optimizer.param_groups[0]["lr"]) == (12, 1, 0)


@pytest.mark.parametrize(("unit", "target_update_count"), [("step", 20), ("update", 1)])
def test_target_update_count_depends_on_unit(unit, target_update_count):
    # As in SB3, an interval of 10 steps is floored to 8 by 4 envs.
    model = DQN(
        "MlpPolicy", make_constant_env(4), learning_starts=0, target_update_interval=10, target_update_unit=unit
    ).learn(160)
    assert (model._n_updates, model._n_target_updates) == (10, target_update_count)


def test_target_update_applies_polyak_averaging():
    model = DQN("MlpPolicy", Counter(), 0.1, tau=0.25, target_update_interval=1, target_update_unit="update")
    before = flatten_weights(model.q_net_target)
    model.learn(104)
    assert flatten_weights(model.q_net_target) == pytest.approx(
        0.75 * before + 0.25 * flatten_weights(model.q_net), abs=1e-6
    )


def test_small_tau_with_long_interval_warns():
    with pytest.warns(UserWarning, match="target_update_interval=1`"):
        DQN("MlpPolicy", Counter(), tau=0.005)


@pytest.mark.parametrize(
    ("options", "n_envs", "updates"),
    [
        ({}, 4, 5),
        ({"gradient_steps_per_env": True}, 4, 20),
        ({"gradient_steps_per_env": True}, 1, 20),
        ({"gradient_steps": -1}, 2, 80),
        ({"gradient_steps": 0}, 1, 0),
        ({"train_freq": [2, "episode"]}, 1, 8),
        ({"train_freq": OmegaConf.create([8, "step"])}, 1, 10),
    ],
)
def test_update_count_follows_train_freq_and_gradient_steps(options, n_envs, updates):
    env = make_vec_env(Counter, n_envs, env_kwargs={"limit": 5})
    assert DQN("MlpPolicy", env, learning_starts=0, **options).learn(80)._n_updates == updates


def test_logger_records_sb3_keys_and_diagnostics():
    model = Rainbow("MlpPolicy", Counter(limit=5), learning_starts=10, batch_size=8)
    log = LogRecorder(model)
    model.learn(40)
    assert set(log.rows[-1]) == {
        *(f"rollout/{key}" for key in ("ep_len_mean", "ep_rew_mean", "exploration_rate")),
        *(f"time/{key}" for key in ("episodes", "fps", "time_elapsed", "total_timesteps")),
        *(f"train/{key}" for key in ("learning_rate", "loss", "n_updates", "q_mean", "td_error", "grad_norm")),
        *(f"train/{key}" for key in ("beta", "noise_scale", "support_min", "support_max")),
    }


def test_logged_diagnostics_match_batch():
    model = DQN(
        "MlpPolicy", make_constant_env(), 0.0, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0
    ).learn(4)
    q_value, next_value = model.q_values([[0.0], [1.0]]).max(axis=1)
    assert model.logger.name_to_value["train/q_mean"] == pytest.approx(q_value, abs=1e-6)
    assert model.logger.name_to_value["train/td_error"] == pytest.approx(abs(1 + 0.99 * next_value - q_value), abs=1e-6)


def test_acting_noise_is_constant_within_noise_interval():
    env = make_constant_env()
    options = {"noisy": True, "noise_sigma": 5.0, "learning_starts": 0, "gradient_steps": 0, "seed": 0}
    model = DQN("MlpPolicy", env, noise_interval=5, **options).learn(200)
    intervals = model.replay_buffer.actions[:200].reshape(-1, 5)
    assert (intervals == intervals[:, :1]).all()
    assert len(set(intervals[:, 0])) > 1

    # A model that is saved within an interval continues with the same noise.
    model = DQN("MlpPolicy", env, noise_interval=1000, **options).learn(8)
    other_model = reload_model(model, env=env, learning_starts=0).learn(40, reset_num_timesteps=False)
    assert (other_model.replay_buffer.actions[:40] == model.replay_buffer.actions[0]).all()
    assert other_model._acting_noise.key == model._acting_noise.key

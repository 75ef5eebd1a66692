import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from sb3_qext import C51, DQN, Rainbow
from sb3_qext.learning import support as supports
from tests.tasks import Corridor, LogRecorder, make_corridor, reload_model

# Uniformly random data, so that every action's value is learned.
FAST_TRAINING_OPTIONS = {
    "gamma": Corridor.GAMMA,
    "learning_rate": 1e-2,
    "final_learning_rate": 0.0,
    "batch_size": 32,
    "train_freq": 1,
    "target_update_interval": 20,
    "exploration_final_eps": 1.0,
    "epsilon_greedy": True,
    "n_quantiles": 8,
    "policy_kwargs": {"net_arch": [32]},
    "seed": 0,
    "compile": False,
}
# The values converge by a factor of gamma per target update, so frequent target updates need fewer steps.
SHORT_RUN_OPTIONS = FAST_TRAINING_OPTIONS | {
    "learning_rate": 2e-2,
    "target_update_interval": 8,
    "learning_starts": 60,
    "n_atoms": 21,
}


def assert_values(model, expected, tolerance):
    for candidate in (model, reload_model(model)):
        assert candidate.q_values(Corridor.STATES) == pytest.approx(expected, abs=tolerance)
        assert candidate.predict(Corridor.STATES, deterministic=True)[0].tolist() == expected.argmax(1).tolist()


def test_corridor_value_iteration_matches_analytic_q_values():
    assert Corridor().compute_fixed_point() == pytest.approx(
        np.array([[0.85, 0.544], [0.68, 0.64], [0.544, 0.8], [0.64, 1]])
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"double": True, "loss": "squared", "prioritized": "rank"},
        {"dueling": True, "tau": 0.15, "target_update_interval": 1, "prioritized": True},
        {"distribution": "categorical", "v_min": -1, "v_max": 2},
        {"distribution": "quantile"},
        {"distribution": "implicit"},
        {"distribution": "categorical", "double": True, "dueling": True, "prioritized": True, "noisy": True},
    ],
    ids=str,
)
def test_one_step_agent_converges_to_optimal_q_values(overrides):
    # Sampled weights and sampled quantile levels add variance to the gradients.
    is_stochastic = overrides.get("noisy") or overrides.get("distribution") == "implicit"
    model = DQN("MlpPolicy", make_corridor(), **SHORT_RUN_OPTIONS | overrides).learn(600 if is_stochastic else 400)
    assert_values(model, Corridor().compute_fixed_point(), 0.015)


@pytest.mark.parametrize("overrides", [{}, {"double": True, "distribution": "quantile"}], ids=str)
def test_munchausen_converges_to_soft_fixed_point(overrides):
    alpha, temperature = 0.5, 0.1
    expected = Corridor().compute_fixed_point(
        value=lambda q: temperature * logsumexp(q / temperature, axis=1),
        bonus=lambda q: alpha * np.maximum(temperature * log_softmax(q / temperature, axis=1), -1),
    )
    assert np.abs(expected - Corridor().compute_fixed_point()).max() > 0.2
    options = {"munchausen": True, "munchausen_alpha": alpha, "munchausen_temperature": temperature}
    assert_values(
        DQN("MlpPolicy", make_corridor(), **SHORT_RUN_OPTIONS | options | overrides).learn(500), expected, 0.015
    )


@pytest.mark.parametrize("agent", [DQN, Rainbow])
def test_n_step_agent_converges_to_optimal_policy(agent):
    # Uncorrected n-step returns follow the behavior policy, so it has to end up close to greedy.
    env = make_corridor()
    env.unwrapped.wall_reward = 0.19
    options = {"n_steps": 3, "exploration_fraction": 0.5, "exploration_final_eps": 0.05, "buffer_size": 400}
    model = agent(
        "MlpPolicy", env, **SHORT_RUN_OPTIONS | options | {"train_freq": 3, "target_update_interval": 15}
    ).learn(900)
    optimal = env.unwrapped.compute_fixed_point().argmax(1).tolist()
    assert optimal == [0, 0, 1, 1]
    for candidate in (model, reload_model(model)):
        assert candidate.predict(Corridor.STATES, deterministic=True)[0].tolist() == optimal


@pytest.mark.parametrize("scale", [1000, 0.001, -1])
def test_support_adapts_to_reward_scale(scale):
    model = C51("MlpPolicy", make_corridor(scale=scale), **SHORT_RUN_OPTIONS).learn(400)
    expected = Corridor(scale).compute_fixed_point()
    assert reload_model(model).q_values(Corridor.STATES) == pytest.approx(expected, abs=0.015 * abs(scale))


@pytest.mark.parametrize(("late_reward", "dueling"), [(1000, False), (-30, True)])
def test_support_refit_preserves_q_values_after_large_reward(late_reward, dueling, monkeypatch):
    env = make_corridor()
    model = C51("MlpPolicy", env, **SHORT_RUN_OPTIONS, dueling=dueling, buffer_size=150).learn(300)
    relative_errors, refit_support = [], supports.refit_support

    def record_refit(network, *arguments):
        observations = model.policy.obs_to_tensor(Corridor.STATES)[0]
        before = network(observations)
        refit_support(network, *arguments)
        relative_errors.append(((network(observations) - before).abs().max() / before.abs().max()).item())

    monkeypatch.setattr(supports, "refit_support", record_refit)
    env.unwrapped.exit_reward = late_reward
    log = LogRecorder(model)
    model.learn(450)
    assert relative_errors
    assert max(relative_errors) < 0.005
    assert log.rows[-1]["train/support_min"] < late_reward < log.rows[-1]["train/support_max"]
    expected = env.unwrapped.compute_fixed_point()
    assert reload_model(model).q_values(Corridor.STATES) == pytest.approx(expected, abs=0.015 * abs(late_reward))


def test_fixed_support_is_unchanged_and_warns_of_clipping():
    model = C51("MlpPolicy", make_corridor(scale=50), **FAST_TRAINING_OPTIONS, v_min=-10, v_max=10)
    with pytest.warns(UserWarning, match="outside the fixed support") as warnings:
        model.learn(150)
    assert len(warnings) == 1
    assert model.q_net.distribution.atoms[[0, -1]].tolist() == [-10, 10]

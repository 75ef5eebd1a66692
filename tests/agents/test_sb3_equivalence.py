"""Without extensions `DQN` equals SB3's, and `QRDQN` equals sb3-contrib's."""

import inspect

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from torch.testing import assert_close

import sb3_qext
from sb3_qext import DQN, QRDQN, Rainbow, recipe
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, LogRecorder, flatten_weights, reload_model, save_to_memory


def get_defaults(cls):
    return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}


def train_on_same_batches(qext_agent, sb3_agent, n_updates=5):
    """Update both models on the same batches, and check the losses."""
    LogRecorder(sb3_agent)
    for _ in range(n_updates):
        state = qext_agent.replay_buffer.generator.bit_generator.state
        samples = qext_agent.replay_buffer.sample(16)
        qext_agent.replay_buffer.generator.bit_generator.state = state
        sb3_agent.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        qext_agent.train(1, 16)
        sb3_agent.train(1, 16)
        assert qext_agent.logger.name_to_value["train/loss"] == pytest.approx(
            sb3_agent.logger.name_to_value["train/loss"], 1e-4
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vector", {}),
        ("vector", {"max_grad_norm": 0.01, "n_steps": 3}),
        ("vector", {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}}),
        ("vector", {"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}),
        ("vector", {"max_grad_norm": 0.5, "policy_kwargs": {"optimizer_class": th.optim.SGD}}),
        ("image", {"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-4}}}),
        ("dict", {"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-4}}}),
    ],
    ids=str,
)
def test_update_matches_sb3(kind, options):
    options = {"seed": 3, "buffer_size": 100, "learning_rate": 1e-3, **options}
    qext_agent, sb3_agent = (
        cls(POLICY_BY_OBSERVATION_KIND[kind], Counter(kind, limit=7), **options) for cls in (DQN, sb3.DQN)
    )
    assert list(qext_agent.policy.state_dict()) == list(sb3_agent.policy.state_dict())
    assert flatten_weights(qext_agent.policy).equal(flatten_weights(sb3_agent.policy))
    train_on_same_batches(qext_agent.learn(60), sb3_agent)
    assert not flatten_weights(qext_agent.q_net).equal(flatten_weights(qext_agent.q_net_target))
    assert_close(flatten_weights(qext_agent.policy), flatten_weights(sb3_agent.policy), rtol=0, atol=2e-6)
    assert_close(qext_agent.policy.optimizer.state_dict()["state"], sb3_agent.policy.optimizer.state_dict()["state"])


def test_quantile_update_matches_sb3_contrib():
    options = {"seed": 3, "buffer_size": 100, "learning_rate": 1e-2}
    qext_agent = QRDQN("MlpPolicy", "CartPole-v1", policy_kwargs={"n_quantiles": 5}, **options)
    sb3_agent = sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", policy_kwargs={"n_quantiles": 5}, **options)
    # sb3-contrib orders its outputs by quantile, and sb3_qext by action.
    state = {name.replace("quantile_net", "q_net"): tensor for name, tensor in sb3_agent.policy.state_dict().items()}
    for name in (name for name in state if ".4." in name):
        state[name] = state[name].unflatten(0, (5, 2)).transpose(0, 1).flatten(0, 1)
    qext_agent.policy.load_state_dict(state)
    train_on_same_batches(qext_agent.learn(60), sb3_agent)
    observations = th.randn(8, 4)
    assert_close(qext_agent.q_net(observations), sb3_agent.quantile_net(observations).mean(dim=1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("qext_agent", "sb3_agent"), [(DQN, sb3.DQN), (QRDQN, sb3_contrib.QRDQN)])
def test_signature_matches_sb3_order_and_defaults(qext_agent, sb3_agent):
    expected = list(get_defaults(sb3_agent).items())
    assert list(get_defaults(qext_agent).items())[: len(expected)] == expected
    assert issubclass(qext_agent, sb3.DQN)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("DoubleDQN", {"double": True}),
        ("DuelingDQN", {"dueling": True}),
        ("PrioritizedDQN", {"prioritized": True}),
        ("NoisyDQN", {"noisy": True}),
        ("C51", {"distribution": "categorical"}),
        ("IQN", {"distribution": "implicit"}),
        ("MunchausenDQN", {"munchausen": True}),
    ],
)
def test_preset_changes_one_default(name, change):
    preset = getattr(sb3_qext, name)
    assert get_defaults(preset) == get_defaults(DQN) | change
    assert change.items() <= vars(preset("MlpPolicy", Counter())).items()


def test_positional_arguments_override_preset_defaults():
    assert Rainbow("MlpPolicy", Counter(), 0.5, 77).replay_buffer.buffer_size == 77


def test_rainbow_without_extensions_equals_dqn_with_recipe():
    disabled_extensions = {
        "double": False,
        "dueling": False,
        "prioritized": False,
        "noisy": False,
        "distribution": "scalar",
    }
    ablated = Rainbow("MlpPolicy", "CartPole-v1", seed=0, n_steps=1, **disabled_extensions, learning_starts=20).learn(
        60
    )
    plain = DQN("MlpPolicy", "CartPole-v1", seed=0, **recipe("classic_control") | {"learning_starts": 20}).learn(60)
    assert ablated.exploration_rate == 0.05
    assert flatten_weights(ablated.policy).equal(flatten_weights(plain.policy))


def test_rainbow_defaults_equal_recipe():
    arguments = recipe("classic_control")
    del arguments["n_quantiles"]  # For a head that Rainbow does not have.
    model = Rainbow("MlpPolicy", Counter())
    assert model.q_net.net_arch == arguments.pop("policy_kwargs")["net_arch"]
    assert {name: getattr(model, name) for name in arguments} == arguments | {"train_freq": model.train_freq}


@pytest.mark.parametrize("name", ["rainbow", "der", "minatar", "textbook"])
def test_paper_recipe_disables_epsilon_greedy(name):
    settings = recipe(name) | {"buffer_size": 100, "policy_kwargs": {}}
    model = Rainbow("MlpPolicy", Counter(), **settings).learn(4)
    assert (model.exploration_rate, model.noise_interval, model.gamma) == (0, 1, 0.99)
    assert model.noise_sigma == settings["noise_sigma"]


def test_load_restores_settings_of_other_preset():
    model = Rainbow("MlpPolicy", Counter(), learning_starts=10).learn(20)
    loaded = DQN.load(save_to_memory(model.save))
    assert (loaded.n_steps, loaded.noisy) == (3, True)
    assert np.array_equal(loaded.q_values([1.0]), model.q_values([1.0]))
    assert not reload_model(DQN("MlpPolicy", Counter())).double
    assert not Rainbow.load(save_to_memory(DQN("MlpPolicy", Counter()).save)).double


def test_unknown_recipe_error_lists_valid_names():
    with pytest.raises(ValueError, match="classic_control"):
        recipe("classic")

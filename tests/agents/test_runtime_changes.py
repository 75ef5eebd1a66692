"""A change to a setting, a hook or the optimizer after construction takes effect or raises."""

import io

import pytest
import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from sb3_qext import DQN, NAF, Rainbow
from sb3_qext.learning import backend_selection
from tests.tasks import Counter, Slider, flatten_weights, reload_model

SMALL_OPTIONS = {"seed": 0, "learning_starts": 20, "buffer_size": 200, "batch_size": 8}


def make_model(agent=DQN, **options):
    return agent("MlpPolicy", Counter(limit=9), **SMALL_OPTIONS | options)


def train_with_change(model, change, step=41):
    def callback(*_):
        if model.num_timesteps == step:
            change(model)
        return True

    return model.learn(80, callback)


def make_assignment(name, value):
    return lambda model: setattr(model, name, value)


@pytest.mark.parametrize("agent", [DQN, Rainbow])
@pytest.mark.parametrize(
    "change",
    [
        make_assignment("learning_rate", 0.0),
        make_assignment("lr_schedule", lambda _: 0.0),
        lambda model: update_learning_rate(model.policy.optimizer, 0.0),
    ],
    ids=["setting", "schedule", "optimizer"],
)
def test_zero_learning_rate_freezes_first_layer(agent, change):
    model, snapshots = make_model(agent), []
    first_weight = next(model.q_net.parameters())
    train_with_change(model, lambda model: (change(model), snapshots.append(first_weight.clone())))
    assert first_weight.equal(snapshots[0])


def test_schedule_assigned_with_the_learning_rate_is_kept():
    def change(model):
        model.learning_rate, model.lr_schedule = 0.5, lambda _: 0.25
        update_learning_rate(model.policy.optimizer, 0.125)

    assert train_with_change(make_model(), change).policy.optimizer.param_groups[0]["lr"] == 0.25


def test_restored_optimizer_state_keeps_the_schedule():
    parameters = make_model(learning_rate=0.5).get_parameters()
    model = train_with_change(make_model(), lambda model: model.set_parameters(parameters))
    assert model.policy.optimizer.param_groups[0]["lr"] == 1e-4


def test_exploration_and_train_freq_changes_take_effect():
    assert train_with_change(make_model(), make_assignment("exploration_final_eps", 0.5)).exploration_rate == 0.5
    # Updates at steps 24 to 44, then at 45 to 80.
    assert train_with_change(make_model(), make_assignment("train_freq", 1))._n_updates == 6 + 36


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("huber_delta", 0.01),
        ("dueling", True),
        ("buffer_size", 50),
        ("policy_kwargs", {"net_arch": [4]}),
        ("use_masking", False),
        ("gamma", 1.5),
    ],
)
def test_unsupported_change_raises_at_the_same_step(name, value):
    model = make_model()
    with pytest.raises(ValueError, match=f"`{name}`"):
        train_with_change(model, make_assignment(name, value))
    assert (model.num_timesteps, model._n_updates) == (41, 5)


def test_save_rejects_a_setting_that_contradicts_the_weights():
    model = NAF("MlpPolicy", Slider(), **SMALL_OPTIONS)
    model.clipped_double = True
    with pytest.raises(ValueError, match="`clipped_double` cannot change"):
        model.save(io.BytesIO())
    model.clipped_double = False
    assert not reload_model(model).clipped_double


def test_setup_model_applies_changed_settings():
    model = make_model()
    model.buffer_size, model.replay_buffer = 50, None
    model._setup_model()
    assert model.learn(80).replay_buffer.size() == 50


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: optimizer.state.popitem(),
        lambda optimizer: [state.update(exp_avg=th.ones_like(state["exp_avg"])) for state in optimizer.state.values()],
        lambda optimizer: [state.update(step=th.tensor(0.0)) for state in optimizer.state.values()],
        lambda optimizer: optimizer.param_groups[0].update(maximize=True),
    ],
    ids=["clear", "delete", "moment", "step", "maximize"],
)
def test_optimizer_change_equals_torch_adam(change):
    class UnfusedAdam(th.optim.Adam):
        pass

    actual, expected = (
        train_with_change(make_model(policy_kwargs={"optimizer_class": kind}), lambda m: change(m.policy.optimizer))
        for kind in (th.optim.Adam, UnfusedAdam)
    )
    assert_close(flatten_weights(actual.policy), flatten_weights(expected.policy), rtol=1e-5, atol=1e-6)
    assert_close(*(model.policy.optimizer.state_dict()["state"] for model in (actual, expected)), rtol=1e-4, atol=1e-6)


HOOK_REGISTRARS = {
    "optimizer": lambda model: model.policy.optimizer.register_step_post_hook,
    "global_optimizer": lambda model: register_optimizer_step_post_hook,
    "gradient": lambda model: next(model.q_net.parameters()).register_hook,
    "accumulated_gradient": lambda model: next(model.q_net.parameters()).register_post_accumulate_grad_hook,
    "global_module": lambda model: (
        lambda hook: th.nn.modules.module.register_module_forward_hook(
            lambda module, *_: hook() if module is model.q_net_target.q_net[0] else None
        )
    ),
}


@pytest.mark.parametrize("kind", HOOK_REGISTRARS)
def test_hook_added_during_learn_is_called_for_each_update(kind, monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    calls, handles = [], []
    try:
        train_with_change(make_model(), lambda m: handles.append(HOOK_REGISTRARS[kind](m)(lambda *_: calls.append(1))))
    finally:
        handles[0].remove()
    assert len(calls) == 10


def test_layer_attribute_change_applies_to_traced_update(monkeypatch):
    def change(model):
        model.q_net.distribution.huber_delta = 0.01

    expected = train_with_change(make_model(compile=False), change)
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    actual = train_with_change(make_model(compile=False), change)
    assert flatten_weights(actual.policy).equal(flatten_weights(expected.policy))
    assert not flatten_weights(actual.policy).equal(flatten_weights(make_model().learn(80).policy))


def test_run_shorter_than_the_warm_up_warns():
    with pytest.warns(UserWarning, match="`learning_starts=1000`"):
        Rainbow("MlpPolicy", Counter()).learn(200)


def test_zero_tau_freezes_the_target_network():
    model = make_model(tau=0, target_update_interval=4)
    expected = flatten_weights(model.q_net_target)
    assert flatten_weights(reload_model(model.learn(40)).q_net_target).equal(expected)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_optimizer_rate_assigned_before_learn_is_kept(is_loaded):
    model = reload_model(make_model().learn(40), env=Counter()) if is_loaded else make_model()
    update_learning_rate(model.policy.optimizer, 0.01)
    assert model.learn(40).policy.optimizer.param_groups[0]["lr"] == 0.01


def test_prioritized_buffer_settings_take_effect():
    def change(model):
        model.replay_buffer.alpha, model.replay_buffer.beta = 0.0, 0.65

    buffer = train_with_change(make_model(prioritized=True), change).replay_buffer
    # With alpha = 0, the stratified sample of the whole buffer has each transition once.
    assert (buffer.beta, sorted(buffer.draw(80)[1])) == (0.65, list(range(80)))


@pytest.mark.parametrize("agent", [DQN, Rainbow])
def test_network_hook_receives_q_values_of_each_update(agent):
    model, shapes = make_model(agent), []
    model.q_net.register_forward_hook(lambda *arguments: shapes.append(arguments[2].shape))
    assert flatten_weights(model.learn(40).policy).equal(flatten_weights(make_model(agent).learn(40).policy))
    assert shapes.count((8, 3)) >= model._n_updates


def test_network_hook_that_changes_q_values_takes_effect_or_raises():
    model = make_model()
    expected = flatten_weights(model.q_net)
    model.q_net.register_forward_hook(lambda module, inputs, q_values: q_values * 0)
    assert flatten_weights(model.learn(40).q_net).equal(expected)
    model = make_model(distribution="quantile")
    model.q_net.register_forward_hook(lambda module, inputs, q_values: q_values * 0)
    with pytest.raises(ValueError, match="forward hook"):
        model.learn(40)


def test_seed_assigned_during_learn_reseeds_the_generators():
    assigned, called, unchanged = (
        flatten_weights(train_with_change(make_model(), change).policy)
        for change in (make_assignment("seed", 7), lambda model: model.set_random_seed(7), lambda _: None)
    )
    assert assigned.equal(called)
    assert not assigned.equal(unchanged)


def test_exploration_rate_assigned_during_learn_becomes_constant():
    assert train_with_change(make_model(), make_assignment("exploration_rate", 0.7)).exploration_rate == 0.7
    with pytest.raises(ValueError, match="`exploration_rate` must be"):
        train_with_change(make_model(), make_assignment("exploration_rate", 7))


def test_temporary_exploration_rate_keeps_the_schedule():
    def evaluate_greedily(model):
        rate, model.exploration_rate = model.exploration_rate, 0.0
        model.save(io.BytesIO())
        model.exploration_rate = rate

    model = make_model(exploration_fraction=1)
    model.exploration_rate = 0.0
    assert train_with_change(model, evaluate_greedily).exploration_rate == pytest.approx(0.05)


def test_policy_kwargs_edited_in_place_raises():
    policy_kwargs = {"net_arch": [4]}
    model = make_model(policy_kwargs=policy_kwargs)
    policy_kwargs["net_arch"].append(8)
    assert model.learn(24).policy_kwargs == {"net_arch": [4]}
    with pytest.raises(ValueError, match="`policy_kwargs` cannot change"):
        train_with_change(model, lambda model: model.policy_kwargs["net_arch"].append(8))


@pytest.mark.parametrize(("rate", "expected"), [(0.03, 0.03), (0.01, 0.002)], ids=["new_rate", "initial_rate"])
def test_replaced_optimizer_keeps_a_rate_that_differs_from_the_schedule(rate, expected):
    def replace_optimizer(model):
        model.policy.optimizer = th.optim.SGD(model.q_net.parameters(), lr=rate)

    model = train_with_change(make_model(learning_rate=0.01, final_learning_rate=0.002), replace_optimizer)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(expected)

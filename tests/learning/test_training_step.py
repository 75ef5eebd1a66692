import copy

import pytest
import torch as th
from torch.testing import assert_close

from sb3_qext import CEMDQN, DQN, IQN, NAF, QRDQN, Rainbow
from sb3_qext.backends.trees import get_leaves, rebuild_tree
from sb3_qext.learning import backend_selection
from sb3_qext.learning.learner import Learner
from sb3_qext.randomness import GeneratorRandomness
from tests.backends.cases import SMALL_SETTINGS
from tests.tasks import Counter, Slider, flatten_weights


def make_learner_and_batch(agent_class=DQN, env_class=Counter, **options):
    model = agent_class("MlpPolicy", env_class(), **SMALL_SETTINGS | options).learn(28)
    return model, model._get_learner(), model._make_batch_source().sample_batch(8)[0]


@pytest.mark.parametrize(
    ("agent_class", "env_class"),
    [(DQN, Counter), (Rainbow, Counter), (QRDQN, Counter), (IQN, Counter), (NAF, Slider), (CEMDQN, Slider)],
)
def test_step_reads_no_tensor_on_the_host(agent_class, env_class):
    """Meta tensors have no values, so `.item()`, `.cpu()` or a branch on a value raises."""
    model, learner, batch = make_learner_and_batch(agent_class, env_class)
    online, *targets = (copy.deepcopy(network).to("meta") for network in model._get_networks())
    optimizer = th.optim.Adam(online.parameters())
    meta_learner = Learner(online, targets[0], optimizer, learner.update.options, *targets[1:])
    meta_batch = rebuild_tree(batch, (tensor.to("meta") for tensor in get_leaves(batch)))
    randomness = GeneratorRandomness(model._randomness.generator, th.device("meta"))
    result = meta_learner.step(meta_batch, randomness, 1.0)
    assert result.loss.is_meta
    assert len(optimizer.state) == len(list(online.parameters()))


@pytest.mark.parametrize("max_grad_norm", [None, 1e-3, 1e3])
@pytest.mark.parametrize("mode", ["eager", False])
def test_step_equals_reference_implementation(mode, max_grad_norm):
    policy_kwargs = {"optimizer_kwargs": {"eps": 1e-3}}
    model, learner, batch = make_learner_and_batch(compile=mode, policy_kwargs=policy_kwargs, learning_rate=0.1)
    expected = copy.deepcopy(model.policy)
    next_values = expected.q_net_target(batch.next_observations).amax(dim=1).detach()
    q_values = expected.q_net(batch.observations).gather(1, batch.actions.long()).squeeze(1)
    expected.optimizer.zero_grad()
    th.nn.functional.huber_loss(q_values, batch.rewards + batch.discounts * next_values).backward()
    th.nn.utils.clip_grad_norm_(expected.q_net.parameters(), max_grad_norm or float("inf"))
    expected.optimizer.step()
    learner.step(batch, model._randomness, max_grad_norm)
    assert_close(flatten_weights(model.policy), flatten_weights(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    "options",
    [
        {"compile": "eager"},
        {"compile": False},
        {"distribution": "categorical"},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_nonfinite_loss_skips_the_optimizer_step(options, reward, monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    model, learner, batch = make_learner_and_batch(**options)
    expected_weights, expected_state = flatten_weights(model.policy), copy.deepcopy(model.policy.optimizer.state_dict())
    batch.rewards[3] = reward
    result = learner.step(batch, model._randomness, 10.0)
    assert flatten_weights(model.policy).equal(expected_weights)
    assert_close(model.policy.optimizer.state_dict()["state"], expected_state["state"], rtol=0, atol=0)
    with pytest.raises(FloatingPointError, match="reward that is NaN or infinite"):
        learner.check_result(result, batch)


def test_target_update_interpolates_by_tau():
    model, learner, _ = make_learner_and_batch()
    for network, value in (model.q_net, 8.0), (model.q_net_target, 4.0):
        for parameter in network.parameters():
            parameter.data.fill_(value)
    learner.update_target(0.25)
    assert flatten_weights(model.q_net_target).unique().tolist() == [5]

"""Hand-worked targets through the whole update, with decoy values that expose a wrong index or network."""

import math

import pytest
import torch as th
from torch import nn
from torch.testing import assert_close

from sb3_qext.learning.bootstrap import Greedy, Munchausen
from sb3_qext.learning.distributions import Categorical, Quantile, Scalar
from sb3_qext.learning.update import Update, UpdateOptions
from sb3_qext.networks.action_values import ActionTable
from sb3_qext.tensors import Batch


class Table(nn.Module):
    """Outputs ``[states, actions, K]``, looked up by state."""

    reward_unit = None

    def __init__(self, outputs, distribution):
        super().__init__()
        outputs = th.as_tensor(outputs, dtype=th.float32)
        self.outputs = nn.Parameter(outputs.view(*outputs.shape[:2], -1))
        self.distribution = distribution

    def compute_action_values(self, states, randomness):
        return ActionTable(self.outputs[states], self.distribution, self.distribution.fractions(len(states), None))


def run_update(online, target, bootstrap, distribution=None, actions=(0,), discounts=(0.5,), weights=None):
    """Transitions from state 0 to state 1, with reward 1."""
    distribution, batch_size = distribution or Scalar(None), len(actions)
    states = th.zeros(batch_size, dtype=th.long)
    batch = Batch(
        states,
        th.tensor(actions)[:, None],
        th.ones(batch_size),
        th.tensor(discounts),
        states + 1,
        weights and th.tensor(weights),
    )
    return Update(Table(online, distribution), Table(target, distribution), UpdateOptions(bootstrap))(batch, None)


@pytest.mark.parametrize(("double", "expected_target"), [(False, 1 + 0.5 * 30), (True, 1 + 0.5 * 20)])
def test_double_selects_with_online_network_and_evaluates_with_target(double, expected_target):
    online, target = [[7, 0, 99], [1, 3, 2]], [[50, 60, 70], [10, 20, 30]]
    result = run_update(online, target, Greedy(double), actions=(0, 0), discounts=(0.5, 0.0))
    assert result.targets.flatten().tolist() == [expected_target, 1]
    assert result.outputs.flatten().tolist() == [7, 7]


def test_importance_weights_apply_once_per_sample_and_not_to_priorities():
    errors = [math.sqrt(2), math.sqrt(8)]
    online = [[1 + errors[0], 1 + errors[1]], [0, 0]]
    result = run_update(online, [[0, 0], [0, 0]], Greedy(), actions=(0, 1), discounts=(0.5, 0.5), weights=(1, 0.25))
    assert result.loss.item() == pytest.approx(2)
    assert result.priorities.tolist() == pytest.approx(errors)
    assert result.gradients[0].flatten().tolist() == pytest.approx([errors[0], errors[1] / 4, 0, 0])
    assert result.grad_norm.item() == pytest.approx(math.sqrt(2.5))


def test_quantile_head_selects_action_by_mean():
    table = [[[0, 0], [0, 0]], [[-10, 12], [2, 4]]]
    assert run_update(table, table, Greedy(), Quantile(2)).targets.tolist() == [[2, 3]]


def test_categorical_head_selects_action_by_mean():
    logits = th.tensor([[[1, 1, 1], [1, 1, 1]], [[0.6, 1e-9, 0.4], [1e-9, 0.9, 0.1]]]).log()
    result = run_update(logits, logits, Greedy(), Categorical(3, 0, 4))
    # Atoms 2 and 4 move to 2 and 3.
    assert_close(result.targets, th.tensor([[0, 0.95, 0.05]]))
    assert result.target_means.flatten().tolist() == pytest.approx([2.1, 2.1])


LOG3 = math.log(3)
# At temperature 2, these give the policy (1/4, 3/4) in state 0 and (3/4, 1/4) in state 1.
SOFT_Q_VALUES = [[0, 2 * LOG3], [2 * LOG3, 0]]
ENTROPY = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))


@pytest.mark.parametrize(("clip", "bonus"), [(-10.0, 0.9 * 2 * math.log(0.25)), (-1.0, -0.9)])
def test_munchausen_target(clip, bonus):
    result = run_update([[9, 1], [1, 9]], SOFT_Q_VALUES, Munchausen(False, 0.9, 2.0, clip))
    # The soft value is 2 ln(3 + 1).
    assert result.targets.item() == pytest.approx(1 + bonus + 0.5 * 2 * math.log(4), abs=1e-6)


def test_double_munchausen_takes_its_policy_from_the_online_network():
    result = run_update(SOFT_Q_VALUES, [[9, 1], [4, 8]], Munchausen(True, 0.9, 2.0, -10.0))
    assert result.targets.item() == pytest.approx(1 + 1.8 * math.log(0.25) + 0.5 * (5 + 2 * ENTROPY))


def test_munchausen_has_no_entropy_after_a_termination():
    result = run_update(SOFT_Q_VALUES, SOFT_Q_VALUES, Munchausen(False, 0.9, 2.0, -1.0), discounts=(0.0,))
    assert result.targets.item() == pytest.approx(0.1)


def test_munchausen_averages_quantiles():
    quantiles = th.tensor(SOFT_Q_VALUES)[..., None] + th.tensor([[-1, 1], [-5, 5]])
    result = run_update(quantiles, quantiles, Munchausen(False, 0.0, 2.0), Quantile(2))
    assert_close(result.targets, 1 + 0.5 * (2 * math.log(4) + th.tensor([[-2, 2]])))


def test_munchausen_mixes_categorical_distributions():
    logits = th.tensor([[[1, 1e-9, 1e-9], [1e-9, 1e-9, 1]]] * 2).log()
    temperature = 4 / LOG3  # Values of 0 and 4 then give the policy (1/4, 3/4).
    result = run_update(logits, logits, Munchausen(False, 0.0, temperature), Categorical(3, 0, 4), discounts=(0.25,))
    lower = 1 + 0.25 * temperature * ENTROPY
    upper = lower + 1
    expected = [0.25 * (1 - lower / 2), 0.25 * lower / 2 + 0.75 * (2 - upper / 2), 0.75 * (upper / 2 - 1)]
    assert_close(result.targets, th.tensor([expected]))


@pytest.mark.parametrize(
    ("transform", "expected_mean"),
    [
        (lambda returns: -returns, -1.0),
        (lambda returns: 0.5 * returns + 1, 1.5),
        (lambda returns: th.tensor([[3.0]]) - returns / 2, 2.5),
        (lambda returns: th.tensor([[2.0]]) * returns - 2, 0.0),
        (lambda returns: returns.clamp(max=2), 0.5),
    ],
)
@pytest.mark.parametrize("distribution", [Categorical(3, -4, 4), Quantile(4)], ids=["categorical", "quantile"])
def test_arithmetic_on_returns_applies_to_values(distribution, transform, expected_mean):
    def bootstrap(*arguments):
        rewards, next_returns = Greedy()(*arguments)
        return rewards, transform(next_returns)

    # Both represent 0 with probability 3/4 and 4 with probability 1/4.
    outputs = th.tensor([1e-9, 0.75, 0.25]).log() if distribution.bounded else th.tensor([0, 0, 0, 4.0])
    table = outputs.repeat(2, 2, 1)
    targets = run_update(table, table, bootstrap, distribution).targets
    assert distribution.mean(targets).item() == pytest.approx(1 + 0.5 * expected_mean, abs=1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        lambda returns: th.minimum(returns, returns),
        lambda returns: returns + returns,
        lambda returns: returns * th.ones(1, 3),
        lambda returns: returns.probabilities,
    ],
)
def test_ambiguous_operation_on_categorical_returns_raises(transform):
    def bootstrap(*arguments):
        rewards, next_returns = Greedy()(*arguments)
        return rewards, transform(next_returns)

    with pytest.raises(TypeError, match="Categorical"):
        run_update(th.zeros(2, 2, 3), th.zeros(2, 2, 3), bootstrap, Categorical(3, -4, 4))


@pytest.mark.parametrize("bootstrap", [Greedy(), Greedy(True), Munchausen(False, 0.0, 1e-3)])
def test_masks_follow_observations_that_a_strategy_replaces(bootstrap):
    def bootstrap_from_copies(online, target, distribution, batch):
        return bootstrap(
            online, target, distribution, batch._replace(next_observations=batch.next_observations.clone())
        )

    network, states = Table([[0, 0], [10, 99]], Scalar()), th.zeros(1, dtype=th.long)
    masks = {"masks": th.tensor([[True, True]]), "next_masks": th.tensor([[True, False]])}
    batch = Batch(states, states[:, None], th.ones(1), th.tensor([0.5]), states + 1, **masks)
    result = Update(network, network, UpdateOptions(bootstrap_from_copies))(batch, None)
    assert result.targets.item() == pytest.approx(6)

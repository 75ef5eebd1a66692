import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sb3_qext.learning.distributions import Categorical, Implicit, Quantile, Scalar


def test_scalar_backup():
    assert Scalar().backup(th.tensor([1.0, 1.0]), th.tensor([0.9, 0.0]), th.tensor([[10.0], [10.0]])).tolist() == [
        [10],
        [1],
    ]


@pytest.mark.parametrize(("delta", "losses"), [(1.0, [0.125, 2.5]), (2.0, [0.125, 4]), (None, [0.25, 9])])
def test_scalar_losses_and_priorities(delta, losses):
    outputs, targets = th.tensor([[1.0], [5.0]]), th.tensor([[1.5], [2.0]])
    assert Scalar(delta).loss(outputs, targets, None).tolist() == losses
    assert Scalar(delta).priorities(outputs, targets, None).tolist() == [0.5, 3]


def test_terminal_rewards_on_and_between_atoms():
    targets = Categorical(3, -1, 1).backup(th.tensor([0, 5, 0.25, -1]), th.zeros(4), th.tensor([[0.2, 0.3, 0.5]] * 4))
    assert_close(targets, th.tensor([[0, 1, 0], [0, 0, 1], [0, 0.75, 0.25], [1, 0, 0]]))


def test_categorical_backup_and_loss():
    distribution = Categorical(3, 0, 2)
    # The atoms move to 0.5, 1 and 1.5.
    targets = distribution.backup(th.tensor([0.5]), th.tensor([0.5]), th.tensor([[0.2, 0.3, 0.5]]))
    assert_close(targets, th.tensor([[0.1, 0.65, 0.25]]))
    assert distribution.mean(targets).item() == pytest.approx(1.15)
    loss = distribution.loss(th.tensor([[0.25, 0.5, 0.25]]).log() + 7, targets, None)
    assert loss.item() == pytest.approx(0.35 * 1.386294 + 0.65 * 0.693147)


@given(low=st.floats(-1e4, 1e4), width=st.floats(1, 1e4), n_atoms=st.integers(2, 201))
def test_reward_above_support_projects_onto_last_atom(low, width, n_atoms):
    uniform = th.full((1, n_atoms), 1 / n_atoms)
    targets = Categorical(n_atoms, low, low + width).backup(th.tensor([low + 2 * width]), th.tensor([0.0]), uniform)
    assert targets[0, -1].item() == pytest.approx(1, abs=1e-5)
    assert not targets[0, :-1].any()


@given(reward=st.floats(-12, 12), discount=st.floats(0, 1), seed=st.integers(0, 99))
def test_projection_equals_reference_formula(reward, discount, seed):
    distribution = Categorical(11, -10, 10)
    probabilities = th.rand(11, generator=th.Generator().manual_seed(seed)).softmax(0)
    shifted_atoms = (reward + discount * distribution.atoms).clamp(-10, 10)
    expected = [
        (probabilities * (1 - (shifted_atoms - atom).abs() / 2).clamp(min=0)).sum() for atom in distribution.atoms
    ]
    assert_close(
        distribution.backup(th.tensor([reward]), th.tensor([discount]), probabilities[None])[0], th.stack(expected)
    )


def test_loss_is_finite_for_extreme_logits():
    assert Categorical(2, 0, 1).loss(th.tensor([[1000.0, -1000.0]]), th.tensor([[0.5, 0.5]]), None).item() == 1000


def test_quantile_loss():
    distribution = Quantile(2)
    fractions = distribution.fractions(1, None)
    assert fractions.tolist() == [[0.25, 0.75]]
    loss = distribution.loss(th.tensor([[0.0, 2.0]]), th.tensor([[0.5, -2.0, 5.0]]), fractions)
    first = (0.25 * 0.125 + 0.75 * 1.5 + 0.25 * 4.5) / 3
    second = (0.25 * 1.0 + 0.25 * 3.5 + 0.75 * 2.5) / 3
    assert loss.item() == pytest.approx(first + second)


@given(
    seed=st.integers(0, 1000),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    scale=st.sampled_from([1e-3, 1.0, 3.0, 1e6]),
    offset=st.sampled_from([0.0, 1e4]),
    delta=st.sampled_from([1e-3, 1.0, 50.0]),
    has_ties=st.booleans(),
)
def test_sorted_quantile_loss_equals_pairwise_loss(seed, sizes, scale, offset, delta, has_ties):
    generator = th.Generator().manual_seed(seed)
    theta, y = (th.randn(3, size, generator=generator) for size in sizes)
    theta, y = (offset + scale * (values.round() if has_ties else values) for values in (theta, y))
    fractions = th.rand(3, sizes[0], generator=generator)
    theta.requires_grad_()

    errors = y.double()[:, None, :] - theta.double()[:, :, None]
    huber = th.where(errors.abs() <= delta, errors**2 / (2 * delta), errors.abs() - delta / 2)
    expected = ((fractions[:, :, None] - (errors < 0).double()).abs() * huber).mean(dim=2).sum(dim=1)
    losses = Quantile(sizes[0], delta).loss(theta, y, fractions)
    th.testing.assert_close(losses, expected.float(), rtol=1e-5, atol=1e-6 * scale)
    gradients = [th.autograd.grad(values.sum(), theta)[0] for values in (losses, expected)]
    th.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


def test_quantile_regression_converges_to_true_quantiles():
    distribution, generator = Quantile(5), th.Generator().manual_seed(0)
    quantiles = th.full((5,), 50.0, requires_grad=True)
    for step in range(1200):
        targets = 100 * th.rand(7, 3, generator=generator)
        loss = distribution.loss(quantiles.expand(7, 5), targets, distribution.fractions(7, None)).mean()
        quantiles.data -= (2 if step < 600 else 0.3) * th.autograd.grad(loss, quantiles)[0]
    assert quantiles.tolist() == pytest.approx([10, 30, 50, 70, 90], abs=2)


def test_implicit_fractions_are_per_sample():
    losses = Implicit(1).loss(th.zeros(2, 1), th.tensor([[3.0], [3.0]]), th.tensor([[0.1], [0.9]]))
    assert losses.tolist() == pytest.approx([0.25, 2.25])

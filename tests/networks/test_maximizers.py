import cmaes
import numpy as np
import pytest
import torch as th
from torch.testing import assert_close

from sb3_qext.networks.action_values import QuadraticValues
from sb3_qext.networks.cma import EvolutionStrategy
from sb3_qext.networks.maximizers import MAXIMIZERS, make_maximizer
from sb3_qext.randomness import GeneratorRandomness

T = th.tensor


def make_randomness(seed=0):
    return GeneratorRandomness(np.random.default_rng(seed), th.device("cpu"))


def make_quadratic_objective(optima, scale=1.0):
    return lambda actions: -scale * (actions - optima[:, None]).square().sum(dim=2)


@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [
        ("cem", {"n_samples": 64, "n_elites": 10, "n_rounds": 8}, 0.01),
        ("cma", {"n_rounds": 30}, 0.01),
        ("gradient", {"n_rounds": 20}, 0.01),
        ("random", {"n_samples": 4000}, 0.06),
    ],
)
def test_maximizer_finds_bounded_maximum_of_each_state(name, sizes, tolerance):
    optima = T([[0.3, -0.6], [-0.8, 0.1], [1.5, 0.5], [-3.0, 3.0]])
    actions = make_maximizer(name, 2, **sizes)(make_quadratic_objective(optima), make_randomness())
    assert_close(actions, optima.clamp(-1, 1), rtol=0, atol=tolerance)
    assert actions.abs().max() <= 1


@pytest.mark.parametrize("name", MAXIMIZERS)
def test_result_is_invariant_to_batch_and_value_scale(name):
    optima, maximizer = T([[0.3, -0.6, 0.0], [-0.8, 0.1, 0.4]]), make_maximizer(name, 3)
    batch_actions = maximizer(make_quadratic_objective(optima), make_randomness())
    assert_close(
        maximizer(make_quadratic_objective(optima[1:], scale=1024), make_randomness()),
        batch_actions[1:],
        rtol=0,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", MAXIMIZERS)
def test_maximizer_returns_best_candidate_with_constant_call_count(name):
    def count_objective_calls(batch_size):
        recorded = []

        def evaluate_multimodal(actions):
            recorded.append((40 * actions + th.arange(batch_size)[:, None, None]).sin().sum(dim=2))
            return recorded[-1]

        actions = make_maximizer(name, 2)(evaluate_multimodal, make_randomness())
        best = th.cat(recorded, dim=1).amax(dim=1)
        assert_close(evaluate_multimodal(actions[:, None])[:, 0], best)
        return len(recorded)

    assert count_objective_calls(2) == count_objective_calls(50)


@pytest.mark.parametrize("name", MAXIMIZERS)
def test_constant_objective_gives_finite_action(name):
    actions = make_maximizer(name, 2)(lambda actions: 0 * actions.sum(dim=2).expand(3, -1), make_randomness())
    assert actions.abs().max() <= 1


def test_cross_entropy_method_refits_to_elites():
    class FixedRandomness:
        def normal(self, *shape):
            return T([-1.0, 0.0, 0.5, 1.0]).view(shape)

    recorded = []
    maximizer = make_maximizer("cem", 1, n_samples=4, n_elites=2, n_rounds=2)
    maximizer(
        lambda actions: recorded.append(actions.flatten()) or make_quadratic_objective(T([[0.2]]))(actions),
        FixedRandomness(),
    )
    # The elites of -0.7, 0, 0.35 and 0.7 are 0 and 0.35, with mean and deviation 0.175.
    assert_close(recorded[1], T([0.0, 0.175, 0.2625, 0.35]))


@pytest.mark.parametrize(("n_dimensions", "n_samples"), [(2, 6), (5, 16), (9, 11)])
def test_cma_es_matches_cmaes_package(n_dimensions, n_samples):
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(n_dimensions, n_dimensions))
    # An ill-conditioned quadratic, and a linear function, on which the step size has to grow.
    costs = [lambda x: np.square((x - 1) @ mixing).sum(axis=1), lambda x: x.sum(axis=1)]
    references = [cmaes.CMA(np.zeros(n_dimensions), 0.5, population_size=n_samples) for _ in costs]
    strategy = EvolutionStrategy(th.zeros(2, n_dimensions, dtype=th.float64), 0.5, n_samples)
    for _ in range(15):
        candidates = strategy.sample_candidates(T(generator.normal(size=(2, n_samples, n_dimensions)))).numpy()
        values = [cost(x) for cost, x in zip(costs, candidates, strict=True)]
        strategy.update_distribution(
            T(np.stack([x[value.argsort()] for x, value in zip(candidates, values, strict=True)]))
        )
        for index, reference in enumerate(references):
            reference.tell(list(zip(candidates[index], values[index], strict=True)))
            assert strategy.mean[index].numpy() == pytest.approx(reference.mean, rel=1e-5, abs=1e-7)
            assert strategy.sigma[index].item() == pytest.approx(reference._sigma, rel=1e-5)
            assert strategy.covariance[index].numpy() == pytest.approx(reference._C, rel=1e-5, abs=1e-7)


def test_cma_es_samples_have_its_covariance():
    strategy = EvolutionStrategy(th.zeros(1, 3), 0.5, 8)
    strategy.update_distribution(strategy.sample_candidates(make_randomness().normal(1, 8, 3)))
    offsets = (strategy.sample_candidates(th.eye(3)[None]) - strategy.mean)[0] / strategy.sigma
    assert_close(offsets.T @ offsets, strategy.covariance[0])


def test_quadratic_values():
    values = QuadraticValues(T([[10.0]]), T([[0.5, 0.0]]), T([[[2.0, 0.0], [1.0, 3.0]]]))
    # L Lᵀ is [[4, 2], [2, 10]], and the offset (-1, 1).
    assert values.at(T([[-0.5, 1.0]])).item() == 10 - 0.5 * (4 - 4 + 10)
    assert values.at(values.greedy()).item() == 10

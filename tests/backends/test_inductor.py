import copy
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch._inductor import cpp_builder
from torch.testing import assert_close

from sb3_qext import DQN
from sb3_qext.backends import inductor
from sb3_qext.learning import backend_selection
from sb3_qext.learning.update import Update
from tests.agents.test_combinations import Extractor
from tests.backends.cases import SMALL_SETTINGS, UNTRACEABLE_EXTRACTORS, ScalingExtractor
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, flatten_weights, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")


def make_model(kind="vector", extractor=None, **options):
    # Plain SGD, since Adam would magnify the rounding in a gradient that is close to zero.
    policy_kwargs = {"net_arch": [16], "optimizer_class": th.optim.SGD}
    policy_kwargs |= {"features_extractor_class": extractor} if extractor else {}
    return DQN(
        POLICY_BY_OBSERVATION_KIND[kind],
        Counter(kind, limit=9),
        1e-3,
        policy_kwargs=policy_kwargs,
        **SMALL_SETTINGS,
        **options,
    )


CASES = {
    "scalar": {"kind": "dict", "double": True, "normalize_observations": True},
    "categorical": {"distribution": "categorical", "dueling": True, "noisy": True, "prioritized": True, "n_steps": 3},
    "implicit": {"distribution": "implicit", "n_quantiles": 4, "munchausen": True, "extractor": Extractor},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_compiled_equals_eager(case, monkeypatch):
    assert_compiled_equals_eager(CASES[case], monkeypatch)


def make_graph_interpreter(graph, example_arguments):
    constant_count = len(list(graph.buffers()))
    return lambda tensors: graph(*tensors[constant_count:])


def test_interpreted_inductor_graph_equals_eager(monkeypatch):
    """Covers the Inductor backend's tracing and decompositions, without generating C++."""
    monkeypatch.setattr(inductor, "_compile_graph", make_graph_interpreter)
    monkeypatch.setattr(inductor, "_compiled_graphs", {})
    assert_compiled_equals_eager(CASES["scalar"], monkeypatch)


def assert_compiled_equals_eager(options, monkeypatch):
    eager = make_model(compile=False, **options).learn(100)
    compiled = make_model(compile=True, **options)
    with monkeypatch.context() as patch:
        # From the first step on, a silent fall back to the eager code would fail.
        compiled.learn(100, callback=lambda *_: patch.setattr(Update, "forward", None) or True)
    assert (compiled.compiled, eager.compiled) == (True, False)
    assert (compiled.replay_buffer.actions == eager.replay_buffer.actions).all()
    assert_close(flatten_weights(compiled.policy), flatten_weights(eager.policy), rtol=1e-4, atol=1e-4)

    compiled.train(1, batch_size=3)
    compiled.env = None  # SB3's wrappers cannot be copied.
    for model_copy in (reload_model(compiled, compile=False), copy.deepcopy(compiled)):
        assert flatten_weights(model_copy.policy).equal(flatten_weights(compiled.policy))


@pytest.fixture
def zero_compile_threshold(monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_PASSES_TO_COMPILE", 0)


@pytest.mark.parametrize("extractor", UNTRACEABLE_EXTRACTORS)
def test_untraceable_network_runs_eagerly(extractor, zero_compile_threshold):
    model = make_model(extractor=extractor).learn(40)
    assert (model.compiled, model._n_updates) == (False, 5)
    model = make_model(extractor=extractor, compile=True)
    with pytest.raises(ValueError, match='compile="auto"'):
        model.learn(40)
    assert model.num_timesteps == 0


def test_network_with_hooks_runs_eagerly(zero_compile_threshold):
    model, calls = make_model(), []
    model.q_net.q_net[0].register_forward_hook(lambda *_: calls.append(1))
    model.learn(40)
    assert not model.compiled
    assert len(calls) >= 5


def test_missing_compiler_raises_only_if_compile_is_true(monkeypatch, zero_compile_threshold):
    monkeypatch.setenv("PATH", "")
    cpp_builder.cpp_compiler_search.cache_clear()
    assert not make_model().learn(40).compiled
    # A model that was trained compiled still has to open here.
    model = reload_model(make_model(compile=True), env=Counter())
    with pytest.raises(ValueError, match=r"C\+\+ compiler"):
        model.learn(40)
    assert model.num_timesteps == 0


@pytest.mark.slow
def test_attribute_change_invalidates_compiled_code(monkeypatch):
    def halve_scale(variables, _):
        if variables["self"].num_timesteps == 39:
            variables["self"].q_net.features_extractor.scale = 0.5
        return True

    eager, compiled = (
        make_model(extractor=ScalingExtractor, compile=mode).learn(80, halve_scale) for mode in (False, True)
    )
    assert_close(flatten_weights(compiled.policy), flatten_weights(eager.policy), rtol=1e-4, atol=1e-5)

    # Another agent of the same shape reuses the compiled code with its own tensors.
    monkeypatch.setattr(inductor, "_compile_graph", None)
    initial_weights = flatten_weights(compiled.policy)
    second_model = make_model(extractor=ScalingExtractor, compile=True).learn(80, halve_scale)
    assert flatten_weights(second_model.policy).equal(initial_weights)
    assert flatten_weights(compiled.policy).equal(initial_weights)


@pytest.mark.parametrize(("steps", "is_compiled"), [(5_000, False), (200_000, True)])
def test_auto_mode_compiles_long_runs_only(steps, is_compiled, monkeypatch):
    attempts = []
    monkeypatch.setattr(backend_selection, "_try_backend", lambda _, backend, *__: attempts.append(backend))
    DQN("MlpPolicy", Counter()).learn(steps, callback=lambda *_: False)
    assert (inductor.INDUCTOR in attempts) == is_compiled


@pytest.mark.parametrize(
    ("policy", "shape", "expected_count"), [("Mlp", (4,), 1), ("Cnn", (4, 10, 10), 1), ("Cnn", (4, 84, 84), 2)]
)
def test_thread_count_depends_on_network_size(policy, shape, expected_count):
    env, thread_counts, initial_thread_count = Counter(), set(), threading.active_count()
    env.observation_space = spaces.Box(0, 255, shape, np.uint8)
    th.set_num_threads(2)
    try:
        DQN(f"{policy}Policy", env, buffer_size=100).learn(
            8, callback=lambda *_: thread_counts.add(th.get_num_threads()) or True
        )
        assert (thread_counts, th.get_num_threads()) == ({expected_count}, 2)
        assert threading.active_count() <= initial_thread_count
    finally:
        th.set_num_threads(1)

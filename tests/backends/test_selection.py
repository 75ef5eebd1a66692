import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from torch.testing import assert_close

import sb3_qext.tensors as tensors
from sb3_qext import CEMDQN, DQN, IQN, Rainbow
from sb3_qext.agents.core.devices import count_forward_flops, is_faster_on_cpu
from sb3_qext.backends import inductor, module_access
from sb3_qext.backends.fx_graph import FX_GRAPH
from sb3_qext.learning import backend_selection
from sb3_qext.learning.learner import Learner
from sb3_qext.learning.update import Update
from tests.backends.cases import SMALL_SETTINGS, ScalingExtractor
from tests.tasks import Counter, Slider, flatten_weights, reload_model

pytestmark = pytest.mark.usefixtures("short_support_refit")


def raise_type_error(*args, **kwargs):
    raise TypeError("changed signature")


@pytest.mark.parametrize("name", ["torch._C._dynamo.guards.TensorGuards", "torch._fused_adam_"])
def test_changed_private_api_falls_back_to_public_api(name, monkeypatch):
    expected = DQN("MlpPolicy", Counter(), **SMALL_SETTINGS).learn(60)
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    monkeypatch.setattr(name, raise_type_error)
    assert_close(
        flatten_weights(DQN("MlpPolicy", Counter(), **SMALL_SETTINGS).learn(60).policy),
        flatten_weights(expected.policy),
    )


def test_unknown_module_internals_select_public_api(monkeypatch):
    expected = Rainbow("MlpPolicy", Counter(), **SMALL_SETTINGS).learn(40)
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    monkeypatch.setattr(module_access, "_ARE_INTERNALS_KNOWN", False)
    actual = Rainbow("MlpPolicy", Counter(), **SMALL_SETTINGS).learn(40)
    assert actual._learner.backend is None
    assert_close(flatten_weights(actual.policy), flatten_weights(expected.policy))


def test_agents_in_parallel_threads_are_traced(monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    expected = DQN("MlpPolicy", Counter(), noisy=True, **SMALL_SETTINGS).learn(60)
    models = [DQN("MlpPolicy", Counter(), noisy=True, **SMALL_SETTINGS) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.learn(60), models))
    assert [model._learner.backend for model in models] == [FX_GRAPH] * 3
    assert all(flatten_weights(model.policy).equal(flatten_weights(expected.policy)) for model in models)


def test_generator_calls_of_other_threads_are_ignored(monkeypatch):
    class ConcurrentSamplingExtractor(ScalingExtractor):
        def forward(self, observations):
            thread = threading.Thread(target=lambda: np.random.rand())
            thread.start()
            thread.join()
            return observations

    monkeypatch.setattr(backend_selection, "INDUCTOR", FX_GRAPH)
    policy_kwargs = {"features_extractor_class": ConcurrentSamplingExtractor}
    model = DQN("MlpPolicy", Counter(), policy_kwargs=policy_kwargs, compile=True, **SMALL_SETTINGS).learn(24)
    assert model._learner.backend is FX_GRAPH


@pytest.mark.parametrize("agent_class", [Rainbow, IQN])
def test_default_dtype_does_not_affect_tracing(agent_class, monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    options = SMALL_SETTINGS | {"n_atoms": 11, "n_quantiles": 4, "policy_kwargs": {"net_arch": [8]}}
    expected = agent_class("MlpPolicy", Counter(), **options).learn(40)
    actual = agent_class("MlpPolicy", Counter(), **options)
    monkeypatch.setattr(Update, "forward", functools.partialmethod(forbid_real_tensors, Update.forward))
    th.set_default_dtype(th.float64)
    try:
        actual.learn(40)
    finally:
        th.set_default_dtype(th.float32)
    assert_close(flatten_weights(actual.policy), flatten_weights(expected.policy), rtol=1e-4, atol=1e-5)


def forbid_real_tensors(update, forward, batch, randomness):
    assert type(batch.rewards) is not th.Tensor
    return forward(update, batch, randomness)


def test_eager_mode_disables_tracing(monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    model = DQN("MlpPolicy", Counter(), compile=False, **SMALL_SETTINGS).learn(40)
    assert model._learner.backend is not None
    model.compile = "eager"
    assert model.learn(40)._learner.backend is None


@pytest.mark.parametrize("options", [{"optimizer_class": th.optim.AdamW}, {"optimizer_kwargs": {"amsgrad": True}}])
def test_fused_optimizer_equals_the_default_on_images(options):
    def train_model(fused):
        policy_kwargs = options | {"optimizer_kwargs": options.get("optimizer_kwargs", {}) | {"fused": fused}}
        env = Counter("image")
        env.observation_space = gym.spaces.Box(0, 255, (3, 36, 36), np.uint8, seed=0)
        env.observe = lambda space: space.sample()
        return DQN("CnnPolicy", env, policy_kwargs=policy_kwargs, **SMALL_SETTINGS).learn(24)

    assert_close(
        flatten_weights(train_model(True).policy), flatten_weights(train_model(False).policy), rtol=0, atol=1e-7
    )


def test_interrupt_is_delivered_after_compiling(monkeypatch):
    events = []

    def interrupt_compiler(*_):
        signal.raise_signal(signal.SIGINT)
        events.append("continued")
        raise RuntimeError("the terminal interrupted the C++ compiler too")

    monkeypatch.setattr(Learner, "build_steps", interrupt_compiler)
    model = DQN("MlpPolicy", Counter(), compile=True, **SMALL_SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        model.learn(40)
    assert (events, model._learner.backend_errors) == (["continued"], {})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_only_steps_requested_in_this_process_count_toward_compiling(monkeypatch, capsys):
    monkeypatch.setattr(Learner, "build_steps", raise_type_error)
    model = DQN("MlpPolicy", Counter(), verbose=1, **SMALL_SETTINGS)
    model.num_timesteps = 100_000
    model = reload_model(model, env=Counter()).learn(40, reset_num_timesteps=False)
    assert "Compiling" not in capsys.readouterr().out
    for _ in range(2):
        model.learn(50_000, lambda *_: False, reset_num_timesteps=False)
    assert capsys.readouterr().out.count("Compiling the update") == 1


def test_compiler_on_windows_is_msvc(monkeypatch):
    from torch._inductor import cpp_builder

    searched_names = []
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cpp_builder, "_IS_WINDOWS", True)
    monkeypatch.setattr(cpp_builder, "check_compiler_exist_windows", searched_names.append)
    monkeypatch.setattr(cpp_builder, "check_msvc_cl_language_id", lambda _: None)
    inductor.check_compiler()
    assert searched_names == ["cl"]


def test_flop_count_of_a_dense_network():
    model = DQN("MlpPolicy", "CartPole-v1")
    assert count_forward_flops(model.q_net, model.observation_space) == 2 * (4 * 64 + 64 * 64 + 64 * 2)


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (lambda: Rainbow("MlpPolicy", "CartPole-v1"), True),
        (lambda: DQN("MultiInputPolicy", Counter("dict"), batch_size=64), False),
        (lambda: CEMDQN("MlpPolicy", Slider(), batch_size=1024), False),
    ],
)
def test_cpu_is_preferred_for_small_networks_only(make_model, expected):
    model = make_model()
    assert is_faster_on_cpu(model.q_net, model.observation_space, model.batch_size) == expected


def test_float64_observations_are_narrowed_for_a_device_without_float64(monkeypatch):
    arrays, device = {"position": np.zeros(2), "index": np.zeros(2, np.int64)}, th.device("meta")
    assert tensors.to_tensors(arrays, device)["position"].dtype == th.float64
    monkeypatch.setattr(tensors, "supports_float64", lambda device: False)
    assert [tensor.dtype for tensor in tensors.to_tensors(arrays, device).values()] == [th.float32, th.int64]

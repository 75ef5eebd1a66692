"""Opening a file runs nothing from it unless ``trusted=True``. The files here would only create a marker file."""

import base64
import functools
import importlib
import io
import json
import os
import pickle
import sys
import zipfile
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_qext import DQN, NAF, FittedQIteration, QPolicy, Rainbow, TabularQLearning, load_vec_normalize
from sb3_qext.agents.serialization.object_builder import UntrustedFileError
from sb3_qext.learning.bootstrap import Greedy
from tests.tasks import Counter, Slider, flatten_weights, make_corridor, reload_model, save_to_memory

OPTIONS = {"buffer_size": 16, "learning_starts": 4, "batch_size": 2, "compile": "eager", "seed": 0}
USER_MODULE = """
import pathlib
from stable_baselines3.common.torch_layers import FlattenExtractor

pathlib.Path(__file__).with_name("marker").touch()

class Extractor(FlattenExtractor):
    pass
"""


class FunctionCall:
    """Unpickles as ``function(*arguments)``."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __call__(self):
        raise NotImplementedError

    def __reduce__(self):
        return self.function, self.arguments


def make_model(cls=DQN, **options):
    return cls("MlpPolicy", Counter(), **OPTIONS | {"policy_kwargs": {"net_arch": [2]}} | options)


def replace_entries(file, **contents):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(result := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, contents.get(name, source.read(name)))
    result.seek(0)
    return result


@pytest.fixture(scope="module")
def make_sb3_zip():
    file = save_to_memory(sb3.DQN("MlpPolicy", Counter(), buffer_size=1).save)
    attributes = json.loads(zipfile.ZipFile(file).read("data"))

    def make_zip(name, value):
        entry = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
        return replace_entries(file, data=json.dumps(attributes | {name: entry}))

    return make_zip


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.mark.parametrize("name", ["learning_rate", "action_noise", "policy_kwargs", "_last_obs", "custom_attribute"])
def test_function_call_in_sb3_zip_is_rejected_by_name(name, make_sb3_zip, marker):
    with pytest.raises(UntrustedFileError, match=rf"`{name}`.*\.mkdir`.*trusted=True"):
        DQN.load(make_sb3_zip(name, FunctionCall(os.mkdir, str(marker))))
    assert not marker.exists()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda call: FunctionCall(FunctionCall(getattr, call.arguments[0], "upper")),
        lambda call: FunctionCall(functools.partial(call.function, *call.arguments)),
        lambda call: FunctionCall(pickle.loads, pickle.dumps(call)),
        lambda call: FunctionCall(th.storage._load_from_bytes, pickle.dumps(call)),
        lambda call: FunctionCall(lambda: call.function(*call.arguments)),
        lambda call: np.array([call, None]),
        lambda call: FunctionCall(th.nn.ReLU, call),
    ],
    ids=["getattr", "partial", "nested pickle", "torch storage", "bytecode", "object array", "known class"],
)
def test_indirect_call_is_rejected(wrap, make_sb3_zip, marker):
    with pytest.raises(UntrustedFileError):
        DQN.load(make_sb3_zip("custom_attribute", wrap(FunctionCall(os.mkdir, str(marker)))))
    assert not marker.exists()


def test_pickle_cannot_set_attributes_of_a_class():
    content = b"ctorch.nn.modules.activation\nReLU\n(N}Vmarker\nI1\nstb."
    with pytest.raises(ValueError, match="not a saved replay buffer"):
        make_model().load_replay_buffer(io.BytesIO(content))
    assert not hasattr(th.nn.ReLU, "marker")


def test_other_readers_reject_function_call(marker):
    call, model = FunctionCall(os.mkdir, str(marker)), make_model()
    torch_file = save_to_memory(lambda file: th.save({"data": {"net_arch": call}, "state_dict": {}}, file))
    model_file = replace_entries(save_to_memory(model.save), **{"policy.pth": torch_file.getvalue()})
    for read in (
        lambda: model.load_replay_buffer(io.BytesIO(pickle.dumps(call))),
        lambda: load_vec_normalize(io.BytesIO(pickle.dumps(call))),
        lambda: QPolicy.load(torch_file),
        lambda: model.set_parameters(model_file),
        lambda: DQN.load(model_file),
    ):
        with pytest.raises(ValueError, match="mkdir"):
            read()
    assert not marker.exists()


def test_trusted_runs_call_and_custom_objects_skips_it(make_sb3_zip, marker):
    model = make_model()
    model.custom_attribute = FunctionCall(os.mkdir, str(marker))
    for file in (save_to_memory(model.save), make_sb3_zip("custom_attribute", model.custom_attribute)):
        with pytest.raises(UntrustedFileError, match=r'custom_objects=\{"custom_attribute"'):
            DQN.load(file)
        assert DQN.load(file, custom_objects={"custom_attribute": 1}).custom_attribute == 1
        assert not marker.exists()
        DQN.load(file, trusted=True)
        marker.rmdir()


@pytest.mark.parametrize("uses_path", [False, True], ids=["class", "dotted path"])
def test_user_class_requires_import_argument_or_trusted(uses_path, marker, tmp_path, monkeypatch):
    name = f"user_module_{uses_path}"
    (tmp_path / f"{name}.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    extractor = importlib.import_module(name).Extractor
    policy_kwargs = {"features_extractor_class": f"{name}.Extractor" if uses_path else extractor}
    file = save_to_memory(make_model(policy_kwargs=policy_kwargs).save)
    assert type(DQN.load(file).q_net.features_extractor) is extractor
    # Renamed, the class is as unknown as in a new process.
    del sys.modules[name]
    extractor.__module__ = "renamed"
    marker.unlink()
    with pytest.raises(UntrustedFileError, match=rf"{name}\.Extractor.*trusted=True.*`policy_kwargs=\.\.\.`"):
        DQN.load(file)
    assert (
        type(DQN.load(file, policy_kwargs={"features_extractor_class": extractor}).q_net.features_extractor)
        is extractor
    )
    assert not marker.exists()
    assert type(DQN.load(file, trusted=True).q_net.features_extractor).__module__ == name
    assert marker.exists()


@pytest.mark.parametrize("activation", [FunctionCall, "pathlib.Path", "this", th.fx.GraphModule])
def test_class_with_unexpected_base_is_rejected(activation, make_sb3_zip):
    with pytest.raises(UntrustedFileError):
        DQN.load(make_sb3_zip("policy_kwargs", {"activation_fn": activation}))


def test_space_key_with_quote_requires_trusted(make_sb3_zip):
    with pytest.raises(UntrustedFileError, match="key with a quote"):
        DQN.load(make_sb3_zip("observation_space", spaces.Dict({'a"b': spaces.Discrete(2)})))


def test_instance_of_local_class_requires_trusted():
    class Helper:
        pass

    model = make_model()
    model.helper = Helper()
    model.helper.count = 3
    with pytest.raises(UntrustedFileError, match="Helper"):
        reload_model(model)
    assert reload_model(model, trusted=True).helper.count == 3


def test_env_id_in_zip_requires_trusted(make_sb3_zip):
    with pytest.raises(UntrustedFileError, match="would be imported"):
        DQN.load(make_sb3_zip("env", "this:CartPole-v1"))


def test_lambda_activation_requires_trusted_and_partial_does_not():
    model = make_model(policy_kwargs={"activation_fn": functools.partial(th.nn.LeakyReLU, 0.3)})
    assert (
        reload_model(model, policy_kwargs=model.policy_kwargs).q_values(np.ones(1)).tolist()
        == model.q_values(np.ones(1)).tolist()
    )
    model = make_model(policy_kwargs={"activation_fn": lambda: th.nn.LeakyReLU(0.3)})
    with pytest.raises(UntrustedFileError, match=r"<lambda>.*trusted=True"):
        reload_model(model)
    assert reload_model(model, trusted=True).q_values(np.ones(1)).tolist() == model.q_values(np.ones(1)).tolist()


def test_untrusted_optimizer_is_preserved_by_save():
    model = make_model(policy_kwargs={"optimizer_class": lambda parameters, lr: th.optim.RMSprop(parameters, lr)})
    loaded = reload_model(model, env=Counter())
    with pytest.raises(UntrustedFileError, match="can predict, but not learn"):
        loaded.learn(8)
    assert type(reload_model(loaded, trusted=True).policy.optimizer) is th.optim.RMSprop


def test_user_schedule_is_stored_as_values(make_sb3_zip):
    model = make_model(learning_rate=lambda progress: progress**2)
    model.exploration_schedule = lambda progress: progress / 2
    loaded = reload_model(reload_model(model), env=Counter())
    assert (loaded.lr_schedule(0.5), loaded.exploration_schedule(0.5)) == (0.25, 0.25)
    assert loaded.lr_schedule(0.12345) == pytest.approx(0.12345**2, abs=2.5e-7)
    assert loaded.learn(8)._n_updates == 1
    assert DQN.load(make_sb3_zip("learning_rate", model.learning_rate), trusted=True).lr_schedule(0.5) == 0.25


@pytest.mark.parametrize(
    "make_agent",
    [
        lambda: make_model(Rainbow, learning_rate=lambda progress: progress / 100, n_atoms=3).learn(8),
        lambda: NAF(
            "MlpPolicy", Slider(), action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), **OPTIONS
        ),
        lambda: TabularQLearning("TabularPolicy", make_corridor()).learn(8),
        lambda: FittedQIteration(env=make_corridor(), dataset="random", random_steps=20, gradient_steps=1).learn(1),
    ],
    ids=["discrete", "continuous", "tabular", "fitted"],
)
def test_saved_files_contain_no_pickled_objects_or_module_names(make_agent):
    model = make_agent()
    saves = [model.save, model.policy.save]
    saves += [model.save_replay_buffer] if getattr(model, "replay_buffer", None) else []
    for save in saves:
        content = save_to_memory(save).read()
        assert not [text for text in (b"sb3_qext.", b'"pickle"', b":serialized:") if text in content]
    assert flatten_weights(reload_model(model).policy).equal(flatten_weights(model.policy))
    assert flatten_weights(type(model.policy).load(save_to_memory(model.policy.save))).equal(
        flatten_weights(model.policy)
    )


def test_include_exclude_and_user_attributes():
    model = make_model(gamma=0.5).learn(8)
    model.scores, model.private_note = {1: (2.0, np.arange(2))}, "text"
    model.head = th.nn.Linear(1, 1)
    file = save_to_memory(lambda file: model.save(file, exclude=["private_note", "gamma"], include=["replay_buffer"]))
    loaded = DQN.load(file, custom_objects={"num_timesteps": 3, "clip_range": None})
    assert (repr(loaded.scores), hasattr(loaded, "private_note")) == (repr(model.scores), False)
    assert loaded.head.weight.equal(model.head.weight)
    assert (loaded.gamma, loaded.num_timesteps, loaded.replay_buffer.size()) == (0.99, 3, 8)


def test_included_env_requires_trusted():
    file = save_to_memory(lambda file: make_model().learn(4).save(file, include=["env"]))
    with pytest.raises(UntrustedFileError, match="DummyVecEnv"):
        DQN.load(file)
    assert DQN.load(file, trusted=True).env.get_attr("count") == [4]


def test_extra_state_hook_round_trips():
    class CountingDQN(DQN):
        def get_extra_state(self):
            return (self.count,)

        def set_extra_state(self, state):
            (self.count,) = state

    model = make_model(CountingDQN)
    model.count = 7
    assert reload_model(model).count == 7
    assert not hasattr(DQN.load(save_to_memory(model.save)), "count")


@pytest.mark.parametrize("algorithm", [DQN, sb3.DQN])
def test_her_buffer_loads_without_trusted(algorithm):
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    source = algorithm("MultiInputPolicy", BitFlippingEnv(2), buffer_size=20, seed=0, **options).learn(12)
    model = DQN.load(save_to_memory(source.save), BitFlippingEnv(2))
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer), truncate_last_traj=False)
    assert repr(model.replay_buffer.infos.tolist()) == repr(source.replay_buffer.infos.tolist())
    assert "is_success" in model.replay_buffer.infos[0, 0]
    assert np.array_equal(model.replay_buffer.ep_length, source.replay_buffer.ep_length)
    assert len(model.replay_buffer.sample(5).rewards) == 5


@dataclass(frozen=True)
class CustomBootstrap(Greedy):
    pass


class CustomTargetDQN(DQN):
    def make_bootstrap(self):
        return CustomBootstrap(self.double)


def test_learn_raises_if_saved_class_overrides_make_bootstrap():
    source = make_model(CustomTargetDQN)
    file = save_to_memory(source.save)
    model = DQN.load(file, Counter())
    assert model.q_values(np.ones(1)).tolist() == source.q_values(np.ones(1)).tolist()
    for candidate in (model, reload_model(model, env=Counter())):
        with pytest.raises(ValueError, match=r"`CustomTargetDQN\.load`"):
            candidate.learn(8)
    assert CustomTargetDQN.load(file, Counter()).learn(8)._n_updates == 1
    assert DQN.load(file, Counter(), custom_objects={"bootstrap_class": None}).learn(8)._n_updates == 1

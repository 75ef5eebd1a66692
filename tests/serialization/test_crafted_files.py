"""Edited files cannot bypass the checks of an untrusted ``load``. The files here would only create a marker file."""

import enum
import io
import json
import pickle
import sys
import zipfile

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import DQN, QPolicy, load_vec_normalize
from sb3_qext.agents.serialization.containers import CorruptFileError
from sb3_qext.agents.serialization.migrations.pickled_objects import PickleConverter
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UntrustedFileError
from sb3_qext.agents.serialization.unpickling import read_pickle
from sb3_qext.files import TEMPORARY_SUFFIX, replace_file_atomically
from tests.serialization.test_trust import make_model, replace_entries
from tests.tasks import Counter, reload_model, save_to_memory

MODULE_NAME = "crafted_file_module"
PAIRS = [["activation_fn", f"{MODULE_NAME}.Activation"]]
IDENTITY = {"$": "name", "name": "torch.nn.modules.linear:Identity"}


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that importing `MODULE_NAME` creates."""
    source = (
        "import pathlib\nfrom torch.nn import ReLU as Activation\npathlib.Path(__file__).with_name('marker').touch()"
    )
    (tmp_path / f"{MODULE_NAME}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "marker"
    sys.modules.pop(MODULE_NAME, None)


@pytest.fixture(scope="module")
def make_zip():
    file = save_to_memory(make_model().save)
    document = json.loads(zipfile.ZipFile(file).read("data"))
    return lambda **entries: replace_entries(
        file, data=json.dumps(document | {"entries": document["entries"] | entries})
    )


@pytest.mark.parametrize("name", ["policy_kwargs", "policy_defaults"])
@pytest.mark.parametrize(
    "node",
    [
        dict(PAIRS),
        PAIRS,
        {"$": "dict", "items": PAIRS},
        {"$": "OrderedDict", "items": PAIRS},
        {"$": "defaultdict", "factory": None, "entries": PAIRS},
        {"$": "defaultdict", "factory": None, "entries": dict(PAIRS)},
        {"$": "defaultdict", "factory": None, "entries": {"$": "deque", "items": PAIRS, "maxlen": None}},
        {"$": "call", "name": "collections:Counter", "arguments": [dict(PAIRS)]},
        {"$": "call", "name": "types:SimpleNamespace", "arguments": [PAIRS]},
        {"$": "object", "name": "torch.nn.modules.container:ParameterDict", "arguments": [], "state": PAIRS},
    ],
)
def test_dotted_path_is_not_imported_from_any_container(name, node, make_zip, marker):
    with pytest.raises((UntrustedFileError, CorruptFileError)):
        DQN.load(make_zip(**{name: node}))
    assert not marker.exists()


def test_dotted_path_is_imported_from_trusted_file(make_zip, marker):
    DQN.load(make_zip(policy_kwargs={"net_arch": [2], **dict(PAIRS)}), trusted=True)
    assert marker.exists()


@pytest.mark.parametrize(
    "node",
    [
        {"$": "tuple", "items": "ab"},
        {"$": "dict", "items": {"ab": 1}},
        {"$": "float", "text": 1},
        {"$": "name", "name": ["a"]},
        {"$": "scalar", "array": {"$": "dict", "items": [[{"$": "tuple", "items": []}, 1]]}},
        {"$": "partial", "function": IDENTITY, "arguments": "ab", "keywords": {}},
        {"$": "partial", "function": IDENTITY, "arguments": [], "keywords": PAIRS},
        {"$": "pickle", "name": "a:b", "python_version": "3.0", "content": "text"},
    ],
    ids=lambda node: node["$"],
)
def test_field_of_wrong_type_is_reported_as_corruption(node, make_zip):
    with pytest.raises(CorruptFileError):
        DQN.load(make_zip(notes=node))


def test_unsafe_key_is_rejected_behind_reference(make_zip):
    module = {"$": "object", "name": IDENTITY["name"], "arguments": [], "state": {"_modules": {'a"b': None}}}
    node = {"unchecked": module, "features_extractor_kwargs": {"module": {"$": "reference", "index": 0}}}
    with pytest.raises(UntrustedFileError, match="key with a quote"):
        DQN.load(make_zip(policy_kwargs=node))


def test_unsafe_key_is_rejected_behind_pickle_memo():
    space = spaces.Dict({'a"b': spaces.Discrete(2)})
    arguments = {"unchecked": space.spaces, "observation_space": space}
    with pytest.raises(UntrustedFileError, match="key with a quote"):
        QPolicy.load(save_to_memory(lambda file: th.save({"data": arguments, "state_dict": {}}, file)))


@pytest.mark.parametrize("uses_hard_link", [False, True], ids=["symbolic link", "hard link"])
def test_atomic_write_does_not_follow_link_at_temporary_path(uses_hard_link, tmp_path):
    path, target, link = tmp_path / "report.html", tmp_path / "marker", tmp_path / f"report.html{TEMPORARY_SUFFIX}"
    target.write_text("original")
    (link.hardlink_to if uses_hard_link else link.symlink_to)(target)
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert (path.read_text(), target.read_text()) == ("new", "original")


@pytest.mark.parametrize("name", ["save", "_setup_model", "load"])
def test_entry_that_shadows_method_is_rejected(name, make_zip):
    with pytest.raises(UntrustedFileError, match=rf"shadow the method `DQN\.{name}`"):
        DQN.load(make_zip(**{name: IDENTITY}))


def test_component_state_cannot_set_attributes(make_zip, marker):
    model = DQN.load(make_zip(component_state={"extra": {"save": IDENTITY, "tensorboard_log": str(marker)}}))
    assert "save" not in vars(model)
    assert model.tensorboard_log is None


def test_normalizer_state_cannot_shadow_method(make_zip):
    model = DQN.load(make_zip(vec_normalize={"norm_obs": False, "normalize_obs": IDENTITY}))
    assert "normalize_obs" not in vars(model.get_training_normalizer())


def test_instance_attribute_that_shadows_method_is_rejected():
    normalizer = VecNormalize(DummyVecEnv([Counter]))
    normalizer.save = th.nn.Identity
    with pytest.raises(UntrustedFileError, match="shadow its method `save`"):
        load_vec_normalize(io.BytesIO(pickle.dumps(normalizer)))
    model = make_model()
    model.head = th.nn.ReLU()
    model.head.forward = th.nn.Identity
    with pytest.raises(UntrustedFileError, match="shadow its method `forward`"):
        reload_model(model)
    assert reload_model(model, trusted=True).head.forward is th.nn.Identity


def test_saved_tensorboard_log_is_ignored_unless_trusted_or_passed(make_zip, marker):
    file = make_zip(tensorboard_log=str(marker))
    model = DQN.load(file, Counter())
    with pytest.warns(UserWarning, match="`tensorboard_log=.*is ignored"):
        model.learn(1)
    assert not marker.exists()
    assert DQN.load(file, trusted=True).tensorboard_log == str(marker)
    assert DQN.load(file, tensorboard_log="logs").tensorboard_log == "logs"
    assert DQN.load(file, custom_objects={"tensorboard_log": "logs"}).tensorboard_log == "logs"


class Phase(enum.Enum):
    WARMUP = 1

    @classmethod
    def _missing_(cls, value):
        pytest.fail("a file ran `_missing_`")


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


def test_member_of_imported_enum_loads_without_trusted():
    model = make_model()
    model.notes = {"phase": Phase.WARMUP, "permission": Permission.READ | Permission.WRITE}
    assert reload_model(model).notes == model.notes
    assert PickleConverter(ObjectBuilder()).convert(read_pickle(pickle.dumps(model.notes))) == model.notes


@pytest.mark.parametrize("fields", [{"arguments": [2]}, {"arguments": [1], "state": {"_value_": 2}}])
def test_file_cannot_create_or_modify_enum_member(fields, make_zip):
    with pytest.raises(CorruptFileError):
        DQN.load(make_zip(notes={"$": "call", "name": f"{__name__}:Phase", **fields}))
    assert Phase.WARMUP.value == 1


def test_enum_of_unimported_module_is_rejected_with_import_hint(make_zip, marker):
    with pytest.raises(UntrustedFileError, match="If it is an Enum, import"):
        DQN.load(make_zip(notes={"$": "call", "name": f"{MODULE_NAME}:Phase", "arguments": [1]}))
    assert not marker.exists()

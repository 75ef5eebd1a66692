"""Round trips of values through the data format and through the restricted unpickler, and corrupt files."""

import functools
import io
import pickle
import zipfile
from collections import OrderedDict, defaultdict, deque
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sklearn import ensemble, linear_model, neighbors, neural_network, pipeline, preprocessing

from sb3_qext import DQN
from sb3_qext.agents.serialization import containers
from sb3_qext.agents.serialization.containers import CorruptFileError, read_tree, write_tree
from sb3_qext.agents.serialization.migrations.pickled_objects import PickleConverter
from sb3_qext.agents.serialization.object_builder import ObjectBuilder, UntrustedFileError
from sb3_qext.agents.serialization.schedules import sample_schedule
from sb3_qext.agents.serialization.unpickling import read_pickle
from tests.tasks import Counter, save_to_memory

VALUES = {
    "keys": {1: (2, None), (3, "a"): [True, 2**127, -np.inf], "$": {"$": "tuple"}},
    "collections": [
        deque([{"r": 1.5}], 3),
        {1, 2},
        frozenset("a"),
        OrderedDict(b=1, a=2),
        Path("logs"),
        b"",
        [b"a", b"b"],
    ],
    "arrays": [np.arange(9000).reshape(3, -1).T, np.zeros((0, 2), ">f4"), np.array(True), np.array(["text"])],
    "standard library": [defaultdict(list, a=[1]), datetime(2020, 1, 2), SimpleNamespace(a=1)],
    "scalars": [np.float32(0.1), np.int64(3), np.bool_(True), np.float64(2)],
    "observation_space": spaces.Dict(
        [
            ("z", spaces.Box(0, np.inf, (2,), np.int32)),
            ("a", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2]), spaces.Box(-np.inf, 1, ())])),
            ("m", spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, 2]])),
        ]
    ),
    "policy_kwargs": {"activation_fn": th.nn.ELU, "optimizer_class": th.optim.AdamW},
}


def reload_value(value, name="value", checksums=True):
    file = save_to_memory(lambda file: write_tree(file, "tree", 1, {name: value}, checksums=checksums))
    return read_tree(file, "tree", 1)[name]


def unpickle_value(value, name="value", protocol=5):
    builder = ObjectBuilder()
    result = PickleConverter(builder).convert(read_pickle(pickle.dumps(value, protocol)), name)
    builder.raise_if_unavailable("The pickle")
    return result


parametrize_readers = pytest.mark.parametrize(
    "round_trip",
    [
        reload_value,
        functools.partial(reload_value, checksums=False),
        unpickle_value,
        functools.partial(unpickle_value, protocol=2),
    ],
    ids=["zip", "tar", "pickle 5", "pickle 2"],
)


@parametrize_readers
def test_values_round_trip_with_their_types(round_trip):
    for name, expected in VALUES.items():
        actual = round_trip(expected, name)
        if name in ("arrays", "scalars"):
            assert [(type(item), item.dtype, item.shape, item.tolist()) for item in actual] == [
                (type(item), item.dtype, item.shape, item.tolist()) for item in expected
            ]
        else:
            assert actual == expected
            assert name == "collections" or repr(actual) == repr(expected)
    assert not round_trip(VALUES["observation_space"]["z"]).is_bounded("above")


@parametrize_readers
def test_generator_continues_its_stream(round_trip):
    for generator in (np.random.default_rng(1), np.random.RandomState(1)):
        generator.normal()
        assert round_trip(generator).normal(size=3).tolist() == generator.normal(size=3).tolist()


def test_module_keeps_dtypes_and_tied_parameters():
    module = th.nn.Sequential(th.nn.Linear(2, 2), th.nn.Linear(2, 2)).bfloat16()
    module[1].weight = module[0].weight
    loaded, inputs = reload_value(module), th.ones(2, dtype=th.bfloat16)
    assert loaded[1].weight is loaded[0].weight
    assert loaded(inputs).equal(module(inputs))


@pytest.mark.parametrize("checksums", [True, False])
def test_memory_map_returns_read_only_arrays(checksums, tmp_path):
    with (tmp_path / "tree").open("w+b") as file:
        write_tree(file, "tree", 1, VALUES, checksums=checksums)
        file.seek(0)
        (arrays,) = read_tree(file, "tree", 1, names=["arrays"], memory_map=True).values()
    assert np.array_equal(arrays[0], VALUES["arrays"][0])
    assert not arrays[0].flags.writeable


@pytest.mark.filterwarnings("ignore:.*Maximum iterations")
@pytest.mark.parametrize(
    "regressor",
    [
        ensemble.ExtraTreesRegressor(2),
        ensemble.GradientBoostingRegressor(n_estimators=2, loss="huber"),
        ensemble.HistGradientBoostingRegressor(max_iter=2),
        neighbors.KNeighborsRegressor(p=3),
        neural_network.MLPRegressor(hidden_layer_sizes=2, max_iter=2),
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_regressor_preserves_predictions(regressor):
    features = np.random.default_rng(0).random((50, 3))
    expected = regressor.fit(features, features.sum(axis=1)).predict(features)
    for round_trip in (reload_value, unpickle_value):
        assert np.array_equal(round_trip(regressor, "regressor").predict(features), expected)


@pytest.mark.parametrize("round_trip", [reload_value, unpickle_value])
def test_tree_with_invalid_child_index_is_rejected(round_trip):
    regressor = ensemble.ExtraTreesRegressor(1).fit([[0], [1]], [0, 1])
    regressor.estimators_[0].tree_.children_right[0] = 99
    with pytest.raises(ValueError, match="index that is out of range"):
        round_trip(regressor, "regressor")


def test_pipeline_with_cache_directory_requires_trusted():
    with pytest.raises(UntrustedFileError, match=r"joblib\.Memory"):
        reload_value(pipeline.make_pipeline(linear_model.Ridge(), memory="cache"), "regressor")


def test_sampled_schedule_interpolates_without_advancing_the_original():
    calls = []

    def compute_rate(progress):
        calls.append(progress)
        return 1 / progress if progress < 0.5 else 3 * progress

    schedule = sample_schedule(compute_rate)
    assert not calls
    actual = [schedule(progress) for progress in (1.5, 1, 0.70025, 0.25, 0, -0.1)]
    assert actual == pytest.approx([3, 3, 2.10075, 4, 1000, 1000])


@pytest.fixture(scope="module")
def model():
    return DQN("MlpPolicy", Counter(), policy_kwargs={"net_arch": [2]}, buffer_size=8).learn(4)


def replace_document(file, transform):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, transform(content.decode()) if name == "data" else content)
    result.seek(0)
    return result


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda text: text.replace('"format_version": 2', '"format_version": 99'), "upgrade sb3_qext"),
        (lambda text: text.replace('"net_arch": [2]', '"net_arch": [2000000000]'), "corrupt: `net_arch`"),
        (lambda text: text.replace('"space"', '"unknown"'), "unknown type tag"),
        (lambda text: text[:-1], "not a saved model"),
        (lambda text: "[" * 10**6, "not a saved model"),
        (lambda text: text + " " * 2**22, "the limit for its size"),
    ],
    ids=["newer format", "layer width", "type tag", "truncated", "nested", "compression ratio"],
)
def test_corrupt_model_is_rejected(transform, message, model, monkeypatch):
    monkeypatch.setattr(containers, "MAX_EXPANDED_BYTES", 2**20)
    with pytest.raises(ValueError, match=message):
        DQN.load(replace_document(save_to_memory(model.save), transform))


@pytest.mark.parametrize(
    "content",
    [b"", b"text", b"\x80\x05Nr\xff\xff\xff\x7f.", b"\x80\x05\x96\xff\xff\xff\xff\xff\x00\x00\x00.", pickle.dumps([1])],
    ids=["empty", "text", "memo index", "bytearray length", "list"],
)
def test_corrupt_pickle_is_rejected(content, model):
    with pytest.raises(CorruptFileError, match="not a saved replay buffer"):
        model.load_replay_buffer(io.BytesIO(content))


def test_array_header_larger_than_entry_is_rejected():
    content = save_to_memory(lambda file: write_tree(file, "tree", 1, {"a": np.zeros(10**4)}, checksums=False)).read()
    for corrupt in (content.replace(b"(10000,), }   ", b"(10000000,), }"), content[:40_000]):
        with pytest.raises(CorruptFileError):
            read_tree(io.BytesIO(corrupt), "tree", 1)


def test_file_of_another_kind_is_rejected(model):
    with pytest.raises(CorruptFileError, match="it holds a replay buffer"):
        DQN.load(save_to_memory(model.save_replay_buffer))

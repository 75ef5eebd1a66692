"""Atomic saves, file names, and the statistics and scales that are saved with the weights."""

import gzip
import os
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import C51, DQN, FittedQIteration, load_vec_normalize
from tests.tasks import Counter, flatten_weights, reload_model, save_to_memory

OPTIONS = {"buffer_size": 40, "learning_starts": 8, "batch_size": 4, "policy_kwargs": {"net_arch": [4]}, "seed": 0}


def make_model(env="CartPole-v1", agent=DQN, policy="MlpPolicy", **kwargs):
    return agent(policy, env, **OPTIONS | kwargs)


@pytest.fixture(scope="module")
def model():
    return make_model().learn(16)


@pytest.mark.skipif(sys.platform == "win32", reason="sets RLIMIT_FSIZE")
@pytest.mark.parametrize(
    "get_save",
    [lambda m: m.save, lambda m: m.save_replay_buffer, lambda m: m.policy.save],
    ids=["model", "buffer", "policy"],
)
def test_failed_save_keeps_the_previous_file(get_save, model, tmp_path):
    import resource

    save, path, limits = get_save(model), tmp_path / "file.bin", resource.getrlimit(resource.RLIMIT_FSIZE)
    save(path)
    content = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: content}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("model_lr0.001", "model_lr0.001.zip"),
        ("v1.2", "v1.2.zip"),
        ("model.ZIP", "model.ZIP"),
        ("model.pt", "model.pt"),
        ("~/models/new/modèle 模型", "models/new/modèle 模型.zip"),
        ("directory", "directory.zip"),
        ("x" * 251, "x" * 251 + ".zip"),
    ],
    ids=lambda name: name[:20],
)
def test_file_name_round_trips(name, file_name, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Path("directory").mkdir()
    model.save(name)
    assert [file for file in Path().rglob("*") if file.is_file()] == [Path(file_name)]
    for source in (name, Path(name), file_name):
        assert flatten_weights(DQN.load(source).policy).equal(flatten_weights(model.policy))
    make_model().set_parameters(name)


def test_path_with_suffix_takes_precedence_over_path_without(model, tmp_path):
    (tmp_path / "v1.2").write_bytes(save_to_memory(model.save).read())
    assert DQN.load(tmp_path / "v1.2").num_timesteps == 16
    make_model().save(tmp_path / "v1.2")
    assert DQN.load(tmp_path / "v1.2").num_timesteps == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")
def test_save_keeps_symbolic_link_and_mode(model, tmp_path):
    target, link = tmp_path / "target.zip", tmp_path / "link.zip"
    target.write_bytes(b"previous")
    target.chmod(0o600)
    link.symlink_to(target)
    model.save(link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, DQN.load(target).num_timesteps) == (True, 0o600, 16)


def test_file_objects_round_trip(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        model.save(file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert DQN.load(file).num_timesteps == 16
    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        model.save(file if os.name == "nt" else file.name)
        file.seek(0)
        assert DQN.load(file).num_timesteps == 16
    with (tmp_path / "text").open("w") as file, pytest.raises(TypeError, match="binary mode"):
        model.save(file)


@pytest.mark.parametrize("attribute", ["random_steps", "visit_exponent", "maximizer"])
def test_subclass_attribute_does_not_change_the_agent_family(attribute):
    class CustomDQN(DQN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            setattr(self, attribute, "cem" if attribute == "maximizer" else 10)

    file = save_to_memory(make_model(agent=CustomDQN).save)
    assert type(CustomDQN.load(file)) is CustomDQN
    with pytest.raises(ValueError, match=r"use `DQN\.load`"):
        FittedQIteration.load(file)


def test_space_mismatch_names_custom_objects():
    file, env = save_to_memory(make_model(Counter()).save), Counter()
    env.observation_space = spaces.Box(0, 3000, (1,))
    with pytest.raises(ValueError, match=r'custom_objects=\{"observation_space": env.observation_space\}'):
        DQN.load(file, env)
    assert DQN.load(file, env, custom_objects={"observation_space": env.observation_space}).learn(16)._n_updates == 2
    assert DQN.load(file, env, observation_space=env.observation_space).observation_space == env.observation_space


@pytest.fixture(scope="module")
def normalized_model():
    return make_model(VecNormalize(make_vec_env("CartPole-v1"), clip_obs=3)).learn(16)


def test_raw_observations_are_rejected_after_training_under_vec_normalize(normalized_model, tmp_path):
    normalized_model.save(tmp_path / "model")
    raw_env = gym.make("CartPole-v1")
    for use_raw_env in (
        lambda: DQN.load(tmp_path / "model", raw_env),
        lambda: DQN.load(tmp_path / "model", VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)),
        lambda: reload_model(DQN.load(tmp_path / "model")).set_env(raw_env),
        lambda: normalized_model.set_env(raw_env),
        lambda: make_model().set_parameters(tmp_path / "model"),
    ):
        with pytest.raises(ValueError, match=r"raw observations.*vec_normalize=True"):
            use_raw_env()
    assert reload_model(normalized_model, env=raw_env, vec_normalize=False).learn(16).get_training_normalizer() is None


def test_zip_restores_vec_normalize_statistics(normalized_model):
    observation = np.full((1, 4), 0.1)
    expected = normalized_model.env.normalize_obs(observation)
    wrapped = reload_model(normalized_model, env=gym.make("CartPole-v1"), vec_normalize=True)
    new = reload_model(normalized_model, env=VecNormalize(make_vec_env("CartPole-v1"), clip_obs=3))
    for normalizer in (wrapped.env, new.env, reload_model(normalized_model).get_training_normalizer()):
        assert np.array_equal(normalizer.normalize_obs(observation), expected)
        assert normalizer.ret_rms.var == normalized_model.env.ret_rms.var
    assert round(wrapped.learn(16).env.obs_rms.count) == 2 * 17


def test_loaded_vec_normalize_statistics_are_not_overwritten(normalized_model, tmp_path):
    make_model(VecNormalize(make_vec_env("CartPole-v1"))).learn(8).env.save(tmp_path / "statistics.pkl")
    env = load_vec_normalize(tmp_path / "statistics.pkl", make_vec_env("CartPole-v1"))
    assert round(reload_model(normalized_model, env=env).env.obs_rms.count) == 9


def test_dict_statistics_round_trip():
    env = VecNormalize(make_vec_env(lambda: Counter("dict")), norm_obs_keys=["vector"])
    loaded = reload_model(make_model(env, policy="MultiInputPolicy").learn(4), env=Counter("dict"), vec_normalize=True)
    assert loaded.get_vec_normalize_env().obs_rms["vector"].mean == env.obs_rms["vector"].mean == pytest.approx(2, 1e-3)


def test_raw_rewards_are_rejected_only_for_training():
    trained = make_model(VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)).learn(16)
    loaded = reload_model(trained, env=gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="raw rewards"):
        loaded.learn(16)


def test_set_parameters_rejects_another_fixed_support():
    source = make_model(agent=C51, v_min=-10, v_max=10)
    with pytest.raises(ValueError, match=r"\[-10, 10\].*\[0, 200\]"):
        make_model(agent=C51, v_min=0, v_max=200).set_parameters(source.get_parameters())
    for target in (make_model(agent=C51, seed=1), make_model(agent=C51, v_min=-10, v_max=10, seed=1)):
        target.set_parameters(save_to_memory(source.save))
        assert np.array_equal(target.q_values(np.ones(4)), source.q_values(np.ones(4)))


@pytest.mark.parametrize(
    ("source_options", "target_options", "exact_match"),
    [
        ({"normalize_observations": True}, {}, True),
        ({"normalize_observations": True}, {}, False),
        ({}, {"normalize_observations": True}, False),
        ({"normalize_rewards": True}, {}, False),
    ],
)
def test_set_parameters_rejects_mismatched_scale_buffers(source_options, target_options, exact_match):
    source, target = make_model(**source_options), make_model(seed=1, **target_options)
    before = flatten_weights(target.policy)
    with pytest.raises((ValueError, RuntimeError), match="normalize"):
        target.set_parameters(source.get_parameters(), exact_match)
    assert flatten_weights(target.policy).equal(before)

"""``eval``, ``export``, ``resume`` and ``reference`` run no code from another user's run without ``--trusted``.

Each payload only creates the file ``marker`` in the test's temporary directory.
"""

import base64
import json
import os
import pickle
import shutil
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.config.allowlist import find_unsafe_settings
from sb3_qext.experiments.storage.signatures import KEY_FILE_VARIABLE
from tests.experiments.helpers import TOY_ENV_OVERRIDE, compose_settings, read_record, train

RELEASED_RUN = Path(__file__).parents[1] / "fixtures/format_1/run"
PAYLOAD_MODULE = "import pathlib\npathlib.Path({marker!r}).touch()\nfrom gymnasium.envs.classic_control import *"
SHORT_RUN = ["total_timesteps=4", "eval.final_episodes=1", "eval.episodes=1"]


class MarkerPayload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.fixture
def marker(tmp_path):
    yield tmp_path / "marker"
    sys.modules.pop("payload", None)


@pytest.fixture
def unsigned_run(marker):
    """Another user's run, with the module ``payload`` inside it, beside it and in the working directory."""
    run = shutil.copytree(RELEASED_RUN, Path("received/run"))
    for directory in (run, run.parent, Path()):
        (directory / "payload.py").write_text(PAYLOAD_MODULE.format(marker=str(marker)))
    update_record(run, launch_dir=str(run.absolute()))
    return run


def update_record(run, **changes):
    (run / "run.json").write_text(json.dumps(read_record(run) | changes))


def update_config(run, key, value):
    config = yaml.safe_load((run / "config.yaml").read_text())
    group, name = key.split(".")
    config[group][name] = value
    if key == "env._target_":
        config["env"]["id"] = None
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def add_pickle_to_zip(file, payload):
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    serialized = {":type:": "object", ":serialized:": base64.b64encode(pickle.dumps(payload)).decode()}
    entries["data"] = json.dumps(json.loads(entries["data"]) | {"extra": serialized})
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("algo._target_", "payload.Agent"),
        ("algo._target_", "sb3_qext.files.os.mkdir"),
        ("env._target_", "payload.CartPoleEnv"),
        ("env.id", "payload:CartPole-v1"),
        ("env.wrappers", ["payload.Wrapper"]),
        ("env.wrappers", [{"_target_": "gymnasium.wrappers.RecordVideo", "video_folder": "marker"}]),
        ("env.wrappers", [{"_target_": "gymnasium.wrappers.TransformReward", "func": {"_target_": "payload.f"}}]),
        ("env.kwargs", {"render_mode": [{"_target_": "os.mkdir", "_args_": ["marker"]}]}),
        ("env.normalize_kwargs", {"gamma": {"_target_": "payload.f"}}),
        ("eval.env_kwargs", {"render_mode": {"_target_": "payload.f"}}),
        ("recipe.policy", {"_target_": "hydra.utils.get_class", "path": "payload.Policy"}),
        ("recipe.policy", {"_target_": "hydra.utils.get_class", "_args_": ["payload.Policy"]}),
        ("recipe.policy_kwargs", {"optimizer_class": "payload.Optimizer"}),
        ("recipe.policy_kwargs", {"features_extractor_class": "payload"}),
        ("recipe.gamma", "${oc.decode:'${oc.env:HOME}'}"),
        ("recipe.tensorboard_log", "marker"),
    ],
    ids=str,
)
def test_untrusted_config_rejects_import_paths(unsigned_run, marker, key, value):
    update_config(unsigned_run, key, value)
    update_record(unsigned_run, status="interrupted")
    commands = [["eval"], ["resume"]] + [["export"]] * key.startswith("algo")
    for name, *arguments in commands + [["reference", "random"]] * key.startswith(("env", "eval")):
        with pytest.raises(SystemExit, match=rf"{key}.* add --trusted"):
            run_command([name, str(unsigned_run), *arguments])
    assert not marker.exists()


def test_trusted_flag_imports_module_of_unsigned_run(unsigned_run, marker, capsys):
    update_config(unsigned_run, "env.id", "payload:CartPole-v1")
    run_command(["eval", str(unsigned_run), "--trusted"])
    assert marker.exists()
    assert capsys.readouterr().out.startswith("Mean return: 9.00")


def test_allowlisted_unsigned_run_is_evaluated_without_extending_import_path(unsigned_run, capsys):
    original_path = list(sys.path)
    run_command(["eval", str(unsigned_run)])
    assert capsys.readouterr().out.startswith("Mean return: 9.00")
    assert sys.path == original_path


def test_override_replaces_unsafe_setting_of_unsigned_run(unsigned_run, marker):
    update_config(unsigned_run, "env.id", "payload:CartPole-v1")
    run_command(["eval", str(unsigned_run), "env.id=CartPole-v1"])
    assert not marker.exists()


def test_untrusted_record_cannot_read_environment_variables(unsigned_run):
    update_config(unsigned_run, "env.kwargs", {"render_mode": "<redacted>"})
    update_record(unsigned_run, secret_variables={"env.kwargs.render_mode": "HOME"})
    with pytest.raises(SystemExit, match="from the variable 'HOME'"):
        run_command(["eval", str(unsigned_run)])


@pytest.mark.parametrize("command", ["eval", "export"])
@pytest.mark.parametrize("file_name", ["model.zip", "vecnormalize.pkl"])
def test_untrusted_pickle_is_not_executed(unsigned_run, marker, command, file_name):
    if file_name == "model.zip":
        add_pickle_to_zip(unsigned_run / file_name, MarkerPayload(marker))
    else:
        (unsigned_run / file_name).write_bytes(pickle.dumps(MarkerPayload(marker)))
    with pytest.raises(SystemExit, match=r"(?s)mkdir.*--trusted"):
        run_command([command, str(unsigned_run)])
    assert not marker.exists()


def test_resume_does_not_write_through_untrusted_symlinks(unsigned_run, marker):
    update_record(unsigned_run, status="interrupted")
    (unsigned_run / "traceback.txt").symlink_to(marker)
    with pytest.raises(SystemExit, match=r"traceback\.txt is a symbolic link"):
        run_command(["resume", str(unsigned_run)])


def test_modified_baseline_model_in_signed_run_is_not_unpickled(marker):
    run_command(["train", "algo=sb3_dqn", "env=gym", TOY_ENV_OVERRIDE, *SHORT_RUN, "output_dir=out"])
    add_pickle_to_zip(Path("out/model.zip"), MarkerPayload(marker))
    run_command(["eval", "out"])
    assert not marker.exists()


def test_signature_is_valid_after_move_and_rejects_edits_and_other_keys(monkeypatch, tmp_path):
    train(TOY_ENV_OVERRIDE, *SHORT_RUN)
    run = Path("out").rename("moved")
    run_command(["eval", "moved"])
    original_record, original_config = read_record(run), (run / "config.yaml").read_bytes()

    update_record(run, launch_dir=str(run.absolute()))
    with pytest.raises(SystemExit, match="no signature of yours"):
        run_command(["eval", "moved"])
    update_record(run, **original_record)
    update_config(run, "env.kwargs", {"length": 2})
    with pytest.raises(SystemExit, match="no signature of yours"):
        run_command(["eval", "moved"])
    (run / "config.yaml").write_bytes(original_config)
    (tmp_path / "other.key").write_bytes(bytes(32))
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "other.key"))
    with pytest.raises(SystemExit, match=r"env\._target_='toy_envs\.Toy'.* no signature of yours"):
        run_command(["eval", "moved"])


def test_unwritable_key_file_warns_and_training_finishes(monkeypatch):
    monkeypatch.setenv(KEY_FILE_VARIABLE, "toy_envs.py/signing.key")
    with pytest.warns(UserWarning, match="Cannot create the signing key"):
        assert read_record(train(TOY_ENV_OVERRIDE, *SHORT_RUN))["status"] == "finished"


def test_allowlist_covers_packaged_configs():
    # The other algos only change options of these.
    algos = ["dqn", "naf", "tabular", "fitted_q", "ppo", "recurrent_ppo", "sac"]
    overrides = [f"algo={name}" for name in algos]
    overrides += [f"env={name}" for name in ("atari", "atari100k", "baird", "minatar", "maximization_bias")]
    overrides += [f"recipe={name}" for name in ("nature_dqn", "rainbow", "drq")]
    for override in overrides:
        assert find_unsafe_settings(asdict(compose_settings(override))) == {}, override

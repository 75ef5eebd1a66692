"""Uploads and downloads of model artifacts, with W&B's real client and a fake server."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import wandb

from sb3_qext import DQN, WandbLoggingCallback
from sb3_qext.experiments.cli import run_command
from sb3_qext.wandb_artifacts import ArtifactError, download_artifact, download_model, is_artifact_reference
from tests.checkpoints.helpers import make_small_dqn
from tests.experiments.fake_wandb_server import start_server  # noqa: F401
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_record, train


def test_callback_logs_one_model_version_per_learn(server):
    callback, model = WandbLoggingCallback("mine", log_model=True), make_small_dqn()
    model.learn(4, callback)
    first_reference = callback.model_reference
    model.learn(40, callback, reset_num_timesteps=False)
    name = f"wandb-artifact://team/mine/model-{callback.run_id}"
    assert (first_reference, callback.model_reference) == (f"{name}:v0", f"{name}:v1")
    assert DQN.load(first_reference).num_timesteps == 4
    latest = DQN.load(Path(name))
    torch.testing.assert_close(latest.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


def test_eval_and_load_accept_artifact_of_run(server, capsys):
    run = train(TOY_ENV_OVERRIDE, "wandb.log_model=true", "env.normalize=true", "total_timesteps=24")
    reference = re.search(r"Model of out: (\S+)", capsys.readouterr().out)[1]
    final_return = read_record(run)["results"]["final_return"]
    shutil.rmtree(run)
    run_command(["eval", reference])
    assert f"Mean return: {final_return:.2f}" in capsys.readouterr().out
    assert DQN.load(reference).num_timesteps == 24
    with pytest.raises(SystemExit, match="not found"):
        run_command(["eval", "wandb-artifact://team/sb3-qext/missing"])


def test_failed_upload_does_not_raise(server, capfd):
    server.artifacts.rejects_uploads = True
    callback = WandbLoggingCallback(log_model=True)
    make_small_dqn().learn(4, callback)
    assert callback.model_reference is None
    assert re.search("model artifact is missing.*storage quota exceeded", capfd.readouterr().err)


def test_download_selects_file_and_rejects_invalid_artifacts(server):
    for name in ("a.zip", "b.zip"):
        Path(name).write_text(name)
    with wandb.init(project="mine") as run:
        for name, file_names in {"single": ["a.zip"], "pair": ["a.zip", "b.zip"], "linked": ["a.zip"]}.items():
            artifact = wandb.Artifact(name, type="model")
            for file_name in file_names:
                artifact.add_file(file_name)
            if name == "linked":
                artifact.add_reference(Path("b.zip").absolute().as_uri())
            run.log_artifact(artifact).wait()
    prefix = "wandb-artifact://team/mine"
    assert download_model(f"{prefix}/single:v0").read_text() == "a.zip"
    assert download_model(f"{prefix}/pair:v0/b.zip").read_text() == "b.zip"
    assert sorted(file.name for file in download_artifact(f"{prefix}/pair").iterdir()) == ["a.zip", "b.zip"]
    for suffix, message in {
        "/pair:v0": "no file 'model.zip'.*a.zip, b.zip",
        "/missing:latest": "team/mine/missing:latest failed.*not found",
        "/linked": "links 'b.zip' to an external location",
        "": "ENTITY/PROJECT/NAME:ALIAS",
    }.items():
        with pytest.raises(ArtifactError, match=message):
            download_model(prefix + suffix)

    server.artifacts.versions.append(server.artifacts.versions[0] | {"artifactCollectionName": "escaping"})
    manifest = json.loads(server.artifacts.files["/storage/0/manifest"])
    manifest["contents"] = {"../../escaped.zip": manifest["contents"]["a.zip"]}
    server.artifacts.files["/storage/3/manifest"] = json.dumps(manifest).encode()
    with pytest.raises(ArtifactError):
        download_model(f"{prefix}/escaping")
    assert not Path("escaped.zip").exists()


@pytest.mark.parametrize(
    ("path", "expected"),
    [("wandb-artifact://a/b/c", True), (Path("wandb-artifact://a"), True), ("a.zip", False), (b"", False)],
)
def test_is_artifact_reference(path, expected):
    assert is_artifact_reference(path) == expected

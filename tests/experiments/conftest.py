import os
import shutil
import sys
from pathlib import Path

import pytest
import wandb

from sb3_qext.experiments.storage.signatures import KEY_FILE_VARIABLE
from tests.experiments.hydra_caches import install_hydra_caches


@pytest.fixture(autouse=True)
def hydra_caches():
    with pytest.MonkeyPatch.context() as patch:
        install_hydra_caches(patch)
        yield patch


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A user's working directory that contains their envs, with W&B disabled and logged out."""
    shutil.copy(Path(__file__).with_name("toy_envs.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", KEY_FILE_VARIABLE):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    yield
    wandb.teardown()

"""Installs the package as users do, and runs it outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.experiments.helpers import TINY_RUN_OVERRIDES, list_runs, read_record

ROOT = Path(__file__).parents[2]
UV = find_uv_bin()


def run_process(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"WANDB_MODE": "disabled"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files that git tracks, with uncommitted changes, in a separate repository."""
    directory = tmp_path_factory.mktemp("clone")
    for name in run_process("git", "ls-files", cwd=ROOT).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "Copy"]):
        run_process("git", *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_process(UV, "build", "--wheel", "--out-dir", directory, clone, cwd=directory)
    (path,) = directory.glob("*.whl")
    return path


def test_wheel_contains_exactly_tracked_package_files(clone, wheel):
    tracked = run_process("git", "ls-files", "sb3_qext", "conf", cwd=clone).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packaged == {f"sb3_qext/{name}" if name.startswith("conf/") else name for name in tracked}
    assert "sb3_qext/py.typed" in packaged


def install_with_pip(venv, requirement):
    run_process(sys.executable, "-m", "venv", venv, cwd=venv.parent)
    # Copying torch would take minutes, so the dependencies come from this environment. Its editable install does not:
    # that is a .pth file, which is not processed.
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "main.pth").write_text(sysconfig.get_path("purelib"))
    pip_install = [venv / "bin/python", "-m", "pip", "install"]
    run_process(*pip_install, "--no-deps", "--ignore-installed", requirement, cwd=venv.parent)
    run_process(*pip_install, "--no-index", "sb3-qext", cwd=venv.parent)


def install_with_uv(venv, requirement):
    run_process(UV, "venv", "--python", sys.executable, venv, cwd=venv.parent)
    run_process(UV, "pip", "install", "--python", venv, requirement, cwd=venv.parent)


@pytest.mark.parametrize("extra", ["atari", "minari", "onnx"])
def test_unavailable_extra_names_its_python_version(extra, wheel, tmp_path):
    command = [UV, "pip", "compile", "--python-version", "3.15", "-"]
    result = subprocess.run(command, input=f"{wheel}[{extra}]", cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert "requires.python.3.14" in result.stderr


@pytest.mark.parametrize("install", [install_with_pip, install_with_uv])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_sweep_and_report(source, install, clone, wheel, tmp_path):
    venv, working_directory = tmp_path / "venv", tmp_path / "working_directory"
    working_directory.mkdir()
    install(venv, wheel if source == "wheel" else f"git+{clone.as_uri()}")
    python, command = venv / "bin/python", venv / "bin/sb3-qext"
    origin = run_process(python, "-c", "import sb3_qext.conf; print(sb3_qext.conf.__file__)", cwd=working_directory)
    assert Path(origin.strip()).is_relative_to(venv)

    sweep = ["env.id=CartPole-v1", "algo=dqn,rainbow", "hydra.launcher.n_jobs=1", "output_dir=out"]
    run_process(command, "train", "-m", *TINY_RUN_OVERRIDES, *sweep, cwd=working_directory)
    assert [read_record(run)["status"] for run in list_runs(working_directory / "out")] == ["finished"] * 2
    run_process(command, "report", "out", cwd=working_directory)
    assert "rainbow" in (working_directory / "out/report.html").read_text(encoding="utf-8")

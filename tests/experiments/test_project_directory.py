"""Commands import a run's modules from the project that now contains the run."""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.config.project_directory import find_project_directory
from tests.experiments.helpers import train

ENV_SOURCE = """
from toy_envs import Toy

class Env(Toy):
    def step(self, action):
        return self.make_observation(), {reward}, True, False, {{}}
"""


def test_eval_imports_module_from_copied_project(tmp_path, capsys):
    sys.path.append(str(tmp_path))
    original_path = list(sys.path)
    Path("old").mkdir()
    Path("old/copied_env.py").write_text(ENV_SOURCE.format(reward=1))
    with chdir("old"):
        train("env._target_=copied_env.Env", "total_timesteps=4", output_dir="runs/a")
    shutil.copytree("old", "new", ignore=shutil.ignore_patterns("__pycache__"))
    Path("new/copied_env.py").write_text(ENV_SOURCE.format(reward=7))
    with pytest.raises(SystemExit, match=r"would now be imported from .*new\. .* or add --trusted"):
        run_command(["eval", "new/runs/a"])
    cases = [("new", ["runs/a"], 7), (".", ["new/runs/a", "--trusted"], 7), ("new", ["../old/runs/a"], 1)]
    for directory, arguments, expected in cases:
        del sys.modules["copied_env"]
        sys.path[:] = original_path
        with chdir(directory):
            run_command(["eval", *arguments])
        assert capsys.readouterr().out.splitlines()[-1].startswith(f"Mean return: {expected}.00")


@pytest.mark.parametrize(
    ("value", "file"),
    [("my.Env", "my.py"), ("my:Env-v0", "my/__init__.py"), ("my.envs.Env", "my/envs.py"), ("log.npz", "log.npz")],
)
def test_project_lookup_prefers_working_directory_to_launch_directory(value, file, tmp_path):
    # The parent of the run directory contains `my`, which is a project and not a package.
    old, new = tmp_path / "my", tmp_path / "new"
    for directory in (old, new):
        (directory / file).parent.mkdir(parents=True)
        (directory / file).touch()
    arguments = (tmp_path / "scratch/run", {"env": {"id": value}}, str(old))
    assert find_project_directory(*arguments) == old
    with chdir(new):
        assert find_project_directory(*arguments) == new

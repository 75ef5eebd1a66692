import importlib
import sys
from pathlib import Path

import pytest

from sb3_qext.experiments.config.code_hashes import compute_code_hashes
from sb3_qext.experiments.storage.run_directory import RunDirectory, list_changed_modules
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, resume, train

SOURCES = {
    "lab/__init__.py": "import gymnasium\ngymnasium.register('Maze-v0', 'lab.maze:Maze')",
    "lab/maze.py": "from .rewards import GOAL\nimport numpy",
    "lab/rewards.py": "GOAL = 1",
    "lab/unused.py": "",
    "methods.py": "def build():\n    from lab_helpers import scale",
    "lab_helpers.py": "raise RuntimeError('must not be imported')",
    "networks.py": "",
}
CONFIG = {
    "algo": {"_target_": "methods.Agent"},
    "recipe": {"policy_kwargs": {"features_extractor_class": "networks.Net", "activation_fn": "torch.nn.Tanh"}},
    "env": {"id": "lab:Maze-v0", "wrappers": ["gymnasium.wrappers.ClipAction"]},
}


def append_line(file_name, line):
    Path(file_name).write_text(f"{Path(file_name).read_text()}\n{line}\n")


def test_hashes_cover_transitive_user_imports_and_ignore_comments(tmp_path):
    Path("lab").mkdir()
    for name, source in SOURCES.items():
        Path(name).write_text(source)
    sys.path.append(str(tmp_path))
    importlib.invalidate_caches()
    original = compute_code_hashes(CONFIG)
    assert list(original) == ["lab", "lab.maze", "lab.rewards", "lab_helpers", "methods", "networks"]
    append_line("methods.py", "# A comment.")
    append_line("lab/rewards.py", "GOAL = 2")
    assert [name for name, digest in compute_code_hashes(CONFIG).items() if digest != original[name]] == ["lab.rewards"]


@pytest.fixture
def reimported_toy_envs(monkeypatch):
    """Another test's copy of the module may still be imported."""
    monkeypatch.delitem(sys.modules, "toy_envs", raising=False)


def test_added_seed_records_changed_code_and_warns(reimported_toy_envs, capsys):
    train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "total_timesteps=4")
    append_line("toy_envs.py", "GOAL = 2")
    sweep = train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "total_timesteps=4", "seed=0,1")
    assert "The code of toy_envs has changed" in capsys.readouterr().err
    assert list_changed_modules(*(RunDirectory(run).read_record() for run in list_runs(sweep))) == ["toy_envs"]


def test_run_resumed_after_edit_records_both_hashes(reimported_toy_envs, capsys):
    Path("fail").touch()
    with pytest.raises(SystemExit, match="ConnectionError"):
        train(TOY_ENV_OVERRIDE, "env.kwargs.event=fail_if_file_exists", "total_timesteps=32")
    Path("fail").unlink()
    original = read_record(Path("out"))["code_hashes"]["toy_envs"]
    append_line("toy_envs.py", "GOAL = 2")
    resume("out")
    edited = compute_code_hashes({"env": {"_target_": "toy_envs.Toy"}})["toy_envs"]
    assert read_record(Path("out"))["code_hashes"] == {"toy_envs": f"{original}+{edited}"}
    assert "toy_envs was edited" in capsys.readouterr().err

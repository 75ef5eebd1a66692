"""Run directories in format 1 are converted as they are read."""

import shutil
from pathlib import Path

import pytest
import yaml

from sb3_qext.experiments.storage.migration import migrate_config
from sb3_qext.experiments.storage.run_directory import RunDirectory
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_record, train

RELEASED_RUN = Path(__file__).parents[1] / "fixtures/format_1/run"


def test_format_1_config_gets_old_defaults_and_keeps_its_version():
    directory = RunDirectory(shutil.copytree(RELEASED_RUN, Path("run")))
    directory.update_record(status="interrupted")
    config = directory.read_config()
    assert (config["recipe"]["normalize_rewards"], config["recipe"]["noise_interval"]) == (False, 1)
    assert config["checkpoint"] == {"every": None, "save_env": True}
    assert directory.config_file.read_bytes() == (RELEASED_RUN / "config.yaml").read_bytes()


@pytest.mark.parametrize(
    ("target", "expected"),
    [("sb3_qext.NAF", {"normalize_rewards": False}), ("sb3_qext.TabularQLearning", {}), ("stable_baselines3.DQN", {})],
)
def test_migration_adds_only_arguments_of_agent_class(target, expected):
    assert migrate_config({"algo": {"_target_": target}, "recipe": {}}, 1)["recipe"] == expected


def test_repeated_command_matches_its_format_1_run(capsys):
    overrides = [TOY_ENV_OVERRIDE, "recipe=sb3", "total_timesteps=1"]
    directory = RunDirectory(train(*overrides))
    config = directory.read_config()
    for name in ("normalize_rewards", "noise_interval", "noise_sigma", "epsilon_greedy"):
        del config["recipe"][name]
    directory.config_file.write_text(yaml.safe_dump(config))
    directory.update_record(format_version=1)
    assert read_record(train(*overrides))["format_version"] == 1
    assert "has already finished" in capsys.readouterr().out

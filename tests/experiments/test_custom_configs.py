"""A user's configs, env ids, wrappers and networks in the working directory."""

import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from sb3_qext import DQN
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.run import training
from tests.experiments.helpers import TINY_RUN_OVERRIDES, TOY_ENV_OVERRIDE, list_choices, list_runs, read_record, train

FILES = {
    "my_networks.py": """
from stable_baselines3.common.torch_layers import FlattenExtractor

class Halved(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations) / 2
""",
    "configs/env/my_toy.yaml": """
# @package _global_
env:
  id: toy_envs:Toy-v0
  kwargs: {length: 3}
  wrappers: [{_target_: toy_envs.RewardBonusWrapper, amount: 100}]
""",
    "configs/recipe/my_recipe.yaml": """
defaults: [classic_control, _self_]
gamma: 0.5
policy_kwargs:
  features_extractor_class: {_target_: hydra.utils.get_class, path: my_networks.Halved}
""",
    "configs/algo/my_algo.yaml": """
defaults: [double_dqn, _self_]
dueling: true
""",
    "configs/experiment/my_study.yaml": """
# @package _global_
defaults:
  - override /env: my_toy
  - override /recipe: my_recipe
  - override /hydra/launcher: basic
hydra:
  mode: MULTIRUN
  sweeper:
    params: {algo: "dqn,my_algo"}
""",
}
SMALL_OVERRIDES = [override for override in TINY_RUN_OVERRIDES if override != "env=gym"]


@pytest.fixture(autouse=True)
def write_custom_files(project_directory):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.lstrip())
    yield
    sys.modules.pop("my_networks", None)


def test_custom_configs_define_sweep(monkeypatch):
    monkeypatch.setattr(training, "train_job", train_job := Mock(wraps=training.train_job))
    run_command(
        [
            "train",
            "--config-dir",
            "configs",
            "experiment=my_study",
            *SMALL_OVERRIDES,
            "total_timesteps=4",
            "output_dir=out",
        ]
    )
    assert train_job.call_count == 2, "the experiment's in-process launcher was not used"
    dqn_run, custom_run = list_runs(Path("out"))
    assert 300 <= read_record(dqn_run)["results"]["final_return"] <= 303
    model = DQN.load(custom_run / "model.zip")
    assert (model.double, model.dueling, model.gamma, model.layer_norm) == (True, True, 0.5, True)
    assert type(model.q_net.features_extractor).__name__ == "Halved"


def test_help_lists_custom_and_packaged_configs(capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(["train", "--config-dir", "configs", "--help"])
    assert not exit_info.value.code
    lines = capsys.readouterr().out.splitlines()
    for group, custom in {"algo": "my_algo", "env": "my_toy", "recipe": "my_recipe", "experiment": "my_study"}.items():
        assert f"{group}: {', '.join(sorted([*list_choices(group), custom]))}" in lines


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"env": {"n_env": 2}}, "n_env"),
        ({"env": {"n_envs": "two"}}, "env.n_envs"),
        ({"env": {"wrappers": "toy_envs.RewardBonusWrapper"}}, "wrappers"),
        ({"total_timestep": 5}, "total_timestep"),
        ({"seed": 1.5}, "seed"),
        ({"recipe": {"gamma": "high"}}, "`gamma` must be"),
        ({"algo": {"double": "no"}}, "`double` must be"),
        ({"algo": {"_target_": "my_networks.Nothing"}}, "my_networks.Nothing"),
    ],
    ids=str,
)
def test_invalid_key_or_type_in_custom_config_is_reported(content, expected, capsys):
    Path("configs/experiment/wrong.yaml").write_text("# @package _global_\n" + yaml.safe_dump(content))
    with pytest.raises(SystemExit) as error:
        run_command(["train", "--config-dir", "configs", "experiment=wrong", "output_dir=out"])
    message = f"{error.value} {capsys.readouterr().err}"
    assert expected in message
    assert "Traceback" not in message
    assert not Path("out").exists()


def test_invalid_override_type_is_reported(capsys):
    with pytest.raises(SystemExit):
        train(TOY_ENV_OVERRIDE, "eval.episodes=many")
    assert "eval.episodes" in capsys.readouterr().err

"""Overrides that apply to only some algos of a sweep, and the directory names that show them."""

import pytest
import yaml

from sb3_qext import DQN
from sb3_qext.experiments.config.sweep_jobs import add_distinguishing_settings
from sb3_qext.experiments.storage.run_directory import RunRecord
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, train


class SoftmaxDQN(DQN):
    def __init__(self, *args, temperature=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = temperature


def train_sweep(*overrides):
    """Return each run's constructor arguments, by directory name."""
    runs = list_runs(train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "total_timesteps=2", "eval.episodes=0", *overrides))
    configs = {run.name: yaml.safe_load((run / "config.yaml").read_text()) for run in runs}
    return {name: config["recipe"] | config["algo"] for name, config in configs.items()}


def test_recipe_n_steps_applies_only_to_algos_with_n_step_returns():
    arguments = train_sweep("algo=dqn,rainbow,rainbow_no_n_step", "recipe.n_steps=5,7")
    assert {name: values["n_steps"] for name, values in arguments.items()} == {
        "0-dqn-gym-seed0": 1,
        "1-rainbow-gym-n_steps=5-seed0": 5,
        "2-rainbow-gym-n_steps=7-seed0": 7,
        "3-rainbow_no_n_step-gym-seed0": 1,
    }


def test_override_of_defining_option_warns(capsys):
    train_sweep("algo=dqn_no_target,rainbow_no_n_step", "algo.n_steps=5", "recipe.target_update_interval=9")
    warnings = capsys.readouterr().err
    assert "algo.n_steps replaces the value that defines rainbow_no_n_step" in warnings
    assert "recipe.target_update_interval replaces the value that defines dqn_no_target" in warnings


def test_per_algo_sweep_of_custom_argument_skips_other_algo(tmp_path):
    (tmp_path / "configs/algo").mkdir(parents=True)
    algo_file = f"defaults: [dqn, _self_]\n_target_: {__name__}.SoftmaxDQN\ntemperature: 1.0"
    (tmp_path / "configs/algo/softmax.yaml").write_text(algo_file)
    overrides = ["per_algo.softmax.temperature=0.1,2", "per_algo.double_dqn.policy_kwargs.net_arch=[3]"]
    arguments = train_sweep("--config-dir", "configs", "algo=double_dqn,softmax", *overrides)
    assert {name: (values.get("temperature"), values["policy_kwargs"]) for name, values in arguments.items()} == {
        "0-double_dqn-gym-seed0": (None, {"net_arch": [3]}),
        "1-softmax-gym-temperature=0.1-seed0": (0.1, {"net_arch": [8]}),
        "2-softmax-gym-temperature=2-seed0": (2, {"net_arch": [8]}),
    }
    assert "algo.temperature=2" in read_record(tmp_path / "out/2-softmax-gym-temperature=2-seed0")["overrides"]


@pytest.mark.parametrize(
    ("overrides", "task", "expected_label"),
    [
        (["recipe.gamma=0.99", "total_timesteps=5"], "CartPole-v1", ""),
        (["recipe.gamma=0.9", "total_timesteps=5"], "CartPole-v1", "gamma=0.9-"),
        (["recipe.gamma=0.99", "total_timesteps=5"], "my:ALE/Pong-v5", "my_ALE_Pong-v5-"),
        (["env.kwargs.file='../a b'", "recipe.net_arch=[8,8]"], "CartPole-v1", "file=.._a_b-net_arch=8_8-"),
        (["env.n_envs=2", "eval.n_envs=3"], "CartPole-v1", "env.n_envs=2-eval.n_envs=3-"),
        ([f"env.kwargs.note={'x' * 300}"], "CartPole-v1", f"note={'x' * 55}-"),
    ],
)
def test_directory_name_shows_differing_settings(overrides, task, expected_label):
    record = RunRecord("dqn", overrides, task, 0)
    others = [RunRecord("dqn", ["recipe.gamma=0.99", "total_timesteps=5"], "CartPole-v1", 1)]
    others.append(RunRecord("ppo", [], "CartPole-v1", 0))
    name = add_distinguishing_settings("0-dqn-gym-seed0", record, [record, *others])
    assert name == f"0-dqn-gym-{expected_label}seed0"

"""SB3's and sb3-contrib's agents, run through the same commands as the packaged ones."""

import inspect
import re
from pathlib import Path

import pytest
import yaml
from hydra.utils import get_class

from sb3_qext.experiments.cli import run_command
from tests.experiments.helpers import (
    IN_PROCESS_OVERRIDES,
    TOY_ENV_OVERRIDE,
    list_runs,
    read_outcome,
    read_progress,
    read_record,
    resume,
)

SHORT_RUN = ["env=gym", "total_timesteps=40", "eval.every=16", "eval.episodes=2", "eval.final_episodes=3"]
ON_POLICY_OVERRIDES = ["recipe.n_steps=16", "recipe.batch_size=16", "recipe.n_epochs=1"]
OFF_POLICY_OVERRIDES = ["recipe.learning_starts=36", "recipe.batch_size=4", "recipe.buffer_size=50"]
CONTINUOUS = "env._target_=toy_envs.ContinuousToyEnv"


def train_baseline(*overrides, output_dir="out"):
    run_command(["train", *SHORT_RUN, f"output_dir={output_dir}", *overrides])
    return Path(output_dir).absolute()


def read_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("algo", "target", "env", "arguments"),
    [
        ("sb3_dqn", "stable_baselines3.DQN", TOY_ENV_OVERRIDE, OFF_POLICY_OVERRIDES),
        ("ppo", "stable_baselines3.PPO", TOY_ENV_OVERRIDE, ON_POLICY_OVERRIDES),
        ("maskable_ppo", "sb3_contrib.MaskablePPO", "env._target_=toy_envs.LastActionLegalEnv", ON_POLICY_OVERRIDES),
        ("recurrent_ppo", "sb3_contrib.RecurrentPPO", TOY_ENV_OVERRIDE, ON_POLICY_OVERRIDES),
        ("sac", "stable_baselines3.SAC", CONTINUOUS, OFF_POLICY_OVERRIDES),
        ("td3", "stable_baselines3.TD3", CONTINUOUS, OFF_POLICY_OVERRIDES),
    ],
)
def test_baseline_keeps_class_defaults_and_eval_reproduces_its_return(algo, target, env, arguments, capsys):
    run = train_baseline(f"algo={algo}", env, *arguments, "eval.n_envs=2")
    record, config, agent_class = read_record(run), read_config(run), get_class(target)
    assert config["algo"] == {"_target_": target}
    assert [f"recipe.{name}={value}" for name, value in config["recipe"].items()] == arguments
    model, parameters = agent_class.load(run / "model.zip"), inspect.signature(agent_class).parameters
    assert (model.gamma, model.learning_rate) == (parameters["gamma"].default, parameters["learning_rate"].default)
    assert model._n_updates > 0
    assert (record["is_baseline"], record["results"]["timesteps"]) == (True, 40)
    evaluations = read_progress(run).dropna(subset="eval/mean_reward")
    assert list(evaluations.index) == [0, 16, 32, 40]
    assert evaluations["time/train_seconds"].is_monotonic_increasing
    if algo == "maskable_ppo":
        assert set(evaluations["eval/mean_reward"]) == {record["results"]["final_return"]} == {1}

    # A model without a signature is rebuilt from the config, instead of being unpickled.
    (run / "model.zip").write_bytes((run / "model.zip").read_bytes() + b"\0")
    capsys.readouterr()
    run_command(["eval", "out"])
    assert capsys.readouterr().out.startswith(f"Mean return: {record['results']['final_return']:.2f} ")


def test_on_policy_baseline_updates_on_rollout_that_ends_at_total_timesteps():
    run = train_baseline("algo=ppo", TOY_ENV_OVERRIDE, *ON_POLICY_OVERRIDES, "total_timesteps=32")
    assert read_progress(run)["train/n_updates"].iloc[-1] == 2


def test_packaged_recipe_does_not_apply_to_baselines_in_sweep():
    overrides = ["recipe=textbook,minatar", "recipe.policy_kwargs.net_arch=[4]", "total_timesteps=2"]
    with pytest.warns(UserWarning, match="PPO will make no update"):
        ppo_run, *dqn_runs = list_runs(
            train_baseline(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "algo=ppo,dqn", *overrides)
        )
    assert read_config(ppo_run)["recipe"] == {"policy_kwargs": {"net_arch": [4]}}
    assert not any(override.startswith("recipe=") for override in read_record(ppo_run)["overrides"])
    assert [read_config(run)["recipe"]["batch_size"] for run in dqn_runs] == [64, 32]


def test_custom_recipe_file_applies_to_baseline():
    Path("configs/recipe").mkdir(parents=True)
    Path("configs/recipe/tuned.yaml").write_text("gamma: 0.5")
    run = train_baseline(
        "--config-dir", "configs", "algo=sb3_dqn", "recipe=tuned", TOY_ENV_OVERRIDE, "total_timesteps=4"
    )
    assert read_config(run)["recipe"] == {"gamma": 0.5}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo=ppo", "recipe=textbook"], "ppo keeps the defaults of its own class"),
        (["algo=maskable_ppo"], "MaskablePPO needs an env with an `action_masks` method"),
        (["algo=sac"], "only supports"),
    ],
)
def test_invalid_baseline_settings_are_rejected(overrides, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        train_baseline(TOY_ENV_OVERRIDE, *overrides)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "algo", [["algo=ppo", *ON_POLICY_OVERRIDES], ["algo=sb3_dqn", *OFF_POLICY_OVERRIDES]], ids=["ppo", "sb3_dqn"]
)
def test_unfinished_baseline_restarts_and_matches_uninterrupted_run(algo):
    overrides = [*algo, TOY_ENV_OVERRIDE, "env.kwargs.event=fail_if_file_exists"]
    expected = read_outcome(train_baseline(*overrides, output_dir="uninterrupted"))
    Path("fail").touch()
    with pytest.raises(SystemExit, match="ConnectionError"):
        train_baseline(*overrides)
    Path("fail").unlink()
    resume("out")
    assert read_outcome(Path("out")) == expected
    assert Path("out/attempt-1/progress.csv").exists()

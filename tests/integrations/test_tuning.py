"""Tuning of every agent family and baseline with its default search space, and on the worker pool."""

from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from sb3_qext.experiments.cli import run_command
from tests.experiments.conftest import project_directory  # noqa: F401
from tests.experiments.helpers import TOY_ENV_OVERRIDE

SHORT_STUDY = ["experiment=tune", "env=gym", "total_timesteps=8", "eval.episodes=1", "eval.final_episodes=1"]
SHORT_STUDY += ["hydra.sweeper.n_trials=1", "hydra.sweeper.n_seeds=1", "output_dir=out"]


def read_results():
    return yaml.safe_load(Path("out/optimization_results.yaml").read_text())["algos"]


@pytest.mark.filterwarnings("ignore:.*will make no update")
@pytest.mark.parametrize(
    ("overrides", "search_spaces"),
    [
        (
            ["env._target_=toy_envs.LastActionLegalEnv"],
            {"sb3_dqn": "discrete", "rainbow": "discrete"}
            | dict.fromkeys(["ppo", "maskable_ppo", "recurrent_ppo"], "ppo"),
        ),
        (["env._target_=toy_envs.ContinuousToyEnv"], {"sac": "sac", "td3": "td3", "naf": "continuous"}),
        (["env.id=FrozenLake-v1"], {"tabular": "tabular"}),
        ([TOY_ENV_OVERRIDE, "recipe.random_steps=50", "total_timesteps=1"], {"fitted_q": "fitted"}),
    ],
)
def test_default_search_space_applies_to_algo(overrides, search_spaces):
    options = ["hydra/launcher=basic", "hydra.sweeper.n_validation_seeds=0"]
    run_command(["train", *SHORT_STUDY, *options, *overrides, f"algo={','.join(search_spaces)}"])
    defaults = yaml.safe_load(files("sb3_qext.conf").joinpath("hydra/sweeper/tuning.yaml").read_text())["search_spaces"]
    assert {algo: set(result["best_params"]) for algo, result in read_results().items()} == {
        algo: set(defaults[name]) for algo, name in search_spaces.items()
    }


def test_two_algos_get_same_budget_on_worker_pool(capsys):
    options = ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2", "hydra.sweeper.n_validation_seeds=2"]
    overrides = ["algo=sb3_dqn,dqn", "per_algo.dqn.n_steps=range(1,8)", "recipe.gamma=0.99"]
    # Only trials that train and differ in their returns are validated.
    overrides += ["recipe.learning_starts=4", "env.kwargs.note=0", "env.kwargs.note=interval(1,1000)"]
    overrides += ["env.wrappers=[{_target_:toy_envs.RewardBonusWrapper,amount:'${env.kwargs.note}'}]"]
    run_command(["train", *SHORT_STUDY, TOY_ENV_OVERRIDE, *options, *overrides])
    results = read_results()
    assert [result["trial_counts"]["completed"] for result in results.values()] == [2, 2]
    assert results["dqn"]["best_params"].keys() - results["sb3_dqn"]["best_params"].keys() == {"per_algo.dqn.n_steps"}
    assert "Tuned dqn against tuned sb3_dqn: " in capsys.readouterr().out
    run_command(["report", "out"])
    assert "tuned sb3_dqn" in Path("out/report.html").read_text(encoding="utf-8")

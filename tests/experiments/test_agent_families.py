"""Tabular agents, fitted Q-iteration and the overestimation experiments, run from the command line."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import sb3_qext
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.report.loading import load_runs
from sb3_qext.experiments.report.run_groups import find_bias_trends, group_runs
from sb3_qext.experiments.run.factories import build_components
from tests.experiments.helpers import compose_config, compose_settings, list_runs, read_progress, read_record

SHORT_EVALUATION = ["eval.episodes=1", "eval.final_episodes=1", "eval.n_envs=1", "output_dir=out"]


def train(*overrides):
    run_command(["train", *SHORT_EVALUATION, *overrides])
    return Path("out")


@pytest.mark.parametrize(
    ("algo", "env", "recipe"),
    [
        ("tabular", "taxi", "tabular"),
        ("double_tabular", "mountaincar", "tabular"),
        ("dqn", "taxi", "classic_control"),
        ("fitted_q", "acrobot", "fitted_q"),
        ("cem_dqn", "pendulum", "continuous_control"),
        ("naf", "pendulum", "naf"),
    ],
)
def test_algo_and_env_select_default_recipe(algo, env, recipe):
    assert compose_config(f"algo={algo}", f"env={env}").hydra.runtime.choices.recipe == recipe


def test_tabular_agent_trains_on_tuple_observations():
    run = train("algo=double_tabular", "env=gym", "env.id=Blackjack-v1", "total_timesteps=50", "eval.bias_episodes=2")
    assert sb3_qext.TabularQLearning.load(run / "model.zip").policy.visits.sum() == 50
    assert read_progress(run)["overestimation/bias"].notna().all()


def test_fitted_q_trains_from_file_and_reports_stop_reason():
    states = np.repeat(np.arange(16), 4)
    actions = np.arange(64) % 4
    np.savez("log.npz", obs=states, act=actions, rew=actions == 2, next_obs=states, terminals=np.ones(64))
    regressor = "recipe.regressor={_target_:sklearn.tree.DecisionTreeRegressor}"
    run = train("algo=fitted_q", "env=frozenlake", "recipe.dataset=log.npz", regressor)
    assert sb3_qext.FittedQIteration.load(run / "model.zip").q_values(5).tolist() == [0, 0, 1, 0]
    assert read_progress(run).index.tolist() == [0, 1, 2]
    run_command(["report", "out"])
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "because the values converged" in page
    assert "Iterations" in page


def test_overestimation_experiment_produces_bias_trends():
    small = ["seed=0", "total_timesteps=2", "eval.bias_episodes=1", "hydra/launcher=basic"]
    # The algo, env and recipe of the command line apply to the main grid only.
    main_grid = ["algo=dueling_dqn", "env=frozenlake", "recipe.batch_size=4"]
    sweep = train("experiment=overestimation", *small, *main_grid)
    assert [read_record(run)["algo"] for run in list_runs(sweep)].count("dueling_dqn") == 1
    _, bias_variants = group_runs(load_runs(sweep)[0]).values()
    assert len(bias_variants) == len(list_runs(sweep)) - 1 == 16
    trends = {
        key: {name: sorted(line) for name, line in lines.items()}
        for key, lines in find_bias_trends(bias_variants).items()
    }
    algos = ("tabular", "double_tabular")
    assert trends == {
        "env.kwargs.n_actions": {f"{algo} env.kwargs.noise=1": [2, 8, 16, 32] for algo in algos},
        "env.kwargs.noise": {f"{algo} env.kwargs.n_actions=8": [0, 1, 2, 4] for algo in algos},
    }


def train_on_baird(algo):
    with ExitStack() as cleanup:
        model, *_ = build_components(compose_settings(f"algo={algo}", "env=baird", "recipe.compile=false"), cleanup)
        features = model.env.get_attr("FEATURES")[0]
        assert model.q_values(features)[:, -1].tolist() == [3] * 6 + [12]
        return np.abs(model.learn(1500).q_values(features)).max()


def test_baird_diverges_only_without_target_network():
    assert train_on_baird("dqn") < 20
    assert train_on_baird("dqn_no_target") > 200


def test_no_replay_no_target_uses_online_network_and_latest_batch():
    settings = compose_settings("algo=dqn_no_replay_no_target", "recipe=textbook", "recipe.learning_starts=0")
    with ExitStack() as cleanup:
        model = build_components(settings, cleanup)[0].learn(100)
    assert model.replay_buffer.n_transitions == model.batch_size
    assert all(
        map(np.array_equal, *(net.state_dict().values() for net in (model.q_net, model.q_net_target)), strict=True)
    )

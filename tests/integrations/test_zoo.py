"""The Zoo's own train and enjoy scripts, with our agents."""

import sys

import pytest
import rl_zoo3
import stable_baselines3 as sb3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from sb3_qext import register_with_zoo
from sb3_qext.zoo.registration import ZOO_ENTRIES

ENV_BY_SETTINGS = {
    "discrete": "CartPole-v1",
    "continuous": "Pendulum-v1",
    "tabular": "Taxi-v4",
    "fitted_q": "CartPole-v1",
}


@pytest.fixture
def run_zoo(monkeypatch, tmp_path):
    register_with_zoo()
    monkeypatch.chdir(tmp_path)

    def run_script(script, algo, *arguments):
        env = ENV_BY_SETTINGS[ZOO_ENTRIES[algo].settings_name]
        monkeypatch.setattr(sys, "argv", ["zoo", "--algo", algo, "--env", env, "-f", "logs", "--seed", "0", *arguments])
        script()

    return run_script


def load_saved_model(output_directory, algo, run_number=1):
    (path,) = output_directory.glob(f"logs/{algo}/*_{run_number}/*-v?.zip")
    return rl_zoo3.ALGOS[algo].load(path), path


@pytest.mark.parametrize("algo", ZOO_ENTRIES)
def test_train_and_enjoy_scripts_run(algo, run_zoo, tmp_path, capsys):
    steps = 2 if algo == "fitted_q" else 1020
    run_zoo(train, algo, "-n", str(steps), "--eval-freq", str(steps // 2), "--eval-episodes", "1")
    model, _ = load_saved_model(tmp_path, algo)
    assert (type(model).__name__, model.num_timesteps) == (ZOO_ENTRIES[algo].class_name, steps)
    assert model._n_updates > 0
    for model_arguments in ([], ["--load-best"]):
        capsys.readouterr()
        run_zoo(enjoy, algo, "--no-render", "-n", "501", *model_arguments)
        assert "Mean reward" in capsys.readouterr().out


def test_training_continues_from_saved_agent_and_buffer(run_zoo, tmp_path):
    options = [
        "-n",
        "40",
        "--eval-freq",
        "-1",
        "--save-replay-buffer",
        "-params",
        "learning_starts:8",
        "normalize:True",
    ]
    run_zoo(train, "rainbow", *options)
    first, path = load_saved_model(tmp_path, "rainbow")
    run_zoo(train, "rainbow", "-i", str(path), *options, "gamma:0.9", "n_steps:2")
    second, path = load_saved_model(tmp_path, "rainbow", 2)
    second.load_replay_buffer(path.with_name("replay_buffer.pkl"))
    assert (second.gamma, second.n_steps, second.replay_buffer.size()) == (0.9, 2, 80)
    assert second._n_updates > first._n_updates


def test_conf_file_overrides_default_settings(run_zoo, tmp_path):
    (tmp_path / "custom.yml").write_text("CartPole-v1: {n_timesteps: 8, policy: MlpPolicy, dueling: true}")
    run_zoo(train, "double_dqn", "--conf-file", "custom.yml")
    model, _ = load_saved_model(tmp_path, "double_dqn")
    assert (model.double, model.dueling, model.layer_norm) == (True, True, False)


@pytest.mark.parametrize("algo", ["rainbow", "naf"])
def test_optimize_completes_trials(algo, run_zoo, tmp_path, capsys):
    options = ["--n-trials", "2", "--eval-episodes", "1", "--no-optim-plots", "-params", "learning_starts:10"]
    run_zoo(train, algo, "-n", "20", "-optimize", *options)
    (report,) = tmp_path.glob(f"logs/{algo}/report_*.csv")
    assert report.read_text().count("COMPLETE") == 2


def test_zoo_algorithms_are_not_replaced(run_zoo):
    assert rl_zoo3.ALGOS["dqn"] is sb3.DQN

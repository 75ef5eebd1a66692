"""Tuning, on an env whose return is a known function of the searched setting."""

import re
import shlex
import textwrap
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import InMemoryStorage

from sb3_qext import load_results
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.run_directory import RunDirectory, find_run_directories
from sb3_qext.experiments.tuning import trial as trial_module
from sb3_qext.experiments.tuning.search import Search
from sb3_qext.experiments.tuning.search_space import split_overrides
from sb3_qext.experiments.tuning.validation import ValidationReturns, format_comparison
from tests.experiments.helpers import TINY_RUN_OVERRIDES, TOY_ENV_OVERRIDE, read_record, resume
from tests.experiments.toy_envs import Toy

# An episode has one step, and its return is `amount` plus at most 1.
REWARD_BONUS_OVERRIDES = [
    "env.kwargs.length=1",
    "env.kwargs.note=0",
    "env.wrappers=[{_target_:toy_envs.RewardBonusWrapper,amount:'${env.kwargs.note}'}]",
]
SHORT_RUN = [
    *TINY_RUN_OVERRIDES,
    TOY_ENV_OVERRIDE,
    *REWARD_BONUS_OVERRIDES,
    "total_timesteps=8",
    "eval.every=4",
    "eval.episodes=1",
    "eval.final_episodes=1",
]


def run_tuning(*overrides, output_dir="out", mode=("-m",), **options):
    """Without ``-m``, the command composes the config once more to read ``hydra.mode``."""
    sweeper_overrides = [f"hydra.sweeper.{name}={value}" for name, value in options.items()]
    arguments = [*SHORT_RUN, "hydra/launcher=basic", f"output_dir={output_dir}", *sweeper_overrides, *overrides]
    run_command(["train", *mode, "experiment=tune", *arguments])


def load_trials(output_dir="out"):
    storage = trial_module.open_storage(Path(output_dir, "study.db").absolute(), check_schema=False)
    return optuna.load_study(study_name="dqn", storage=storage).trials


def test_tuning_prunes_selects_validates_and_prints_usable_settings(capsys):
    with pytest.MonkeyPatch.context() as patch:
        # A fixed order, in which the third trial is below the median of the first two.
        amounts = iter(["20", "40", "10"])
        sample = optuna.samplers.TPESampler.sample_independent
        patch.setattr(
            optuna.samplers.TPESampler,
            "sample_independent",
            lambda *arguments: next(amounts) if arguments[3] == "env.kwargs.note" else sample(*arguments),
        )
        options = {"n_trials": 3, "n_seeds": 2, "n_validation_seeds": 4, "pruner.n_startup_trials": 2}
        run_tuning(
            "env.kwargs.note=10,20,40",
            "recipe.gamma=0.9",
            "recipe.learning_starts=4",
            output_dir="my study?",
            **options,
        )
    directory, output = Path("my study?"), capsys.readouterr().out
    trial_runs = {run.path.name: run.read_record() for run in find_run_directories(directory / "trials")}
    assert {name: record.status for name, record in trial_runs.items()} == {
        **{f"dqn-trial{number}-seed{seed}": "finished" for number in (0, 1) for seed in (0, 1)},
        "dqn-trial2-seed0": "pruned",
    }
    assert trial_runs["dqn-trial2-seed0"].results["timesteps"] == 4

    results = yaml.safe_load((directory / "optimization_results.yaml").read_text())
    best_returns = [trial_runs[f"dqn-trial1-seed{seed}"].results["final_return"] for seed in (0, 1)]
    assert (results["best_trial"], results["best_value"]) == (1, sum(best_returns) / 2)
    searched_names = {key.rpartition(".")[2] for key in results["best_params"]}
    assert searched_names == {
        "note", "learning_rate", "target_update_interval", "exploration_fraction", "exploration_final_eps"
    }  # fmt: skip
    assert results["validation"]["seeds"] == [2, 3, 4, 5]
    assert min(results["validation"]["tuned"]) >= 40 and max(results["validation"]["default"]) <= 1
    assert re.search("Tuned dqn against default dqn: .* better", output)
    # A report must not pool the validation runs with those that selected the settings.
    assert {run.read_record().seed for run in find_run_directories(directory)} == {2, 3, 4, 5}
    mean_returns = load_results(directory).groupby("variant").final_return.mean()
    assert mean_returns["tuned dqn"] >= 40 and mean_returns["default dqn"] <= 1

    best_config = RunDirectory(directory / "trials/dqn-trial1-seed0").read_config()
    command = shlex.split(re.search(r"sb3-qext (train --config-dir.*)", output)[1])
    run_command([*command, "output_dir=again"])
    config = RunDirectory(Path("again")).read_config()
    assert [config[group] for group in ("algo", "recipe", "env")] == [
        best_config[group] for group in ("algo", "recipe", "env")
    ]

    code = textwrap.dedent(re.search(r"In Python:\n(.*?\.learn\(8\))", output, re.DOTALL)[1])
    exec(code, namespace := {"env": Toy()})
    assert namespace["model"].learning_rate == results["best_params"]["recipe.learning_rate"]
    assert (namespace["model"].gamma, namespace["model"].num_timesteps) == (0.9, 8)


def test_interrupted_study_resumes_with_same_trials(monkeypatch):
    options = {"n_seeds": 2, "n_validation_seeds": 0}
    run_tuning(output_dir="uninterrupted", n_trials=2, **options)
    run_job = trial_module.run_job

    def interrupt_second_seed(job, **kwargs):
        if job.settings.seed == 1:
            raise KeyboardInterrupt
        return run_job(job, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial_module, "run_job", interrupt_second_seed)
        run_tuning(mode=(), n_trials=1, **options)
    model_file = Path("out/trials/dqn-trial0-seed0/model.zip")
    modification_time = model_file.stat().st_mtime_ns
    with pytest.raises(
        SystemExit, match=r"its own command resumes: sb3-qext train -m experiment=tune .*output_dir=out"
    ):
        resume("out")
    with pytest.raises(SystemExit, match="total_timesteps is 12 and was 8"):
        run_tuning("total_timesteps=12", n_trials=2, **options)
    run_tuning(n_trials=2, **options)

    actual, expected = (
        [(trial.params, trial.intermediate_values, trial.value) for trial in load_trials(output_dir)]
        for output_dir in ("out", "uninterrupted")
    )
    assert actual == expected
    assert actual[0][0] != actual[1][0]
    assert model_file.stat().st_mtime_ns == modification_time


def test_failed_trial_does_not_end_study_and_algo_file_values_are_not_searched(capsys):
    options = {"n_trials": 4, "n_seeds": 1, "n_validation_seeds": 0}
    run_tuning("algo=dqn_no_target", "algo.distribution=scalar,invalid", **options)
    results = yaml.safe_load(Path("out/optimization_results.yaml").read_text())
    assert results["trial_counts"]["failed"] > 0
    assert results["best_params"]["algo.distribution"] == "scalar"
    assert "recipe.target_update_interval" not in results["best_params"]
    output = capsys.readouterr().out
    assert " failed: " in output
    # learning_starts=20 exceeds total_timesteps=8.
    assert results["warning"].startswith("No completed trial made an update in total_timesteps=8")
    assert results["warning"] in output and "Best trial" not in output
    assert not Path("out/recipe").exists()


def test_study_without_completed_trial_fails_and_records_no_secret():
    with pytest.raises(SystemExit, match="No trial of dqn completed"):
        run_tuning("env.kwargs.event=fail", "env.kwargs.api_token=hunter22", "total_timesteps=32", n_trials=1)
    assert read_record(Path("out/trials/dqn-trial0-seed0"))["status"] == "failed"
    assert not any(b"hunter22" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe.gama=interval(0.9,0.99)", "Did you mean gamma"),
        ("env.kwargs.api_token=first-token,second-token", "treated as a secret"),
        ("hydra.sweeper.search_space=null", "search space of dqn is empty"),
        ("hydra.sweeper.n_seeds=0", "n_seeds must be an integer of at least 1"),
        ("hydra.sweeper.pruner._target_=builtins.dict", "must be a BasePruner"),
        ("hydra/launcher=slurm", "needs hydra/launcher=local"),
    ],
)
def test_invalid_study_is_rejected_before_directory_is_created(override, message):
    with pytest.raises(SystemExit, match=message):
        run_tuning(override)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("definition", "distribution", "sample", "value"),
    [
        ("tag(log,interval(1e-4,0.01))", FloatDistribution(1e-4, 0.01, log=True), 0.00123456, "0.00123"),
        ("tag(log_complement,interval(0.9,0.999))", FloatDistribution(0.001, 0.1, log=True), 0.00123456, "0.99877"),
        ("tag(log,int(interval(1,100)))", IntDistribution(1, 100, log=True), 7, "7"),
        ("interval(0.12345,1)", FloatDistribution(0.12345, 1), 0.12346, "0.12345"),
        ("range(1,8,2)", IntDistribution(1, 7, step=2), 3, "3"),
        ("[8],[8,8]", CategoricalDistribution(["[8]", "[8,8]"]), "[8,8]", "[8,8]"),
    ],
)
def test_range_converts_to_distribution_and_sample_to_override(definition, distribution, sample, value):
    (dimension,) = split_overrides(["recipe.x=1", f"+recipe.x={definition}"]).dimensions
    assert dimension.distribution == distribution
    assert dimension.format_override(sample) == f"+recipe.x={value}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=range(3)", "n_seeds sets"),
        ("env=cartpole,acrobot", "not a hyperparameter"),
        ("eval.epsilon=interval(0,1)", "not a hyperparameter"),
        ("recipe.tau=tag(log,interval(0,1))", "range of recipe.tau is invalid"),
        ("recipe.tau=tag(lgo,interval(0.1,1))", "got lgo"),
    ],
)
def test_invalid_range_is_rejected(override, message):
    with pytest.raises(UsageError, match=message):
        split_overrides([override])


def test_tie_is_resolved_by_learning_speed():
    search = Search(SimpleNamespace(algo="dqn"), SimpleNamespace(pruner=None), InMemoryStorage(), Path())
    for value, early_return in [(500, 10), (499, 499), (500, 300), (500, 20)]:
        search.study.add_trial(optuna.create_trial(value=value, intermediate_values={50: early_return, 100: value}))
    assert search.find_best_trial().number == 2


def test_identical_trials_have_no_ranking(monkeypatch):
    monkeypatch.setattr(Search, "_read_update_counts", lambda self, trial_number: [1])
    search = Search(SimpleNamespace(algo="dqn"), SimpleNamespace(pruner=None), InMemoryStorage(), Path())
    diagnoses = []
    for early_return in (10, 10, 20):
        search.study.add_trial(optuna.create_trial(value=500, intermediate_values={50: early_return, 100: 500}))
        diagnoses.append(search.diagnose_ranking())
    assert diagnoses[0] is diagnoses[2] is None
    assert diagnoses[1].startswith("All 2 completed trials have the same returns")


def test_comparison_reports_only_significant_differences():
    low, high = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [11.0, 12.0, 13.0, 14.0, 15.0, 16.0]
    returns = {
        "a": ValidationReturns(low, high),
        "b": ValidationReturns([value + 0.5 for value in low], low),
        "c": ValidationReturns([float("nan"), *high[1:]], low),
    }
    text = format_comparison(returns, range(3, 9))
    assert re.search(r"Tuned a against default a: .* -10 .*worse.* Keep the defaults\.", text)
    assert re.search(r"Tuned b against default b: .*inconclusive.* do not show that tuning helped", text)
    assert re.search("Tuned b against tuned a: .*inconclusive", text)
    assert "Tuned c against default c: No verdict" in text
    assert "1 of 6 runs failed" in text
    assert "identical on every seed" in format_comparison({"a": ValidationReturns(low, low)}, range(3, 9))

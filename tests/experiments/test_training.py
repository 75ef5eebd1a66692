from pathlib import Path

import pytest
import torch
import yaml
from stable_baselines3.common.save_util import load_from_pkl

from sb3_qext import DQN, Rainbow
from sb3_qext.experiments.run import training
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_outcome, read_progress, read_record, resume, train


def have_equal_weights(first, second):
    weights = [DQN.load(run / "model.zip").policy.state_dict() for run in (first, second)]
    return all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


def read_logged_seeds(name):
    return [int(line) for line in Path(name).read_text().split()]


def test_run_writes_models_progress_config_and_versions():
    run = train(TOY_ENV_OVERRIDE, "algo=rainbow", "recipe.tau=0.5", "algo.n_steps=2", "seed=3")

    model = DQN.load(run / "model.zip")
    assert (model.num_timesteps, model.tau, model.n_steps, model.seed) == (80, 0.5, 2, 3)
    progress, record = read_progress(run), read_record(run)
    assert list(progress.index) == [0, 20, 40, 60, 80]
    curve = progress["eval/mean_reward"].dropna()
    assert list(curve.index) == [0, 40, 80]
    assert DQN.load(run / "best_model.zip").num_timesteps == curve.idxmax()
    diagnostics = ["loss", "q_mean", "td_error", "grad_norm", "beta", "noise_scale", "support_min", "support_max"]
    assert progress.iloc[-1][["rollout/ep_rew_mean", *(f"train/{name}" for name in diagnostics)]].notna().all()
    assert (record["format_version"], record["status"], record["results"]["compiled"]) == (2, "finished", False)
    assert record["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["recipe"]["tau"], config["wandb"]["mode"]) == (0.5, "disabled")


def test_empty_recipe_keeps_class_defaults():
    model = Rainbow.load(
        train(TOY_ENV_OVERRIDE, "algo._target_=sb3_qext.Rainbow", "recipe=sb3", "total_timesteps=1") / "model.zip"
    )
    assert (model.normalize_rewards, model.noise_interval, model.noise_sigma) == (True, 32, 0.3)
    assert model.epsilon_greedy is True


def test_epsilon_greedy_is_enabled_without_noisy_layers():
    with_noise, without_noise = (
        read_progress(
            train(TOY_ENV_OVERRIDE, f"algo={algo}", "recipe.epsilon_greedy=auto", "total_timesteps=4", output_dir=algo)
        )["rollout/exploration_rate"]
        for algo in ("rainbow", "rainbow_no_noisy")
    )
    assert with_noise.max() == 0
    assert without_noise.min() > 0


@pytest.mark.parametrize("agent", ["algo=rainbow", "algo=iqn"])
def test_evaluation_settings_do_not_affect_weights(agent):
    common = ["env._target_=toy_envs.GlobalRngEnv", agent, "env.normalize=true", "env.n_envs=2", "total_timesteps=36"]
    unevaluated = train(*common, "eval.episodes=0", "log_every=1000", output_dir="off")
    evaluated = train(*common, "eval.every=7", "eval.epsilon=0.5", "eval.n_envs=2", output_dir="on")
    assert have_equal_weights(unevaluated, evaluated)
    assert not have_equal_weights(unevaluated, train(*common, "eval.episodes=0", "seed=1", output_dir="other"))
    statistics = [load_from_pkl(run / "vecnormalize.pkl").obs_rms for run in (unevaluated, evaluated)]
    assert statistics[0].count == statistics[1].count


def test_runs_share_evaluation_seeds_but_not_training_seeds():
    for seed, algo in enumerate(["dqn", "double_dqn"]):
        logs = [f"env.kwargs.seed_log=train{seed}", f"eval.env_kwargs.seed_log=eval{seed}"]
        train(TOY_ENV_OVERRIDE, f"seed={seed}", f"algo={algo}", "env.n_envs=4", *logs, output_dir=algo)

    assert read_logged_seeds("eval0") == read_logged_seeds("eval1")
    curve, final = read_logged_seeds("eval0")[:-3], read_logged_seeds("eval0")[-3:]
    assert curve == curve[:2] * 3
    assert len({*read_logged_seeds("train0"), *read_logged_seeds("train1"), *curve, *final}) == 4 + 4 + 2 + 3


def test_disabled_evaluation_scores_training_episodes():
    run = train(TOY_ENV_OVERRIDE, "eval.episodes=0", "eval.env_kwargs.unknown_argument=1")
    results = read_record(run)["results"]
    assert results["scored_on"] == "training"
    assert results["final_return"] == pytest.approx(read_progress(run)["rollout/ep_rew_mean"].iloc[-1])


def test_training_time_excludes_evaluation():
    results = read_record(train(TOY_ENV_OVERRIDE, "eval.env_kwargs.step_seconds=0.02", "total_timesteps=8"))["results"]
    assert results["eval_seconds"] > 35 * 0.02
    assert results["train_seconds"] < 10 * 0.02


@pytest.mark.parametrize(("env", "policy"), [("Toy", "Mlp"), ("PixelEnv", "Cnn"), ("DictObservationEnv", "MultiInput")])
def test_policy_is_selected_by_observation_space(env, policy):
    run = train(f"env._target_=toy_envs.{env}", "eval.n_envs=2", "total_timesteps=28")
    assert DQN.load(run / "model.zip").policy_class is DQN.policy_aliases[f"{policy}Policy"]


def test_custom_env_id_wrappers_and_classes_are_instantiated():
    run = train(
        "env.id=toy_envs:Toy-v0",
        "+env.kwargs.length=2",
        "total_timesteps=4",
        "env.wrappers=[toy_envs.RewardBonusWrapper,{_target_:toy_envs.RewardBonusWrapper,amount:100}]",
        "recipe.policy=MlpPolicy",
        "recipe.policy_kwargs.activation_fn={_target_:hydra.utils.get_class,path:torch.nn.Tanh}",
    )
    assert 202 <= read_record(run)["results"]["final_return"] <= 204
    assert DQN.load(run / "model.zip").policy_kwargs["activation_fn"] is torch.nn.Tanh


def test_failed_run_records_error_and_traceback():
    with pytest.raises(SystemExit, match="ConnectionError"):
        train(TOY_ENV_OVERRIDE, "env.kwargs.event=fail")
    assert read_record(Path("out"))["status"] == "failed"
    assert "in fail" in Path("out/traceback.txt").read_text()
    assert not Path("out/model.zip").exists()


def test_monitor_counts_episodes_truncated_by_wrapper():
    time_limit = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:3}]"
    run = train("env.id=MountainCar-v0", time_limit, "env.n_envs=2", "eval.episodes=0", "total_timesteps=8")
    assert read_record(run)["results"]["final_return"] == -3


def test_pruned_run_stops_at_evaluation_and_removes_checkpoints(monkeypatch):
    calls = []

    def should_prune(step, mean_return):
        calls.append((step, mean_return))
        return step > 0

    train_job = training.train_job
    monkeypatch.setattr(training, "train_job", lambda job, **_: train_job(job, should_prune=should_prune))
    run = train(TOY_ENV_OVERRIDE)
    record = read_record(run)
    assert (record["status"], record["results"]) == ("pruned", {"timesteps": 40, "final_return": None})
    assert calls == list(read_progress(run)["eval/mean_reward"].dropna().items())
    assert not (run / "checkpoints").exists()


def test_resume_restores_bias_probe_and_stateful_evaluation_envs():
    overrides = [
        "env._target_=toy_envs.StepCountRewardEnv",
        "env.kwargs.event=fail_if_file_exists",
        "checkpoint.every=8",
    ]
    overrides += ["total_timesteps=36", "eval.every=16", "eval.episodes=1", "eval.bias_episodes=1"]
    expected = read_outcome(train(*overrides, output_dir="uninterrupted"))
    Path("fail").touch()
    with pytest.raises(SystemExit, match="ConnectionError"):
        train(*overrides)
    Path("fail").unlink()
    resume("out")
    assert read_record(Path("out"))["resumes"]
    assert read_outcome(Path("out")) == expected

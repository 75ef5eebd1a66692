import re
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import imageio
import numpy as np
import pytest
import torch as th
from scipy import stats

import sb3_qext
from sb3_qext.envs.atari_scores import get_reference_scores
from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.run.factories import build_components
from tests.experiments.helpers import (
    TOY_ENV_OVERRIDE,
    compose_settings,
    list_sweep_values,
    read_progress,
    read_record,
    train,
)

SHORT_RUN = ["recipe.compile=false", "recipe.learning_starts=1000", "eval.episodes=1", "eval.n_envs=1"]
SB3_WRAPPERS = ["env=gym", "env.id=ale_py:QbertNoFrameskip-v4"]
SB3_WRAPPERS += ["env.wrappers=[stable_baselines3.common.atari_wrappers.AtariWrapper]"]


def build_from_overrides(cleanup, *overrides):
    return build_components(compose_settings(*overrides), cleanup)


def test_atari_run_records_reference_scores_and_video():
    settings = ["total_timesteps=4", "recipe.buffer_size=100", "eval.final_episodes=1", "eval.max_episode_steps=3"]
    settings += ["eval.video_every=100", "eval.video_steps=2"]
    run_command(["train", "env=atari100k", "env.game=Qbert", *SHORT_RUN, *settings, "output_dir=out"])
    results = read_record(Path("out"))["results"]
    assert results["reference_scores"] == {"random": 163.9, "human": 13455}
    expected = pytest.approx(-163.9 / (13455 - 163.9))
    assert results["final_human_normalized"] == expected
    assert read_progress(Path("out"))["eval/human_normalized"].iloc[-1] == expected
    assert [file.name for file in Path("out/videos").iterdir()] == ["step-4.mp4"]


@pytest.mark.slow
def test_atari_run_logs_full_game_scores_and_records_videos(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = ["total_timesteps=452", "log_every=150", "eval.final_episodes=1", "eval.max_episode_steps=40"]
    settings += ["eval.video_every=300", "eval.video_steps=6"]
    run_command(["train", "env=atari", "env.game=Qbert", *SHORT_RUN, *settings, "output_dir=out"])
    record, last = read_record(Path("out")), read_progress(Path("out")).iloc[-1]
    results = record["results"]
    assert (record["task"], results["reference_scores"]) == ("atari (Qbert)", {"random": 163.9, "human": 13455})
    assert results["final_human_normalized"] == sb3_qext.human_normalized("Qbert", results["final_return"])
    assert last["rollout/ep_rew_mean"] % 25 == 0 < last["rollout/ep_rew_mean"]
    assert last["rollout/ep_len_mean"] > 200
    for kind, key in (("rollout", "ep_rew_mean"), ("eval", "mean_reward")):
        assert last[f"{kind}/human_normalized"] == pytest.approx((last[f"{kind}/{key}"] - 163.9) / (13455 - 163.9))
    assert sorted(file.name for file in Path("out/videos").iterdir()) == ["step-300.mp4", "step-452.mp4"]
    assert len(list(Path("out/wandb").glob("offline-run-*/files/media/videos/eval/*.mp4"))) == 2

    run_command(["eval", "out", "env.protocol=sticky", "eval.max_episode_steps=9", "--video", "new/game.mp4"])
    assert re.search(r"Human-normalized: -0\.01\nEpisodes stopped.*\nVideo: .*\(9 steps", capsys.readouterr().out)
    with imageio.get_reader("new/game.mp4") as video:
        assert np.array(list(video.iter_data())).shape == (9, 210, 160, 3)


@pytest.mark.parametrize("env", [["env=atari", "env.game=Qbert"], SB3_WRAPPERS], ids=["native", "wrappers"])
def test_evaluation_uses_full_games_and_unclipped_rewards(env):
    with ExitStack() as cleanup:
        model, evaluator, _ = build_from_overrides(cleanup, *env, *SHORT_RUN, "eval.epsilon=1")
        model.predict = lambda batch, deterministic: ([0], None)
        (episode,) = evaluator.run_episodes([0])
    # A random policy lasts about 80 steps per life, and there are four lives. A cube is worth 25 points.
    assert episode.length > 200
    assert episode.total_reward % 25 == 0 < episode.total_reward
    assert not episode.reached_step_limit


def test_evaluation_resets_game_after_step_limit():
    stack = "{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:4}"
    env = ["env=gym", "env.id=ale_py:MsPacmanNoFrameskip-v4", SB3_WRAPPERS[2].replace("]", f",{stack}]")]
    with ExitStack() as cleanup:
        model, evaluator, _ = build_from_overrides(
            cleanup, *env, *SHORT_RUN, "eval.epsilon=1", "eval.max_episode_steps=110"
        )
        assert isinstance(model.q_net.features_extractor, sb3_qext.Convolutions)
        model.predict = lambda batch, deterministic: ([0], None)
        first, second = evaluator.run_episodes([0, 0])
    assert first == second
    assert first.reached_step_limit
    assert first.total_reward > 0


def test_eval_reproduces_final_return_with_wrappers_and_normalization(capsys):
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:30}]"
    run = train(
        TOY_ENV_OVERRIDE,
        "env.kwargs.length=99",
        wrappers,
        "env.normalize=true",
        "eval.final_episodes=4",
        "eval.epsilon=0.3",
    )
    returns = read_record(run)["results"]["final_episode_returns"]
    lower, upper = stats.ttest_1samp(returns, 0).confidence_interval()
    capsys.readouterr()
    run_command(["eval", str(run)])
    expected = f"Mean return: {np.mean(returns):.2f} (95% interval {lower:.2f} to {upper:.2f}) over 4 episodes\n"
    assert lower < upper
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no run with a model.zip"),
        (["run", "algo.double=false"], "algo.double is not one"),
        (["run", "eval.epsilom=0.1"], "epsilom"),
        (["run", "--best", "eval.epsilon=high"], "could not be converted"),
        (["run", "--episodes", "0"], "eval.final_episodes must be between"),
        (["run", "--video", "run/model.zip"], "new .mp4 file"),
    ],
)
def test_eval_rejects_invalid_arguments(arguments, message):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/run", "run")
    with pytest.raises(SystemExit, match=message):
        run_command(["eval", *arguments])


def test_eval_reproduces_final_return_of_format_1_run(capsys):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/run", Path("run"))
    run_command(["eval", "run"])
    assert f"Mean return: {read_record(run)['results']['final_return']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=atari", "env.wrappers=[gymnasium.wrappers.ClipAction]"], "must be SB3's VecEnv wrappers"),
        (["env=atari", "env.subprocess=true"], "env.subprocess must be false"),
        (["env=minatar", "env.game=Pong"], "must be one of Asterix"),
        (["env=cartpole", "recipe.n_steps=3"], "Use algo.n_steps"),
        (["env=gym", TOY_ENV_OVERRIDE, "eval.video_every=10"], "render_mode"),
    ],
)
def test_train_rejects_incompatible_settings(overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_command(["train", *overrides, "output_dir=out"])


def test_atari100k_experiment_lists_26_games():
    games = list_sweep_values("atari100k", "env.game")
    assert len(set(games)) == 26
    assert all(map(get_reference_scores, games))
    settings = compose_settings("experiment=atari100k", "algo=drq")
    assert (settings.total_timesteps, settings.eval.final_episodes, settings.algo["n_steps"]) == (100_000, 100, 10)


# The class, then the paper's optimizer, learning rate, warm-up, target period in steps and length of the returns.
PAPER_SETTINGS = {
    "nature_dqn": ("DQN", "RMSpropTFLike", 2.5e-4, 50_000, 10_000, 1),
    "double_dqn": ("DoubleDQN", "RMSpropTFLike", 2.5e-4, 50_000, 30_000, 1),
    "prioritized_dqn": ("PrioritizedDQN", "RMSpropTFLike", 6.25e-5, 50_000, 30_000, 1),
    "dueling_dqn": ("DuelingDQN", "RMSpropTFLike", 6.25e-5, 50_000, 30_000, 1),
    "c51": ("C51", "Adam", 2.5e-4, 50_000, 10_000, 1),
    "qrdqn": ("QRDQN", "Adam", 5e-5, 50_000, 10_000, 1),
    "iqn": ("IQN", "Adam", 5e-5, 20_000, 10_000, 1),
    "rainbow": ("Rainbow", "Adam", 6.25e-5, 20_000, 8000, 3),
    "der": ("Rainbow", "Adam", 1e-4, 1600, 2000, 20),
    "drq": ("DoubleDQN", "Adam", 1e-4, 1600, 1, 10),
}


@pytest.fixture(scope="module")
def pong_env():
    """Shared, because loading the ROM takes longer than building an agent."""
    with closing(sb3_qext.AtariVecEnv("Pong", screen_size=36)) as env:
        yield env


@pytest.mark.parametrize("name", PAPER_SETTINGS)
def test_paper_recipe_overrides_preset_defaults(name, pong_env):
    agent, *expected = PAPER_SETTINGS[name]
    model = getattr(sb3_qext, agent)("CnnPolicy", pong_env, **sb3_qext.recipe(name) | {"compile": False})
    actual = [type(model.policy.optimizer).__name__, model.lr_schedule(0), model.learning_starts]
    assert [*actual, model.target_update_interval, model.replay_buffer.n_steps] == expected
    assert (model.batch_size, model.layer_norm, model.normalize_observations) == (32, False, False)
    before = model.q_net.get_output_layers()[-1].bias.clone()
    model.learn(4).train(1, 2)
    assert not th.equal(before, model.q_net.get_output_layers()[-1].bias)


def test_recipe_n_steps_applies_only_to_n_step_variants():
    variants = ("algo=rainbow", "algo=rainbow_no_n_step", "algo=rainbow algo.n_steps=7")
    with ExitStack() as cleanup:
        models = [
            build_from_overrides(cleanup, "env=atari100k", "eval.episodes=0", *variant.split()).model
            for variant in variants
        ]
    assert [model.replay_buffer.n_steps for model in models] == [20, 1, 7]
    assert models[0].q_net.features_dim == 3 * 3 * 64

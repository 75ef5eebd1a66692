from pathlib import Path

import pytest

from sb3_qext.experiments.cli import run_command
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, train


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TOY_ENV_OVERRIDE, "recipe.gama=0.9"], "recipe.gama is not an argument of DQN. Did you mean gamma?"),
        ([TOY_ENV_OVERRIDE, "+algo.duelling=true"], "Did you mean dueling?"),
        ([TOY_ENV_OVERRIDE, "recipe.policy_kwargs.net_ach=[4]"], "net_ach"),
        ([TOY_ENV_OVERRIDE, "recipe.double=true"], "algo.double and recipe.double are both set"),
        ([TOY_ENV_OVERRIDE, "recipe.seed=1"], "recipe.seed is set by the job"),
        ([TOY_ENV_OVERRIDE, "algo.distribution=scalar,categorial"], "categorial"),
        ([TOY_ENV_OVERRIDE, "eval.evry=5"], "Could not override 'eval.evry'"),
        ([TOY_ENV_OVERRIDE, "+sed=5"], "sed is not a setting"),
        ([TOY_ENV_OVERRIDE, "+env.num_envs=5"], "env.num_envs is not a setting"),
        ([TOY_ENV_OVERRIDE, "eval.epsilon=0,2"], "eval.epsilon must be between 0 and 1, not 2"),
        ([TOY_ENV_OVERRIDE, "eval.episodes=0", "eval.bias_episodes=1"], "eval.bias_episodes must be 0 too"),
        ([TOY_ENV_OVERRIDE, "checkpoint.every=0"], "checkpoint.every must be at least 1"),
        ([TOY_ENV_OVERRIDE, "+checkpoint.evry=5"], "checkpoint.evry is not a setting"),
        ([TOY_ENV_OVERRIDE, "seed=0,-1"], "seed must be between 0"),
        ([TOY_ENV_OVERRIDE, "eval.env_kwargs.lenght=3"], "lenght"),
        ([TOY_ENV_OVERRIDE, "env.normalize_kwargs.clip_obs=5"], "no effect without env.normalize=true"),
        ([TOY_ENV_OVERRIDE, "env.wrappers=[{amount:1}]"], "Each of env.wrappers"),
        ([TOY_ENV_OVERRIDE, "env.id=CartPole-v1"], "are both set"),
        ([TOY_ENV_OVERRIDE, "wandb.mode=ofline"], "wandb.mode must be"),
        ([TOY_ENV_OVERRIDE, "wandb.project=a/b"], "project"),
        ([TOY_ENV_OVERRIDE, "experiment=demo,dqn_additions"], "Run one at a time"),
        ([TOY_ENV_OVERRIDE, "seed=0,1", "hydra.sweep.subdir=same"], "would share a directory"),
        ([TOY_ENV_OVERRIDE, "algo=dqn,ppo", "per_algo.pop.gamma=0.9"], "per_algo.pop.gamma applies to no job"),
        ([TOY_ENV_OVERRIDE, "per_algo.dqn=0.9"], "Expected per_algo.ALGO.ARGUMENT=VALUE"),
        ([TOY_ENV_OVERRIDE, "per_algo.dqn.gama=0.9"], "Did you mean gamma?"),
        ([TOY_ENV_OVERRIDE, "algo=dqn,double_dqn", "recipe.n_steps=5"], "has no effect on dqn, double_dqn"),
        ([TOY_ENV_OVERRIDE, "algo=rainbow,ppo", "recipe.n_steps=5"], "per_algo.rainbow.n_steps=VALUE"),
        ([TOY_ENV_OVERRIDE, "algo=dqn,ppo"], "use per_algo.ALGO.compile=VALUE"),
        (["env.id=CartPole-v1,CartPol-v1"], "`CartPol` doesn't exist"),
        (["env.id=no_such_module:Env-v0"], "no_such_module"),
        (["env.id=Pendulum-v1"], "Discrete"),
        ([], "Name an environment"),
    ],
)
def test_invalid_job_is_rejected_before_any_job_starts(overrides, message, capsys):
    # A sweep composes its config several times, so only the cases with several jobs use one.
    is_sweep = any("," in override for override in overrides)
    with pytest.raises(SystemExit) as error:
        train(*IN_PROCESS_OVERRIDES * is_sweep, *overrides)
    assert error.value.code
    assert message in f"{error.value} {capsys.readouterr().err}"
    assert not Path("out").exists()


@pytest.mark.parametrize("mode", [[], IN_PROCESS_OVERRIDES], ids=["run", "sweep"])
def test_existing_results_are_not_overwritten(mode, monkeypatch):
    monkeypatch.setenv("NOTE", "old")
    command = [*mode, TOY_ENV_OVERRIDE, "env.kwargs.note=${oc.env:NOTE}", "total_timesteps=2"]
    directory = train(*command)
    before = {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
    for second_mode in ([], IN_PROCESS_OVERRIDES):
        if second_mode != mode or not mode:
            with pytest.raises(SystemExit, match="never overwritten"):
                train(*second_mode, TOY_ENV_OVERRIDE, "seed=1")
    train(*command)
    monkeypatch.setenv("NOTE", "new")
    with pytest.raises(SystemExit, match=r"never overwritten: env\.kwargs\.note is 'new' and was 'old'"):
        train(*command)
    assert {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()} == before


def test_report_rejects_directory_without_runs():
    with pytest.raises(SystemExit, match="no runs in missing"):
        run_command(["report", "missing"])

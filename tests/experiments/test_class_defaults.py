"""A user's agent class keeps its own defaults, and may forward ``**kwargs``."""

from pathlib import Path

import pytest
import yaml

from sb3_qext import DQN, DoubleDQN, Rainbow
from sb3_qext.experiments.cli import run_command
from tests.experiments.helpers import TOY_ENV_OVERRIDE, read_record, resume, train


class CustomDoubleDQN(DoubleDQN):
    pass


class CustomRainbow(Rainbow):
    pass


class BonusArgumentDQN(DQN):
    def __init__(self, *args, bonus=0.1, gamma=0.5, **kwargs):
        super().__init__(*args, gamma=gamma, **kwargs)
        self.bonus = bonus


class FixedOptionsDQN(BonusArgumentDQN):
    def __init__(self, policy, env, **kwargs):
        kwargs.setdefault("dueling", True)
        super().__init__(policy, env, double=True, tau=0.5, **kwargs)


def train_agent(agent_class, *overrides):
    """Return the model and the recorded constructor arguments."""
    target = f"algo._target_={__name__}.{agent_class.__name__}"
    run = train(TOY_ENV_OVERRIDE, target, "total_timesteps=4", "eval.episodes=0", *overrides)
    config = yaml.safe_load((run / "config.yaml").read_text())
    return agent_class.load(run / "model.zip"), config["recipe"] | config["algo"]


@pytest.mark.parametrize(
    ("agent_class", "overrides", "expected"),
    [
        (CustomDoubleDQN, [], {"double": True, "dueling": False, "gamma": 0.993}),
        (CustomRainbow, ["algo.noisy=false"], {"noisy": False, "n_steps": 3, "distribution": "categorical"}),
        (CustomRainbow, ["algo=dqn"], {"double": False, "n_steps": 1}),
        (CustomRainbow, ["algo=double_dqn"], {"double": True, "dueling": False}),
        (BonusArgumentDQN, ["algo.bonus=2", "algo.double=true"], {"bonus": 2, "double": True, "gamma": 0.5}),
        (BonusArgumentDQN, ["recipe.gamma=0.993"], {"gamma": 0.993}),
        (BonusArgumentDQN, ["recipe=classic_control"], {"gamma": 0.993}),
        (FixedOptionsDQN, [], {"double": True, "dueling": True, "gamma": 0.5}),
        (FixedOptionsDQN, ["algo.dueling=false"], {"double": True, "dueling": False}),
    ],
)
def test_class_defaults_apply_unless_overridden(agent_class, overrides, expected):
    model, recorded = train_agent(agent_class, *overrides)
    assert {name: getattr(model, name) for name in expected} == expected
    assert {name: recorded[name] for name in expected} == expected


def test_custom_algo_file_overrides_only_listed_options():
    Path("configs/algo").mkdir(parents=True)
    Path("configs/algo/mine.yaml").write_text("defaults: [dqn, _self_]\nnoisy: false")
    model, _ = train_agent(CustomRainbow, "algo=mine", "--config-dir", "configs")
    assert (model.noisy, model.dueling) == (False, True)


def test_unknown_argument_is_rejected_despite_kwargs():
    with pytest.raises(SystemExit, match=r"algo\.bonsu is not an argument of BonusArgumentDQN\. Did you mean bonus"):
        train_agent(BonusArgumentDQN, "algo.bonsu=1")


def test_kwargs_forwarding_class_supports_resume_and_eval(capsys):
    Path("fail").touch()
    overrides = ["env.kwargs.event=fail_if_file_exists", "checkpoint.every=10", "total_timesteps=32"]
    with pytest.raises(SystemExit, match="ConnectionError"):
        train_agent(FixedOptionsDQN, *overrides)
    Path("fail").unlink()
    resume("out")
    assert [entry["step"] for entry in read_record(Path("out"))["resumes"]] == [20]
    run_command(["eval", "out"])
    assert "Mean return" in capsys.readouterr().out

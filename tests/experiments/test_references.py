from pathlib import Path

import pytest

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.storage.references import read_references
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, train

SHORT_RUN = ["total_timesteps=4", "eval.episodes=1"]


def select_rewarded_action(observation):
    return 1


def select_first_legal_action(observation, action_mask):
    return action_mask.argmax()


def raise_error(observation):
    raise ArithmeticError("the gain is too high")


class FirstStepController:
    def __init__(self):
        self.step_count = 0

    def __call__(self, observation):
        self.step_count += 1
        return int(self.step_count == 1)


def test_references_use_final_and_curve_seeds_of_each_env_variant():
    sweep = train(
        *IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, *SHORT_RUN, "env.kwargs.length=2,30", "eval.env_kwargs.seed_log=seeds"
    )
    final_seeds = Path("seeds").read_text().split()[-3:]
    Path("seeds").unlink()
    names = ["random", f"{__name__}.select_rewarded_action", f"{__name__}.FirstStepController"]
    run_command(["reference", "out", *names])
    assert Path("seeds").read_text().split() == [*final_seeds, "0"] * 6
    run_command(["reference", "out", "random"])

    references = read_references(sweep)
    assert [(reference.name, reference.task, reference.overrides) for reference in references] == [
        (name, "toy_envs.Toy", [f"env.kwargs.length={length}"]) for length in (2, 30) for name in names
    ]
    assert [references[index].episode_returns for index in (1, 2, 4, 5)] == [[2] * 3, [1] * 3, [30] * 3, [1] * 3]
    assert references[3].mean_return == pytest.approx(15, abs=5)


def test_random_policy_and_controller_receive_action_masks():
    run = train("env._target_=toy_envs.LastActionLegalEnv", *SHORT_RUN)
    run_command(["reference", "out", "random", f"{__name__}.select_first_legal_action"])
    assert [reference.mean_return for reference in read_references(run)] == [1, 1]


def test_invalid_reference_arguments_are_rejected():
    run = train(TOY_ENV_OVERRIDE, *SHORT_RUN)
    for arguments, message in [
        (["missing", "random"], "no runs in"),
        (["out", "rnadom"], "Expected random or a controller's dotted path"),
        (["out", f"{__name__}.SHORT_RUN"], "must be a function or a class"),
        (["out", f"{__name__}.raise_error"], r"ArithmeticError: the gain is too high \(test_references\.py"),
        (["out", "random", "env.kwargs.length=3"], "env.kwargs.length is not one of their secrets"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command(["reference", *arguments])
    assert read_references(run) == []

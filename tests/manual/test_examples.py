"""Runs the Python and shell blocks of each manual page in order, with training limited to a few steps."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_qext
from sb3_qext.agents.core.algorithm import QLearningAlgorithm
from sb3_qext.experiments.cli import run_command
from tests.experiments.conftest import project_directory  # noqa: F401  (a fixture)

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MAX_TIMESTEPS = {QLearningAlgorithm: 120, sb3_qext.TabularQLearning: 120, sb3_qext.FittedQIteration: 1}
SHORT_RUN_OVERRIDES = [
    "total_timesteps=2",
    "eval.episodes=1",
    "eval.final_episodes=2",
    "eval.max_episode_steps=5",
    "eval.n_envs=1",
]
SHORT_STUDY_OVERRIDES = [f"hydra.sweeper.{name}=1" for name in ("n_trials", "n_seeds", "n_validation_seeds", "n_jobs")]
# These examples need modules or secrets that the page does not define, SLURM, the Zoo or a W&B server.
SKIPPED_EXAMPLE_PATTERN = re.compile(
    r"my_package|my_module|--config-dir (?!runs/)|api_token|rl_zoo3|slurm|--wandb|wandb-artifact:"
)
# A Python block that starts with a comment such as "# inventory.py" is a file for the reader to create.
FILE_NAME_PATTERN = re.compile(r"# (\w+\.py)\n")


def list_examples(page):
    """Return (language, source) for each Python block and each sb3-qext command of `page`."""
    examples = []
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE):
        if language == "python":
            examples.append((language, block))
        else:
            lines = re.split(r"\n| && ", block.replace("\\\n", ""))
            examples += [(language, line) for line in lines if line.startswith("sb3-qext ")]
    return [(language, source) for language, source in examples if not SKIPPED_EXAMPLE_PATTERN.search(source)]


@pytest.fixture
def example_namespace():
    """Create the files that the examples read, and return the variables that they assume."""
    normalized_env = VecNormalize(make_vec_env("CartPole-v1"))
    sb3.DQN("MlpPolicy", normalized_env, buffer_size=200).save("dqn.zip")
    normalized_env.save("vecnormalize.pkl")
    dqn = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=200).learn(100)
    dqn.save("sb3_dqn.zip")
    dqn.save_replay_buffer("sb3_buffer.pkl")
    sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", buffer_size=200).save("contrib_qrdqn.zip")
    column_names = ("observations", "actions", "rewards", "next_observations")
    dataset = {name: getattr(dqn.replay_buffer, name)[:100, 0] for name in column_names}
    dataset |= {"actions": dataset["actions"][:, 0], "terminations": dqn.replay_buffer.dones[:100, 0] > 0}
    np.savez("log.npz", **dataset)
    return {"__name__": __name__, "dqn": dqn, "env": gym.make("CartPole-v1"), "batch": dataset["observations"]}


def run_python_block(source, page, namespace):
    if match := FILE_NAME_PATTERN.match(source):
        Path(match[1]).write_text(source, encoding="utf-8")
        importlib.invalidate_caches()
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        for agent_class, max_timesteps in MAX_TIMESTEPS.items():
            monkeypatch.setattr(agent_class, "learn", limit_timesteps(agent_class.learn, max_timesteps))
        exec(compile(source, page, "exec"), namespace)


def limit_timesteps(original_learn, max_timesteps):
    def learn(self, total_timesteps, *args, **kwargs):
        return original_learn(self, min(total_timesteps, max_timesteps), *args, **kwargs)

    return learn


def select_first_value(override):
    override = re.sub(r"=range\(.*\)", "=0", override)
    return override if re.search(r"[\[{]", override) else override.partition(",")[0]


def run_train_command(arguments, default_output_directory):
    """Run one trial of a tuning study, one run per algo of a `-m` sweep, or the first run of an experiment."""
    overrides = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    output_directory = overrides.get("output_dir", default_output_directory)
    short_run_overrides = SHORT_RUN_OVERRIDES
    if overrides.get("experiment") == "tune":
        # A study selects no settings unless its trials pass `learning_starts`.
        short_run_overrides = ["total_timesteps=1010", *SHORT_RUN_OVERRIDES[1:]]
        arguments = [*arguments, *SHORT_STUDY_OVERRIDES]
    elif "-m" in arguments:
        arguments = [
            argument if argument.startswith("algo=") else select_first_value(argument) for argument in arguments
        ]
        if "hydra.launcher.n_jobs" not in overrides:
            arguments.append("hydra/launcher=basic")
    else:
        arguments = [*map(select_first_value, arguments), "hydra.mode=RUN"]
        # Two commands may name the same sweep directory, which single runs cannot share.
        if Path(output_directory).exists():
            output_directory = default_output_directory
    replaced_prefixes = ("output_dir=", *(override.partition("=")[0] + "=" for override in SHORT_RUN_OVERRIDES))
    arguments = [argument for argument in arguments if not argument.startswith(replaced_prefixes)]
    run_command(["train", *arguments, *short_run_overrides, f"output_dir={output_directory}"])
    assert list(Path(output_directory).rglob("model.zip"))


def create_missing_runs(command, arguments):
    """Create the run directories that a command reads and that no earlier command of the page wrote."""
    for directory in arguments:
        if not directory.startswith("runs/") or Path(directory).exists():
            continue
        overrides = ["env=atari" if "pong" in directory else "env=cartpole"]
        if command == "report":
            baseline = arguments[arguments.index("--baseline") + 1] if "--baseline" in arguments else "dqn"
            overrides = ["-m", *overrides, f"algo={baseline},rainbow", "seed=0,1", "hydra/launcher=basic"]
        run_command(["train", *overrides, *SHORT_RUN_OVERRIDES, f"output_dir={directory}"])


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)])
def test_page_examples_run_without_error(page, example_namespace):
    sys.path += [str(Path.cwd()), str(ROOT)]
    for index, (language, source) in enumerate(list_examples(page)):
        if language == "python":
            run_python_block(source, page, example_namespace)
            continue
        _, command, *arguments = shlex.split(source, comments=True)
        if command == "train":
            run_train_command(arguments, default_output_directory=f"example-{index}")
        else:
            create_missing_runs(command, arguments)
            run_command([command, *arguments])


def test_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: sb3_qext\.(\w+)", PAGES["api"], re.MULTILINE)) == sorted(sb3_qext.__all__)

"""The sweeper with another launcher, and the launcher with another sweeper."""

from pathlib import Path

from sb3_qext.experiments.storage.run_directory import find_run_directories
from tests.experiments.conftest import project_directory  # noqa: F401
from tests.experiments.helpers import TOY_ENV_OVERRIDE, train

SHORT_SWEEP = ["hydra.mode=MULTIRUN", TOY_ENV_OVERRIDE, "total_timesteps=4", "eval.episodes=0"]


def read_statuses():
    return {run.path.name: run.read_record().status for run in find_run_directories(Path("out"))}


def test_submitit_runs_jobs_in_planned_directories():
    train(*SHORT_SWEEP, "hydra/launcher=submitit_local", "recipe.gamma=0.9,0.99", "seed=3")
    assert read_statuses() == {"0-dqn-gym-gamma=0.9-seed3": "finished", "1-dqn-gym-gamma=0.99-seed3": "finished"}


def test_local_launcher_runs_jobs_of_basic_sweeper():
    train(*SHORT_SWEEP, "hydra/sweeper=basic", "hydra.launcher.n_jobs=1", "seed=3,4")
    assert read_statuses() == {"0-dqn-gym-seed3": "finished", "1-dqn-gym-seed4": "finished"}

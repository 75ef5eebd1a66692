import json
from functools import cache
from importlib.resources import files
from pathlib import Path

import pandas as pd
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf, open_dict
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.config.settings import register_schema
from tests.checkpoints.helpers import get_tensor_bytes

TINY_RUN_OVERRIDES = [
    "env=gym",
    "total_timesteps=80",
    "log_every=20",
    "eval.every=40",
    "eval.episodes=2",
    "eval.final_episodes=3",
    "recipe.compile=false",
    "recipe.learning_starts=20",
    "recipe.batch_size=8",
    "recipe.buffer_size=200",
    "recipe.policy_kwargs.net_arch=[8]",
]
TOY_ENV_OVERRIDE = "env._target_=toy_envs.Toy"
IN_PROCESS_OVERRIDES = ["hydra.mode=MULTIRUN", "hydra/launcher=basic"]


def train(*overrides, output_dir="out"):
    """Run a tiny job or sweep in this process, and return its directory."""
    run_command(["train", *TINY_RUN_OVERRIDES, f"output_dir={output_dir}", *overrides])
    return Path(output_dir).absolute()


def read_record(run):
    return json.loads((run / "run.json").read_text())


def list_runs(sweep):
    return [sweep / name for name in json.loads((sweep / "sweep.json").read_text())["runs"]]


def resume(directory, *arguments):
    run_command(["resume", str(directory), *arguments])


def read_outcome(run):
    """Return everything that identical runs share: weights, optimizer state, curves and returns."""
    results = {key: value for key, value in read_record(run)["results"].items() if not key.endswith("_seconds")}
    time_columns = ["time/fps", "time/time_elapsed", "time/train_seconds"]
    models = [load_from_zip_file(run / name, load_data=False)[1] for name in ("model.zip", "best_model.zip")]
    return get_tensor_bytes(models), read_progress(run).drop(columns=time_columns).to_csv(), results


def read_progress(run):
    return pd.read_csv(run / "progress.csv").set_index("time/total_timesteps")


def compose_config(*overrides):
    register_schema()
    with initialize_config_module("sb3_qext.conf"):
        return compose("config", list(overrides), return_hydra_config=True)


def compose_settings(*overrides):
    config = compose_config(*overrides)
    with open_dict(config):
        del config["hydra"]
    config.output_dir = "unused"
    return OmegaConf.to_object(config)


def list_choices(group):
    return sorted(file.name.removesuffix(".yaml") for file in files("sb3_qext.conf").joinpath(group).iterdir())


@cache
def get_sweep_parameters(experiment):
    return compose_config(f"experiment={experiment}").hydra.sweeper.params


def list_sweep_values(experiment, key):
    values = get_sweep_parameters(experiment)[key]
    return list(OverridesParser.create().parse_override(f"{key}={values}").sweep_string_iterator())

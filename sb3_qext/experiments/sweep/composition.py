"""Composes the Hydra configs of a sweep's jobs in the parent process."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from sb3_qext.experiments.config.job import Job

_SEED_OVERRIDE = re.compile(r"seed=(\d+)")


class ConfigComposer:
    """Composing a config takes about 0.1 s, so jobs that differ only in their seed get copies of one config."""

    def __init__(self, loader: ConfigLoader, sweep_config: DictConfig) -> None:
        self._loader = loader
        self._sweep_config = sweep_config
        self._cached_configs: dict[tuple[str, ...], DictConfig] = {}

    def compose_config(self, overrides: Sequence[str]) -> DictConfig:
        """Return a job's config, with its ``hydra`` node."""
        seeds = [int(match[1]) for override in overrides if (match := _SEED_OVERRIDE.fullmatch(override))]
        cache_key = tuple(override for override in overrides if not _SEED_OVERRIDE.fullmatch(override))
        if cache_key not in self._cached_configs:
            self._cached_configs[cache_key] = self._loader.load_sweep_config(self._sweep_config, list(cache_key))
        config = copy.deepcopy(self._cached_configs[cache_key])
        for seed in seeds:
            config.seed = seed
            config.hydra.overrides.task.append(f"seed={seed}")
        return config


def set_job_number(config: DictConfig, job_number: int) -> None:
    with open_dict(config):
        config.hydra.job.id, config.hydra.job.num = str(job_number), job_number


def make_job(config: DictConfig, directory: Path) -> Job:
    """Return the job that Hydra's task function gets when it runs ``config`` in ``directory``."""
    config = copy.deepcopy(config)
    with open_dict(config):
        config.hydra.runtime.output_dir = str(directory)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
    return Job.from_hydra(config, HydraConfig.get())

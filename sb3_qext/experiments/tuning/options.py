"""The options of a search. Their defaults and descriptions are in ``conf/hydra/sweeper/tuning.yaml``."""

from dataclasses import dataclass, fields
from typing import Self

from omegaconf import DictConfig

from sb3_qext.experiments.errors import UsageError

_MINIMUM_VALUES = {"n_trials": 1, "n_seeds": 1, "n_validation_seeds": 0, "n_jobs": 1}


@dataclass(frozen=True)
class TuningOptions:
    n_trials: int
    n_seeds: int
    n_validation_seeds: int
    n_jobs: int | None
    sampler: DictConfig
    pruner: DictConfig | None
    search_space: str | None
    search_spaces: DictConfig

    @classmethod
    def from_dict(cls, values: dict[str, object]) -> Self:
        known_names = [field.name for field in fields(cls)]
        for name in values.keys() ^ known_names:
            raise UsageError(f"hydra.sweeper.{name} is unknown or missing. The options are: {', '.join(known_names)}.")
        for name, minimum in _MINIMUM_VALUES.items():
            value = values[name]
            if (type(value) is not int or value < minimum) and (name, value) != ("n_jobs", None):
                raise UsageError(f"hydra.sweeper.{name} must be an integer of at least {minimum}, got {value!r}.")
        options = cls(**values)  # type: ignore[arg-type]
        if options.search_space not in (None, "auto", *options.search_spaces):
            names = ", ".join(map(str, options.search_spaces))
            raise UsageError(f"hydra.sweeper.search_space must be auto, null, {names}, got {options.search_space!r}.")
        return options

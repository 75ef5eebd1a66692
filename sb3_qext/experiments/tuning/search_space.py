"""Converts Hydra's sweep syntax to Optuna's distributions, and sampled values back to overrides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_qext.experiments.config.class_defaults import get_family
from sb3_qext.experiments.config.overrides import get_override_key
from sb3_qext.experiments.config.settings import is_operational_setting
from sb3_qext.experiments.errors import UsageError

# Searching these would select the easiest task, the highest-scoring seed or the largest budget.
_UNSEARCHABLE_KEY = re.compile(r"(seed|total_timesteps|experiment|env|env\.(id|_target_|game|protocol)|eval(\..*)?)")
_SEARCH_SPACE_BY_CLASS_NAME = {
    "DQN": "discrete",
    "QRDQN": "discrete",
    "PPO": "ppo",
    "MaskablePPO": "ppo",
    "RecurrentPPO": "ppo",
    "SAC": "sac",
    "TD3": "td3",
}


@dataclass(frozen=True)
class Dimension:
    """One searched setting.

    :param definition: The override that defines it, such as ``recipe.batch_size=choice(32,64)``.
    :param is_complement: Whether ``distribution`` is that of ``1 - value``.
    """

    definition: str
    distribution: BaseDistribution
    is_complement: bool = False

    @classmethod
    def from_override(cls, override: Override) -> Self:
        key, sweep, definition = override.key_or_group, override.value(), str(override.input_line)
        if _UNSEARCHABLE_KEY.fullmatch(key) or is_operational_setting(key):
            hint = " hydra.sweeper.n_seeds sets the number of seeds." if key == "seed" else ""
            raise UsageError(f"{key} is not a hyperparameter and cannot be searched. Give it a single value.{hint}")
        try:
            if isinstance(sweep, IntervalSweep):
                is_complement = "log_complement" in sweep.tags
                return cls(definition, _convert_interval(sweep, is_complement), is_complement)
            if isinstance(sweep, RangeSweep) and isinstance(values := sweep.range(), range) and len(values) > 1:
                is_log = "log" in sweep.tags
                return cls(definition, IntDistribution(min(values), max(values), log=is_log, step=abs(values.step)))
            return cls(definition, CategoricalDistribution(list(override.sweep_string_iterator())))
        except ValueError as error:
            raise UsageError(f"The range of {key} is invalid: {error}") from None

    @property
    def key(self) -> str:
        return get_override_key(self.definition)

    @property
    def parameter_name(self) -> str:
        """The name in the Optuna study."""
        return f"1 - {self.key}" if self.is_complement else self.key

    def format_override(self, sample: object) -> str:
        """Floats are rounded to three significant digits, so that the printed value is the one that was run."""
        if isinstance(self.distribution, FloatDistribution) and isinstance(sample, float):
            rounded = min(max(float(f"{sample:.3g}"), self.distribution.low), self.distribution.high)
            sample = round(1 - rounded, 12) if self.is_complement else rounded
        return f"{self.definition.partition('=')[0]}={sample}"

    def format_example_override(self) -> str:
        distribution = self.distribution
        if isinstance(distribution, FloatDistribution | IntDistribution):
            return self.format_override(distribution.low)
        assert isinstance(distribution, CategoricalDistribution)
        return self.format_override(distribution.choices[0])


class SearchOverrides(NamedTuple):
    algo_overrides: list[list[str]]
    """For each study, the override that selects its algo, or no override for the default algo."""
    fixed_overrides: list[str]
    dimensions: list[Dimension]


def split_overrides(overrides: Sequence[str]) -> SearchOverrides:
    """A later override replaces an earlier one, except that a value before a range is the setting's default."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except HydraException as error:
        raise UsageError(f"Cannot parse the search space: {error}") from None
    algo_overrides: list[list[str]] = [[]]
    fixed_overrides, ranges = {}, {}
    for override in parsed:
        if override.is_sweep_override():
            ranges[override.key_or_group] = override
        else:
            fixed_overrides[override.key_or_group] = str(override.input_line)
            ranges.pop(override.key_or_group, None)
    if (algos := ranges.pop("algo", None)) is not None:
        fixed_overrides.pop("algo", None)
        algo_overrides = [[f"algo={name}"] for name in dict.fromkeys(algos.sweep_string_iterator())]
    dimensions = list(map(Dimension.from_override, ranges.values()))
    return SearchOverrides(algo_overrides, list(fixed_overrides.values()), dimensions)


def select_search_space(agent_class: type) -> str | None:
    """Return the key of ``hydra.sweeper.search_spaces`` for ``agent_class``, or None if there is none."""
    names = (_SEARCH_SPACE_BY_CLASS_NAME.get(base.__name__) for base in agent_class.__mro__)
    return get_family(agent_class) or next(filter(None, names), None)


def format_sample(dimensions: Sequence[Dimension], parameters: Mapping[str, object]) -> list[str]:
    """Return the overrides for a trial's ``parameters``."""
    return [dimension.format_override(parameters[dimension.parameter_name]) for dimension in dimensions]


def get_argument_name(key: str) -> str | None:
    """Return the constructor argument that a dotted ``key`` sets, or None if it sets none."""
    match key.split("."):
        case ["algo" | "recipe", name, *_] | ["per_algo", _, name, *_]:
            return name
    return None


def _convert_interval(sweep: IntervalSweep, is_complement: bool) -> BaseDistribution:
    start, end = sweep.start, sweep.end
    assert start is not None and end is not None
    if unknown_tags := sweep.tags - {"log", "log_complement"}:
        raise ValueError(f"expected the tag log or log_complement, got {min(unknown_tags)}.")
    if is_complement:
        if not start <= end < 1:
            raise ValueError(f"log_complement needs start <= end < 1, got {start} and {end}.")
        return FloatDistribution(round(1.0 - end, 12), round(1.0 - start, 12), log=True)
    if isinstance(start, int) and isinstance(end, int):
        return IntDistribution(start, end, log="log" in sweep.tags)
    return FloatDistribution(start, end, log="log" in sweep.tags)

"""Registers sb3_qext's agents with RL Baselines3 Zoo."""

import functools
from pathlib import Path
from typing import NamedTuple

import sb3_qext
from sb3_qext.extras import require_extra


class ZooEntry(NamedTuple):
    class_name: str
    settings_name: str
    """The stem of the YAML file with the default hyperparameters."""
    search_space: str | None
    """The Zoo's algorithm whose search space ``-optimize`` uses."""


# The Zoo's own `dqn` and `qrdqn` remain SB3's.
ZOO_ENTRIES = {
    "qext_dqn": ZooEntry("DQN", "discrete", "dqn"),
    "double_dqn": ZooEntry("DoubleDQN", "discrete", "dqn"),
    "dueling_dqn": ZooEntry("DuelingDQN", "discrete", "dqn"),
    "prioritized_dqn": ZooEntry("PrioritizedDQN", "discrete", "dqn"),
    "noisy_dqn": ZooEntry("NoisyDQN", "discrete", "dqn"),
    "c51": ZooEntry("C51", "discrete", "dqn"),
    "qext_qrdqn": ZooEntry("QRDQN", "discrete", "dqn"),
    "iqn": ZooEntry("IQN", "discrete", "dqn"),
    "munchausen_dqn": ZooEntry("MunchausenDQN", "discrete", "dqn"),
    "rainbow": ZooEntry("Rainbow", "discrete", "dqn"),
    "naf": ZooEntry("NAF", "continuous", "sac"),
    "continuous_dqn": ZooEntry("ContinuousDQN", "continuous", "sac"),
    "cem_dqn": ZooEntry("CEMDQN", "continuous", "sac"),
    "qt_opt": ZooEntry("QTOpt", "continuous", "sac"),
    "tabular": ZooEntry("TabularQLearning", "tabular", None),
    "fitted_q": ZooEntry("FittedQIteration", "fitted_q", None),
}


def get_settings_path(algo: str) -> Path:
    return Path(__file__).with_name(f"{ZOO_ENTRIES[algo].settings_name}.yml")


@functools.cache
def register_with_zoo() -> None:
    """Add the agents to the Zoo's ``--algo`` choices. Without ``--conf-file``, they use the packaged hyperparameters.

    This modifies ``rl_zoo3`` for the rest of the process. The Zoo's own algorithms are not affected.
    """
    with require_extra():
        from rl_zoo3 import ALGOS
        from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    for algo, entry in ZOO_ENTRIES.items():
        ALGOS[algo] = getattr(sb3_qext, entry.class_name)
        if entry.search_space:
            HYPERPARAMS_SAMPLER[algo] = HYPERPARAMS_SAMPLER[entry.search_space]
            HYPERPARAMS_CONVERTER[algo] = HYPERPARAMS_CONVERTER[entry.search_space]
    _install_default_config()


def _install_default_config() -> None:
    """Wrap one constructor, since the Zoo has no registry of hyperparameter files: it reads only its own directory."""
    from rl_zoo3.exp_manager import ExperimentManager

    original_init = ExperimentManager.__init__

    @functools.wraps(original_init)
    def initialize(self: object, args: object, algo: str, *positional: object, **keywords: object) -> None:
        if algo in ZOO_ENTRIES and not keywords.get("config"):
            keywords["config"] = str(get_settings_path(algo))
        original_init(self, args, algo, *positional, **keywords)  # type: ignore[arg-type]

    ExperimentManager.__init__ = initialize  # type: ignore[method-assign]

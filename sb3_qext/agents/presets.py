"""The published agents, as `DQN` with other defaults."""

from sb3_qext.agents.core.arguments import preset
from sb3_qext.agents.core.settings import AUTO_SETTINGS
from sb3_qext.agents.dqn import DQN


@preset(double=True)
class DoubleDQN(DQN):
    """`DQN` with Double Q-learning targets (van Hasselt et al. 2016)."""


@preset(dueling=True)
class DuelingDQN(DQN):
    """`DQN` with a dueling network (Wang et al. 2016)."""


@preset(prioritized=True)
class PrioritizedDQN(DQN):
    """`DQN` with prioritized replay (Schaul et al. 2016)."""


@preset(noisy=True)
class NoisyDQN(DQN):
    """`DQN` that explores with noisy layers in place of ε-greedy (Fortunato et al. 2018)."""


@preset(distribution="categorical")
class C51(DQN):
    """`DQN` with categorical returns (Bellemare et al. 2017), on a support that is fitted unless it is specified."""


@preset(
    distribution="quantile",
    learning_rate=5e-5,
    exploration_fraction=0.005,
    exploration_final_eps=0.01,
    max_grad_norm=None,
    policy_preset="qrdqn",
)
class QRDQN(DQN):
    """`DQN` with quantile regression (Dabney et al. 2017), and the defaults of sb3-contrib's ``QRDQN``."""


@preset(distribution="implicit")
class IQN(DQN):
    """`DQN` with an implicit quantile network (Dabney et al. 2018)."""


@preset(munchausen=True)
class MunchausenDQN(DQN):
    """`DQN` with Munchausen targets (Vieillard et al. 2020). Its Q-values are soft ones, and not Q*."""


@preset(
    double=True,
    dueling=True,
    n_steps=3,
    prioritized=True,
    distribution="categorical",
    noisy=True,
    gamma=0.993,
    final_learning_rate=0.0,
    learning_starts=1000,
    gradient_steps_per_env=True,
    loss="squared",
    epsilon_greedy=True,
    exploration_fraction=0.3,
    prioritized_alpha=0.5,
    layer_norm=True,
    normalize_rewards=True,
    noise_sigma=0.3,
    noise_interval=32,
    policy_preset="rainbow",
    **dict.fromkeys(AUTO_SETTINGS, "auto"),
)
class Rainbow(DQN):
    """All six extensions (Hessel et al. 2018), with the settings of ``recipe("classic_control")``.

    Those that are ``"auto"`` differ for images: a learning rate of 5e-4 (2e-3 for vectors), a buffer of 100,000
    (200,000), batches of 32 (128), a target update interval of 1,000 (125), and ``normalize_observations="all"``.
    """

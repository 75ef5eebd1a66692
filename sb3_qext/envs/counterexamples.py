"""Two small MDPs on which Q-learning is known to fail. Create them as ``sb3_qext.envs.counterexamples:<id>``."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_qext.checks import FINITE, NON_NEGATIVE, make_integer_rule


class MaximizationBias(gym.Env):
    """Example 6.7 of Sutton and Barto (2018): a negative mean reward that a maximum over estimates makes positive.

    In the start state, even actions lead to the noisy state and odd ones end the episode, both with reward 0. In the
    noisy state, every action has a normally distributed reward and ends the episode. So Q* is ``mean`` in the noisy
    state, and in the start state γ·``mean`` for even actions and 0 for odd ones.

    :param noise: The standard deviation of the noisy state's rewards.
    """

    START, NOISY = 0, 1

    def __init__(self, n_actions: int = 8, noise: float = 1.0, mean: float = -0.1) -> None:
        make_integer_rule(2).check("n_actions", n_actions)
        NON_NEGATIVE.check("noise", noise)
        FINITE.check("mean", mean)
        self.observation_space = spaces.Discrete(2)
        self.action_space = spaces.Discrete(n_actions)
        self._noise, self._mean = noise, mean
        self._state = self.START

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._state = self.START
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if self._state == self.NOISY:
            return self._state, float(self.np_random.normal(self._mean, self._noise)), True, False, {}
        terminated = bool(action % 2)
        self._state = self.START if terminated else self.NOISY
        return self._state, 0.0, terminated, False, {}


class Baird(gym.Env):
    """Baird's counterexample (1995), with the features of Example 11.1 of Sutton and Barto (2018).

    There are six upper states and a lower one, and no reward, so Q* is 0. The last action leads to the lower state,
    and each other one to a random upper state. Uniformly random actions are thus the example's behavior policy.
    """

    LOWER_STATE = 6
    FEATURES = np.vstack([np.c_[2 * np.eye(6), np.zeros(6), np.ones(6)], [0, 0, 0, 0, 0, 0, 1, 2]]).astype(np.float32)
    INITIAL_WEIGHTS = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 10.0, 1.0)
    """The weights of the last action's linear Q-function, from which it diverges."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 2, (8,))
        self.action_space = spaces.Discrete(7)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.FEATURES[self.np_random.integers(7)].copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        state = self.LOWER_STATE if action == self.LOWER_STATE else self.np_random.integers(self.LOWER_STATE)
        return self.FEATURES[state].copy(), 0.0, False, False, {}


gym.register("MaximizationBias-v0", f"{__name__}:MaximizationBias")
gym.register("Baird-v0", f"{__name__}:Baird", max_episode_steps=100)

"""Three small tasks, each designed so that one extension of DQN should help, for the reason that its paper gives.

Create them as ``sb3_qext.envs.diagnostic_tasks:<id>``. ``is_evaluation=True`` removes the zero-mean rewards and the
steps without a decision, so an episode is cheaper and less noisy, and every policy has the same expected return.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

type Info = dict[str, object]
type StepResult = tuple[np.ndarray, float, bool, bool, Info]


class OverestimationTask(gym.Env[np.ndarray, np.int64]):
    """Odd actions accept an observed payoff from U(0, 4). Even actions decline it, for ten rewards from N(0, 1).

    Accepting is optimal, with an expected return of 2. The maximum over 30 noisy estimates biases the value of
    declining upward in each of the ten steps, which Double DQN corrects (van Hasselt et al. 2016).
    """

    MAX_PAYOFF, NOISY_STEP_COUNT, ACTION_COUNT = 4.0, 10, 30

    def __init__(self, is_evaluation: bool = False) -> None:
        self.observation_space = spaces.Box(0, 1, (2,))
        self.action_space = spaces.Discrete(self.ACTION_COUNT)
        self._is_evaluation = is_evaluation

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._payoff_fraction, self._step_count = self.np_random.random(), 0
        return self._get_observation(), {}

    def step(self, action: np.int64) -> StepResult:
        if self._step_count == 0 and action % 2:
            return self._get_observation(), self._payoff_fraction * self.MAX_PAYOFF, True, False, {}
        self._payoff_fraction, self._step_count = 0.0, self._step_count + 1
        if self._is_evaluation:
            return self._get_observation(), 0.0, True, False, {}
        is_terminal = self._step_count == self.NOISY_STEP_COUNT
        return self._get_observation(), self.np_random.normal(), is_terminal, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self._payoff_fraction, self._step_count / self.NOISY_STEP_COUNT], np.float32)


class SimilarActionsTask(gym.Env[np.ndarray, np.int64]):
    """One step with 30 actions. The reward is a large zero-mean function of the observation, plus 1 for one action.

    The optimal expected return is 1. A dueling head learns the common function once, and a plain head has to learn it
    for each action (Wang et al. 2016).
    """

    ACTION_COUNT = 30

    def __init__(self, is_evaluation: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 1, (4,))
        self.action_space = spaces.Discrete(self.ACTION_COUNT)
        self._amplitude = 0.0 if is_evaluation else 3.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._observation = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self._observation, {}

    def step(self, action: np.int64) -> StepResult:
        state_value = self._amplitude * np.sin(3 * self._observation[1:]).sum()
        advantage = action == int(self._observation[0] > 0)
        return self._observation.copy(), float(state_value + advantage), True, False, {}


class RareRewardTask(gym.Env[np.ndarray, np.int64]):
    """After 80 steps without reward, the last step has reward 1 if the action equals the parity of four observed signs.

    The optimal return is 1, and a random policy's is 0.5. Uniform replay seldom samples the last step, and prioritized
    replay repeats it until it is learned (Schaul et al. 2016).
    """

    SIGN_COUNT, DELAY = 4, 80

    def __init__(self, is_evaluation: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 1, (self.SIGN_COUNT + 1,))
        self.action_space = spaces.Discrete(2)
        self._delay = 0 if is_evaluation else self.DELAY

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._remaining_delay = self._delay
        return self._sample_observation(), {}

    def step(self, action: np.int64) -> StepResult:
        if self._remaining_delay == 0:
            return self._observation.copy(), float(action == (self._observation[:-1].prod() > 0)), True, False, {}
        self._remaining_delay -= 1
        return self._sample_observation(), 0.0, False, False, {}

    def _sample_observation(self) -> np.ndarray:
        self._observation = np.sign(self.np_random.random(self.SIGN_COUNT + 1, np.float32) - 0.5)
        self._observation[-1] = self._remaining_delay == 0
        return self._observation


# Each goal is 80% of the way from a random policy's return to the optimum.
gym.register("Overestimation-v0", f"{__name__}:OverestimationTask", reward_threshold=1.8)
gym.register("SimilarActions-v0", f"{__name__}:SimilarActionsTask", reward_threshold=0.8)
gym.register("RareReward-v0", f"{__name__}:RareRewardTask", reward_threshold=0.9)

"""Exploration strategies: ε-greedy, Gaussian action noise, and network noise that is held for several steps."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from sb3_qext.agents.core.action_codecs import ActionCodec
from sb3_qext.randomness import GeneratorRandomness, Randomness, RepeatedNoise


class EpsilonGreedy:
    """Samples independently for each env. In SB3, either all envs explore or none does."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec

    def select_actions(
        self,
        select_greedy: Callable[[], np.ndarray],
        epsilon: float,
        env_count: int,
        generator: np.random.Generator,
        masks: np.ndarray | None,
        action_noise: ActionNoise | None = None,
    ) -> np.ndarray:
        """Return ``[envs, action dimensions]`` in the stored form. ``select_greedy`` is called only if it is needed."""
        if epsilon == 0:
            return select_greedy()
        samples = [generator.random()] if env_count == 1 else generator.random(env_count).tolist()
        if min(samples) >= epsilon:
            return select_greedy()
        random_actions = self._codec.sample_actions(env_count, generator, masks)
        if max(samples) < epsilon:
            return random_actions
        return np.where(np.less(samples, epsilon)[:, None], random_actions, select_greedy())


class GaussianExploration(EpsilonGreedy):
    """Adds ``action_noise``, or else Gaussian noise, to ε-greedy actions that are scaled to [-1, 1]."""

    def __init__(self, codec: ActionCodec, standard_deviation: float) -> None:
        super().__init__(codec)
        self._standard_deviation = standard_deviation

    def select_actions(
        self,
        select_greedy: Callable[[], np.ndarray],
        epsilon: float,
        env_count: int,
        generator: np.random.Generator,
        masks: np.ndarray | None,
        action_noise: ActionNoise | None = None,
    ) -> np.ndarray:
        actions = super().select_actions(select_greedy, epsilon, env_count, generator, masks)
        if action_noise is None:
            noise = self._standard_deviation * generator.standard_normal(actions.shape, np.float32)
        else:
            noise = action_noise().reshape(actions.shape)
        return np.clip(actions + noise, -1, 1, dtype=np.float32)


class ActingNoise:
    """The sample of the network's noise that action selection uses for ``noise_interval`` steps."""

    def __init__(self) -> None:
        self.period, self.key = -1, 0
        self._noise: RepeatedNoise | None = None
        self._source: GeneratorRandomness | None = None

    def get_randomness(self, period: int, source: GeneratorRandomness) -> Randomness:
        if period != self.period:
            self.period, self.key, self._noise = period, int(source.generator.integers(2**63)), None
        if self._noise is None or source is not self._source:
            self._noise, self._source = RepeatedNoise(self.key, source), source
        return self._noise

    def state_dict(self) -> dict[str, int]:
        return {"period": self.period, "key": self.key}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.period, self.key, self._noise = state.get("period", self.period), state.get("key", self.key), None

    def __getstate__(self) -> dict[str, object]:
        # The cached sample cannot be pickled, and is rebuilt from the key.
        return vars(self) | {"_noise": None}


def vectorize_action_noise(noise: ActionNoise | None, env_count: int) -> ActionNoise | None:
    if noise is None or getattr(noise, "n_envs", 1) == env_count:
        return noise
    return VectorizedActionNoise(getattr(noise, "base_noise", noise), env_count)


def get_action_noise_state(noise: ActionNoise) -> list[dict[str, object]]:
    """Return the numeric attributes of each env's noise, since SB3's classes have no ``state_dict``."""
    return [
        {name: value for name, value in vars(env_noise).items() if isinstance(value, int | float | np.ndarray)}
        for env_noise in getattr(noise, "noises", [noise])
    ]


def load_action_noise_state(noise: ActionNoise, state: list[dict[str, object]]) -> None:
    for env_noise, attributes in zip(getattr(noise, "noises", [noise]), copy.deepcopy(state), strict=True):
        vars(env_noise).update(attributes)

"""Runs greedy evaluation episodes on fixed seeds, without affecting training."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_qext.agents.core.action_codecs import DiscreteCodec
from sb3_qext.envs.atari import is_ale_env
from sb3_qext.envs.global_generators import fork_global_generators
from sb3_qext.envs.masks import MASK_METHOD
from sb3_qext.envs.observation_masks import ObservationMask
from sb3_qext.envs.step_hooks import convert_reward
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.overestimation import BiasProbe


class EnvFactory(Protocol):
    def __call__(self, *, for_scores: bool) -> gym.Env:
        """:param for_scores: False for an env with the rewards that the agent is trained on."""


@dataclass
class Episode:
    total_reward: float = 0.0
    length: int = 0
    reached_step_limit: bool = False


class Evaluator:
    """Evaluates a model's deterministic policy on separate envs, with action masks and recurrent state."""

    def __init__(self, model: BaseAlgorithm, make_env: EnvFactory, settings: EvalSettings, seed: int = 0) -> None:
        self._model = model
        self._settings = settings
        with fork_global_generators(seed=0):
            self._envs = [make_env(for_scores=True) for _ in range(settings.n_envs)]
            self._probe_envs = [make_env(for_scores=False) for _ in range(min(settings.n_envs, settings.bias_episodes))]
        # sb3-contrib's MaskablePPO has no `use_masking` attribute.
        accepts_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._uses_env_masks = getattr(model, "use_masking", accepts_masks) and has_mask_method(self._envs[0])
        self.bias_probe = None
        if settings.bias_episodes:
            envs = DummyVecEnv([lambda env=env: env for env in self._probe_envs])  # type: ignore[misc]
            self.bias_probe = BiasProbe(envs, settings.bias_episodes, seed=seed)
            self.bias_probe.check(model)

    def run_episodes(self, seeds: Sequence[int]) -> list[Episode]:
        """Run one episode per seed."""
        env_count = len(self._envs)
        with fork_global_generators(seeds[0]):
            batches = [self._run_batch(seeds[start : start + env_count]) for start in range(0, len(seeds), env_count)]
        return [episode for batch in batches for episode in batch]

    def close(self) -> None:
        for env in (*self._envs, *self._probe_envs):
            env.close()

    def _run_batch(self, seeds: Sequence[int]) -> list[Episode]:
        mask_source = getattr(self._model.policy, "mask_source", None)
        observation_mask = mask_source and mask_source.observation_mask
        runners = [
            EpisodeRunner(env, seed, self._settings, self._uses_env_masks, observation_mask)
            for env, seed in zip(self._envs, seeds, strict=False)
        ]
        state = None
        while active_runners := [runner for runner in runners if not runner.done]:
            # The layout of a recurrent state is the policy's own, so finished episodes then stay in the batch.
            batch = active_runners if state is None else runners
            actions, state = self._predict_actions(batch, state)
            for runner, action in zip(batch, actions, strict=True):
                if not runner.done:
                    runner.step(action)
        return [runner.episode for runner in runners]

    def _predict_actions(
        self, runners: Sequence[EpisodeRunner], state: tuple[np.ndarray, ...] | None
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        observations = [runner.observation for runner in runners]
        batch: Any
        if isinstance(observations[0], dict):
            batch = {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
        elif isinstance(self._envs[0].observation_space, gym.spaces.Tuple):
            batch = tuple(map(np.stack, zip(*observations, strict=True)))
        else:
            batch = np.stack(observations)
        # `normalize_obs` reads the training statistics and does not update them.
        if (normalizer := self._model.get_vec_normalize_env()) is not None:
            batch = normalizer.normalize_obs(batch)
        kwargs: dict[str, Any] = {}
        if self._uses_env_masks:
            kwargs["action_masks"] = np.array([runner.action_mask for runner in runners])
        if state is not None:
            kwargs |= {"state": state, "episode_start": np.zeros(len(runners), dtype=bool)}
        return self._model.predict(batch, deterministic=True, **kwargs)


class EpisodeRunner:
    """One evaluation episode in progress. It replaces an action by a random legal one with ``settings.epsilon``.

    :param uses_env_masks: Whether to read the action masks from the env's ``action_masks`` method.
    :param observation_mask: Otherwise, the entry of the observation that contains them.
    """

    def __init__(
        self,
        env: gym.Env,
        seed: int,
        settings: EvalSettings,
        uses_env_masks: bool,
        observation_mask: ObservationMask | None,
    ) -> None:
        self._env = env
        self._settings = settings
        self._codec = DiscreteCodec(env.action_space) if uses_env_masks or observation_mask else None
        self._uses_env_masks, self._observation_mask = uses_env_masks, observation_mask
        # Independent of the env's generator, which has the same seed.
        self._generator = np.random.default_rng([seed, 1])
        # A copy, because envs of one class may share their action space with the training env.
        self._action_space = copy.deepcopy(env.action_space)
        self._action_space.seed(int(self._generator.integers(2**31)))
        # SB3's EpisodicLifeEnv would continue a game that reached the step limit.
        if env.has_wrapper_attr("was_real_done"):
            env.set_wrapper_attr("was_real_done", True)
        self.observation, _ = env.reset(seed=seed)
        self.action_mask = self._read_action_mask()
        self._atari_monitor = unwrap_wrapper(env, Monitor) if is_ale_env(env) else None
        self.episode = Episode()
        self.done = False

    def step(self, action: object) -> None:
        if self._generator.random() < self._settings.epsilon:
            action = self._sample_action()
        self.observation, reward, terminated, truncated, _ = self._env.step(action)
        self.episode.total_reward += float(convert_reward(reward))
        if isinstance(self._atari_monitor, Monitor):
            # The wrappers may clip the rewards, and report a lost life as a termination.
            self.episode.total_reward = sum(self._atari_monitor.rewards)
            if terminated and not self._atari_monitor.needs_reset:
                (self.observation, _), terminated = self._env.reset(), False
        self.episode.length += 1
        has_ended = bool(terminated or truncated)
        self.episode.reached_step_limit = not has_ended and self.episode.length >= self._settings.max_episode_steps
        self.done = has_ended or self.episode.reached_step_limit
        if not self.done:
            self.action_mask = self._read_action_mask()

    def _read_action_mask(self) -> np.ndarray | None:
        if self._uses_env_masks:
            return self._env.get_wrapper_attr(MASK_METHOD)()
        return None if self._observation_mask is None else self._observation_mask.read(self.observation)[0]

    def _sample_action(self) -> object:
        if (codec := self._codec) is None or self.action_mask is None:
            return self._action_space.sample()
        return codec.to_env(codec.sample_actions(1, self._generator, codec.choices.convert_masks(self.action_mask, 1)))[
            0
        ]


def has_mask_method(env: gym.Env) -> bool:
    return env.has_wrapper_attr(MASK_METHOD)

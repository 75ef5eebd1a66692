"""Compares an agent's Q-values with the discounted returns of its greedy policy."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol, cast, runtime_checkable

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_qext.checks import COUNT, FLAG, make_integer_rule
from sb3_qext.choices import Choices
from sb3_qext.envs.global_generators import fork_global_generators
from sb3_qext.envs.masks import MaskTracker, has_masks
from sb3_qext.envs.nested import flatten_if_nested
from sb3_qext.envs.step_hooks import guard_steps
from sb3_qext.envs.vec_env_api import has_env_attribute
from sb3_qext.tensors import ArrayTree, StateDict, map_observations

# An episode continues after the last measured state until the discount falls to this weight, or for this many steps.
TAIL_WEIGHT, MAX_TAIL_STEPS = 1e-3, 10_000
# The number of steps that are measured in an episode of an env without a time limit.
DEFAULT_MEASURED_STEPS = 1000
_TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"


@runtime_checkable
class QValueAgent(Protocol):
    """An agent of this library, or a user's agent with the same ``q_values``."""

    gamma: float
    q_values: Callable[..., np.ndarray]


class DiscreteAgent(QValueAgent, Protocol):
    """The settings of the ``"discrete"`` family. The ``"tabular"`` family has ``use_masking`` too."""

    use_masking: bool
    branching: bool | str


class BiasEstimate(NamedTuple):
    """Means over the states that the greedy policy visited, in the units of the env's rewards."""

    predicted_q: float
    discounted_return: float
    bias: float
    bootstrapped_share: float
    """The weight in the returns of the agent's own Q-values, which replace the rewards after a truncation."""


class BiasProbe:
    """Measures the `BiasEstimate` of an agent that has ``q_values``, or of SB3's ``DQN``.

    A Q-value bootstraps through time limits, so a return that stopped at one would be too small. The probe disables
    the env's ``TimeLimit``, measures the states up to it, and continues until the discount makes the rest negligible.

    :param env: An env, VecEnv or id, separate from the training env and with its wrappers except ``VecNormalize``.
    :param n_episodes: Episodes per measurement, which a VecEnv runs in parallel.
    :param past_time_limit: False for an env that cannot continue. The agent's Q-value then estimates the remainder.
    :param seed: Each measurement draws new episode seeds from it, so that sampling errors are independent.
    """

    def __init__(
        self, env: gym.Env | VecEnv | str, n_episodes: int = 10, *, past_time_limit: bool = True, seed: int = 0
    ) -> None:
        COUNT.check("n_episodes", n_episodes)
        FLAG.check("past_time_limit", past_time_limit)
        make_integer_rule(0).check("seed", seed)
        if isinstance(env, str):
            env_id = env
            env = DummyVecEnv([lambda: flatten_if_nested(gym.make(env_id))] * min(n_episodes, 10))
        vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: flatten_if_nested(env)])
        # The model's own statistics are applied instead.
        self._env: VecEnv = vec_env.venv if isinstance(vec_env, VecNormalize) else vec_env
        if unwrap_vec_normalize(self._env) is not None:
            raise ValueError(
                f"Expected `VecNormalize` as the outermost wrapper of `env`, got `{type(vec_env).__name__}`. Apply it "
                "last, or omit it: the probe uses the model's statistics."
            )
        self._n_episodes = n_episodes
        self._past_time_limit = past_time_limit
        self._seed_generator = np.random.default_rng(seed)

    def state_dict(self) -> StateDict:
        return {"seed_generator": self._seed_generator.bit_generator.state}

    def load_state_dict(self, state: StateDict) -> None:
        self._seed_generator.bit_generator.state = state["seed_generator"]

    def check(self, model: BaseAlgorithm) -> None:
        """Raise a ValueError if ``model`` cannot be measured on the probe's env."""
        if not isinstance(model, QValueAgent | DQN):
            raise ValueError(
                f"`model` must have `q_values` or be SB3's DQN, and {type(model).__name__} has no Q-values."
            )
        if model.env is not None and _get_unwrapped_ids(model.env) & _get_unwrapped_ids(self._env):
            raise ValueError("Measuring would reset the training env. Pass a separate env to measure the bias on.")
        if self._env.action_space != model.action_space:
            raise ValueError(f"The env's actions are {self._env.action_space}, and the model's {model.action_space}.")

    def measure(self, model: BaseAlgorithm) -> BiasEstimate:
        self.check(model)
        episodes: list[np.ndarray] = []
        uses_masks = _get_family(model) in ("discrete", "tabular") and cast(DiscreteAgent, model).use_masking
        with self._disable_time_limit() as measured_steps, guard_steps(self._env, report_masks=uses_masks):
            while len(episodes) < self._n_episodes:
                seed = int(self._seed_generator.integers(2**31))
                with fork_global_generators(seed):
                    episodes += self._run_episodes(model, seed, measured_steps, uses_masks)
        predicted, actual, weight = np.concatenate(episodes[: self._n_episodes]).mean(axis=0).tolist()
        normalizer = model.get_vec_normalize_env()
        scale = 1.0 if normalizer is None else float(normalizer.unnormalize_reward(np.array(1.0)))
        return BiasEstimate(predicted * scale, actual * scale, (predicted - actual) * scale, weight)

    def record(self, model: BaseAlgorithm) -> BiasEstimate:
        """Measure, and record the metrics in the model's logger."""
        estimate = self.measure(model)
        for name, value in estimate._asdict().items():
            model.logger.record(f"overestimation/{name}", value)
        return estimate

    @contextlib.contextmanager
    def _disable_time_limit(self) -> Iterator[int]:
        """Yield the number of steps to measure."""
        env = self._env
        limits = env.get_attr(_TIME_LIMIT_ATTRIBUTE) if has_env_attribute(env, _TIME_LIMIT_ATTRIBUTE) else []
        disabled_limits = limits if self._past_time_limit else []
        if disabled_limits:
            env.env_method("set_wrapper_attr", _TIME_LIMIT_ATTRIBUTE, sys.maxsize)
        try:
            yield min(limits, default=DEFAULT_MEASURED_STEPS)
        finally:
            for index, limit in enumerate(disabled_limits):
                env.env_method("set_wrapper_attr", _TIME_LIMIT_ATTRIBUTE, limit, indices=index)

    def _run_episodes(self, model: BaseAlgorithm, seed: int, measured_steps: int, uses_masks: bool) -> list[np.ndarray]:
        """Run one episode per env, and return ``[measured steps, 3]`` for each: Q-value, return, bootstrap weight."""
        env, normalizer, gamma = self._env, model.get_vec_normalize_env(), cast(QValueAgent, model).gamma
        select_actions, tail_steps = partial(_select_greedy_actions, model), _count_tail_steps(gamma)
        env.seed(seed)
        observations = env.reset()
        steps: list[np.ndarray] = []
        # For each env whose episode has ended: its length, and the value and bootstrap weight of the remainder.
        episode_ends: dict[int, tuple[int, float, float]] = {}
        tracker = MaskTracker(env) if uses_masks and has_masks(env) else None
        actions, values = select_actions(observations, tracker.get_masks(observations) if tracker else None)
        while len(episode_ends) < env.num_envs and len(steps) < measured_steps + tail_steps:
            observations, rewards, dones, infos = env.step(actions)
            next_masks = tracker.process_step(observations, dones, infos) if tracker else None
            steps.append(np.stack([values, rewards if normalizer is None else normalizer.normalize_reward(rewards)]))
            for index in set(np.flatnonzero(dones).tolist()) - episode_ends.keys():
                episode_ends[index] = len(steps), 0.0, 0.0
                if infos[index].get("TimeLimit.truncated"):
                    final_mask = None if next_masks is None else next_masks[index]
                    _, final_value = select_actions(infos[index]["terminal_observation"], final_mask)
                    episode_ends[index] = len(steps), final_value.item(), 1.0
            actions, values = select_actions(observations, tracker.get_masks(observations) if tracker else None)
        episodes = []
        for index, (predicted, rewards) in enumerate(np.array(steps, float).transpose(2, 1, 0)):
            length, discounted_return, weight = episode_ends.get(index, (len(steps), float(values[index]), 1.0))
            if index not in episode_ends and gamma**MAX_TAIL_STEPS <= TAIL_WEIGHT:
                # A diverged Q-value would dominate even at this weight, so the last rewards are extrapolated.
                discounted_return, weight = rewards[-tail_steps:].mean() / (1 - gamma), 0.0
            rows = np.empty((length, 3))
            for step in reversed(range(length)):
                discounted_return, weight = rewards[step] + gamma * discounted_return, gamma * weight
                rows[step] = predicted[step], discounted_return, weight
            episodes.append(rows[:measured_steps])
        return episodes


class OverestimationCallback(BaseCallback):
    """Logs a `BiasEstimate` under ``overestimation/``, without changing what the agent learns.

    It measures every ``eval_freq`` env steps and at the end. ``history`` maps each of those steps to its estimate.
    The other arguments are `BiasProbe`'s.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv | str,
        eval_freq: int = 5000,
        n_episodes: int = 10,
        *,
        past_time_limit: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        COUNT.check("eval_freq", eval_freq)
        self.history: dict[int, BiasEstimate] = {}
        self._eval_freq = eval_freq
        self._probe = BiasProbe(eval_env, n_episodes, past_time_limit=past_time_limit, seed=seed)
        self._last_measured_step = 0

    def state_dict(self) -> StateDict:
        return {
            "history": [(step, *estimate) for step, estimate in self.history.items()],
            "last_measured_step": self._last_measured_step,
            "probe": self._probe.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.history.clear()
        self.history.update({step: BiasEstimate(*metrics) for step, *metrics in state["history"]})
        self._last_measured_step = state["last_measured_step"]
        self._probe.load_state_dict(state["probe"])

    def _on_training_start(self) -> None:
        self._probe.check(self.model)
        self._last_measured_step = self.num_timesteps

    def _on_step(self) -> bool:
        if self.num_timesteps // self._eval_freq > self._last_measured_step // self._eval_freq:
            self._log_estimate()
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps > self._last_measured_step:
            self._log_estimate()

    def _log_estimate(self) -> None:
        step = self._last_measured_step = self.model.num_timesteps
        self.history[step] = self._probe.record(self.model)
        self.logger.record("time/total_timesteps", step, exclude="tensorboard")
        self.logger.dump(step)


def _get_family(model: BaseAlgorithm) -> str | None:
    """Return None for an agent of another library."""
    return getattr(model, "family", None)


def _select_greedy_actions(
    model: BaseAlgorithm, observations: ArrayTree, masks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the greedy legal actions and their Q-values."""
    if (normalizer := model.get_vec_normalize_env()) is not None:
        observations = normalizer.normalize_obs(map_observations(np.asarray, observations))
    if not isinstance(model, QValueAgent):
        model.policy.set_training_mode(False)
        with th.no_grad():
            values = cast(DQN, model).q_net(model.policy.obs_to_tensor(observations)[0]).cpu().numpy()
        return values.argmax(axis=-1), values.max(axis=-1)
    mask_arguments = {} if masks is None else {"action_masks": masks}
    actions, _ = model.predict(observations, deterministic=True, **mask_arguments)  # type: ignore[arg-type]
    if isinstance(model.action_space, gym.spaces.Box):
        return actions, model.q_values(observations, actions)
    values, choices = np.atleast_2d(model.q_values(observations)), Choices(model.action_space)
    indices = np.reshape(actions, (len(values), -1)) - choices.starts
    is_branching = _get_family(model) == "discrete" and choices.should_branch(cast(DiscreteAgent, model).branching)
    columns = indices + choices.offsets if is_branching else indices @ choices.strides[:, None]
    return actions, np.take_along_axis(values, columns, axis=1).mean(axis=1)


def _count_tail_steps(gamma: float) -> int:
    if gamma**MAX_TAIL_STEPS > TAIL_WEIGHT:
        return MAX_TAIL_STEPS
    return math.ceil(math.log(TAIL_WEIGHT, gamma)) if gamma else 0


def _get_unwrapped_ids(env: VecEnv) -> set[int]:
    """Return the object ids of the unwrapped VecEnv, and of its sub-envs if they are in this process."""
    inner = env.unwrapped
    sub_envs = inner.envs if isinstance(inner, DummyVecEnv) else []
    return {id(inner), *(id(sub_env.unwrapped) for sub_env in sub_envs)}

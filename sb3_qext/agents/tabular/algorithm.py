"""Q-learning and Double Q-learning on a table."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TrainFreq, TrainFrequencyUnit

from sb3_qext.agents.core.action_codecs import DiscreteCodec
from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.core.rollout_algorithm import RolloutAlgorithm
from sb3_qext.agents.serialization.normalization_state import check_evaluation_env
from sb3_qext.agents.tabular.state_index import Bins
from sb3_qext.agents.tabular.table import TabularPolicy
from sb3_qext.checks import FINITE, FRACTION, POSITIVE, Rule, make_choice_rule, make_number_rule
from sb3_qext.containers import convert_containers
from sb3_qext.files import File
from sb3_qext.tensors import ArrayTree

# Steps between the callbacks' `on_rollout_start` and `on_rollout_end`. The table is updated at every step.
ROLLOUT_STEPS = 100
# The logged TD error is a moving average over about this many updates.
TD_ERROR_WINDOW = 1000


class TabularQLearning(RolloutAlgorithm):
    """ε-greedy Q-learning with one value per state and action, as in ``TabularQLearning("TabularPolicy", env)``.

    Observations are Discrete, MultiDiscrete, MultiBinary or Box, or a Tuple or Dict of those. Arguments that are not
    listed have the same meaning as in `DQN`.

    :param learning_rate: The step size: a number, a schedule of the progress remaining, or ``"visits"``.
    :param double: Learn two tables, each of which evaluates the other's greedy action.
    :param bins: How to discretize Box observations: a number of equal bins, or a list with an entry per dimension that
        is a number or the edges between its bins. By default, 10 bins, or one per value for a Box of integers.
    :param visit_exponent: With ``"visits"``, the n-th update of an entry has the step size 1 / n^exponent.
    :param initial_q: The initial value of every entry.
    :param max_table_bytes: A larger table raises a ValueError.
    :param device: Accepted as in every SB3 algorithm. The table is a NumPy array.
    """

    family = "tabular"
    SETTING_RULES: ClassVar = {
        "learning_rate": FRACTION | make_choice_rule("visits") | Rule("a schedule", callable),
        "visit_exponent": make_number_rule("a number above 0 and up to 1", lambda exponent: 0 < exponent <= 1),
        "initial_q": FINITE,
        "max_table_bytes": POSITIVE,
    }
    FROZEN_SETTINGS = ("double", "bins", "initial_q", "action_mask_key")
    STATE_ATTRIBUTES = (*RolloutAlgorithm.STATE_ATTRIBUTES, "_td_error")
    BUILD_ATTRIBUTES = (*RolloutAlgorithm.BUILD_ATTRIBUTES, "_saved_bins")

    policy: TabularPolicy  # type: ignore[assignment]
    learning_rate: float | Schedule | Literal["visits"]  # type: ignore[assignment]
    train_freq: TrainFreq  # type: ignore[assignment]
    _codec: DiscreteCodec
    _states: list[int]
    """The state indices of ``_last_obs``."""
    _saved_bins: str | None = None

    def __init__(
        self,
        policy: Literal["TabularPolicy"],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | Literal["visits"] = "visits",
        gamma: float = 0.99,
        *,
        double: bool = False,
        bins: Bins = None,
        visit_exponent: float = 0.55,
        initial_q: float = 0.0,
        use_masking: bool = True,
        action_mask_key: str | None = "auto",
        exploration_fraction: float = 0.5,
        exploration_steps: int | None = None,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.1,
        max_table_bytes: float = 2e9,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "cpu",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            gamma=gamma,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self.double = double
        self.bins = convert_containers(bins)
        self.visit_exponent = visit_exponent
        self.initial_q = initial_q
        self.use_masking = use_masking
        self.action_mask_key = action_mask_key
        self.exploration_fraction = exploration_fraction
        self.exploration_steps = exploration_steps
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_table_bytes = max_table_bytes
        self.exploration_rate = 0.0
        self._td_error = 0.0
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> str:  # type: ignore[override]
        # There is only one policy class, so the model stores its name.
        return policy_name

    def _setup_model(self) -> None:
        BaseAgent._setup_model(self)
        make_choice_rule("TabularPolicy").check("policy", self.policy_class)
        self._check_saved_bins()
        self._check_vec_normalize()
        self.exploration_schedule = self._make_exploration_schedule()
        self.train_freq = TrainFreq(ROLLOUT_STEPS, TrainFrequencyUnit.STEP)
        self._codec = DiscreteCodec(self.action_space)
        self.set_random_seed(self.seed)
        self.policy = TabularPolicy(
            self.observation_space,
            self.action_space,
            bins=self.bins,
            double=self.double,
            initial_q=self.initial_q,
            max_table_bytes=self.max_table_bytes,
            mask_source=self._make_mask_source(),
        )
        self._record_settings()

    def _setup_lr_schedule(self) -> None:
        """`_get_step_size` reads ``learning_rate`` directly."""

    def _check_saved_bins(self) -> None:
        bins = json.dumps(self.bins, default=lambda entry: np.asarray(entry).tolist())
        if self._saved_bins not in (None, bins):
            raise ValueError(f"`bins` cannot change to {bins}: the saved table was built with {self._saved_bins}.")
        self._saved_bins = bins

    def _check_vec_normalize(self) -> None:
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            raise ValueError(
                "VecNormalize's running statistics would change the bin of an observation. Pass `norm_obs=False`."
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_codec", "_states"]

    @classmethod
    def load(  # type: ignore[override]
        cls, path: File, env: GymEnv | None = None, device: th.device | str = "cpu", *args: Any, **kwargs: Any
    ) -> Self:
        """``device`` is ignored: the table stays on the CPU, and not every device supports float64."""
        return super().load(path, env, "cpu", *args, **kwargs)

    @property
    def q_table(self) -> np.ndarray:
        """The values, with an axis for each scalar in an observation and a last one for the action.

        With `double` it is a read-only mean of the two tables, and assigning to it sets both.
        """
        table = self.policy.values.mean(axis=0) if self.double else self.policy.values[0]
        table.flags.writeable = not self.double
        return table.reshape(*self.policy.index.shape, -1)

    @q_table.setter
    def q_table(self, table: np.ndarray) -> None:
        if np.shape(table) != self.q_table.shape:
            raise ValueError(f"`q_table` has the shape {self.q_table.shape}, not {np.shape(table)}.")
        self.policy.values[:] = np.reshape(table, self.policy.values.shape[1:])

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "TabularQLearning",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's algorithms do, with one update for each step of each env."""
        self._check_vec_normalize()
        with self._open_learn_scope():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._states = self.policy.index.get_states(self._last_obs)
            callback.on_training_start(locals(), globals())
            while (remaining_steps := math.ceil((total_timesteps - self.num_timesteps) / self.n_envs)) > 0:
                steps = TrainFreq(min(remaining_steps, ROLLOUT_STEPS), TrainFrequencyUnit.STEP)
                rollout = self.collect_rollouts(self.env, callback, steps, None, log_interval=log_interval)  # type: ignore[arg-type]
                if not rollout.continue_training:
                    break
            callback.on_training_end()
        return self

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._last_obs is not None:
            self._states = self.policy.index.get_states(self._last_obs)

    def _select_greedy_actions(self, observations: ArrayTree, masks: np.ndarray | None) -> np.ndarray:
        return self._select_actions(self._states, self._generators["exploration"], masks)

    def _select_actions(
        self, states: list[int], generator: np.random.Generator, masks: np.ndarray | None
    ) -> np.ndarray:
        rows = zip(states, self._expand_masks(masks, len(states)), strict=True)
        actions = [self.policy.select_action(state, generator, mask) for state, mask in rows]
        return self._codec.choices.combinations.take(actions, axis=0)

    def _expand_masks(self, masks: np.ndarray | None, row_count: int) -> Iterable[np.ndarray | None]:
        """Return a mask over the table's action axis for each row."""
        return [None] * row_count if masks is None else self._codec.choices.get_legal_combinations(masks)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: ArrayTree,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Apply the envs' updates sequentially, so that two envs in the same state both contribute."""
        index, generator, tracker = self.policy.index, self._generators["replay"], self._mask_tracker
        states, self._states, self._last_obs = self._states, index.get_states(new_obs), new_obs
        actions = buffer_action.dot(self._codec.choices.strides).tolist()
        masks = self._expand_masks(None if tracker is None else tracker.process_step(new_obs, dones, infos), len(infos))
        steps = zip(states, actions, reward.tolist(), self._states, masks, dones.tolist(), infos, strict=True)
        for state, action, step_reward, next_state, next_mask, done, info in steps:
            discount = 0.0 if done else self.gamma
            if done and info.get("TimeLimit.truncated"):
                discount, (next_state,) = self.gamma, index.get_states(index.to_batch(info["terminal_observation"])[0])
            transition = state, action, step_reward, discount, next_state
            td_error = self.policy.update_value(transition, self._get_step_size, generator, next_mask)
            self._n_updates += 1
            self._td_error += (abs(td_error) - self._td_error) / min(self._n_updates, TD_ERROR_WINDOW)

    def _get_step_size(self, visits: int) -> float:
        step_size = self.learning_rate
        if isinstance(step_size, str):
            return visits**-self.visit_exponent
        if callable(step_size):
            step_size = step_size(self._current_progress_remaining)
            if not 0 <= step_size <= 1:
                raise ValueError(f"The `learning_rate` schedule must give numbers from 0 to 1, and gave {step_size}.")
        return step_size

    def dump_logs(self) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/td_error", self._td_error)
        if self.learning_rate != "visits":
            self.logger.record("train/learning_rate", self._get_step_size(visits=1))
        super().dump_logs()

    def q_values(self, observation: ArrayTree) -> np.ndarray:
        """Return the values ``[actions]`` of one observation, or ``[batch, actions]``."""
        batch, is_batch = self.policy.index.to_batch(observation)
        values = self.policy.compute_q_values(batch)
        return values if is_batch else values[0]

    def predict(
        self,
        observation: ArrayTree,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy action with the lowest index if ``deterministic``, and otherwise explore as in training.

        The action for one observation is a NumPy integer, which Gymnasium's toy-text envs can use as a key.
        """
        check_evaluation_env(self, observation)
        if deterministic:
            return self.policy.predict(observation, state, action_masks=action_masks)
        batch, is_batch = self.policy.index.to_batch(observation)
        if action_masks is None and self.policy.mask_source is not None:
            action_masks = self.policy.mask_source.find_masks(batch)
        states, generator = self.policy.index.get_states(batch), self._generators["prediction"]
        masks = self._convert_masks(action_masks, len(states))
        stored_actions = self._select_epsilon_greedy(
            lambda: self._select_actions(states, generator, masks), len(states), generator, masks
        )
        actions = self._codec.to_env(stored_actions)
        return actions if is_batch else actions[0], state

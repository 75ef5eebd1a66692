"""The replay buffer, which computes n-step returns when a batch is sampled."""

import pkgutil
from functools import cache, lru_cache
from operator import itemgetter, not_
from types import ModuleType
from typing import Any, Protocol, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer as SB3NStepReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from sb3_qext.checks import COUNT, FRACTION
from sb3_qext.replay.frames import FrameStorage, is_stored_as_frames
from sb3_qext.replay.storage import ChainedStorage, DictStorage, PlainStorage, Storage
from sb3_qext.tensors import ArrayTree, Batch, StateDict, get_tensor_converter, map_observations

_COLUMNS = ("actions", "rewards", "dones", "timeouts", "continues")
# The total for `rewards`, `dones`, `timeouts` and `continues`.
_SCALAR_COLUMN_BYTES = 13
_LAYOUT_ATTRIBUTES = ("buffer_size", "optimize_memory_usage", "pos", "full")
_PICKLE_VERSION = 3
# SB3's algorithms open a buffer with plain pickle. The migration layer is above this package, so it is found by name.
_PICKLE_MIGRATION = "sb3_qext.agents.serialization.migrations.replay_buffers:migrate_pickled_buffer"


class SampleNormalizer(Protocol):
    """The part of ``VecNormalize`` that a buffer applies to its samples."""

    def normalize_obs(self, observations: ArrayTree, /) -> ArrayTree: ...

    def normalize_reward(self, rewards: np.ndarray, /) -> np.ndarray: ...


@cache
def import_kernels() -> ModuleType:
    """Import the kernels on first use, because Numba would slow the start of the agents that do not need it."""
    from sb3_qext.replay import kernels

    return kernels


class NStepReplayBuffer(SB3NStepReplayBuffer):
    """Uniform replay with n-step returns, for any observation space that SB3 supports.

    An n-step window ends early at the end of an episode, at the newest step, and at an external reset of the env, which
    is detected as a discontinuity in the observations. Only a termination stops the bootstrap.

    Images are stored as frames, with one copy of a frame that several stacks share. Memory is allocated as rows are
    added.

    :param n_steps: The window length. sb3_qext's agents pass theirs; SB3's need it in ``replay_buffer_kwargs``.
    :param gamma: The discount factor, passed like ``n_steps``.
    :param optimize_memory_usage: Store each vector observation once, which halves their memory without loss.
    :param handle_timeout_termination: Bootstrap at a time limit.
    """

    _LAZY_ATTRIBUTES: tuple[str, ...] = _COLUMNS
    _UNPICKLED_ATTRIBUTES: tuple[str, ...] = ("_storage", "_masks", "generator")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
    ) -> None:
        if n_steps is None or gamma is None:
            raise ValueError(
                f"{type(self).__name__} needs `n_steps` and `gamma`, which SB3's algorithms do not pass to it: give "
                "both, as in `replay_buffer_kwargs={'n_steps': 3, 'gamma': 0.99}`, with the algorithm's own gamma."
            )
        COUNT.check("n_steps", n_steps)
        FRACTION.check("gamma", gamma)
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        # Seeded from the global generator, so that seeding an SB3 algorithm seeds its buffer.
        self.generator = np.random.default_rng(np.random.randint(2**32, size=4, dtype=np.uint32))
        self._clear_contents()

    def _clear_contents(self) -> None:
        self._storage = self._make_storage(self.observation_space)
        self._masks: PlainStorage | None = None
        self._episodes_open = [False] * self.n_envs
        for name in self._LAZY_ATTRIBUTES:
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> Any:
        # Allocated on first use, so that a model whose buffer exceeds this machine's memory still loads and predicts.
        if name not in self._LAZY_ATTRIBUTES or "_storage" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._allocate_arrays()
        return vars(self)[name]

    def _allocate_arrays(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        # Box actions are stored scaled to [-1, 1], whatever the space's dtype.
        is_box = isinstance(self.action_space, spaces.Box)
        self.actions = np.zeros((*shape, self.action_dim), np.float32 if is_box else np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.dones = np.zeros(shape, np.float32)
        self.timeouts = np.zeros(shape, np.float32)
        # Whether the following row belongs to the same episode. It is False for the newest row.
        self.continues = np.zeros(shape, bool)

    def _make_storage(self, space: spaces.Space) -> Storage:
        if isinstance(space, spaces.Dict):
            return DictStorage({key: self._make_storage(subspace) for key, subspace in space.items()})
        arguments = self.buffer_size, self.n_envs, cast("tuple[int, ...]", get_obs_shape(space)), np.dtype(space.dtype)
        if is_stored_as_frames(space):
            return FrameStorage(*arguments)
        return ChainedStorage(*arguments) if self.optimize_memory_usage else PlainStorage(*arguments)

    def estimate_transition_bytes(self, first_observations: ArrayTree | None = None) -> float:
        """:param first_observations: The result of a reset, which shows whether images are frame stacks."""
        first = None if first_observations is None else map_observations(itemgetter(0), first_observations)
        mask_bytes = 0 if self._masks is None else self._masks.estimate_transition_bytes(None)
        return self._storage.estimate_transition_bytes(first) + mask_bytes + 8 * self.action_dim + _SCALAR_COLUMN_BYTES

    @property
    def observations(self) -> ArrayTree:  # type: ignore[override]
        return self._storage.observations

    @property
    def next_observations(self) -> ArrayTree:  # type: ignore[override]
        return self._storage.next_observations

    def get_next_observations(self, rows: int | np.ndarray) -> ArrayTree:
        """Return ``[rows * envs, ...]``. Unlike `next_observations`, this works with ``optimize_memory_usage``."""
        return self._storage.read_next(np.add.outer(rows * self.n_envs, np.arange(self.n_envs)).ravel())

    @property
    def n_transitions(self) -> int:
        """The number of stored transitions of all envs; ``size()`` counts rows."""
        return (self.buffer_size if self.full else self.pos) * self.n_envs

    def add(
        self,
        obs: ArrayTree,
        next_obs: ArrayTree,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict],
    ) -> None:
        """Store one step of every env. As in SB3's buffers, the values of a single env need no env axis."""
        row, continues, dones = self.pos, self.continues, np.asarray(done).ravel().tolist()
        if len(dones) != self.n_envs:
            raise ValueError(f"Expected one `done` for each of the buffer's {self.n_envs} env(s), got {done!r}.")
        continues[row - 1] = self._episodes_open
        for env_index in self._storage.write(row, obs, next_obs):
            continues[row - 1, env_index] = False
        self.actions[row] = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        if self.full:
            continues[row] = self.dones[row] = self.timeouts[row] = 0
        if any(dones):
            self.dones[row] = dones
            if self.handle_timeout_termination:
                infos = [infos] if isinstance(infos, dict) else infos
                self.timeouts[row] = [bool(info.get("TimeLimit.truncated")) for info in infos] or False
        if self._masks is not None:
            # A row that is added without `set_newest_masks` must not inherit the masks of the row that it overwrites.
            self._masks.observations[row] = self._masks.next_observations[row] = True
        self._episodes_open = list(map(not_, dones))
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    @property
    def has_masks(self) -> bool:
        return self._masks is not None

    def set_newest_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Set the legal actions ``[envs, choices]`` of the newest row. Rows without masks allow every action."""
        if (storage := self._masks) is None:
            storage = self._masks = self._make_mask_storage(np.shape(masks)[-1])
            storage.observations[: self.size()] = storage.next_observations[: self.size()] = True
        storage.observations[self.pos - 1], storage.next_observations[self.pos - 1] = masks, next_masks

    def _make_mask_storage(self, width: int) -> PlainStorage:
        return PlainStorage(self.buffer_size, self.n_envs, (width,), bool)

    def end_episodes(self) -> None:
        """Call this before the envs are reset, so that no window continues past the newest row."""
        self._episodes_open = [False] * self.n_envs

    def reset(self) -> None:
        super().reset()
        self._clear_contents()

    def draw(self, batch_size: int, env: SampleNormalizer | None = None) -> tuple[Batch, np.ndarray]:
        """Return a random batch, and the flat indices (``row * n_envs + env index``) at which its windows start."""
        if not (self.full or self.pos):
            raise ValueError("The replay buffer is empty: call `learn`, `load_replay_buffer` or `add` first.")
        indices, weights = self._sample_indices(batch_size)
        return self.gather(indices, env, weights), indices

    def _sample_indices(self, batch_size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the flat indices and their importance weights."""
        # Three times as fast as `Generator.integers`.
        return (self.generator.random(batch_size) * self.n_transitions).astype(np.int64), None

    def gather(
        self, indices: np.ndarray, env: SampleNormalizer | None = None, weights: np.ndarray | None = None
    ) -> Batch:
        """Return the windows that start at the flat ``indices``, normalized with the current statistics of ``env``."""
        rewards, discounts, last_indices = self._compute_returns(indices, env)
        discounts[self.dones.take(last_indices) > self.timeouts.take(last_indices)] = 0
        observations, next_observations = self._storage.read(indices), self._storage.read_next(last_indices)
        if env is not None:
            observations, next_observations = env.normalize_obs(observations), env.normalize_obs(next_observations)
        actions = self.actions.reshape(-1, self.action_dim).take(indices, 0)
        convert = get_tensor_converter(observations, self.device)
        batch = Batch(
            convert(observations),
            convert(actions),
            convert(rewards),
            convert(discounts),
            convert(next_observations),
            None if weights is None else convert(weights),
        )
        if self._masks is None:
            return batch
        return batch._replace(
            masks=convert(self._masks.read(indices)), next_masks=convert(self._masks.read_next(last_indices))
        )

    def _compute_returns(
        self, indices: np.ndarray, env: SampleNormalizer | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each window's discounted sum of rewards, γ to the power of its length, and its last index."""
        if self.n_steps == 1:
            discounts = np.empty(len(indices), np.float32)
            discounts.fill(self.gamma)
            return _normalize_rewards(self.rewards.take(indices), env), discounts, indices
        rewards = np.zeros((len(indices), self.n_steps), np.float32)
        last_indices, last_steps = indices % self.rewards.size, np.empty(len(indices), np.int64)
        import_kernels().gather_windows(self.rewards, self.continues, last_indices, rewards, last_steps)
        powers = _compute_discount_powers(self.gamma, self.n_steps)
        return _normalize_rewards(rewards, env) @ powers[:-1], powers[1:].take(last_steps), last_indices

    # SB3's buffers for Dict observations override these two methods with another return type.
    def sample(self, batch_size: int, env: SampleNormalizer | None = None) -> Any:
        """Return a batch in the format of SB3's algorithms."""
        return _to_sb3_samples(self.draw(batch_size, env)[0])

    def _get_samples(self, batch_inds: np.ndarray, env: SampleNormalizer | None = None) -> Any:
        env_indices = self.generator.integers(self.n_envs, size=len(batch_inds))
        return _to_sb3_samples(self.gather(batch_inds * self.n_envs + env_indices, env))

    def get_settings(self) -> dict[str, object]:
        """Return the constructor's arguments, except ``device``."""
        names = ("observation_space", "action_space", "n_envs", "optimize_memory_usage", "handle_timeout_termination")
        settings = {name: getattr(self, name) for name in (*names, "n_steps", "gamma")}
        return {"buffer_size": self.buffer_size * self.n_envs} | settings

    def state_dict(self) -> StateDict:
        """Return the filled rows and the generator's state, as plain containers and views of the buffer's arrays."""
        n_rows = self.size()
        return {
            "layout": {name: getattr(self, name) for name in _LAYOUT_ATTRIBUTES},
            "columns": {name: getattr(self, name)[:n_rows] for name in _COLUMNS if n_rows},
            "storage": self._storage.state_dict(n_rows) if n_rows else None,
            "masks": None if self._masks is None else self._masks.state_dict(n_rows),
            "episodes_open": list(self._episodes_open),
            "generator": self.generator.bit_generator.state,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Copy the contents and the capacity of a buffer with the same spaces and number of envs."""
        vars(self).update({name: state["layout"][name] for name in _LAYOUT_ATTRIBUTES})
        self._clear_contents()
        if n_rows := self.size():
            for name in _COLUMNS:
                getattr(self, name)[:n_rows] = state["columns"][name]
            self._storage.load_state_dict(state["storage"])
        if masks := state["masks"]:
            self._masks = self._make_mask_storage(masks["observations"].shape[2])
            self._masks.load_state_dict(masks)
        self._episodes_open = list(state["episodes_open"])
        self.generator.bit_generator.state = state["generator"]

    @classmethod
    def from_state_dict(cls, settings: dict[str, Any], state: StateDict, device: th.device | str = "auto") -> Self:
        """Rebuild a buffer from `get_settings` and `state_dict`, without advancing NumPy's global generator."""
        global_state = np.random.get_state()
        buffer = cls(**settings, device=device)
        np.random.set_state(global_state)
        buffer.load_state_dict(state)
        return buffer

    def __getstate__(self) -> StateDict:
        excluded = (*self._LAZY_ATTRIBUTES, *self._UNPICKLED_ATTRIBUTES)
        attributes = {name: value for name, value in vars(self).items() if name not in excluded}
        # The device is stored by name, so that a buffer that was pickled on a GPU opens without one.
        attributes["device"] = str(self.device)
        return {"version": _PICKLE_VERSION, "attributes": attributes, "state": self.state_dict()}

    def __setstate__(self, pickled: StateDict) -> None:
        if pickled.get("version") != _PICKLE_VERSION:
            pickled = pkgutil.resolve_name(_PICKLE_MIGRATION)(pickled)
        if pickled["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"This replay buffer was pickled in format {pickled['version']}, and this sb3_qext reads formats up "
                f"to {_PICKLE_VERSION}: upgrade sb3_qext."
            )
        vars(self).update(pickled["attributes"])
        self.device = get_device(self.device)
        self.generator = np.random.default_rng()
        self.load_state_dict(pickled["state"])


def _normalize_rewards(rewards: np.ndarray, normalizer: SampleNormalizer | None) -> np.ndarray:
    return rewards if normalizer is None else normalizer.normalize_reward(rewards).astype(np.float32)


@lru_cache(maxsize=8)
def _compute_discount_powers(gamma: float, n_steps: int) -> np.ndarray:
    return (gamma ** np.arange(n_steps + 1)).astype(np.float32)


def _to_sb3_samples(batch: Batch) -> ReplayBufferSamples | DictReplayBufferSamples:
    samples_class = DictReplayBufferSamples if isinstance(batch.observations, dict) else ReplayBufferSamples
    discounts = batch.discounts[:, None]
    dones = (discounts == 0).float()
    fields = batch.observations, batch.actions, batch.next_observations, dones, batch.rewards[:, None], discounts
    return samples_class._make(fields)

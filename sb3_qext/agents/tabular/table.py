"""The table of Q-values and its update."""

import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.agents.core.action_codecs import DiscreteCodec
from sb3_qext.agents.core.mask_source import MaskSource
from sb3_qext.agents.tabular.state_index import Bins, StateIndex
from sb3_qext.files import AtomicSaveMixin
from sb3_qext.tensors import ArrayTree

# A float64 value and an int64 update count.
BYTES_PER_ENTRY = 16


class TabularPolicy(AtomicSaveMixin):
    """``values`` and ``visits`` are ``[tables, states, actions]``, with two tables for Double Q-learning.

    The arguments are those of `TabularQLearning`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        bins: Bins = None,
        double: bool = False,
        initial_q: float = 0.0,
        max_table_bytes: float = 2e9,
        mask_source: MaskSource | None = None,
    ) -> None:
        self.codec = DiscreteCodec(action_space)
        self.index = StateIndex(observation_space, bins)
        self.mask_source = mask_source
        shape = (2 if double else 1, math.prod(self.index.shape), self.codec.choices.n_combinations)
        if (byte_count := math.prod(shape) * BYTES_PER_ENTRY) > max_table_bytes:
            # Decimal, because the state count of an image overflows a float.
            raise ValueError(
                f"A table of {Decimal(shape[1]):,.12g} states by {shape[2]} actions would take "
                f"{Decimal(byte_count) / 10**9:.3g} GB, and `max_table_bytes` allows {max_table_bytes / 1e9:.3g} GB. "
                "Use fewer `bins`, raise the limit, or use DQN."
            )
        self.values = np.full(shape, float(initial_q))
        self.visits = np.zeros(shape, np.int64)

    def select_action(self, state: int, generator: np.random.Generator, mask: np.ndarray | None = None) -> int:
        """Return the greedy action for the sum of the tables, with ties broken at random."""
        row = self.values[0, state] if len(self.values) == 1 else self.values[0, state] + self.values[1, state]
        return _sample_argmax(_apply_mask(mask, row), generator)

    def update_value(
        self,
        transition: tuple[int, int, float, float, int],
        get_step_size: Callable[[int], float],
        generator: np.random.Generator,
        next_mask: np.ndarray | None = None,
    ) -> float:
        """Move one value toward its target (Watkins 1989), and return the TD error.

        With two tables, a random one is updated. It selects the next action, and the other one evaluates it (van
        Hasselt 2010).

        :param transition: State, action, reward, discount and next state. The discount is zero at a termination.
        :param get_step_size: Takes the number of updates of this entry, including this one.
        :param next_mask: The legal actions of the next state, if not all are.
        """
        state, action, reward, discount, next_state = transition
        values = self.values
        if len(values) == 1:
            table, next_value = 0, max(_apply_mask(next_mask, values[0, next_state]).tolist())
        else:
            table = int(generator.random() < 0.5)
            next_action = _sample_argmax(_apply_mask(next_mask, values[table, next_state]), generator)
            next_value = values.item(1 - table, next_state, next_action)
        entry = table, state, action
        value = values.item(entry)
        td_error = reward + discount * next_value - value
        if not math.isfinite(td_error):
            raise FloatingPointError(f"Training stopped: a reward of {reward} gave a TD error of {td_error}.")
        self.visits[entry] = visits = self.visits.item(entry) + 1
        values[entry] = value + get_step_size(visits) * td_error
        return td_error

    def compute_q_values(self, observations: ArrayTree) -> np.ndarray:
        """Return ``[batch, actions]``, the mean of the tables."""
        return self.values[:, self.index.get_states(observations)].mean(axis=0)

    def predict(
        self,
        observation: ArrayTree,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy action with the lowest index. As in SB3's DQN, only the model explores."""
        batch, is_batch = self.index.to_batch(observation)
        if action_masks is None and self.mask_source is not None:
            action_masks = self.mask_source.find_masks(batch)
        rows, choices = self.compute_q_values(batch), self.codec.choices
        masks = (
            None
            if action_masks is None
            else choices.get_legal_combinations(choices.convert_masks(action_masks, len(rows)))
        )
        actions = self.codec.to_env(choices.combinations[_apply_mask(masks, rows).argmax(axis=1)])
        return actions if is_batch else actions[0], state

    def _get_constructor_parameters(self) -> dict[str, object]:
        return {
            "observation_space": self.index.space,
            "action_space": self.codec.choices.space,
            "bins": self.index.bins,
            "double": len(self.values) == 2,
            "max_table_bytes": self.values.size * BYTES_PER_ENTRY,
            "mask_source": self.mask_source,
        }

    def set_training_mode(self, mode: bool) -> None:
        """SB3 calls this on every policy. A table has only one mode."""

    def state_dict(self) -> dict[str, th.Tensor]:
        """``grid`` is the description of the state index as ASCII codes, since parameters must be tensors."""
        grid = th.tensor(list(self.index.describe_grid().encode("ascii")), dtype=th.uint8)
        return {"values": th.from_numpy(self.values), "visits": th.from_numpy(self.visits), "grid": grid}

    def load_state_dict(self, state: dict[str, th.Tensor], strict: bool = True) -> None:
        """As in torch, a mismatch raises a RuntimeError. ``grid`` is optional."""
        if (shape := tuple(state["values"].shape)) != self.values.shape:
            raise RuntimeError(
                f"The saved tables have the shape {shape} and this model's {self.values.shape}: `double` cannot "
                "change, and neither can `bins` or the spaces."
            )
        grid = self.index.describe_grid()
        if "grid" in state and (saved_grid := bytes(state["grid"].tolist()).decode("ascii")) != grid:
            raise RuntimeError(
                f"The saved table's axes are ({saved_grid}) and this model's are ({grid}): `bins` and the "
                "observation space must match."
            )
        self.values[:], self.visits[:] = state["values"].cpu().numpy(), state["visits"].cpu().numpy()


def _apply_mask(mask: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    return values if mask is None else np.where(mask, values, -np.inf)


def _sample_argmax(row: np.ndarray, generator: np.random.Generator) -> int:
    values = row.tolist()
    maximum = max(values)
    if values.count(maximum) == 1:
        return values.index(maximum)
    tied_actions = [action for action, value in enumerate(values) if value == maximum]
    return tied_actions[int(generator.random() * len(tied_actions))]

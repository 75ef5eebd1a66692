"""Maps a network's outputs to actions with several dimensions."""

import torch as th
from torch import nn

from sb3_qext.choices import Choices
from sb3_qext.networks.action_values import MASKED_Q_VALUE, ActionTable, OutputDistribution


class ActionLayout(nn.Module):
    """A module, so that its index tensors move to the network's device."""

    n_actions: int
    """The number of rows of the network's output table."""

    def _register_indices(self, choices: Choices, *names: str) -> None:
        for name in names:
            self.register_buffer(name, th.tensor(getattr(choices, name)), persistent=False)

    def make_table(
        self, outputs: th.Tensor, distribution: OutputDistribution, fractions: th.Tensor | None
    ) -> ActionTable:
        raise NotImplementedError


class EnumeratedLayout(ActionLayout):
    """One row for each combination of choices, so that any dependence between the dimensions can be learned."""

    combinations: th.Tensor
    strides: th.Tensor
    offsets: th.Tensor

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.n_actions = choices.n_combinations
        self._register_indices(choices, "combinations", "strides", "offsets")

    def make_table(
        self, outputs: th.Tensor, distribution: OutputDistribution, fractions: th.Tensor | None
    ) -> ActionTable:
        return _EnumeratedTable(self, outputs, distribution, fractions)


class _EnumeratedTable(ActionTable):
    def __init__(
        self,
        layout: EnumeratedLayout,
        outputs: th.Tensor,
        distribution: OutputDistribution,
        fractions: th.Tensor | None,
    ) -> None:
        super().__init__(outputs, distribution, fractions)
        self._layout = layout

    def apply_masks(self, masks: th.Tensor) -> None:
        super().apply_masks(masks[:, self._layout.combinations + self._layout.offsets].all(dim=2))

    def greedy(self) -> th.Tensor:
        return self._layout.combinations[super().greedy()[:, 0]]

    def _to_indices(self, actions: th.Tensor) -> th.Tensor:
        return (actions.long() * self._layout.strides).sum(dim=1, keepdim=True)


class BranchingLayout(ActionLayout):
    """One row for each choice of each dimension (Tavakoli et al. 2018).

    An action's value is the mean of its choices' values (Seyde et al. 2023), so each dimension is maximized separately.
    """

    columns: th.Tensor
    is_valid_choice: th.Tensor
    offsets: th.Tensor

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.n_actions = choices.width
        self._register_indices(choices, "columns", "is_valid_choice", "offsets")

    def make_table(
        self, outputs: th.Tensor, distribution: OutputDistribution, fractions: th.Tensor | None
    ) -> ActionTable:
        return _BranchingTable(self, outputs, distribution, fractions)


class _BranchingTable(ActionTable):
    def __init__(
        self, layout: BranchingLayout, outputs: th.Tensor, distribution: OutputDistribution, fractions: th.Tensor | None
    ) -> None:
        super().__init__(outputs, distribution, fractions)
        self._layout = layout

    def q_values(self) -> th.Tensor:
        """Return each choice's contribution to an action's value, ``[batch, dimensions, largest size]``."""
        contributions = super().q_values()[:, self._layout.columns] / len(self._layout.offsets)
        return th.where(self._layout.is_valid_choice, contributions, MASKED_Q_VALUE)

    def greedy(self) -> th.Tensor:
        return self.q_values().argmax(dim=2)

    def at(self, actions: th.Tensor) -> th.Tensor:
        indices = (actions.long() + self._layout.offsets).unsqueeze(2).expand(-1, -1, self._outputs.shape[2])
        return self._distribution.pool(self._outputs.gather(1, indices))

    def expected(self, policy: th.Tensor) -> th.Tensor:
        returns = self._distribution.decode(self._outputs)[:, self._layout.columns]
        return (policy.unsqueeze(3) * returns).sum(dim=2).mean(dim=1)

    def pick(self, values: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return values.gather(2, actions.long().unsqueeze(2)).sum(dim=(1, 2))

"""A custom target: advantage learning (Bellemare et al. 2016), which widens the gaps between action values."""

from dataclasses import dataclass

from sb3_qext import DQN


@dataclass(frozen=True)
class GapIncreasing:
    base_strategy: object
    alpha: float

    def __call__(self, online, target, distribution, batch):
        rewards, next_returns = self.base_strategy(online, target, distribution, batch)
        values = target(batch.observations)
        q_taken = distribution.mean(distribution.decode(values.at(batch.actions)))
        q_max = distribution.mean(distribution.decode(values.at(values.greedy())))
        action_gap = q_max - q_taken
        return rewards - self.alpha * action_gap, next_returns, {"action_gap": action_gap}


class AdvantageDQN(DQN):
    def __init__(self, *args, alpha=0.5, **kwargs):
        self.alpha = alpha
        super().__init__(*args, **kwargs)

    def make_bootstrap(self):
        return GapIncreasing(super().make_bootstrap(), self.alpha)

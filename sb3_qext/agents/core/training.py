"""The loop of updates that `train` runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stable_baselines3.common.logger import Logger

from sb3_qext.agents.core.batch_source import ReplayBatchSource
from sb3_qext.agents.core.normalization import ValueScale
from sb3_qext.learning.learner import Learner
from sb3_qext.learning.update import UpdateResult
from sb3_qext.randomness import Randomness

# The mean Q-value, the TD error and similar metrics are recomputed once in this many updates.
DIAGNOSTICS_INTERVAL = 32


@dataclass
class Trainer:
    value_scale: ValueScale
    diagnostics: dict[str, float] = field(default_factory=dict)
    """The last computed metrics, by their key in the log."""

    def run_updates(
        self,
        learner: Learner,
        source: ReplayBatchSource,
        randomness: Randomness,
        logger: Logger,
        after_update: Callable[[], None],
        *,
        gradient_steps: int,
        batch_size: int,
        max_grad_norm: float | None,
        previous_update_count: int,
    ) -> None:
        """:param after_update: Counts the update, and updates the target networks if that is due."""
        if gradient_steps <= 0:
            return
        total_loss = 0.0
        for _ in range(gradient_steps):
            result = self._run_update(learner, source, randomness, batch_size, max_grad_norm)
            after_update()
            total_loss += learner.loss
        update_count, record = previous_update_count + gradient_steps, logger.record
        if result is None:
            self.diagnostics = {}
        elif not self.diagnostics or update_count % DIAGNOSTICS_INTERVAL < gradient_steps:
            self.diagnostics = {f"train/{name}": value for name, value in learner.compute_diagnostics(result).items()}
        record("train/n_updates", update_count, exclude="tensorboard")
        record("train/loss", total_loss / gradient_steps)
        record("train/grad_norm", learner.grad_norm)
        for name, value in self.diagnostics.items():
            record(name, value)

    def _run_update(
        self,
        learner: Learner,
        source: ReplayBatchSource,
        randomness: Randomness,
        batch_size: int,
        max_grad_norm: float | None,
    ) -> UpdateResult | None:
        """Return None after a refit of the support, since the result refers to the old atoms."""
        scale = self.value_scale
        batch, indices = source.sample_batch(batch_size)
        if scale.fits_reward_scale:
            scale.fit_reward_scale(batch.rewards)
        result = learner.step(batch, randomness, max_grad_norm)
        learner.check_result(result, batch)
        if indices is not None:
            source.update_priorities(indices, result.priorities)  # type: ignore[arg-type]
        if result.target_means is not None and scale.support_monitor.widen_support(
            scale.networks,
            batch,
            result.target_means,
            lambda size: source.sample_batch(size)[0],
            is_fixed=scale.is_support_fixed,
        ):
            return None
        return result

"""The regression step of fitted Q-iteration with a neural network."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate

from sb3_qext.agents.fitted.policies import FittedQPolicy
from sb3_qext.learning.bootstrap import Evaluate
from sb3_qext.learning.cpu_tuning import tune_cpu
from sb3_qext.learning.distributions import ReturnDistribution
from sb3_qext.learning.learner import Learner
from sb3_qext.learning.update import UpdateOptions
from sb3_qext.networks.q_network import QNetwork
from sb3_qext.randomness import Randomness
from sb3_qext.replay.dataset import Transitions, iterate_chunks
from sb3_qext.replay.dataset_sources import select_rows
from sb3_qext.tensors import Batch, to_tensors

# The greedy policy leaves the dataset's states, so a smooth fit matters more than a small training error.
NETWORK_DEFAULTS = {"activation_fn": th.nn.ELU}
OPTIMIZER_DEFAULTS = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.3}}
# The reward scale is refitted to a new dataset whose largest reward exceeds it by this factor.
RESCALE_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class RegressionConfig:
    learning_rate: float
    batch_size: int
    gradient_steps: int
    max_grad_norm: float | None


def make_policy_defaults(policy_kwargs: Mapping[str, object]) -> dict[str, object]:
    return copy.deepcopy({**NETWORK_DEFAULTS, **({} if "optimizer_class" in policy_kwargs else OPTIMIZER_DEFAULTS)})


def fit_normalization(network: QNetwork, data: Transitions, max_reward: float) -> float:
    """Fit the observation statistics and the reward scale, preserving any learned values. Return the reward scale.

    The network learns in units of the largest reward, so that one learning rate suits rewards of any magnitude.
    """
    if (scale := network.reward_unit) is None:
        return max_reward
    if not scale.is_set and network.normalizer is not None:
        for rows in iterate_chunks(data):
            network.normalizer.update_statistics(select_rows(data.observations, rows))
    # Changing a scale that is set rewrites the output layers.
    if not scale.is_set or (max_reward > RESCALE_RATIO * scale.size.item() and not network.has_frozen_outputs()):
        network.set_reward_scale(max_reward)
    return scale.size.item()


def fit_network(
    policy: FittedQPolicy,
    data: Transitions,
    targets: np.ndarray,
    config: RegressionConfig,
    generator: np.random.Generator,
    randomness: Randomness,
) -> float:
    """Move the value of each row's action toward its target, and return the mean loss.

    :param generator: Shuffles the rows.
    """
    learner = Learner(policy.q_net, policy.q_net_target, policy.optimizer, UpdateOptions(_use_rewards_as_targets))
    targets, device = targets.astype(np.float32), policy.device
    batch_size = min(config.batch_size, len(targets))
    zero_discounts = th.zeros(batch_size, device=device)
    minibatches, total_loss = _iterate_minibatches(len(targets), batch_size, generator), 0.0
    with tune_cpu(policy.q_net, batch_size):
        for step, rows in zip(range(config.gradient_steps), minibatches, strict=False):
            # The rate decays to zero, or the next iteration's maximum would amplify the noise of the last updates.
            update_learning_rate(policy.optimizer, config.learning_rate * (1 - step / config.gradient_steps))
            arrays = select_rows(data.observations, rows), data.actions[rows, None], targets[rows]
            observations, actions, rewards = to_tensors(arrays, device)
            batch = Batch(observations, actions, rewards, zero_discounts, observations)
            learner.check_result(learner.step(batch, randomness, config.max_grad_norm), batch)
            total_loss += learner.loss
    return total_loss / config.gradient_steps


def _use_rewards_as_targets(
    online: Evaluate, target: Evaluate, distribution: ReturnDistribution, batch: Batch
) -> tuple[th.Tensor, th.Tensor]:
    """A `Bootstrap` for batches whose rewards are the complete targets."""
    return batch.rewards, batch.discounts[:, None]


def _iterate_minibatches(row_count: int, batch_size: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        order = generator.permutation(row_count)
        yield from order[: row_count - row_count % batch_size].reshape(-1, batch_size)

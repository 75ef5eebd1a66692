"""Resolves ``device="auto"`` on a machine with a GPU, from an operation count so that a seeded run repeats."""

from typing import Any

import torch as th
from gymnasium.vector.utils import create_empty_array

from sb3_qext.networks.action_values import select_greedy_actions
from sb3_qext.tensors import to_tensors

# For one forward pass over a batch. Below it, transfers and kernel launches take longer than the CPU's arithmetic.
MIN_GPU_FLOPS = 30_000_000


def count_forward_flops(network: Any, observation_space: Any) -> int:
    """Count the floating-point operations in the matrix products and convolutions of one action selection."""
    from torch.utils.flop_counter import FlopCounterMode

    observations = to_tensors(create_empty_array(observation_space, 1), th.device("cpu"))
    was_training = network.training
    with th.no_grad(), th.random.fork_rng(devices=[]), FlopCounterMode(display=False) as counter:
        select_greedy_actions(network.eval(), observations, None, None)
    network.train(was_training)
    return counter.get_total_flops()


def is_faster_on_cpu(network: Any, observation_space: Any, batch_size: int) -> bool:
    return batch_size * count_forward_flops(network, observation_space) < MIN_GPU_FLOPS

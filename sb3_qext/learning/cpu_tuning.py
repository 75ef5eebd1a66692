"""The CPU settings of a `learn` call. They follow from operation counts, so a seeded run repeats."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.policies import BaseModel
from torch import nn

# Below this many multiplications in a forward pass, the overhead of a second thread exceeds its gain.
MIN_MULTIPLICATIONS_FOR_THREADS = 20_000_000
# Large enough for torch to split an operation among its threads.
_PARALLEL_TENSOR_SIZE = 2**17
_MAX_MMAP_THRESHOLD = 32_000_000


@contextlib.contextmanager
def tune_cpu(network: BaseModel, batch_size: int, *, is_enabled: bool = True) -> Iterator[None]:
    """Use one thread for a small network or a GPU. For a large network on the CPU, tune OpenMP and glibc."""
    with contextlib.ExitStack() as cleanup:
        thread_count = th.get_num_threads()
        is_large = batch_size * _count_multiplications(network) >= MIN_MULTIPLICATIONS_FOR_THREADS
        if is_enabled and is_large and next(network.parameters()).is_cpu:
            _raise_mmap_threshold()
            if thread_count > 1 and thread_count >= _count_cores():
                _disable_spin_waiting(cleanup)
        elif is_enabled:
            cleanup.callback(th.set_num_threads, thread_count)
            th.set_num_threads(1)
        yield


def _raise_mmap_threshold() -> None:
    """glibc maps and page-faults each large tensor anew, up to the size of the largest block that it has freed."""
    np.empty(_MAX_MMAP_THRESHOLD, np.uint8)


def _disable_spin_waiting(cleanup: contextlib.ExitStack) -> None:
    """Spin-waiting halves the speed once another process takes a core.

    GNU OpenMP has no call to disable it, but does so while it has more threads than cores. So an idle second thread
    team exists until ``cleanup`` closes.
    """
    cleanup.enter_context(ThreadPoolExecutor(1)).submit(th.ones, _PARALLEL_TENSOR_SIZE).result()


def _count_cores() -> int:
    # Imported late, since most networks are small.
    from joblib import cpu_count

    return cpu_count()


def _count_multiplications(network: BaseModel) -> float:
    """An estimate for one observation: a convolution uses each weight once for each position of its output."""
    total = float(sum(parameter.numel() for parameter in network.parameters()))
    position_count = None
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            input_positions = position_count or flatdim(network.observation_space) / layer.in_channels
            position_count = input_positions / math.prod(layer.stride)
            total += layer.weight.numel() * position_count
    return total

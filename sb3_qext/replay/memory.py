"""Rejects a replay buffer that exceeds the available memory, before the operating system kills the process."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from sb3_qext.replay.n_step import NStepReplayBuffer
from sb3_qext.tensors import Observations

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The fraction of the free memory that the `buffer_size` in the error message would use.
_SUGGESTED_MEMORY_FRACTION = 0.9


def get_total_and_free_memory() -> tuple[float, float]:
    """Return the memory limit of this process and how much more it can allocate now, in bytes."""
    memory = psutil.virtual_memory()
    total = min([memory.total, *_read_cgroup_limits()])
    return total, min(memory.available, total - psutil.Process().memory_info().rss)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of Linux cgroups v1 or v2, as containers and SLURM set them. psutil ignores these."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controller, cgroup_path = line.split(":", 2)
        file_name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents) if file_name else ():
            limit_file = _CGROUP_ROOT / controller / cgroup.relative_to("/") / str(file_name)
            if os.access(limit_file, os.R_OK) and (limit := limit_file.read_text().strip()) != "max":
                yield int(limit)


def check_available_memory(
    buffer: NStepReplayBuffer, n_new_transitions: int = 0, first_observations: Observations | None = None
) -> None:
    """Raise a MemoryError if the full buffer exceeds the total memory, or ``n_new_transitions`` the free memory.

    :param first_observations: The envs' observations, if they have just been reset.
    """
    transition_bytes = buffer.estimate_transition_bytes(first_observations)
    capacity = buffer.buffer_size * buffer.n_envs
    total, free = get_total_and_free_memory()
    required_bytes = transition_bytes * min(n_new_transitions, capacity - buffer.n_transitions)
    if transition_bytes * capacity > total or required_bytes > max(free, 0):
        max_size = buffer.n_transitions + _SUGGESTED_MEMORY_FRACTION * max(free, 0) / transition_bytes
        suggested_size = int(float(f"{max_size:.2g}"))
        raise MemoryError(
            f"A replay buffer of {capacity:,} transitions takes {transition_bytes * capacity / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB of this machine's {total / 1e9:,.1f} GB are free: pass "
            f"`buffer_size={suggested_size:_}` or less."
        )

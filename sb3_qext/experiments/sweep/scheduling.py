"""Runs tasks on this machine, as many in parallel as its cores and memory allow, and shows their progress."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from joblib import cpu_count
from tqdm import tqdm

from sb3_qext.experiments.config.job import Job
from sb3_qext.experiments.errors import CommandError
from sb3_qext.experiments.sweep.workers import Call, CallResult, WorkerPool, call_catching_command_error
from sb3_qext.replay.memory import get_total_and_free_memory

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@dataclass(frozen=True)
class Task[T]:
    name: str
    call: Call[T]
    thread_count: int
    device: str | None
    get_progress: Callable[[], float] = float
    """Returns the completed fraction while the task runs."""


def make_job_task[T](job: Job, function: Callable[[], T], memory_bytes: int) -> Task[T]:
    call, settings = Call(lambda: function, memory_bytes), job.settings
    return Task(job.directory.path.name, call, settings.threads, settings.get_device(), partial(read_progress, job))


def read_progress(job: Job) -> float:
    return min(job.directory.read_last_logged_step() / job.settings.total_timesteps, 1)


def format_final_return(final_return: float) -> str:
    return f"final return {final_return:.2f}"


@dataclass(frozen=True)
class Scheduler:
    pool: WorkerPool | None
    """None runs the tasks sequentially in this process."""
    n_jobs: int | None = None
    """The number of parallel tasks. None derives it from the cores and the free memory."""

    def run_tasks[T](
        self,
        tasks: Sequence[Task[T]],
        format_result: Callable[[T], str],
        on_result: Callable[[int, T | CommandError], None] | None = None,
    ) -> list[T | CommandError]:
        """Return each task's result or error.

        :param on_result: Receives a task's index and result before the next task starts.
        """
        results: dict[int, T | CommandError] = {}

        def update_progress_bar(running_indices: list[int]) -> None:
            if not progress_bar.disable:
                progress_bar.n = len(results) + sum(tasks[index].get_progress() for index in running_indices)
                progress_bar.set_description_str(f"{len(results)}/{len(tasks)} done, {len(running_indices)} running")

        with tqdm(total=len(tasks), bar_format=_BAR_FORMAT, disable=None) as progress_bar:
            for index, value, will_retry in self._iterate_results(tasks, update_progress_bar):
                if will_retry:
                    tqdm.write(f"{tasks[index].name}: {value} Resuming from the last checkpoint.")
                else:
                    results[index] = value
                    if on_result is not None:
                        on_result(index, value)
                    summary = f" failed: {value}" if isinstance(value, CommandError) else f": {format_result(value)}"
                    tqdm.write(f"[{len(results)}/{len(tasks)}] {tasks[index].name}{summary}")
                sys.stdout.flush()
            update_progress_bar([])
        return [results[index] for index in range(len(tasks))]

    def _iterate_results[T](
        self, tasks: Sequence[Task[T]], on_poll: Callable[[list[int]], None]
    ) -> Iterator[CallResult[T]]:
        calls = [task.call for task in tasks]
        if self.pool is None or not tasks:
            functions = (call.make_function() for call in calls)
            return (CallResult(*item) for item in enumerate(map(call_catching_command_error, functions)))
        thread_count = max(task.thread_count for task in tasks)
        available_bytes = int(get_total_and_free_memory()[1]) if self.n_jobs is None else sys.maxsize
        max_workers = self.n_jobs or max(1, cpu_count() // thread_count)
        max_bytes = max(call.memory_bytes for call in calls)
        if max_bytes * min(max_workers, len(tasks)) > available_bytes:
            print(
                f"A job needs up to {max_bytes / 1e9:.1f} GB and {available_bytes / 1e9:.1f} GB are free, so fewer "
                f"than {max_workers} jobs run in parallel."
            )
        return self.pool.run_calls(
            calls,
            max_workers=max_workers,
            thread_count=thread_count,
            available_bytes=available_bytes,
            on_poll=on_poll,
            gpus=_list_assignable_gpus({str(task.device) for task in tasks}),
        )


def _list_assignable_gpus(devices: set[str]) -> list[str]:
    """Return the GPUs to distribute tasks over. If a device has an index, as in ``cuda:1``, indices must not change."""
    if devices == {"cpu"} or any(device[-1:].isdecimal() for device in devices):
        return []
    if (gpu_count := torch.cuda.device_count()) < 2:
        return []
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",")[:gpu_count] if visible_devices else [str(index) for index in range(gpu_count)]

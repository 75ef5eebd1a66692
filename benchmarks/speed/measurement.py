"""Times workloads in alternation, each in a persistent process."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

WorkloadFunction = Callable[[int], int]
"""Does the given number of units of work, such as env steps, and returns the number of updates that it made."""


@dataclass
class Measurement:
    startup_seconds: float
    """Seconds for importing, building, compiling with an empty cache and warming up."""
    seconds: list[float] = field(default_factory=list)
    update_count: int = 0


def measure_workloads(
    workloads: dict[str, Callable[[], WorkloadFunction]],
    unit_count: int,
    core_count: int,
    round_count: int,
    busy_core_count: int,
) -> dict[str, Measurement]:
    context, connections, results = multiprocessing.get_context("spawn"), {}, {}
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    with ExitStack() as cleanup:

        def start_process(target: Callable, *arguments: object) -> None:
            process = context.Process(target=target, args=arguments)
            process.start()
            cleanup.callback(process.kill)

        for name, prepare in workloads.items():
            start_time = time.perf_counter()
            connections[name], worker_connection = context.Pipe()
            start_process(
                _run_worker,
                prepare,
                cores,
                cleanup.enter_context(tempfile.TemporaryDirectory()),
                worker_connection,
            )
            worker_connection.close()
            connections[name].recv()
            results[name] = Measurement(time.perf_counter() - start_time)
        for _ in range(busy_core_count):
            start_process(_run_busy_loop, cores)

        for _ in range(round_count):
            for name, result in results.items():
                connections[name].send(unit_count)
                seconds, result.update_count = connections[name].recv()
                result.seconds.append(seconds)
            if len({result.update_count for result in results.values()}) > 1:
                raise RuntimeError(f"The workloads made different numbers of updates: {results}")
    return results


def _run_worker(prepare: Callable[[], WorkloadFunction], cores: list[int], cache_directory: str, connection) -> None:
    os.sched_setaffinity(0, cores)
    os.environ |= {"OMP_NUM_THREADS": str(len(cores)), "TORCHINDUCTOR_CACHE_DIR": cache_directory}
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    run_workload = prepare()
    connection.send(None)
    while True:
        unit_count, start = connection.recv(), time.perf_counter()
        update_count = run_workload(unit_count)
        connection.send((time.perf_counter() - start, update_count))


def _run_busy_loop(cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    while True:
        pass

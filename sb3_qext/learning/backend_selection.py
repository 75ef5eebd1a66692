"""Selects the backend of a run: Inductor, an FX graph or eager execution.

The choice follows from counts and never from timings, so a seeded run uses the same backend every time.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_qext.backends.fx_graph import FX_GRAPH
from sb3_qext.backends.inductor import INDUCTOR, check_compiler
from sb3_qext.backends.interface import Backend, BackendError
from sb3_qext.backends.interrupts import defer_interrupt
from sb3_qext.learning.learner import ExampleInputs, Learner
from sb3_qext.tensors import Batch, Observations, map_observations

type CompileMode = bool | Literal["auto", "eager"]

# Compiling takes as long as the dispatch overhead of this many eager forward passes, counted per parameter tensor.
MIN_PASSES_TO_COMPILE = 1_500_000
PASSES_PER_UPDATE = 10
# Building an FX graph takes as long as it saves in this many updates.
MIN_UPDATES_TO_TRACE = 1000
TYPICAL_EPISODE_LENGTH = 100

# Torch's tracer and compiler keep global state, so agents in different threads build their backends in turn.
_BUILD_LOCK = threading.Lock()


class RunLength(NamedTuple):
    vector_step_count: float
    update_count: float


def estimate_run_length(
    timestep_count: int, env_count: int, train_freq: TrainFreq, count_updates: Callable[[int], int]
) -> RunLength:
    """:param count_updates: Returns the number of updates after a rollout with the given number of transitions."""
    vector_step_count = max(timestep_count, 0) / env_count
    rollout_length = train_freq.frequency * (1 if train_freq.unit.value == "step" else TYPICAL_EPISODE_LENGTH)
    return RunLength(vector_step_count, vector_step_count / rollout_length * count_updates(rollout_length * env_count))


def make_example_inputs(
    observations: Observations, stored_actions: np.ndarray, masks: np.ndarray | None, batch_size: int, has_weights: bool
) -> ExampleInputs:
    """Return inputs with the shapes and dtypes of the run's, from arrays with one row per env."""

    def make_batch_tensor(rows: np.ndarray) -> th.Tensor:
        return th.as_tensor(rows).new_zeros(batch_size, *(rows.shape[1:] or (1,)))

    batch = Batch(
        observations=map_observations(make_batch_tensor, observations),
        actions=make_batch_tensor(stored_actions),
        rewards=th.zeros(batch_size, dtype=th.float32),
        discounts=th.zeros(batch_size, dtype=th.float32),
        next_observations=map_observations(make_batch_tensor, observations),
        weights=th.ones(batch_size, dtype=th.float32) if has_weights else None,
        masks=None if masks is None else make_batch_tensor(masks),
        next_masks=None if masks is None else make_batch_tensor(masks),
    )
    tensors = map_observations(lambda array: th.as_tensor(array).contiguous(), observations)
    return ExampleInputs(batch, tensors if masks is None else (tensors, th.as_tensor(masks)))


def select_backend(
    learner: Learner,
    mode: CompileMode,
    run_length: RunLength,
    make_examples: Callable[[], ExampleInputs],
    logger: Logger,
    verbose: int,
) -> None:
    """Prepare the run that is about to start. Under ``"auto"``, whatever cannot be compiled runs without a compiler."""
    if mode == "eager":
        return
    vector_step_count, update_count = run_length
    is_cpu = learner.device.type == "cpu"
    pass_count = len(list(learner.online.parameters())) * (update_count * PASSES_PER_UPDATE + vector_step_count)
    is_long_run = is_cpu and pass_count >= MIN_PASSES_TO_COMPILE
    is_requested = mode is True or (mode == "auto" and is_long_run and INDUCTOR not in learner.backend_errors)
    if is_requested and learner.backend is not INDUCTOR:
        if verbose:
            print("Compiling the update", flush=True)
        error = _try_backend(learner, INDUCTOR, make_examples, logger)
        if error and mode is True:
            raise ValueError(f'`compile=True` is unsupported here: {error}. Set `compile="auto"` or False.')
        if error and verbose:
            print(f"Training without compiling: {error}")
    is_traceable = is_cpu and learner.is_exactly_traceable and FX_GRAPH not in learner.backend_errors
    if learner.backend is None and is_traceable and update_count >= MIN_UPDATES_TO_TRACE:
        _try_backend(learner, FX_GRAPH, make_examples, logger)


def _try_backend(
    learner: Learner, backend: Backend, make_examples: Callable[[], ExampleInputs], logger: Logger
) -> str | None:
    """Select ``backend``, or return the reason why it is unsupported."""
    learner.backend_errors.pop(backend, None)
    try:
        # An exception during torch's lazy imports and registrations would break every later compilation.
        with _BUILD_LOCK, defer_interrupt("compiling"):
            if learner.device.type != "cpu":
                raise BackendError(f"only the CPU is supported, and the device is {learner.device}")
            if backend is INDUCTOR:
                check_compiler()
            with _forbid_logging(logger):
                steps = learner.build_steps(backend, make_examples())
            learner.set_backend(backend, steps)
    except BackendError as error:
        learner.backend_errors[backend] = str(error)
    # The backends run a user's code and torch's private API, and eager execution remains valid if either fails.
    except Exception as error:
        learner.backend_errors[backend] = f"tracing or compiling failed with {type(error).__name__}: {error}"
    return learner.backend_errors.get(backend)


@contextmanager
def _forbid_logging(logger: Logger) -> Iterator[None]:
    """A recorded update would not repeat a strategy's calls of ``logger.record``."""
    values, logger.name_to_value = logger.name_to_value, defaultdict(float)
    try:
        yield
        if logger.name_to_value:
            raise BackendError(
                f"the update calls `logger.record` for {', '.join(logger.name_to_value)}; return the metrics from the "
                "bootstrap strategy instead"
            )
    finally:
        logger.name_to_value = values

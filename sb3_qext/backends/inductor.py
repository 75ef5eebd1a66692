"""The backend that compiles a trace to C++ with Inductor."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import NotImplementedType
from typing import Any

import torch as th

from sb3_qext.backends.interface import BackendError
from sb3_qext.backends.tracing import Decompositions, GraphRunner, TracingBackend

_OPTIONS = {
    # Shapes are compared before each call, at a lower cost.
    "size_asserts": False,
    "alignment_asserts": False,
    # Dropout in a user's extractor samples from torch's generator, as it would eagerly.
    "fallback_random": True,
    # Skips test programs that take seconds to confirm the CPU's feature flags.
    "cpp.vec_isa_ok": True,
    # One C++ file for the entire graph builds in half the time of one per kernel, and needs no precompiled header.
    "cpp_wrapper": True,
    "cpp_cache_precompile_headers": False,
    # No pool of worker processes: the jobs of a sweep have one core each.
    "compile_threads": 1,
}
# Within both limits, a fused loop computes a matrix product in less time than the overhead of a BLAS call.
MAX_SMALLEST_DIMENSION, MAX_MULTIPLICATIONS = 8, 2**15

_SUPPRESSED_MESSAGES = {
    # Logged for each operation that falls back to torch's own kernel.
    "torch._inductor.ir": "c-shim",
    # Logged by a CUDA build of torch on a machine with nvcc and no GPU, though only C++ is compiled here.
    "torch.utils.cpp_extension": "No CUDA runtime",
}

_compiled_graphs: dict[object, GraphRunner] = {}
"""A cache for a sweep's later jobs, which would take seconds to find the code in Inductor's own cache."""


def check_compiler() -> None:
    try:
        with _suppress_compiler_messages():
            from torch._inductor.cpp_builder import get_cpp_compiler

            get_cpp_compiler()
    except RuntimeError as error:
        raise BackendError("no C++ compiler was found (install g++, clang++ or MSVC, or name one in CXX)") from error


def _compile_cached(graph: th.fx.GraphModule, arguments: list[th.Tensor]) -> GraphRunner:
    layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in arguments)
    constants = repr([tensor.tolist() for tensor in graph.buffers()])
    key = (graph.code, layouts, constants, th.get_num_threads())
    if key not in _compiled_graphs:
        with _suppress_compiler_messages():
            _compiled_graphs[key] = _compile_graph(graph, arguments)
    return _compiled_graphs[key]


@contextmanager
def _suppress_compiler_messages() -> Iterator[None]:
    """Hide the log records and torch's own deprecation warnings that a user cannot act on."""

    def filter_log_record(record: logging.LogRecord) -> bool:
        return _SUPPRESSED_MESSAGES[record.name] not in record.getMessage()

    with warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
        for logger in map(logging.getLogger, _SUPPRESSED_MESSAGES):
            logger.addFilter(filter_log_record)
            cleanup.callback(logger.removeFilter, filter_log_record)
        yield


def _compile_graph(graph: th.fx.GraphModule, arguments: list[th.Tensor]) -> GraphRunner:
    """Return Inductor's own entry point, without the layers of wrappers that training through autograd would need."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    wrappers, input_count = [], len([*graph.buffers(), *arguments])

    def compile_and_record(inner: th.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        if len(inputs) != input_count or inner.graph.output_node().args[0]:
            raise BackendError("the network changes its input or shares memory between its tensors")
        compiled: Any = compile_fx_inner(inner, inputs, **options)
        wrappers.append((compiled.current_callable, compiled.constants))
        return compiled

    # Inductor would prefer these examples to `arguments`, and those that were added to the trace have none.
    for placeholder in graph.graph.find_nodes(op="placeholder"):
        placeholder.meta.clear()
    # Inductor's cache stays on; a hit in the one above it would skip `compile_and_record`.
    with th.no_grad(), config.patch(enable_autograd_cache=False):
        compile_fx(graph, [argument.detach() for argument in arguments], compile_and_record, _OPTIONS)
    ((wrapper, constants),) = wrappers
    if constants:
        return wrapper
    # The last wrapper only appends constants, and inspects each argument in Python.
    entry_point = wrapper.__globals__["inductor_entry"]
    convert_to_handles = th._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    return lambda tensors: entry_point(convert_to_handles(tensors))


def _decompose_small_mm(left: th.Tensor, right: th.Tensor) -> th.Tensor | NotImplementedType:
    dimensions = (*left.shape, right.shape[1])
    if (
        left.dtype != th.float32
        or min(dimensions) > MAX_SMALLEST_DIMENSION
        or left.numel() * dimensions[2] > MAX_MULTIPLICATIONS
    ):
        return NotImplemented
    return (left.unsqueeze(2) * right).sum(dim=1)


def _decompose_small_addmm(
    bias: th.Tensor, left: th.Tensor, right: th.Tensor, **scales: float
) -> th.Tensor | NotImplementedType:
    product = NotImplemented if scales else _decompose_small_mm(left, right)
    return product if product is NotImplemented else product + bias


def _make_decompositions() -> Decompositions:
    aten = th.ops.aten
    return {
        # Inductor would call the eager kernel for this operation, but it fuses separate norms.
        aten._foreach_norm.Scalar: lambda tensors, order=2, dtype=None: [tensor.norm(order) for tensor in tensors],
        aten.mm.default: _decompose_small_mm,
        aten.addmm.default: _decompose_small_addmm,
    }


INDUCTOR = TracingBackend(_compile_cached, _make_decompositions)

"""Records the tensor operations of a `TensorFunction`, for a backend to compile.

``torch.compile`` evaluates its guards on every call, which takes longer than a small network's forward pass. So the
trace is recorded with ``make_fx``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch as th

from sb3_qext.backends.interface import ArrayFunction, Forward, HookGuard, TensorFunction, forbid_python_effects
from sb3_qext.backends.trees import Tree, get_leaves, rebuild_tree
from sb3_qext.randomness import Randomness

type GraphRunner = Callable[[list[th.Tensor]], object]
"""Takes the graph's buffers and then its arguments, the last of which receive the results."""
type Decompositions = Mapping[Callable[..., object], Callable[..., object]]
# Fills the placeholder tensors for random samples, until they are converted to arguments.
_SAMPLE_SENTINEL = -7.0625e-7


@dataclass(frozen=True, eq=False)
class TracingBackend:
    compile_graph: Callable[[th.fx.GraphModule, list[th.Tensor]], GraphRunner]
    """Takes a trace and example arguments."""
    make_decompositions: Callable[[], Decompositions] = dict

    def build_step[Inputs: Tree[th.Tensor], Outputs](
        self, function: TensorFunction, example_inputs: Inputs
    ) -> Forward[Inputs, Outputs]:
        return TracedFunction[Outputs](function, example_inputs, self).run

    def build_array_step(
        self, function: ArrayFunction, example_inputs: Tree[th.Tensor]
    ) -> Forward[Tree[np.ndarray], np.ndarray]:
        return TracedArrayFunction(function, example_inputs, self).run_arrays


class TracedFunction[Outputs]:
    """Replaces ``function`` on inputs with the example's shapes, and calls it on any others.

    The function's tensors, the inputs and the random samples are all arguments of the trace. So it follows the weights
    as they change, and consumes the same random stream as eager execution.
    """

    def __init__(self, function: TensorFunction, example_inputs: Tree[th.Tensor], backend: TracingBackend) -> None:
        self._hook_guard = HookGuard(function)
        self._function = function
        self._example_tensors: list[th.Tensor] = get_leaves(example_inputs)
        self._check_input_layouts = _make_layout_guard(self._example_tensors)
        graph, state, outputs = self._record_trace(example_inputs, backend.make_decompositions())
        samples = [th.zeros(shape, dtype=th.float32) for _, shape in self._sample_requests]
        self._results = [th.empty(output.shape, dtype=output.dtype) for output in get_leaves(outputs)]
        self._outputs = cast("Outputs", rebuild_tree(outputs, iter(self._results)))
        self._run_graph = backend.compile_graph(graph, [*state, *self._example_tensors, *samples, *self._results])
        # Tensors that a forward pass creates from Python numbers become the graph's buffers.
        self._state = [*graph.buffers(), *state]
        self._check_state_layouts = _make_layout_guard(self._state)
        self._addresses: list[int] = []

    def _record_trace(
        self, example_inputs: Tree[th.Tensor], decompositions: Decompositions
    ) -> tuple[th.fx.GraphModule, list[th.Tensor], tuple[th.Tensor, ...]]:
        from torch.fx.experimental.proxy_tensor import make_fx

        function, randomness, outputs = self._function, _SentinelRandomness(), []
        state = dict(function.named_parameters()) | dict(function.named_buffers())

        def call_flattened(*tensors: th.Tensor) -> list[th.Tensor]:
            remaining = iter(tensors)
            traced_state = {name: next(remaining) for name in state}
            arguments = rebuild_tree(example_inputs, remaining), randomness
            with forbid_python_effects(function):
                outputs.append(th.func.functional_call(function, traced_state, arguments))
            return get_leaves(outputs[0])

        trace = make_fx(call_flattened, decompositions, tracing_mode="fake")  # type: ignore[arg-type]
        graph = trace(*state.values(), *self._example_tensors)
        self._sample_requests = randomness.requests
        _add_sample_and_result_arguments(graph)
        return graph, list(state.values()), outputs[0]

    def run(self, inputs: Tree[th.Tensor], randomness: Randomness) -> Outputs:
        tensors: list[th.Tensor] = get_leaves(inputs)
        examples = self._example_tensors
        if len(tensors) != len(examples) or not self._check_input_layouts(*tensors):
            if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in examples]:
                return self._function(inputs, randomness)
            tensors = [th.empty_like(example).copy_(x) for x, example in zip(tensors, examples, strict=True)]
        return self._outputs if self._try_run_graph(tensors, randomness) else self._function(inputs, randomness)

    def _try_run_graph(self, tensors: list[th.Tensor], randomness: Randomness) -> bool:
        """Return False if the function has gained a hook, or one of its tensors has another layout."""
        if (addresses := list(map(th.Tensor.data_ptr, self._state))) != self._addresses:
            if not self._check_state_layouts(*self._state):
                return False
            # The gradients are a part of the trace, so autograd has nothing to record.
            self._addresses, self._detached_state = addresses, [tensor.detach() for tensor in self._state]
        if self._hook_guard.has_hooks():
            return False
        arguments = self._detached_state + tensors
        for method_name, shape in self._sample_requests:
            arguments.append(getattr(randomness, method_name)(*shape))
        self._run_graph(arguments + self._results)
        return True


class TracedArrayFunction(TracedFunction[th.Tensor]):
    """Copies arrays into static tensors, since converting them would take as long as a small forward pass."""

    def __init__(self, function: ArrayFunction, example_inputs: Tree[th.Tensor], backend: TracingBackend) -> None:
        super().__init__(function, example_inputs, backend)
        self._run_eagerly = function.forward_arrays
        self._example_tensors = [tensor.clone() for tensor in self._example_tensors]
        self._input_views = [tensor.numpy() for tensor in self._example_tensors]
        self._result_view = self._outputs.numpy()

    def run_arrays(self, inputs: Tree[np.ndarray], randomness: Randomness) -> np.ndarray:
        arrays: list[np.ndarray] = get_leaves(inputs)
        for view, array in zip(self._input_views, arrays, strict=True):
            if array.shape != view.shape or array.dtype != view.dtype:
                return self._run_eagerly(inputs, randomness)
            view[...] = array
        if self._try_run_graph(self._example_tensors, randomness):
            return self._result_view.copy()
        return self._run_eagerly(inputs, randomness)


class _SentinelRandomness:
    """Records each request for random numbers, and returns a tensor of `_SAMPLE_SENTINEL`."""

    def __init__(self) -> None:
        self.requests: list[tuple[str, tuple[int, ...]]] = []

    def normal(self, *shape: int) -> th.Tensor:
        return self._record_request("normal", shape)

    def uniform(self, *shape: int) -> th.Tensor:
        return self._record_request("uniform", shape)

    def _record_request(self, method_name: str, shape: tuple[int, ...]) -> th.Tensor:
        self.requests.append((method_name, shape))
        return th.full(shape, _SAMPLE_SENTINEL, dtype=th.float32)


def _add_sample_and_result_arguments(module: th.fx.GraphModule) -> None:
    graph = module.graph
    last_argument = graph.find_nodes(op="placeholder")[-1]
    for index, node in enumerate(graph.find_nodes(op="call_function", target=th.ops.aten.full.default)):
        if node.args[1] == _SAMPLE_SENTINEL:
            with graph.inserting_after(last_argument):
                last_argument = graph.placeholder(f"sample_{index}")
            node.replace_all_uses_with(last_argument)
            graph.erase_node(node)
    output = graph.output_node()
    for index, result in enumerate(output.args[0]):  # type: ignore[arg-type]
        with graph.inserting_after(last_argument):
            last_argument = graph.placeholder(f"result_{index}")
        with graph.inserting_before(output):
            graph.call_function(th.ops.aten.copy_.default, (last_argument, result))
    output.args = ((),)
    # The signature that `make_fx` generated lacks the new arguments.
    graph.set_codegen(th.fx.graph.CodeGen())
    module.recompile()


def _make_layout_guard(tensors: list[th.Tensor]) -> Callable[..., bool]:
    """Return a C++ function that tests whether its arguments have the dtypes, shapes and strides of ``tensors``."""
    from torch._C._dynamo.guards import TensorGuards

    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

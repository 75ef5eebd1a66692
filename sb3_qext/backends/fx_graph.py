"""The FX graph backend, which needs no compiler: it calls the traced kernels in order, without modules or autograd.

They are the kernels of eager execution, so the results are bitwise equal.
"""

from types import BuiltinFunctionType
from typing import Any

import torch as th

from sb3_qext.backends.tracing import GraphRunner, TracingBackend

aten = th.ops.aten
# FX types the arguments of a node as a union of every possible argument.
type Node = Any
_TENSOR_METHODS = ("view", "expand", "copy_")
# Their results do not depend on the values of their tensor arguments.
_FACTORIES = (aten.ones_like.default, aten.zeros_like.default, aten.new_zeros.default)
_OPERATIONS_WITH_OUT = (
    aten.mm.default,
    aten.sum.dim_IntList,
    aten.argmax.default,
    aten.gather.default,
    aten.addcmul.default,
    aten.mul.Tensor,
    aten.clamp.default,
    aten.nan_to_num.default,
    aten.linalg_vector_norm.default,
)


def _compile_graph(module: th.fx.GraphModule, arguments: list[th.Tensor]) -> GraphRunner:
    for node in list(module.graph.nodes):
        _remove_views(node)
    _fold_constants(module)
    module.graph.eliminate_dead_code()
    for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        _write_result_directly(node)
    for node in module.graph.nodes:
        if isinstance(node.target, th._ops.OpOverload):
            _use_python_binding(node, node.target.overloadpacket.__name__)
    module.recompile()
    forward, constant_count = module.forward, len(list(module.buffers()))

    def run_graph(tensors: list[th.Tensor]) -> None:
        with th._C._AutoDispatchBelowADInplaceOrView():
            forward(*tensors[constant_count:])

    # A binding whose signature differs from its operation's fails here, which selects eager execution.
    run_graph([*module.buffers(), *arguments])
    return run_graph


def _remove_views(node: Node) -> None:
    """Bypass the views that do not affect a kernel's result. Each costs a Python call and a tensor object."""
    if node.target is aten.detach.default:
        node.replace_all_uses_with(node.args[0])
    elif node.target is aten.t.default and node.args[0].target is aten.t.default:
        node.replace_all_uses_with(node.args[0].args[0])
    elif node.target is aten.addmm.default and not node.kwargs and node.args[2].target is aten.t.default:
        bias, inputs, transposed_weight = node.args
        node.target, node.args = aten.linear.default, (inputs, transposed_weight.args[0], bias)
    elif node.target is aten.view.default and node.args[0].target is aten.sum.dim_IntList:
        # A bias's gradient: `sum(keepdim=True)` over the batch, and then a view that drops that axis.
        summed, *options = node.args[0].args
        if options == [[0], True] and node.meta["val"].shape == summed.meta["val"].shape[1:]:
            node.target, node.args = aten.sum.dim_IntList, (summed, [0])


def _fold_constants(module: th.fx.GraphModule) -> None:
    """Compute once the tensors that are equal in every call and never modified, such as the gradient of a mean."""
    operations = [node for node in module.graph.nodes if isinstance(node.target, th._ops.OpOverload)]
    modified = {
        node.meta["val"].untyped_storage()
        for node in operations
        if node.target._schema.is_mutable and "val" in node.meta
    }
    constants: dict[th.fx.Node, th.Tensor] = {}
    for node in operations:
        value, sources = node.meta.get("val"), node.all_input_nodes
        if not isinstance(value, th.Tensor) or value.untyped_storage() in modified:
            continue
        if node.target in _FACTORIES:
            constants[node] = th.empty_strided(value.shape, value.stride(), dtype=value.dtype).fill_(
                node.target is aten.ones_like.default
            )
        elif sources and constants.keys() >= set(sources) and th.Tag.nondeterministic_seeded not in node.target.tags:
            arguments, options = th.fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*arguments, **options)
    for node, constant in constants.items():
        setattr(module, f"constant_{node.name}", constant)
        node.op, node.target, node.args, node.kwargs = "get_attr", f"constant_{node.name}", (), {}


def _write_result_directly(copy: Node) -> None:
    """Replace a copy into one of the trace's results with an ``out=`` argument, which also saves an allocation."""
    result, source = copy.args[:2]
    is_result = result.op == "placeholder" and result.name.startswith("result_")
    if is_result and source.target in _OPERATIONS_WITH_OUT and not source.kwargs and source.meta["val"].is_contiguous():
        source.update_kwarg("out", result)
        copy.graph.erase_node(copy)


def _use_python_binding(node: th.fx.Node, name: str) -> None:
    """Torch's Python bindings take the operations' own arguments, and half of the time of ``torch.ops``."""
    if name in _TENSOR_METHODS:
        node.op, node.target = "call_method", name
    for namespace in (th, th._C._nn, th._C._linalg):  # type: ignore[attr-defined]
        if isinstance(binding := vars(namespace).get(name), BuiltinFunctionType):
            node.target = binding


FX_GRAPH = TracingBackend(_compile_graph)

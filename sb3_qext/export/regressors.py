"""Exports scikit-learn's regressors: torch emits a placeholder operator for each, and skl2onnx defines it."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch as th

from sb3_qext.agents.fitted.policies import Regressor, RegressorPolicy
from sb3_qext.export.actors import Actor
from sb3_qext.extras import require_extra
from sb3_qext.tensors import ArrayTree

if TYPE_CHECKING:
    import onnx
    import onnx_ir

_DOMAIN = "sb3_qext"


class RegressorActor(Actor):
    """A `RegressorPolicy` whose regressors are placeholder operators, for `inline_regressors` to define."""

    def __init__(self, policy: RegressorPolicy) -> None:
        super().__init__()
        if not policy.regressors:
            raise ValueError("The regressors are not fitted yet: call `learn` first.")
        self.policy = policy
        if policy.mask_source is not None:
            self.observation_mask = policy.mask_source.observation_mask

    def select_actions(self, observations: ArrayTree, masks: th.Tensor | None) -> th.Tensor:
        return self.policy.select_actions(self.compute_q_values(observations), observations)

    def compute_q_values(self, observations: ArrayTree, actions: th.Tensor | None = None) -> th.Tensor:
        features = self.policy.compute_features(observations)
        columns = [
            features.new_zeros(features.shape[0])
            if regressor is None
            else th.onnx.ops.symbolic(
                f"{_DOMAIN}::Action{action}", [features], dtype=th.float32, shape=features.shape[:1], version=1
            )
            for action, regressor in enumerate(self.policy.regressors)
        ]
        return self.policy.mask_unlogged_actions(th.stack(columns, dim=1))


def inline_regressors(model: onnx_ir.Model, regressors: Sequence[Regressor | None]) -> None:
    """Replace the placeholder operators in ``model`` by the converted regressors."""
    import onnx_ir
    from onnx_ir.passes.common import InlinePass

    for action, regressor in enumerate(regressors):
        if regressor is not None:
            proto = _convert_regressor(regressor, f"Action{action}", model.opset_imports[""])
            function = onnx_ir.serde.deserialize_function(proto)
            model.functions[function.identifier()] = function
    InlinePass()(model)
    del model.opset_imports[_DOMAIN]


def _convert_regressor(regressor: Regressor, name: str, opset: int) -> onnx.FunctionProto:
    """Return a function from ``[batch, features]`` to ``[batch]``."""
    from onnx import helper

    # skl2onnx imports a module that is obsolete in scikit-learn, which prints a UserWarning.
    with require_extra(), warnings.catch_warnings(action="ignore", category=UserWarning):
        from skl2onnx import to_onnx
    try:
        converted = to_onnx(regressor, np.zeros((1, regressor.n_features_in_), np.float32), target_opset=opset)
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(f"skl2onnx cannot convert {type(regressor).__name__}: {error}") from error
    graph = converted.graph
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    nodes += [*graph.node, helper.make_node("Constant", [], ["flat"], value_ints=[-1])]
    nodes += [helper.make_node("Reshape", [graph.output[0].name, "flat"], ["values"])]
    versions = {entry.domain: entry.version for entry in converted.opset_import} | {"": opset}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return helper.make_function(_DOMAIN, name, [graph.input[0].name], ["values"], nodes, opsets)

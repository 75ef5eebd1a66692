"""One optimizer step from gradients that are already computed."""

from collections.abc import Sequence

import torch as th

from sb3_qext.backends.fused_adam import FusedAdam
from sb3_qext.backends.module_access import run_accumulation_hooks


class OptimizerStep:
    """Steps any optimizer through its public API, and plain Adam through `FusedAdam`."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[th.Tensor], is_fusion_enabled: bool) -> None:
        self._is_fusion_enabled = is_fusion_enabled
        self._optimizer = optimizer
        self._parameters = parameters
        self._fused_adam = FusedAdam(optimizer, parameters)
        # A layer that was frozen since the last step must not be updated with its old gradient.
        optimizer.zero_grad()

    def __call__(self, gradients: Sequence[th.Tensor], divisor: th.Tensor | None, should_skip: th.Tensor) -> None:
        """Divide ``gradients`` by ``divisor`` and take a step, unless ``should_skip`` is 1."""
        if self._is_fusion_enabled and self._fused_adam.is_applicable():
            # A backend writes into the same contiguous tensors each time.
            if gradients[0] is not self._parameters[0].grad:
                self._assign_gradients(gradients)
            if self._fused_adam.try_step(self._gradients, divisor, should_skip):
                return
        # `Optimizer.step` cannot be skipped on the device.
        if not should_skip:
            if divisor is not None and divisor > 1:
                th.foreach.div_(list(gradients), divisor)
            self._assign_gradients(gradients)
            self._optimizer.step()

    def _assign_gradients(self, gradients: Sequence[th.Tensor]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = _match_layout(gradient, parameter)
            run_accumulation_hooks(parameter)
        self._gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]


def _match_layout(gradient: th.Tensor, parameter: th.Tensor) -> th.Tensor:
    """Fused optimizers pair a parameter with its gradient by memory offset, and ``backward`` guarantees this layout."""
    return gradient if gradient.stride() == parameter.stride() else th.empty_like(parameter).copy_(gradient)

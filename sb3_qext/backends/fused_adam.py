"""Calls Adam's fused kernel directly. On a small network, ``Adam.step`` takes ten times as long as its kernel."""

from collections.abc import Iterable
from importlib import import_module
from itertools import chain

import torch as th

_ADAM_VARIANTS = ("amsgrad", "maximize", "decoupled_weight_decay", "capturable", "differentiable")
_DEVICE_TYPES = ("cpu", "cuda", "meta")


class FusedAdam:
    """The state stays in the optimizer, in torch's layout. Every step checks it, the options and the hooks."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[th.Tensor]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._state_ids: list[int] | None = None
        self._hook_registries = [
            getattr(owner, f"{prefix}_{stage}_hooks", True)
            for owner, prefix in (
                (optimizer, "_optimizer_step"),
                (import_module("torch.optim.optimizer"), "_global_optimizer"),
            )
            for stage in ("pre", "post")
        ]
        group, *other_groups = optimizer.param_groups
        self._is_supported = (
            type(optimizer) is th.optim.Adam
            and not other_groups
            and set(parameters) == {parameter for parameter in group["params"] if parameter.requires_grad}
            and all(parameter.device.type in _DEVICE_TYPES and parameter.is_contiguous() for parameter in parameters)
        )

    def is_applicable(self) -> bool:
        return self._is_supported and not (
            any(map(self._optimizer.param_groups[0].get, _ADAM_VARIANTS))
            or any(self._hook_registries)
            # Learning rate schedulers and gradient wrappers replace the method on the instance.
            or "step" in vars(self._optimizer)
        )

    def try_step(self, gradients: list[th.Tensor], divisor: th.Tensor | None, should_skip: th.Tensor) -> bool:
        """Divide ``gradients`` by ``divisor`` and take a step, unless ``should_skip`` is 1. Reads no value on the host.

        :return: False, with no parameter changed, if torch's private kernel is missing or has another signature.
        """
        if list(map(id, self._get_state_tensors())) != self._state_ids:
            self._bind_state()
        group = self._optimizer.param_groups[0]
        self._step_counts.add_(self._increments).sub_(should_skip)
        try:
            th._fused_adam_(
                self._parameters,
                gradients,
                self._first_moments,
                self._second_moments,
                [],
                self._steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=should_skip,
            )
        except AttributeError, TypeError:
            self._step_counts.sub_(self._increments).add_(should_skip)
            self._is_supported = False
        return self._is_supported

    def _get_state_tensors(self) -> Iterable[th.Tensor]:
        return chain.from_iterable(map(dict.values, self._optimizer.state.values()))

    def _bind_state(self) -> None:
        """Collect Adam's state, which ``load_state_dict`` replaces and leaves shared with its source."""
        states = [self._optimizer.state[parameter] for parameter in self._parameters]
        counts = th.tensor(
            [float(state.get("step", 0)) for state in states], dtype=th.float32, device=self._parameters[0].device
        )
        for state, parameter, count in zip(states, self._parameters, counts, strict=True):
            state["step"] = count
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = th.zeros_like(parameter).add_(state.get(name, 0))
        # Adding a tensor is faster than adding a Python number.
        self._step_counts, self._increments = counts, th.ones_like(counts)
        self._steps, self._first_moments, self._second_moments = (
            [state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq")
        )
        self._state_ids = list(map(id, self._get_state_tensors()))

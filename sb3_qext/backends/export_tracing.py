"""The parts of the ONNX export that depend on torch's private API."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch as th


def trace_through_autograd(module: th.nn.Module, examples: list[th.Tensor]) -> th.nn.Module:
    """Record the backward passes in ``module(examples)`` as plain operations, which ``torch.export`` can trace."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(module, tracing_mode="symbolic", _allow_non_fake_inputs=True)(examples).eval()


@contextmanager
def suppress_torchvision_warnings() -> Iterator[None]:
    """Without torchvision, the ONNX exporter logs a warning for each of its operators."""

    def filter_log_record(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("torchvision is not installed")

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(filter_log_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_log_record)

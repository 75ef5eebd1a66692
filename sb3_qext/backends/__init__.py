"""Execution backends of the training step, and all use of torch's private API."""

"""Deterministic policies as ONNX files."""

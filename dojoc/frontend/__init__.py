"""Readers that turn ONNX and PyTorch models into graphs."""

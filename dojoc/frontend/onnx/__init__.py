"""The ONNX frontend: a model in, a Graph out."""

from dojoc.frontend.onnx.importer import import_onnx

__all__ = ["import_onnx"]

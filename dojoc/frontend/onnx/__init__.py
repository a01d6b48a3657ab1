"""The ONNX frontend: a model in, a Graph out."""

from dojoc.frontend.onnx.importer import import_onnx
from dojoc.frontend.onnx.static import ValuesNeededError

__all__ = ["ValuesNeededError", "import_onnx"]

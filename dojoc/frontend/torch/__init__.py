"""PyTorch modules and exported programs as graphs."""

from dojoc.frontend.torch.importer import import_torch
from dojoc.frontend.torch.source import load_source

__all__ = ["import_torch", "load_source"]

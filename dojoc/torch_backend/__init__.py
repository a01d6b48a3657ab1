"""The backend of `torch.compile(model, backend="dojoc")`, which PyTorch finds by its entry point."""

from dojoc.torch_backend.autograd import backend

__all__ = ["backend"]

"""The backend of `torch.compile(model, backend="dojoc")`, which PyTorch finds by its entry point."""

from dojoc.torch_backend.autograd import backend
from dojoc.torch_backend.compiled import HostFallbackWarning

__all__ = ["HostFallbackWarning", "backend"]

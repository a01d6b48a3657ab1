"""The backend of `torch.compile(model, backend="dojoc")`, which PyTorch finds by its entry point."""

import torch

from dojoc.torch_backend.autograd import backend
from dojoc.torch_backend.compiled import HostFallbackWarning

# Assigning to a setting changes it for one thread only, and on the others a recurrent layer would run eagerly.
torch._dynamo.config._config["allow_rnn"].default = True

__all__ = ["HostFallbackWarning", "backend"]

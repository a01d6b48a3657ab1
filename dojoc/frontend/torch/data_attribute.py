"""`tensor.data`, of which export cannot follow a read and ignores an assignment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor

from dojort.errors import ModelError


@contextmanager
def data_as_detach(for_training: bool) -> Iterator[None]:
    activations = []

    def read(tensor: torch.Tensor) -> torch.Tensor:
        if for_training and tensor.grad_fn is not None:
            activations.append((tensor, tensor._version))
        return tensor.detach()

    def assign(_tensor: torch.Tensor, _data: torch.Tensor) -> None:
        raise ModelError("forward assigns to a tensor's .data, which torch.export ignores: use .data.copy_()")

    with mock.patch.object(FakeTensor, "data", property(read, assign)):
        yield
    # Autograd overlooks a change through `.data`, but the graph would differentiate it.
    if any(tensor._version != version for tensor, version in activations):
        raise ModelError(
            "forward takes an activation's .data and then changes it in place: write x + (new - x).detach()"
        )

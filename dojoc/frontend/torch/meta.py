"""Lets a model without weights be traced as it would be with them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree


def has_meta(tree: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_meta for x in pytree.tree_leaves(tree))


@contextmanager
def meta_as_cpu() -> Iterator[None]:
    """Tracing sees every tensor on the CPU.

    On the meta device, `forward` could not mix in a CPU tensor, would lose the values of `torch.tensor(...)`, and
    would be out of the reach of `torch.autocast`.
    """
    with (
        mock.patch.object(FakeTensor, "_normalize_fake_device", staticmethod(lambda _: torch.device("cpu"))),
        mock.patch.dict(FakeTensorMode.cache),  # Later traces must not be given these devices.
    ):
        yield

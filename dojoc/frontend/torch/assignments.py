"""Turns `self.buffer = new` within `forward` into a write that an export records.

Export itself drops such an assignment in any module but the outermost, where it also changes the old tensor's readers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.export._trace
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.sharing import overlapping
from dojoc.frontend.torch.threads import patching
from dojort.errors import ModelError


@contextmanager
def writing_assignments(module: torch.nn.Module) -> Iterator[None]:
    """Use it within `tracing_alone`."""
    slots = {
        f"{path}.{name}".lstrip("."): (part._buffers, name)
        for path, part in module.named_modules()
        for name, buffer in part._buffers.items()
        if buffer is not None and buffer.layout == torch.strided
    }
    real = {key: buffers[name] for key, (buffers, name) in slots.items()}
    before: dict[str, tuple[torch.Tensor, int]] = {}

    def enter(_module: torch.nn.Module, _args: Any) -> None:
        before.update({key: (buffers[name], buffers[name]._version) for key, (buffers, name) in slots.items()})

    def leave(_module: torch.nn.Module, _args: Any, result: Any) -> Any:
        after = {key: buffers.get(name) for key, (buffers, name) in slots.items()}
        if not (assigned := {key: before[key][0] for key in slots if after[key] is not before[key][0]}):
            return result
        written = {key for key, (old, version) in before.items() if old._version != version}
        _require_writable(assigned, after, real, written)
        # Each new value, and each output, may be a view of a tensor that is about to be overwritten.
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
        for key, new in {key: after[key].detach().clone() for key in assigned}.items():
            buffers, name = slots[key]
            buffers[name] = assigned[key]
            assigned[key].detach().copy_(new)
        return result

    with (
        patching(torch.export._trace, "register_buffer_assignment_hook", lambda *_: None),
        module.register_forward_pre_hook(enter),
        module.register_forward_hook(leave),
    ):
        yield


def _require_writable(
    assigned: dict[str, torch.Tensor], after: dict[str, Any], real: dict[str, torch.Tensor], written: set[str]
) -> None:
    for key, old in assigned.items():
        if (new := after[key]) is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ModelError(
                f"forward gives the buffer {key} another shape or type, but a program's are fixed: "
                "allocate all of it at the start and write into that"
            )
    parted = [group for group in overlapping(real) if assigned.keys() & group]
    joined = [group for group in overlapping(after) if assigned.keys() & group and written.intersection(group)]
    if group := next((group for group in (*parted, *joined) if len(group) > 1), None):
        raise ModelError(
            f"forward changes whether {group[0]} and {group[1]} share memory, by assigning to one: "
            "write with copy_(), or assign a clone()"
        )

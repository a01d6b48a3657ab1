"""Tensors without values, on which each operator is run once for each distinct kind of arguments.

PyTorch takes up to milliseconds to find the shape of one result, and layers ask the same questions again and again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from dojoc.frontend.torch.storage import Layout
from dojoc.frontend.torch.threads import tracing_alone

aten = torch.ops.aten
CPU, _META = torch.device("cpu"), torch.device("meta")
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Result(NamedTuple):
    layout: Layout | None  # None for the argument itself. The offset of a view counts from the argument's.
    argument: int | None  # Which of the tensors that were given has its memory


class Fakes:
    """All are on the CPU, and share storage exactly where eager PyTorch's would. Use it within `active`."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode()
        self._blank = vars(FakeTensor(self._mode, torch.empty(0, device=_META), CPU))
        self._results: dict[Hashable, _Result | list[_Result | None]] = {}
        self._samples: dict[Layout, Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        # PyTorch's Python kernels copy where its native ones return their argument.
        with tracing_alone(), self._mode, no_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
            with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)):
                self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
            transforms = torch._C._functorch.get_dynamic_layer_stack_depth()
            try:
                yield
            finally:  # A graph that fails within `vmap` never reaches the node that leaves it.
                torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)

    def new(self, layout: Layout, within: Tensor | None = None, requires_grad: bool = False) -> Tensor:
        """A fake tensor in new memory, or in that of `within`."""
        with torch._C._DisableTorchDispatch():
            if within is None and not layout.offset:
                meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_META)
            else:
                length = layout.offset + layout.span if within is None else 0
                meta = torch.empty(length, dtype=layout.dtype, device=_META)
                storage = (meta if within is None else within).untyped_storage()
                meta.set_(storage, layout.offset, layout.shape, layout.strides)
            # What `FakeTensor(...)` does, without the checks that take most of its time
            fake = Tensor._make_subclass(
                FakeTensor, meta, requires_grad, dispatch_device=True, device_for_backend_keys=CPU
            )
        vars(fake).update(self._blank)
        if layout.is_conjugate or layout.is_negative:
            torch._C._set_conj(fake, layout.is_conjugate)
            torch._C._set_neg(fake, layout.is_negative)
        return fake

    def sample(self, layout: Layout) -> Tensor:
        """One that stands for all with that layout, and is only looked at."""
        if layout not in self._samples:
            self._samples[layout] = self.new(layout)
        return self._samples[layout]

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is aten.select.int and args[0].layout == torch.strided:  # Each step of a scan has another index.
            with in_kernel_invocation_manager(self._mode):
                layout = Layout.of(op(*args, **kwargs))
            return self.new(layout, args[0])
        tensors: list[Tensor] = []
        key = (op, _described(args, tensors), tuple(kwargs), _described(kwargs.values(), tensors))
        if (known := self._results.get(key)) is None:
            return self._learn(key, op, args, kwargs, tensors)
        if isinstance(known, _Result):
            return self._rebuilt(known, tensors)
        return [each and self._rebuilt(each, tensors) for each in known]

    def _learn(self, key: Hashable, op: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        before = [Layout.of(x) for x in tensors]
        # Autograd's keys choose the native kernels of composite operators. Marking views is left to the caller.
        with torch._C._ForceDispatchKeyGuard(*self._keys), torch.no_grad():
            result = _OWN_KERNELS.get(op, op)(*args, **kwargs)
        is_list = isinstance(result, tuple | list)
        parts = list(result) if is_list else [result]
        present = [x for x in parts if x is not None or not is_list]
        if _goes_by_shapes(op) and before == [Layout.of(x) for x in tensors] and _can_be_rebuilt(present, tensors):
            known = [None if x is None else _result(x, tensors) for x in parts]
            self._results[key] = known if is_list else _result(result, tensors)
        return result

    def _rebuilt(self, known: _Result, tensors: Sequence[Tensor]) -> Tensor:
        layout, source = known.layout, None if known.argument is None else tensors[known.argument]
        if layout is None:
            return source
        if source is not None and (offset := source.storage_offset()):
            layout = replace(layout, offset=layout.offset + offset)
        return self.new(layout, source)


def _grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None) -> Any:
    """PyTorch's kernel for shapes admits only bfloat16, although its kernel for values takes other types too."""
    rows, columns = a.shape[-2], b.shape[-1]
    shape = (rows, columns) if a.dim() != b.dim() else (len(a if offs is None else offs), rows, columns)
    return a.new_empty(shape, dtype=out_dtype)


def _recurrent(op: OpOverload, x: Tensor, *rest: Any) -> Any:
    """The first step tells the shapes of all."""
    time = int(rest[-1])
    first, *state = op(x.narrow(time, 0, min(1, x.shape[time])), *rest)
    return first.new_empty(x.shape[time], x.shape[1 - time], first.shape[2]).transpose(0, time), *state


_OWN_KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten._grouped_mm.default: _grouped_mm,
    **{op.input: partial(_recurrent, op.input) for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)},
}


def _described(values: Any, tensors: list[Tensor]) -> Hashable:
    """Without offsets, in which alone the steps of a scan differ. `tensors` gains those that are met."""
    parts: list[Hashable] = []
    for x in values:
        if isinstance(x, Tensor):
            tensors.append(x)
            parts.append((x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()))
        elif isinstance(x, list | tuple):
            parts.append(_described(x, tensors))
        else:
            parts.append((type(x), x) if isinstance(x, _PLAIN) else object())
    return tuple(parts)


@cache
def _goes_by_shapes(op: OpOverload) -> bool:
    return torch.Tag.inplace_view not in op.tags and "as_strided" not in op.name()


def _can_be_rebuilt(results: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Each is a tensor in memory of its own, or in that of just one argument, with elements as wide."""
    if not all(type(x) is FakeTensor and x.layout == torch.strided for x in results):
        return False
    for x in results:
        if sources := _sharing(x, tensors):
            if len(sources) > 1 or tensors[sources[0]].itemsize != x.itemsize:
                return False
        elif len(_sharing(x, results)) > 1:
            return False
    return True


def _result(x: Tensor, tensors: Sequence[Tensor]) -> _Result:
    layout = Layout.of(x)
    for at in _sharing(x, tensors):
        moved = replace(layout, offset=layout.offset - tensors[at].storage_offset())
        return _Result(None if x is tensors[at] else moved, at)
    return _Result(layout, None)


def _sharing(x: Tensor, others: Sequence[Tensor]) -> list[int]:
    storage = x.untyped_storage()
    return [at for at, other in enumerate(others) if other.untyped_storage() is storage]

"""Builds a model without its weights, but with the values of the small tensors that the compiler looks at.

Tensors are made on the meta device, and each operation on them is recorded, so that any can be computed afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dojoc.frontend.torch.attributes import variables_of
from dojoc.frontend.torch.tensors import tensors_in
from dojoc.ir.small import is_looked_at

aten = torch.ops.aten
T = TypeVar("T")

_MOST_BYTES = 2**28  # Of any tensor on the way to a value
# What initialises each weight. On the meta device they change nothing, but slowly.
_FILLS = (aten.uniform_.default, aten.normal_.default, aten.fill_.Scalar, aten.zero_.default)


def build_without_weights(build: Callable[[], T]) -> T:
    """`build()`, whose result is or holds modules."""
    with torch.device("meta"), _KeepingData(), _Journal() as journal:
        result = build()
    for module in pytree.tree_leaves(result):
        if isinstance(module, torch.nn.Module):
            _fill_small_tensors(module, journal)
    return result


def _fill_small_tensors(module: torch.nn.Module, journal: _Journal) -> None:
    variables = variables_of(module).values()
    held = [(each, x) for each in variables if _is_deferred(x := each.get())]
    storages = {}
    for key in {x.untyped_storage() for _, x in held if is_looked_at(x.numel(), x.requires_grad)}:
        with suppress(RuntimeError):
            storages[key] = journal.compute(key)
    filled: dict[int, torch.Tensor] = {}  # Ties and views stay what they are.
    for variable, x in held:
        if x.untyped_storage() in storages:
            value = _View(x).on(storages[x.untyped_storage()])
            value = torch.nn.Parameter(value, x.requires_grad) if isinstance(x, torch.nn.Parameter) else value
            variable.set(filled.setdefault(id(x), value))


def _is_deferred(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_meta and x.layout == torch.strided


class _View:
    """A tensor's place in its storage when an operation saw it."""

    def __init__(self, x: torch.Tensor) -> None:
        self.storage, self._dtype, self._layout = (
            x.untyped_storage(),
            x.dtype,
            (x.storage_offset(), x.shape, x.stride()),
        )

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


class _Step(NamedTuple):
    op: torch._ops.OpOverload
    arguments: Any
    results: list[_View]


class _Journal(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._writes: dict[torch.UntypedStorage, list[int]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _FILLS and args[0].is_meta:
            result = args[0]
        elif any(x.is_meta for x in tensors_in([*args, *kwargs.values()])):
            if _needs_values(op, args, kwargs):
                args, kwargs = pytree.tree_map_only(torch.Tensor, self._value, (args, kwargs))
                return op(*args, **kwargs)
            meta_args, meta_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            result = op(*meta_args, **meta_kwargs)
        else:
            result = op(*args, **kwargs)
        results = tensors_in([result])
        if results and all(map(_is_deferred, results)) and not op.is_view:
            for x in results:
                self._writes[x.untyped_storage()].append(len(self._steps))
            arguments = map_aggregate((args, kwargs), lambda x: _View(x) if _is_deferred(x) else x)
            self._steps.append(_Step(op, arguments, list(map(_View, results))))
        return result

    def _value(self, x: torch.Tensor) -> torch.Tensor:
        return _View(x).on(self.compute(x.untyped_storage())) if x.is_meta else x

    def compute(self, wanted: torch.UntypedStorage) -> torch.UntypedStorage:
        """Its contents by now, on the CPU."""
        needed: set[int] = set()
        pending = [(wanted, len(self._steps))]
        while pending:
            storage, until = pending.pop()
            if storage.nbytes() > _MOST_BYTES or not self._writes[storage]:
                raise RuntimeError("it needs the values of a large tensor on the meta device")
            for at in {at for at in self._writes[storage] if at < until} - needed:
                needed.add(at)
                leaves = pytree.tree_leaves(self._steps[at].arguments)
                pending += [(view.storage, at) for view in leaves if isinstance(view, _View)]
        if all("empty" in self._steps[at].op.name() for at in self._writes[wanted]):
            raise RuntimeError("it needs the values of a tensor that was not initialised on the meta device")
        real: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

        def on_cpu(leaf: Any) -> Any:
            if isinstance(leaf, _View):
                if leaf.storage not in real:
                    real[leaf.storage] = torch.UntypedStorage(leaf.storage.nbytes(), device="cpu").fill_(0)
                return leaf.on(real[leaf.storage])
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch._C.DisableTorchFunction():
            for at in sorted(needed):
                op, arguments, views = self._steps[at]
                args, kwargs = pytree.tree_map(on_cpu, arguments)
                torch.default_generator.manual_seed(at)  # A random tensor is the same for all that read it.
                for view, result in zip(views, pytree.tree_leaves(op(*args, **kwargs))):
                    on_cpu(view).copy_(result)
        return real[wanted]


def _needs_values(op: torch._ops.OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether it gives a Python number, a shape that depends on values, or a tensor on the CPU."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op is aten._to_copy.default:
        return kwargs.get("device") == torch.device("cpu")
    writes_to_cpu = op._schema.is_mutable and isinstance(args[0], torch.Tensor) and not args[0].is_meta
    return writes_to_cpu or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


class _KeepingData(TorchFunctionMode):
    """A tensor of Python's or NumPy's data stays on the CPU. On the meta device no operation would record them."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and args and not torch.is_tensor(args[0]):
            kwargs = kwargs | {"device": "cpu"}
        elif function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            args = (args[0].cpu(), *args[1:])
        return function(*args, **kwargs)

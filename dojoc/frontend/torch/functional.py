"""Turns a graph with in-place writes and nested regions into a flat one without either.

The graph is run on fake tensors, which share storage exactly where eager PyTorch's would. Each storage has one node
that holds its contents. A write makes a new such node, and a view that is older than that is read from it afresh.
PyTorch's own functionalization goes by what operators declare, and misses the views that `dropout` or `einsum` give.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dojoc.frontend.torch.decompose import decompose, mutates, written_arguments
from dojoc.frontend.torch.fakes import CPU, Fakes
from dojoc.frontend.torch.lowering import layer_name, op_name
from dojoc.frontend.torch.specialize import is_symbolic
from dojoc.frontend.torch.storage import Layout, contains, empty
from dojoc.frontend.torch.tensors import tensors_in
from dojoc.frontend.torch.trace import add_call
from dojoc.frontend.torch.views import read_view, write_view
from dojort.errors import ModelError
from dojort.messages import cause

aten = torch.ops.aten
_STALE = -1
_DETACHING = (aten.detach.default, aten.detach_.default)


@dataclass
class _Storage:
    node: fx.Node  # Its contents
    layout: Layout
    writes: int = 0
    history: object = field(default_factory=object)  # Shared by the views to which autograd shows the last write


@dataclass
class _Seen:
    """A fake tensor's node, which is right as long as its storage has had just these writes."""

    tensor: Any  # Keeps its id from being reused
    node: fx.Node
    writes: int = 0
    history: object = None


class Functional:
    """Builds `module.graph`, in which each node's `meta["val"]` is its fake tensor. Use it with active `fakes`."""

    def __init__(self, fakes: Fakes, for_training: bool) -> None:
        self.module = torch.nn.Module()  # A GraphModule would spend time on Python code that is never run.
        self.module.graph = self._graph = fx.Graph()
        self.assignments: list[tuple[torch.Tensor, fx.Node]] = []  # To be written once the outputs are read
        self._fakes, self._for_training = fakes, for_training
        self._storages: dict[torch.UntypedStorage, _Storage] = {}
        self._seen: dict[int, _Seen] = {}
        self._activations: set[fx.Node] = set()  # What a gradient flows through, on its way to a parameter
        self._source: fx.Node | None = None  # The model's own node that is being run
        self._has_gradients = True
        self._has_symbols = False

    def placeholder(self, layout: Layout, is_trained: bool = False) -> torch.Tensor:
        fake, node = self._fakes.new(layout), self._graph.placeholder("input")
        node.meta["val"] = self._fakes.sample(layout)
        self._activations.update([node] * is_trained)
        self._register(fake, node, None)
        return fake

    def alias(self, base: torch.Tensor, layout: Layout, is_detached: bool) -> torch.Tensor:
        """Another tensor in the memory of a placeholder."""
        fake, storage = self._fakes.new(layout, base), self._storage(base)
        self._seen[id(fake)] = _Seen(fake, storage.node, _STALE, object() if is_detached else storage.history)
        return fake

    def run(self, module: torch.nn.Module, inputs: Sequence[Any], is_own: bool = True) -> Any:
        """The graph's results as fake tensors. Errors and layers are named after the model's own nodes."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        had_gradients = self._has_gradients

        def argument(x: Any) -> Any:
            return values[x] if isinstance(x, fx.Node) else CPU if isinstance(x, torch.device) else x

        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = self._constant(found) if isinstance(found, torch.Tensor) else found
            elif node.target is aten.copy_.default and node.name.startswith("copy__default") and not node.users:
                # How export spells `self.buffer = new`, which leaves the old tensor's readers alone
                self.assignments.append((values[node.args[0]], self.node(values[node.args[1]])))
            elif node.op == "call_function":
                self._source = node if is_own else self._source
                self._has_gradients = node.meta.get("has_gradients", self._has_gradients)
                values[node] = self._run_node(node, *fx.node.map_aggregate((node.args, node.kwargs), argument))
        self._has_gradients = had_gradients
        return fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def node(self, fake: Any) -> Any:
        """What holds a tensor's present contents. Numbers stand for themselves."""
        if (seen := self._seen.get(id(fake))) is None:
            assert not isinstance(fake, torch.Tensor), "every tensor comes from a node"
            return fake
        if seen.history is not None and seen.writes != (storage := self._storage(fake)).writes:
            seen.node, seen.writes = self._contents(storage, seen.history), storage.writes
            if (layout := Layout.of(fake)) != storage.layout:
                seen.node = self._emit(read_view, (seen.node, storage.layout, layout), {}, fake)
        return seen.node

    def written(self, placeholder: torch.Tensor) -> fx.Node | None:
        """Its present contents, if anything has written to it."""
        storage = self._storage(placeholder)
        return storage.node if storage.writes else None

    def write(self, fake: torch.Tensor, new: fx.Node) -> None:
        storage, seen, layout = self._storage(fake), self._seen[id(fake)], Layout.of(fake)
        is_hidden = seen.history is not storage.history or not self._has_gradients
        if is_hidden and storage.node in self._activations and storage.node.op != "placeholder":
            raise ModelError(
                f"forward changes an activation in place with {self._place()}, under no_grad() or through detach() "
                "or .data, which would give other gradients than PyTorch's: write x + (new - x).detach()"
            )
        new = self._emit(aten.alias.default, (new,), {}, fake)
        if layout == storage.layout:
            storage.node = new
        else:
            arguments = (self._contents(storage, seen.history), storage.layout, layout, new)
            storage.node = self._emit(write_view, arguments, {}, storage.node.meta["val"])
        storage.writes += 1
        storage.history = seen.history
        seen.node, seen.writes = new, _STALE if layout.overlaps_itself else storage.writes

    def finish(self, results: Any) -> None:
        """Drops what `results` do not need. Writes that could not be followed stay, for the lowering to refuse."""
        self._graph.output(results)
        for node in reversed(self._graph.nodes):
            is_pure = not (mutates(node) or isinstance(node.target, HigherOrderOperator))
            if node.op == "call_function" and is_pure and not node.users:
                self._graph.erase_node(node)

    def _run_node(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op = node.target
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            outer, self._has_gradients = self._has_gradients, args[0]
            result = self.run(args[1], args[2:])
            self._has_gradients = outer
            return result
        if op is torch.ops.higher_order.wrap_with_autocast:
            device, dtype, is_enabled, _, region, *inputs = args
            with torch.autocast(device, dtype, is_enabled, cache_enabled=False) if device == "cpu" else nullcontext():
                return self.run(region, inputs)
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default:
            return None
        if isinstance(op, HigherOrderOperator) or (self._has_symbols and is_symbolic((args, kwargs))):
            return self._as_exported(node, args, kwargs)
        try:
            return self._dispatch(op, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            return self._as_exported(node, args, kwargs)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"{self._place()} does not accept its arguments: {cause(error)}") from error

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`vmap` and autocast turn an operator into others, which are seen only where they reach the dispatcher."""
        if isinstance(op, OpOverload) and torch._C._functorch.peek_interpreter_stack() is None:
            if not torch.is_autocast_enabled("cpu"):
                return self._call(op, args, kwargs)
            if op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCPU):
                with _Intercepting(self._call), torch._C._AutoDispatchBelowAutograd():  # Which leaves composites whole
                    return op(*args, **kwargs)
            if not _casts_within(op, args, kwargs):
                return self._call(op, args, kwargs)
        with _Intercepting(self._call):
            return op(*args, **kwargs)

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.namespace == "prim":  # A question about a tensor, such as its device
            return op(*args, **kwargs)
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self._call(op, args, kwargs)
        if op is aten.index_put_.default and 0 in args[0].stride():
            args = (args[0], list(self._in_first_copies(*args[:2])), *args[2:])
        tensors = tensors_in([*args, *kwargs.values()])
        if torch.Tag.inplace_view in op.tags or op is aten.as_strided.default:
            return self._restrided(op, op(*args, **kwargs), tensors[-1 if op.overloadpacket is aten.set_ else 0])
        if written := written_arguments(op, args, kwargs):
            return self._call_in_place(op, args, kwargs, tensors, written)
        nodes = fx.node.map_aggregate((args, kwargs), self.node)
        result = self._fakes.call(op, args, kwargs)
        self._record(op, nodes, result, tensors)
        return result

    def _in_first_copies(self, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Iterator[Any]:
        """Every position along a broadcast is the same memory, and only the first is written back."""
        dim = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                dim += index.dim() - 1
            elif index is not None and not x.stride(dim):
                index = self._call(aten.mul.Scalar, (index, 0), {})
            dim += 1
            yield index

    def _call_in_place(
        self, op: OpOverload, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
    ) -> Any:
        try:
            parts = decompose(op, args, kwargs)
        except ModelError as error:
            raise ModelError(f"{self._place()} is not supported: {error}") from error
        results, contents = self.run(parts, tensors, is_own=False)
        nodes = [self.node(new) for new in contents]
        for fake, new in zip(written, contents, strict=True):
            if fake.shape != new.shape:  # As `out=` may
                self._restrided(aten.resize_.default, fake.resize_(new.shape), fake)
        for fake, node in zip(written, nodes):
            self.write(fake, node)
        originals = {id(new): fake for fake, new in zip(written, contents)}
        return fx.node.map_aggregate(results, lambda result: originals.get(id(result), result))

    def _restrided(self, op: OpOverload, fake: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """A tensor that is given by its place in memory, and not by the elements of an argument."""
        storage, layout = self._storage(fake), Layout.of(fake)
        if op.overloadpacket in (aten.resize_, aten.resize_as_) and not contains(storage.layout, layout):
            grown = Layout((layout.offset + layout.span,), (1,), 0, layout.dtype)
            zeros = self._emit(aten.zeros.default, (list(grown.shape),), {"dtype": grown.dtype}, empty(grown))
            storage.node = self._emit(write_view, (zeros, grown, storage.layout, storage.node), {}, zeros.meta["val"])
            storage.layout = grown
        history = object() if op in _DETACHING else self._seen[id(source)].history
        self._seen[id(fake)] = _Seen(fake, storage.node, _STALE, history)
        self.node(fake)
        return fake

    def _as_exported(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What cannot be run on fake tensors keeps the result that export gave it, for the lowering to refuse."""
        exported = node.meta.get("val")
        result = pytree.tree_map_only(torch.Tensor, lambda x: x if is_symbolic(x) else empty(Layout.of(x)), exported)
        self._has_symbols = True
        nodes = fx.node.map_aggregate((args, kwargs), lambda x: None if isinstance(x, fx.GraphModule) else self.node(x))
        self._record(node.target, nodes, result, [])
        return result

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        fake, name = empty(Layout.of(tensor)), f"constant_{len(self._graph.nodes)}"
        setattr(self.module, name, tensor)
        node = self._graph.create_node("get_attr", name)
        node.meta["val"] = fake.detach()
        self._register(fake, node, None)
        return fake

    def _record(self, op: Any, nodes: Any, result: Any, tensors: Sequence[torch.Tensor]) -> None:
        args, kwargs = nodes
        node = self._emit(op, args, kwargs, result)
        is_list = isinstance(result, tuple | list)
        for at, fake in enumerate(result if is_list else [result]):
            if fake is None or isinstance(fake, int | float) or any(fake is x for x in tensors):
                continue
            part = self._emit(operator.getitem, (node, at), {}, fake) if is_list else node
            if self._has_symbols and is_symbolic(fake):
                self._seen[id(fake)] = _Seen(fake, part)
                continue
            is_cut = self._for_training and not self._has_gradients and fake.dtype.to_real().is_floating_point
            part = self._emit(aten.detach.default, (part,), {}, fake) if is_cut else part
            source = next((x for x in tensors if x.untyped_storage() is fake.untyped_storage()), None)
            is_apart = is_cut or source is None or op in _DETACHING
            self._register(fake, part, None if is_apart else self._seen[id(source)].history)

    def _register(self, fake: torch.Tensor, node: fx.Node, history: object) -> None:
        history = history or object()
        if (storage := self._storages.get(memory := fake.untyped_storage())) is None:
            storage = self._storages[memory] = _Storage(node, Layout.of(fake), 0, history)
        self._seen[id(fake)] = _Seen(fake, node, storage.writes, history)

    def _storage(self, fake: torch.Tensor) -> _Storage:
        return self._storages[fake.untyped_storage()]

    def _contents(self, storage: _Storage, history: object) -> fx.Node:
        if history is storage.history or not self._for_training:
            return storage.node
        return self._emit(aten.detach.default, (storage.node,), {}, storage.node.meta["val"])

    def _emit(self, op: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = add_call(self._graph, "view", op, args, kwargs)
        if self._source:
            node.name, node.meta = self._source.name, dict(self._source.meta)
        node.meta["val"] = fx.node.map_aggregate(result, self._snapshot)
        if not self._activations.isdisjoint(node.all_input_nodes) and _passes_gradients(op, result):
            self._activations.add(node)
        return node

    def _snapshot(self, x: Any) -> Any:
        """Operators such as `t_` change a fake tensor's shape later on."""
        is_fixed = isinstance(x, torch.Tensor) and not (self._has_symbols and is_symbolic(x))
        return self._fakes.sample(Layout.of(x)) if is_fixed else x

    def _place(self) -> str:
        return f"{op_name(self._source)} (at {layer_name(self._source)})"


class _Intercepting(TorchDispatchMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_dispatch__(self, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(op, args, kwargs or {})


def _casts_within(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether autocast changes an operator that a composite one is made of."""
    if not op._can_decompose() or written_arguments(op, args, kwargs):
        return False
    parts: list[OpOverload] = []

    def note(part: OpOverload, args: Any, kwargs: Any) -> Any:
        parts.append(part)
        return part(*args, **kwargs)

    with _Intercepting(note):
        op(*args, **kwargs)
    return any(
        part.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCPU) for part in parts if part.namespace == "aten"
    )


def _passes_gradients(op: Any, result: Any) -> bool:
    name = getattr(op, "_opname", "")
    is_float = not isinstance(result, torch.Tensor) or result.dtype.to_real().is_floating_point
    return is_float and not (name == "detach" or name.endswith("_like") or name.startswith("new_"))
